//! Translates each ONNX operator, in each opset, to `tilework_graph::Op`s.

mod constants;
mod contrib;
mod dropout;
mod elementwise;
mod indexing;
mod normalization;
mod quantization;
mod recurrent;
mod reductions;
mod resize;
mod windows;

use crate::translation::Node;
use tilework_graph::{Activation, Binary, BlockOrder, Cell, Extremum, Op, Reduction, Unary, Value};

/// The oldest opset in which every operator has a supported form.
const MIN_COMPLETE_OPSET: i64 = 11;

/// The node's outputs, or `None` if its operator has been reported as unsupported.
pub(crate) fn translate_operator(node: &mut Node<'_>) -> Option<Vec<Value>> {
    let Node { op_type, opset, .. } = *node;
    if opset < get_min_opset(op_type) {
        let feature = format_args!("{op_type} in opset {opset} (convert to {MIN_COMPLETE_OPSET})");
        node.emitter.report_unsupported(feature);
        return None;
    }
    let outputs = expand_operator(node).or_else(|| map_operator(node).map(|op| node.emit(op)));
    if outputs.is_none() {
        node.emitter.report_unsupported(format_args!("operator {op_type}"));
    }
    outputs
}

/// The operators whose inputs changed before opset 11. Other changes only removed attributes, which
/// are reported by name.
fn get_min_opset(op_type: &str) -> i64 {
    match op_type {
        "Clip" | "Pad" | "Resize" => MIN_COMPLETE_OPSET,
        "Slice" | "TopK" => 10,
        "BatchNormalization" | "Dropout" | "GRU" | "LSTM" | "PRelu" | "RNN" => 7,
        "Cast" | "Reshape" | "Selu" | "Tile" => 6,
        _ => 0,
    }
}

/// The operators that are not always one `Op` on the node's own inputs.
fn expand_operator(node: &mut Node<'_>) -> Option<Vec<Value>> {
    Some(match node.op_type {
        "BatchNormalization" => normalization::expand_batch_normalization(node),
        "GroupNormalization" => normalization::expand_group_normalization(node),
        "LayerNormalization" => normalization::expand_layer_normalization(node),
        "Softmax" => normalization::expand_softmax(node, false),
        "LogSoftmax" => normalization::expand_softmax(node, true),
        "Min" => vec![elementwise::fold_inputs(node, Binary::Min)],
        "Max" => vec![elementwise::fold_inputs(node, Binary::Max)],
        "Sum" => vec![elementwise::fold_inputs(node, Binary::Add)],
        "Mean" => vec![elementwise::expand_mean(node)],
        "Cast" => vec![elementwise::expand_cast(node)],
        "CastLike" => vec![elementwise::expand_cast_like(node)],
        "Constant" => vec![constants::expand_constant(node)],
        "ConstantOfShape" => vec![constants::expand_constant_of_shape(node)],
        "Identity" => node.get_inputs::<1>().into(),
        "Dropout" => dropout::expand_dropout(node),
        _ => return contrib::expand_quantized_operator(node),
    })
}

