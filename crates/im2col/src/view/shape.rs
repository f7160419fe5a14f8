//! The dimensions of a batch, and the order of its elements.

use std::fmt::{self, Debug, Display};
use tilework_core::rows::ImageDimensions;
use tilework_core::{Result, check};

/// The order of a batch's elements in memory, outermost index first. In a volume, depth precedes
/// the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// Sample, row, column, channel: channels last. This is the faster layout.
    Nhwc,
    /// Sample, channel, row, column: PyTorch's default.
    Nchw,
}

/// The dimensions of a batch of images. A sequence is an image of height 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// The number of samples.
    pub batch: usize,
    /// The number of rows.
    pub height: usize,
    /// The number of columns.
    pub width: usize,
    /// The number of values in a pixel.
    pub channels: usize,
}

/// The dimensions of a batch of volumes, such as videos or medical scans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VolumeShape {
    /// The number of samples.
    pub batch: usize,
    /// The number of slices or frames.
    pub depth: usize,
    /// The number of rows.
    pub height: usize,
    /// The number of columns.
    pub width: usize,
    /// The number of values in a voxel.
    pub channels: usize,
}

impl Shape {
    /// The number of elements. It is an error if the product of the non-zero dimensions exceeds
    /// the number of addressable f32 values.
    #[inline]
    pub fn elements(self) -> Result<usize> {
        self.to_dims().count_elements("shape")
    }

    /// `[height, width]`.
    #[inline]
    pub fn size(self) -> [usize; 2] {
        [self.height, self.width]
    }

    /// The dimensions in the order of `layout`, as error messages show them.
    #[doc(hidden)]
    #[inline]
    pub fn to_dimensions(self, layout: Layout) -> ImageDimensions {
        let Self { batch, height, width, channels } = self;
        let (layout_name, dimensions) = match layout {
            Layout::Nhwc => ("NHWC", [batch, height, width, channels]),
            Layout::Nchw => ("NCHW", [batch, channels, height, width]),
        };
        ImageDimensions { layout_name, dimensions }
    }
}

impl VolumeShape {
    /// As [`Shape::elements`].
    #[inline]
    pub fn elements(self) -> Result<usize> {
        self.to_dims().count_elements("shape")
    }

    /// `[depth, height, width]`.
    #[inline]
    pub fn size(self) -> [usize; 3] {
        [self.depth, self.height, self.width]
    }
}

impl Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batch, height, width, channels } = self;
        write!(f, "{batch} images of {height} × {width} with {channels} channels")
    }
}

impl Display for VolumeShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batch, depth, height, width, channels } = self;
        write!(f, "{batch} volumes of {depth} × {height} × {width} with {channels} channels")
    }
}

/// [`Shape`] or [`VolumeShape`]. This trait is sealed.
pub trait BatchShape: Copy + Debug + Display + Eq + Send + Sync + 'static + sealed::Sealed {
    /// The shape with three spatial axes. Images have depth 1.
    #[doc(hidden)]
    fn to_dims(self) -> Dims<usize>;

    /// The inverse of `to_dims`. Images drop the depth.
    #[doc(hidden)]
    fn from_dims(dims: Dims<usize>) -> Self;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Shape {}
    impl Sealed for super::VolumeShape {}
}

impl BatchShape for Shape {
    #[inline]
    fn to_dims(self) -> Dims<usize> {
        let Self { batch, height, width, channels } = self;
        Dims { batch, depth: 1, height, width, channels }
    }

    #[inline]
    fn from_dims(Dims { batch, height, width, channels, .. }: Dims<usize>) -> Self {
        Self { batch, height, width, channels }
    }
}

impl BatchShape for VolumeShape {
    #[inline]
    fn to_dims(self) -> Dims<usize> {
        let Self { batch, depth, height, width, channels } = self;
        Dims { batch, depth, height, width, channels }
    }

    #[inline]
    fn from_dims(Dims { batch, depth, height, width, channels }: Dims<usize>) -> Self {
        Self { batch, depth, height, width, channels }
    }
}

/// One value for each dimension of a batch: a shape, strides, an index, or a block of ranges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are those of `VolumeShape`")]
pub struct Dims<T> {
    pub batch: T,
    pub depth: T,
    pub height: T,
    pub width: T,
    pub channels: T,
}

impl<T> Dims<T> {
    /// From `[batch, depth, height, width, channels]`.
    #[inline(always)]
    pub fn from_array([batch, depth, height, width, channels]: [T; 5]) -> Self {
        Self { batch, depth, height, width, channels }
    }

    /// `[batch, depth, height, width, channels]`.
    #[inline(always)]
    pub fn into_array(self) -> [T; 5] {
        [self.batch, self.depth, self.height, self.width, self.channels]
    }

    /// Applies `function` to each dimension.
    #[inline(always)]
    pub fn map<U>(&self, function: impl Fn(&T) -> U) -> Dims<U> {
        Dims {
            batch: function(&self.batch),
            depth: function(&self.depth),
            height: function(&self.height),
            width: function(&self.width),
            channels: function(&self.channels),
        }
    }
}

impl<T: Copy> Dims<T> {
    /// The same `value` for each dimension.
    #[inline(always)]
    pub fn splat(value: T) -> Self {
        Self::from_array([value; 5])
    }

    /// `[depth, height, width]`.
    #[inline(always)]
    pub fn spatial(&self) -> [T; 3] {
        [self.depth, self.height, self.width]
    }

    /// Replaces `[depth, height, width]`.
    #[inline(always)]
    pub fn with_spatial(self, [depth, height, width]: [T; 3]) -> Self {
        Self { depth, height, width, ..self }
    }
}

impl Dims<usize> {
    /// The number of elements of this shape. The overflow error names `argument`.
    #[inline]
    pub fn count_elements(self, argument: &'static str) -> Result<usize> {
        // Strides are products of some dimensions only, so an empty shape can overflow them too.
        check::size(argument, &self.map(|&len| len.max(1)).into_array())?;
        Ok(self.batch * self.pixel_count() * self.channels)
    }

    /// The number of pixels in one sample of this shape.
    #[inline]
    pub fn pixel_count(&self) -> usize {
        self.depth * self.height * self.width
    }

    /// The strides of a contiguous tensor of this shape, which passed [`Self::count_elements`].
    #[inline]
    pub fn contiguous_strides(&self, layout: Layout) -> Self {
        let (pixel_stride, channel_stride) = match layout {
            Layout::Nhwc => (self.channels, 1),
            Layout::Nchw => (1, self.pixel_count()),
        };
        Self {
            batch: self.pixel_count() * self.channels,
            depth: self.height * self.width * pixel_stride,
            height: self.width * pixel_stride,
            width: pixel_stride,
            channels: channel_stride,
        }
    }
}
