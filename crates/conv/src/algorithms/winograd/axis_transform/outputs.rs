//! Multiplication by Aᵀ.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use super::{StridedPtr, TransformBatch};
use crate::algorithms::winograd::arithmetic::{Arithmetic, Float, Sums};
use crate::algorithms::winograd::exactness::ExactDivisor;
use crate::algorithms::winograd::points::Points;
use crate::filter::FilterShape;
use std::array::from_fn;
use tilework_core::epilogue::{FusedEpilogue, TilePosition};
use tilework_simd::{Simd, with_simd};

/// Where the output transform stores.
#[derive(Clone, Copy)]
pub enum OutputTarget<'a> {
    /// Whole vectors.
    Scratch(StridedPtr),
    Epilogue(OutputRows<'a>),
}

/// Rows of an epilogue. Output `i` of sequence `j` is row `i · output_step + j · sequence_step`.
#[derive(Clone, Copy)]
pub struct OutputRows<'a> {
    pub epilogue: &'a FusedEpilogue,
    pub output_step: usize,
    pub sequence_step: usize,
    /// What integer results are a multiple of.
    pub divisor: ExactDivisor,
    /// Whether these are only the first outputs of a longer tile.
    pub is_truncated: bool,
    /// Empty, or a mask for each sequence. If bit `i` is set, the sum of output `i` is 0.
    pub empty_outputs: &'a [u8],
}

impl TransformBatch {
    /// Multiplies each sequence of `point_count` by the Aᵀ that has `output_count` rows.
    ///
    /// # Safety
    /// The points are readable up to a whole vector of channels. The target's elements are writable,
    /// and readable in any bias and addend.
    pub unsafe fn transform_outputs(
        &self,
        shape: &FilterShape,
        [point_count, output_count]: [usize; 2],
        target: &OutputTarget<'_>,
    ) {
        let general_start = match target {
            OutputTarget::Scratch(_) => self.channel_count,
            OutputTarget::Epilogue(rows) if !rows.empty_outputs.is_empty() => 0,
            OutputTarget::Epilogue(_) => self.channel_count & !(shape.backend.lanes() - 1),
        };
        if general_start > 0 {
            let batch = &Self { channel_count: general_start, ..*self };
            // SAFETY: the instance has `point_count` points and `output_count` outputs.
            unsafe {
                dispatch_sizes!(shape, Sums, [point_count, output_count], transform_whole_vectors(batch, target),
                    [1 1]
                    [2 1]
                    [3 1] [3 2]
                    [4 1] [4 2] [4 3]
                    [5 1] [5 2] [5 3] [5 4]
                    [6 1] [6 2] [6 3] [6 4] [6 5],
                    [7 1] [7 2] [7 3] [7 4] [7 5] [7 6]
                    [8 1] [8 2] [8 3] [8 4] [8 5] [8 6] [8 7]
                    [9 1] [9 2] [9 3] [9 4] [9 5] [9 6] [9 7] [9 8])
            }
        }
        if let OutputTarget::Epilogue(rows) = target
            && general_start < self.channel_count
        {
            // SAFETY: the instance has `point_count` points, and the most outputs that those allow.
            unsafe {
                dispatch_sizes!(shape, Sums, [point_count, point_count.max(2) - 1],
                    transform_partial_or_masked_vectors(self, rows, general_start, output_count),
                    [1 1] [2 1] [3 2] [4 3] [5 4] [6 5], [7 6] [8 7] [9 8])
            }
        }
    }
}

impl OutputRows<'_> {
    /// The epilogue of the first sequence. A convolution has neither `alpha` nor a row bias, and constants
    /// remove their code.
    #[inline(always)]
    fn simplify_epilogue(&self) -> FusedEpilogue {
        debug_assert!(self.epilogue.alpha == 1.0 && self.epilogue.row_bias.is_null());
        FusedEpilogue { alpha: 1.0, row_bias: std::ptr::null(), ..*self.epilogue }
    }

    /// Stores outputs of the sequence whose row 0 is that of `epilogue`.
    ///
    /// # Safety
    /// As for [`FusedEpilogue::store_tile`].
    #[inline(always)]
    unsafe fn store_outputs<S: Simd, A: Arithmetic, const M: usize>(
        &self,
        simd: S,
        epilogue: FusedEpilogue,
        mut y: [[S::Vector; 1]; M],
        position: &TilePosition<M>,
    ) {
        let outputs = epilogue.select_rows(0, self.output_step);
        // SAFETY: the preconditions are the same.
        unsafe {
            if const { A::IS_INTEGER } {
                for i in 0..M {
                    y[i][0] = self.divisor.divide(simd, y[i][0]);
                }
                outputs.store_integer_tile(simd, y, position);
            } else {
                outputs.store_tile(simd, y, position);
            }
        }
    }
}

