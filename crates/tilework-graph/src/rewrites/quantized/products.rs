//! Recognises convolutions and matrix products of 8-bit tensors.

use crate::graph::{Affine, Node, Op, Operation, QuantizedProduct, Value};
use crate::layers::{find_output_axis, needs_input_shape};
use crate::rewrites::matcher::{Matcher, is_close};
use crate::rewrites::packing::find_packable_weights;
use crate::tensor::DataType;
use tilework_ops::Binary;

/// A larger i32 bias could overflow the sums, so it is added as a real value instead.
const MAX_INTEGER_BIAS: u32 = 1 << 30;

/// A layer whose input and constant weights are both dequantised. Its output stays f32.
pub(in crate::rewrites) fn recognize_product(matcher: &Matcher<'_>, value: Value) -> Option<Node> {
    let (node, op) = (matcher.node(value), matcher.op(value).filter(|op| !needs_input_shape(op))?);
    let (x, weights) = (node.input(0)?, matcher.node(node.input(1)?));
    let (_, input_format) = matcher.match_dequantize(x)?;
    let &Op::DequantizeLinear { axis, block_size: 0 } = weights.op()? else { return None };
    let tensor = matcher.constant(weights.input(0)?).filter(|w| w.data_type().is_quantized())?;
    let (shape, output_axis) = (tensor.shape(), find_output_axis(op, tensor.shape())?);
    let is_output_axis =
        [axis, axis.saturating_add(shape.len() as i64)].contains(&(output_axis as i64));
    let channel_count = match op {
        Op::ConvTranspose(settings, _) => shape[output_axis].checked_mul(settings.groups)?,
        _ => shape[output_axis],
    };
    for parameter in [1, 2].into_iter().filter_map(|index| weights.input(index)) {
        match matcher.constant(parameter)?.shape() {
            [] | [1] => {}
            &[len] if is_output_axis && [shape[output_axis], channel_count] == [len; 2] => {}
            _ => return None,
        }
    }
    let bias = match node.input(2) {
        Some(bias) => {
            let scales = matcher.constant(weights.input(1)?)?.as_slice().ok()?;
            Some(select_bias(matcher, bias, input_format.scale, scales, channel_count)?)
        }
        None => None,
    };
    let list_inputs = |node: &Node| [0, 1, 2].map(|index| node.input(index));
    let inputs = [list_inputs(matcher.node(x)), list_inputs(weights), [None, None, bias]].concat();
    Some(matcher.create_node(value, QuantizedProduct::create_operation(op.clone()), &inputs))
}

/// The integers that `bias` dequantises, if they are in the units of the sums, or else `bias` itself. It
/// is `None` unless `bias` will be a constant with an element for each channel.
fn select_bias(
    matcher: &Matcher<'_>,
    bias: Value,
    input_scale: f32,
    weight_scales: &[f32],
    channel_count: usize,
) -> Option<Value> {
    let node = matcher.node(bias);
    let is_dequantized = matches!(node.op(), Some(Op::DequantizeLinear { .. }));
    let source = if is_dequantized { node.input(0)? } else { bias };
    let tensor = matcher.constant(source)?;
    let are_constants =
        node.inputs.iter().flatten().all(|&input| matcher.constant(input).is_some());
    if !are_constants || tensor.shape() != [channel_count] {
        return None;
    }
    let read = |index| matcher.constant(node.input(index)?);
    let is_in_sum_units = || {
        let (values, scales) = (tensor.as_slice::<i32>().ok()?, read(1)?.as_slice::<f32>().ok()?);
        let pairs = scales.iter().cycle().zip(weight_scales.iter().cycle()).take(channel_count);
        Some(
            [1, channel_count].contains(&scales.len())
                && { pairs }
                    .all(|(&scale, weight_scale)| is_close(scale, input_scale * weight_scale))
                && values.iter().all(|value| value.unsigned_abs() <= MAX_INTEGER_BIAS)
                && read(2).is_none_or(|zero_points| zero_points.as_bytes().iter().all(|&b| b == 0)),
        )
    };
    Some(if is_in_sum_units() == Some(true) { source } else { bias })
}

