//! The softmax and log-softmax of contiguous rows.

use crate::memory::CACHE_LINE_BYTES;
use tilework_simd::{Backend, Simd, math, prefetch, vector_array, with_simd};

/// The number of exponentials that are summed in f32 before the sum is added to an f64 total.
const SUM_BLOCK_LEN: usize = 1024;
/// The number of independent vectors in the inner loops, which hides their latency.
const UNROLL: usize = 4;
/// The most short rows that are processed together.
const MAX_INTERLEAVED_ROWS: usize = 8;
/// The cost of all three passes over one vector.
const CYCLES_PER_VECTOR: f64 = 12.0;
/// The cost of a row's partial vector and its horizontal reductions.
const CYCLES_PER_ROW: f64 = 24.0;
/// The lowest argument of [`math::split_exp`]. Its exponential is flushed to 0.
const MIN_EXPONENT: f32 = -88.0;

/// The cycles that [`SoftmaxRows::run`] takes.
#[inline]
pub fn estimate_cycles(backend: Backend, row_count: usize, row_len: usize) -> f64 {
    let vectors_per_row = row_len as f64 / backend.lanes() as f64;
    row_count as f64 * (CYCLES_PER_VECTOR * vectors_per_row + CYCLES_PER_ROW)
}

/// Adjacent rows, and the address of their results.
#[derive(Clone, Copy, Debug)]
pub struct SoftmaxRows {
    /// The first input element.
    pub source: *const f32,
    /// The first output element.
    pub target: *mut f32,
    /// The number of rows.
    pub row_count: usize,
    /// The number of elements in a row.
    pub row_len: usize,
    /// Whether the results are the logarithms of the probabilities.
    pub is_log: bool,
}

impl SoftmaxRows {
    /// Computes the rows on the calling thread.
    ///
    /// # Safety
    /// - `row_count * row_len` elements are readable at `source`, and writable at `target`.
    /// - The two ranges are identical or disjoint.
    pub unsafe fn run(self, backend: Backend) {
        let Some(rows_per_block) = SUM_BLOCK_LEN.checked_div(self.row_len) else { return };
        let interleaved_rows = rows_per_block.clamp(1, MAX_INTERLEAVED_ROWS);
        with_simd!(backend, |simd| for first in (0..self.row_count).step_by(interleaved_rows) {
            let rows = Self {
                source: self.source.wrapping_add(first * self.row_len),
                target: self.target.wrapping_add(first * self.row_len),
                row_count: interleaved_rows.min(self.row_count - first),
                ..self
            };
            // SAFETY: `rows` is at most `MAX_INTERLEAVED_ROWS` of this value's rows.
            unsafe {
                match self.is_log {
                    true => rows.run_interleaved::<_, true>(simd),
                    false => rows.run_interleaved::<_, false>(simd),
                }
            }
        })
    }

    /// Runs one pass at a time over all rows.
    ///
    /// A short row alone is one long dependency chain, and its loads would stall on the partial store
    /// that ends the previous row. So each row's partial last vector, its *tail*, stays in `tails`
    /// until the end.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and there are at most [`MAX_INTERLEAVED_ROWS`] rows.
    #[inline(always)]
    unsafe fn run_interleaved<S: Simd, const IS_LOG: bool>(self, simd: S) {
        let Self { source, target, row_count, row_len, .. } = self;
        let (body_len, tail_len) = (row_len / S::LANES * S::LANES, row_len % S::LANES);
        let mut tails = [simd.zero(); MAX_INTERLEAVED_ROWS];
        let [mut maxima, mut sums] = [[0.0; MAX_INTERLEAVED_ROWS]; 2];
        for i in 0..row_count {
            // SAFETY: this is row `i`, and nothing is written while the slice lives.
            let row = unsafe { std::slice::from_raw_parts(source.add(i * row_len), row_len) };
            let (body, tail) = row.split_at(body_len);
            // The lanes past the row's end hold −∞, which changes neither the maximum nor the sum.
            tails[i] = simd.select_first(tail_len, simd.read(tail), simd.splat(f32::NEG_INFINITY));
            maxima[i] = find_maximum(simd, body, tails[i]);
        }
        for i in 0..row_count {
            let maximum = simd.splat(maxima[i]);
            let [tail] = exp_of_difference(simd, [tails[i]], [maximum]);
            let (mut sum, mut total) = (tail, 0.0);
            for first in (0..body_len).step_by(SUM_BLOCK_LEN) {
                if first > 0 {
                    (sum, total) = (simd.zero(), total + f64::from(simd.reduce_sum(sum)));
                }
                let run = ExpRun {
                    source: source.wrapping_add(i * row_len + first),
                    target: (!IS_LOG).then_some(target.wrapping_add(i * row_len + first)),
                    len: SUM_BLOCK_LEN.min(body_len - first),
                    prefetch_offset: Some(row_count * row_len),
                };
                // SAFETY: the run is whole vectors of row `i`.
                sum = unsafe { run.accumulate(simd, maximum, sum) };
            }
            sums[i] = (total + f64::from(simd.reduce_sum(sum))) as f32;
            if !IS_LOG {
                tails[i] = tail;
            }
        }
        // The logarithms or the reciprocals of the sums.
        let mut normalizers = sums;
        for normalizers in normalizers.chunks_mut(S::LANES) {
            let sums = simd.read(normalizers);
            let result =
                if IS_LOG { math::ln(simd, [sums])[0] } else { simd.div(simd.splat(1.0), sums) };
            simd.write(normalizers, result);
        }
        let unnormalized = if IS_LOG { source } else { target.cast_const() };
        for i in 0..row_count {
            for vector in 0..body_len / S::LANES {
                let offset = i * row_len + vector * S::LANES;
                // SAFETY: the vector is in row `i`, whose exponentials have been stored unless `IS_LOG`.
                unsafe {
                    let x = simd.load(unnormalized.add(offset));
                    let y = normalize::<S, IS_LOG>(simd, x, maxima[i], normalizers[i]);
                    simd.store(target.add(offset), y);
                }
            }
        }
        for i in 0..row_count {
            let y = normalize::<S, IS_LOG>(simd, tails[i], maxima[i], normalizers[i]);
            // SAFETY: these are the last elements of row `i`.
            unsafe { simd.store_partial(target.add(i * row_len + body_len), tail_len, y) };
        }
    }
}

