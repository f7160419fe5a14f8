//! The tensors of a call, and the validation of their shapes.

use crate::shape::TensorShape;
use crate::tensor::{RawTensor, Tensor};
use tilework_core::{Error, RawMat, Result};

/// The order of the axes of the query, the key, the value and the output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HeadOrder {
    /// `[batch, heads, length, head_size]`, as in PyTorch.
    #[default]
    HeadsFirst,
    /// `[batch, length, heads, head_size]`, which is what a linear projection writes and reads.
    LengthFirst,
}

impl HeadOrder {
    /// Exchanges the axes between this order and `[batch, heads, length, head_size]`.
    fn reorder(self, [batch, outer, inner, head_size]: [usize; 4]) -> [usize; 4] {
        match self {
            Self::HeadsFirst => [batch, outer, inner, head_size],
            Self::LengthFirst => [batch, inner, outer, head_size],
        }
    }

    /// The `[length, head_size]` matrix of one head of a tensor of rank 4.
    pub(super) fn select_head(self, tensor: RawTensor<'_>, sample: usize, head: usize) -> RawMat {
        let [_, _, length, head_size] =
            self.reorder(std::array::from_fn(|axis| tensor.shape[axis]));
        let [sample_stride, head_stride, row_stride, _] =
            self.reorder(std::array::from_fn(|axis| tensor.shape.stride(axis)));
        let start = tensor.start.at(sample * sample_stride + head * head_stride);
        RawMat::row_major(start, length, head_size, row_stride)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Mask<'a> {
    Additive(Tensor<'a>),
    Boolean(Tensor<'a, bool>),
}

impl Mask<'_> {
    pub fn shape(&self) -> &TensorShape {
        match self {
            Self::Additive(mask) => mask.raw().shape,
            Self::Boolean(mask) => mask.raw().shape,
        }
    }
}

/// The arguments of an [`Attention`](crate::Attention).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AttentionInputs<'a> {
    pub(super) query: Tensor<'a>,
    pub(super) key: Tensor<'a>,
    pub(super) value: Tensor<'a>,
    pub(super) mask: Option<Mask<'a>>,
    pub(super) past_len: usize,
}

/// The dimensions of a validated call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Dimensions {
    pub batch: usize,
    pub head_count: usize,
    /// A divisor of `head_count`.
    pub key_head_count: usize,
    pub query_count: usize,
    pub key_count: usize,
    /// It is positive.
    pub head_size: usize,
    pub value_size: usize,
    pub output_shape: TensorShape,
}

impl<'a> AttentionInputs<'a> {
    /// Three tensors of rank 4, in the operator's [`HeadOrder`].
    ///
    /// The key and the value may have fewer heads than the query. Each then serves as many
    /// consecutive query heads, as with PyTorch's `enable_gqa`. The value may have its own head size.
    pub fn new(
        query: impl Into<Tensor<'a>>,
        key: impl Into<Tensor<'a>>,
        value: impl Into<Tensor<'a>>,
    ) -> Self {
        Self { query: query.into(), key: key.into(), value: value.into(), mask: None, past_len: 0 }
    }

    /// Sets a mask that is added to the scores. It broadcasts to `[batch, heads, queries, keys]`.
    pub fn mask(self, mask: impl Into<Tensor<'a>>) -> Self {
        Self { mask: Some(Mask::Additive(mask.into())), ..self }
    }

    /// As [`mask`](Self::mask), where `true` means that the query attends to the key.
    pub fn boolean_mask(self, mask: Tensor<'a, bool>) -> Self {
        Self { mask: Some(Mask::Boolean(mask)), ..self }
    }

    /// Sets the number of cached keys that precede the first query. With causal attention, query `i`
    /// then attends to the keys up to `past_len + i`. The default is 0.
    pub fn past_len(self, past_len: usize) -> Self {
        Self { past_len, ..self }
    }

    pub(super) fn validate(&self, order: HeadOrder) -> Result<Dimensions> {
        let reorder = |argument, tensor: &Tensor<'_>| match tensor.shape().try_into() {
            Ok(shape) => Ok(order.reorder(shape)),
            Err(_) => Err(Error::shape(argument, "4 axes", tensor.raw().shape)),
        };
        let [batch, head_count, query_count, head_size] = reorder("query", &self.query)?;
        let [key_batch, key_head_count, key_count, key_size] = reorder("key", &self.key)?;
        let [value_dimensions @ .., value_size] = reorder("value", &self.value)?;
        if head_size == 0 {
            return Err(Error::shape("query", "a head size of at least 1", self.query.raw().shape));
        }
        if (key_batch, key_size) != (batch, head_size) || !head_count.is_multiple_of(key_head_count)
        {
            let expected = format_args!(
                "batch {batch}, a divisor of the query's {head_count} heads, and head size {head_size}"
            );
            return Err(Error::shape("key", expected, self.key.raw().shape));
        }
        if value_dimensions != [batch, key_head_count, key_count] {
            let expected = format_args!("the key's first three axes, {:?}", &self.key.shape()[..3]);
            return Err(Error::shape("value", expected, self.value.raw().shape));
        }
        if let Some(mask) = &self.mask {
            let scores =
                TensorShape::from_argument("mask", &[batch, head_count, query_count, key_count])?;
            mask.shape().check_broadcasts_to("mask", &scores)?;
        }
        let output_shape = order.reorder([batch, head_count, query_count, value_size]);
        let output_shape = TensorShape::from_argument("output", &output_shape)?;
        Ok(Dimensions {
            batch,
            head_count,
            key_head_count,
            query_count,
            key_count,
            head_size,
            value_size,
            output_shape,
        })
    }
}
