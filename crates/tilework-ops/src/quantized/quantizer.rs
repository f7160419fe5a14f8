//! Conversions between real and 8-bit values, and the operators that are such conversions.

use crate::shape::TensorShape;
use crate::tasks::{fork_on_ranges, select_thread_count};
use crate::tensor::{Tensor, check_len};
use im2col::{BatchShape, Images, ImagesMut, for_each_pixel_run};
use std::sync::{Mutex, PoisonError};
use tilework_core::epilogue::ClampRange;
use tilework_core::memory::CACHE_LINE_BYTES;
use tilework_core::parallel::RangePartitioner;
use tilework_core::quantized::{Conversion, ElementFormat, TypedMatrix};
use tilework_core::{
    Activation, AsF32, Error, Format, Quantization, QuantizedElement, QuantizedFormat, RawMat,
    Result, check,
};
use tilework_simd::{Backend, Isa, Simd, lanes_mut, with_simd};

/// The cost of converting one vector, which is mostly that of its division.
const CYCLES_PER_VECTOR: f64 = 4.0;

/// Quantises, dequantises, adds and concatenates tensors, as ONNX's operators do.
///
/// An 8-bit result is `saturate(round(value / scale) + zero_point)`. Ties round to even, and NaN counts as
/// 0. Each output must have exactly the result's length.
///
/// ```
/// use tilework_ops::Quantizer;
///
/// let (quantizer, mut bytes, mut values) = (Quantizer::new(), [0u8; 3], [0.0; 3]);
/// let format = quantizer.quantize_dynamic(&[-1.0, 0.25, 126.5], &mut bytes)?;
/// assert_eq!((format.scale, format.zero_point, bytes), (0.5, 2, [0, 2, 255]));
/// quantizer.dequantize(&bytes, format, &mut values)?;
/// assert_eq!(values, [-1.0, 0.0, 126.5]);
/// # Ok::<(), tilework_ops::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Quantizer {
    backend: Backend,
}

impl Default for Quantizer {
    fn default() -> Self {
        Self::new()
    }
}

impl Quantizer {
    /// The operators, on the best instruction set.
    pub fn new() -> Self {
        Self { backend: Backend::best() }
    }

    /// The operators, on a given instruction set.
    pub fn with_isa(isa: Isa) -> Result<Self> {
        Ok(Self { backend: Backend::new(isa)? })
    }

    /// Converts real values to `format`.
    pub fn quantize<Q: QuantizedFormat>(
        &self,
        input: &[f32],
        output: &mut [Q::Byte],
        format: Q,
    ) -> Result<()> {
        self.convert(input, AsF32, output, format)
    }

    /// Converts real values to the format that [covers their range](Quantization::from_range), and returns
    /// that format. An infinite value is an error.
    pub fn quantize_dynamic<T: QuantizedElement>(
        &self,
        input: &[f32],
        output: &mut [T],
    ) -> Result<Quantization<T>> {
        let ClampRange { min, max } = find_range(self.backend, input);
        let format = Quantization::from_range(min, max)?;
        self.quantize(input, output, format).map(|()| format)
    }

    /// Converts elements in `format` to real values.
    pub fn dequantize<Q: QuantizedFormat>(
        &self,
        input: &[Q::Byte],
        format: Q,
        output: &mut [f32],
    ) -> Result<()> {
        self.convert(input, format, output, AsF32)
    }

