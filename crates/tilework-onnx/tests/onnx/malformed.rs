//! Invalid files, each of which gets an error that names its cause.

use crate::support::*;
use test_support::onnx::*;
use tilework_onnx::{load, load_bytes};

#[test]
fn every_truncation_is_an_error() {
    let graph = create_unary_graph([create_node("Add", "x w", "y")], "2");
    let bytes = graph.with_initializer("w", create_floats(&[1.0; 2], &[2])).encode_model(OPSET);
    assert!(load_bytes(&bytes).is_ok());
    for len in 0..bytes.len() {
        assert!(load_bytes(&bytes[..len]).is_err(), "{len} bytes");
    }
    assert_error(load_bytes(&bytes[..20]), "expected an ONNX file, got a truncated or invalid one");
    assert_error(
        load_bytes(b"version https://git-lfs.github.com/spec/v1"),
        "expected an ONNX file",
    );
}

#[test]
fn a_path_must_be_a_regular_file() {
    let directory = create_directory("paths");
    assert_error(
        load(directory.join("absent.onnx")),
        "absent.onnx: path: expected a readable file",
    );
    assert_error(load(&directory), "expected a regular file, got a directory");
}

#[test]
fn cycles_are_named() {
    let branch = || create_graph([], "y");
    let select = create_node("If", "x", "y").with_subgraph("then_branch", branch());
    for nodes in [
        vec![create_node("Relu", "y", "y")],
        vec![create_node("Add", "x a", "y"), create_node("Relu", "y", "a")],
        vec![select.with_subgraph("else_branch", branch())],
    ] {
        assert_load_error(create_unary_graph(nodes, "1"), "expected no cycle, got one through `y`");
    }
}

#[test]
fn dangling_and_duplicate_names_are_named() {
    let relu = |input, output| create_node("Relu", input, output);
    let select = |else_branch| {
        let node = create_node("If", "c", "a").with_subgraph("else_branch", else_branch);
        node.with_subgraph("then_branch", create_graph([relu("x", "local")], "local"))
    };
    for (nodes, expected) in [
        (vec![relu("absent", "y")], "Relu: node `y`: name: expected that of an input"),
        (vec![relu("x", "a")], "outputs: name: expected that of an input"),
        (vec![select(create_graph([], "x")), relu("local", "y")], "got `local`"),
        (vec![select(create_graph([], "x x"))], "expected 1 outputs, as then_branch, got 2"),
        (vec![relu("x", "y"), relu("x", "y")], "`y` is defined twice"),
    ] {
        assert_load_error(create_unary_graph(nodes, "1").with_input("c", BOOL, ""), expected);
    }
    assert_load_error(create_graph([], ""), "outputs: expected at least one");
}

#[test]
fn tensor_sizes_must_match_their_data() {
    for (tensor, expected) in [
        (create_floats(&[1.0; 3], &[2, 2]), "16 bytes for float32 of shape [2, 2], got 12"),
        (create_floats(&[1.0; 5], &[2, 2]), "16 bytes for float32 of shape [2, 2], got 20"),
        (create_tensor(10, &[2]).with(9, vec![0; 3]), "4 bytes for float16 of shape [2], got 3"),
        (create_tensor(INT64, &[3]).with(7, vec![1, 2]), "expected 3 elements, got 2"),
        (create_tensor(FLOAT, &[-1]), "dims: expected lengths of 0 or more, got -1"),
        (create_floats(&[1.0], &[1; 9]), "tensor `w`"),
    ] {
        assert_load_error(create_constant_graph(tensor), expected);
    }
}

#[test]
fn invalid_nodes_are_named() {
    let create = |op_type, inputs| create_node(op_type, inputs, "y").with(3, "first");
    for (node, expected) in [
        (create("Add", "x"), "Add: node `first`: inputs: expected a value for input 1"),
        (create("Identity", "x x"), "inputs: expected 1, got 2"),
        (create("Sum", ""), "inputs: expected a value for input 0"),
        (create("Identity", "x").with(2, "z"), "outputs: expected at most 1, got 2"),
        (create("Not", "x"), "input 0: type: expected bool, got float32"),
        (create("Concat", "x"), "axis: expected an integer, got no such attribute"),
        (create("Concat", "x").with_attribute("axis", 0.0), "got an attribute of another type"),
        (create("Conv", "x w").with_attribute("group", -1), "0 or more, got -1"),
        (create("Conv", "x w").with_list("kernel_shape", &[3]), "[2], as the weights, got [3]"),
        (create("RNN", "x w w").with_attribute("hidden_size", 5), "hidden_size: expected 2"),
        (create("Split", "x").with_attribute("num_outputs", 2), "num_outputs: expected 1"),
        (create("Constant", ""), "value: expected a tensor"),
    ] {
        let graph = create_unary_graph([node], "1 1 4");
        assert_load_error(
            graph.with_initializer("w", create_floats(&[1.0; 2], &[1, 1, 2])),
            expected,
        );
    }
}

#[test]
fn an_output_must_have_its_declared_type() {
    let value_type = Message::default().with(1, Message::default().with(1, INT64));
    let output = Message::default().with(1, "x").with(2, value_type);
    let graph = create_graph([], "").with_input("x", FLOAT, "1").with(12, output);
    assert_load_error(graph, "output `x`: type: expected int64, got float32");
}
