//! Convolution windows as the rows of the macro-kernel's A.

use crate::algorithms::region_table::RegionBatch;
use gemm_pack::kernel::{FloatRowGroup, LhsSource, RowGroup, RowOffsets, Segment};
use im2col::regions::{PixelGrid, SegmentLayout, TapRect, TapSegment};
use std::ops::Range;
use tilework_core::epilogue::FusedEpilogue;

/// Writes the segments of `taps` within the K block `k` to `slots`, and returns their number.
#[inline]
fn list_segments(
    grid: &PixelGrid,
    layout: SegmentLayout,
    taps: &TapRect,
    k: Range<usize>,
    slots: &mut [Segment],
) -> usize {
    let mut count = 0;
    taps.for_each_segment(grid, layout, k, |TapSegment { input_offset, weight_row, len }| {
        slots[count] = Segment { lhs_offset: input_offset, rhs_row: weight_row, len };
        count += 1;
    });
    count
}

/// The rows for a line of `pixel_count` pixels that starts at `offsets`. They have no segments yet.
#[inline]
pub(super) fn describe_line(
    grid: &PixelGrid,
    input: *const f32,
    epilogue: FusedEpilogue,
    offsets: RowOffsets,
    pixel_count: usize,
) -> FloatRowGroup<'static> {
    RowGroup {
        row_count: pixel_count,
        lhs: input.wrapping_add(offsets.lhs_row),
        lhs_stride: grid.window_stride(),
        lhs_exceeds_l2: false,
        indirection: &[],
        segments: &[],
        epilogue: epilogue.select_rows(offsets.output_row, grid.output_strides.column),
    }
}

/// The windows of one group over one line of pixels.
pub(super) struct LineWindows<'a> {
    pub grid: &'a PixelGrid,
    pub layout: SegmentLayout,
    pub taps: TapRect,
    /// The element of a window at which the reduction starts.
    pub first_k: usize,
    pub rows: FloatRowGroup<'static>,
    pub segments: &'a mut [Segment],
}

impl LhsSource<f32, FusedEpilogue> for LineWindows<'_> {
    #[inline]
    unsafe fn load_block(
        &mut self,
        k: Range<usize>,
    ) -> impl Iterator<Item = FloatRowGroup<'_>> + Clone {
        let k = self.first_k + k.start..self.first_k + k.end;
        let count = list_segments(self.grid, self.layout, &self.taps, k, self.segments);
        std::iter::once(RowGroup { segments: &self.segments[..count], ..self.rows })
    }
}

/// The windows of one group over a batch of regions.
pub(super) struct RegionWindows<'a> {
    pub grid: &'a PixelGrid,
    pub layout: SegmentLayout,
    pub regions: RegionBatch<'a>,
    /// The group's first channel of the block's first pixel.
    pub input: *const f32,
    pub epilogue: FusedEpilogue,
    /// `segments_per_region` slots for each region.
    pub segments: &'a mut [Segment],
    pub segment_counts: &'a mut [usize],
    pub segments_per_region: usize,
    /// The K block that `segments` describe. They are the same for all groups.
    pub listed_k: Range<usize>,
}

impl LhsSource<f32, FusedEpilogue> for RegionWindows<'_> {
    #[inline]
    unsafe fn load_block(
        &mut self,
        k: Range<usize>,
    ) -> impl Iterator<Item = FloatRowGroup<'_>> + Clone {
        if k != self.listed_k {
            for (index, entry) in self.regions.entries.iter().enumerate() {
                let slots = &mut self.segments[index * self.segments_per_region..];
                self.segment_counts[index] =
                    list_segments(self.grid, self.layout, &entry.taps, k.clone(), slots);
            }
            self.listed_k = k;
        }
        let (windows, mut index, mut line) = (&*self, 0, 0);
        std::iter::from_fn(move || {
            let Self { grid, ref regions, input, epilogue, .. } = *windows;
            let entry = regions.entries.get(index)?;
            let segments = &windows.segments[index * windows.segments_per_region..]
                [..windows.segment_counts[index]];
            let offsets = regions.offsets(entry);
            // Single pixels form one group with an indirection buffer. A line is a group of its own.
            if entry.line_len == 1 {
                index += 1;
                let (row_count, indirection) = (offsets.len(), offsets);
                return Some(RowGroup {
                    row_count,
                    lhs: input,
                    lhs_stride: 1,
                    lhs_exceeds_l2: false,
                    indirection,
                    segments,
                    epilogue,
                });
            }
            let rows = describe_line(grid, input, epilogue, offsets[line], entry.line_len);
            (index, line) =
                if line + 1 < offsets.len() { (index, line + 1) } else { (index + 1, 0) };
            Some(RowGroup { segments, ..rows })
        })
    }
}
