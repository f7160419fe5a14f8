//! The arithmetic of the transforms, on vectors of words. Integers wrap, which leaves every result right
//! modulo the size of its type.

use tilework_simd::Simd;

/// Operations on one kind of word. Constants are given as f32, and are whole numbers for integers.
pub(super) trait Arithmetic {
    const IS_INTEGER: bool;

    fn splat<S: Simd>(simd: S, value: f32) -> S::Vector;
    fn add<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector;
    fn sub<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector;
    /// `a · b + c`.
    fn mul_add<S: Simd>(simd: S, a: S::Vector, b: S::Vector, c: S::Vector) -> S::Vector;

    /// `sum + factor · x` for a constant `factor`. Some cores have separate ports for additions.
    #[inline(always)]
    fn add_scaled<S: Simd>(simd: S, sum: S::Vector, factor: f32, x: S::Vector) -> S::Vector {
        match factor {
            1.0 => Self::add(simd, sum, x),
            -1.0 => Self::sub(simd, sum, x),
            _ => Self::mul_add(simd, Self::splat(simd, factor), x, sum),
        }
    }
}

/// One f32.
pub(super) struct Float;

impl Arithmetic for Float {
    const IS_INTEGER: bool = false;

    #[inline(always)]
    fn splat<S: Simd>(simd: S, value: f32) -> S::Vector {
        simd.splat(value)
    }

    #[inline(always)]
    fn add<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
        simd.add(a, b)
    }

    #[inline(always)]
    fn sub<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
        simd.sub(a, b)
    }

    #[inline(always)]
    fn mul_add<S: Simd>(simd: S, a: S::Vector, b: S::Vector, c: S::Vector) -> S::Vector {
        simd.mul_add(a, b, c)
    }
}

/// Defines an arithmetic from the word that holds a `$value`, and from three methods of [`Simd`].
macro_rules! define_integer_arithmetic {
    ($(#[$doc:meta])* $name:ident, |$value:ident| $word:expr, $add:ident, $sub:ident, $mul:ident) => {
        $(#[$doc])*
        pub(super) struct $name;

        impl Arithmetic for $name {
            const IS_INTEGER: bool = true;

            #[inline(always)]
            fn splat<S: Simd>(simd: S, $value: f32) -> S::Vector {
                simd.cast_to_float(simd.splat_int($word))
            }

            #[inline(always)]
            fn add<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
                simd.cast_to_float(simd.$add(simd.cast_to_int(a), simd.cast_to_int(b)))
            }

            #[inline(always)]
            fn sub<S: Simd>(simd: S, a: S::Vector, b: S::Vector) -> S::Vector {
                simd.cast_to_float(simd.$sub(simd.cast_to_int(a), simd.cast_to_int(b)))
            }

            #[inline(always)]
            fn mul_add<S: Simd>(simd: S, a: S::Vector, b: S::Vector, c: S::Vector) -> S::Vector {
                let product = simd.$mul(simd.cast_to_int(a), simd.cast_to_int(b));
                Self::add(simd, simd.cast_to_float(product), c)
            }
        }
    };
}

define_integer_arithmetic! {
    /// Two i16: inputs and weights.
    Pairs, |value| bytemuck::cast([value as i16; 2]), add_pairs, sub_pairs, mul_pairs
}

define_integer_arithmetic! {
    /// One i32: sums.
    Sums, |value| value as i32, add_int, sub_int, mul_int
}
