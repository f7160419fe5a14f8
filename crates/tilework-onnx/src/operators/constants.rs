//! Operators that generate tensors.

use crate::translation::Node;
use tilework_graph::{DataType, Error, Op, Tensor, Value};

pub(super) fn expand_constant(node: &mut Node<'_>) -> Value {
    let [] = node.get_inputs();
    let tensor = take_tensor(node)
        .or_else(|| node.take_optional::<f32>("value_float").map(Tensor::scalar))
        .or_else(|| node.take_optional::<i64>("value_int").map(Tensor::scalar))
        .or_else(|| node.take_optional::<Vec<f32>>("value_floats").map(Tensor::vector))
        .or_else(|| node.take_optional::<Vec<i64>>("value_ints").map(Tensor::vector));
    if tensor.is_none() {
        node.report_error(Error::invalid("value", "a tensor", "no such attribute"));
    }
    node.emitter.add_constant(tensor.unwrap_or_default())
}

pub(super) fn expand_constant_of_shape(node: &mut Node<'_>) -> Value {
    let [shape] = node.get_inputs();
    let value = take_tensor(node).unwrap_or_else(|| Tensor::scalar(0.0_f32));
    // `Expand` would broadcast the attribute's shape, which is usually `[1]`, with an empty one.
    let mut bytes = value.as_bytes().to_vec();
    if cfg!(target_endian = "big") {
        bytes.reverse();
    }
    let scalar = Tensor::from_le_bytes(value.data_type(), bytes, &[]).unwrap_or_else(|error| {
        node.report_error(error.context("value"));
        value
    });
    let scalar = node.emitter.add_constant(scalar);
    node.apply(Op::Expand, &[scalar, shape])
}

pub(super) fn map_range(node: &mut Node<'_>) -> Op {
    // It affects only 16-bit floats, which are always computed in f32.
    node.take::<i64>("stash_type");
    Op::Range
}

pub(super) fn map_random_normal(node: &mut Node<'_>) -> Op {
    if let Some(code) = node.take_optional("dtype") {
        let data_type = node.convert_type("dtype", code);
        if data_type != DataType::F32 {
            node.report_error(Error::invalid("dtype", DataType::F32, data_type));
        }
    }
    let seed = node.take_optional::<f32>("seed").map(|seed| seed.to_bits().into());
    Op::RandomNormalLike { mean: node.take("mean"), scale: node.take_or("scale", 1.0), seed }
}

fn take_tensor(node: &mut Node<'_>) -> Option<Tensor> {
    let proto = node.take_optional("value")?;
    Some(node.emitter.read_tensor(node.name, proto))
}
