//! The outer-product kernel: for each k, `MR` broadcast values of A times `NV` vectors of B.
//!
//! Conditions in `const` blocks keep the dead branch out of LLVM, which shortens the build.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use super::args::{FloatKernelArgs, TileGrid, TileRows};
use super::rhs_load::RhsLoad;
use crate::kernel::micro_kernel::Segment;
use tilework_core::epilogue::{FusedEpilogue, TilePosition};
use tilework_core::memory::CACHE_LINE_BYTES;
use tilework_simd::{Simd, optimization_barrier, prefetch};

/// A [`TileKernel`](super::args::TileKernel) for tiles of `MR` rows by `NV` vectors.
///
/// # Safety
/// As for every `TileKernel`. `L` is the format of B.
pub(super) unsafe fn compute_outer_tiles<S: Simd, L: RhsLoad, const MR: usize, const NV: usize>(
    args: &FloatKernelArgs<'_>,
    grid: &TileGrid,
) {
    // With a short reduction, tile set-up costs as much as the K loop. So the tiles that fill most
    // registers have two more versions, whose constants remove most of it.
    macro_rules! compute {
        ($is_fast_path:literal, $is_plain:literal) => {
            // SAFETY: a `TileKernel` runs only on a CPU with `S`, and the version's conditions hold.
            unsafe {
                let simd = S::assume_available();
                simd.with_features(
                    #[inline(always)]
                    || compute_grid::<S, L, MR, NV, $is_fast_path, $is_plain>(simd, args, grid),
                )
            }
        };
    }
    let epilogue = &args.rows.epilogue;
    if const { S::HAS_SPECIALIZED_KERNELS && L::HAS_FAST_PATH && fills_most_registers::<S>(MR, NV) }
        && grid.tile_height == MR
        && args.rows.indirection.is_empty()
        && epilogue.alpha == 1.0
    {
        if const { NV == S::PANEL_VECTORS }
            && let [segment] = args.rows.segments
            && segment.len as isize % const { select_unroll_factor::<S>(MR, NV) } == 0
            && grid.last_lanes == S::LANES
            && (epilogue.column_bias.is_null() && epilogue.row_bias.is_null())
            && (epilogue.clamp.is_none() && !epilogue.exceeds_l2)
        {
            compute!(true, true)
        } else {
            compute!(true, false)
        }
    } else {
        compute!(false, false)
    }
}

const fn fills_most_registers<S: Simd>(mr: usize, nv: usize) -> bool {
    mr >= nv && (8 * mr * nv >= 5 * S::REGISTER_COUNT || mr * nv == 8)
}

/// Only tiles with few multiply-adds per instruction of loop overhead need an unrolled K loop.
const fn select_unroll_factor<S: Simd>(mr: usize, nv: usize) -> isize {
    let has_short_steps =
        (S::REGISTER_COUNT == 16 && (mr * nv >= 9 || (mr == 2 && nv == 4))) || (mr == 8 && nv <= 2);
    if S::HAS_SPECIALIZED_KERNELS && has_short_steps { 4 } else { 1 }
}

/// # Safety
/// As for [`compute_outer_tiles`]. If `IS_FAST_PATH`, the tiles have `MR` rows, there is no
/// indirection, and alpha is 1. If `IS_PLAIN`, there is also one segment of whole unrolled steps, the
/// vectors are whole, and the epilogue has at most an addend.
#[inline(always)]
unsafe fn compute_grid<
    S: Simd,
    L: RhsLoad,
    const MR: usize,
    const NV: usize,
    const IS_FAST_PATH: bool,
    const IS_PLAIN: bool,
