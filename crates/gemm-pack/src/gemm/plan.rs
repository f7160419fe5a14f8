//! The GEMM cost model: plain arithmetic on shapes, strides and a [`CpuProfile`].

use super::problem::GemmShape;
use crate::kernel::{Blocking, FewRowsKernel, FloatKernel, RhsFormat};
use std::ops::RangeInclusive;
use tilework_core::parallel::{GridPartition, RangePartitioner};
use tilework_core::{CpuProfile, RawMat};
use tilework_simd::Backend;

/// How B reaches the micro-kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PackingPlan {
    pub format: RhsFormat,
    /// Whether each block is copied to scratch first.
    pub copies_rhs: bool,
    /// Whether the kernel is [`FewRowsKernel`].
    pub has_few_rows: bool,
    pub blocking: Blocking,
}

impl PackingPlan {
    /// A plan for [`FloatKernel`].
    pub fn new(format: RhsFormat, copies_rhs: bool, blocking: Blocking) -> Self {
        Self { format, copies_rhs, has_few_rows: false, blocking }
    }
}

/// The faster kernel for unpacked operands.
pub(super) struct KernelChoice {
    /// `Panels` for outer products, or `Columns` for dot products.
    pub format: RhsFormat,
    pub cycles: f64,
}

/// Compares outer and dot products for `c = a · b`, including the copies that each needs.
pub(super) fn select_kernel(backend: Backend, a: RawMat, b: RawMat, c: RawMat) -> KernelChoice {
    const TRANSPOSE_SETUP_CYCLES: f64 = 40.0;
    const TRANSPOSE_CYCLES_PER_VECTOR: f64 = 4.0;
    /// One k of an outer-product tile: per vector, at least per row (its broadcast), and at least in
    /// total (the latency of a multiply-add).
    const OUTER_CYCLES_PER_VECTOR: f64 = 0.5;
    const MIN_OUTER_CYCLES_PER_ROW: f64 = 0.65;
    const MIN_OUTER_CYCLES_PER_STEP: f64 = 4.0;
    /// A dot-product tile: per vector of k, and for the horizontal sums of four columns.
    const DOT_CYCLES_PER_VECTOR: f64 = 0.6;
    const DOT_REDUCTION_CYCLES: f64 = 8.0;

    let (m, n, k, lanes) = (a.row_count, b.column_count, a.column_count, backend.lanes());
    let vector_count = |len: usize| ((len + lanes - 1) >> lanes.ilog2()) as f64;
    let copy_cycles = |matrix: RawMat| {
        if matrix.has_contiguous_rows() {
            return 0.0;
        }
        let element_count = (matrix.row_count * matrix.column_count) as f64;
        TRANSPOSE_SETUP_CYCLES + TRANSPOSE_CYCLES_PER_VECTOR * element_count / lanes.max(8) as f64
    };
    let row_cycles = (vector_count(n) * OUTER_CYCLES_PER_VECTOR).max(MIN_OUTER_CYCLES_PER_ROW);
    let outer = k as f64 * (m as f64 * row_cycles).max(MIN_OUTER_CYCLES_PER_STEP) + copy_cycles(b);
    let row_cycles = n as f64 * vector_count(k) * DOT_CYCLES_PER_VECTOR
        + n.div_ceil(4) as f64 * DOT_REDUCTION_CYCLES;
    let dot = m as f64 * row_cycles + copy_cycles(b.t());
    let (format, cycles) =
        if dot < outer { (RhsFormat::Columns, dot) } else { (RhsFormat::Panels, outer) };
    KernelChoice { format, cycles: cycles + (copy_cycles(a) + copy_cycles(c)) }
}

