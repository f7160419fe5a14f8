//! Each type of constant, in each of its encodings.

use crate::support::*;
use test_support::onnx::*;
use tilework_onnx::{Tensor, decode_tensor};

#[track_caller]
fn assert_decoded(element_type: i64, tag: u32, data: Vec<u8>, expected: &Tensor) {
    let proto = create_tensor(element_type, &[2]).with(tag, data);
    assert_eq!(&decode_tensor(&proto.encode()).unwrap(), expected);
    assert_eq!(&run_graph(create_constant_graph(proto), OPSET, &[])[0], expected);
}

#[test]
fn raw_data_and_typed_fields_agree() {
    let floats = Tensor::vector([1.5_f32, -2.0]);
    for (element_type, size, tag, values, expected) in [
        (2, 1, 5, [255, 1], &Tensor::vector([255_u8, 1])),
        (3, 1, 5, [-128, 1], &Tensor::vector([-128_i8, 1])),
        (6, 4, 5, [-70_000, 1], &Tensor::vector([-70_000_i32, 1])),
        (INT64, 8, 7, [i64::MIN, 1 << 40], &Tensor::vector([i64::MIN, 1 << 40])),
        (BOOL, 1, 5, [2, 0], &Tensor::vector([true, false])),
        (10, 2, 5, [0x3e00, 0xc000], &floats),
        (16, 2, 5, [0x3fc0, 0xc000], &floats),
    ] {
        let raw = values.map(|value| value.to_le_bytes()[..size].to_vec()).concat();
        assert_decoded(element_type, 9, raw, expected);
        assert_decoded(element_type, tag, values.map(encode_varint).concat(), expected);
    }
    for tag in [9, 4] {
        assert_decoded(FLOAT, tag, [1.5, -2.0].map(f32::to_le_bytes).concat(), &floats);
    }
    for tag in [9, 10] {
        assert_decoded(11, tag, [1.5, -2.0].map(f64::to_le_bytes).concat(), &floats);
    }
}

#[test]
fn constant_nodes_take_numbers_and_lists() {
    let create = |name| create_node("Constant", "", name);
    let nodes = [
        create("a").with_attribute("value_float", 1.5),
        create("b").with_attribute("value_int", -3),
        create("c").with_list("value_floats", &[1.5, 2.0]),
        create("d").with_list("value_ints", &[4, 5]),
    ];
    let expected = [
        Tensor::scalar(1.5_f32),
        Tensor::scalar(-3_i64),
        Tensor::vector([1.5_f32, 2.0]),
        Tensor::vector([4_i64, 5]),
    ];
    assert_eq!(run_graph(create_graph(nodes, "a b c d"), OPSET, &[]), expected);
}

#[test]
fn a_half_precision_model_is_computed_in_f32() {
    let nodes = [
        create_node("Cast", "x", "half").with_attribute("to", 10),
        create_node("Mul", "half w", "y"),
    ];
    let weight = create_tensor(10, &[]).with(9, vec![0x00, 0x40]);
    let graph = create_unary_graph(nodes, "").with_initializer("w", weight);
    assert_floats(&run_graph(graph, OPSET, &[Tensor::scalar(1.0001_f32)])[0], &[2.0002], &[]);
}

#[test]
fn constant_of_an_empty_shape_is_a_scalar() {
    let node =
        create_node("ConstantOfShape", "shape", "y").with_attribute("value", create_ints(&[7]));
    let graph = create_graph([node], "y").with_initializer("shape", create_ints(&[]));
    assert_eq!(run_graph(graph, OPSET, &[]), [Tensor::scalar(7_i64)]);
}
