//! Each row of C as a linear combination of a few rows of B, whose coefficients stay in registers.
//!
//! A longer reduction updates C a chunk of rows at a time, which streams B in memory order.

use crate::gemm::problem::{GemmShape, LinearGemm};
use std::ops::Range;
use tilework_simd::{Backend, Simd, with_simd};

/// Up to this depth, the update's loads of B take no longer than its stores, whatever the shape.
pub(super) const MAX_SHORT_DEPTH: usize = 3;
/// The most rows of B in one update.
pub(super) const CHUNK_DEPTH: usize = 8;

/// # Safety
/// `gemm` is valid, and B and C have contiguous rows.
#[inline(always)]
pub(super) unsafe fn compute(backend: Backend, gemm: &LinearGemm) {
    debug_assert!(gemm.b.has_contiguous_rows() && gemm.c.has_contiguous_rows());
    macro_rules! dispatch {
        ($($depth:literal)*) => {
            match gemm.a.column_count {
                $($depth => with_simd!(backend, |simd| update::<_, $depth>(simd, *gemm)),)*
                _ => compute_in_chunks(backend, gemm),
            }
        };
    }
    // SAFETY: each arm has the GEMM's depth.
    unsafe { dispatch!(1 2 3 4 5 6 7) }
}

/// # Safety
/// As for [`compute`].
#[inline(never)]
unsafe fn compute_in_chunks(backend: Backend, gemm: &LinearGemm) {
    let (GemmShape { m, n, k }, mut start) = (gemm.shape(), 0);
    let select_chunk = |rows: Range<usize>| {
        let beta = if rows.start == 0 { gemm.beta } else { 1.0 };
        let (a, b) = (gemm.a.block(0..m, rows.clone()), gemm.b.block(rows, 0..n));
        LinearGemm { a, b, beta, ..*gemm }
    };
    // SAFETY: the chunks are consecutive parts of the reduction, and the first initialises C.
    unsafe {
        with_simd!(backend, |simd| while start + CHUNK_DEPTH <= k {
            update::<_, CHUNK_DEPTH>(simd, select_chunk(start..start + CHUNK_DEPTH));
            start += CHUNK_DEPTH;
        });
        if start < k {
            compute(backend, &select_chunk(start..k));
        }
    }
}

/// # Safety
/// As for [`compute`], and the depth is `K`.
#[inline(always)]
unsafe fn update<S: Simd, const K: usize>(simd: S, gemm: LinearGemm) {
    // SAFETY: each function has its condition on the column count.
    unsafe {
        if gemm.c.column_count < S::LANES {
            update_narrow_rows::<S, K>(simd, &gemm)
        } else if const { K <= MAX_SHORT_DEPTH } && gemm.alpha == 1.0 && gemm.beta == 0.0 {
            // Constant factors take their tests and multiplications out of the loops.
            update_wide_rows::<S, K>(simd, &LinearGemm { alpha: 1.0, beta: 0.0, ..gemm })
        } else {
            update_wide_rows::<S, K>(simd, &gemm)
        }
    }
}

/// # Safety
/// As for [`update`], and C has at least `S::LANES` columns.
#[inline(always)]
unsafe fn update_wide_rows<S: Simd, const K: usize>(simd: S, gemm: &LinearGemm) {
    const UNROLL: usize = 4;
    let (GemmShape { m, n, .. }, mut b) = (gemm.shape(), [gemm.b.start; K]);
    for k in 0..K {
        b[k] = gemm.b.at(k, 0);
    }
    let last_column = n - S::LANES;
    for row in 0..m {
        // SAFETY: `row` is a row of A and C, and no vector starts after `last_column`.
        unsafe {
            let (a, c) = (splat_row::<S, K>(simd, gemm, row), gemm.c.at(row, 0));
            macro_rules! compute_vector {
                ($column:expr) => {{
                    let rows = load_rows::<S, K>(simd, &b, $column, S::LANES);
                    combine(simd, gemm, &a, &rows, c.add($column), S::LANES)
                }};
            }
            // The last vector may overlap the one before it, so it reads C before that is stored.
            let (last, mut column) = (compute_vector!(last_column), 0);
            while const { K <= MAX_SHORT_DEPTH } && column + UNROLL * S::LANES <= last_column {
                for _ in 0..UNROLL {
                    simd.store(c.add(column), compute_vector!(column));
                    column += S::LANES;
                }
            }
            while column < last_column {
                simd.store(c.add(column), compute_vector!(column));
                column += S::LANES;
            }
            simd.store(c.add(last_column), last);
        }
    }
}

