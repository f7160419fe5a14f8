//! The kernel for any window and group size: a tile of pixels iterates over a list of taps.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use super::filter::DepthwiseFilter;
use crate::algorithms::region_table::{RegionCapacity, RegionTable};
use crate::driver::{Block, BlockLimits};
use crate::filter::FilterShape;
use gemm_pack::kernel::{RowOffsets, Segment};
use tilework_core::epilogue::TilePosition;
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_simd::{MAX_LANES, Simd, with_simd};

/// Regions are processed one at a time, so a batch needs only one.
fn region_capacity(shape: &FilterShape, limits: &BlockLimits) -> RegionCapacity {
    RegionCapacity::new(limits, shape.kernel, 1)
}

/// The workspace of [`convolve_block`], for this `shape` or one with fewer taps.
pub(super) fn workspace_size(shape: &FilterShape, limits: &BlockLimits) -> WorkspaceSize {
    region_capacity(shape, limits).workspace_size()
        + WorkspaceSize::of::<Segment>(shape.tap_count())
}

/// # Safety
/// - `block` is [valid](Block), and its axes are forward ones with the filter's kernel size.
/// - Its channels are the filter's, and start on a strip.
pub(super) unsafe fn convolve_block(
    filter: &DepthwiseFilter,
    block: &Block,
    mut workspace: Workspace<'_>,
) {
    let shape = &filter.shape;
    let segments = workspace.take::<Segment>(shape.tap_count());
    let table = RegionTable::new(region_capacity(shape, &block.limits), &mut workspace);
    table.for_each_batch(&block.grid, None, &mut |regions| {
        for entry in regions.entries {
            let mut count = 0;
            entry.taps.for_each_tap(&block.grid, |tap, lhs_offset| {
                segments[count] =
                    Segment { lhs_offset, rhs_row: tap * shape.inputs, len: shape.inputs };
                count += 1;
            });
            let args = RegionArgs {
                filter,
                block,
                pixels: regions.offsets(entry),
                taps: &segments[..count],
            };
            // SAFETY: the block meets the preconditions, and a region's taps are valid for its pixels.
            with_simd!(shape.backend, |simd| unsafe { args.convolve(simd) });
        }
    });
}

/// The pixels and taps of one region.
///
/// They are *valid* if `block` meets the preconditions of [`convolve_block`], `pixels` are some of
/// its pixels, and `taps` are valid for all of them.
struct RegionArgs<'a> {
    filter: &'a DepthwiseFilter,
    block: &'a Block,
    pixels: &'a [RowOffsets],
    taps: &'a [Segment],
}

/// One strip of one tile.
struct StripArgs<'a, const PIXELS: usize> {
    /// The strip's first channel, before adding a pixel's offset.
    input: *const f32,
    pixel_offsets: [usize; PIXELS],
    weights: *const f32,
    /// For each output lane, the lane of its group's first input.
    source_lanes: &'a [u32; MAX_LANES],
}

