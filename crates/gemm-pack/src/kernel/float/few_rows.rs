//! The kernel for a few rows of A and an unpacked B, which has too little reuse to amortise a copy.
//!
//! It takes one *strip* of B's columns at a time. The first register tile reads the strip in place,
//! and prefetches the next one. If several tiles follow, it also packs the strip for them, with
//! stores that overlap its multiply-adds. They then prefetch the next K block in memory order.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use super::args::FloatKernelArgs;
use super::family::FloatKernel;
use super::format::RhsFormat;
use crate::kernel::micro_kernel::MicroKernel;
use std::mem::MaybeUninit;
use tilework_core::epilogue::{FusedEpilogue, TileEpilogue, TilePosition};
use tilework_core::memory::CACHE_LINE_BYTES;
use tilework_simd::{Backend, Simd, prefetch, with_simd};

/// The width of a strip, in vectors.
const STRIP_VECTORS: usize = 3;
/// The row count of the highest tile.
const MAX_TILE_ROWS: usize = 4;
/// With fewer tiles, storing the packed strip costs more than reading it saves.
const MIN_TILES_TO_PACK: usize = 3;
/// The steps in each iteration of a K loop over the packed strip.
const UNROLL: usize = 4;

type StripRow<S> = [<S as Simd>::Vector; STRIP_VECTORS];

/// An f32 [`MicroKernel`] for [`RhsFormat::Rows`]. It gives the same bits as [`FloatKernel`].
pub(crate) struct FewRowsKernel(pub Backend);

impl FewRowsKernel {
    /// The longest segment. A longer one would exceed the reach of the L1 TLB.
    pub const MAX_KC: usize = 64;
    /// Fewer rows have too few accumulators to hide the latency of a multiply-add.
    pub const MIN_ROWS: usize = 3;
}

impl MicroKernel for FewRowsKernel {
    type Lhs = f32;
    type Rhs = f32;
    type Accumulator = f32;
    type Epilogue = FusedEpilogue;
    const KR: usize = 1;

    fn mr(&self) -> usize {
        MAX_TILE_ROWS
    }

    fn nr(&self) -> usize {
        self.0.nr()
    }

    /// There must also be no indirection, and exactly one segment, of at most [`Self::MAX_KC`].
    unsafe fn multiply(&mut self, args: &FloatKernelArgs<'_>) {
        debug_assert!(args.rows.indirection.is_empty() && args.rows.segments.len() == 1);
        let mut remainder = *args;
        if args.rows.row_count >= Self::MIN_ROWS {
            // SAFETY: `args` has enough rows.
            let end = with_simd!(self.0, |simd| unsafe { compute_strips(simd, args) });
            remainder.rows.epilogue = args.rows.epilogue.skip_columns(end);
            remainder.rhs.start = args.rhs.start.wrapping_add(end);
            remainder.column_count -= end;
        }
        // SAFETY: these are the remaining columns of `args`. Unpacked rows may start at any column.
        unsafe { FloatKernel::new(self.0, RhsFormat::Rows).multiply(&remainder) };
    }
}

/// Computes whole strips, and returns their number of columns.
///
/// # Safety
/// As for [`FewRowsKernel::multiply`], and there are at least [`FewRowsKernel::MIN_ROWS`] rows.
#[inline(always)]
unsafe fn compute_strips<S: Simd>(simd: S, args: &FloatKernelArgs<'_>) -> usize {
    let (group, segment, width) = (args.rows, args.rows.segments[0], STRIP_VECTORS * S::LANES);
    let mut buffer = [const { MaybeUninit::uninit() }; FewRowsKernel::MAX_KC];
    let tile_count = group.row_count.div_ceil(MAX_TILE_ROWS);
    let (min_height, higher_count) = (group.row_count / tile_count, group.row_count % tile_count);
    let rhs = args.rhs.skip(segment.rhs_row, 0);
    let next_block = rhs.skip(segment.len, 0).start;
    let mut end = args.column_count / width * width;
    // A tile of one vector is bound by its loads, so such a remainder takes the last strip too.
    if (1..=S::LANES).contains(&(args.column_count - end)) {
        end = end.saturating_sub(width);
    }
    let mut strip = Strip {
        simd,
        lhs: group.lhs.wrapping_offset(segment.lhs_offset),
        lhs_stride: group.lhs_stride,
        source: rhs.start,
        source_stride: rhs.row_stride,
        packed: &mut buffer[..segment.len],
        epilogue: &group.epilogue,
        column: 0,
        next_strip: rhs.start,
        block_prefetcher: BlockPrefetcher {
            row: next_block,
            row_stride: rhs.row_stride,
            row_bytes: args.column_count * size_of::<f32>(),
            offset: 0,
            bytes_per_k: size_of::<StripRow<S>>().div_ceil((tile_count - 1).max(1)),
        },
    };
    for column in (0..end).step_by(width) {
        (strip.column, strip.source) = (column, rhs.start.wrapping_add(column));
        let is_last = column + width == args.column_count;
        strip.next_strip = if is_last { next_block } else { strip.source.wrapping_add(width) };
        let mut row = 0;
        for tile in 0..tile_count {
            let height = min_height + usize::from(tile < higher_count);
            // SAFETY: the heights add up to the row count, and are at least 2, or with three tiles at
            // least 3. If any tile reads the packed strip, the first has packed it.
            unsafe {
                match (tile_count >= MIN_TILES_TO_PACK, tile, height) {
                    (false, _, 4) => strip.compute_tile::<4, true, false>(row),
                    (false, _, 3) => strip.compute_tile::<3, true, false>(row),
                    (false, ..) => strip.compute_tile::<2, true, false>(row),
                    (true, 0, 4) => strip.compute_tile::<4, true, true>(row),
                    (true, 0, _) => strip.compute_tile::<3, true, true>(row),
                    (true, _, 4) => strip.compute_tile::<4, false, false>(row),
                    (true, ..) => strip.compute_tile::<3, false, false>(row),
                }
            }
            row += height;
        }
    }
    end
}

