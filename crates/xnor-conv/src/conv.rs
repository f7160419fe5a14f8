//! The binary convolution.

use crate::bit_images::{BitDestination, BitImages, BitImagesBuf};
use crate::builder::BinaryBuilder;
use crate::driver::{BinaryLayer, LayerCall};
use crate::input::{ImageData, Input};
use crate::pixel_source::PixelSource;
use crate::weights::{PaddingValue, WeightSource};
use im2col::{Destination, Images, ImagesBuf, Layout, Padding, PerAxis, Shape, WeightOrder};
use std::fmt::Display;
use std::sync::Arc;
use tilework_core::{Error, Residual, Result};
use tilework_simd::Isa;

/// A convolution of ±1 images with ±1 filters.
///
/// Its input is either f32 images, which it binarizes, or bits. It has three kinds of output:
///
/// | output | allocating | into your buffer |
/// | --- | --- | --- |
/// | f32, after scale, bias and activation | [`forward`](Self::forward) | [`forward_into`](Self::forward_into) |
/// | the exact dot products | [`dots`](Self::dots) | [`dots_into`](Self::dots_into) |
/// | the signs of the f32 output, as bits | [`signs`](Self::signs) | [`signs_into`](Self::signs_into) |
///
/// A result that is allocated, or written to a plain slice, has the input's layout, which is NHWC
/// for bits. Clones share the packed weights.
#[derive(Clone, Debug)]
pub struct BinaryConv2d(Arc<BinaryLayer>);

impl BinaryBuilder<'_, BinaryConv2d> {
    /// Sets the stride, in pixels.
    pub fn stride(mut self, stride: impl Into<PerAxis>) -> Self {
        self.window = self.window.stride(stride);
        self
    }

    /// Sets the distance between taps, in pixels.
    pub fn dilation(mut self, dilation: impl Into<PerAxis>) -> Self {
        self.window = self.window.dilation(dilation);
        self
    }

    /// Sets the amount of padding.
    pub fn padding(mut self, padding: impl Into<Padding>) -> Self {
        self.window = self.window.padding(padding);
        self
    }

    /// Sets the value of the padding.
    pub fn padding_value(mut self, value: PaddingValue) -> Self {
        self.padding_value = value;
        self
    }

    /// Splits the channels into independent groups. The default is 1, except with the depthwise
    /// [`WeightOrder`]s.
    pub fn groups(mut self, groups: usize) -> Self {
        self.groups = Some(groups);
        self
    }

    /// Sets the axis order of f32 weights and of their shape.
    pub fn weight_order(mut self, order: WeightOrder) -> Self {
        if let WeightSource::Floats { values, shape, .. } = self.weights {
            self.weights = WeightSource::Floats { values, shape, order };
        }
        self
    }

    /// Validates the settings and packs the weights.
    pub fn build(self) -> Result<BinaryConv2d> {
        self.build_layer().map(BinaryConv2d)
    }
}

