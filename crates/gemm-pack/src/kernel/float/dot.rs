//! The dot-product kernel: `MR` rows of A times up to four columns of B, one vector of k at a time.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use super::args::{FloatKernelArgs, TileGrid};
use tilework_core::epilogue::TilePosition;
use tilework_simd::Simd;

/// A [`TileKernel`](super::args::TileKernel) for tiles of `MR` rows by `NR` columns.
///
/// # Safety
/// As for every `TileKernel`. B's columns are contiguous.
pub(super) unsafe fn compute_dot_tiles<S: Simd, const MR: usize, const NR: usize>(
    args: &FloatKernelArgs<'_>,
    grid: &TileGrid,
) {
    // SAFETY: a `TileKernel` runs only on a CPU with `S`.
    unsafe {
        let simd = S::assume_available();
        simd.with_features(
            #[inline(always)]
            || compute_grid::<S, MR, NR>(simd, args, grid),
        )
    }
}

/// # Safety
/// As for [`compute_dot_tiles`].
#[inline(always)]
unsafe fn compute_grid<S: Simd, const MR: usize, const NR: usize>(
    simd: S,
    args: &FloatKernelArgs<'_>,
    grid: &TileGrid,
) {
    let (group, rhs) = (&args.rows, args.rhs);
    // If A exceeds L2, a tile takes rows that are far apart. Each of its rows then walks through
    // consecutive rows of A from tile to tile, in a stream that the hardware prefetcher can follow.
    let (tile_step, row_step) =
        if group.lhs_exceeds_l2 { (1, grid.row_tile_count) } else { (grid.tile_height, 1) };
    for row_tile in 0..grid.row_tile_count {
        // SAFETY: in either order, the tiles cover exactly the grid's rows.
        let rows = unsafe { grid.resolve_rows::<MR>(group, row_tile * tile_step, row_step) };
        for column in (grid.first_column..).step_by(NR).take(grid.column_tile_count) {
            let mut sums = [[simd.zero(); NR]; MR];
            for segment in group.segments {
                let (mut a, mut b) = ([group.lhs; MR], [rhs.start; NR]);
                for i in 0..MR {
                    let offset = rows.lhs[i] as isize * group.lhs_stride + segment.lhs_offset;
                    a[i] = a[i].wrapping_offset(offset);
                }
                for j in 0..NR {
                    let offset = (column + j) as isize * rhs.panel_stride;
                    b[j] = b[j].wrapping_byte_offset(offset).wrapping_add(segment.rhs_row);
                }
                let tail_start = segment.len / S::LANES * S::LANES;
                // SAFETY: `a` and `b` point to the segment, and the steps stay below its length.
                unsafe {
                    for k in (0..tail_start).step_by(S::LANES) {
                        accumulate_step(simd, &mut sums, &a, &b, k, S::LANES);
                    }
                    if tail_start < segment.len {
                        let lane_count = segment.len - tail_start;
                        accumulate_step(simd, &mut sums, &a, &b, tail_start, lane_count);
                    }
                }
            }
            let mut tile = [[simd.zero()]; MR];
            for i in 0..MR {
                tile[i][0] = reduce_to_lanes(simd, &sums[i]);
            }
            let position = TilePosition {
                rows: rows.output,
                row_count: grid.tile_height,
                column,
                last_lanes: NR,
            };
            // SAFETY: the tile is in the grid, which is inside the output.
            unsafe { group.epilogue.store_tile(simd, tile, &position) };
        }
    }
}

/// # Safety
/// `lane_count` elements from `k` on are readable in every row and column.
#[inline(always)]
unsafe fn accumulate_step<S: Simd, const MR: usize, const NR: usize>(
    simd: S,
    sums: &mut [[S::Vector; NR]; MR],
    rows: &[*const f32; MR],
    columns: &[*const f32; NR],
    k: usize,
    lane_count: usize,
) {
    let (mut a, mut b) = ([simd.zero(); MR], [simd.zero(); NR]);
    // The operand with fewer vectors stays in registers, and the other is streamed.
    for outer in 0..MR.max(NR) {
        for inner in 0..MR.min(NR) {
            let (i, j) = if MR >= NR { (outer, inner) } else { (inner, outer) };
            // SAFETY: each load reads `lane_count` elements from `k` on.
            unsafe {
                if i == 0 {
                    b[j] = simd.load_up_to(columns[j].add(k), lane_count);
                }
                if j == 0 {
                    a[i] = simd.load_up_to(rows[i].add(k), lane_count);
                }
            }
            sums[i][j] = simd.mul_add(a[i], b[j], sums[i][j]);
        }
    }
}

/// A vector whose lane `j` is the horizontal sum of `sums[j]`.
#[inline(always)]
pub(crate) fn reduce_to_lanes<S: Simd, const NR: usize>(
    simd: S,
    sums: &[S::Vector; NR],
) -> S::Vector {
    let mut padded = [simd.zero(); 4];
    padded[..NR].copy_from_slice(sums);
    let [a, b, c, d] = simd.transpose_quads(padded);
    let mut totals = simd.add(simd.add(a, b), simd.add(c, d));
    for level in 2..S::LANES.ilog2() {
        totals = simd.add(totals, simd.swap_lanes(totals, 1 << level));
    }
    totals
}
