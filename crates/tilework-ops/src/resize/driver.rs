//! Running both passes on batches of rows that stay in L1.

use super::columns::{ColumnBlock, ColumnPlan};
use super::rows::{RowTaps, WeightedRows, count_taps};
use super::taps::ResizedAxis;
use crate::copy::copy_run;
use crate::gather::PlaneGather;
use crate::tasks::{LINE_ELEMENTS, run_on_ranges, select_thread_count, split_into_blocks};
use crate::tensor::{RawTensor, SharedPointer};
use std::ops::Range;
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_core::parallel::RangePartitioner;
use tilework_core::quantized::{Conversion, ElementFormat, TypedMatrix};
use tilework_core::{Error, RawMat, Result};
use tilework_simd::{Backend, MAX_LANES, Simd, with_simd};

/// The most elements of a batch of rows, before and after its columns are resized.
const BATCH_ELEMENTS: usize = 4096;
/// The most weights in the tables of a block of columns.
const MAX_BLOCK_WEIGHTS: usize = 4 * BATCH_ELEMENTS;
/// The longest pixel. Longer ones are treated as rows whose columns are unchanged.
const MAX_PIXEL_ELEMENTS: usize = 1024;
/// The most taps of an output in either pass, which bounds the scratch.
const MAX_TAP_COUNT: usize = 1 << 16;
/// The cost of finding a row's taps and starting its loops.
const CYCLES_PER_ROW: f64 = 30.0;

/// The output as rows of pixels. The columns are the last resized axis.
struct ResizeCall<'a> {
    backend: Backend,
    source: SharedPointer,
    /// The first output element.
    target: SharedPointer<u8>,
    target_format: ElementFormat,
    plane_axes: &'a [ResizedAxis],
    row_axis: &'a ResizedAxis,
    columns: ColumnPlan<'a>,
}

/// Writes every element of the output, or none if it fails.
///
/// # Safety
/// - `axes` has the lengths of both tensors, which are not empty and do not overlap.
/// - `input` is readable, and `output` is writable. Its elements are f32 or 8-bit, in `output_format`.
pub(super) unsafe fn run_resize(
    backend: Backend,
    input: RawTensor<'_>,
    axes: &[ResizedAxis],
    output: RawTensor<'_, u8>,
    output_format: ElementFormat,
) -> Result<()> {
    let rank = axes.iter().rposition(|axis| !axis.is_unchanged()).map_or(0, |index| index + 1);
    let trailing_len = input.shape.count_elements(rank..axes.len());
    let (unchanged_columns, single_row) =
        (ResizedAxis::unchanged(trailing_len), ResizedAxis::unchanged(1));
    let (outer_axes, column_axis, pixel_len) = match axes[..rank].split_last() {
        Some((last, outer_axes)) if trailing_len <= MAX_PIXEL_ELEMENTS => {
            (outer_axes, last, trailing_len)
        }
        _ => (&axes[..rank], &unchanged_columns, 1),
    };
    let (row_axis, plane_axes) = outer_axes.split_last().unwrap_or((&single_row, &[]));
    let (row_tap_count, tap_count) = (count_taps(outer_axes), column_axis.tap_count);
    if row_tap_count.max(tap_count) > MAX_TAP_COUNT {
        let reason = format_args!(
            "resizing {} to {} needs {row_tap_count} × {tap_count} taps, \
             and the limit of each factor is {MAX_TAP_COUNT}",
            input.shape, output.shape
        );
        return Err(Error::unsupported("input", reason));
    }
    let gather = PlaneGather {
        plane_count: plane_axes.iter().map(|axis| axis.output_len).product(),
        input_size: [row_axis.input_len, column_axis.input_len],
        output_size: [row_axis.output_len, column_axis.output_len],
    };
    // Rows of at least a vector are shuffled without staging, which is faster still.
    if (output_format, pixel_len, row_tap_count, tap_count) == (ElementFormat::F32, 1, 1, 1)
        && plane_axes.iter().all(ResizedAxis::is_unchanged)
        && column_axis.input_len < backend.lanes()
        && gather.is_faster(CYCLES_PER_ROW)
    {
        let find_source = |axis: usize, index| {
            [row_axis, column_axis][axis].compute_taps(index, &mut [0.0]) as usize
        };
        // SAFETY: the planes are those of both tensors.
        unsafe { gather.run(input.start, SharedPointer(output.start.at(0).cast()), find_source) };
        return Ok(());
    }
    let columns = ColumnPlan {
        axis: column_axis,
        pixel_len,
        lane_count: backend.lanes(),
        max_columns: (BATCH_ELEMENTS.min(MAX_BLOCK_WEIGHTS / tap_count) / pixel_len)
            .clamp(1, column_axis.output_len),
        // Twice the taps limit the columns that adjacent blocks both stage to half.
        max_staged_columns: (BATCH_ELEMENTS / pixel_len).max(2 * tap_count),
    };
    let call = ResizeCall {
        backend,
        source: input.start,
        target: output.start,
        target_format: output_format,
        plane_axes,
        row_axis,
        columns,
    };

    let len = output.shape.element_count();
    let row_count = len / (column_axis.output_len * pixel_len);
    let first_pass_terms =
        row_count as f64 * (column_axis.input_len * pixel_len) as f64 * row_tap_count as f64;
    let cycles = (first_pass_terms + 2.0 * len as f64 * tap_count as f64) / backend.lanes() as f64
        + CYCLES_PER_ROW * row_count as f64;
    let thread_count = select_thread_count(cycles, len + input.shape.element_count());
    let splits_rows = row_count >= 2 * thread_count;
    let parts = match splits_rows {
        true => RangePartitioner::new(0..row_count, 1),
        false => {
            RangePartitioner::new(0..column_axis.output_len, LINE_ELEMENTS.div_ceil(pixel_len))
        }
    };
    let workspace_size = columns.workspace_size()
        + RowTaps::workspace_size(plane_axes, row_axis)
        + WorkspaceSize::of::<f32>(call.staging_len())
        + WorkspaceSize::of::<f32>(call.results_len());
    run_on_ranges(parts, thread_count, workspace_size, |part, mut workspace| {
        let (rows, mut remaining_columns) =
            if splits_rows { (part, 0..column_axis.output_len) } else { (0..row_count, part) };
        while !remaining_columns.is_empty() {
            let mut workspace = workspace.reborrow();
            let block = ColumnBlock::new(columns, remaining_columns.clone(), &mut workspace);
            // SAFETY: no other task has these columns of these rows.
            unsafe { call.run_block(&block, rows.clone(), workspace) };
            remaining_columns.start = block.columns.end;
        }
    })
}

