//! The AVX2 kernel for short reductions, and for columns that each compare only some adjacent bits
//! of every word. Each column has one byte of a vector, into which a shuffle selects its bits of A.
//!
//! A panel has one *plane* for each nibble that a mask spans. A plane is a vector of shuffle
//! indices, a vector of masks, and a vector of B's bits for each word of depth.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use super::epilogue::{BitEpilogue, OutputRows};
use super::format::{NR, WORD_BITS};
use super::tile::{BitKernelArgs, Prefetcher, find_row_offsets};
use bytemuck::{Zeroable, cast};
use std::arch::x86_64::*;
use std::ops::Range;
use tilework_simd::{Avx2, Simd, optimization_barrier};

pub(super) const MR: usize = 4;
/// The words of a vector.
pub(super) const VECTOR_WORDS: usize = size_of::<__m256i>() / size_of::<u32>();
/// The vectors of a plane that precede B: the shuffle indices and the masks.
pub(super) const HEADER_VECTORS: usize = 2;
/// The rows whose distances are computed before any is stored, so that each loop has its operands in
/// registers.
const BATCH_ROWS: usize = 8 * MR;

/// The distances between one row and the columns of a panel.
type Distances = __m256i;

/// The layout of a panel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Planes {
    pub count: usize,
    /// Whether each mask is one bit, which needs no population count.
    is_single_bit: bool,
    /// Whether B has at most half a panel of columns. The upper half of each vector then holds more
    /// nibbles of the same columns.
    is_folded: bool,
}

impl Planes {
    /// The layout for masks of `mask_bits`, if their distance over `depth` words fits in a byte.
    pub fn new(mask_bits: usize, depth: usize, column_count: usize) -> Option<Self> {
        let nibble_count = mask_bits.div_ceil(4);
        let is_folded = column_count <= NR / 2 && nibble_count > 1;
        let count = if is_folded { nibble_count.div_ceil(2) } else { nibble_count };
        let is_supported =
            (1..=WORD_BITS).contains(&mask_bits) && depth <= usize::from(u8::MAX) / mask_bits;
        is_supported.then_some(Self { count, is_single_bit: mask_bits == 1, is_folded })
    }

    /// Writes a column to its panel. The first plane gets the nibble with the lowest bit of `mask`.
    pub fn pack_column(self, panel: &mut [u32], column: usize, words: &[u32], mask: u32) {
        let vectors: &mut [[u8; NR]] = bytemuck::cast_slice_mut(panel);
        if self.is_single_bit {
            // The bits differ if A's masked byte equals that of B's complement.
            let byte = (mask.trailing_zeros() as usize % WORD_BITS) / 8;
            let select_byte = |word: u32| (word & mask).to_le_bytes()[byte];
            (vectors[0][column], vectors[1][column]) = (byte as u8, select_byte(mask));
            for (vector, word) in vectors[HEADER_VECTORS..].iter_mut().zip(words) {
                vector[column] = if mask == 0 { u8::MAX } else { select_byte(!word) };
            }
            return;
        }
        let mut nibbles = mask.trailing_zeros() / 4..8;
        for lane in [column, column + NR / 2].into_iter().take(1 + usize::from(self.is_folded)) {
            for (plane, nibble) in
                vectors.chunks_mut(HEADER_VECTORS + words.len()).zip(&mut nibbles)
            {
                // The kernel puts a word's four low nibbles in bytes 0 to 3, and its high ones in 4 to 7.
                plane[0][lane] = (nibble / 2 + nibble % 2 * 4) as u8;
                for (vector, word) in plane[1..].iter_mut().zip([mask].iter().chain(words)) {
                    vector[lane] = (word >> (4 * nibble) & 15) as u8;
                }
            }
        }
    }
}

/// # Safety
/// `args` meets the preconditions of `BitKernel::multiply`, with B in the layout of `planes`.
pub(super) unsafe fn multiply(
    token: Avx2,
    args: &BitKernelArgs<'_, '_>,
    mut prefetcher: Prefetcher,
    planes: Planes,
) {
    let (row_count, mut distances) = (args.rows.row_count, [Distances::zeroed(); BATCH_ROWS]);
    let plane_vectors = args.rhs.panel_stride as usize / size_of::<__m256i>() / planes.count;
    for first_row in (0..row_count).step_by(BATCH_ROWS) {
        for panel in 0..args.column_count.div_ceil(NR) {
            let batch = Batch {
                token,
                args,
                planes,
                plane_vectors,
                rows: first_row..row_count.min(first_row + BATCH_ROWS),
                panel,
            };
            let (distances, prefetcher) = (&mut distances, &mut prefetcher);
            // SAFETY: the rows and the panel are those of `args`, and each arm has its plane count.
            unsafe {
                match (planes.is_single_bit, planes.count) {
                    (true, _) => batch.compute_distances::<true, 1>(distances, prefetcher),
                    (_, 1) => batch.compute_distances::<false, 1>(distances, prefetcher),
                    (_, 2) => batch.compute_distances::<false, 2>(distances, prefetcher),
                    _ => batch.compute_distances::<false, 0>(distances, prefetcher),
                }
                batch.store(distances);
            }
        }
    }
}

/// At most [`BATCH_ROWS`] rows, and one panel.
struct Batch<'a> {
    token: Avx2,
    args: &'a BitKernelArgs<'a, 'a>,
    planes: Planes,
    /// The length of a plane.
    plane_vectors: usize,
    rows: Range<usize>,
    panel: usize,
}

