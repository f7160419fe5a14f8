//! Shorthand for defining a token, and for implementing [`Simd`](crate::Simd) on it.

/// Defines a token that exists only if the macro `$is_detected` finds each of its target features.
macro_rules! define_token {
    ($(#[$doc:meta])* $name:ident, $is_detected:ident, $($feature:tt)*) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name(());

        impl $name {
            /// The token, if this CPU has its features.
            #[inline]
            pub fn try_new() -> Option<Self> {
                ($($is_detected!($feature))&&*).then_some(Self(()))
            }

            /// Calls `f` from a function that has the target features.
            #[inline(always)]
            fn vectorize<R>(self, f: impl FnOnce() -> R) -> R {
                #[inline]
                $(#[target_feature(enable = $feature)])*
                unsafe fn call<R>(f: impl FnOnce() -> R) -> R {
                    f()
                }
                // SAFETY: the token proves that the CPU supports the features.
                unsafe { call(f) }
            }
        }
    };
}

/// Defines the token's entry points, the binary operations that are one intrinsic each, and methods
/// whose bodies call intrinsics on registers only.
macro_rules! define_operations {
    (
        $($vector:ident { $($binary:ident: $intrinsic:ident,)* })*;
        $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*
    ) => {
        #[inline(always)]
        unsafe fn assume_available() -> Self {
            Self(())
        }

        #[inline(always)]
        fn with_features<R>(self, f: impl FnOnce() -> R) -> R {
            self.vectorize(f)
        }

        $($(#[inline(always)]
        fn $binary(self, a: Self::$vector, b: Self::$vector) -> Self::$vector {
            use bytemuck::must_cast;
            // SAFETY: the token proves that the CPU supports the instruction.
            must_cast(unsafe { $intrinsic(must_cast(a), must_cast(b)) })
        })*)*

        $(#[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: the token proves that the CPU supports the instructions.
            unsafe { $body }
        })*
    };
}

/// Defines loads that read one `$type` from any address, and widen it to a vector.
macro_rules! define_widening_loads {
    ($($name:ident($element:ty): |$bytes:ident: $type:ty| $widened:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name(self, source: *const $element) -> Self::IntVector {
            // SAFETY: the token proves that the CPU supports the instructions, and the type that is
            // read has the length that the method requires to be readable.
            bytemuck::must_cast(unsafe {
                let $bytes = source.cast::<$type>().read_unaligned();
                $widened
            })
        }
    )*};
}

/// Transposes 4×4 blocks with two rounds of interleaving.
macro_rules! transpose_quads {
    ($rows:expr, $zip_low:expr, $zip_high:expr) => {{
        let [a, b, c, d] = $rows;
        let [ac0, ac1, bd0, bd1] =
            [$zip_low(a, c), $zip_high(a, c), $zip_low(b, d), $zip_high(b, d)];
        [$zip_low(ac0, bd0), $zip_high(ac0, bd0), $zip_low(ac1, bd1), $zip_high(ac1, bd1)]
    }};
}

pub(super) use {define_operations, define_token, define_widening_loads, transpose_quads};
