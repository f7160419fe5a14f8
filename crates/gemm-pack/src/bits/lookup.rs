//! The AVX2 kernel. AVX2 has no population count, so it reads distances from lookup tables.
//!
//! A panel stores each nibble of its 32 columns in a separate byte, which `vpshufb` uses as an index.
//! A's nibble selects the table, which lists its distances from all 16 nibbles. A distance is at most
//! 4, so one table serves two rows of A, one in each half of its bytes, and one shuffle performs 256
//! multiplications. Three results can be added before a half overflows.
//!
//! Those sums are added to two byte accumulators without separating the halves. For a 16-bit lane
//! whose nibbles from the lowest are p, q, r and s, the accumulators hold, modulo 256:
//!
//! ```text
//!            low byte       high byte
//! unshifted  Σ p + 16 Σ q   Σ r + 16 Σ s
//! shifted    Σ q + 16 Σ r   Σ s
//! ```
//!
//! While each sum is below 256, back substitution from Σ s recovers all four.

use super::format::{NR, WORD_BITS};
use super::tile::{BitKernelArgs, Prefetcher, TileRows};
use crate::kernel::Segment;
use bytemuck::Zeroable;
use std::arch::x86_64::*;
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_simd::Avx2;

/// A table serves a pair of rows.
pub(super) const MR: usize = 2;
const WORD_NIBBLES: usize = WORD_BITS / 4;
/// The words that a panel stores for each word of depth.
pub(super) const ROW_WORDS: usize = WORD_NIBBLES * NR / size_of::<u32>();
/// The most nibbles whose distances fit in a byte accumulator.
const MAX_RUN_NIBBLES: usize = u8::MAX as usize / 4;
/// The most nibbles whose distances fit in a 16-bit accumulator.
const MAX_U16_NIBBLES: usize = u16::MAX as usize / 4;
/// The most row pairs that reuse a run of B while it is in L1.
const MAX_PAIRS: usize = 8;
/// The most panels that share one load of a table.
const MAX_PANELS: usize = 4;
/// The limit on the table offsets of all pairs. Deeper reductions use fewer pairs, down to one.
const MAX_LUT_OFFSET_BYTES: usize = 256 << 10;

#[repr(align(64))]
struct Tables([[u8; 16]; 256]);

/// Table `p + 16 q` has the distances from nibble p in its low halves, and from q in its high ones.
static TABLES: Tables = {
    let mut tables = [[0; 16]; 256];
    let mut entry = 0usize;
    while entry < 256 * 16 {
        let (p, q, b) = (entry >> 4 & 15, entry >> 8, entry & 15);
        tables[entry >> 4][b] = ((p ^ b).count_ones() | (q ^ b).count_ones() << 4) as u8;
        entry += 1;
    }
    Tables(tables)
};

/// For one word of a pair of rows, the offset of each nibble's table, in units of 8 bytes.
type LutOffsets = [u16; WORD_NIBBLES];
/// The 16-bit distances from one panel, as `[row of the pair][half of the columns]`.
type NarrowTile = [[__m256i; 2]; MR];
/// The 32-bit distances from one panel, as `[row of the pair][quarter of the columns]`.
type WideTile = [[__m256i; 4]; MR];

/// Writes a column to its panel.
///
/// A word's low nibbles come first, then its high ones. Columns 0 to 15 take the even bytes of a
/// vector and the others the odd ones, so that each half is in order after widening to 16 bits.
pub(super) fn pack_column(panel: &mut [u32], column: usize, words: &[u32]) {
    let lane = column % 16 * 2 + column / 16;
    let rows: &mut [[[u8; NR]; WORD_NIBBLES]] = bytemuck::cast_slice_mut(panel);
    for (vectors, word) in rows.iter_mut().zip(words) {
        for (i, byte) in word.to_le_bytes().into_iter().enumerate() {
            (vectors[i][lane], vectors[i + 4][lane]) = (byte & 15, byte >> 4);
        }
    }
}

/// The length of one pair's table offsets. [`compute_lut_offsets`] writes one entry past the end.
#[inline]
fn lut_offset_stride(depth: usize) -> usize {
    depth + 1
}

