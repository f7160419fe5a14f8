//! Transcendental and activation functions on vectors. All of them propagate NaN.
//!
//! Each takes `N` vectors, whose dependency chains are interleaved to hide instruction latency.

use crate::Simd;
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};

/// As [`std::array::from_fn`] for `N` vectors, where `N` is a constant in scope. It is a macro
/// because a closure that is not inlined would lose the target features.
#[macro_export]
macro_rules! vector_array {
    ($simd:ident, |$index:ident| $value:expr) => {{
        let mut vectors = [$simd.zero(); N];
        for $index in 0..N {
            vectors[$index] = $value;
        }
        vectors
    }};
}

/// Evaluates a polynomial by Horner's rule. `coefficients` has the highest power first.
#[inline(always)]
pub fn evaluate_polynomial<S: Simd, const N: usize, const TERMS: usize>(
    simd: S,
    x: [S::Vector; N],
    coefficients: [f32; TERMS],
) -> [S::Vector; N] {
    let mut sums = [simd.splat(coefficients[0]); N];
    for &coefficient in &coefficients[1..] {
        sums = vector_array!(simd, |i| simd.mul_add(sums[i], x[i], simd.splat(coefficient)));
    }
    sums
}

/// eˣ as `scale · (1 + fraction)`.
pub struct ExpParts<S: Simd, const N: usize> {
    /// 2ⁿ, where n is the integer nearest to x / ln 2.
    pub scale: [S::Vector; N],
    /// eʳ − 1, where r = x − n · ln 2.
    pub fraction: [S::Vector; N],
}

/// 2ⁿ and r, such that e^(`sign` · x) is 2ⁿ · e^(`sign` · r) and |r| ≤ ln 2 / 2. `sign` is ±1, and
/// `sign` · x is in −88..=89.
#[inline(always)]
fn reduce_exp_range<S: Simd, const N: usize>(
    simd: S,
    x: [S::Vector; N],
    sign: f32,
) -> ([S::Vector; N], [S::Vector; N]) {
    /// Adding this rounds to an integer, and leaves that integer plus the f32 exponent bias in the
    /// low mantissa bits.
    const ROUNDING_BIAS: f32 = (3 << 22) as f32 + 127.0;
    /// Cody–Waite split of ln 2. The high part has 9 bits, so its product with n is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;

    let bias = simd.splat(ROUNDING_BIAS);
    let rounded = vector_array!(simd, |i| simd.mul_add(x[i], simd.splat(sign * LOG2_E), bias));
    let r = vector_array!(simd, |i| {
        let n = simd.sub(rounded[i], bias);
        let high_remainder = simd.mul_add(n, simd.splat(-sign * LN_2_HIGH), x[i]);
        simd.mul_add(n, simd.splat(-sign * LN_2_LOW), high_remainder)
    });
    (vector_array!(simd, |i| simd.shift_left(rounded[i], 23)), r)
}

/// Range-reduces and evaluates eˣ, for x in −88..=89.
#[inline(always)]
pub fn split_exp<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> ExpParts<S, N> {
    /// (eʳ − 1 − r) / r² for |r| ≤ ln 2 / 2, interpolated at Chebyshev nodes.
    const COEFFICIENTS: [f32; 5] = [0.0013933644, 0.008363175, 0.041666467, 0.16666576, 0.5];

    let (scale, r) = reduce_exp_range(simd, x, 1.0);
    let polynomial = evaluate_polynomial(simd, r, COEFFICIENTS);
    ExpParts {
        scale,
        fraction: vector_array!(simd, |i| simd.mul_add(simd.mul(r[i], r[i]), polynomial[i], r[i])),
    }
}

/// eˣ, with a relative error of at most 3e-7 for x in −87..=88. It is 0 below −87.7, and infinite
/// above 88.4.
#[inline(always)]
pub fn exp<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    let ExpParts { scale, fraction } =
        split_exp(simd, vector_array!(simd, |i| simd.clamp(x[i], -88.0, 89.0)));
    vector_array!(simd, |i| simd.mul(scale[i], simd.add(fraction[i], simd.splat(1.0))))
}

/// eˣ − 1, for x in −88..=88.
#[inline(always)]
fn exp_minus_one<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    let ExpParts { scale, fraction } = split_exp(simd, x);
    vector_array!(simd, |i| {
        simd.mul_add(scale[i], fraction[i], simd.sub(scale[i], simd.splat(1.0)))
    })
}

