//! Merging narrow groups, so that together they fill the kernel's words and panels.
//!
//! A merged group is multiplied as one dense layer. The weights between different original groups
//! should then be zero, which a bit cannot represent. So the reduction runs twice, with those weights
//! +1 in the first pass and −1 in the second, and their terms cancel. A kernel that can mask each
//! column's input bits needs only one pass.
//!
//! A narrow group that is not merged can fill its words with several taps instead.

use crate::words::count_words;
use gemm_pack::bits::{NR, WORD_BITS};
use std::ops::Range;

/// The largest merge that is tried. Beyond a few words, the cross-group terms cost more than the
/// partly filled words and panels that merging avoids.
const MAX_MERGE_FACTOR: usize = 4 * WORD_BITS;
/// The masked kernel processes input bits in nibbles.
const NIBBLE_BITS: usize = 4;
/// The most words of one output pixel's packed windows, in all groups. It bounds their scratch.
const MAX_WINDOW_WORDS: usize = 64;
/// The cost of binarizing one word of a merged group, beyond that of its values.
const STAGING_CYCLES_PER_WORD: f64 = 3.0;
/// The cost of moving one tap into a packed window.
const WINDOW_CYCLES_PER_TAP: f64 = 0.7;
/// The cost of the epilogue for one pixel and one panel.
pub(crate) const EPILOGUE_CYCLES_PER_PANEL_ROW: f64 = 8.0;

/// The size of a layer's original groups.
#[derive(Clone, Copy)]
pub(crate) struct GroupShape {
    pub count: usize,
    pub input_channels: usize,
    pub output_channels: usize,
    pub tap_count: usize,
}

/// How a layer's channels map to words and panels. Each merged group starts a new word and panel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MergedGroups {
    /// The number of merged groups.
    pub count: usize,
    /// The number of original groups in each.
    pub merge_factor: usize,
    /// The input channels of each.
    pub input_channels: usize,
    /// The output channels of each.
    pub output_channels: usize,
    /// The number of taps that share a word. If it is over 1, the groups are the original ones.
    pub taps_per_word: usize,
    /// The width of each column's mask, if the kernel has masks.
    pub mask_bits: Option<usize>,
}

impl MergedGroups {
    /// The cheapest mapping. `estimate_kernel_cycles` is as [`BitBackend::estimate_cycles`].
    ///
    /// [`BitBackend::estimate_cycles`]: gemm_pack::bits::BitBackend::estimate_cycles
    pub fn new(
        shape: GroupShape,
        estimate_kernel_cycles: impl Fn(usize, usize, Option<usize>) -> Option<f64>,
    ) -> Self {
        let estimate_cycles = |groups: Self| {
            let kernel_cycles = estimate_kernel_cycles(
                groups.depth(shape.tap_count),
                groups.column_count(),
                groups.mask_bits,
            )?;
            let packed_tap_count = if groups.packs_taps() { shape.tap_count } else { 0 };
            let input_cycles = STAGING_CYCLES_PER_WORD * groups.pixel_words() as f64
                + WINDOW_CYCLES_PER_TAP * packed_tap_count as f64;
            let output_cycles =
                groups.panels_per_group() as f64 * (kernel_cycles + EPILOGUE_CYCLES_PER_PANEL_ROW);
            Some(groups.count as f64 * (input_cycles + output_cycles))
        };
        let factors = (1..=shape.count.min(MAX_MERGE_FACTOR))
            .filter(|&factor| shape.count.is_multiple_of(factor));
        factors
            .map(|factor| Self::merge(shape, factor))
            .chain(Self::pack_taps(shape))
            .flat_map(|groups| [Some(groups), groups.to_masked()].into_iter().flatten())
            .filter_map(|groups| Some((groups, estimate_cycles(groups)?)))
            .min_by(|(_, a), (_, b)| a.total_cmp(b))
            .map_or(Self::merge(shape, 1), |(groups, _)| groups)
    }

    fn merge(shape: GroupShape, merge_factor: usize) -> Self {
        Self {
            count: shape.count / merge_factor,
            merge_factor,
            input_channels: merge_factor * shape.input_channels,
            output_channels: merge_factor * shape.output_channels,
            taps_per_word: 1,
            mask_bits: None,
        }
    }

    /// The original groups with several taps in each word, if they fit.
    fn pack_taps(shape: GroupShape) -> Option<Self> {
        let taps_per_word = (WORD_BITS / shape.input_channels).min(shape.tap_count);
        let groups = Self { taps_per_word, ..Self::merge(shape, 1) };
        (groups.packs_taps() && groups.depth(shape.tap_count) <= MAX_WINDOW_WORDS / shape.count)
            .then_some(groups)
    }