/// The scratch for reductions of at most `depth` words.
pub(super) fn workspace_size(depth: usize) -> WorkspaceSize {
    let (stride, max_len) =
        (lut_offset_stride(depth), MAX_LUT_OFFSET_BYTES / size_of::<LutOffsets>());
    WorkspaceSize::of::<LutOffsets>((MAX_PAIRS * stride).min(max_len).max(stride))
        + WorkspaceSize::of::<NarrowTile>(MAX_PAIRS * MAX_PANELS)
}

/// # Safety
/// - `args` meets the preconditions of `BitKernel::multiply`, with B in this module's format.
/// - The CPU supports the features of [`Avx2`], as `token` proves.
#[target_feature(enable = "avx2,fma,bmi2")]
pub(super) unsafe fn multiply(
    token: Avx2,
    args: &BitKernelArgs<'_, '_>,
    mut prefetcher: Prefetcher,
    mut workspace: Workspace<'_>,
) {
    let (row_count, panel_count) = (args.rows.row_count, args.column_count.div_ceil(NR));
    if row_count == 0 {
        return;
    }
    let stride = lut_offset_stride(args.rows.segments.iter().map(|segment| segment.len).sum());
    let max_pairs = (MAX_LUT_OFFSET_BYTES / size_of::<LutOffsets>() / stride).clamp(1, MAX_PAIRS);
    let lut_offsets = workspace.take::<LutOffsets>(max_pairs * stride);
    let tile_count = max_pairs.min(row_count.div_ceil(MR)) * panel_count.min(MAX_PANELS);
    let accumulators = workspace.take::<NarrowTile>(tile_count);
    accumulators.fill(NarrowTile::zeroed());
    let (mut pairs, mut first_row) = ([TileRows::new(args, 0); MAX_PAIRS], 0);
    while first_row < row_count {
        let pair_count = max_pairs.min((row_count - first_row).div_ceil(MR));
        for (i, pair) in pairs[..pair_count].iter_mut().enumerate() {
            *pair = TileRows::new(args, first_row + i * MR);
            let target = &mut lut_offsets[i * stride..][..stride];
            // SAFETY: the pair is rows of `args`, and `stride` exceeds the segments' total length.
            unsafe { compute_lut_offsets(pair.lhs, args.rows.segments, target) };
        }
        let block = PairBlock { token, args, pairs: &pairs[..pair_count], lut_offsets, stride };
        let mut panel = 0;
        while panel < panel_count {
            // SAFETY: each arm multiplies at most the `panel_count - panel` remaining panels, and
            // the loop above has computed the offsets of these pairs.
            panel += unsafe {
                match panel_count - panel {
                    1 => block.multiply_panels::<1>(panel, accumulators, &mut prefetcher),
                    2 | 3 => block.multiply_panels::<2>(panel, accumulators, &mut prefetcher),
                    _ => block.multiply_panels::<MAX_PANELS>(panel, accumulators, &mut prefetcher),
                }
            };
        }
        first_row += pair_count * MR;
    }
}

/// Computes the table offsets for the pair of rows at `lhs`, with the segments concatenated.
///
/// # Safety
/// - The segments are readable in both rows.
/// - `lut_offsets` is longer than all segments together.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn compute_lut_offsets(
    lhs: [*const u32; MR],
    segments: &[Segment],
    lut_offsets: &mut [LutOffsets],
) {
    debug_assert!(segments.iter().map(|segment| segment.len).sum::<usize>() < lut_offsets.len());
    // Each 64-bit lane of `p` and `q` holds the same two words of one row.
    let convert_two_words = |p: __m256i, q: __m256i| {
        let bytes = _mm256_permute4x64_epi64::<0b01_01_00_00>(_mm256_unpacklo_epi8(p, q));
        let halves = _mm256_srlv_epi64(bytes, _mm256_setr_epi64x(0, 4, 0, 4));
        let nibbles = _mm256_and_si256(halves, _mm256_set1_epi8(15));
        _mm256_maddubs_epi16(nibbles, _mm256_set1_epi16(i16::from_le_bytes([2, 32])))
    };
    let mut target = lut_offsets.as_mut_ptr();
    for &Segment { lhs_offset, len, .. } in segments {
        let (p, q) = (lhs[0].wrapping_offset(lhs_offset), lhs[1].wrapping_offset(lhs_offset));
        // SAFETY: only words below `len` are read. An odd segment writes one entry past its end,
        // which is the next segment's first or the spare one.
        unsafe {
            for k in (0..len / 2).map(|k| 2 * k) {
                let load =
                    |row: *const u32| _mm256_set1_epi64x(row.add(k).cast::<i64>().read_unaligned());
                _mm256_storeu_si256(target.add(k).cast(), convert_two_words(load(p), load(q)));
            }
            if len % 2 == 1 {
                let load = |row: *const u32| _mm256_set1_epi32((*row.add(len - 1)).cast_signed());
                _mm256_storeu_si256(
                    target.add(len - 1).cast(),
                    convert_two_words(load(p), load(q)),
                );
            }
            target = target.add(len);
        }
    }
}

