//! `--ranks`: every rank has the model, and computes a part of the root's batch.

use anyhow::{Result, ensure};
use cluster::{BatchRunner, World};
use std::ops::Range;
use tilework_onnx::{DataType, Dimension, Model, Tensor, TensorView};

/// Returns an error on every rank if `result` is one on any.
pub fn check_ranks<T>(world: Option<&World>, result: Result<T>) -> Result<T> {
    let Some(world) = world else { return result };
    let global_result = world.check(result.as_ref().map(drop).map_err(|e| format!("{e:#}")));
    result.and_then(|value| Ok(global_result.map(|()| value)?))
}

/// A model on all ranks, for the shapes of the root's inputs.
pub struct DistributedBatch<'a> {
    model: &'a Model,
    runner: BatchRunner<'a, u8, u8>,
    is_root: bool,
    sample_count: usize,
    input_layout: SampleLayout,
    output_layout: SampleLayout,
}

impl<'a> DistributedBatch<'a> {
    /// Returns `None`, on every rank, if the root has to compute the whole batch.
    pub fn plan(
        world: &'a World,
        model: &'a Model,
        inputs: &[TensorView<'_>],
    ) -> Result<Option<Self>> {
        let is_root = world.is_root();
        let sample_outputs = if is_root { run_first_sample(model, inputs) } else { Ok(None) };
        let sample_outputs = check_ranks(Some(world), sample_outputs)?;
        let mut sample_count = [sample_outputs.as_ref().map_or(0, |_| inputs[0].shape()[0])];
        world.broadcast(&mut sample_count)?;
        let [sample_count @ (1..)] = sample_count else { return Ok(None) };

        let outputs: Vec<_> = sample_outputs.iter().flatten().map(Tensor::view).collect();
        let input_types = model.inputs().iter().map(|input| input.data_type);
        let output_types = model.outputs().iter().map(|output| output.data_type);
        let input_layout = SampleLayout::broadcast(world, input_types, inputs)?;
        let output_layout = SampleLayout::broadcast(world, output_types, &outputs)?;
        let runner = BatchRunner::new(world, input_layout.byte_count, output_layout.byte_count);
        Ok(Some(Self { model, runner, is_root, sample_count, input_layout, output_layout }))
    }

    /// Only the root has `inputs`, and gets `outputs`.
    pub fn forward_into(
        &mut self,
        inputs: &[TensorView<'_>],
        outputs: &mut Vec<Tensor>,
    ) -> Result<()> {
        let Self { model, ref input_layout, ref output_layout, .. } = *self;
        let local_count = if self.is_root { self.sample_count } else { 0 };
        let mut input_samples = vec![0; local_count * input_layout.byte_count];
        let mut output_samples = vec![0; local_count * output_layout.byte_count];
        input_layout.interleave(inputs, &mut input_samples)?;
        let run_chunk = |input_samples: &[u8], output_samples: &mut [u8]| {
            let inputs = input_layout.deinterleave(input_samples)?;
            let outputs = model.forward(&Vec::from_iter(inputs.iter().map(Tensor::view)))?;
            let outputs = Vec::from_iter(outputs.iter().map(Tensor::view));
            output_layout.interleave(&outputs, output_samples)
        };
        self.runner.run(self.sample_count, &input_samples, &mut output_samples, run_chunk)?;
        *outputs = output_layout.deinterleave(&output_samples)?;
        Ok(())
    }
}

/// Returns the outputs of the first sample, if the batch can be split.
fn run_first_sample(model: &Model, inputs: &[TensorView<'_>]) -> Result<Option<Vec<Tensor>>> {
    let is_fixed = |shape: &Vec<Dimension>| matches!(shape.first(), Some(Dimension::Fixed(_)));
    let is_batch = !model.inputs().iter().flat_map(|input| &input.shape).any(is_fixed)
        && inputs.iter().any(|input| !input.as_bytes().is_empty())
        && model.has_independent_samples(inputs)?;
    if !is_batch {
        eprintln!("warning: --ranks: axis 0 is not a batch that can be split, so one rank runs it");
        return Ok(None);
    }
    let sample = inputs.iter().map(|input| input.samples(0..1)).collect::<Result<Vec<_>, _>>()?;
    let outputs = model.forward(&sample)?;
    Ok(outputs.iter().any(|output| !output.as_bytes().is_empty()).then_some(outputs))
}

/// One sample of several tensors as one string of bytes, which is what a [`BatchRunner`] transfers.
struct SampleLayout {
    fields: Vec<Field>,
    byte_count: usize,
}

/// One tensor's part of a sample.
struct Field {
    data_type: DataType,
    /// The tensor's shape without axis 0.
    shape: Vec<usize>,
    bytes: Range<usize>,
}

impl SampleLayout {
    /// Gives every rank the layout of the root's `tensors`.
    fn broadcast(
        world: &World,
        data_types: impl Iterator<Item = DataType>,
        tensors: &[TensorView<'_>],
    ) -> Result<Self> {
        let (mut fields, mut byte_count) = (Vec::new(), 0);
        for (index, data_type) in data_types.enumerate() {
            let shape = tensors.get(index).map_or(&[][..], |tensor| &tensor.shape()[1..]);
            let shape = world.broadcast_to_vec(shape)?;
            let start = byte_count;
            byte_count += shape.iter().product::<usize>() * data_type.size();
            fields.push(Field { data_type, shape, bytes: start..byte_count });
        }
        Ok(Self { fields, byte_count })
    }

    fn interleave(&self, tensors: &[TensorView<'_>], samples: &mut [u8]) -> Result<()> {
        let sample_count = samples.len() / self.byte_count;
        for (field, tensor) in self.fields.iter().zip(tensors) {
            let (expected, actual) = (field.get_batch_shape(sample_count), tensor.shape());
            ensure!(expected == actual, "--ranks: expected the shape {expected:?}, got {actual:?}");
            for (index, sample) in samples.chunks_exact_mut(self.byte_count).enumerate() {
                let bytes = tensor.samples(index..index + 1)?.as_bytes();
                sample[field.bytes.clone()].copy_from_slice(bytes);
            }
        }
        Ok(())
    }

    fn deinterleave(&self, samples: &[u8]) -> Result<Vec<Tensor>> {
        let samples = samples.chunks_exact(self.byte_count);
        let gather = |field: &Field| {
            let parts = Vec::from_iter(samples.clone().map(|sample| &sample[field.bytes.clone()]));
            let shape = field.get_batch_shape(parts.len());
            Ok(Tensor::from_le_bytes(field.data_type, parts.concat(), &shape)?)
        };
        self.fields.iter().map(gather).collect()
    }
}

impl Field {
    fn get_batch_shape(&self, sample_count: usize) -> Vec<usize> {
        [&[sample_count], &self.shape[..]].concat()
    }
}
