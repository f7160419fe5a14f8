//! Recognises group normalization in the form that PyTorch exports: an instance normalization of the
//! input reshaped to `[batch, groups, -1]`. That reshape would force images out of NHWC.

use super::matcher::Matcher;
use crate::graph::{Node, Op, Operation, Value};
use tilework_ops::MAX_RANK;

pub(super) fn recognize_group_norm(matcher: &Matcher<'_>, value: Value) -> Option<Node> {
    let &Op::Reshape { .. } = matcher.op(value)? else { return None };
    let [normalized, output_shape] = [0, 1].map(|index| matcher.node(value).input(index));
    let norm = matcher.node(matcher.unshared(normalized?)?);
    let &Op::InstanceNormalization { epsilon } = norm.op()? else { return None };
    let count_equal = |index, expected| {
        let values = matcher.constant(norm.input(index)?)?.as_slice::<f32>().ok()?;
        values.iter().all(|&value| value == expected).then_some(values.len())
    };
    let groups =
        count_equal(1, 1.0).filter(|&groups| groups > 0 && count_equal(2, 0.0) == Some(groups))?;
    let [x, group_shape] = matcher.match_op(norm.input(0)?, &Op::Reshape { allow_zero: false })?;
    let read_list = |value| matcher.constant(value)?.as_slice::<i64>().ok();
    if read_list(group_shape)? != [0, groups as i64, -1] {
        return None;
    }
    let output_shape = match (matcher.op(output_shape?), read_list(output_shape?)) {
        (Some(&Op::Shape { start: 0, end }), _) if end >= MAX_RANK as i64 => {
            (matcher.node(output_shape?).input(0)? == x).then_some(None)?
        }
        (_, Some(lengths)) if !lengths.contains(&0) => output_shape,
        _ => return None,
    };
    Some(matcher.create_node(
        value,
        Operation::StandardizeGroups { groups, epsilon },
        &[Some(x), output_shape],
    ))
}