/// At most [`MAX_PAIRS`] pairs of rows, with their table offsets.
struct PairBlock<'a> {
    token: Avx2,
    args: &'a BitKernelArgs<'a, 'a>,
    pairs: &'a [TileRows<MR>],
    lut_offsets: &'a [LutOffsets],
    /// The stride between the pairs' offsets, in entries.
    stride: usize,
}

impl PairBlock<'_> {
    /// Multiplies the pairs by the `N` panels from `first_panel` on, and returns `N`.
    /// `accumulators` has `N` zeroed tiles for each pair, and is zeroed again on return.
    ///
    /// # Safety
    /// - `self.args` meets the preconditions of [`multiply`], and has those panels.
    /// - [`compute_lut_offsets`] has filled each pair's offsets from its segments.
    #[target_feature(enable = "avx2,fma,bmi2")]
    unsafe fn multiply_panels<const N: usize>(
        &self,
        first_panel: usize,
        accumulators: &mut [NarrowTile],
        prefetcher: &mut Prefetcher,
    ) -> usize {
        let args = self.args;
        debug_assert!(first_panel + N <= args.column_count.div_ceil(NR));
        let rhs = args.rhs.skip(0, first_panel * NR);
        let narrow_tiles = &mut accumulators.as_chunks_mut::<N>().0[..self.pairs.len()];
        // Only a reduction that is too deep for 16 bits initializes these.
        let mut wide_tiles = None;
        let (mut lut_offsets, mut accumulated_nibbles) =
            (self.lut_offsets.as_ptr().cast::<u16>(), 0);

        let mut segments = args.rows.segments.iter().peekable();
        while let Some(&Segment { rhs_row, mut len, .. }) = segments.next() {
            // The offsets are contiguous, so segments that are adjacent in B can be merged.
            while let Some(next) = segments.next_if(|next| next.rhs_row == rhs_row + len) {
                len += next.len;
            }
            let (mut nibble, end) = (rhs_row * WORD_NIBBLES, (rhs_row + len) * WORD_NIBBLES);
            while nibble < end {
                let run_len = MAX_RUN_NIBBLES.min(end - nibble);
                if accumulated_nibbles + run_len > MAX_U16_NIBBLES {
                    flush_to_wide(narrow_tiles, &mut wide_tiles);
                    accumulated_nibbles = 0;
                }
                // SAFETY: the run is part of a segment, so it is within the panels and within each
                // pair's offsets.
                unsafe {
                    let b = rhs.start.cast::<__m256i>().add(nibble);
                    for (i, tiles) in narrow_tiles.iter_mut().enumerate() {
                        let offsets = lut_offsets.add(i * self.stride * WORD_NIBBLES);
                        accumulate_run(offsets, b, rhs.panel_stride, run_len, tiles);
                    }
                    lut_offsets = lut_offsets.add(run_len);
                }
                (nibble, accumulated_nibbles) = (nibble + run_len, accumulated_nibbles + run_len);
            }
        }

        let (epilogue, column_count) = (args.rows.epilogue, args.column_count);
        for (i, (pair, tiles)) in self.pairs.iter().zip(narrow_tiles).enumerate() {
            for n in 0..N {
                prefetcher.advance();
                let distances = widen_tile(&tiles[n], wide_tiles.as_ref().map(|wide| &wide[i][n]));
                tiles[n] = NarrowTile::zeroed();
                // SAFETY: the pair and the panel are those of `args`, whose output is writable.
                unsafe {
                    epilogue.store_tile(
                        self.token,
                        distances,
                        pair.output,
                        first_panel + n,
                        column_count,
                    )
                };
            }
        }
        N
    }
}

