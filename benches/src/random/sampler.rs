//! The distributions that the kinds share.

use fastrand::Rng;
use std::ops::RangeInclusive;

pub(super) struct Sampler(Rng);

/// The shape of a batch of activations.
#[derive(Clone, Copy)]
pub(super) struct FeatureMap {
    pub n: usize,
    pub c: usize,
    pub h: usize,
    pub w: usize,
}

impl FeatureMap {
    /// The keys of a layer's input.
    pub fn format_keys(self) -> String {
        format!("n={} c={} h={} w={}", self.n, self.c, self.h, self.w)
    }

    /// The value of an operator's `shape`.
    pub fn format_nchw(self) -> String {
        format!("{}x{}x{}x{}", self.n, self.c, self.h, self.w)
    }
}

impl Sampler {
    pub fn new(seed: u64) -> Self {
        Self(Rng::with_seed(seed))
    }

    /// True with the given `probability`.
    pub fn draw_bool(&mut self, probability: f64) -> bool {
        self.0.f64() < probability
    }

    /// One of `values`, uniformly.
    pub fn choose<T: Copy>(&mut self, values: &[T]) -> T {
        *self.choose_weighted(values, |_| 1)
    }

    /// One of `values`, with a probability that is proportional to its weight.
    pub fn choose_weighted<'a, T>(
        &mut self,
        values: &'a [T],
        get_weight: impl Fn(&T) -> usize,
    ) -> &'a T {
        let entries = || values.iter().flat_map(|v| std::iter::repeat_n(v, get_weight(v)));
        let index = self.0.u32(..entries().count() as u32);
        entries().nth(index as usize).expect("the index is below the count")
    }

    /// A size whose logarithm is uniform.
    pub fn draw_size(&mut self, range: RangeInclusive<usize>) -> usize {
        let (start, end) = (*range.start() as f64, *range.end() as f64 + 1.0);
        (start * (end / start).powf(self.0.f64())) as usize
    }

    /// A channel count from `range`. Most are then rounded up to a multiple of 8, 16 or 32.
    pub fn draw_width(&mut self, range: RangeInclusive<usize>) -> usize {
        let width = self.draw_size(range);
        let multiple = self.choose(&[1, 8, 8, 16, 16, 32, 32, 32]);
        width.next_multiple_of(multiple.min(width.next_power_of_two()))
    }

    /// A batch size, which is usually 1.
    pub fn draw_batch(&mut self) -> usize {
        if self.draw_bool(0.7) { 1 } else { self.draw_size(2..=16) }
    }

    /// A stage of a convolutional network: the larger the image, the fewer the channels.
    pub fn draw_feature_map(&mut self) -> FeatureMap {
        let h = self.draw_size(7..=224);
        let w = if self.draw_bool(0.7) { h } else { self.draw_size(h..=2 * h) };
        FeatureMap { n: self.draw_batch(), c: self.draw_width(900 / h..=8000 / h), h, w }
    }

    /// A transformer's activations: `[token_count, width]`.
    pub fn draw_tokens(&mut self) -> [usize; 2] {
        [self.draw_size(1..=3000), self.draw_width(64..=4096)]
    }
}
