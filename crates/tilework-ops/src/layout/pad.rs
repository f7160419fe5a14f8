//! Padding and cropping any axes.

use crate::copy::{copy_run, fill_run};
use crate::gather::PlaneGather;
use crate::operator::{Operator, define_forward_methods, define_setters};
use crate::shape::{MAX_RANK, TensorShape, check_rank};
use crate::tasks::{LINE_ELEMENTS, fork_on_ranges, select_thread_count, split_into_blocks};
use crate::tensor::{RawTensor, SharedPointer};
use crate::writer::{BlockWriter, should_stream};
use im2col::PaddingMode;
use std::ops::Range;
use tilework_core::parallel::RangePartitioner;
use tilework_core::{CpuProfile, Error, RawMat, Result};
use tilework_simd::{Backend, Isa, Simd, with_simd};

/// The cost of locating a row and writing its borders.
const CYCLES_PER_ROW: f64 = 10.0;
/// The cost of an element of a border that is copied from the row.
const CYCLES_PER_BORDER_ELEMENT: f64 = 5.0;
/// The longest block, which stays in L1 while its borders are written.
const BLOCK_ELEMENTS: usize = 4096;
/// The widest constant border that is faster to write column by column than row by row.
const MAX_NARROW_BORDER_ELEMENTS: usize = 3;

/// Pads each axis at both ends.
///
/// A negative amount crops, before anything is padded. Reflected and circular padding may be longer
/// than the axis, and then repeat as in NumPy.
#[derive(Clone, Debug)]
pub struct Pad {
    backend: Backend,
    amounts: Vec<[isize; 2]>,
    mode: PaddingMode,
    value: f32,
}

/// The settings of a [`Pad`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PadBuilder {
    amounts: Vec<[isize; 2]>,
    mode: PaddingMode,
    value: Option<f32>,
    isa: Isa,
}

impl Pad {
    /// Starts an operator that adds `[before, after]` elements to each axis, outermost first.
    pub fn builder(amounts: &[[isize; 2]]) -> PadBuilder {
        let (amounts, mode) = (amounts.to_vec(), PaddingMode::Zeros);
        PadBuilder { amounts, mode, value: None, isa: Isa::best() }
    }
}

impl PadBuilder {
    define_setters! {
        /// Sets the source of the padding. The default is [`PaddingMode::Zeros`].
        mode: PaddingMode,
        /// Sets the constant that [`PaddingMode::Zeros`] uses instead of 0.
        value: f32 = Some,
    }

    /// Validates the settings.
    pub fn build(self) -> Result<Pad> {
        let Self { amounts, mode, value, isa } = self;
        check_rank("amounts", amounts.len())?;
        if let Some(value) = value.filter(|_| mode != PaddingMode::Zeros) {
            let reason = format_args!("the constant {value} is unused with mode = {mode:?}");
            return Err(Error::conflict("value", reason));
        }
        Ok(Pad { backend: Backend::new(isa)?, amounts, mode, value: value.unwrap_or(0.0) })
    }
}

/// One axis of a call.
#[derive(Clone, Copy, Debug)]
struct PaddedAxis {
    /// The input's length after cropping.
    kept_len: usize,
    /// The number of elements that are cropped from the start.
    skipped_len: usize,
    /// The number of elements that are added at the start.
    before: usize,
    output_len: usize,
    input_stride: usize,
}

impl PaddedAxis {
    const UNIT: Self =
        Self { kept_len: 1, skipped_len: 0, before: 0, output_len: 1, input_stride: 1 };

    /// The input offset of output `index`, or `None` if it is the constant.
    #[inline(always)]
    fn find_source(&self, mode: PaddingMode, index: usize) -> Option<usize> {
        let mut source = index.wrapping_sub(self.before);
        if source >= self.kept_len {
            if mode == PaddingMode::Zeros {
                return None;
            }
            let (mut position, last) = (source.cast_signed(), self.kept_len.cast_signed() - 1);
            if mode == PaddingMode::Reflect && !(-last..=2 * last).contains(&position) {
                position = position.rem_euclid((2 * last).max(1));
            }
            source = mode.source(position, self.kept_len)?;
        }
        Some((self.skipped_len + source) * self.input_stride)
    }
}

impl Pad {
    fn resolve_axis(&self, input: &TensorShape, axis: usize) -> Result<PaddedAxis> {
        let amounts = self.amounts[axis];
        let [skipped_len, dropped_len] = amounts.map(|amount| amount.min(0).unsigned_abs());
        let [before, after] = amounts.map(|amount| amount.max(0).unsigned_abs());
        let min_kept_len = usize::from(self.mode != PaddingMode::Zeros && before + after > 0);
        let min_len = skipped_len.saturating_add(dropped_len).saturating_add(min_kept_len);
        if input[axis] < min_len {
            let expected = format_args!(
                "at least {min_len} elements on axis {axis}, for amounts = {amounts:?} and mode = {:?}",
                self.mode
            );
            return Err(Error::shape("input", expected, input));
        }
        let kept_len = input[axis] - skipped_len - dropped_len;
        let output_len = kept_len.saturating_add(before + after);
        Ok(PaddedAxis {
            kept_len,
            skipped_len,
            before,
            output_len,
            input_stride: input.stride(axis),
        })
    }
}

