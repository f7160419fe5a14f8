//! One call of a model: finding or making its plans, and running them.

use super::batching::are_samples_independent;
use super::cache::{Plan, PlanKey, SubBatches};
use super::model::Model;
use super::planner::{Planner, Segment};
use super::profile::StepProfile;
use crate::program::{Executable, Memory};
use crate::tensor::{Tensor, TensorView, replace_batch};
use std::sync::Arc;
use tilework_core::memory::Buffer;
use tilework_core::{CpuProfile, Error, Result};
use tilework_ops::TensorShape;

/// The part of L3 that a sub-batch's arena may fill. Weights and other cores need the rest.
const ARENA_L3_FRACTION: f64 = 0.25;

/// The memory of one call, which later calls reuse.
#[derive(Default)]
pub(super) struct Workspace {
    arena: Buffer<u8>,
    /// The tensors that pass from one segment to a later one.
    carried: Vec<Tensor>,
    /// The outputs of all sub-batches, so that a failure leaves the caller's outputs unmodified.
    staged_outputs: Vec<Tensor>,
}

/// What a call reports while it runs.
pub(super) trait Observer {
    fn start_segment(&mut self, _executable: &Executable, _is_repeated: bool) {}
    fn end_step(&mut self, _step: &StepProfile) {}
}

impl Observer for () {}

pub(super) struct Call<'a> {
    pub model: &'a Model,
    /// They have passed the model's checks.
    pub inputs: &'a [TensorView<'a>],
}

