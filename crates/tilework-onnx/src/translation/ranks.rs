//! Infers ranks at load. Before opset 13, `Softmax` is a single operator only on the last axis.

use tilework_graph::Op;

/// What is known of a value's shape before the inputs' shapes are.
pub(super) enum KnownShape {
    Rank(usize),
    Dimensions(Box<[usize]>),
}

impl KnownShape {
    pub fn rank(&self) -> usize {
        match self {
            Self::Rank(rank) => *rank,
            Self::Dimensions(dimensions) => dimensions.len(),
        }
    }

    pub fn dimensions(&self) -> Option<&[usize]> {
        match self {
            Self::Rank(_) => None,
            Self::Dimensions(dimensions) => Some(dimensions),
        }
    }
}

/// The rank of all outputs of `op`, for the operators that commonly precede a softmax.
pub(super) fn infer_rank<'a>(
    op: &Op,
    get_input: impl Fn(usize) -> Option<&'a KnownShape>,
) -> Option<usize> {
    let get_rank = |index| get_input(index).map(KnownShape::rank);
    let get_vector_len = |index| match get_input(index)?.dimensions()? {
        &[len] => Some(len),
        _ => None,
    };
    match op {
        Op::Transpose(permutation) if !permutation.is_empty() => Some(permutation.len()),
        Op::Gemm { .. } | Op::Flatten { .. } => Some(2),
        Op::Reshape { .. } => get_vector_len(1),
        Op::Unsqueeze => get_rank(0)?.checked_add(get_vector_len(1)?),
        Op::Binary(_) => Some(get_rank(0)?.max(get_rank(1)?)),
        Op::Where => Some(get_rank(0)?.max(get_rank(1)?).max(get_rank(2)?)),
        Op::MatMul => {
            let (a, b) = (get_rank(0)?, get_rank(1)?);
            (a.min(b) >= 2).then_some(a.max(b))
        }
        Op::Activation(_)
        | Op::Unary(_)
        | Op::Cast(_)
        | Op::QuantizeLinear { .. }
        | Op::DequantizeLinear { .. }
        | Op::Clip
        | Op::Softmax { .. }
        | Op::Conv(_)
        | Op::BatchNormalization { .. }
        | Op::Reduce { keep_dims: true, .. }
        | Op::Concat { .. }
        | Op::Split { .. }
        | Op::Slice => get_rank(0),
        _ => None,
    }
}