/// ln(1 + x), as the series of 2 · atanh(s) with s = x / (2 + x). `coefficients` are those of s³ and
/// the higher odd powers, the highest first.
#[inline(always)]
fn ln_one_plus<S: Simd, const N: usize, const TERMS: usize>(
    simd: S,
    x: [S::Vector; N],
    coefficients: [f32; TERMS],
) -> [S::Vector; N] {
    let s = vector_array!(simd, |i| simd.div(x[i], simd.add(x[i], simd.splat(2.0))));
    let squares = vector_array!(simd, |i| simd.mul(s[i], s[i]));
    let series = evaluate_polynomial(simd, squares, coefficients);
    // 2s = x − s · x, which keeps the rounding error of s out of the leading term.
    vector_array!(simd, |i| {
        simd.mul_add(s[i], simd.sub(simd.mul(squares[i], series[i]), x[i]), x[i])
    })
}

/// The natural logarithm, with a relative error of at most 3e-7. It is −∞ at 0, and NaN below 0.
#[inline(always)]
pub fn ln<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    /// One step of the exponent field. Multiplying by it also normalises any subnormal value.
    const EXPONENT_UNIT: f32 = (1 << 23) as f32;
    let (zero, one, unit) = (simd.zero(), simd.splat(1.0), simd.splat(EXPONENT_UNIT));
    let min_normal = simd.splat(f32::MIN_POSITIVE);
    // x = 2ⁿ · (1 + fraction), with 1 + fraction in √½..√2.
    let mut n = [zero; N];
    let fraction = vector_array!(simd, |i| {
        let factor = simd.select_less(x[i], min_normal, unit, one);
        let bits = simd.cast_to_int(simd.mul(x[i], factor));
        let offset = simd.sub_int(bits, simd.cast_to_int(simd.splat(FRAC_1_SQRT_2)));
        let sign_and_exponent = simd.splat(f32::NEG_INFINITY);
        let exponent = simd.cast_to_int(simd.and(simd.cast_to_float(offset), sign_and_exponent));
        let correction = simd.select_less(x[i], min_normal, simd.splat(-23.0), zero);
        let exponent_units = simd.convert_to_float(exponent);
        n[i] = simd.mul_add(exponent_units, simd.splat(1.0 / EXPONENT_UNIT), correction);
        simd.sub(simd.cast_to_float(simd.sub_int(bits, exponent)), one)
    });
    let logarithm = ln_one_plus(simd, fraction, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0]);
    vector_array!(simd, |i| {
        let y = simd.mul_add(n[i], simd.splat(LN_2), logarithm[i]);
        let y = simd.select_less(x[i], simd.splat(f32::INFINITY), y, x[i]);
        let undefined = simd.splat(f32::NAN);
        let not_positive = simd.select_equal(x[i], zero, simd.splat(f32::NEG_INFINITY), undefined);
        simd.select_less(zero, x[i], y, not_positive)
    })
}

/// `numerator / (1 + e⁻ˣ)`.
#[inline(always)]
fn scale_by_sigmoid<S: Simd, const N: usize>(
    simd: S,
    numerator: [S::Vector; N],
    x: [S::Vector; N],
) -> [S::Vector; N] {
    /// The minimax polynomial of e⁻ʳ for |r| ≤ ln 2 / 2, with a relative error of 1e-7.
    const COEFFICIENTS: [f32; 6] =
        [-0.008_290_289, 0.041_898_113, -0.166_676_37, 0.499_991_48, -0.999_999_7, 1.0];

    let clamped = vector_array!(simd, |i| simd.clamp(x[i], -89.0, 88.0));
    let (scale, r) = reduce_exp_range(simd, clamped, -1.0);
    let polynomial = evaluate_polynomial(simd, r, COEFFICIENTS);
    vector_array!(simd, |i| {
        simd.div(numerator[i], simd.mul_add(scale[i], polynomial[i], simd.splat(1.0)))
    })
}

/// 1 / (1 + e⁻ˣ), always in 0..=1, with a relative error of at most 4e-7 above −87.
#[inline(always)]
pub fn sigmoid<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    scale_by_sigmoid(simd, [simd.splat(1.0); N], x)
}

/// x · sigmoid(x), with a relative error of at most 4e-7 above −87.
#[inline(always)]
pub fn silu<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    scale_by_sigmoid(simd, x, x)
}

/// The hyperbolic tangent, always in −1..=1, with a relative error of at most 5e-7.
#[inline(always)]
pub fn tanh<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    // tanh x = expm1(2x) / (expm1(2x) + 2), which has no cancellation near zero.
    let doubled = vector_array!(simd, |i| simd.clamp(simd.add(x[i], x[i]), -20.0, 20.0));
    let expm1 = exp_minus_one(simd, doubled);
    vector_array!(simd, |i| simd.div(expm1[i], simd.add(expm1[i], simd.splat(2.0))))
}

