//! The cost model of direct convolution.

use crate::algorithms::gemm_cost::{
    COLD_WEIGHT_STALL, channel_grain, estimate_cold_weight_cycles, estimate_row_cycles,
    estimate_weight_cycles,
};
use crate::algorithms::interface::ConvProblem;
use crate::driver::CostModel;
use crate::filter::{FilterShape, PackedFilter};
use gemm_pack::kernel::{RhsFormat, ShallowKernel};
use im2col::Axis;
use im2col::regions::{Region, regions};
use tilework_core::CpuProfile;

/// The cost of reading an input element, which every channel partition repeats.
const INPUT_CYCLES_PER_ELEMENT: f64 = 0.125;
/// The cost of setting up one group's register tiles, for each pixel.
const CYCLES_PER_PIXEL: f64 = 6.0;
const SHALLOW_CYCLES_PER_PIXEL: f64 = 4.0;
/// If a group's windows are more than 64 elements apart, each further factor of two in that stride
/// halves the L1 sets that they map to, and adds this cost to each segment.
const CONFLICT_CYCLES_PER_SEGMENT: f64 = 0.8;
/// The cost of listing a region, and of starting each group's GEMM on it.
const CYCLES_PER_REGION: f64 = 80.0;
const CYCLES_PER_REGION_GROUP: f64 = 95.0;
/// A region of fewer pixels is bound by loading cold weights, and takes as long as one with this many.
const MIN_REGION_PIXELS: f64 = 4.0;
/// The cost of staging a padded copy, and of each of its elements.
const STAGING_CYCLES: f64 = 500.0;
const STAGING_CYCLES_PER_ELEMENT: f64 = 0.5;
/// The number of pixels that amortises one pass over the weights.
const MIN_BLOCK_PIXELS: usize = 96;
/// A block's windows have about this many elements, so that they stay in L2 between N blocks.
const BLOCK_WINDOW_ELEMENTS: usize = 1 << 17;
/// The range of the limit on a block's pixels.
const MAX_BLOCK_PIXELS: std::ops::RangeInclusive<usize> = 512..=4096;

/// Whether `filter` is faster on the [`ShallowKernel`]'s tiles.
#[inline]
pub(super) fn is_shallow(filter: &PackedFilter) -> bool {
    /// A longer reduction amortises the general kernel's set-up, and gains from its prefetches.
    const MAX_REDUCTION_LEN: usize = 36;
    /// The same for a layer with one vector of outputs, whose steps are shorter.
    const MAX_NARROW_REDUCTION_LEN: usize = 80;
    let shape = &filter.shape;
    let is_narrow = shape.group_count == 1 && shape.outputs <= shape.backend.lanes();
    ShallowKernel::supports(filter.matrices.format(), shape.segment_len())
        && shape.reduction_len()
            <= if is_narrow { MAX_NARROW_REDUCTION_LEN } else { MAX_REDUCTION_LEN }
}

/// The cycles to compute some images if the weights are in cache.
#[derive(Clone, Copy, Default)]
struct ComputeCycles {
    total: f64,
    /// The part in the region with the most pixels. It alone prefetches the weights.
    largest_region: f64,
}

/// The cost model for `filter` over the forward `[height, width]` `axes`.
#[inline]
pub(in crate::algorithms) fn cost_model(
    problem: &ConvProblem<'_>,
    filter: &PackedFilter,
    axes: &[Axis; 2],
) -> CostModel {
    let (profile, shape, batch) = (problem.profile, &filter.shape, problem.descriptor.batch_hint);
    let (reduction_len, channel_count) =
        (shape.reduction_len(), (shape.group_count * shape.outputs) as f64);
    let image_count = batch as f64 * problem.representative_axes()[0].output() as f64;
    let pixel_count = image_count * axes[0].output() as f64 * axes[1].output() as f64;
    let compute = match should_pad_input(problem, filter, batch) {
        true => estimate_padded_cycles(profile, filter, axes, image_count),
        false => estimate_skipping_cycles(profile, filter, axes, image_count),
    };
    let (load_cycles, stall_fraction) = match shape.tap_count() {
        1 => (estimate_weight_cycles(profile, shape, reduction_len), 0.0),
        _ => (estimate_cold_weight_cycles(profile, reduction_len), COLD_WEIGHT_STALL),
    };
    let overlapped_cycles = load_cycles.min(compute.largest_region / channel_count);
    CostModel {
        cycles_per_pixel: (shape.inputs as f64 * shape.stride[0] as f64 * shape.stride[1] as f64)
            * INPUT_CYCLES_PER_ELEMENT,
        cycles_per_channel: load_cycles * (1.0 + stall_fraction) - overlapped_cycles,
        weight_cycles_per_channel: overlapped_cycles,
        min_block_pixels: MIN_BLOCK_PIXELS,
        max_block_pixels: (BLOCK_WINDOW_ELEMENTS / reduction_len)
            .clamp(*MAX_BLOCK_PIXELS.start(), *MAX_BLOCK_PIXELS.end()),
        has_bounded_workspace: true,
        ..CostModel::new(compute.total / (pixel_count * channel_count), channel_grain(shape))
    }
}

