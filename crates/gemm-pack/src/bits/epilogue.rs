//! The binary form of the epilogue: from Hamming distances to integers, floats or bits.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use super::format::{MAX_DEPTH_BITS, NR};
use bytemuck::Pod;
use tilework_core::RawMat;
use tilework_core::epilogue::{FusedEpilogue, TileEpilogue, TilePosition};
use tilework_simd::{Backend, Simd, with_simd};

/// Converts distances to dot products, and stores them. Every slice is indexed by column, and is
/// padded to whole panels.
#[derive(Clone, Copy, Debug)]
pub struct BitEpilogue<'a> {
    /// Each column's dot product at distance 0.
    pub compensation: &'a [i32],
    /// Whether distances are doubled. They must be, unless the segments count each bit twice.
    pub doubles_distance: bool,
    /// The output and its element type.
    pub output: BitOutput<'a>,
}

/// The form in which dot products are stored. Only the start and the row stride of a matrix are used.
#[derive(Clone, Copy, Debug)]
pub enum BitOutput<'a> {
    /// Unchanged.
    Dots(RawMat<i32>),
    /// `dot · scale + bias`, passed through the f32 epilogue.
    Floats {
        /// Each column's factor.
        scale: &'a [f32],
        /// Each column's addend.
        bias: &'a [f32],
        /// The output, with any residual and clamp.
        fused: FusedEpilogue,
    },
    /// The bit `(dot < limit) ^ is_inverted` of a [`Threshold`].
    Signs {
        /// Each column's limit.
        limits: &'a [i32],
        /// One bit for each column.
        inversions: &'a [u32],
        /// One word for each row and panel, which is written whole.
        words: RawMat<u32>,
    },
}

/// A scale, a bias and the sign function, folded into one integer comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Threshold {
    /// The lowest dot product whose sign differs from that of the lowest ones.
    pub limit: i32,
    /// Whether dot products below `limit` give +1, as they do with a negative scale.
    pub is_inverted: bool,
}

impl Threshold {
    /// Gives a clear bit for every dot product. It suits the padding columns of a panel.
    pub const ALWAYS_CLEAR: Self = Self { limit: -2 * MAX_DEPTH_BITS as i32, is_inverted: false };

    /// The threshold that gives −1 exactly where [`BitOutput::Floats`] is below zero on `backend`.
    ///
    /// It is found by bisection on the same arithmetic, because `−bias / scale` rounds differently.
    pub fn new(backend: Backend, scale: f32, bias: f32) -> Self {
        let is_inverted = scale < 0.0;
        let (mut low, mut high) = (-(MAX_DEPTH_BITS as i32), MAX_DEPTH_BITS as i32 + 1);
        with_simd!(backend, |simd| while low < high {
            let dot = low + (high - low) / 2;
            let value = simd.mul_add(simd.splat(dot as f32), simd.splat(scale), simd.splat(bias));
            if (simd.first_lane(value) < 0.0) == is_inverted { high = dot } else { low = dot + 1 }
        });
        Self { limit: low, is_inverted }
    }
}

impl TileEpilogue for BitEpilogue<'_> {
    type Accumulator = i32;

    /// `column` is the first of a panel.
    #[inline]
    fn skip_columns(self, column: usize) -> Self {
        debug_assert!(column.is_multiple_of(NR));
        let output = match self.output {
            BitOutput::Dots(dots) => BitOutput::Dots(RawMat { start: dots.at(0, column), ..dots }),
            BitOutput::Floats { scale, bias, fused } => BitOutput::Floats {
                scale: &scale[column..],
                bias: &bias[column..],
                fused: fused.skip_columns(column),
            },
            BitOutput::Signs { limits, inversions, words } => BitOutput::Signs {
                limits: &limits[column..],
                inversions: &inversions[column / NR..],
                words: RawMat { start: words.at(0, column / NR), ..words },
            },
        };
        Self { compensation: &self.compensation[column..], output, ..self }
    }

    /// # Panics
    /// If the reduction has more than one K block.
    #[inline]
    fn for_k_block(self, is_first: bool, is_last: bool) -> Self {
        assert!(is_first && is_last, "the output cannot hold a partial distance");
        self
    }
}

