//! Convolutions and matrix products of 8-bit tensors.

use super::convolution::{ConvCall, configure_window};
use super::window::{SpatialRank, SpatialWindow, to_dims};
use crate::graph::{Affine, Node, Op, QuantizedProduct};
use crate::program::{Function, Kernel, LayerKernel, Operands};
use crate::tensor::{DataType, Tensor};
use conv::kind::{Dim2, Direction, Forward, Transposed};
use conv::{QuantizedConv, QuantizedConvBuilder};
use gemm_pack::{Isa, QuantizedB, QuantizedGemm};
use im2col::{BatchShape, Dims, Layout, Shape};
use std::sync::Arc;
use tilework_core::quantized::{ByteQuantization, ElementFormat};
use tilework_core::{Activation, AsF32, AsI32, Error, Format, QuantizedWeights, Residual, Result};

/// A packed [`QuantizedProduct`]. Its steps read the input, any residual, and then the input's scale and
/// zero point.
#[derive(Clone, Debug)]
pub(crate) struct QuantizedLayer {
    weights: Weights,
    activation: Activation,
    output_format: ElementFormat,
    /// The rank of the weights.
    pub rank: usize,
    weight_count: usize,
}

#[derive(Clone, Debug)]
enum Weights {
    Conv(QuantizedConv<Dim2, Forward>),
    ConvTranspose(QuantizedConv<Dim2, Transposed>),
    Matrix(Arc<QuantizedB>),
}

/// The scales and biases of a layer, with its node's affine function folded in.
struct FoldedChannels<'a> {
    scales: Vec<f32>,
    bias: Option<&'a [i32]>,
    real_bias: Option<Vec<f32>>,
}

/// The format of elements of `data_type` with these parameters. An omitted zero point is 0.
pub(crate) fn describe_format(
    data_type: DataType,
    scale: f32,
    zero_point: Option<u8>,
) -> ByteQuantization {
    let sign_bit = if data_type == DataType::I8 { 0x80 } else { 0 };
    ByteQuantization { scale, zero_level: zero_point.unwrap_or(0) ^ sign_bit, sign_bit }
}

/// The format of `data_type` whose scale and zero point are the step's inputs from `index` on.
pub(crate) fn read_format(
    operands: &Operands<'_>,
    data_type: DataType,
    index: usize,
) -> ByteQuantization {
    describe_format(data_type, operands.input(index)[0], Some(operands.input(index + 1)[0]))
}

/// The only element of an optional parameter.
fn read_scalar<T: bytemuck::Pod>(
    argument: &'static str,
    tensor: Option<&Tensor>,
) -> Result<Option<T>> {
    let read = |tensor: &Tensor| {
        bytemuck::try_pod_read_unaligned(tensor.as_bytes()).map_err(|_| {
            Error::shape(argument, "one element", format_args!("{:?}", tensor.shape()))
        })
    };
    tensor.map(read).transpose()
}

impl<'a> FoldedChannels<'a> {
    fn new(
        scales: Option<&Tensor>,
        bias: Option<&'a Tensor>,
        affine: Option<&Affine>,
    ) -> Result<Self> {
        let scales = scales.map_or(Ok(&[1.0][..]), Tensor::as_slice)?.to_vec();
        let real_bias = bias.and_then(|bias| bias.as_slice().ok()).map(<[f32]>::to_vec);
        let mut channels =
            Self { scales, bias: bias.and_then(|bias| bias.as_slice().ok()), real_bias };
        if let Some(affine) = affine {
            let len = affine.scale.len();
            let expand = |values: &[f32]| values.iter().copied().cycle().take(len).collect();
            let shift = expand(channels.real_bias.as_deref().unwrap_or(&[0.0]));
            let Affine { scale, shift } =
                Affine { scale: expand(&channels.scales), shift }.then(affine);
            (channels.scales, channels.real_bias) = (scale, Some(shift));
        }
        Ok(channels)
    }
}