>(
    simd: S,
    args: &FloatKernelArgs<'_>,
    grid: &TileGrid,
) {
    let (group, rhs, mut epilogue, mut grid) = (&args.rows, args.rhs, args.rows.epilogue, *grid);
    if IS_FAST_PATH {
        (epilogue.alpha, grid.tile_height) = (1.0, MR);
    }
    let only_segment = [if IS_PLAIN { group.segments[0] } else { Segment::default() }];
    let segments = if IS_PLAIN { &only_segment } else { group.segments };
    if IS_PLAIN {
        (epilogue.column_bias, epilogue.row_bias) = (std::ptr::null(), std::ptr::null());
        (epilogue.clamp, epilogue.exceeds_l2, grid.last_lanes) = (None, false, S::LANES);
    }
    let unroll = const { select_unroll_factor::<S>(MR, NV) };
    let prefetcher = Prefetcher::new::<MR>(args, &grid, IS_FAST_PATH && !IS_PLAIN);
    let prefetch_offset = args.prefetch_offset.map_or(0, isize::from);

    for row_tile in 0..grid.row_tile_count {
        // On the fast path, rows are constant offsets from the tile's first, which saves multiplies.
        let first_row = if IS_FAST_PATH { grid.first_row + row_tile * MR } else { 0 };
        let rows = if IS_FAST_PATH {
            TileRows { lhs: std::array::from_fn(|i| i), output: std::array::from_fn(|i| i) }
        } else {
            // SAFETY: the tile is in the grid, whose rows the indirection buffer covers.
            unsafe { grid.resolve_rows::<MR>(group, row_tile * grid.tile_height, 1) }
        };
        let epilogue = epilogue.skip_rows(first_row);
        let lhs_stride = optimization_barrier(group.lhs_stride);
        let mut lhs_rows = [group.lhs.wrapping_offset(first_row as isize * lhs_stride); MR];
        for i in 0..MR {
            lhs_rows[i] = lhs_rows[i].wrapping_offset(rows.lhs[i] as isize * lhs_stride);
        }
        let prefetch_start = (grid.first_row_tile + row_tile) as isize * prefetcher.bytes_per_k;
        let mut panel_offset =
            grid.first_column as isize / (S::PANEL_VECTORS * S::LANES) as isize * rhs.panel_stride;

        for column_tile in 0..grid.column_tile_count {
            let is_last = column_tile + 1 == grid.column_tile_count;
            let position = TilePosition {
                rows: rows.output,
                row_count: grid.tile_height,
                column: grid.first_column + column_tile * NV * S::LANES,
                last_lanes: if is_last { grid.last_lanes } else { S::LANES },
            };
            if epilogue.exceeds_l2 {
                prefetch_tile_below(&epilogue, &position, NV * S::LANES);
            }
            let mut tile = [[simd.zero(); NV]; MR];
            for &Segment { lhs_offset, rhs_row, len } in segments {
                let start = rhs
                    .start
                    .wrapping_byte_offset(panel_offset + rhs_row as isize * rhs.row_stride);
                let mut prefetch_ptr = if prefetcher.targets_lhs {
                    let next_rows = lhs_rows[MR - 1].wrapping_offset(group.lhs_stride + lhs_offset);
                    next_rows
                        .wrapping_byte_offset((column_tile * len) as isize * prefetcher.bytes_per_k)
                } else {
                    start.wrapping_byte_offset(prefetch_offset + prefetch_start * len as isize)
                };
                let mut row = RhsRow {
                    start,
                    panel_stride: rhs.panel_stride,
                    last_lanes: position.last_lanes,
                };
                let (mut k, end) = (lhs_offset, lhs_offset + len as isize);
                while const { !IS_PLAIN && select_unroll_factor::<S>(MR, NV) > 1 }
                    && (end - k) & (unroll - 1) != 0
                {
                    // SAFETY: `k` and `row` are inside the segment.
                    unsafe {
                        accumulate_step::<S, L, MR, NV>(simd, &mut tile, &lhs_rows, k, 0, row)
                    };
                    k = optimization_barrier(k + 1);
                    row.start = row.start.wrapping_byte_offset(rhs.row_stride);
                }
                while k < end {
                    // At least two row tiles divide the lines between them, so each takes half.
                    let bytes =
                        unroll as usize * NV.min(S::PANEL_VECTORS) * S::LANES * L::ELEMENT_BYTES;
                    for panel in 0..if MR > 1 { NV.div_ceil(S::PANEL_VECTORS) } else { 0 } {
                        let first =
                            prefetch_ptr.wrapping_byte_offset(panel as isize * rhs.panel_stride);
                        for line in 0..bytes.div_ceil(2 * CACHE_LINE_BYTES) {
                            prefetch(first.wrapping_byte_add(line * CACHE_LINE_BYTES));
                        }
                    }
                    // LLVM would not unroll a loop over the longer steps of the integer formats.
                    macro_rules! accumulate_steps {
                        ($($i:literal)*) => {$(if const { $i < select_unroll_factor::<S>(MR, NV) } {
                            // SAFETY: a multiple of `unroll` steps is left in the segment.
                            unsafe {
                                accumulate_step::<S, L, MR, NV>(simd, &mut tile, &lhs_rows, k, $i, row)
                            };
                            let next = optimization_barrier(row.start.addr() as isize + rhs.row_stride);
                            row.start = row.start.with_addr(next as usize);
                        })*};
                    }
                    accumulate_steps!(0 1 2 3);
                    k = optimization_barrier(k + unroll);
                    prefetch_ptr =
                        prefetch_ptr.wrapping_byte_offset(unroll * prefetcher.bytes_per_k);
                }
            }
            let panel_count = (NV / S::PANEL_VECTORS) as isize;
            panel_offset = optimization_barrier(panel_offset + panel_count * rhs.panel_stride);
            // SAFETY: the tile is in the grid, which is inside the output.
            unsafe {
                if const { L::HAS_COLUMN_SCALE } {
                    epilogue.scale_columns(simd, &mut tile, &position);
                }
                if const { L::IS_INTEGER } {
                    epilogue.store_integer_tile(simd, tile, &position)
                } else {
                    epilogue.store_tile(simd, tile, &position)
                }
            }
        }
    }
}

/// What the K loop prefetches: the next block of B if there is one, or else the next rows of A.
struct Prefetcher {
    targets_lhs: bool,
    /// How far the prefetch address advances for each k.
    bytes_per_k: isize,
}

