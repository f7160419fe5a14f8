//! AVX2 and AVX-512 vectors.

use super::macros::{define_operations, define_token, define_widening_loads, transpose_quads};
use crate::popcount::Popcount;
use crate::vector::{MAX_LANES, Rounding, Sealed, Simd};
use bytemuck::cast;
use std::arch::x86_64::*;

define_token! {
    /// The token of a CPU with AVX2, FMA and F16C.
    Avx2, is_x86_feature_detected, "avx2" "fma" "f16c" "bmi2" "popcnt"
}

define_token! {
    /// The token of a CPU with AVX-512 F, BW, DQ and VL.
    Avx512, is_x86_feature_detected, "avx512f" "avx512bw" "avx512dq" "avx512vl" "bmi2" "popcnt"
}

define_token! {
    /// The token of a CPU with the features of [`Avx512`], and VPOPCNTDQ.
    Avx512Popcount, is_x86_feature_detected,
    "avx512f" "avx512bw" "avx512dq" "avx512vl" "bmi2" "popcnt" "avx512vpopcntdq"
}

/// Calls a rounding intrinsic with the immediate operand for a [`Rounding`].
macro_rules! round {
    ($intrinsic:ident, $a:expr, $rounding:expr) => {
        match $rounding {
            Rounding::NearestEven => $intrinsic::<_MM_FROUND_TO_NEAREST_INT>($a),
            Rounding::Down => $intrinsic::<_MM_FROUND_TO_NEG_INF>($a),
            Rounding::Up => $intrinsic::<_MM_FROUND_TO_POS_INF>($a),
            Rounding::TowardZero => $intrinsic::<_MM_FROUND_TO_ZERO>($a),
        }
    };
}

/// Evaluates `$instruction` with a destination and two source registers of `$class`. The order of
/// such instructions and their choice of accumulator are kept, so a full tile is not spilled.
macro_rules! execute {
    (
        $instruction:literal, $feature:literal, $class:ident,
        $direction:ident($target:expr): $vector:ty, $a:expr, $b:expr
    ) => {{
        #[inline]
        #[target_feature(enable = $feature)]
        #[allow(unused_assignments, reason = "not every instruction reads its destination")]
        unsafe fn execute(mut target: $vector, a: $vector, b: $vector) -> $vector {
            // SAFETY: the instruction accesses only its three registers.
            unsafe {
                std::arch::asm!(
                    $instruction,
                    $direction($class) target,
                    in($class) a,
                    in($class) b,
                    options(nomem, nostack, preserves_flags),
                );
            }
            target
        }
        execute($target, $a, $b)
    }};
}

/// Defines the integer dot products. `$is_detected` tests for VNNI, whose two instructions follow.
macro_rules! define_dot_products {
    ($feature:literal, $class:ident, $vector:ty, $is_detected:expr, $pairs:literal, $quads:literal) => {
        /// All multiplies precede the additions, which then occupy the multipliers' ports less often.
        #[inline(always)]
        fn accumulate_pairs<const N: usize>(
            self,
            mut sums: [$vector; N],
            a: $vector,
            mut b: [$vector; N],
        ) -> [$vector; N] {
            // SAFETY: the token proves that the CPU supports the instructions.
            unsafe {
                for i in 0..N {
                    b[i] = execute!("vpmaddwd {}, {}, {}", $feature, $class, lateout(a): $vector, a, b[i]);
                }
                for i in 0..N {
                    sums[i] = execute!("vpaddd {0}, {0}, {2} /* {1} */", $feature, $class, inout(sums[i]): $vector, b[i], b[i]);
                }
            }
            sums
        }

        #[inline(always)]
        fn has_dot_product(self) -> bool {
            $is_detected
        }

        #[inline(always)]
        unsafe fn dot_pairs(self, sum: $vector, a: $vector, b: $vector) -> $vector {
            // SAFETY: the CPU has VNNI.
            unsafe { execute!($pairs, $feature, $class, inout(sum): $vector, a, b) }
        }

        #[inline(always)]
        unsafe fn dot_quads(self, sum: $vector, a: $vector, b: $vector) -> $vector {
            // SAFETY: the CPU has VNNI.
            unsafe { execute!($quads, $feature, $class, inout(sum): $vector, a, b) }
        }
    };
}

