//! Reducing a range of terms for a tile of outputs.

use super::reducers::{Maximum, Minimum, Product, Reducer, Sum, SumOfSquares, merge_four_vectors};
use crate::axes::StridedAxes;
use crate::tasks::split_into_blocks;
use crate::tensor::SharedPointer;
use std::ops::Range;
use tilework_simd::{Backend, Simd, vector_array, with_simd};

/// The most outputs of a tile.
pub(super) const MAX_TILE_LEN: usize = 2048;
/// The number of rows that are read concurrently, which amortises loading and storing the results.
const BAND_ROWS: usize = 4;
/// The number of terms that an accumulator takes before it is merged into the next level's, which
/// bounds the growth of rounding errors.
const TERMS_PER_ACCUMULATOR: usize = 64;
/// The number of independent accumulators, which hides their latency.
const UNROLL: usize = 4;
/// The longest run for which four outputs share their loop and their horizontal reduction.
const MAX_SHORT_RUN_ELEMENTS: usize = 256;

/// What a [`Reduce`](crate::Reduce) computes. All of them propagate NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum, which is 0 for no values.
    Sum,
    /// The mean, which is NaN for no values.
    Mean,
    /// The maximum, which is −∞ for no values.
    Max,
    /// The minimum, which is +∞ for no values.
    Min,
    /// The product, which is 1 for no values.
    Product,
    /// The square root of the sum of squares, which is 0 for no values.
    L2,
}

/// The input of a reduction. Term `t` of output `o` is at the sum of their offsets. No axis is empty.
pub(super) struct ReductionInput {
    pub backend: Backend,
    pub start: SharedPointer,
    pub output_axes: StridedAxes,
    pub term_axes: StridedAxes,
}

/// The functions of one [`Reducer`], so that the driver is compiled once.
#[derive(Clone, Copy)]
pub(super) struct ReductionKernel {
    /// The result for no terms.
    pub identity: f32,
    /// [`ReductionInput::reduce_tile`].
    pub reduce_tile: unsafe fn(&ReductionInput, usize, Range<usize>, &mut [f32], &mut [f32]),
    /// Merges the second slice of partial results into the first.
    pub merge: fn(Backend, &mut [f32], &[f32]),
}

impl ReductionKernel {
    pub fn new(reduction: Reduction) -> Self {
        match reduction {
            Reduction::Sum | Reduction::Mean => Self::of::<Sum>(),
            Reduction::Max => Self::of::<Maximum>(),
            Reduction::Min => Self::of::<Minimum>(),
            Reduction::Product => Self::of::<Product>(),
            Reduction::L2 => Self::of::<SumOfSquares>(),
        }
    }

    fn of<R: Reducer>() -> Self {
        let (reduce_tile, merge) = (ReductionInput::reduce_tile::<R>, merge_results::<R>);
        Self { identity: R::IDENTITY, reduce_tile, merge }
    }
}

fn merge_results<R: Reducer>(backend: Backend, results: &mut [f32], others: &[f32]) {
    let pairs = results.chunks_mut(backend.lanes()).zip(others.chunks(backend.lanes()));
    with_simd!(backend, |simd| for (results, others) in pairs {
        simd.write(results, R::merge(simd, simd.read(others), simd.read(results)));
    })
}

impl ReductionInput {
    /// Whether consecutive terms are adjacent in memory. Otherwise consecutive outputs' terms are.
    #[inline]
    pub fn has_contiguous_terms(&self) -> bool {
        self.term_axes.as_slice().last().is_some_and(|axis| axis.stride == 1)
    }

