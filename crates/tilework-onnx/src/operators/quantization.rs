//! `QuantizeLinear` and `DequantizeLinear`.

use crate::translation::Node;
use tilework_graph::{DataType, Op};

pub(super) fn map_quantize(node: &mut Node<'_>) -> Op {
    // `saturate` concerns only 8-bit floating-point outputs.
    node.take_optional::<bool>("saturate");
    require_f32(node, "precision");
    let data_type = match (node.take("output_dtype"), node.get_optional_input(2)) {
        (0, Some(zero_point)) => node.emitter.data_type(zero_point),
        (0, None) => DataType::U8,
        (code, _) => node.convert_type("output_dtype", code),
    };
    Op::QuantizeLinear {
        axis: node.take_or("axis", 1),
        block_size: node.take("block_size"),
        data_type,
    }
}

pub(super) fn map_dequantize(node: &mut Node<'_>) -> Op {
    require_f32(node, "output_dtype");
    Op::DequantizeLinear { axis: node.take_or("axis", 1), block_size: node.take("block_size") }
}

/// Takes an attribute that names a floating-point type, or is 0 for the default.
fn require_f32(node: &mut Node<'_>, name: &'static str) {
    let code = node.take(name);
    if code != 0
        && let data_type = node.convert_type(name, code)
        && data_type != DataType::F32
    {
        node.report_unsupported(format_args!("{name} = {data_type}"));
    }
}
