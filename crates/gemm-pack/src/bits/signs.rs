//! Converting between f32 matrices and rows of bits.

use super::format::WORD_BITS;
use crate::matrix::{MatMut, MatRef};
use std::slice;
use tilework_core::RawMat;
use tilework_simd::{Backend, Simd, with_simd};

/// Packs each row of `values` into whole words, and clears the unused bits.
///
/// A bit is set where the value is below its column's threshold, which is zero by default. So 0.0,
/// −0.0 and NaN all give +1.
///
/// # Panics
/// If `words` or `thresholds` does not match the shape of `values`.
pub fn pack_signs(
    backend: Backend,
    values: MatRef<'_>,
    thresholds: Option<&[f32]>,
    words: &mut [u32],
) {
    let source = values.raw();
    assert_word_count(source, words.len());
    assert!(thresholds.is_none_or(|thresholds| thresholds.len() == source.column_count));
    if words.is_empty() {
        return;
    }
    let has_contiguous_columns = source.row_stride == 1 && source.row_count > 1;
    // SAFETY: the view is readable and not empty, and each branch has tested the stride that its
    // function requires.
    unsafe {
        if has_contiguous_columns && (source.column_count == 1 || source.column_stride != 1) {
            with_simd!(backend, |simd| pack_column_major(simd, source, thresholds, words))
        } else if !source.has_contiguous_rows() {
            pack_strided(source, thresholds, words)
        } else if let Some(thresholds) = thresholds {
            with_simd!(backend, |simd| pack_row_major(simd, source, Some(thresholds), words))
        } else {
            with_simd!(backend, |simd| pack_row_major(simd, source, None, words))
        }
    }
}

#[track_caller]
fn assert_word_count(matrix: RawMat, word_count: usize) {
    let expected = matrix.row_count.checked_mul(matrix.column_count.div_ceil(WORD_BITS));
    assert_eq!(Some(word_count), expected, "words must have whole words for each row");
}

/// All ones in the lanes where `a < b`, and zeros in the others.
#[inline(always)]
fn compare_less<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
    simd.select_less(a, b, simd.cast_to_float(simd.splat_int(-1)), simd.zero())
}

/// Each comparison gives one vector's bits of one word.
///
/// # Safety
/// - `source` is readable, has contiguous rows, and has at least one column.
/// - `words` has whole words for at most its row count, and `thresholds` one value for each column.
#[inline(always)]
unsafe fn pack_row_major<S: Simd>(
    simd: S,
    source: RawMat,
    thresholds: Option<&[f32]>,
    words: &mut [u32],
) {
    debug_assert!(source.has_contiguous_rows());
    let column_count = source.column_count;
    let (whole_words, remainder) = (column_count / WORD_BITS, column_count % WORD_BITS);
    // On a row of one vector or one word, the general loop costs more than the comparisons.
    if column_count <= S::LANES {
        let thresholds = thresholds.map_or(simd.zero(), |thresholds| simd.read(thresholds));
        for (row, word) in words.iter_mut().enumerate() {
            // SAFETY: these are the row's columns. The other lanes compare zero with zero.
            let values = unsafe { simd.load_partial(source.at(row, 0), column_count) };
            *word = simd.sign_mask(compare_less(simd, values, thresholds));
        }
        return;
    }
    let thresholds = thresholds.map(<[f32]>::as_ptr);
    if column_count == WORD_BITS {
        for (row, word) in words.iter_mut().enumerate() {
            // SAFETY: the word is the row's columns.
            *word = unsafe { pack_word(simd, source.at(row, 0), thresholds, 0, WORD_BITS) };
        }
        return;
    }
    for (row, words) in words.chunks_exact_mut(column_count.div_ceil(WORD_BITS)).enumerate() {
        let values = source.at(row, 0);
        // SAFETY: the whole words and the remainder together are the row's columns.
        unsafe {
            for (index, word) in words[..whole_words].iter_mut().enumerate() {
                *word = pack_word(simd, values, thresholds, index * WORD_BITS, WORD_BITS);
            }
            if remainder > 0 {
                words[whole_words] =
                    pack_word(simd, values, thresholds, whole_words * WORD_BITS, remainder);
            }
        }
    }
}

