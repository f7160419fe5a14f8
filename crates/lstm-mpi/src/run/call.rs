//! One call: validation, planning and scratch allocation, and then its tasks.

use tilework_core::memory::{Scratch, Workspace, WorkspaceSize, try_zeroed_vec};
use tilework_core::{CpuProfile, Error, Result, check, parallel};

use super::matrices::SharedRows;
use super::pass::{Pass, PassShape, SharedState};
use super::plan::Plan;
use super::time_block::Allgather;
use crate::descriptor::Descriptor;
use crate::packed::PackedLayer;
use crate::sequences::Sequences;
use crate::state::{State, StateLayout};

pub(crate) struct Arguments<'a> {
    pub input: Sequences<'a>,
    /// `None` starts from zeros, and discards the final state.
    pub state: Option<&'a mut State>,
    pub output: &'a mut [f32],
}

pub(crate) fn allocate_output(descriptor: &Descriptor, input: Sequences<'_>) -> Result<Vec<f32>> {
    let shape = input.shape.with_features(descriptor.output_size());
    try_zeroed_vec("output", check::size("output", &shape)?)
}

pub(crate) fn validate_arguments(
    descriptor: &Descriptor,
    input: Sequences<'_>,
    state: Option<&State>,
    output: &[f32],
) -> Result<()> {
    let input_size = descriptor.settings.input_size;
    if input.features() != input_size {
        let shape = input.shape.with_features(input.features());
        let actual = format_args!("{} in an input of shape {shape:?}", input.features());
        return Err(Error::shape("input features", input_size, actual));
    }
    state.map_or(Ok(()), |state| state.validate(descriptor, input.batch()))?;
    check::length("output", &input.shape.with_features(descriptor.output_size()), output.len())
}

/// A call that is validated and has its scratch, so that it can no longer fail.
pub(crate) struct PreparedCall<'a> {
    layer: &'a PackedLayer,
    arguments: Arguments<'a>,
    profile: &'static CpuProfile,
    plan: Plan,
    pass_shape: PassShape,
    /// The sequence between two rounds, and then the calling thread's workspace.
    scratch: Scratch,
    intermediate_len: usize,
}

impl<'a> PreparedCall<'a> {
    pub fn new(layer: &'a PackedLayer, arguments: Arguments<'a>) -> Result<Self> {
        let (descriptor, Arguments { input, state, output }) = (&layer.descriptor, &arguments);
        validate_arguments(descriptor, *input, state.as_deref(), output)?;
        let profile = CpuProfile::current();
        let plan = Plan::new(profile, layer, input.shape);
        let pass_shape =
            PassShape::new(descriptor, input.steps(), plan.max_group_size(input.batch()));
        let intermediate_len = if count_rounds(descriptor) > 1 { output.len() } else { 0 };
        let scratch_size =
            WorkspaceSize::of::<f32>(intermediate_len) + pass_shape.workspace_size(layer);
        let scratch = Scratch::acquire(scratch_size)?;
        Ok(Self { layer, arguments, profile, plan, pass_shape, scratch, intermediate_len })
    }

    /// `allgather` is `Some` if the layer is one rank's shard of each cell.
    pub fn run(mut self, mut allgather: Option<&mut Allgather<'_>>) {
        let Self { layer, profile, plan, pass_shape, .. } = self;
        let (descriptor, Arguments { input, state, output }) = (&layer.descriptor, self.arguments);
        if output.is_empty() {
            return;
        }
        let sweeps_backwards = state.as_ref().is_some_and(|state| state.sweeps_backwards);
        let state = state.map(|state| {
            state.sweeps_backwards ^= input.steps() % 2 == 1;
            let row_count = descriptor.cell_count() * input.batch();
            SharedState {
                h: SharedRows::new(&mut state.h, row_count, descriptor.h_size()),
                c: SharedRows::new(&mut state.c, row_count, descriptor.c_size()),
                layout: StateLayout::new(descriptor, input.shape),
            }
        });

        // The rounds alternate between the two buffers, and the last one writes to the output.
        let (round_count, mut workspace) = (count_rounds(descriptor), self.scratch.workspace());
        let (mut target, mut source) = (output, workspace.take(self.intermediate_len));
        if round_count % 2 == 0 {
            (target, source) = (source, target);
        }
        let direction_count = descriptor.direction_count();
        let output_row_count = input.steps() * input.batch() * direction_count;
        for round in 0..round_count {
            let input = match round {
                0 => input,
                _ => Sequences { data: source, feature_count: descriptor.output_size(), ..input },
            };
            let output = SharedRows::new(target, output_row_count, descriptor.h_size());
            let run_task = |task,
                            mut workspace: Workspace<'_>,
                            mut allgather: Option<&mut Allgather<'_>>| {
                for direction in plan.list_directions(task, direction_count) {
                    let pass = Pass {
                        layer,
                        profile,
                        shape: pass_shape,
                        first_cell_index: round * direction_count + direction,
                        input,
                        state,
                        output,
                        team: plan.team,
                        sweeps_backwards,
                    };
                    for group in plan.list_groups(task, input.batch()) {
                        // SAFETY: the plan assigns each pair of a sequence and a direction to one task.
                        unsafe { pass.run(group, workspace.reborrow(), allgather.as_deref_mut()) };
                    }
                }
            };
            match plan.task_count() {
                1 => run_task(0, workspace.reborrow(), allgather.as_deref_mut()),
                task_count => {
                    parallel::run_in(task_count, workspace.reborrow(), |task, workspace| {
                        run_task(task, workspace, None)
                    })
                }
            }
            (target, source) = (source, target);
        }
    }
}

/// Unidirectional layers all advance in one round, a time block at a time. A bidirectional layer
/// needs its whole input, so each has its own round.
fn count_rounds(descriptor: &Descriptor) -> usize {
    if descriptor.direction_count() == 1 { 1 } else { descriptor.settings.layer_count }
}
