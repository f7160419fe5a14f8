//! A two-dimensional sliding window.

use super::axis_window::{AxisSettings, AxisWindow};
use super::padding::Padding;
use crate::axis::Axis;
use crate::view::{BatchShape, Shape};
use tilework_core::Result;

/// A setting with one value for each spatial axis: `[rows, columns]`, or `[depth, rows, columns]`.
/// It converts from such an array, and from one number for all axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PerAxis<const N: usize = 2>(pub [usize; N]);

impl<const N: usize> From<usize> for PerAxis<N> {
    fn from(value: usize) -> Self {
        Self([value; N])
    }
}

impl<const N: usize> From<[usize; N]> for PerAxis<N> {
    fn from(values: [usize; N]) -> Self {
        Self(values)
    }
}

/// A sliding window. The defaults are stride 1, dilation 1 and no padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub struct Window {
    /// The number of taps, as `[rows, columns]`.
    pub kernel: [usize; 2],
    /// The distance between consecutive windows, in pixels.
    pub stride: [usize; 2],
    /// The distance between consecutive taps, in pixels.
    pub dilation: [usize; 2],
    /// The padding around the image.
    pub padding: Padding,
    /// Whether a last window that extends beyond the padding is kept.
    pub ceil_mode: bool,
}

/// The geometry of a [`Window`] over images of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// The height axis.
    pub rows: Axis,
    /// The width axis.
    pub columns: Axis,
}

impl Geometry {
    /// `[rows, columns]`.
    pub fn axes(&self) -> [Axis; 2] {
        [self.rows, self.columns]
    }

    /// The shape of the output, or an error if its size overflows.
    pub fn output_shape(&self, batch: usize, channels: usize) -> Result<Shape> {
        let shape =
            Shape { batch, height: self.rows.output(), width: self.columns.output(), channels };
        shape.to_dims().count_elements("output")?;
        Ok(shape)
    }
}

impl Window {
    /// A window with `kernel` taps.
    pub fn new(kernel: impl Into<PerAxis>) -> Self {
        let (kernel, padding) = (kernel.into().0, Padding::Valid);
        Self { kernel, stride: [1; 2], dilation: [1; 2], padding, ceil_mode: false }
    }

    /// Sets the distance between consecutive windows.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self { stride: stride.into().0, ..self }
    }

    /// Sets the distance between consecutive taps.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        Self { dilation: dilation.into().0, ..self }
    }

    /// Sets the padding.
    pub fn padding(self, padding: impl Into<Padding>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// Keeps a last window that extends beyond the padding, provided that it starts before the end
    /// of the image, as PyTorch's pooling layers do with `ceil_mode=True`.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Makes the checks that do not depend on the image size.
    pub fn check(&self) -> Result<()> {
        self.validate_axes(None).map(drop)
    }

    /// Checks the window and an `output_padding` for [`Window::transposed_over`].
    pub fn check_output_padding(&self, output_padding: [usize; 2]) -> Result<()> {
        self.validate_axes(Some(output_padding)).map(drop)
    }

    /// The geometry of the window over images of `[height, width]`.
    pub fn over(&self, size: [usize; 2]) -> Result<Geometry> {
        self.infer_geometry(size, None)
    }

    /// The geometry of a transposed convolution of images of `[height, width]`: each input pixel
    /// contributes to one window of the output, from which the padding is then cropped.
    /// `output_padding` extends the bottom and right, by less than the stride or the dilation.
    pub fn transposed_over(
        &self,
        size: [usize; 2],
        output_padding: [usize; 2],
    ) -> Result<Geometry> {
        self.infer_geometry(size, Some(output_padding))
    }

    fn infer_geometry(
        &self,
        [height, width]: [usize; 2],
        output_padding: Option<[usize; 2]>,
    ) -> Result<Geometry> {
        let [rows, columns] = self.validate_axes(output_padding)?;
        Ok(Geometry { rows: rows.over(height)?, columns: columns.over(width)? })
    }

    #[inline]
    fn validate_axes(&self, output_padding: Option<[usize; 2]>) -> Result<[AxisWindow; 2]> {
        let axis_settings = |axis: usize| AxisSettings {
            kernel: self.kernel[axis],
            stride: self.stride[axis],
            dilation: self.dilation[axis],
            padding: self.padding.per_axis()[axis],
            ceil_mode: self.ceil_mode,
            output_padding: output_padding.map(|amounts| amounts[axis]),
        };
        Ok([axis_settings(0).validate("height")?, axis_settings(1).validate("width")?])
    }
}