impl Operator for Pad {
    type Element = f32;

    fn infer_shape(&self, input: &TensorShape) -> Result<TensorShape> {
        input.check_input_rank(self.amounts.len())?;
        TensorShape::from_fn(input.len(), |axis| Ok(self.resolve_axis(input, axis)?.output_len))
    }

    unsafe fn run(&self, input: RawTensor<'_>, output: RawTensor<'_>) -> Result<()> {
        let Self { backend, mode, value, .. } = *self;
        let len = output.shape.element_count();
        // Two axes of length 1 come first, so that there are always rows and columns.
        let mut axes = [PaddedAxis::UNIT; MAX_RANK + 2];
        let rank =
            self.amounts.iter().rposition(|&amounts| amounts != [0; 2]).map_or(0, |axis| axis + 1);
        for axis in 0..rank {
            axes[axis + 2] = self.resolve_axis(input.shape, axis)?;
        }
        let pixel_len = input.shape.count_elements(rank..input.shape.len());
        let (planes, rows, columns) = (&axes[rank.min(2)..rank], axes[rank], axes[rank + 1]);
        let gather = PlaneGather {
            plane_count: planes.iter().map(|axis| axis.output_len).product(),
            input_size: [rows, columns].map(|axis| axis.kept_len),
            output_size: [rows, columns].map(|axis| axis.output_len),
        };
        let is_uncropped =
            gather.plane_count * rows.kept_len * columns.kept_len == input.shape.element_count();
        let border_len = columns.output_len - columns.kept_len;
        if mode != PaddingMode::Zeros
            && pixel_len == 1
            && self.amounts[..rank.saturating_sub(2)].iter().all(|&amounts| amounts == [0; 2])
            && is_uncropped
            && gather.is_faster(CYCLES_PER_ROW + CYCLES_PER_BORDER_ELEMENT * border_len as f64)
        {
            // Only the constant has no source.
            let find_source = |axis: usize, index| {
                let axis = PaddedAxis { input_stride: 1, ..[rows, columns][axis] };
                axis.find_source(mode, index).unwrap_or_default()
            };
            // SAFETY: the planes are those of both tensors.
            unsafe { gather.run(input.start, output.start, find_source) };
            return Ok(());
        }
        let call = PadCall { source: input.start, planes, rows, columns, pixel_len, mode, value };
        let cycles = len as f64 * CpuProfile::current().copy_cycles_per_element
            + CYCLES_PER_ROW * (len / call.row_len()) as f64;
        let thread_count = select_thread_count(cycles, len + input.shape.element_count());
        fork_on_ranges(RangePartitioner::new(0..len, LINE_ELEMENTS), thread_count, |range| {
            BlockWriter::scope(backend, should_stream(input, output), |writer| {
                for block in split_into_blocks(range, writer.limit_block_len(BLOCK_ELEMENTS)) {
                    // SAFETY: the blocks are disjoint parts of the output, which `call` describes.
                    unsafe {
                        writer.write(output.start.at(block.start), block.len(), |target| {
                            with_simd!(backend, |simd| call.write_block(simd, block, target))
                        })
                    }
                }
            })
        });
        Ok(())
    }
}

define_forward_methods!(Pad => f32);

/// The output as planes of rows of pixels. The columns are the last axis that changes, and a pixel is
/// the axes after it. No output axis is empty.
struct PadCall<'a> {
    source: SharedPointer,
    planes: &'a [PaddedAxis],
    rows: PaddedAxis,
    columns: PaddedAxis,
    pixel_len: usize,
    mode: PaddingMode,
    value: f32,
}

