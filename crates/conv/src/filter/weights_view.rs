//! One filter's weights within the caller's tensor.

use super::packed::Panel;
use super::shape::FilterShape;
use gemm_pack::MatRef;
use im2col::weights::WeightLayout;
use tilework_core::{RawMat, Result};

/// A strided view of one filter's weights, which applies the per-channel scales.
pub(crate) struct WeightsView<'a> {
    pub shape: FilterShape,
    pub(super) values: &'a [f32],
    pub(super) layout: WeightLayout,
    /// The offset of each tap, in row-major order.
    pub(super) tap_offsets: Vec<usize>,
    /// The factor of each output channel, or empty.
    pub(super) scales: &'a [f64],
}

impl WeightsView<'_> {
    /// The weight from channel `input` to channel `output` of `group`, at the row-major index `tap`.
    #[inline]
    pub fn get(&self, group: usize, output: usize, input: usize, tap: usize) -> f32 {
        let WeightLayout { group_stride, input_stride, output_stride, .. } = self.layout;
        let offset = group * group_stride + output * output_stride + input * input_stride;
        let value = self.values[offset + self.tap_offsets[tap]];
        self.scales
            .get(group * self.shape.outputs + output)
            .map_or(value, |&scale| scale_weight(value, scale))
    }

    /// Copies the weights of `panel`.
    pub(super) fn write_panel(&self, panel: Panel<'_>) -> Result<()> {
        /// The elements that are transposed at once, in L1.
        const BLOCK_LEN: usize = 4096;
        /// The largest ratio of an input channel's stored taps to this filter's.
        const MAX_TAP_RATIO: usize = 4;
        let WeightLayout { group_stride, input_stride, output_stride, .. } = self.layout;
        let (FilterShape { backend, inputs, outputs, .. }, count) =
            (self.shape, panel.outputs.len());
        let block_inputs = BLOCK_LEN / count / input_stride.max(1);
        // In PyTorch's order an output channel's weights are contiguous, so vectors can transpose them.
        if block_inputs == 0
            || output_stride != inputs * input_stride
            || !(1..=MAX_TAP_RATIO * self.tap_offsets.len()).contains(&input_stride)
            || self.tap_offsets.iter().any(|&offset| offset >= input_stride)
            || inputs * input_stride * count < BLOCK_LEN / 4
        {
            panel
                .fill(&self.shape, |group, output, input, tap| self.get(group, output, input, tap));
            return Ok(());
        }
        let values =
            &self.values[panel.group * group_stride + panel.outputs.start * output_stride..];
        let scales =
            self.scales.get(panel.group * outputs + panel.outputs.start..).unwrap_or_default();
        let mut block = [0.0; BLOCK_LEN];
        for first_input in (0..inputs).step_by(block_inputs) {
            let input_count = block_inputs.min(inputs - first_input);
            let (shape, strides) =
                ([input_count * input_stride, count], [1, output_stride as isize]);
            let source = MatRef::strided(&values[first_input * input_stride..], shape, strides)?;
            let target = RawMat::row_major(block.as_mut_ptr(), shape[0], count, count);
            // SAFETY: `source` is a checked view, and `block` holds `block_inputs` input channels.
            unsafe { target.copy_from(backend, source.raw()) };
            for (tap, &offset) in self.tap_offsets.iter().enumerate() {
                for input in 0..input_count {
                    let weights = &block[(input * input_stride + offset) * count..][..count];
                    let row = &mut panel.values
                        [(tap * inputs + first_input + input) * panel.width..][..count];
                    if scales.is_empty() {
                        row.copy_from_slice(weights);
                    }
                    for ((target, &weight), &scale) in row.iter_mut().zip(weights).zip(scales) {
                        *target = scale_weight(weight, scale);
                    }
                }
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn scale_weight(weight: f32, scale: f64) -> f32 {
    (f64::from(weight) * scale) as f32
}
