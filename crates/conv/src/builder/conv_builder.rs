//! The public builder.

use super::settings::ConvSettings;
use crate::algorithm::Algorithm;
use crate::kind::{Direction, Forward, Rank, Transposed};
use crate::layer::Conv;
use im2col::{PaddingMode, WeightOrder};
use std::marker::PhantomData;
use std::sync::Arc;
use tilework_core::{Activation, BatchNorm, Result};
#[cfg(feature = "half")]
use tilework_core::{Precision, Weights};
use tilework_simd::Isa;

/// The settings of a [`Conv`]. They are validated by [`build`](Self::build).
///
/// A per-axis setting is one number for all axes, or `[rows, columns]`, or for a 3-D layer
/// `[depth, rows, columns]`. The layer computes
/// `activation(output_scale · batch_norm(convolution + bias))`.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConvBuilder<'a, R: Rank, D: Direction = Forward, Q = ()> {
    pub(super) settings: ConvSettings<'a>,
    pub(super) weight_shape: R::WeightShape,
    /// The tensors of a quantised layer.
    pub(super) quantized: Q,
    marker: PhantomData<D>,
}

/// The type of a builder's bias, and the field that holds it. Other crates cannot name this trait.
pub trait BiasStorage<'a>: Sized {
    /// The element type.
    type Bias;

    /// The field of `builder`.
    fn select_bias<'b, R: Rank, D: Direction>(
        builder: &'b mut ConvBuilder<'a, R, D, Self>,
    ) -> &'b mut Option<&'a [Self::Bias]>;
}

impl<'a> BiasStorage<'a> for () {
    type Bias = f32;

    fn select_bias<'b, R: Rank, D: Direction>(
        builder: &'b mut ConvBuilder<'a, R, D>,
    ) -> &'b mut Option<&'a [f32]> {
        &mut builder.settings.bias
    }
}

impl<R: Rank, D: Direction> Conv<R, D> {
    /// Starts a layer. By default the weights are in PyTorch's order: `[out, in / groups, ..kernel]`,
    /// or `[in, out / groups, ..kernel]` if the layer is transposed.
    pub fn builder(weights: &[f32], shape: R::WeightShape) -> ConvBuilder<'_, R, D> {
        ConvBuilder::new(weights, shape, ())
    }

    /// As [`builder`](Self::builder), from f32, [`f16`](crate::f16) or [`bf16`](crate::bf16) weights.
    /// Arithmetic is in f32, and the weights are widened exactly.
    #[cfg(feature = "half")]
    pub fn builder_from<'a>(
        weights: impl Into<Weights<'a>>,
        shape: R::WeightShape,
    ) -> ConvBuilder<'a, R, D> {
        match weights.into() {
            Weights::F32(values) => Self::builder(values, shape),
            weights => {
                let mut builder = Self::builder(&[], shape);
                builder.settings.half.weights = Some(weights);
                builder.settings.half.source_precision = Some(weights.precision());
                builder
            }
        }
    }
}

impl<R: Rank, Q> ConvBuilder<'_, R, Forward, Q> {
    /// Sets the values in the padding. The default is zeros.
    pub fn padding_mode(mut self, mode: PaddingMode) -> Self {
        self.settings.padding_mode = mode;
        self
    }
}

impl<R: Rank, Q> ConvBuilder<'_, R, Transposed, Q> {
    /// Sets the per-axis number of extra outputs at the end of each axis.
    pub fn output_padding(mut self, output_padding: impl Into<R::PerAxis>) -> Self {
        let window = &mut self.settings.window;
        window.set_per_axis::<R>(&output_padding.into(), |axis, extra| {
            axis.output_padding = Some(extra)
        });
        self
    }
}

impl<'a, R: Rank, D: Direction, Q> ConvBuilder<'a, R, D, Q> {
    pub(super) fn new(weights: &'a [f32], shape: R::WeightShape, quantized: Q) -> Self {
        let mut settings = ConvSettings::new(weights);
        if D::IS_TRANSPOSED {
            settings.window.set_per_axis::<R>(&0.into(), |axis, _| axis.output_padding = Some(0));
        }
        Self { settings, weight_shape: shape, quantized, marker: PhantomData }
    }

