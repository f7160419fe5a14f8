//! Each rewrite that needs the shapes: that it applies, and where it must not.

use crate::harness::{Traced, TracedGraph, view_all};
use tilework_graph::Activation::{Relu, Silu, Tanh};
use tilework_graph::Binary::{Add, Greater, Mul, Prelu, Sub};
use tilework_graph::{BlockOrder, Interpolation, Op, Pooling, Resizing, Tensor, Window};

/// The kernels of `build` on images of 8 channels, which are passed and returned as NHWC.
fn list_kernels(build: impl FnOnce(&mut TracedGraph, &Traced) -> Traced) -> Vec<String> {
    let mut graph = TracedGraph::default();
    let x = graph.add_random_input(&[2, 6, 6, 8]);
    let x = graph.transpose(&x, &[0, 3, 1, 2]);
    let y = build(&mut graph, &x);
    let y = graph.transpose(&y, &[0, 2, 3, 1]);
    graph.check(&[&y]).list_kernels()
}

#[test]
fn images_stay_nhwc_between_convolutions() {
    let kernels = list_kernels(|graph, x| {
        let y = graph.convolve(x, 8, 3);
        let y = graph.transpose(&y, &[0, 2, 3, 1]);
        let y = graph.apply(Op::LayerNormalization { epsilon: 1e-5, axis: -1 }, &[&y]);
        let y = graph.transpose(&y, &[0, 3, 1, 2]);
        let (roi, scales) =
            (graph.add_weights(&[0]), graph.add_constant(Tensor::vector([1.0_f32, 1.0, 2.0, 2.0])));
        let y = graph.apply(Op::Resize(Resizing::new(Interpolation::Linear)), &[&y, &roi, &scales]);
        let y = graph.apply(Op::Softmax { axis: 1, log: false }, &[&y]);
        graph.convolve(&y, 4, 1)
    });
    assert_eq!(kernels, ["Conv", "LayerNorm", "Resize", "Softmax", "Conv"]);
}

#[test]
fn shape_arithmetic_leaves_no_step() {
    let mut graph = TracedGraph::default();
    let x = graph.add_random_input(&[2, 3, 4]);
    let (shape, factors) =
        (graph.apply(Op::Shape { start: 1, end: 3 }, &[&x]), graph.add_list(&[2, 1]));
    let shape = graph.apply_binary(Mul, &shape, &factors);
    let y = graph.apply(Op::Reshape { allow_zero: false }, &[&x, &shape]);
    assert_eq!(y.shape(), [6, 4]);
    assert!(graph.check(&[&y]).list_kernels().is_empty());
}

#[test]
fn residuals_fuse_before_and_after_the_activation() {
    let kernels = list_kernels(|graph, x| {
        let y = graph.convolve(x, 8, 3);
        let y = graph.activate(Silu, &y);
        let y = graph.apply_binary(Add, x, &y);
        let z = graph.convolve(&y, 8, 1);
        let z = graph.apply_binary(Add, &z, &y);
        graph.activate(Relu, &z)
    });
    assert_eq!(kernels, ["Conv + Silu + Add", "Conv + Add + Relu"]);
}

#[test]
fn a_broadcast_or_shared_output_is_not_fused() {
    let kernels = list_kernels(|graph, x| {
        let pooled = graph.apply(Op::GlobalAveragePool, &[x]);
        let context = graph.convolve(&pooled, 8, 1);
        let y = graph.apply_binary(Add, &context, x);
        let y = graph.convolve(&y, 8, 1);
        let activated = graph.activate(Relu, &y);
        graph.apply_binary(Sub, &y, &activated)
    });
    assert_eq!(kernels, ["Reduce", "Conv", "Add", "Conv", "Relu + Sub"]);
}

#[test]
fn an_activation_fuses_across_a_pixel_shuffle() {
    let kernels = list_kernels(|graph, x| {
        let y = graph.convolve(x, 8, 3);
        let y = graph.apply(Op::DepthToSpace { block_size: 2, order: BlockOrder::Crd }, &[&y]);
        graph.activate(Tanh, &y)
    });
    assert_eq!(kernels, ["Conv + Tanh", "DepthToSpace"]);
}

