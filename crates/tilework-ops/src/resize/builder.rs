//! The public operator, and the validation of its settings.

use super::driver::run_resize;
use super::taps::{AxisRequest, Coordinates, Filter, Interpolation, NearestRounding, ResizedAxis};
use crate::operator::{Operator, define_forward_methods, define_setters};
use crate::quantized::{Quantizer, convert_matrix, describe_slice};
use crate::shape::{MAX_RANK, TensorShape, check_rank};
use crate::tensor::{RawTensor, SharedPointer, Tensor, check_len};
use bytemuck::Zeroable;
use tilework_core::memory::{Scratch, WorkspaceSize};
use tilework_core::quantized::{Conversion, ElementFormat};
use tilework_core::{Error, Format, QuantizedFormat, Result, check};
use tilework_simd::{Backend, Isa, Portable};

/// Resamples any axes. The defaults are those of PyTorch's `interpolate`.
///
/// Sizes and scales have an entry for every axis, so the operator serves any layout.
///
/// ```
/// use tilework_ops::{Interpolation, Resize, Tensor};
///
/// let resize = Resize::builder(Interpolation::Linear).scales(&[1.0, 2.0]).build()?;
/// let output = resize.forward(Tensor::new(&[0.0, 4.0], &[1, 2])?)?;
/// assert_eq!(output.as_slice(), [0.0, 1.0, 3.0, 4.0]);
/// # Ok::<(), tilework_ops::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Resize {
    backend: Backend,
    filter: Filter,
    rank: usize,
    /// At least one of `sizes` and `scales` is set. The three lists have `rank` entries.
    sizes: Option<Vec<usize>>,
    scales: Option<Vec<f64>>,
    crop: Option<Vec<[f64; 2]>>,
    extrapolation_value: f32,
}

/// The settings of a [`Resize`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ResizeBuilder<'a> {
    interpolation: Interpolation,
    sizes: Option<&'a [usize]>,
    scales: Option<&'a [f64]>,
    crop: Option<&'a [[f64; 2]]>,
    coordinates: Option<Coordinates>,
    nearest_rounding: NearestRounding,
    cubic_coefficient: f32,
    antialias: bool,
    exclude_outside: bool,
    extrapolation_value: f32,
    isa: Isa,
}

impl Resize {
    /// Starts an operator, which needs [`sizes`](ResizeBuilder::sizes) or
    /// [`scales`](ResizeBuilder::scales).
    pub fn builder<'a>(interpolation: Interpolation) -> ResizeBuilder<'a> {
        ResizeBuilder {
            interpolation,
            sizes: None,
            scales: None,
            crop: None,
            coordinates: None,
            nearest_rounding: NearestRounding::Floor,
            cubic_coefficient: -0.75,
            antialias: false,
            exclude_outside: false,
            extrapolation_value: 0.0,
            isa: Isa::best(),
        }
    }
}

impl<'a> ResizeBuilder<'a> {
    define_setters! {
        /// Sets the output's shape.
        sizes: &'a [usize] = Some,
        /// Sets each axis's scale, which determines the positions. Without `sizes`, an output length
        /// is ⌊scale · input length⌋. The default scale is output length / input length.
        scales: &'a [f64] = Some,
        /// Sets each axis's first and last position as fractions of the input, in place of
        /// `coordinates`. This is ONNX's `tf_crop_and_resize`.
        crop: &'a [[f64; 2]] = Some,
        /// Sets the output for positions of a `crop` that are outside the input. The default is 0.
        extrapolation_value: f32,
        /// Sets the positions. The default is [`Coordinates::Asymmetric`] for
        /// [`Interpolation::Nearest`], and [`Coordinates::HalfPixel`] otherwise.
        coordinates: Coordinates = Some,
        /// Sets the rounding of [`Interpolation::Nearest`]. The default is [`NearestRounding::Floor`].
        nearest_rounding: NearestRounding,
        /// Sets the parameter of [`Interpolation::Cubic`]. The default is −0.75.
        cubic_coefficient: f32,
        /// Sets whether a linear or cubic filter is widened by 1 / scale when downsampling. PyTorch's
        /// `antialias=True` also means `exclude_outside(true)` and `cubic_coefficient(-0.5)`.
        antialias: bool,
        /// Sets whether taps outside the input are dropped, and the others renormalised. By default
        /// they repeat the edge.
        exclude_outside: bool,
    }

    /// Validates the settings.
    pub fn build(self) -> Result<Resize> {
        let Self { interpolation, sizes, scales, crop, extrapolation_value, .. } = self;
        let rank = match (sizes, scales) {
            (Some(sizes), _) => TensorShape::from_argument("sizes", sizes)?.len(),
            (None, Some(scales)) => check_rank("scales", scales.len())?,
            (None, None) => return Err(Error::invalid("sizes", "sizes or scales", "neither")),
        };
        if let Some(scales) = scales {
            check::length("scales", &[rank], scales.len())?;
            if !scales.iter().all(|scale| (*scale as f32).is_normal() && *scale > 0.0) {
                return Err(Error::invalid(
                    "scales",
                    "positive values in the range of f32",
                    format_args!("{scales:?}"),
                ));
            }
        }
        if let Some(crop) = crop {
            check::length("crop", &[rank], crop.len())?;
            if !crop
                .iter()
                .all(|&[first, last]| first <= last && (first as f32 - last as f32).is_finite())
            {
                let expected = "finite [first, last] pairs with first ≤ last";
                return Err(Error::invalid("crop", expected, format_args!("{crop:?}")));
            }
            if let Some(coordinates) = self.coordinates {
                let reason =
                    format_args!("it replaces coordinates, which is set to {coordinates:?}");
                return Err(Error::conflict("crop", reason));
            }
        }
        check::finite("cubic_coefficient", &[self.cubic_coefficient])?;
        let filter = Filter {
            interpolation,
            coordinates: self.coordinates.unwrap_or(match interpolation {
                Interpolation::Nearest => Coordinates::Asymmetric,
                _ => Coordinates::HalfPixel,
            }),
            rounding: self.nearest_rounding,
            cubic_coefficient: self.cubic_coefficient.into(),
            is_antialiased: self.antialias,
            excludes_outside: self.exclude_outside,
        };
        let (sizes, scales, crop) =
            (sizes.map(Vec::from), scales.map(Vec::from), crop.map(Vec::from));
        let backend = Backend::new(self.isa)?;
        Ok(Resize { backend, filter, rank, sizes, scales, crop, extrapolation_value })
    }
}

