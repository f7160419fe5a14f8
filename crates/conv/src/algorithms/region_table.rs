//! A block's [padding regions](im2col::regions) as indirection buffers of bounded size.

use crate::driver::BlockLimits;
use bytemuck::{Pod, Zeroable};
use gemm_pack::kernel::RowOffsets;
use im2col::regions::{PixelGrid, TapRect, regions};
use tilework_core::memory::{Workspace, WorkspaceSize};

/// The limit on the entries of the indirection buffer, which then occupies 64 KiB.
const MAX_OFFSET_COUNT: usize = 4096;

/// A region, or a part of one.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RegionEntry {
    pub taps: TapRect,
    /// The number of pixels that each of its offsets stands for. They form a
    /// [line](im2col::regions::Line).
    pub line_len: usize,
    first_offset: usize,
    offset_count: usize,
}

/// Some of a block's regions. The first has the most pixels.
#[derive(Clone, Copy)]
pub(super) struct RegionBatch<'a> {
    pub entries: &'a [RegionEntry],
    offsets: &'a [RowOffsets],
}

impl<'a> RegionBatch<'a> {
    /// For the first pixel of each of the entry's lines: the input offset of its first valid tap, in
    /// elements, and its output row.
    #[inline]
    pub fn offsets(&self, entry: &RegionEntry) -> &'a [RowOffsets] {
        &self.offsets[entry.first_offset..][..entry.offset_count]
    }
}

/// The sizes of the buffers behind a [`RegionBatch`].
#[derive(Clone, Copy)]
pub(super) struct RegionCapacity {
    pub entry_count: usize,
    offset_count: usize,
}

impl RegionCapacity {
    /// The capacity for blocks within `limits`, with at most `max_entry_count` entries in a batch.
    #[inline]
    pub fn new(limits: &BlockLimits, kernel: [usize; 2], max_entry_count: usize) -> Self {
        // Each tap enters the input once and leaves it once.
        let run_count = |axis: usize| limits.size[axis].min(2 * kernel[axis] + 1);
        Self {
            entry_count: run_count(0).saturating_mul(run_count(1)).min(max_entry_count).max(1),
            offset_count: limits.pixel_count().clamp(1, MAX_OFFSET_COUNT),
        }
    }

    #[inline]
    pub fn workspace_size(&self) -> WorkspaceSize {
        WorkspaceSize::of::<RegionEntry>(self.entry_count)
            + WorkspaceSize::of::<RowOffsets>(self.offset_count)
    }
}

/// Collects regions until a buffer is full.
pub(super) struct RegionTable<'a> {
    entries: &'a mut [RegionEntry],
    offsets: &'a mut [RowOffsets],
    entry_count: usize,
    offset_count: usize,
}

impl<'a> RegionTable<'a> {
    #[inline]
    pub fn new(capacity: RegionCapacity, workspace: &mut Workspace<'a>) -> Self {
        let (entries, offsets) =
            (workspace.take(capacity.entry_count), workspace.take(capacity.offset_count));
        Self { entries, offsets, entry_count: 0, offset_count: 0 }
    }

    /// Calls `visit` with batches that cover the pixels of `grid`. A region is listed line by line if
    /// it is one line, or if its lines have at least `min_line_len` pixels. Otherwise, and always
    /// if `min_line_len` is `None`, it is listed pixel by pixel.
    #[inline]
    pub fn for_each_batch(
        mut self,
        grid: &PixelGrid,
        min_line_len: Option<usize>,
        visit: &mut dyn FnMut(RegionBatch<'_>),
    ) {
        let (input_step, output_step) = (grid.window_stride(), grid.output_strides.column);
        for region in regions(&grid.axes) {
            let lines = region.lines(grid);
            let is_by_line =
                min_line_len.is_some_and(|min| lines.line_len() >= min || lines.line_count() == 1);
            let (line_len, offsets_per_line) =
                if is_by_line { (lines.line_len(), 1) } else { (1, lines.line_len()) };
            let mut entry = RegionEntry {
                taps: region.taps(),
                line_len,
                first_offset: self.offset_count,
                offset_count: 0,
            };
            lines.for_each(|line| {
                for pixel in 0..offsets_per_line {
                    if self.offset_count == self.offsets.len() {
                        self.close_entry(entry);
                        self.flush(visit);
                        entry.first_offset = 0;
                    }
                    self.offsets[self.offset_count] = RowOffsets {
                        lhs_row: line.input.wrapping_add(input_step.wrapping_mul(pixel as isize))
                            as usize,
                        output_row: line.output + pixel * output_step,
                    };
                    self.offset_count += 1;
                }
            });
            self.close_entry(entry);
            if self.entry_count == self.entries.len() {
                self.flush(visit);
            }
        }
        self.flush(visit);
    }

    /// Appends `entry` with the offsets from its first on, unless there are none.
    #[inline]
    fn close_entry(&mut self, entry: RegionEntry) {
        let entry = RegionEntry { offset_count: self.offset_count - entry.first_offset, ..entry };
        if entry.offset_count > 0 {
            self.entries[self.entry_count] = entry;
            let count_pixels = |entry: &RegionEntry| entry.offset_count * entry.line_len;
            if count_pixels(&entry) > count_pixels(&self.entries[0]) {
                self.entries.swap(0, self.entry_count);
            }
            self.entry_count += 1;
        }
    }

    #[inline]
    fn flush(&mut self, visit: &mut dyn FnMut(RegionBatch<'_>)) {
        if self.entry_count > 0 {
            visit(RegionBatch {
                entries: &self.entries[..self.entry_count],
                offsets: self.offsets,
            });
        }
        (self.entry_count, self.offset_count) = (0, 0);
    }
}
