//! Moves zero padding into the convolution that follows it.

use super::matcher::Matcher;
use crate::graph::{Node, Op, Operation, Value, WindowPadding};
use tilework_ops::PaddingMode;

pub(super) fn absorb_padding(matcher: &Matcher<'_>, value: Value) -> Option<Node> {
    let (mut node, Op::Conv(settings)) = (matcher.node(value).clone(), matcher.op(value)?) else {
        return None;
    };
    let padded = node.input(0)?;
    let [x, amounts] = matcher.match_op(padded, &Op::Pad(PaddingMode::Zeros))?;
    let pad = matcher.node(padded);
    if pad.input(3).is_some() || pad.input(2).is_some_and(|fill| matcher.scalar(fill) != Some(0.0))
    {
        return None;
    }
    let rank = matcher.constant(node.input(1)?)?.shape().len();
    let amounts = matcher
        .constant(amounts)?
        .as_slice::<i64>()
        .ok()
        .filter(|amounts| amounts.len() == 2 * rank)?;
    let (before, after) = amounts.split_at(rank);
    let spatial_amounts = before.strip_prefix(&[0, 0])?.iter().chain(after.strip_prefix(&[0, 0])?);
    let WindowPadding::Explicit(own_sides) = &settings.window.padding else { return None };
    let own_sides = match own_sides[..] {
        [] => vec![0; 2 * rank - 4],
        [side] => vec![side; 2 * rank - 4],
        _ => Some(own_sides.clone()).filter(|sides| sides.len() == 2 * rank - 4)?,
    };
    let sides = spatial_amounts
        .zip(own_sides)
        .map(|(&amount, side)| usize::try_from(amount).ok()?.checked_add(side));
    let mut settings = settings.clone();
    settings.window.padding = WindowPadding::Explicit(sides.collect::<Option<_>>()?);
    (node.operation, node.inputs[0]) = (Operation::Op(Op::Conv(settings)), Some(x));
    Some(node)
}
