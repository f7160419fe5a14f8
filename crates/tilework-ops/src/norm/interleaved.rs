//! Normalising groups of channels in the NHWC layout.
//!
//! A sample is a matrix whose rows are one or more whole pixels. Vectors run along the rows, so the
//! moments are summed for each column, and then over the columns of each group.

use super::call::NormCall;
use super::output::Run;
use super::statistics::{MAX_PASS_COUNT, Moments, Standardizer};
use crate::tasks::{ReductionChunks, fork_on_ranges, run_on_ranges, split_into_blocks};
use crate::writer::BlockWriter;
use std::ops::Range;
use tilework_core::Result;
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_core::parallel::RangePartitioner;
use tilework_simd::{MAX_LANES, Simd, vector_array, with_simd};

/// The shortest row, which amortises its partial last vector.
const MIN_ROW_ELEMENTS: usize = 64;
/// The number of rows that are read concurrently, which the hardware prefetcher can follow.
const BAND_ROWS: usize = 8;
/// The number of rows that are summed in f32 before the sums are added to f64 totals.
const BLOCK_ROWS: usize = 16 * BAND_ROWS;
/// The most columns whose f32 sums are kept at a time.
const BLOCK_COLUMNS: usize = 1024;

/// One call. There is an entry of `scale` and of `bias` for each channel.
pub(super) struct InterleavedGroups<'a> {
    pub call: NormCall<'a>,
    pub pixel_count: usize,
    pub channels_per_group: usize,
}

/// A sample as a matrix. Its last row may have fewer pixels.
#[derive(Clone, Copy)]
struct SampleRows {
    sample_len: usize,
    row_len: usize,
    chunks: ReductionChunks,
}

/// The sum and the sum of squares of each column of a block, padded to whole vectors.
type ColumnSums = [[f32; BLOCK_COLUMNS + MAX_LANES]; 2];

impl InterleavedGroups<'_> {
    /// # Safety
    /// - `sample_count` samples are readable at `source`, and writable at `target`.
    /// - The two are identical or disjoint, and disjoint if `is_streaming`.
    pub unsafe fn run(&self, sample_count: usize, thread_count: usize) -> Result<()> {
        let channel_count = self.call.scale.len();
        let row_len =
            MIN_ROW_ELEMENTS.div_ceil(channel_count).min(self.pixel_count) * channel_count;
        let sample_len = self.pixel_count * channel_count;
        let chunks = ReductionChunks::new(sample_len.div_ceil(row_len), row_len);
        let rows = SampleRows { sample_len, row_len, chunks };
        let threads = chunks.assign_threads(sample_count, thread_count);
        let row_size = WorkspaceSize::of::<f32>(row_len);
        let workspace_size = WorkspaceSize::of::<[f64; 2]>(chunks.count() * row_len)
            + row_size
            + row_size
            + row_size;
        let samples = RangePartitioner::new(0..sample_count, 1);
        run_on_ranges(samples, threads.for_items, workspace_size, |samples, mut workspace| {
            for sample in samples {
                // SAFETY: each sample is in one range.
                unsafe { self.run_sample(sample, rows, threads.for_chunks, workspace.reborrow()) };
            }
        })
    }

    /// # Safety
    /// As for [`run`](Self::run), and no other task accesses `sample`.
    unsafe fn run_sample(
        &self,
        sample: usize,
        rows: SampleRows,
        thread_count: usize,
        mut workspace: Workspace<'_>,
    ) {
        let SampleRows { sample_len, row_len, chunks } = rows;
        let (channel_count, first_index) = (self.call.scale.len(), sample * sample_len);
        let totals = workspace.take::<[f64; 2]>(chunks.count() * row_len);
        let [pivots, scales, shifts] = [(); 3].map(|()| workspace.take::<f32>(row_len));
        pivots.fill(0.0);
        for pass_count in 1..=MAX_PASS_COUNT {
            // SAFETY: the sample is readable, and is not written during this loop.
            let values =
                unsafe { std::slice::from_raw_parts(self.call.source.at(first_index), sample_len) };
            chunks.reduce_each(totals, thread_count, |rows, totals| {
                let values = &values[rows.start * row_len..sample_len.min(rows.end * row_len)];
                with_simd!(self.call.backend, |simd| sum_columns(simd, values, pivots, totals));
            });
            let mut is_final = true;
            for channels in split_into_blocks(0..channel_count, self.channels_per_group) {
                let mut moments = Moments::default();
                for pixel in split_into_blocks(0..totals.len(), channel_count) {
                    for &[sum, sum_of_squares] in &totals[pixel][channels.clone()] {
                        moments = moments + Moments { sum, sum_of_squares };
                    }
                }
                let pivot = pivots[channels.start];
                match self.call.estimator.improve_pivot(pivot, moments) {
                    Some(better) if pass_count < MAX_PASS_COUNT => {
                        pivots[channels].fill(better);
                        is_final = false;
                    }
                    _ => {
                        let standardizer = self.call.estimator.create_standardizer(pivot, moments);
                        for channel in channels {
                            Standardizer { scale: scales[channel], shift: shifts[channel], .. } =
                                standardizer
                                    .then_affine(self.call.scale[channel], self.call.bias[channel]);
                        }
                    }
                }
            }
            for columns in [&mut *pivots, scales, shifts] {
                (channel_count..row_len).for_each(|i| columns[i] = columns[i - channel_count]);
            }
            if is_final {
                break;
            }
        }
        fork_on_ranges(RangePartitioner::new(0..sample_len, row_len), thread_count, |range| {
            let range = first_index + range.start..first_index + range.end;
            // SAFETY: the ranges are disjoint parts of the sample, and each starts with a row.
            unsafe { self.write_rows(range, pivots, scales, shifts) }
        });
    }

    /// # Safety
    /// - As for [`run`](Self::run). No other task accesses `range`, which starts with a row.
    /// - The three slices have an entry for each column.
    unsafe fn write_rows(
        &self,
        range: Range<usize>,
        pivots: &[f32],
        scales: &[f32],
        shifts: &[f32],
    ) {
        /// How far ahead to prefetch a sample that has left L2 since the first pass.
        const PREFETCH_ELEMENTS: usize = 1024;
        BlockWriter::scope(self.call.backend, self.call.is_streaming, |writer| {
            with_simd!(
                self.call.backend,
                |simd| for row in split_into_blocks(range, pivots.len()) {
                    let (source, len) = (self.call.source.at(row.start).cast_const(), row.len());
                    // SAFETY: the row is inside `range`, has at most a slice's length, and is written.
                    unsafe {
                        writer.write(
                            self.call.target.at(row.start),
                            len,
                            #[inline(always)]
                            |target| {
                                Run { source, target, len, prefetch_offset: PREFETCH_ELEMENTS }
                                    .write_columns(simd, pivots, scales, shifts)
                            },
                        )
                    }
                }
            )
        })
    }
}

