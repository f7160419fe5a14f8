//! Evaluates the nodes whose inputs are all constants.

use crate::graph::{Graph, Node, Op, Operation};
use crate::lowering::{FoldLimits, Lowering};
use crate::tensor::Tensor;
use std::sync::Arc;
use tilework_core::Result;

/// Folding may read and write this much, and [`WORK_PER_CONSTANT_BYTE`] times the constants' size.
/// That bounds the time and memory that a small file can cost. Calls compute whatever is left.
const BASE_WORK_BYTES: usize = 256 << 20;
const WORK_PER_CONSTANT_BYTE: usize = 16;

/// It leaves the operators for which `is_kept`.
pub(super) fn fold_constants(
    graph: &mut Graph,
    memory_limit: usize,
    is_kept: fn(&Op) -> bool,
) -> Result<()> {
    let mut use_counts = graph.remove_unused_nodes();
    let is_unconditional = graph.mark_unconditional_nodes();
    let constant_bytes: usize = graph.nodes.iter().map(count_constant_bytes).sum();
    let mut remaining_bytes =
        constant_bytes.saturating_mul(WORK_PER_CONSTANT_BYTE).saturating_add(BASE_WORK_BYTES);
    for index in 0..graph.nodes.len() {
        let node = &graph.nodes[index];
        let inputs = node
            .inputs
            .iter()
            .map(|input| input.map_or(Some(None), |value| graph.constant(value).map(Some)));
        let Some(inputs) = inputs
            .collect::<Option<Vec<_>>>()
            .filter(|_| node.op().is_some_and(|op| is_foldable(op) && !is_kept(op)))
        else {
            continue;
        };
        let input_bytes = inputs
            .iter()
            .flatten()
            .map(|tensor| tensor.as_bytes().len())
            .fold(0, usize::saturating_add);
        let Some(budget) = remaining_bytes.checked_sub(input_bytes) else { continue };
        let mut lowering = Lowering::new(
            memory_limit,
            FoldLimits { max_step_bytes: usize::MAX, remaining_bytes: budget },
        );
        let outputs = evaluate_node(&mut lowering, node, &inputs);
        remaining_bytes = lowering.fold_limits.remaining_bytes;
        match outputs {
            Ok(Some(tensors)) => {
                for input in graph.nodes[index].remove().into_iter().flatten() {
                    use_counts[input.node] -= 1;
                    if use_counts[input.node] == 0 {
                        graph.nodes[input.node].remove();
                    }
                }
                graph.nodes[index].operation = Operation::Constants(tensors);
            }
            // An error in a branch matters only to a call that selects it.
            Err(error) if is_unconditional[index] => return Err(error),
            Ok(None) | Err(_) => {}
        }
    }
    Ok(())
}

fn count_constant_bytes(node: &Node) -> usize {
    match &node.operation {
        Operation::Constants(tensors) => tensors.iter().map(|tensor| tensor.as_bytes().len()).sum(),
        _ => 0,
    }
}

/// Whether the operator is deterministic, and takes time about linear in the size of its tensors.
fn is_foldable(op: &Op) -> bool {
    !matches!(
        op,
        Op::Conv(_)
            | Op::ConvTranspose(..)
            | Op::MaxPool { .. }
            | Op::AveragePool { .. }
            | Op::Gemm { .. }
            | Op::MatMul
            | Op::Recurrent(_)
            | Op::Attention { .. }
            | Op::Lrn { .. }
            | Op::Resize(_)
            | Op::NonMaxSuppression { .. }
            | Op::RandomNormalLike { .. }
            | Op::If
    )
}

/// Returns `None` if the lowering's limits do not allow the work.
fn evaluate_node(
    lowering: &mut Lowering,
    node: &Node,
    inputs: &[Option<&Arc<Tensor>>],
) -> Result<Option<Vec<Arc<Tensor>>>> {
    let views = inputs
        .iter()
        .map(|input| input.map(|tensor| lowering.declare_constant(Arc::clone(tensor))).transpose());
    let views = views.collect::<Result<Vec<_>>>()?;
    let outputs = lowering.lower_node(node, &views)?;
    if outputs.iter().any(|output| lowering.find_constant(output).is_none()) {
        return Ok(None);
    }
    outputs
        .into_iter()
        .map(|output| lowering.read_tensor(output, output.data_type).map(Some))
        .collect()
}
