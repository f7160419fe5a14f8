//! A quantised layer's weights, from the caller's slices to words.

use super::encoding::Encoding;
use super::format::QuantizedElement;
use crate::memory::Buffer;
use crate::{Error, Result, check};

/// 8-bit weights. Element `q` of output channel `c` stands for `scales[c] · (q − zero_points[c])`.
#[derive(Clone, Copy, Debug)]
pub struct QuantizedWeights<'a> {
    values: &'a [u8],
    scales: &'a [f32],
    zero_points: &'a [u8],
    sign_bit: u8,
}

impl<'a> QuantizedWeights<'a> {
    /// Weights whose zero point is 0. `scales` has a value for each output channel, or one for all.
    pub fn new<T: QuantizedElement>(values: &'a [T], scales: &'a [f32]) -> Self {
        Self { zero_points: &[0], ..Self::with_zero_points(values, scales, &[]) }
    }

    /// `scales` and `zero_points` each have a value for each output channel, or one for all.
    pub fn with_zero_points<T: QuantizedElement>(
        values: &'a [T],
        scales: &'a [f32],
        zero_points: &'a [T],
    ) -> Self {
        let [values, zero_points] = [values, zero_points].map(bytemuck::cast_slice);
        Self { values, scales, zero_points, sign_bit: T::SIGN_BIT }
    }

    /// The scale of `channel`, once the weights are validated.
    #[doc(hidden)]
    pub fn scale(&self, channel: usize) -> f32 {
        select_channel(self.scales, channel)
    }

    /// The same elements with other scales.
    #[doc(hidden)]
    pub fn with_scales(self, scales: &'a [f32]) -> Self {
        Self { scales, ..self }
    }

    /// Checks the slices against a tensor of `shape` that has `channel_count` output channels.
    #[doc(hidden)]
    pub fn validate(&self, shape: &[usize], channel_count: usize) -> Result<()> {
        check::length("weights", shape, self.values.len())?;
        for (argument, len) in
            [("scales", self.scales.len()), ("zero_points", self.zero_points.len())]
        {
            if len != 1 && len != channel_count {
                let expected =
                    format_args!("1 element, or {channel_count} for the output channels");
                return Err(Error::shape(argument, expected, len));
            }
        }
        check::finite("scales", self.scales)
    }
}

/// The value of `channel`, from a slice that has one for each channel or one for all.
fn select_channel<T: Copy>(values: &[T], channel: usize) -> T {
    values[channel.min(values.len() - 1)]
}

fn find_max_magnitude(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |max, value| value.abs().max(max))
}

/// The extremes of a layer's weights less their zero points.
#[derive(Clone, Copy, Debug, Default)]
pub struct WeightRange {
    /// The largest absolute weight.
    pub max_magnitude: u16,
    /// Whether every weight is an i8.
    pub fits_i8: bool,
    /// The largest absolute sum, or partial sum, of any output channel on any input.
    pub max_sum: i64,
}

/// What the epilogue needs of each output channel.
#[derive(Clone, Debug, Default)]
pub struct ChannelParameters {
    /// The weights' scales.
    pub scales: Buffer,
    /// The largest absolute scale.
    pub max_scale: f32,
    /// The sums of the weights less their zero point, modulo 2³².
    pub weight_sums: Buffer<i32>,
    /// The bias in units of the sums, which is zeros if the layer has none.
    pub bias: Buffer<i32>,
    /// The bias as real values, or empty.
    pub real_bias: Buffer,
    /// The largest absolute real bias.
    pub max_real_bias: f32,
    /// The largest absolute sum on any input.
    max_sums: Buffer<i64>,
}

impl ChannelParameters {
    /// Sets the biases, and checks that no sum can overflow i32.
    pub fn set_biases(&mut self, bias: Option<&[i32]>, real_bias: Option<&[f32]>) -> Result<()> {
        let channel_count = self.scales.len();
        if let Some(bias) = bias {
            check::length("bias", &[channel_count], bias.len())?;
            self.bias.copy_from_slice(bias);
        }
        if let Some(real_bias) = real_bias {
            check::per_channel("real_bias", real_bias, channel_count)?;
            self.real_bias = Buffer::copy_of("real_bias", real_bias)?;
            self.max_real_bias = find_max_magnitude(real_bias);
        }
        for (channel, (max_sum, &bias)) in self.max_sums.iter().zip(self.bias.iter()).enumerate() {
            if max_sum + i64::from(bias).abs() > i32::MAX.into() {
                let reason = format_args!(
                    "the sum of output channel {channel} can reach {max_sum} and its bias is {bias}, \
                     which overflows i32"
                );
                return Err(Error::unsupported("weights", reason));
            }
        }
        Ok(())
    }
}

