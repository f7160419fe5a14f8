//! Partitioning a call over threads, by a cost model. No choice here affects the result.

use std::iter::StepBy;
use std::ops::Range;

use tilework_core::CpuProfile;
use tilework_core::parallel::{RangePartitioner, estimate_thread_count};

use super::schedule::MAX_TIME_BLOCK_ROWS;
use super::team::MAX_TEAM_SIZE;
use crate::packed::{PackedLayer, PackedMatrix, ShardLayout};
use crate::sequences::BatchShape;

/// The latency of the barrier at the end of a team's phase.
const BARRIER_CYCLES: f64 = 2000.0;
/// The cost of making one element of h visible to the other members of a team.
const TEAM_CYCLES_PER_H_ELEMENT: f64 = 8.0;
/// The cost of the state update, per vector of accumulators.
const UPDATE_CYCLES_PER_VECTOR: f64 = 12.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    /// 2 if the two directions run concurrently, and otherwise 1.
    direction_task_count: usize,
    /// The number of tasks that split one direction's batch.
    batch_task_count: usize,
    pub team: TeamPlan,
}

/// The threads that split one task's units.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TeamPlan {
    pub member_count: usize,
    /// Whether each block row is a phase, so that a read of R serves two steps.
    pub fuses_two_steps: bool,
}

/// The cost of one step of an average cell. A *grain* is the fewest units that a member can own.
struct CostModel<'a> {
    profile: &'a CpuProfile,
    layout: &'a ShardLayout,
    grain_count: usize,
    /// The arithmetic for one grain of one sequence that precedes the step: `W·x`.
    input_cycles_per_grain: f64,
    /// The arithmetic that overlaps the reads of `bytes_per_grain`.
    recurrent_cycles_per_grain: f64,
    /// The weights that every step reads.
    bytes_per_grain: f64,
    h_size: usize,
    stage_count: usize,
    can_fuse_two_steps: bool,
    batch_size: usize,
    direction_count: usize,
    /// Whether the call must be one task, because its allgathers run on the calling thread.
    is_sharded: bool,
}

impl<'a> CostModel<'a> {
    fn new(profile: &'a CpuProfile, layer: &'a PackedLayer, shape: BatchShape) -> Self {
        let PackedLayer { descriptor, layout, cells } = layer;
        let grain_count = layout.unit_block_count().div_ceil(layout.column_block_alignment).max(1);
        let grain_fraction = 1.0 / grain_count as f64;
        let estimate_cycles =
            |weight_count: f64| profile.fma_cycles(descriptor.backend, weight_count);
        let input_weight_count: usize = cells
            .iter()
            .flat_map(|cell| cell.list_input_matrices())
            .map(PackedMatrix::weight_count)
            .sum();
        let recurrent_weight_count: usize =
            cells[0].list_recurrent_matrices().map(PackedMatrix::weight_count).sum();
        let mut bytes: usize = cells[0].list_recurrent_matrices().map(PackedMatrix::bytes).sum();
        if shape.step_count == 1 {
            bytes += cells[0].list_input_matrices().map(PackedMatrix::bytes).sum::<usize>();
        }
        let vector_count = descriptor.structure.gate_count() * layout.unit_block_count();
        let update_cycles = UPDATE_CYCLES_PER_VECTOR * vector_count as f64;
        let is_sharded = layout.axis.is_some();
        Self {
            profile,
            layout,
            grain_count,
            input_cycles_per_grain: estimate_cycles(input_weight_count as f64 / cells.len() as f64)
                * grain_fraction,
            recurrent_cycles_per_grain: (estimate_cycles(recurrent_weight_count as f64)
                + update_cycles)
                * grain_fraction,
            bytes_per_grain: bytes as f64 * grain_fraction,
            h_size: descriptor.h_size(),
            stage_count: 1 + usize::from(descriptor.structure.second_stage.is_some()),
            can_fuse_two_steps: !is_sharded && shape.step_count > 1 && layout.block_rows.len() > 1,
            batch_size: shape.batch_size,
            direction_count: descriptor.direction_count(),
            is_sharded,
        }
    }

    /// The grain count of each range of units that a step partitions over the team, one after the
    /// other: each block row with fusion, and otherwise all units.
    fn list_partitions(&self, fuses_two_steps: bool) -> impl ExactSizeIterator<Item = usize> {
        let ShardLayout { block_rows, column_block_alignment, .. } = self.layout;
        (0..if fuses_two_steps { block_rows.len() } else { 1 }).map(move |index| {
            match fuses_two_steps {
                true => block_rows[index].column_blocks.len().div_ceil(*column_block_alignment),
                false => self.grain_count,
            }
        })
    }