/// Packs `bit_count` columns, at most a word, from `first_column` on.
///
/// # Safety
/// Those elements of `values` and of `thresholds` are readable.
#[inline(always)]
unsafe fn pack_word<S: Simd>(
    simd: S,
    values: *const f32,
    thresholds: Option<*const f32>,
    first_column: usize,
    bit_count: usize,
) -> u32 {
    debug_assert!(bit_count <= WORD_BITS);
    let mut word = 0;
    for bit in (0..bit_count.div_ceil(S::LANES)).map(|v| v * S::LANES) {
        // SAFETY: only columns below `bit_count` are read. The other lanes compare zero with zero.
        let (values, thresholds) = unsafe {
            let thresholds = match thresholds {
                Some(start) => simd.load_up_to(start.add(first_column + bit), bit_count - bit),
                None => simd.zero(),
            };
            (simd.load_up_to(values.add(first_column + bit), bit_count - bit), thresholds)
        };
        word |= simd.sign_mask(compare_less(simd, values, thresholds)) << bit;
    }
    word
}

/// Each comparison gives one bit of a vector of rows.
///
/// # Safety
/// `source` is readable, and has a row stride of 1.
#[inline(always)]
unsafe fn pack_column_major<S: Simd>(
    simd: S,
    source: RawMat,
    thresholds: Option<&[f32]>,
    words: &mut [u32],
) {
    /// The number of independent accumulators, which hides the latency of the shift and subtract.
    const UNROLL: usize = 8;
    let RawMat { row_count, column_count, .. } = source;
    let row_words = column_count.div_ceil(WORD_BITS);
    for word_index in 0..row_words {
        let columns = word_index * WORD_BITS..column_count.min((word_index + 1) * WORD_BITS);
        let thresholds = thresholds.map(|thresholds| &thresholds[columns.clone()]);
        let mut row = 0;
        while row < row_count {
            let block = source.block(row..row_count, columns.clone());
            let targets = words[row * row_words + word_index..].iter_mut().step_by(row_words);
            // SAFETY: `block` is part of `source`, and each branch reads at most its row count.
            row += unsafe {
                if block.row_count >= UNROLL * S::LANES {
                    pack_row_vectors::<S, UNROLL>(simd, block, thresholds, S::LANES, targets)
                } else {
                    pack_row_vectors::<S, 1>(
                        simd,
                        block,
                        thresholds,
                        block.row_count.min(S::LANES),
                        targets,
                    )
                }
            };
        }
    }
}

/// Packs the first `V · lane_count` rows of a block that is at most a word wide, and returns that
/// number of rows.
///
/// # Safety
/// - `block` is readable, has a row stride of 1, and has at least that many rows.
/// - `lane_count` is `S::LANES`, or `V` is 1.
#[inline(always)]
unsafe fn pack_row_vectors<'a, S: Simd, const V: usize>(
    simd: S,
    block: RawMat,
    thresholds: Option<&[f32]>,
    lane_count: usize,
    targets: impl Iterator<Item = &'a mut u32>,
) -> usize {
    debug_assert!(block.row_stride == 1 && V * lane_count <= block.row_count);
    let mut words = [simd.splat_int(0); V];
    for column in (0..block.column_count).rev() {
        let threshold = simd.splat(thresholds.map_or(0.0, |thresholds| thresholds[column]));
        for (v, word) in words.iter_mut().enumerate() {
            // SAFETY: these lanes are among the first `V · lane_count` rows of a contiguous column.
            let values =
                unsafe { simd.load_up_to(block.at(0, column).add(v * S::LANES), lane_count) };
            // A true comparison is −1, so subtracting it sets the lowest bit.
            let is_less = simd.cast_to_int(compare_less(simd, values, threshold));
            *word = simd.sub_int(simd.add_int(*word, *word), is_less);
        }
    }
    let words: &[u32] = bytemuck::cast_slice(&words);
    targets.zip(&words[..V * lane_count]).for_each(|(target, &word)| *target = word);
    V * lane_count
}

