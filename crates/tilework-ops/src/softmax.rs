//! Softmax and log-softmax on any axis.

use crate::operator::{Operator, define_forward_methods, define_setters};
use crate::shape::TensorShape;
use crate::tasks::{LINE_ELEMENTS, fork_on_ranges, run_on_ranges, select_thread_count};
use crate::tensor::RawTensor;
use tilework_core::memory::WorkspaceSize;
use tilework_core::parallel::RangePartitioner;
use tilework_core::softmax::{SoftmaxRows, estimate_cycles, exp_of_difference};
use tilework_core::{RawMat, Result};
use tilework_simd::{Backend, Isa, Simd, math, prefetch, vector_array, with_simd};

/// The most columns that are normalised together.
const MAX_STRIP_COLUMNS: usize = 512;
/// The fewest columns that amortise the start of a row and use whole cache lines.
const MIN_STRIP_COLUMNS: usize = 128;
/// The preferred size of a strip, which then stays in L1 between its three passes.
const STRIP_ELEMENTS: usize = 6 << 10;
/// The largest strip that is copied to scratch, where its rows cannot map to the same cache sets.
const MAX_COPIED_ELEMENTS: usize = 32 << 10;
/// The number of rows whose exponentials are summed in f32 before the sums are added to f64 totals.
const SUM_BLOCK_ROWS: usize = 64;

/// The softmax, or its logarithm, along one axis.
///
/// As in PyTorch, −∞ gets probability 0, and values with a NaN, a +∞ or nothing but −∞ among them
/// become NaN.
#[derive(Clone, Debug)]
pub struct Softmax {
    backend: Backend,
    axis: isize,
    is_log: bool,
}

/// The settings of a [`Softmax`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SoftmaxBuilder {
    axis: isize,
    log: bool,
    isa: Isa,
}

impl Softmax {
    /// Starts a softmax along `axis`, which counts from the end if it is negative.
    pub fn builder(axis: isize) -> SoftmaxBuilder {
        SoftmaxBuilder { axis, log: false, isa: Isa::best() }
    }
}

impl SoftmaxBuilder {
    define_setters! {
        /// Selects log-softmax, which is finite even where the probability underflows.
        log: bool,
    }

    /// Validates the settings.
    pub fn build(self) -> Result<Softmax> {
        Ok(Softmax { backend: Backend::new(self.isa)?, axis: self.axis, is_log: self.log })
    }
}

impl Operator for Softmax {
    type Element = f32;

    fn infer_shape(&self, input: &TensorShape) -> Result<TensorShape> {
        input.resolve_axis("axis", self.axis).map(|_| *input)
    }

    unsafe fn run(&self, input: RawTensor<'_>, output: RawTensor<'_>) -> Result<()> {
        let axis = input.shape.resolve_axis("axis", self.axis)?;
        // SAFETY: both tensors have one non-empty shape, and are identical or disjoint.
        unsafe {
            match input.shape.stride(axis) {
                1 => self.run_on_rows(input, output, input.shape[axis]),
                column_count => {
                    self.run_on_columns(input, output, input.shape[axis], column_count)?
                }
            }
        }
        Ok(())
    }
}

define_forward_methods!(Softmax, in_place);

impl Softmax {
    /// # Safety
    /// As for [`Operator::run`], and the tensors consist of rows of `row_len`.
    unsafe fn run_on_rows(&self, input: RawTensor<'_>, output: RawTensor<'_>, row_len: usize) {
        let Self { backend, is_log, .. } = *self;
        let len = input.shape.element_count();
        let thread_count =
            select_thread_count(estimate_cycles(backend, len / row_len, row_len), 2 * len);
        fork_on_ranges(RangePartitioner::new(0..len / row_len, 1), thread_count, |rows| {
            let [source, target] =
                [input, output].map(|tensor| tensor.start.at(rows.start * row_len));
            // SAFETY: these rows of both tensors belong to this task.
            unsafe {
                SoftmaxRows { source, target, row_count: rows.len(), row_len, is_log }.run(backend)
            }
        });
    }