/// One strip of B, with the other operands of its tiles.
struct Strip<'a, S: Simd> {
    simd: S,
    lhs: *const f32,
    /// A's row stride, in elements.
    lhs_stride: isize,
    source: *const f32,
    /// B's row stride, in bytes.
    source_stride: isize,
    /// It has an entry for each row of the strip.
    packed: &'a mut [MaybeUninit<StripRow<S>>],
    epilogue: &'a FusedEpilogue,
    /// The strip's first column.
    column: usize,
    /// After the last strip, it is the first of the next K block.
    next_strip: *const f32,
    block_prefetcher: BlockPrefetcher,
}

impl<S: Simd> Strip<'_, S> {
    /// # Safety
    /// - The strip is readable, and the `MR` rows from `row` on are rows of A and of the output.
    /// - Unless `IS_IN_PLACE`, an earlier tile with `PACKS` has packed the strip.
    #[inline(always)]
    unsafe fn compute_tile<const MR: usize, const IS_IN_PLACE: bool, const PACKS: bool>(
        &mut self,
        row: usize,
    ) {
        let simd = self.simd;
        let (mut tile, mut lhs_rows) = ([[simd.zero(); STRIP_VECTORS]; MR], [self.lhs; MR]);
        for i in 0..MR {
            lhs_rows[i] = self.lhs.wrapping_offset((row + i) as isize * self.lhs_stride);
        }
        // SAFETY: each `k` is a row of the strip and a column of the segment.
        unsafe {
            if IS_IN_PLACE {
                for (k, packed) in self.packed.iter_mut().enumerate() {
                    let offset = k as isize * self.source_stride;
                    for byte in (0..size_of::<StripRow<S>>()).step_by(CACHE_LINE_BYTES) {
                        prefetch(
                            self.next_strip.wrapping_byte_offset(offset).wrapping_byte_add(byte),
                        );
                    }
                    let b = self.source.byte_offset(offset).cast::<StripRow<S>>().read_unaligned();
                    if PACKS {
                        packed.write(b);
                    }
                    accumulate_step(simd, &mut tile, &lhs_rows, k, b);
                }
            } else {
                let (chunks, remainder) = self.packed.as_chunks::<UNROLL>();
                for (k, chunk) in (0..).step_by(UNROLL).zip(chunks) {
                    self.block_prefetcher.prefetch_chunk(k);
                    for step in 0..UNROLL {
                        accumulate_step(
                            simd,
                            &mut tile,
                            &lhs_rows,
                            k + step,
                            chunk[step].assume_init(),
                        );
                    }
                }
                for (k, b) in (chunks.len() * UNROLL..).zip(remainder) {
                    accumulate_step(simd, &mut tile, &lhs_rows, k, b.assume_init());
                }
                self.block_prefetcher.advance(self.packed.len());
            }
        }
        let rows = std::array::from_fn(|i| i);
        let position =
            TilePosition { rows, row_count: MR, column: self.column, last_lanes: S::LANES };
        // SAFETY: the tile is inside the output.
        unsafe { self.epilogue.skip_rows(row).store_tile(simd, tile, &position) };
    }
}

/// Adds the outer product of A's column `k` and the row `b`.
///
/// # Safety
/// Element `k` is readable in each of `lhs_rows`.
#[inline(always)]
unsafe fn accumulate_step<S: Simd, const MR: usize>(
    simd: S,
    tile: &mut [StripRow<S>; MR],
    lhs_rows: &[*const f32; MR],
    k: usize,
    b: StripRow<S>,
) {
    for i in 0..MR {
        // SAFETY: only element `k` is read.
        let a = simd.splat(unsafe { *lhs_rows[i].add(k) });
        for v in 0..STRIP_VECTORS {
            tile[i][v] = simd.accumulate(tile[i][v], a, b[v]);
        }
    }
}

/// Walks through a block of B in memory order. It moves to the next row only between tiles.
struct BlockPrefetcher {
    row: *const f32,
    /// In bytes.
    row_stride: isize,
    row_bytes: usize,
    /// The current tile's first byte in `row`.
    offset: usize,
    bytes_per_k: usize,
}

impl BlockPrefetcher {
    /// Prefetches two lines for the [`UNROLL`] steps from `k` on, which is enough for most tile counts.
    #[inline(always)]
    fn prefetch_chunk(&self, k: usize) {
        let start = self.row.wrapping_byte_add(self.offset + k * self.bytes_per_k);
        prefetch(start);
        prefetch(start.wrapping_byte_add(CACHE_LINE_BYTES));
    }

    /// Moves past a tile of `depth` steps.
    #[inline(always)]
    fn advance(&mut self, depth: usize) {
        self.offset += depth * self.bytes_per_k;
        while self.offset >= self.row_bytes {
            self.row = self.row.wrapping_byte_offset(self.row_stride);
            self.offset -= self.row_bytes;
        }
    }
}
