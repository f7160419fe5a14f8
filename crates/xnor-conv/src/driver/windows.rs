//! Packing several taps of a narrow group's window into each word.

use crate::weights::MergedGroups;
use im2col::Geometry;
use std::ops::Range;

/// The words that are processed together, so that the compiler vectorizes them.
const CHUNK_LEN: usize = 8;

/// One group's staged input, with one word for each pixel.
#[derive(Clone, Copy)]
pub(super) enum WindowSource<'a> {
    /// The input pixels from `first_pixel` on.
    Footprint { words: &'a [u32], first_pixel: usize },
    /// `[tap][output pixel]`.
    Gathered(&'a [u32]),
}

/// Writes the windows of `outputs` as `[word][output pixel]`. The bits of padded taps are clear.
#[inline(always)]
pub(super) fn pack_windows(
    groups: MergedGroups,
    &Geometry { rows, columns }: &Geometry,
    outputs: Range<usize>,
    source: WindowSource<'_>,
    windows: &mut [u32],
) {
    windows.fill(0);
    let lines = outputs.start / columns.output()..outputs.end.div_ceil(columns.output());
    for tap in 0..rows.kernel() * columns.kernel() {
        let (tap_row, tap_column) = (tap / columns.kernel(), tap % columns.kernel());
        let (valid_rows, valid_columns) =
            (rows.valid_output_range(tap_row), columns.valid_output_range(tap_column));
        let (word, shift) = groups.locate_tap(tap);
        let plane = &mut windows[word * outputs.len()..][..outputs.len()];
        let (mut sample, mut row) = (lines.start / rows.output(), lines.start % rows.output());
        for line_start in lines.clone().map(|line| line * columns.output()) {
            let start = outputs.start.max(line_start + valid_columns.start);
            let end = outputs.end.min(line_start + valid_columns.end);
            if valid_rows.contains(&row) && start < end {
                let (fields, step) = match source {
                    WindowSource::Footprint { words, first_pixel } => {
                        let input_row =
                            sample * rows.input() + rows.position(row, tap_row) as usize;
                        let input_column =
                            columns.position(start - line_start, tap_column) as usize;
                        (
                            &words[input_row * columns.input() + input_column - first_pixel..],
                            columns.stride(),
                        )
                    }
                    WindowSource::Gathered(words) => {
                        (&words[tap * outputs.len() + start - outputs.start..], 1)
                    }
                };
                insert_fields(
                    &mut plane[start - outputs.start..end - outputs.start],
                    fields,
                    step,
                    shift,
                );
            }
            (sample, row) =
                if row + 1 == rows.output() { (sample + 1, 0) } else { (sample, row + 1) };
        }
    }
}

/// Sets the bits `fields[i * step] << shift` in each `target[i]`.
#[inline(always)]
fn insert_fields(target: &mut [u32], fields: &[u32], step: usize, shift: usize) {
    match step {
        1 if target.len() >= CHUNK_LEN => insert_chunks::<1>(target, fields, shift),
        2 if (CHUNK_LEN..=fields.len() / 2).contains(&target.len()) => {
            insert_chunks::<2>(target, fields, shift)
        }
        _ => {
            for (word, field) in target.iter_mut().zip(fields.iter().step_by(step)) {
                *word |= field << shift;
            }
        }
    }
}

/// As [`insert_fields`], for at least [`CHUNK_LEN`] words that each have `STEP` fields.
#[inline(always)]
fn insert_chunks<const STEP: usize>(target: &mut [u32], fields: &[u32], shift: usize) {
    let fields = &fields.as_chunks::<STEP>().0[..target.len()];
    let insert = |words: [u32; CHUNK_LEN], fields: &[[u32; STEP]; CHUNK_LEN]| {
        std::array::from_fn(|i| words[i] | fields[i][0] << shift)
    };
    // The last chunk may overlap the one before it. Loading it first spares it a wait for that store.
    let last_start = target.len() - CHUNK_LEN;
    let last =
        insert(target[last_start..].as_chunks().0[0], &fields[last_start..].as_chunks().0[0]);
    for (words, fields) in target.as_chunks_mut().0.iter_mut().zip(fields.as_chunks().0) {
        *words = insert(*words, fields);
    }
    target[last_start..].copy_from_slice(&last);
}
