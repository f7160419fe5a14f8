//! One cell over one time block: the order of its phases, and the allgathers between them.

use std::ops::Range;

use tilework_core::CpuProfile;

use super::matrices::ScratchMatrix;
use super::plan::TeamPlan;
use super::step::StepKernel;
use super::team::run_phases;
use super::tile::{FUSED_STEP_COUNT, StepOperands};
use crate::packed::{PackedCell, PackedLayer};

/// Fills in the columns of a matrix that other ranks computed. The second argument is the alignment
/// at which the columns are partitioned over the ranks.
pub(crate) type Allgather<'a> = dyn FnMut(ScratchMatrix<'_>, usize) + 'a;

/// The matrices whose values do not outlive a time block. [`StepOperands`] describes them. One
/// that the cell does not need has no columns.
pub(super) struct Temporaries<M> {
    accumulators: M,
    recurrent_accumulators: M,
    upper_accumulators: M,
    candidate_accumulators: M,
    intermediate: M,
}

impl<M> Temporaries<M> {
    /// Calls `allocate(row_count, column_count)` for each matrix. `row_count` is steps times
    /// sequences.
    #[inline(always)]
    pub fn allocate(
        layer: &PackedLayer,
        sequence_count: usize,
        row_count: usize,
        mut allocate: impl FnMut(usize, usize) -> M,
    ) -> Self {
        let PackedLayer { descriptor, layout, .. } = layer;
        let (structure, width) = (descriptor.structure, layout.accumulator_width());
        let mut allocate_if = |is_needed: bool, row_count: usize, column_count: usize| {
            if is_needed { allocate(row_count, column_count) } else { allocate(0, 0) }
        };
        let fused_row_count = FUSED_STEP_COUNT * sequence_count;
        let (has_second_stage, hidden_size) =
            (structure.second_stage.is_some(), descriptor.settings.hidden_size);
        Self {
            accumulators: allocate_if(true, row_count, width),
            recurrent_accumulators: allocate_if(
                structure.separates_recurrent_term,
                fused_row_count,
                width,
            ),
            upper_accumulators: allocate_if(layout.has_interior_block_rows, fused_row_count, width),
            candidate_accumulators: allocate_if(
                structure.has_candidate_stage(),
                row_count,
                layout.gate_width(),
            ),
            intermediate: allocate_if(has_second_stage, sequence_count, hidden_size),
        }
    }
}

pub(super) struct TimeBlock<'a, 'w> {
    pub layer: &'a PackedLayer,
    pub weights: &'a PackedCell,
    pub profile: &'a CpuProfile,
    pub team: TeamPlan,
    pub step_count: usize,
    /// Whether h is known to be zero before the first step.
    pub is_initial_h_zero: bool,
    /// Whether the first step reads the weights from last to first.
    pub sweeps_backwards: bool,
    /// One row per step and sequence.
    pub x: ScratchMatrix<'a>,
    /// h before the first step, followed by the rows for h after each step.
    pub history: ScratchMatrix<'a>,
    /// One row per sequence.
    pub unit_state: ScratchMatrix<'a>,
    pub temporaries: &'a mut Temporaries<ScratchMatrix<'w>>,
}

#[derive(Clone, Copy)]
enum Phase {
    /// The first stage's GEMMs, and its update unless the cell is split by gates.
    FirstStage,
    /// The first stage's update, after the ranks have exchanged their gates.
    Update,
    SecondStage,
}