impl Operator for Resize {
    type Element = f32;

    fn infer_shape(&self, input: &TensorShape) -> Result<TensorShape> {
        input.check_input_rank(self.rank)?;
        let output = TensorShape::from_fn(self.rank, |axis| {
            let scale = self.scales.as_ref().map_or(1.0, |scales| scales[axis]);
            let scaled_len = (input[axis] as f64 * scale) as usize;
            Ok(self.sizes.as_ref().map_or(scaled_len, |sizes| sizes[axis]))
        })?;
        if input.element_count() == 0 && output.element_count() > 0 {
            let expected = format_args!("at least one element for an output of shape {output}");
            return Err(Error::shape("input", expected, input));
        }
        Ok(output)
    }

    unsafe fn run(&self, input: RawTensor<'_>, output: RawTensor<'_>) -> Result<()> {
        // SAFETY: the preconditions are the same.
        unsafe {
            self.resize(self.backend, input, output, ElementFormat::F32, self.extrapolation_value)
        }
    }
}

impl Resize {
    /// As [`forward_into`](Self::forward_into), on 8-bit elements. It interpolates their real values, and
    /// every instruction set gives the same result.
    pub fn forward_quantized_into<Q: QuantizedFormat, P: QuantizedFormat>(
        &self,
        input: Tensor<'_, Q::Byte>,
        input_format: Q,
        output: &mut [P::Byte],
        output_format: P,
    ) -> Result<()> {
        let (input_shape, bytes) = (input.raw().shape, input.as_slice());
        let shape = &self.infer_shape(input_shape)?;
        check_len("output", shape, output.len())?;
        let (input_format, format) =
            (input_format.describe("input_format")?, output_format.describe("output_format")?);
        if output.is_empty() {
            return Ok(());
        }
        let mut outside = [P::Byte::zeroed()];
        Quantizer::new().quantize(&[self.extrapolation_value], &mut outside, output_format)?;
        // Only the portable multiply-add is on every CPU, and nearest neighbours need none.
        let is_nearest = self.filter.interpolation == Interpolation::Nearest;
        let backend = if is_nearest { self.backend } else { Backend::Portable(Portable) };
        let mut scratch = Scratch::acquire(WorkspaceSize::of::<f32>(bytes.len()))?;
        let values = &raw mut *scratch.workspace().take::<f32>(bytes.len());
        let conversion = Conversion::new(
            describe_slice(bytes, input_format),
            describe_slice(values, ElementFormat::F32),
        );
        let input = RawTensor { start: SharedPointer(values.cast()), shape: input_shape };
        let output = RawTensor { start: SharedPointer(output.as_mut_ptr()), shape };
        // SAFETY: the scratch has the input's length. The output holds the inferred shape, and is
        // borrowed exclusively.
        unsafe {
            convert_matrix(self.backend, conversion);
            self.resize(backend, input, output, format, outside[0])
        }
    }

    /// Outputs outside a crop get `outside`.
    ///
    /// # Safety
    /// As for [`Operator::run`]. `T` is an element in `format`.
    unsafe fn resize<T: Copy>(
        &self,
        backend: Backend,
        input: RawTensor<'_>,
        output: RawTensor<'_, T>,
        format: ElementFormat,
        outside: T,
    ) -> Result<()> {
        let mut axes = [ResizedAxis::unchanged(1); MAX_RANK];
        for (index, axis) in axes[..self.rank].iter_mut().enumerate() {
            let request = AxisRequest {
                input_len: input.shape[index],
                output_len: output.shape[index],
                scale: self.scales.as_ref().map(|scales| scales[index]),
                crop: self.crop.as_ref().map(|crop| crop[index]),
            };
            *axis = ResizedAxis::new(request, self.filter);
        }
        let axes = &axes[..self.rank];
        let bytes =
            RawTensor { start: SharedPointer(output.start.at(0).cast()), shape: output.shape };
        // SAFETY: `axes` has the lengths of both tensors, neither of which is empty.
        unsafe { run_resize(backend, input, axes, bytes, format)? };
        if self.crop.is_some() {
            // SAFETY: the output is writable, and `run_resize` has initialised it.
            let values = unsafe {
                std::slice::from_raw_parts_mut(output.start.at(0), output.shape.element_count())
            };
            fill_extrapolated(values, output.shape, axes, outside);
        }
        Ok(())
    }
}

define_forward_methods!(Resize => f32);

/// Sets the outputs whose position is outside the input on any axis to `value`.
fn fill_extrapolated<T: Copy>(
    output: &mut [T],
    shape: &TensorShape,
    axes: &[ResizedAxis],
    value: T,
) {
    for (index, axis) in axes.iter().enumerate() {
        let (range, stride) = (axis.find_interpolated_range(), shape.stride(index));
        if range.len() < axis.output_len {
            for line in output.chunks_mut(axis.output_len * stride) {
                line[..range.start * stride].fill(value);
                line[range.end * stride..].fill(value);
            }
        }
    }
}
