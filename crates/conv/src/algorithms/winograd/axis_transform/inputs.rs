//! Multiplication by Bᵀ.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use super::{StridedPtr, TransformBatch};
use crate::algorithms::winograd::arithmetic::{Arithmetic, Float, Pairs};
use crate::algorithms::winograd::points::Points;
use crate::filter::FilterShape;
use std::ops::Range;
use tilework_core::memory::CACHE_LINE_BYTES;
use tilework_simd::{Simd, optimization_barrier, prefetch, with_simd};

impl TransformBatch {
    /// Multiplies each sequence of `point_count` by Bᵀ.
    ///
    /// # Safety
    /// The points are readable in the source, and writable in `target`.
    pub unsafe fn transform_inputs(
        &self,
        shape: &FilterShape,
        point_count: usize,
        target: StridedPtr,
    ) {
        // SAFETY: the instance has `point_count` points.
        unsafe {
            dispatch_sizes!(
                shape,
                Pairs,
                [point_count],
                transform_scratch_batch(self, target),
                [1][2][3][4][5][6],
                [7][8][9]
            )
        }
    }

    /// As [`Self::transform_inputs`], for the first read of an image. Points outside `valid_points`
    /// are zeros. Returns the bits of the largest absolute f32 input, in whose order NaN is the largest.
    ///
    /// # Safety
    /// The valid points are readable in the source, and all points are writable in `target`.
    pub unsafe fn transform_pixels(
        &self,
        shape: &FilterShape,
        point_count: usize,
        valid_points: Range<usize>,
        target: StridedPtr,
    ) -> u32 {
        let valid_mask = (1u32 << valid_points.end) - (1 << valid_points.start);
        // SAFETY: the instance has `point_count` points, and the mask has the valid ones.
        unsafe {
            dispatch_sizes!(
                shape,
                Pairs,
                [point_count],
                transform_pixel_batch(self, valid_mask, target),
                [1][2][3][4][5][6],
                [7][8][9]
            )
        }
    }
}

/// # Safety
/// As for [`TransformBatch::transform_inputs`].
#[inline(always)]
unsafe fn transform_scratch_batch<S: Simd, A: Arithmetic, const N: usize>(
    simd: S,
    batch: &TransformBatch,
    target: StridedPtr,
) {
    let (batch, tail_start) = (*batch, batch.channel_count / S::LANES * S::LANES);
    macro_rules! transform_vectors {
        ($channels:expr, $lane_count:expr) => {
            // SAFETY: these lanes are channels of a sequence.
            for_each_vector!(batch, target, $channels, |from, to| unsafe {
                let x = load_points::<S, N>(simd, from, u32::MAX, $lane_count);
                transform_input_vector::<S, A, N>(simd, x, to, $lane_count)
            })
        };
    }
    transform_vectors!(0..tail_start, S::LANES);
    if tail_start < batch.channel_count {
        transform_vectors!(tail_start..batch.channel_count, batch.channel_count - tail_start);
    }
}

