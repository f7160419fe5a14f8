//! A matrix as an address, a shape and strides.

use std::ops::Range;

/// A matrix without a lifetime, which tasks can share while each accesses its own block.
#[derive(Debug)]
pub struct RawMat<T = f32> {
    /// The element in row 0 and column 0.
    pub start: *mut T,
    /// The number of rows.
    pub row_count: usize,
    /// The number of columns.
    pub column_count: usize,
    /// The row stride, in elements.
    pub row_stride: isize,
    /// The column stride, in elements.
    pub column_stride: isize,
}

// SAFETY: the value is only an address. Every access through it is `unsafe`.
unsafe impl<T: Send + Sync> Send for RawMat<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send + Sync> Sync for RawMat<T> {}

impl<T> Clone for RawMat<T> {
    #[inline]
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for RawMat<T> {}

impl<T> RawMat<T> {
    /// A matrix with contiguous rows.
    #[inline]
    pub fn row_major(
        start: *mut T,
        row_count: usize,
        column_count: usize,
        row_stride: usize,
    ) -> Self {
        Self { start, row_count, column_count, row_stride: row_stride as isize, column_stride: 1 }
    }

    /// `[row_count, column_count]`, as the user-facing views report it.
    #[inline]
    pub fn shape(self) -> [usize; 2] {
        [self.row_count, self.column_count]
    }

    /// The transpose.
    #[inline]
    pub fn t(self) -> Self {
        Self {
            start: self.start,
            row_count: self.column_count,
            column_count: self.row_count,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
        }
    }

    /// The address of an element, which need not be inside the matrix.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut T {
        let row_start = self.start.wrapping_offset(self.row_stride.wrapping_mul(row as isize));
        row_start.wrapping_offset(self.column_stride.wrapping_mul(column as isize))
    }

    /// A submatrix.
    #[inline]
    pub fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let start = self.at(rows.start, columns.start);
        Self { start, row_count: rows.len(), column_count: columns.len(), ..self }
    }

    /// Whether each row is contiguous.
    #[inline]
    pub fn has_contiguous_rows(self) -> bool {
        self.column_stride == 1 || self.column_count <= 1
    }

    /// The same memory as elements of another type of the same size.
    #[inline]
    pub fn cast<U>(self) -> RawMat<U> {
        const { assert!(size_of::<T>() == size_of::<U>()) };
        let Self { start, row_count, column_count, row_stride, column_stride } = self;
        RawMat { start: start.cast(), row_count, column_count, row_stride, column_stride }
    }
}

/// The greatest common divisor, as stride arithmetic needs it.
pub fn gcd(mut a: usize, mut b: usize) -> usize {
    while b > 0 {
        (a, b) = (b, a % b);
    }
    a
}
