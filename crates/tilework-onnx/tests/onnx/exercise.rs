//! Loads and runs arbitrary bytes. The mutation tests and the fuzz target share it.

use tilework_onnx::{Dimension, InputInfo, Loader, Tensor};

const MEMORY_LIMIT_BYTES: usize = 1 << 20;
const MAX_INPUT_BYTES: usize = 1 << 16;

/// Returns whether `bytes` are a model that loads and runs. Any panic is a failure.
pub fn exercise_model(bytes: &[u8]) -> bool {
    let Ok(model) = Loader::new().memory_limit(MEMORY_LIMIT_BYTES).load_bytes(bytes) else {
        return false;
    };
    let inputs: Option<Vec<_>> = model.inputs().iter().map(create_input).collect();
    inputs.is_some_and(|inputs| {
        model.forward(&Vec::from_iter(inputs.iter().map(Tensor::view))).is_ok()
    })
}

/// Integers are 1, 2, 0 and so on, which are often valid as axes, indices and sizes.
fn create_input(input: &InputInfo) -> Option<Tensor> {
    let get_len = |dimension: &Dimension| match dimension {
        Dimension::Fixed(len) => *len,
        Dimension::Dynamic(_) => 2,
    };
    let shape: Vec<_> = input.shape.iter().flatten().map(get_len).collect();
    let size = input.data_type.size();
    let byte_count = shape.iter().try_fold(size, |count, &len| count.checked_mul(len))?;
    if byte_count > MAX_INPUT_BYTES {
        return None;
    }
    let values = (1..=byte_count / size).map(|index| match input.data_type {
        tilework_onnx::DataType::F32 => u64::from((index as f32 % 3.0).to_bits()),
        _ => index as u64 % 3,
    });
    let bytes = values.flat_map(|value| value.to_le_bytes().into_iter().take(size)).collect();
    Tensor::from_le_bytes(input.data_type, bytes, &shape).ok()
}
