//! Padding regions: the output pixels of a batch, classified by their valid taps.
//!
//! All pixels of a [`Region`] read the same offsets from their first valid tap. They can therefore
//! share one segment list and fill register tiles together, wherever they are in the batch, and
//! padded taps are skipped rather than multiplied by zero.
//!
//! This module only computes offsets, with wrapping arithmetic. It accesses no tensor.

use crate::axis::{Axis, Run};
use bytemuck::{Pod, Zeroable};
use std::ops::Range;

/// The strides of a batch of images, in a unit that the caller chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PixelStrides<T> {
    /// Between samples.
    pub sample: T,
    /// Between rows.
    pub row: T,
    /// Between the pixels of a row.
    pub column: T,
}

impl PixelStrides<isize> {
    /// The offset of the input pixel at `[row, column]`, which may be in the padding.
    #[inline(always)]
    pub fn offset(&self, sample: usize, [row, column]: [isize; 2]) -> isize {
        (self.sample.wrapping_mul(sample as isize))
            .wrapping_add(self.row.wrapping_mul(row))
            .wrapping_add(self.column.wrapping_mul(column))
    }
}

impl PixelStrides<usize> {
    /// The strides, in pixels, of contiguous images of `[height, width]`.
    #[inline]
    pub fn contiguous([height, width]: [usize; 2]) -> Self {
        Self { sample: height.wrapping_mul(width), row: width, column: 1 }
    }

    /// The offset of the output pixel at `[row, column]`.
    #[inline(always)]
    pub fn offset(&self, sample: usize, [row, column]: [usize; 2]) -> usize {
        (self.sample.wrapping_mul(sample))
            .wrapping_add(self.row.wrapping_mul(row))
            .wrapping_add(self.column.wrapping_mul(column))
    }
}

/// The windows over a batch of images, and the strides of their inputs and outputs.
#[derive(Clone, Copy, Debug)]
pub struct PixelGrid {
    /// The `[height, width]` axes.
    pub axes: [Axis; 2],
    /// The number of samples.
    pub batch: usize,
    /// The strides of the input.
    pub input_strides: PixelStrides<isize>,
    /// The strides of the output.
    pub output_strides: PixelStrides<usize>,
}

impl PixelGrid {
    /// The input stride between the windows of a [`Line`].
    #[inline]
    pub fn window_stride(&self) -> isize {
        self.input_strides.offset(0, [0, self.axes[1].stride() as isize])
    }
}

/// The output pixels that have the same valid taps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    /// The run along the height.
    pub rows: Run,
    /// The run along the width.
    pub columns: Run,
}

/// Partitions the outputs of the `[height, width]` axes into regions.
#[inline]
pub fn regions(axes: &[Axis; 2]) -> impl Iterator<Item = Region> + Clone + use<> {
    let [height_axis, width_axis] = *axes;
    height_axis.runs().flat_map(move |rows| {
        width_axis.runs().map(move |columns| Region { rows: rows.clone(), columns })
    })
}

impl Region {
    /// The valid taps. The rectangle is 0 × 0 if the windows lie entirely in the padding.
    #[inline]
    pub fn taps(&self) -> TapRect {
        let (rows, columns) = (&self.rows.taps, &self.columns.taps);
        if rows.is_empty() || columns.is_empty() {
            return TapRect::default();
        }
        TapRect {
            first_row: rows.start,
            row_count: rows.len(),
            first_column: columns.start,
            column_count: columns.len(),
        }
    }

