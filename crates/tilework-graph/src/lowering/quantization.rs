//! Conversions between real and 8-bit tensors, and the operators that stay in 8 bits.

use super::emit::Lowering;
use super::pooling::Statistic;
use super::view::{View, replace_len, resolve_axis};
use crate::graph::{Op, Requantized};
use crate::layers::{describe_format, read_format};
use crate::program::{Access, Kernel};
use crate::tensor::DataType::{self, F32, I8, I32, U8};
use crate::tensor::Tensor;
use im2col::{Layout, Shape};
use tilework_core::memory::try_collect;
use tilework_core::quantized::ByteQuantization;
use tilework_core::{Activation, Error, QuantizedFormat, Result};
use tilework_ops::{Binary, LookupTable, Quantizer, Unary};

/// The `[scale, zero point]` inputs of an operator. An omitted scale is 1, and a zero point 0.
pub(super) type Parameters = [Option<View>; 2];

/// How the elements of [`Parameters`] that have several correspond to those of a tensor.
#[derive(Clone, Copy, Default)]
pub(super) struct Granularity {
    pub axis: i64,
    /// If it is not 0, the parameters have the tensor's rank, and an element for each block along `axis`.
    pub block_size: usize,
}

/// The `[input, output]` formats of an operator on 8-bit tensors, or `None` for f32.
pub(super) type Formats = Option<[ByteQuantization; 2]>;

/// The type of the output.
pub(super) fn get_output_type(formats: Formats) -> DataType {
    formats.map_or(F32, |[_, output]| get_data_type(output))
}

/// The type of the elements of `format`.
fn get_data_type(format: ByteQuantization) -> DataType {
    if format.sign_bit == 0 { U8 } else { I8 }
}

/// `formats`, or if `x` is 8-bit without them, those in which its elements are their own values.
pub(super) fn select_formats(x: &View, formats: Formats) -> Formats {
    formats.or(x.data_type.is_quantized().then(|| [describe_format(x.data_type, 1.0, None); 2]))
}

impl Lowering {
    pub(super) fn quantize(
        &mut self,
        x: View,
        parameters: Parameters,
        granularity: Granularity,
        data_type: DataType,
    ) -> Result<View> {
        let x = self.cast(x, F32)?;
        if self.is_per_tensor(parameters) {
            let kernel = Kernel::other("Quantize", move |operands| {
                let format = read_format(operands, data_type, 1);
                Quantizer::new().quantize(operands.input(0), operands.output(0), format)
            });
            return self.emit_conversion(kernel, x, parameters, data_type);
        }
        let [scale, zero_point] = self.broadcast_parameters(&x, parameters, granularity)?;
        let y = scale.map_or(Ok(x), |scale| self.binary(Binary::Div, x, scale))?;
        let y = self.unary(Unary::Round, y)?;
        let y = zero_point.map_or(Ok(y), |zero_point| self.binary(Binary::Add, y, zero_point))?;
        let min = if data_type == I8 { -128.0 } else { 0.0 };
        let y = self.activation(&Activation::Clamp { min, max: min + 255.0 }, y)?;
        self.cast(y, data_type)
    }

    pub(super) fn dequantize(
        &mut self,
        x: View,
        parameters: Parameters,
        granularity: Granularity,
    ) -> Result<View> {
        let data_type = x.data_type;
        if data_type != I32 && self.is_per_tensor(parameters) {
            let kernel = Kernel::other("Dequantize", move |operands| {
                let format = read_format(operands, data_type, 1);
                Quantizer::new().dequantize(operands.input(0), format, operands.output(0))
            });
            return self.emit_conversion(kernel, x, parameters, F32);
        }
        let [scale, zero_point] = self.broadcast_parameters(&x, parameters, granularity)?;
        let y = self.cast(x, F32)?;
        let y = zero_point.map_or(Ok(y), |zero_point| self.binary(Binary::Sub, y, zero_point))?;
        self.scale_and_shift(y, scale, None)
    }

