//! Operands for quantised layers, and the check of their outputs against exact sums.

use crate::activations::{activate, list_activations};
use crate::random_in;
use crate::reference::requantize;
use proptest::prelude::*;
use tilework_core::quantized::ByteQuantization;
use tilework_core::{Activation, AsF32, AsI32, Format, QuantizedWeights, Residual};

/// The distribution of a tensor's levels, which count from its type's lowest element.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant is named after its levels")]
pub enum Levels {
    Uniform,
    AllLowest,
    AllHighest,
    LowestOrHighest,
}

/// How to generate an 8-bit tensor.
#[derive(Clone, Copy, Debug)]
pub struct ByteCase {
    /// Its distribution.
    pub levels: Levels,
    /// Whether it is i8.
    pub is_signed: bool,
    /// The level of its zero point.
    pub zero_level: u8,
}

impl ByteCase {
    /// A strategy that is biased towards the extremes, and towards the common zero points.
    pub fn any() -> impl Strategy<Value = Self> {
        use Levels::{AllHighest, AllLowest, LowestOrHighest, Uniform};
        let levels = &[Uniform, Uniform, Uniform, AllLowest, AllHighest, LowestOrHighest][..];
        let zero_level =
            prop_oneof![2 => Just(0), 2 => Just(128), 1 => Just(255), 1 => any::<u8>()];
        (prop::sample::select(levels), any::<bool>(), zero_level)
            .prop_map(|(levels, is_signed, zero_level)| Self { levels, is_signed, zero_level })
    }

    /// The format with this `scale`.
    pub fn to_format(self, scale: f32) -> ByteQuantization {
        ByteQuantization {
            scale,
            zero_level: self.zero_level,
            sign_bit: u8::from(self.is_signed) << 7,
        }
    }

    /// The bits of `len` elements.
    pub fn generate(self, len: usize, seed: u64) -> Vec<u8> {
        let (mut rng, sign_bit) = (fastrand::Rng::with_seed(seed), self.to_format(1.0).sign_bit);
        let mut draw_level = || match self.levels {
            Levels::Uniform => rng.u8(..),
            Levels::AllLowest => 0,
            Levels::AllHighest => 255,
            Levels::LowestOrHighest => 255 * u8::from(rng.bool()),
        };
        (0..len).map(|_| draw_level() ^ sign_bit).collect()
    }
}

/// The real value of the element with these `bits`.
pub fn dequantize(bits: u8, format: ByteQuantization) -> f32 {
    (f32::from(bits ^ format.sign_bit) - f32::from(format.zero_level)) * format.scale
}

/// The bits of `value` as ONNX's `QuantizeLinear` gives them. NaN counts as 0.
pub fn quantize(value: f32, format: ByteQuantization) -> u8 {
    let steps = if value.is_nan() { 0.0 } else { (value / format.scale).round_ties_even() };
    (steps + f32::from(format.zero_level)) as u8 ^ format.sign_bit
}

/// The kind of a layer's output.
#[derive(Clone, Copy, Debug)]
pub enum OutputCase {
    /// The sums.
    I32,
    /// Real values.
    F32,
    /// 8-bit values, whose `levels` are those of the residual.
    Bytes(ByteCase),
}

/// Everything about a quantised layer except its geometry.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields are named after a layer's settings")]
pub struct QuantizedCase {
    pub input: ByteCase,
    pub weights: ByteCase,
    /// Whether the weights' zero point is one for all channels, and likewise their scale.
    pub is_per_tensor: [bool; 2],
    pub has_real_bias: bool,
    pub activation_index: usize,
    pub residual: Option<Residual<()>>,
    pub output: OutputCase,
}

