//! Views of slices as batches of images or volumes.

use super::raw::RawImages;
use super::shape::{BatchShape, Dims, Layout, Shape, VolumeShape};
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use tilework_core::Result;

/// A read-only batch of images: a slice and its shape, validated against each other once.
#[derive(Debug)]
pub struct Images<'a, T = f32, S = Shape> {
    raw: RawImages<T>,
    marker: PhantomData<(&'a [T], S)>,
}

impl<T, S> Clone for Images<'_, T, S> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T, S> Copy for Images<'_, T, S> {}

/// A writable batch of images.
#[derive(Debug)]
pub struct ImagesMut<'a, T = f32, S = Shape> {
    raw: RawImages<T>,
    marker: PhantomData<(&'a mut [T], S)>,
}

/// A read-only batch of volumes: [`Images`] with a depth axis.
pub type Volumes<'a, T = f32> = Images<'a, T, VolumeShape>;
/// A writable batch of volumes: [`ImagesMut`] with a depth axis.
pub type VolumesMut<'a, T = f32> = ImagesMut<'a, T, VolumeShape>;

/// Defines the methods that the read-only and the writable view have in common.
macro_rules! impl_view {
    ($view:ident, $slice:ty) => {
        impl<'a, T> $view<'a, T> {
            /// Views `data` as `[batch, height, width, channels]`.
            #[inline]
            pub fn nhwc(data: $slice, shape: [usize; 4]) -> Result<Self> {
                let [batch, height, width, channels] = shape;
                Self::new(data, Shape { batch, height, width, channels }, Layout::Nhwc)
            }

            /// Views `data` as `[batch, channels, height, width]`.
            #[inline]
            pub fn nchw(data: $slice, shape: [usize; 4]) -> Result<Self> {
                let [batch, channels, height, width] = shape;
                Self::new(data, Shape { batch, height, width, channels }, Layout::Nchw)
            }

            /// Views `data` as sequences of `[batch, length, channels]`.
            #[inline]
            pub fn nlc(data: $slice, [batch, length, channels]: [usize; 3]) -> Result<Self> {
                Self::nhwc(data, [batch, 1, length, channels])
            }

            /// Views `data` as sequences of `[batch, channels, length]`.
            #[inline]
            pub fn ncl(data: $slice, [batch, channels, length]: [usize; 3]) -> Result<Self> {
                Self::nchw(data, [batch, channels, 1, length])
            }
        }

        impl<'a, T> $view<'a, T, VolumeShape> {
            /// Views `data` as volumes of `[batch, depth, height, width, channels]`.
            #[inline]
            pub fn ndhwc(data: $slice, shape: [usize; 5]) -> Result<Self> {
                Self::new(data, VolumeShape::from_dims(Dims::from_array(shape)), Layout::Nhwc)
            }

            /// Views `data` as volumes of `[batch, channels, depth, height, width]`.
            #[inline]
            pub fn ncdhw(data: $slice, shape: [usize; 5]) -> Result<Self> {
                let [batch, channels, depth, height, width] = shape;
                Self::new(data, VolumeShape { batch, depth, height, width, channels }, Layout::Nchw)
            }

            /// The slices of all volumes as one batch of images, without copying. It is an error if
            /// the layout is NCHW and the depth is not 1.
            #[inline]
            pub fn into_images(self) -> Result<$view<'a, T>> {
                Ok($view { raw: self.raw.merge_depth_into_batch()?, marker: PhantomData })
            }
        }

        impl<'a, T, S: BatchShape> $view<'a, T, S> {
            /// Views `data`, whose length must be the number of elements of `shape`.
            #[inline]
            pub fn new(data: $slice, shape: S, layout: Layout) -> Result<Self> {
                Self::from_argument("images", data, shape, layout)
            }

            /// As [`Self::new`], with errors that name `argument`.
            #[inline]
            pub(super) fn from_argument(
                argument: &'static str,
                data: $slice,
                shape: S,
                layout: Layout,
            ) -> Result<Self> {
                let (len, start) = (data.len(), NonNull::from(data).as_ptr().cast());
                let raw = RawImages::new(argument, (start, len), shape.to_dims(), layout)?;
                Ok(Self { raw, marker: PhantomData })
            }

            /// Wraps raw images.
            ///
            /// # Safety
            /// - `raw` is a contiguous tensor, or a range of the samples and channels of one.
            /// - Its depth is 1 if `S` is [`Shape`].
            /// - Its elements are borrowed for `'a`, exclusively if the view is writable.
            #[doc(hidden)]
            #[inline]
            pub unsafe fn from_raw(raw: RawImages<T>) -> Self {
                debug_assert_eq!(S::from_dims(raw.shape).to_dims(), raw.shape);
                Self { raw, marker: PhantomData }
            }

            /// A view of a range of the channels.
            pub fn channels(self, range: Range<usize>) -> Result<Self> {
                Ok(Self { raw: self.raw.select_channels(range)?, marker: PhantomData })
            }

            /// A view of a range of the samples.
            pub fn samples(self, range: Range<usize>) -> Result<Self> {
                Ok(Self { raw: self.raw.select_samples(range)?, marker: PhantomData })
            }

            /// A contiguous NCHW batch as an NHWC one with a one-channel sample for each plane.
            #[doc(hidden)]
            #[inline]
            pub fn planes(self) -> Option<Self> {
                Some(Self { raw: self.raw.to_planes()?, marker: PhantomData })
            }

            /// The dimensions.
            #[inline]
            pub fn shape(&self) -> S {
                S::from_dims(self.raw.shape)
            }

            /// The order of the elements.
            #[inline]
            pub fn layout(&self) -> Layout {
                self.raw.layout
            }

            /// The address and strides.
            #[doc(hidden)]
            #[inline]
            pub fn raw(&self) -> RawImages<T> {
                self.raw
            }

            /// The same elements as volumes. Images have depth 1.
            #[inline]
            pub fn into_volumes(self) -> $view<'a, T, VolumeShape> {
                $view { raw: self.raw, marker: PhantomData }
            }
        }
    };
}
impl_view!(Images, &'a [T]);
impl_view!(ImagesMut, &'a mut [T]);

impl<'a, T> Images<'a, T> {
    /// The element at `[sample, row, column, channel]`, in either layout.
    pub fn get(&self, [sample, row, column, channel]: [usize; 4]) -> Option<&'a T> {
        self.into_volumes().get_voxel([sample, 0, row, column, channel])
    }
}

impl<'a, T> Volumes<'a, T> {
    /// The element at `[sample, slice, row, column, channel]`, in either layout.
    pub fn get_voxel(&self, index: [usize; 5]) -> Option<&'a T> {
        let is_in_bounds = index.iter().zip(self.raw.shape.into_array()).all(|(&i, len)| i < len);
        // SAFETY: the index is within the shape, so the element is borrowed for `'a`.
        is_in_bounds.then(|| unsafe { &*self.raw.at(Dims::from_array(index)) })
    }
}