/// # Safety
/// As for [`TransformBatch::transform_outputs`], with `M` outputs. An epilogue has whole vectors of
/// channels, and no empty outputs.
#[inline(always)]
unsafe fn transform_whole_vectors<S: Simd, A: Arithmetic, const N: usize, const M: usize>(
    simd: S,
    batch: &TransformBatch,
    target: &OutputTarget<'_>,
) {
    let batch @ TransformBatch { mut source, sequence_count, channel_count } = *batch;
    let rows = match *target {
        OutputTarget::Epilogue(rows) => rows,
        OutputTarget::Scratch(target) => {
            // SAFETY: both sequences have whole vectors of channels.
            return for_each_vector!(batch, target, 0..channel_count, |from, to| unsafe {
                let y = transform_output_vector::<S, A, N, M>(simd, from, Some(M - 1));
                for i in 0..M {
                    simd.store(to.locate_point(i), y[i][0]);
                }
            });
        }
    };
    let (mut epilogue, infinity_output) =
        (rows.simplify_epilogue(), (!rows.is_truncated).then_some(M - 1));
    for _ in 0..sequence_count {
        let mut column = 0;
        while column < channel_count {
            let position =
                TilePosition { rows: from_fn(|i| i), row_count: M, column, last_lanes: S::LANES };
            // SAFETY: the source has whole vectors, and the position is among the target's elements.
            unsafe {
                let from = source.skip_channels(column);
                let y = transform_output_vector::<S, A, N, M>(simd, from, infinity_output);
                rows.store_outputs::<S, A, M>(simd, epilogue, y, &position);
            }
            column += S::LANES;
        }
        (source, epilogue) = (source.skip_sequences(1), epilogue.skip_rows(rows.sequence_step));
    }
}

/// The channels from `first_channel` on, which may end inside a vector, and may have empty outputs.
///
/// # Safety
/// As for [`TransformBatch::transform_outputs`]. `output_count` is 1 to `M`.
#[inline(always)]
unsafe fn transform_partial_or_masked_vectors<
    S: Simd,
    A: Arithmetic,
    const N: usize,
    const M: usize,
>(
    simd: S,
    batch: &TransformBatch,
    rows: &OutputRows<'_>,
    first_channel: usize,
    output_count: usize,
) {
    let (TransformBatch { mut source, sequence_count, channel_count }, rows) = (*batch, *rows);
    let (mut epilogue, last) = (rows.simplify_epilogue(), output_count - 1);
    let infinity_output = (!rows.is_truncated).then_some(last);
    for sequence in 0..sequence_count {
        let (mask, mut column) =
            (rows.empty_outputs.get(sequence).map_or(0, |&mask| mask), first_channel);
        while column < channel_count {
            let position = TilePosition {
                rows: from_fn(|i| i.min(last)),
                row_count: output_count,
                column,
                last_lanes: S::LANES.min(channel_count - column),
            };
            // SAFETY: the source has whole vectors, and the position is among the target's elements.
            unsafe {
                let from = source.skip_channels(column);
                let mut y = transform_output_vector::<S, A, N, M>(simd, from, infinity_output);
                if !rows.empty_outputs.is_empty() {
                    for i in 0..M {
                        let kept_bits = u32::from(mask >> i & 1).wrapping_sub(1);
                        y[i][0] = simd.and(y[i][0], simd.splat(f32::from_bits(kept_bits)));
                    }
                }
                rows.store_outputs::<S, A, M>(simd, epilogue, y, &position);
            }
            column += S::LANES;
        }
        (source, epilogue) = (source.skip_sequences(1), epilogue.skip_rows(rows.sequence_step));
    }
}

/// The first `M` outputs. `infinity_output` has the term of ∞: it is a tile's last.
///
/// # Safety
/// A vector is readable at each of the `N` points of the first sequence of `source`.
#[inline(always)]
unsafe fn transform_output_vector<S: Simd, A: Arithmetic, const N: usize, const M: usize>(
    simd: S,
    source: StridedPtr,
    infinity_output: Option<usize>,
) -> [[S::Vector; 1]; M] {
    let points = const { &Points::new(N, A::IS_INTEGER) };
    // SAFETY: every index below is less than `N`.
    let load_point = |i: usize| unsafe { simd.load(source.locate_point(i)) };
    // −0 is the identity of addition, so the compiler removes the additions to it.
    let mut y = [[A::splat(simd, -0.0)]; M];
    if points.first_pair == 1 {
        y[0][0] = A::add_scaled(simd, y[0][0], points.zero_coefficient, load_point(0));
    }
    for pair in 0..points.pair_count {
        let first = points.first_pair + 2 * pair;
        let (plus, minus) = (load_point(first), load_point(first + 1));
        // With an odd number of points, the divisors of p and −p have opposite signs.
        let even_and_odd = [A::add(simd, plus, minus), A::sub(simd, plus, minus)];
        for i in 0..M {
            let coefficient = points.output_coefficients[pair][i];
            y[i][0] = A::add_scaled(simd, y[i][0], coefficient, even_and_odd[(i + N) % 2]);
        }
    }
    for i in 0..M {
        if infinity_output == Some(i) {
            y[i][0] = A::add_scaled(simd, y[i][0], points.infinity_coefficient, load_point(N - 1));
        }
    }
    y
}
