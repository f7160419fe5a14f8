//! Recognises `softmax(scale · query · key + mask) · value`.

use super::matcher::Matcher;
use crate::graph::{Node, Op, Operation, Value};
use tilework_ops::{Binary, Unary};

pub(super) fn recognize_attention(matcher: &Matcher<'_>, output: Value) -> Option<Node> {
    let [weights, value] = matcher.match_op(output, &Op::MatMul)?;
    let weights = matcher.unshared(weights)?;
    let weights = skip_nan_guard(matcher, weights).unwrap_or(weights);
    let &Op::Softmax { axis, log: false } = matcher.op(weights)? else { return None };
    let scores = matcher.unshared(matcher.node(weights).input(0)?)?;
    let with_mask =
        |product, mask| Some((match_scores(matcher, matcher.unshared(product)?)?, Some(mask)));
    let (([query, key], scale), mask) = matcher
        .match_commutative(scores, Binary::Add, with_mask)
        .or_else(|| Some((match_scores(matcher, scores)?, None)))?;
    // A constant operand is faster as a packed layer.
    let is_worthwhile = scale.is_normal()
        && [key, value].iter().all(|&operand| matcher.constant(operand).is_none());
    let inputs = [Some(query), Some(key), Some(value), mask];
    is_worthwhile
        .then(|| matcher.create_node(output, Operation::Attention { scale, axis }, &inputs))
}

/// The argument of `Where(IsNaN(x), 0, x)`, with which PyTorch zeroes fully masked rows.
fn skip_nan_guard(matcher: &Matcher<'_>, value: Value) -> Option<Value> {
    let [is_nan, zero, x] = matcher.match_op(value, &Op::Where)?;
    (matcher.match_op(is_nan, &Op::Unary(Unary::IsNan))? == [x] && matcher.scalar(zero)? == 0.0)
        .then_some(x)
}

/// The operands and the factor of a scaled matrix product.
fn match_scores(matcher: &Matcher<'_>, scores: Value) -> Option<([Value; 2], f32)> {
    let remove_scaling = |value| {
        matcher
            .unshared(value)
            .and_then(|value| matcher.match_scaling(value))
            .unwrap_or((value, 1.0))
    };
    let (product, scale) = remove_scaling(scores);
    let [(query, query_scale), (key, key_scale)] =
        matcher.match_op(matcher.unshared(product)?, &Op::MatMul)?.map(remove_scaling);
    Some(([query, key], scale * query_scale * key_scale))
}
