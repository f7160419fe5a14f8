//! The cost model of pixelwise convolution, in cycles of one core.

use super::output::MAX_INTERLEAVED_PLANES;
use super::pipeline::{count_pass_groups, create_largest_layout, get_phase_step};
use super::product::{CHUNK_VECTORS, list_tiles};
use crate::algorithms::gemm_cost::estimate_weight_cycles;
use crate::algorithms::interface::ConvProblem;
use crate::driver::CostModel;
use im2col::{Axis, Dims};

// The constants are fitted to the algorithm rankings of random layers.

/// The cost of a vector load of cells, which is unaligned.
const CELL_LOAD_CYCLES: f64 = 1.1;
/// If a chunk's windows span more elements than this, the products read them from L2, at this
/// relative cost.
const MAX_L1_ELEMENTS: usize = 8192;
const L2_PRODUCT_COST: f64 = 1.25;
/// The cost of starting and storing a tile, for each of its vectors of cells.
const TILE_CYCLES_PER_VECTOR: f64 = 12.0;
/// The cost of packing an element of a plane, and the further cost of each row of a phase.
const PACK_CYCLES_PER_ELEMENT: f64 = 0.85;
const PACK_CYCLES_PER_ROW: f64 = 30.0;
/// The cost of storing a vector of interleaved planes, and up to a vector of transposed ones.
const INTERLEAVED_STORE_CYCLES: f64 = 6.0;
const TRANSPOSED_STORE_CYCLES: f64 = 2.4;
/// The fixed cost of one pass over an image.
const CYCLES_PER_PASS: f64 = 430.0;
/// The fraction of L2 that a block's planes occupy.
const PLANES_L2_FRACTION: f64 = 0.25;

/// The cost model for the phase with the forward `[height, width]` `axes`.
pub(super) fn cost_model(problem: &ConvProblem<'_>, axes: &[Axis; 2]) -> CostModel {
    let (ConvProblem { descriptor, profile, .. }, shape) = (problem, &problem.descriptor.filter);
    let ([height, width], lanes) = (axes.map(|axis| axis.output()), descriptor.backend.lanes());
    let (layout, pass_groups) =
        (create_largest_layout(descriptor, [height, width]), count_pass_groups(shape));
    let (pixel_count, pass_outputs) = (height as f64 * width as f64, pass_groups * shape.outputs);

    let vector_count = (height as f64 * layout.size[1] as f64) / lanes as f64;
    let window_elements = shape.inputs * shape.kernel[0] * CHUNK_VECTORS * lanes;
    let step_count = shape.reduction_len() as f64
        * if window_elements > MAX_L1_ELEMENTS { L2_PRODUCT_COST } else { 1.0 };
    let product_cycles = list_tiles(shape.outputs).map(|tile| {
        let [outputs, vectors] = tile.map(|len| len as f64);
        let step_cycles = vectors * CELL_LOAD_CYCLES.max(outputs / profile.vector_fmas_per_cycle);
        (vector_count / vectors).ceil() * step_count * step_cycles
            + vector_count * TILE_CYCLES_PER_VECTOR
    });
    let pack_cycles = layout.element_count() as f64 * PACK_CYCLES_PER_ELEMENT
        + layout.phase_count() as f64 * layout.size[0] as f64 * PACK_CYCLES_PER_ROW;
    let merged_pixels =
        if pass_groups == shape.group_count { get_phase_step(&problem.axes[2]) } else { 1 };
    let store_cycles = match merged_pixels * pass_outputs {
        plane_count @ ..=MAX_INTERLEAVED_PLANES => {
            plane_count as f64 / lanes as f64 * INTERLEAVED_STORE_CYCLES
        }
        plane_count => plane_count.div_ceil(lanes) as f64 * TRANSPOSED_STORE_CYCLES,
    };
    let pass_cycles = pass_groups as f64 * product_cycles.sum::<f64>()
        + (pack_cycles + CYCLES_PER_PASS) / descriptor.phase_filter_count() as f64
        + pixel_count * store_cycles / merged_pixels as f64;

    let block_elements = profile.l2_bytes as f64 * PLANES_L2_FRACTION / size_of::<f32>() as f64;
    // A block is at least twice as high as the rows that it shares with the next one.
    let halo_rows = (shape.kernel[0] - 1) / shape.stride[0];
    let grain_rows = (2 * halo_rows).clamp(1, height);
    let rounded_pixel_count = height.next_multiple_of(grain_rows) as f64 * width as f64;
    CostModel {
        grain: Dims { height: grain_rows, channels: pass_outputs, ..Dims::splat(1) },
        weight_cycles_per_channel: estimate_weight_cycles(profile, shape, shape.reduction_len()),
        min_block_pixels: 512,
        max_block_pixels: (block_elements as usize / layout.plane_count()).max(512),
        is_channelwise: shape.group_count > 1,
        ..CostModel::new(pass_cycles / (rounded_pixel_count * pass_outputs as f64), pass_outputs)
    }
}
