//! The public quantised convolution types.

use super::core::ConvCore;
use crate::algorithm::Algorithm;
use crate::algorithms::list_forcible;
use crate::driver::{Operands, OutputStage, QuantizedOperands, TypedImages, check_residual_shape};
use crate::kind::{Dim1, Dim2, Direction, Forward, Rank, Transposed};
use im2col::{Axis, BatchShape, Destination, Images, ImagesBuf, RawImages, Shape};
use std::marker::PhantomData;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use tilework_core::epilogue::QuantizedEpilogue;
use tilework_core::quantized::{ByteQuantization, ChannelParameters, InputEncoder};
use tilework_core::{
    Activation, Format, QuantizedFormat, Residual, ResolvedResidual, Result, check,
};
use tilework_simd::Isa;

/// An 8-bit convolution over sequences.
pub type QuantizedConv1d = QuantizedConv<Dim1, Forward>;
/// An 8-bit convolution over images.
pub type QuantizedConv2d = QuantizedConv<Dim2, Forward>;
/// An 8-bit transposed convolution over sequences.
pub type QuantizedConvTranspose1d = QuantizedConv<Dim1, Transposed>;
/// An 8-bit transposed convolution over images.
pub type QuantizedConvTranspose2d = QuantizedConv<Dim2, Transposed>;

/// A [`Conv`](crate::Conv) of 8-bit activations and weights, such as [`QuantizedConv2d`].
///
/// Its sums are exact, so every algorithm and instruction set gives the same integers. Zero padding is
/// the input's zero point.
///
/// Each tensor of a call comes with its format: a [`Quantization`](crate::Quantization), or for the
/// output also [`AsF32`](crate::AsF32) or [`AsI32`](crate::AsI32). Formats may change from call to call.
#[derive(Clone, Debug)]
pub struct QuantizedConv<R: Rank, D: Direction = Forward> {
    pub(crate) core: Arc<QuantizedCore>,
    pub(crate) marker: PhantomData<(R, D)>,
}

// The only mutable state is caches, whose entries are published complete.
impl<R: Rank, D: Direction> UnwindSafe for QuantizedConv<R, D> {}
impl<R: Rank, D: Direction> RefUnwindSafe for QuantizedConv<R, D> {}

/// The part of a layer that does not depend on its type parameters.
#[derive(Clone, Debug)]
pub(crate) struct QuantizedCore {
    /// The layer in one or more encodings. Their activation is applied by the quantised epilogue.
    pub variants: Vec<ConvCore>,
    pub channels: Arc<ChannelParameters>,
}