    /// # Safety
    /// As for [`Operator::run`], and the tensors consist of matrices of `row_count` × `column_count`.
    unsafe fn run_on_columns(
        &self,
        input: RawTensor<'_>,
        output: RawTensor<'_>,
        row_count: usize,
        column_count: usize,
    ) -> Result<()> {
        let Self { backend, is_log, .. } = *self;
        let len = input.shape.element_count();
        let max_width = (STRIP_ELEMENTS / row_count).clamp(MIN_STRIP_COLUMNS, MAX_STRIP_COLUMNS);
        let thread_count = select_thread_count(estimate_cycles(backend, 1, len), 2 * len);
        let lines_per_row = column_count.div_ceil(LINE_ELEMENTS);
        let lines = 0..len / (row_count * column_count) * lines_per_row;
        let strip_len = row_count.saturating_mul(max_width.min(column_count));
        let copy_len = if strip_len <= MAX_COPIED_ELEMENTS { strip_len } else { 0 };
        let (lines, workspace_size) =
            (RangePartitioner::new(lines, 1), WorkspaceSize::of::<f32>(copy_len));
        run_on_ranges(lines, thread_count, workspace_size, |mut lines, mut workspace| {
            let copy = workspace.take::<f32>(copy_len).as_mut_ptr();
            while !lines.is_empty() {
                let (matrix, first_line) =
                    (lines.start / lines_per_row, lines.start % lines_per_row);
                let line_count =
                    lines.len().min(lines_per_row - first_line).min(max_width / LINE_ELEMENTS);
                let first_column = first_line * LINE_ELEMENTS;
                let width = (line_count * LINE_ELEMENTS).min(column_count - first_column);
                let offset = matrix * row_count * column_count + first_column;
                let [source, target] = [input, output].map(|tensor| {
                    RawMat::row_major(tensor.start.at(offset), row_count, width, column_count)
                });
                let staged = if copy_len > 0 {
                    RawMat::row_major(copy, row_count, width, width)
                } else {
                    target
                };
                let strip = Strip { source, staged, target, is_log };
                // SAFETY: the strip is columns of one matrix that no other task has.
                with_simd!(backend, |simd| unsafe { strip.normalize(simd) });
                lines.start += line_count;
            }
        })
    }
}

/// At most [`MAX_STRIP_COLUMNS`] columns, each of which is normalised on its own.
#[derive(Clone, Copy)]
struct Strip {
    source: RawMat,
    /// The values between the passes: scratch, or the target.
    staged: RawMat,
    target: RawMat,
    is_log: bool,
}

type StripRow = [f32; MAX_STRIP_COLUMNS];

