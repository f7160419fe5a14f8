//! Direct convolution: an implicit GEMM whose rows of A are windows, read in place.

mod cost;
mod frame;
mod implicit_gemm;
mod windows;

pub(super) use cost::cost_model;
pub(super) use implicit_gemm::{convolve_block, workspace_size};

use super::blocked::{BlockKernel, StagingHints};
use super::frame::FrameKernel;
use super::interface::{ConvProblem, FamilyWeights};
use crate::algorithm::Algorithm;
use crate::driver::{Block, BlockLimits, CostModel};
use crate::filter::{ConvDescriptor, PackedFilter, WeightSource};
use im2col::{Axis, RawImages};
use std::sync::Arc;
use tilework_core::Result;
use tilework_core::memory::{Workspace, WorkspaceSize};

#[derive(Debug)]
pub(super) struct Direct {
    pub filters: Arc<Vec<PackedFilter>>,
}

impl FamilyWeights for Direct {
    fn reads_integers() -> bool {
        true
    }

    fn reads_half_precision() -> bool {
        true
    }

    fn is_applicable(_: &ConvDescriptor, _: Algorithm) -> bool {
        true
    }

    fn pack_weights(source: &WeightSource<'_>) -> Result<Self> {
        Ok(Self { filters: source.pack_shared_filters()? })
    }

    fn as_frame_kernel(&self) -> Option<&dyn FrameKernel> {
        Some(self)
    }
}

impl BlockKernel for Direct {
    fn cost_model(&self, problem: &ConvProblem<'_>, axes: &[Axis; 2]) -> CostModel {
        cost_model(problem, &self.filters[0], axes)
    }

    fn staging_hints(&self, problem: &ConvProblem<'_>, input: &RawImages) -> StagingHints {
        let fills_padding = cost::should_pad_input(problem, &self.filters[0], input.shape.batch);
        StagingHints { fills_padding, ..StagingHints::default() }
    }

    fn workspace_size(&self, problem: &ConvProblem<'_>, limits: &BlockLimits) -> WorkspaceSize {
        let filters = problem.descriptor.representative_filters().map(|index| &self.filters[index]);
        filters
            .map(|filter| workspace_size(problem.profile, filter, limits))
            .max()
            .unwrap_or_default()
    }

    unsafe fn run_block(
        &self,
        problem: &ConvProblem<'_>,
        filter_index: usize,
        block: &Block,
        workspace: Workspace<'_>,
    ) {
        let filter = &self.filters[filter_index];
        let blocking = frame::select_blocking(problem, filter);
        // SAFETY: the block is valid, starts on a grain, and has this filter's geometry.
        unsafe {
            implicit_gemm::convolve_block_with_blocking(
                problem.profile,
                filter,
                blocking,
                block,
                workspace,
            )
        }
    }
}
