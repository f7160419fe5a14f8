//! The number and the types of each operator's inputs and outputs.

use super::op::Op;
use super::settings::Cell;
use crate::tensor::DataType::{self, Bool, F32, I32, I64, U8};
use tilework_core::{Error, Result};
use tilework_ops::{Activation, Binary, Unary};

/// The most outputs of a split.
const MAX_SPLIT_COUNT: usize = 1 << 16;

/// The types that an input accepts.
#[derive(Clone, Copy)]
enum Accepts {
    Any,
    Float,
    Numeric,
    Index,
    Boolean,
    Quantized,
    /// Quantised, or i32.
    Integer,
    Int32,
    /// The type of the input with this index.
    Like(usize),
}

/// What an operator takes, of which the first `required_count` must be present.
struct Signature {
    inputs: &'static [Accepts],
    required_count: usize,
}

fn get_signature(op: &Op) -> Signature {
    use Accepts::{Any, Boolean, Float, Index, Int32, Integer, Like, Numeric, Quantized};
    const QLINEAR: [Accepts; 9] =
        [Quantized, Float, Like(0), Quantized, Float, Like(3), Float, Quantized, Int32];
    let (inputs, required_count): (&[Accepts], usize) = match op {
        Op::Conv(_) | Op::ConvTranspose(..) | Op::Gemm { .. } => (&[Float; 3], 2),
        Op::MatMul => (&[Numeric, Like(0)], 2),
        Op::Recurrent(_) => (&[Float, Float, Float, Float, Index, Float, Float, Float], 3),
        Op::Attention { .. } => (&[Float; 4], 3),
        Op::QuantizeLinear { .. } => (&[Numeric, Float, Quantized], 2),
        Op::DequantizeLinear { .. } => (&[Integer, Float, Like(0)], 2),
        Op::ConvInteger(_) | Op::MatMulInteger => (&[Quantized, Quantized, Like(0), Like(1)], 2),
        Op::QLinearConv(_) => (&QLINEAR, 8),
        Op::QLinearMatMul => (&QLINEAR[..8], 8),
        Op::BatchNormalization { .. } => (&[Float; 5], 5),
        Op::InstanceNormalization { .. } | Op::GroupNormalization { .. } => (&[Float; 3], 3),
        Op::LayerNormalization { .. } => (&[Float; 3], 1),
        Op::RmsNormalization { .. } => (&[Float; 2], 1),
        Op::Resize(_) => (&[Numeric, Float, Float, Index], 1),
        Op::Pad(_) => (&[Any, Index, Like(0), Index], 2),
        Op::Unary(Unary::Not) => (&[Boolean], 1),
        Op::Unary(Unary::Neg | Unary::Abs | Unary::Sign)
        | Op::Activation(Activation::Relu)
        | Op::MaxPool { .. }
        | Op::ArgReduce { .. } => (&[Numeric], 1),
        Op::AveragePool { .. }
        | Op::GlobalAveragePool
        | Op::GlobalMaxPool
        | Op::DynamicQuantizeLinear
        | Op::Lrn { .. }
        | Op::Softmax { .. }
        | Op::Unary(_)
        | Op::Activation(_) => (&[Float], 1),
        Op::Binary(Binary::And | Binary::Or | Binary::Xor) => (&[Boolean; 2], 2),
        Op::Binary(Binary::Equal) => (&[Any, Like(0)], 2),
        Op::Binary(Binary::Pow) => (&[Numeric; 2], 2),
        Op::Binary(_) => (&[Numeric, Like(0)], 2),
        Op::Clip => (&[Numeric, Like(0), Like(0)], 1),
        Op::Where | Op::If => (&[Boolean, Any, Like(1)], 3),
        Op::Reduce { .. } | Op::Squeeze | Op::Split { .. } | Op::Trilu { .. } => (&[Any, Index], 1),
        Op::CumSum { .. } | Op::TopK { .. } => (&[Numeric, Index], 2),
        Op::NonMaxSuppression { .. } => (&[Float, Float, Index, Float, Float], 2),
        Op::Reshape { .. }
        | Op::Unsqueeze
        | Op::Gather { .. }
        | Op::GatherElements { .. }
        | Op::GatherNd { .. }
        | Op::Expand
        | Op::Tile => (&[Any, Index], 2),
        Op::Slice => (&[Any, Index, Index, Index, Index], 3),
        Op::ScatterNd { .. } => (&[Any, Index, Like(0)], 3),
        Op::Range => (&[Numeric, Like(0), Like(0)], 3),
        // The last entry repeats.
        Op::Concat { .. } => (&[Any, Like(0)], 1),
        Op::DepthToSpace { .. }
        | Op::SpaceToDepth { .. }
        | Op::Cast(_)
        | Op::Shape { .. }
        | Op::Size
        | Op::Flatten { .. }
        | Op::Transpose(_)
        | Op::NonZero
        | Op::RandomNormalLike { .. } => (&[Any], 1),
    };
    Signature { inputs, required_count }
}

