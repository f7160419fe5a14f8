//! Each rewrite that runs when a model is built: that it applies, and where it must not.

use crate::harness::{Traced, TracedGraph, create_random, create_reduce};
use std::f32::consts::SQRT_2;
use test_support::random_in;
use tilework_graph::Binary::{Add, Div, Mul, Pow, Sub};
use tilework_graph::{Activation, Convolution, Op, PaddingMode, Reduction, Tensor, Unary, Window};

/// The kernels of `build` on an input of `shape`.
fn list_kernels(
    shape: &[usize],
    build: impl FnOnce(&mut TracedGraph, &Traced) -> Traced,
) -> Vec<String> {
    let mut graph = TracedGraph::default();
    let x = graph.add_random_input(shape);
    let y = build(&mut graph, &x);
    graph.check(&[&y]).list_kernels()
}

#[test]
fn weights_computed_from_constants_are_packed_at_build() {
    let mut graph = TracedGraph::default();
    let (x, weights) = (graph.add_random_input(&[3, 400]), graph.add_weights(&[300, 400]));
    let weights = graph.transpose(&weights, &[1, 0]);
    let weights = graph.apply_scalar(Mul, &weights, 0.5);
    let y = graph.apply(Op::MatMul, &[&x, &weights]);
    let checked = graph.check(&[&y]);
    assert_eq!(checked.list_kernels(), ["Linear"]);
    assert!(checked.model.packed_bytes() >= 300 * 400 * 4);
}

#[test]
fn batch_norm_scale_and_bias_fold_into_a_convolution() {
    let kernels = list_kernels(&[2, 3, 5, 5], |graph, x| {
        let y = graph.convolve(x, 4, 3);
        let [scale, bias, mean] = [(); 3].map(|()| graph.add_weights(&[4]));
        let variance = graph.add_constant(Tensor::vector(random_in(0.5..2.0, 4, 1)));
        let y = graph.apply(
            Op::BatchNormalization { epsilon: 1e-3 },
            &[&y, &scale, &bias, &mean, &variance],
        );
        let (factors, offsets) = (graph.add_weights(&[1, 4, 1, 1]), graph.add_weights(&[4, 1, 1]));
        let y = graph.apply_binary(Mul, &factors, &y);
        let y = graph.apply_binary(Sub, &y, &offsets);
        graph.apply_scalar(Div, &y, 3.0)
    });
    assert_eq!(kernels, ["Conv", "Transpose"]);
}

#[test]
fn a_constant_along_the_width_is_not_a_bias() {
    let kernels = list_kernels(&[1, 3, 4, 4], |graph, x| {
        let (y, offsets) = (graph.convolve(x, 4, 1), graph.add_weights(&[4]));
        graph.apply_binary(Add, &y, &offsets)
    });
    assert_eq!(kernels, ["Conv", "Add", "Transpose"]);
}

#[test]
fn scale_and_bias_fold_into_matrix_products() {
    for op in
        [Op::MatMul, Op::Gemm { alpha: 2.0, beta: 1.0, transpose_a: false, transpose_b: true }]
    {
        let kernels = list_kernels(&[3, 5], |graph, x| {
            let (weights, scale, bias) =
                (graph.add_weights(&[5, 5]), graph.add_weights(&[5]), graph.add_weights(&[5]));
            let y = graph.apply(op, &[x, &weights]);
            let y = graph.apply_binary(Add, &bias, &y);
            graph.apply_binary(Mul, &y, &scale)
        });
        assert_eq!(kernels, ["Linear"]);
    }
}

#[test]
fn only_zero_padding_of_spatial_axes_folds_into_a_convolution() {
    let pad_and_convolve = |mode, amounts: [i64; 8]| {
        list_kernels(&[1, 2, 5, 5], |graph, x| {
            let padded = graph.apply_with_lists(Op::Pad(mode), x, &[&amounts]);
            graph.convolve(&padded, 1, 3)
        })
    };
    assert_eq!(pad_and_convolve(PaddingMode::Zeros, [0, 0, 1, 0, 0, 0, 2, 3]), ["Conv"]);
    assert_eq!(pad_and_convolve(PaddingMode::Zeros, [0, 1, 1, 0, 0, 0, 0, 0]), ["Pad", "Conv"]);
    assert_eq!(pad_and_convolve(PaddingMode::Zeros, [0, 0, -1, 0, 0, 0, 0, 0]), ["Pad", "Conv"]);
    assert_eq!(pad_and_convolve(PaddingMode::Reflect, [0, 0, 1, 0, 0, 0, 0, 0]), ["Pad", "Conv"]);
}

