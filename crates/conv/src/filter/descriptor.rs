//! A validated layer, apart from its weights.

use super::shape::FilterShape;
use crate::window::SpatialWindow;
use gemm_pack::kernel::RhsFormat;
use im2col::{Axis, PaddingMode};
use tilework_core::epilogue::Epilogue;
use tilework_core::memory::Buffer;
use tilework_core::quantized::WeightRange;
use tilework_core::{Activation, Result};
use tilework_simd::Backend;

/// The validated settings of a convolution layer.
#[derive(Clone, Debug)]
pub(crate) struct ConvDescriptor {
    /// The widest backend that the layer may use. Its filters may use a narrower one.
    pub backend: Backend,
    pub window: SpatialWindow,
    pub padding_mode: PaddingMode,
    /// The input channels of one group. The filters count them in words.
    pub group_inputs: usize,
    /// The shape of filter 0, which has the most taps. The others differ only in their kernel size.
    pub filter: FilterShape,
    /// The number of `[height, width]` tap sets.
    pub tap_set_counts: [usize; 2],
    /// The narrowest panel format that represents the weights exactly.
    pub panel_format: RhsFormat,
    /// Empty if the layer has no bias.
    pub bias: Buffer,
    pub activation: Activation,
    /// The batch size that the algorithm is selected for.
    pub batch_hint: usize,
    /// See [`ConvBuilder::cold_weights`](crate::ConvBuilder::cold_weights).
    pub has_cold_weights: bool,
    /// Set if the layer is quantised, so that its sums must be exact.
    pub weight_range: Option<WeightRange>,
}

impl ConvDescriptor {
    pub fn is_transposed(&self) -> bool {
        self.window.axes[2].settings().output_padding.is_some()
    }

    pub fn input_channels(&self) -> usize {
        self.filter.group_count * self.group_inputs
    }

    pub fn output_channels(&self) -> usize {
        self.filter.group_count * self.filter.outputs
    }

    pub fn depth_tap_count(&self) -> usize {
        self.window.axes[0].settings().kernel
    }

    /// The number of filters for each depth tap.
    pub fn phase_filter_count(&self) -> usize {
        self.tap_set_counts[0] * self.tap_set_counts[1]
    }

    pub fn filter_count(&self) -> usize {
        self.depth_tap_count() * self.phase_filter_count()
    }

    /// The index of the filter for `depth_tap` and the `[height, width]` `tap_sets`.
    #[inline]
    pub fn filter_index(&self, depth_tap: usize, tap_sets: [usize; 2]) -> usize {
        (depth_tap * self.tap_set_counts[0] + tap_sets[0]) * self.tap_set_counts[1] + tap_sets[1]
    }

    /// The inverse of [`Self::filter_index`].
    pub fn split_filter_index(&self, index: usize) -> (usize, [usize; 2]) {
        let (phase, width_sets) = (index % self.phase_filter_count(), self.tap_set_counts[1]);
        (index / self.phase_filter_count(), [phase / width_sets, phase % width_sets])
    }

    /// The indices of filters that together have every kernel size of the layer's filters. Along an
    /// axis, the sizes of the tap sets decrease, by at most 1 in total.
    #[inline]
    pub fn representative_filters(&self) -> impl Iterator<Item = usize> + use<> {
        let [height_sets, width_sets] = self.tap_set_counts;
        let last_row = (height_sets - 1) * width_sets;
        let corners = [0, last_row + width_sets - 1, width_sets - 1, last_row];
        corners.into_iter().take(self.phase_filter_count())
    }

    /// The `[depth, height, width]` geometry over inputs of that size.
    #[inline]
    pub fn infer_axes(&self, size: [usize; 3]) -> Result<[Axis; 3]> {
        let axes = self.window.over(size)?;
        axes.iter().try_for_each(|axis| self.padding_mode.check(axis)).map(|()| axes)
    }

    /// The epilogue, for an output whose columns are channels. A quantised layer's kernels only store sums.
    #[inline]
    pub fn epilogue(&self) -> Epilogue<'_> {
        let column_bias = Some(&*self.bias).filter(|bias| !bias.is_empty());
        match self.weight_range {
            Some(_) => Epilogue::default(),
            None => Epilogue { column_bias, activation: &self.activation, ..Epilogue::default() },
        }
    }
}