/// Checks the inputs' types, and returns those of the first `output_count` outputs.
pub(crate) fn infer_output_types(
    op: &Op,
    inputs: &[Option<DataType>],
    output_count: usize,
) -> Result<Vec<DataType>> {
    check_input_types(op, inputs)?;
    let input_type = |index: usize| inputs[index].expect("a required input is present");
    let mut types = match op {
        Op::MaxPool { .. } | Op::TopK { .. } => vec![input_type(0), I64],
        Op::Recurrent(settings) if matches!(settings.cell, Cell::Lstm { .. }) => vec![F32; 3],
        Op::Recurrent(_) => vec![F32; 2],
        Op::Split { .. } => vec![input_type(0); output_count.clamp(1, MAX_SPLIT_COUNT)],
        Op::Unary(Unary::IsNan) => vec![Bool],
        Op::Binary(function) if is_comparison(*function) => vec![Bool],
        Op::Where | Op::If => vec![input_type(1)],
        Op::Cast(data_type) => vec![*data_type],
        Op::RandomNormalLike { .. } | Op::DequantizeLinear { .. } => vec![F32],
        &Op::QuantizeLinear { data_type, .. } => {
            let zero_point_type = inputs.get(2).copied().flatten();
            if !data_type.is_quantized() || zero_point_type.is_some_and(|other| other != data_type)
            {
                let expected = "int8 or uint8, as the zero point";
                return Err(Error::invalid("data_type", expected, data_type));
            }
            vec![data_type]
        }
        Op::DynamicQuantizeLinear => vec![U8, F32, U8],
        Op::ConvInteger(_) | Op::MatMulInteger => vec![I32],
        Op::QLinearConv(_) | Op::QLinearMatMul => vec![input_type(7)],
        Op::ArgReduce { .. }
        | Op::NonMaxSuppression { .. }
        | Op::Shape { .. }
        | Op::Size
        | Op::NonZero => vec![I64],
        _ => vec![input_type(0)],
    };
    if !(1..=types.len()).contains(&output_count) {
        return Err(Error::invalid("outputs", format_args!("1 to {}", types.len()), output_count));
    }
    types.truncate(output_count);
    Ok(types)
}

fn check_input_types(op: &Op, inputs: &[Option<DataType>]) -> Result<()> {
    let Signature { inputs: accepted, required_count } = get_signature(op);
    let (required_count, max_count) = match op {
        Op::Concat { .. } => (inputs.len().max(1), usize::MAX),
        _ => (required_count, accepted.len()),
    };
    if inputs.len() > max_count {
        return Err(Error::invalid("inputs", format_args!("at most {max_count}"), inputs.len()));
    }
    if let Some(index) = (0..required_count).find(|&i| inputs.get(i).is_none_or(Option::is_none)) {
        return Err(Error::invalid("inputs", format_args!("a value for input {index}"), "none"));
    }
    for (index, &actual) in inputs.iter().enumerate() {
        let Some(actual) = actual else { continue };
        let expected = match accepted[index.min(accepted.len() - 1)] {
            Accepts::Float if actual != F32 => F32.to_string(),
            Accepts::Boolean if actual != Bool => Bool.to_string(),
            Accepts::Quantized if !actual.is_quantized() => "int8 or uint8".into(),
            Accepts::Integer if !actual.is_quantized() && actual != I32 => {
                "int8, uint8 or int32".into()
            }
            Accepts::Int32 if actual != I32 => I32.to_string(),
            Accepts::Numeric if actual == Bool => "a numeric type".into(),
            Accepts::Index if !matches!(actual, I64 | I32) => format!("{I64} or {I32}"),
            Accepts::Like(other) if inputs[other] != Some(actual) => {
                format!("{}, as input {other}", inputs[other].unwrap_or(actual))
            }
            _ => continue,
        };
        let error = Error::invalid("type", expected, actual);
        return Err(error.context(format_args!("input {index}")));
    }
    Ok(())
}

pub(crate) fn is_comparison(function: Binary) -> bool {
    use Binary::{Equal, Greater, GreaterOrEqual, Less, LessOrEqual};
    matches!(function, Equal | Less | LessOrEqual | Greater | GreaterOrEqual)
}

/// Whether planning needs the elements of input `index`, and not only its shape.
pub(super) fn is_parameter(op: &Op, index: usize) -> bool {
    match op {
        Op::Recurrent(_) => matches!(index, 1..=3 | 7),
        Op::NonMaxSuppression { .. } => index >= 2,
        Op::Range => true,
        Op::If => index == 0,
        Op::Conv(_)
        | Op::ConvTranspose(..)
        | Op::InstanceNormalization { .. }
        | Op::GroupNormalization { .. }
        | Op::Resize(_)
        | Op::Pad(_)
        | Op::Reduce { .. }
        | Op::CumSum { .. }
        | Op::TopK { .. }
        | Op::Reshape { .. }
        | Op::Squeeze
        | Op::Unsqueeze
        | Op::Split { .. }
        | Op::Slice
        | Op::Expand
        | Op::Tile
        | Op::NonZero
        | Op::Trilu { .. } => index >= 1,
        _ => false,
    }
}
