//! Depthwise and small-group convolution, with several groups in each vector: [`Algorithm::Lanewise`].

mod filter;
mod frame;
mod single_pixel;
mod sliding;
mod taps;

use super::blocked::{BlockKernel, StagingHints};
use super::frame::FrameKernel;
use super::gemm_cost::estimate_weight_cycles;
use super::interface::{ConvProblem, FamilyWeights};
use crate::algorithm::Algorithm;
use crate::driver::{Block, BlockLimits, CostModel};
use crate::filter::{ConvDescriptor, WeightSource};
use filter::{DepthwiseFilter, Strip};
use im2col::{Axis, RawImages};
use tilework_core::Result;
use tilework_core::memory::{Workspace, WorkspaceSize};

#[derive(Debug)]
pub(super) struct Depthwise {
    filters: Vec<DepthwiseFilter>,
}

impl FamilyWeights for Depthwise {
    fn is_dominant() -> bool {
        true
    }

    fn is_applicable(descriptor: &ConvDescriptor, _: Algorithm) -> bool {
        descriptor.filter.is_lanewise()
    }

    fn pack_weights(source: &WeightSource<'_>) -> Result<Self> {
        let pack_filter = |index| DepthwiseFilter::new(&source.view_filter(index)?);
        Ok(Self { filters: source.pack_each(source.descriptor.filter_count(), pack_filter)? })
    }

    fn packed_bytes(&self) -> usize {
        self.filters.iter().map(|filter| size_of_val(&*filter.weights)).sum()
    }

    fn as_frame_kernel(&self) -> Option<&dyn FrameKernel> {
        Some(self)
    }
}

impl BlockKernel for Depthwise {
    fn cost_model(&self, problem: &ConvProblem<'_>, _: &[Axis; 2]) -> CostModel {
        /// The cost of one vector multiply-add and its share of the loads.
        const FMA_CYCLES: f64 = 0.7;
        /// The same if each input must be permuted to the lanes of its outputs.
        const PERMUTED_FMA_CYCLES: f64 = 1.3;
        /// The cost of a partial strip, whose loads are masked, relative to a whole one.
        const PARTIAL_STRIP_COST: f64 = 1.6;
        /// The cost of setting up a tile, for each pixel. Its strips share it.
        const CYCLES_PER_PIXEL: f64 = 14.0;
        /// The cost of the epilogue for one vector, in multiply-adds.
        const EPILOGUE_FMAS: usize = 4;
        /// A channel partition is at least this many strips, which fill whole cache lines.
        const STRIPS_PER_GRAIN: usize = 4;
        let DepthwiseFilter { shape, strip: Strip { outputs, .. }, is_square, .. } =
            &self.filters[0];
        let fma_cycles = if *is_square { FMA_CYCLES } else { PERMUTED_FMA_CYCLES };
        let vector_cycles =
            shape.reduction_len() as f64 * fma_cycles + EPILOGUE_FMAS as f64 * FMA_CYCLES;
        let channel_count = problem.descriptor.output_channels();
        let partial_cost =
            if channel_count.is_multiple_of(*outputs) { 0.0 } else { PARTIAL_STRIP_COST };
        let strips_per_channel =
            ((channel_count / outputs) as f64 + partial_cost) / channel_count as f64;
        CostModel {
            cycles_per_pixel: CYCLES_PER_PIXEL,
            weight_cycles_per_channel: estimate_weight_cycles(
                problem.profile,
                shape,
                shape.reduction_len(),
            ),
            min_block_pixels: 16,
            max_block_pixels: 1024,
            is_channelwise: true,
            has_bounded_workspace: true,
            ..CostModel::new(vector_cycles * strips_per_channel, outputs * STRIPS_PER_GRAIN)
        }
    }

    /// A pixel stride with a large power of two maps a tile's inputs to few L1 sets. A copy is faster
    /// if they overflow those sets, and are read often enough to amortise it.
    fn staging_hints(&self, problem: &ConvProblem<'_>, input: &RawImages) -> StagingHints {
        /// Addresses this many elements apart map to the same L1 set.
        const L1_WAY_ELEMENTS: usize = 1024;
        const MIN_CONFLICTING_STRIDE_ELEMENTS: usize = 128;
        const MIN_READS_PER_INPUT: usize = 4;
        let shape = &self.filters[0].shape;
        let stride_log2 =
            input.strides.width.trailing_zeros() + problem.axes[2].dilation().trailing_zeros();
        let set_stride = 1 << stride_log2.min(L1_WAY_ELEMENTS.ilog2());
        let line_capacity = problem.profile.l1_bytes / size_of::<f32>() / set_stride;
        let [_, height_axis, width_axis] = problem.axes;
        let tile_line_count = shape.kernel[0].min(height_axis.input())
            * (shape.kernel[1] + sliding::TILE_PIXELS - 1).min(width_axis.input());
        let read_count =
            shape.tap_count().saturating_mul(height_axis.output() * width_axis.output());
        let has_set_conflicts = tile_line_count > line_capacity
            && set_stride >= MIN_CONFLICTING_STRIDE_ELEMENTS
            && read_count / MIN_READS_PER_INPUT >= height_axis.input() * width_axis.input()
            && shape.stride == [1; 2];

        let descriptor = problem.descriptor;
        let reads_bytes = sliding::reads_bytes(shape)
            && !descriptor.is_transposed()
            && descriptor.window.axis_count < 3;
        StagingHints { has_set_conflicts, reads_bytes, ..StagingHints::default() }
    }

    fn workspace_size(&self, _: &ConvProblem<'_>, limits: &BlockLimits) -> WorkspaceSize {
        // The sliding kernel needs none. If it applies to filter 0, it applies to all.
        match &self.filters[0].shape {
            shape if sliding::is_applicable(shape) => WorkspaceSize::ZERO,
            shape => taps::workspace_size(shape, limits),
        }
    }

    unsafe fn run_block(
        &self,
        problem: &ConvProblem<'_>,
        filter_index: usize,
        block: &Block,
        workspace: Workspace<'_>,
    ) {
        let filter = &self.filters[filter_index];
        debug_assert_eq!(block.grid.axes.map(|axis| axis.kernel()), filter.shape.kernel);
        debug_assert!(block.channels.start.is_multiple_of(filter.strip.outputs));
        // SAFETY: the block is valid and has the filter's geometry, and a grain is whole strips.
        unsafe {
            match sliding::is_applicable(&filter.shape) {
                true if block.input_zero_point.is_none()
                    && single_pixel::is_preferred(filter, block) =>
                {
                    single_pixel::convolve_block(filter, block, None)
                }
                true => sliding::convolve_block(problem.profile, filter, block),
                false => taps::convolve_block(filter, block, workspace),
            }
        }
    }
}