    /// Converts images or volumes to another format and layout. Writing to a
    /// [range of channels](ImagesMut::channels) concatenates them.
    pub fn requantize<Q: QuantizedFormat, P: QuantizedFormat, S: BatchShape>(
        &self,
        input: Images<'_, Q::Byte, S>,
        input_format: Q,
        output: ImagesMut<'_, P::Byte, S>,
        output_format: P,
    ) -> Result<()> {
        if output.shape() != input.shape() {
            return Err(Error::shape("output", input.shape(), output.shape()));
        }
        let (input, input_format) = (input.raw(), input_format.describe("input_format")?);
        let (output, output_format) = (output.raw(), output_format.describe("output_format")?);
        for_each_pixel_run(input.shape, &[input.strides, output.strides], |index, len| {
            let source = TypedMatrix::new(input.to_matrix(index, len), input_format);
            let target = TypedMatrix::new(output.to_matrix(index, len), output_format);
            // SAFETY: the matrices are the same pixels of two views, and the output's is exclusive.
            unsafe { convert_matrix(self.backend, Conversion::new(source, target)) }
        });
        Ok(())
    }

    /// `activation(a + b)`, for tensors of the same length. The activation is the identity, a ReLU or a
    /// clamp; a [`LookupTable`](crate::LookupTable) applies the others.
    pub fn add<A: QuantizedFormat, B: QuantizedFormat, Q: QuantizedFormat>(
        &self,
        (a, a_format): (&[A::Byte], A),
        (b, b_format): (&[B::Byte], B),
        activation: &Activation,
        output: &mut [Q::Byte],
        output_format: Q,
    ) -> Result<()> {
        check::length("b", &[a.len()], b.len())?;
        check::length("output", &[a.len()], output.len())?;
        let clamp = ClampRange::of(activation);
        if clamp.is_none() && *activation != Activation::Identity {
            return Err(Error::invalid(
                "activation",
                "Identity, Relu or Clamp",
                format!("{activation:?}"),
            ));
        }
        check::activation(activation, 0)?;
        let source = describe_slice(a, a_format.describe("a_format")?);
        let addend = Some(describe_slice(b, b_format.describe("b_format")?));
        let target = describe_slice(&raw mut *output, output_format.describe("output_format")?);
        // SAFETY: the slices have the same length, and the output is borrowed exclusively.
        unsafe {
            convert_matrix(
                self.backend,
                Conversion { addend, clamp, ..Conversion::new(source, target) },
            )
        };
        Ok(())
    }

