//! Bounding the rounding error from the weights alone, for any input.
//!
//! The transforms amplify the rounding errors of each point's sum over the input channels. That sum
//! is largest, relative to Σ|w||x|, if the channels are correlated. Its error then grows
//!
//! - with the square root of the K block's length, if the terms differ, and in proportion to how
//!   concentrated the filters are in one tap;
//! - with the number of terms that are equal, since their rounding errors have the same sign. Terms
//!   can be equal only where the filters of several input channels are multiples of each other.
//!
//! The transforms' own rounding errors grow with that concentration too, even on one channel.
//!
//! So a layer measures both properties when it is built, and they limit its tiles and K blocks. The
//! constants are calibrated by the `accuracy` tests, to about three quarters of the documented bound.

use super::range_check::MAX_MAGNITUDE;
use super::tile::Tile;
use crate::filter::{FilterShape, PackedFilter};
use tilework_core::Result;
use tilework_core::memory::{Buffer, try_zeroed_vec};
use tilework_simd::{Simd, with_simd};

/// The longest K block.
pub(super) const MAX_KC: usize = 512;
/// The K block lengths to choose from, longest first.
const KC_CANDIDATES: [usize; 6] = [MAX_KC, 256, 128, 64, 32, 16];
/// The limit on amplification · concentration · √(distinct terms).
const MAX_RANDOM_ERROR: f64 = 250.0;
/// The limit on amplification · concentration. Only tiles of two axes can reach it.
const MAX_TRANSFORM_ERROR: f64 = 36.0;
/// The concentration of 3 × 3 Gaussian filters. Below it, the limit is set by uncorrelated inputs,
/// whose error is relative to the largest output and not to Σ|w||x|.
const MIN_CONCENTRATION: f64 = 0.42;
/// The limit on amplification · (equal terms).
const MAX_COHERENT_ERROR: f64 = 400.0;
/// Up to this many filters may have the same fingerprint by chance.
const MAX_CHANCE_COLLISIONS: usize = 4;

/// What the error bound and the range check need to know of a layer's filters.
#[derive(Debug)]
pub(super) struct FilterStatistics {
    /// The largest absolute weight of each filter, group and input channel.
    channel_scales: Buffer,
    channels_per_filter: usize,
    pub max_weight: f32,
    /// The largest Σ‖w‖₂ / Σ‖w‖₁ of an output channel, where each w is one input channel's taps.
    concentration: f64,
    /// The same, of the filters that have several taps on both axes.
    planar_concentration: f64,
    /// The most input channels of one output channel whose taps are multiples of each other, or 0 if
    /// they are as few as by chance.
    parallel_count: usize,
}

/// The measurements of one panel. A *filter* is the taps of one input and one output channel.
struct PanelStatistics {
    width: usize,
    /// For each input and output channel, a number in 0 to 1 that is the same for filters that are
    /// multiples of each other. It is NaN for a filter of zeros.
    fingerprints: Vec<f32>,
    /// For each output channel, the sums of its filters' norms.
    l1_sums: Vec<f32>,
    l2_sums: Vec<f32>,
}

/// The scratch for counting equal fingerprints.
struct FingerprintCounter {
    /// A hash table that does not resolve collisions.
    counts: Vec<u8>,
    sorted: Vec<u32>,
}

impl FilterStatistics {
    /// `filters` is not empty, and its elements differ only in their kernel size and format.
    pub fn measure(filters: &[PackedFilter]) -> Result<Self> {
        let shape @ &FilterShape { inputs, .. } = &filters[0].shape;
        let channels_per_filter = shape.group_count * inputs;
        let mut statistics = Self {
            channel_scales: Buffer::zeroed("weights", filters.len() * channels_per_filter)?,
            channels_per_filter,
            max_weight: 0.0,
            concentration: MIN_CONCENTRATION,
            planar_concentration: 0.0,
            parallel_count: 0,
        };
        let mut counter = FingerprintCounter::new(inputs)?;
        for (filter_index, filter) in filters.iter().enumerate() {
            let width = filter.matrices.panel_width();
            let panels_per_group = shape.outputs.div_ceil(width);
            let mut measured = PanelStatistics::new(inputs, width)?;
            let panels =
                filter.matrices.as_slice().chunks_exact(filter.shape.reduction_len() * width);
            for (index, panel) in panels.enumerate() {
                let first_channel =
                    filter_index * channels_per_filter + index / panels_per_group * inputs;
                let scales = &mut statistics.channel_scales[first_channel..][..inputs];
                with_simd!(shape.backend, |simd| measured.measure(simd, panel, scales));
                // A filter of one tap runs as direct convolution.
                for column in 0..if filter.shape.tap_count() > 1 { width } else { 0 } {
                    let fingerprints = measured.fingerprints[column..].iter().step_by(width);
                    let count = counter.count_equal(fingerprints.copied());
                    statistics.parallel_count = statistics.parallel_count.max(count);
                    // `max` ignores the NaN of a channel without weights.
                    let concentration =
                        f64::from(measured.l2_sums[column] / measured.l1_sums[column]);
                    statistics.concentration = statistics.concentration.max(concentration);
                    if !filter.shape.kernel.contains(&1) {
                        statistics.planar_concentration =
                            statistics.planar_concentration.max(concentration);
                    }
                }
            }
        }
        statistics.max_weight = statistics.channel_scales.iter().copied().fold(0.0, f32::max);
        Ok(statistics)
    }

    /// The largest absolute weight of each input channel of filter `index`.
    pub fn channel_scales(&self, index: usize) -> &[f32] {
        &self.channel_scales[index * self.channels_per_filter..][..self.channels_per_filter]
    }

