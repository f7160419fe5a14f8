//! Contiguous input for the dense layers.

use crate::{Error, Result, check};
use std::fmt::{self, Display};

/// Contiguous values that a dense layer can read as rows: any `AsRef<[T]>`, or an `ImagesBuf`,
/// of which each sample is one row, in memory order.
pub trait AsRows<T = f32> {
    /// The values, and their shape if they have one.
    #[doc(hidden)]
    fn as_rows(&self) -> ContiguousRows<'_, T>;
}

impl<T, C: AsRef<[T]> + ?Sized> AsRows<T> for C {
    #[inline]
    fn as_rows(&self) -> ContiguousRows<'_, T> {
        ContiguousRows { values: self.as_ref(), images: None }
    }
}

/// The values of an [`AsRows`].
#[derive(Clone, Copy, Debug)]
pub struct ContiguousRows<'a, T = f32> {
    /// All rows.
    pub values: &'a [T],
    /// The shape, if the values are images. Otherwise the layer's row length determines it.
    pub images: Option<ImageDimensions>,
}

/// The shape of a batch of images, as the user wrote it.
#[derive(Clone, Copy, Debug)]
pub struct ImageDimensions {
    /// `"NHWC"` or `"NCHW"`.
    pub layout_name: &'static str,
    /// The dimensions in that order.
    pub dimensions: [usize; 4],
}

impl Display for ImageDimensions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.layout_name, self.dimensions)
    }
}

impl<T> ContiguousRows<'_, T> {
    /// The number of rows, or an error unless they have `in_features` values each.
    #[inline]
    pub fn count_rows(&self, in_features: usize) -> Result<usize> {
        let Some(images) = self.images else {
            return count_whole_rows("input", self.values.len(), "in_features", in_features);
        };
        let [batch, sample_dimensions @ ..] = images.dimensions;
        check_row_len(in_features, check::size("input", &sample_dimensions)?, images)?;
        Ok(batch)
    }
}

/// Checks that the rows of a dense layer's input, which `description` describes, have `in_features`
/// values.
#[inline]
pub fn check_row_len(in_features: usize, row_len: usize, description: impl Display) -> Result<()> {
    if row_len == in_features {
        return Ok(());
    }
    let expected = format_args!("rows of in_features = {in_features} values");
    Err(Error::shape("input", expected, format_args!("rows of {row_len} in {description}")))
}

/// The number of rows of `row_len` in a slice of `len` elements. An error names the slice
/// `argument`, and the row length `row_len_name`.
#[inline]
pub fn count_whole_rows(
    argument: &'static str,
    len: usize,
    row_len_name: &str,
    row_len: usize,
) -> Result<usize> {
    if len.is_multiple_of(row_len) {
        return Ok(len.checked_div(row_len).unwrap_or(0));
    }
    let expected = format_args!("a multiple of {row_len_name} = {row_len} elements");
    Err(Error::shape(argument, expected, len))
}
