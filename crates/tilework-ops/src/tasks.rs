//! Dividing an operator's work among threads.

use std::ops::Range;
use tilework_core::memory::{CACHE_LINE_BYTES, Workspace, WorkspaceSize};
use tilework_core::parallel::{self, RangePartitioner};
use tilework_core::{CpuProfile, Result};

/// The number of f32 values in a cache line.
pub(crate) const LINE_ELEMENTS: usize = CACHE_LINE_BYTES / size_of::<f32>();
/// The most chunks of a reduction.
pub(crate) const MAX_CHUNK_COUNT: usize = 32;

/// The number of threads for a call that takes `compute_cycles` on data in L1, and that reads and
/// writes `element_count` f32 values in total.
#[inline]
pub(crate) fn select_thread_count(compute_cycles: f64, element_count: usize) -> usize {
    let (profile, bytes) = (CpuProfile::current(), element_count.saturating_mul(size_of::<f32>()));
    let bytes_per_cycle = match bytes {
        _ if bytes <= profile.l2_bytes => profile.l2_bytes_per_cycle,
        _ if bytes <= profile.l3_bytes => profile.l3_bytes_per_cycle,
        _ => profile.dram_bytes_per_cycle,
    };
    let cycles = profile.overlap_cycles(compute_cycles, bytes as f64 / bytes_per_cycle);
    parallel::estimate_thread_count(profile, cycles)
}

/// Calls `task` with up to `thread_count` balanced parts of `items`, in parallel.
#[inline]
pub(crate) fn run_on_ranges(
    items: RangePartitioner,
    thread_count: usize,
    workspace_size: WorkspaceSize,
    task: impl Fn(Range<usize>, Workspace<'_>) + Sync,
) -> Result<()> {
    let task_count = thread_count.min(items.grain_count());
    parallel::run(task_count, workspace_size, |index, workspace| {
        task(items.part(task_count, index), workspace)
    })
}

/// As [`run_on_ranges`] without scratch, so it cannot fail and may run inside another task.
#[inline]
pub(crate) fn fork_on_ranges(
    items: RangePartitioner,
    thread_count: usize,
    task: impl Fn(Range<usize>) + Sync,
) {
    let task_count = thread_count.min(items.grain_count());
    parallel::run_in(task_count, Workspace::default(), |index, _| {
        task(items.part(task_count, index))
    })
}

/// Splits `range` into blocks of `block_len`, which is positive. Only the last may be shorter.
#[inline]
pub(crate) fn split_into_blocks(
    range: Range<usize>,
    block_len: usize,
) -> impl Iterator<Item = Range<usize>> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let block = start..range.end.min(start.saturating_add(block_len));
        start = block.end;
        (!block.is_empty()).then_some(block)
    })
}

/// A reduction's terms, as chunks that threads can reduce separately. The chunks depend only on the
/// reduction's own size, so its result does not depend on the thread count or the batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReductionChunks {
    term_count: usize,
    chunk_len: usize,
}

impl ReductionChunks {
    /// For `term_count` terms of `term_len` elements each. Both are positive.
    #[inline]
    pub fn new(term_count: usize, term_len: usize) -> Self {
        /// The fewest elements that amortise starting a chunk and merging its result.
        const MIN_CHUNK_ELEMENTS: usize = 1 << 16;
        let chunk_count = (term_count * term_len / MIN_CHUNK_ELEMENTS).clamp(1, MAX_CHUNK_COUNT);
        let chunk_len = term_count.div_ceil(chunk_count).next_multiple_of(LINE_ELEMENTS);
        Self { term_count, chunk_len }
    }

    /// The number of chunks, at most [`MAX_CHUNK_COUNT`]. None is empty.
    #[inline]
    pub fn count(self) -> usize {
        if self.term_count <= self.chunk_len { 1 } else { self.term_count.div_ceil(self.chunk_len) }
    }

    /// The terms of chunk `index`.
    #[inline]
    pub fn terms(self, index: usize) -> Range<usize> {
        index * self.chunk_len..self.term_count.min((index + 1) * self.chunk_len)
    }

    /// Calls `reduce` with each chunk's terms and its equal share of `results`, in parallel.
    #[inline]
    pub fn reduce_each<T: Send>(
        self,
        results: &mut [T],
        thread_count: usize,
        reduce: impl Fn(Range<usize>, &mut [T]) + Sync,
    ) {
        let result_len = results.len() / self.count();
        parallel::for_each_chunk_mut(results, result_len, thread_count, |first_index, results| {
            for (result, index) in results.chunks_mut(result_len).zip(first_index / result_len..) {
                reduce(self.terms(index), result);
            }
        })
    }

    /// Assigns `thread_count` threads either to `item_count` independent reductions or to the chunks
    /// of each, whichever leaves fewer of them idle.
    #[inline]
    pub fn assign_threads(self, item_count: usize, thread_count: usize) -> ThreadAssignment {
        if thread_count > 1 {
            let by_items = item_count.div_ceil(thread_count) * self.count();
            if item_count * self.count().div_ceil(thread_count) < by_items {
                return ThreadAssignment { for_items: 1, for_chunks: thread_count };
            }
        }
        ThreadAssignment { for_items: thread_count, for_chunks: 1 }
    }
}

/// The thread counts of the two levels of a batch of reductions. One of them is 1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ThreadAssignment {
    pub for_items: usize,
    pub for_chunks: usize,
}
