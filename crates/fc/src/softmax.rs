//! Softmax over the rows of a matrix.

use tilework_core::rows::count_whole_rows;
use tilework_core::softmax::{SoftmaxRows, estimate_cycles};
use tilework_core::{CpuProfile, Result, parallel};
use tilework_simd::{Backend, Isa};

/// Replaces each row of `classes` values with its softmax.
///
/// As in PyTorch, −∞ gets probability 0, and a row with a NaN, a +∞ or nothing but −∞ becomes NaN.
pub fn softmax(values: &mut [f32], classes: usize) -> Result<()> {
    compute_softmax(Backend::best(), values, classes)
}

/// As [`softmax`], on the given instruction set.
pub fn softmax_with_isa(values: &mut [f32], classes: usize, isa: Isa) -> Result<()> {
    compute_softmax(Backend::new(isa)?, values, classes)
}

fn compute_softmax(backend: Backend, values: &mut [f32], classes: usize) -> Result<()> {
    let row_count = count_whole_rows("values", values.len(), "classes", classes)?;
    let cycles = estimate_cycles(backend, row_count, classes);
    let thread_count = parallel::estimate_thread_count(CpuProfile::current(), cycles);
    parallel::for_each_chunk_mut(values, classes, thread_count, |_, chunk| {
        let (row_count, target) = (chunk.len() / classes, chunk.as_mut_ptr());
        let rows =
            SoftmaxRows { source: target, target, row_count, row_len: classes, is_log: false };
        // SAFETY: the source and the target are both `chunk`, which holds `row_count` rows.
        unsafe { rows.run(backend) }
    });
    Ok(())
}