    /// Joins `parts` along `axis`, in `output_format`, and returns the result's shape.
    pub fn concatenate<Q: QuantizedFormat, P: QuantizedFormat>(
        &self,
        parts: &[(Tensor<'_, Q::Byte>, Q)],
        axis: usize,
        output: &mut [P::Byte],
        output_format: P,
    ) -> Result<TensorShape> {
        let first =
            parts.first().ok_or_else(|| Error::invalid("parts", "at least one", 0))?.0.shape();
        if axis >= first.len() {
            return Err(Error::invalid("axis", format_args!("less than {}", first.len()), axis));
        }
        let mut axis_len = 0usize;
        for (part, format) in parts {
            let is_equal = |other: usize| other == axis || part.shape()[other] == first[other];
            if part.shape().len() != first.len() || !(0..first.len()).all(is_equal) {
                let expected = format_args!("{first:?} on all axes but {axis}");
                return Err(Error::shape("parts", expected, format_args!("{:?}", part.shape())));
            }
            format.describe("input_format")?;
            axis_len = axis_len.saturating_add(part.shape()[axis]);
        }
        let shape =
            TensorShape::from_fn(first.len(), |i| Ok(if i == axis { axis_len } else { first[i] }))?;
        check_len("output", &shape, output.len())?;
        let output_format = output_format.describe("output_format")?;
        let row_count = shape.count_elements(0..axis).max(1);
        let (row_len, mut start) = (output.len() / row_count, output.as_mut_ptr());
        for (part, format) in parts {
            let (values, len) =
                (part.as_slice().as_ptr().cast_mut(), part.as_slice().len() / row_count);
            let source = RawMat::row_major(values, row_count, len, len);
            let conversion = Conversion::new(
                TypedMatrix::new(source, format.describe("input_format")?),
                TypedMatrix::new(RawMat::row_major(start, row_count, len, row_len), output_format),
            );
            // SAFETY: the parts' rows add up to those of the output, which is borrowed exclusively.
            unsafe { convert_matrix(self.backend, conversion) };
            start = start.wrapping_add(len);
        }
        Ok(shape)
    }

    fn convert<A: Format, B: Format>(
        &self,
        input: &[A::Element],
        input_format: A,
        output: &mut [B::Element],
        output_format: B,
    ) -> Result<()> {
        check::length("output", &[input.len()], output.len())?;
        let source = describe_slice(input, input_format.describe("format")?);
        let target = describe_slice(&raw mut *output, output_format.describe("format")?);
        // SAFETY: the slices have the same length, and the output is borrowed exclusively.
        unsafe { convert_matrix(self.backend, Conversion::new(source, target)) };
        Ok(())
    }
}

/// A slice as a matrix of one column.
#[inline]
pub(crate) fn describe_slice<T>(values: *const [T], format: ElementFormat) -> TypedMatrix {
    TypedMatrix::new(RawMat::row_major(values.cast::<T>().cast_mut(), values.len(), 1, 1), format)
}

/// Runs `conversion` on the caller's pool.
///
/// # Safety
/// As for [`Conversion::run`]. It has no scaling.
pub(crate) unsafe fn convert_matrix(backend: Backend, conversion: Conversion<'_>) {
    let [row_count, column_count] = conversion.target.bytes.shape();
    let len = row_count * column_count;
    let element_bytes =
        conversion.source.format.element_bytes() + conversion.target.format.element_bytes();
    let cycles = len as f64 * CYCLES_PER_VECTOR / backend.lanes() as f64;
    let thread_count =
        select_thread_count(cycles, len.saturating_mul(element_bytes) / size_of::<f32>());
    let splits_rows = row_count >= thread_count;
    let parts = match splits_rows {
        true => RangePartitioner::new(0..row_count, CACHE_LINE_BYTES.div_ceil(column_count.max(1))),
        false => RangePartitioner::new(0..column_count, CACHE_LINE_BYTES),
    };
    fork_on_ranges(parts, thread_count, |part| {
        let select = |matrix: TypedMatrix| match splits_rows {
            true => matrix.block(part.clone(), 0..column_count),
            false => matrix.block(0..row_count, part.clone()),
        };
        let Conversion { source, addend, target, .. } = conversion;
        let (source, addend, target) = (select(source), addend.map(select), select(target));
        // SAFETY: these are the same part of every matrix, which no other task has.
        unsafe { Conversion { source, addend, target, ..conversion }.run(backend) }
    });
}

/// The range of `values` and 0. NaN counts as 0.
fn find_range(backend: Backend, values: &[f32]) -> ClampRange {
    let range = Mutex::new(ClampRange { min: 0.0, max: 0.0 });
    let thread_count = select_thread_count((values.len() / backend.lanes()) as f64, values.len());
    fork_on_ranges(
        RangePartitioner::new(0..values.len(), CACHE_LINE_BYTES),
        thread_count,
        |part| {
            with_simd!(backend, |simd| {
                let [mut minima, mut maxima] = [[simd.zero(); 4]; 2];
                for chunk in values[part].chunks(4 * simd.lanes()) {
                    for (i, (min, max)) in minima.iter_mut().zip(&mut maxima).enumerate() {
                        let x = simd.read(chunk.get(i * simd.lanes()..).unwrap_or_default());
                        let x = simd.select_equal(x, x, x, simd.zero());
                        (*min, *max) = (simd.min(*min, x), simd.max(*max, x));
                    }
                }
                let mut range = range.lock().unwrap_or_else(PoisonError::into_inner);
                range.min = lanes_mut(&mut minima).iter().fold(range.min, |min, &x| x.min(min));
                range.max = lanes_mut(&mut maxima).iter().fold(range.max, |max, &x| x.max(max));
            })
        },
    );
    range.into_inner().unwrap_or_else(PoisonError::into_inner)
}