impl BinaryConv2d {
    /// Starts a layer from f32 weights of shape `[out, in / groups, height, width]`. Weights below
    /// zero become −1, and all others +1.
    pub fn builder(weights: &[f32], shape: [usize; 4]) -> BinaryBuilder<'_, Self> {
        BinaryBuilder::new(WeightSource::Floats {
            values: weights,
            shape,
            order: WeightOrder::Oihw,
        })
    }

    /// Starts a layer from packed weights of shape `[out, height, width, in / groups]`.
    pub fn builder_from_bits<'a>(weights: impl Into<BitImages<'a>>) -> BinaryBuilder<'a, Self> {
        BinaryBuilder::new(WeightSource::Bits(weights.into()))
    }

    /// Computes the f32 output, and allocates it.
    pub fn forward<'x>(&self, input: impl Into<Input<'x>>) -> Result<ImagesBuf> {
        let call = self.prepare_call(input.into())?;
        let mut output = ImagesBuf::zeros(call.output_shape, call.input_layout)?;
        call.write_floats(None, &mut output)?;
        Ok(output)
    }

    /// Computes the f32 output into `output`.
    pub fn forward_into<'x, 'y>(
        &self,
        input: impl Into<Input<'x>>,
        output: impl Destination<'y>,
    ) -> Result<()> {
        self.prepare_call(input.into())?.write_floats(None, output)
    }

    /// As [`forward_into`](Self::forward_into), adding a residual before or after the activation.
    pub fn forward_residual_into<'x, 'y>(
        &self,
        input: impl Into<Input<'x>>,
        residual: Residual<Images<'_>>,
        output: impl Destination<'y>,
    ) -> Result<()> {
        let call = self.prepare_call(input.into())?;
        if let Some(tensor) = residual.tensor().filter(|tensor| tensor.shape() != call.output_shape)
        {
            return Err(Error::shape("residual", call.output_shape, tensor.shape()));
        }
        call.write_floats(Some(residual.map(Into::into)), output)
    }

    /// Computes the dot products, without scale, bias or activation, and allocates them.
    pub fn dots<'x>(&self, input: impl Into<Input<'x>>) -> Result<ImagesBuf<i32>> {
        let call = self.prepare_call(input.into())?;
        let mut output = ImagesBuf::zeros(call.output_shape, call.input_layout)?;
        call.write_dots(&mut output)?;
        Ok(output)
    }

    /// As [`dots`](Self::dots), into `output`.
    pub fn dots_into<'x, 'y>(
        &self,
        input: impl Into<Input<'x>>,
        output: impl Destination<'y, i32>,
    ) -> Result<()> {
        self.prepare_call(input.into())?.write_dots(output)
    }

    /// Computes bits that are −1 exactly where [`forward`](Self::forward) is below zero, and
    /// allocates them. Scale, bias and batch norm are folded into an integer threshold.
    pub fn signs<'x>(&self, input: impl Into<Input<'x>>) -> Result<BitImagesBuf> {
        self.prepare_call(input.into())?.allocate_signs()
    }

    /// As [`signs`](Self::signs), into `output`.
    pub fn signs_into<'x, 'y>(
        &self,
        input: impl Into<Input<'x>>,
        output: impl BitDestination<'y>,
    ) -> Result<()> {
        self.prepare_call(input.into())?.write_signs(output)
    }

    /// The shape of the result for an input of `shape`.
    pub fn output_shape(&self, shape: Shape) -> Result<Shape> {
        self.check_channels(shape.channels, shape)?;
        let output_channels = self.0.filters.groups.total_outputs();
        self.0.window.over(shape.size())?.output_shape(shape.batch, output_channels)
    }

    /// Each output channel's scale, with α and the batch norm folded in.
    pub fn scale(&self) -> &[f32] {
        &self.0.output_parameters.by_channel.scale
    }

    /// The instruction set that the layer runs on. AVX-512 without VPOPCNTDQ runs as AVX2.
    pub fn isa(&self) -> Isa {
        self.0.backend().isa()
    }

    /// The size of the packed weights, in bytes.
    pub fn packed_bytes(&self) -> usize {
        self.0.filters.bytes()
    }

    fn check_channels(&self, channel_count: usize, input_description: impl Display) -> Result<()> {
        let BinaryLayer { filters, weight_shape, weight_order, .. } = &*self.0;
        let expected_count = filters.groups.total_inputs();
        if channel_count == expected_count {
            return Ok(());
        }
        let groups = filters.groups.count * filters.groups.merge_factor;
        let expected = format_args!(
            "{expected_count} channels for {weight_order:?} weights {weight_shape:?} with groups = {groups}"
        );
        Err(Error::shape("input", expected, input_description))
    }

    fn prepare_call<'a>(&'a self, input: Input<'a>) -> Result<LayerCall<'a>> {
        let (source, shape, input_layout, prefix) = match input.data {
            ImageData::Floats(images) => {
                (PixelSource::Floats(images.into()), images.shape(), images.layout(), "")
            }
            ImageData::Bits(bits) => {
                (PixelSource::Bits(bits), bits.shape(), Layout::Nhwc, "bit-packed ")
            }
        };
        let Shape { batch, channels, .. } = shape;
        let description =
            format_args!("{channels} in {prefix}{}", shape.to_dimensions(input_layout));
        self.check_channels(channels, description)?;
        let geometry = self.0.window.over(shape.size())?;
        let output_shape = geometry.output_shape(batch, self.0.filters.groups.total_outputs())?;
        let (layer, beta) = (&*self.0, input.beta);
        Ok(LayerCall {
            layer,
            source,
            beta,
            geometry,
            sample_count: batch,
            output_shape,
            input_layout,
        })
    }
}