    /// The same mapping with masks, if a pixel is one word.
    fn to_masked(self) -> Option<Self> {
        let bit_count = self.input_channels / self.merge_factor * self.taps_per_word;
        // A mask that starts inside a nibble may reach one more.
        let is_aligned = self.merge_factor == 1
            || self.input_channels <= NIBBLE_BITS
            || bit_count.is_power_of_two()
            || bit_count.is_multiple_of(NIBBLE_BITS);
        let mask_bits = Some(if is_aligned { bit_count } else { bit_count + NIBBLE_BITS - 1 });
        (self.input_channels <= WORD_BITS).then_some(Self { mask_bits, ..self })
    }

    pub fn packs_taps(self) -> bool {
        self.taps_per_word > 1
    }

    /// The words of one column.
    pub fn depth(self, tap_count: usize) -> usize {
        tap_count
            .div_ceil(self.taps_per_word)
            .saturating_mul(self.pass_count() * self.pixel_words())
    }

    /// The first word of `tap` in a column or a packed window, and its first bit there.
    #[inline]
    pub fn locate_tap(self, tap: usize) -> (usize, usize) {
        (
            tap / self.taps_per_word * self.pixel_words(),
            tap % self.taps_per_word * self.input_channels,
        )
    }

    pub fn total_inputs(self) -> usize {
        self.count * self.input_channels
    }

    pub fn total_outputs(self) -> usize {
        self.count * self.output_channels
    }

    /// The number of times that each input word is multiplied: 1 or 2.
    pub fn pass_count(self) -> usize {
        if self.mask_bits.is_some() { 1 } else { self.merge_factor.min(2) }
    }

    /// The words of one pixel in one merged group.
    pub fn pixel_words(self) -> usize {
        count_words(self.input_channels)
    }

    pub fn panels_per_group(self) -> usize {
        self.output_channels.div_ceil(NR)
    }

    pub fn total_panels(self) -> usize {
        self.count * self.panels_per_group()
    }

    /// The columns of all panels, without the padding of the last.
    pub fn column_count(self) -> usize {
        (self.count - 1) * self.panels_per_group() * NR + self.output_channels
    }

    /// The merged groups that `panels` belong to.
    pub fn groups_of_panels(self, panels: &Range<usize>) -> Range<usize> {
        panels.start / self.panels_per_group()..panels.end.div_ceil(self.panels_per_group())
    }

    /// The output channels in `panels`.
    pub fn channels_of_panels(self, panels: &Range<usize>) -> Range<usize> {
        let panels_per_group = self.panels_per_group();
        let first_channel = |panel: usize| {
            panel / panels_per_group * self.output_channels + panel % panels_per_group * NR
        };
        first_channel(panels.start)..first_channel(panels.end)
    }

    /// The output channel in `column` of the panels, or `None` if that column is padding.
    pub fn channel_of_column(self, column: usize) -> Option<usize> {
        let group_columns = self.panels_per_group() * NR;
        let (group, offset) = (column / group_columns, column % group_columns);
        (offset < self.output_channels).then_some(group * self.output_channels + offset)
    }
}

#[cfg(test)]
mod tests {
    use super::{GroupShape, MergedGroups};

    /// Maps a 3×3 layer, for a kernel whose masks are either free or unavailable.
    fn map_groups(
        [count, input_channels, output_channels]: [usize; 3],
        can_mask: bool,
    ) -> MergedGroups {
        let shape = GroupShape { count, input_channels, output_channels, tap_count: 9 };
        MergedGroups::new(shape, |depth, _, mask_bits| {
            (can_mask || mask_bits.is_none()).then_some(4.5 * depth as f64)
        })
    }

    #[test]
    fn only_narrow_groups_are_merged() {
        assert_eq!(map_groups([256, 1, 1], false).merge_factor, 32);
        assert_eq!(map_groups([32, 4, 4], false).merge_factor, 8);
        assert_eq!(map_groups([4, 32, 32], false).merge_factor, 1);
        assert_eq!(map_groups([1, 3, 5], false).merge_factor, 1);
    }

    #[test]
    fn only_narrow_groups_have_several_taps_in_a_word() {
        let depths = [3, 8, 16, 17].map(|channels| map_groups([1, channels, 64], false).depth(9));
        assert_eq!(depths, [1, 3, 5, 9]);
    }

    #[test]
    fn masks_cover_every_nibble_of_a_group() {
        assert_eq!(map_groups([256, 2, 2], true).mask_bits, Some(2));
        assert_eq!(map_groups([256, 3, 1], true).mask_bits, Some(6));
    }
}