impl PadCall<'_> {
    #[inline(always)]
    fn row_len(&self) -> usize {
        self.columns.output_len * self.pixel_len
    }

    /// The input offset of the output's `plane`, or `None` if it is all constant.
    fn find_plane(&self, mut plane: usize) -> Option<usize> {
        self.planes.iter().rev().try_fold(0, |offset, axis| {
            let index = plane % axis.output_len;
            plane /= axis.output_len;
            Some(offset + axis.find_source(self.mode, index)?)
        })
    }

    /// Writes the output's elements `block` to consecutive addresses.
    ///
    /// # Safety
    /// The input is readable, `block` is inside the output, and its length is writable at `target`.
    #[inline(always)]
    unsafe fn write_block<S: Simd>(&self, simd: S, block: Range<usize>, mut target: *mut f32) {
        let (row_len, row_count) = (self.row_len(), self.rows.output_len);
        let (flat_row, mut first) = (block.start / row_len, block.start % row_len);
        let (mut plane, mut row) = (flat_row / row_count, flat_row % row_count);
        let (mut plane_offset, mut remaining) = (self.find_plane(plane), block.len());
        while remaining > 0 {
            if row == row_count {
                (plane, row) = (plane + 1, 0);
                plane_offset = self.find_plane(plane);
            }
            let len = remaining.min(row_len - first);
            // Whole rows that are not padding are evenly spaced in the input.
            let kept_rows = self.rows.before..self.rows.before + self.rows.kept_len;
            let count = match len == row_len && kept_rows.contains(&row) {
                true => (remaining / row_len).min(kept_rows.end - row),
                false => 1,
            };
            // SAFETY: the `count` rows of `len` elements are in the block, and the offsets give as
            // many rows of the input.
            unsafe {
                match (plane_offset, self.rows.find_source(self.mode, row)) {
                    (Some(plane), Some(row)) => {
                        let input_stride = self.rows.input_stride;
                        let source = self.source.at(plane + row);
                        let rows = PaddedRows {
                            source: RawMat::row_major(source, count, input_stride, input_stride),
                            target: RawMat::row_major(
                                target.wrapping_sub(first),
                                count,
                                row_len,
                                row_len,
                            ),
                        };
                        self.write_rows(simd, rows, first..first + len)
                    }
                    _ => fill_run(simd, self.value, target, count * len),
                }
                target = target.add(count * len);
            }
            (remaining, first, row) = (remaining - count * len, 0, row + count);
        }
    }

    /// Writes the elements `range` of each of `rows`.
    ///
    /// # Safety
    /// The source's rows are the input's. `range` is inside an output row, and is writable in each row
    /// of the target.
    #[inline(always)]
    unsafe fn write_rows<S: Simd>(&self, simd: S, rows: PaddedRows, range: Range<usize>) {
        let Self { columns, pixel_len, .. } = *self;
        let (body_start, body_len) = (columns.before * pixel_len, columns.kept_len * pixel_len);
        let first = body_start.max(range.start).min(range.end);
        let end = (body_start + body_len).max(range.start).min(range.end);
        // SAFETY: the three parts partition `range`, and the middle one is inside the kept columns.
        unsafe {
            if first < end {
                rows.copy_columns(
                    simd,
                    columns.skipped_len * pixel_len + first - body_start,
                    first..end,
                );
            }
            self.write_border(simd, rows, range.start..first);
            self.write_border(simd, rows, end..range.end);
        }
    }

    /// # Safety
    /// As for [`write_rows`](Self::write_rows).
    #[inline(always)]
    unsafe fn write_border<S: Simd>(&self, simd: S, rows: PaddedRows, range: Range<usize>) {
        if self.mode == PaddingMode::Zeros {
            // SAFETY: `range` is writable.
            return unsafe { rows.fill_columns(simd, self.value, range) };
        }
        let (mut index, pixel_len) = (range.start, self.pixel_len);
        let mut column = if pixel_len == 1 { index } else { index / pixel_len };
        while index < range.end {
            let (first, end) =
                (index - column * pixel_len, range.end.min((column + 1) * pixel_len));
            // Only the constant has no source.
            let offset = self.columns.find_source(self.mode, column).unwrap_or_default();
            // SAFETY: these are elements of one pixel of the input, and of `range`.
            unsafe { rows.copy_columns(simd, offset + first, index..end) };
            (index, column) = (end, column + 1);
        }
    }
}

/// Rows of the input, and the output rows that they become.
#[derive(Clone, Copy)]
struct PaddedRows {
    source: RawMat,
    target: RawMat,
}

impl PaddedRows {
    /// Copies each row's elements from `source_column` on to the target's `columns`.
    ///
    /// # Safety
    /// Those elements are readable in the source, and writable in the target.
    #[inline(always)]
    unsafe fn copy_columns<S: Simd>(self, simd: S, source_column: usize, columns: Range<usize>) {
        let Self { source, target } = self;
        let rows = (0..target.row_count)
            .map(|row| (source.at(row, source_column), target.at(row, columns.start)));
        // SAFETY: each run is the elements of the precondition in one row.
        unsafe {
            if columns.len() == 1 {
                return rows.for_each(|(source, target)| *target = *source);
            }
            for (source, target) in rows {
                copy_run(simd, source, target, columns.len());
            }
        }
    }

    /// Sets the target's `columns` to `value`.
    ///
    /// # Safety
    /// Those elements are writable.
    #[inline(always)]
    unsafe fn fill_columns<S: Simd>(self, simd: S, value: f32, columns: Range<usize>) {
        let (target, rows) = (self.target, 0..self.target.row_count);
        // SAFETY: both loops write only `columns` of the target's rows.
        unsafe {
            if columns.len() <= MAX_NARROW_BORDER_ELEMENTS {
                for column in columns {
                    rows.clone().for_each(|row| *target.at(row, column) = value);
                }
                return;
            }
            for row in rows {
                fill_run(simd, value, target.at(row, columns.start), columns.len());
            }
        }
    }
}
