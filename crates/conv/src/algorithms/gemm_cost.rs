//! The cost terms that the GEMM-based algorithms have in common, in cycles of one core.

use crate::filter::FilterShape;
use gemm_pack::kernel::RhsFormat;
use tilework_core::CpuProfile;

/// The cost of initialising and storing one vector of accumulators.
const STORE_CYCLES: f64 = 2.0;
/// The cost of entering and leaving a segment, for each row of a dot-product tile. In an
/// outer-product tile it is this many steps of the reduction.
const SEGMENT_CYCLES: f64 = 1.0;
/// The cost of one multiply-add in the dot-product kernel, which is bound by its loads.
const DOT_FMA_CYCLES: f64 = 0.55;
/// The cost of the horizontal sums of one row in the dot-product kernel.
const DOT_REDUCTION_CYCLES: f64 = 6.0 * STORE_CYCLES;
/// The least cost of one step of the reduction in the outer-product kernel: that of its broadcast.
const MIN_STEP_CYCLES: f64 = 0.65;
/// The further cost of a cold weight that nothing hides, relative to a stream from memory, since only
/// the products overlap the loads.
pub(super) const COLD_WEIGHT_STALL: f64 = 0.35;
/// A network whose layers have at most this many bytes of weights is assumed to fit in L3.
const MAX_CACHED_LAYER_BYTES: usize = 1 << 20;

/// The cycles for one row of one group's GEMM, which reduces over `segment_count` segments of
/// `segment_len` elements each.
#[inline]
pub(super) fn estimate_row_cycles(
    profile: &CpuProfile,
    shape: &FilterShape,
    format: RhsFormat,
    segment_count: f64,
    segment_len: usize,
) -> f64 {
    let count_vectors = |len: usize| len.div_ceil(shape.backend.lanes()) as f64;
    if format == RhsFormat::Columns {
        let fma_cycles = count_vectors(segment_len) * shape.outputs as f64 * DOT_FMA_CYCLES;
        return segment_count * (fma_cycles + SEGMENT_CYCLES) + DOT_REDUCTION_CYCLES;
    }
    let vector_count = count_vectors(shape.outputs);
    let fma_cycles = vector_count * format.relative_step_cost() / profile.vector_fmas_per_cycle;
    let step_cycles = fma_cycles.max(MIN_STEP_CYCLES);
    segment_count * (segment_len as f64 * step_cycles + SEGMENT_CYCLES * step_cycles)
        + vector_count * STORE_CYCLES
}

/// The cycles to load `weight_count` of a filter's weights. In a network, other layers have evicted
/// them from L2 since the last call.
#[inline]
pub(super) fn estimate_weight_cycles(
    profile: &CpuProfile,
    shape: &FilterShape,
    weight_count: usize,
) -> f64 {
    let filter_bytes = shape.reduction_len() * shape.outputs * shape.group_count * size_of::<f32>();
    let bytes_per_cycle = match filter_bytes <= MAX_CACHED_LAYER_BYTES {
        true => profile.cold_l3_bytes_per_cycle,
        false => profile.dram_bytes_per_cycle,
    };
    (weight_count * size_of::<f32>()) as f64 / bytes_per_cycle
}

/// The cycles to stream `weight_count` weights from memory. Algorithms for filters of several taps are
/// compared at this rate, since a network's transformed filters soon exceed L3.
#[inline]
pub(super) fn estimate_cold_weight_cycles(profile: &CpuProfile, weight_count: usize) -> f64 {
    (weight_count * size_of::<f32>()) as f64 / profile.dram_bytes_per_cycle
}

/// The grain of output channels: whole panels, or whole groups.
#[inline]
pub(super) fn channel_grain(shape: &FilterShape) -> usize {
    if shape.group_count == 1 { shape.backend.nr() } else { shape.outputs }
}
