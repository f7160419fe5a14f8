//! The memory that loading takes, for large models and for small files that declare large sizes.

use crate::support::*;
use std::fs::{self, File};
use test_support::onnx::*;
use test_support::{count_allocations, run_in_pool};
use tilework_onnx::{Tensor, load, load_bytes};

#[test]
fn a_file_is_never_in_memory_beside_its_tensors() {
    const LEN: usize = 1 << 20;
    let graph = (create_graph([create_node("Gather", "w i", "y")], "y")
        .with_input("i", INT64, "1"))
    .with_initializer("w", create_floats(&vec![1.0; LEN], &[LEN as i64]));
    let path = create_directory("streaming").join("model.onnx");
    fs::write(&path, graph.encode_model(OPSET)).unwrap();
    let (model, allocations) = run_in_pool(1, || count_allocations(|| load(&path)));
    assert!(model.is_ok() && allocations.peak_bytes < 5 * LEN, "{allocations:?}");
}

#[test]
fn terabyte_constants_are_rejected_before_allocation() {
    let shape = [1 << 20, 1 << 20];
    let create_generator = |node| {
        (create_graph([node], "y").with_initializer("shape", create_ints(&shape)))
            .with_initializer("one", create_floats(&[1.0], &[1, 1]))
    };
    for graph in [
        create_constant_graph(create_tensor(FLOAT, &shape)),
        create_constant_graph(create_tensor(INT64, &[1 << 29]).with(7, vec![1])),
        create_constant_graph(create_tensor(FLOAT, &[i64::MAX; 3])),
        create_generator(create_node("ConstantOfShape", "shape", "y")),
        create_generator(create_node("Expand", "one shape", "y")),
        create_generator(create_node("Tile", "one shape", "y")),
    ] {
        let bytes = graph.encode_model(OPSET);
        let run = || load_bytes(&bytes)?.forward(&[]);
        let (result, allocations) = run_in_pool(1, || count_allocations(run));
        assert!(result.is_err() && allocations.peak_bytes < 16 << 20, "{allocations:?}");
    }
}

#[test]
fn a_file_over_2_gib_is_not_read() {
    let path = create_directory("sparse").join("model.onnx");
    File::create(&path).unwrap().set_len((2 << 30) + 1).unwrap();
    assert_error(load(&path), "file: expected at most 2147483648 bytes");
    fs::remove_file(path).unwrap();
}

#[test]
fn millions_of_empty_messages_are_rejected_before_allocation() {
    // The keys of a graph's nodes, initializers and inputs, each followed by a length of 0.
    for key in [0x0a, 0x2a, 0x5a] {
        let bytes = Message::default().with(7, [key, 0].repeat(1 << 21)).encode();
        let (result, allocations) = count_allocations(|| load_bytes(&bytes));
        assert_error(result, "fields that decode to at most 536870912 bytes");
        assert!(allocations.peak_bytes < 1 << 20, "{allocations:?}");
    }
}

#[test]
fn the_number_of_expanded_nodes_is_bounded() {
    let node = create_node("Sum", &"x ".repeat(1 << 20), "y");
    assert_load_error(create_unary_graph([node], "1"), "at most 1048576 nodes and constants");
}

#[test]
fn a_reversed_chain_of_100_000_nodes_loads_and_runs() {
    const COUNT: usize = 100_000;
    let create_step =
        |index: usize| create_node("Add", &format!("{index} 0"), &(index + 1).to_string());
    let graph = create_graph((0..COUNT).rev().map(create_step), &COUNT.to_string());
    let outputs = run_graph(graph.with_input("0", FLOAT, ""), OPSET, &[Tensor::scalar(1.0_f32)]);
    assert_floats(&outputs[0], &[100_001.0], &[]);
}