    /// The longest K block with which `tile` meets the error bound, if there is one.
    pub fn limit_kc(&self, tile: Tile, shape: &FilterShape) -> Option<usize> {
        let (amplification, depth) = (tile.amplification(), tile.depth(shape));
        let is_coherent = self.parallel_count > 0;
        let equal_count = self.parallel_count * (depth / shape.inputs);
        let is_accurate = |&kc: &usize| {
            // The terms of one block are summed, and then the blocks.
            let count_additions =
                |terms: usize| (terms.min(kc) + terms.min(depth.div_ceil(kc)) - 1) as f64;
            amplification * self.concentration * count_additions(depth).sqrt() <= MAX_RANDOM_ERROR
                && (!is_coherent
                    || amplification * count_additions(equal_count) <= MAX_COHERENT_ERROR)
        };
        let are_transforms_accurate = self.max_weight <= MAX_MAGNITUDE
            && amplification * self.planar_concentration <= MAX_TRANSFORM_ERROR;
        KC_CANDIDATES.into_iter().find(is_accurate).filter(|_| are_transforms_accurate)
    }
}

impl PanelStatistics {
    fn new(inputs: usize, width: usize) -> Result<Self> {
        let allocate = |len: usize| try_zeroed_vec("weights", len);
        let fingerprints = allocate(inputs * width)?;
        Ok(Self { width, fingerprints, l1_sums: allocate(width)?, l2_sums: allocate(width)? })
    }

    /// Measures `panel`, and raises `channel_scales` to its largest weights.
    #[inline(always)]
    fn measure<S: Simd>(&mut self, simd: S, panel: &[f32], channel_scales: &mut [f32]) {
        let (width, tap_stride) = (self.width, self.fingerprints.len());
        let vector_len = width.min(S::LANES);
        self.l1_sums.fill(0.0);
        self.l2_sums.fill(0.0);
        for (input, channel_scale) in channel_scales.iter_mut().enumerate() {
            let mut maxima = simd.zero();
            for row in panel[input * width..].chunks(tap_stride) {
                for column in (0..width).step_by(S::LANES) {
                    maxima = simd.max(maxima, simd.abs(simd.read(&row[column..][..vector_len])));
                }
            }
            for level in 0..S::LANES.ilog2() {
                maxima = simd.max(maxima, simd.swap_lanes(maxima, 1 << level));
            }
            let maximum = simd.first_lane(maxima);
            *channel_scale = channel_scale.max(maximum);
            // Each input channel's weights are normalised, since its inputs may have any scale. That
            // also keeps the squares from overflowing or underflowing.
            let scale = simd.splat(maximum.max(f32::MIN_POSITIVE).recip());
            for column in (0..width).step_by(S::LANES) {
                let [mut l1_norm, mut squares, mut projection] = [simd.zero(); 3];
                let rows = panel[input * width + column..].chunks(tap_stride);
                for (row, &direction) in rows.zip(DIRECTION.iter().cycle()) {
                    let weight = simd.mul(simd.read(&row[..vector_len]), scale);
                    l1_norm = simd.add(l1_norm, simd.abs(weight));
                    squares = simd.mul_add(weight, weight, squares);
                    projection = simd.mul_add(weight, simd.splat(direction), projection);
                }
                let fingerprints = &mut self.fingerprints[input * width + column..][..vector_len];
                simd.write(fingerprints, simd.div(simd.abs(projection), l1_norm));
                for (sums, norm) in
                    [(&mut self.l1_sums, l1_norm), (&mut self.l2_sums, simd.sqrt(squares))]
                {
                    let sums = &mut sums[column..][..vector_len];
                    simd.write(sums, simd.add(simd.read(sums), norm));
                }
            }
        }
    }
}

/// The direction that fingerprints project on: a logistic-map sequence, which no filter is aligned with.
const DIRECTION: [f32; 256] = {
    let (mut sequence, mut value, mut index) = ([0.0; 256], 0.37f32, 0);
    while index < sequence.len() {
        value = 1.0 - 1.99 * value * value;
        (sequence[index], index) = (value, index + 1);
    }
    sequence
};

impl FingerprintCounter {
    /// The resolution of a fingerprint, which is well above the rounding errors of its sums.
    const STEP_COUNT: f32 = (1 << 17) as f32;

    fn new(inputs: usize) -> Result<Self> {
        let counts = try_zeroed_vec("weights", inputs.saturating_mul(8).next_power_of_two())?;
        Ok(Self { counts, sorted: try_zeroed_vec("weights", inputs)? })
    }

    /// The most of one output channel's `fingerprints` that are equal, or 0 if that may be chance.
    #[inline]
    fn count_equal(&mut self, fingerprints: impl Iterator<Item = f32> + Clone) -> usize {
        let keys = fingerprints
            .filter(|value| !value.is_nan())
            .map(|value| (value * Self::STEP_COUNT) as i32 as u32);
        let (chance_count, mask) =
            (MAX_CHANCE_COLLISIONS.min(self.sorted.len() - 1), self.counts.len() - 1);
        // The table gives an upper bound, which usually saves the sort.
        self.counts.fill(0);
        let exceeds_chance = keys.clone().any(|key| {
            let count = &mut self.counts[key as usize & mask];
            *count += 1;
            usize::from(*count) > chance_count
        });
        if !exceeds_chance {
            return 0;
        }
        let len = self.sorted.iter_mut().zip(keys).map(|(target, key)| *target = key).count();
        self.sorted[..len].sort_unstable();
        let counts = self.sorted[..len].chunk_by(u32::eq).map(<[u32]>::len);
        counts.max().filter(|&count| count > chance_count).unwrap_or(0)
    }
}
