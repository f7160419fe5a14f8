//! Running a two-dimensional forward kernel on the blocking driver.
//!
//! This module decomposes each of the driver's blocks into such convolutions. A transposed axis has
//! one for each phase. A depth axis has one for each tap, with slices as the batch; they accumulate
//! in the output, as K blocks do.

use super::interface::{ConvAlgorithm, ConvProblem, FamilyWeights};
use crate::algorithm::Algorithm;
use crate::driver::{
    self, Block, BlockLimits, BlockOperator, ChannelGroups, CostModel, Operands, Operation,
    VolumeBlock,
};
use im2col::{Axis, Dims, PaddingMode, Phase, RawImages};
use tilework_core::Result;
use tilework_core::epilogue::{TileEpilogue, TilePosition};
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_core::quantized::Encoding;
use tilework_simd::{Backend, Simd, with_simd};

/// A kernel's reasons for or against a staged copy of its input.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StagingHints {
    /// Reading zero padding is faster than skipping it, and gives the same result.
    pub fills_padding: bool,
    /// The input's pixel stride would cause L1 set conflicts.
    pub has_set_conflicts: bool,
    /// See [`Operation::reads_bytes`].
    pub reads_bytes: bool,
}

/// A kernel for the two-dimensional forward filters of a layer.
pub(super) trait BlockKernel: Sync {
    /// Whether the kernel takes transposed height and width axes, and computes all their phases. Its
    /// filter index is then the depth tap.
    const MERGES_PHASES: bool = false;

    /// The cost model for one filter over the `[height, width]` `axes`.
    fn cost_model(&self, problem: &ConvProblem<'_>, axes: &[Axis; 2]) -> CostModel;

    /// The kernel's preferences for this `input`. They must not change the result.
    fn staging_hints(&self, _problem: &ConvProblem<'_>, _input: &RawImages) -> StagingHints {
        StagingHints::default()
    }

    /// An upper bound on the workspace of [`Self::run_block`], for every filter.
    fn workspace_size(&self, problem: &ConvProblem<'_>, limits: &BlockLimits) -> WorkspaceSize;

    /// Computes `block` with the filter of `filter_index`.
    ///
    /// # Safety
    /// - `block` is [valid](Block), and starts on a grain of the cost model.
    /// - Its axes have the filter's kernel size and stride, and its channels are the layer's.
    unsafe fn run_block(
        &self,
        problem: &ConvProblem<'_>,
        filter_index: usize,
        block: &Block,
        workspace: Workspace<'_>,
    );
}

/// A family with one member, whose packed weights are its kernel.
impl<K: FamilyWeights + BlockKernel> ConvAlgorithm for K {
    fn estimate_cost(&self, problem: &ConvProblem<'_>, _: Algorithm) -> Option<f64> {
        Some(estimate_cost(self, problem))
    }

    unsafe fn run(
        &self,
        problem: &ConvProblem<'_>,
        _: Algorithm,
        operands: Operands<'_>,
    ) -> Result<()> {
        // SAFETY: the filters were packed for the descriptor, and the operands match the problem.
        unsafe { run(self, problem, operands) }
    }
}

/// The cycles for one phase and one depth tap of a batch of the hinted size.
pub(super) fn estimate_cost(kernel: &impl BlockKernel, problem: &ConvProblem<'_>) -> f64 {
    let axes @ [_, height_axis, width_axis] = problem.representative_axes();
    let (batch, channels) = (problem.descriptor.batch_hint, problem.descriptor.output_channels());
    let shape = Dims { batch, channels, ..Dims::splat(1) };
    let cost = kernel.cost_model(problem, &[height_axis, width_axis]);
    cost.estimate_cycles(problem.profile, shape.with_spatial(axes.map(|axis| axis.output())))
}

/// Computes the output with `kernel`. It fails only before any output is written.
///
/// # Safety
/// - `kernel` has the filters of `problem.descriptor`.
/// - The shapes of `operands` match the descriptor's channel counts and the problem's axes.
#[inline]
pub(super) unsafe fn run<K: BlockKernel>(
    kernel: &K,
    problem: &ConvProblem<'_>,
    operands: Operands<'_>,
) -> Result<()> {
    let ConvProblem { descriptor, profile, axes, .. } = *problem;
    let (hints, filter) = (kernel.staging_hints(problem, operands.input()), &descriptor.filter);
    let fills_padding = hints.fills_padding
        || descriptor.padding_mode != PaddingMode::Zeros
        || filter.encoding == Encoding::Quads;
    let operation = Operation {
        groups: Some(ChannelGroups { inputs: filter.inputs, outputs: filter.outputs }),
        reduction_len: filter.reduction_len() * descriptor.depth_tap_count(),
        padding_fill: fills_padding.then_some(descriptor.padding_mode),
        has_set_conflicts: hints.has_set_conflicts,
        reads_bytes: hints.reads_bytes,
        epilogue: descriptor.epilogue(),
        defers_clamp: descriptor.depth_tap_count() > 1,
        ..Operation::new(filter.backend, profile, axes)
    };
    // SAFETY: the axes, groups and bias are the layer's, and the operands match them.
    unsafe { driver::run(&operation, operands, &ConvOperator { kernel, problem }) }
}

struct ConvOperator<'a, K> {
    kernel: &'a K,
    problem: &'a ConvProblem<'a>,
}

impl<K: BlockKernel> BlockOperator for ConvOperator<'_, K> {
    fn cost_model(&self) -> CostModel {
        let (&Self { kernel, problem }, descriptor) = (self, self.problem.descriptor);
        let [depth_axis, height_axis, width_axis] = problem.representative_axes();
        let mut cost = kernel.cost_model(problem, &[height_axis, width_axis]);
        cost.cycles_per_pixel *= depth_axis.kernel() as f64;
        cost.cycles_per_output *= depth_axis.kernel() as f64;
        cost.cycles_per_channel *= descriptor.filter_count() as f64;
        cost.weight_cycles_per_channel *= descriptor.filter_count() as f64;
        cost
    }

