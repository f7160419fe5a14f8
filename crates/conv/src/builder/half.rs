//! Half-precision weights. They are widened to f32 for packing, which narrows them again exactly.

use super::weights::{SCALED_WEIGHTS, UnpackedWeights};
use tilework_core::memory::Buffer;
use tilework_core::weights::{round_weight, validate_weights, widen_weights};
use tilework_core::{Precision, Result, Weights};

/// A builder's precision settings.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct HalfSettings<'a> {
    /// Half-precision weights that have not been widened yet. They replace the builder's f32 ones.
    pub weights: Option<Weights<'a>>,
    /// The precision of the caller's weights, unless that is f32.
    pub source_precision: Option<Precision>,
    pub round_to: Option<Precision>,
}

impl HalfSettings<'_> {
    /// Takes any half-precision weights, and returns an exact copy in f32.
    pub fn take_widened(&mut self) -> Result<Option<Buffer>> {
        let (weights, len) = match self.weights.take() {
            Some(weights @ Weights::F16(values)) => (weights, values.len()),
            Some(weights @ Weights::Bf16(values)) => (weights, values.len()),
            _ => return Ok(None),
        };
        let mut widened = Buffer::zeroed("weights", len)?;
        widen_weights(weights, 0, &mut widened);
        Ok(Some(widened))
    }

    /// Applies the settings to validated `weights`. If that rounds them, the result is in `storage`,
    /// and has no scales left.
    pub fn round<'a>(
        &self,
        weights: UnpackedWeights<'a>,
        storage: &'a mut Buffer,
    ) -> Result<UnpackedWeights<'a>> {
        let exact_precision =
            self.source_precision.filter(|_| weights.scales.is_empty()).unwrap_or(Precision::F32);
        let precision = self.round_to.unwrap_or(exact_precision);
        let weights = UnpackedWeights { panel_format: precision.into(), ..weights };
        if [Precision::F32, exact_precision].contains(&precision) {
            return Ok(weights);
        }
        let argument;
        (argument, *storage) = match weights.scales {
            [] => ("weights", Buffer::copy_of("weights", weights.values)?),
            _ => (
                SCALED_WEIGHTS,
                Buffer::from_fn("weights", weights.values.len(), |i| weights.get_scaled(i))?,
            ),
        };
        validate_weights(argument, Weights::F32(storage), weights.shape, precision)?;
        storage.iter_mut().for_each(|value| *value = round_weight(*value, precision));
        Ok(UnpackedWeights { values: storage, scales: &[], ..weights })
    }
}