impl Prefetcher {
    #[inline(always)]
    fn new<const MR: usize>(
        args: &FloatKernelArgs<'_>,
        grid: &TileGrid,
        may_target_lhs: bool,
    ) -> Self {
        if args.prefetch_offset.is_some() {
            // A single row tile prefetches half, and leaves the rest to the hardware prefetcher.
            let bytes_per_k = args.rhs.row_stride / grid.total_row_tile_count.max(2) as isize + 1;
            return Self { targets_lhs: false, bytes_per_k };
        }
        if may_target_lhs
            && args.rows.epilogue.exceeds_l2
            && let Some(segment) = args.rows.segments.first()
            && let tile_bytes =
                (args.rows.lhs_stride as usize).saturating_mul(size_of::<f32>() * MR)
            && let bytes_per_k = tile_bytes.div_ceil((grid.column_tile_count * segment.len).max(1))
            && bytes_per_k <= CACHE_LINE_BYTES / 2
        {
            return Self { targets_lhs: true, bytes_per_k: bytes_per_k as isize };
        }
        Self { targets_lhs: false, bytes_per_k: 0 }
    }
}

/// Prefetches the output and the addend of the tile below `position`. A short reduction would not
/// hide the latency of its own tile's lines.
#[inline(always)]
fn prefetch_tile_below<const MR: usize>(
    epilogue: &FusedEpilogue,
    position: &TilePosition<MR>,
    tile_width: usize,
) {
    const ELEMENTS_PER_LINE: usize = CACHE_LINE_BYTES / size_of::<f32>();
    let output = (epilogue.output.cast_const(), epilogue.output_stride);
    for (start, stride) in [output, (epilogue.addend, epilogue.addend_stride)] {
        if !start.is_null() {
            let (first_row, stride) = (position.rows[MR - 1] + 1, optimization_barrier(stride));
            let mut row =
                start.wrapping_offset(first_row as isize * stride).wrapping_add(position.column);
            for _ in 0..MR {
                for line in 1..=tile_width.div_ceil(ELEMENTS_PER_LINE) {
                    prefetch(row.wrapping_add(line * ELEMENTS_PER_LINE - 1));
                }
                row = row.wrapping_offset(stride);
            }
        }
    }
}

/// One row of B under a tile, which may span several panels.
#[derive(Clone, Copy)]
pub(super) struct RhsRow {
    pub start: *const f32,
    /// The panel stride, in bytes.
    pub panel_stride: isize,
    /// The number of lanes in the last vector that are columns of B.
    pub last_lanes: usize,
}

impl RhsRow {
    /// Loads vector `v` of `NV`.
    ///
    /// # Safety
    /// The row is readable in format `L` for `NV` vectors.
    #[inline(always)]
    unsafe fn load<S: Simd, L: RhsLoad, const NV: usize>(self, simd: S, v: usize) -> S::Vector {
        let row =
            self.start.wrapping_byte_offset((v / S::PANEL_VECTORS) as isize * self.panel_stride);
        let lane_count = if v + 1 == NV { self.last_lanes } else { S::LANES };
        // SAFETY: vector `v` is at this index in this panel.
        unsafe { L::load(simd, row, v % S::PANEL_VECTORS, lane_count) }
    }
}

/// Adds the outer product of A's column `k + step` and one row of B. `step` is a constant, and so
/// becomes a displacement.
///
/// # Safety
/// That element is readable in each of `lhs_rows`, and `rhs_row` is readable for `NV` vectors.
#[inline(always)]
pub(super) unsafe fn accumulate_step<S: Simd, L: RhsLoad, const MR: usize, const NV: usize>(
    simd: S,
    tile: &mut [[S::Vector; NV]; MR],
    lhs_rows: &[*const f32; MR],
    k: isize,
    step: isize,
    rhs_row: RhsRow,
) {
    // The operand with fewer vectors stays in registers, and the other is streamed.
    // SAFETY: only element `k + step` of each row of A, and `NV` vectors of B, are read. B is in a
    // format that the CPU supports.
    unsafe {
        if const { MR >= NV || L::IS_INTEGER } {
            let mut b = [simd.zero(); NV];
            for v in 0..NV {
                b[v] = rhs_row.load::<S, L, NV>(simd, v);
            }
            for i in 0..MR {
                let a = simd.splat(*lhs_rows[i].wrapping_offset(k).wrapping_offset(step));
                L::accumulate(simd, &mut tile[i], a, &b);
            }
        } else {
            let mut a = [simd.zero(); MR];
            for i in 0..MR {
                a[i] = simd.splat(*lhs_rows[i].wrapping_offset(k).wrapping_offset(step));
            }
            for v in 0..NV {
                let b = rhs_row.load::<S, L, NV>(simd, v);
                for i in 0..MR {
                    // With one row, a plain multiply-add can take B as a memory operand.
                    tile[i][v] = if const { MR > 1 } {
                        simd.accumulate(tile[i][v], a[i], b)
                    } else {
                        simd.mul_add(a[i], b, tile[i][v])
                    };
                }
            }
        }
    }
}
