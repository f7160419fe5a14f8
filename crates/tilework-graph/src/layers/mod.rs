//! The operators that have weights, in their packed form. All plans of a model share them.

mod binary;
mod convolution;
mod linear;
mod quantized;
mod recurrent;
mod window;

pub(crate) use binary::BinaryConvolution;
pub(crate) use convolution::{ConvCall, ConvLayer, pack_convolution};
pub(crate) use linear::LinearWeights;
pub(crate) use quantized::{QuantizedLayer, describe_format, read_format};
pub(crate) use recurrent::{RecurrentLayer, pack_recurrent};
pub(crate) use window::{SpatialRank, SpatialWindow, to_dims, to_shape};

use crate::graph::{Node, Op, Operation};
use crate::tensor::Tensor;
use gemm_pack::Isa;
use std::sync::Arc;
use tilework_core::Result;

#[derive(Clone, Debug)]
pub(crate) enum Layer {
    Conv(Arc<dyn ConvLayer>),
    BinaryConv(Arc<BinaryConvolution>),
    Linear(Arc<LinearWeights>),
    Quantized(Arc<QuantizedLayer>),
    Recurrent(Arc<dyn RecurrentLayer>),
}

impl Layer {
    /// Packs `node`, whose [weight inputs](list_weight_inputs) `parameters` holds by index.
    /// `input_shape` is required if [`needs_input_shape`].
    pub fn pack(
        node: &Node,
        parameters: &[Option<Arc<Tensor>>],
        input_shape: &[usize],
        isa: Isa,
    ) -> Result<Self> {
        if let Some(product) = node.quantized_product() {
            return Ok(Self::Quantized(Arc::new(QuantizedLayer::pack(
                node, product, parameters, isa,
            )?)));
        }
        let get = |index: usize| parameters.get(index).and_then(Option::as_deref);
        let (weights, affine) =
            (get(1).expect("weights are a required input"), node.affine.as_deref());
        Ok(match node.op().expect("the node has weights") {
            Op::Conv(settings) => {
                Self::Conv(pack_convolution(settings, None, weights, get(2), affine, isa)?)
            }
            Op::ConvTranspose(settings, transposition) => {
                let transposition = Some((transposition, input_shape));
                Self::Conv(pack_convolution(settings, transposition, weights, get(2), affine, isa)?)
            }
            Op::Recurrent(settings) => {
                Self::Recurrent(pack_recurrent(settings, [1, 2, 3, 7].map(get), isa)?)
            }
            op => Self::Linear(Arc::new(LinearWeights::pack(op, weights, get(2), affine, isa)?)),
        })
    }

    pub fn packed_bytes(&self) -> usize {
        match self {
            Self::Conv(layer) => layer.packed_bytes(),
            Self::BinaryConv(layer) => layer.packed_bytes(),
            Self::Linear(layer) => layer.matrix.bytes(),
            Self::Quantized(layer) => layer.packed_bytes(),
            Self::Recurrent(layer) => layer.packed_bytes(),
        }
    }
}

/// The indices of the inputs that packing consumes.
pub(crate) fn list_weight_inputs(node: &Node) -> &'static [usize] {
    match &node.operation {
        Operation::Op(Op::Conv(_) | Op::ConvTranspose(..) | Op::Gemm { .. } | Op::MatMul) => {
            &[1, 2]
        }
        Operation::Op(Op::Recurrent(_)) => &[1, 2, 3, 7],
        Operation::QuantizedProduct(_) => &[3, 4, 5, 6, 7, 8],
        _ => &[],
    }
}

/// The axis of the output channels in weights of `shape`, if `op` has an 8-bit kernel for them.
pub(crate) fn find_output_axis(op: &Op, shape: &[usize]) -> Option<usize> {
    match (op, shape.len()) {
        _ if shape.contains(&0) => None,
        (Op::Conv(_), 3 | 4) => Some(0),
        (Op::ConvTranspose(..), 3 | 4) | (Op::MatMul, 2) => Some(1),
        (&Op::Gemm { alpha: 1.0, beta: 1.0, transpose_a: false, transpose_b }, 2) => {
            Some(usize::from(!transpose_b))
        }
        _ => None,
    }
}

/// Whether the layer's padding depends on its input's size, so that each plan packs it.
pub(crate) fn needs_input_shape(op: &Op) -> bool {
    matches!(op, Op::ConvTranspose(settings, transposition)
        if !transposition.output_shape.is_empty() || settings.window.padding.is_same())
}
