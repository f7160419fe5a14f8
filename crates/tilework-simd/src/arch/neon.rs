//! NEON vectors.

use super::macros::{define_operations, define_token, define_widening_loads, transpose_quads};
use crate::popcount::{MAX_BYTE_COUNTER_STEPS, Popcount};
use crate::vector::{MAX_LANES, Rounding, Sealed, Simd};
use bytemuck::cast;
use std::arch::{aarch64::*, is_aarch64_feature_detected};

define_token! {
    /// The token of a CPU with NEON.
    Neon, is_aarch64_feature_detected, "neon"
}

type Vector = float32x4_t;

impl Sealed for Neon {}

impl Simd for Neon {
    type Vector = Vector;
    type IntVector = int32x4_t;
    const REGISTER_COUNT: usize = 32;
    const HAS_SIGNED_QUADS: bool = true;

    define_operations! {
        Vector {
            add: vaddq_f32, sub: vsubq_f32, mul: vmulq_f32, div: vdivq_f32,
            min: vminq_f32, max: vmaxq_f32, and: vandq_u32, or: vorrq_u32, max_bits: vmaxq_u32,
            xor: veorq_u32, min_or_nan: vminq_f32, max_or_nan: vmaxq_f32,
        }
        IntVector {
            add_int: vaddq_s32, sub_int: vsubq_s32, mul_int: vmulq_s32,
            add_pairs: vaddq_s16, sub_pairs: vsubq_s16, mul_pairs: vmulq_s16,
        };

        fn splat(value: f32) -> Vector { vdupq_n_f32(value) }
        fn mul_add(a: Vector, b: Vector, c: Vector) -> Vector { vfmaq_f32(c, a, b) }
        fn select_less(a: Vector, b: Vector, if_less: Vector, otherwise: Vector) -> Vector {
            vbslq_f32(vcltq_f32(a, b), if_less, otherwise)
        }
        fn select_equal(a: Vector, b: Vector, if_equal: Vector, otherwise: Vector) -> Vector {
            vbslq_f32(vceqq_f32(a, b), if_equal, otherwise)
        }
        fn sqrt(a: Vector) -> Vector { vsqrtq_f32(a) }
        fn round(a: Vector, rounding: Rounding) -> Vector {
            match rounding {
                Rounding::NearestEven => vrndnq_f32(a),
                Rounding::Down => vrndmq_f32(a),
                Rounding::Up => vrndpq_f32(a),
                Rounding::TowardZero => vrndq_f32(a),
            }
        }
        fn shift_left(a: Vector, count: u32) -> Vector {
            cast(vshlq_u32(cast(a), vdupq_n_s32(count as i32)))
        }
        fn sign_mask(a: Vector) -> u32 {
            vaddvq_u32(vandq_u32(vcltzq_s32(cast(a)), cast([1u32, 2, 4, 8])))
        }
        fn shift_right_int(a: int32x4_t, count: u32) -> int32x4_t {
            vshlq_s32(a, vdupq_n_s32(-(count as i32)))
        }
        fn convert_to_float(a: int32x4_t) -> Vector { vcvtq_f32_s32(a) }
        fn convert_to_int(a: Vector) -> int32x4_t { vcvtnq_s32_f32(a) }
        fn pack_bytes(vectors: [int32x4_t; 4]) -> int32x4_t {
            let [a, b, c, d] = cast(vectors);
            cast(vuzp1q_u8(cast(vuzp1q_u16(a, b)), cast(vuzp1q_u16(c, d))))
        }
        fn permute(a: Vector, indices: &[u32; MAX_LANES]) -> Vector {
            // TBL takes byte indices: lane i is bytes 4i to 4i + 3.
            let lanes = vld1q_u32(indices.as_ptr());
            let bytes = vmlaq_n_u32(vdupq_n_u32(0x0302_0100), lanes, 0x0404_0404);
            cast(vqtbl1q_u8(cast(a), cast(bytes)))
        }
        fn transpose_quads(rows: [Vector; 4]) -> [Vector; 4] {
            transpose_quads!(rows, vzip1q_f32, vzip2q_f32)
        }
    }

    define_widening_loads! {
        load_u8(u8): |bytes: u32| vmovl_u16(vget_low_u16(vmovl_u8(cast([bytes, 0]))));
        load_i8(i8): |bytes: u32| vmovl_s16(vget_low_s16(vmovl_s8(cast([bytes, 0]))));
        load_i8_pairs(i8): |bytes: int8x8_t| vmovl_s8(bytes);
    }

    /// Each half of `b` is separated once for all rows of a tile, and multiplied by one element of `a`.
    #[inline(always)]
    fn accumulate_pairs<const N: usize>(
        self,
        mut sums: [int32x4_t; N],
        a: int32x4_t,
        b: [int32x4_t; N],
    ) -> [int32x4_t; N] {
        for (sum, b) in sums.iter_mut().zip(b) {
            // SAFETY: the token proves that the CPU supports the instructions.
            unsafe {
                *sum = vmlal_laneq_s16::<0>(*sum, vmovn_s32(b), cast(a));
                *sum = vmlal_laneq_s16::<1>(*sum, vshrn_n_s32::<16>(b), cast(a));
            }
        }
        sums
    }

    #[inline(always)]
    fn has_dot_product(self) -> bool {
        std::arch::is_aarch64_feature_detected!("dotprod")
    }

    #[inline(always)]
    unsafe fn dot_quads(self, mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
        // SAFETY: the CPU has SDOT, which accesses only its three registers.
        unsafe {
            std::arch::asm!(
                ".arch_extension dotprod",
                "sdot {:v}.4s, {:v}.16b, {:v}.16b",
                inout(vreg) sum,
                in(vreg) a,
                in(vreg) b,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sum
    }

    #[inline(always)]
    unsafe fn load_f16(self, source: *const u16) -> Vector {
        let widened;
        // SAFETY: `vld1_u16` reads `LANES` elements, and FCVTL accesses only its two registers.
        unsafe {
            std::arch::asm!(
                "fcvtl {:v}.4s, {:v}.4h",
                out(vreg) widened,
                in(vreg) vld1_u16(source),
                options(pure, nomem, nostack),
            );
        }
        widened
    }
}

/// Each byte of a lane is a counter.
impl Popcount for Neon {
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
    fn accumulate_popcount(self, counters: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
        // SAFETY: the token proves that the CPU supports the instructions.
        cast(unsafe { vaddq_u8(cast(counters), vcntq_u8(veorq_u8(cast(a), cast(b)))) })
    }

    #[inline(always)]
    fn widen_counters(self, total: int32x4_t, counters: int32x4_t) -> int32x4_t {
        // SAFETY: the token proves that the CPU supports the instructions.
        cast(unsafe { vpadalq_u16(cast(total), vpaddlq_u8(cast(counters))) })
    }
}
