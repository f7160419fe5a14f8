//! The micro-kernel for short reductions, such as those of layers with 1 to 4 input channels.
//!
//! There, the general kernel spends as long on its tiles' prefetch addresses and on the remainders of
//! its unrolled loop as on arithmetic. This one has neither, and sums in the same order.

use super::args::FloatKernelArgs;
use super::family::FloatKernel;
use super::format::RhsFormat;
use super::outer::{RhsRow, accumulate_step};
use super::rhs_load::F32;
use crate::kernel::micro_kernel::{MicroKernel, Segment};
use std::array::from_fn;
use std::ops::Range;
use tilework_core::epilogue::{FusedEpilogue, TileEpilogue, TilePosition};
use tilework_core::memory::CACHE_LINE_BYTES;
use tilework_simd::{Backend, Simd, optimization_barrier, prefetch, with_simd};

/// The number of tiles by which a prefetch precedes its access.
const PREFETCH_DISTANCE_TILES: usize = 3;
/// The rows of the highest tile.
const MAX_TILE_ROWS: usize = 8;

/// A [`FloatKernel`] with other tiles for evenly spaced rows whose segments are whole unrolled steps.
#[derive(Clone, Copy)]
pub struct ShallowKernel {
    general: FloatKernel,
    backend: Backend,
    mode: ShallowMode,
}

/// When a [`ShallowKernel`] uses its own tiles, and whether they prefetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShallowMode {
    /// Never, because the reduction is long.
    Disabled,
    /// For operands that are in cache.
    Cached,
    /// For an A and an output that are not.
    Prefetching,
}

impl ShallowKernel {
    /// The kernels that read a B in `format`, which was laid out for `backend`.
    #[inline]
    pub fn new(backend: Backend, format: RhsFormat, mode: ShallowMode) -> Self {
        let mode = if format == RhsFormat::Panels { mode } else { ShallowMode::Disabled };
        Self { general: FloatKernel::new(backend, format), backend, mode }
    }

    /// Whether it has tiles for segments of this length in `format`.
    #[inline]
    pub fn supports(format: RhsFormat, segment_len: usize) -> bool {
        format == RhsFormat::Panels
            && (segment_len.is_multiple_of(3) || segment_len.is_multiple_of(4))
    }
}

impl MicroKernel for ShallowKernel {
    type Lhs = f32;
    type Rhs = f32;
    type Accumulator = f32;
    type Epilogue = FusedEpilogue;
    const KR: usize = FloatKernel::KR;

    #[inline]
    fn mr(&self) -> usize {
        self.general.mr()
    }

    #[inline]
    fn nr(&self) -> usize {
        self.general.nr()
    }

    #[inline]
    unsafe fn multiply(&mut self, args: &FloatKernelArgs<'_>) {
        let (rows, epilogue) = (&args.rows, &args.rows.epilogue);
        // The last tile overlaps the one before it, so the outputs must not be an operand.
        if self.mode != ShallowMode::Disabled
            && rows.indirection.is_empty()
            && rows.row_count >= MAX_TILE_ROWS
            && epilogue.addend != epilogue.output.cast_const()
            && (epilogue.alpha == 1.0 && epilogue.row_bias.is_null())
        {
            let is_divisor =
                |len| rows.segments.iter().all(|segment| segment.len.is_multiple_of(len));
            let prefetches = self.mode == ShallowMode::Prefetching;
            // SAFETY: the preconditions hold, the rows are a line, and the constant divides the segments.
            unsafe {
                if is_divisor(4) {
                    return multiply_line::<4>(self.backend, args, prefetches);
                } else if is_divisor(3) {
                    return multiply_line::<3>(self.backend, args, prefetches);
                }
            }
        }
        // SAFETY: the preconditions are the same.
        unsafe { self.general.multiply(args) }
    }
}

/// Covers the columns with tiles of two vectors, and a last tile of three or one if their number is odd.
///
/// # Safety
/// - As for [`MicroKernel::multiply`], with f32 panels of `backend`.
/// - There are at least [`MAX_TILE_ROWS`] rows, with no indirection, and `UNROLL` divides each segment.
/// - The epilogue has no factor and no row bias, and does not read the output.
unsafe fn multiply_line<const UNROLL: usize>(
    backend: Backend,
    args: &FloatKernelArgs<'_>,
    prefetches: bool,
) {
    macro_rules! compute {
        ($mr:expr, $nv:literal, $vectors:expr) => {
            // SAFETY: the preconditions are the same, and each range below is whole tiles.
            with_simd!(backend, |simd| unsafe {
                compute_tiles::<_, { $mr }, $nv, UNROLL>(simd, args, $vectors, prefetches)
            })
        };
    }
    debug_assert!(args.rows.epilogue.alpha == 1.0 && args.rows.epilogue.row_bias.is_null());
    let vector_count = (args.column_count + backend.lanes() - 1) >> backend.lanes().ilog2();

    let paired_count = match vector_count % 2 {
        0 => vector_count,
        // A tile of three vectors must start a panel.
        _ if vector_count >= 3
            && ((vector_count - 3) * backend.lanes()).is_multiple_of(backend.nr()) =>
        {
            vector_count - 3
        }
        _ => vector_count - 1,
    };
    if paired_count > 0 {
        compute!(6, 2, 0..paired_count);
    }
    if paired_count + 1 == vector_count {
        compute!(MAX_TILE_ROWS, 1, paired_count..vector_count);
    } else if paired_count < vector_count {
        compute!(4, 3, paired_count..vector_count);
    }
}

