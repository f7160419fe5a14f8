//! Running a group of sequences through the cells of one direction.
//!
//! The group's input, output and state are copied between the caller's layout and dense scratch,
//! sorted by decreasing length. The copies are cheap beside the GEMMs, which then depend on neither
//! the layout nor the lengths.

use std::cmp::Reverse;

use tilework_core::CpuProfile;
use tilework_core::memory::{Workspace, WorkspaceSize};

use super::matrices::{ScratchMatrix, SharedRows};
use super::plan::TeamPlan;
use super::schedule::{MAX_TIME_BLOCK_ROWS, schedule_time_blocks};
use super::time_block::{Allgather, Temporaries, TimeBlock};
use crate::descriptor::Descriptor;
use crate::packed::{PackedLayer, ShardAxis};
use crate::sequences::Sequences;
use crate::state::StateLayout;

/// The upper bounds that size a task's scratch.
#[derive(Clone, Copy)]
pub(super) struct PassShape {
    /// The number of cells in a pass, each of which reads the output of the previous one.
    cell_count: usize,
    max_group_size: usize,
    /// Steps times sequences, in one time block.
    max_row_count: usize,
}

/// A task's scratch matrices.
struct PassBuffers<M> {
    x: M,
    /// A cell's h before a time block, and after each of its steps.
    history: M,
    /// The `history` of the previous cell in a stack.
    previous_history: M,
    /// h between time blocks, for each cell and sequence.
    h: M,
    /// An LSTM's c or a two-stage GRU's z, for each cell and sequence.
    unit_state: M,
    temporaries: Temporaries<M>,
}

impl PassShape {
    pub fn new(descriptor: &Descriptor, step_count: usize, max_group_size: usize) -> Self {
        let is_bidirectional = descriptor.direction_count() == 2;
        Self {
            cell_count: if is_bidirectional { 1 } else { descriptor.settings.layer_count },
            max_group_size,
            max_row_count: step_count.saturating_mul(max_group_size).min(MAX_TIME_BLOCK_ROWS),
        }
    }

    pub fn workspace_size(self, layer: &PackedLayer) -> WorkspaceSize {
        let descriptor = &layer.descriptor;
        let last_input_size = descriptor.cell_input_size(descriptor.cell_count() - 1);
        let mut size = WorkspaceSize::ZERO;
        self.allocate(
            layer,
            descriptor.settings.input_size.max(last_input_size),
            |rows, columns| {
                size += ScratchMatrix::workspace_size(rows, columns);
            },
        );
        size
    }

    /// Calls `allocate(row_count, column_count)` for each buffer.
    #[inline(always)]
    fn allocate<M>(
        self,
        layer: &PackedLayer,
        input_size: usize,
        mut allocate: impl FnMut(usize, usize) -> M,
    ) -> PassBuffers<M> {
        let Self { cell_count, max_group_size, max_row_count } = self;
        let (h_size, history_row_count) =
            (layer.descriptor.h_size(), max_group_size + max_row_count);
        PassBuffers {
            x: allocate(max_row_count, input_size),
            temporaries: Temporaries::allocate(layer, max_group_size, max_row_count, &mut allocate),
            history: allocate(history_row_count, h_size),
            previous_history: allocate(if cell_count > 1 { history_row_count } else { 0 }, h_size),
            h: allocate(cell_count * max_group_size, h_size),
            unit_state: allocate(cell_count * max_group_size, layer.descriptor.unit_state_size()),
        }
    }
}

/// The caller's h and c.
#[derive(Clone, Copy)]
pub(super) struct SharedState<'a> {
    pub h: SharedRows<'a>,
    pub c: SharedRows<'a>,
    pub layout: StateLayout,
}

pub(super) struct Pass<'a> {
    pub layer: &'a PackedLayer,
    pub profile: &'a CpuProfile,
    pub shape: PassShape,
    pub first_cell_index: usize,
    pub input: Sequences<'a>,
    pub state: Option<SharedState<'a>>,
    /// One row per step, sequence and direction.
    pub output: SharedRows<'a>,
    pub team: TeamPlan,
    /// Whether the first step reads the weights from last to first.
    pub sweeps_backwards: bool,
}

