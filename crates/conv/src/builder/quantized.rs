//! Building a quantised layer: a [`ConvCore`] on words for each encoding that may be the fastest.

use super::conv_builder::{BiasStorage, ConvBuilder};
use super::settings::{ConvSettings, Geometry};
use crate::algorithm::Algorithm;
use crate::algorithms::{AlgorithmSet, list_forcible};
use crate::filter::{ConvDescriptor, WeightSource};
use crate::kind::{Direction, Rank};
use crate::layer::{ConvCore, QuantizedConv, QuantizedCore};
use gemm_pack::kernel::RhsFormat;
use im2col::Shape;
use im2col::weights::WeightLayout;
use std::marker::PhantomData;
use std::sync::Arc;
use tilework_core::memory::Buffer;
use tilework_core::quantized::{CenteredWeights, Encoding};
use tilework_core::{QuantizedWeights, Result};

/// The settings of a [`QuantizedConv`].
pub type QuantizedConvBuilder<'a, R, D> = ConvBuilder<'a, R, D, QuantizedTensors<'a>>;

/// The tensors of a [`QuantizedConvBuilder`].
#[derive(Clone, Copy, Debug)]
pub struct QuantizedTensors<'a> {
    weights: QuantizedWeights<'a>,
    bias: Option<&'a [i32]>,
    real_bias: Option<&'a [f32]>,
}

impl<'a> BiasStorage<'a> for QuantizedTensors<'a> {
    type Bias = i32;

    fn select_bias<'b, R: Rank, D: Direction>(
        builder: &'b mut QuantizedConvBuilder<'a, R, D>,
    ) -> &'b mut Option<&'a [i32]> {
        &mut builder.quantized.bias
    }
}

impl<R: Rank<Shape = Shape>, D: Direction> QuantizedConv<R, D> {
    /// Starts a layer. The weights are ordered as for [`Conv::builder`](crate::Conv::builder), and their
    /// scales and zero points by output channel.
    pub fn builder(
        weights: QuantizedWeights<'_>,
        shape: R::WeightShape,
    ) -> QuantizedConvBuilder<'_, R, D> {
        ConvBuilder::new(&[], shape, QuantizedTensors { weights, bias: None, real_bias: None })
    }
}

impl<'a, R: Rank<Shape = Shape>, D: Direction> QuantizedConvBuilder<'a, R, D> {
    /// Adds one real value to each output channel, after the sums are scaled. Unlike [`bias`](Self::bias),
    /// it suits inputs whose scale changes from call to call.
    pub fn real_bias(mut self, bias: &'a [f32]) -> Self {
        self.quantized.real_bias = Some(bias);
        self
    }

    /// Validates the settings and packs the weights. It is an error if a sum could overflow i32.
    pub fn build(self) -> Result<QuantizedConv<R, D>> {
        let shape = self.weight_shape.as_ref();
        let core = build_core(self.settings, self.quantized, shape, D::IS_TRANSPOSED)?;
        Ok(QuantizedConv { core: Arc::new(core), marker: PhantomData })
    }
}

fn build_core(
    mut settings: ConvSettings<'_>,
    tensors: QuantizedTensors<'_>,
    weight_shape: &[usize],
    is_transposed: bool,
) -> Result<QuantizedCore> {
    let geometry = settings.validate_geometry(weight_shape, is_transposed)?;
    let layout = &geometry.layout;
    tensors.weights.validate(weight_shape, layout.group_count * layout.group_outputs)?;
    let mut weights = center_weights(tensors.weights, layout)?;
    weights.channels.set_biases(tensors.bias, tensors.real_bias)?;
    let variants = select_encodings(&settings, &geometry, &weights).into_iter().map(|descriptor| {
        let words = weights.encode(descriptor.filter.encoding, layout.group_inputs)?;
        let source =
            WeightSource::new(&descriptor, &words, describe_words(&descriptor, layout), &[]);
        let algorithms = AlgorithmSet::new(source, settings.algorithm)?.into();
        Ok(ConvCore {
            descriptor,
            algorithms,
            stored_weights: settings.describe_weights(weight_shape),
        })
    });
    let variants = variants.collect::<Result<_>>()?;
    Ok(QuantizedCore { variants, channels: Arc::new(weights.channels) })
}

/// A row for each output channel, by tap and then by input channel.
fn center_weights(weights: QuantizedWeights<'_>, layout: &WeightLayout) -> Result<CenteredWeights> {
    let &WeightLayout { group_inputs, group_outputs, kernel: [_, height, width], .. } = layout;
    let starts = Buffer::from_fn("weights", layout.group_count * group_outputs, |channel| {
        channel / group_outputs * layout.group_stride
            + channel % group_outputs * layout.output_stride
    })?;
    let offsets = Buffer::from_fn("weights", height * width * group_inputs, |index| {
        let (tap, input) = (index / group_inputs, index % group_inputs);
        tap / width * layout.tap_strides[1]
            + tap % width * layout.tap_strides[2]
            + input * layout.input_stride
    })?;
    CenteredWeights::new(weights, &starts, &offsets)
}

/// The layout of those rows as words.
fn describe_words(descriptor: &ConvDescriptor, layout: &WeightLayout) -> WeightLayout {
    let (word_count, [_, height, width]) = (descriptor.filter.inputs, layout.kernel);
    let output_stride = height * width * word_count;
    WeightLayout {
        group_inputs: word_count,
        group_stride: layout.group_outputs * output_stride,
        input_stride: 1,
        output_stride,
        tap_strides: [0, width * word_count, word_count],
        ..*layout
    }
}

/// The layer in each encoding that is worth packing. There is at least one.
fn select_encodings(
    settings: &ConvSettings<'_>,
    geometry: &Geometry,
    weights: &CenteredWeights,
) -> Vec<ConvDescriptor> {
    let describe = |encoding| {
        let descriptor = settings.describe(geometry, encoding);
        ConvDescriptor { weight_range: Some(weights.range), ..descriptor }
    };
    let offers = |descriptor: &ConvDescriptor, accept: &dyn Fn(Algorithm) -> bool| {
        list_forcible(descriptor).into_iter().any(accept)
    };
    let pairs = describe(Encoding::Pairs);
    let floats = weights.is_exact_in(Encoding::Float).then(|| describe(Encoding::Float));
    // The phases of a transposed layer skip taps, so each would need its own sums of weights.
    let has_quads = RhsFormat::select_integer(geometry.backend, Encoding::Quads).is_some()
        && weights.is_exact_in(Encoding::Quads)
        && !geometry.is_transposed;
    let quads = has_quads.then(|| describe(Encoding::Quads));
    if let Some(forced) = settings.algorithm {
        let mut candidates = [quads, Some(pairs.clone()), floats].into_iter().flatten();
        let first = candidates.find(|descriptor| offers(descriptor, &|other| other == forced));
        return vec![first.unwrap_or(pairs)];
    }
    if let Some(floats) =
        floats.as_ref().filter(|floats| offers(floats, &|a| a == Algorithm::Lanewise))
    {
        return vec![floats.clone()];
    }
    // Only the f32 kernels fill their vectors on few output channels, and their words on one or three inputs.
    let is_narrow =
        2 * pairs.filter.outputs <= geometry.backend.lanes() || matches!(pairs.group_inputs, 1 | 3);
    let has_tiles = offers(&pairs, &|algorithm| matches!(algorithm, Algorithm::Winograd { .. }));
    let pairs = (!has_quads || has_tiles).then_some(pairs);
    [quads, pairs, floats.filter(|_| is_narrow)].into_iter().flatten().collect()
}
