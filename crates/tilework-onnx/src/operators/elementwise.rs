//! Variadic operators and casts.

use crate::file::ElementType;
use crate::translation::Node;
use tilework_graph::{Binary, DataType, Op, Value};

/// Combines all inputs with `function`, from left to right.
pub(super) fn fold_inputs(node: &mut Node<'_>, function: Binary) -> Value {
    (1..node.inputs.len()).fold(node.get_input(0), |result, index| {
        let operand = node.get_input(index);
        node.apply(Op::Binary(function), &[result, operand])
    })
}

pub(super) fn expand_mean(node: &mut Node<'_>) -> Value {
    let inputs = [fold_inputs(node, Binary::Add), node.add_scalar(node.inputs.len() as f32)];
    node.apply(Op::Binary(Binary::Div), &inputs)
}

pub(super) fn expand_cast(node: &mut Node<'_>) -> Value {
    let [x] = node.get_inputs();
    let code = node.take_required("to");
    // Models widen floats to f64 for a few steps, and those run in f32. Integers would lose digits.
    let is_widening =
        ElementType(code) == ElementType::F64 && node.emitter.data_type(x) == DataType::F32;
    let data_type = if is_widening { DataType::F32 } else { node.convert_type("to", code) };
    add_cast(node, x, data_type)
}

pub(super) fn expand_cast_like(node: &mut Node<'_>) -> Value {
    let [x, like] = node.get_inputs();
    add_cast(node, x, node.emitter.data_type(like))
}

fn add_cast(node: &mut Node<'_>, x: Value, data_type: DataType) -> Value {
    // These affect only casts to 8-bit floats, which are unsupported.
    node.take::<bool>("saturate");
    node.take::<String>("round_mode");
    if node.emitter.data_type(x) == data_type { x } else { node.apply(Op::Cast(data_type), &[x]) }
}