/// # Safety
/// As for [`update`], and C has fewer than `S::LANES` columns.
#[inline(always)]
unsafe fn update_narrow_rows<S: Simd, const K: usize>(simd: S, gemm: &LinearGemm) {
    let (GemmShape { m, n, .. }, mut b) = (gemm.shape(), [gemm.b.start; K]);
    for k in 0..K {
        b[k] = gemm.b.at(k, 0);
    }
    // SAFETY: `n` lanes are a row of B or C, and a whole vector is stored only where it ends in C.
    unsafe {
        let (rows, mut row) = (load_rows::<S, K>(simd, &b, 0, n), 0);
        // The extra lanes of a whole vector land in the next rows, which are written later.
        if gemm.beta == 0.0 && gemm.c.row_stride == n as isize {
            while row * n + S::LANES <= m * n {
                let (a, c) = (splat_row(simd, gemm, row), gemm.c.at(row, 0));
                simd.store(c, combine(simd, gemm, &a, &rows, c, n));
                row += 1;
            }
        }
        for row in row..m {
            let (a, c) = (splat_row(simd, gemm, row), gemm.c.at(row, 0));
            simd.store_partial(c, n, combine(simd, gemm, &a, &rows, c, n));
        }
    }
}

/// # Safety
/// The first `K` elements of A's `row` are readable.
#[inline(always)]
unsafe fn splat_row<S: Simd, const K: usize>(
    simd: S,
    gemm: &LinearGemm,
    row: usize,
) -> [S::Vector; K] {
    let mut coefficients = [simd.zero(); K];
    for k in 0..K {
        // SAFETY: `k` is below `K`.
        coefficients[k] = simd.splat(unsafe { *gemm.a.at(row, k) });
    }
    coefficients
}

/// # Safety
/// `lane_count` elements from `column` on are readable in each of `rows`.
#[inline(always)]
unsafe fn load_rows<S: Simd, const K: usize>(
    simd: S,
    rows: &[*mut f32; K],
    column: usize,
    lane_count: usize,
) -> [S::Vector; K] {
    let mut vectors = [simd.zero(); K];
    for k in 0..K {
        // SAFETY: only those elements are read.
        vectors[k] = unsafe { simd.load_up_to(rows[k].add(column), lane_count) };
    }
    vectors
}

/// `alpha · Σ a[k] · b[k] + beta · c`.
///
/// # Safety
/// Unless `gemm.beta` is 0, `lane_count` elements from `c` on are readable.
#[inline(always)]
unsafe fn combine<S: Simd, const K: usize>(
    simd: S,
    gemm: &LinearGemm,
    a: &[S::Vector; K],
    b: &[S::Vector; K],
    c: *const f32,
    lane_count: usize,
) -> S::Vector {
    let mut sum = simd.mul(a[0], b[0]);
    for k in 1..K {
        sum = simd.mul_add(a[k], b[k], sum);
    }
    let scaled = simd.mul(sum, simd.splat(gemm.alpha));
    match gemm.beta {
        0.0 => scaled,
        // SAFETY: `beta` is not 0.
        beta => simd.mul_add(simd.splat(beta), unsafe { simd.load_up_to(c, lane_count) }, scaled),
    }
}
