//! Batch normalisation, which layers fold into a scale and a shift when they are built.

use crate::{Error, Result, check};

/// A trained batch norm: `(x − mean) / √(variance + epsilon) · scale + bias`, for each channel.
#[derive(Clone, Copy, Debug)]
pub struct BatchNorm<'a> {
    /// γ, which PyTorch calls `weight`.
    pub scale: &'a [f32],
    /// β.
    pub bias: &'a [f32],
    /// The running mean.
    pub mean: &'a [f32],
    /// The running variance.
    pub variance: &'a [f32],
    /// The value added to the variance: 1e-5 by default in PyTorch, and 1e-3 in Keras.
    pub epsilon: f32,
}

/// The function `x · scale + shift`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Affine {
    /// The factor.
    pub scale: f64,
    /// The addend.
    pub shift: f64,
}

/// A layer's optional bias followed by an optional batch norm, both validated.
#[derive(Clone, Copy, Debug)]
pub struct ChannelAffine<'a> {
    bias: Option<&'a [f32]>,
    batch_norm: Option<BatchNorm<'a>>,
}

impl<'a> ChannelAffine<'a> {
    /// Validates both for a layer with `channel_count` outputs.
    pub fn new(
        bias: Option<&'a [f32]>,
        batch_norm: Option<BatchNorm<'a>>,
        channel_count: usize,
    ) -> Result<Self> {
        if let Some(bias) = bias {
            check::per_channel("bias", bias, channel_count)?;
        }
        if let Some(norm) = batch_norm {
            check::per_channel("batch_norm.scale", norm.scale, channel_count)?;
            check::per_channel("batch_norm.bias", norm.bias, channel_count)?;
            check::per_channel("batch_norm.mean", norm.mean, channel_count)?;
            check::per_channel("batch_norm.variance", norm.variance, channel_count)?;
            check::finite("batch_norm.epsilon", &[norm.epsilon])?;
            if let Some(index) = check::find_invalid(norm.variance, |value| value > -norm.epsilon) {
                let expected = format_args!("values above −epsilon = {}", -norm.epsilon);
                let actual = format_args!("{} at index {index}", norm.variance[index]);
                return Err(Error::invalid("batch_norm.variance", expected, actual));
            }
        }
        Ok(Self { bias, batch_norm })
    }

    /// Whether there is neither a bias nor a batch norm.
    pub fn is_identity(&self) -> bool {
        self.bias.is_none() && self.batch_norm.is_none()
    }

    /// The composition of both for `channel`, which is below the channel count.
    #[inline]
    pub fn fold(&self, channel: usize) -> Affine {
        let bias = self.bias.map_or(0.0, |bias| f64::from(bias[channel]));
        let Some(norm) = self.batch_norm else { return Affine { scale: 1.0, shift: bias } };
        let variance = f64::from(norm.variance[channel]) + f64::from(norm.epsilon);
        let scale = f64::from(norm.scale[channel]) / variance.sqrt();
        let shift = f64::from(norm.bias[channel]) - f64::from(norm.mean[channel]) * scale;
        Affine { scale, shift: bias * scale + shift }
    }
}
