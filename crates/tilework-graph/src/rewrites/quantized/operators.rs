//! Recognises the operators without weights that have 8-bit kernels.

use crate::graph::{Node, Op, Operation, Requantized, Value};
use crate::rewrites::matcher::Matcher;
use tilework_core::Activation;
use tilework_core::epilogue::ClampRange;
use tilework_ops::Binary;

pub(in crate::rewrites) fn recognize_requantized(
    matcher: &Matcher<'_>,
    value: Value,
) -> Option<Node> {
    let (real, output_format) = matcher.match_quantize(value)?;
    let (result, activation) = matcher.skip_activation(real);
    let node =
        Some(matcher.node(matcher.unshared(result)?)).filter(|n| n.output_types.len() == 1)?;
    let tensor_count = match node.op()? {
        Op::Binary(Binary::Add) if ClampRange::of(&activation).is_some() => 2,
        _ if activation != Activation::Identity => return None,
        Op::Binary(Binary::Add) | Op::Concat { .. } => node.inputs.len(),
        Op::MaxPool { .. }
        | Op::AveragePool { .. }
        | Op::Resize(_)
        | Op::Reshape { .. }
        | Op::Flatten { .. }
        | Op::Squeeze
        | Op::Unsqueeze
        | Op::Transpose(_)
        | Op::Slice => 1,
        _ => return None,
    };
    let (mut inputs, mut input_formats) = (node.inputs.clone(), Vec::new());
    for input in inputs[..tensor_count].iter_mut().flatten() {
        let (bytes, format) = matcher.match_dequantize(*input)?;
        *input = bytes;
        input_formats.push(format);
    }
    let settings = Requantized { op: node.op()?.clone(), input_formats, activation, output_format };
    let operation = Operation::Requantized(Box::new(settings));
    Some(Node { name: node.name.clone(), ..matcher.create_node(value, operation, &inputs) })
}
