//! The one macro-kernel: K blocking and N blocking around any [`MicroKernel`].
//!
//! A `kc` × `nc` block of B stays in L2 while all rows of A are multiplied by it. A register tile's
//! rows of A stay in L1 while they cross the block, so A needs no packing.

use super::micro_kernel::{KernelArgs, MicroKernel, Panels, RowGroup, Segment};
use std::num::NonZero;
use std::ops::Range;
use tilework_core::epilogue::TileEpilogue;
use tilework_core::parallel::RangePartitioner;
use tilework_core::{CpuProfile, RawMat};

/// The size of the blocks of B.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocking {
    /// The most rows, at least 1. It determines the summation order, so it never depends on a cache
    /// size.
    pub kc: usize,
    /// The most columns.
    pub nc: usize,
}

/// Supplies A and the epilogue, one K block at a time.
pub trait LhsSource<Lhs, Epilogue> {
    /// The row groups for the K block `k`, the largest first. Each has the epilogue of the whole
    /// reduction, from column 0 on.
    ///
    /// # Safety
    /// `k` is inside the reduction, and any memory that the source refers to is readable.
    unsafe fn load_block(
        &mut self,
        k: Range<usize>,
    ) -> impl Iterator<Item = RowGroup<'_, Lhs, Epilogue>> + Clone;
}

/// Supplies B, one block at a time.
pub trait RhsSource<Rhs> {
    /// The block of rows `k` and `columns`, which is valid until the next call.
    ///
    /// # Safety
    /// The block is inside B, is no larger than the blocking, and starts on a panel. Any memory that
    /// the source refers to is readable.
    unsafe fn load_block(&mut self, k: Range<usize>, columns: Range<usize>) -> Panels<Rhs>;

    /// All of B, if it is packed already, so that later blocks can be prefetched.
    fn prepacked(&self) -> Option<Panels<Rhs>> {
        None
    }

    /// The B of the caller's next GEMM, which is prefetched during the last block.
    fn successor(&self) -> Option<Panels<Rhs>> {
        None
    }
}

impl<Rhs: Copy> RhsSource<Rhs> for Panels<Rhs> {
    #[inline]
    unsafe fn load_block(&mut self, k: Range<usize>, columns: Range<usize>) -> Self {
        self.skip(k.start, columns.start)
    }

    #[inline]
    fn prepacked(&self) -> Option<Self> {
        Some(*self)
    }
}

/// A packed B, in a sequence of GEMMs.
#[derive(Clone, Copy, Debug)]
pub struct Successive<Rhs> {
    /// This GEMM's B.
    pub panels: Panels<Rhs>,
    /// The next GEMM's B.
    pub next: Panels<Rhs>,
}

impl<Rhs: Copy> RhsSource<Rhs> for Successive<Rhs> {
    #[inline]
    unsafe fn load_block(&mut self, k: Range<usize>, columns: Range<usize>) -> Panels<Rhs> {
        self.panels.skip(k.start, columns.start)
    }

    #[inline]
    fn prepacked(&self) -> Option<Panels<Rhs>> {
        Some(self.panels)
    }

    #[inline]
    fn successor(&self) -> Option<Panels<Rhs>> {
        Some(self.next)
    }
}

/// A matrix with contiguous rows as A.
#[derive(Clone, Copy, Debug)]
pub struct MatrixRows<Lhs, Epilogue> {
    matrix: RawMat<Lhs>,
    epilogue: Epilogue,
    segment: Segment,
}

impl<Lhs, Epilogue> MatrixRows<Lhs, Epilogue> {
    /// Row `i` of `matrix` gives row `i` of the epilogue's output.
    #[inline]
    pub fn new(matrix: RawMat<Lhs>, epilogue: Epilogue) -> Self {
        debug_assert!(matrix.has_contiguous_rows());
        Self { matrix, epilogue, segment: Segment::default() }
    }
}

