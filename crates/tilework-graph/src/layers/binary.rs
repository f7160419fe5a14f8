//! A convolution of `Sign(x)` with weights of ±α, on `xnor-conv`.

use super::convolution::{ConvCall, ConvSource};
use super::window::{SpatialRank, SpatialWindow};
use crate::graph::{Affine, Convolution};
use crate::program::{Kernel, Operands};
use crate::tensor::Tensor;
use conv::kind::Dim2;
use gemm_pack::Isa;
use im2col::{BatchShape, Dims, Images, Layout, Shape};
use std::sync::Arc;
use tilework_core::Result;
use xnor_conv::BinaryConv2d;

#[derive(Debug)]
pub(crate) struct BinaryConvolution {
    layer: BinaryConv2d,
    bias: Vec<f32>,
    window: SpatialWindow,
    kernel: [usize; 2],
    groups: usize,
    pub rank: usize,
}

impl BinaryConvolution {
    /// Packs the layer, if each output channel's weights have one non-zero magnitude.
    pub fn try_pack(
        settings: &Convolution,
        weights: &Tensor,
        bias: Option<&Tensor>,
        affine: Option<&Affine>,
        isa: Isa,
    ) -> Option<Self> {
        let ConvSource { weights, weight_shape: shape, rank, window, groups, bias, affine } =
            ConvSource::new(settings, weights, bias, affine).ok()?;
        if rank == 5 || window.same_padding.is_some() || weights.is_empty() {
            return None;
        }
        let find_magnitude = |filter: &[f32]| {
            Some(filter[0].abs())
                .filter(|&alpha| alpha > 0.0 && filter.iter().all(|weight| weight.abs() == alpha))
        };
        let scale = weights
            .chunks(weights.len() / shape.batch)
            .map(find_magnitude)
            .collect::<Option<Vec<_>>>()?;
        let shift = Some(bias.map_or_else(|| vec![0.0; shape.batch], Vec::from))
            .filter(|bias| bias.len() == shape.batch)?;
        let own = Affine { scale, shift };
        let Affine { scale, shift: bias } =
            affine.map_or_else(|| own.clone(), |affine| own.then(affine));
        let builder = BinaryConv2d::builder(
            weights,
            Dim2::to_weight_shape([shape.batch, shape.channels], shape.spatial()),
        )
        .stride(Dim2::to_per_axis(window.strides))
        .dilation(Dim2::to_per_axis(window.dilations))
        .padding(window.to_padding::<Dim2>())
        .groups(groups);
        let layer = builder.scale(&scale).bias(&bias).isa(isa).build().ok()?;
        Some(Self { layer, bias, window, kernel: Dim2::to_size(shape.spatial()), groups, rank })
    }

    pub fn packed_bytes(&self) -> usize {
        self.layer.packed_bytes()
    }

    /// The kernel reads NHWC. Its outputs 1 and 2 are scratch of the input's and the output's size.
    pub fn plan_call(self: Arc<Self>, input: Dims<usize>) -> Result<ConvCall> {
        let input = Shape::from_dims(input);
        let output = self.layer.output_shape(input)?;
        let kernel = Kernel::other("BinaryConv", move |operands| self.run(operands, input, output));
        Ok(ConvCall { kernel, output: output.to_dims() })
    }

    fn run(&self, operands: &Operands<'_>, input: Shape, output: Shape) -> Result<()> {
        let (x, y) = (operands.input::<f32>(0), operands.output::<f32>(0));
        self.layer.forward_into(Images::new(x, input, Layout::Nhwc)?, &mut *y)?;
        // Without an early exit, the scan vectorises.
        if x.iter().fold(true, |are_signed, value| are_signed & (value.abs() > 0.0)) {
            return Ok(());
        }
        // The layer counts 0 as +1. With that function b, Sign(x) is (b(x) − b(−x)) / 2.
        let (negated_x, negated_y) = (operands.output::<f32>(1), operands.output::<f32>(2));
        negated_x.iter_mut().zip(x).for_each(|(negated, value)| *negated = -value);
        self.layer.forward_into(Images::new(negated_x, input, Layout::Nhwc)?, &mut *negated_y)?;
        for (pixel, negated_pixel) in
            y.chunks_mut(output.channels).zip(negated_y.chunks(output.channels))
        {
            for ((value, negated), bias) in pixel.iter_mut().zip(negated_pixel).zip(&self.bias) {
                *value = (*value - negated) * 0.5 + bias;
            }
        }
        if x.iter().any(|value| value.is_nan()) {
            self.propagate_nan(x, input, y, output);
        }
        Ok(())
    }

    /// Sets each output whose window holds a NaN to NaN.
    fn propagate_nan(&self, x: &[f32], input: Shape, y: &mut [f32], output: Shape) {
        let list_taps = |axis: usize, position: usize| {
            let SpatialWindow { strides, dilations, padding: [before, _], .. } = self.window;
            let taps = (0..self.kernel[axis])
                .map(move |tap| position * strides[axis + 1] + tap * dilations[axis + 1]);
            let len = input.size()[axis];
            taps.filter_map(move |tap| tap.checked_sub(before[axis + 1]))
                .filter(move |&tap| tap < len)
        };
        for (index, pixel) in y.chunks_mut(output.channels).enumerate() {
            let (image_row, column) = (index / output.width, index % output.width);
            let first_row = image_row / output.height * input.height;
            for row in list_taps(0, image_row % output.height) {
                for column in list_taps(1, column) {
                    let values = &x[((first_row + row) * input.width + column) * input.channels..]
                        [..input.channels];
                    let groups = values
                        .chunks(input.channels / self.groups)
                        .zip(pixel.chunks_mut(output.channels / self.groups));
                    for (_, outputs) in
                        groups.filter(|(values, _)| values.iter().any(|value| value.is_nan()))
                    {
                        outputs.fill(f32::NAN);
                    }
                }
            }
        }
    }
}
