//! The offsets and factors that turn a layer's sums into real values.

use crate::quantized::weights::ChannelParameters;
use std::ops::Range;
use tilework_simd::MAX_LANES;

/// The number of columns whose parameters are computed at once.
pub(super) const CHUNK_LEN: usize = 256;

/// How a layer's sums become real values: for channel `c`,
/// `f32(sum + bias[c] − encoded_zero · weight_sums[c]) · (input_scale · scales[c] / divisor) + real_bias[c] / divisor`.
#[derive(Clone, Copy, Debug)]
pub struct SumScaling<'a> {
    /// The parameters of all the layer's channels.
    pub channels: &'a ChannelParameters,
    /// The channel of column 0.
    pub first_channel: usize,
    /// See [`InputEncoder::encoded_zero`](crate::quantized::InputEncoder::encoded_zero).
    pub encoded_zero: i32,
    /// The scale of the layer's input.
    pub input_scale: f32,
    /// The scale of the layer's output if it is merged into the factor, and otherwise 1.
    pub divisor: f32,
}

/// [`SumScaling`], evaluated for each element of a run.
#[repr(align(64))]
pub(super) struct RunParameters {
    pub offsets: [i32; CHUNK_LEN + MAX_LANES],
    pub factors: [f32; CHUNK_LEN + MAX_LANES],
    pub biases: [f32; CHUNK_LEN + MAX_LANES],
}

impl RunParameters {
    pub const ZERO: Self = Self {
        offsets: [0; CHUNK_LEN + MAX_LANES],
        factors: [0.0; CHUNK_LEN + MAX_LANES],
        biases: [0.0; CHUNK_LEN + MAX_LANES],
    };

    /// Evaluates `columns`, and repeats them for `row_count` rows.
    #[inline(always)]
    pub fn evaluate(&mut self, scaling: &SumScaling<'_>, columns: Range<usize>, row_count: usize) {
        let SumScaling { channels: parameters, encoded_zero, input_scale, divisor, .. } = *scaling;
        let (first, len) = (scaling.first_channel + columns.start, columns.len());
        let terms = parameters.bias[first..][..len].iter().zip(&parameters.weight_sums[first..]);
        for (offset, (bias, weight_sum)) in self.offsets.iter_mut().zip(terms) {
            *offset = bias.wrapping_sub(weight_sum.wrapping_mul(encoded_zero));
        }
        for (factor, scale) in self.factors.iter_mut().zip(&parameters.scales[first..][..len]) {
            *factor = input_scale * scale / divisor;
        }
        if let Some(biases) = parameters.real_bias.get(first..first + len) {
            for (scaled, bias) in self.biases.iter_mut().zip(biases) {
                *scaled = bias / divisor;
            }
        }
        let mut filled = len;
        while filled < row_count * len {
            let count = filled.min(row_count * len - filled);
            self.offsets.copy_within(..count, filled);
            self.factors.copy_within(..count, filled);
            self.biases.copy_within(..count, filled);
            filled += count;
        }
    }
}
