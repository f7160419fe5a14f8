//! Views of the scratch and of the caller's tensors.

use std::marker::PhantomData;
use std::ops::Range;

use tilework_core::RawMat;
use tilework_core::memory::{Workspace, WorkspaceSize, pad_leading_dimension};

/// A row-major matrix in a task's workspace.
pub(crate) struct ScratchMatrix<'a> {
    data: &'a mut [f32],
    pub row_count: usize,
    pub column_count: usize,
    row_stride: usize,
}

impl<'a> ScratchMatrix<'a> {
    #[inline]
    pub fn workspace_size(row_count: usize, column_count: usize) -> WorkspaceSize {
        WorkspaceSize::of::<f32>(row_count.saturating_mul(pad_leading_dimension(column_count)))
    }

    #[inline]
    pub fn take(workspace: &mut Workspace<'a>, row_count: usize, column_count: usize) -> Self {
        let row_stride = pad_leading_dimension(column_count);
        Self { data: workspace.take(row_count * row_stride), row_count, column_count, row_stride }
    }

    #[inline]
    pub fn row(&self, index: usize) -> &[f32] {
        &self.data[index * self.row_stride..][..self.column_count]
    }

    #[inline]
    pub fn row_mut(&mut self, index: usize) -> &mut [f32] {
        &mut self.data[index * self.row_stride..][..self.column_count]
    }

    #[inline]
    pub fn slice_rows(&mut self, rows: Range<usize>) -> ScratchMatrix<'_> {
        let data = &mut self.data[rows.start * self.row_stride..rows.end * self.row_stride];
        ScratchMatrix { data, row_count: rows.len(), ..*self }
    }

    /// Copies a matrix of the same shape.
    #[inline]
    pub fn copy_from(&mut self, source: &ScratchMatrix<'_>) {
        self.data.copy_from_slice(source.data);
    }

    /// The raw view of the first `row_count` rows and `column_count` columns.
    ///
    /// # Panics
    /// If they exceed the matrix.
    #[inline]
    pub fn as_raw(&mut self, row_count: usize, column_count: usize) -> RawMat {
        assert!(row_count <= self.row_count && column_count <= self.column_count);
        RawMat::row_major(self.data.as_mut_ptr(), row_count, column_count, self.row_stride)
    }
}

/// A mutably borrowed matrix whose rows belong to different threads.
#[derive(Clone, Copy)]
pub(super) struct SharedRows<'a> {
    matrix: RawMat,
    borrow: PhantomData<&'a ()>,
}

impl<'a> SharedRows<'a> {
    /// # Panics
    /// If `data` does not have that shape.
    #[inline]
    pub fn new(data: &'a mut [f32], row_count: usize, column_count: usize) -> Self {
        assert_eq!(data.len(), row_count * column_count);
        let matrix = RawMat::row_major(data.as_mut_ptr(), row_count, column_count, column_count);
        Self { matrix, borrow: PhantomData }
    }

    /// # Safety
    /// - Nothing else accesses the row while the slice is live.
    #[inline]
    pub unsafe fn row_mut(self, index: usize) -> &'a mut [f32] {
        assert!(index < self.matrix.row_count);
        // SAFETY: the row is inside the slice that `new` borrowed for `'a`, and is not aliased.
        unsafe {
            std::slice::from_raw_parts_mut(self.matrix.at(index, 0), self.matrix.column_count)
        }
    }
}
