//! A layer's f32 weights before packing, and their validation.

use gemm_pack::kernel::RhsFormat;
use im2col::weights::WeightLayout;
use tilework_core::{Error, Result, check};

/// The argument that errors name if a weight is finite only before scaling.
pub(super) const SCALED_WEIGHTS: &str = "weights after batch_norm and output_scale";

#[derive(Clone, Copy)]
pub(super) struct UnpackedWeights<'a> {
    pub values: &'a [f32],
    pub shape: &'a [usize],
    pub layout: WeightLayout,
    /// The factor of each output channel, or empty.
    pub scales: &'a [f64],
    /// The narrowest panel format that represents the scaled values exactly.
    pub panel_format: RhsFormat,
}

impl UnpackedWeights<'_> {
    /// The value at `index`, times the scale of its output channel.
    pub fn get_scaled(&self, index: usize) -> f32 {
        let WeightLayout { group_count, group_outputs, group_stride, output_stride, .. } =
            self.layout;
        let channel = index / group_stride % group_count * group_outputs
            + index / output_stride % group_outputs;
        (f64::from(self.values[index]) * self.scales.get(channel).unwrap_or(&1.0)) as f32
    }

    /// Checks the length, and that every value is finite before and after scaling.
    pub fn validate(&self) -> Result<()> {
        check::length("weights", self.shape, self.values.len())?;
        check::finite("weights", self.values)?;
        let max_scale = self.scales.iter().fold(0.0, |max: f64, scale| max.max(scale.abs()));
        let may_overflow = |value: f32| !((f64::from(value) * max_scale) as f32).is_finite();
        if max_scale <= 1.0
            || !self.values.iter().fold(false, |any, &value| any | may_overflow(value))
        {
            return Ok(());
        }
        let index = (0..self.values.len()).find(|&index| !self.get_scaled(index).is_finite());
        index.map_or(Ok(()), |index| Err(Error::NonFinite { argument: SCALED_WEIGHTS, index }))
    }
}