impl RegionArgs<'_> {
    /// Selects the largest tile whose accumulators fit in registers.
    ///
    /// # Safety
    /// The arguments are valid.
    #[inline(always)]
    unsafe fn convolve<S: Simd>(&self, simd: S) {
        // SAFETY: the arguments are valid, and each arm's constants match the filter's group.
        unsafe {
            match self.filter.is_square.then_some(self.filter.shape.inputs) {
                None => self.convolve_tiles::<S, 6, 1, true>(simd),
                Some(1) => self.convolve_tiles::<S, 8, 1, false>(simd),
                Some(2) => self.convolve_tiles::<S, 6, 2, false>(simd),
                Some(4) if S::LANES == 16 => self.convolve_tiles::<S, 6, 4, false>(simd),
                Some(4) if S::LANES == 8 => self.convolve_tiles::<S, 3, 4, false>(simd),
                Some(8) if S::LANES == 16 => self.convolve_tiles::<S, 3, 8, false>(simd),
                Some(_) => unreachable!("a group occupies at most half a vector"),
            }
        }
    }

    /// Computes tiles of `PIXELS` pixels, with `N` accumulators for each. If `BROADCASTS` is set, each
    /// input is first broadcast to the lanes of its group's outputs.
    ///
    /// # Safety
    /// - The arguments are valid.
    /// - If the filter is square, `N` is its group size; otherwise `N` is 1 and `BROADCASTS` is set.
    #[inline(always)]
    unsafe fn convolve_tiles<
        S: Simd,
        const PIXELS: usize,
        const N: usize,
        const BROADCASTS: bool,
    >(
        &self,
        simd: S,
    ) {
        let (DepthwiseFilter { shape, strip, weights, .. }, block) = (self.filter, self.block);
        let source_lanes: [u32; MAX_LANES] =
            std::array::from_fn(|lane| match BROADCASTS && lane < strip.outputs {
                true => (lane / shape.outputs * shape.inputs) as u32,
                false => 0,
            });
        let strip_len = shape.reduction_len() * S::LANES;
        let (first_strip, channel_count) =
            (block.channels.start / strip.outputs, block.channels.len());

        for tile in self.pixels.chunks(PIXELS) {
            let mut pixels = [tile[tile.len() - 1]; PIXELS];
            for (pixel, &offsets) in pixels.iter_mut().zip(tile) {
                *pixel = offsets;
            }
            let (pixel_offsets, rows) = (pixels.map(|p| p.lhs_row), pixels.map(|p| p.output_row));
            for (strip_index, column) in
                (first_strip..).zip((0..channel_count).step_by(strip.outputs))
            {
                let last_lanes = strip.outputs.min(channel_count - column);
                let args = StripArgs {
                    input: block.input.wrapping_add(strip_index * strip.inputs),
                    pixel_offsets,
                    weights: weights.as_ptr().wrapping_add(strip_index * strip_len),
                    source_lanes: &source_lanes,
                };
                // The lanes from the first input of the strip's first group to that of its last.
                let input_lanes =
                    if BROADCASTS { source_lanes[last_lanes - 1] as usize + 1 } else { last_lanes };
                // SAFETY: the strip's groups are among the block's, and so are its outputs.
                unsafe {
                    let sums = match !BROADCASTS && last_lanes == S::LANES {
                        true => self.accumulate::<S, PIXELS, N, BROADCASTS>(simd, &args, S::LANES),
                        false => {
                            self.accumulate::<S, PIXELS, N, BROADCASTS>(simd, &args, input_lanes)
                        }
                    };
                    let position = TilePosition { rows, row_count: tile.len(), column, last_lanes };
                    block.epilogue.store_tile(simd, sums, &position);
                }
            }
        }
    }

    /// The sums of one strip for each pixel of a tile.
    ///
    /// # Safety
    /// - `strip.weights` is a whole strip.
    /// - At each tap of each pixel, `lane_count` inputs are readable: from each input channel of the
    ///   first group on if `BROADCASTS` is set, and otherwise from the first.
    #[inline(always)]
    unsafe fn accumulate<S: Simd, const PIXELS: usize, const N: usize, const BROADCASTS: bool>(
        &self,
        simd: S,
        strip: &StripArgs<'_, PIXELS>,
        lane_count: usize,
    ) -> [[S::Vector; 1]; PIXELS] {
        let mut accumulators = [[simd.zero(); N]; PIXELS];
        for tap in self.taps {
            for channel in 0..if BROADCASTS { tap.len } else { 1 } {
                let input = strip.input.wrapping_offset(tap.lhs_offset).wrapping_add(channel);
                let mut values = [simd.zero(); PIXELS];
                for j in 0..N {
                    // SAFETY: `channel + j` is less than the group size, so the vector is the tap's.
                    let weight = unsafe {
                        simd.load(strip.weights.add((tap.rhs_row + channel + j) * S::LANES))
                    };
                    for i in 0..PIXELS {
                        if j == 0 {
                            // SAFETY: these lanes are readable at each tap of each pixel.
                            let value = unsafe {
                                simd.load_up_to(
                                    input.wrapping_add(strip.pixel_offsets[i]),
                                    lane_count,
                                )
                            };
                            values[i] = if BROADCASTS {
                                simd.permute(value, strip.source_lanes)
                            } else {
                                value
                            };
                        }
                        accumulators[i][j] = match N {
                            1 => simd.mul_add(values[i], weight, accumulators[i][j]),
                            _ => simd.accumulate(accumulators[i][j], values[i], weight),
                        };
                    }
                }
            }
        }
        let mut sums = [[simd.zero()]; PIXELS];
        for i in 0..PIXELS {
            sums[i][0] = accumulators[i][0];
            for j in 1..N {
                sums[i][0] = simd.add(sums[i][0], simd.swap_lanes(accumulators[i][j], j));
            }
        }
        sums
    }
}