impl Sealed for Avx2 {}

impl Simd for Avx2 {
    type Vector = __m256;
    type IntVector = __m256i;
    const REGISTER_COUNT: usize = 16;

    define_operations! {
        Vector {
            add: _mm256_add_ps, sub: _mm256_sub_ps, mul: _mm256_mul_ps, div: _mm256_div_ps,
            min: _mm256_min_ps, max: _mm256_max_ps, and: _mm256_and_ps, or: _mm256_or_ps,
            xor: _mm256_xor_ps, max_bits: _mm256_max_epu32,
        }
        IntVector {
            add_int: _mm256_add_epi32, sub_int: _mm256_sub_epi32, mul_int: _mm256_mullo_epi32,
            add_pairs: _mm256_add_epi16, sub_pairs: _mm256_sub_epi16, mul_pairs: _mm256_mullo_epi16,
        };

        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn select_less(a: __m256, b: __m256, if_less: __m256, otherwise: __m256) -> __m256 {
            _mm256_blendv_ps(otherwise, if_less, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b))
        }
        fn select_equal(a: __m256, b: __m256, if_equal: __m256, otherwise: __m256) -> __m256 {
            _mm256_blendv_ps(otherwise, if_equal, _mm256_cmp_ps::<_CMP_EQ_OQ>(a, b))
        }
        fn sqrt(a: __m256) -> __m256 { _mm256_sqrt_ps(a) }
        fn round(a: __m256, rounding: Rounding) -> __m256 { round!(_mm256_round_ps, a, rounding) }
        fn shift_left(a: __m256, count: u32) -> __m256 {
            cast(_mm256_sllv_epi32(cast(a), _mm256_set1_epi32(count as i32)))
        }
        fn sign_mask(a: __m256) -> u32 { _mm256_movemask_ps(a) as u32 }
        fn shift_right_int(a: __m256i, count: u32) -> __m256i {
            _mm256_srav_epi32(a, _mm256_set1_epi32(count as i32))
        }
        fn convert_to_float(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn convert_to_int(a: __m256) -> __m256i { _mm256_cvtps_epi32(a) }
        fn pack_bytes(vectors: [__m256i; 4]) -> __m256i {
            let [a, b, c, d] = vectors;
            let quads = _mm256_packus_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            _mm256_permutevar8x32_epi32(quads, cast([0, 4, 1, 5, 2, 6, 3, 7]))
        }
        fn permute(a: __m256, indices: &[u32; MAX_LANES]) -> __m256 {
            _mm256_permutevar8x32_ps(a, _mm256_loadu_si256(indices.as_ptr().cast()))
        }
        fn transpose_quads(rows: [__m256; 4]) -> [__m256; 4] {
            transpose_quads!(rows, _mm256_unpacklo_ps, _mm256_unpackhi_ps)
        }
    }

    define_dot_products!(
        "avx2",
        ymm_reg,
        __m256i,
        is_x86_feature_detected!("avxvnni"),
        "{{vex}} vpdpwssd {}, {}, {}",
        "{{vex}} vpdpbusd {}, {}, {}"
    );

    define_widening_loads! {
        load_u8(u8): |bytes: i64| _mm256_cvtepu8_epi32(cast([bytes, 0]));
        load_i8(i8): |bytes: i64| _mm256_cvtepi8_epi32(cast([bytes, 0]));
        load_i8_pairs(i8): |bytes: __m128i| _mm256_cvtepi8_epi16(bytes);
    }

