//! Loading one vector of B from each of its panel formats, and multiplying it.

use tilework_simd::Simd;

/// A way to load vectors from a row of a panel, and the arithmetic that they take.
pub(super) trait RhsLoad {
    /// The size of a stored element.
    const ELEMENT_BYTES: usize;
    /// Whether the main tiles get a specialised fast path, which doubles their code size.
    const HAS_FAST_PATH: bool = false;
    /// Whether the sums are i32 words.
    const IS_INTEGER: bool = false;
    /// Whether the sums are multiplied by the epilogue's column scales.
    const HAS_COLUMN_SCALE: bool = false;

    /// Loads vector `index` of the row, whose first `lane_count` lanes are columns of B.
    ///
    /// # Safety
    /// `row` is a readable panel row in this format, and has that vector.
    unsafe fn load<S: Simd>(simd: S, row: *const f32, index: usize, lane_count: usize)
    -> S::Vector;

    /// Adds the products of a broadcast word of A and `NV` vectors of B to a row of a tile.
    ///
    /// # Safety
    /// The CPU [supports the format](super::RhsFormat::select_integer).
    #[inline(always)]
    unsafe fn accumulate<S: Simd, const NV: usize>(
        simd: S,
        sums: &mut [S::Vector; NV],
        a: S::Vector,
        b: &[S::Vector; NV],
    ) {
        for v in 0..NV {
            sums[v] = simd.accumulate(sums[v], a, b[v]);
        }
    }
}

/// f32 rows of whole vectors.
pub(super) struct F32;

impl RhsLoad for F32 {
    const ELEMENT_BYTES: usize = size_of::<f32>();
    const HAS_FAST_PATH: bool = true;

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, row: *const f32, index: usize, _: usize) -> S::Vector {
        // SAFETY: rows in this format consist of whole vectors.
        unsafe { simd.load(row.add(index * S::LANES)) }
    }
}

/// Unpadded f32 rows that end inside a vector.
pub(super) struct MaskedTail;

impl RhsLoad for MaskedTail {
    const ELEMENT_BYTES: usize = size_of::<f32>();

    #[inline(always)]
    unsafe fn load<S: Simd>(
        simd: S,
        row: *const f32,
        index: usize,
        lane_count: usize,
    ) -> S::Vector {
        // SAFETY: only the lanes that are columns of B are read.
        unsafe { simd.load_partial(row.add(index * S::LANES), lane_count) }
    }
}

#[cfg(feature = "half")]
pub(super) struct F16;

#[cfg(feature = "half")]
impl RhsLoad for F16 {
    const ELEMENT_BYTES: usize = size_of::<u16>();

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, row: *const f32, index: usize, _: usize) -> S::Vector {
        // SAFETY: rows in this format consist of whole vectors.
        unsafe { simd.load_f16(row.cast::<u16>().add(index * S::LANES)) }
    }
}

/// An even vector is in the low halves of 32-bit lanes, and the next one in their high halves.
#[cfg(feature = "half")]
pub(super) struct Bf16;

#[cfg(feature = "half")]
impl RhsLoad for Bf16 {
    const ELEMENT_BYTES: usize = size_of::<u16>();

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, row: *const f32, index: usize, _: usize) -> S::Vector {
        // SAFETY: rows in this format consist of whole pairs of vectors.
        let pair = unsafe { simd.load(row.add(index / 2 * S::LANES)) };
        match index % 2 {
            0 => simd.shift_left(pair, 16),
            _ => simd.and(pair, simd.splat(f32::from_bits(0xffff_0000))),
        }
    }
}

/// i8 weights for f32 activations.
pub(super) struct I8;

impl RhsLoad for I8 {
    const ELEMENT_BYTES: usize = size_of::<i8>();
    const HAS_COLUMN_SCALE: bool = true;

    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, row: *const f32, index: usize, _: usize) -> S::Vector {
        // SAFETY: rows in this format consist of whole vectors.
        simd.convert_to_float(unsafe { simd.load_i8(row.cast::<i8>().add(index * S::LANES)) })
    }
}

/// Defines an integer format. `$load` loads a vector at `$source`, which points to `$element`s of one
/// column each, and `$accumulate` adds the products to `$sums`.
macro_rules! define_integer_format {
    (
        $(#[$doc:meta])* $name:ident, $element:ty, $has_fast_path:literal,
        |$simd:ident, $source:ident| $load:expr,
        |$sums:ident, $a:ident, $b:ident| $accumulate:expr
    ) => {
        $(#[$doc])*
        pub(super) struct $name;

        impl RhsLoad for $name {
            const ELEMENT_BYTES: usize = size_of::<$element>();
            const HAS_FAST_PATH: bool = $has_fast_path;
            const IS_INTEGER: bool = true;

            #[inline(always)]
            unsafe fn load<S: Simd>($simd: S, row: *const f32, index: usize, _: usize) -> S::Vector {
                let $source = row.cast::<$element>().wrapping_add(index * S::LANES);
                // SAFETY: rows in this format consist of whole vectors.
                unsafe { $load }
            }

            #[inline(always)]
            #[allow(unused_unsafe, reason = "only the dot-product instructions are optional")]
            unsafe fn accumulate<S: Simd, const NV: usize>(
                $simd: S,
                row: &mut [S::Vector; NV],
                a: S::Vector,
                words: &[S::Vector; NV],
            ) {
                let $a = $simd.cast_to_int(a);
                let (mut $sums, mut $b) = ([$a; NV], [$a; NV]);
                for v in 0..NV {
                    ($sums[v], $b[v]) = ($simd.cast_to_int(row[v]), $simd.cast_to_int(words[v]));
                }
                // SAFETY: the CPU supports the format's instructions.
                unsafe { $accumulate };
                for v in 0..NV {
                    row[v] = $simd.cast_to_float($sums[v]);
                }
            }
        }
    };
}

define_integer_format! {
    /// [`RhsFormat::Pairs`](super::RhsFormat::Pairs).
    Pairs, f32, true,
    |simd, source| simd.load(source),
    |sums, a, b| sums = simd.accumulate_pairs(sums, a, b)
}

define_integer_format! {
    /// [`RhsFormat::BytePairs`](super::RhsFormat::BytePairs).
    BytePairs, [i8; 2], false,
    |simd, source| simd.cast_to_float(simd.load_i8_pairs(source.cast())),
    |sums, a, b| sums = simd.accumulate_pairs(sums, a, b)
}

define_integer_format! {
    /// [`RhsFormat::DotPairs`](super::RhsFormat::DotPairs).
    DotPairs, f32, false,
    |simd, source| simd.load(source),
    |sums, a, b| for v in 0..NV {
        sums[v] = simd.dot_pairs(sums[v], a, b[v]);
    }
}

define_integer_format! {
    /// [`RhsFormat::Quads`](super::RhsFormat::Quads).
    Quads, f32, false,
    |simd, source| simd.load(source),
    |sums, a, b| for v in 0..NV {
        sums[v] = simd.dot_quads(sums[v], a, b[v]);
    }
}
