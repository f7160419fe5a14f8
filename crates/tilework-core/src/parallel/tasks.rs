//! Running tasks that each have a workspace.

use super::fork_join::{MAX_TASK_COUNT, fork_join};
use super::range::RangePartitioner;
use super::thread_count::HAS_THREADS;
use crate::Result;
use crate::memory::{Scratch, Workspace, WorkspaceSize};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Calls `task` once with each index below `task_count`, on up to `task_count` threads.
///
/// It fails only if the calling thread cannot allocate `workspace_size`, and then no task has run.
/// The calling thread takes part and can finish alone, so a busy pool delays it but never blocks it.
#[inline]
pub fn run(
    task_count: usize,
    workspace_size: WorkspaceSize,
    task: impl Fn(usize, Workspace<'_>) + Sync,
) -> Result<()> {
    run_in(task_count, Scratch::acquire(workspace_size)?.workspace(), task);
    Ok(())
}

/// As [`run`], where the calling thread uses `workspace`, and every other thread one of its size.
#[inline]
pub fn run_in(
    task_count: usize,
    mut workspace: Workspace<'_>,
    task: impl Fn(usize, Workspace<'_>) + Sync,
) {
    if const { !HAS_THREADS } {
        return (0..task_count).for_each(|index| task(index, workspace.reborrow()));
    }
    match task_count {
        0 => {}
        1 => task(0, workspace),
        _ => run_concurrently(task_count, workspace, &task),
    }
}

fn run_concurrently(
    task_count: usize,
    mut workspace: Workspace<'_>,
    task: &(dyn Fn(usize, Workspace<'_>) + Sync),
) {
    const WORD_BITS: usize = u64::BITS as usize;
    let (workspace_size, calling_thread) = (workspace.size(), rayon::current_thread_index());
    for first in (0..task_count).step_by(MAX_TASK_COUNT) {
        // A bit for each task whose thread could not allocate a workspace.
        let deferred = [const { AtomicU64::new(0) }; MAX_TASK_COUNT / WORD_BITS];
        // It is locked if the calling thread steals a task while another of its tasks is waiting.
        let callers_workspace = Mutex::new(workspace.reborrow());
        fork_join(MAX_TASK_COUNT.min(task_count - first), &|offset| {
            if rayon::current_thread_index() == calling_thread
                && let Ok(mut workspace) = callers_workspace.try_lock()
            {
                task(first + offset, workspace.reborrow());
            } else if let Ok(mut scratch) = Scratch::acquire(workspace_size) {
                task(first + offset, scratch.workspace());
            } else {
                deferred[offset / WORD_BITS].fetch_or(1 << (offset % WORD_BITS), Relaxed);
            }
        });
        for (word_index, mut word) in deferred.into_iter().map(AtomicU64::into_inner).enumerate() {
            while word != 0 {
                let offset = word_index * WORD_BITS + word.trailing_zeros() as usize;
                task(first + offset, workspace.reborrow());
                word &= word - 1;
            }
        }
    }
}

/// Splits `values` into at most `chunk_count` balanced chunks, at multiples of `grain_size`, and
/// calls `task` on each in parallel. `task` also gets the index of the chunk's first element.
#[inline]
pub fn for_each_chunk_mut<T: Send>(
    values: &mut [T],
    grain_size: usize,
    chunk_count: usize,
    task: impl Fn(usize, &mut [T]) + Sync,
) {
    run_on_chunks(values, grain_size, chunk_count, Workspace::default(), |first_index, chunk, _| {
        task(first_index, chunk)
    })
}

/// As [`for_each_chunk_mut`], with workspaces as in [`run_in`].
#[inline]
pub fn run_on_chunks<T: Send>(
    values: &mut [T],
    grain_size: usize,
    chunk_count: usize,
    workspace: Workspace<'_>,
    task: impl Fn(usize, &mut [T], Workspace<'_>) + Sync,
) {
    struct SharedSlice<T>(*mut T);
    // SAFETY: each thread accesses a disjoint part of the slice, whose elements are `Send`.
    unsafe impl<T: Send> Sync for SharedSlice<T> {}

    let partitioner = RangePartitioner::new(0..values.len(), grain_size);
    let chunk_count = chunk_count.max(1).min(partitioner.grain_count());
    let shared = &SharedSlice(values.as_mut_ptr());
    run_in(chunk_count, workspace, move |index, workspace| {
        let (range, SharedSlice(start)) = (partitioner.part(chunk_count, index), shared);
        // SAFETY: the parts are disjoint ranges of `values`, and each index runs once.
        let chunk = unsafe { std::slice::from_raw_parts_mut(start.add(range.start), range.len()) };
        task(range.start, chunk, workspace)
    })
}