impl<R: Rank<Shape = Shape>, D: Direction> QuantizedConv<R, D> {
    /// Runs a batch, and allocates its result in the input's layout.
    pub fn forward<'x, Q: QuantizedFormat, F: Format>(
        &self,
        x: impl Into<Images<'x, Q::Byte>>,
        input_format: Q,
        output_format: F,
    ) -> Result<ImagesBuf<F::Element>> {
        let x = x.into();
        let (_, shape) = self.core.variants[0].infer_geometry(x.raw().shape, Some(x.layout()))?;
        // SAFETY: without a residual, every output is written through a raw pointer and never read.
        unsafe {
            ImagesBuf::written_by(Shape::from_dims(shape), x.layout(), |output| {
                self.forward_into(x, input_format, output, output_format)
            })
        }
    }

    /// Runs a batch into `out`, which must have the [output shape](Self::output_shape), or be
    /// [`buffer.resize_to_fit()`](ImagesBuf::resize_to_fit).
    pub fn forward_into<'x, 'y, Q: QuantizedFormat, F: Format>(
        &self,
        x: impl Into<Images<'x, Q::Byte>>,
        input_format: Q,
        out: impl Destination<'y, F::Element>,
        output_format: F,
    ) -> Result<()> {
        self.run(x.into(), input_format, None, out, output_format)
    }

    /// As [`forward_into`](Self::forward_into), and adds a residual of the output's element type before
    /// or after the activation.
    pub fn forward_residual_into<'x, 'y, Q: QuantizedFormat, F: Format>(
        &self,
        x: impl Into<Images<'x, Q::Byte>>,
        input_format: Q,
        residual: Residual<Images<'_, F::Element>>,
        residual_format: F,
        out: impl Destination<'y, F::Element>,
        output_format: F,
    ) -> Result<()> {
        self.run(x.into(), input_format, Some((residual, residual_format)), out, output_format)
    }

    fn run<'y, Q: QuantizedFormat, F: Format>(
        &self,
        x: Images<'_, Q::Byte>,
        input_format: Q,
        residual: Option<(Residual<Images<'_, F::Element>>, F)>,
        out: impl Destination<'y, F::Element>,
        output_format: F,
    ) -> Result<()> {
        let (axes, shape) =
            self.core.variants[0].infer_geometry(x.raw().shape, Some(x.layout()))?;
        let (variant, shape) = (self.core.select_variant(axes), Shape::from_dims(shape));
        check_residual_shape(residual.map(|(residual, _)| residual), shape)?;
        let (encoder, format) = (
            create_encoder(variant, input_format.describe_bytes("input_format")?),
            output_format.describe("output_format")?,
        );
        let residual = match residual {
            Some((residual, format)) => Some((residual, format.describe("residual_format")?)),
            None => None,
        };
        let activation = &variant.descriptor.activation;
        let epilogue = QuantizedEpilogue::new(
            &self.core.channels,
            activation,
            encoder,
            format,
            residual.is_some(),
        )?;
        let output = out.images(shape, x.layout())?.raw();
        let residual = residual.map(|(residual, format)| {
            ResolvedResidual::new(residual.map(|tensor| tensor.raw()), activation, output)
                .map(|tensor: RawImages<F::Element>| TypedImages::new(tensor, format))
        });
        let tensors = QuantizedOperands {
            input: x.raw().to_bytes(),
            encoder,
            group_inputs: variant.descriptor.group_inputs,
            stage: OutputStage::Epilogue(epilogue),
            residual,
            output: TypedImages::new(output, format),
        };
        // SAFETY: the views borrow their elements, the output exclusively. The axes and the output's
        // shape were inferred from the input's, and the words are those of the variant.
        unsafe { variant.run(axes, Operands::from_quantized(&tensors)) }
    }

    /// The same layer with another activation. The two share their packed weights.
    pub fn with_activation(&self, activation: Activation) -> Result<Self> {
        check::activation(&activation, self.core.channels.scales.len())?;
        let mut core = QuantizedCore::clone(&self.core);
        core.variants.iter_mut().for_each(|core| core.descriptor.activation = activation.clone());
        Ok(Self { core: Arc::new(core), marker: PhantomData })
    }

    /// The shape of the output for an `input` of this shape.
    pub fn output_shape(&self, input: Shape) -> Result<Shape> {
        Ok(Shape::from_dims(self.core.variants[0].infer_geometry(input.to_dims(), None)?.1))
    }

    /// Packs now what the first call on inputs of this size would pack.
    pub fn prepare(&self, size: R::Size) -> Result<()> {
        let (variant, axes) = self.select_for_size(size)?;
        variant.algorithms.prepare(&variant.describe_problem(axes, false))
    }

    /// The algorithm that runs on inputs of this size.
    pub fn algorithm(&self, size: R::Size) -> Result<Algorithm> {
        let (variant, axes) = self.select_for_size(size)?;
        Ok(variant.algorithms.select_algorithm(&variant.describe_problem(axes, false)))
    }

    /// The algorithms that a layer with these settings and weights can be forced to run.
    pub fn algorithms(&self) -> Vec<Algorithm> {
        let mut algorithms = Vec::new();
        for algorithm in self.core.variants.iter().flat_map(|core| list_forcible(&core.descriptor))
        {
            if !algorithms.contains(&algorithm) {
                algorithms.push(algorithm);
            }
        }
        algorithms
    }

    /// The widest instruction set that the layer uses.
    pub fn isa(&self) -> Isa {
        self.core.variants[0].descriptor.backend.isa()
    }

    /// The current size of the packed weights, in bytes.
    pub fn packed_bytes(&self) -> usize {
        self.core.variants.iter().map(|variant| variant.algorithms.packed_bytes()).sum()
    }

    fn select_for_size(&self, size: R::Size) -> Result<(&ConvCore, [Axis; 3])> {
        let axes = self.core.variants[0].descriptor.infer_axes(R::expand_size(size))?;
        Ok((self.core.select_variant(axes), axes))
    }
}

impl QuantizedCore {
    /// The fastest variant. Unlike in f32, the choice changes no result.
    fn select_variant(&self, axes: [Axis; 3]) -> &ConvCore {
        if let [only] = &self.variants[..] {
            return only;
        }
        let costs = self.variants.iter().map(|variant| {
            (variant, variant.algorithms.estimate_cost(&variant.describe_problem(axes, false)))
        });
        costs.min_by(|(_, a), (_, b)| a.total_cmp(b)).expect("a layer has a variant").0
    }
}

fn create_encoder(variant: &ConvCore, quantization: ByteQuantization) -> InputEncoder {
    let descriptor = &variant.descriptor;
    InputEncoder { backend: descriptor.backend, encoding: descriptor.filter.encoding, quantization }
}
