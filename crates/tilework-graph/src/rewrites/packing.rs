//! Packs each layer whose weights are constants, and frees the originals as it goes.

use crate::graph::{Graph, Node, Op, Operation, QuantizedProduct, Value};
use crate::layers::{
    BinaryConvolution, Layer, LinearWeights, find_output_axis, list_weight_inputs,
    needs_input_shape,
};
use crate::tensor::Tensor;
use gemm_pack::Isa;
use std::sync::Arc;
use tilework_core::{Error, Result};
use tilework_ops::Unary;

/// Layers that share a constant pack it separately, so a small graph could need any amount.
pub(super) fn check_weight_bytes(graph: &Graph, memory_limit: usize) -> Result<()> {
    let all_weights = graph
        .nodes
        .iter()
        .filter_map(|node| find_packable_weights(graph, node))
        .flatten()
        .flatten();
    let bytes = all_weights.map(|tensor| tensor.as_bytes().len()).fold(0, usize::saturating_add);
    if bytes > memory_limit {
        let reason =
            format_args!("the layers need {bytes} bytes, over the memory limit of {memory_limit}");
        return Err(Error::unsupported("weights", reason));
    }
    Ok(())
}

pub(super) fn pack_layers(graph: &mut Graph, isa: Isa) -> Result<()> {
    let mut use_counts = graph.remove_unused_nodes();
    for index in 0..graph.nodes.len() {
        let node = &graph.nodes[index];
        if node.op().is_some_and(needs_input_shape) {
            continue;
        }
        let Some(parameters) = find_packable_weights(graph, node) else { continue };
        let (weight_inputs, mut inputs) = (list_weight_inputs(node), node.inputs.clone());
        let layer = match pack_binary_convolution(graph, node, &parameters, isa) {
            Some((layer, x)) => {
                use_counts[x.node] += 1;
                inputs[0] = Some(x);
                layer
            }
            None => Layer::pack(node, &parameters, &[], isa)
                .map_err(|error| node.describe_error(error))?,
        };
        for weights in weight_inputs.iter().filter_map(|&position| inputs.get_mut(position)?.take())
        {
            use_counts[weights.node] -= 1;
            if use_counts[weights.node] == 0 {
                graph.nodes[weights.node].remove();
            }
        }
        let node = &mut graph.nodes[index];
        (node.operation, node.inputs, node.affine) = (Operation::Layer(layer), inputs, None);
    }
    graph.remove_unused_nodes();
    Ok(())
}

/// The weight inputs of `node` by index, if it is a layer and they are all constants.
pub(super) fn find_packable_weights(
    graph: &Graph,
    node: &Node,
) -> Option<Vec<Option<Arc<Tensor>>>> {
    let mut parameters = vec![None; list_weight_inputs(node).last()? + 1];
    for &index in list_weight_inputs(node) {
        if let Some(value) = node.input(index) {
            parameters[index] = Some(Arc::clone(graph.constant(value)?));
        }
    }
    if let Some(product) = node.quantized_product() {
        find_output_axis(&product.op, parameters[QuantizedProduct::WEIGHTS].as_ref()?.shape())?;
        // The input and the output of a packed matrix product have one scale and one zero point.
        let is_scalar = |value: Value| match graph.constant(value) {
            Some(tensor) => matches!(tensor.shape(), [] | [1]),
            None => {
                value.output > 0 && graph.nodes[value.node].op() == Some(&Op::DynamicQuantizeLinear)
            }
        };
        let formats = [
            QuantizedProduct::INPUT_SCALE,
            QuantizedProduct::INPUT_ZERO_POINT,
            QuantizedProduct::OUTPUT_SCALE,
            QuantizedProduct::OUTPUT_ZERO_POINT,
        ];
        let has_scalar_formats =
            formats.iter().all(|&index| node.input(index).is_none_or(is_scalar));
        return (product.is_convolution() || has_scalar_formats).then_some(parameters);
    }
    if let Some(op @ (Op::Gemm { .. } | Op::MatMul)) = node.op() {
        LinearWeights::count_outputs(op, parameters[1].as_deref()?, parameters[2].as_deref())?;
    }
    Some(parameters)
}

/// The binary form of a convolution of ±1 or 0, and the value whose signs it takes.
fn pack_binary_convolution(
    graph: &Graph,
    node: &Node,
    parameters: &[Option<Arc<Tensor>>],
    isa: Isa,
) -> Option<(Layer, Value)> {
    let (Op::Conv(settings), input) = (node.op()?, node.input(0)?) else { return None };
    let producer = &graph.nodes[input.node];
    let is_unit = |index| {
        let tensor = producer.input(index).and_then(|value| graph.constant(value));
        tensor
            .and_then(|tensor| tensor.as_slice::<f32>().ok())
            .is_some_and(|values| matches!(values, [1.0 | -1.0]))
    };
    let x = match producer.op()? {
        Op::Unary(Unary::Sign) => producer.input(0)?,
        Op::Where if is_unit(1) && is_unit(2) => input,
        _ => return None,
    };
    let layer = BinaryConvolution::try_pack(
        settings,
        parameters[1].as_deref()?,
        parameters[2].as_deref(),
        node.affine.as_deref(),
        isa,
    )?;
    Some((Layer::BinaryConv(Arc::new(layer)), x))
}