/// # Safety
/// - `source` is readable, and has at least one column.
/// - `words` has whole words for at most its row count.
unsafe fn pack_strided(source: RawMat, thresholds: Option<&[f32]>, words: &mut [u32]) {
    words.fill(0);
    for (row, words) in words.chunks_exact_mut(source.column_count.div_ceil(WORD_BITS)).enumerate()
    {
        for column in 0..source.column_count {
            // SAFETY: `row` and `column` are within the matrix.
            let value = unsafe { *source.at(row, column) };
            let is_less = value < thresholds.map_or(0.0, |thresholds| thresholds[column]);
            words[column / WORD_BITS] |= u32::from(is_less) << (column % WORD_BITS);
        }
    }
}

/// Writes −1.0 or 1.0 to `values` for each bit of `words`.
///
/// # Panics
/// If `words` does not have whole words for each row of `values`.
pub fn unpack_signs(backend: Backend, words: &[u32], values: MatMut<'_>) {
    let target = values.raw();
    assert_word_count(target, words.len());
    if words.is_empty() {
        return;
    }
    if !target.has_contiguous_rows() {
        // SAFETY: the view is writable, and `words` matches its shape.
        return with_simd!(backend, |_simd| unsafe { unpack_by_column(words, target) });
    }
    with_simd!(backend, |simd| {
        for (row, words) in words.chunks_exact(target.column_count.div_ceil(WORD_BITS)).enumerate()
        {
            // SAFETY: `row` is a contiguous row of the writable view, and is borrowed only here.
            let values =
                unsafe { slice::from_raw_parts_mut(target.at(row, 0), target.column_count) };
            let (whole_words, remainder) = values.as_chunks_mut::<WORD_BITS>();
            for (values, &word) in whole_words.iter_mut().zip(words) {
                unpack_word(simd, word, values);
            }
            if let Some(&word) = words.get(whole_words.len()) {
                unpack_word(simd, word, remainder);
            }
        }
    })
}

/// Writes the values of the first `values.len()` bits of `word`.
#[inline(always)]
fn unpack_word<S: Simd>(simd: S, word: u32, values: &mut [f32]) {
    /// Element `i` has the bits `1 << i`.
    static BIT_MASKS: [f32; WORD_BITS] = {
        let (mut masks, mut bit) = ([0.0; WORD_BITS], 0);
        while bit < WORD_BITS {
            (masks[bit], bit) = (f32::from_bits(1 << bit), bit + 1);
        }
        masks
    };
    let word = simd.cast_to_float(simd.splat_int(word.cast_signed()));
    for bit in (0..values.len().div_ceil(S::LANES)).map(|v| v * S::LANES) {
        let masks = &BIT_MASKS[bit..][..S::LANES];
        // Negating an integer with one set bit sets its top bit, which is the sign of an f32.
        let negated =
            simd.sub_int(simd.splat_int(0), simd.cast_to_int(simd.and(word, simd.read(masks))));
        let sign = simd.and(simd.cast_to_float(negated), simd.splat(-0.0));
        simd.write(&mut values[bit..], simd.or(simd.splat(1.0), sign));
    }
}

/// # Safety
/// `target` is writable, and `words` has whole words for each of its rows.
#[inline(always)]
unsafe fn unpack_by_column(words: &[u32], target: RawMat) {
    /// The rows whose words are gathered at a time, so that each column is written in long runs.
    const BLOCK_ROWS: usize = 256;
    let RawMat { row_count, column_count, row_stride, .. } = target;
    let (row_words, mut gathered) = (column_count.div_ceil(WORD_BITS), [0; BLOCK_ROWS]);
    for word_index in 0..row_words {
        for first_row in (0..row_count).step_by(BLOCK_ROWS) {
            let gathered = &mut gathered[..BLOCK_ROWS.min(row_count - first_row)];
            let sources = words[first_row * row_words + word_index..].iter().step_by(row_words);
            gathered.iter_mut().zip(sources).for_each(|(copy, &word)| *copy = word);
            for bit in 0..WORD_BITS.min(column_count - word_index * WORD_BITS) {
                let column = target.at(first_row, word_index * WORD_BITS + bit);
                for (row, &word) in gathered.iter().enumerate() {
                    let value = f32::from_bits(1f32.to_bits() | word >> bit << 31);
                    // SAFETY: `first_row + row` and the bit's column are within the matrix.
                    unsafe { *column.offset(row as isize * row_stride) = value };
                }
            }
        }
    }
}