/// x · Φ(x), the exact form of GELU, with an absolute error of at most 5e-7 · |x|.
#[inline(always)]
pub fn gelu<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    /// The minimax polynomial p for which p(a)⁻⁴ is within 1.1e-7 of Φ(−a), for all a ≥ 0.
    const COEFFICIENTS: [f32; 10] = [
        2.255_054_3e-5,
        -1.666_787_3e-4,
        7.277_22e-4,
        -1.087_532_6e-3,
        3.379_125_4e-3,
        5.258_796e-3,
        0.031_712_152,
        0.118_207_11,
        0.237_218_41,
        1.189_207_1,
    ];
    /// p⁴ overflows before this, so the tail is exactly 0 for any larger magnitude, and never NaN.
    const MAX_MAGNITUDE: f32 = 64.0;

    // x · Φ(x) = max(x, 0) − |x| · Φ(−|x|).
    let magnitude = vector_array!(simd, |i| simd.min(simd.splat(MAX_MAGNITUDE), simd.abs(x[i])));
    let root = evaluate_polynomial(simd, magnitude, COEFFICIENTS);
    vector_array!(simd, |i| {
        let square = simd.mul(root[i], root[i]);
        simd.sub(simd.max(simd.zero(), x[i]), simd.div(magnitude[i], simd.mul(square, square)))
    })
}

/// GELU's tanh approximation, with an absolute error of at most 5e-7 · |x| against that formula.
#[inline(always)]
pub fn gelu_tanh<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    // (1 + tanh u) / 2 = sigmoid(2u), where u = √(2 / π) · (x + 0.044715 · x³).
    const LINEAR: f32 = SQRT_2 * FRAC_2_SQRT_PI;
    let doubled = vector_array!(simd, |i| {
        let square = simd.mul(x[i], x[i]);
        simd.mul(x[i], simd.mul_add(square, simd.splat(0.044_715 * LINEAR), simd.splat(LINEAR)))
    });
    scale_by_sigmoid(simd, x, doubled)
}

/// x, multiplied by `slopes` where it is negative.
#[inline(always)]
pub fn leaky_relu<S: Simd, const N: usize>(
    simd: S,
    x: [S::Vector; N],
    slopes: [S::Vector; N],
) -> [S::Vector; N] {
    vector_array!(simd, |i| simd.select_less(x[i], simd.zero(), simd.mul(x[i], slopes[i]), x[i]))
}

/// clamp(`alpha` · x + `beta`, 0, 1).
#[inline(always)]
pub fn hard_sigmoid<S: Simd, const N: usize>(
    simd: S,
    x: [S::Vector; N],
    alpha: f32,
    beta: f32,
) -> [S::Vector; N] {
    let (alpha, beta) = (simd.splat(alpha), simd.splat(beta));
    vector_array!(simd, |i| simd.clamp(simd.mul_add(x[i], alpha, beta), 0.0, 1.0))
}

/// x, or `alpha` · (eˣ − 1) where it is negative, with a relative error of at most 5e-7.
#[inline(always)]
pub fn elu<S: Simd, const N: usize>(simd: S, x: [S::Vector; N], alpha: f32) -> [S::Vector; N] {
    let expm1 = exp_minus_one(simd, vector_array!(simd, |i| simd.max(simd.splat(-20.0), x[i])));
    vector_array!(simd, |i| {
        simd.select_less(x[i], simd.zero(), simd.mul(expm1[i], simd.splat(alpha)), x[i])
    })
}

/// ln(1 + eˣ), with a relative error of at most 5e-7 above −87.
#[inline(always)]
pub fn softplus<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    const COEFFICIENTS: [f32; 6] =
        [2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0];
    // max(x, 0) + ln(1 + e^−|x|) cannot overflow.
    let powers = exp(simd, vector_array!(simd, |i| simd.or(x[i], simd.splat(-0.0))));
    let logarithm = ln_one_plus(simd, powers, COEFFICIENTS);
    vector_array!(simd, |i| simd.add(simd.max(simd.zero(), x[i]), logarithm[i]))
}

/// x · tanh(softplus(x)), with a relative error of at most 6e-7 above −87.
#[inline(always)]
pub fn mish<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    // tanh(ln(1 + eˣ)) = p / (p + 2), where p = eˣ · (eˣ + 2).
    let two = simd.splat(2.0);
    let ExpParts { scale, fraction } =
        split_exp(simd, vector_array!(simd, |i| simd.clamp(x[i], -88.0, 20.0)));
    vector_array!(simd, |i| {
        let power = simd.mul_add(scale[i], fraction[i], scale[i]);
        let p = simd.mul(power, simd.add(power, two));
        simd.mul(x[i], simd.div(p, simd.add(p, two)))
    })
}
