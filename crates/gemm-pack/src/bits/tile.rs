//! What the bit kernels share: addressing a tile's rows, and prefetching between tiles.

use super::epilogue::{BitEpilogue, OutputRows};
use crate::kernel::{KernelArgs, LhsSource, RowGroup, RowOffsets};
use std::marker::PhantomData;
use std::ops::Range;
use tilework_core::memory::CACHE_LINE_BYTES;
use tilework_simd::prefetch;

/// Rows of A, in words, with their segments and their epilogue.
pub type BitRowGroup<'a> = RowGroup<'a, u32, BitEpilogue<'a>>;
pub(super) type BitKernelArgs<'a, 'e> = KernelArgs<'a, u32, u32, BitEpilogue<'e>>;

/// Where row `index` of `group` is, in A and in the output.
#[inline(always)]
pub(super) fn find_row_offsets(group: &BitRowGroup<'_>, index: usize) -> RowOffsets {
    let identity = RowOffsets { lhs_row: index, output_row: index };
    group.indirection.get(index).copied().unwrap_or(identity)
}

/// The rows of a register tile.
#[derive(Clone, Copy)]
pub(super) struct TileRows<const MR: usize> {
    /// The start of each row in A.
    pub lhs: [*const u32; MR],
    pub output: OutputRows<MR>,
}

impl<const MR: usize> TileRows<MR> {
    /// The rows of `args` from `first_row` on. If fewer than `MR` remain, the last is repeated.
    #[inline(always)]
    pub fn new(args: &BitKernelArgs<'_, '_>, first_row: usize) -> Self {
        let group = &args.rows;
        let count = MR.min(group.row_count - first_row);
        let mut rows =
            Self { lhs: [group.lhs; MR], output: OutputRows { indices: [0; MR], count } };
        for i in 0..MR {
            let RowOffsets { lhs_row, output_row } =
                find_row_offsets(group, first_row + i.min(count - 1));
            rows.lhs[i] =
                group.lhs.wrapping_offset(group.lhs_stride.wrapping_mul(lhs_row as isize));
            rows.output.indices[i] = output_row;
        }
        rows
    }
}

/// Spreads the prefetches of an address range evenly over the tiles of a multiplication.
pub(super) struct Prefetcher {
    remaining: Range<*const u8>,
    lines_per_tile: usize,
}

impl Prefetcher {
    #[inline(always)]
    pub fn new(range: Range<*const u8>, tile_count: usize) -> Self {
        let line_count =
            range.end.addr().saturating_sub(range.start.addr()).div_ceil(CACHE_LINE_BYTES);
        Self { remaining: range, lines_per_tile: line_count.div_ceil(tile_count.max(1)) }
    }

    /// Issues one tile's prefetches.
    #[inline(always)]
    pub fn advance(&mut self) {
        if self.remaining.start < self.remaining.end {
            for _ in 0..self.lines_per_tile {
                prefetch(self.remaining.start);
                self.remaining.start = self.remaining.start.wrapping_add(CACHE_LINE_BYTES);
            }
        }
    }
}

/// Row groups whose segments span the whole reduction, which is the bit kernels' only K block.
pub(super) struct RowGroups<'e, I>(pub I, pub PhantomData<BitRowGroup<'e>>);

impl<'e, I> LhsSource<u32, BitEpilogue<'e>> for RowGroups<'e, I>
where
    I: Iterator<Item = BitRowGroup<'e>> + Clone,
{
    #[inline]
    unsafe fn load_block(
        &mut self,
        k: Range<usize>,
    ) -> impl Iterator<Item = RowGroup<'_, u32, BitEpilogue<'e>>> + Clone {
        debug_assert_eq!(k.start, 0);
        // The closure shortens the lifetime of each group's slices.
        self.0.clone().map(|group| RowGroup { ..group })
    }
}