impl Pass<'_> {
    /// Runs all steps of a `group` of at most `shape.max_group_size` sequences.
    ///
    /// # Safety
    /// - No other thread accesses the group's rows of `output` and `state` for this direction.
    pub unsafe fn run(
        &self,
        group: impl Iterator<Item = usize>,
        mut workspace: Workspace<'_>,
        mut allgather: Option<&mut Allgather<'_>>,
    ) {
        let Self { layer, input, shape, first_cell_index, .. } = *self;
        let mut samples = [0; MAX_TIME_BLOCK_ROWS];
        let group_size = samples.iter_mut().zip(group).map(|(slot, sample)| *slot = sample).count();
        let samples = &mut samples[..group_size];
        samples.sort_unstable_by_key(|&sample| (Reverse(input.length(sample)), sample));

        let mut buffers = shape.allocate(layer, input.features(), |row_count, column_count| {
            ScratchMatrix::take(&mut workspace, row_count, column_count)
        });
        // For each row of `buffers.h`, the same cell's and sequence's h and c in the caller's state.
        let list_state_rows = || {
            let cell_indices = first_cell_index..first_cell_index + shape.cell_count;
            let pairs =
                cell_indices.flat_map(|cell| samples.iter().map(move |&sample| (cell, sample)));
            pairs.map(|(cell_index, sample)| {
                let SharedState { h, c, layout } = self.state?;
                let row = layout.row_index(cell_index, sample);
                // SAFETY: the row is this group's, and each slice is dropped before it is made again.
                Some(unsafe { (h.row_mut(row), c.row_mut(row)) })
            })
        };

        for (row, state) in list_state_rows().enumerate() {
            if let Some((h, c)) = state {
                buffers.h.row_mut(row).copy_from_slice(h);
                buffers.unit_state.row_mut(row)[..c.len()].copy_from_slice(c);
            } else {
                buffers.h.row_mut(row).fill(0.0);
                buffers.unit_state.row_mut(row).fill(0.0);
            }
        }
        // SAFETY: `samples` is the group, whose output rows no other thread accesses.
        unsafe { self.run_time_blocks(samples, &mut buffers, allgather.as_deref_mut()) };

        // Each rank has updated c only for its own units.
        if let Some(allgather) = allgather
            && layer.layout.axis == Some(ShardAxis::Units)
            && layer.descriptor.structure.has_cell_state
            && self.state.is_some()
        {
            for cell in 0..shape.cell_count {
                let c = buffers.unit_state.slice_rows(cell * group_size..(cell + 1) * group_size);
                allgather(c, layer.layout.unit_alignment);
            }
        }
        for (row, (h, c)) in list_state_rows().flatten().enumerate() {
            h.copy_from_slice(buffers.h.row(row));
            c.copy_from_slice(&buffers.unit_state.row(row)[..c.len()]);
        }
    }

    /// Advances the state in `buffers` over all steps, and writes the output.
    ///
    /// # Safety
    /// - No other thread accesses the rows of `output` for `samples` and this direction.
    unsafe fn run_time_blocks(
        &self,
        samples: &[usize],
        buffers: &mut PassBuffers<ScratchMatrix<'_>>,
        mut allgather: Option<&mut Allgather<'_>>,
    ) {
        let Self { layer, profile, input, team, first_cell_index, mut sweeps_backwards, .. } =
            *self;
        let PassBuffers { x, history, previous_history, h, unit_state, temporaries } = buffers;
        let descriptor = &layer.descriptor;
        let get_output_row = |step, sample| {
            let first_row = input.shape.row_index(step, sample) * descriptor.direction_count();
            // SAFETY: the row belongs to one of `samples`, and each slice is dropped after one copy.
            unsafe { self.output.row_mut(first_row + descriptor.direction_index(first_cell_index)) }
        };

        let get_length = |index: usize| input.length(samples[index]);
        let is_reversed = descriptor.is_reversed(first_cell_index);
        let mut is_initial_h_zero = self.state.is_none();
        for range in schedule_time_blocks(samples.len(), get_length, is_reversed) {
            let (active_count, step_count) = (range.active_count, range.steps().len());
            let row_count = step_count * active_count;
            let list_rows = || {
                let active = &samples[..active_count];
                range
                    .steps()
                    .flat_map(move |step| active.iter().map(move |&n| (step, n)))
                    .enumerate()
            };
            for (row, (step, sample)) in list_rows() {
                x.row_mut(row).copy_from_slice(input.row(step, sample));
            }
            let cells = &layer.cells[first_cell_index..][..self.shape.cell_count];
            for (index, weights) in cells.iter().enumerate() {
                let x = if index == 0 {
                    x.slice_rows(0..row_count)
                } else {
                    std::mem::swap(history, previous_history);
                    previous_history.slice_rows(active_count..active_count + row_count)
                };
                let state_rows = index * samples.len()..index * samples.len() + active_count;
                history.slice_rows(0..active_count).copy_from(&h.slice_rows(state_rows.clone()));
                let time_block = TimeBlock {
                    layer,
                    weights,
                    profile,
                    team,
                    step_count,
                    is_initial_h_zero,
                    sweeps_backwards,
                    x,
                    history: history.slice_rows(0..active_count + row_count),
                    unit_state: unit_state.slice_rows(state_rows.clone()),
                    temporaries,
                };
                time_block.run(allgather.as_deref_mut());
                let last_h = history.slice_rows(row_count..row_count + active_count);
                h.slice_rows(state_rows).copy_from(&last_h);
            }
            for (row, (step, sample)) in list_rows() {
                get_output_row(step, sample).copy_from_slice(history.row(active_count + row));
            }
            sweeps_backwards ^= step_count % 2 == 1;
            is_initial_h_zero = false;
        }

        for &sample in samples {
            let padded_steps = input.length(sample)..input.steps();
            padded_steps.for_each(|step| get_output_row(step, sample).fill(0.0));
        }
    }
}
