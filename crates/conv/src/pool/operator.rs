//! Pooling on the blocking driver.

use super::kernel::{PoolArgs, Strides};
use super::large_window;
use super::reduction::{CHANNEL_GRAIN, Reduction, Strategy, uniform_runs};
use crate::driver::{
    self, Block, BlockLimits, BlockOperator, CostModel, Operands, Operation, VolumeBlock,
};
use im2col::{Axis, Layout, Phase, Run, Volumes, VolumesMut};
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_core::{CpuProfile, Result};
use tilework_simd::Backend;

/// The cost of each vector load or store that an output element takes part in.
const CYCLES_PER_ELEMENT_ACCESS: f64 = 0.2;
/// The size of the reduced rows of a band, which stay in L1 between the two separable passes.
const SEPARABLE_BAND_ELEMENTS: usize = 2048;
/// The size of one input row for each output row of a band, which stay in cache while the kernel
/// visits each run of columns.
const BAND_ELEMENTS: usize = 16_384;

/// Pools `input` into `output`.
///
/// # Safety
/// `axes` are those of the two shapes, which have the same batch size and channel count.
pub(super) unsafe fn run(
    backend: Backend,
    reduction: Reduction,
    axes: [Axis; 3],
    input: Volumes<'_>,
    mut output: VolumesMut<'_>,
) -> Result<()> {
    /// The number of vectors in an output row that amortises its partial last vector.
    const MIN_VECTORS_PER_ROW: usize = 3;
    let [_, height_axis, width_axis] = axes;
    // Vectors along the rows of each plane save transposing an NCHW tensor.
    let prefers_planes = input.layout() == Layout::Nchw
        && width_axis.stride() <= 2
        && width_axis.output()
            >= MIN_VECTORS_PER_ROW * backend.lanes().min(input.raw().shape.channels);
    let (strategy, access_count) =
        Strategy::select([height_axis, width_axis], prefers_planes && reduction == Reduction::Max);
    let operands = if prefers_planes
        && strategy != Strategy::Streaming
        && let (Some(input), Some(output)) = (input.planes(), output.reborrow().planes())
    {
        Operands::new(input, output)
    } else {
        Operands::new(input, output)
    };
    // SAFETY: splitting both tensors into planes keeps their sizes, and keeps their batch sizes and
    // channel counts equal.
    unsafe { run_strategy(backend, reduction, (strategy, access_count), axes, operands) }
}

/// As [`run`], with a result of [`Strategy::select`].
///
/// # Safety
/// `axes` are those of the shapes of `operands`, which have the same batch size and channel count.
pub(super) unsafe fn run_strategy(
    backend: Backend,
    reduction: Reduction,
    (strategy, access_count): (Strategy, f64),
    axes: [Axis; 3],
    operands: Operands<'_>,
) -> Result<()> {
    let (profile, input, [depth_axis, _, width_axis]) =
        (CpuProfile::current(), operands.input(), axes);
    let access_count = access_count * depth_axis.kernel().min(depth_axis.input()) as f64;
    // A block's input stays in L2 while overlapping windows reread it.
    let l2_pixels = profile.l2_bytes / 4 / size_of::<f32>() / input.shape.channels.max(1);
    let cost = CostModel {
        max_block_pixels: l2_pixels.max(width_axis.kernel()),
        is_channelwise: true,
        ..CostModel::new(access_count * CYCLES_PER_ELEMENT_ACCESS, CHANNEL_GRAIN)
    };
    let prefetches =
        input.shape.batch * input.strides.batch * size_of::<f32>() > profile.l3_bytes / 2;
    let merged_taps = match strategy {
        Strategy::Streaming => large_window::count_merged_taps(input, &width_axis),
        _ => 1,
    };
    let operator =
        PoolOperator { backend, reduction, strategy, merged_taps, width_axis, prefetches, cost };
    // SAFETY: the axes match the operands, whose channel counts are equal, and there is no bias.
    unsafe { driver::run(&Operation::new(backend, profile, axes), operands, &operator) }
}

struct PoolOperator {
    backend: Backend,
    reduction: Reduction,
    strategy: Strategy,
    /// See [`large_window::count_merged_taps`].
    merged_taps: usize,
    width_axis: Axis,
    prefetches: bool,
    cost: CostModel,
}