impl Call<'_> {
    pub fn run(
        &self,
        workspace: &mut Workspace,
        outputs: &mut Vec<Tensor>,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let mut plan = self.find_first_plan()?;
        if let Some(sub_batches) = &plan.sub_batches {
            return self.run_sub_batches(&plan.segment, sub_batches, workspace, outputs, observer);
        }
        let get_input = &|index: usize| self.inputs[index].as_bytes();
        let Workspace { arena, carried, .. } = workspace;
        loop {
            let Segment { executable, continuation, .. } = &plan.segment;
            let (first_index, parameter_count) =
                continuation.as_ref().map_or((carried.len(), 0), |next| {
                    (next.first_carried_index, next.parameters.len())
                });
            if continuation.is_some() {
                let carried_count = first_index + executable.result_count() - parameter_count;
                carried.resize_with(carried.len().max(carried_count), Tensor::default);
            }
            let (earlier, later) = carried.split_at_mut(first_index);
            let memory = Memory { get_input, carried: earlier };
            self.run_segment(executable, memory, arena, false, observer)?;
            let results =
                (0..executable.result_count()).map(|index| executable.result(index, memory, arena));
            if continuation.is_none() {
                return write_outputs(results, outputs);
            }
            for (tensor, result) in later.iter_mut().zip(results.clone().skip(parameter_count)) {
                tensor.assign(result)?;
            }
            plan = self.find_next_plan(&plan, results.take(parameter_count))?;
        }
    }

    fn run_segment(
        &self,
        executable: &Executable,
        memory: Memory<'_, '_>,
        arena: &mut Buffer<u8>,
        is_repeated: bool,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let (bytes, limit) = (executable.arena_bytes, self.model.memory_limit);
        if bytes > limit {
            return Err(Error::unsupported(
                "inputs",
                format_args!("the call needs {bytes} bytes, over the memory limit of {limit}"),
            ));
        }
        if arena.len() < bytes {
            // The old arena is freed first, to lower the peak.
            *arena = Buffer::default();
            *arena = Buffer::zeroed("arena", bytes)?;
        }
        observer.start_segment(executable, is_repeated);
        executable.run(memory, arena, &mut |step| observer.end_step(step))
    }

    fn run_sub_batches(
        &self,
        segment: &Segment,
        SubBatches { size, remainder }: &SubBatches,
        Workspace { arena, staged_outputs, .. }: &mut Workspace,
        outputs: &mut Vec<Tensor>,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let batch = self.inputs[0].shape()[0];
        staged_outputs.resize_with(segment.executable.result_count(), Tensor::default);
        for first in (0..batch).step_by(*size) {
            let count = (batch - first).min(*size);
            let executable =
                &remainder.as_ref().filter(|_| count < *size).unwrap_or(segment).executable;
            let get_input = &|index: usize| {
                let bytes = self.inputs[index].as_bytes();
                &bytes[bytes.len() / batch * first..][..bytes.len() / batch * count]
            };
            let memory = Memory { get_input, carried: &[] };
            self.run_segment(executable, memory, arena, first > 0, observer)?;
            for (index, staged) in staged_outputs.iter_mut().enumerate() {
                let result = executable.result(index, memory, arena);
                staged.resize(result.data_type(), replace_batch(result.shape(), batch)?)?;
                let bytes = result.as_bytes();
                staged.as_bytes_mut()[bytes.len() / count * first..][..bytes.len()]
                    .copy_from_slice(bytes);
            }
        }
        write_outputs(staged_outputs.iter().map(Tensor::view), outputs)
    }

    fn find_first_plan(&self) -> Result<Arc<Plan>> {
        let is_match = |key: &PlanKey| matches!(key, PlanKey::Shapes(shapes) if shapes.iter().map(|shape| &shape[..]).eq(self.inputs.iter().map(TensorView::shape)));
        if let Some(plan) = self.model.plans.find(is_match) {
            return Ok(plan);
        }
        let shapes = self.list_shapes(None)?;
        let whole = self.lower(&shapes)?.0.compile()?;
        let (segment, sub_batches) = match self.plan_sub_batches(&whole) {
            Some((segment, sub_batches)) => (segment, Some(sub_batches)),
            None => (whole, None),
        };
        Ok(self.model.plans.insert(Plan::new(PlanKey::Shapes(shapes), segment, sub_batches)))
    }

    fn find_next_plan<'v>(
        &self,
        parent: &Plan,
        parameters: impl Iterator<Item = TensorView<'v>> + Clone,
    ) -> Result<Arc<Plan>> {
        let is_match = |key: &PlanKey| {
            matches!(key, PlanKey::Values { parent_id, values }
                if *parent_id == parent.id && values.iter().zip(parameters.clone()).all(|(known, value)| known.view() == value))
        };
        if let Some(plan) = self.model.plans.find(is_match) {
            return Ok(plan);
        }
        let values =
            parameters.map(|value| value.to_tensor().map(Arc::new)).collect::<Result<Vec<_>>>()?;
        let shapes = self.list_shapes(None)?;
        let mut planner = Planner::new(&self.model.graph, &shapes, self.model.memory_limit);
        planner.resume(
            parent.segment.continuation.as_ref().expect("the parent has parameters"),
            &values,
        )?;
        planner.lower_graph()?;
        let key = PlanKey::Values { parent_id: parent.id, values };
        Ok(self.model.plans.insert(Plan::new(key, planner.compile()?, None)))
    }

    /// Splits the batch if the arena of the `whole` would not stay in cache, and that is correct.
    fn plan_sub_batches(&self, whole: &Segment) -> Option<(Segment, SubBatches)> {
        let batch = self.find_batch_size().filter(|_| whole.continuation.is_none())?;
        let sample_bytes = whole.executable.arena_bytes as f64 / batch as f64;
        let max_size = (CpuProfile::current().l3_bytes as f64 * ARENA_L3_FRACTION / sample_bytes)
            .max(1.0) as usize;
        let size = Some(batch.div_ceil(batch.div_ceil(max_size))).filter(|&size| size < batch)?;
        let compile =
            |size| self.compare_batch_sizes([batch, size], |planner| planner.compile().ok());
        let remainder =
            if batch.is_multiple_of(size) { None } else { Some(compile(batch % size)?) };
        Some((compile(size)?, SubBatches { size, remainder }))
    }

    /// The common length of the inputs' axis 0, unless it is 0.
    pub fn find_batch_size(&self) -> Option<usize> {
        let batch = *self.inputs.first()?.shape().first()?;
        (batch > 0 && self.inputs.iter().all(|input| input.shape().first() == Some(&batch)))
            .then_some(batch)
    }

    /// If batches of both sizes have independent samples, calls `finish` on the second's planner.
    pub fn compare_batch_sizes<T>(
        &self,
        batch_sizes: [usize; 2],
        finish: impl FnOnce(Planner<'_>) -> Option<T>,
    ) -> Option<T> {
        let [first_shapes, second_shapes] =
            batch_sizes.map(|size| self.list_shapes(Some(size)).ok());
        let (first_shapes, second_shapes) = (first_shapes?, second_shapes?);
        let lower = |shapes| {
            self.lower(shapes)
                .ok()
                .and_then(|(planner, is_complete)| is_complete.then_some(planner))
        };
        let (mut first, mut second) = (lower(&first_shapes)?, lower(&second_shapes)?);
        let are_independent =
            are_samples_independent(&self.model.graph, [&mut first, &mut second], batch_sizes);
        if are_independent { finish(second) } else { None }
    }

    /// The planner after the first segment, and whether that is the whole graph.
    fn lower<'p>(&'p self, shapes: &'p [TensorShape]) -> Result<(Planner<'p>, bool)> {
        let mut planner = Planner::new(&self.model.graph, shapes, self.model.memory_limit);
        planner.lower_graph().map(|is_complete| (planner, is_complete))
    }

    /// The inputs' shapes, optionally with another batch size.
    fn list_shapes(&self, batch: Option<usize>) -> Result<Vec<TensorShape>> {
        let shapes = self.inputs.iter().map(TensorView::shape);
        shapes
            .map(|shape| {
                batch.map_or_else(|| TensorShape::new(shape), |batch| replace_batch(shape, batch))
            })
            .collect()
    }
}

/// Replaces `outputs` with `results`, or leaves them as they are.
fn write_outputs<'a>(
    results: impl ExactSizeIterator<Item = TensorView<'a>> + Clone,
    outputs: &mut Vec<Tensor>,
) -> Result<()> {
    let old_count = outputs.len();
    outputs.resize_with(old_count.max(results.len()), Tensor::default);
    let mut pairs = outputs.iter_mut().zip(results.clone());
    if let Err(error) =
        pairs.try_for_each(|(output, result)| output.reserve(result.as_bytes().len()))
    {
        outputs.truncate(old_count);
        return Err(error);
    }
    outputs.truncate(results.len());
    outputs.iter_mut().zip(results).try_for_each(|(output, result)| output.assign(result))
}