impl QuantizedLayer {
    /// Packs `node`, whose inputs from the weights on `parameters` holds by index.
    pub(super) fn pack(
        node: &Node,
        product: &QuantizedProduct,
        parameters: &[Option<Arc<Tensor>>],
        isa: Isa,
    ) -> Result<Self> {
        let get = |index: usize| parameters.get(index).and_then(Option::as_deref);
        let tensor = get(QuantizedProduct::WEIGHTS).expect("weights are a required input");
        let (scales, bias) = (get(QuantizedProduct::WEIGHT_SCALES), get(QuantizedProduct::BIAS));
        let channels = FoldedChannels::new(scales, bias, node.affine.as_deref())?;
        let values = tensor.as_bytes();
        let zero_points =
            get(QuantizedProduct::WEIGHT_ZERO_POINTS).map_or(&[0][..], Tensor::as_bytes);
        let weights = match tensor.data_type() {
            DataType::U8 => {
                QuantizedWeights::with_zero_points(values, &channels.scales, zero_points)
            }
            _ => {
                let [values, zero_points] =
                    [values, zero_points].map(bytemuck::cast_slice::<u8, i8>);
                QuantizedWeights::with_zero_points(values, &channels.scales, zero_points)
            }
        };
        let output_format = match node.output_types[0] {
            DataType::I32 => ElementFormat::I32,
            DataType::F32 => ElementFormat::F32,
            data_type => describe_format(
                data_type,
                read_scalar("y_scale", get(QuantizedProduct::OUTPUT_SCALE))?.unwrap_or(1.0),
                read_scalar("y_zero_point", get(QuantizedProduct::OUTPUT_ZERO_POINT))?,
            )
            .describe("y_scale")?,
        };
        Ok(Self {
            weights: Weights::pack(&product.op, weights, tensor.shape(), &channels, isa)?,
            activation: product.activation.clone(),
            output_format,
            rank: tensor.shape().len(),
            weight_count: values.len(),
        })
    }

    pub fn packed_bytes(&self) -> usize {
        match &self.weights {
            Weights::Conv(layer) => layer.packed_bytes(),
            Weights::ConvTranspose(layer) => layer.packed_bytes(),
            Weights::Matrix(matrix) => matrix.bytes(),
        }
    }

    /// `[inputs, outputs]`, if it is a matrix product.
    pub fn matrix_shape(&self) -> Option<[usize; 2]> {
        match &self.weights {
            Weights::Matrix(matrix) => Some(matrix.shape()),
            _ => None,
        }
    }

    /// Plans a call on an `input` of this shape, `layout` and type. A matrix's rows are its pixels.
    pub fn plan_call(
        &self,
        input: Dims<usize>,
        layout: Layout,
        data_type: DataType,
    ) -> Result<ConvCall> {
        let input = Shape::from_dims(input);
        let output = match &self.weights {
            Weights::Conv(layer) => layer.output_shape(input)?,
            Weights::ConvTranspose(layer) => layer.output_shape(input)?,
            Weights::Matrix(matrix) => Shape { channels: matrix.shape()[1], ..input },
        };
        let call = Call { layer: self.clone(), input, layout, data_type, output, residual: None };
        Ok(ConvCall { kernel: Kernel::layer(call), output: output.to_dims() })
    }
}

impl Weights {
    fn pack(
        op: &Op,
        weights: QuantizedWeights<'_>,
        shape: &[usize],
        channels: &FoldedChannels<'_>,
        isa: Isa,
    ) -> Result<Self> {
        let (Op::Conv(settings) | Op::ConvTranspose(settings, _)) = op else {
            let is_transposed = matches!(op, Op::Gemm { transpose_b: true, .. });
            let shape = if is_transposed { [shape[1], shape[0]] } else { [shape[0], shape[1]] };
            let matrix = QuantizedB::new(weights, shape, is_transposed, isa)?;
            let matrix = channels.bias.into_iter().try_fold(matrix, QuantizedB::with_bias)?;
            let real_bias = channels.real_bias.as_deref().into_iter();
            return Ok(Self::Matrix(Arc::new(
                { real_bias }.try_fold(matrix, QuantizedB::with_real_bias)?,
            )));
        };
        if !(3..=4).contains(&shape.len()) {
            return Err(Error::shape("weights", "3 or 4 axes", format_args!("{shape:?}")));
        }
        let (dims, axis_count) = (to_dims(shape), shape.len() - 2);
        let shape = Dim2::to_weight_shape([dims.batch, dims.channels], dims.spatial());
        let window = SpatialWindow::new(&settings.window, axis_count)?;
        fn build<'a, D: Direction>(
            builder: QuantizedConvBuilder<'a, Dim2, D>,
            channels: &'a FoldedChannels<'_>,
        ) -> Result<QuantizedConv<Dim2, D>> {
            let builder =
                channels.bias.into_iter().fold(builder, |builder, bias| builder.bias(bias));
            channels.real_bias.iter().fold(builder, |builder, bias| builder.real_bias(bias)).build()
        }
        let Op::ConvTranspose(_, transposition) = op else {
            let builder = QuantizedConv::builder(weights, shape).isa(isa);
            return build(configure_window(builder, &window, settings.groups), channels)
                .map(Self::Conv);
        };
        let output_padding = SpatialWindow::expand_list(
            "output_padding",
            &transposition.output_padding,
            axis_count,
            0,
        )?;
        let builder = QuantizedConv::<Dim2, Transposed>::builder(weights, shape)
            .isa(isa)
            .output_padding(Dim2::to_per_axis(output_padding));
        build(configure_window(builder, &window, settings.groups), channels)
            .map(Self::ConvTranspose)
    }
}

