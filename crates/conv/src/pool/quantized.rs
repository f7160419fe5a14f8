//! Pooling of 8-bit tensors. The driver stages them as f32, in which their sums are exact.

use super::global::{GlobalPool, describe_whole_window};
use super::layer::Pool;
use super::operator::run_strategy;
use super::reduction::{Reduction, Strategy};
use crate::driver::{Operands, OutputStage, QuantizedOperands, TypedImages};
use crate::kind::{PoolKind, Rank};
use im2col::{Axis, BatchShape, Destination, Images, ImagesBuf, Shape};
use tilework_core::quantized::{Encoding, InputEncoder};
use tilework_core::{QuantizedFormat, Result};
use tilework_simd::{Backend, Portable};

/// The most taps whose sum is exact in f32. Larger windows are summed in one order on every CPU.
const MAX_EXACT_TAPS: usize = (1 << f32::MANTISSA_DIGITS) / u8::MAX as usize;

/// Defines the quantised methods of a layer that has `output_shape` and `describe_window`.
macro_rules! define_quantized_methods {
    ($shape:ty) => {
        /// As [`forward`](Self::forward), on 8-bit elements. Padding that counts towards a mean is the
        /// input's zero point. Every instruction set gives the same result.
        pub fn forward_quantized<'x, Q: QuantizedFormat, P: QuantizedFormat>(
            &self,
            x: impl Into<Images<'x, Q::Byte, $shape>>,
            input_format: Q,
            output_format: P,
        ) -> Result<ImagesBuf<P::Byte, $shape>> {
            let x = x.into();
            let mut output = ImagesBuf::zeros(self.output_shape(x.shape())?, x.layout())?;
            self.forward_quantized_into(x, input_format, &mut output, output_format)?;
            Ok(output)
        }

        /// As [`forward_quantized`](Self::forward_quantized), into `out`.
        pub fn forward_quantized_into<'x, 'y, Q: QuantizedFormat, P: QuantizedFormat>(
            &self,
            x: impl Into<Images<'x, Q::Byte, $shape>>,
            input_format: Q,
            out: impl Destination<'y, P::Byte, $shape>,
            output_format: P,
        ) -> Result<()> {
            let x = x.into();
            let shape = self.output_shape(x.shape())?;
            let (reduction, axes) = self.describe_window(x.shape())?;
            let quantization = input_format.describe_bytes("input_format")?;
            let format = tilework_core::Format::describe(output_format, "output_format")?;
            let tensors = QuantizedOperands {
                input: x.raw().to_bytes(),
                encoder: InputEncoder {
                    backend: self.backend,
                    encoding: Encoding::Float,
                    quantization,
                },
                group_inputs: 1,
                stage: OutputStage::Rescale,
                residual: None,
                output: TypedImages::new(out.images(shape, x.layout())?.raw(), format),
            };
            // SAFETY: the views borrow their elements, the output exclusively. The axes and the output's
            // shape were inferred from the input's shape.
            unsafe { pool_tensors(reduction, axes, &tensors) }
        }
    };
}

impl<R: Rank, K: PoolKind> Pool<R, K> {
    define_quantized_methods!(R::Shape);

    fn describe_window(&self, input: R::Shape) -> Result<(Reduction, [Axis; 3])> {
        Ok((self.reduction, self.infer_geometry(input)?.0))
    }
}

impl<K: PoolKind> GlobalPool<K> {
    define_quantized_methods!(Shape);

    fn describe_window(&self, input: Shape) -> Result<(Reduction, [Axis; 3])> {
        Ok((Self::REDUCTION, describe_whole_window(input.to_dims().spatial())?))
    }
}

/// # Safety
/// `tensors` are valid, have the same batch size and channel count, and have the sizes of `axes`.
unsafe fn pool_tensors(
    reduction: Reduction,
    axes: [Axis; 3],
    tensors: &QuantizedOperands<'_>,
) -> Result<()> {
    let tap_counts = axes.iter().map(|axis| axis.kernel().min(axis.input()));
    let is_exact =
        reduction == Reduction::Max || tap_counts.fold(1, usize::saturating_mul) <= MAX_EXACT_TAPS;
    let backend = if is_exact { tensors.encoder.backend } else { Backend::Portable(Portable) };
    let strategy = Strategy::select([axes[1], axes[2]], false);
    // SAFETY: a word is one channel, so the operands have the shapes of `tensors`.
    unsafe { run_strategy(backend, reduction, strategy, axes, Operands::from_quantized(tensors)) }
}
