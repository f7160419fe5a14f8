//! Validating a layer's settings, and packing its weights. Every allocation whose size depends on
//! the settings is fallible.

#[cfg(feature = "half")]
use super::half::HalfSettings;
use super::weights::UnpackedWeights;
use crate::algorithm::Algorithm;
use crate::algorithms::AlgorithmSet;
use crate::filter::{ConvDescriptor, FilterShape, WeightSource};
use crate::layer::{ConvCore, StoredWeights};
use crate::window::{SpatialWindow, WindowSettings};
use gemm_pack::kernel::RhsFormat;
use im2col::weights::WeightLayout;
use im2col::{PaddingMode, WeightOrder};
use tilework_core::batch_norm::{Affine, ChannelAffine};
use tilework_core::memory::Buffer;
use tilework_core::quantized::Encoding;
use tilework_core::{Activation, BatchNorm, Result, check};
use tilework_simd::{Backend, Isa};

/// The settings of a builder that do not depend on its type parameters.
#[derive(Clone, Debug)]
pub(super) struct ConvSettings<'a> {
    pub weights: &'a [f32],
    #[cfg(feature = "half")]
    pub half: HalfSettings<'a>,
    pub order: WeightOrder,
    /// Its kernel sizes are set from the weight shape, in `build`.
    pub window: WindowSettings,
    pub padding_mode: PaddingMode,
    pub groups: Option<usize>,
    pub bias: Option<&'a [f32]>,
    pub batch_norm: Option<BatchNorm<'a>>,
    pub output_scale: Option<&'a [f32]>,
    pub activation: Activation,
    pub isa: Isa,
    pub algorithm: Option<Algorithm>,
    pub batch_hint: usize,
    pub has_cold_weights: bool,
}

/// The validated shape of a layer.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub backend: Backend,
    pub layout: WeightLayout,
    pub window: SpatialWindow,
    pub is_transposed: bool,
}

/// The bias, batch norm and output scale, folded into `convolution · scale + bias` for each channel.
struct FoldedChannels {
    /// Empty if all scales are 1.
    scales: Buffer<f64>,
    /// Empty if all biases are 0.
    bias: Buffer,
}

impl<'a> ConvSettings<'a> {
    pub fn new(weights: &'a [f32]) -> Self {
        Self {
            weights,
            #[cfg(feature = "half")]
            half: HalfSettings::default(),
            order: WeightOrder::default(),
            window: WindowSettings::UNIT,
            padding_mode: PaddingMode::default(),
            groups: None,
            bias: None,
            batch_norm: None,
            output_scale: None,
            activation: Activation::Identity,
            isa: Isa::best(),
            algorithm: None,
            batch_hint: 1,
            has_cold_weights: false,
        }
    }

    /// Makes the checks that do not read the tensors.
    pub fn validate_geometry(
        &mut self,
        weight_shape: &[usize],
        is_transposed: bool,
    ) -> Result<Geometry> {
        let backend = Backend::new(self.isa)?;
        let layout = WeightLayout::new(self.order, weight_shape, self.groups, is_transposed)?;
        self.window.0.iter_mut().zip(layout.kernel).for_each(|(axis, size)| axis.kernel = size);
        let window = self.window.validate(weight_shape.len() - 2)?;
        check::size("weights", weight_shape)?;
        check::positive("batch_hint", self.batch_hint)?;
        check::positive("input channels", layout.group_inputs)?;
        check::positive("output channels", layout.group_outputs)?;
        check::activation(&self.activation, layout.group_count * layout.group_outputs)?;
        Ok(Geometry { backend, layout, window, is_transposed })
    }

