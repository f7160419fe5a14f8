//! The conditions under which integer Winograd is exact.
//!
//! With points among 0, ±1, ±2 and ∞, Bᵀ and G are matrices of integers, and so is Aᵀ after scaling.
//!
//! - A row of Bᵀ has a norm of at most 10, so transformed inputs are at most 255 · 10 · 10, and fit i16.
//! - Transformed weights fit i16 if the layer's largest weight allows.
//! - The sums and the output transform wrap, and give `scale · y` modulo 2³². The odd factor of the
//!   scale has an inverse. Its power of two costs as many bits, which the layer's largest sum must leave.

use super::points::{INTEGER_OUTPUT_SCALES, compute_filter_gain};
use super::tile::Tile;
use crate::filter::FilterShape;
use tilework_core::quantized::{Encoding, WeightRange};
use tilework_simd::Simd;

/// Whether `tile` gives the exact sums of a quantised filter on every input.
pub(super) fn is_exact(shape: &FilterShape, tile: Tile, range: WeightRange) -> bool {
    if shape.encoding != Encoding::Pairs {
        return false;
    }
    let [row_gain, column_gain] = [0, 1].map(|i| compute_filter_gain(tile.points[i], tile.taps[i]));
    f64::from(range.max_magnitude) * row_gain * column_gain <= i16::MAX.into()
        && range.max_sum <= i64::from(i32::MAX >> ExactDivisor::of(tile).shift)
}

/// Divides a multiple of a tile's scale, which is known only modulo 2³².
#[derive(Clone, Copy)]
pub(super) struct ExactDivisor {
    /// The inverse of the scale's odd factor, modulo 2³².
    inverse: u32,
    shift: u32,
}

impl ExactDivisor {
    #[inline]
    pub fn of(tile: Tile) -> Self {
        /// 3 times this is 2³³ + 1.
        const INVERSE_OF_3: u32 = 0xaaaa_aaab;
        let mut divisor = Self { inverse: 1, shift: 0 };
        for point_count in tile.points.into_iter().filter(|_| tile.is_integer) {
            let scale = INTEGER_OUTPUT_SCALES[point_count];
            divisor.shift += scale.trailing_zeros();
            if scale.is_multiple_of(3) {
                divisor.inverse = divisor.inverse.wrapping_mul(INVERSE_OF_3);
            }
        }
        divisor
    }

    #[inline(always)]
    pub fn divide<S: Simd>(self, simd: S, words: S::Vector) -> S::Vector {
        let inverse = simd.splat_int(self.inverse.cast_signed());
        let shifted = simd.mul_int(simd.cast_to_int(words), inverse);
        simd.cast_to_float(simd.shift_right_int(shifted, self.shift))
    }
}
