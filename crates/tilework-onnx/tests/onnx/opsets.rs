//! The forms of operators that ONNX's node cases, which use the newest opsets, do not cover.

use crate::support::*;
use test_support::onnx::*;
use tilework_onnx::{Tensor, load_bytes};

#[test]
fn older_attributes_become_inputs() {
    let nodes = [
        create_node("Unsqueeze", "x", "a").with_list("axes", &[0, -1]),
        create_node("Split", "a", "b c").with_attribute("axis", 2).with_list("split", &[1, 2]),
        create_node("ReduceSum", "c", "d").with_list("axes", &[2]),
        create_node("ReduceMax", "b", "e").with_list("axes", &[1]),
        create_node("Add", "d e", "f"),
        create_node("Squeeze", "f", "y").with_list("axes", &[0, 3]),
    ];
    let inputs = [create_input(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3])];
    assert_floats(
        &run_graph(create_unary_graph(nodes, "2 3"), 11, &inputs)[0],
        &[9.0, 15.0],
        &[2, 1],
    );
}

#[test]
fn softmax_covers_the_trailing_axes_before_opset_13() {
    let inputs = [create_input(&[0.0; 6], &[1, 2, 3])];
    for (opset, axis, count) in [(11, 1, 6.0), (12, -2, 6.0), (11, 2, 3.0), (13, 1, 2.0)] {
        for (op_type, expected) in [("Softmax", 1.0 / count), ("LogSoftmax", -f32::ln(count))] {
            let node = create_node(op_type, "x", "y").with_attribute("axis", axis);
            let outputs = run_graph(create_unary_graph([node], "n 2 3"), opset, &inputs);
            assert_floats(&outputs[0], &[expected; 6], &[1, 2, 3]);
        }
    }
}

#[test]
fn softmax_follows_the_rank_that_broadcasting_gives() {
    let nodes = [create_node("Add", "x w", "a"), create_node("Softmax", "a", "y")];
    let graph =
        create_unary_graph(nodes, "2 2").with_initializer("w", create_floats(&[0.0], &[1; 3]));
    let outputs = run_graph(graph, 11, &[create_input(&[0.0; 4], &[2, 2])]);
    assert_floats(&outputs[0], &[0.25; 4], &[1, 2, 2]);
}

#[test]
fn group_normalization_has_a_scale_for_each_group_in_opset_18() {
    let node = create_node("GroupNormalization", "x scale bias", "y");
    let node = node.with_attribute("num_groups", 2).with_attribute("epsilon", 0.0);
    let graph = (create_unary_graph([node], "1 4 1"))
        .with_initializer("scale", create_floats(&[2.0, 3.0], &[2]))
        .with_initializer("bias", create_floats(&[10.0, 20.0], &[2]));
    let outputs = run_graph(graph, 18, &[create_input(&[1.0, 3.0, 9.0, 5.0], &[1, 4, 1])]);
    assert_floats(&outputs[0], &[8.0, 12.0, 23.0, 17.0], &[1, 4, 1]);
}

#[test]
fn resize_takes_empty_inputs_and_shifted_coordinates_in_opset_11() {
    // The coordinates (i + ½) / 2 are 0.25, 0.75, 1.25 and so on.
    for (rounding, expected) in [
        ("floor", [1.0, 1.0, 2.0, 2.0, 3.0, 3.0]),
        ("round_prefer_floor", [1.0, 2.0, 2.0, 3.0, 3.0, 3.0]),
    ] {
        let node = (create_node("Resize", "x empty empty sizes", "y"))
            .with_attribute("coordinate_transformation_mode", "tf_half_pixel_for_nn")
            .with_attribute("nearest_mode", rounding);
        let graph = (create_unary_graph([node], "3"))
            .with_initializer("empty", create_floats(&[], &[0]))
            .with_initializer("sizes", create_ints(&[6]));
        let outputs = run_graph(graph, 11, &[create_input(&[1.0, 2.0, 3.0], &[3])]);
        assert_floats(&outputs[0], &expected, &[6]);
    }
}

#[test]
fn aligned_corners_follow_pytorch_in_its_own_files() {
    let node = (create_node("Resize", "x _ scales", "y").with_attribute("mode", "linear"))
        .with_attribute("coordinate_transformation_mode", "align_corners")
        .with_list("axes", &[-1]);
    let graph =
        (create_unary_graph([node], "1 n")).with_initializer("scales", create_floats(&[0.5], &[1]));
    for (producer, len, expected) in [
        ("pytorch", 5, &[0.0, 4.0][..]),
        ("other", 5, &[0.0, 4.0 / 1.5]),
        ("other", 6, &[0.0, 2.5, 5.0]),
        ("other", 2, &[0.0]),
    ] {
        let model =
            load_bytes(&graph.clone().into_model(OPSET).with(2, producer).encode()).unwrap();
        let input = create_input(&[0.0, 1.0, 2.0, 3.0, 4.0, 5.0][..len], &[1, len]);
        assert_floats(&model.forward(&[input.view()]).unwrap()[0], expected, &[1, expected.len()]);
    }
}

#[test]
fn recurrent_activations_take_their_parameters_in_order() {
    let node = (create_node("RNN", "x w r", "y").with_attribute("direction", "bidirectional"))
        .with_list("activations", &["LeakyRelu", "Affine"])
        .with_list("activation_alpha", &[0.5, 3.0])
        .with_list("activation_beta", &[1.0]);
    let graph = (create_unary_graph([node], "1 1 1"))
        .with_initializer("w", create_floats(&[1.0; 2], &[2, 1, 1]))
        .with_initializer("r", create_floats(&[0.0; 2], &[2, 1, 1]));
    let outputs = run_graph(graph, OPSET, &[create_input(&[-2.0], &[1, 1, 1])]);
    assert_floats(&outputs[0], &[-1.0, -5.0], &[1, 2, 1, 1]);
}

#[test]
fn dropout_drops_its_ratio_only_in_training_mode() {
    const LEN: usize = 10_000;
    let node = create_node("Dropout", "x ratio training", "y mask").with_attribute("seed", 1);
    let graph = (create_graph([node], "y mask").with_input("x", FLOAT, "n"))
        .with_input("training", BOOL, "")
        .with_initializer("ratio", create_floats(&[0.75], &[]));
    let model = load_bytes(&graph.encode_model(OPSET)).unwrap();
    for (is_training, kept_value, kept_counts) in
        [(false, 1.0, LEN..=LEN), (true, 4.0, 2300..=2700)]
    {
        let inputs = [Tensor::vector([1.0_f32; LEN]), Tensor::scalar(is_training)];
        let outputs = model.forward(&inputs.each_ref().map(Tensor::view)).unwrap();
        let mask: &[bool] = outputs[1].as_slice().unwrap();
        assert!(kept_counts.contains(&mask.iter().filter(|&&is_kept| is_kept).count()));
        let expected = Vec::from_iter(mask.iter().map(|&is_kept| f32::from(is_kept) * kept_value));
        assert_floats(&outputs[0], &expected, &[LEN]);
    }
}
