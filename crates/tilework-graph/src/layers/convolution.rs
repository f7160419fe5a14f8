//! Convolutions of any rank and direction, behind one interface.

use super::window::{SpatialRank, SpatialWindow, to_dims};
use crate::graph::{Affine, Convolution, Transposition};
use crate::program::{Function, Kernel, LayerKernel};
use crate::tensor::Tensor;
use conv::kind::{Dim2, Dim3, Direction, Forward, Transposed};
use conv::{Conv, ConvBuilder};
use gemm_pack::Isa;
use im2col::{BatchShape, Dims, Layout, Padding};
use std::fmt::Debug;
use std::sync::Arc;
use tilework_core::{Activation, BatchNorm, Error, Residual, Result};

pub(crate) trait ConvLayer: Debug + Send + Sync {
    /// The rank of its input and output.
    fn rank(&self) -> usize;

    fn packed_bytes(&self) -> usize;

    /// Plans a call on an `input` of this shape and `layout`. The output is NHWC.
    fn plan_call(self: Arc<Self>, input: Dims<usize>, layout: Layout) -> Result<ConvCall>;
}

pub(crate) struct ConvCall {
    pub kernel: Kernel,
    pub output: Dims<usize>,
}

#[derive(Debug)]
struct PackedConv<R: SpatialRank, D: Direction> {
    layer: Conv<R, D>,
    rank: usize,
    weight_count: usize,
}

struct ConvKernel<R: SpatialRank, D: Direction> {
    packed: Arc<PackedConv<R, D>>,
    input: R::Shape,
    output: R::Shape,
    layout: Layout,
}

/// A transposed layer also takes its input's shape, which may be empty if the padding is explicit.
pub(crate) fn pack_convolution(
    settings: &Convolution,
    transposition: Option<(&Transposition, &[usize])>,
    weights: &Tensor,
    bias: Option<&Tensor>,
    affine: Option<&Affine>,
    isa: Isa,
) -> Result<Arc<dyn ConvLayer>> {
    let source = ConvSource::new(settings, weights, bias, affine)?;
    match source.rank {
        5 => source.pack::<Dim3>(transposition, isa),
        _ => source.pack::<Dim2>(transposition, isa),
    }
}

pub(super) fn configure_window<'a, R: SpatialRank, D: Direction, Q>(
    builder: ConvBuilder<'a, R, D, Q>,
    window: &SpatialWindow,
    groups: usize,
) -> ConvBuilder<'a, R, D, Q> {
    builder
        .stride(R::to_per_axis(window.strides))
        .dilation(R::to_per_axis(window.dilations))
        .padding(window.to_padding::<R>())
        .groups(groups)
        .cold_weights(true)
}

/// A convolution's validated settings and parameters.
pub(super) struct ConvSource<'a> {
    pub weights: &'a [f32],
    /// The two channel axes are its `batch` and `channels`.
    pub weight_shape: Dims<usize>,
    pub rank: usize,
    pub window: SpatialWindow,
    pub groups: usize,
    pub bias: Option<&'a [f32]>,
    pub affine: Option<&'a Affine>,
}

impl<'a> ConvSource<'a> {
    pub fn new(
        settings: &Convolution,
        weights: &'a Tensor,
        bias: Option<&'a Tensor>,
        affine: Option<&'a Affine>,
    ) -> Result<Self> {
        let rank = weights.shape().len();
        if !(3..=5).contains(&rank) {
            return Err(Error::shape(
                "weights",
                "3 to 5 axes",
                format_args!("{:?}", weights.shape()),
            ));
        }
        Ok(Self {
            weights: weights.as_slice()?,
            weight_shape: to_dims(weights.shape()),
            rank,
            window: SpatialWindow::new(&settings.window, rank - 2)?,
            groups: settings.groups,
            bias: bias.map(Tensor::as_slice).transpose()?,
            affine,
        })
    }

    fn pack<R: SpatialRank>(
        mut self,
        transposition: Option<(&Transposition, &[usize])>,
        isa: Isa,
    ) -> Result<Arc<dyn ConvLayer>> {
        let Some((transposition, input_shape)) = transposition else {
            return self.build::<R, Forward>(|builder| builder.isa(isa));
        };
        let output_padding = self.resolve_transposed_padding(transposition, input_shape)?;
        self.build::<R, Transposed>(|builder| {
            builder.isa(isa).output_padding(R::to_per_axis(output_padding))
        })
    }

