//! Masking one query's scores for a block of keys, and folding them into its running softmax.

use super::inputs::Mask;
use tilework_core::softmax::{ExpRun, exp_of_difference, find_maximum};
use tilework_simd::Simd;

/// The softmax of the scores that one query has seen so far.
#[derive(Clone, Copy, Debug)]
pub(super) struct RunningSoftmax {
    /// The largest score, or the lowest finite value if there is none.
    maximum: f32,
    /// The sum of exp(score − `maximum`).
    sum: f32,
}

impl RunningSoftmax {
    /// The maximum is finite, so that a score of −∞ never gives −∞ + ∞.
    pub const EMPTY: Self = Self { maximum: f32::MIN, sum: 0.0 };

    /// Includes the maximum of `scores`, which are whole vectors. Returns the factor by which earlier
    /// exponentials must be multiplied, and applies it to the sum.
    #[inline(always)]
    pub fn update_maximum<S: Simd>(&mut self, simd: S, scores: &[f32]) -> f32 {
        let previous = self.maximum;
        // `f32::max` drops a NaN, which reaches the sum through its own exponential.
        self.maximum = find_maximum(simd, scores, simd.splat(previous)).max(previous);
        // Nothing has been summed in the first block, which is the only one of a short sequence.
        if self.sum == 0.0 {
            return 1.0;
        }
        let [factor] = exp_of_difference(simd, [simd.splat(previous)], [simd.splat(self.maximum)]);
        let factor = simd.first_lane(factor);
        self.sum *= factor;
        factor
    }

    /// Replaces `scores`, which are whole vectors, with their exponentials, and sums those.
    #[inline(always)]
    pub fn exponentiate<S: Simd>(&mut self, simd: S, scores: &mut [f32]) {
        let (len, start) = (scores.len(), scores.as_mut_ptr());
        let run = ExpRun { source: start, target: Some(start), len, prefetch_offset: None };
        // SAFETY: the source and the target are both `scores`.
        let sums = unsafe { run.accumulate(simd, simd.splat(self.maximum), simd.zero()) };
        self.sum += simd.reduce_sum(sums);
    }

    /// The factor that turns the exponentials into probabilities, or 0 if all are 0.
    #[inline(always)]
    pub fn compute_normalizer(&self) -> f32 {
        if self.sum == 0.0 { 0.0 } else { self.sum.recip() }
    }
}

/// The position of one head's `[queries, keys]` matrix in a mask. A stride is 0 where it is broadcast.
#[derive(Clone, Copy, Debug)]
pub(super) struct HeadMask<'a> {
    mask: &'a Mask<'a>,
    offset: usize,
    query_stride: usize,
    key_stride: usize,
}

impl<'a> HeadMask<'a> {
    pub fn new(mask: &'a Mask<'a>, sample: usize, head: usize) -> Self {
        let shape = mask.shape();
        let [sample_stride, head_stride, query_stride, key_stride] =
            std::array::from_fn(|axis| match shape.aligned_len(axis, 4) {
                1 => 0,
                _ => shape.stride(axis + shape.len() - 4),
            });
        Self { mask, offset: sample * sample_stride + head * head_stride, query_stride, key_stride }
    }

    /// Masks the `scores` of `query` for the keys from `first_key` on.
    #[inline(always)]
    pub fn apply(&self, query: usize, first_key: usize, scores: &mut [f32]) {
        let first = self.offset + query * self.query_stride + first_key * self.key_stride;
        match self.mask {
            Mask::Additive(mask) => {
                self.map_scores(&mask.as_slice()[first..], scores, |score, bias| score + bias)
            }
            Mask::Boolean(mask) => {
                self.map_scores(&mask.as_slice()[first..], scores, |score, attends| {
                    if attends { score } else { f32::NEG_INFINITY }
                })
            }
        }
    }

    #[inline(always)]
    fn map_scores<T: Copy>(
        &self,
        entries: &[T],
        scores: &mut [f32],
        function: impl Fn(f32, T) -> f32,
    ) {
        if self.key_stride == 0 {
            return scores.iter_mut().for_each(|score| *score = function(*score, entries[0]));
        }
        for (score, &entry) in scores.iter_mut().zip(entries) {
            *score = function(*score, entry);
        }
    }
}

/// Multiplies `values` by `factor`.
#[inline(always)]
pub(super) fn scale_values<S: Simd>(simd: S, values: &mut [f32], factor: f32) {
    let mut vectors = values.chunks_exact_mut(S::LANES);
    for vector in &mut vectors {
        simd.write(vector, simd.mul(simd.read(vector), simd.splat(factor)));
    }
    vectors.into_remainder().iter_mut().for_each(|value| *value *= factor);
}