    /// Forces the `231` form of the instruction. LLVM otherwise moves accumulators between
    /// registers, and spills them when a tile uses all sixteen.
    #[inline(always)]
    fn accumulate(self, accumulator: __m256, a: __m256, b: __m256) -> __m256 {
        // SAFETY: the token proves that the CPU supports FMA.
        unsafe {
            execute!("vfmadd231ps {}, {}, {}", "fma", ymm_reg, inout(accumulator): __m256, a, b)
        }
    }

    #[inline(always)]
    unsafe fn load_quads(self, source: *const f32, stride: isize) -> __m256 {
        // SAFETY: the two loads are quads 0 and 1.
        unsafe { _mm256_loadu2_m128(source.offset(stride), source) }
    }

    #[inline(always)]
    unsafe fn store_streaming(self, target: *mut f32, vector: __m256) {
        // SAFETY: `target` is an aligned, writable vector, and a fence precedes its next access.
        unsafe { _mm256_stream_ps(target, vector) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, source: *const u16) -> __m256 {
        // SAFETY: 128 bits are `LANES` elements.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(source.cast())) }
    }

    #[inline(always)]
    unsafe fn load_partial(self, source: *const f32, count: usize) -> __m256 {
        // SAFETY: the mask has only the lanes below `count`, and the others are not read.
        unsafe {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            _mm256_maskload_ps(source, _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), lanes))
        }
    }

    /// Uses stores of 4, 2 and 1 lanes: a masked store takes 40 µops on AMD cores before Zen 4.
    #[inline(always)]
    unsafe fn store_partial(self, mut target: *mut f32, count: usize, vector: __m256) {
        // SAFETY: the stores are adjacent, and their widths are the set bits of `count`.
        unsafe {
            if count == 8 {
                return self.store(target, vector);
            }
            let mut remaining = _mm256_castps256_ps128(vector);
            if count & 4 != 0 {
                _mm_storeu_ps(target, remaining);
                (target, remaining) = (target.add(4), _mm256_extractf128_ps::<1>(vector));
            }
            if count & 2 != 0 {
                target.cast::<f64>().write_unaligned(_mm_cvtsd_f64(_mm_castps_pd(remaining)));
                (target, remaining) = (target.add(2), _mm_movehl_ps(remaining, remaining));
            }
            if count & 1 != 0 {
                _mm_store_ss(target, remaining);
            }
        }
    }
}

impl Sealed for Avx512 {}

impl Simd for Avx512 {
    type Vector = __m512;
    type IntVector = __m512i;
    const REGISTER_COUNT: usize = 32;