/// # Safety
/// As for [`TransformBatch::transform_pixels`]. Bit `i` of `valid_mask` is set if point `i` is valid.
#[inline(always)]
unsafe fn transform_pixel_batch<S: Simd, A: Arithmetic, const N: usize>(
    simd: S,
    batch: &TransformBatch,
    valid_mask: u32,
    target: StridedPtr,
) -> u32 {
    /// How far ahead each point's run is prefetched, in elements.
    const PREFETCH_DISTANCE: usize = 128;
    let (batch, tail_start) = (*batch, batch.channel_count / S::LANES * S::LANES);
    let prefetch_offset = match batch.sequence_count {
        1 => PREFETCH_DISTANCE as isize,
        _ => batch
            .source
            .sequence_stride
            .wrapping_mul(PREFETCH_DISTANCE.div_ceil(batch.channel_count) as isize),
    };
    let mut maximum = simd.zero();
    // A constant mask and a constant lane count each remove their tests from the loop.
    macro_rules! transform_vectors {
        ($channels:expr, $mask:expr, $lane_count:expr) => {
            // SAFETY: these lanes are channels of a sequence.
            for_each_vector!(batch, target, $channels, |from, to| unsafe {
                if from.start.addr() % CACHE_LINE_BYTES < size_of::<S::Vector>() {
                    let start = from.start.wrapping_offset(optimization_barrier(prefetch_offset));
                    for i in 0..N {
                        prefetch(StridedPtr { start, ..from }.locate_point(i));
                    }
                }
                let x = load_points::<S, N>(simd, from, $mask, $lane_count);
                if const { !A::IS_INTEGER } {
                    let mut largest = simd.abs(x[0]);
                    for i in 1..N {
                        largest = simd.max_bits(largest, simd.abs(x[i]));
                    }
                    maximum = simd.max_bits(maximum, largest);
                }
                transform_input_vector::<S, A, N>(simd, x, to, $lane_count)
            })
        };
    }
    if const { S::HAS_SPECIALIZED_KERNELS } && valid_mask == (1 << N) - 1 {
        transform_vectors!(0..tail_start, u32::MAX, S::LANES);
    } else {
        transform_vectors!(0..tail_start, valid_mask, S::LANES);
    }
    if tail_start < batch.channel_count {
        transform_vectors!(
            tail_start..batch.channel_count,
            valid_mask,
            batch.channel_count - tail_start
        );
    }
    for level in 0..S::LANES.ilog2() {
        maximum = simd.max_bits(maximum, simd.swap_lanes(maximum, 1 << level));
    }
    simd.first_lane(maximum).to_bits()
}

/// # Safety
/// Up to `lane_count` channels are readable at the valid points of the first sequence of `source`.
#[inline(always)]
unsafe fn load_points<S: Simd, const N: usize>(
    simd: S,
    source: StridedPtr,
    valid_mask: u32,
    lane_count: usize,
) -> [S::Vector; N] {
    let mut x = [simd.zero(); N];
    for i in 0..N {
        if valid_mask >> i & 1 == 1 {
            // SAFETY: point `i` is valid.
            x[i] = unsafe { simd.load_up_to(source.locate_point(i), lane_count) };
        }
    }
    x
}

/// # Safety
/// Up to `lane_count` channels are writable at all points of the first sequence of `target`.
#[inline(always)]
unsafe fn transform_input_vector<S: Simd, A: Arithmetic, const N: usize>(
    simd: S,
    x: [S::Vector; N],
    target: StridedPtr,
    lane_count: usize,
) {
    let points = const { &Points::new(N, A::IS_INTEGER) };
    let (mut address, stride) = (target.start, target.point_stride);
    // Each result is stored at once, which frees its register.
    // SAFETY: `address` steps through the `N` points of the target.
    unsafe {
        if points.first_pair == 1 {
            let at_zero = sum_even_terms::<S, A>(simd, &x, &points.all_pairs, points.pair_count);
            simd.store_up_to(address, lane_count, at_zero);
            address = address.offset(stride);
        }
        for pair in 0..points.pair_count {
            let (coefficients, degree) = (&points.other_pairs[pair], points.pair_count - 1);
            let low = sum_even_terms::<S, A>(simd, &x[points.first_pair..], coefficients, degree);
            let high =
                sum_even_terms::<S, A>(simd, &x[points.first_pair + 1..], coefficients, degree);
            let p = points.pairs[pair];
            simd.store_up_to(address, lane_count, A::add_scaled(simd, high, p, low));
            simd.store_up_to(
                address.offset(stride),
                lane_count,
                A::add_scaled(simd, high, -p, low),
            );
            address = address.offset(2 * stride);
        }
        let at_infinity = sum_even_terms::<S, A>(
            simd,
            &x[points.first_pair..],
            &points.all_pairs,
            points.pair_count,
        );
        simd.store_up_to(address, lane_count, at_infinity);
    }
}

/// Σ `coefficients[k]` · `x[2k]` for k up to `degree`, whose coefficient is 1.
#[inline(always)]
fn sum_even_terms<S: Simd, A: Arithmetic>(
    simd: S,
    x: &[S::Vector],
    coefficients: &[f32],
    degree: usize,
) -> S::Vector {
    let mut sum = x[2 * degree];
    for k in 0..degree {
        sum = A::add_scaled(simd, sum, coefficients[k], x[2 * k]);
    }
    sum
}
