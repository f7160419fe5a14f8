//! The input arguments of the layers: f32 values or bits, with an optional β.

use crate::bit_images::{BitImages, BitImagesBuf};
use gemm_pack::MatRef;
use im2col::{Images, ImagesBuf};
use tilework_core::rows::{AsRows, ContiguousRows};

/// The input of a [`BinaryConv2d`](crate::BinaryConv2d): f32 images or bits. Views, and references
/// to buffers, convert into it.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    pub(crate) data: ImageData<'a>,
    pub(crate) beta: Option<&'a [f32]>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum ImageData<'a> {
    Floats(Images<'a>),
    Bits(BitImages<'a>),
}

impl<'a> Input<'a> {
    /// Supplies XNOR-Net's β: a factor for each pixel of the *output*, in `[batch, height, width]`
    /// order. It requires f32 output.
    #[must_use]
    pub fn scaled_by(self, beta: &'a [f32]) -> Self {
        Self { beta: Some(beta), ..self }
    }
}

/// The input of a [`BinaryLinear`](crate::BinaryLinear). These convert into it:
///
/// - a reference to a slice, array or vector of whole f32 rows, or a [`MatRef`] with any strides;
/// - a reference to an [`ImagesBuf`], of which each sample is a row, in memory order;
/// - [`BitImages`], of which each sample is a row, in row, column, channel order.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    pub(crate) data: RowData<'a>,
    pub(crate) beta: Option<&'a [f32]>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum RowData<'a> {
    Contiguous(ContiguousRows<'a>),
    Matrix(MatRef<'a>),
    Bits(BitImages<'a>),
}

impl<'a> Rows<'a> {
    /// Supplies XNOR-Net's β: a factor for each row. It requires f32 output.
    #[must_use]
    pub fn scaled_by(self, beta: &'a [f32]) -> Self {
        Self { beta: Some(beta), ..self }
    }
}

macro_rules! implement_from {
    ($($source:ty => $target:ident: $variant:expr;)*) => {$(
        impl<'a> From<$source> for $target<'a> {
            fn from(source: $source) -> Self {
                Self { data: $variant(source.into()), beta: None }
            }
        }
    )*};
}
implement_from! {
    Images<'a> => Input: ImageData::Floats;
    &'a ImagesBuf => Input: ImageData::Floats;
    BitImages<'a> => Input: ImageData::Bits;
    &'a BitImagesBuf => Input: ImageData::Bits;
    MatRef<'a> => Rows: RowData::Matrix;
    BitImages<'a> => Rows: RowData::Bits;
    &'a BitImagesBuf => Rows: RowData::Bits;
}

impl<'a, T: AsRows + ?Sized> From<&'a T> for Rows<'a> {
    fn from(values: &'a T) -> Self {
        Self { data: RowData::Contiguous(values.as_rows()), beta: None }
    }
}
