//! Scaled dot-product attention.

use super::emit::Lowering;
use super::view::{View, broadcast_shapes, resolve_axis};
use crate::program::Kernel;
use crate::tensor::DataType;
use tilework_core::Result;
use tilework_ops::{Attention, AttentionInputs, Binary, HeadOrder, Reduction};

impl Lowering {
    /// `key` is transposed, and the softmax is over `axis`.
    pub(super) fn attend(
        &mut self,
        [query, key, value]: [View; 3],
        mask: Option<View>,
        scale: f32,
        axis: i64,
    ) -> Result<View> {
        let is_last_axis = axis == -1 || axis == query.rank() as i64 - 1;
        if !is_last_axis || !can_fuse([&query, &key, &value], mask.as_ref()) {
            return self.attend_in_steps([query, key, value], mask, scale, axis);
        }
        let rank = query.rank();
        let inputs = [
            query.extend_rank(4)?,
            key.transpose_matrices()?.extend_rank(4)?,
            value.extend_rank(4)?,
        ];
        let (head_order, order) = match inputs[0].has_order(&[0, 2, 1, 3]) {
            true => (HeadOrder::LengthFirst, [0, 2, 1, 3]),
            false => (HeadOrder::HeadsFirst, [0, 1, 2, 3]),
        };
        let mut inputs =
            inputs.iter().map(|&input| self.reorder(input, &order)).collect::<Result<Vec<_>>>()?;
        let shape = [&inputs[0].shape[..3], &inputs[2].shape[3..]].concat();
        inputs.extend(mask.map(|mask| self.make_row_major(mask)).transpose()?);
        let shapes: Vec<_> = inputs.iter().map(View::memory_shape).collect();
        let operator = Attention::builder().scale(scale).head_order(head_order).build()?;
        let kernel = Kernel::other("Attention", move |operands| {
            let read = |index: usize| operands.input_tensor(index, &shapes[index]);
            let inputs = AttentionInputs::new(read(0)?, read(1)?, read(2)?);
            let inputs = if shapes.len() > 3 { inputs.mask(read(3)?) } else { inputs };
            operator.forward_into(inputs, operands.output(0))
        });
        let output = self.declare_output(DataType::F32, &shape, &order)?;
        let output = self.emit(kernel, &inputs, output)?;
        self.reshape(output, &shape[4 - rank..])
    }

    fn attend_in_steps(
        &mut self,
        [query, key, value]: [View; 3],
        mask: Option<View>,
        scale: f32,
        axis: i64,
    ) -> Result<View> {
        let scores = self.multiply_matrices(query, key)?;
        let scores = self.scale(scores, scale)?;
        let scores = self.scale_and_shift(scores, None, mask)?;
        let weights = self.softmax(scores, axis, false)?;
        // The softmax of a row of −∞ is NaN.
        let maxima = self.reduce(scores, &[resolve_axis(axis, scores.rank())?], Reduction::Max)?;
        let (is_masked, zero) = (
            self.binary_scalar(Binary::Equal, maxima, f32::NEG_INFINITY)?,
            self.declare_scalar(0.0_f32)?,
        );
        let weights = self.select(is_masked, zero, weights)?;
        self.multiply_matrices(weights, value)
    }
}

/// Whether the shapes are those of [`Attention`]: only the mask is broadcast.
fn can_fuse([query, key, value]: [&View; 3], mask: Option<&View>) -> bool {
    let [
        Some((batch, &[query_count, depth])),
        Some((key_batch, &[key_depth, key_count])),
        Some((value_batch, &[value_count, _])),
    ] = [query, key, value].map(|view| view.shape.split_last_chunk())
    else {
        return false;
    };
    let score_shape = [batch, &[query_count, key_count]].concat();
    batch.len() <= 2
        && [key_batch, value_batch] == [batch; 2]
        && (key_depth, value_count) == (depth, key_count)
        && key.len() > 0
        && mask.is_none_or(|mask| {
            broadcast_shapes(&score_shape, &mask.shape).is_ok_and(|shape| shape[..] == score_shape)
        })
}
