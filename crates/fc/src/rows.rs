//! The input and output arguments of the layer.

use gemm_pack::{MatMut, MatRef};
use tilework_core::rows::{AsRows, check_row_len};
use tilework_core::{Error, Result, check};

/// An input batch, with one sample in each row. It is one of:
///
/// - a reference to a slice, array or vector of whole rows;
/// - a reference to an `ImagesBuf`, such as the result of global pooling, whose samples are flattened
///   in memory order;
/// - a [`MatRef`] with any strides.
pub trait Rows<'a, T = f32> {
    /// The batch as a matrix, or an error unless its rows have `in_features` values.
    fn rows(self, in_features: usize) -> Result<MatRef<'a, T>>;
}

impl<'a, T> Rows<'a, T> for MatRef<'a, T> {
    #[inline]
    fn rows(self, in_features: usize) -> Result<Self> {
        let shape = self.shape();
        check_row_len(in_features, shape[1], format_args!("a matrix of shape {shape:?}"))?;
        Ok(self)
    }
}

impl<'a, T, C: AsRows<T> + ?Sized> Rows<'a, T> for &'a C {
    #[inline]
    fn rows(self, in_features: usize) -> Result<MatRef<'a, T>> {
        let rows = self.as_rows();
        MatRef::row_major(rows.values, [rows.count_rows(in_features)?, in_features])
    }
}

/// An output batch: `&mut` a slice, array or vector, or a [`MatMut`] with any strides.
pub trait RowsMut<'a, T = f32> {
    /// The batch as a matrix, or an error unless it has `shape`, which is `[batch, out_features]`.
    fn rows(self, shape: [usize; 2]) -> Result<MatMut<'a, T>>;
}

impl<'a, T> RowsMut<'a, T> for MatMut<'a, T> {
    #[inline]
    fn rows(self, shape: [usize; 2]) -> Result<Self> {
        match self.shape() {
            actual if actual == shape => Ok(self),
            actual => Err(Error::shape("output", format!("{shape:?}"), format!("{actual:?}"))),
        }
    }
}

impl<'a, T, C: AsMut<[T]> + ?Sized> RowsMut<'a, T> for &'a mut C {
    #[inline]
    fn rows(self, shape: [usize; 2]) -> Result<MatMut<'a, T>> {
        let values = self.as_mut();
        check::length("output", &shape, values.len())?;
        MatMut::row_major(values, shape)
    }
}