#[test]
fn silu_and_hard_swish_are_recognised() {
    let multiply_by_gate = |gate| {
        list_kernels(&[50], |graph, x| {
            let gate = graph.activate(gate, x);
            graph.apply_binary(Mul, &gate, x)
        })
    };
    assert_eq!(multiply_by_gate(Activation::Sigmoid), ["Silu"]);
    assert_eq!(
        multiply_by_gate(Activation::HardSigmoid { alpha: 1.0 / 6.0, beta: 0.5 }),
        ["HardSwish"]
    );
    assert_eq!(
        multiply_by_gate(Activation::HardSigmoid { alpha: 0.2, beta: 0.5 }),
        ["HardSigmoid + Mul"]
    );
    let kernels = list_kernels(&[50], |graph, x| {
        let shifted = graph.apply_scalar(Add, x, 3.0);
        let [min, max] = [0.0_f32, 6.0].map(|bound| graph.add_constant(Tensor::scalar(bound)));
        let gate = graph.apply(Op::Clip, &[&shifted, &min, &max]);
        let product = graph.apply_binary(Mul, x, &gate);
        graph.apply_scalar(Div, &product, 6.0)
    });
    assert_eq!(kernels, ["HardSwish"]);
}

#[test]
fn gelu_is_recognised_with_its_factors_in_any_order() {
    for halved_factor in 0..3 {
        let kernels = list_kernels(&[50], |graph, x| {
            let scaled = graph.apply_scalar(Div, x, SQRT_2);
            let erf = graph.apply(Op::Unary(Unary::Erf), &[&scaled]);
            let gate = graph.apply_scalar(Add, &erf, 1.0);
            let halve_if =
                |graph: &mut TracedGraph, index, value: &Traced| match index == halved_factor {
                    true => graph.apply_scalar(Mul, value, 0.5),
                    false => value.clone(),
                };
            let (x, gate) = (halve_if(graph, 0, x), halve_if(graph, 1, &gate));
            let product = graph.apply_binary(Mul, &x, &gate);
            halve_if(graph, 2, &product)
        });
        assert_eq!(kernels, ["Gelu"]);
    }
}

#[test]
fn tanh_gelu_is_recognised() {
    let kernels = list_kernels(&[50], |graph, x| {
        let cube = graph.apply_scalar(Pow, x, 3.0);
        let term = graph.apply_scalar(Mul, &cube, 0.044715);
        let cubic = graph.apply_binary(Add, x, &term);
        let scaled = graph.apply_scalar(Mul, &cubic, 0.797_884_6);
        let tanh = graph.activate(Activation::Tanh, &scaled);
        let (gate, half) = (graph.apply_scalar(Add, &tanh, 1.0), graph.apply_scalar(Mul, x, 0.5));
        graph.apply_binary(Mul, &half, &gate)
    });
    assert_eq!(kernels, ["GeluTanh"]);
}

#[test]
fn layer_norm_is_recognised_on_any_axis() {
    let normalize = |axis: i64| {
        list_kernels(&[2, 6, 6], |graph, x| {
            let mean = graph.apply_with_lists(create_reduce(Reduction::Mean), x, &[&[axis]]);
            let centered = graph.apply_binary(Sub, x, &mean);
            let squares = graph.apply_scalar(Pow, &centered, 2.0);
            let variance =
                graph.apply_with_lists(create_reduce(Reduction::Mean), &squares, &[&[axis]]);
            let variance = graph.apply_scalar(Add, &variance, 1e-3);
            let deviation = graph.apply(Op::Unary(Unary::Sqrt), &[&variance]);
            let y = graph.apply_binary(Div, &centered, &deviation);
            let (scale, bias) = (graph.add_weights(&[6]), graph.add_weights(&[6]));
            let y = graph.apply_binary(Mul, &y, &scale);
            graph.apply_binary(Add, &y, &bias)
        })
    };
    assert_eq!(normalize(-1), ["LayerNorm"]);
    assert_eq!(normalize(1), ["Transpose", "LayerNorm", "Mul + Add", "Transpose"]);
}