    /// The cycles of one step of all directions of a layer, on the slowest thread.
    fn estimate_cycles(&self, plan: Plan) -> f64 {
        let (profile, TeamPlan { member_count, fuses_two_steps }) = (self.profile, plan.team);
        let partitions = self.list_partitions(fuses_two_steps);
        let partition_count = partitions.len();
        let grain_count = match member_count {
            1 => self.grain_count,
            _ => partitions.map(|grain_count| grain_count.div_ceil(member_count)).sum(),
        } as f64;
        let row_count = self.batch_size.div_ceil(plan.batch_task_count) as f64;

        // Alternating sweeps hit one L2 of weights. Fusion reads (1 + 1/n) / 2 of them, but different
        // ones in each step, so it hits nothing unless all of them fit.
        let (bytes, l2_bytes) = (grain_count * self.bytes_per_grain, profile.l2_bytes as f64);
        let cached_bytes =
            if fuses_two_steps && bytes > l2_bytes { 0.0 } else { bytes.min(l2_bytes) };
        let read_fraction = (1.0 + 1.0 / partition_count as f64) / 2.0;
        let read_cycles = read_fraction
            * (cached_bytes / profile.l2_bytes_per_cycle
                + (bytes - cached_bytes) / profile.l3_bytes_per_cycle);

        let mut cycles = row_count * grain_count * self.input_cycles_per_grain
            + read_cycles.max(row_count * grain_count * self.recurrent_cycles_per_grain);
        if member_count > 1 {
            cycles += (partition_count * self.stage_count) as f64 * BARRIER_CYCLES
                + TEAM_CYCLES_PER_H_ELEMENT * row_count * self.h_size as f64;
        }
        cycles * (self.direction_count / plan.direction_task_count) as f64
    }

    /// The fastest plan with these tasks and at most `max_member_count` members each, and its cycles.
    /// A team's synchronisation cost does not grow with its size, so only the largest one can win.
    fn select_team(&self, tasks: Plan, max_member_count: usize) -> (Plan, f64) {
        let evaluate = |fuses_two_steps: bool| {
            // Members that would not shorten any longest part are left out.
            let count_members = |grains: usize| grains.div_ceil(grains.div_ceil(max_member_count));
            let member_count = match max_member_count {
                1 => 1,
                _ => self.list_partitions(fuses_two_steps).map(count_members).fold(1, usize::max),
            };
            let plan = Plan { team: TeamPlan { member_count, fuses_two_steps }, ..tasks };
            (plan, self.estimate_cycles(plan))
        };
        // On a tie, fusion wins, because it reads fewer weights.
        let unfused = evaluate(false);
        let fused = self.can_fuse_two_steps.then(|| evaluate(true));
        fused.filter(|(_, cycles)| *cycles <= unfused.1).unwrap_or(unfused)
    }

    /// The fastest plan on `thread_count` threads. On a tie, it has concurrent directions and few tasks.
    fn select_plan(&self, thread_count: usize) -> Plan {
        let max_task_count = if self.is_sharded { 1 } else { thread_count };
        let mut best = (Plan::SERIAL, f64::INFINITY);
        for direction_task_count in (1..=self.direction_count.min(max_task_count)).rev() {
            for batch_task_count in 1..=self.batch_size.min(max_task_count / direction_task_count) {
                let tasks = Plan { direction_task_count, batch_task_count, ..Plan::SERIAL };
                for max_member_count in [(thread_count / tasks.task_count()).min(MAX_TEAM_SIZE), 1]
                {
                    let candidate = self.select_team(tasks, max_member_count);
                    if candidate.1 < best.1 {
                        best = candidate;
                    }
                }
            }
        }
        best.0
    }
}

impl Plan {
    const SERIAL: Self = Self {
        direction_task_count: 1,
        batch_task_count: 1,
        team: TeamPlan { member_count: 1, fuses_two_steps: false },
    };

    pub fn new(profile: &CpuProfile, layer: &PackedLayer, shape: BatchShape) -> Self {
        if shape.batch_size == 0 || shape.step_count == 0 {
            return Self::SERIAL;
        }
        let model = CostModel::new(profile, layer, shape);
        let (serial_plan, step_cycles) = model.select_team(Self::SERIAL, 1);
        let layer_steps = shape.step_count as f64 * layer.descriptor.settings.layer_count as f64;
        // Team members spin at every barrier, so a member without a core would stall all others.
        match estimate_thread_count(profile, layer_steps * step_cycles).min(profile.core_count) {
            0 | 1 => serial_plan,
            thread_count => model.select_plan(thread_count),
        }
    }

    pub fn task_count(self) -> usize {
        self.direction_task_count * self.batch_task_count
    }

    /// The indices of the directions that `task` runs.
    pub fn list_directions(self, task: usize, direction_count: usize) -> Range<usize> {
        if self.direction_task_count == 1 {
            return 0..direction_count;
        }
        let direction = task / self.batch_task_count;
        direction..direction + 1
    }

    pub fn max_group_size(self, batch_size: usize) -> usize {
        batch_size.div_ceil(self.batch_task_count).min(MAX_TIME_BLOCK_ROWS)
    }

    /// The groups of sequences that `task` runs. Sequences are assigned round-robin, so that a batch
    /// that is sorted by length is balanced too.
    pub fn list_groups(
        self,
        task: usize,
        batch_size: usize,
    ) -> impl Iterator<Item = StepBy<Range<usize>>> {
        let (first, stride) = (task % self.batch_task_count, self.batch_task_count);
        let partitioner = RangePartitioner::new(0..(batch_size - first).div_ceil(stride), 1);
        let groups = partitioner.chunks(MAX_TIME_BLOCK_ROWS);
        groups.map(move |group| {
            (first + group.start * stride..first + group.end * stride).step_by(stride)
        })
    }
}

#[cfg(test)]
mod tests;
