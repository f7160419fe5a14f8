//! `Dropout`, which is the identity unless its `training_mode` input is true.

use crate::translation::Node;
use std::f32::consts::FRAC_1_SQRT_2;
use tilework_graph::{Binary, DataType, Error, Op, Unary, Value};

pub(super) fn expand_dropout(node: &mut Node<'_>) -> Vec<Value> {
    if node.inputs.len() > 3 {
        node.report_error(Error::invalid("inputs", "at most 3", node.inputs.len()));
    }
    // Only opsets without a training mode have this attribute.
    node.take::<f32>("ratio");
    let seed = node.take_optional("seed").map(i64::cast_unsigned);
    let x = node.get_input(0);
    let mut outputs = vec![x];
    if node.output_count > 1 {
        let inputs = [node.add_scalar(true), node.add_shape(x)];
        outputs.push(node.apply(Op::Expand, &inputs));
    }
    if let Some(is_training) = node.get_optional_input(2) {
        let ratio = node.get_optional_input(1).unwrap_or_else(|| node.add_scalar(0.5_f32));
        for (output, if_training) in outputs.iter_mut().zip(drop_elements(node, x, ratio, seed)) {
            *output = node.apply(Op::If, &[is_training, if_training, *output]);
        }
    }
    outputs
}

/// Returns the scaled result, and the mask of the elements that are kept.
fn drop_elements(node: &mut Node<'_>, x: Value, ratio: Value, seed: Option<u64>) -> [Value; 2] {
    // For a standard normal z, erf(z / √2) is uniform in −1..1.
    let normal = node.apply(Op::RandomNormalLike { mean: 0.0, scale: FRAC_1_SQRT_2, seed }, &[x]);
    let uniform = node.apply(Op::Unary(Unary::Erf), &[normal]);
    let one = node.add_scalar(1.0_f32);
    let kept_fraction = node.apply(Op::Binary(Binary::Sub), &[one, ratio]);
    let threshold = node.apply(Op::Binary(Binary::Sub), &[ratio, kept_fraction]);
    let mask = node.apply(Op::Binary(Binary::GreaterOrEqual), &[uniform, threshold]);
    let factors = node.apply(Op::Cast(DataType::F32), &[mask]);
    let kept = node.apply(Op::Binary(Binary::Mul), &[x, factors]);
    [node.apply(Op::Binary(Binary::Div), &[kept, kept_fraction]), mask]
}