impl ResizeCall<'_> {
    /// The staged rows, and the two vectors that a shuffle may read past the last.
    fn staging_len(&self) -> usize {
        BATCH_ELEMENTS.max(self.columns.max_staged_columns * self.columns.pixel_len) + 2 * MAX_LANES
    }

    /// The rows of a batch that await quantisation.
    fn results_len(&self) -> usize {
        if self.target_format == ElementFormat::F32 { 0 } else { BATCH_ELEMENTS }
    }

    /// # Safety
    /// As for [`run_resize`], and no other task writes the columns of `block` in `rows`.
    unsafe fn run_block(
        &self,
        block: &ColumnBlock<'_>,
        rows: Range<usize>,
        mut workspace: Workspace<'_>,
    ) {
        let ColumnPlan { axis, pixel_len, .. } = self.columns;
        let (input_row_len, output_row_len) =
            (axis.input_len * pixel_len, axis.output_len * pixel_len);
        let (staged_len, block_len) =
            (block.staged_columns.len() * pixel_len, block.columns.len() * pixel_len);
        let staging = workspace.take::<f32>(self.staging_len()).as_mut_ptr();
        let results = workspace.take::<f32>(self.results_len());
        let mut workspace = workspace.reborrow();
        let mut row_taps =
            RowTaps::new(self.plane_axes, self.row_axis, input_row_len, rows.start, &mut workspace);
        let first_column = block.columns.start * pixel_len;
        let (columns, format) = (first_column..first_column + block_len, self.target_format);
        let bytes = RawMat::row_major(self.target.at(0), rows.end, output_row_len, output_row_len);
        let target =
            RawMat::row_major(bytes.start.cast(), rows.end, output_row_len, output_row_len)
                .block(rows.clone(), columns.clone());
        let bytes = bytes.block(rows, columns);
        if format == ElementFormat::F32
            && count_taps(self.plane_axes) * self.row_axis.tap_count == 1
            && block.can_copy_rows()
        {
            // SAFETY: `target` is this task's part of the output, from the first row of `row_taps` on.
            return with_simd!(self.backend, |simd| unsafe {
                self.copy_rows(simd, block, row_taps, target)
            });
        }
        let batch_len = (BATCH_ELEMENTS / staged_len.max(block_len)).max(1);
        with_simd!(self.backend, |simd| for batch in
            split_into_blocks(0..target.row_count, batch_len)
        {
            let staged = RawMat::row_major(staging, batch.len(), staged_len, staged_len);
            // SAFETY: the staging buffer holds the batch and two more vectors, and the batch is
            // rows of this task's output.
            unsafe {
                for row in 0..batch.len() {
                    let columns = block.staged_columns.clone();
                    self.stage_row(simd, row_taps.advance(), columns, staged.at(row, 0));
                }
                let resized = match format {
                    ElementFormat::F32 => target.block(batch.clone(), 0..block_len),
                    _ => RawMat::row_major(results.as_mut_ptr(), batch.len(), block_len, block_len),
                };
                block.resize_rows(simd, staged, resized);
                if format != ElementFormat::F32 {
                    let target = TypedMatrix::new(bytes.block(batch, 0..block_len), format);
                    Conversion::new(TypedMatrix::new(resized, ElementFormat::F32), target)
                        .run(Backend::best());
                }
            }
        })
    }

    /// Resizes rows that have one tap straight from the input. Two output rows with the same input row
    /// share their loads and shuffles.
    ///
    /// # Safety
    /// - The input is readable, every axis has one tap, and `block` can copy rows.
    /// - `target` is the writable columns of `block`, in the rows that `row_taps` lists next.
    #[inline(always)]
    unsafe fn copy_rows<S: Simd>(
        &self,
        simd: S,
        block: &ColumnBlock<'_>,
        mut row_taps: RowTaps<'_>,
        target: RawMat,
    ) {
        let ColumnPlan { axis, pixel_len, .. } = self.columns;
        let (source, mut row) =
            (self.source.skip(block.staged_columns.start as usize * pixel_len), 0);
        while row < target.row_count {
            let (plane_offset, mut input_rows) = row_taps.advance_in_plane(target.row_count - row);
            while let [input_row, others @ ..] = input_rows {
                let source =
                    source.at(plane_offset + *input_row as usize * axis.input_len * pixel_len);
                let count = if others.first() == Some(input_row) { 2 } else { 1 };
                // SAFETY: a single tap is inside the input, and `count` rows of `target` are left.
                unsafe {
                    match count {
                        2 => {
                            block.copy_row(simd, source, [target.at(row, 0), target.at(row + 1, 0)])
                        }
                        _ => block.copy_row(simd, source, [target.at(row, 0)]),
                    }
                }
                (row, input_rows) = (row + count, &input_rows[count..]);
            }
        }
    }

    /// Writes the input `columns` of the sum of `rows`. Those outside the input repeat its edge.
    ///
    /// # Safety
    /// - `rows` are rows of the input, and at least one of `columns` is inside it.
    /// - A pixel for each of `columns` is writable at `target`.
    #[inline(always)]
    unsafe fn stage_row<S: Simd>(
        &self,
        simd: S,
        rows: WeightedRows<'_>,
        columns: Range<isize>,
        target: *mut f32,
    ) {
        let ColumnPlan { axis, pixel_len, .. } = self.columns;
        let inside = columns.start.max(0)..columns.end.min(axis.input_len as isize);
        let pixel_at =
            |column: isize| target.wrapping_add((column - columns.start) as usize * pixel_len);
        let source = self.source.at(inside.start as usize * pixel_len);
        // SAFETY: `inside` is a non-empty part of `columns`, and of each input row.
        unsafe {
            rows.write_sum(simd, source, pixel_at(inside.start), inside.len() * pixel_len);
            for (edge, border) in [
                (inside.start, columns.start..inside.start),
                (inside.end - 1, inside.end..columns.end),
            ] {
                for column in border {
                    match pixel_len {
                        1 => *pixel_at(column) = *pixel_at(edge),
                        _ => copy_run(simd, pixel_at(edge), pixel_at(column), pixel_len),
                    }
                }
            }
        }
    }
}
