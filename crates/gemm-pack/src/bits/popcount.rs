//! The kernel for instruction sets with a population count: xor, count and add, on a register tile.
//!
//! A panel is `[word of depth][column]`.

use super::format::NR;
use super::tile::{BitKernelArgs, Prefetcher, TileRows};
use crate::kernel::Segment;
use tilework_simd::{CountVector, Popcount, Simd};

pub(super) const PORTABLE_MR: usize = 1;
#[cfg(target_arch = "wasm32")]
pub(super) const SIMD128_MR: usize = 1;
#[cfg(target_arch = "aarch64")]
pub(super) const NEON_MR: usize = 2;
#[cfg(target_arch = "x86_64")]
pub(super) const AVX512_MR: usize = 6;

pub(super) fn pack_column(panel: &mut [u32], column: usize, words: &[u32]) {
    panel.as_chunks_mut::<NR>().0.iter_mut().zip(words).for_each(|(row, &word)| row[column] = word)
}

/// Covers the rows with tiles of `MR` rows, and the remainder with one shorter tile. `NV` vectors
/// are one row of a panel.
///
/// # Safety
/// `args` meets the preconditions of `BitKernel::multiply`, with B in this module's format.
#[inline(never)]
pub(super) unsafe fn multiply<P: Popcount, const MR: usize, const NV: usize>(
    token: P,
    args: &BitKernelArgs<'_, '_>,
    mut prefetcher: Prefetcher,
) {
    const { assert!(MR <= 6) };
    token.with_popcount_features(
        #[inline(always)]
        move || {
            let (tile_count, remainder) = (args.rows.row_count / MR, args.rows.row_count % MR);
            for tile in 0..tile_count {
                // SAFETY: these `MR` rows are below the row count.
                unsafe { multiply_rows::<P, MR, NV>(token, args, tile * MR, &mut prefetcher) };
            }
            macro_rules! multiply_remainder {
                ($($height:literal)*) => {$(
                    if const { $height < MR } && remainder == $height {
                        // SAFETY: these are the last `remainder` rows.
                        unsafe { multiply_rows::<P, $height, NV>(token, args, tile_count * MR, &mut prefetcher) };
                    }
                )*};
            }
            multiply_remainder!(1 2 3 4 5);
        },
    )
}

/// Multiplies the `MR` rows from `first_row` on by every panel.
///
/// # Safety
/// - `args` meets the preconditions of [`multiply`].
/// - `first_row + MR` is at most its row count.
#[inline(always)]
unsafe fn multiply_rows<P: Popcount, const MR: usize, const NV: usize>(
    token: P,
    args: &BitKernelArgs<'_, '_>,
    first_row: usize,
    prefetcher: &mut Prefetcher,
) {
    debug_assert!(first_row + MR <= args.rows.row_count);
    let rows = TileRows::<MR>::new(args, first_row);
    for panel in 0..args.column_count.div_ceil(NR) {
        prefetcher.advance();
        let rhs = args.rhs.skip(0, panel * NR).start;
        // SAFETY: the rows and the panel are those of `args`, for which A and B are readable and
        // the output is writable.
        unsafe {
            let distances =
                compute_distances::<P, MR, NV>(token, rows.lhs, args.rows.segments, rhs);
            args.rows.epilogue.store_tile(
                token.simd(),
                distances,
                rows.output,
                panel,
                args.column_count,
            );
        }
    }
}

/// The distances between the rows that start at `lhs` and the columns of the panel at `rhs`.
///
/// # Safety
/// - The segments are readable in each row and in the panel.
/// - `rhs` is aligned to a vector.
#[inline(always)]
unsafe fn compute_distances<P: Popcount, const MR: usize, const NV: usize>(
    token: P,
    lhs: [*const u32; MR],
    segments: &[Segment],
    rhs: *const u32,
) -> [[CountVector<P>; NV]; MR] {
    debug_assert!(rhs.cast::<CountVector<P>>().is_aligned());
    let zeros = [[token.simd().splat_int(0); NV]; MR];
    let (mut totals, mut counters, mut step_count) = (zeros, zeros, 0);
    macro_rules! widen_counters {
        () => {
            for i in 0..MR {
                for v in 0..NV {
                    totals[i][v] = token.widen_counters(totals[i][v], counters[i][v]);
                }
            }
        };
    }
    for segment in segments {
        for k in 0..segment.len {
            if P::MAX_STEPS == Some(step_count) {
                widen_counters!();
                (counters, step_count) = (zeros, 0);
            }
            step_count += 1;
            // SAFETY: word `k` of the segment is readable in the panel and in each row.
            unsafe {
                let b = rhs.add((segment.rhs_row + k) * NR).cast::<[CountVector<P>; NV]>().read();
                for i in 0..MR {
                    let word = *lhs[i].wrapping_offset(segment.lhs_offset).add(k);
                    let a = token.simd().splat_int(word.cast_signed());
                    for v in 0..NV {
                        counters[i][v] = token.accumulate_popcount(counters[i][v], a, b[v]);
                    }
                }
            }
        }
    }
    if P::MAX_STEPS.is_none() {
        return counters;
    }
    widen_counters!();
    totals
}
