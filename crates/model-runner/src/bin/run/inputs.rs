//! Binds `--input` and `--dim` to a model's inputs.

use crate::options::Options;
use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use model_runner::npy::read_npy;
use std::collections::HashMap;
use std::iter;
use std::path::Path;
use tilework_onnx::{DataType, Dimension, Element, InputInfo, Tensor};

/// A larger random input is most likely a mistyped `--dim`.
const MAX_RANDOM_INPUT_BYTES: u64 = 8 << 30;

/// Reads or generates a tensor for each of `inputs`.
pub fn create_inputs(inputs: &[InputInfo], options: &Options) -> Result<Vec<Tensor>> {
    let name_input = |input: &InputInfo| format!("input `{}`", input.name);
    let mut tensors = Vec::new();
    for (input, path) in inputs.iter().zip(assign_files(inputs, options)?) {
        let tensor = path.map(|path| read_npy(path, Some(input.data_type))).transpose();
        tensors.push(tensor.with_context(|| name_input(input))?);
    }
    let lengths = collect_axis_lengths(inputs, &tensors, options)?;
    let fill = |(index, (input, tensor)): (usize, (&InputInfo, Option<Tensor>))| {
        let generate = || generate_input(input, &lengths, &mut Rng::with_seed(index as u64));
        tensor.map_or_else(generate, Ok).with_context(|| name_input(input))
    };
    inputs.iter().zip(tensors).enumerate().map(fill).collect()
}

/// Returns the file of each input.
fn assign_files<'a>(inputs: &[InputInfo], options: &'a Options) -> Result<Vec<Option<&'a Path>>> {
    let names = || Vec::from_iter(inputs.iter().map(|input| input.name.as_str())).join(", ");
    let (mut paths, mut unnamed_paths) = (vec![None; inputs.len()], Vec::new());
    for argument in &options.inputs {
        // A name and a path may both contain `=`.
        let text = argument.to_str().unwrap_or_default();
        let strip_name = |input: &InputInfo| text.strip_prefix(&input.name)?.strip_prefix('=');
        match inputs.iter().enumerate().find_map(|(i, input)| Some((i, strip_name(input)?))) {
            Some((index, path)) => ensure!(
                paths[index].replace(Path::new(path)).is_none(),
                "--input: `{}` is given twice",
                inputs[index].name
            ),
            None => match text.split_once('=') {
                Some((name, _)) if !argument.exists() => {
                    bail!("--input: expected the name of an input ({}), got `{name}`", names())
                }
                _ => unnamed_paths.push(argument.as_path()),
            },
        }
    }
    ensure!(
        options.inputs.len() <= inputs.len(),
        "--input: expected at most {} files ({}), got {}",
        inputs.len(),
        names(),
        options.inputs.len()
    );
    for (slot, path) in paths.iter_mut().filter(|slot| slot.is_none()).zip(unnamed_paths) {
        *slot = Some(path);
    }
    Ok(paths)
}

/// The lengths of the named dynamic axes, from the input files and from `--dim`.
fn collect_axis_lengths<'a>(
    inputs: &'a [InputInfo],
    tensors: &[Option<Tensor>],
    options: &Options,
) -> Result<HashMap<&'a str, usize>> {
    let (mut names, mut lengths) = (Vec::new(), HashMap::new());
    for (input, tensor) in inputs.iter().zip(tensors) {
        for (axis, dimension) in input.shape.iter().flatten().enumerate() {
            if let Dimension::Dynamic(name) = dimension
                && !name.is_empty()
            {
                names.push(name.as_str());
                let len = tensor.as_ref().and_then(|tensor| tensor.shape().get(axis));
                lengths.extend(len.map(|&len| (name.as_str(), len)));
            }
        }
    }
    names.sort_unstable();
    names.dedup();
    for (name, len) in &options.dimensions {
        let Some(&name) = names.iter().find(|&known| known == name) else {
            bail!("--dim: expected the name of a dynamic axis, one of {names:?}, got {name:?}");
        };
        let previous = lengths.insert(name, *len).unwrap_or(*len);
        ensure!(previous == *len, "--dim: `{name}` is {len}, but is already {previous}");
    }
    Ok(lengths)
}

fn generate_input(
    input: &InputInfo,
    lengths: &HashMap<&str, usize>,
    rng: &mut Rng,
) -> Result<Tensor> {
    let dimensions = input.shape.as_ref().context("its rank is not declared: pass --input")?;
    let get_len = |dimension: &Dimension| match dimension {
        Dimension::Fixed(len) => *len,
        Dimension::Dynamic(name) => lengths.get(name.as_str()).copied().unwrap_or(1),
    };
    let shape: Vec<usize> = dimensions.iter().map(get_len).collect();
    // Integers are 0 or 1, which are valid as token indices and as masks.
    match input.data_type {
        DataType::F32 => generate_tensor(&shape, || 2.0 * rng.f32() - 1.0),
        DataType::I64 => generate_tensor(&shape, || rng.i64(0..2)),
        DataType::I32 => generate_tensor(&shape, || rng.i32(0..2)),
        DataType::I8 => generate_tensor(&shape, || rng.i8(..)),
        DataType::U8 => generate_tensor(&shape, || rng.u8(..)),
        DataType::Bool => generate_tensor(&shape, || rng.bool()),
    }
}

fn generate_tensor<T: Element>(shape: &[usize], generate: impl FnMut() -> T) -> Result<Tensor> {
    let count = shape.iter().fold(1_usize, |count, &len| count.saturating_mul(len));
    ensure!(
        count as u64 <= MAX_RANDOM_INPUT_BYTES / size_of::<T>() as u64,
        "shape: expected at most {MAX_RANDOM_INPUT_BYTES} bytes of random values, got {shape:?}"
    );
    let mut values = Vec::new();
    values.try_reserve_exact(count)?;
    values.extend(iter::repeat_with(generate).take(count));
    Ok(Tensor::new(values, shape)?)
}
