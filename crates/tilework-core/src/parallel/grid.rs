//! Partitioning multi-dimensional work over threads, by a cost model.

use super::range::RangePartitioner;
use super::tasks;
use crate::memory::{Workspace, WorkspaceSize};
use crate::{CpuProfile, Result};
use std::ops::Range;

/// A partition of `D`-dimensional work into a grid of blocks, at most one for each thread.
///
/// A cost function takes the side lengths of a block, and returns its cycles on one core.
#[derive(Clone, Copy, Debug)]
pub struct GridPartition<const D: usize> {
    axes: [RangePartitioner; D],
    part_counts: [usize; D],
    subdivision: Subdivision,
}

/// Each block runs as `chunk_count` tasks, split along `axis`.
#[derive(Clone, Copy, Debug)]
struct Subdivision {
    axis: usize,
    chunk_count: usize,
}

impl<const D: usize> GridPartition<D> {
    /// The grid of at most `thread_count` blocks whose largest block has the lowest cost.
    #[inline]
    pub fn new(
        axes: [RangePartitioner; D],
        thread_count: usize,
        cost: impl Fn([usize; D]) -> f64,
    ) -> Self {
        let subdivision = Subdivision { axis: 0, chunk_count: 1 };
        let mut best = Self { axes, part_counts: [1; D], subdivision };
        if thread_count > 1 {
            let mut best_cycles = cost(best.largest_block());
            best.visit_candidates(0, thread_count, &mut |candidate| {
                let cycles = cost(candidate.largest_block());
                if cycles < best_cycles {
                    (best, best_cycles) = (*candidate, cycles);
                }
            });
        }
        best
    }

    /// Visits the grids that split the axes from `axis` on over `thread_count` threads.
    ///
    /// A smaller block is assumed to cost less, except that splitting an axis at all may add a
    /// penalty. So of the part counts that leave the same number of threads for the later axes,
    /// only the highest is tried; and 1 always is.
    fn visit_candidates(mut self, axis: usize, thread_count: usize, visit: &mut impl FnMut(&Self)) {
        let Some(partitioner) = self.axes.get(axis) else { return visit(&self) };
        let grain_count = partitioner.grain_count().max(1);
        let mut max_part_count = thread_count.min(grain_count);
        loop {
            // The fewest parts whose longest is as short.
            let part_count = grain_count.div_ceil(grain_count.div_ceil(max_part_count));
            let threads_per_part = thread_count / part_count;
            self.part_counts[axis] = part_count;
            self.visit_candidates(axis + 1, threads_per_part, visit);
            if part_count == 1 {
                return;
            }
            let is_last_axis = axis + 1 == D;
            max_part_count =
                if is_last_axis { 1 } else { (thread_count / (threads_per_part + 1)).max(1) };
        }
    }

    /// Splits each block into a few tasks if that is nearly free, so that an idle thread can steal
    /// from one that started late or runs slowly.
    #[inline]
    pub fn with_work_stealing(
        mut self,
        profile: &CpuProfile,
        cost: impl Fn([usize; D]) -> f64,
    ) -> Self {
        /// The fraction of a block's cost that subdividing it may add.
        const MAX_OVERHEAD_FRACTION: f64 = 0.015;
        if self.block_count() > 1
            && let block = self.largest_block()
            && let block_cycles = cost(block)
            && block_cycles * MAX_OVERHEAD_FRACTION >= 2.0 * profile.task_start_cycles
        {
            let is_cheap = |&Subdivision { axis, chunk_count }: &Subdivision| {
                let side = RangePartitioner::new(0..block[axis], self.axes[axis].grain_size());
                let chunk_cycles = |index: usize| {
                    let mut chunk = block;
                    chunk[axis] = side.part(chunk_count, index).len();
                    cost(chunk) + profile.task_start_cycles
                };
                side.grain_count() >= chunk_count
                    && (0..chunk_count).map(chunk_cycles).sum::<f64>()
                        <= block_cycles * (1.0 + MAX_OVERHEAD_FRACTION)
            };
            let mut candidates = [8, 4, 2]
                .into_iter()
                .flat_map(|chunk_count| (0..D).map(move |axis| Subdivision { axis, chunk_count }));
            self.subdivision = candidates.find(is_cheap).unwrap_or(self.subdivision);
        }
        self
    }

    /// The number of blocks.
    #[inline]
    pub fn block_count(&self) -> usize {
        self.part_counts.iter().product()
    }

    /// Block `index`. The blocks below [`block_count`](Self::block_count) are disjoint, and cover
    /// the work.
    #[inline]
    pub fn block(&self, mut index: usize) -> [Range<usize>; D] {
        std::array::from_fn(|axis| {
            let part_count = self.part_counts[axis];
            let part_index;
            (index, part_index) =
                if part_count == 1 { (index, 0) } else { (index / part_count, index % part_count) };
            self.axes[axis].part(part_count, part_index)
        })
    }

    /// The side lengths of block 0, which bound those of every block and task.
    #[inline]
    pub fn largest_block(&self) -> [usize; D] {
        self.block(0).map(|side| side.len())
    }

    /// Calls `task` on disjoint blocks that cover the work, as [`run`](super::run) does.
    #[inline]
    pub fn run(
        &self,
        workspace_size: WorkspaceSize,
        task: impl Fn([Range<usize>; D], Workspace<'_>) + Sync,
    ) -> Result<()> {
        tasks::run(self.task_count(), workspace_size, |index, workspace| {
            self.run_task(index, workspace, &task)
        })
    }

    /// Calls `task` on disjoint blocks that cover the work, as [`run_in`](super::run_in) does.
    #[inline]
    pub fn run_in(
        &self,
        workspace: Workspace<'_>,
        task: impl Fn([Range<usize>; D], Workspace<'_>) + Sync,
    ) {
        tasks::run_in(self.task_count(), workspace, |index, workspace| {
            self.run_task(index, workspace, &task)
        })
    }

    #[inline]
    fn task_count(&self) -> usize {
        self.block_count() * self.subdivision.chunk_count
    }

    #[inline]
    fn run_task(
        &self,
        index: usize,
        workspace: Workspace<'_>,
        task: &impl Fn([Range<usize>; D], Workspace<'_>),
    ) {
        let Subdivision { axis, chunk_count } = self.subdivision;
        let mut block = self.block(if chunk_count == 1 { index } else { index / chunk_count });
        if chunk_count > 1 {
            let side = RangePartitioner::new(block[axis].clone(), self.axes[axis].grain_size());
            block[axis] = side.part(chunk_count, index % chunk_count);
            if block[axis].is_empty() {
                return;
            }
        }
        task(block, workspace)
    }
}
