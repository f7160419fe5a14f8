//! Owned batches.

use super::borrowed::{Images, ImagesMut};
use super::raw::RawImages;
use super::shape::{BatchShape, Dims, Layout, Shape, VolumeShape};
use bytemuck::Pod;
use std::mem::MaybeUninit;
use tilework_core::memory::Buffer;
use tilework_core::rows::{AsRows, ContiguousRows};
use tilework_core::{Error, Result};

/// An owned batch of images. Its elements start on a cache line, as do those of its clones.
#[derive(Clone, Debug)]
pub struct ImagesBuf<T = f32, S = Shape> {
    /// The elements, followed by spare capacity.
    buffer: Buffer<T>,
    /// The number of elements of `shape`, which is at most the length of `buffer`.
    len: usize,
    shape: S,
    layout: Layout,
}

/// An owned batch of volumes: [`ImagesBuf`] with a depth axis.
pub type VolumesBuf<T = f32> = ImagesBuf<T, VolumeShape>;

impl<T: Pod, S: BatchShape> ImagesBuf<T, S> {
    /// Allocates a batch of zeros.
    pub fn zeros(shape: S, layout: Layout) -> Result<Self> {
        let len = shape.to_dims().count_elements("shape")?;
        Ok(Self { buffer: allocate_zeros(len)?, len, shape, layout })
    }

    /// Allocates a batch that `fill` initialises, without zeroing it first.
    ///
    /// # Safety
    /// - `fill` neither reads an element nor creates a reference to it before writing it.
    /// - If `fill` returns `Ok`, it has written every element.
    #[doc(hidden)]
    pub unsafe fn written_by<E: From<Error>>(
        shape: S,
        layout: Layout,
        fill: impl FnOnce(ImagesMut<'_, T, S>) -> Result<(), E>,
    ) -> Result<Self, E> {
        let len = shape.to_dims().count_elements("shape")?;
        let mut buffer = Buffer::<T>::uninit_in_vec("output", len)?;
        if cfg!(debug_assertions) {
            // SAFETY: the buffer has `len` elements. As f32 these bytes are NaN, so tests detect
            // any element that `fill` misses.
            unsafe { buffer.as_mut_ptr().write_bytes(0xff, len) };
        }
        let raw = RawImages::contiguous(buffer.as_mut_ptr().cast(), shape.to_dims(), layout);
        // SAFETY: `raw` is exactly the buffer, which nothing else accesses during `fill`.
        fill(unsafe { ImagesMut::from_raw(raw) })?;
        // SAFETY: `fill` returned `Ok`, so it has written every element.
        Ok(Self { buffer: unsafe { buffer.assume_init() }, len, shape, layout })
    }

    /// Sets the shape and the layout, reallocating only if the shape is larger than any before.
    ///
    /// No element moves. If their number is unchanged, they keep their values in memory order, as
    /// with PyTorch's `view`; otherwise the values are unspecified. To reorder them, use
    /// [`to_layout`](Self::to_layout).
    pub fn reshape(&mut self, shape: S, layout: Layout) -> Result<()> {
        let len = shape.to_dims().count_elements("shape")?;
        if len > self.buffer.len() {
            self.buffer = allocate_zeros(len)?;
        }
        (self.len, self.shape, self.layout) = (len, shape, layout);
        Ok(())
    }
}

impl<T, S: BatchShape> ImagesBuf<T, S> {
    /// The dimensions.
    pub fn shape(&self) -> S {
        self.shape
    }

    /// The order of the elements.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// A read-only view.
    #[inline]
    pub fn view(&self) -> Images<'_, T, S> {
        let start = self.buffer.as_ptr().cast_mut();
        // SAFETY: the buffer holds the elements of `shape`, and is borrowed.
        unsafe { Images::from_raw(RawImages::contiguous(start, self.shape.to_dims(), self.layout)) }
    }

    /// A writable view.
    #[inline]
    pub fn view_mut(&mut self) -> ImagesMut<'_, T, S> {
        let raw =
            RawImages::contiguous(self.buffer.as_mut_ptr(), self.shape.to_dims(), self.layout);
        // SAFETY: the buffer holds the elements of `shape`, and is borrowed exclusively.
        unsafe { ImagesMut::from_raw(raw) }
    }

    /// The elements, in memory order.
    pub fn as_slice(&self) -> &[T] {
        &self.buffer[..self.len]
    }

    /// The elements, in memory order.
    pub fn as_mut_slice(&mut self) -> &mut [T] {
        &mut self.buffer[..self.len]
    }

    /// The elements, in memory order.
    pub fn into_vec(self) -> Vec<T>
    where
        T: Copy,
    {
        let mut elements = self.buffer.into_vec();
        elements.truncate(self.len);
        elements
    }
}

fn allocate_zeros<T: Pod>(len: usize) -> Result<Buffer<T>> {
    let mut buffer = Buffer::uninit_in_vec("images", len)?;
    buffer.fill(MaybeUninit::zeroed());
    // SAFETY: every element is zero bytes, which is a valid `T`.
    Ok(unsafe { buffer.assume_init() })
}

/// An empty NHWC batch.
impl<T, S: BatchShape> Default for ImagesBuf<T, S> {
    fn default() -> Self {
        let shape = S::from_dims(Dims::default());
        Self { buffer: Buffer::default(), len: 0, shape, layout: Layout::Nhwc }
    }
}

impl<'a, T, S: BatchShape> From<&'a ImagesBuf<T, S>> for Images<'a, T, S> {
    #[inline]
    fn from(images: &'a ImagesBuf<T, S>) -> Self {
        images.view()
    }
}

/// Each sample is one input row of a dense layer, in memory order.
impl<T> AsRows<T> for ImagesBuf<T> {
    #[inline]
    fn as_rows(&self) -> ContiguousRows<'_, T> {
        ContiguousRows {
            values: self.as_slice(),
            images: Some(self.shape.to_dimensions(self.layout)),
        }
    }
}