impl QuantizedCase {
    /// A strategy in which half of the layers have only an integer bias.
    pub fn any() -> impl Strategy<Value = Self> {
        use Residual::{OutputAfter, OutputBefore, TensorAfter, TensorBefore};
        let residual = prop::sample::select(vec![
            TensorBefore(()),
            TensorAfter(()),
            OutputBefore,
            OutputAfter,
        ]);
        let activation_index = prop_oneof![2 => 0..3usize, 1 => 0..list_activations(0).len()];
        let terms =
            (prop::bool::weighted(0.3), activation_index, prop::option::weighted(0.4, residual));
        let output = prop_oneof![
            3 => Just(OutputCase::I32),
            1 => Just(OutputCase::F32),
            3 => ByteCase::any().prop_map(OutputCase::Bytes),
        ];
        let is_per_tensor = [prop::bool::weighted(0.8), prop::bool::weighted(0.2)];
        let weights =
            (ByteCase::any(), prop::bool::weighted(0.7)).prop_map(|(case, is_symmetric)| {
                ByteCase { zero_level: if is_symmetric { 128 } else { case.zero_level }, ..case }
            });
        (ByteCase::any(), weights, is_per_tensor, terms, output).prop_map(
            |(input, weights, is_per_tensor, terms, output)| {
                let (has_real_bias, activation_index, residual) =
                    if matches!(output, OutputCase::I32) { (false, 0, None) } else { terms };
                Self {
                    input,
                    weights,
                    is_per_tensor,
                    has_real_bias,
                    activation_index,
                    residual,
                    output,
                }
            },
        )
    }

    /// A layer whose output is its sums.
    pub fn of_sums(input: ByteCase, weights: ByteCase) -> Self {
        let (is_per_tensor, output) = ([true; 2], OutputCase::I32);
        Self {
            input,
            weights,
            is_per_tensor,
            has_real_bias: false,
            activation_index: 0,
            residual: None,
            output,
        }
    }
}

/// Calls a layer.
pub trait QuantizedCall {
    /// The outputs in `format`, in the order of the sums. If the case has a residual, its elements are in
    /// that order too.
    fn run<F: Format>(
        &self,
        format: F,
        residual: Vec<F::Element>,
        residual_format: F,
    ) -> Vec<F::Element>;
}

/// A [`QuantizedCase`] with its tensors.
#[expect(missing_docs, reason = "the fields are named after a layer's arguments")]
pub struct QuantizedOperands {
    pub case: QuantizedCase,
    pub x: Vec<u8>,
    pub input_format: ByteQuantization,
    pub weights: Vec<u8>,
    scales: Vec<f32>,
    zero_points: Vec<u8>,
    pub bias: Vec<i32>,
    pub real_bias: Option<Vec<f32>>,
    pub activation: Activation,
}

impl QuantizedOperands {
    /// Operands for a layer whose real outputs are mostly between −4 and 4.
    pub fn new(
        case: QuantizedCase,
        input_len: usize,
        weight_count: usize,
        channel_count: usize,
    ) -> Self {
        let [zero_point_count, scale_count] =
            case.is_per_tensor.map(|is_one| if is_one { 1 } else { channel_count });
        let sign_bit = case.weights.to_format(1.0).sign_bit;
        let sum_magnitude = 5000.0 * ((weight_count / channel_count.max(1)).max(1) as f32).sqrt();
        Self {
            x: case.input.generate(input_len, 1),
            input_format: case.input.to_format(1.0 / sum_magnitude),
            weights: case.weights.generate(weight_count, 2),
            scales: random_in(0.5..1.5, scale_count, 3),
            zero_points: (0..zero_point_count)
                .map(|channel| {
                    case.weights.zero_level.wrapping_add((37 * channel) as u8) ^ sign_bit
                })
                .collect(),
            bias: random_in(-9000.0..9000.0, channel_count, 4).iter().map(|&x| x as i32).collect(),
            real_bias: case.has_real_bias.then(|| random_in(-1.0..1.0, channel_count, 5)),
            activation: list_activations(channel_count).swap_remove(case.activation_index),
            case,
        }
    }

    /// The layer's argument, with the weights in the order of `values`.
    pub fn describe_weights<'a>(&'a self, values: &'a [u8]) -> QuantizedWeights<'a> {
        if !self.case.weights.is_signed {
            return QuantizedWeights::with_zero_points(values, &self.scales, &self.zero_points);
        }
        let [values, zero_points] = [values, &self.zero_points].map(bytemuck::cast_slice::<u8, i8>);
        QuantizedWeights::with_zero_points(values, &self.scales, zero_points)
    }

    /// The input less its zero point.
    pub fn center_input(&self) -> Vec<f32> {
        self.x.iter().map(|&bits| dequantize(bits, self.input_format.without_scale())).collect()
    }

