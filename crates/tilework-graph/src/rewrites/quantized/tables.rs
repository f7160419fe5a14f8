//! Replaces element-wise functions of one 8-bit tensor with lookup tables.

use crate::graph::{Node, Op, Operation, Value};
use crate::rewrites::matcher::Matcher;
use gemm_pack::Isa;
use tilework_ops::{Binary, Elementwise, Quantizer, TensorMut};

/// The longest path of real operators in a table. It bounds the work for each node.
const MAX_DEPTH: usize = 4;

/// A real tensor, as its value for each element of `source`. Without a source it is a scalar.
struct Table {
    source: Option<Value>,
    values: [f32; 256],
}

pub(in crate::rewrites) fn recognize_table(matcher: &Matcher<'_>, value: Value) -> Option<Node> {
    let (real, format) = matcher.match_quantize(value)?;
    let (Table { source, values }, mut entries) = (tabulate(matcher, real, MAX_DEPTH)?, [0; 256]);
    Quantizer::new().quantize(&values, &mut entries, format).ok()?;
    let (source, operation) = (source?, Operation::Lookup(Box::new(entries)));
    matcher
        .keeps_shape(value, source)
        .then(|| matcher.create_node(value, operation, &[Some(source)]))
}

fn tabulate(matcher: &Matcher<'_>, value: Value, depth: usize) -> Option<Table> {
    if let Some(scalar) = matcher.scalar(value) {
        return Some(Table { source: None, values: [scalar; 256] });
    }
    if let Some((bytes, format)) = matcher.match_dequantize(value) {
        let (source, entries) = match &matcher.node(bytes).operation {
            Operation::Lookup(entries) => (matcher.node(bytes).input(0), **entries),
            _ => (Some(bytes), std::array::from_fn(|bits| bits as u8)),
        };
        let mut values = [0.0; 256];
        Quantizer::new().dequantize(&entries, format, &mut values).ok()?;
        return Some(Table { source, values });
    }
    let depth = depth.checked_sub(1)?;
    if let Some((x, activation)) = matcher.match_activation(value) {
        // The portable functions give the same table on every CPU.
        let chain =
            Elementwise::builder().activation(activation).isa(Isa::Portable).build().ok()?;
        let mut table = tabulate(matcher, x, depth)?;
        chain.forward_in_place(TensorMut::new(&mut table.values, &[256]).ok()?, &[]).ok()?;
        return Some(table);
    }
    let function: fn(f32, f32) -> f32 = match matcher.op(value)? {
        Op::Binary(Binary::Add) => |a, b| a + b,
        Op::Binary(Binary::Sub) => |a, b| a - b,
        Op::Binary(Binary::Mul) => |a, b| a * b,
        Op::Binary(Binary::Div) => |a, b| a / b,
        _ => return None,
    };
    let tabulate_input = |index| tabulate(matcher, matcher.node(value).input(index)?, depth);
    let (a, b) = (tabulate_input(0)?, tabulate_input(1)?);
    let values = std::array::from_fn(|index| function(a.values[index], b.values[index]));
    (a.source.zip(b.source).is_none_or(|(a, b)| a == b))
        .then_some(Table { source: a.source.or(b.source), values })
}