    /// Sets `results` to the reductions of `terms`, for the outputs from `first_output` on.
    ///
    /// # Safety
    /// - Those terms of those outputs exist and are readable, and `terms` is not empty.
    /// - Unless the terms are contiguous, the outputs differ only on their innermost axis, and
    ///   `scratch` is at least as long as `results`.
    unsafe fn reduce_tile<R: Reducer>(
        &self,
        first_output: usize,
        terms: Range<usize>,
        results: &mut [f32],
        scratch: &mut [f32],
    ) {
        let mut output_offsets = self.output_axes.list_offsets(first_output);
        let is_one_run = self.term_axes.as_slice().len() == 1;
        if self.has_contiguous_terms() && is_one_run && terms.len() <= MAX_SHORT_RUN_ELEMENTS {
            return with_simd!(self.backend, |simd| for results in results.chunks_mut(4) {
                // Missing outputs repeat the first, so each result has the same order of operations.
                let mut runs =
                    [self.start.at(output_offsets.take_next() + terms.start).cast_const(); 4];
                for run in &mut runs[1..results.len()] {
                    *run = self.start.at(output_offsets.take_next() + terms.start);
                }
                // SAFETY: each run is the `terms` of an output.
                simd.write(results, unsafe { reduce_four_runs::<_, R>(simd, runs, terms.len()) });
            });
        }
        if self.has_contiguous_terms() {
            // SAFETY: each result has its own output, whose `terms` are readable.
            return with_simd!(self.backend, |simd| unsafe {
                for result in results {
                    let start = self.start.at(output_offsets.take_next());
                    let mut total = if is_one_run {
                        let values =
                            std::slice::from_raw_parts(start.add(terms.start), terms.len());
                        reduce_run::<_, R>(simd, values)
                    } else {
                        self.reduce_runs::<_, R>(simd, start, terms.clone())
                    };
                    total = merge_lanes::<_, R>(simd, total);
                    *result = simd.first_lane(total);
                }
            });
        }
        let start = self.start.at(output_offsets.take_next());
        for (index, block) in
            split_into_blocks(terms, TERMS_PER_ACCUMULATOR * BAND_ROWS).enumerate()
        {
            let sums = if index == 0 { &mut *results } else { &mut scratch[..results.len()] };
            // SAFETY: the outputs are adjacent in the input, and the block is part of `terms`.
            with_simd!(self.backend, |simd| unsafe {
                self.reduce_rows::<_, R>(simd, start, block, sums)
            });
            if index > 0 {
                merge_results::<R>(self.backend, results, scratch);
            }
        }
    }

    /// The lane-wise reduction of `terms`, which are several runs.
    ///
    /// # Safety
    /// The offsets of `terms` are readable from `start`.
    #[inline(always)]
    unsafe fn reduce_runs<S: Simd, R: Reducer>(
        &self,
        simd: S,
        start: *const f32,
        terms: Range<usize>,
    ) -> S::Vector {
        let identity = simd.splat(R::IDENTITY);
        let (mut total, mut subtotal) = (identity, identity);
        for (index, run) in self.term_axes.split_into_runs(terms).enumerate() {
            if index.is_multiple_of(TERMS_PER_ACCUMULATOR) {
                (total, subtotal) = (R::merge(simd, total, subtotal), identity);
            }
            // SAFETY: the run is contiguous, and is part of `terms`.
            let values =
                unsafe { std::slice::from_raw_parts(start.add(run.first_offset), run.len) };
            subtotal = R::merge(simd, subtotal, reduce_run::<S, R>(simd, values));
        }
        R::merge(simd, total, subtotal)
    }

    /// Sets each of `results` to the reduction of its column, over the rows `terms`.
    ///
    /// A band takes one row from each quarter of `terms`. Each quarter is then one long stream for the
    /// hardware prefetcher, however short the rows are.
    ///
    /// # Safety
    /// `results.len()` elements are readable from `start` plus the offset of each term.
    #[inline(always)]
    unsafe fn reduce_rows<S: Simd, R: Reducer>(
        &self,
        simd: S,
        start: *const f32,
        terms: Range<usize>,
        results: &mut [f32],
    ) {
        let band_count = terms.len() / BAND_ROWS;
        let mut streams: [_; BAND_ROWS] = std::array::from_fn(|index| {
            self.term_axes.list_offsets(terms.start + index * band_count)
        });
        // SAFETY: each row is that of a term. The last stream continues with the terms that no band has.
        unsafe {
            for band in 0..band_count {
                let mut rows = [start; BAND_ROWS];
                for (row, offsets) in rows.iter_mut().zip(&mut streams) {
                    *row = start.add(offsets.take_next());
                }
                let tail_start = reduce_band::<S, R, UNROLL>(simd, &rows, 0, band == 0, results);
                reduce_band::<S, R, 1>(simd, &rows, tail_start, band == 0, results);
            }
            for term in band_count * BAND_ROWS..terms.len() {
                let rows = [start.add(streams[BAND_ROWS - 1].take_next())];
                let tail_start = reduce_band::<S, R, UNROLL>(simd, &rows, 0, term == 0, results);
                reduce_band::<S, R, 1>(simd, &rows, tail_start, term == 0, results);
            }
        }
    }
}

