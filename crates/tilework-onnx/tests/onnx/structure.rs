//! Interfaces, node order and scopes.

use crate::support::*;
use test_support::onnx::*;
use tilework_onnx::{DataType, Dimension, Tensor, TensorView, load_bytes};

#[test]
fn inputs_keep_their_declarations_and_exclude_initializers() {
    let graph = create_unary_graph([create_node("Add", "x w", "y")], "batch -1 2")
        .with_input("w", FLOAT, "2")
        .with_initializer("w", create_floats(&[1.0, 2.0], &[2]));
    let model = load_bytes(&graph.encode_model(OPSET)).unwrap();
    let [input] = model.inputs() else { panic!("{:?}", model.inputs()) };
    assert_eq!((input.name.as_str(), input.data_type), ("x", DataType::F32));
    assert_eq!(input.shape, Some(vec!["batch".into(), "".into(), Dimension::Fixed(2)]));
    assert_eq!(model.outputs()[0].name, "y");

    let run = |view: tilework_onnx::Result<TensorView>| model.forward(&[view?]);
    let outputs = run(TensorView::new(&[0.0_f32, 0.0, 5.0, 5.0], &[2, 1, 2])).unwrap();
    assert_floats(&outputs[0], &[1.0, 2.0, 6.0, 7.0], &[2, 1, 2]);
    let expected = "input `x`: shape: expected [batch, ?, 2], got [1, 1, 3]";
    assert_error(run(TensorView::new(&[0.0_f32; 3], &[1, 1, 3])), expected);
    let expected = "input `x`: type: expected float32, got int64";
    assert_error(run(TensorView::new(&[0_i64; 2], &[1, 1, 2])), expected);
}

#[test]
fn an_output_may_be_an_input_or_repeated() {
    let graph = create_graph([create_node("Neg", "x", "y")], "y x y").with_input("x", FLOAT, "1");
    let outputs = run_graph(graph, OPSET, &[create_input(&[3.0], &[1])]);
    assert_eq!(outputs, [-3.0_f32, 3.0, -3.0].map(|value| Tensor::vector([value])));
}

#[test]
fn nodes_may_be_in_any_order() {
    // The `If` depends on `b` only through its subgraph. Both branches define `t`.
    let create_branch = |op_type| create_graph([create_node(op_type, "b x", "t")], "t");
    let mut nodes = [
        create_node("Neg", "x", "a"),
        create_node("Mul", "a a", "b"),
        (create_node("If", "c", "d").with_subgraph("then_branch", create_branch("Add")))
            .with_subgraph("else_branch", create_branch("Sub")),
        create_node("Add", "d a", "y"),
    ];
    for seed in 0..20 {
        fastrand::Rng::with_seed(seed).shuffle(&mut nodes);
        for (condition, expected) in [(true, 9.0), (false, 3.0)] {
            let graph = create_unary_graph(nodes.clone(), "").with_input("c", BOOL, "");
            let inputs = [Tensor::scalar(3.0_f32), Tensor::scalar(condition)];
            assert_floats(&run_graph(graph, OPSET, &inputs)[0], &[expected], &[]);
        }
    }
}

#[test]
fn only_the_selected_branch_has_to_be_valid() {
    let reshape = create_graph([create_node("Reshape", "x shape", "t")], "t")
        .with_initializer("shape", create_ints(&[2, 2]));
    let node = create_node("If", "c", "y").with_subgraph("then_branch", reshape);
    let node = node.with_subgraph("else_branch", create_graph([], "x"));
    let graph = create_unary_graph([node], "n").with_input("c", BOOL, "");
    let model = load_bytes(&graph.encode_model(OPSET)).unwrap();
    let run = |len, condition: bool| {
        model
            .forward(&[Tensor::vector(vec![1.0_f32; len]).view(), Tensor::scalar(condition).view()])
    };
    assert_eq!(run(4, true).unwrap()[0].shape(), [2, 2]);
    assert_eq!(run(3, false).unwrap()[0].shape(), [3]);
    assert_error(run(3, true), "node `t`");
}

#[test]
fn subgraphs_nest_up_to_the_limit() {
    let create =
        |depth| create_nested_branches(depth).with_input("x", FLOAT, "").with_input("c", BOOL, "");
    let outputs = run_graph(create(30), OPSET, &[Tensor::scalar(2.0_f32), Tensor::scalar(true)]);
    assert_floats(&outputs[0], &[-2.0], &[]);
    for depth in [31, 100] {
        assert_load_error(create(depth), "nesting: expected at most 30 levels of subgraphs");
    }
}

#[test]
fn omitted_outputs_keep_the_positions_of_the_others() {
    let node = create_node("Split", "x", "_ y _").with_attribute("num_outputs", 3);
    let inputs = [create_input(&[1.0, 2.0, 3.0], &[3])];
    assert_floats(&run_graph(create_unary_graph([node], "3"), OPSET, &inputs)[0], &[2.0], &[1]);
}
