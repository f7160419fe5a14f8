//! WebAssembly's 128-bit vectors.

#![expect(unused_unsafe, reason = "`define_operations!` expects unsafe intrinsics")]

use super::macros::{define_operations, define_token, define_widening_loads, transpose_quads};
use super::portable::{F16_EXPONENT_MASK, F16_EXPONENT_SCALE};
use crate::popcount::{MAX_BYTE_COUNTER_STEPS, Popcount};
use crate::vector::{MAX_LANES, Rounding, Sealed, Simd};
use std::arch::wasm32::*;

/// An engine without the instructions rejects the module before it runs.
macro_rules! is_wasm_feature_detected {
    ($feature:tt) => {
        true
    };
}

define_token! {
    /// The token of a WebAssembly engine with 128-bit SIMD.
    Simd128, is_wasm_feature_detected, "simd128"
}

impl Sealed for Simd128 {}

impl Simd for Simd128 {
    type Vector = v128;
    type IntVector = v128;
    /// The engine allocates the registers, and has no more than these on x86-64.
    const REGISTER_COUNT: usize = 16;

    define_operations! {
        Vector {
            add: f32x4_add, sub: f32x4_sub, mul: f32x4_mul, div: f32x4_div,
            and: v128_and, or: v128_or, xor: v128_xor, max_bits: u32x4_max,
        }
        IntVector {
            add_int: i32x4_add, sub_int: i32x4_sub, mul_int: i32x4_mul,
            add_pairs: i16x8_add, sub_pairs: i16x8_sub, mul_pairs: i16x8_mul,
        };

        fn splat(value: f32) -> v128 { f32x4_splat(value) }
        fn mul_add(a: v128, b: v128, c: v128) -> v128 { f32x4_add(f32x4_mul(a, b), c) }
        // The pseudo-minimum and -maximum return their first operand if either is NaN.
        fn min(a: v128, b: v128) -> v128 { f32x4_pmin(b, a) }
        fn max(a: v128, b: v128) -> v128 { f32x4_pmax(b, a) }
        fn select_less(a: v128, b: v128, if_less: v128, otherwise: v128) -> v128 {
            v128_bitselect(if_less, otherwise, f32x4_lt(a, b))
        }
        fn select_equal(a: v128, b: v128, if_equal: v128, otherwise: v128) -> v128 {
            v128_bitselect(if_equal, otherwise, f32x4_eq(a, b))
        }
        fn sqrt(a: v128) -> v128 { f32x4_sqrt(a) }
        fn round(a: v128, rounding: Rounding) -> v128 {
            match rounding {
                Rounding::NearestEven => f32x4_nearest(a),
                Rounding::Down => f32x4_floor(a),
                Rounding::Up => f32x4_ceil(a),
                Rounding::TowardZero => f32x4_trunc(a),
            }
        }
        fn shift_left(a: v128, count: u32) -> v128 { u32x4_shl(a, count) }
        fn sign_mask(a: v128) -> u32 { i32x4_bitmask(a).into() }
        fn convert_to_float(a: v128) -> v128 { f32x4_convert_i32x4(a) }
        fn convert_to_int(a: v128) -> v128 { i32x4_trunc_sat_f32x4(f32x4_nearest(a)) }
        fn shift_right_int(a: v128, count: u32) -> v128 { i32x4_shr(a, count) }
        fn pack_bytes(vectors: [v128; 4]) -> v128 {
            let [a, b, c, d] = vectors;
            u8x16_narrow_i16x8(i16x8_narrow_i32x4(a, b), i16x8_narrow_i32x4(c, d))
        }
        fn permute(a: v128, indices: &[u32; MAX_LANES]) -> v128 {
            // A swizzle takes byte indices: lane i is bytes 4i to 4i + 3.
            let lanes = u32x4(indices[0], indices[1], indices[2], indices[3]);
            let first_bytes = u32x4_mul(lanes, u32x4_splat(0x0404_0404));
            u8x16_swizzle(a, u32x4_add(first_bytes, u32x4_splat(0x0302_0100)))
        }
        fn transpose_quads(rows: [v128; 4]) -> [v128; 4] {
            transpose_quads!(rows, u32x4_shuffle::<0, 4, 1, 5>, u32x4_shuffle::<2, 6, 3, 7>)
        }
    }

    define_widening_loads! {
        load_u8(u8): |bytes: u32| u32x4_extend_low_u16x8(u16x8_extend_low_u8x16(u32x4_splat(bytes)));
        load_i8(i8): |bytes: u32| i32x4_extend_low_i16x8(i16x8_extend_low_i8x16(u32x4_splat(bytes)));
        load_i8_pairs(i8): |bytes: u64| i16x8_extend_low_i8x16(u64x2_splat(bytes));
    }

    #[inline(always)]
    fn accumulate_pairs<const N: usize>(
        self,
        mut sums: [v128; N],
        a: v128,
        b: [v128; N],
    ) -> [v128; N] {
        for (sum, b) in sums.iter_mut().zip(b) {
            *sum = i32x4_add(*sum, i32x4_dot_i16x8(a, b));
        }
        sums
    }

    /// There is no conversion instruction, so this is the portable conversion on vectors.
    #[inline(always)]
    unsafe fn load_f16(self, source: *const u16) -> v128 {
        // SAFETY: the load reads `LANES` elements, at any alignment.
        let bits = unsafe { u32x4_load_extend_u16x4(source) };
        let sign = u32x4_shl(v128_and(bits, u32x4_splat(0x8000)), 16);
        let unsigned = v128_and(bits, u32x4_splat(0x7fff));
        let finite = f32x4_mul(u32x4_shl(unsigned, 13), f32x4_splat(F16_EXPONENT_SCALE));
        let is_special = i32x4_ge(unsigned, u32x4_splat(F16_EXPONENT_MASK.into()));
        v128_or(v128_or(sign, finite), v128_and(is_special, f32x4_splat(f32::INFINITY)))
    }
}

/// Each byte of a lane is a counter.
impl Popcount for Simd128 {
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
    fn accumulate_popcount(self, counters: v128, a: v128, b: v128) -> v128 {
        u8x16_add(counters, u8x16_popcnt(v128_xor(a, b)))
    }

    #[inline(always)]
    fn widen_counters(self, total: v128, counters: v128) -> v128 {
        u32x4_add(total, u32x4_extadd_pairwise_u16x8(u16x8_extadd_pairwise_u8x16(counters)))
    }
}