    /// Makes the padding explicit, and returns the output padding.
    fn resolve_transposed_padding(
        &mut self,
        settings: &Transposition,
        input_shape: &[usize],
    ) -> Result<[usize; 3]> {
        let (window, axis_count) = (&mut self.window, self.rank - 2);
        let mut output_padding =
            SpatialWindow::expand_list("output_padding", &settings.output_padding, axis_count, 0)?;
        let same_padding = window.same_padding.take();
        if same_padding.is_none() && settings.output_shape.is_empty() {
            return Ok(output_padding);
        }
        if input_shape.len() != self.rank {
            return Err(Error::shape(
                "input",
                format_args!("{} axes", self.rank),
                format_args!("{input_shape:?}"),
            ));
        }
        let listed_size =
            &settings.output_shape[settings.output_shape.len().saturating_sub(axis_count)..];
        let sizes = SpatialWindow::expand_list("output_shape", listed_size, axis_count, 1)?;
        let (input, kernel) = (to_dims(input_shape).spatial(), self.weight_shape.spatial());
        for axis in 0..3 {
            let stride = window.strides[axis];
            let size = if listed_size.is_empty() {
                input[axis].saturating_mul(stride)
            } else {
                sizes[axis]
            };
            let extents = [(input[axis], stride), (kernel[axis], window.dilations[axis])]
                .map(|(len, step)| len.saturating_sub(1).saturating_mul(step));
            let unpadded_size =
                extents.into_iter().chain([output_padding[axis]]).fold(1, usize::saturating_add);
            let total = unpadded_size.saturating_sub(size);
            output_padding[axis] += size.saturating_sub(unpadded_size);
            let before =
                if same_padding == Some(Padding::Same) { total / 2 } else { total.div_ceil(2) };
            (window.padding[0][axis], window.padding[1][axis]) = (before, total - before);
        }
        Ok(output_padding)
    }

    fn build<R: SpatialRank, D: Direction>(
        &self,
        configure: impl for<'b> FnOnce(ConvBuilder<'b, R, D>) -> ConvBuilder<'b, R, D>,
    ) -> Result<Arc<dyn ConvLayer>> {
        let Self { weights, weight_shape: shape, rank, ref window, groups, bias, affine } = *self;
        let (zeros, ones) = affine.map_or_else(Default::default, |affine| {
            (vec![0.0; affine.scale.len()], vec![1.0; affine.scale.len()])
        });
        let shape = R::to_weight_shape([shape.batch, shape.channels], shape.spatial());
        let builder = configure_window(Conv::<R, D>::builder(weights, shape), window, groups);
        let builder = if let Some(bias) = bias { builder.bias(bias) } else { builder };
        let builder = match affine {
            Some(Affine { scale, shift }) => builder.batch_norm(BatchNorm {
                scale,
                bias: shift,
                mean: &zeros,
                variance: &ones,
                epsilon: 0.0,
            }),
            None => builder,
        };
        let layer = configure(builder).build()?;
        Ok(Arc::new(PackedConv { layer, rank, weight_count: weights.len() }))
    }
}

impl<R: SpatialRank, D: Direction> ConvLayer for PackedConv<R, D> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn packed_bytes(&self) -> usize {
        self.layer.packed_bytes()
    }

    fn plan_call(self: Arc<Self>, input: Dims<usize>, layout: Layout) -> Result<ConvCall> {
        let input = R::Shape::from_dims(input);
        let output = self.layer.output_shape(input)?;
        let kernel = Kernel::layer(ConvKernel { packed: self, input, output, layout });
        Ok(ConvCall { kernel, output: output.to_dims() })
    }
}

impl<R: SpatialRank, D: Direction> LayerKernel for ConvKernel<R, D> {
    fn name(&self) -> &'static str {
        if D::IS_TRANSPOSED { "ConvTranspose" } else { "Conv" }
    }

    fn channel_count(&self) -> usize {
        self.output.to_dims().channels
    }

    fn count_operations(&self) -> u64 {
        let pixels = if D::IS_TRANSPOSED { self.input } else { self.output }.to_dims();
        ((pixels.batch * pixels.pixel_count()) as u64)
            .saturating_mul(2 * self.packed.weight_count as u64)
    }

    fn describe_algorithm(&self) -> Option<String> {
        let size = R::to_size(self.input.to_dims().spatial());
        Some(self.packed.layer.algorithm(size).ok()?.to_string())
    }

    fn compile(
        &self,
        activation: Activation,
        residual: Option<Residual<usize>>,
    ) -> Result<Function> {
        let Self { input, output, layout, .. } = *self;
        let layer = self.packed.layer.with_activation(activation)?;
        Ok(Box::new(move |operands| {
            let (x, y) = (operands.input_images(0, input, layout), operands.output_images(output));
            let Some(residual) = residual else { return layer.forward_into(x, y) };
            let residual = residual.map(|index| operands.input_images(index, output, Layout::Nhwc));
            layer.forward_residual_into(x, residual, y)
        }))
    }
}
