//! The interface of kernels that compute one output of a stream.
//!
//! One output alone uses each weight once, and so is bound by weight loads. These kernels therefore start
//! several outputs together, on the frames that have arrived, and finish each after its last frame.

use super::interface::ConvProblem;
use crate::driver::Block;
use im2col::Axis;
use tilework_core::memory::Buffer;
use tilework_core::{CpuProfile, Result, check};

/// A kernel for one output of a 1-D f32 layer. Its results have the bits of a longer chunk's.
pub(crate) trait FrameKernel {
    /// The schedule of a filter over a window with this forward `axis`, if the kernel supports them.
    fn plan_frame(
        &self,
        problem: &ConvProblem<'_>,
        filter_index: usize,
        axis: &Axis,
    ) -> Option<FrameSchedule>;

    /// # Safety
    /// - `block` is [valid](Block), and has one output of one sample with all channels. Its input is
    ///   exactly the window of the axis that `lookahead` was planned for, as contiguous frames.
    /// - `lookahead` has the layer's output channels, and is clear or is up to date for that output.
    unsafe fn run_frame(
        &self,
        profile: &CpuProfile,
        filter_index: usize,
        block: &Block,
        lookahead: &mut Lookahead,
    );
}

/// How a [`FrameKernel`] divides the reductions of consecutive outputs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FrameSchedule {
    /// The number of outputs that start together. If it is 1, none starts early.
    pub row_count: usize,
    /// The length of the reduction that the first of them starts with.
    pub history_len: usize,
    /// The length of a K block, if the kernel has K blocks.
    pub kc: usize,
}

/// Rows of partial sums for the next outputs of one filter.
#[derive(Clone, Debug)]
pub(crate) struct Lookahead {
    pub schedule: FrameSchedule,
    sums: Buffer,
    channel_count: usize,
    /// The row of the next output, or 0 if that has not been started.
    next_row: usize,
}

impl Lookahead {
    pub fn new(schedule: FrameSchedule, channel_count: usize) -> Result<Self> {
        let sums =
            Buffer::zeroed("stream", check::size("stream", &[schedule.row_count, channel_count])?)?;
        Ok(Self { schedule, sums, channel_count, next_row: 0 })
    }

    /// Discards the sums. It must follow any output that did not [take its row](Self::take_row).
    #[inline]
    pub fn clear(&mut self) {
        self.next_row = 0;
    }

    /// Whether no later output has been started.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.next_row == 0
    }

    /// The index and the sums of the next output's row. If it has not been started, `compute_rows` first
    /// writes the schedule's rows, which are contiguous.
    #[inline]
    pub(super) fn take_row(&mut self, compute_rows: impl FnOnce(*mut f32)) -> (usize, *const f32) {
        if self.is_clear() {
            compute_rows(self.sums.as_mut_ptr());
        }
        let row = self.next_row;
        self.next_row = if row + 1 < self.schedule.row_count { row + 1 } else { 0 };
        (row, self.sums[row * self.channel_count..].as_ptr())
    }
}
