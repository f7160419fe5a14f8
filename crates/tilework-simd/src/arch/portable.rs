//! Four lanes that every CPU supports.
//!
//! They are plain Rust, except that on x86-64 the frequent operations are SSE2's, which give the same bits.
//! Vectorising their scalar forms would take a fifth of the build time of `conv`.

use crate::popcount::{MAX_BYTE_COUNTER_STEPS, Popcount};
use crate::vector::{MAX_LANES, Rounding, Sealed, Simd};
use bytemuck::{Pod, must_cast as cast};
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::array::from_fn;

/// The token of the instruction set that every CPU supports.
#[derive(Clone, Copy, Debug)]
pub struct Portable;

impl Portable {
    /// Always succeeds. It has the signature of the other tokens' detection.
    pub(crate) fn try_new() -> Option<Self> {
        Some(Self)
    }
}

type Vector = cfg_select! { target_arch = "x86_64" => __m128, _ => [f32; 4] };
type IntVector = cfg_select! { target_arch = "x86_64" => __m128i, _ => [i32; 4] };

/// Applies `f` to each lane, as a `T`.
#[inline(always)]
fn map_lanes<A: Pod, B: Pod, T: Pod, U: Pod>(a: A, f: impl Fn(T) -> U) -> B {
    let a: [T; 4] = cast(a);
    cast([f(a[0]), f(a[1]), f(a[2]), f(a[3])])
}

/// Applies `f` to corresponding lanes, as `T`s.
#[inline(always)]
fn zip_lanes<V: Pod, T: Pod>(a: V, b: V, f: impl Fn(T, T) -> T) -> V {
    let [a, b]: [[T; 4]; 2] = cast([a, b]);
    cast([f(a[0], b[0]), f(a[1], b[1]), f(a[2], b[2]), f(a[3], b[3])])
}

/// Evaluates an SSE2 intrinsic on x86-64, and elsewhere an equivalent expression.
macro_rules! sse2_or {
    ($intrinsic:expr, $otherwise:expr) => {{
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 CPU has SSE2, and the operands are registers.
        let result = unsafe { $intrinsic };
        #[cfg(not(target_arch = "x86_64"))]
        let result = $otherwise;
        result
    }};
}

/// Defines binary operations from their intrinsics and their scalar forms.
macro_rules! define_lanewise {
    ($vector:ty: $($name:ident: $intrinsic:ident, $scalar:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, a: $vector, b: $vector) -> $vector {
            sse2_or!($intrinsic(a, b), zip_lanes(a, b, $scalar))
        }
    )*};
}

impl Portable {
    /// Each lane's bits are those of `if_set` where `mask` is all ones, and of `otherwise` where it is 0.
    #[inline(always)]
    fn select(self, mask: Vector, if_set: Vector, otherwise: Vector) -> Vector {
        self.xor(otherwise, self.and(mask, self.xor(if_set, otherwise)))
    }
}

pub(super) const F16_EXPONENT_MASK: u16 = 0x7c00;
/// 2^(127 − 15): the difference of the exponent biases. Multiplying by it also normalises subnormal
/// inputs.
pub(super) const F16_EXPONENT_SCALE: f32 = f32::from_bits((127 + 112) << 23);

/// Widens an IEEE half-precision value exactly.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    let sign = u32::from(bits & 0x8000) << 16;
    let shifted = u32::from(bits & 0x7fff) << 13;
    let magnitude = if bits & F16_EXPONENT_MASK == F16_EXPONENT_MASK {
        shifted | f32::INFINITY.to_bits()
    } else {
        (f32::from_bits(shifted) * F16_EXPONENT_SCALE).to_bits()
    };
    f32::from_bits(sign | magnitude)
}

impl Sealed for Portable {}

impl Simd for Portable {
    type Vector = Vector;
    type IntVector = IntVector;
    const REGISTER_COUNT: usize = 16;
    const HAS_SPECIALIZED_KERNELS: bool = false;

    define_lanewise! { Vector:
        add: _mm_add_ps, |a: f32, b| a + b;
        sub: _mm_sub_ps, |a: f32, b| a - b;
        mul: _mm_mul_ps, |a: f32, b| a * b;
        div: _mm_div_ps, |a: f32, b| a / b;
        min: _mm_min_ps, |a: f32, b| if a < b { a } else { b };
        max: _mm_max_ps, |a: f32, b| if a > b { a } else { b };
        and: _mm_and_ps, |a: u32, b| a & b;
        or: _mm_or_ps, |a: u32, b| a | b;
        xor: _mm_xor_ps, |a: u32, b| a ^ b;
    }

