//! Checked views of slices as matrices.

use std::marker::PhantomData;
use tilework_core::{Error, RawMat, Result, check, gcd};

/// A read-only matrix view.
#[derive(Clone, Copy, Debug)]
pub struct MatRef<'a, T = f32> {
    raw: RawMat<T>,
    borrow: PhantomData<&'a [T]>,
}

/// A mutable matrix view. No two of its elements have the same address.
#[derive(Debug)]
pub struct MatMut<'a, T = f32> {
    raw: RawMat<T>,
    borrow: PhantomData<&'a mut [T]>,
}

macro_rules! define_common_methods {
    ($view:ident, $slice:ty) => {
        impl<'a, T> $view<'a, T> {
            /// Views `data` as a row-major `[rows, columns]` matrix.
            #[inline]
            pub fn row_major(data: $slice, shape: [usize; 2]) -> Result<Self> {
                check::length("matrix", &shape, data.len())?;
                let start = std::ptr::NonNull::from(data).as_ptr().cast();
                let raw = RawMat::row_major(start, shape[0], shape[1], shape[1]);
                Ok(Self { raw, borrow: PhantomData })
            }

            /// Views `data` as a column-major `[rows, columns]` matrix.
            #[inline]
            pub fn col_major(data: $slice, [rows, columns]: [usize; 2]) -> Result<Self> {
                Ok(Self::row_major(data, [columns, rows])?.t())
            }

            /// The transpose, without copying.
            #[inline]
            pub fn t(self) -> Self {
                Self { raw: self.raw.t(), borrow: PhantomData }
            }

            /// `[rows, columns]`.
            #[inline]
            pub fn shape(&self) -> [usize; 2] {
                self.raw.shape()
            }

            /// Wraps a raw matrix.
            ///
            /// # Safety
            /// For `'a`, its elements are borrowed as this view's slice would borrow them.
            #[doc(hidden)]
            #[inline]
            pub unsafe fn from_raw(raw: RawMat<T>) -> Self {
                Self { raw, borrow: PhantomData }
            }

            /// The address, shape and strides.
            #[doc(hidden)]
            #[inline]
            pub fn raw(&self) -> RawMat<T> {
                self.raw
            }
        }
    };
}
define_common_methods!(MatRef, &'a [T]);
define_common_methods!(MatMut, &'a mut [T]);

impl<'a, T> MatRef<'a, T> {
    /// Views `data` as `[rows, columns]`, with `[row stride, column stride]` in elements. A stride
    /// may be zero or negative. `data` starts at the element with the lowest address, and may extend
    /// past the one with the highest.
    #[inline]
    pub fn strided(data: &'a [T], shape: [usize; 2], strides: [isize; 2]) -> Result<Self> {
        let raw = validate_strided(data.as_ptr().cast_mut(), data.len(), shape, strides)?;
        Ok(Self { raw, borrow: PhantomData })
    }
}

impl<'a, T> MatMut<'a, T> {
    /// As [`MatRef::strided`], but strides that give two elements the same address are an error.
    #[inline]
    pub fn strided(data: &'a mut [T], shape: [usize; 2], strides: [isize; 2]) -> Result<Self> {
        let raw = validate_strided(data.as_mut_ptr(), data.len(), shape, strides)?;
        if has_aliased_elements(raw) {
            let actual = format_args!("{strides:?} for the shape {shape:?}");
            return Err(Error::invalid("strides", "distinct addresses for all elements", actual));
        }
        Ok(Self { raw, borrow: PhantomData })
    }

    /// A shorter-lived view of the same elements.
    #[inline]
    pub fn reborrow(&mut self) -> MatMut<'_, T> {
        MatMut { raw: self.raw, borrow: PhantomData }
    }
}

/// Builds a raw matrix from a user's shape and strides. A stride that is never applied can have any
/// value, so it is replaced with one that cannot overflow.
#[inline]
pub(crate) fn describe_strided<T>(
    start: *mut T,
    shape: [usize; 2],
    strides: [isize; 2],
) -> RawMat<T> {
    let [row_count, column_count] = shape;
    let [row_stride, column_stride] = if shape.contains(&0) {
        [0, 1]
    } else {
        [0, 1].map(|axis| if shape[axis] == 1 { 1 } else { strides[axis] })
    };
    RawMat { start, row_count, column_count, row_stride, column_stride }
}

/// Checks that every element is among the `len` from `start`, and locates element (0, 0).
#[inline]
fn validate_strided<T>(
    start: *mut T,
    len: usize,
    shape: [usize; 2],
    strides: [isize; 2],
) -> Result<RawMat<T>> {
    if check::size("matrix", &shape)? == 0 {
        return Ok(describe_strided(start, shape, strides));
    }
    let spans = [0, 1].map(|axis| (shape[axis] - 1).saturating_mul(strides[axis].unsigned_abs()));
    let expected = check::size("matrix", &[spans[0].saturating_add(spans[1]).saturating_add(1)])?;
    if expected > len {
        return Err(Error::Length { argument: "matrix", expected, actual: len });
    }
    let origin = (0..2).filter(|&axis| strides[axis] < 0).map(|axis| spans[axis]).sum();
    Ok(describe_strided(start.wrapping_add(origin), shape, strides))
}

/// Whether `i · |row_stride| = j · |column_stride|` has a non-zero solution inside the shape.
fn has_aliased_elements<T>(matrix: RawMat<T>) -> bool {
    let RawMat { row_count, column_count, .. } = matrix;
    let (row_stride, column_stride) =
        (matrix.row_stride.unsigned_abs(), matrix.column_stride.unsigned_abs());
    if row_count == 0 || column_count == 0 {
        return false;
    }
    if row_stride == 0 || column_stride == 0 {
        return (row_stride == 0 && row_count > 1) || (column_stride == 0 && column_count > 1);
    }
    let divisor = gcd(row_stride, column_stride);
    column_stride / divisor < row_count && row_stride / divisor < column_count
}