    /// The elements, the scale and the zero point.
    pub(super) fn quantize_dynamic(&mut self, x: View) -> Result<Vec<View>> {
        let kernel = Kernel::other("DynamicQuantize", |operands| {
            let format =
                Quantizer::new().quantize_dynamic::<u8>(operands.input(0), operands.output(0))?;
            (operands.output(1)[0], operands.output(2)[0]) = (format.scale, format.zero_point);
            Ok(())
        });
        let outputs = vec![
            self.declare_output(U8, &x.shape, x.order())?,
            self.declare_output(F32, &[], &[])?,
            self.declare_output(U8, &[], &[])?,
        ];
        self.emit_step(kernel, vec![x.access()], &outputs, None).map(|()| outputs)
    }

    /// Entry `i` of `entries` is the output for the input with the bits `i`.
    pub(super) fn look_up(
        &mut self,
        x: View,
        entries: [u8; 256],
        data_type: DataType,
    ) -> Result<View> {
        if data_type == x.data_type && entries.into_iter().eq(0..=u8::MAX) {
            return Ok(x);
        }
        let table = LookupTable::<u8>::from_entries(entries);
        let kernel = Kernel::other("Lookup", move |operands| {
            table.forward_into(operands.input(0), operands.output(0))
        });
        let output = self.declare_output(data_type, &x.shape, x.order())?;
        self.emit(kernel, &[x], output)
    }

    /// `lower_op` lowers `settings.op` on other inputs.
    pub(super) fn lower_requantized(
        &mut self,
        settings: &Requantized,
        inputs: &[Option<View>],
        lower_op: impl Fn(&mut Self, &[Option<View>]) -> Result<View>,
    ) -> Result<View> {
        let &Requantized { ref op, ref input_formats, ref activation, output_format } = settings;
        let (x, formats) =
            (inputs[0].expect("input 0 is required"), [input_formats[0], output_format]);
        let mut inputs = inputs.to_vec();
        match *op {
            Op::MaxPool { ref pooling, .. } => {
                return self.lower_pooling(x, pooling, Statistic::Maximum, Some(formats));
            }
            Op::AveragePool { ref pooling, count_include_pad } => {
                return self.lower_pooling(
                    x,
                    pooling,
                    Statistic::Average { count_include_pad },
                    Some(formats),
                );
            }
            Op::Resize(ref settings) => {
                let parameters = [1, 2, 3].map(|index| inputs.get(index).copied().flatten());
                return self.resize(x, parameters, settings, Some(formats));
            }
            Op::Binary(_) => {
                let y = inputs[1].expect("input 1 is required");
                if x.shape == y.shape {
                    return self.add_quantized([x, y], settings);
                }
            }
            // The others move elements, so they commute with a change of format.
            _ => {
                for (input, &format) in inputs.iter_mut().zip(input_formats) {
                    *input =
                        input.map(|x| self.requantize(x, [format, output_format])).transpose()?;
                }
                return lower_op(self, &inputs);
            }
        }
        for (input, &format) in inputs.iter_mut().flatten().zip(input_formats) {
            let parameters = self.declare_format(format)?;
            *input = self.dequantize(*input, parameters, Granularity::default())?;
        }
        let y = lower_op(self, &inputs)?;
        let (y, parameters) =
            (self.activation(activation, y)?, self.declare_format(output_format)?);
        self.quantize(y, parameters, Granularity::default(), get_data_type(output_format))
    }

    fn add_quantized(&mut self, inputs: [View; 2], settings: &Requantized) -> Result<View> {
        let Requantized { input_formats, activation, output_format, .. } = settings.clone();
        let (shape, order) = self.plan_broadcast(&inputs)?;
        let inputs = [self.reorder(inputs[0], &order)?, self.reorder(inputs[1], &order)?];
        let kernel = Kernel::other("QuantizedAdd", move |operands| {
            let [a, b] = [0, 1].map(|index| (operands.input(index), input_formats[index]));
            Quantizer::new().add(a, b, &activation, operands.output(0), output_format)
        });
        let output = self.declare_output(get_data_type(output_format), &shape, &order)?;
        self.emit(kernel, &inputs, output)
    }

