//! Selecting a bit kernel, which also determines the layout of its panels.

use super::format::NR;
use super::popcount;
#[cfg(target_arch = "x86_64")]
use super::{lookup, masked};
#[cfg(target_arch = "aarch64")]
use tilework_simd::Neon;
#[cfg(target_arch = "wasm32")]
use tilework_simd::Simd128;
#[cfg(target_arch = "x86_64")]
use tilework_simd::{Avx2, Avx512Popcount, Popcount};
use tilework_simd::{Backend, Portable};

/// The bit kernel for one instruction set.
#[derive(Clone, Copy, Debug)]
pub struct BitBackend(pub(super) Variant);

/// Each variant holds the token of the instructions that it uses.
#[derive(Clone, Copy, Debug)]
pub(super) enum Variant {
    PortablePopcount(Portable),
    #[cfg(target_arch = "wasm32")]
    Simd128Popcount(Simd128),
    #[cfg(target_arch = "aarch64")]
    NeonPopcount(Neon),
    #[cfg(target_arch = "x86_64")]
    Avx512Popcount(Avx512Popcount),
    #[cfg(target_arch = "x86_64")]
    Avx2Lookup(Avx2),
    /// For short reductions, and columns that each compare only some bits of a word.
    #[cfg(target_arch = "x86_64")]
    Avx2Masked {
        token: Avx2,
        planes: masked::Planes,
    },
}

impl BitBackend {
    /// The kernel for `backend`. AVX-512 without VPOPCNTDQ selects that of a narrower backend.
    pub fn new(backend: Backend) -> Self {
        match backend {
            Backend::Portable(token) => Self(Variant::PortablePopcount(token)),
            #[cfg(target_arch = "wasm32")]
            Backend::Simd128(token) => Self(Variant::Simd128Popcount(token)),
            #[cfg(target_arch = "aarch64")]
            Backend::Neon(token) => Self(Variant::NeonPopcount(token)),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx2(token) => Self(Variant::Avx2Lookup(token)),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx512(_) => {
                let popcount = Avx512Popcount::try_new().map(Variant::Avx512Popcount);
                let variant = popcount.or_else(|| Avx2::try_new().map(Variant::Avx2Lookup));
                Self(variant.unwrap_or(Variant::PortablePopcount(Portable)))
            }
        }
    }

    /// The instruction set that the kernel's epilogue uses.
    #[inline]
    pub fn float_backend(self) -> Backend {
        match self.0 {
            Variant::PortablePopcount(token) => Backend::Portable(token),
            #[cfg(target_arch = "wasm32")]
            Variant::Simd128Popcount(token) => Backend::Simd128(token),
            #[cfg(target_arch = "aarch64")]
            Variant::NeonPopcount(token) => Backend::Neon(token),
            #[cfg(target_arch = "x86_64")]
            Variant::Avx512Popcount(token) => Backend::Avx512(token.simd()),
            #[cfg(target_arch = "x86_64")]
            Variant::Avx2Lookup(token) | Variant::Avx2Masked { token, .. } => Backend::Avx2(token),
        }
    }

    /// Whether there is a kernel for columns of `depth` words that each compare at most `mask_bits`
    /// bits of a word. Only AVX2 has one, and only while a distance fits in a byte.
    pub fn can_mask(self, mask_bits: usize, depth: usize) -> bool {
        self.to_masked(mask_bits, depth, NR).is_some()
    }

    /// The cost of multiplying one row by one panel of a B with `depth` words and `column_count`
    /// columns, without the epilogue. It is `None` if there is no kernel for `mask_bits`.
    pub fn estimate_cycles(
        self,
        depth: usize,
        column_count: usize,
        mask_bits: Option<usize>,
    ) -> Option<f64> {
        let backend =
            mask_bits.map_or(Some(self), |bits| self.to_masked(bits, depth, column_count))?;
        Some(backend.0.properties().estimate_cycles(depth))
    }

    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub(super) fn to_masked(
        self,
        mask_bits: usize,
        depth: usize,
        column_count: usize,
    ) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if let Backend::Avx2(token) = self.float_backend() {
            let planes = masked::Planes::new(mask_bits, depth, column_count)?;
            return Some(Self(Variant::Avx2Masked { token, planes }));
        }
        None
    }
}

/// The constants of one kernel.
#[derive(Clone, Copy)]
pub(super) struct KernelProperties {
    /// The row count of a register tile.
    pub mr: usize,
    /// The words that a panel stores for each word of depth.
    pub row_words: usize,
    /// The words that a panel stores in addition.
    pub header_words: usize,
    /// The cost of multiplying one word of one row by one panel.
    pub cycles_per_word: f64,
    /// The cost of starting and of widening one row's distances from one panel.
    pub setup_cycles: f64,
}

impl KernelProperties {
    /// The cost of multiplying one row by one panel of `depth` words.
    #[inline]
    pub fn estimate_cycles(self, depth: usize) -> f64 {
        self.setup_cycles + depth as f64 * self.cycles_per_word
    }
}

impl Variant {
    #[inline]
    pub fn properties(self) -> KernelProperties {
        let of_popcount = |mr, cycles_per_word| KernelProperties {
            mr,
            row_words: NR,
            header_words: 0,
            cycles_per_word,
            setup_cycles: 4.0,
        };
        match self {
            Self::PortablePopcount(_) => of_popcount(popcount::PORTABLE_MR, 30.0),
            #[cfg(target_arch = "wasm32")]
            Self::Simd128Popcount(_) => of_popcount(popcount::SIMD128_MR, 20.0),
            #[cfg(target_arch = "aarch64")]
            Self::NeonPopcount(_) => of_popcount(popcount::NEON_MR, 8.0),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Popcount(_) => of_popcount(popcount::AVX512_MR, 2.0),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2Lookup(_) => KernelProperties {
                mr: lookup::MR,
                row_words: lookup::ROW_WORDS,
                header_words: 0,
                cycles_per_word: 4.5,
                setup_cycles: 22.0,
            },
            #[cfg(target_arch = "x86_64")]
            Self::Avx2Masked { planes, .. } => KernelProperties {
                mr: masked::MR,
                row_words: planes.count * masked::VECTOR_WORDS,
                header_words: planes.count * masked::HEADER_VECTORS * masked::VECTOR_WORDS,
                cycles_per_word: 0.5 + 1.4 * planes.count as f64,
                setup_cycles: 4.0,
            },
        }
    }

    /// Writes `words` to `column` of `panel`. Only the masked kernel stores `mask`.
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub fn pack_column(self, panel: &mut [u32], column: usize, words: &[u32], mask: u32) {
        match self {
            Self::PortablePopcount(_) => popcount::pack_column(panel, column, words),
            #[cfg(target_arch = "wasm32")]
            Self::Simd128Popcount(_) => popcount::pack_column(panel, column, words),
            #[cfg(target_arch = "aarch64")]
            Self::NeonPopcount(_) => popcount::pack_column(panel, column, words),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Popcount(_) => popcount::pack_column(panel, column, words),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2Lookup(_) => lookup::pack_column(panel, column, words),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2Masked { planes, .. } => planes.pack_column(panel, column, words, mask),
        }
    }
}