/// Adds the distances over `len` nibbles, at most [`MAX_RUN_NIBBLES`], to `tiles`.
///
/// # Safety
/// - `len` values are readable from `lut_offsets`, and each is the offset of a table.
/// - `len` aligned vectors are readable from `rhs` in each of `N` panels, `panel_stride` bytes apart.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn accumulate_run<const N: usize>(
    lut_offsets: *const u16,
    rhs: *const __m256i,
    panel_stride: isize,
    len: usize,
    tiles: &mut [NarrowTile; N],
) {
    debug_assert!(len <= MAX_RUN_NIBBLES);
    // SAFETY: every use has a table's offset, `k < len` and `n < N`.
    let look_up = |lut_offset: u32, k: usize, n: usize| unsafe {
        let table = TABLES.0.as_ptr().cast::<u64>().add(lut_offset as usize);
        let indices = rhs.add(k).byte_offset(n as isize * panel_stride);
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(*table.cast()), *indices)
    };
    // SAFETY: every use has `k < len`.
    let load_offset = |k: usize| u32::from(unsafe { *lut_offsets.add(k) });
    let [mut unshifted, mut shifted] = [[_mm256_setzero_si256(); N]; 2];
    let mut accumulate = |n: usize, halves: __m256i| {
        unshifted[n] = _mm256_add_epi8(unshifted[n], halves);
        shifted[n] = _mm256_add_epi8(shifted[n], _mm256_srli_epi16::<4>(halves));
    };
    let mut k = 0;
    while k + 3 <= len {
        // The loop is limited by the load ports, so one load fetches two offsets.
        // SAFETY: `k + 1 < len`.
        let offsets = unsafe { lut_offsets.add(k).cast::<u32>().read_unaligned() };
        for n in 0..N {
            let sum =
                _mm256_add_epi8(look_up(offsets & 0xffff, k, n), look_up(offsets >> 16, k + 1, n));
            accumulate(n, _mm256_add_epi8(sum, look_up(load_offset(k + 2), k + 2, n)));
        }
        k += 3;
    }
    for k in k..len {
        for n in 0..N {
            accumulate(n, look_up(load_offset(k), k, n));
        }
    }

    // The low byte of `mixed` is Σ x + 16 Σ y, and `known` is Σ y. Returns Σ x.
    let substitute = |mixed: __m256i, known: __m256i| {
        let difference = _mm256_sub_epi8(mixed, _mm256_slli_epi16::<4>(known));
        _mm256_and_si256(difference, _mm256_set1_epi16(255))
    };
    for n in 0..N {
        let s = _mm256_srli_epi16::<8>(shifted[n]);
        let r = substitute(_mm256_srli_epi16::<8>(unshifted[n]), s);
        let q = substitute(shifted[n], r);
        let p = substitute(unshifted[n], q);
        for (total, sum) in tiles[n].as_flattened_mut().iter_mut().zip([p, r, q, s]) {
            *total = _mm256_add_epi16(*total, sum);
        }
    }
}

/// `narrow` in 32 bits, plus `addend`.
#[inline]
#[target_feature(enable = "avx2")]
fn widen_tile(narrow: &NarrowTile, addend: Option<&WideTile>) -> WideTile {
    let mut tile = WideTile::zeroed();
    let halves: &[__m128i; 8] = bytemuck::must_cast_ref(narrow);
    for (wide, half) in tile.as_flattened_mut().iter_mut().zip(halves) {
        *wide = _mm256_cvtepu16_epi32(*half);
    }
    if let Some(addend) = addend {
        for (wide, addend) in tile.as_flattened_mut().iter_mut().zip(addend.as_flattened()) {
            *wide = _mm256_add_epi32(*wide, *addend);
        }
    }
    tile
}

/// Adds `narrow_tiles` to `wide_tiles`, and zeroes them.
#[cold]
#[target_feature(enable = "avx2")]
fn flush_to_wide<const N: usize>(
    narrow_tiles: &mut [[NarrowTile; N]],
    wide_tiles: &mut Option<[[WideTile; N]; MAX_PAIRS]>,
) {
    let wide_tiles = wide_tiles.get_or_insert([[WideTile::zeroed(); N]; MAX_PAIRS]);
    for (wide, narrow) in
        wide_tiles.as_flattened_mut().iter_mut().zip(narrow_tiles.as_flattened_mut())
    {
        *wide = widen_tile(narrow, Some(wide));
        *narrow = NarrowTile::zeroed();
    }
}
