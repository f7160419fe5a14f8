//! ONNX's activation functions, clipping, and the flush of tiny state values to zero.

use tilework_simd::Simd;
use tilework_simd::math::{self, ExpParts};

/// State values of smaller magnitude become zero, because arithmetic on subnormals is slow. The
/// square of this value, times a small weight, is still normal.
const MIN_STATE_MAGNITUDE: f32 = 1.0 / (1_u64 << 50) as f32;

/// Sigmoid is within 5e-18 of its limits at ± this input. Clamping there keeps the product of a
/// closed gate and [`MIN_STATE_MAGNITUDE`] normal.
pub(super) const SIGMOID_SATURATION_INPUT: f32 = 40.0;

/// tanh rounds to ±1 in f32 from ± this input on.
const TANH_SATURATION_INPUT: f32 = 10.0;

/// The most functions that one direction of a cell has: an LSTM's f, g and h.
const MAX_FUNCTION_COUNT: usize = 3;

/// The functions that ONNX's `activations` attribute can name, with their alpha and beta.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "each formula defines its parameters")]
pub enum Nonlinearity {
    /// 1 / (1 + e⁻ˣ).
    Sigmoid,
    /// tanh x.
    Tanh,
    /// max(x, 0).
    Relu,
    /// alpha·x + beta.
    Affine { alpha: f32, beta: f32 },
    /// alpha·x if x < 0, otherwise x.
    LeakyRelu { alpha: f32 },
    /// x if x > alpha, otherwise 0.
    ThresholdedRelu { alpha: f32 },
    /// alpha·tanh(beta·x).
    ScaledTanh { alpha: f32, beta: f32 },
    /// alpha·x + beta, clamped to [0, 1].
    HardSigmoid { alpha: f32, beta: f32 },
    /// alpha·(eˣ − 1) if x < 0, otherwise x.
    Elu { alpha: f32 },
    /// x / (1 + |x|).
    Softsign,
    /// ln(1 + eˣ).
    Softplus,
}

impl Nonlinearity {
    #[inline(always)]
    pub(super) fn evaluate<S: Simd>(self, simd: S, x: S::Vector) -> S::Vector {
        match self {
            Self::Sigmoid => math::sigmoid(simd, [x])[0],
            Self::Tanh => math::tanh(simd, [x])[0],
            Self::Relu => self.evaluate_inline(simd, x),
            _ => self.evaluate_out_of_line(simd, x),
        }
    }

    /// One copy of the rarely used functions serves every gate of every cell.
    #[inline(never)]
    fn evaluate_out_of_line<S: Simd>(self, simd: S, x: S::Vector) -> S::Vector {
        simd.with_features(
            #[inline(always)]
            || self.evaluate_inline(simd, x),
        )
    }

    #[inline(always)]
    fn evaluate_inline<S: Simd>(self, simd: S, x: S::Vector) -> S::Vector {
        let zero = simd.zero();
        match self {
            Self::Sigmoid => math::sigmoid(simd, [x])[0],
            Self::Tanh => math::tanh(simd, [x])[0],
            Self::Softplus => math::softplus(simd, [x])[0],
            Self::Elu { alpha } => math::elu(simd, [x], alpha)[0],
            Self::LeakyRelu { alpha } => math::leaky_relu(simd, [x], [simd.splat(alpha)])[0],
            Self::ScaledTanh { alpha, beta } => {
                simd.mul(simd.splat(alpha), math::tanh(simd, [simd.mul(simd.splat(beta), x)])[0])
            }
            Self::Relu => simd.select_less(x, zero, zero, x),
            Self::ThresholdedRelu { alpha } => {
                simd.select_less(x, simd.splat(alpha.next_up()), zero, x)
            }
            Self::Affine { alpha, beta } | Self::HardSigmoid { alpha, beta } => {
                let y = simd.add(simd.mul(simd.splat(alpha), x), simd.splat(beta));
                if matches!(self, Self::Affine { .. }) { y } else { simd.clamp(y, 0.0, 1.0) }
            }
            Self::Softsign => {
                let finite = simd.clamp(x, f32::MIN, f32::MAX);
                simd.div(finite, simd.add(simd.splat(1.0), simd.abs(finite)))
            }
        }
    }
}

/// The activation functions of one direction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Activations {
    /// ONNX's f, g and h. A cell with fewer functions ignores the last ones.
    pub(super) functions: [Nonlinearity; MAX_FUNCTION_COUNT],
    /// Whether they are the cell's defaults, for which it has a fused update.
    pub(super) is_default: bool,
    /// The largest magnitude of a gate's pre-activation.
    pub(super) limit: f32,
}

impl Activations {
    pub fn new(functions: &[Nonlinearity], defaults: &[Nonlinearity], clip: Option<f32>) -> Self {
        let is_default = functions == defaults;
        let saturation = if is_default { SIGMOID_SATURATION_INPUT } else { f32::INFINITY };
        let limit = clip.map_or(saturation, |clip| clip.min(saturation));
        let functions = std::array::from_fn(|index| functions[index % functions.len()]);
        Self { functions, is_default, limit }
    }

    /// Clips `x` and applies `functions[index]`.
    #[inline(always)]
    pub(super) fn apply<S: Simd>(&self, simd: S, index: usize, x: S::Vector) -> S::Vector {
        self.functions[index].evaluate(simd, simd.clamp(x, -self.limit, self.limit))
    }
}

/// The exponent in sigmoid x = 1 / (e⁻ˣ + 1), for x clipped to ±`limit`.
#[inline(always)]
pub(super) fn to_sigmoid_exponent<S: Simd>(simd: S, x: S::Vector, limit: f32) -> S::Vector {
    simd.clamp(simd.sub(simd.zero(), x), -limit, limit)
}

/// The exponent in tanh x = (e²ˣ − 1) / (e²ˣ + 1), for x clipped to ±`limit`.
#[inline(always)]
pub(super) fn to_tanh_exponent<S: Simd>(simd: S, x: S::Vector, limit: f32) -> S::Vector {
    let limit = 2.0 * if limit < TANH_SATURATION_INPUT { limit } else { TANH_SATURATION_INPUT };
    simd.clamp(simd.add(x, x), -limit, limit)
}

/// `exp(exponents[i]) + offsets[i]`. An offset of −1 cancels exactly near an exponent of 0, where
/// the scale is 1.
#[inline(always)]
pub(super) fn add_to_exp<S: Simd, const N: usize>(
    simd: S,
    exponents: [S::Vector; N],
    offsets: [f32; N],
) -> [S::Vector; N] {
    let ExpParts { scale, fraction } = math::split_exp(simd, exponents);
    tilework_simd::vector_array!(simd, |i| {
        simd.mul_add(scale[i], fraction[i], simd.add(scale[i], simd.splat(offsets[i])))
    })
}

#[inline(always)]
pub(super) fn flush_to_zero<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    simd.select_less(simd.abs(x), simd.splat(MIN_STATE_MAGNITUDE), simd.zero(), x)
}
