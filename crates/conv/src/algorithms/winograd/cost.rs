//! The cost model of Winograd convolution, in cycles of one core.

use super::on_the_fly::is_fused;
use super::plan::{Schedule, limit_batch_tiles};
use super::strip::count_tiles;
use super::tile::Tile;
use crate::algorithms::gemm_cost::{
    COLD_WEIGHT_STALL, channel_grain, estimate_cold_weight_cycles, estimate_row_cycles,
};
use crate::algorithms::interface::ConvProblem;
use crate::driver::CostModel;
use crate::filter::{ConvDescriptor, FilterShape, PackedFilter};
use gemm_pack::kernel::FloatKernel;
use im2col::{Axis, Dims};
use tilework_core::CpuProfile;

// The constants are fitted to the algorithm rankings of random layers with cold weights.

/// The cost of one vector at one point in a pass of the input transform: a constant, and a term for
/// each point of the axis.
const INPUT_CYCLES_PER_VECTOR: f64 = 1.9;
const INPUT_CYCLES_PER_TERM: f64 = 0.33;
/// The cost of one vector at one point in a pass of the output transform, for each output of the axis.
const OUTPUT_CYCLES_PER_TERM: f64 = 0.55;
/// The additional cost of loading or storing a partial vector.
const PARTIAL_VECTOR_CYCLES: f64 = 5.7;
/// The bookkeeping for one tile, and the planning for one call.
const CYCLES_PER_TILE: f64 = 90.0;
const CYCLES_PER_CALL: f64 = 2400.0;
/// The further cost of a tile of one of several groups, whose pixels are not adjacent in memory.
const GROUPED_CYCLES_PER_TILE: f64 = 55.0;
/// The cost of one vector that a pass of the filter transform loads or stores.
const VERTICAL_FILTER_CYCLES: f64 = 1.3;
const HORIZONTAL_FILTER_CYCLES: f64 = 0.65;
/// The cost of one vector of weights that a fused product evaluates.
const FUSED_FILTER_CYCLES: f64 = 1.57;
/// The cost of passing one vector of weights that is transformed on the fly to more register tiles.
const SHARED_FILTER_CYCLES: f64 = 1.7;
/// The cost of the products, relative to those of direct convolution, which have several segments.
const PRODUCT_COST: f64 = 0.93;
/// A product of fewer tiles is bound by latency, and each missing tile costs this fraction of a tile.
const MIN_PRODUCT_TILES: usize = 4;
const MISSING_TILE_COST: f64 = 0.45;
/// The cost of loading a weight, relative to a stream from memory.
const CACHED_WEIGHT_COST: f64 = 1.34;
const ON_THE_FLY_WEIGHT_COST: f64 = 3.0;
/// The number of tiles that amortises one pass over the weights.
const MIN_BLOCK_TILES: usize = 24;

/// Whether a tile that takes `dense_cycles` stays close to `direct_cycles` on any input.
///
/// On a sparse input the range check measures every pixel. With few channels, that takes longer than
/// the transforms save.
pub(super) fn is_fast_on_sparse_inputs(
    problem: &ConvProblem<'_>,
    dense_cycles: f64,
    direct_cycles: f64,
) -> bool {
    /// The factor by which a layer may be slower than direct convolution on sparse inputs.
    const MAX_SPARSE_SLOWDOWN: f64 = 1.25;
    /// The cost of checking one group's window, and of measuring each of its pixels and elements.
    const CYCLES_PER_WINDOW: f64 = 24.0;
    const CYCLES_PER_PIXEL: f64 = 6.0;
    const CYCLES_PER_ELEMENT: f64 = 1.0;
    let ConvDescriptor { filter: shape, batch_hint, .. } = problem.descriptor;
    let output_count: f64 =
        problem.representative_axes().iter().map(|axis| axis.output() as f64).product();
    let pixel_cycles = CYCLES_PER_PIXEL + shape.inputs as f64 * CYCLES_PER_ELEMENT;
    let window_cycles =
        CYCLES_PER_WINDOW + (shape.stride[0] * shape.stride[1]) as f64 * pixel_cycles;
    let check_cycles = *batch_hint as f64 * output_count * shape.group_count as f64 * window_cycles;
    dense_cycles + check_cycles <= MAX_SPARSE_SLOWDOWN * direct_cycles
}

/// The cycles of the input transform and of the output transform, for one tile of one group.
fn estimate_transform_cycles(shape: &FilterShape, tile: Tile) -> [f64; 2] {
    let lanes = shape.backend.lanes();
    let estimate_input_pass = |axis: usize, vector_count: f64| {
        vector_count * (INPUT_CYCLES_PER_VECTOR + INPUT_CYCLES_PER_TERM * tile.points[axis] as f64)
    };
    let estimate_output_pass = |axis: usize, pixel_count: usize| {
        (pixel_count * tile.outputs[axis]) as f64
            * shape.outputs.div_ceil(lanes) as f64
            * OUTPUT_CYCLES_PER_TERM
    };
    let count_partial = |len: usize| f64::from(!len.is_multiple_of(lanes));
    let run_len = tile.stride[1] * shape.inputs;
    let run_count = (tile.point_count() * tile.depth(shape) / run_len) as f64;
    let mut input = estimate_input_pass(1, run_count * run_len.div_ceil(lanes) as f64)
        + run_count * count_partial(run_len) * PARTIAL_VECTOR_CYCLES;
    if (tile.points[0], tile.stride) != (1, [1; 2]) {
        let element_count = tile.points[0] * tile.outputs[1] * tile.cell_len(shape);
        input += estimate_input_pass(0, element_count as f64 / lanes as f64);
    }
    let mut output = estimate_output_pass(1, tile.point_count())
        + (tile.outputs[0] * tile.outputs[1]) as f64
            * count_partial(shape.outputs)
            * PARTIAL_VECTOR_CYCLES;
    if tile.points[0] > 1 {
        output += estimate_output_pass(0, tile.points[0] * tile.outputs[1]);
    }
    [input, output].map(|cycles| cycles * compute_vector_cost(shape))
}