/// Sets `totals` to the sum and the sum of squares of each column of `values`, about its pivot.
#[inline(always)]
fn sum_columns<S: Simd>(simd: S, values: &[f32], pivots: &[f32], totals: &mut [[f64; 2]]) {
    let row_len = pivots.len();
    let mut sums: ColumnSums = [[0.0; _]; 2];
    totals.fill([0.0; 2]);
    for block in values.chunks(BLOCK_ROWS * row_len) {
        let (whole_rows, last_row) = block.split_at(block.len() / row_len * row_len);
        for columns in split_into_blocks(0..row_len, BLOCK_COLUMNS) {
            let pivots = &pivots[columns.clone()];
            for band in whole_rows.chunks(BAND_ROWS * row_len) {
                let band = Band { values: &band[columns.start..], row_len, pivots };
                let tail_start = band.accumulate::<S, 4>(simd, 0, &mut sums);
                band.accumulate::<S, 1>(simd, tail_start, &mut sums);
            }
            let [sums, squares] = &mut sums;
            for ((total, sum), square) in totals[columns].iter_mut().zip(sums).zip(squares) {
                total[0] += f64::from(std::mem::take(sum));
                total[1] += f64::from(std::mem::take(square));
            }
        }
        for ((total, &value), &pivot) in totals.iter_mut().zip(last_row).zip(pivots) {
            let difference = f64::from(value - pivot);
            *total = [total[0] + difference, total[1] + difference * difference];
        }
    }
}

/// Some columns of a few whole rows.
#[derive(Clone, Copy)]
struct Band<'a> {
    /// The elements from the first row's first column to the end of the last row.
    values: &'a [f32],
    row_len: usize,
    /// The pivot of each column.
    pivots: &'a [f32],
}

impl Band<'_> {
    /// Adds the columns from `column` on to `sums`, `N` vectors at a time. Returns the first column
    /// that is left: if `N` is 1, the last vector may be partial and none is left.
    #[inline(always)]
    fn accumulate<S: Simd, const N: usize>(
        self,
        simd: S,
        mut column: usize,
        totals: &mut ColumnSums,
    ) -> usize {
        let column_count = self.pivots.len();
        while column + if N == 1 { 1 } else { N * S::LANES } <= column_count {
            let len = if N == 1 { S::LANES.min(column_count - column) } else { N * S::LANES };
            let pivots = &self.pivots[column..][..len];
            let pivots = vector_array!(simd, |i| simd.read(&pivots[i * S::LANES..]));
            let (mut sums, mut squares) = ([simd.zero(); N], [simd.zero(); N]);
            let mut first = column;
            while let Some(row) = self.values.get(first..first + len) {
                let x =
                    vector_array!(simd, |i| simd.sub(simd.read(&row[i * S::LANES..]), pivots[i]));
                sums = vector_array!(simd, |i| simd.add(sums[i], x[i]));
                squares = vector_array!(simd, |i| simd.mul_add(x[i], x[i], squares[i]));
                first += self.row_len;
            }
            for (totals, vectors) in totals.iter_mut().zip([sums, squares]) {
                let totals = &mut totals[column..][..N * S::LANES];
                for (totals, vector) in totals.chunks_exact_mut(S::LANES).zip(vectors) {
                    simd.write(totals, simd.add(simd.read(totals), vector));
                }
            }
            column += N * S::LANES;
        }
        column
    }
}
