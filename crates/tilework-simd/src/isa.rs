//! The one list of instruction sets, and the dispatch over it.

use crate::Simd;
use std::{fmt, str::FromStr, sync::OnceLock};

/// Defines [`Isa`], [`Backend`] and `match_backend!` from one list. `$dollar` is a literal `$`,
/// which the inner macro definition needs.
macro_rules! define_instruction_sets {
    ($dollar:tt $(#[doc = $doc:literal] $variant:ident = $name:literal, cfg($target:meta);)*) => {
        /// An instruction set that the kernels are compiled for.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Isa {
            $(#[doc = $doc] $variant,)*
        }

        /// An instruction set that this CPU supports. Each variant holds the [`Simd`] token that
        /// proves it.
        #[derive(Clone, Copy, Debug)]
        pub enum Backend {
            $(#[doc = $doc] #[cfg($target)] $variant(crate::$variant),)*
        }

        impl Isa {
            const SLOWEST_FIRST: &[Self] = &[$(Self::$variant),*];

            fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            #[inline]
            fn detect_backend(self) -> Option<Backend> {
                match self {
                    $(#[cfg($target)]
                    Self::$variant => crate::$variant::try_new().map(Backend::$variant),
                    #[cfg(not($target))]
                    Self::$variant => None,)*
                }
            }
        }

        impl Backend {
            /// The instruction set.
            #[inline]
            pub fn isa(self) -> Isa {
                match self {
                    $(#[cfg($target)] Self::$variant(_) => Isa::$variant,)*
                }
            }
        }

        /// Evaluates an expression with a [`Backend`]'s [`Simd`] token, without enabling its target
        /// features. It suits constants and tables; vector code needs `with_simd!`.
        #[macro_export]
        macro_rules! match_backend {
            ($dollar backend:expr, |$dollar simd:ident| $dollar body:expr) => {
                match $dollar backend {
                    $(#[cfg($target)] $crate::Backend::$variant($dollar simd) => $dollar body,)*
                }
            };
        }
    };
}

// Slowest first.
define_instruction_sets! { $
    /// Four lanes on any target: SSE2 on x86-64, and otherwise plain Rust that the compiler vectorises.
    Portable = "portable", cfg(all());
    /// WebAssembly with 128-bit SIMD.
    Simd128 = "simd128", cfg(target_arch = "wasm32");
    /// 64-bit Arm.
    Neon = "neon", cfg(target_arch = "aarch64");
    /// x86-64 with AVX2, FMA and F16C.
    Avx2 = "avx2", cfg(target_arch = "x86_64");
    /// x86-64 with AVX-512 F, BW, DQ and VL.
    Avx512 = "avx512", cfg(target_arch = "x86_64");
}

/// Evaluates an expression with a [`Backend`]'s [`Simd`] token. The expression is compiled once for
/// each instruction set, with its target features enabled.
#[macro_export]
macro_rules! with_simd {
    ($backend:expr, |$simd:ident| $body:expr) => {
        $crate::match_backend!($backend, |$simd| $crate::Simd::with_features(
            $simd,
            #[inline(always)]
            || $body
        ))
    };
}

/// An instruction set that is unknown, or that this CPU does not support.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("isa: expected {expected}, got {actual}")]
pub struct IsaError {
    /// The accepted instruction sets.
    pub expected: String,
    /// The requested one.
    pub actual: String,
}

impl IsaError {
    #[cold]
    fn new(description: &str, accepted: impl Iterator<Item = Isa>, actual: &str) -> Self {
        let names = accepted.map(Isa::name).collect::<Vec<_>>().join(", ");
        Self { expected: format!("{description} ({names})"), actual: actual.to_owned() }
    }
}

impl Isa {
    /// The fastest instruction set of this CPU, which is every layer's default.
    #[inline]
    pub fn best() -> Self {
        Backend::best().isa()
    }

    /// The instruction sets of this CPU, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Backend::available().map(Backend::isa)
    }

    /// Whether this CPU supports the instruction set.
    #[inline]
    pub fn is_available(self) -> bool {
        self.detect_backend().is_some()
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = IsaError;

    fn from_str(name: &str) -> Result<Self, IsaError> {
        let all = || Self::SLOWEST_FIRST.iter().copied();
        let isa = all().find(|isa| isa.name().eq_ignore_ascii_case(name));
        isa.ok_or_else(|| IsaError::new("a known instruction set", all(), name))
    }
}

impl Backend {
    /// The backend for `isa`, or an error if this CPU does not support it.
    #[inline]
    pub fn new(isa: Isa) -> Result<Self, IsaError> {
        let unsupported =
            || IsaError::new("one that this CPU supports", Isa::available(), isa.name());
        isa.detect_backend().ok_or_else(unsupported)
    }

    /// The fastest backend of this CPU.
    #[inline]
    pub fn best() -> Self {
        static BEST: OnceLock<Backend> = OnceLock::new();
        *BEST.get_or_init(|| Self::available().last().unwrap_or(Self::Portable(crate::Portable)))
    }

    /// The backends of this CPU, slowest first.
    #[inline]
    pub fn available() -> impl Iterator<Item = Self> {
        Isa::SLOWEST_FIRST.iter().filter_map(|isa| isa.detect_backend())
    }

    /// The narrowest backend whose vectors hold `lane_count` lanes, if it is narrower than this one.
    /// Otherwise this one.
    #[inline]
    pub fn narrowed(self, lane_count: usize) -> Self {
        let is_sufficient = |other: &Self| (lane_count..self.lanes()).contains(&other.lanes());
        Self::available().find(is_sufficient).unwrap_or(self)
    }

    /// [`Simd::LANES`].
    #[inline]
    pub fn lanes(self) -> usize {
        match_backend!(self, |simd| simd.lanes())
    }

    /// [`Simd::has_dot_product`].
    #[inline]
    pub fn has_dot_product(self) -> bool {
        match_backend!(self, |simd| simd.has_dot_product())
    }

    /// [`Simd::HAS_SIGNED_QUADS`].
    #[inline]
    pub fn has_signed_quads(self) -> bool {
        const fn is_signed<S: Simd>(_: S) -> bool {
            S::HAS_SIGNED_QUADS
        }
        match_backend!(self, |simd| is_signed(simd))
    }

    /// The column count of a packed f32 panel, a power of two.
    #[inline]
    pub fn nr(self) -> usize {
        const fn nr_of<S: Simd>(_: S) -> usize {
            S::PANEL_VECTORS * S::LANES
        }
        match_backend!(self, |simd| nr_of(simd))
    }
}