/// The cycles for `pixel_count` pixels that have `[rows, columns]` of valid `taps`.
#[inline]
fn estimate_region_cycles(
    profile: &CpuProfile,
    filter: &PackedFilter,
    taps: [usize; 2],
    pixel_count: f64,
) -> f64 {
    let shape = FilterShape { kernel: taps, ..filter.shape };
    let segment_count = if shape.has_contiguous_rows() { taps[0] } else { shape.tap_count() };
    let row_cycles = estimate_row_cycles(
        profile,
        &shape,
        filter.matrices.format(),
        segment_count as f64,
        shape.segment_len(),
    );
    // A filter of one tap has one region, and its few rows run in wide tiles.
    let min_pixels = if filter.shape.tap_count() == 1 { 1.0 } else { MIN_REGION_PIXELS };
    let mut pixel_cycles =
        if is_shallow(filter) { SHALLOW_CYCLES_PER_PIXEL } else { CYCLES_PER_PIXEL };
    if shape.group_count > 1 {
        let stride_log2 =
            (shape.group_count * shape.inputs).trailing_zeros() + shape.stride[1].trailing_zeros();
        let conflict_level = f64::from(stride_log2.clamp(6, 10) - 6);
        pixel_cycles += segment_count as f64 * conflict_level * CONFLICT_CYCLES_PER_SEGMENT;
    }
    let group_cycles = pixel_count.max(min_pixels) * row_cycles
        + pixel_count * pixel_cycles
        + CYCLES_PER_REGION_GROUP;
    CYCLES_PER_REGION + shape.group_count as f64 * group_cycles
}

/// The cycles if each region skips its padded taps.
#[inline]
fn estimate_skipping_cycles(
    profile: &CpuProfile,
    filter: &PackedFilter,
    axes: &[Axis; 2],
    image_count: f64,
) -> ComputeCycles {
    let (mut cycles, mut max_pixel_count) = (ComputeCycles::default(), 0.0);
    for Region { rows, columns } in regions(axes) {
        let pixel_count = image_count * rows.outputs.len() as f64 * columns.outputs.len() as f64;
        let region_cycles = estimate_region_cycles(
            profile,
            filter,
            [rows.taps.len(), columns.taps.len()],
            pixel_count,
        );
        cycles.total += region_cycles;
        if pixel_count > max_pixel_count {
            (max_pixel_count, cycles.largest_region) = (pixel_count, region_cycles);
        }
    }
    cycles
}

/// The cycles if the input is staged with its padding, and so has one region.
#[inline]
fn estimate_padded_cycles(
    profile: &CpuProfile,
    filter: &PackedFilter,
    axes: &[Axis; 2],
    image_count: f64,
) -> ComputeCycles {
    let shape = &filter.shape;
    let pixel_count = image_count * axes[0].output() as f64 * axes[1].output() as f64;
    let [height, width] = axes.map(|axis| axis.footprint().len() as f64);
    let staged_count = image_count * height * width * (shape.group_count * shape.inputs) as f64;
    let largest_region = estimate_region_cycles(profile, filter, shape.kernel, pixel_count);
    let total = largest_region + STAGING_CYCLES + staged_count * STAGING_CYCLES_PER_ELEMENT;
    ComputeCycles { total, largest_region }
}

/// Whether it is faster to convolve a copy of the input that includes its zero padding. In a small
/// image, skipping the padding leaves most pixels alone in their region and their register tile.
///
/// With outer products, adding zeros changes no sum, so this choice may depend on the `batch`.
#[inline]
pub(super) fn should_pad_input(
    problem: &ConvProblem<'_>,
    filter: &PackedFilter,
    batch: usize,
) -> bool {
    /// A tile with fewer rows is bound by loading its weights, and takes as long as one with this many.
    const MIN_EFFECTIVE_TILE_ROWS: f64 = 2.5;
    /// With this many pixels along each edge, the edge regions fill their tiles.
    const FULL_EDGE_PIXELS: f64 = 40.0;
    /// The fixed cost of a region or of the copy, and the cost of each element of the copy.
    const SETUP_CYCLES: f64 = 250.0;
    const COPY_CYCLES_PER_ELEMENT: f64 = 0.25;
    let ConvProblem { descriptor, profile, axes: [depth_axis, axes @ ..], .. } = problem;
    let (shape, batch) = (&filter.shape, batch as f64 * depth_axis.output() as f64);
    let [height, width] = axes.map(|axis| axis.output() as f64);
    if batch * height.min(width) >= FULL_EDGE_PIXELS
        || filter.matrices.format() == RhsFormat::Columns
        || descriptor.is_transposed()
        || depth_axis.pad() != [0; 2]
        || axes.iter().all(|axis| axis.pad() == [0; 2])
    {
        return false;
    }
    let input_channels = (shape.group_count * shape.inputs) as f64;
    let padded_outputs = shape.outputs.next_multiple_of(shape.backend.lanes());
    let tap_cycles = profile.fma_cycles(shape.backend, input_channels * padded_outputs as f64);
    let estimate_pass_cycles = |pixel_count: f64, tap_count: usize| {
        (batch * pixel_count).max(MIN_EFFECTIVE_TILE_ROWS) * tap_count as f64 * tap_cycles
            + SETUP_CYCLES
    };
    let skipping_cycles = regions(axes).map(|region| {
        let pixel_count = region.rows.outputs.len() as f64 * region.columns.outputs.len() as f64;
        estimate_pass_cycles(pixel_count, region.taps().tap_count())
    });
    // Only the largest region prefetches the weights, so they arrive late if it is small.
    let stall_cycles = profile.unoverlapped_fraction
        * shape.tap_count() as f64
        * input_channels
        * estimate_weight_cycles(profile, shape, padded_outputs);
    let [padded_height, padded_width] = axes.map(|axis| axis.footprint().len() as f64);
    let staging_cycles = SETUP_CYCLES
        + batch * padded_height * padded_width * input_channels * COPY_CYCLES_PER_ELEMENT;
    estimate_pass_cycles(height * width, shape.tap_count()) + staging_cycles
        < skipping_cycles.sum::<f64>() + stall_cycles
}