    fn workspace_size(&self, limits: &BlockLimits) -> WorkspaceSize {
        self.kernel.workspace_size(self.problem, limits)
    }

    unsafe fn run_block(&self, block: &VolumeBlock, mut workspace: Workspace<'_>) {
        let tap_sets = [block.tap_sets[1], block.tap_sets[2]];
        if self.problem.descriptor.window.axis_count < 3 {
            // SAFETY: an image has one slice and one depth tap, so its first slice is the block.
            return unsafe { self.run_phases(&block.first_slice, 0, tap_sets, workspace) };
        }
        for phase in block.depth_axis.phases() {
            // SAFETY: the block is valid, and the phase is one of its depth axis.
            unsafe { self.run_depth_phase(block, &phase, workspace.reborrow()) };
        }
    }
}

impl<K: BlockKernel> ConvOperator<'_, K> {
    /// # Safety
    /// `block` is valid and is part of the problem, and `phase` is a phase of its depth axis.
    unsafe fn run_depth_phase(
        &self,
        block: &VolumeBlock,
        phase: &Phase,
        mut workspace: Workspace<'_>,
    ) {
        let (descriptor, [depth_tap_set, tap_sets @ ..]) =
            (self.problem.descriptor, block.tap_sets);
        let (tap_count, slice_count) = (phase.axis.kernel(), phase.axis.output());
        // The centre tap goes first, because it is usually valid for all slices. Each filter then
        // makes one pass, which reads its weights once.
        let first_tap = tap_count / 2;
        let first_slices =
            if tap_count > 0 { phase.axis.valid_output_range(first_tap) } else { 0..0 };
        for slices in [0..first_slices.start, first_slices.end..slice_count] {
            block.for_each_slice_batch(phase, slices, 0, |slices| {
                // SAFETY: these outputs are part of the valid block.
                unsafe { store_empty_sums(descriptor.filter.backend, &slices) }
            });
        }
        let taps = descriptor.window.axes[0].tap_set(depth_tap_set + phase.tap_set);
        let taps = taps.enumerate().take(tap_count);
        let others = taps.clone().filter(|&(tap, _)| tap != first_tap);
        for (tap, depth_tap) in taps.skip(first_tap).take(1).chain(others) {
            block.for_each_slice_batch(
                phase,
                phase.axis.valid_output_range(tap),
                tap,
                |mut slices| {
                    slices.epilogue = slices.epilogue.for_k_block(tap == first_tap, true);
                    // SAFETY: the tap is valid for these slices. If it is not the first, the first tap or
                    // `store_empty_sums` has initialised their outputs.
                    unsafe { self.run_phases(&slices, depth_tap, tap_sets, workspace.reborrow()) }
                },
            );
        }
    }

    /// Runs the filters of `depth_tap` on the height and width phases of `block`.
    ///
    /// # Safety
    /// `block` is valid and is part of the problem. `tap_sets` are those of its [`VolumeBlock`].
    #[inline]
    unsafe fn run_phases(
        &self,
        block: &Block,
        depth_tap: usize,
        tap_sets: [usize; 2],
        mut workspace: Workspace<'_>,
    ) {
        let (&Self { kernel, problem }, descriptor) = (self, self.problem.descriptor);
        if K::MERGES_PHASES || !descriptor.is_transposed() {
            // SAFETY: the filter is indexed by the depth tap alone, and has the block's axes.
            return unsafe { kernel.run_block(problem, depth_tap, block, workspace) };
        }
        for rows in block.grid.axes[0].phases() {
            for columns in block.grid.axes[1].phases() {
                let phase = block.select_phase([rows, columns]);
                let tap_sets = [tap_sets[0] + rows.tap_set, tap_sets[1] + columns.tap_set];
                let filter_index = descriptor.filter_index(depth_tap, tap_sets);
                // SAFETY: a phase of a valid block is valid, and has the kernel size of its tap sets.
                unsafe {
                    match rows.axis.kernel().min(columns.axis.kernel()) {
                        0 => store_empty_sums(descriptor.filter.backend, &phase),
                        _ => kernel.run_block(problem, filter_index, &phase, workspace.reborrow()),
                    }
                }
            }
        }
    }
}

/// Applies the epilogue of `block` to sums of no taps.
///
/// # Safety
/// The outputs of `block` are valid. Its input is not read.
unsafe fn store_empty_sums(backend: Backend, block: &Block) {
    #[inline(always)]
    unsafe fn store_rows<S: Simd>(simd: S, block: &Block) {
        let (grid, channel_count) = (&block.grid, block.channels.len());
        for sample in 0..grid.batch {
            for y in 0..grid.axes[0].output() {
                for x in 0..grid.axes[1].output() {
                    for column in (0..channel_count).step_by(S::LANES) {
                        let rows = [grid.output_strides.offset(sample, [y, x])];
                        let last_lanes = S::LANES.min(channel_count - column);
                        let position = TilePosition { rows, row_count: 1, column, last_lanes };
                        // SAFETY: the position is one of the block's outputs.
                        unsafe { block.epilogue.store_tile(simd, [[simd.zero()]], &position) };
                    }
                }
            }
        }
    }
    // SAFETY: the outputs of `block` are valid, which is all that `store_rows` accesses.
    with_simd!(backend, |simd| unsafe { store_rows(simd, block) })
}
