//! Normalizations and softmax.

use crate::translation::Node;
use tilework_graph::{Binary, Op, Reduction, Unary, Value};

/// Also takes `stash_type`, the precision of the statistics, which are always f32 or better.
pub(super) fn take_epsilon(node: &mut Node<'_>) -> f32 {
    node.take::<i64>("stash_type");
    node.take_or("epsilon", 1e-5)
}

pub(super) fn expand_batch_normalization(node: &mut Node<'_>) -> Vec<Value> {
    let op = Op::BatchNormalization { epsilon: take_epsilon(node) };
    let momentum = node.take_or("momentum", 0.9_f32);
    if node.opset < 9 && !node.take_or("spatial", true) {
        node.report_unsupported("spatial = 0");
    }
    if node.opset < 14 && node.output_count > 1 {
        node.report_unsupported("training outputs before opset 14");
    }
    if !node.take::<bool>("training_mode") {
        return node.emit(op);
    }

    let [x, scale, bias, running_mean, running_variance] = node.get_inputs();
    let axes = [node.add_vector([0]), add_trailing_axes(node, x, 2)];
    let axes = node.apply(Op::Concat { axis: 0 }, &axes);
    let [mean, variance] =
        add_moments(node, x, axes).map(|moment| node.reshape_like(moment, scale));
    let mut outputs = vec![node.apply(op, &[x, scale, bias, mean, variance])];
    let (old_weight, new_weight) = (node.add_scalar(momentum), node.add_scalar(1.0 - momentum));
    for (old, new) in [(running_mean, mean), (running_variance, variance)] {
        let old = node.apply(Op::Binary(Binary::Mul), &[old, old_weight]);
        let new = node.apply(Op::Binary(Binary::Mul), &[new, new_weight]);
        outputs.push(node.apply(Op::Binary(Binary::Add), &[old, new]));
    }
    outputs
}

pub(super) fn expand_group_normalization(node: &mut Node<'_>) -> Vec<Value> {
    let (epsilon, groups) = (take_epsilon(node), node.take_required("num_groups"));
    if node.opset >= 21 {
        return node.emit(Op::GroupNormalization { epsilon, groups });
    }
    // Opset 18 has a scale and a bias for each group, not for each channel.
    let [x, scale, bias] = node.get_inputs();
    let shape = node.add_vector([0, groups as i64, -1]);
    let grouped = node.apply(Op::Reshape { allow_zero: false }, &[x, shape]);
    let y = node.apply(Op::InstanceNormalization { epsilon }, &[grouped, scale, bias]);
    vec![node.reshape_like(y, x)]
}

pub(super) fn expand_layer_normalization(node: &mut Node<'_>) -> Vec<Value> {
    let (epsilon, axis) = (take_epsilon(node), node.take_or("axis", -1));
    let op = Op::LayerNormalization { epsilon, axis };
    let mut outputs = node.add_node(op, &node.inputs.clone(), 1);
    if node.output_count > 1 {
        let x = node.get_input(0);
        let axes = add_trailing_axes(node, x, axis);
        let [mean, variance] = add_moments(node, x, axes);
        let epsilon = node.add_scalar(epsilon);
        let variance = node.apply(Op::Binary(Binary::Add), &[variance, epsilon]);
        let deviation = node.apply(Op::Unary(Unary::Sqrt), &[variance]);
        outputs.extend([mean, node.apply(Op::Unary(Unary::Reciprocal), &[deviation])]);
    }
    outputs
}

pub(super) fn expand_softmax(node: &mut Node<'_>, log: bool) -> Vec<Value> {
    if node.opset >= 13 {
        let axis = node.take_or("axis", -1);
        return node.emit(Op::Softmax { axis, log });
    }
    // Older opsets normalize over all axes from `axis` on.
    let ([x], axis) = (node.get_inputs(), node.take_or("axis", 1));
    let op = Op::Softmax { axis: -1, log };
    if axis == -1 || node.emitter.rank(x).is_some_and(|rank| rank as i64 - 1 == axis) {
        return node.emit(op);
    }
    let matrix = node.apply(Op::Flatten { axis }, &[x]);
    let y = node.apply(op, &[matrix]);
    vec![node.reshape_like(y, x)]
}

/// Adds the list of the axes of `x` from `first_axis` on.
fn add_trailing_axes(node: &mut Node<'_>, x: Value, first_axis: i64) -> Value {
    let end = if first_axis < 0 {
        node.add_scalar(0_i64)
    } else {
        let shape = node.add_shape(x);
        node.apply(Op::Size, &[shape])
    };
    let inputs = [node.add_scalar(first_axis), end, node.add_scalar(1_i64)];
    node.apply(Op::Range, &inputs)
}

/// Adds the mean and the biased variance of `x` over `axes`, which keep a length of 1.
fn add_moments(node: &mut Node<'_>, x: Value, axes: Value) -> [Value; 2] {
    let reduction = Reduction::Mean;
    let average = Op::Reduce { reduction, keep_dims: true, noop_with_empty_axes: true };
    let mean = node.apply(average.clone(), &[x, axes]);
    let deviations = node.apply(Op::Binary(Binary::Sub), &[x, mean]);
    let squares = node.apply(Op::Binary(Binary::Mul), &[deviations, deviations]);
    [mean, node.apply(average, &[squares, axes])]
}
