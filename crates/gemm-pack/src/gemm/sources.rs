//! The macro-kernel's view of a GEMM's operands: in place where the kernel can read them, and
//! otherwise copied to scratch one block at a time.

use super::plan::PackingPlan;
use super::problem::Lhs;
use crate::kernel::{FloatRowGroup, LhsSource, Panels, RhsFormat, RhsSource, RowGroup, Segment};
use crate::pack::pack_panels;
use std::ops::Range;
use tilework_core::RawMat;
use tilework_core::epilogue::FusedEpilogue;
use tilework_core::memory::{CACHE_LINE_BYTES, pad_leading_dimension};
use tilework_simd::Backend;

/// The row stride of a staged matrix. Rows shorter than a cache line are not padded.
#[inline]
pub(super) fn staging_stride(column_count: usize) -> usize {
    let is_short = column_count < CACHE_LINE_BYTES / size_of::<f32>();
    if is_short { column_count } else { pad_leading_dimension(column_count) }
}

/// The start of `buffer` as a matrix with contiguous rows.
#[inline]
pub(super) fn staging_matrix(buffer: &mut [f32], row_count: usize, column_count: usize) -> RawMat {
    let stride = staging_stride(column_count);
    RawMat::row_major(buffer[..row_count * stride].as_mut_ptr(), row_count, column_count, stride)
}

/// A B with contiguous rows, in [`RhsFormat::Rows`].
#[inline]
pub(super) fn describe_unpacked_rows(backend: Backend, b: RawMat) -> Panels<f32> {
    RhsFormat::Rows.describe_panels(backend, b.start, b.row_stride, backend.nr() as isize)
}

/// Some rows of A.
pub(super) struct LhsBlocks<'a> {
    pub backend: Backend,
    pub lhs: Lhs<'a>,
    pub rows: Range<usize>,
    pub exceeds_l2: bool,
    pub epilogue: FusedEpilogue,
    /// It holds the rows of one K block, unless A is read in place.
    pub buffer: &'a mut [f32],
    pub segment: Segment,
}

impl LhsSource<f32, FusedEpilogue> for LhsBlocks<'_> {
    #[inline]
    unsafe fn load_block(
        &mut self,
        k: Range<usize>,
    ) -> impl Iterator<Item = FloatRowGroup<'_>> + Clone {
        let rows = self.rows.clone();
        self.segment = Segment { lhs_offset: 0, rhs_row: 0, len: k.len() };
        let block = match self.lhs {
            Lhs::Strided(a) if a.has_contiguous_rows() => a.block(rows, k),
            Lhs::Strided(a) => {
                let staged = staging_matrix(self.buffer, rows.len(), k.len());
                // SAFETY: the block is inside A, and `staged` has its shape and is in the buffer.
                unsafe { staged.copy_from(self.backend, a.block(rows, k)) };
                staged
            }
            Lhs::TransposedPacked { matrices, index } => {
                let staged = staging_matrix(self.buffer, rows.len(), k.len());
                // SAFETY: `staged` is inside the buffer, which is borrowed exclusively.
                unsafe { matrices.unpack(index, k, rows, staged.t()) };
                staged
            }
        };
        let group = RowGroup::of_matrix(block, std::slice::from_ref(&self.segment), self.epilogue);
        std::iter::once(RowGroup { lhs_exceeds_l2: self.exceeds_l2, ..group })
    }
}

/// A B that was not packed beforehand.
pub(super) struct RhsBlocks<'a> {
    pub backend: Backend,
    pub rhs: RawMat,
    pub plan: PackingPlan,
    /// It holds one block, if the plan copies B.
    pub buffer: &'a mut [f32],
}

impl RhsSource<f32> for RhsBlocks<'_> {
    #[inline]
    unsafe fn load_block(&mut self, k: Range<usize>, columns: Range<usize>) -> Panels<f32> {
        let (backend, format, block) = (self.backend, self.plan.format, self.rhs.block(k, columns));
        match (format, self.plan.copies_rhs) {
            (RhsFormat::Columns, false) => {
                format.describe_panels(backend, block.start, 1, block.column_stride)
            }
            (RhsFormat::Columns, true) => {
                let staged = staging_matrix(self.buffer, block.column_count, block.row_count);
                // SAFETY: the block is inside B, and `staged` has its shape and is in the buffer.
                unsafe { staged.copy_from(backend, block.t()) };
                format.describe_panels(backend, staged.start, 1, staged.row_stride)
            }
            (_, false) => describe_unpacked_rows(backend, block),
            (_, true) => {
                let width = format.panel_width(backend, block.column_count);
                // SAFETY: the block is inside B, which does not overlap the scratch.
                unsafe { pack_panels(backend, block, self.buffer, width) };
                let panel_stride = (width * block.row_count) as isize;
                format.describe_panels(backend, self.buffer.as_ptr(), width as isize, panel_stride)
            }
        }
    }
}
