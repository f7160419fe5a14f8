//! Copying and filling runs that may be too short to amortise a call of `memcpy`.

use crate::axes::StridedAxes;
use crate::tasks::LINE_ELEMENTS;
use std::ops::Range;
use tilework_simd::{Backend, Simd, optimization_barrier, prefetch, with_simd};

/// Copies `len` elements.
///
/// # Safety
/// `len` elements are readable at `source` and writable at `target`, and they do not overlap.
#[inline(always)]
pub(crate) unsafe fn copy_run<S: Simd>(simd: S, source: *const f32, target: *mut f32, len: usize) {
    /// From this length on, `memcpy`'s aligned stores outweigh its call.
    const MIN_LIBRARY_COPY_ELEMENTS: usize = 256;
    const UNROLL: usize = 4;
    // SAFETY: every access is below `len`. The last vector overlaps the one before it.
    unsafe {
        if len < S::LANES {
            return simd.store_partial(target, len, simd.load_partial(source, len));
        }
        if len >= MIN_LIBRARY_COPY_ELEMENTS {
            return target.copy_from_nonoverlapping(source, len);
        }
        // The barriers stop LLVM from replacing the loops with `memcpy`.
        let mut index = 0;
        while index + UNROLL * S::LANES <= len {
            for offset in (0..UNROLL).map(|vector| index + vector * S::LANES) {
                simd.store(target.add(offset), simd.load(source.add(offset)));
            }
            index = optimization_barrier((index + UNROLL * S::LANES) as isize) as usize;
        }
        while index < len {
            let offset = index.min(len - S::LANES);
            simd.store(target.add(offset), simd.load(source.add(offset)));
            index = optimization_barrier((index + S::LANES) as isize) as usize;
        }
    }
}

/// Sets `len` elements to `value`.
///
/// # Safety
/// `len` elements are writable at `target`.
#[inline(always)]
pub(crate) unsafe fn fill_run<S: Simd>(simd: S, value: f32, target: *mut f32, len: usize) {
    let vector = simd.splat(value);
    // SAFETY: every store is below `len`. The last vector overlaps the one before it.
    unsafe {
        if len < S::LANES {
            return simd.store_partial(target, len, vector);
        }
        let mut index = 0;
        while index < len - S::LANES {
            simd.store(target.add(index), vector);
            // The barrier stops LLVM from unrolling the loop, which slows short runs.
            index = optimization_barrier((index + S::LANES) as isize) as usize;
        }
        simd.store(target.add(len - S::LANES), vector);
    }
}

/// The offset from a run to a later one, if the runs are too short and too far apart for the hardware
/// prefetcher.
#[inline]
fn select_prefetch_offset(axes: &StridedAxes) -> Option<usize> {
    /// The number of elements whose copy takes as long as the latency of L3.
    const PREFETCH_DISTANCE_ELEMENTS: usize = 1024;
    let [outer_axes @ .., rows, columns] = axes.as_slice() else { return None };
    let distance = PREFETCH_DISTANCE_ELEMENTS / columns.len;
    if columns.stride != 1 || rows.stride <= columns.len || distance == 0 {
        return None;
    }
    if distance < rows.len / 2 {
        return Some(distance * rows.stride);
    }
    // There are too few rows, so it is the same row of a later matrix.
    let (matrices, distance) = (outer_axes.last()?, distance.div_ceil(rows.len));
    (distance < matrices.len).then(|| distance * matrices.stride)
}

/// Copies the elements at the flat `indices` of `axes` to consecutive addresses.
///
/// # Safety
/// - The innermost stride is 0 or 1, and the offsets of `indices` are readable from `source`.
/// - `indices.len()` elements are writable at `target`, and do not overlap the source.
pub(crate) unsafe fn gather_runs(
    backend: Backend,
    source: *const f32,
    axes: &StridedAxes,
    indices: Range<usize>,
    target: *mut f32,
) {
    let (first_index, stride) = (indices.start, axes.innermost().stride);
    debug_assert!(stride <= 1);
    let prefetch_offset = select_prefetch_offset(axes);
    with_simd!(backend, |simd| for run in axes.split_into_runs(indices) {
        if let Some(offset) = prefetch_offset {
            let mut index = 0;
            while index < run.len {
                prefetch(source.wrapping_add(run.first_offset + offset + index));
                // The barrier stops LLVM from unrolling the loop, which slows short runs.
                index = optimization_barrier((index + LINE_ELEMENTS) as isize) as usize;
            }
        }
        // SAFETY: the run is part of `indices`, and is one element or contiguous in the source.
        unsafe {
            let (source, target) =
                (source.add(run.first_offset), target.add(run.first_index - first_index));
            match stride {
                0 => fill_run(simd, *source, target, run.len),
                _ => copy_run(simd, source, target, run.len),
            }
        }
    })
}