    /// The region's pixels in all samples of `grid`. Rows, and then samples, that continue each
    /// other in both the input and the output are merged into one line.
    #[inline]
    pub fn lines(&self, grid: &PixelGrid) -> Lines {
        let PixelGrid { axes, batch, input_strides, output_strides } = *grid;
        let first_input = [self.rows.input, self.columns.input].map(|index| index as isize);
        let mut lines = Lines {
            first: Line {
                input: input_strides.offset(0, first_input),
                output: output_strides
                    .offset(0, [self.rows.outputs.start, self.columns.outputs.start]),
                len: self.columns.outputs.len(),
            },
            sample_count: batch,
            row_count: self.rows.outputs.len(),
            input_strides: PixelStrides {
                sample: input_strides.sample,
                row: input_strides.offset(0, [axes[0].stride() as isize, 0]),
                column: grid.window_stride(),
            },
            output_strides,
        };
        let window_strides = lines.input_strides;
        let continues_line = |input_stride: isize, output_stride: usize, len: usize| {
            input_stride == window_strides.column.wrapping_mul(len as isize)
                && output_stride == output_strides.column.wrapping_mul(len)
        };
        let len = &mut lines.first.len;
        if lines.row_count == 1 || continues_line(window_strides.row, output_strides.row, *len) {
            *len = len.wrapping_mul(std::mem::replace(&mut lines.row_count, 1));
            if batch > 1 && continues_line(window_strides.sample, output_strides.sample, *len) {
                *len = len.wrapping_mul(std::mem::replace(&mut lines.sample_count, 1));
            }
        }
        lines
    }
}

/// Evenly spaced pixels of a region: [`PixelGrid::window_stride`] apart in the input, and
/// `output_strides.column` apart in the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Line {
    /// The input offset of the first pixel's first valid tap. Unspecified if it has none.
    pub input: isize,
    /// The output offset of the first pixel.
    pub output: usize,
    /// The number of pixels.
    pub len: usize,
}

/// The lines of a region, which all have the same length.
#[derive(Clone, Copy, Debug)]
pub struct Lines {
    first: Line,
    sample_count: usize,
    row_count: usize,
    /// Between windows, rather than between input pixels.
    input_strides: PixelStrides<isize>,
    output_strides: PixelStrides<usize>,
}

impl Lines {
    /// The number of lines.
    #[inline]
    pub fn line_count(&self) -> usize {
        self.sample_count.wrapping_mul(self.row_count)
    }

    /// The number of pixels in each line.
    #[inline]
    pub fn line_len(&self) -> usize {
        self.first.len
    }

    /// The only line, if there is exactly one.
    #[inline]
    pub fn to_single_line(&self) -> Option<Line> {
        (self.line_count() == 1).then_some(self.first)
    }

    /// Calls `visit` with each line, in output order.
    #[inline]
    pub fn for_each(&self, mut visit: impl FnMut(Line)) {
        for sample in 0..self.sample_count {
            (0..self.row_count).for_each(|row| visit(self.line_at(sample, row)));
        }
    }

    /// As [`Self::for_each`], with the lines clipped to the output offsets in `outputs`. The output
    /// strides must be [contiguous](PixelStrides::contiguous).
    #[inline]
    pub fn for_each_within(&self, outputs: Range<usize>, mut visit: impl FnMut(Line)) {
        // The indices `i < count` for which `start + i · stride` and the next `extent − 1` offsets
        // overlap `outputs`.
        let find_overlapping = |start: usize, stride: usize, extent: usize, count: usize| {
            let count_before = |offset: usize| match offset.saturating_sub(start) {
                0 => 0,
                _ if count == 1 => 1,
                distance => distance.div_ceil(stride.max(1)).min(count),
            };
            count_before(outputs.start.saturating_add(1).saturating_sub(extent))
                ..count_before(outputs.end)
        };
        let (strides, len) = (self.output_strides, self.first.len);
        let sample_extent = strides.offset(0, [self.row_count.saturating_sub(1), len]);
        for sample in
            find_overlapping(self.first.output, strides.sample, sample_extent, self.sample_count)
        {
            let sample_start = self.line_at(sample, 0).output;
            for row in find_overlapping(sample_start, strides.row, len, self.row_count) {
                let line = self.line_at(sample, row);
                let start = line.output.max(outputs.start);
                let end = line.output.saturating_add(len).min(outputs.end);
                if start < end {
                    let skipped = self.input_strides.offset(0, [0, (start - line.output) as isize]);
                    let input = line.input.wrapping_add(skipped);
                    visit(Line { input, output: start, len: end - start });
                }
            }
        }
    }