/// The cycles to transform one output channel's weights on the fly, for `tile_count` tiles.
fn estimate_filter_cycles(filter: &PackedFilter, tile: Tile, tile_count: usize) -> f64 {
    let [paired_rows, paired_columns] = tile.points.map(|count| (count - 1) & !1);
    let stored_rows = if tile.parts == [1; 2] { paired_rows } else { tile.points[0] };
    let vector_cost = compute_vector_cost(&filter.shape);
    let vertical =
        (stored_rows * tile.taps[1] * (tile.taps[0] + 1)) as f64 * VERTICAL_FILTER_CYCLES;
    let point_cycles = match is_fused(filter, tile) {
        true => FUSED_FILTER_CYCLES,
        false => (tile.taps[1] + 1) as f64 * HORIZONTAL_FILTER_CYCLES * vector_cost,
    };
    let horizontal = (tile.points[0] * paired_columns) as f64 * point_cycles;
    let shared_points = if tile_count > FloatKernel::MR { tile.point_count() } else { 0 };
    (vertical * vector_cost + horizontal + shared_points as f64 * SHARED_FILTER_CYCLES)
        * tile.depth(&filter.shape) as f64
        / filter.shape.backend.lanes() as f64
}

/// The transforms are bound by L2, so a vector of 16 lanes takes as long as two of 8.
fn compute_vector_cost(shape: &FilterShape) -> f64 {
    (shape.backend.lanes() as f64 / 8.0).max(1.0)
}

/// The cost model for `image_count` images with the `[height, width]` `axes`.
pub(super) fn cost_model(
    profile: &CpuProfile,
    filter: &PackedFilter,
    tile: Tile,
    schedule: Schedule,
    image_count: usize,
    axes: &[Axis; 2],
) -> CostModel {
    let shape @ &FilterShape { group_count, outputs, .. } = &filter.shape;
    let (area, weight_count) = (tile.outputs[0] * tile.outputs[1], tile.count_weights(shape));
    let [mut input_cycles, mut output_cycles] = estimate_transform_cycles(shape, tile);
    let tile_count = count_tiles(tile, image_count, axes.map(|axis| axis.output()), axes).max(1);
    let block_count = tile.point_count() * tile.depth(shape).div_ceil(schedule.kc);
    let block_len = weight_count.div_ceil(block_count);
    let product_cycles = block_count as f64
        * estimate_row_cycles(profile, shape, filter.matrices.format(), 1.0, block_len);
    input_cycles += CYCLES_PER_TILE + if group_count > 1 { GROUPED_CYCLES_PER_TILE } else { 0.0 };
    output_cycles += product_cycles * PRODUCT_COST;

    let missing_tiles = MIN_PRODUCT_TILES.saturating_sub(tile_count) as f64;
    let mut cycles_per_channel = (missing_tiles * MISSING_TILE_COST * product_cycles
        + CYCLES_PER_CALL / group_count as f64)
        / outputs as f64;
    let weight_cycles_per_channel = if schedule.is_cached {
        let stream_cycles = estimate_cold_weight_cycles(profile, weight_count);
        cycles_per_channel += stream_cycles * COLD_WEIGHT_STALL;
        stream_cycles * CACHED_WEIGHT_COST
    } else {
        // Every batch after the first transforms the filter again.
        let repeat_count = (tile_count - 1) / limit_batch_tiles(tile, tile.depth(shape));
        let filter_cycles = estimate_filter_cycles(filter, tile, tile_count);
        cycles_per_channel += filter_cycles;
        output_cycles += filter_cycles * outputs as f64 * repeat_count as f64 / tile_count as f64;
        estimate_cold_weight_cycles(profile, shape.reduction_len()) * ON_THE_FLY_WEIGHT_COST
    };
    // Only the groups of a grouped layer are partitioned, and they have no inputs in common.
    let (pixel_cycles, channel_cycles) = if group_count == 1 {
        (input_cycles, output_cycles)
    } else {
        (0.0, input_cycles + output_cycles)
    };
    let [height, width] = [0, 1].map(|axis| match tile.outputs[axis] {
        1 => 1,
        len => len * axes[axis].dilation(),
    });
    CostModel {
        tile: tile.outputs,
        grain: Dims { height, width, channels: channel_grain(shape), ..Dims::splat(1) },
        cycles_per_pixel: pixel_cycles / area as f64,
        cycles_per_output: channel_cycles / (area * outputs) as f64,
        cycles_per_channel,
        weight_cycles_per_channel,
        min_block_pixels: MIN_BLOCK_TILES * area,
        max_block_pixels: usize::MAX,
        is_channelwise: false,
        has_bounded_workspace: true,
    }
}
