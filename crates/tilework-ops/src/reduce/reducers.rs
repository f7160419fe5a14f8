//! The operations that reductions are made of.

use tilework_simd::Simd;

/// An associative operation on vectors.
pub(crate) trait Reducer {
    const IDENTITY: f32;

    /// Combines two partial results.
    fn merge<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector;

    /// The partial result of one vector of input values.
    #[inline(always)]
    fn start<S: Simd>(_simd: S, x: S::Vector) -> S::Vector {
        x
    }

    /// Combines a partial result and input values.
    #[inline(always)]
    fn accumulate<S: Simd>(simd: S, accumulator: S::Vector, x: S::Vector) -> S::Vector {
        Self::merge(simd, accumulator, x)
    }
}

/// A vector whose lane `i` is the reduction of the lanes of `vectors[i]`, for `i` below 4.
#[inline(always)]
pub(crate) fn merge_four_vectors<S: Simd, R: Reducer>(
    simd: S,
    vectors: [S::Vector; 4],
) -> S::Vector {
    let [a, b, c, d] = simd.transpose_quads(vectors);
    let mut totals = R::merge(simd, R::merge(simd, a, b), R::merge(simd, c, d));
    for level in 2..S::LANES.ilog2() {
        totals = R::merge(simd, totals, simd.swap_lanes(totals, 1 << level));
    }
    totals
}

macro_rules! define_reducers {
    ($($name:ident: $identity:expr, $operation:ident;)*) => {$(
        pub(crate) struct $name;

        impl Reducer for $name {
            const IDENTITY: f32 = $identity;

            #[inline(always)]
            fn merge<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
                simd.$operation(a, b)
            }
        }
    )*};
}

define_reducers! {
    Sum: 0.0, add;
    Product: 1.0, mul;
    Maximum: f32::NEG_INFINITY, max_or_nan;
    Minimum: f32::INFINITY, min_or_nan;
}

pub(super) struct SumOfSquares;

impl Reducer for SumOfSquares {
    const IDENTITY: f32 = 0.0;

    #[inline(always)]
    fn merge<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
        simd.add(a, b)
    }

    #[inline(always)]
    fn start<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
        simd.mul(x, x)
    }

    #[inline(always)]
    fn accumulate<S: Simd>(simd: S, accumulator: S::Vector, x: S::Vector) -> S::Vector {
        simd.mul_add(x, x, accumulator)
    }
}