impl<'a, T, S: BatchShape> Images<'a, T, S> {
    /// The pixels of one channel of one sample, if they exist and are contiguous.
    #[doc(hidden)]
    #[inline]
    pub fn get_plane(&self, sample: usize, channel: usize) -> Option<&'a [T]> {
        let RawImages { shape, strides, .. } = self.raw;
        let start = self.raw.at_pixel([sample, 0, 0, channel]);
        (sample < shape.batch && channel < shape.channels && strides.width == 1)
            // SAFETY: the plane is within the view, and its pixel stride is 1.
            .then(|| unsafe { std::slice::from_raw_parts(start, shape.pixel_count()) })
    }

    /// The elements, unless other channels of a wider tensor lie between them.
    #[inline]
    pub fn as_slice(&self) -> Option<&'a [T]> {
        // SAFETY: a contiguous view consists of exactly these elements, borrowed for `'a`.
        self.raw.as_contiguous().map(|elements| unsafe { &*elements })
    }
}

impl<'a, T, S: BatchShape> ImagesMut<'a, T, S> {
    /// Splits the view into the channels before `middle` and the rest, so that a layer can read one
    /// part and write the other.
    pub fn split_channels(self, middle: usize) -> Result<(Self, Self)> {
        let first = Self { raw: self.raw.select_channels(0..middle)?, marker: PhantomData };
        let channel_count = self.raw.shape.channels;
        Ok((first, self.channels(middle..channel_count)?))
    }

    /// A read-only view of the same elements.
    #[inline]
    pub fn view(&self) -> Images<'_, T, S> {
        Images { raw: self.raw, marker: PhantomData }
    }

    /// A writable view of the same elements with a shorter lifetime.
    #[inline]
    pub fn reborrow(&mut self) -> ImagesMut<'_, T, S> {
        ImagesMut { raw: self.raw, marker: PhantomData }
    }

    /// The elements, unless other channels of a wider tensor lie between them.
    #[inline]
    pub fn into_slice(self) -> Option<&'a mut [T]> {
        // SAFETY: a contiguous view consists of exactly these elements, and it is consumed.
        self.raw.as_contiguous().map(|elements| unsafe { &mut *elements })
    }
}