impl TimeBlock<'_, '_> {
    pub fn run(mut self, allgather: Option<&mut Allgather<'_>>) {
        let (layout, step_count) = (&self.layer.layout, self.step_count);
        if self.team.fuses_two_steps && step_count > 1 {
            let (member_count, phase_count) = (self.team.member_count, layout.block_rows.len());
            let kernel = self.create_kernel();
            // SAFETY: `run_phases` runs each member of each phase once, and the phases in order.
            return run_phases(
                member_count,
                0..step_count * phase_count,
                &|index, member| unsafe {
                    kernel.run_fused_block_row(index / phase_count, index % phase_count, member);
                },
            );
        }

        let has_second_stage = self.weights.second_stage.is_some();
        let phases = match (layout.is_split_by_gates(), has_second_stage) {
            (false, false) => &[Phase::FirstStage][..],
            (false, true) => &[Phase::FirstStage, Phase::SecondStage],
            (true, false) => &[Phase::FirstStage, Phase::Update],
            (true, true) => &[Phase::FirstStage, Phase::Update, Phase::SecondStage],
        };
        let Some(allgather) = allgather else {
            return self.run_unfused_phases(phases, 0..step_count * phases.len());
        };
        let sequence_count = self.unit_state.row_count;
        let to_rows = |step: usize| step * sequence_count..(step + 1) * sequence_count;
        for index in 0..step_count * phases.len() {
            self.run_unfused_phases(phases, index..index + 1);
            let step = index / phases.len();
            let Temporaries { accumulators, intermediate, .. } = self.temporaries;
            let new_h = self.history.slice_rows(to_rows(step + 1));
            match phases[index % phases.len()] {
                Phase::FirstStage if layout.is_split_by_gates() => {
                    allgather(accumulators.slice_rows(to_rows(step)), layout.gate_width());
                }
                Phase::FirstStage if has_second_stage => {
                    allgather(intermediate.slice_rows(to_rows(0)), layout.unit_alignment);
                }
                Phase::FirstStage => allgather(new_h, layout.unit_alignment),
                Phase::Update => {}
                Phase::SecondStage => allgather(new_h, layout.output_alignment),
            }
        }
    }

    /// Runs a range of the sequence that repeats `phases` for each step.
    fn run_unfused_phases(&mut self, phases: &[Phase], indices: Range<usize>) {
        let member_count = self.team.member_count;
        let kernel = self.create_kernel();
        run_phases(member_count, indices, &|index, member| {
            let step = index / phases.len();
            // SAFETY: `run_phases` runs each member of each phase once, and the phases in order.
            // `run` passes consecutive ranges of indices.
            unsafe {
                match phases[index % phases.len()] {
                    Phase::FirstStage => kernel.run_first_stage(step, member),
                    Phase::Update => kernel.run_update(step, member),
                    Phase::SecondStage => kernel.run_second_stage(step, member),
                }
            }
        });
    }

    /// Borrows the matrices for the team. It panics if one is smaller than `StepOperands` requires.
    fn create_kernel(&mut self) -> StepKernel<'_> {
        let Self { layer, weights, step_count, team, .. } = *self;
        let (descriptor, sequence_count) = (&layer.descriptor, self.unit_state.row_count);
        let row_count = step_count * sequence_count;
        let shapes = Temporaries::allocate(layer, sequence_count, row_count, |rows, columns| {
            (rows, columns)
        });
        let as_raw = |matrix: &mut ScratchMatrix<'_>, (rows, columns)| matrix.as_raw(rows, columns);
        let temporaries = &mut *self.temporaries;
        let operands = StepOperands {
            layer,
            weights,
            sequence_count,
            fuses_two_steps: team.fuses_two_steps && step_count > 1,
            is_initial_h_zero: self.is_initial_h_zero,
            x: self.x.as_raw(row_count, weights.first_stage.input.k()),
            history: self.history.as_raw(sequence_count + row_count, descriptor.h_size()),
            unit_state: self.unit_state.as_raw(sequence_count, descriptor.unit_state_size()),
            accumulators: as_raw(&mut temporaries.accumulators, shapes.accumulators),
            recurrent_accumulators: as_raw(
                &mut temporaries.recurrent_accumulators,
                shapes.recurrent_accumulators,
            ),
            upper_accumulators: as_raw(
                &mut temporaries.upper_accumulators,
                shapes.upper_accumulators,
            ),
            candidate_accumulators: as_raw(
                &mut temporaries.candidate_accumulators,
                shapes.candidate_accumulators,
            ),
            intermediate: as_raw(&mut temporaries.intermediate, shapes.intermediate),
        };
        StepKernel::new(
            self.profile,
            operands,
            team.member_count,
            step_count,
            self.sweeps_backwards,
        )
    }
}
