//! A scale and a shift for each channel, which is what batch norm is at inference.

use super::driver::ChainCall;
use super::function::{Function, Operand, Step};
use crate::operator::{Operator, define_forward_methods, define_setters};
use crate::shape::TensorShape;
use crate::tensor::{RawTensor, SharedPointer};
use im2col::Layout;
use tilework_core::batch_norm::ChannelAffine;
use tilework_core::memory::Buffer;
use tilework_core::{BatchNorm, Result, check};
use tilework_simd::{Backend, Isa};

/// `batch_norm(x · scale + bias)` for each channel, folded into one multiply-add. Each part is
/// optional.
#[derive(Clone, Debug)]
pub struct ScaleShift {
    backend: Backend,
    scale: Buffer,
    shift: Buffer,
    layout: Layout,
}

/// The settings of a [`ScaleShift`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ScaleShiftBuilder<'a> {
    channels: usize,
    scale: Option<&'a [f32]>,
    bias: Option<&'a [f32]>,
    batch_norm: Option<BatchNorm<'a>>,
    layout: Layout,
    isa: Isa,
}

impl ScaleShift {
    /// Starts an operator for inputs that have `channels` channels.
    pub fn builder<'a>(channels: usize) -> ScaleShiftBuilder<'a> {
        let (layout, isa) = (Layout::Nchw, Isa::best());
        ScaleShiftBuilder { channels, scale: None, bias: None, batch_norm: None, layout, isa }
    }
}

impl<'a> ScaleShiftBuilder<'a> {
    define_setters! {
        /// Sets the factor of each channel.
        scale: &'a [f32] = Some,
        /// Sets the addend of each channel.
        bias: &'a [f32] = Some,
        /// Sets the batch norm, which follows the scale and the bias.
        batch_norm: BatchNorm<'a> = Some,
        /// Sets the channel axis: axis 1 for [`Layout::Nchw`], which is the default, and the last
        /// one for [`Layout::Nhwc`].
        layout: Layout,
    }

    /// Validates and folds the parameters.
    pub fn build(self) -> Result<ScaleShift> {
        let Self { channels, scale, bias, batch_norm, layout, isa } = self;
        check::positive("channels", channels)?;
        if let Some(scale) = scale {
            check::per_channel("scale", scale, channels)?;
        }
        let affine = ChannelAffine::new(bias, batch_norm, channels)?;
        let scale = Buffer::from_fn("channels", channels, |channel| {
            (scale.map_or(1.0, |scale| f64::from(scale[channel])) * affine.fold(channel).scale)
                as f32
        })?;
        let shift =
            Buffer::from_fn("channels", channels, |channel| affine.fold(channel).shift as f32)?;
        Ok(ScaleShift { backend: Backend::new(isa)?, scale, shift, layout })
    }
}

/// The shape in which `channel_count` values broadcast along the channel axis of `shape`.
pub(super) fn align_channels(
    shape: &TensorShape,
    layout: Layout,
    channel_count: usize,
) -> Result<TensorShape> {
    let rank = shape.len() - shape.find_channel_axis(layout, channel_count)?;
    TensorShape::from_fn(rank, |axis| Ok(if axis == 0 { channel_count } else { 1 }))
}

impl Operator for ScaleShift {
    type Element = f32;

    fn infer_shape(&self, input: &TensorShape) -> Result<TensorShape> {
        input.find_channel_axis(self.layout, self.scale.len()).map(|_| *input)
    }

    unsafe fn run(&self, input: RawTensor<'_>, output: RawTensor<'_>) -> Result<()> {
        let shape = &align_channels(input.shape, self.layout, self.scale.len())?;
        let [scale, shift] = [&self.scale, &self.shift]
            .map(|values| RawTensor { start: SharedPointer(values.as_ptr().cast_mut()), shape });
        let arguments = [Operand::Value, Operand::Input(1), Operand::Input(2)];
        let steps = &[Step { function: Function::MulAdd, arguments }];
        // SAFETY: the parameters broadcast to the input's shape, which is the output's.
        unsafe {
            ChainCall { backend: self.backend, steps, inputs: &[input, scale, shift], output }.run()
        }
    }
}

define_forward_methods!(ScaleShift, in_place);
