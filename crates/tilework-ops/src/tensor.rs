//! Contiguous tensors: borrowed, owned, and without a lifetime.

use crate::shape::TensorShape;
use im2col::{BatchShape, Images, ImagesMut, Layout, RawImages};
use tilework_core::memory::Buffer;
use tilework_core::{Error, Result};

/// A read-only, contiguous, row-major tensor: a slice and its shape, validated against each other.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a, T = f32> {
    data: &'a [T],
    shape: TensorShape,
}

/// A writable tensor, for the operators that work in place.
#[derive(Debug)]
pub struct TensorMut<'a> {
    data: &'a mut [f32],
    shape: TensorShape,
}

/// An owned tensor, as `forward` returns it. Its elements start on a cache line.
#[derive(Clone, Debug)]
pub struct TensorBuf<T = f32> {
    data: Buffer<T>,
    shape: TensorShape,
}

/// Checks that a slice of length `actual` holds exactly a tensor of `shape`.
#[inline]
pub(crate) fn check_len(argument: &'static str, shape: &TensorShape, actual: usize) -> Result<()> {
    match shape.element_count() {
        expected if expected == actual => Ok(()),
        expected => Err(Error::Length { argument, expected, actual }),
    }
}

impl<'a, T> Tensor<'a, T> {
    /// Views `data`, whose length must be the product of `shape`.
    #[inline]
    pub fn new(data: &'a [T], shape: &[usize]) -> Result<Self> {
        let shape = TensorShape::new(shape)?;
        check_len("data", &shape, data.len())?;
        Ok(Self { data, shape })
    }

    /// The dimensions.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements.
    #[inline]
    pub fn as_slice(&self) -> &'a [T] {
        self.data
    }

    #[inline]
    pub(crate) fn raw(&self) -> RawTensor<'_, T> {
        RawTensor { start: SharedPointer(self.data.as_ptr().cast_mut()), shape: &self.shape }
    }
}

impl<'a> Tensor<'a> {
    /// Views contiguous images as a tensor of rank 4, or volumes as one of rank 5. The axes are in
    /// memory order.
    pub fn from_images<S: BatchShape>(images: impl Into<Images<'a, f32, S>>) -> Result<Self> {
        let images = images.into();
        let shape = convert_image_shape::<S>(images.raw())?;
        Self::new(images.as_slice().ok_or_else(describe_strided_view)?, &shape)
    }
}

impl<'a> TensorMut<'a> {
    /// Views `data`, whose length must be the product of `shape`.
    #[inline]
    pub fn new(data: &'a mut [f32], shape: &[usize]) -> Result<Self> {
        let shape = Tensor::new(data, shape)?.shape;
        Ok(Self { data, shape })
    }

    /// As [`Tensor::from_images`].
    pub fn from_images<S: BatchShape>(images: ImagesMut<'a, f32, S>) -> Result<Self> {
        let shape = convert_image_shape::<S>(images.raw())?;
        Self::new(images.into_slice().ok_or_else(describe_strided_view)?, &shape)
    }

    /// The dimensions.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    #[inline]
    pub(crate) fn raw(&mut self) -> RawTensor<'_> {
        RawTensor { start: SharedPointer(self.data.as_mut_ptr()), shape: &self.shape }
    }
}

fn convert_image_shape<S: BatchShape>(images: RawImages) -> Result<TensorShape> {
    let [batch, depth, height, width, channels] = images.shape.into_array();
    let has_depth = S::from_dims(im2col::Dims::splat(2)).to_dims().depth == 2;
    match (images.layout, has_depth) {
        (Layout::Nchw, false) => TensorShape::new(&[batch, channels, height, width]),
        (Layout::Nhwc, false) => TensorShape::new(&[batch, height, width, channels]),
        (Layout::Nchw, true) => TensorShape::new(&[batch, channels, depth, height, width]),
        (Layout::Nhwc, true) => TensorShape::new(&[batch, depth, height, width, channels]),
    }
}

fn describe_strided_view() -> Error {
    Error::unsupported("images", "a range of a wider tensor's channels is not contiguous")
}

impl<T: Copy> TensorBuf<T> {
    /// Allocates a tensor that `fill` initialises, without zeroing it first.
    ///
    /// # Safety
    /// - `fill` reads no element before writing it.
    /// - If `fill` returns `Ok`, it has written every element.
    pub(crate) unsafe fn written_by(
        shape: TensorShape,
        fill: impl FnOnce(SharedPointer<T>) -> Result<()>,
    ) -> Result<Self> {
        let mut data = Buffer::<T>::uninit_in_vec("output", shape.element_count())?;
        fill(SharedPointer(data.as_mut_ptr().cast()))?;
        // SAFETY: `fill` returned `Ok`, so it has written every element.
        Ok(Self { data: unsafe { data.assume_init() }, shape })
    }

    /// The dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// A read-only view.
    pub fn view(&self) -> Tensor<'_, T> {
        Tensor { data: &self.data, shape: self.shape }
    }

    /// The elements.
    pub fn as_slice(&self) -> &[T] {
        &self.data
    }

    /// The elements.
    pub fn as_mut_slice(&mut self) -> &mut [T] {
        &mut self.data
    }

    /// The elements.
    pub fn into_vec(self) -> Vec<T> {
        self.data.into_vec()
    }
}

impl TensorBuf {
    /// A writable view.
    pub fn view_mut(&mut self) -> TensorMut<'_> {
        TensorMut { data: &mut self.data, shape: self.shape }
    }
}

impl<'a, T: Copy> From<&'a TensorBuf<T>> for Tensor<'a, T> {
    fn from(tensor: &'a TensorBuf<T>) -> Self {
        tensor.view()
    }
}

impl<'a> From<&'a mut TensorBuf> for TensorMut<'a> {
    fn from(tensor: &'a mut TensorBuf) -> Self {
        tensor.view_mut()
    }
}

/// An address that tasks share while each accesses its own elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SharedPointer<T = f32>(pub *mut T);

// SAFETY: the value is only an address. Every access through it is `unsafe`.
unsafe impl<T: Send + Sync> Sync for SharedPointer<T> {}

impl<T> SharedPointer<T> {
    /// The address of element `index`.
    #[inline(always)]
    pub fn at(&self, index: usize) -> *mut T {
        self.0.wrapping_add(index)
    }

    /// The pointer whose element 0 is this one's element `count`.
    #[inline(always)]
    pub fn skip(&self, count: usize) -> Self {
        Self(self.at(count))
    }
}

/// A contiguous tensor whose elements are not borrowed, so that an output may alias them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RawTensor<'a, T = f32> {
    pub start: SharedPointer<T>,
    pub shape: &'a TensorShape,
}