/// One depth tap's part in the reduction of a window.
#[derive(Clone, Copy)]
struct DepthStep {
    is_first: bool,
    /// For the last tap, the number of depth taps in the divisor.
    divisor_taps: Option<usize>,
}

impl BlockOperator for PoolOperator {
    fn cost_model(&self) -> CostModel {
        self.cost
    }

    fn workspace_size(&self, limits: &BlockLimits) -> WorkspaceSize {
        match self.strategy {
            Strategy::InRegisters => WorkspaceSize::ZERO,
            Strategy::Streaming => {
                large_window::workspace_size(limits.channel_count * self.merged_taps)
            }
            Strategy::Separable => {
                let footprint_len = self.width_axis.select(0, limits.size[1], 1).footprint().len();
                let row_len = footprint_len.min(2 * self.width_axis.input());
                let row_elements = row_len.saturating_mul(limits.channel_count);
                WorkspaceSize::of::<f32>(row_elements.max(SEPARABLE_BAND_ELEMENTS))
            }
        }
    }

    unsafe fn run_block(&self, block: &VolumeBlock, mut workspace: Workspace<'_>) {
        if block.depth_axis == Axis::UNIT {
            let step = DepthStep { is_first: true, divisor_taps: Some(1) };
            // SAFETY: with one slice and one depth tap, the first slice is the valid block.
            return unsafe { self.pool_slices(&block.first_slice, step, workspace) };
        }
        let phase = Phase { axis: block.depth_axis, first_output: 0, output_step: 1, tap_set: 0 };
        for run in uniform_runs(&phase.axis) {
            let divisor_taps = self.reduction.count_divisor_taps(&phase.axis, &run);
            // Windows without a valid depth tap take one step with no taps.
            for tap in run.taps.start..run.taps.end.max(run.taps.start + 1) {
                let step = DepthStep {
                    is_first: tap == run.taps.start,
                    divisor_taps: (tap + 1 >= run.taps.end).then_some(divisor_taps),
                };
                block.for_each_slice_batch(&phase, run.outputs.clone(), tap, |mut slices| {
                    if run.taps.is_empty() {
                        slices.grid.axes[0] = slices.grid.axes[0].without_input();
                    }
                    // SAFETY: the tap is valid for the run's slices, or they have no input. The
                    // first step initialises the outputs that later steps read.
                    unsafe { self.pool_slices(&slices, step, workspace.reborrow()) }
                });
            }
        }
    }
}

impl PoolOperator {
    /// # Safety
    /// `block` is valid. Its outputs are initialised, unless `step.is_first` is set.
    unsafe fn pool_slices(&self, block: &Block, step: DepthStep, mut workspace: Workspace<'_>) {
        let (grid, channel_count) = (&block.grid, block.channels.len());
        let ([height_axis, mut width_axis], is_separable) =
            (grid.axes, self.strategy == Strategy::Separable);
        let (footprint, input_width) = (width_axis.footprint(), width_axis.input() as isize);
        let first_column = footprint.start.clamp(0, input_width);
        let valid_columns = first_column..footprint.end.clamp(first_column, input_width);
        // With few channels, each window at an edge would occupy a whole vector. Padding the reduced
        // rows turns those windows into interior ones.
        let fills_padding = is_separable
            && channel_count < self.backend.lanes()
            && footprint.len() <= 2 * valid_columns.len()
            && self.reduction.allows_filled_padding(&width_axis);
        let row_columns = if fills_padding { footprint } else { valid_columns.clone() };
        let row_len = row_columns.len() * channel_count;
        let band_height = match self.strategy {
            Strategy::InRegisters => (BAND_ELEMENTS / row_len.max(1)).max(1),
            Strategy::Separable => {
                (SEPARABLE_BAND_ELEMENTS / row_len.max(1)).clamp(1, height_axis.output())
            }
            Strategy::Streaming => 1,
        };
        let reduced_rows =
            workspace.take::<f32>(if is_separable { band_height * row_len } else { 0 });
        if fills_padding {
            reduced_rows.fill(self.reduction.identity());
            width_axis = width_axis.rebase(row_columns.clone());
        }
        let reduced_rows = reduced_rows.as_mut_ptr();
        let input_stride =
            |position: [usize; 2]| grid.input_strides.offset(0, position.map(|p| p as isize));

        for sample in 0..grid.batch {
            for row_run in uniform_runs(&height_axis) {
                for y in row_run.outputs.clone().step_by(band_height) {
                    let first_row = height_axis.position(y, row_run.taps.start);
                    // One window for each input column of the band.
                    let mut columns = PoolArgs {
                        input: block.input_at(sample, [first_row, 0], block.channels.start),
                        output: reduced_rows.wrapping_add(
                            (first_column - row_columns.start) as usize * channel_count,
                        ),
                        taps: [1, row_run.taps.len()],
                        tap_strides: [0, input_stride([height_axis.dilation(), 0])],
                        line_count: band_height.min(row_run.outputs.end - y),
                        line_strides: Strides {
                            input: input_stride([height_axis.stride(), 0]),
                            output: row_len as isize,
                        },
                        window_count: valid_columns.len(),
                        window_strides: Strides {
                            input: input_stride([0, 1]),
                            output: channel_count as isize,
                        },
                        channel_count,
                        is_line_contiguous: input_stride([0, 1]) == channel_count as isize,
                        prefetches: self.prefetches,
                        accumulates: false,
                        scale: self.reduction.unit_scale(),
                    };
                    if is_separable {
                        let input =
                            columns.input.wrapping_offset(input_stride([0, first_column as usize]));
                        // SAFETY: these rows and columns are valid, and `reduced_rows` holds the band.
                        unsafe { PoolArgs { input, ..columns }.reduce(self.backend) };
                        let skipped_columns = if fills_padding { 0 } else { first_column as usize };
                        columns.input = reduced_rows.wrapping_sub(skipped_columns * channel_count);
                        (columns.taps[1], columns.is_line_contiguous) = (1, true);
                        columns.line_strides.input = row_len as isize;
                        columns.window_strides.input = channel_count as isize;
                    }
                    let band = Band { columns, sample, first_row: y, row_run: &row_run };
                    // SAFETY: `columns` has the band's inputs at every valid position of `width_axis`.
                    unsafe {
                        self.pool_band(block, &band, &width_axis, step, workspace.reborrow())
                    };
                }
            }
        }
    }