/// The result for `x`, which is an input if `IS_LOG`, and otherwise its exponential.
#[inline(always)]
fn normalize<S: Simd, const IS_LOG: bool>(
    simd: S,
    x: S::Vector,
    maximum: f32,
    normalizer: f32,
) -> S::Vector {
    match IS_LOG {
        true => simd.sub(simd.sub(x, simd.splat(maximum)), simd.splat(normalizer)),
        false => simd.mul(x, simd.splat(normalizer)),
    }
}

/// The maximum of `body`, which is whole vectors, and of the lanes of `tail`. It may ignore a NaN.
#[inline(always)]
pub fn find_maximum<S: Simd>(simd: S, body: &[f32], tail: S::Vector) -> f32 {
    let (mut groups, mut maximum) = (body.chunks_exact(UNROLL * S::LANES), tail);
    for group in &mut groups {
        let mut group_maximum = simd.read(group);
        for vector in group[S::LANES..].chunks_exact(S::LANES) {
            group_maximum = simd.max(group_maximum, simd.read(vector));
        }
        maximum = simd.max(maximum, group_maximum);
    }
    for vector in groups.remainder().chunks_exact(S::LANES) {
        maximum = simd.max(maximum, simd.read(vector));
    }
    for level in 0..S::LANES.ilog2() {
        maximum = simd.max(maximum, simd.swap_lanes(maximum, 1 << level));
    }
    simd.first_lane(maximum)
}

/// exp(`x` − `maxima`), where no difference is positive.
#[inline(always)]
pub fn exp_of_difference<S: Simd, const N: usize>(
    simd: S,
    x: [S::Vector; N],
    maxima: [S::Vector; N],
) -> [S::Vector; N] {
    let exponents =
        vector_array!(simd, |i| simd.max(simd.splat(MIN_EXPONENT), simd.sub(x[i], maxima[i])));
    let math::ExpParts { scale, fraction } = math::split_exp(simd, exponents);
    vector_array!(simd, |i| simd.mul_add(scale[i], fraction[i], scale[i]))
}

/// Whole vectors whose exponentials are summed.
#[derive(Clone, Copy, Debug)]
pub struct ExpRun {
    /// The first element.
    pub source: *const f32,
    /// Where to store the exponentials, if anywhere.
    pub target: Option<*mut f32>,
    /// The number of elements.
    pub len: usize,
    /// The distance in elements from this run to the one to prefetch.
    pub prefetch_offset: Option<usize>,
}

impl ExpRun {
    /// Adds exp(x − `maximum`) for each element x to the lanes of `sum`.
    ///
    /// # Safety
    /// - `len` elements are readable at `source`, and writable at `target`.
    /// - The two ranges are identical or disjoint.
    #[inline(always)]
    pub unsafe fn accumulate<S: Simd>(
        self,
        simd: S,
        maximum: S::Vector,
        mut sum: S::Vector,
    ) -> S::Vector {
        debug_assert!(self.len.is_multiple_of(S::LANES));
        let mut index = 0;
        // SAFETY: the loop conditions keep the vectors below `len`.
        unsafe {
            while index + UNROLL * S::LANES <= self.len {
                sum = simd.add(sum, self.sum_vectors::<S, UNROLL>(simd, index, maximum));
                index += UNROLL * S::LANES;
            }
            while index + S::LANES <= self.len {
                sum = simd.add(sum, self.sum_vectors::<S, 1>(simd, index, maximum));
                index += S::LANES;
            }
        }
        sum
    }

    /// # Safety
    /// As for [`accumulate`](Self::accumulate), and `N` vectors from `index` on are below `len`.
    #[inline(always)]
    unsafe fn sum_vectors<S: Simd, const N: usize>(
        self,
        simd: S,
        index: usize,
        maximum: S::Vector,
    ) -> S::Vector {
        if let Some(offset) = self.prefetch_offset {
            for byte in (0..N * size_of::<S::Vector>()).step_by(CACHE_LINE_BYTES) {
                prefetch(self.source.wrapping_add(index + offset).wrapping_byte_add(byte));
            }
        }
        // SAFETY: the `N` vectors are inside the run.
        let x =
            unsafe { vector_array!(simd, |i| simd.load(self.source.add(index + i * S::LANES))) };
        let exponentials = exp_of_difference(simd, x, [maximum; N]);
        let mut sum = exponentials[0];
        for (i, &exponential) in exponentials.iter().enumerate() {
            if i > 0 {
                sum = simd.add(sum, exponential);
            }
            if let Some(target) = self.target {
                // SAFETY: the `N` vectors are inside the run.
                unsafe { simd.store(target.add(index + i * S::LANES), exponential) };
            }
        }
        sum
    }
}