/// A `QLinearConv` whose bias is over [`MAX_INTEGER_BIAS`], as that of a channel with tiny weights is.
pub(in crate::rewrites) fn convert_large_bias(matcher: &Matcher<'_>, value: Value) -> Option<Node> {
    let node = Some(matcher.node(value)).filter(|node| node.quantized_product().is_some())?;
    let read = |index| matcher.constant(node.input(index)?);
    let bias = read(QuantizedProduct::BIAS)?.as_slice::<i32>().ok()?;
    let input_scale = matcher.scalar(node.input(QuantizedProduct::INPUT_SCALE)?)?;
    let scales = read(QuantizedProduct::WEIGHT_SCALES)?.as_slice::<f32>().ok()?;
    if bias.iter().all(|value| value.unsigned_abs() <= MAX_INTEGER_BIAS)
        || ![1, bias.len()].contains(&scales.len())
    {
        return None;
    }
    let to_real = |(&value, scale): (&i32, &f32)| value as f32 * (input_scale * scale);
    let shift = bias.iter().zip(scales.iter().cycle()).map(to_real).collect();
    let mut node = node.clone();
    node.inputs[QuantizedProduct::BIAS] = None;
    node.affine = Some(Box::new(Affine { shift, ..Affine::identity(bias.len()) }));
    Some(node)
}

/// `Cast(sums) · (input_scale · weight_scales)`, which follows each layer of a dynamically quantised model.
pub(in crate::rewrites) fn absorb_scales(matcher: &Matcher<'_>, value: Value) -> Option<Node> {
    matcher.match_commutative(value, Binary::Mul, |floats, factor| {
        let [sums] = matcher.match_op(matcher.unshared(floats)?, &Op::Cast(DataType::F32))?;
        let layer = matcher
            .node(matcher.unshared(sums).filter(|&x| matcher.data_type(x) == DataType::I32)?);
        let product = layer.quantized_product()?;
        let weights =
            find_packable_weights(matcher.graph, layer)?[QuantizedProduct::WEIGHTS].take()?;
        matcher.match_commutative(factor, Binary::Mul, |input_scale, weight_scales| {
            let shape = matcher.constant(weight_scales)?.shape();
            let is_per_channel = !product.is_convolution() && shape == &weights.shape()[1..];
            let mut inputs = layer.inputs.clone();
            inputs[QuantizedProduct::INPUT_SCALE] = Some(input_scale);
            inputs[QuantizedProduct::WEIGHT_SCALES] = Some(weight_scales);
            (matcher.op(input_scale) == Some(&Op::DynamicQuantizeLinear)
                && (matches!(shape, [] | [1]) || is_per_channel))
                .then(|| Node { inputs, output_types: vec![DataType::F32], ..layer.clone() })
        })
    })
}

/// The quantisation of a layer's f32 output, with any activation between them.
pub(in crate::rewrites) fn absorb_quantization(
    matcher: &Matcher<'_>,
    value: Value,
) -> Option<Node> {
    let (x, activation) = matcher.skip_activation(matcher.match_quantize(value)?.0);
    let layer =
        matcher.node(matcher.unshared(x).filter(|&x| matcher.data_type(x) == DataType::F32)?);
    let product = QuantizedProduct { activation, ..layer.quantized_product()?.clone() };
    let (quantize, mut inputs) = (matcher.node(value), layer.inputs.clone());
    inputs[QuantizedProduct::OUTPUT_SCALE] = quantize.input(1);
    inputs[QuantizedProduct::OUTPUT_ZERO_POINT] = quantize.input(2);
    let operation = Operation::QuantizedProduct(Box::new(product));
    Some(Node { operation, inputs, output_types: quantize.output_types.clone(), ..layer.clone() })
}
