//! A compiled program, and the memory that it runs on.

use super::arena::plan_arena;
use super::kernel::{Function, Kernel};
use super::operands::{Operands, Region};
use super::passes::rewrite_program;
use super::steps::{Access, Program, Rows, Storage, TensorId};
use crate::runtime::StepProfile;
use crate::tensor::{DataType, Tensor, TensorView};
use std::sync::Arc;
use tilework_core::Result;
use tilework_ops::TensorShape;

/// The most inputs and outputs of a step, together.
const MAX_OPERAND_COUNT: usize = 12;

/// Where a tensor is, during a call.
#[derive(Clone, Debug)]
struct Location {
    /// Never a view.
    storage: Storage,
    byte_offset: usize,
    data_type: DataType,
    len: usize,
    rows: Option<Rows>,
}

struct CompiledStep {
    function: Function,
    /// The inputs, followed by the outputs.
    locations: Vec<Location>,
    input_count: usize,
    description: StepProfile,
}

pub(crate) struct Executable {
    steps: Vec<CompiledStep>,
    results: Vec<(Location, TensorShape)>,
    pub arena_bytes: usize,
}

/// The tensors of a call that are outside the arena.
#[derive(Clone, Copy)]
pub(crate) struct Memory<'a, 'input> {
    pub get_input: &'a dyn Fn(usize) -> &'input [u8],
    pub carried: &'a [Tensor],
}

impl Program {
    pub fn compile(mut self) -> Result<Executable> {
        rewrite_program(&mut self);
        let (roots, mut locations) = self.resolve_views();
        let arena = plan_arena(&self, &roots)?;
        for (location, &root) in locations.iter_mut().zip(&roots) {
            location.byte_offset += arena.offsets[root];
        }
        let locate = |access: &Access| locations[access.tensor].clone();
        let steps = self.steps.into_iter().map(|step| {
            let layer = match &step.kernel {
                Kernel::Layer(fused) => Some(&fused.layer),
                _ => None,
            };
            let description = StepProfile {
                name: step.name.to_string(),
                kernel: step.kernel.describe(),
                algorithm: layer.and_then(|layer| layer.describe_algorithm()),
                shape: step.shape.to_vec(),
                operations: layer.map_or(0, |layer| layer.count_operations()),
                seconds: 0.0,
            };
            let (locations, input_count) =
                (step.accesses().map(locate).collect(), step.inputs.len());
            let function =
                step.kernel.compile().map_err(|error| description.describe_error(error))?;
            Ok(CompiledStep { function, locations, input_count, description })
        });
        let results =
            self.results.iter().map(|&(tensor, shape)| (locations[tensor].clone(), shape));
        Ok(Executable {
            steps: steps.collect::<Result<_>>()?,
            results: results.collect(),
            arena_bytes: arena.byte_count,
        })
    }

    /// For each tensor, the tensor that owns its memory, and its location in that one.
    fn resolve_views(&self) -> (Vec<TensorId>, Vec<Location>) {
        let mut resolved: Vec<Option<(TensorId, Location)>> = vec![None; self.tensors.len()];
        let mut pending: Vec<TensorId> = (0..self.tensors.len()).collect();
        while let Some(&id) = pending.last() {
            let (data_type, len) = (self.tensors[id].data_type, self.tensors[id].len);
            resolved[id] = Some(match self.tensors[id].storage.clone() {
                Storage::View { parent, offset, rows } => {
                    let Some((root, outer)) = &resolved[parent] else {
                        pending.push(parent);
                        continue;
                    };
                    // Columns of a strided parent have its stride.
                    let rows =
                        rows.map(|rows| Rows { len: rows.len, ..outer.rows.unwrap_or(rows) });
                    let byte_offset = outer.byte_offset + offset * data_type.size();
                    (*root, Location { byte_offset, len, rows, ..outer.clone() })
                }
                storage => (id, Location { storage, byte_offset: 0, data_type, len, rows: None }),
            });
            pending.pop();
        }
        resolved.into_iter().flatten().unzip()
    }
}

