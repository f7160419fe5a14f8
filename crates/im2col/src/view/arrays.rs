//! Conversions from and to `ndarray`'s arrays.

use super::borrowed::{Images, ImagesMut};
use super::owned::ImagesBuf;
use super::shape::{Layout, Shape};
use ndarray::{Array4, ArrayBase, ArrayView4, ArrayViewMut4, Ix4, RawData};
use tilework_core::{Error, Result};

/// Permutes the axes of `array` from the order `from` to the order `to`, without copying.
fn permute_axes<S: RawData>(
    array: ArrayBase<S, Ix4>,
    from: Layout,
    to: Layout,
) -> ArrayBase<S, Ix4> {
    match (from, to) {
        (Layout::Nchw, Layout::Nhwc) => array.permuted_axes([0, 2, 3, 1]),
        (Layout::Nhwc, Layout::Nchw) => array.permuted_axes([0, 3, 1, 2]),
        _ => array,
    }
}

/// Permutes an array whose axes are in the order `axes` into the order of its memory, if that is
/// NHWC or NCHW. Also returns its shape and that layout.
fn to_memory_order<S: RawData>(
    array: ArrayBase<S, Ix4>,
    axes: Layout,
) -> (ArrayBase<S, Ix4>, Shape, Layout) {
    let other = if axes == Layout::Nhwc { Layout::Nchw } else { Layout::Nhwc };
    let layout = if array.is_standard_layout() { axes } else { other };
    let array = permute_axes(array, axes, Layout::Nhwc);
    let (batch, height, width, channels) = array.dim();
    (permute_axes(array, Layout::Nhwc, layout), Shape { batch, height, width, channels }, layout)
}

fn non_contiguous_error() -> Error {
    Error::invalid(
        "array",
        "contiguous NHWC or NCHW memory, as `as_standard_layout` makes",
        "other strides",
    )
}

impl<'a, T> Images<'a, T> {
    /// Views an array whose `axes` are in that order. Its memory may have either layout, as after
    /// `permuted_axes`, but must be contiguous. A sequence needs `insert_axis` for its height.
    ///
    /// ```
    /// use im2col::{Images, Layout};
    ///
    /// let array = ndarray::Array4::<f32>::zeros((1, 3, 20, 30));
    /// assert_eq!(Images::from_array(array.view(), Layout::Nchw)?.shape().size(), [20, 30]);
    /// # Ok::<(), im2col::Error>(())
    /// ```
    pub fn from_array(array: ArrayView4<'a, T>, axes: Layout) -> Result<Self> {
        let (array, shape, layout) = to_memory_order(array, axes);
        Self::new(array.to_slice().ok_or_else(non_contiguous_error)?, shape, layout)
    }
}

impl<'a, T> ImagesMut<'a, T> {
    /// As [`Images::from_array`].
    pub fn from_array(array: ArrayViewMut4<'a, T>, axes: Layout) -> Result<Self> {
        let (array, shape, layout) = to_memory_order(array, axes);
        Self::new(array.into_slice().ok_or_else(non_contiguous_error)?, shape, layout)
    }
}

impl<T: Copy> ImagesBuf<T> {
    /// The images as an array whose `axes` are in that order. Its memory keeps their layout.
    pub fn into_array(self, axes: Layout) -> Array4<T> {
        let (Shape { batch, height, width, channels }, layout) = (self.shape(), self.layout());
        let dimensions = match layout {
            Layout::Nhwc => [batch, height, width, channels],
            Layout::Nchw => [batch, channels, height, width],
        };
        let array = Array4::from_shape_vec(dimensions, self.into_vec())
            .expect("the length of a buffer matches its shape");
        permute_axes(array, layout, axes)
    }
}