/// The reduction of the lanes of `vector`, in every lane.
#[inline(always)]
fn merge_lanes<S: Simd, R: Reducer>(simd: S, mut vector: S::Vector) -> S::Vector {
    for level in (0..S::LANES.ilog2()).rev() {
        vector = R::merge(simd, vector, simd.swap_lanes(vector, 1 << level));
    }
    vector
}

/// A vector whose lane `i` is the reduction of run `i`, for `i` below 4.
///
/// # Safety
/// `len` elements are readable in each run.
#[inline(always)]
unsafe fn reduce_four_runs<S: Simd, R: Reducer>(
    simd: S,
    runs: [*const f32; 4],
    len: usize,
) -> S::Vector {
    const N: usize = 4;
    let identity = simd.splat(R::IDENTITY);
    let (mut sums, mut index) = ([identity; N], 0);
    // SAFETY: the conditions keep the lanes below `len`.
    unsafe {
        while index + S::LANES <= len {
            sums = vector_array!(simd, |i| R::accumulate(
                simd,
                sums[i],
                simd.load(runs[i].add(index))
            ));
            index += S::LANES;
        }
        if index < len {
            sums = vector_array!(simd, |i| {
                let x = simd.load_partial(runs[i].add(index), len - index);
                R::accumulate(simd, sums[i], simd.select_first(len - index, x, identity))
            });
        }
    }
    merge_four_vectors::<S, R>(simd, sums)
}

/// The lane-wise reduction of `values`.
#[inline(always)]
fn reduce_run<S: Simd, R: Reducer>(simd: S, values: &[f32]) -> S::Vector {
    const N: usize = UNROLL;
    let identity = simd.splat(R::IDENTITY);
    let (body, tail) = values.split_at(values.len() / (N * S::LANES) * (N * S::LANES));
    let mut total = identity;
    let mut vectors = tail.chunks_exact(S::LANES);
    for vector in &mut vectors {
        total = R::accumulate(simd, total, simd.read(vector));
    }
    if let partial @ [_, ..] = vectors.remainder() {
        let x = simd.select_first(partial.len(), simd.read(partial), identity);
        total = R::accumulate(simd, total, x);
    }
    for block in body.chunks(TERMS_PER_ACCUMULATOR * N * S::LANES) {
        let mut sums = [identity; N];
        for group in block.chunks_exact(N * S::LANES) {
            sums = vector_array!(simd, |i| {
                R::accumulate(simd, sums[i], simd.read(&group[i * S::LANES..]))
            });
        }
        let (low, high) = (R::merge(simd, sums[0], sums[1]), R::merge(simd, sums[2], sums[3]));
        total = R::merge(simd, total, R::merge(simd, low, high));
    }
    total
}

/// Merges the columns of at least one row into `results`, or sets them if `is_first`. It starts at `column`,
/// takes `N` vectors at a time, and returns the first column that is left: if `N` is 1, the last
/// vector may be partial and none is left.
///
/// # Safety
/// `results.len()` elements are readable in each row.
#[inline(always)]
unsafe fn reduce_band<S: Simd, R: Reducer, const N: usize>(
    simd: S,
    rows: &[*const f32],
    mut column: usize,
    is_first: bool,
    results: &mut [f32],
) -> usize {
    while column + if N == 1 { 1 } else { N * S::LANES } <= results.len() {
        let lane_count = if N == 1 { results.len() - column } else { S::LANES };
        let mut sums = [simd.zero(); N];
        // SAFETY: the loop condition keeps these lanes below `results.len()`.
        unsafe {
            for (index, row) in rows.iter().enumerate() {
                sums = vector_array!(simd, |i| {
                    let x = simd.load_up_to(row.add(column + i * S::LANES), lane_count);
                    if index == 0 { R::start(simd, x) } else { R::accumulate(simd, sums[i], x) }
                });
            }
            for (i, mut sum) in sums.into_iter().enumerate() {
                let target = results.as_mut_ptr().add(column + i * S::LANES);
                if !is_first {
                    // In the other order, LLVM turns a maximum's blend into a slow masked store.
                    sum = R::merge(simd, sum, simd.load_up_to(target, lane_count));
                }
                simd.store_up_to(target, lane_count, sum);
            }
        }
        column += N * S::LANES;
    }
    column
}
