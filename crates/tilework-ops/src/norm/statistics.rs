//! Means and variances that stay accurate when the mean is large.
//!
//! One pass sums `x − pivot` and its square. The variance is then a difference, which cancels if the
//! pivot is far from the mean. The first pivot is 0. If it turns out to be too far, the pass is
//! repeated with the mean as the pivot, so only inputs with a large mean pay for a second pass.

use crate::reduce::{Sum, merge_four_vectors};
use std::ops::Add;
use tilework_simd::{Simd, lanes_mut, vector_array};

/// The most passes. Two repetitions bring the pivot within a rounding error of the mean.
pub(super) const MAX_PASS_COUNT: usize = 3;

/// The number of terms that a lane sums before the sum is added to a total.
const TERMS_PER_LANE: usize = 32;
/// The longest group for [`sum_four_moments`], whose totals are f32.
pub(super) const MAX_SHORT_GROUP_ELEMENTS: usize = 1024;

/// The sums of some values' differences from a pivot.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Moments {
    pub sum: f64,
    pub sum_of_squares: f64,
}

impl Add for Moments {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        let sum_of_squares = self.sum_of_squares + other.sum_of_squares;
        Self { sum: self.sum + other.sum, sum_of_squares }
    }
}

/// The function `(x − pivot) · scale + shift`, which maps a group to mean 0 and variance 1.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Standardizer {
    pub pivot: f32,
    pub scale: f32,
    pub shift: f32,
}

impl Standardizer {
    /// This function followed by `x · scale + bias`.
    #[inline(always)]
    pub fn then_affine(self, scale: f32, bias: f32) -> Self {
        Self { pivot: self.pivot, scale: self.scale * scale, shift: self.shift * scale + bias }
    }
}

/// How moments become a [`Standardizer`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Estimator {
    /// 1 / the number of elements in a group.
    pub inverse_count: f64,
    pub epsilon: f32,
    /// Whether the mean is subtracted. RMS normalisation takes it as 0.
    pub is_centered: bool,
}

impl Estimator {
    /// The mean of the differences from the pivot, and their variance.
    #[inline(always)]
    fn compute_mean_and_variance(self, moments: Moments) -> (f64, f64) {
        let mean = if self.is_centered { moments.sum * self.inverse_count } else { 0.0 };
        (mean, moments.sum_of_squares * self.inverse_count - mean * mean)
    }

    /// A better pivot, if the `moments` about `pivot` cancel or have overflowed.
    #[inline(always)]
    pub fn improve_pivot(self, pivot: f32, moments: Moments) -> Option<f32> {
        /// The largest mean² / variance. Cancellation multiplies the variance's error by one more.
        const MAX_CANCELLATION: f64 = 4.0;
        let (mean, variance) = self.compute_mean_and_variance(moments);
        let is_inaccurate = mean * mean > MAX_CANCELLATION * variance || variance == f64::INFINITY;
        (is_inaccurate && self.is_centered).then_some((f64::from(pivot) + mean) as f32)
    }

    #[inline(always)]
    pub fn create_standardizer(self, pivot: f32, moments: Moments) -> Standardizer {
        let (mean, variance) = self.compute_mean_and_variance(moments);
        // Unlike `max`, this keeps a NaN.
        let variance = if variance < 0.0 { 0.0 } else { variance };
        let scale = 1.0 / (variance as f32 + self.epsilon).sqrt();
        Standardizer { pivot, scale, shift: -(mean as f32) * scale }
    }
}

/// The moments of `values` about `pivot`.
#[inline(always)]
pub(super) fn sum_moments<S: Simd>(simd: S, values: &[f32], pivot: f32) -> Moments {
    /// The number of independent pairs of accumulators.
    const N: usize = 4;
    let (pivot, mut total) = (simd.splat(pivot), Moments::default());
    for block in values.chunks(TERMS_PER_LANE * N * S::LANES) {
        let (mut sums, mut squares) = ([simd.zero(); N], [simd.zero(); N]);
        let mut groups = block.chunks_exact(N * S::LANES);
        for group in &mut groups {
            let x = vector_array!(simd, |i| simd.sub(simd.read(&group[i * S::LANES..]), pivot));
            sums = vector_array!(simd, |i| simd.add(sums[i], x[i]));
            squares = vector_array!(simd, |i| simd.mul_add(x[i], x[i], squares[i]));
        }
        let mut sum = simd.add(simd.add(sums[0], sums[1]), simd.add(sums[2], sums[3]));
        let mut square =
            simd.add(simd.add(squares[0], squares[1]), simd.add(squares[2], squares[3]));
        for vector in groups.remainder().chunks(S::LANES) {
            let mut x = simd.sub(simd.read(vector), pivot);
            if vector.len() < S::LANES {
                x = simd.select_first(vector.len(), x, simd.zero());
            }
            (sum, square) = (simd.add(sum, x), simd.mul_add(x, x, square));
        }
        let (sum, sum_of_squares) = (simd.reduce_sum(sum).into(), simd.reduce_sum(square).into());
        total = total + Moments { sum, sum_of_squares };
    }
    total
}

/// The moments of four groups about 0. They share their loop and their horizontal sums, but each
/// group's result does not depend on the others.
///
/// # Safety
/// `len` elements are readable in each group.
#[inline(always)]
pub(super) unsafe fn sum_four_moments<S: Simd>(
    simd: S,
    groups: [*const f32; 4],
    len: usize,
) -> [Moments; 4] {
    const N: usize = 4;
    debug_assert!(len <= MAX_SHORT_GROUP_ELEMENTS);
    let (mut total, mut total_of_squares, mut index) = (simd.zero(), simd.zero(), 0);
    while index < len {
        let block_end = len.min(index + TERMS_PER_LANE * S::LANES);
        let (mut sums, mut squares) = ([simd.zero(); N], [simd.zero(); N]);
        macro_rules! accumulate {
            ($lane_count:expr) => {
                // SAFETY: both uses keep the lanes below `block_end`.
                let x = vector_array!(simd, |i| unsafe {
                    simd.load_up_to(groups[i].add(index), $lane_count)
                });
                sums = vector_array!(simd, |i| simd.add(sums[i], x[i]));
                squares = vector_array!(simd, |i| simd.mul_add(x[i], x[i], squares[i]));
                index += S::LANES;
            };
        }
        while index + S::LANES <= block_end {
            accumulate!(S::LANES);
        }
        if index < block_end {
            accumulate!(block_end - index);
        }
        total = simd.add(total, merge_four_vectors::<S, Sum>(simd, sums));
        total_of_squares = simd.add(total_of_squares, merge_four_vectors::<S, Sum>(simd, squares));
    }
    let (sums, squares) = (lanes_mut(&mut total), lanes_mut(&mut total_of_squares));
    std::array::from_fn(|i| Moments { sum: sums[i].into(), sum_of_squares: squares[i].into() })
}
