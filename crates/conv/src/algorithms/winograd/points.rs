//! The interpolation points, and the transforms that follow from them.
//!
//! With n points, m outputs of an r-tap filter take n = m + r − 1 multiplies, as
//! `y = Aᵀ · (G · filter ⊙ Bᵀ · input)`. The points are, in order: 0 if n is even, pairs ±p, and ∞.
//! The two rows of a pair have the same even and odd parts, which halves the transforms' work.
//!
//! - Bᵀ's row for a point holds the coefficients of the polynomial that is zero at the other
//!   finite points.
//! - G's row holds the point's powers, so the transformed filter at 0 and at ∞ is a single tap.
//! - Aᵀ's column holds the point's powers, over that polynomial's value at the point. For ∞, it has
//!   a single 1 at the highest power.

/// The most points on an axis. With more, rounding errors are too large for f32.
pub(super) const MAX_POINTS: usize = 9;
const MAX_PAIRS: usize = (MAX_POINTS - 1) / 2;

/// The p of each pair, indexed by the number of points: the multiples of 1/8 that amplify rounding
/// errors least. They keep the coefficients of Bᵀ exact in f32.
const PAIRS: [&[f64]; MAX_POINTS + 1] = [
    &[],
    &[],
    &[],
    &[0.625],
    &[1.0],
    &[0.375, 1.25],
    &[0.625, 1.5],
    &[0.25, 0.875, 1.75],
    &[1.0, 0.5, 2.0],
    &[0.25, 0.75, 1.125, 2.0],
];

/// The most points on an axis of integers. With more, transformed inputs overflow i16.
pub(super) const MAX_INTEGER_POINTS: usize = 6;
/// [`PAIRS`] for integers.
const INTEGER_PAIRS: [&[f64]; MAX_INTEGER_POINTS + 1] =
    [&[], &[], &[], &[1.0], &[1.0], &[1.0, 2.0], &[1.0, 2.0]];
/// The least factors that make Aᵀ a matrix of integers, indexed by the number of points.
pub(super) const INTEGER_OUTPUT_SCALES: [u32; MAX_INTEGER_POINTS + 1] = [1, 1, 1, 2, 2, 12, 24];

const fn select_pairs(point_count: usize, is_integer: bool) -> &'static [f64] {
    if is_integer { INTEGER_PAIRS[point_count] } else { PAIRS[point_count] }
}

/// A polynomial in x², as the coefficients of 1, x², x⁴ and so on.
type EvenPolynomial = [f32; MAX_PAIRS + 1];

/// The constants of the input and output transforms for one number of points.
#[derive(Clone, Copy)]
pub(super) struct Points {
    /// The index of the first pair's first point: 1 if 0 is a point, and otherwise 0.
    pub first_pair: usize,
    pub pair_count: usize,
    /// Each pair's p.
    pub pairs: [f32; MAX_PAIRS],
    /// Aᵀ's entries for 0 and for ∞.
    pub zero_coefficient: f32,
    pub infinity_coefficient: f32,
    /// Aᵀ's column for each pair's p.
    pub output_coefficients: [[f32; MAX_POINTS]; MAX_PAIRS],
    /// Π (x² − p²) over all pairs.
    pub all_pairs: EvenPolynomial,
    /// For each pair, that product over the other pairs.
    pub other_pairs: [EvenPolynomial; MAX_PAIRS],
}

impl Points {
    /// For integers, Aᵀ is multiplied by its [scale](INTEGER_OUTPUT_SCALES).
    pub const fn new(point_count: usize, is_integer: bool) -> Self {
        let pairs = select_pairs(point_count, is_integer);
        let scale = if is_integer { INTEGER_OUTPUT_SCALES[point_count] as f64 } else { 1.0 };
        let all_pairs = expand_product(pairs, MAX_PAIRS);
        let mut points = Self {
            first_pair: 1 - point_count % 2,
            pair_count: pairs.len(),
            pairs: [0.0; MAX_PAIRS],
            zero_coefficient: scale as f32 / all_pairs[0],
            infinity_coefficient: scale as f32,
            output_coefficients: [[0.0; MAX_POINTS]; MAX_PAIRS],
            all_pairs,
            other_pairs: [[0.0; MAX_PAIRS + 1]; MAX_PAIRS],
        };
        let mut pair = 0;
        while pair < pairs.len() {
            points.other_pairs[pair] = expand_product(pairs, pair);
            let p = pairs[pair];
            points.pairs[pair] = p as f32;
            // The product of p − q over all other finite points q.
            let (mut divisor, mut other) =
                (if points.first_pair == 1 { 2.0 * p * p } else { 2.0 * p }, 0);
            while other < pairs.len() {
                divisor *= if other == pair { 1.0 } else { p * p - pairs[other] * pairs[other] };
                other += 1;
            }
            let (mut coefficient, mut power) = (scale / divisor, 0);
            while power < MAX_POINTS {
                points.output_coefficients[pair][power] = coefficient as f32;
                (coefficient, power) = (coefficient * p, power + 1);
            }
            pair += 1;
        }
        points
    }
}