/// A layer on one input shape.
#[derive(Clone)]
struct Call {
    layer: QuantizedLayer,
    input: Shape,
    layout: Layout,
    data_type: DataType,
    output: Shape,
    residual: Option<Residual<usize>>,
}

impl Call {
    fn run<F: Format>(&self, operands: &Operands<'_>, format: F) -> Result<()> {
        let Self { input, layout, output, residual, .. } = *self;
        let scale_index = 1 + residual.and_then(Residual::tensor).iter().len();
        let input_format = read_format(operands, self.data_type, scale_index);
        macro_rules! convolve {
            ($layer:expr) => {{
                let (x, y) =
                    (operands.input_images(0, input, layout), operands.output_images(output));
                let Some(residual) = residual else {
                    return $layer.forward_into(x, input_format, y, format);
                };
                let residual = residual.map(|i| operands.input_images(i, output, Layout::Nhwc));
                $layer.forward_residual_into(x, input_format, residual, format, y, format)
            }};
        }
        match &self.layer.weights {
            Weights::Conv(layer) => convolve!(layer),
            Weights::ConvTranspose(layer) => convolve!(layer),
            Weights::Matrix(b) => {
                let [a_shape, c_shape] = b.shape().map(|len| [input.width, len]);
                let (a, c) = (operands.input_matrix(0, a_shape), operands.output_matrix(c_shape));
                let gemm = QuantizedGemm::new().activation(&self.layer.activation);
                let Some(residual) = residual else {
                    return gemm.run(a, input_format, b, c, format);
                };
                let residual = residual.map(|index| operands.input_matrix(index, c_shape));
                gemm.run_with_residual(a, input_format, b, residual, format, c, format)
            }
        }
    }
}

impl LayerKernel for Call {
    fn name(&self) -> &'static str {
        match self.layer.weights {
            Weights::Conv(_) => "QuantizedConv",
            Weights::ConvTranspose(_) => "QuantizedConvTranspose",
            Weights::Matrix(_) => "QuantizedLinear",
        }
    }

    fn channel_count(&self) -> usize {
        self.output.channels
    }

    fn count_operations(&self) -> u64 {
        let is_transposed = matches!(self.layer.weights, Weights::ConvTranspose(_));
        let pixels = if is_transposed { self.input } else { self.output }.to_dims();
        ((pixels.batch * pixels.pixel_count()) as u64)
            .saturating_mul(2 * self.layer.weight_count as u64)
    }

    fn describe_algorithm(&self) -> Option<String> {
        let size = [self.input.height, self.input.width];
        let algorithm = match &self.layer.weights {
            Weights::Conv(layer) => layer.algorithm(size),
            Weights::ConvTranspose(layer) => layer.algorithm(size),
            Weights::Matrix(_) => return None,
        };
        Some(algorithm.ok()?.to_string())
    }

    fn compile(
        &self,
        activation: Activation,
        residual: Option<Residual<usize>>,
    ) -> Result<Function> {
        let mut call = Self { residual, ..self.clone() };
        // Plans fuse activations only into f32 outputs, which have none of their own.
        if activation != Activation::Identity {
            call.layer.activation = activation;
        }
        let activation = call.layer.activation.clone();
        match &mut call.layer.weights {
            Weights::Conv(layer) => *layer = layer.with_activation(activation)?,
            Weights::ConvTranspose(layer) => *layer = layer.with_activation(activation)?,
            Weights::Matrix(_) => {}
        }
        Ok(Box::new(move |operands| match call.layer.output_format {
            ElementFormat::I32 => call.run(operands, AsI32),
            ElementFormat::F32 => call.run(operands, AsF32),
            ElementFormat::Bytes(format) => call.run(operands, format),
        }))
    }
}