/// The output rows of a register tile.
#[derive(Clone, Copy)]
pub(super) struct OutputRows<const MR: usize> {
    /// The entries from `count` on repeat the last distinct one.
    pub indices: [usize; MR],
    pub count: usize,
}

impl BitEpilogue<'_> {
    /// The same epilogue if it only scales doubled distances to floats. The copy's constants remove
    /// the other stages' tests from a loop that inlines [`store_tile`](Self::store_tile).
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub(super) fn to_plain(self) -> Option<Self> {
        let BitOutput::Floats { scale, bias, fused } = self.output else { return None };
        let plain = FusedEpilogue::new(fused.output, fused.output_stride);
        let output = BitOutput::Floats { scale, bias, fused: plain };
        let is_plain = self.doubles_distance && fused.is_identity();
        is_plain.then_some(Self { doubles_distance: true, output, ..self })
    }

    /// Converts and stores the `distances` of `rows` from one `panel`, of an output that has
    /// `column_count` columns in total.
    ///
    /// # Safety
    /// - The panel's first column is below `column_count`, and the slices cover the whole panel.
    /// - The output is writable, and any residual readable, for these rows and that panel's columns
    ///   below `column_count`.
    #[inline(always)]
    pub(super) unsafe fn store_tile<S: Simd, const MR: usize, const NV: usize>(
        &self,
        simd: S,
        distances: [[S::IntVector; NV]; MR],
        rows: OutputRows<MR>,
        panel: usize,
        column_count: usize,
    ) {
        const { assert!(NV * S::LANES == NR) };
        let (first_column, mut dots) = (panel * NR, distances);
        debug_assert!(first_column < column_count);
        if self.doubles_distance {
            for i in 0..MR {
                for v in 0..NV {
                    dots[i][v] = simd.add_int(dots[i][v], dots[i][v]);
                }
            }
        }
        for v in 0..NV {
            // SAFETY: `compensation` covers the panel.
            let compensation =
                unsafe { load_columns::<S, _, _>(self.compensation, first_column, v) };
            for i in 0..MR {
                dots[i][v] = simd.sub_int(compensation, dots[i][v]);
            }
        }
        let width = column_count - first_column;
        match self.output {
            BitOutput::Dots(output) => {
                let start = output.start.wrapping_add(first_column);
                // SAFETY: the panel's first `width` columns are writable in these rows.
                unsafe { store_unchanged(simd, start, output.row_stride, dots, rows, width) }
            }
            BitOutput::Floats { scale, bias, ref fused } => {
                let mut values = [[simd.zero(); NV]; MR];
                for v in 0..NV {
                    // SAFETY: `scale` and `bias` cover the panel.
                    let (scale, bias) = unsafe {
                        (
                            load_columns::<S, _, _>(scale, first_column, v),
                            load_columns::<S, _, _>(bias, first_column, v),
                        )
                    };
                    for i in 0..MR {
                        values[i][v] = simd.mul_add(simd.convert_to_float(dots[i][v]), scale, bias);
                    }
                }
                // SAFETY: the panel's first `width` columns are writable in these rows.
                unsafe { store_floats(simd, fused, values, rows, first_column, width) }
            }
            BitOutput::Signs { limits, inversions, words } => {
                debug_assert!(panel < inversions.len());
                for i in 0..MR {
                    // SAFETY: `inversions` and `limits` cover the panel, and the panel's word is
                    // writable in this row.
                    unsafe {
                        let mut word = *inversions.get_unchecked(panel);
                        for v in 0..NV {
                            let limit = load_columns::<S, _, _>(limits, first_column, v);
                            let difference = simd.cast_to_float(simd.sub_int(dots[i][v], limit));
                            word ^= simd.sign_mask(difference) << (v * S::LANES);
                        }
                        *words
                            .start
                            .offset(rows.indices[i] as isize * words.row_stride)
                            .add(panel) = word;
                    }
                }
            }
        }
    }
}