    /// Adds one value to each output channel. For a quantised layer it is an i32, in units of the input's
    /// scale times the channel's.
    pub fn bias(mut self, bias: &'a [Q::Bias]) -> Self
    where
        Q: BiasStorage<'a>,
    {
        *Q::select_bias(&mut self) = Some(bias);
        self
    }

    /// Sets the per-axis stride.
    pub fn stride(mut self, stride: impl Into<R::PerAxis>) -> Self {
        self.settings.window.set_per_axis::<R>(&stride.into(), |axis, stride| axis.stride = stride);
        self
    }

    /// Sets the per-axis dilation.
    pub fn dilation(mut self, dilation: impl Into<R::PerAxis>) -> Self {
        self.settings
            .window
            .set_per_axis::<R>(&dilation.into(), |axis, dilation| axis.dilation = dilation);
        self
    }

    /// Sets the padding: one number for all sides, a [`Padding`](crate::Padding), or an array.
    ///
    /// | layer | the same at both ends | each side |
    /// | --- | --- | --- |
    /// | 1-D | | `[left, right]` |
    /// | 2-D | `[rows, columns]` | `[top, left, bottom, right]` |
    /// | 3-D | `[depth, rows, columns]` | `[front, top, left, back, bottom, right]` |
    pub fn padding(mut self, padding: impl Into<R::Padding>) -> Self {
        self.settings.window.set_padding::<R>(padding.into());
        self
    }

    /// Sets the axis order of the weights and of their shape.
    pub fn weight_order(mut self, order: WeightOrder) -> Self {
        self.settings.order = order;
        self
    }

    /// Splits the channels into independent groups. A depthwise layer has one for each input channel.
    pub fn groups(mut self, groups: usize) -> Self {
        self.settings.groups = Some(groups);
        self
    }

    /// Applies a function to each output.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.settings.activation = activation;
        self
    }

    /// Sets the widest instruction set that the layer may use.
    pub fn isa(mut self, isa: Isa) -> Self {
        self.settings.isa = isa;
        self
    }

    /// Selects the algorithm for batches of `batch_size` samples instead of one. Calls may still have
    /// any batch size, and a sample's result does not depend on it.
    pub fn batch_hint(mut self, batch_size: usize) -> Self {
        self.settings.batch_hint = batch_size;
        self
    }

    /// Declares that other layers evict this one's weights from the caches between its calls, as in a
    /// whole network. On small images it then stores fewer transformed filters, which saves memory.
    /// That may change the last bits of its results.
    pub fn cold_weights(mut self, is_cold: bool) -> Self {
        self.settings.has_cold_weights = is_cold;
        self
    }

    /// Forces an algorithm. It is an error if the algorithm does not apply to the layer.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.settings.algorithm = Some(algorithm);
        self
    }
}

impl<'a, R: Rank, D: Direction> ConvBuilder<'a, R, D> {
    /// Folds in a batch norm that follows the bias, and precedes any residual and the activation.
    pub fn batch_norm(mut self, norm: BatchNorm<'a>) -> Self {
        self.settings.batch_norm = Some(norm);
        self
    }

    /// Multiplies each output channel by one value, as LayerScale does. It follows the bias and the
    /// batch norm, and precedes any residual and the activation. It is folded into the weights.
    pub fn output_scale(mut self, scale: &'a [f32]) -> Self {
        self.settings.output_scale = Some(scale);
        self
    }

    /// Rounds the weights to the nearest values of `precision`, after folding in any batch norm and
    /// output scale. A weight that would overflow is an error.
    ///
    /// By default no weight is rounded: a layer with a batch norm or an output scale has f32 weights,
    /// and any other keeps the precision that it was given.
    #[cfg(feature = "half")]
    pub fn round_to(mut self, precision: Precision) -> Self {
        self.settings.half.round_to = Some(precision);
        self
    }

    /// Validates the settings and packs the weights.
    pub fn build(self) -> Result<Conv<R, D>> {
        let core = self.settings.build(self.weight_shape.as_ref(), D::IS_TRANSPOSED)?;
        Ok(Conv { core: Arc::new(core), marker: PhantomData })
    }
}
