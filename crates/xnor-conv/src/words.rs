//! Bit strings stored in `u32` words, least significant bit first.

use gemm_pack::bits::WORD_BITS;
use std::ops::Range;

/// The number of words that hold `bit_count` bits.
#[inline]
pub(crate) fn count_words(bit_count: usize) -> usize {
    bit_count.div_ceil(WORD_BITS)
}

/// A mask of the lowest `min(bit_count, 32)` bits.
#[inline]
pub(crate) fn low_bit_mask(bit_count: usize) -> u32 {
    ((1u64 << bit_count.min(WORD_BITS)) - 1) as u32
}

/// Copies `source_bits` of `source` to `target`, starting at bit `target_len`.
///
/// The bits of a partly filled word above `target_len` must be clear. They are clear again above
/// the new length afterwards.
#[inline]
pub(crate) fn append_bits(
    target: &mut [u32],
    mut target_len: usize,
    source: &[u32],
    mut source_bits: Range<usize>,
) {
    while !source_bits.is_empty() {
        let (source_shift, target_shift) = (source_bits.start % WORD_BITS, target_len % WORD_BITS);
        let bit_count = source_bits.len().min(WORD_BITS - source_shift.max(target_shift));
        let field = source[source_bits.start / WORD_BITS] >> source_shift & low_bit_mask(bit_count);
        let word = &mut target[target_len / WORD_BITS];
        *word = if target_shift == 0 { field } else { *word | field << target_shift };
        target_len += bit_count;
        source_bits.start += bit_count;
    }
}
