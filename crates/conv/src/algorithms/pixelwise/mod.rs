//! Convolution with vectors along the output pixels, for few channels: [`Algorithm::Pixelwise`].
//!
//! A block's input is transposed into `planes`. Each weight then multiplies a contiguous run of a
//! plane, so `product` fills its vectors for any number of channels. `output` transposes the sums back.

mod cost;
mod output;
mod pipeline;
mod planes;
mod product;

use super::blocked::BlockKernel;
use super::interface::{ConvProblem, FamilyWeights};
use crate::algorithm::Algorithm;
use crate::driver::{Block, BlockLimits, CostModel};
use crate::filter::{ConvDescriptor, FilterShape, WeightSource, WeightsView};
use im2col::Axis;
use tilework_core::Result;
use tilework_core::memory::{Buffer, Workspace, WorkspaceSize};

/// With more outputs in a group, vectors along the channels are full enough.
const MAX_GROUP_OUTPUTS: usize = 16;
/// A longer reduction amortises the horizontal sums of direct convolution's dot products.
const MAX_REDUCTION_LEN: usize = 1024;

#[derive(Debug)]
pub(super) struct Pixelwise {
    /// Each filter's weights, as `[group][input][tap][output]`.
    filters: Vec<Buffer>,
}

impl FamilyWeights for Pixelwise {
    fn reads_half_precision() -> bool {
        true
    }

    fn is_applicable(descriptor: &ConvDescriptor, _: Algorithm) -> bool {
        let (shape, axes) = (&descriptor.filter, descriptor.window.axes.map(|a| *a.settings()));
        // Many small groups fill the vectors of `Algorithm::Lanewise`.
        let fills_lanes = shape.is_lanewise() && descriptor.output_channels() > MAX_GROUP_OUTPUTS;
        shape.outputs <= MAX_GROUP_OUTPUTS
            && shape.reduction_len() <= MAX_REDUCTION_LEN
            && !fills_lanes
            && axes.iter().all(|axis| axis.dilation == 1)
            && (!descriptor.is_transposed() || axes[2].stride <= pipeline::MAX_COLUMN_PHASES)
    }

    fn pack_weights(source: &WeightSource<'_>) -> Result<Self> {
        let pack = |index| pack_filter(&source.view_filter(index)?);
        Ok(Self { filters: source.pack_each(source.descriptor.filter_count(), pack)? })
    }

    fn packed_bytes(&self) -> usize {
        self.filters.iter().map(|weights| size_of_val(&**weights)).sum()
    }
}

fn pack_filter(view: &WeightsView<'_>) -> Result<Buffer> {
    let shape @ FilterShape { group_count, inputs, outputs, .. } = view.shape;
    let mut weights = Buffer::zeroed("weights", group_count * shape.reduction_len() * outputs)?;
    for (row, weights) in weights.chunks_exact_mut(outputs).enumerate() {
        let (channel, tap) = (row / shape.tap_count(), row % shape.tap_count());
        for (output, weight) in weights.iter_mut().enumerate() {
            *weight = view.get(channel / inputs, output, channel % inputs, tap);
        }
    }
    Ok(weights)
}

impl BlockKernel for Pixelwise {
    const MERGES_PHASES: bool = true;

    fn cost_model(&self, problem: &ConvProblem<'_>, axes: &[Axis; 2]) -> CostModel {
        cost::cost_model(problem, axes)
    }

    fn workspace_size(&self, problem: &ConvProblem<'_>, limits: &BlockLimits) -> WorkspaceSize {
        pipeline::workspace_size(problem, limits)
    }

    unsafe fn run_block(
        &self,
        problem: &ConvProblem<'_>,
        depth_tap: usize,
        block: &Block,
        workspace: Workspace<'_>,
    ) {
        let filters = &self.filters[problem.descriptor.filter_index(depth_tap, [0; 2])..];
        // SAFETY: the block is valid, and a grain is whole groups.
        unsafe { pipeline::convolve_block(problem.descriptor, filters, block, workspace) }
    }
}