    /// The weights less their zero points. `get_channel` maps an index to its output channel.
    pub fn center_weights(&self, get_channel: impl Fn(usize) -> usize) -> Vec<f32> {
        let format = self.case.weights.to_format(1.0);
        let center = |(index, &bits)| {
            let zero_point = self.zero_points[get_channel(index) % self.zero_points.len()];
            dequantize(bits, format) - dequantize(zero_point, format)
        };
        self.weights.iter().enumerate().map(center).collect()
    }

    /// The scale of an output channel's weights.
    pub fn weight_scale(&self, channel: usize) -> f32 {
        self.scales[channel % self.scales.len()]
    }

    /// Checks `call` against each output's channel and exact sum. Returns its integer outputs, or nothing
    /// if they are f32.
    #[track_caller]
    pub fn check(
        &self,
        call: &impl QuantizedCall,
        sums: &[(usize, i64)],
        context: &str,
    ) -> Vec<i32> {
        let biased =
            sums.iter().map(|&(channel, sum)| (channel, sum + i64::from(self.bias[channel])));
        match self.case.output {
            OutputCase::I32 => {
                let actual = call.run(AsI32, vec![0; sums.len()], AsI32);
                for (index, (&actual, (_, expected))) in actual.iter().zip(biased).enumerate() {
                    assert_eq!(i64::from(actual), expected, "output {index}: {context}");
                }
                actual
            }
            OutputCase::F32 => {
                let residual = random_in(-1.0..1.0, sums.len(), 6);
                let actual = call.run(AsF32, residual.clone(), AsF32);
                for (index, (channel, sum)) in biased.enumerate() {
                    let (expected, tolerance) = self.compute_real(channel, sum, residual[index]);
                    let error = (f64::from(actual[index]) - expected).abs();
                    assert!(
                        error <= tolerance,
                        "output {index} is {}, expected {expected}: {context}",
                        actual[index]
                    );
                }
                Vec::new()
            }
            OutputCase::Bytes(case) => {
                let (format, residual) = (case.to_format(0.03), case.generate(sums.len(), 6));
                let residual_format = ByteQuantization { scale: 0.007, zero_level: 99, ..format };
                let actual = call.run(format, residual.clone(), residual_format);
                let levels: Vec<_> =
                    actual.iter().map(|bits| i32::from(bits ^ format.sign_bit)).collect();
                for (index, (channel, sum)) in biased.enumerate() {
                    let addend = dequantize(residual[index], residual_format);
                    let expected = self.compute_levels(channel, sum, addend, format);
                    assert!(
                        expected.contains(&levels[index]),
                        "output {index} is {}, expected {expected:?}: {context}",
                        levels[index]
                    );
                }
                levels
            }
        }
    }

    /// A real output in f64, and the error that f32 accounts for.
    fn compute_real(&self, channel: usize, sum: i64, addend: f32) -> (f64, f64) {
        let [before, after] = match self.case.residual {
            None => [0.0; 2],
            Some(Residual::TensorBefore(()) | Residual::OutputBefore) => [addend.into(), 0.0],
            Some(_) => [0.0, addend.into()],
        };
        let product =
            sum as f64 * f64::from(self.input_format.scale) * f64::from(self.weight_scale(channel));
        let bias = self.real_bias.as_ref().map_or(0.0, |bias| f64::from(bias[channel]));
        (
            activate(&self.activation, product + bias + before, channel) + after,
            2e-6 * (product.abs() + 4.0),
        )
    }

    /// The levels that an 8-bit output may have: one, unless its real value is close to a tie.
    fn compute_levels(
        &self,
        channel: usize,
        sum: i64,
        addend: f32,
        format: ByteQuantization,
    ) -> std::ops::RangeInclusive<i32> {
        let zero_level = format.zero_level.into();
        if let (None, None, Activation::Identity | Activation::Relu) =
            (self.case.residual, &self.real_bias, &self.activation)
        {
            let factor = self.input_format.scale * self.weight_scale(channel) / format.scale;
            let min = if self.activation == Activation::Relu { zero_level } else { 0 };
            let level = requantize(sum, factor, zero_level, min..=255);
            return level..=level;
        }
        let (value, tolerance) = self.compute_real(channel, sum, addend);
        let [min, max] = [value - tolerance, value + tolerance].map(|value| {
            (value / f64::from(format.scale) + f64::from(zero_level)).round().clamp(0.0, 255.0)
                as i32
        });
        min..=max
    }
}
