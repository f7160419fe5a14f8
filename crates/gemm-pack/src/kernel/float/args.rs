//! The arguments of a kernel for one tile shape.

use crate::kernel::micro_kernel::{KernelArgs, RowGroup};
use tilework_core::epilogue::FusedEpilogue;
use tilework_simd::optimization_barrier;

/// A [`RowGroup`] for the f32 kernels.
pub type FloatRowGroup<'a> = RowGroup<'a, f32, FusedEpilogue>;
/// [`KernelArgs`] for the f32 kernels.
pub type FloatKernelArgs<'a> = KernelArgs<'a, f32, f32, FusedEpilogue>;

/// Computes a grid of tiles of one shape.
///
/// # Safety
/// - The arguments meet the preconditions of `MicroKernel::multiply`, and the grid is inside their
///   rows and columns.
/// - The grid's tiles are no higher than the kernel's, and are as wide.
/// - The CPU supports the kernel's instruction set.
pub(super) type TileKernel = unsafe fn(&FloatKernelArgs<'_>, &TileGrid);

/// A rectangle of register tiles of one shape, which one kernel call computes row by row.
#[derive(Clone, Copy, Debug)]
pub(super) struct TileGrid {
    pub first_row: usize,
    /// The row count of each tile. A kernel with a larger `MR` repeats the last row.
    pub tile_height: usize,
    pub row_tile_count: usize,
    pub first_column: usize,
    pub column_tile_count: usize,
    /// The number of columns in the last vector of the last tile of a row.
    pub last_lanes: usize,
    /// The index of the first row tile among all that cover these columns. Each of them prefetches
    /// its own fraction of the next block of B.
    pub first_row_tile: usize,
    pub total_row_tile_count: usize,
}

/// The rows of one tile, in A and in the output.
pub(super) struct TileRows<const MR: usize> {
    pub lhs: [usize; MR],
    pub output: [usize; MR],
}

impl TileGrid {
    /// The rows of the tile that starts `offset` rows into the grid, and takes every `step`th row.
    ///
    /// # Safety
    /// The group's indirection buffer is empty, or has an entry for each of those rows.
    #[inline(always)]
    pub unsafe fn resolve_rows<const MR: usize>(
        &self,
        group: &FloatRowGroup<'_>,
        offset: usize,
        step: usize,
    ) -> TileRows<MR> {
        let first = self.first_row + offset;
        let last = first + (optimization_barrier(self.tile_height as isize) as usize - 1) * step;
        let mut indices = [first; MR];
        for (i, index) in indices.iter_mut().enumerate().skip(1) {
            *index = last.min(first + i * step);
        }
        let mut rows = TileRows { lhs: indices, output: indices };
        if !group.indirection.is_empty() {
            debug_assert!(last < group.indirection.len());
            for (i, &index) in indices.iter().enumerate() {
                // SAFETY: `index` is in `first..=last`, which are rows of the tile.
                let offsets = unsafe { group.indirection.get_unchecked(index) };
                (rows.lhs[i], rows.output[i]) = (offsets.lhs_row, offsets.output_row);
            }
        }
        rows
    }
}