#[test]
fn attention_is_recognised_and_needs_no_transposition() {
    let attend = |softmax_axis, mask: Tensor| {
        list_kernels(&[2, 5, 12], |graph, x| {
            let [query, key, value] =
                [[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]].map(|permutation| {
                    let weights = graph.add_weights(&[12, 12]);
                    let projection = graph.apply(Op::MatMul, &[x, &weights]);
                    let heads = graph.reshape(&projection, &[0, 0, 3, 4]);
                    graph.transpose(&heads, &permutation)
                });
            let scores = graph.apply(Op::MatMul, &[&query, &key]);
            let (scores, mask) = (graph.apply_scalar(Div, &scores, 2.0), graph.add_input(mask));
            let scores = graph.apply_binary(Add, &scores, &mask);
            let weights = graph.apply(Op::Softmax { axis: softmax_axis, log: false }, &[&scores]);
            let heads = graph.apply(Op::MatMul, &[&weights, &value]);
            let heads = graph.transpose(&heads, &[0, 2, 1, 3]);
            graph.reshape(&heads, &[0, 0, -1])
        })
    };
    // Transformers mask with the lowest f32, so a fully masked sample gets uniform weights.
    let lowest_mask =
        Tensor::new([0.0, 0.0, 0.0].into_iter().chain([f32::MIN; 7]).collect(), &[2, 1, 1, 5])
            .unwrap();
    for (axis, mask) in [(-1, create_random(&[5, 5], 9)), (3, lowest_mask)] {
        assert_eq!(attend(axis, mask), ["Linear", "Linear", "Linear", "Attention"]);
    }
    assert!(attend(2, create_random(&[5], 9)).contains(&"Softmax".into()));
}

#[test]
fn a_binary_convolution_is_exact_on_zeros_and_nan() {
    for special_values in [&[][..], &[0.0, -0.0, 0.0], &[0.0, f32::NAN]] {
        let mut graph = TracedGraph::default();
        let mut pixels = test_support::random(2 * 40 * 6 * 7, 1);
        pixels
            .iter_mut()
            .step_by(501)
            .zip(special_values)
            .for_each(|(pixel, &value)| *pixel = value);
        let x = graph.add_input(Tensor::new(pixels, &[2, 40, 6, 7]).unwrap());
        let weights = test_support::random(6 * 20 * 9, 2).into_iter().enumerate();
        let weights =
            weights.map(|(index, weight)| weight.signum() * (1 + index / (20 * 9)) as f32 / 4.0);
        let weights = graph.add_constant(Tensor::new(weights.collect(), &[6, 20, 3, 3]).unwrap());
        let (signs, bias) = (graph.apply(Op::Unary(Unary::Sign), &[&x]), graph.add_weights(&[6]));
        let y = graph.apply(
            Op::Conv(Convolution { window: Window::new(2, 1), groups: 2 }),
            &[&signs, &weights, &bias],
        );
        let y = graph.apply_scalar(Mul, &y, -0.5);
        assert_eq!(graph.check(&[&y]).list_kernels(), ["Transpose", "BinaryConv", "Transpose"]);
    }
}

#[test]
fn group_norm_is_recognised_and_keeps_images_nhwc() {
    let normalize = |channels: usize, is_shape_constant: bool| {
        list_kernels(&[2, 3, 4, 5], |graph, x| {
            let x = graph.convolve(x, channels, 1);
            let groups = graph.reshape(&x, &[0, 2, -1]);
            let [ones, zeros] =
                [1.0_f32, 0.0].map(|value| graph.add_constant(Tensor::vector([value; 2])));
            let y =
                graph.apply(Op::InstanceNormalization { epsilon: 1e-5 }, &[&groups, &ones, &zeros]);
            let shape = match is_shape_constant {
                true => graph.add_list(&[2, -1, 4, 5]),
                false => graph.apply(Op::Shape { start: 0, end: i64::MAX }, &[&x]),
            };
            let y = graph.apply(Op::Reshape { allow_zero: false }, &[&y, &shape]);
            graph.convolve(&y, 1, 1)
        })
    };
    assert_eq!(normalize(6, false), ["Conv", "GroupNorm", "Conv"]);
    assert_eq!(normalize(6, true), ["Conv", "GroupNorm", "Conv"]);
    assert_eq!(normalize(3, false), ["Conv", "Transpose", "GroupNorm", "Conv"]);
}

#[test]
fn a_constant_with_one_axis_is_fused_only_if_the_input_has_axes() {
    let apply_hard_swish = |graph: &mut TracedGraph, x: &Traced| {
        let offset = graph.add_constant(Tensor::vector([3.0_f32]));
        let [min, max] = [0.0_f32, 6.0].map(|bound| graph.add_constant(Tensor::scalar(bound)));
        let shifted = graph.apply_binary(Add, x, &offset);
        let gate = graph.apply(Op::Clip, &[&shifted, &min, &max]);
        let product = graph.apply_binary(Mul, x, &gate);
        graph.apply_scalar(Div, &product, 6.0)
    };
    // The harness compares the output's shape too, which is `[1]` here.
    assert!(!list_kernels(&[], apply_hard_swish).concat().contains("HardSwish"));
    let kernels = list_kernels(&[1, 3, 4, 4], |graph, x| {
        let y = graph.convolve(x, 4, 1);
        apply_hard_swish(graph, &y)
    });
    assert_eq!(kernels, ["Conv + HardSwish", "Transpose"]);
}