    define_lanewise! { IntVector:
        add_int: _mm_add_epi32, i32::wrapping_add;
        sub_int: _mm_sub_epi32, i32::wrapping_sub;
        add_pairs: _mm_add_epi16, |a: [i16; 2], b| from_fn(|i| a[i].wrapping_add(b[i]));
        sub_pairs: _mm_sub_epi16, |a: [i16; 2], b| from_fn(|i| a[i].wrapping_sub(b[i]));
        mul_pairs: _mm_mullo_epi16, |a: [i16; 2], b| from_fn(|i| a[i].wrapping_mul(b[i]));
    }

    #[inline(always)]
    unsafe fn assume_available() -> Self {
        Self
    }

    /// As on the other instruction sets, each kernel is a function of its own.
    #[inline(never)]
    fn with_features<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        sse2_or!(_mm_set1_ps(value), [value; 4])
    }

    /// Not fused: without the instruction, a fused multiply-add is a slow library call.
    #[inline(always)]
    fn mul_add(self, a: Vector, b: Vector, c: Vector) -> Vector {
        self.add(self.mul(a, b), c)
    }

    #[inline(always)]
    fn max_bits(self, a: Vector, b: Vector) -> Vector {
        zip_lanes(a, b, u32::max)
    }

    #[inline(always)]
    fn mul_int(self, a: IntVector, b: IntVector) -> IntVector {
        zip_lanes(a, b, i32::wrapping_mul)
    }

    #[inline(always)]
    fn select_less(self, a: Vector, b: Vector, if_less: Vector, otherwise: Vector) -> Vector {
        let mask =
            sse2_or!(_mm_cmplt_ps(a, b), cast::<[i32; 4], _>(from_fn(|i| -i32::from(a[i] < b[i]))));
        self.select(mask, if_less, otherwise)
    }

    #[inline(always)]
    fn select_equal(self, a: Vector, b: Vector, if_equal: Vector, otherwise: Vector) -> Vector {
        let mask = sse2_or!(
            _mm_cmpeq_ps(a, b),
            cast::<[i32; 4], _>(from_fn(|i| -i32::from(a[i] == b[i])))
        );
        self.select(mask, if_equal, otherwise)
    }

    #[inline(always)]
    fn sqrt(self, a: Vector) -> Vector {
        map_lanes(a, f32::sqrt)
    }

    #[inline(always)]
    fn round(self, a: Vector, rounding: Rounding) -> Vector {
        match rounding {
            Rounding::NearestEven => map_lanes(a, f32::round_ties_even),
            Rounding::Down => map_lanes(a, f32::floor),
            Rounding::Up => map_lanes(a, f32::ceil),
            Rounding::TowardZero => map_lanes(a, f32::trunc),
        }
    }

    #[inline(always)]
    fn shift_left(self, a: Vector, count: u32) -> Vector {
        map_lanes(a, |lane: u32| lane.wrapping_shl(count))
    }

    #[inline(always)]
    fn sign_mask(self, a: Vector) -> u32 {
        let lanes: [u32; 4] = cast(a);
        (0..4).fold(0, |mask, i| mask | (lanes[i] >> 31) << i)
    }

    #[inline(always)]
    fn convert_to_float(self, a: IntVector) -> Vector {
        sse2_or!(_mm_cvtepi32_ps(a), map_lanes(a, |lane: i32| lane as f32))
    }

    #[inline(always)]
    fn convert_to_int(self, a: Vector) -> IntVector {
        sse2_or!(_mm_cvtps_epi32(a), map_lanes(a, |lane: f32| lane.round_ties_even() as i32))
    }

    #[inline(always)]
    fn shift_right_int(self, a: IntVector, count: u32) -> IntVector {
        map_lanes(a, |lane: i32| lane.wrapping_shr(count))
    }

    #[inline(always)]
    fn pack_bytes(self, [a, b, c, d]: [IntVector; 4]) -> IntVector {
        sse2_or!(
            _mm_packus_epi16(_mm_packs_epi32(a, b), _mm_packs_epi32(c, d)),
            cast([a, b, c, d].map(|vector| vector.map(|lane| lane as u8)))
        )
    }

    #[inline(always)]
    fn accumulate_pairs<const N: usize>(
        self,
        mut sums: [IntVector; N],
        a: IntVector,
        b: [IntVector; N],
    ) -> [IntVector; N] {
        for (sum, b) in sums.iter_mut().zip(b) {
            let products = sse2_or!(
                _mm_madd_epi16(a, b),
                zip_lanes(a, b, |a: i32, b| {
                    let [a, b]: [[i16; 2]; 2] = cast([a, b]);
                    (i32::from(a[0]) * i32::from(b[0]))
                        .wrapping_add(i32::from(a[1]) * i32::from(b[1]))
                })
            );
            *sum = self.add_int(*sum, products);
        }
        sums
    }

    /// It has no such instruction, but lets every CPU test the kernels that use one.
    #[inline(always)]
    fn has_dot_product(self) -> bool {
        true
    }

    /// Two products of pairs: of the even bytes, and of the odd ones.
    #[inline(always)]
    unsafe fn dot_quads(self, sum: IntVector, a: IntVector, b: IntVector) -> IntVector {
        let [a_even, a_odd, b_even, b_odd] = sse2_or!(
            [
                _mm_srli_epi16::<8>(_mm_slli_epi16::<8>(a)),
                _mm_srli_epi16::<8>(a),
                _mm_srai_epi16::<8>(_mm_slli_epi16::<8>(b)),
                _mm_srai_epi16::<8>(b),
            ],
            [
                map_lanes(a, |bytes: [u8; 4]| [i16::from(bytes[0]), bytes[2].into()]),
                map_lanes(a, |bytes: [u8; 4]| [i16::from(bytes[1]), bytes[3].into()]),
                map_lanes(b, |bytes: [i8; 4]| [i16::from(bytes[0]), bytes[2].into()]),
                map_lanes(b, |bytes: [i8; 4]| [i16::from(bytes[1]), bytes[3].into()]),
            ]
        );
        self.accumulate_pairs(self.accumulate_pairs([sum], a_even, [b_even]), a_odd, [b_odd])[0]
    }

    #[inline(always)]
    unsafe fn load_u8(self, source: *const u8) -> IntVector {
        // SAFETY: the array has `LANES` elements.
        map_lanes(unsafe { source.cast::<[u8; 4]>().read() }, |byte: u8| i32::from(byte))
    }

    #[inline(always)]
    unsafe fn load_i8(self, source: *const i8) -> IntVector {
        // SAFETY: the array has `LANES` elements.
        map_lanes(unsafe { source.cast::<[i8; 4]>().read() }, |byte: i8| i32::from(byte))
    }

    #[inline(always)]
    unsafe fn load_i8_pairs(self, source: *const i8) -> IntVector {
        // SAFETY: the array has `2 * LANES` elements.
        let bytes = unsafe { source.cast::<[i8; 8]>().read() };
        map_lanes(bytes, |[low, high]: [i8; 2]| [i16::from(low), high.into()])
    }

    #[inline(always)]
    fn permute(self, a: Vector, indices: &[u32; MAX_LANES]) -> Vector {
        let lanes: [f32; 4] = cast(a);
        cast::<[f32; 4], _>(from_fn(|i| lanes[indices[i] as usize % 4]))
    }

    #[inline(always)]
    fn transpose_quads(self, rows: [Vector; 4]) -> [Vector; 4] {
        let [a, b, c, d]: [[f32; 4]; 4] = cast(rows);
        from_fn(|i| cast([a[i], b[i], c[i], d[i]]))
    }

    #[inline(always)]
    unsafe fn load_f16(self, source: *const u16) -> Vector {
        // SAFETY: the array has `LANES` elements.
        map_lanes(unsafe { source.cast::<[u16; 4]>().read() }, widen_f16)
    }

    /// A call keeps the lanes' branches out of every tile's epilogue.
    #[inline(never)]
    unsafe fn load_partial(self, source: *const f32, count: usize) -> Vector {
        // SAFETY: only the lanes below `count` are read.
        cast::<[f32; 4], _>(from_fn(|i| if i < count { unsafe { *source.add(i) } } else { 0.0 }))
    }

    #[inline(never)]
    unsafe fn store_partial(self, target: *mut f32, count: usize, vector: Vector) {
        let lanes: [f32; 4] = cast(vector);
        for (i, &lane) in lanes.iter().enumerate().take(count) {
            // SAFETY: `i` is below `count`.
            unsafe { *target.add(i) = lane };
        }
    }
}

/// Each byte of a lane is a counter.
impl Popcount for Portable {
    type Simd = Self;
    const MAX_STEPS: Option<usize> = Some(MAX_BYTE_COUNTER_STEPS);

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn with_popcount_features<R>(self, f: impl FnOnce() -> R) -> R {
        self.with_features(f)
    }

    #[inline(always)]
    fn accumulate_popcount(self, counters: IntVector, a: IntVector, b: IntVector) -> IntVector {
        let counts = zip_lanes(a, b, |a: u32, b| {
            let bits = a ^ b;
            let pairs = bits.wrapping_sub(bits >> 1 & 0x5555_5555);
            let nibbles = (pairs & 0x3333_3333).wrapping_add(pairs >> 2 & 0x3333_3333);
            nibbles.wrapping_add(nibbles >> 4) & 0x0f0f_0f0f
        });
        self.add_int(counters, counts)
    }

    #[inline(always)]
    fn widen_counters(self, total: IntVector, counters: IntVector) -> IntVector {
        let counts = map_lanes(counters, |bytes: u32| {
            let halves = (bytes & 0x00ff_00ff) + (bytes >> 8 & 0x00ff_00ff);
            (halves & 0xffff) + (halves >> 16)
        });
        self.add_int(total, counts)
    }
}
