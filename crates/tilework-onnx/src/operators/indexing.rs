//! Operators that rearrange elements.

use crate::translation::Node;
use tilework_graph::{Binary, Error, Op, PaddingMode};

pub(super) fn map_pad(node: &mut Node<'_>) -> Op {
    let modes = [
        ("constant", PaddingMode::Zeros),
        ("reflect", PaddingMode::Reflect),
        ("edge", PaddingMode::Replicate),
        ("wrap", PaddingMode::Circular),
    ];
    Op::Pad(node.take_choice("mode", &modes))
}

/// `Squeeze` and `Unsqueeze`.
pub(super) fn map_with_axes(node: &mut Node<'_>, op: Op) -> Op {
    node.move_attribute_to_input("axes", 13);
    op
}

pub(super) fn map_split(node: &mut Node<'_>) -> Op {
    node.move_attribute_to_input("split", 13);
    let (declared, actual) = (node.take_or("num_outputs", node.output_count), node.output_count);
    if declared != actual {
        let expected = format_args!("{actual}, the number of outputs");
        node.report_error(Error::invalid("num_outputs", expected, declared));
    }
    Op::Split { axis: node.take("axis") }
}

pub(super) fn map_scatter(node: &mut Node<'_>) -> Op {
    let reductions = [
        ("none", None),
        ("add", Some(Binary::Add)),
        ("mul", Some(Binary::Mul)),
        ("min", Some(Binary::Min)),
        ("max", Some(Binary::Max)),
    ];
    Op::ScatterNd { reduction: node.take_choice("reduction", &reductions) }
}