    /// Reduces the windows of `band` along the width, into the output.
    ///
    /// # Safety
    /// - As for [`Self::pool_slices`], and `band` is part of `block`.
    /// - The taps of `band.columns` are readable at every position that `width_axis` reads.
    #[inline]
    unsafe fn pool_band(
        &self,
        block: &Block,
        band: &Band<'_>,
        width_axis: &Axis,
        step: DepthStep,
        mut workspace: Workspace<'_>,
    ) {
        let Band { ref columns, sample, first_row, row_run } = *band;
        let input_stride = |count: usize| columns.window_strides.input.wrapping_mul(count as isize);
        let output_stride = |rows: usize| block.epilogue.output_stride * rows as isize;
        let row_divisor_taps = self.reduction.count_divisor_taps(&block.grid.axes[0], row_run);
        for run in uniform_runs(width_axis) {
            let plane_divisor_taps =
                row_divisor_taps * self.reduction.count_divisor_taps(width_axis, &run);
            let windows = PoolArgs {
                input: columns.input.wrapping_offset(input_stride(run.input)),
                output: block.epilogue_at(sample, [first_row, run.outputs.start]).output,
                taps: [columns.taps[1], run.taps.len()],
                tap_strides: [columns.tap_strides[1], input_stride(width_axis.dilation())],
                line_strides: Strides {
                    output: output_stride(block.grid.output_strides.row),
                    ..columns.line_strides
                },
                window_count: run.outputs.len(),
                window_strides: Strides {
                    input: input_stride(width_axis.stride()),
                    output: output_stride(block.grid.output_strides.column),
                },
                accumulates: !step.is_first,
                scale: step.divisor_taps.map_or(columns.scale, |depth_taps| {
                    self.reduction.compute_scale(depth_taps.saturating_mul(plane_divisor_taps))
                }),
                ..*columns
            };
            // SAFETY: the run's taps are valid, and its outputs are the block's.
            unsafe {
                match self.strategy {
                    Strategy::Streaming => large_window::reduce_large_windows(
                        self.backend,
                        windows,
                        self.merged_taps,
                        workspace.reborrow(),
                    ),
                    _ => windows.reduce(self.backend),
                }
            }
        }
    }
}

/// Consecutive output rows of one sample that have the same row taps.
struct Band<'a> {
    /// The band's input, as one window of `[1, row taps]` for each input column.
    columns: PoolArgs,
    sample: usize,
    first_row: usize,
    row_run: &'a Run,
}