/// Loads vector `v` of the panel that starts at `first_column`.
///
/// # Safety
/// `values` has at least `first_column + (v + 1) · S::LANES` elements.
#[inline(always)]
unsafe fn load_columns<S: Simd, T, V: Pod>(values: &[T], first_column: usize, v: usize) -> V {
    const { assert!(size_of::<V>() == S::LANES * size_of::<T>()) };
    debug_assert!(first_column + (v + 1) * S::LANES <= values.len());
    // SAFETY: `V` is `S::LANES` elements, which end within `values`.
    unsafe { values.as_ptr().add(first_column + v * S::LANES).cast::<V>().read_unaligned() }
}

/// Stores the first `width` columns of a tile, or all if it has fewer. `V` is a vector of `T`.
///
/// # Safety
/// Those columns are writable in `rows` of the matrix at `start`.
#[inline(always)]
unsafe fn store_unchanged<S: Simd, T, V: Pod, const MR: usize, const NV: usize>(
    simd: S,
    start: *mut T,
    row_stride: isize,
    tile: [[V; NV]; MR],
    rows: OutputRows<MR>,
    width: usize,
) {
    const { assert!(size_of::<[V; NV]>() == NR * size_of::<T>()) };
    for i in 0..MR {
        let row = start.wrapping_offset(rows.indices[i] as isize * row_stride);
        if width >= NR {
            // SAFETY: a row of the tile is `NR` elements, which are among the first `width`.
            unsafe { row.cast::<[V; NV]>().write_unaligned(tile[i]) };
            continue;
        }
        for v in 0..NV {
            if v * S::LANES < width {
                let (column, vector) = (v * S::LANES, bytemuck::must_cast(tile[i][v]));
                // SAFETY: only columns below `width` are stored.
                unsafe { simd.store_up_to(row.add(column).cast(), width - column, vector) };
            }
        }
    }
}

/// Passes the first `width` columns of a tile, or all if it has fewer, to the f32 epilogue.
///
/// # Safety
/// Those columns of `rows`, from `first_column` on, meet the preconditions of
/// [`FusedEpilogue::store_tile`].
#[inline(always)]
unsafe fn store_floats<S: Simd, const MR: usize, const NV: usize>(
    simd: S,
    fused: &FusedEpilogue,
    values: [[S::Vector; NV]; MR],
    rows: OutputRows<MR>,
    first_column: usize,
    width: usize,
) {
    // Reductions are often a few words, so testing each stage for each tile would be significant.
    if fused.is_identity() {
        let start = fused.output.wrapping_add(first_column);
        // SAFETY: the first `width` columns from `start` are writable in these rows.
        return unsafe { store_unchanged(simd, start, fused.output_stride, values, rows, width) };
    }
    let position = TilePosition {
        rows: rows.indices,
        row_count: rows.count,
        column: first_column,
        last_lanes: S::LANES,
    };
    if width >= NR {
        // SAFETY: the tile's `NR` columns are among the first `width`.
        return unsafe { fused.store_tile(simd, values, &position) };
    }
    // The last loop is not unrolled. It indexes a copy, so that `values` stays in registers.
    let mut narrow_tiles = [[[simd.zero()]; MR]; NV];
    for v in 0..NV {
        for i in 0..MR {
            narrow_tiles[v][i][0] = values[i][v];
        }
    }
    for v in 0..width.div_ceil(S::LANES) {
        let (column, last_lanes) =
            (first_column + v * S::LANES, S::LANES.min(width - v * S::LANES));
        // SAFETY: these `last_lanes` columns are among the first `width`.
        unsafe {
            fused.store_tile(
                simd,
                narrow_tiles[v],
                &TilePosition { column, last_lanes, ..position },
            )
        };
    }
}