impl<Lhs: Copy, Epilogue: Copy> LhsSource<Lhs, Epilogue> for MatrixRows<Lhs, Epilogue> {
    #[inline]
    unsafe fn load_block(
        &mut self,
        k: Range<usize>,
    ) -> impl Iterator<Item = RowGroup<'_, Lhs, Epilogue>> + Clone {
        self.segment = Segment { lhs_offset: k.start as isize, rhs_row: 0, len: k.len() };
        let segments = std::slice::from_ref(&self.segment);
        std::iter::once(RowGroup::of_matrix(self.matrix, segments, self.epilogue))
    }
}

/// Multiplies A by `depth` rows and `column_count` columns of B. An empty reduction still applies
/// the epilogue.
///
/// # Safety
/// - Both sources may be asked for any block of that reduction and those columns.
/// - Each row group, with each block of B, meets the preconditions of [`MicroKernel::multiply`].
#[inline]
pub unsafe fn run_macro_kernel<K: MicroKernel>(
    profile: &CpuProfile,
    kernel: &mut K,
    blocking: Blocking,
    lhs: &mut impl LhsSource<K::Lhs, K::Epilogue>,
    rhs: &mut impl RhsSource<K::Rhs>,
    depth: usize,
    column_count: usize,
) {
    debug_assert!(blocking.kc > 0 && (blocking.kc >= depth || blocking.kc.is_multiple_of(K::KR)));
    let (prepacked, mut k) = (rhs.prepacked(), 0..depth.min(blocking.kc));
    loop {
        let (is_first, is_last) = (k.start == 0, k.end == depth);
        // SAFETY: `k` is inside `0..depth`.
        let groups = unsafe { lhs.load_block(k.clone()) };
        let groups = groups.filter(|group| is_first || is_last || !group.segments.is_empty());
        let is_streamed = prepacked.is_some_and(|panels| {
            let rhs_bytes = panels.skip(0, column_count).start.addr() - panels.start.addr();
            should_stream_rhs(profile, kernel.mr(), groups.clone(), rhs_bytes)
        });
        let nc = if is_streamed { column_count } else { blocking.nc };

        let mut n_blocks =
            RangePartitioner::new(0..column_count, kernel.nr()).chunks(nc).peekable();
        while let Some(columns) = n_blocks.next() {
            // SAFETY: the block is inside B, and exceeds the blocking only if B is prepacked.
            let panels = unsafe { rhs.load_block(k.clone(), columns.clone()) };
            let next_block = match n_blocks.peek() {
                Some(next) => prepacked.map(|all| all.skip(k.start, next.start)),
                None if is_last => rhs.successor(),
                None => prepacked.filter(|_| !is_streamed).map(|all| all.skip(k.end, 0)),
            };
            // Only the first group prefetches, since it is the largest.
            let mut prefetch_offset = next_block.and_then(|next| {
                NonZero::new(next.start.addr().wrapping_sub(panels.start.addr()) as isize)
            });
            for mut rows in groups.clone() {
                rows.epilogue =
                    rows.epilogue.skip_columns(columns.start).for_k_block(is_first, is_last);
                let (column_count, prefetch_offset) = (columns.len(), prefetch_offset.take());
                let args = KernelArgs { rows, rhs: panels, column_count, prefetch_offset };
                // SAFETY: the group and the block come from the sources, and the epilogue has been
                // moved to the block's columns.
                unsafe { kernel.multiply(&args) };
            }
        }
        if is_last {
            return;
        }
        k = k.end..depth.min(k.end + blocking.kc);
    }
}

/// Whether to skip N blocking and software prefetch for a prepacked B of `rhs_bytes`.
///
/// If M ≤ MR, B is read once, and the hardware prefetcher is sufficient while B fits in half of L3.
/// If M = 1, the kernels issue no software prefetch, so blocks would only shorten its streams.
#[inline]
fn should_stream_rhs<'a, Lhs, Epilogue>(
    profile: &CpuProfile,
    mr: usize,
    mut groups: impl Iterator<Item = RowGroup<'a, Lhs, Epilogue>>,
    rhs_bytes: usize,
) -> bool {
    let (Some(RowGroup { row_count, .. }), None) = (groups.next(), groups.next()) else {
        return false;
    };
    row_count == 1 || (row_count <= mr && rhs_bytes <= profile.l3_bytes / 2)
}
