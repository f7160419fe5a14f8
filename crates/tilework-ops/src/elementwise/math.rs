//! The vector functions that only element-wise operators use.

use std::f32::consts::FRAC_1_PI;
use tilework_simd::math::{self, ExpParts, evaluate_polynomial};
use tilework_simd::{Rounding, Simd, lanes_mut, vector_array};

/// eˣ, with a relative error of at most 3e-7 up to overflow, and gradual underflow.
#[inline(always)]
pub(super) fn exp<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    const TWO_TO_THE_32: f32 = (1u64 << 32) as f32;
    let one = simd.splat(1.0);
    let x = vector_array!(simd, |i| simd.clamp(x[i], -105.0, 89.0));
    let ExpParts { scale, fraction } = math::split_exp(simd, x);
    vector_array!(simd, |i| {
        // The exponent of `scale` has wrapped if it is out of range. Dividing by `factor`, as a
        // subtraction of exponents, brings it back.
        let (small, large) = (simd.splat(1.0 / TWO_TO_THE_32), simd.splat(TWO_TO_THE_32));
        let factor = simd.select_less(x[i], simd.zero(), small, large);
        let exponent = simd.sub_int(simd.cast_to_int(factor), simd.cast_to_int(one));
        let scale = simd.cast_to_float(simd.sub_int(simd.cast_to_int(scale[i]), exponent));
        simd.mul(simd.mul_add(scale, fraction[i], scale), factor)
    })
}

/// The error function, always in −1..=1, with a relative error of at most 5e-7.
#[inline(always)]
pub(super) fn erf<S: Simd, const N: usize>(simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
    /// erf rounds to ±1 from here on, and the approximation reaches it.
    const LIMIT: f32 = 4.0;
    /// The minimax rational function of x² for erf(x) / x.
    #[expect(clippy::approx_constant, reason = "a fitted coefficient")]
    const NUMERATOR: [f32; 6] =
        [2.066_465_9e-6, 2.850_632e-4, 3.738_389_4e-3, 0.052_668_218, 0.189_667_84, 1.128_379_1];
    const DENOMINATOR: [f32; 6] =
        [3.827e-5, 1.157_386_8e-3, 0.014_914_364, 0.113_819_376, 0.501_421_5, 1.0];
    let x = vector_array!(simd, |i| simd.clamp(x[i], -LIMIT, LIMIT));
    let squares = vector_array!(simd, |i| simd.mul(x[i], x[i]));
    let numerator = evaluate_polynomial(simd, squares, NUMERATOR);
    let denominator = evaluate_polynomial(simd, squares, DENOMINATOR);
    vector_array!(simd, |i| {
        simd.clamp(simd.div(simd.mul(x[i], numerator[i]), denominator[i]), -1.0, 1.0)
    })
}

/// The sine, or the cosine if `is_cosine`, with an absolute error of at most 3e-7.
#[inline(always)]
pub(super) fn sin_or_cos<S: Simd, const N: usize>(
    simd: S,
    x: [S::Vector; N],
    is_cosine: bool,
) -> [S::Vector; N] {
    /// Adding this rounds to an integer, and leaves that integer in the low mantissa bits.
    const ROUNDING_BIAS: f32 = (3 << 22) as f32;
    /// Cody–Waite split of π. The first three parts have at most 9 bits.
    const PI_PARTS: [f32; 4] =
        [201.0 / 64.0, 507.0 / 524_288.0, 337.0 / 536_870_912.0, 1.215_418_9e-10];
    /// Up to here the multiple of π / 2 has 15 bits, so its products with those parts are exact.
    const MAX_REDUCIBLE: f32 = 50_000.0;
    /// The minimax polynomial of r² for sin(r) / r, where |r| ≤ π / 2.
    const COEFFICIENTS: [f32; 5] =
        [2.601_288_8e-6, -1.980_714_4e-4, 8.333_022e-3, -0.166_666_57, 1.0];

    // sin x = ±sin(x − nπ), and cos x = ±sin(x − (n − ½)π), with the sign from the parity of n.
    let (bias, half) = (simd.splat(ROUNDING_BIAS), simd.splat(0.5));
    let biased = vector_array!(simd, |i| match is_cosine {
        true => simd.add(simd.mul_add(x[i], simd.splat(FRAC_1_PI), half), bias),
        false => simd.mul_add(x[i], simd.splat(FRAC_1_PI), bias),
    });
    let r = vector_array!(simd, |i| {
        let n = simd.sub(biased[i], bias);
        let (multiple, mut r) = (if is_cosine { simd.sub(n, half) } else { n }, x[i]);
        for part in PI_PARTS {
            r = simd.mul_add(multiple, simd.splat(-part), r);
        }
        simd.xor(r, simd.shift_left(biased[i], 31))
    });
    let squares = vector_array!(simd, |i| simd.mul(r[i], r[i]));
    let polynomial = evaluate_polynomial(simd, squares, COEFFICIENTS);
    let y = vector_array!(simd, |i| simd.mul(r[i], polynomial[i]));
    let margins = vector_array!(simd, |i| simd.sub(simd.splat(MAX_REDUCIBLE), simd.abs(x[i])));
    let compute_exactly = if is_cosine { |x: f32, _| x.cos() } else { |x: f32, _| x.sin() };
    replace_marked_lanes(simd, y, margins, [x, x], compute_exactly)
}

