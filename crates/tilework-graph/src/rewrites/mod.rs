//! The rewrites that do not depend on the inputs' shapes. They run once, when the model is built.
//!
//! Each takes time linear in the node count. It replaces the last node of a pattern, and leaves the
//! others to be removed if nothing else reads them.

mod activations;
mod affine;
mod attention;
mod constants;
mod group_norm;
mod layer_norm;
mod matcher;
mod packing;
mod padding;
mod quantized;

use crate::graph::{Graph, Op};
use crate::tensor::DataType;
use gemm_pack::Isa;
use matcher::{rewrite_nodes, rewrite_nodes_of_type};
use tilework_core::Result;

pub(crate) fn rewrite_graph(graph: &mut Graph, memory_limit: usize, isa: Isa) -> Result<()> {
    // Weights stay quantised until their layers are recognised.
    let is_dequantization = |op: &Op| matches!(op, Op::DequantizeLinear { .. });
    constants::fold_constants(graph, memory_limit, is_dequantization)?;
    if graph.nodes.iter().any(|node| node.op().is_some_and(is_dequantization)) {
        rewrite_nodes(graph, quantized::recognize_product);
        constants::fold_constants(graph, memory_limit, |_| false)?;
    }
    rewrite_nodes(graph, quantized::absorb_scales);
    packing::check_weight_bytes(graph, memory_limit)?;
    rewrite_nodes(graph, activations::recognize_activation);
    rewrite_nodes(graph, layer_norm::recognize_layer_norm);
    rewrite_nodes(graph, group_norm::recognize_group_norm);
    rewrite_nodes(graph, attention::recognize_attention);
    rewrite_nodes(graph, padding::absorb_padding);
    rewrite_nodes(graph, affine::absorb_affine);
    for rewrite in [
        quantized::convert_large_bias,
        quantized::absorb_quantization,
        quantized::recognize_table,
        quantized::recognize_requantized,
    ] {
        rewrite_nodes_of_type(graph, DataType::is_quantized, rewrite);
    }
    packing::pack_layers(graph, isa)
}
