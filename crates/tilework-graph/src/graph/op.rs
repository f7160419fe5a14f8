//! The operators that a graph is built from.

use super::settings::{Convolution, Pooling, Recurrence, Resizing, Transposition};
use crate::tensor::DataType;
use tilework_ops::{Activation, Binary, BlockOrder, Extremum, PaddingMode, Reduction, Unary};

/// An operator and its attributes.
///
/// Inputs, outputs and semantics are those of the ONNX operator of the same name, in its latest
/// opset: images are `[batch, channels, ..spatial axes]`, and a negative axis counts from the end.
/// Each variant lists its inputs, with `?` after the optional ones.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are ONNX's attributes")]
pub enum Op {
    /// `x, weights, bias?`, with one to three spatial axes.
    Conv(Convolution),
    /// `x, weights, bias?`.
    ConvTranspose(Convolution, Transposition),
    /// `x`. A second output holds the indices of the maxima.
    MaxPool { pooling: Pooling, column_major_indices: bool },
    /// `x`.
    AveragePool { pooling: Pooling, count_include_pad: bool },
    /// `x`.
    GlobalAveragePool,
    /// `x`.
    GlobalMaxPool,
    /// `a, b, c?`.
    Gemm { alpha: f32, beta: f32, transpose_a: bool, transpose_b: bool },
    /// `a, b`.
    MatMul,
    /// `LSTM`, `GRU` or `RNN`: `x, w, r, bias?, lengths?, initial_h?, initial_c?, peepholes?`. The
    /// outputs are `y`, `h` and, for an LSTM, `c`.
    Recurrent(Recurrence),
    /// `query, key, value, mask?`: `softmax(scale · query · key + mask) · value`. The key is
    /// transposed: its last axis is the sequence. A query whose keys are all masked gets zeros.
    Attention { scale: f32 },

    /// `x, scale, zero_point?`. A vector of parameters is along `axis`. With a `block_size` other than
    /// 0, they have an element for each block along it. `data_type` is `U8` or `I8`.
    QuantizeLinear { axis: i64, block_size: usize, data_type: DataType },
    /// `x, scale, zero_point?`, with parameters as for `QuantizeLinear`. `x` may be i32 too.
    DequantizeLinear { axis: i64, block_size: usize },
    /// `x`. The outputs are the u8 elements, their scale and their zero point.
    DynamicQuantizeLinear,
    /// `x, weights, x_zero_point?, weight_zero_points?`, with one or two spatial axes.
    ConvInteger(Convolution),
    /// `a, b, a_zero_point?, b_zero_point?`.
    MatMulInteger,
    /// `x, x_scale, x_zero_point, weights, weight_scales, weight_zero_points, y_scale, y_zero_point,
    /// bias?`, with one or two spatial axes.
    QLinearConv(Convolution),
    /// As `QLinearConv`, without a bias.
    QLinearMatMul,

    /// `x, scale, bias, mean, variance`.
    BatchNormalization { epsilon: f32 },
    /// `x, scale, bias`.
    InstanceNormalization { epsilon: f32 },
    /// `x, scale, bias`, with a scale and a bias for each channel.
    GroupNormalization { epsilon: f32, groups: usize },
    /// `x, scale?, bias?`, over the axes from `axis` on.
    LayerNormalization { epsilon: f32, axis: i64 },
    /// `x, scale?`, over the axes from `axis` on.
    RmsNormalization { epsilon: f32, axis: i64 },
    /// `x`.
    Lrn { size: usize, alpha: f32, beta: f32, bias: f32 },
    /// `x`. With `log` it is `LogSoftmax`.
    Softmax { axis: i64, log: bool },
    /// `x, roi?, scales?, sizes?`.
    Resize(Resizing),
    /// `x`.
    DepthToSpace { block_size: usize, order: BlockOrder },
    /// `x`.
    SpaceToDepth { block_size: usize, order: BlockOrder },
    /// `x, pads, value?, axes?`. [`PaddingMode::Zeros`] pads with `value`.
    Pad(PaddingMode),

    /// `x`. `Not` and `IsNan` give booleans.
    Unary(Unary),
    /// `x`. For a PReLU, use [`Binary::Prelu`].
    Activation(Activation),
    /// `a, b`, broadcast. Comparisons and logical functions give booleans. Integers wrap, and their
    /// division truncates.
    Binary(Binary),
    /// `x, min?, max?`.
    Clip,
    /// `condition, if_true, if_false`, broadcast.
    Where,
    /// `x`.
    Cast(DataType),

    /// `x, axes?`.
    Reduce { reduction: Reduction, keep_dims: bool, noop_with_empty_axes: bool },
    /// `ArgMax` or `ArgMin`: `x`.
    ArgReduce { extremum: Extremum, axis: i64, keep_dims: bool, select_last_index: bool },
    /// `x, axis`.
    CumSum { exclusive: bool, reverse: bool },
    /// `x, k`. The outputs are the sorted values and their indices.
    TopK { axis: i64, largest: bool },
    /// `boxes, scores, max_boxes_per_class?, iou_threshold?, score_threshold?`.
    NonMaxSuppression { center_point_box: bool },

    /// `x`. The range of axes is clamped to the rank.
    Shape { start: i64, end: i64 },
    /// `x`.
    Size,
    /// `x, shape`.
    Reshape { allow_zero: bool },
    /// `x`.
    Flatten { axis: i64 },
    /// `x, axes?`.
    Squeeze,
    /// `x, axes`.
    Unsqueeze,
    /// `x`. An empty permutation reverses the axes.
    Transpose(Vec<usize>),
    /// One or more inputs.
    Concat { axis: i64 },
    /// `x, lengths?`, into as many parts as the node has outputs.
    Split { axis: i64 },
    /// `x, starts, ends, axes?, steps?`.
    Slice,
    /// `x, indices`.
    Gather { axis: i64 },
    /// `x, indices`.
    GatherElements { axis: i64 },
    /// `x, indices`.
    GatherNd { batch_dims: usize },
    /// `x, indices, updates`. The reduction is `Add`, `Mul`, `Min` or `Max`.
    ScatterNd { reduction: Option<Binary> },
    /// `x, shape`. On a scalar it is `ConstantOfShape`.
    Expand,
    /// `x, repeats`.
    Tile,
    /// `start, limit, delta`.
    Range,
    /// `x`.
    NonZero,
    /// `x, diagonal?`.
    Trilu { upper: bool },
    /// `x`. With a seed, every call draws the same values.
    RandomNormalLike { mean: f32, scale: f32, seed: Option<u64> },
    /// `condition, if_true, if_false`. Only the nodes that the selected input needs are run, so the
    /// other input may have another shape, or be invalid for the call's shapes.
    If,
}