#[test]
fn element_wise_operators_run_in_one_pass() {
    let kernels = list_kernels(|graph, x| {
        let is_positive = graph.apply_scalar(Greater, x, 0.0);
        let (slopes, one) =
            (graph.add_weights(&[8, 1, 1]), graph.add_constant(Tensor::scalar(1.0_f32)));
        let y = graph.apply(Op::Where, &[&is_positive, x, &slopes]);
        let y = graph.apply_binary(Sub, &one, &y);
        let y = graph.apply_binary(Mul, &y, &y);
        graph.apply_binary(Sub, x, &y)
    });
    assert_eq!(kernels, ["Greater + Where + Sub + Mul + Sub"]);
}

#[test]
fn splits_and_concatenations_of_channels_copy_nothing() {
    let kernels = list_kernels(|graph, x| {
        let y = graph.convolve(x, 8, 1);
        let halves = graph.try_add_node(Op::Split { axis: 1 }, &[&y], 2).unwrap();
        let branch = graph.convolve(&halves[1], 4, 3);
        let branch = graph.apply_binary(Add, &halves[1], &branch);
        let pooling = Pooling { kernel: vec![3, 3], window: Window::new(1, 1), ceil_mode: false };
        let pooled = graph.apply(Op::MaxPool { pooling, column_major_indices: false }, &[&branch]);
        let inner =
            graph.apply(Op::Concat { axis: 1 }, &[&halves[0], &halves[1], &branch, &pooled]);
        let extra = graph.convolve(&inner, 5, 3);
        let outer = graph.apply(Op::Concat { axis: 1 }, &[&extra, &inner]);
        graph.convolve(&outer, 8, 1)
    });
    assert_eq!(kernels, ["Conv", "Conv + Add", "MaxPool", "Conv", "Conv"]);
}

#[test]
fn the_arena_holds_only_the_live_tensors() {
    let mut graph = TracedGraph::default();
    let mut x = graph.add_random_input(&[1, 4, 16, 16]);
    for _ in 0..6 {
        let y = graph.convolve(&x, 4, 1);
        let y = graph.activate(Tanh, &y);
        let y = graph.convolve(&y, 4, 1);
        x = graph.apply_binary(Add, &x, &y);
    }
    let checked = graph.check(&[&x]);
    let arena_bytes = checked.model.profile(&view_all(&checked.inputs)).unwrap().arena_bytes;
    assert_eq!(arena_bytes, 2 * x.tensor.as_bytes().len());
}

#[test]
fn only_a_prelu_with_a_slope_for_each_channel_fuses() {
    let apply_slopes = |shape: &[usize]| {
        list_kernels(|graph, x| {
            let (y, slopes) = (graph.convolve(x, 6, 1), graph.add_weights(shape));
            graph.apply_binary(Prelu, &y, &slopes)
        })
    };
    assert_eq!(apply_slopes(&[6, 1, 1]), ["Conv + Prelu"]);
    assert_eq!(apply_slopes(&[6]), ["Conv", "Prelu"]);
}

#[test]
fn a_dense_block_grows_one_tensor() {
    let kernels = list_kernels(|graph, x| {
        let mut features = vec![graph.convolve(x, 150, 1)];
        for _ in 0..3 {
            let joined = graph.apply(Op::Concat { axis: 1 }, &features.iter().collect::<Vec<_>>());
            let scale = graph.add_weights(&[joined.shape()[1], 1, 1]);
            let y = graph.apply_binary(Mul, &joined, &scale);
            features.push(graph.convolve(&y, 3, 1));
        }
        graph.apply(Op::Concat { axis: 1 }, &features.iter().collect::<Vec<_>>())
    });
    assert_eq!(kernels, ["Conv", "Mul", "Conv", "Mul", "Conv", "Mul", "Conv"]);
}