    /// Its output may be a range of the innermost axis of a concatenation.
    fn requantize(&mut self, x: View, [from, to]: [ByteQuantization; 2]) -> Result<View> {
        if from == to {
            return Ok(x);
        }
        let channels = x.memory_shape().last().map_or(1, |&len| len.max(1));
        let shape = Shape { batch: 1, height: 1, width: x.len() / channels, channels };
        let kernel = Kernel::other("Requantize", move |operands| {
            let input = operands.input_images(0, shape, Layout::Nhwc);
            Quantizer::new().requantize(input, from, operands.output_images(shape), to)
        });
        let output = self.declare_output(get_data_type(to), &x.shape, x.order())?;
        let input = Access { tensor: x.tensor, row_len: Some(channels) };
        self.emit_step(kernel, vec![input], &[output], Some(channels)).map(|()| output)
    }

    fn declare_format(&mut self, format: ByteQuantization) -> Result<Parameters> {
        let zero_point = self.declare_scalar(format.zero_level ^ format.sign_bit)?;
        Ok([Some(self.declare_scalar(format.scale)?), Some(zero_point)])
    }

    /// Whether the 8-bit kernels accept `parameters`.
    fn is_per_tensor(&self, parameters: Parameters) -> bool {
        let scale = parameters[0].and_then(|scale| self.find_scalar(&scale)).unwrap_or(1.0);
        parameters.iter().flatten().all(|view| view.len() == 1)
            && describe_format(U8, scale, None).describe_bytes("scale").is_ok()
    }

    /// The inputs that [`read_format`] reads.
    pub(super) fn declare_format_inputs(
        &mut self,
        [scale, zero_point]: Parameters,
    ) -> Result<[Access; 2]> {
        let scale = scale.map_or_else(|| self.declare_scalar(1.0_f32), Ok)?;
        let zero_point = zero_point.map_or_else(|| self.declare_scalar(0_u8), Ok)?;
        match [("x_scale", scale), ("x_zero_point", zero_point)]
            .iter()
            .find(|(_, view)| view.len() != 1)
        {
            Some((argument, view)) => Err(Error::shape(argument, "one element", view.shape)),
            None => Ok([scale.access(), zero_point.access()]),
        }
    }

    fn emit_conversion(
        &mut self,
        kernel: Kernel,
        x: View,
        parameters: Parameters,
        data_type: DataType,
    ) -> Result<View> {
        let [scale, zero_point] = self.declare_format_inputs(parameters)?;
        let output = self.declare_output(data_type, &x.shape, x.order())?;
        self.emit_step(kernel, vec![x.access(), scale, zero_point], &[output], None)
            .map(|()| output)
    }

    /// `parameters` as f32 tensors that broadcast to the shape of `x`.
    fn broadcast_parameters(
        &mut self,
        x: &View,
        [scale, zero_point]: Parameters,
        granularity: Granularity,
    ) -> Result<Parameters> {
        let mut broadcast = |argument, parameter: Option<View>| {
            parameter
                .map(|view| self.broadcast_parameter(argument, x, view, granularity))
                .transpose()
        };
        Ok([broadcast("scale", scale)?, broadcast("zero_point", zero_point)?])
    }

    fn broadcast_parameter(
        &mut self,
        argument: &'static str,
        x: &View,
        parameter: View,
        Granularity { axis, block_size }: Granularity,
    ) -> Result<View> {
        let parameter = self.cast(parameter, F32)?;
        if parameter.len() == 1 {
            return self.reshape(parameter, &[]);
        }
        let axis = resolve_axis(axis, x.rank())?;
        let len = x.shape[axis];
        let expected = match block_size {
            0 => vec![len],
            _ => replace_len(&x.shape, axis, len.div_ceil(block_size)),
        };
        if parameter.shape[..] != expected {
            let expected = format_args!("{expected:?}, for axis {axis} of the shape {}", x.shape);
            return Err(Error::shape(argument, expected, parameter.shape));
        }
        if block_size == 0 {
            return self.reshape(parameter, &replace_len(&vec![1; x.rank()], axis, len));
        }
        let blocks = try_collect(argument, (0..len).map(|index| (index / block_size) as i64))?;
        let blocks = self.declare_constant(Tensor::vector(blocks))?;
        self.gather(parameter, blocks, axis)
    }
}
