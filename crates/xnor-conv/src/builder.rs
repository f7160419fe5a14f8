//! The settings that the convolution and the dense layer share.

use crate::driver::BinaryLayer;
use crate::weights::{
    ChannelScaling, OutputParameters, PackedFilters, PaddingValue, ValidatedWeights, WeightSource,
};
use gemm_pack::bits::BitBackend;
use im2col::{Padding, Window};
use std::marker::PhantomData;
use std::sync::Arc;
use tilework_core::batch_norm::ChannelAffine;
use tilework_core::memory::Buffer;
use tilework_core::{Activation, BatchNorm, Result, check};
use tilework_simd::{Backend, Isa};

/// The settings of a [`BinaryConv2d`](crate::BinaryConv2d) or a
/// [`BinaryLinear`](crate::BinaryLinear). They are validated by `build`.
///
/// The f32 output is `activation(batch_norm(dot · scale · α · β + bias))`. Terms that are not set
/// are omitted.
#[derive(Debug)]
#[must_use]
pub struct BinaryBuilder<'a, Layer> {
    pub(crate) weights: WeightSource<'a>,
    /// `build` replaces its kernel size with that of the weights.
    pub(crate) window: Window,
    pub(crate) groups: Option<usize>,
    pub(crate) padding_value: PaddingValue,
    input_thresholds: Option<&'a [f32]>,
    computes_alpha: bool,
    computes_beta: bool,
    scale: Option<&'a [f32]>,
    bias: Option<&'a [f32]>,
    batch_norm: Option<BatchNorm<'a>>,
    activation: Activation,
    isa: Isa,
    layer: PhantomData<Layer>,
}

impl<Layer> Clone for BinaryBuilder<'_, Layer> {
    fn clone(&self) -> Self {
        Self { activation: self.activation.clone(), ..*self }
    }
}

impl<'a, Layer> BinaryBuilder<'a, Layer> {
    pub(crate) fn new(weights: WeightSource<'a>) -> Self {
        Self {
            weights,
            window: Window::new(1).padding(Padding::Valid),
            groups: None,
            padding_value: PaddingValue::Zero,
            input_thresholds: None,
            computes_alpha: false,
            computes_beta: false,
            scale: None,
            bias: None,
            batch_norm: None,
            activation: Activation::Identity,
            isa: Isa::best(),
            layer: PhantomData,
        }
    }

    /// Binarizes f32 input against one threshold for each channel, as ReActNet does: −1 where
    /// `x < threshold`. Bit-packed input is not affected.
    pub fn input_thresholds(self, thresholds: &'a [f32]) -> Self {
        Self { input_thresholds: Some(thresholds), ..self }
    }

    /// Multiplies each output channel by a factor, such as a learned α.
    pub fn scale(self, scale: &'a [f32]) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Multiplies each output channel by XNOR-Net's α: the mean |w| of its f32 weights.
    pub fn mean_weight_scale(self) -> Self {
        Self { computes_alpha: true, ..self }
    }

    /// Multiplies each output pixel by XNOR-Net's β: the mean |x| over all channels, averaged over
    /// the window, in which padding counts as 0. It requires f32 input and f32 output. A β that is
    /// passed with [`scaled_by`](crate::Input::scaled_by) overrides it.
    pub fn mean_input_scale(self) -> Self {
        Self { computes_beta: true, ..self }
    }

    /// Adds one value to each output channel.
    pub fn bias(self, bias: &'a [f32]) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Folds a batch norm into the scale and the bias.
    pub fn batch_norm(self, batch_norm: BatchNorm<'a>) -> Self {
        Self { batch_norm: Some(batch_norm), ..self }
    }

    /// Applies an activation to each output. It requires f32 output.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Forces an instruction set.
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa, ..self }
    }

    /// Validates the settings and packs the weights.
    pub(crate) fn build_layer(self) -> Result<Arc<BinaryLayer>> {
        let backend = BitBackend::new(Backend::new(self.isa)?);
        let weights = self.weights.validate(self.groups)?;
        let mut window = self.window;
        window.kernel = weights.kernel_size();
        window.check()?;
        check::activation(&self.activation, weights.filter_count())?;
        let copy_thresholds = |thresholds| {
            let channel_count = weights.layout.group_count * weights.layout.group_inputs;
            check::per_channel("input_thresholds", thresholds, channel_count)?;
            Buffer::copy_of("input_thresholds", thresholds)
        };
        let input_thresholds = self.input_thresholds.map(copy_thresholds).transpose()?;
        let scaling = self.fold_scaling(&weights)?;
        let filters = PackedFilters::new(backend, &weights, self.padding_value)?;
        let (weight_shape, weight_order) = self.weights.shape_and_order();
        Ok(Arc::new(BinaryLayer {
            window,
            weight_shape,
            weight_order,
            input_thresholds,
            computes_beta: self.computes_beta,
            output_parameters: OutputParameters::new(&filters, scaling)?,
            filters,
            activation: self.activation,
        }))
    }

    /// Folds the scale, α, the bias and the batch norm in f64, and rounds once.
    fn fold_scaling(&self, weights: &ValidatedWeights<'_>) -> Result<ChannelScaling> {
        let channel_count = weights.filter_count();
        if let Some(scale) = self.scale {
            check::per_channel("scale", scale, channel_count)?;
        }
        let affine = ChannelAffine::new(self.bias, self.batch_norm, channel_count)?;
        let alpha = self.computes_alpha.then(|| weights.average_magnitudes()).transpose()?;
        let mut folded = ChannelScaling::zeroed(channel_count)?;
        for channel in 0..channel_count {
            let scale = self.scale.map_or(1.0, |scale| f64::from(scale[channel]));
            let alpha = alpha.as_ref().map_or(1.0, |alpha| alpha[channel]);
            let affine = affine.fold(channel);
            folded.scale[channel] = (scale * alpha * affine.scale) as f32;
            folded.bias[channel] = affine.shift as f32;
        }
        check::finite("folded scale", &folded.scale)?;
        check::finite("folded bias", &folded.bias)?;
        Ok(folded)
    }
}