impl Strip {
    /// # Safety
    /// `source` is readable, and `staged` and `target` are writable. They have one shape, and any two
    /// are identical or disjoint.
    #[inline(always)]
    unsafe fn normalize<S: Simd>(self, simd: S) {
        let Self { source, staged, target, is_log } = self;
        let RawMat { row_count, column_count, .. } = source;
        let padded_count = column_count.next_multiple_of(S::LANES);
        let mut maxima: StripRow = [f32::NEG_INFINITY; _];
        for row in 0..row_count {
            for (i, maxima) in maxima[..padded_count].chunks_exact_mut(S::LANES).enumerate() {
                let column = i * S::LANES;
                // SAFETY: the lanes are columns of the strip.
                unsafe {
                    let x = simd.load_up_to(source.at(row, column), column_count - column);
                    simd.store_up_to(staged.at(row, column), column_count - column, x);
                    simd.write(maxima, simd.max(simd.read(maxima), x));
                }
            }
        }
        let mut sums: StripRow = [0.0; _];
        let mut totals = None;
        for row in 0..row_count {
            if row > 0 && row.is_multiple_of(SUM_BLOCK_ROWS) {
                let totals = totals.get_or_insert([0.0; MAX_STRIP_COLUMNS]);
                for (total, sum) in totals.iter_mut().zip(&mut sums[..padded_count]) {
                    *total += f64::from(std::mem::take(sum));
                }
            }
            // SAFETY: `row` is a row of the strip.
            unsafe {
                let tail_start = self.sum_exponentials::<S, 4>(simd, row, 0, &maxima, &mut sums);
                self.sum_exponentials::<S, 1>(simd, row, tail_start, &maxima, &mut sums);
            }
        }
        for (sum, total) in sums[..padded_count].iter_mut().zip(totals.iter().flatten()) {
            *sum = (f64::from(*sum) + total) as f32;
        }
        // The sums become their logarithms or reciprocals.
        let normalizers = &mut sums[..padded_count];
        for normalizers in normalizers.chunks_exact_mut(S::LANES) {
            let sums = simd.read(normalizers);
            let result =
                if is_log { math::ln(simd, [sums])[0] } else { simd.div(simd.splat(1.0), sums) };
            simd.write(normalizers, result);
        }
        for row in 0..row_count {
            let vectors = normalizers.chunks_exact(S::LANES).zip(maxima.chunks_exact(S::LANES));
            for (i, (normalizers, maxima)) in vectors.enumerate() {
                let (column, lane_count) = (i * S::LANES, column_count - i * S::LANES);
                // SAFETY: the lanes are columns of the strip, which the first pass has staged.
                unsafe {
                    let x = simd.load_up_to(staged.at(row, column), lane_count);
                    let y = match is_log {
                        true => simd.sub(simd.sub(x, simd.read(maxima)), simd.read(normalizers)),
                        false => simd.mul(x, simd.read(normalizers)),
                    };
                    simd.store_up_to(target.at(row, column), lane_count, y);
                }
            }
        }
    }

    /// Adds the exponentials of `row` to `sums`, and stages them unless `is_log`. It starts at
    /// `column`, takes `N` vectors at a time, and returns the first column that is left: if `N` is 1,
    /// the last vector may be partial and none is left.
    ///
    /// # Safety
    /// As for [`normalize`](Self::normalize), and `row` is a row of the strip.
    #[inline(always)]
    unsafe fn sum_exponentials<S: Simd, const N: usize>(
        self,
        simd: S,
        row: usize,
        mut column: usize,
        maxima: &StripRow,
        sums: &mut StripRow,
    ) -> usize {
        let column_count = self.source.column_count;
        while column + if N == 1 { 1 } else { N * S::LANES } <= column_count {
            let lane_count = if N == 1 { column_count - column } else { S::LANES };
            let maxima = &maxima[column..][..N * S::LANES];
            let maxima = vector_array!(simd, |i| simd.read(&maxima[i * S::LANES..]));
            let x = vector_array!(simd, |i| {
                // SAFETY: the loop condition keeps these lanes inside the strip.
                unsafe { simd.load_up_to(self.staged.at(row, column + i * S::LANES), lane_count) }
            });
            for line in 0..N * S::LANES / LINE_ELEMENTS {
                prefetch(self.source.at(row, column_count + column + line * LINE_ELEMENTS));
                prefetch(self.target.at(row, column + line * LINE_ELEMENTS));
            }
            let exponentials = exp_of_difference(simd, x, maxima);
            for (i, sums) in sums[column..][..N * S::LANES].chunks_exact_mut(S::LANES).enumerate() {
                simd.write(sums, simd.add(simd.read(sums), exponentials[i]));
                if !self.is_log {
                    let target = self.staged.at(row, column + i * S::LANES);
                    // SAFETY: the loop condition keeps these lanes inside the strip.
                    unsafe { simd.store_up_to(target, lane_count, exponentials[i]) };
                }
            }
            column += N * S::LANES;
        }
        column
    }
}
