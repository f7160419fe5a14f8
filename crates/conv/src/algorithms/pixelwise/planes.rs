//! A block's input as zero-padded planes, in which a tap is a constant offset from its output.
//!
//! There is a plane for each channel, and for each row and column of the input modulo the stride. All
//! planes have the same row length, so the outputs of a block are one flat range of *cells*. The last
//! cells of each row, whose windows would wrap around, are computed and discarded.

use crate::driver::{Block, div_ceil_by_step};
use crate::filter::FilterShape;
use std::ops::Range;
use tilework_core::RawMat;
use tilework_core::memory::pad_leading_dimension;
use tilework_simd::{Backend, Simd, with_simd};

/// The fewest planes, and the fewest columns, that are transposed with vectors.
const MIN_TRANSPOSED_LEN: usize = 4;

/// The planes of some channels, as `[row phase][column phase][channel][row][column]`.
#[derive(Clone, Copy, Debug)]
pub(super) struct PlaneLayout {
    /// The `[height, width]` of a plane.
    pub size: [usize; 2],
    /// The input distances between the rows and between the columns of a plane.
    stride: [usize; 2],
    phase_counts: [usize; 2],
    channel_count: usize,
    /// The planes of one row phase. They may exceed its channels and column phases.
    planes_per_row_phase: usize,
    plane_stride: usize,
}

impl PlaneLayout {
    /// The layout of `channel_count` channels, in planes of this `size`.
    pub fn new(shape: &FilterShape, size: [usize; 2], channel_count: usize) -> Self {
        let phase_counts = [0, 1].map(|axis| shape.stride[axis].min(shape.kernel[axis]));
        let planes_per_row_phase = match (channel_count, shape.stride[1]) {
            (1, 1) => 1,
            _ => (phase_counts[1] * channel_count).max(MIN_TRANSPOSED_LEN),
        };
        let plane_stride = pad_leading_dimension(size[0].saturating_mul(size[1]));
        Self {
            size,
            stride: shape.stride,
            phase_counts,
            channel_count,
            planes_per_row_phase,
            plane_stride,
        }
    }

    pub fn phase_count(&self) -> usize {
        self.phase_counts[0] * self.phase_counts[1]
    }

    pub fn plane_count(&self) -> usize {
        self.phase_counts[0] * self.planes_per_row_phase
    }

    /// The number of elements of all planes.
    pub fn element_count(&self) -> usize {
        self.plane_count().saturating_mul(self.plane_stride)
    }

    /// The index of `channel` at the input `position`, which is relative to the first one.
    #[inline]
    pub fn locate(&self, channel: usize, position: [usize; 2]) -> usize {
        let [(row, row_phase), (column, column_phase)] =
            [0, 1].map(|axis| match self.stride[axis] {
                1 => (position[axis], 0),
                stride => (position[axis] / stride, position[axis] % stride),
            });
        self.locate_plane([row_phase, column_phase], channel) + row * self.size[1] + column
    }

    #[inline]
    pub fn locate_plane(&self, [row_phase, column_phase]: [usize; 2], channel: usize) -> usize {
        let plane =
            row_phase * self.planes_per_row_phase + column_phase * self.channel_count + channel;
        plane * self.plane_stride
    }
}

/// The copy of one block's input to planes.
#[derive(Clone, Copy)]
pub(super) struct PlanePacker<'a> {
    pub backend: Backend,
    pub block: &'a Block,
    pub layout: PlaneLayout,
    /// The input position of the planes' first element.
    pub origin: [isize; 2],
}

