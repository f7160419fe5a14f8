//! Parallel loops whose tasks can fail.

use std::sync::OnceLock;
use tilework_core::{CpuProfile, Result, parallel};

/// Calls `task` with the index and the elements of each chunk of `chunk_len`, on as many threads as
/// the total of `cycles` amortises.
pub(crate) fn try_for_each_chunk(
    output: &mut [f32],
    chunk_len: usize,
    cycles: f64,
    task: impl Fn(usize, &mut [f32]) -> Result<()> + Sync,
) -> Result<()> {
    let thread_count = parallel::estimate_thread_count(CpuProfile::current(), cycles);
    let first_error = OnceLock::new();
    parallel::for_each_chunk_mut(output, chunk_len, thread_count, |start, chunks| {
        let mut chunks = chunks.chunks_mut(chunk_len).zip(start / chunk_len..);
        if let Err(error) = chunks.try_for_each(|(chunk, index)| task(index, chunk)) {
            first_error.get_or_init(|| error);
        }
    });
    first_error.into_inner().map_or(Ok(()), Err)
}
