//! The stage that converts a block of integer sums to a quantised layer's output.

use super::deferred::DeferredEpilogue;
use super::fused::ClampRange;
use crate::quantized::{
    ChannelParameters, Conversion, ElementFormat, Encoding, InputEncoder, SumScaling, TypedMatrix,
};
use crate::{Activation, Error, RawMat, ResolvedResidual, Result};
use tilework_simd::{Backend, Portable};

/// The epilogue of one call of a quantised layer.
///
/// It computes real values as [`SumScaling`] describes, applies the residual and the activation, and
/// quantises the result. If a clamp is all that follows the biases, the three scales form one factor, as in
/// ONNX's `QLinearConv`.
#[derive(Clone, Copy, Debug)]
pub struct QuantizedEpilogue<'a> {
    channels: &'a ChannelParameters,
    activation: &'a Activation,
    encoder: InputEncoder,
}

impl<'a> QuantizedEpilogue<'a> {
    /// The epilogue of sums over inputs that `encoder` has encoded, for an `output` in this format.
    #[inline]
    pub fn new(
        channels: &'a ChannelParameters,
        activation: &'a Activation,
        encoder: InputEncoder,
        output: ElementFormat,
        has_residual: bool,
    ) -> Result<Self> {
        let has_real_terms =
            has_residual || *activation != Activation::Identity || !channels.real_bias.is_empty();
        let output_scale = match output {
            ElementFormat::I32 if has_real_terms => {
                let reason = "i32 sums cannot have an activation, a residual or a real_bias";
                return Err(Error::conflict("output_format", reason));
            }
            ElementFormat::Bytes(output) => output.scale,
            _ => 1.0,
        };
        let (input_scale, weight_scale) = (encoder.quantization.scale, channels.max_scale);
        if output != ElementFormat::I32 && (input_scale * weight_scale / output_scale).is_infinite()
        {
            let reason = format_args!(
                "input scale {input_scale:e} · weight scale {weight_scale:e} / output scale \
                 {output_scale:e} overflows f32"
            );
            return Err(Error::conflict("output_format", reason));
        }
        Ok(Self { channels, activation, encoder })
    }

    /// Converts `sums`, whose column 0 is `first_channel`, and leaves them unspecified.
    ///
    /// # Safety
    /// - All matrices have the same shape, and `output` has the format that `self` was created for.
    /// - `sums` has contiguous rows. It and `output` are writable, and the residual is readable.
    /// - None overlaps another, except that the residual may be the output.
    ///
    /// # Panics
    /// If the columns are not channels of the layer.
    pub unsafe fn apply(
        &self,
        sums: RawMat,
        first_channel: usize,
        residual: Option<ResolvedResidual<TypedMatrix>>,
        output: TypedMatrix,
    ) {
        let (&Self { channels, activation, encoder }, backend) = (self, self.encoder.backend);
        let sum_format = match encoder.encoding {
            Encoding::Float => ElementFormat::F32,
            _ => ElementFormat::I32,
        };
        let mut scaling = SumScaling {
            channels,
            first_channel,
            encoded_zero: encoder.encoded_zero(),
            input_scale: encoder.quantization.scale,
            divisor: 1.0,
        };
        let (before, after) = ResolvedResidual::split(residual);
        let mut conversion = Conversion {
            addend: before,
            clamp: ClampRange::of(activation),
            ..Conversion::new(TypedMatrix::new(sums, sum_format), output)
        };
        if after.is_none() && (conversion.clamp.is_some() || *activation == Activation::Identity) {
            if let ElementFormat::Bytes(target) = &mut conversion.target.format
                && before.is_none()
                && (channels.max_real_bias / target.scale).is_finite()
            {
                let ClampRange { min, max } = conversion.clamp.unwrap_or(ClampRange::UNBOUNDED);
                scaling.divisor = std::mem::replace(&mut target.scale, 1.0);
                conversion.clamp =
                    Some(ClampRange { min: min / scaling.divisor, max: max / scaling.divisor });
            }
            // SAFETY: the preconditions are the same.
            return unsafe { Conversion { scaling: Some(scaling), ..conversion }.run(backend) };
        }

        let (values, rows) = (TypedMatrix::new(sums, ElementFormat::F32), 0..sums.row_count);
        let stage = DeferredEpilogue::from_source(activation, sums, sums).at_channel(first_channel);
        let activation_backend = match output.format {
            ElementFormat::Bytes(_) => select_reproducible_backend(backend, activation),
            _ => backend,
        };
        // SAFETY: the real values replace the sums, element by element.
        unsafe {
            Conversion { scaling: Some(scaling), clamp: None, target: values, ..conversion }
                .run(backend);
            stage.apply(activation_backend, rows);
            Conversion { addend: after, ..Conversion::new(values, output) }.run(backend);
        }
    }
}

/// A backend on which `activation` gives the same bits on every CPU. The portable one is the only one
/// whose multiply-adds round twice, and so is used for every activation that has any.
pub fn select_reproducible_backend(backend: Backend, activation: &Activation) -> Backend {
    use Activation::{Clamp, HardSwish, Identity, LeakyRelu, Prelu, Relu};
    match activation {
        Identity | Relu | Clamp { .. } | LeakyRelu { .. } | Prelu { .. } | HardSwish => backend,
        _ => Backend::Portable(Portable),
    }
}