fn map_operator(node: &mut Node<'_>) -> Option<Op> {
    Some(match node.op_type {
        "Conv" => Op::Conv(windows::take_convolution(node)),
        "ConvTranspose" => {
            Op::ConvTranspose(windows::take_convolution(node), windows::take_transposition(node))
        }
        "MaxPool" => Op::MaxPool {
            pooling: windows::take_pooling(node),
            column_major_indices: node.take("storage_order"),
        },
        "AveragePool" => Op::AveragePool {
            pooling: windows::take_pooling(node),
            count_include_pad: node.take("count_include_pad"),
        },
        "GlobalAveragePool" => Op::GlobalAveragePool,
        "GlobalMaxPool" => Op::GlobalMaxPool,
        "Gemm" => Op::Gemm {
            alpha: node.take_or("alpha", 1.0),
            beta: node.take_or("beta", 1.0),
            transpose_a: node.take("transA"),
            transpose_b: node.take("transB"),
        },
        "MatMul" => Op::MatMul,
        "LSTM" => {
            let cell = Cell::Lstm { input_forget: node.take("input_forget") };
            recurrent::map_recurrent(node, cell)
        }
        "GRU" => {
            let cell = Cell::Gru { linear_before_reset: node.take("linear_before_reset") };
            recurrent::map_recurrent(node, cell)
        }
        "RNN" => recurrent::map_recurrent(node, Cell::Rnn),
        "InstanceNormalization" => {
            Op::InstanceNormalization { epsilon: normalization::take_epsilon(node) }
        }
        "RMSNormalization" => Op::RmsNormalization {
            epsilon: normalization::take_epsilon(node),
            axis: node.take_or("axis", -1),
        },
        "LRN" => Op::Lrn {
            size: node.take_required("size"),
            alpha: node.take_or("alpha", 1e-4),
            beta: node.take_or("beta", 0.75),
            bias: node.take_or("bias", 1.0),
        },
        "Resize" => resize::map_resize(node),
        "DepthToSpace" => Op::DepthToSpace {
            block_size: node.take_required("blocksize"),
            order: take_block_order(node),
        },
        "SpaceToDepth" => Op::SpaceToDepth {
            block_size: node.take_required("blocksize"),
            order: take_block_order(node),
        },
        "Pad" => indexing::map_pad(node),

        "QuantizeLinear" => quantization::map_quantize(node),
        "DequantizeLinear" => quantization::map_dequantize(node),
        "DynamicQuantizeLinear" => Op::DynamicQuantizeLinear,
        "ConvInteger" => Op::ConvInteger(windows::take_convolution(node)),
        "MatMulInteger" => Op::MatMulInteger,
        "QLinearConv" => Op::QLinearConv(windows::take_convolution(node)),
        "QLinearMatMul" => Op::QLinearMatMul,

        "Add" => Op::Binary(Binary::Add),
        "Sub" => Op::Binary(Binary::Sub),
        "Mul" => Op::Binary(Binary::Mul),
        "Div" => Op::Binary(Binary::Div),
        "Pow" => Op::Binary(Binary::Pow),
        "Mod" => Op::Binary(if node.take("fmod") { Binary::Fmod } else { Binary::Remainder }),
        "PRelu" => Op::Binary(Binary::Prelu),
        "Equal" => Op::Binary(Binary::Equal),
        "Less" => Op::Binary(Binary::Less),
        "LessOrEqual" => Op::Binary(Binary::LessOrEqual),
        "Greater" => Op::Binary(Binary::Greater),
        "GreaterOrEqual" => Op::Binary(Binary::GreaterOrEqual),
        "And" => Op::Binary(Binary::And),
        "Or" => Op::Binary(Binary::Or),
        "Xor" => Op::Binary(Binary::Xor),
        "Neg" => Op::Unary(Unary::Neg),
        "Abs" => Op::Unary(Unary::Abs),
        "Sqrt" => Op::Unary(Unary::Sqrt),
        "Reciprocal" => Op::Unary(Unary::Reciprocal),
        "Exp" => Op::Unary(Unary::Exp),
        "Log" => Op::Unary(Unary::Log),
        "Sin" => Op::Unary(Unary::Sin),
        "Cos" => Op::Unary(Unary::Cos),
        "Erf" => Op::Unary(Unary::Erf),
        "Floor" => Op::Unary(Unary::Floor),
        "Ceil" => Op::Unary(Unary::Ceil),
        "Round" => Op::Unary(Unary::Round),
        "Sign" => Op::Unary(Unary::Sign),
        "Not" => Op::Unary(Unary::Not),
        "IsNaN" => Op::Unary(Unary::IsNan),
        "Selu" => Op::Unary(Unary::Selu {
            alpha: node.take_or("alpha", 1.673_263_2),
            gamma: node.take_or("gamma", 1.050_701),
        }),
        "Relu" => Op::Activation(Activation::Relu),
        "LeakyRelu" => Op::Activation(Activation::LeakyRelu { slope: node.take_or("alpha", 0.01) }),
        "Elu" => Op::Activation(Activation::Elu { alpha: node.take_or("alpha", 1.0) }),
        "Sigmoid" => Op::Activation(Activation::Sigmoid),
        "HardSigmoid" => Op::Activation(Activation::HardSigmoid {
            alpha: node.take_or("alpha", 0.2),
            beta: node.take_or("beta", 0.5),
        }),
        "HardSwish" => Op::Activation(Activation::HardSwish),
        "Tanh" => Op::Activation(Activation::Tanh),
        "Gelu" => {
            let forms = [("none", Activation::Gelu), ("tanh", Activation::GeluTanh)];
            Op::Activation(node.take_choice("approximate", &forms))
        }
        "Softplus" => Op::Activation(Activation::Softplus),
        "Mish" => Op::Activation(Activation::Mish),
        "Clip" => Op::Clip,
        "Where" => Op::Where,

        "ReduceSum" => reductions::map_reduce(node, Reduction::Sum),
        "ReduceMean" => reductions::map_reduce(node, Reduction::Mean),
        "ReduceMax" => reductions::map_reduce(node, Reduction::Max),
        "ReduceMin" => reductions::map_reduce(node, Reduction::Min),
        "ReduceProd" => reductions::map_reduce(node, Reduction::Product),
        "ReduceL2" => reductions::map_reduce(node, Reduction::L2),
        "ArgMax" => reductions::map_arg_reduce(node, Extremum::Max),
        "ArgMin" => reductions::map_arg_reduce(node, Extremum::Min),
        "CumSum" => Op::CumSum { exclusive: node.take("exclusive"), reverse: node.take("reverse") },
        "TopK" => reductions::map_top_k(node),
        "NonMaxSuppression" => {
            Op::NonMaxSuppression { center_point_box: node.take("center_point_box") }
        }

        "Shape" => Op::Shape { start: node.take("start"), end: node.take_or("end", i64::MAX) },
        "Size" => Op::Size,
        "Reshape" => Op::Reshape { allow_zero: node.take("allowzero") },
        "Flatten" => Op::Flatten { axis: node.take_or("axis", 1) },
        "Squeeze" => indexing::map_with_axes(node, Op::Squeeze),
        "Unsqueeze" => indexing::map_with_axes(node, Op::Unsqueeze),
        "Transpose" => Op::Transpose(node.take("perm")),
        "Concat" => Op::Concat { axis: node.take_required("axis") },
        "Split" => indexing::map_split(node),
        "Slice" => Op::Slice,
        "Gather" => Op::Gather { axis: node.take("axis") },
        "GatherElements" => Op::GatherElements { axis: node.take("axis") },
        "GatherND" => Op::GatherNd { batch_dims: node.take("batch_dims") },
        "ScatterND" => indexing::map_scatter(node),
        "Expand" => Op::Expand,
        "Tile" => Op::Tile,
        "Range" => constants::map_range(node),
        "NonZero" => Op::NonZero,
        "Trilu" => Op::Trilu { upper: node.take_or("upper", true) },
        "RandomNormalLike" => constants::map_random_normal(node),
        _ => return None,
    })
}

fn take_block_order(node: &mut Node<'_>) -> BlockOrder {
    node.take_choice("mode", &[("DCR", BlockOrder::Dcr), ("CRD", BlockOrder::Crd)])
}
