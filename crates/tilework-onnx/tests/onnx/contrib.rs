//! ONNX Runtime's quantised operators.

use crate::support::*;
use test_support::onnx::*;

const UINT8: i64 = 2;
const INT32: i64 = 6;

fn create_contrib_node(op_type: &str, inputs: &str, outputs: &str) -> Message {
    create_node(op_type, inputs, outputs).with(7, "com.microsoft")
}

fn create_integers(element_type: i64, values: &[i64], shape: &[i64]) -> Message {
    create_tensor(element_type, shape)
        .with(5, Vec::from_iter(values.iter().flat_map(|&value| encode_varint(value))))
}

#[test]
fn quantized_operators_compute_their_real_forms() {
    let nodes = [
        create_node("QuantizeLinear", "x half zero", "a"),
        // [1, 2] · [[1, −1], [6, 2]]ᵀ + [2, −4] is [1, 6].
        create_contrib_node("QGemm", "a half zero w scales zeros bias half zero", "b")
            .with_attribute("transB", 1),
        create_contrib_node("QLinearAdd", "a half zero b half zero one zero", "c"),
        create_contrib_node("QLinearMul", "a half zero c one zero one zero", "d"),
        create_contrib_node("QLinearSoftmax", "d one zero half zero", "e")
            .with_attribute("opset", 13),
        create_contrib_node("QLinearConcat", "half zero c one zero d one zero e half zero", "f")
            .with_attribute("axis", 1),
        create_node("DequantizeLinear", "f half zero", "y"),
    ];
    let graph = create_unary_graph(nodes, "1 2")
        .with_initializer("half", create_floats(&[0.5], &[]))
        .with_initializer("one", create_floats(&[1.0], &[]))
        .with_initializer("zero", create_integers(UINT8, &[10], &[]))
        .with_initializer("w", create_integers(UINT8, &[6, 4, 3, 1], &[2, 2]))
        .with_initializer("scales", create_floats(&[1.0, 2.0], &[2]))
        .with_initializer("zeros", create_integers(UINT8, &[5, 0], &[2]))
        .with_initializer("bias", create_integers(INT32, &[4, -4], &[2]));
    let outputs = run_graph(graph, OPSET, &[create_input(&[1.0, 2.0], &[1, 2])]);
    assert_floats(&outputs[0], &[2.0, 8.0, 2.0, 16.0, 0.0, 1.0], &[1, 6]);
}

#[test]
fn pooling_with_channels_last_is_named() {
    let node = create_contrib_node("QLinearGlobalAveragePool", "x x _ x", "y");
    let graph = create_unary_graph([node.with_attribute("channels_last", 1)], "1");
    assert_load_error(graph, "QLinearGlobalAveragePool with channels_last = 1");
}
