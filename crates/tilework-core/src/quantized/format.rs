//! How a tensor's elements represent real numbers.

use crate::{Error, Result};
use bytemuck::Pod;
use std::fmt::Debug;

mod sealed {
    pub trait Sealed {}
}

/// The element type of a quantised tensor: `u8` or `i8`. This trait is sealed.
pub trait QuantizedElement: Pod + Into<i32> + Debug + Send + Sync + sealed::Sealed {
    /// The bit that is flipped to map the type's range to `0..=255`.
    #[doc(hidden)]
    const SIGN_BIT: u8;
}

impl sealed::Sealed for u8 {}
impl QuantizedElement for u8 {
    const SIGN_BIT: u8 = 0;
}

impl sealed::Sealed for i8 {}
impl QuantizedElement for i8 {
    const SIGN_BIT: u8 = 0x80;
}

/// The format of a tensor whose element `q` stands for `scale · (q − zero_point)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantization<T = u8> {
    /// The distance between adjacent values. It must be positive and normal.
    pub scale: f32,
    /// The element that stands for 0.
    pub zero_point: T,
}

impl<T: QuantizedElement> Quantization<T> {
    /// The format with this `scale` and `zero_point`. The calls that take it validate it.
    pub const fn new(scale: f32, zero_point: T) -> Self {
        Self { scale, zero_point }
    }

    /// The format that covers `min..=max` and 0, as ONNX's `DynamicQuantizeLinear` computes it. If the
    /// range is too small for a normal scale, the scale is 1. A range that is not finite is an error.
    pub fn from_range(min: f32, max: f32) -> Result<Self> {
        let scale = (max.max(0.0) - min.min(0.0)) / 255.0;
        if min.is_nan() || max.is_nan() || scale.is_infinite() {
            return Err(Error::invalid("range", "finite limits", format_args!("{min} to {max}")));
        }
        let scale = if scale.is_normal() { scale } else { 1.0 };
        let zero_point = (-min.min(0.0) / scale).round_ties_even() as u8;
        Ok(Self { scale, zero_point: bytemuck::cast(zero_point ^ T::SIGN_BIT) })
    }
}

/// The output format of real values: `f32` elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AsF32;

/// The output format of a layer's exact sums, with its integer bias and without any scale: `i32`
/// elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AsI32;

/// The format of a quantised layer's output: a [`Quantization`], [`AsF32`] or [`AsI32`]. This trait is
/// sealed.
pub trait Format: Copy + sealed::Sealed {
    /// The type of the tensor's elements.
    type Element: Pod + Send + Sync;

    /// The validated format without its type. Errors name `argument`.
    #[doc(hidden)]
    fn describe(self, argument: &'static str) -> Result<ElementFormat>;
}

/// A [`Format`] of 8-bit elements: a [`Quantization`]. This trait is sealed.
pub trait QuantizedFormat: Copy + sealed::Sealed {
    /// The type of the tensor's elements.
    type Byte: QuantizedElement;

    /// The validated format without its type. Errors name `argument`.
    #[doc(hidden)]
    fn describe_bytes(self, argument: &'static str) -> Result<ByteQuantization>;
}

/// A [`Quantization`] whose signedness is known only at run time. Its elements are typed as `u8`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ByteQuantization {
    /// The distance between adjacent values.
    pub scale: f32,
    /// The zero point's distance from the lowest element.
    pub zero_level: u8,
    /// 0x80 if the elements are signed, and otherwise 0. A byte's level is its bits xor this.
    pub sign_bit: u8,
}

impl ByteQuantization {
    /// The same elements with a scale of 1.
    pub fn without_scale(self) -> Self {
        Self { scale: 1.0, ..self }
    }
}

impl<T: QuantizedElement> From<Quantization<T>> for ByteQuantization {
    fn from(Quantization { scale, zero_point }: Quantization<T>) -> Self {
        let zero_level = bytemuck::cast::<T, u8>(zero_point) ^ T::SIGN_BIT;
        Self { scale, zero_level, sign_bit: T::SIGN_BIT }
    }
}

/// A [`Format`] that is known only at run time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ElementFormat {
    /// [`AsI32`].
    I32,
    /// [`AsF32`].
    F32,
    /// A [`Quantization`].
    Bytes(ByteQuantization),
}

impl ElementFormat {
    /// The size of an element.
    #[inline(always)]
    pub fn element_bytes(self) -> usize {
        if matches!(self, Self::Bytes(_)) { 1 } else { size_of::<f32>() }
    }
}

impl sealed::Sealed for ByteQuantization {}
impl QuantizedFormat for ByteQuantization {
    type Byte = u8;

    #[inline]
    fn describe_bytes(self, argument: &'static str) -> Result<Self> {
        match self.scale.is_normal() && self.scale > 0.0 {
            true => Ok(self),
            false => Err(Error::invalid(argument, "a positive, normal scale", self.scale)),
        }
    }
}

impl<T> sealed::Sealed for Quantization<T> {}
impl<T: QuantizedElement> QuantizedFormat for Quantization<T> {
    type Byte = T;

    #[inline]
    fn describe_bytes(self, argument: &'static str) -> Result<ByteQuantization> {
        ByteQuantization::from(self).describe_bytes(argument)
    }
}

impl<Q: QuantizedFormat> Format for Q {
    type Element = Q::Byte;

    #[inline]
    fn describe(self, argument: &'static str) -> Result<ElementFormat> {
        self.describe_bytes(argument).map(ElementFormat::Bytes)
    }
}

impl sealed::Sealed for AsF32 {}
impl Format for AsF32 {
    type Element = f32;

    fn describe(self, _: &'static str) -> Result<ElementFormat> {
        Ok(ElementFormat::F32)
    }
}

impl sealed::Sealed for AsI32 {}
impl Format for AsI32 {
    type Element = i32;

    fn describe(self, _: &'static str) -> Result<ElementFormat> {
        Ok(ElementFormat::I32)
    }
}
