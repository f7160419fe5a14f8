//! The `com.microsoft` operators that ONNX Runtime's quantiser writes in its QOperator format.
//!
//! Each becomes a standard operator between `DequantizeLinear` and `QuantizeLinear`, which the graph's
//! rewrites keep in 8 bits.

use super::translate_operator;
use crate::translation::Node;
use tilework_graph::{Binary, Op, Value};

/// The node's outputs, if it is one of these operators.
pub(super) fn expand_quantized_operator(node: &mut Node<'_>) -> Option<Vec<Value>> {
    // A tensor's index is followed by those of its scale and its zero point.
    let (op_type, tensor_indices, output_scale_index) =
        match node.op_type.strip_prefix("com.microsoft.")? {
            "QGemm" => return Some(vec![expand_gemm(node)]),
            "QLinearAdd" => ("Add", vec![0, 3], 6),
            "QLinearMul" => ("Mul", vec![0, 3], 6),
            "QLinearConcat" => ("Concat", (2..node.inputs.len().max(3)).step_by(3).collect(), 0),
            "QLinearAveragePool" => ("AveragePool", vec![0], 3),
            "QLinearGlobalAveragePool" => ("GlobalAveragePool", vec![0], 3),
            "QLinearLeakyRelu" => ("LeakyRelu", vec![0], 3),
            "QLinearSigmoid" => ("Sigmoid", vec![0], 3),
            "QLinearSoftmax" => ("Softmax", vec![0], 3),
            _ => return None,
        };
    if node.take("channels_last") {
        node.report_unsupported("channels_last = 1");
    }
    let inputs = tensor_indices.iter().map(|&index| Some(dequantize(node, index, 0))).collect();
    let (opset, attributes) =
        (node.take_or("opset", node.opset), std::mem::take(&mut node.attributes));
    let mut real_node = Node {
        emitter: node.emitter,
        op_type,
        opset,
        inputs,
        output_count: 1,
        attributes,
        ..*node
    };
    let real = translate_operator(&mut real_node).map(|outputs| outputs[0]);
    node.attributes = real_node.attributes;
    Some(vec![quantize(node, real?, output_scale_index, tensor_indices[0])])
}

/// `alpha · a_scale · b_scale · (a · b + bias)`, which stays f32 if it has no output scale.
fn expand_gemm(node: &mut Node<'_>) -> Value {
    let (alpha, transpose_b) = (node.take_or("alpha", 1.0), node.take("transB"));
    let op = Op::Gemm { alpha, beta: alpha, transpose_a: node.take("transA"), transpose_b };
    let mut inputs = vec![dequantize(node, 0, 0), dequantize(node, 3, i64::from(!transpose_b))];
    if let Some(bias) = node.get_optional_input(6) {
        let scales = [node.get_input(1), node.get_input(4)];
        let scale = node.apply(Op::Binary(Binary::Mul), &scales);
        inputs.push(node.apply(Op::DequantizeLinear { axis: -1, block_size: 0 }, &[bias, scale]));
    }
    let real = node.apply(op, &inputs);
    if node.get_optional_input(7).is_some() { quantize(node, real, 7, 0) } else { real }
}

/// The real values of input `index`, whose scales are along `axis` if it has several.
fn dequantize(node: &mut Node<'_>, index: usize, axis: i64) -> Value {
    let inputs = [0, 1, 2].map(|offset| node.get_optional_input(index + offset));
    node.add_node(Op::DequantizeLinear { axis, block_size: 0 }, &inputs, 1)[0]
}

/// Quantises `real` to the type of input `type_index`, with the parameters from `scale_index` on.
fn quantize(node: &mut Node<'_>, real: Value, scale_index: usize, type_index: usize) -> Value {
    let (scale, zero_point) =
        (node.get_optional_input(scale_index), node.get_optional_input(scale_index + 1));
    let like = zero_point.unwrap_or_else(|| node.get_input(type_index));
    let op = Op::QuantizeLinear { axis: 0, block_size: 0, data_type: node.emitter.data_type(like) };
    node.add_node(op, &[Some(real), scale, zero_point], 1)[0]
}
