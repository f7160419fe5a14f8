//! Reductions and `TopK`.

use crate::translation::Node;
use tilework_graph::{Extremum, Op, Reduction};

pub(super) fn map_reduce(node: &mut Node<'_>, reduction: Reduction) -> Op {
    node.move_attribute_to_input("axes", if reduction == Reduction::Sum { 13 } else { 18 });
    Op::Reduce {
        reduction,
        keep_dims: node.take_or("keepdims", true),
        noop_with_empty_axes: node.take("noop_with_empty_axes"),
    }
}

pub(super) fn map_arg_reduce(node: &mut Node<'_>, extremum: Extremum) -> Op {
    Op::ArgReduce {
        extremum,
        axis: node.take("axis"),
        keep_dims: node.take_or("keepdims", true),
        select_last_index: node.take("select_last_index"),
    }
}

pub(super) fn map_top_k(node: &mut Node<'_>) -> Op {
    // Without `sorted` any order is valid, including the sorted one.
    node.take::<bool>("sorted");
    Op::TopK { axis: node.take_or("axis", -1), largest: node.take_or("largest", true) }
}