impl Executable {
    /// Runs the steps, and calls `on_step_end` after each. `arena` is aligned to a cache line.
    pub fn run(
        &self,
        memory: Memory<'_, '_>,
        arena: &mut [u8],
        on_step_end: &mut dyn FnMut(&StepProfile),
    ) -> Result<()> {
        let arena: *mut [u8] = &mut arena[..self.arena_bytes];
        let mut regions = [Region::EMPTY; MAX_OPERAND_COUNT];
        for step in &self.steps {
            let regions = &mut regions[..step.locations.len()];
            for (region, location) in regions.iter_mut().zip(&step.locations) {
                *region = location.to_region(memory, arena);
            }
            let (inputs, outputs) = regions.split_at(step.input_count);
            // SAFETY: `to_region` checked the bounds. Outputs are in the arena, which is borrowed
            // exclusively. `plan_arena` gave the step's roots disjoint ranges, and two views of a
            // root overlap only if the step reads both, since each element is written once.
            let operands = unsafe { Operands::new(inputs, outputs) };
            (step.function)(&operands).map_err(|error| step.description.describe_error(error))?;
            on_step_end(&step.description);
        }
        Ok(())
    }

    pub fn step_count(&self) -> usize {
        self.steps.len()
    }

    pub fn result_count(&self) -> usize {
        self.results.len()
    }

    /// Result `index`, after a run on the same memory.
    pub fn result<'a>(
        &'a self,
        index: usize,
        memory: Memory<'a, '_>,
        arena: &'a [u8],
    ) -> TensorView<'a> {
        let (location, shape) = &self.results[index];
        let bytes = location.find_external_bytes(memory).unwrap_or(arena);
        let bytes = &bytes[location.byte_offset..][..location.len * location.data_type.size()];
        TensorView::from_aligned_bytes(location.data_type, *shape, bytes)
    }
}

impl Location {
    /// The bytes of the root tensor, unless it is in the arena.
    fn find_external_bytes<'a>(&'a self, memory: Memory<'a, '_>) -> Option<&'a [u8]> {
        match &self.storage {
            Storage::Constant(tensor) => Some(tensor.as_bytes()),
            &Storage::Input(index) => Some((memory.get_input)(index)),
            &Storage::Carried(index) => Some(memory.carried[index].as_bytes()),
            Storage::Arena | Storage::View { .. } => None,
        }
    }

    fn to_region(&self, memory: Memory<'_, '_>, arena: *mut [u8]) -> Region {
        let Self { byte_offset, len, rows, .. } = *self;
        let external_bytes = self.find_external_bytes(memory);
        let base = external_bytes.map_or(arena, |bytes| std::ptr::from_ref(bytes).cast_mut());
        let extent = rows.map_or(len, |rows| (len / rows.len - 1) * rows.stride + rows.len);
        let element_size = self.data_type.size();
        assert!(byte_offset + extent * element_size <= base.len());
        Region { start: base.cast::<u8>().wrapping_add(byte_offset), element_size, len, rows }
    }
}

/// Runs `kernel` at once, into new tensors of the given types and shapes.
pub(crate) fn evaluate_kernel(
    kernel: Kernel,
    inputs: &[Arc<Tensor>],
    outputs: &[(DataType, TensorShape)],
) -> Result<Vec<Tensor>> {
    let outputs = outputs.iter().map(|&(data_type, shape)| Tensor::zeroed(data_type, shape));
    let mut outputs = outputs.collect::<Result<Vec<_>>>()?;
    let to_region = |data_type: DataType, bytes: *mut [u8]| {
        let element_size = data_type.size();
        Region { start: bytes.cast(), element_size, len: bytes.len() / element_size, rows: None }
    };
    let input_regions: Vec<_> = (inputs.iter())
        .map(|input| to_region(input.data_type(), std::ptr::from_ref(input.as_bytes()).cast_mut()))
        .collect();
    let output_regions: Vec<_> = (outputs.iter_mut())
        .map(|output| to_region(output.data_type(), output.as_bytes_mut()))
        .collect();
    // SAFETY: each region is a whole tensor. The inputs are immutable, and the outputs are new.
    kernel.compile()?(&unsafe { Operands::new(&input_regions, &output_regions) })?;
    Ok(outputs)
}
