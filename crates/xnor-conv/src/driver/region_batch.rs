//! A block's padding regions as row groups, which share each block of weights in the macro-kernel.

use super::call::LayerCall;
use super::output::Block;
use super::staging::StagedInput;
use crate::weights::PackedFilters;
use gemm_pack::bits::NR;
use gemm_pack::kernel::{RowOffsets, Segment};
use im2col::regions::{self, Region};
use tilework_core::memory::{Workspace, WorkspaceSize};

/// The most regions of a batch.
const MAX_REGION_COUNT: usize = 25;
/// The most segments of a batch of several regions, which then occupy 48 KiB.
const MAX_SEGMENT_COUNT: usize = 2048;

/// The pixels of a block that have the same valid taps.
pub(super) struct RegionOperands<'a> {
    pub rows: &'a [RowOffsets],
    pub segments: &'a [Segment],
    /// The dot product at Hamming distance 0, for each column of the block.
    pub compensation: &'a [i32],
}

/// Where a region's rows and segments end. The next region's start there.
#[derive(Clone, Copy, Default)]
struct RegionEnd {
    row: usize,
    segment: usize,
}

/// Some of a block's regions.
pub(super) struct RegionBatch<'a> {
    filters: &'a PackedFilters,
    first_column: usize,
    column_count: usize,
    rows: &'a mut [RowOffsets],
    segments: &'a mut [Segment],
    /// `[region][column]`.
    compensation: &'a mut [i32],
    /// Region `i` is between entries `i` and `i + 1`.
    ends: [RegionEnd; MAX_REGION_COUNT + 1],
    region_count: usize,
}

/// The most regions and the most segments of a batch.
fn compute_capacity(call: &LayerCall<'_>) -> (usize, usize) {
    let filters = &call.layer.filters;
    let segments_per_region = filters.groups.pass_count() * filters.tap_count;
    let max_count = (MAX_SEGMENT_COUNT / segments_per_region).clamp(1, MAX_REGION_COUNT);
    let region_count = regions::regions(&call.geometry.axes()).take(max_count).count();
    (region_count, region_count * segments_per_region)
}

impl<'a> RegionBatch<'a> {
    /// The scratch that [`new`](Self::new) takes for a block of at most this size.
    pub fn workspace_size(
        call: &LayerCall<'_>,
        pixel_count: usize,
        panel_count: usize,
    ) -> WorkspaceSize {
        let (region_count, segment_count) = compute_capacity(call);
        WorkspaceSize::of::<RowOffsets>(pixel_count)
            + WorkspaceSize::of::<Segment>(segment_count)
            + WorkspaceSize::of::<i32>(region_count * panel_count * NR)
    }

    /// An empty batch.
    pub fn new(call: &LayerCall<'a>, block: &Block<'_>, workspace: &mut Workspace<'a>) -> Self {
        let ((region_count, segment_count), column_count) =
            (compute_capacity(call), block.panels.len() * NR);
        Self {
            filters: &call.layer.filters,
            first_column: block.panels.start * NR,
            column_count,
            rows: workspace.take(block.pixels.len()),
            segments: workspace.take(segment_count),
            compensation: workspace.take(region_count * column_count),
            ends: [RegionEnd::default(); _],
            region_count: 0,
        }
    }

    /// Replaces the batch with the next of `regions` that have pixels in the block that `input` has
    /// loaded. Returns whether there were any.
    pub fn refill(
        &mut self,
        input: &StagedInput<'_>,
        regions: &mut impl Iterator<Item = Region>,
    ) -> bool {
        self.region_count = 0;
        for compensation in self.compensation.chunks_exact_mut(self.column_count) {
            let mut end = self.ends[self.region_count];
            let has_pixels = |region: &Region| {
                let row_count = input.list_rows(region, &mut self.rows[end.row..]).len();
                end.row += row_count;
                row_count > 0
            };
            let Some(region) = regions.find(has_pixels) else { break };
            end.segment +=
                input.list_segments(region.taps(), &mut self.segments[end.segment..]).len();
            self.filters.compute_compensation(region.taps(), self.first_column, compensation);
            self.region_count += 1;
            self.ends[self.region_count] = end;
        }
        self.region_count > 0
    }

    /// The number of pixels in all regions.
    pub fn row_count(&self) -> usize {
        self.ends[self.region_count].row
    }

    pub fn list_regions(&self) -> impl Iterator<Item = RegionOperands<'_>> + Clone {
        let bounds = self.ends[..=self.region_count].array_windows();
        bounds.zip(self.compensation.chunks_exact(self.column_count)).map(
            |([start, end], compensation)| RegionOperands {
                rows: &self.rows[start.row..end.row],
                segments: &self.segments[start.segment..end.segment],
                compensation,
            },
        )
    }
}
