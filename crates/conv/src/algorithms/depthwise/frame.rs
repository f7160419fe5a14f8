//! One output of a stream. If the kernel is long, a sliding tile starts the next outputs too, with the
//! frames that have not arrived as padding. Both kernels sum in tap order.

use super::Depthwise;
use super::single_pixel::{self, PartialSums};
use super::sliding::{self, TILE_PIXELS};
use crate::algorithms::frame::{FrameKernel, FrameSchedule, Lookahead};
use crate::algorithms::interface::ConvProblem;
use crate::driver::Block;
use im2col::Axis;
use tilework_core::CpuProfile;
use tilework_core::epilogue::FusedEpilogue;

impl FrameKernel for Depthwise {
    fn plan_frame(
        &self,
        _: &ConvProblem<'_>,
        filter_index: usize,
        axis: &Axis,
    ) -> Option<FrameSchedule> {
        let tap_count = axis.kernel();
        let is_long = tap_count >= 2 * TILE_PIXELS && (axis.stride(), axis.dilation()) == (1, 1);
        let row_count = if is_long { TILE_PIXELS } else { 1 };
        sliding::is_applicable(&self.filters[filter_index].shape).then_some(FrameSchedule {
            row_count,
            history_len: tap_count,
            kc: tap_count,
        })
    }

    unsafe fn run_frame(
        &self,
        profile: &CpuProfile,
        filter_index: usize,
        block: &Block,
        lookahead: &mut Lookahead,
    ) {
        let (filter, FrameSchedule { row_count, history_len, .. }) =
            (&self.filters[filter_index], lookahead.schedule);
        let partial_sums = (row_count > 1).then(|| {
            let (row, sums) = lookahead.take_row(|sums| {
                let epilogue = FusedEpilogue::new(sums, block.channels.len() as isize);
                let mut tile = Block { epilogue, ..block.clone() };
                (tile.grid.axes[1], tile.limits.size[1]) =
                    (tile.grid.axes[1].over_part(history_len, row_count, 0), row_count);
                // SAFETY: the tile has the block's input, and its outputs are the lookahead's rows.
                unsafe { sliding::convolve_block(profile, filter, &tile) }
            });
            PartialSums { tap_count: history_len - row, sums }
        });
        // SAFETY: the block has one pixel without padding, and the sums are a row of its channels.
        unsafe { single_pixel::convolve_block(filter, block, partial_sums) }
    }
}
