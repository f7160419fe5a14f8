//! The register tiles for each register-file size: the one table that tunes the f32 kernels.

use super::args::TileKernel;
use super::dot::compute_dot_tiles;
use super::format::RhsFormat;
use super::outer::compute_outer_tiles;
use super::rhs_load;
use tilework_simd::{Backend, Simd, match_backend};

/// A kernel and the row count of its tile.
#[derive(Clone, Copy)]
pub(super) struct TileEntry {
    pub mr: usize,
    pub kernel: TileKernel,
}

/// The kernels of one tile width, by ascending `mr`. A tile lower than the first would be no faster,
/// because it has too few accumulators to hide the latency of a multiply-add.
pub(super) type KernelsByMr = &'static [TileEntry];

/// The kernels for one format of B, indexed by tile width: in vectors, or for dot products in
/// columns.
pub(super) type KernelsByNr = [KernelsByMr; 9];

/// The kernels of one instruction set.
pub(super) struct KernelTable {
    pub lanes: usize,
    /// The width of a panel, and of the main tile, in vectors.
    pub panel_vectors: usize,
    /// The width that best fills the registers, indexed by the row count of a GEMM with few rows.
    pub width_by_row_count: [usize; 10],
    /// For the last panel of unpacked rows that end inside a vector.
    pub masked_tail: KernelsByNr,
    panels: KernelsByNr,
    columns: KernelsByNr,
    f16_panels: KernelsByNr,
    bf16_panels: KernelsByNr,
    i8_panels: KernelsByNr,
    pairs: KernelsByNr,
    byte_pairs: KernelsByNr,
    dot_pairs: KernelsByNr,
    quads: KernelsByNr,
}

/// Builds a [`KernelsByNr`] from entries of the form `width: heights,`.
macro_rules! instantiate_kernels {
    ($kernel:ident, $types:tt, {$($width:literal: $($mr:literal)*,)*}) => {{
        let mut kernels: KernelsByNr = [&[]; 9];
        $(kernels[$width] = const {
            &[$(TileEntry { mr: $mr, kernel: instantiate_kernels!($kernel, $types, $mr, $width) }),*]
        };)*
        kernels
    }};
    ($kernel:ident, [$($type:ty),*], $mr:literal, $width:literal) => {
        $kernel::<$($type,)* $mr, $width>
    };
}

/// Builds the [`KernelTable`] of the type `S` that is in scope.
macro_rules! build_table {
    (
        width_by_row_count $widths:tt outer $outer:tt masked_tail $masked:tt dot $dot:tt
        integer $integer:tt
    ) => {
        KernelTable {
            lanes: S::LANES,
            panel_vectors: S::PANEL_VECTORS,
            width_by_row_count: $widths,
            masked_tail: instantiate_kernels!(compute_outer_tiles, [S, rhs_load::MaskedTail], $masked),
            panels: instantiate_kernels!(compute_outer_tiles, [S, rhs_load::F32], $outer),
            columns: instantiate_kernels!(compute_dot_tiles, [S], $dot),
            i8_panels: instantiate_kernels!(compute_outer_tiles, [S, rhs_load::I8], $integer),
            pairs: instantiate_kernels!(compute_outer_tiles, [S, rhs_load::Pairs], $integer),
            byte_pairs: instantiate_kernels!(compute_outer_tiles, [S, rhs_load::BytePairs], $integer),
            dot_pairs: instantiate_kernels!(compute_outer_tiles, [S, rhs_load::DotPairs], $integer),
            quads: instantiate_kernels!(compute_outer_tiles, [S, rhs_load::Quads], $integer),
            f16_panels: cfg_select! {
                feature = "half" => instantiate_kernels!(compute_outer_tiles, [S, rhs_load::F16], $outer),
                _ => [&[]; 9],
            },
            bf16_panels: cfg_select! {
                feature = "half" => instantiate_kernels!(compute_outer_tiles, [S, rhs_load::Bf16], $outer),
                _ => [&[]; 9],
            },
        }
    };
}

/// The table is a constant, so only the selected branch's kernels are compiled.
fn select_table<S: Simd>(_: S) -> &'static KernelTable {
    const {
        &match S::REGISTER_COUNT {
            16 if !S::HAS_SPECIALIZED_KERNELS => build_table! {
                width_by_row_count [0, 4, 2, 2, 2, 2, 2, 2, 2, 2]
                outer {1: 6, 2: 2 6, 4: 1,}
                masked_tail {1: 6, 2: 6,}
                dot {1: 6, 4: 3,}
                integer {1: 6, 2: 2 6,}
            },
            16 => build_table! {
                width_by_row_count [0, 8, 4, 4, 2, 2, 2, 2, 2, 4]
                outer {1: 2 8, 2: 2 4 5 6, 3: 1 3 4, 4: 1 2 3, 8: 1,}
                masked_tail {1: 2 8, 2: 2 5 6,}
                dot {1: 2 8, 2: 1 6, 3: 1 4, 4: 1 3,}
                integer {1: 2 8, 2: 2 4 5 6, 3: 3, 4: 1 2,}
            },
            32 => build_table! {
                width_by_row_count [0, 8, 8, 8, 4, 4, 4, 4, 4, 4]
                outer {1: 2 8, 2: 2 4 6 8, 3: 1 3 6 8, 4: 1 2 3 4 5 6, 8: 1 2 3,}
                masked_tail {1: 2 8, 2: 2 4 8, 3: 1 3 6, 4: 1 3 4 5 6,}
                dot {1: 2 8, 2: 1 8, 3: 1 8, 4: 1 3 6,}
                integer {1: 8, 2: 8, 3: 6, 4: 1 2 4 5 6,}
            },
            _ => panic!("there are tiles for 16 and for 32 vector registers"),
        }
    }
}

impl KernelTable {
    /// It is never inlined, so that other crates do not compile the kernels again.
    #[inline(never)]
    pub fn of(backend: Backend) -> &'static Self {
        match_backend!(backend, |simd| select_table(simd))
    }

    #[inline]
    pub fn kernels(&self, format: RhsFormat) -> &KernelsByNr {
        match format {
            RhsFormat::Panels | RhsFormat::Rows => &self.panels,
            RhsFormat::Columns => &self.columns,
            RhsFormat::F16Panels => &self.f16_panels,
            RhsFormat::Bf16Panels => &self.bf16_panels,
            RhsFormat::I8Panels => &self.i8_panels,
            RhsFormat::Pairs => &self.pairs,
            RhsFormat::BytePairs => &self.byte_pairs,
            RhsFormat::DotPairs => &self.dot_pairs,
            RhsFormat::Quads => &self.quads,
        }
    }
}