impl PlanePacker<'_> {
    /// The input position of element `index` of a plane of `phase`, along `axis`.
    #[inline]
    fn locate_input(&self, axis: usize, phase: usize, index: usize) -> isize {
        self.origin[axis] + (phase + index * self.layout.stride[axis]) as isize
    }

    /// The elements of a plane of `phase`, along `axis`, that are not padding.
    #[inline]
    fn find_valid(&self, axis: usize, phase: usize) -> Range<usize> {
        let count_before = |position: isize| {
            let distance = (position - self.locate_input(axis, phase, 0)).max(0) as usize;
            div_ceil_by_step(distance, self.layout.stride[axis]).min(self.layout.size[axis])
        };
        count_before(0)..count_before(self.block.grid.axes[axis].input() as isize)
    }

    /// Zeroes the padding. `planes` has space for one more vector.
    pub fn clear_padding(&self, planes: &mut [f32]) {
        let PlaneLayout { size: [height, width], phase_counts, channel_count, .. } = self.layout;
        for row_phase in 0..phase_counts[0] {
            for column_phase in 0..phase_counts[1] {
                let (rows, columns) =
                    (self.find_valid(0, row_phase), self.find_valid(1, column_phase));
                if [rows.len(), columns.len()] == [height, width] {
                    continue;
                }
                with_simd!(self.backend, |simd| for channel in 0..channel_count {
                    let plane =
                        &mut planes[self.layout.locate_plane([row_phase, column_phase], channel)..];
                    let mut gap_start = 0;
                    for row in rows.clone() {
                        clear_vectors(simd, plane, gap_start..row * width + columns.start);
                        gap_start = row * width + columns.end;
                    }
                    clear_vectors(simd, plane, gap_start..height * width);
                })
            }
        }
    }

    /// Copies the input `channels` of `sample`, and leaves the padding of their planes unchanged.
    ///
    /// # Safety
    /// The block is [valid](Block), and has this sample and these channels, which fit the layout.
    pub unsafe fn pack(&self, sample: usize, channels: Range<usize>, planes: &mut [f32]) {
        let (Self { block, layout, .. }, channel_count) = (self, channels.len());
        let planes = planes[..layout.element_count()].as_mut_ptr();
        let input = block.input_at(sample, [0; 2], channels.start);
        // SAFETY: every call has the block's pixels, and planes of their phases.
        let copy = |phase, columns, plane_count| unsafe {
            self.copy_columns(input, planes, phase, columns, plane_count)
        };

        // Adjacent pixels are the planes of all column phases, and fill any spare planes too.
        let is_dense = channel_count == layout.channel_count
            && block.grid.input_strides.column == channel_count as isize;
        let last_pixel = layout.planes_per_row_phase.div_ceil(channel_count) - 1;
        let mut merged = self.find_valid(1, 0).start..self.find_valid(1, last_pixel).end;
        if is_dense && !merged.is_empty() {
            copy(0, merged.clone(), layout.planes_per_row_phase);
        } else {
            merged = 0..0;
        }
        for phase in 0..layout.phase_counts[1] {
            let columns = self.find_valid(1, phase);
            copy(phase, columns.start..merged.start, channel_count);
            copy(phase, columns.start.max(merged.end)..columns.end, channel_count);
        }
    }

    /// In all valid rows, copies `columns` of `plane_count` planes from the first of `column_phase` on.
    ///
    /// # Safety
    /// - `planes` has the layout, and those planes are within one row phase.
    /// - From each of those pixels of the image `input` on, `plane_count` elements are readable.
    #[inline]
    unsafe fn copy_columns(
        &self,
        input: *const f32,
        planes: *mut f32,
        column_phase: usize,
        columns: Range<usize>,
        plane_count: usize,
    ) {
        let (layout, strides) = (&self.layout, self.block.grid.input_strides);
        for row_phase in 0..if columns.is_empty() { 0 } else { layout.phase_counts[0] } {
            let first = layout.locate_plane([row_phase, column_phase], 0) + columns.start;
            for row in self.find_valid(0, row_phase) {
                let position = [
                    self.locate_input(0, row_phase, row),
                    self.locate_input(1, column_phase, columns.start),
                ];
                let source = RawMat {
                    start: input.wrapping_offset(strides.offset(0, position)).cast_mut(),
                    row_count: plane_count,
                    column_count: columns.len(),
                    row_stride: 1,
                    column_stride: strides.offset(0, [0, layout.stride[1] as isize]),
                };
                let start = planes.wrapping_add(first + row * layout.size[1]);
                let target =
                    RawMat::row_major(start, plane_count, columns.len(), layout.plane_stride);
                // SAFETY: the source is readable, and the target is part of one row of those planes.
                unsafe {
                    match columns.len() < MIN_TRANSPOSED_LEN {
                        true => target.t().copy_elements_from(source.t()),
                        false => target.copy_from(self.backend, source),
                    }
                }
            }
        }
    }
}

/// Zeroes `range` of `values`, and the elements that complete its last vector.
#[inline(always)]
fn clear_vectors<S: Simd>(simd: S, values: &mut [f32], range: Range<usize>) {
    for start in range.step_by(S::LANES) {
        simd.write(&mut values[start..][..S::LANES], simd.zero());
    }
}