/// xʸ, with a relative error of at most 4e-7 · (1 + |ln xʸ|).
#[inline(always)]
pub(super) fn pow<S: Simd, const N: usize>(
    simd: S,
    x: [S::Vector; N],
    y: [S::Vector; N],
) -> [S::Vector; N] {
    let (zero, sign_bit) = (simd.zero(), simd.splat(-0.0));
    let logarithm = math::ln(simd, vector_array!(simd, |i| simd.abs(x[i])));
    let exponent = vector_array!(simd, |i| simd.mul(y[i], logarithm[i]));
    let magnitude = exp(simd, exponent);
    let power = vector_array!(simd, |i| {
        // A negative base needs an integer exponent, and an odd one keeps its sign.
        let half = simd.mul(y[i], simd.splat(0.5));
        let sign = simd.and(x[i], sign_bit);
        let sign = simd.select_equal(simd.round(half, Rounding::Down), half, zero, sign);
        let fractional = simd.select_less(x[i], zero, simd.splat(f32::NAN), magnitude[i]);
        let integer = simd.round(y[i], Rounding::Down);
        simd.select_equal(integer, y[i], simd.or(magnitude[i], sign), fractional)
    });
    // 0⁰, 1 to an infinite power, and infinite or NaN bases have their own rules.
    let marks = vector_array!(simd, |i| {
        let mark = simd.select_equal(exponent[i], exponent[i], zero, sign_bit);
        simd.select_less(simd.abs(x[i]), simd.splat(f32::INFINITY), mark, sign_bit)
    });
    replace_marked_lanes(simd, power, marks, [x, y], f32::powf)
}

/// The remainder of x / y that has the sign of y.
pub(super) fn compute_floored_remainder(x: f32, y: f32) -> f32 {
    let remainder = x % y;
    if remainder != 0.0 && (remainder < 0.0) != (y < 0.0) { remainder + y } else { remainder }
}

/// Replaces the lanes of `results` whose lane of `marks` has its sign bit set with `function` of
/// their `arguments`. The other lanes are kept, so no result depends on its neighbours.
#[inline(always)]
pub(super) fn replace_marked_lanes<S: Simd, const N: usize>(
    simd: S,
    results: [S::Vector; N],
    marks: [S::Vector; N],
    arguments: [[S::Vector; N]; 2],
    function: fn(f32, f32) -> f32,
) -> [S::Vector; N] {
    #[inline(never)]
    fn replace(results: &mut [f32], [marks, x, y]: [&[f32]; 3], function: fn(f32, f32) -> f32) {
        for (lane, result) in results.iter_mut().enumerate() {
            if marks[lane].is_sign_negative() {
                *result = function(x[lane], y[lane]);
            }
        }
    }
    let mut any_mark = marks[0];
    for &mark in &marks[1..] {
        any_mark = simd.or(any_mark, mark);
    }
    if simd.sign_mask(any_mark) == 0 {
        return results;
    }
    let (mut results, mut marks, [mut x, mut y]) = (results, marks, arguments);
    for i in 0..N {
        let operands = [&*lanes_mut(&mut marks[i]), lanes_mut(&mut x[i]), lanes_mut(&mut y[i])];
        replace(lanes_mut(&mut results[i]), operands, function);
    }
    results
}
