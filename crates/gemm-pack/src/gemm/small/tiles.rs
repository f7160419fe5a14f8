//! Register tiles of outer products, on operands that are read in place.

use crate::gemm::problem::{GemmShape, LinearGemm};
use tilework_core::epilogue::TilePosition;
use tilework_simd::{Backend, Simd, with_simd};

/// The row count of the main tile.
pub(super) const TILE_ROWS: usize = 4;
/// Below this depth, out-of-order execution overlaps successive tiles' dependency chains.
pub(super) const MIN_SPLIT_DEPTH: usize = 16;

/// # Safety
/// `gemm` is valid, and B and C have contiguous rows.
#[inline(always)]
pub(super) unsafe fn compute(backend: Backend, gemm: &LinearGemm) {
    debug_assert!(gemm.b.has_contiguous_rows() && gemm.c.has_contiguous_rows());
    let m = gemm.c.row_count;
    // SAFETY: the bands are the whole tiles, and then the remaining rows.
    unsafe {
        if m >= TILE_ROWS {
            with_simd!(backend, |simd| for band in 0..gemm.c.row_count / TILE_ROWS {
                compute_band::<_, TILE_ROWS>(simd, &{ *gemm }, band * TILE_ROWS)
            });
        }
        match m % TILE_ROWS {
            3 => with_simd!(backend, |simd| compute_band::<_, 3>(simd, &{ *gemm }, m - 3)),
            2 => with_simd!(backend, |simd| compute_band::<_, 2>(simd, &{ *gemm }, m - 2)),
            1 => with_simd!(backend, |simd| compute_band::<_, 1>(simd, &{ *gemm }, m - 1)),
            _ => {}
        }
    }
}

/// The columns of a tile.
#[derive(Clone, Copy)]
struct TileColumns {
    first: usize,
    /// The number of lanes per vector that are loaded from B, and that are stored to C.
    loaded_lanes: usize,
    stored_lanes: usize,
}

/// Computes `MR` rows from `row` on.
///
/// # Safety
/// As for [`compute`]. Those rows are in C, and the rows after them are yet to be computed.
#[inline(always)]
unsafe fn compute_band<S: Simd, const MR: usize>(simd: S, gemm: &LinearGemm, row: usize) {
    let GemmShape { m, n, .. } = gemm.shape();
    let tail_start = n / S::LANES * S::LANES;
    let whole = |first| TileColumns { first, loaded_lanes: S::LANES, stored_lanes: S::LANES };
    // SAFETY: every tile loads only columns below `n`, and stores only elements of C.
    unsafe {
        if tail_start < n {
            // The N remainder is computed first, with an unmasked store if possible. The extra lanes
            // land in the next rows of C, which are written later. That requires beta = 0, ldc = n.
            let tail = TileColumns { loaded_lanes: n - tail_start, ..whole(tail_start) };
            let is_dense = gemm.beta == 0.0 && gemm.c.row_stride == n as isize;
            if is_dense && (row + MR - 1) * n + tail_start + S::LANES <= m * n {
                compute_tile::<S, MR, 1>(simd, gemm, row, tail);
            } else {
                let tail = TileColumns { stored_lanes: n - tail_start, ..tail };
                compute_tile::<S, MR, 1>(simd, gemm, row, tail);
            }
        }
        let mut column = 0;
        while column + 2 * S::LANES <= tail_start {
            compute_tile::<S, MR, 2>(simd, gemm, row, whole(column));
            column += 2 * S::LANES;
        }
        if column < tail_start {
            compute_tile::<S, MR, 1>(simd, gemm, row, whole(column));
        }
    }
}

/// # Safety
/// As for [`compute_band`]. The loaded lanes are columns of B, and the stored lanes elements of C.
#[inline(always)]
unsafe fn compute_tile<S: Simd, const MR: usize, const NV: usize>(
    simd: S,
    gemm: &LinearGemm,
    row: usize,
    columns: TileColumns,
) {
    macro_rules! accumulate {
        ($tile:expr, $k:expr) => {
            for v in 0..NV {
                let source = gemm.b.at($k, 0).wrapping_add(columns.first + v * S::LANES);
                // SAFETY: `k` is below the depth, the lanes are columns of B, and the rows are in A.
                unsafe {
                    let b = simd.load_up_to(source, columns.loaded_lanes);
                    for i in 0..MR {
                        $tile[i][v] = simd.mul_add(simd.splat(*gemm.a.at(row + i, $k)), b, $tile[i][v]);
                    }
                }
            }
        };
    }
    let (depth, mut tile, mut k) = (gemm.a.column_count, [[simd.zero(); NV]; MR], 0);
    // One vector for each row would wait for its multiply-adds, so odd rows of B get a second sum.
    if const { NV == 1 } && depth >= MIN_SPLIT_DEPTH {
        let mut odd_sums = tile;
        while k + 2 <= depth {
            accumulate!(tile, k);
            accumulate!(odd_sums, k + 1);
            k += 2;
        }
        for i in 0..MR {
            tile[i][0] = simd.add(tile[i][0], odd_sums[i][0]);
        }
    }
    for k in k..depth {
        accumulate!(tile, k);
    }
    // The epilogue stores the last tile row first. Reversing the rows makes that the first row of C,
    // so that a row's extra lanes never overwrite a finished one.
    tile.reverse();
    let position = TilePosition {
        rows: std::array::from_fn(|i| row + MR - 1 - i),
        row_count: MR,
        column: columns.first,
        last_lanes: columns.stored_lanes,
    };
    // SAFETY: the stored lanes are elements of C, which is the only matrix that the epilogue reads.
    unsafe { gemm.fused_epilogue().store_tile(simd, tile, &position) };
}