/// Weights less their zero points, with a row for each output channel.
#[derive(Debug)]
pub struct CenteredWeights {
    /// The rows.
    pub values: Buffer<i16>,
    /// Their extremes.
    pub range: WeightRange,
    /// The epilogue's parameters.
    pub channels: ChannelParameters,
}

impl CenteredWeights {
    /// Element `k` of row `c` is the weight at `row_starts[c] + offsets[k]` of the
    /// [validated](QuantizedWeights::validate) `weights`. The biases are zero.
    pub fn new(
        weights: QuantizedWeights<'_>,
        row_starts: &[usize],
        offsets: &[usize],
    ) -> Result<Self> {
        let (channel_count, row_len) = (row_starts.len(), offsets.len());
        let mut channels = ChannelParameters {
            scales: Buffer::from_fn("scales", channel_count, |c| weights.scale(c))?,
            max_scale: find_max_magnitude(weights.scales),
            weight_sums: Buffer::zeroed("weights", channel_count)?,
            bias: Buffer::zeroed("bias", channel_count)?,
            real_bias: Buffer::default(),
            max_real_bias: 0.0,
            max_sums: Buffer::zeroed("weights", channel_count)?,
        };
        let mut values =
            Buffer::zeroed("weights", check::size("weights", &[channel_count, row_len])?)?;
        let mut range = WeightRange { fits_i8: true, ..WeightRange::default() };
        for (channel, row) in values.chunks_exact_mut(row_len.max(1)).enumerate() {
            let to_level = |byte: u8| i16::from(byte ^ weights.sign_bit);
            let zero_level = to_level(select_channel(weights.zero_points, channel));
            let source = &weights.values[row_starts[channel]..];
            for (weight, &offset) in row.iter_mut().zip(offsets) {
                *weight = to_level(source[offset]) - zero_level;
            }
            let (min, max) = row.iter().fold((0, 0), |(min, max), &w| (w.min(min), w.max(max)));
            let sum: i64 = row.iter().map(|&weight| i64::from(weight)).sum();
            let positive_sum: i64 = row.iter().map(|&weight| i64::from(weight.max(0))).sum();
            // Whatever the input's zero point, its elements span at most 255.
            let max_sum = 255 * positive_sum.max(positive_sum - sum);
            channels.max_sums[channel] = max_sum;
            channels.weight_sums[channel] = sum as i32;
            range.max_sum = range.max_sum.max(max_sum);
            range.max_magnitude = range.max_magnitude.max(max.max(-min).cast_unsigned());
            range.fits_i8 &= min >= i8::MIN.into() && max <= i8::MAX.into();
        }
        Ok(Self { values, range, channels })
    }

    /// Whether `encoding` holds these weights, and computes their sums exactly.
    pub fn is_exact_in(&self, encoding: Encoding) -> bool {
        match encoding {
            Encoding::Float => self.range.max_sum <= 1 << f32::MANTISSA_DIGITS,
            Encoding::Pairs => true,
            Encoding::Quads => self.range.fits_i8,
        }
    }

    /// The rows as words. Each run of `run_len` weights starts a word, and zeros fill up its last one.
    pub fn encode(&self, encoding: Encoding, run_len: usize) -> Result<Buffer> {
        debug_assert!(self.is_exact_in(encoding));
        match encoding {
            Encoding::Float => self.convert_runs(run_len, f32::from),
            Encoding::Pairs => self.convert_runs(run_len, |weight| weight),
            Encoding::Quads => self.convert_runs(run_len, |weight| weight as i8),
        }
    }

    fn convert_runs<T: bytemuck::Pod>(
        &self,
        run_len: usize,
        convert: impl Fn(i16) -> T,
    ) -> Result<Buffer> {
        let runs = self.values.chunks_exact(run_len.max(1));
        let word_count = run_len.div_ceil(size_of::<f32>() / size_of::<T>());
        let mut words = Buffer::zeroed("weights", runs.len() * word_count)?;
        for (words, run) in words.chunks_exact_mut(word_count.max(1)).zip(runs) {
            let channels = bytemuck::cast_slice_mut::<f32, T>(words).iter_mut();
            channels.zip(run).for_each(|(channel, &weight)| *channel = convert(weight));
        }
        Ok(words)
    }
}
