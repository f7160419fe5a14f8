//! The output arguments that layers accept.

use super::borrowed::ImagesMut;
use super::owned::ImagesBuf;
use super::shape::{BatchShape, Layout, Shape};
use bytemuck::Pod;
use tilework_core::{Error, Result};

/// The output argument of a layer's `forward_into`. This trait is sealed.
///
/// | argument | its size | the layout written |
/// | --- | --- | --- |
/// | `&mut [T]`, `&mut Vec<T>`, `&mut [T; N]` | must be the output's | the input's |
/// | [`ImagesMut`], `&mut ImagesMut`, `&mut ImagesBuf` | must be the output's | its own |
/// | [`ImagesBuf::resize_to_fit`] | is set by the layer | its own |
pub trait Destination<'a, T = f32, S = Shape>: sealed::Sealed {
    /// The view to write, given the output's `shape` and the input's `layout`. It has that shape.
    #[doc(hidden)]
    fn images(self, shape: S, layout: Layout) -> Result<ImagesMut<'a, T, S>>;
}

/// Kernels rely on the shape of the view that a destination returns.
mod sealed {
    pub trait Sealed {}
}

impl<T, S> sealed::Sealed for ImagesMut<'_, T, S> {}
impl<'a, T, S: BatchShape> Destination<'a, T, S> for ImagesMut<'a, T, S> {
    #[inline]
    fn images(self, shape: S, _: Layout) -> Result<Self> {
        match self.shape() {
            actual if actual == shape => Ok(self),
            actual => Err(Error::shape("output", shape, actual)),
        }
    }
}

impl<T> sealed::Sealed for &mut [T] {}
impl<'a, T, S: BatchShape> Destination<'a, T, S> for &'a mut [T] {
    #[inline]
    fn images(self, shape: S, layout: Layout) -> Result<ImagesMut<'a, T, S>> {
        ImagesMut::from_argument("output", self, shape, layout)
    }
}

/// Implements [`Destination`] for `&mut $type` through a method that returns another destination.
macro_rules! delegate_destination {
    ($([$($generics:tt)*] $type:ty => $method:ident;)*) => {$(
        impl<'a, S: BatchShape, $($generics)*> Destination<'a, T, S> for &'a mut $type {
            #[inline]
            fn images(self, shape: S, layout: Layout) -> Result<ImagesMut<'a, T, S>> {
                self.$method().images(shape, layout)
            }
        }
    )*};
}
delegate_destination! {
    [T] Vec<T> => as_mut_slice;
    [T, const N: usize] [T; N] => as_mut_slice;
    [T] ImagesBuf<T, S> => view_mut;
    [T] ImagesMut<'_, T, S> => reborrow;
}
impl<T> sealed::Sealed for &mut Vec<T> {}
impl<T, const N: usize> sealed::Sealed for &mut [T; N] {}
impl<T, S> sealed::Sealed for &mut ImagesBuf<T, S> {}
impl<T, S> sealed::Sealed for &mut ImagesMut<'_, T, S> {}

/// The destination that [`ImagesBuf::resize_to_fit`] returns.
#[derive(Debug)]
#[must_use = "the buffer is resized by the layer that this is passed to"]
pub struct ResizeToFit<'a, T = f32, S = Shape>(&'a mut ImagesBuf<T, S>);

impl<T: Pod, S: BatchShape> ImagesBuf<T, S> {
    /// Lets a layer's `forward_into` [reshape](Self::reshape) this buffer to its output:
    /// `layer.forward_into(x, buffer.resize_to_fit())`.
    ///
    /// The buffer keeps its layout, and reallocates only for an output larger than any before.
    /// An invalid argument leaves it unmodified; running out of memory may leave it reshaped.
    pub fn resize_to_fit(&mut self) -> ResizeToFit<'_, T, S> {
        ResizeToFit(self)
    }
}

impl<T, S> sealed::Sealed for ResizeToFit<'_, T, S> {}
impl<'a, T: Pod, S: BatchShape> Destination<'a, T, S> for ResizeToFit<'a, T, S> {
    fn images(self, shape: S, _: Layout) -> Result<ImagesMut<'a, T, S>> {
        self.0.reshape(shape, self.0.layout())?;
        Ok(self.0.view_mut())
    }
}