    define_operations! {
        Vector {
            add: _mm512_add_ps, sub: _mm512_sub_ps, mul: _mm512_mul_ps, div: _mm512_div_ps,
            min: _mm512_min_ps, max: _mm512_max_ps, and: _mm512_and_ps, or: _mm512_or_ps,
            xor: _mm512_xor_ps, max_bits: _mm512_max_epu32,
        }
        IntVector {
            add_int: _mm512_add_epi32, sub_int: _mm512_sub_epi32, mul_int: _mm512_mullo_epi32,
            add_pairs: _mm512_add_epi16, sub_pairs: _mm512_sub_epi16, mul_pairs: _mm512_mullo_epi16,
        };

        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn select_less(a: __m512, b: __m512, if_less: __m512, otherwise: __m512) -> __m512 {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, if_less)
        }
        fn select_equal(a: __m512, b: __m512, if_equal: __m512, otherwise: __m512) -> __m512 {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b), otherwise, if_equal)
        }
        fn sqrt(a: __m512) -> __m512 { _mm512_sqrt_ps(a) }
        fn round(a: __m512, rounding: Rounding) -> __m512 { round!(_mm512_roundscale_ps, a, rounding) }
        fn shift_left(a: __m512, count: u32) -> __m512 {
            cast(_mm512_sllv_epi32(cast(a), _mm512_set1_epi32(count as i32)))
        }
        fn sign_mask(a: __m512) -> u32 { _mm512_movepi32_mask(cast(a)).into() }
        fn shift_right_int(a: __m512i, count: u32) -> __m512i {
            _mm512_srav_epi32(a, _mm512_set1_epi32(count as i32))
        }
        fn convert_to_float(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn convert_to_int(a: __m512) -> __m512i { _mm512_cvtps_epi32(a) }
        fn pack_bytes(vectors: [__m512i; 4]) -> __m512i {
            let [a, b, c, d] = vectors;
            let quads = _mm512_packus_epi16(_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d));
            _mm512_permutexvar_epi32(cast([0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]), quads)
        }
        fn permute(a: __m512, indices: &[u32; MAX_LANES]) -> __m512 {
            _mm512_permutexvar_ps(cast(*indices), a)
        }
        fn transpose_quads(rows: [__m512; 4]) -> [__m512; 4] {
            transpose_quads!(rows, _mm512_unpacklo_ps, _mm512_unpackhi_ps)
        }
    }

    define_dot_products!(
        "avx512f",
        zmm_reg,
        __m512i,
        is_x86_feature_detected!("avx512vnni"),
        "vpdpwssd {}, {}, {}",
        "vpdpbusd {}, {}, {}"
    );

    define_widening_loads! {
        load_u8(u8): |bytes: __m128i| _mm512_cvtepu8_epi32(bytes);
        load_i8(i8): |bytes: __m128i| _mm512_cvtepi8_epi32(bytes);
        load_i8_pairs(i8): |bytes: __m256i| _mm512_cvtepi8_epi16(bytes);
    }

    #[inline(always)]
    unsafe fn load_quads(self, source: *const f32, stride: isize) -> __m512 {
        // SAFETY: the four loads are quads 0 to 3.
        unsafe {
            let quads = _mm512_castps128_ps512(_mm_loadu_ps(source));
            let quads = _mm512_insertf32x4::<1>(quads, _mm_loadu_ps(source.offset(stride)));
            let quads = _mm512_insertf32x4::<2>(quads, _mm_loadu_ps(source.offset(2 * stride)));
            _mm512_insertf32x4::<3>(quads, _mm_loadu_ps(source.offset(3 * stride)))
        }
    }

    #[inline(always)]
    unsafe fn store_streaming(self, target: *mut f32, vector: __m512) {
        // SAFETY: `target` is an aligned, writable vector, and a fence precedes its next access.
        unsafe { _mm512_stream_ps(target, vector) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, source: *const u16) -> __m512 {
        // SAFETY: 256 bits are `LANES` elements.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(source.cast())) }
    }

    #[inline(always)]
    unsafe fn load_partial(self, source: *const f32, count: usize) -> __m512 {
        // SAFETY: the mask has only the lanes below `count`, and the others are not read.
        unsafe { _mm512_maskz_loadu_ps(_bzhi_u32(0xffff, count as u32) as u16, source) }
    }

    #[inline(always)]
    unsafe fn store_partial(self, target: *mut f32, count: usize, vector: __m512) {
        // SAFETY: the mask has only the lanes below `count`, and the others are not written.
        unsafe { _mm512_mask_storeu_ps(target, _bzhi_u32(0xffff, count as u32) as u16, vector) }
    }
}

impl Sealed for Avx512Popcount {}

impl Popcount for Avx512Popcount {
    type Simd = Avx512;
    const MAX_STEPS: Option<usize> = None;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        Avx512(())
    }

    #[inline(always)]
    fn with_popcount_features<R>(self, f: impl FnOnce() -> R) -> R {
        self.vectorize(f)
    }

    #[inline(always)]
    fn accumulate_popcount(self, counters: __m512i, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: the token proves that the CPU supports the instructions.
        unsafe { _mm512_add_epi32(counters, _mm512_popcnt_epi32(_mm512_xor_si512(a, b))) }
    }

    #[inline(always)]
    fn widen_counters(self, total: __m512i, counters: __m512i) -> __m512i {
        self.simd().add_int(total, counters)
    }
}
