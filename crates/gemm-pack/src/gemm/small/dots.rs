//! Each element of C as a dot product, for a few rows of A and one column of B at a time.

use crate::gemm::problem::{GemmShape, LinearGemm};
use crate::kernel::reduce_to_lanes;
use tilework_simd::{Backend, Simd, lanes_mut, with_simd};

/// The dot products that share their loads of B and their horizontal sums.
pub(super) const TILE_ROWS: usize = 4;
/// The interleaved sums of each dot product, which hide the latency of a multiply-add.
const PARTIAL_SUM_COUNT: usize = 3;

/// # Safety
/// `gemm` is valid, A has contiguous rows, and B has contiguous columns.
#[inline(always)]
pub(super) unsafe fn compute(backend: Backend, gemm: &LinearGemm) {
    debug_assert!(gemm.a.has_contiguous_rows() && gemm.b.t().has_contiguous_rows());
    let m = gemm.c.row_count;
    // SAFETY: the bands are the whole tiles, and then the remaining rows.
    unsafe {
        if m >= TILE_ROWS {
            with_simd!(backend, |simd| for band in 0..gemm.c.row_count / TILE_ROWS {
                compute_band::<_, TILE_ROWS>(simd, *gemm, band * TILE_ROWS)
            });
        }
        match m % TILE_ROWS {
            3 => with_simd!(backend, |simd| compute_band::<_, 3>(simd, *gemm, m - 3)),
            2 => with_simd!(backend, |simd| compute_band::<_, 2>(simd, *gemm, m - 2)),
            1 => with_simd!(backend, |simd| compute_band::<_, 1>(simd, *gemm, m - 1)),
            _ => {}
        }
    }
}

/// # Safety
/// As for [`compute`], and the `MR` rows from `row` on are in C.
#[inline(always)]
unsafe fn compute_band<S: Simd, const MR: usize>(simd: S, gemm: LinearGemm, row: usize) {
    let (GemmShape { n, k, .. }, mut rows) = (gemm.shape(), [gemm.a.start; MR]);
    for i in 0..MR {
        rows[i] = gemm.a.at(row + i, 0);
    }
    for j in 0..n {
        // SAFETY: the rows and the column have `k` contiguous elements, and each result is in C.
        unsafe {
            let dots = compute_dots(simd, &rows, gemm.b.at(0, j), k);
            let mut dots = simd.mul(dots, simd.splat(gemm.alpha));
            for (i, &dot) in lanes_mut(&mut dots)[..MR].iter().enumerate() {
                let c = gemm.c.at(row + i, j);
                *c = if gemm.beta == 0.0 { dot } else { dot + gemm.beta * *c };
            }
        }
    }
}

/// A vector whose lane `i` is the dot product of `rows[i]` and `column`.
///
/// # Safety
/// `len` elements are readable from each of them.
#[inline(always)]
unsafe fn compute_dots<S: Simd, const MR: usize>(
    simd: S,
    rows: &[*mut f32; MR],
    column: *const f32,
    len: usize,
) -> S::Vector {
    macro_rules! accumulate {
        ($sums:expr, $k:expr, $lane_count:expr) => {{
            let b = simd.load_up_to(column.add($k), $lane_count);
            for i in 0..MR {
                $sums[i] = simd.mul_add(simd.load_up_to(rows[i].add($k), $lane_count), b, $sums[i]);
            }
        }};
    }
    let (mut sums, mut k) = ([simd.zero(); MR], 0);
    // SAFETY: the conditions keep every loaded lane below `len`.
    unsafe {
        if len >= 2 * PARTIAL_SUM_COUNT * S::LANES {
            let mut partial_sums = [sums; PARTIAL_SUM_COUNT];
            while k + PARTIAL_SUM_COUNT * S::LANES <= len {
                for part in 0..PARTIAL_SUM_COUNT {
                    accumulate!(partial_sums[part], k, S::LANES);
                    k += S::LANES;
                }
            }
            let [first, second, third] = partial_sums;
            for i in 0..MR {
                sums[i] = simd.add(simd.add(first[i], second[i]), third[i]);
            }
        }
        while k + S::LANES <= len {
            accumulate!(sums, k, S::LANES);
            k += S::LANES;
        }
        if k < len {
            accumulate!(sums, k, (len - k) % S::LANES);
        }
    }
    reduce_to_lanes(simd, &sums)
}
