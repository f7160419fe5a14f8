//! Recognises layer normalization in the form that exporters write before opset 17.

use super::matcher::Matcher;
use crate::graph::{Node, Op, Operation, Value};
use tilework_ops::{Binary, Reduction, Unary};

pub(super) fn recognize_layer_norm(matcher: &Matcher<'_>, value: Value) -> Option<Node> {
    match_standardization(matcher, value).or_else(|| append_parameter(matcher, value))
}

/// `(x − mean(x)) / √(mean((x − mean(x))²) + ε)`, with both means over one axis.
fn match_standardization(matcher: &Matcher<'_>, value: Value) -> Option<Node> {
    let match_centering = |centered: Value| {
        let [x, mean] = matcher.match_binary(centered, Binary::Sub)?;
        match_mean(matcher, mean).filter(|&(argument, _)| argument == x)
    };
    let [centered, deviation] = matcher.match_binary(value, Binary::Div)?;
    let [padded_variance] = matcher.match_op(deviation, &Op::Unary(Unary::Sqrt))?;
    let (variance, epsilon) = matcher.match_offset(padded_variance)?;
    let (squares, axis) = match_mean(matcher, variance)?;
    let base = match matcher.match_binary(squares, Binary::Pow) {
        Some([base, exponent]) => (matcher.scalar(exponent)? == 2.0).then_some(base)?,
        None => matcher.match_binary(squares, Binary::Mul).filter(|[a, b]| a == b)?[0],
    };
    let (x, _) = match_centering(centered)
        .filter(|&(x, mean_axis)| mean_axis == axis && match_centering(base) == Some((x, axis)))?;
    let operation = match axis {
        -1 => Operation::Op(Op::LayerNormalization { epsilon, axis }),
        _ => Operation::Standardize { axis, epsilon },
    };
    epsilon
        .is_normal()
        .then(|| matcher.create_node(value, operation, &[Some(x)]))
        .filter(|_| epsilon > 0.0)
}

/// The argument and the axis of a mean that keeps its dimension.
fn match_mean(matcher: &Matcher<'_>, value: Value) -> Option<(Value, i64)> {
    let mean =
        Op::Reduce { reduction: Reduction::Mean, keep_dims: true, noop_with_empty_axes: false };
    let [x, axes] = matcher.match_op(value, &mean)?;
    let [axis] = matcher.constant(axes)?.as_slice().ok()?.try_into().ok()?;
    Some((x, axis))
}

/// Makes a constant factor or addend the scale or the bias of a layer normalization that has none.
fn append_parameter(matcher: &Matcher<'_>, value: Value) -> Option<Node> {
    [(Binary::Mul, 1), (Binary::Add, 2)].into_iter().find_map(|(function, index)| {
        matcher.match_commutative(value, function, |normalized, parameter| {
            let mut node = matcher.node(matcher.unshared(normalized)?).clone();
            let is_free = matches!(node.op(), Some(Op::LayerNormalization { .. }))
                && node.inputs.len() <= index;
            matcher.constant(parameter).filter(|tensor| is_free && tensor.shape().len() == 1)?;
            node.inputs.resize(index, None);
            node.inputs.push(Some(parameter));
            Some(node)
        })
    })
}
