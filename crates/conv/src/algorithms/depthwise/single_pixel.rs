//! The depthwise kernel for sequences whose windows share no inputs, such as one frame of a stream.
//!
//! A sliding tile would compute all of its pixels to keep one. This kernel computes several strips of
//! one pixel instead. It sums in tap order, as the sliding kernel does for a kernel of one row.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use super::filter::DepthwiseFilter;
use crate::driver::Block;
use tilework_core::epilogue::TilePosition;
use tilework_simd::{Simd, with_simd};

/// The number of independent accumulators, which hides the latency of a multiply-add.
const STRIPS_PER_TILE: usize = 8;
/// With more outputs than this for each dilation step, a sliding tile is faster.
const MAX_OUTPUTS_PER_STEP: usize = 3;

/// Whether it gives the sliding kernel's results for `block`, and is faster.
#[inline]
pub(super) fn is_preferred(filter: &DepthwiseFilter, block: &Block) -> bool {
    let width_axis = &block.grid.axes[1];
    filter.shape.kernel[0] == 1
        && width_axis.output() <= MAX_OUTPUTS_PER_STEP * width_axis.dilation()
}

/// The sums of a pixel's first taps, for all of the block's channels.
#[derive(Clone, Copy)]
pub(super) struct PartialSums {
    pub tap_count: usize,
    pub sums: *const f32,
}

/// # Safety
/// - With `partial_sums`, the block is one pixel without padding, and they are readable.
/// - The filter has one kernel row, and one input and one output in each group.
/// - `block` is [valid](Block), and its axes are forward ones with the filter's kernel size.
/// - Its channels are the filter's, and start on a strip.
pub(super) unsafe fn convolve_block(
    filter: &DepthwiseFilter,
    block: &Block,
    partial_sums: Option<PartialSums>,
) {
    debug_assert_eq!([filter.shape.kernel[0], filter.shape.inputs, filter.shape.outputs], [1; 3]);
    let (grid, channel_count) = (&block.grid, block.channels.len());
    with_simd!(filter.shape.backend, |simd| for sample in 0..grid.batch {
        for y in 0..grid.axes[0].output() {
            for x in 0..grid.axes[1].output() {
                let pixel = Pixel { filter, block, sample, position: [y, x], partial_sums };
                // SAFETY: the pixel is the block's, and each call covers channels below `channel_count`.
                unsafe {
                    let next_channel = pixel.convolve::<_, STRIPS_PER_TILE>(simd, 0, channel_count);
                    pixel.convolve::<_, 1>(simd, next_channel, channel_count);
                }
            }
        }
    })
}

struct Pixel<'a> {
    filter: &'a DepthwiseFilter,
    block: &'a Block,
    sample: usize,
    position: [usize; 2],
    partial_sums: Option<PartialSums>,
}

impl Pixel<'_> {
    /// Computes the channels from `channel` on, `N` strips at a time, and returns the first that is
    /// left. If `N` is 1, the last strip may be partial, and none is left.
    ///
    /// # Safety
    /// As for [`convolve_block`]. The pixel is the block's, which has `channel_count` channels, and
    /// `channel` is the first of a strip.
    #[inline(always)]
    unsafe fn convolve<S: Simd, const N: usize>(
        &self,
        simd: S,
        mut channel: usize,
        channel_count: usize,
    ) -> usize {
        let Self { filter, block, sample, position: [y, x], partial_sums } = *self;
        let ([height_axis, width_axis], tap_count) = (&block.grid.axes, filter.shape.kernel[1]);
        let taps = match partial_sums {
            Some(partial_sums) => partial_sums.tap_count..tap_count,
            None if height_axis.taps(y).is_empty() => 0..0,
            None => width_axis.taps(x),
        };
        let tap_stride = block.grid.input_strides.offset(0, [0, width_axis.dilation() as isize]);
        let origin = [height_axis.position(y, 0), width_axis.position(x, taps.start)];
        let rows = [block.grid.output_strides.offset(sample, [y, x])];
        while channel + if N == 1 { 1 } else { N * S::LANES } <= channel_count {
            let last_lanes = if N == 1 { S::LANES.min(channel_count - channel) } else { S::LANES };
            let mut input = block.input_at(sample, origin, block.channels.start + channel);
            let weights =
                filter.weights.as_ptr().wrapping_add((block.channels.start + channel) * tap_count);
            let mut sums = [simd.zero(); N];
            if let Some(partial_sums) = partial_sums {
                for strip in 0..N {
                    // SAFETY: the loop condition keeps the lanes within the block's channels.
                    sums[strip] = unsafe {
                        simd.load_up_to(
                            partial_sums.sums.add(channel + strip * S::LANES),
                            last_lanes,
                        )
                    };
                }
            }
            for tap in taps.clone() {
                for strip in 0..N {
                    // SAFETY: the tap is valid, and the loop condition keeps the lanes within the block.
                    unsafe {
                        let value = simd.load_up_to(input.add(strip * S::LANES), last_lanes);
                        let weight = simd.load(weights.add((strip * tap_count + tap) * S::LANES));
                        sums[strip] = simd.accumulate(sums[strip], value, weight);
                    }
                }
                input = input.wrapping_offset(tap_stride);
            }
            let position = TilePosition { rows, row_count: 1, column: channel, last_lanes };
            // SAFETY: the position is this pixel's, within the block's channels.
            unsafe { block.epilogue.store_tile(simd, [sums], &position) };
            channel += N * S::LANES;
        }
        channel
    }
}