    /// The layer without a bias, on words of `encoding`.
    pub fn describe(&self, geometry: &Geometry, encoding: Encoding) -> ConvDescriptor {
        let mut filter = geometry.describe_first_filter(encoding);
        if self.algorithm.is_none() && !geometry.is_transposed {
            filter.backend = filter.select_backend();
        }
        ConvDescriptor {
            backend: geometry.backend,
            window: geometry.window,
            padding_mode: self.padding_mode,
            group_inputs: geometry.layout.group_inputs,
            filter,
            tap_set_counts: [1, 2].map(|axis| geometry.window.axes[axis].tap_set_count()),
            panel_format: RhsFormat::Panels,
            bias: Buffer::default(),
            activation: self.activation.clone(),
            batch_hint: self.batch_hint,
            has_cold_weights: self.has_cold_weights,
            weight_range: None,
        }
    }

    pub fn describe_weights(&self, weight_shape: &[usize]) -> StoredWeights {
        StoredWeights { shape: weight_shape.to_vec(), order: self.order }
    }

    pub fn build(mut self, weight_shape: &[usize], is_transposed: bool) -> Result<ConvCore> {
        let geometry @ Geometry { layout, .. } =
            self.validate_geometry(weight_shape, is_transposed)?;
        let output_channels = layout.group_count * layout.group_outputs;
        let FoldedChannels { scales, bias } = self.fold_channels(output_channels)?;
        let weights = UnpackedWeights {
            values: self.weights,
            shape: weight_shape,
            layout,
            scales: &scales,
            panel_format: RhsFormat::Panels,
        };
        #[cfg(feature = "half")]
        let (widened, mut rounded) = (self.half.take_widened()?, Buffer::default());
        #[cfg(feature = "half")]
        let weights =
            UnpackedWeights { values: widened.as_deref().unwrap_or(weights.values), ..weights };
        weights.validate()?;
        #[cfg(feature = "half")]
        let weights = self.half.round(weights, &mut rounded)?;

        let descriptor = ConvDescriptor {
            panel_format: weights.panel_format,
            bias,
            ..self.describe(&geometry, Encoding::Float)
        };
        let source = WeightSource::new(&descriptor, weights.values, layout, weights.scales);
        let algorithms = AlgorithmSet::new(source, self.algorithm)?.into();
        Ok(ConvCore { descriptor, algorithms, stored_weights: self.describe_weights(weight_shape) })
    }

    fn has_scales(&self) -> bool {
        self.batch_norm.is_some() || self.output_scale.is_some()
    }

    fn fold_channels(&self, channel_count: usize) -> Result<FoldedChannels> {
        let affine = ChannelAffine::new(self.bias, self.batch_norm, channel_count)?;
        if let Some(scale) = self.output_scale {
            check::per_channel("output_scale", scale, channel_count)?;
        }
        let fold = |channel: usize| {
            let Affine { scale, shift } = affine.fold(channel);
            let factor = self.output_scale.map_or(1.0, |factors| f64::from(factors[channel]));
            Affine { scale: scale * factor, shift: shift * factor }
        };
        let [scale_count, bias_count] = [self.has_scales(), !affine.is_identity()]
            .map(|is_present| if is_present { channel_count } else { 0 });
        let bias = Buffer::from_fn("bias", bias_count, |channel| fold(channel).shift as f32)?;
        check::finite("bias after batch_norm and output_scale", &bias)?;
        let scales = Buffer::from_fn("weights", scale_count, |channel| fold(channel).scale)?;
        Ok(FoldedChannels { scales, bias })
    }
}

impl Geometry {
    /// The shape of filter 0. The phases of a transposed layer have stride 1.
    fn describe_first_filter(&self, encoding: Encoding) -> FilterShape {
        let Self { backend, layout, window, is_transposed } = *self;
        let [_, axes @ ..] = window.axes;
        FilterShape {
            backend,
            encoding,
            group_count: layout.group_count,
            inputs: encoding.count_words(layout.group_inputs),
            outputs: layout.group_outputs,
            kernel: axes.map(|axis| axis.tap_set(0).len()),
            stride: axes.map(|axis| if is_transposed { 1 } else { axis.settings().stride }),
            is_dilated: axes.map(|axis| axis.settings().dilation > 1),
        }
    }
}
