//! The packed filters, and their compensation for padding.

use super::groups::{GroupShape, MergedGroups};
use super::source::ValidatedWeights;
use crate::words::{append_bits, count_words, low_bit_mask};
use gemm_pack::bits::{BitBackend, BitPanels, NR, WORD_BITS};
use im2col::regions::TapRect;
use tilework_core::memory::Buffer;
use tilework_core::{Result, check};

/// The value of a binary convolution's padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum PaddingValue {
    /// Zero, which adds nothing to a dot product, as in PyTorch.
    #[default]
    Zero,
    /// +1, as with Larq's `pad_values=1`.
    PlusOne,
    /// −1.
    MinusOne,
}

#[derive(Debug)]
pub(crate) struct PackedFilters {
    pub groups: MergedGroups,
    pub tap_count: usize,
    /// Each column is `[pass][tap][word]`, unless taps share words.
    pub panels: BitPanels,
    /// `None` if padded taps need no correction.
    padding_sums: Option<PaddingSums>,
}

impl PackedFilters {
    pub fn new(
        backend: BitBackend,
        weights: &ValidatedWeights<'_>,
        padding_value: PaddingValue,
    ) -> Result<Self> {
        let (layout, tap_count) = (weights.layout, weights.tap_count());
        let (group_inputs, group_outputs) = (layout.group_inputs, layout.group_outputs);
        let shape = GroupShape {
            count: layout.group_count,
            input_channels: group_inputs,
            output_channels: group_outputs,
            tap_count,
        };
        let groups = MergedGroups::new(shape, |depth, column_count, mask_bits| {
            backend.estimate_cycles(depth, column_count, mask_bits)
        });
        let (tap_words, pixel_words) = (count_words(group_inputs), groups.pixel_words());
        let depth = groups.depth(tap_count);
        let column_count = groups.total_panels() * NR;

        let bits = weights.binarize(backend.float_backend())?;
        let filter_of = |channel: usize| {
            bits[channel * tap_count * tap_words..][..tap_count * tap_words].chunks_exact(tap_words)
        };
        // Returns the mask of the column's own group in the first word.
        let write_column = |column: usize, words: &mut [u32]| {
            let Some(channel) = groups.channel_of_column(column) else { return 0 };
            let first_bit = channel / group_outputs % groups.merge_factor * group_inputs;
            let group_mask = |word_index: usize| {
                let bits_below =
                    |bit: usize| low_bit_mask(bit.saturating_sub(word_index * WORD_BITS));
                bits_below(first_bit + group_inputs * groups.taps_per_word) & !bits_below(first_bit)
            };
            let (first_pass, second_pass) = words.split_at_mut(depth / groups.pass_count());
            for (tap, source) in filter_of(channel).enumerate() {
                let (word, tap_bit) = groups.locate_tap(tap);
                append_bits(&mut first_pass[word..], first_bit + tap_bit, source, 0..group_inputs);
            }
            for (index, (second, first)) in second_pass.iter_mut().zip(first_pass).enumerate() {
                *second = *first | !group_mask(index % pixel_words);
            }
            group_mask(0)
        };
        let panels =
            BitPanels::pack(backend, depth, groups.column_count(), groups.mask_bits, write_column)?;

        let sum_padding = |padding: i32| {
            let mut table = PaddingSums::zeroed(weights.kernel_size(), column_count)?;
            for column in 0..column_count {
                let taps = groups.channel_of_column(column).into_iter().flat_map(filter_of);
                let products = taps.map(|words| {
                    let minus_one_count: u32 = words.iter().map(|word| word.count_ones()).sum();
                    padding * (group_inputs as i32 - 2 * minus_one_count as i32)
                });
                table.fill_column(column, products);
            }
            Result::<_>::Ok(table)
        };
        let padding = match padding_value {
            PaddingValue::Zero => 0,
            PaddingValue::PlusOne => 1,
            PaddingValue::MinusOne => -1,
        };
        // A packed window has clear bits for its padded taps, which the kernel counts as +1.
        let correction = padding - i32::from(groups.packs_taps());
        let padding_sums = (correction != 0).then(|| sum_padding(correction)).transpose()?;
        Ok(Self { groups, tap_count, panels, padding_sums })
    }

    pub fn bytes(&self) -> usize {
        let table_bytes = self.padding_sums.as_ref().map_or(0, |table| size_of_val(&*table.sums));
        self.panels.bytes() + table_bytes
    }

    /// Writes the dot products at Hamming distance 0 for the columns from `first_column` on, when
    /// only `valid_taps` are inside the image.
    pub fn compute_compensation(
        &self,
        valid_taps: TapRect,
        first_column: usize,
        target: &mut [i32],
    ) {
        let groups = self.groups;
        // Over two passes, each bit outside the column's own group differs exactly once.
        let tap_compensation = match groups.pass_count() {
            1 => groups.input_channels / groups.merge_factor,
            _ => groups.pixel_words() * WORD_BITS,
        };
        let counted_taps =
            if groups.packs_taps() { self.tap_count } else { valid_taps.tap_count() };
        target.fill((counted_taps * tap_compensation) as i32);
        if let Some(table) = &self.padding_sums
            && valid_taps.tap_count() < self.tap_count
        {
            table.add_padded_taps(valid_taps, first_column, target);
        }
    }
}

/// A summed-area table of the correction to a dot product for each tap that lies in the padding.
///
/// Entry `[i][j][column]` is the sum over the taps in kernel rows `0..i` and kernel columns `0..j`.
#[derive(Debug)]
struct PaddingSums {
    sums: Buffer<i32>,
    kernel_height: usize,
    kernel_width: usize,
    column_count: usize,
}

impl PaddingSums {
    fn zeroed([kernel_height, kernel_width]: [usize; 2], column_count: usize) -> Result<Self> {
        let len = check::size("weights", &[kernel_height + 1, kernel_width + 1, column_count])?;
        Ok(Self {
            sums: Buffer::zeroed("weights", len)?,
            kernel_height,
            kernel_width,
            column_count,
        })
    }

    fn index(&self, i: usize, j: usize, column: usize) -> usize {
        (i * (self.kernel_width + 1) + j) * self.column_count + column
    }

    /// Fills `column` from the contribution of each tap, in row-major order.
    fn fill_column(&mut self, column: usize, contributions: impl Iterator<Item = i32>) {
        for (tap, contribution) in contributions.enumerate() {
            let (i, j) = (tap / self.kernel_width, tap % self.kernel_width);
            let sum_at = |i, j| self.sums[self.index(i, j, column)];
            let sum = sum_at(i, j + 1) + sum_at(i + 1, j) - sum_at(i, j) + contribution;
            let index = self.index(i + 1, j + 1, column);
            self.sums[index] = sum;
        }
    }

    /// Adds the sum over all taps except `valid_taps` to `target`.
    fn add_padded_taps(&self, valid_taps: TapRect, first_column: usize, target: &mut [i32]) {
        let (top, left) = (valid_taps.first_row, valid_taps.first_column);
        let (bottom, right) = (top + valid_taps.row_count, left + valid_taps.column_count);
        let corners = [
            (self.kernel_height, self.kernel_width, 1),
            (bottom, right, -1),
            (top, right, 1),
            (bottom, left, 1),
            (top, left, -1),
        ];
        for (i, j, sign) in corners {
            for (total, sum) in target.iter_mut().zip(&self.sums[self.index(i, j, first_column)..])
            {
                *total = total.wrapping_add(sign * sum);
            }
        }
    }
}
