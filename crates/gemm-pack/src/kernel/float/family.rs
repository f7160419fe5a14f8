//! The f32 kernels of one instruction set and one format of B, as a [`MicroKernel`].

use super::args::{FloatKernelArgs, TileGrid, TileKernel};
use super::format::RhsFormat;
use super::table::KernelTable;
use super::tiling::{MAX_GRID_COUNT, for_each_grid};
use crate::kernel::macro_kernel::Blocking;
use crate::kernel::micro_kernel::MicroKernel;
use tilework_core::CpuProfile;
use tilework_core::epilogue::FusedEpilogue;
use tilework_core::parallel::RangePartitioner;
use tilework_simd::Backend;

/// The f32 [`MicroKernel`].
#[derive(Clone, Copy)]
pub struct FloatKernel {
    table: &'static KernelTable,
    format: RhsFormat,
}

impl FloatKernel {
    /// The row count of the main register tile, on every instruction set.
    pub const MR: usize = 6;
    /// The default K blocks start at multiples of this, which is a cache line of A.
    pub const KC_ALIGNMENT: usize = 16;

    /// The kernels that read a B in `format`, which was laid out for `backend`.
    #[inline]
    pub fn new(backend: Backend, format: RhsFormat) -> Self {
        Self { table: KernelTable::of(backend), format }
    }

    /// The blocks for a reduction of `depth`.
    #[inline]
    pub fn select_blocking(&self, profile: &CpuProfile, depth: usize) -> Blocking {
        /// `MR` rows of A of this length fill three quarters of a 32 KiB L1.
        const MAX_KC: usize = 1024;
        /// One panel's f32 elements in a block, so that wide panels fit a quarter of a 1 MiB L2.
        const MAX_PANEL_BYTES: usize = 192 << 10;
        let nr = self.nr();
        let max_kc = match self.format {
            RhsFormat::Columns => MAX_KC,
            _ => MAX_KC.min((MAX_PANEL_BYTES / size_of::<f32>()) >> nr.ilog2()),
        };
        let kc = RangePartitioner::new(0..depth, Self::KC_ALIGNMENT).longest_chunk(max_kc).max(1);
        // A quarter of L2 leaves space for the prefetched block, for A and for the output.
        let nc = profile.l2_bytes / 4 / (self.format.element_bytes() * kc);
        Blocking { kc, nc: (nc & !(nr - 1)).max(nr) }
    }

    /// Selects the tiles once for many calls on blocks of `row_count` × `column_count`.
    #[inline]
    pub fn plan_tiles(self, row_count: usize, column_count: usize) -> TilePlan {
        let (mut grids, mut grid_count) = ([None; MAX_GRID_COUNT], 0);
        for_each_grid(self.table, self.format, row_count, column_count, |kernel, grid| {
            grids[grid_count] = Some((kernel, *grid));
            grid_count += 1;
        });
        TilePlan { kernel: self, row_count, column_count, grids }
    }
}

impl MicroKernel for FloatKernel {
    type Lhs = f32;
    type Rhs = f32;
    type Accumulator = f32;
    type Epilogue = FusedEpilogue;
    const KR: usize = 1;

    #[inline]
    fn mr(&self) -> usize {
        Self::MR
    }

    #[inline]
    fn nr(&self) -> usize {
        self.table.lanes * self.table.panel_vectors
    }

    #[inline]
    unsafe fn multiply(&mut self, args: &FloatKernelArgs<'_>) {
        for_each_grid(
            self.table,
            self.format,
            args.rows.row_count,
            args.column_count,
            |kernel, grid| {
                // SAFETY: the grid is inside the block and suits the kernel, which is from the table of
                // a backend, and for B's format.
                unsafe { kernel(args, grid) }
            },
        );
    }
}

/// A [`FloatKernel`] that has selected its tiles for one block size, and is faster on that size.
pub struct TilePlan {
    kernel: FloatKernel,
    row_count: usize,
    column_count: usize,
    grids: [Option<(TileKernel, TileGrid)>; MAX_GRID_COUNT],
}

impl MicroKernel for TilePlan {
    type Lhs = f32;
    type Rhs = f32;
    type Accumulator = f32;
    type Epilogue = FusedEpilogue;
    const KR: usize = FloatKernel::KR;

    #[inline]
    fn mr(&self) -> usize {
        self.kernel.mr()
    }

    #[inline]
    fn nr(&self) -> usize {
        self.kernel.nr()
    }

    #[inline]
    unsafe fn multiply(&mut self, args: &FloatKernelArgs<'_>) {
        if (args.rows.row_count, args.column_count) != (self.row_count, self.column_count) {
            *self = self.kernel.plan_tiles(args.rows.row_count, args.column_count);
        }
        for (kernel, grid) in self.grids.iter().map_while(Option::as_ref) {
            // SAFETY: the grids were selected for this block size and for B's format.
            unsafe { kernel(args, grid) };
        }
    }
}