/// Decides whether the unpacked `b` of a GEMM with `m` rows is read in place or copied to `format`.
pub(super) fn plan_packing(
    profile: &CpuProfile,
    backend: Backend,
    format: RhsFormat,
    m: usize,
    b: RawMat,
) -> PackingPlan {
    /// Rows up to this long are nearly a panel already.
    const MAX_NARROW_ROW_BYTES: usize = 512;
    /// Rows a multiple of this far apart all map to one L1 set.
    const L1_WAY_BYTES: isize = 4096;
    /// A larger B that is read in place is assumed to come from beyond L2. It selects `kc`, and so
    /// is a constant and not the cache size.
    const MAX_CACHED_BYTES: usize = 256 << 10;
    /// Such a B is read in shallow blocks, which follow its rows as the hardware prefetcher does.
    const STREAMING_KC: usize = 32;
    /// A smaller B stays in any L1. Like `MAX_CACHED_BYTES`, it selects `kc`.
    const MAX_L1_BYTES: usize = 24 << 10;
    /// With fewer columns, those beyond the last whole strip are a significant part.
    const MIN_STRIP_COLUMNS: usize = 96;
    /// With more rows, a copy of B is amortised, and C no longer stays in L2.
    const FEW_ROWS: RangeInclusive<usize> = FewRowsKernel::MIN_ROWS..=72;
    /// With more row tiles than this, reading A again for each N block is a significant cost.
    const MAX_RESIDENT_ROW_TILES: usize = 16;

    let RawMat { row_count: k, column_count: n, row_stride, .. } = b;
    let mut blocking = FloatKernel::new(backend, format).select_blocking(profile, k);
    if format == RhsFormat::Columns {
        return PackingPlan::new(format, !b.t().has_contiguous_rows(), blocking);
    }
    if b.has_contiguous_rows() {
        let in_place = |blocking| PackingPlan::new(RhsFormat::Rows, false, blocking);
        if n >= MIN_STRIP_COLUMNS
            && k * n * size_of::<f32>() > MAX_L1_BYTES
            && FEW_ROWS.contains(&m)
        {
            let k_blocks = RangePartitioner::new(0..k, FloatKernel::KC_ALIGNMENT);
            let kc = k_blocks.longest_chunk(FewRowsKernel::MAX_KC);
            return PackingPlan { has_few_rows: true, ..in_place(Blocking { kc, nc: n }) };
        }
        let span = k.saturating_mul(row_stride.unsigned_abs().max(n));
        if span <= profile.l1_bytes * 3 / 4 / size_of::<f32>() {
            return in_place(blocking);
        }
        let is_narrow = n * size_of::<f32>() <= MAX_NARROW_ROW_BYTES;
        // The number of row tiles that amortises a copy.
        let break_even_row_tiles = match row_stride {
            _ if is_narrow && row_stride == n as isize => 12,
            _ if row_stride % (L1_WAY_BYTES / size_of::<f32>() as isize) == 0 => 2,
            _ => 4,
        };
        if m <= break_even_row_tiles * FloatKernel::MR {
            let is_streamed = !is_narrow && k * n * size_of::<f32>() > MAX_CACHED_BYTES;
            return in_place(Blocking {
                kc: if is_streamed { STREAMING_KC } else { blocking.kc },
                nc: n,
            });
        }
    }
    // No second block is prefetched into L2 beside a copied one, so it can be twice as wide.
    if m > MAX_RESIDENT_ROW_TILES * FloatKernel::MR {
        blocking.nc *= 2;
    }
    PackingPlan::new(format, true, blocking)
}

/// Whether a matrix is too large to stay in L2 beside the other operands.
#[inline]
pub(super) fn exceeds_l2(profile: &CpuProfile, matrix: RawMat) -> bool {
    matrix.row_count * matrix.column_count * size_of::<f32>() > profile.l2_bytes / 2
}

/// The cycles on one core: the multiply-adds, and one pass over each operand from L3.
#[inline]
pub(super) fn estimate_cycles(profile: &CpuProfile, backend: Backend, shape: GemmShape) -> f64 {
    // Fewer than four columns take as long as four.
    let (m, n, k) = (shape.m as f64, shape.n.max(4) as f64, shape.k as f64);
    let operand_bytes = (k * n + m * n + m * k) * size_of::<f32>() as f64;
    profile.fma_cycles(backend, m * n * k) + operand_bytes / profile.l3_bytes_per_cycle
}

/// Partitions C by rows, columns or both. The reduction is never split, so results do not depend on
/// the thread count.
#[inline]
pub(super) fn partition_output(
    profile: &CpuProfile,
    backend: Backend,
    shape: GemmShape,
    thread_count: usize,
) -> GridPartition<2> {
    let axes =
        [RangePartitioner::new(0..shape.m, 1), RangePartitioner::new(0..shape.n, backend.nr())];
    let cost = |[m, n]: [usize; 2]| estimate_cycles(profile, backend, GemmShape { m, n, ..shape });
    GridPartition::new(axes, thread_count, cost).with_work_stealing(profile, cost)
}

#[cfg(test)]
mod tests {
    use super::*;
    use test_support::find_best_partition_cycles;

    #[test]
    fn the_partition_is_as_fast_as_the_best_of_an_exhaustive_search() {
        let shapes = [
            [256, 256, 256],
            [1024, 1024, 1024],
            [2048, 2048, 2048],
            [128, 1500, 1280],
            [3072, 4, 1024],
            [4096, 64, 64],
            [128, 3072, 768],
            [256, 1024, 1024],
        ];
        let profile = &CpuProfile::ZEN3;
        for (backend, [m, n, k]) in Backend::available().flat_map(|b| shapes.map(|s| (b, s))) {
            let cost =
                |[m, n]: [usize; 2]| estimate_cycles(profile, backend, GemmShape { m, n, k });
            for thread_count in 4..=64 {
                let partition =
                    partition_output(profile, backend, GemmShape { m, n, k }, thread_count);
                let blocks = (0..partition.block_count()).map(|index| partition.block(index));
                let blocks: Vec<_> = blocks.map(|block| block.map(|side| side.len())).collect();
                assert!(blocks.len() <= thread_count);
                assert_eq!(blocks.iter().map(|[m, n]| m * n).sum::<usize>(), m * n);
                assert_eq!(
                    blocks.iter().copied().map(cost).fold(0.0, f64::max),
                    find_best_partition_cycles([m, n], [1, backend.nr()], thread_count, cost),
                    "{m} × {n} × {k} on {thread_count} threads of {}",
                    backend.isa(),
                );
            }
        }
    }
}