    #[inline(always)]
    fn line_at(&self, sample: usize, row: usize) -> Line {
        let Line { input, output, len } = self.first;
        Line {
            input: input.wrapping_add(self.input_strides.offset(sample, [row as isize, 0])),
            output: output.wrapping_add(self.output_strides.offset(sample, [row, 0])),
            len,
        }
    }
}

/// A rectangle of kernel taps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct TapRect {
    /// The first kernel row.
    pub first_row: usize,
    /// The number of kernel rows.
    pub row_count: usize,
    /// The first kernel column.
    pub first_column: usize,
    /// The number of kernel columns.
    pub column_count: usize,
}

/// The mapping of taps to the reduction dimension K: tap `row · kernel width + column` occupies
/// `channel_count` consecutive indices.
#[derive(Clone, Copy, Debug)]
pub struct SegmentLayout {
    /// The number of contiguous input elements under each tap.
    pub channel_count: usize,
    /// Whether the taps of a kernel row form one segment when they are contiguous in the input.
    pub merges_columns: bool,
}

/// A part of a window's reduction that is contiguous in the input and in K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TapSegment {
    /// The offset of its first element from the window's first valid tap.
    pub input_offset: isize,
    /// Its first index in K, relative to the start of the requested range.
    pub weight_row: usize,
    /// The number of elements.
    pub len: usize,
}

impl TapRect {
    /// The number of taps.
    #[inline]
    pub fn tap_count(&self) -> usize {
        self.row_count * self.column_count
    }

    /// The input offset of the tap `[row, column]` of the rectangle from its first tap.
    #[inline(always)]
    fn input_offset(grid: &PixelGrid, tap: [usize; 2]) -> isize {
        let distance = |axis: usize| tap[axis].wrapping_mul(grid.axes[axis].dilation()) as isize;
        grid.input_strides.offset(0, [distance(0), distance(1)])
    }

    /// Calls `visit` with each tap's row-major index in the kernel, and its input offset from the
    /// first tap of the rectangle.
    #[inline]
    pub fn for_each_tap(&self, grid: &PixelGrid, mut visit: impl FnMut(usize, isize)) {
        for row in 0..self.row_count {
            let first_tap = (self.first_row + row) * grid.axes[1].kernel() + self.first_column;
            for column in 0..self.column_count {
                visit(first_tap + column, Self::input_offset(grid, [row, column]));
            }
        }
    }

    /// Calls `visit` with the segments of the taps that overlap `k_range`, in ascending K. There
    /// are at most `min(tap_count, k_range.len() / channel_count + 2)` of them.
    #[inline]
    pub fn for_each_segment(
        &self,
        grid: &PixelGrid,
        layout: SegmentLayout,
        k_range: Range<usize>,
        mut visit: impl FnMut(TapSegment),
    ) {
        let SegmentLayout { channel_count, merges_columns } = layout;
        let is_row_contiguous = Self::input_offset(grid, [0, 1]) == channel_count as isize;
        let taps_per_segment =
            if merges_columns && is_row_contiguous { self.column_count } else { 1 };
        let segment_len = taps_per_segment * channel_count;
        for row in 0..self.row_count {
            let first_tap = (self.first_row + row) * grid.axes[1].kernel() + self.first_column;
            let (mut k, mut column) = (first_tap * channel_count, 0);
            if k + self.column_count * channel_count <= k_range.start {
                continue;
            }
            while column < self.column_count && k < k_range.end {
                let (start, end) = (k.max(k_range.start), k_range.end.min(k + segment_len));
                if start < end {
                    let tap_offset = Self::input_offset(grid, [row, column]);
                    visit(TapSegment {
                        input_offset: tap_offset.wrapping_add_unsigned(start - k),
                        weight_row: start - k_range.start,
                        len: end - start,
                    });
                }
                (k, column) = (k + segment_len, column + taps_per_segment);
            }
        }
    }
}
