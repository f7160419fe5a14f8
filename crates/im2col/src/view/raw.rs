//! A strided batch without a lifetime, for the layer crates.

use super::shape::{BatchShape, Dims, Layout, Shape};
use bytemuck::Pod;
use std::ops::Range;
use tilework_core::{Error, RawMat, Result};
use tilework_simd::Backend;

/// The address, shape and strides of a batch. Threads can share it and access disjoint blocks.
#[derive(Debug)]
pub struct RawImages<T = f32> {
    /// The address of the first element.
    pub start: *mut T,
    /// The dimensions. Images have depth 1.
    pub shape: Dims<usize>,
    /// The strides, in elements. A safe view has those of a contiguous tensor in `layout`, which
    /// may have more channels than the view.
    pub strides: Dims<usize>,
    /// The order of the elements.
    pub layout: Layout,
}

impl<T> Clone for RawImages<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for RawImages<T> {}
// SAFETY: no safe method dereferences `start`, so sending the address cannot cause a data race.
unsafe impl<T> Send for RawImages<T> {}
// SAFETY: no safe method dereferences `start`, so sharing the address cannot cause a data race.
unsafe impl<T> Sync for RawImages<T> {}

impl<T> RawImages<T> {
    /// Describes a contiguous tensor of `len` elements. Errors name `argument`.
    #[inline]
    pub(crate) fn new(
        argument: &'static str,
        (start, len): (*mut T, usize),
        shape: Dims<usize>,
        layout: Layout,
    ) -> Result<Self> {
        match shape.count_elements(argument)? {
            expected if expected == len => Ok(Self::contiguous(start, shape, layout)),
            expected => Err(Error::Length { argument, expected, actual: len }),
        }
    }

    /// Describes a contiguous tensor whose `shape` passed [`Dims::count_elements`].
    #[inline]
    pub fn contiguous(start: *mut T, shape: Dims<usize>, layout: Layout) -> Self {
        Self { start, shape, strides: shape.contiguous_strides(layout), layout }
    }

    /// The shape without its depth.
    #[inline]
    pub fn image_shape(&self) -> Shape {
        Shape::from_dims(self.shape)
    }

    /// The address of the element at `index`.
    #[inline(always)]
    pub fn at(&self, index: Dims<usize>) -> *mut T {
        let (index, strides) = (index.into_array(), self.strides.into_array());
        (0..5).fold(self.start, |address, dimension| {
            address.wrapping_add(index[dimension].wrapping_mul(strides[dimension]))
        })
    }

    /// The address of the element `[sample, row, column, channel]` of depth slice 0.
    #[inline(always)]
    pub fn at_pixel(&self, [batch, height, width, channels]: [usize; 4]) -> *mut T {
        self.at(Dims { batch, depth: 0, height, width, channels })
    }

    /// The block of the given `shape` that starts at `origin`. Its bounds are not checked.
    #[inline(always)]
    pub fn block(&self, origin: Dims<usize>, shape: Dims<usize>) -> Self {
        Self { start: self.at(origin), shape, ..*self }
    }

    /// The matrix of `pixel_count` [evenly spaced](for_each_pixel_run) pixels from `index` on, by
    /// all channels.
    #[inline(always)]
    pub fn to_matrix(&self, index: Dims<usize>, pixel_count: usize) -> RawMat<T> {
        RawMat {
            start: self.at(index),
            row_count: pixel_count,
            column_count: self.shape.channels,
            row_stride: self.strides.width as isize,
            column_stride: self.strides.channels as isize,
        }
    }

    /// The first byte of each element, with strides in bytes.
    #[inline]
    pub fn to_bytes(self) -> RawImages<u8> {
        let strides = self.strides.map(|stride| stride.wrapping_mul(size_of::<T>()));
        RawImages { start: self.start.cast(), shape: self.shape, strides, layout: self.layout }
    }

    pub(crate) fn select_channels(self, range: Range<usize>) -> Result<Self> {
        let channels = check_range("channels", &range, self.shape.channels)?;
        let origin = Dims { channels: range.start, ..Dims::default() };
        Ok(self.block(origin, Dims { channels, ..self.shape }))
    }

    pub(crate) fn select_samples(self, range: Range<usize>) -> Result<Self> {
        let batch = check_range("samples", &range, self.shape.batch)?;
        let origin = Dims { batch: range.start, ..Dims::default() };
        Ok(self.block(origin, Dims { batch, ..self.shape }))
    }

