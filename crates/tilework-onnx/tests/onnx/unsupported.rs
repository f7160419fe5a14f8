//! Valid models that need something that is not implemented.

use crate::support::*;
use test_support::onnx::*;
use tilework_onnx::load_bytes;

#[test]
fn one_error_lists_every_unsupported_feature_once() {
    let body = create_graph([create_node("Tan", "i", "t")], "t").with_input("i", FLOAT, "");
    let nodes = [
        // An invalid node does not hide the others.
        create_node("Not", "x", "invalid"),
        create_node("Einsum", "x x", "a"),
        create_node("Einsum", "a a", "b"),
        create_node("Relu", "b", "c").with_attribute("slope", 1.0),
        create_node("Gelu", "c", "d").with(7, "com.microsoft"),
        create_node("Pad", "d d", "e").with_attribute("mode", "symmetric"),
        create_node("Cast", "e", "f").with_attribute("to", 5),
        create_node("Loop", "_ _ f", "g").with_subgraph("body", body),
        create_node("Constant", "", "h").with_attribute("value_string", "text"),
        create_node("GRU", "g g g", "y").with_list("activations", &["Swish", "Tanh"]),
    ];
    let graph = (create_unary_graph(nodes, "1").with_input("text", 8, "1"))
        .with_initializer("w", create_tensor(5, &[0]))
        .with(15, Message::default());
    let expected = [
        "Cast with to = int16",
        "Constant with the attribute `value_string`",
        "GRU with the activation \"Swish\"",
        "Pad with mode = \"symmetric\"",
        "Relu with the attribute `slope`",
        "constants of int16",
        "input `text` of string",
        "operator Einsum",
        "operator Loop",
        "operator Tan",
        "operator com.microsoft.Gelu",
        "sparse initializers",
    ];
    let error = load_bytes(&graph.encode_model(OPSET)).map(drop).unwrap_err();
    assert_eq!(error.to_string(), format!("model: unsupported: {}", expected.join("; ")));
}

#[test]
fn opsets_outside_the_range_are_named() {
    let load = |node, opset| load_bytes(&create_unary_graph([node], "1").encode_model(opset));
    assert_error(load(create_node("Relu", "x", "y"), 30), "opset 30 (the newest is 29)");
    assert_error(load(create_node("Resize", "x x", "y"), 10), "Resize in opset 10");
    let legacy_add = create_node("Add", "x x", "y").with_attribute("broadcast", 1);
    assert_error(load(legacy_add, 6), "Add with the attribute `broadcast`");
    let training = create_node("BatchNormalization", "x x x x x", "y mean variance");
    assert_error(load(training, 12), "training outputs before opset 14");
}

#[test]
fn f64_is_refused_for_inputs_and_for_casts_of_integers() {
    assert_load_error(create_graph([], "y").with_input("y", 11, "1"), "input `y` of float64");
    let graph = create_graph([create_node("Cast", "x", "y").with_attribute("to", 11)], "y");
    assert_load_error(graph.with_input("x", INT64, "1"), "Cast with to = float64");
}

#[test]
fn a_sequence_input_is_named() {
    let sequence = Message::default().with(4, Message::default());
    let input = Message::default().with(1, "y").with(2, sequence);
    assert_load_error(create_graph([], "y").with(11, input), "input `y` of a type other than");
}

#[test]
fn every_documented_operator_is_known() {
    let operators = read_documented_operators();
    assert_eq!(operators.len(), 115);
    let nodes = operators.iter().map(|name| create_node(name, "x", name));
    let graph = create_unary_graph(nodes.chain([create_node("Tan", "x", "y")]), "1");
    let error = load_bytes(&graph.encode_model(OPSET)).map(drop).unwrap_err();
    assert_eq!(error.to_string(), "model: unsupported: operator Tan");
}