impl Batch<'_> {
    /// `PLANES` is the plane count as a constant, or 0.
    ///
    /// # Safety
    /// As for [`multiply`], and the rows and the panel are those of `args`.
    #[target_feature(enable = "avx2")]
    unsafe fn compute_distances<const IS_SINGLE_BIT: bool, const PLANES: usize>(
        &self,
        distances: &mut [Distances; BATCH_ROWS],
        prefetcher: &mut Prefetcher,
    ) {
        let (group, plane_count) =
            (self.args.rows, if PLANES > 0 { PLANES } else { self.planes.count });
        let rhs = self.args.rhs.skip(0, self.panel * NR).start.cast::<__m256i>();
        let plane_vectors = self.plane_vectors;
        let nibble_popcounts = cast([[0u8, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4]; 2]);
        let tiles = distances.as_chunks_mut::<MR>().0;
        for (first_row, tile) in self.rows.clone().step_by(MR).zip(tiles) {
            prefetcher.advance();
            let (mut lhs, mut sums) = ([group.lhs; MR], [Distances::zeroed(); MR]);
            for i in 0..MR {
                let row = find_row_offsets(&group, (first_row + i).min(self.rows.end - 1)).lhs_row;
                lhs[i] = group.lhs.wrapping_offset(group.lhs_stride.wrapping_mul(row as isize));
            }
            for segment in group.segments {
                debug_assert!(HEADER_VECTORS + segment.rhs_row + segment.len <= plane_vectors);
                let (mut k, end) = (segment.lhs_offset, segment.lhs_offset + segment.len as isize);
                let mut b_index = HEADER_VECTORS + segment.rhs_row;
                while k < end {
                    let mut a = sums;
                    for i in 0..MR {
                        // SAFETY: word `k` of the segment is readable in each row.
                        let word = unsafe { *lhs[i].wrapping_offset(k) };
                        a[i] = _mm256_set1_epi32(word.cast_signed());
                        if !IS_SINGLE_BIT {
                            a[i] = _mm256_srlv_epi32(a[i], _mm256_set1_epi64x(4 << 32));
                        }
                    }
                    for plane_index in 0..plane_count {
                        // SAFETY: each plane is aligned, and has a header and the segment's words.
                        let (indices, masks, b) = unsafe {
                            let plane = rhs.add(plane_index * plane_vectors);
                            (*plane, *plane.add(1), *plane.add(b_index))
                        };
                        for i in 0..MR {
                            let a = _mm256_shuffle_epi8(a[i], indices);
                            sums[i] = if IS_SINGLE_BIT {
                                // A true comparison is −1.
                                _mm256_sub_epi8(
                                    sums[i],
                                    _mm256_cmpeq_epi8(_mm256_and_si256(a, masks), b),
                                )
                            } else {
                                let differences = _mm256_and_si256(_mm256_xor_si256(a, b), masks);
                                _mm256_add_epi8(
                                    sums[i],
                                    _mm256_shuffle_epi8(nibble_popcounts, differences),
                                )
                            };
                        }
                    }
                    (k, b_index) = (optimization_barrier(k + 1), b_index + 1);
                }
            }
            if self.planes.is_folded {
                for sum in &mut sums {
                    *sum = _mm256_add_epi8(*sum, _mm256_permute2x128_si256::<1>(*sum, *sum));
                }
            }
            *tile = sums;
        }
    }

    /// # Safety
    /// As for [`compute_distances`](Self::compute_distances).
    #[inline(always)]
    unsafe fn store(&self, distances: &[Distances; BATCH_ROWS]) {
        let epilogue = &self.args.rows.epilogue;
        self.token.with_features(
            #[inline(always)]
            // SAFETY: both epilogues are that of `args`.
            || unsafe {
                match epilogue.to_plain() {
                    Some(plain) => self.store_with(&plain, distances),
                    None => self.store_with(epilogue, distances),
                }
            },
        )
    }

    /// # Safety
    /// As for [`store`](Self::store), and `epilogue` is that of `args`.
    #[inline(always)]
    unsafe fn store_with(&self, epilogue: &BitEpilogue<'_>, distances: &[Distances; BATCH_ROWS]) {
        let (group, column_count, panel, end) =
            (self.args.rows, self.args.column_count, self.panel, self.rows.end);
        // Two rows of 32-bit distances fill half of the registers.
        let pairs: &[[[i64; 4]; 2]] = bytemuck::must_cast_slice(distances.as_chunks::<2>().0);
        for (row, pair) in self.rows.clone().step_by(2).zip(pairs) {
            let mut tile = [[Distances::zeroed(); 4]; 2];
            for (wide, &bytes) in tile.as_flattened_mut().iter_mut().zip(pair.as_flattened()) {
                // SAFETY: the token proves that the CPU supports the instructions.
                *wide = unsafe { _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bytes)) };
            }
            let count = (end - row).min(2);
            let indices =
                [row, row + count - 1].map(|row| find_row_offsets(&group, row).output_row);
            // SAFETY: the rows and the panel are those of `args`, whose output is writable.
            unsafe {
                epilogue.store_tile(
                    self.token,
                    tile,
                    OutputRows { indices, count },
                    panel,
                    column_count,
                )
            };
        }
    }
}