/// # Safety
/// As for [`multiply_line`]. `vectors` are whole tiles of the columns. A tile that ends in another panel starts one.
#[inline(always)]
unsafe fn compute_tiles<S: Simd, const MR: usize, const NV: usize, const UNROLL: usize>(
    simd: S,
    args: &FloatKernelArgs<'_>,
    vectors: Range<usize>,
    prefetches: bool,
) {
    let FloatKernelArgs { rows, rhs, column_count, .. } = *args;
    // Constant fields let the compiler remove those steps of the epilogue.
    let epilogue = FusedEpilogue { alpha: 1.0, row_bias: std::ptr::null(), ..rows.epilogue };
    let locate_vector = |index: usize| {
        let panel =
            rhs.start.wrapping_byte_offset((index / S::PANEL_VECTORS) as isize * rhs.panel_stride);
        panel.wrapping_add(index % S::PANEL_VECTORS * S::LANES)
    };
    for row in (0..rows.row_count).step_by(MR) {
        let row = row.min(rows.row_count - MR);
        let lhs_stride = optimization_barrier(rows.lhs_stride);
        let first_lhs = rows.lhs.wrapping_offset(lhs_stride.wrapping_mul(row as isize));
        let lhs_rows: [_; MR] =
            from_fn(|i| first_lhs.wrapping_offset(lhs_stride.wrapping_mul(i as isize)));
        if prefetches && let Some(segment) = rows.segments.last() {
            let distance = lhs_stride.wrapping_mul((PREFETCH_DISTANCE_TILES * MR) as isize);
            for i in [0, MR / 2] {
                prefetch(lhs_rows[i].wrapping_offset(segment.lhs_offset).wrapping_offset(distance));
            }
        }
        let mut vector = vectors.start;
        while vector < vectors.end {
            let (panel, column) = (locate_vector(vector), vector * S::LANES);
            if prefetches {
                let later =
                    epilogue.skip_rows(row + PREFETCH_DISTANCE_TILES * MR).skip_columns(column);
                prefetch_outputs(&later, MR, NV * S::LANES);
            }
            let mut tile = [[simd.zero(); NV]; MR];
            for &Segment { lhs_offset, rhs_row, len } in rows.segments {
                let mut rhs_row = panel.wrapping_byte_offset(rhs_row as isize * rhs.row_stride);
                let (mut k, end) = (lhs_offset, lhs_offset + len as isize);
                while k < end {
                    for step in 0..UNROLL as isize {
                        let row = RhsRow {
                            start: rhs_row,
                            panel_stride: rhs.panel_stride,
                            last_lanes: S::LANES,
                        };
                        // SAFETY: a multiple of `UNROLL` steps is left in the segment.
                        unsafe {
                            accumulate_step::<S, F32, MR, NV>(
                                simd, &mut tile, &lhs_rows, k, step, row,
                            )
                        };
                        let next = optimization_barrier(rhs_row.addr() as isize + rhs.row_stride);
                        rhs_row = rhs_row.with_addr(next as usize);
                    }
                    k = optimization_barrier(k + UNROLL as isize);
                }
            }
            let last_lanes = S::LANES.min(column_count - column - (NV - 1) * S::LANES);
            let position = TilePosition { rows: from_fn(|i| i), row_count: MR, column, last_lanes };
            // SAFETY: the tile is within the rows and the columns.
            unsafe { epilogue.skip_rows(row).store_tile(simd, tile, &position) };
            vector += NV;
        }
    }
}

/// Prefetches the first `row_count` × `column_count` outputs of `epilogue`.
#[inline(always)]
fn prefetch_outputs(epilogue: &FusedEpilogue, row_count: usize, column_count: usize) {
    let stride = optimization_barrier(epilogue.output_stride);
    let mut last = epilogue.output.wrapping_add(column_count - 1);
    for _ in 0..row_count {
        for byte in (0..column_count * size_of::<f32>()).step_by(CACHE_LINE_BYTES) {
            prefetch(last.wrapping_byte_sub(byte));
        }
        last = last.wrapping_offset(stride);
    }
}