/// Π (x² − p²) over all `pairs` except the one at `skipped_index`.
const fn expand_product(pairs: &[f64], skipped_index: usize) -> EvenPolynomial {
    let (mut coefficients, mut pair) = ([0.0; MAX_PAIRS + 1], 0);
    coefficients[0] = 1.0;
    while pair < pairs.len() {
        let mut power = if pair == skipped_index { 0 } else { MAX_PAIRS + 1 };
        while power > 0 {
            power -= 1;
            let lower = if power > 0 { coefficients[power - 1] } else { 0.0 };
            coefficients[power] = lower - coefficients[power] * (pairs[pair] * pairs[pair]) as f32;
        }
        pair += 1;
    }
    coefficients
}

/// The points at which a filter is transformed together.
#[derive(Clone, Copy)]
pub(super) enum PointGroup {
    /// 0 or ∞, where the transform selects one tap.
    Single { tap: usize },
    /// `point`, and then −`point`.
    Pair { point: f32 },
}

/// The groups of an axis in order, each with the index of its first point.
#[inline]
pub(super) fn list_point_groups(
    point_count: usize,
    tap_count: usize,
    is_integer: bool,
) -> impl Iterator<Item = (usize, PointGroup)> {
    let first_pair = 1 - point_count % 2;
    let zero = (first_pair == 1).then_some((0, PointGroup::Single { tap: 0 }));
    let pairs = select_pairs(point_count, is_integer).iter().enumerate();
    zero.into_iter()
        .chain(pairs.map(move |(i, &p)| (first_pair + 2 * i, PointGroup::Pair { point: p as f32 })))
        .chain([(point_count - 1, PointGroup::Single { tap: tap_count - 1 })])
}

/// The largest factor by which G increases the magnitude of integer taps.
pub(super) fn compute_filter_gain(point_count: usize, tap_count: usize) -> f64 {
    let gain_at = |point: &f64| (0..tap_count).map(|tap| point.powi(tap as i32)).sum();
    INTEGER_PAIRS[point_count].last().map_or(1.0, gain_at)
}

/// The variance of one axis's output error, relative to that of direct convolution: a separable fit
/// to the maximum over outputs i of Σⱼ Aᵀᵢⱼ² · ‖Gⱼ‖² · ‖Bᵀⱼ‖² / `tap_count`.
pub(super) fn estimate_amplification(point_count: usize, tap_count: usize) -> f64 {
    const BY_POINTS: [f64; MAX_POINTS + 1] = [0.0, 1.0, 1.0, 1.2, 1.7, 3.4, 8.2, 18.2, 46.3, 134.6];
    const BY_TAPS: [f64; MAX_POINTS + 1] = [0.0, 1.0, 1.42, 1.0, 0.8, 0.68, 0.6, 0.55, 0.5, 0.5];
    BY_POINTS[point_count] * BY_TAPS[tap_count]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The finite points, in order.
    fn list_finite_points(point_count: usize) -> impl Iterator<Item = f64> + Clone {
        let zero = point_count.is_multiple_of(2).then_some(0.0);
        zero.into_iter().chain(PAIRS[point_count].iter().flat_map(|&p| [p, -p]))
    }

    /// The squared norm of the coefficients of Π (x − root).
    fn compute_polynomial_norm(roots: impl Iterator<Item = f64>) -> f64 {
        let mut coefficients = vec![1.0];
        for root in roots {
            coefficients.push(0.0);
            (1..coefficients.len())
                .rev()
                .for_each(|i| coefficients[i] -= root * coefficients[i - 1]);
        }
        coefficients.iter().map(|c| c * c).sum()
    }

    #[test]
    fn the_amplification_fit_follows_the_norms_of_the_transforms() {
        for point_count in 6..=MAX_POINTS {
            for tap_count in 2..point_count {
                let (points, output_count) =
                    (list_finite_points(point_count), point_count + 1 - tap_count);
                // ∞ contributes only to the last output.
                let mut variances = vec![0.0; output_count];
                variances[output_count - 1] = compute_polynomial_norm(points.clone());
                for point in points.clone() {
                    let others = points.clone().filter(|&other| other != point);
                    let divisor: f64 = others.clone().map(|other| point - other).product();
                    let variance = divisor.powi(-2)
                        * (0..tap_count).map(|tap| point.powi(2 * tap as i32)).sum::<f64>()
                        * compute_polynomial_norm(others);
                    for (output, sum) in variances.iter_mut().enumerate() {
                        *sum += variance * point.powi(2 * output as i32);
                    }
                }
                let exact = variances.into_iter().fold(0.0, f64::max) / tap_count as f64;
                let ratio = estimate_amplification(point_count, tap_count) / exact;
                assert!(
                    (0.9..1.15).contains(&ratio),
                    "{point_count} points, {tap_count} taps: {ratio}"
                );
            }
        }
    }
}
