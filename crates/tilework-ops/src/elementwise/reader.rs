//! Reading a broadcast input as runs that line up with blocks of the output.

use super::kernel::Values;
use crate::axes::{StridedAxes, StridedAxis};
use crate::copy::gather_runs;
use crate::shape::TensorShape;
use crate::tensor::RawTensor;
use std::ops::Range;
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_simd::Backend;

/// The length of a block whose values are kept in scratch. A few such blocks fit in L1.
pub(super) const BLOCK_ELEMENTS: usize = 2048;
/// The shortest run that amortises a kernel call.
const MIN_LONG_RUN_ELEMENTS: usize = 512;
/// The shortest run for which rows of a block are faster than a periodic copy in scratch.
const MIN_LONG_ROW_ELEMENTS: usize = 256;
/// The shortest run that amortises a row of a block. Shorter ones are concatenated in scratch.
const MIN_ROW_ELEMENTS: usize = 64;

/// One task's access to one input.
pub(super) enum InputReader<'a> {
    /// The input has as many elements as the output.
    Contiguous(*const f32),
    /// The input is one element.
    Constant(*const f32),
    /// Runs are read in place. A block is part of one run, or has a row for each.
    Direct { start: *const f32, axes: StridedAxes },
    /// The input repeats with a short period. `repeated` has been filled once, for all blocks.
    Periodic { repeated: &'a [f32], period: usize },
    /// Each block is gathered into `buffer`.
    Gathered { start: *const f32, axes: StridedAxes, buffer: &'a mut [f32] },
}

impl<'a> InputReader<'a> {
    /// The scratch that [`new`](Self::new) takes at most.
    #[inline]
    pub fn workspace_size(input: &TensorShape, output: &TensorShape) -> WorkspaceSize {
        let is_trivial = [1, output.element_count()].contains(&input.element_count());
        WorkspaceSize::of::<f32>(if is_trivial { 0 } else { 2 * BLOCK_ELEMENTS })
    }

    /// Unless `allows_rows`, only long runs are read in place.
    ///
    /// # Safety
    /// `input` is readable, and broadcasts to `output`, which is not empty.
    #[inline]
    pub unsafe fn new(
        backend: Backend,
        input: RawTensor<'_>,
        output: &TensorShape,
        allows_rows: bool,
        workspace: &mut Workspace<'a>,
    ) -> Self {
        let (start, len) = (input.start.at(0).cast_const(), input.shape.element_count());
        if len == output.element_count() {
            return Self::Contiguous(start);
        }
        if len == 1 {
            return Self::Constant(start);
        }
        let axes = StridedAxes::broadcast(input.shape, output);
        let min_len = if allows_rows { MIN_LONG_ROW_ELEMENTS } else { MIN_LONG_RUN_ELEMENTS };
        if axes.innermost().len >= min_len {
            return Self::Direct { start, axes };
        }
        let period = match axes.as_slice() {
            [StridedAxis { len, stride: 0 }, ..] => output.element_count() / len,
            _ => output.element_count(),
        };
        if period > BLOCK_ELEMENTS {
            if allows_rows && axes.innermost().len >= MIN_ROW_ELEMENTS {
                return Self::Direct { start, axes };
            }
            return Self::Gathered { start, axes, buffer: workspace.take(BLOCK_ELEMENTS) };
        }
        let repeated = workspace.take(output.element_count().min(period + BLOCK_ELEMENTS));
        // SAFETY: the first period is inside the output, and `repeated` holds it.
        unsafe { gather_runs(backend, start, &axes, 0..period, repeated.as_mut_ptr()) };
        let mut filled_len = period;
        while filled_len < repeated.len() {
            repeated.copy_within(..filled_len.min(repeated.len() - filled_len), filled_len);
            filled_len *= 2;
        }
        Self::Periodic { repeated, period }
    }

    /// The length of the runs that are read in place. Every reader's is a multiple of the shortest.
    #[inline]
    pub fn run_len(&self) -> Option<usize> {
        match self {
            Self::Direct { axes, .. } => Some(axes.innermost().len),
            _ => None,
        }
    }

    /// The most elements of a block that starts at the output's element `first_index`, and has rows of
    /// `row_len`.
    #[inline]
    pub fn limit_block_len(&self, first_index: usize, row_len: usize) -> usize {
        match self {
            Self::Contiguous(_) | Self::Constant(_) => usize::MAX,
            Self::Direct { axes, .. } => {
                let period = match axes.as_slice() {
                    [.., rows, columns] if columns.len == row_len => rows.len * row_len,
                    _ => axes.innermost().len,
                };
                period - first_index % period
            }
            Self::Periodic { .. } | Self::Gathered { .. } => BLOCK_ELEMENTS,
        }
    }

    /// The input's values for `block`, in rows of `row_len`. They are valid until the next call.
    ///
    /// # Safety
    /// - The input is still readable.
    /// - `block` is inside the output, and within [`limit_block_len`](Self::limit_block_len).
    /// - No row crosses the end of a run.
    #[inline]
    pub unsafe fn read(&mut self, backend: Backend, block: Range<usize>, row_len: usize) -> Values {
        debug_assert!(block.len() <= self.limit_block_len(block.start, row_len));
        let start = match self {
            Self::Contiguous(start) => start.wrapping_add(block.start),
            Self::Constant(address) => return Values::scalar(*address),
            Self::Direct { start, axes } => {
                let stride = axes.innermost().stride;
                let row_stride = match axes.as_slice() {
                    [.., rows, columns] if columns.len == row_len => rows.stride,
                    _ => row_len * stride,
                };
                let start = start.wrapping_add(axes.compute_offset(block.start));
                return Values { start, row_stride, column_stride: stride };
            }
            Self::Periodic { repeated, period } => {
                repeated[block.start % *period..][..block.len()].as_ptr()
            }
            Self::Gathered { start, axes, buffer } => {
                let target = buffer[..block.len()].as_mut_ptr();
                // SAFETY: broadcasting gives an innermost stride of 0 or 1, and `target` holds the block.
                unsafe { gather_runs(backend, *start, axes, block, target) };
                target
            }
        };
        Values::contiguous(start, row_len)
    }
}