    /// A safe view of volumes as one of images, with a sample for each slice.
    pub(crate) fn merge_depth_into_batch(self) -> Result<Self> {
        let Self { shape, strides, layout, .. } = self;
        if shape.depth == 1 {
            return Ok(self);
        }
        if layout == Layout::Nchw {
            let reason = format_args!(
                "the slices of NCDHW volumes of depth {} are not NCHW images",
                shape.depth
            );
            return Err(Error::unsupported("layout", reason));
        }
        let shape = Dims { batch: shape.batch * shape.depth, depth: 1, ..shape };
        Ok(Self { shape, strides: Dims { batch: strides.depth, ..strides }, ..self })
    }

    /// A contiguous NCHW tensor as an NHWC one with a sample of one channel for each plane.
    #[inline]
    pub(crate) fn to_planes(self) -> Option<Self> {
        let elements = self.as_contiguous().filter(|_| self.layout == Layout::Nchw)?;
        let shape =
            Dims { batch: self.shape.batch * self.shape.channels, channels: 1, ..self.shape };
        Some(Self::contiguous(elements.cast(), shape, Layout::Nhwc))
    }

    /// The elements of a safe view as one slice, unless other channels lie between them.
    #[inline]
    pub(crate) fn as_contiguous(self) -> Option<*mut [T]> {
        let len = self.shape.batch * self.shape.pixel_count() * self.shape.channels;
        let start = if len == 0 { std::ptr::dangling_mut() } else { self.start };
        // Only the channels can be a subrange, so only the next outer stride can leave a gap.
        let Dims { batch, channels, .. } = self.shape;
        let (outer_count, outer_stride, inner_len) = match self.layout {
            Layout::Nhwc => (batch * self.shape.pixel_count(), self.strides.width, channels),
            Layout::Nchw => (batch, self.strides.batch, channels * self.shape.pixel_count()),
        };
        let is_contiguous = len == 0 || outer_count == 1 || outer_stride == inner_len;
        is_contiguous.then_some(std::ptr::slice_from_raw_parts_mut(start, len))
    }
}

impl<T: Pod> RawImages<T> {
    /// Copies `source` into `self`. The two may have any strides and layouts. `T` has four bytes.
    ///
    /// # Safety
    /// - `source` has the same shape as `self`.
    /// - `source` is readable, and `self` is writable by this thread alone.
    /// - The two have no element in common.
    pub unsafe fn copy_from(self, backend: Backend, source: Self) {
        debug_assert_eq!(self.shape, source.shape);
        for_each_pixel_run(self.shape, &[self.strides, source.strides], |index, pixel_count| {
            let [destination, source] = [self, source].map(|x| x.to_matrix(index, pixel_count));
            // SAFETY: both matrices cover the same indices, which are within the shape.
            unsafe { destination.copy_from(backend, source) }
        });
    }
}

/// Calls `visit` with the first index and the length of runs of pixels that cover `shape`. A run is as
/// long as its pixels are evenly spaced under each of `strides`.
#[inline]
pub fn for_each_pixel_run(
    shape: Dims<usize>,
    strides: &[Dims<usize>],
    mut visit: impl FnMut(Dims<usize>, usize),
) {
    let Dims { batch, mut depth, mut height, width: mut pixel_count, .. } = shape;
    let is_evenly_spaced = |stride: fn(&Dims<usize>) -> usize, pixel_count: usize| {
        strides.iter().all(|strides| stride(strides) == strides.width * pixel_count)
    };
    if height == 1 || is_evenly_spaced(|strides| strides.height, pixel_count) {
        pixel_count *= std::mem::replace(&mut height, 1);
        if depth > 1 && is_evenly_spaced(|strides| strides.depth, pixel_count) {
            pixel_count *= std::mem::replace(&mut depth, 1);
        }
    }
    for sample in 0..batch {
        for slice in 0..depth {
            for row in 0..height {
                let index = Dims { batch: sample, depth: slice, height: row, ..Dims::default() };
                visit(index, pixel_count);
            }
        }
    }
}

/// Returns the length of `range` if it is within `0..len`.
fn check_range(argument: &'static str, range: &Range<usize>, len: usize) -> Result<usize> {
    if range.start <= range.end && range.end <= len {
        return Ok(range.len());
    }
    Err(Error::invalid(argument, format!("a range within 0..{len}"), format!("{range:?}")))
}
