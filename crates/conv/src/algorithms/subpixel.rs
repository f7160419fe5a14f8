//! Sub-pixel convolution, for transposed layers with too few output channels to fill a vector.
//!
//! If the kernel size is a multiple of the stride, the outputs of each `stride[0]` × `stride[1]`
//! *cell* read the same inputs. One direct convolution computes them as its output channels, and
//! depth-to-space then moves them to their pixels.

use super::blocked::BlockKernel;
use super::direct;
use super::interface::{ConvProblem, FamilyWeights};
use crate::algorithm::Algorithm;
use crate::driver::{Block, BlockLimits, CostModel};
use crate::filter::{ConvDescriptor, FilterShape, PackedFilter, WeightSource};
use gemm_pack::kernel::RhsFormat;
use im2col::Axis;
use im2col::regions::{PixelGrid, PixelStrides};
use tilework_core::Result;
use tilework_core::epilogue::{FusedEpilogue, TilePosition};
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_simd::{MAX_LANES, Simd, with_simd};

/// One filter for each depth tap. Its output channel `phase · outputs + output` is `output` of the
/// cell's pixel `phase`, in row-major order.
#[derive(Debug)]
pub(super) struct Subpixel {
    filters: Vec<PackedFilter>,
}

/// The shape of the filter that computes all phases.
fn cell_filter_shape(descriptor: &ConvDescriptor) -> FilterShape {
    let outputs = descriptor.filter.outputs * descriptor.phase_filter_count();
    FilterShape { outputs, ..descriptor.filter }
}

impl FamilyWeights for Subpixel {
    fn reads_integers() -> bool {
        true
    }

    fn is_dominant() -> bool {
        true
    }

    fn is_applicable(descriptor: &ConvDescriptor, _: Algorithm) -> bool {
        let (phase, lanes) = (&descriptor.filter, descriptor.filter.backend.lanes());
        let axes = descriptor.window.axes.map(|axis| *axis.settings());
        // Any other kernel size would need zero weights, which would propagate NaN to other windows.
        let has_whole_cells = axes[1..].iter().all(|axis| axis.kernel.is_multiple_of(axis.stride));
        let is_possible = descriptor.phase_filter_count() > 1
            && phase.group_count == 1
            && has_whole_cells
            && axes.iter().all(|axis| axis.dilation == 1);
        if !is_possible || 2 * phase.outputs > lanes {
            return false;
        }
        // Dot products for separate phases fill their vectors, so panels must be three quarters full,
        // and with more outputs to amortise each load, completely full.
        let cell = cell_filter_shape(descriptor);
        if 4 * phase.outputs > lanes {
            return cell.outputs.is_multiple_of(lanes);
        }
        4 * cell.outputs >= 3 * cell.outputs.next_multiple_of(lanes)
            || [phase.select_format(), cell.select_format()]
                != [RhsFormat::Columns, RhsFormat::Panels]
    }

    fn pack_weights(source: &WeightSource<'_>) -> Result<Self> {
        let descriptor = source.descriptor;
        let (phase_count, outputs) = (descriptor.phase_filter_count(), descriptor.filter.outputs);
        let filters = source.pack_each(descriptor.depth_tap_count(), |depth_tap| {
            let phases = source.pack_each(phase_count, |phase| {
                source.view_filter(depth_tap * phase_count + phase)
            })?;
            PackedFilter::new(
                cell_filter_shape(descriptor),
                descriptor.panel_format,
                |group, channel, input, tap| {
                    phases[channel / outputs].get(group, channel % outputs, input, tap)
                },
            )
        });
        Ok(Self { filters: filters? })
    }

    fn packed_bytes(&self) -> usize {
        self.filters.iter().map(|filter| filter.matrices.bytes()).sum()
    }
}

impl Subpixel {
    /// The limits of the convolution over cells. A block may start and end within a cell.
    fn cell_limits(&self, limits: &BlockLimits) -> BlockLimits {
        BlockLimits {
            size: limits.size.map(|len| len + 1),
            channel_count: self.filters[0].shape.outputs,
            ..*limits
        }
    }
}

impl BlockKernel for Subpixel {
    const MERGES_PHASES: bool = true;

    fn cost_model(&self, problem: &ConvProblem<'_>, axes: &[Axis; 2]) -> CostModel {
        /// The cost of depth-to-space for each vector of a cell's row.
        const SCATTER_CYCLES_PER_VECTOR: f64 = 14.0;
        let (shape, stride) = (&problem.descriptor.filter, problem.axes[2].stride());
        let vectors_per_pixel =
            (stride * shape.outputs).div_ceil(shape.backend.lanes()) as f64 / stride as f64;
        let cells = direct::cost_model(problem, &self.filters[0], axes);
        // The layer has fewer channels than the grain, so every block has all of them.
        CostModel {
            cycles_per_pixel: cells.cycles_per_pixel
                / problem.descriptor.phase_filter_count() as f64
                + vectors_per_pixel * SCATTER_CYCLES_PER_VECTOR,
            has_bounded_workspace: false,
            ..cells
        }
    }

    fn workspace_size(&self, problem: &ConvProblem<'_>, limits: &BlockLimits) -> WorkspaceSize {
        let limits = self.cell_limits(limits);
        let row_size = WorkspaceSize::of::<f32>(
            limits.size[1].saturating_mul(limits.channel_count).saturating_add(MAX_LANES),
        );
        WorkspaceSize::of::<f32>(
            limits.pixel_count().saturating_mul(limits.channel_count).saturating_add(MAX_LANES),
        ) + row_size
            + row_size
            + direct::workspace_size(problem.profile, &self.filters[0], &limits)
    }

    unsafe fn run_block(
        &self,
        problem: &ConvProblem<'_>,
        depth_tap: usize,
        block: &Block,
        mut workspace: Workspace<'_>,
    ) {
        debug_assert_eq!(block.channels, 0..problem.descriptor.output_channels());
        let (filter, subpixel_axes) =
            (&self.filters[depth_tap], block.grid.axes.map(|axis| axis.to_subpixel()));
        let (axes, cell_len) = (subpixel_axes.map(|(axis, _)| axis), filter.shape.outputs);
        let output_strides = PixelStrides::contiguous(axes.map(|axis| axis.output()));
        // Vector loads may extend beyond the last cell.
        let sums =
            workspace.take::<f32>(block.grid.batch * output_strides.sample * cell_len + MAX_LANES);
        let cells = Block {
            grid: PixelGrid { axes, output_strides, ..block.grid },
            input: block.input,
            input_zero_point: None,
            epilogue: FusedEpilogue::new(sums.as_mut_ptr(), cell_len as isize),
            channels: 0..cell_len,
            limits: self.cell_limits(&block.limits),
        };
        // SAFETY: the cells read the block's inputs, and `sums` holds all their channels.
        unsafe { direct::convolve_block(problem.profile, filter, &cells, workspace.reborrow()) };

        let row_len = axes[1].output() * block.grid.axes[1].stride() * block.channels.len();
        let (row, row_bias) = (workspace.take(row_len + MAX_LANES), workspace.take::<f32>(row_len));
        let mut epilogue = block.epilogue;
        if !epilogue.column_bias.is_null() {
            let bias = problem.descriptor.bias.iter().cycle();
            row_bias.iter_mut().zip(bias).for_each(|(value, &bias)| *value = bias);
            epilogue.column_bias = row_bias.as_ptr();
        }
        let first_phase = subpixel_axes.map(|(_, offset)| offset);
        let scatter = DepthToSpace {
            block,
            epilogue,
            sums,
            cell_strides: output_strides,
            cell_len,
            first_phase,
        };
        // SAFETY: the block is valid, and the bias has been repeated for each pixel of a row.
        with_simd!(filter.shape.backend, |simd| unsafe { scatter.store_block(simd, row) });
    }
}

/// The sums of a block's cells, and their destination.
struct DepthToSpace<'a> {
    block: &'a Block,
    /// The block's epilogue, whose bias is repeated for each pixel of a row.
    epilogue: FusedEpilogue,
    sums: &'a [f32],
    cell_strides: PixelStrides<usize>,
    cell_len: usize,
    /// The `[row, column]` of the block's first output within its cell.
    first_phase: [usize; 2],
}

impl DepthToSpace<'_> {
    /// Gathers each row of sums in `row`, which holds a row of whole cells and one more vector, and
    /// applies the epilogue to it.
    ///
    /// # Safety
    /// The outputs of `block` are valid.
    #[inline(always)]
    unsafe fn store_block<S: Simd>(&self, simd: S, row: &mut [f32]) {
        let Self { block, epilogue, cell_len, first_phase: [first_row, first_column], .. } = *self;
        let (grid, channel_count) = (&block.grid, block.channels.len());
        let ([row_stride, stride], width) =
            (grid.axes.map(|axis| axis.stride()), grid.axes[1].output());
        let cell_row_len = stride * channel_count;
        // If pixels are adjacent in memory, a row of the image is one row of the epilogue.
        let is_contiguous = grid.output_strides.column == 1
            && epilogue.output_stride == channel_count as isize
            && (epilogue.addend.is_null() || epilogue.addend_stride == channel_count as isize);
        let (run_count, run_len) =
            if is_contiguous { (1, width * channel_count) } else { (width, channel_count) };
        for sample in 0..grid.batch {
            for y in 0..grid.axes[0].output() {
                let first_cell =
                    self.cell_strides.offset(sample, [(first_row + y) / row_stride, 0]);
                let sums = &self.sums
                    [first_cell * cell_len + (first_row + y) % row_stride * cell_row_len..];
                // The excess lanes of each vector are overwritten by the next cell.
                for cell in 0..self.cell_strides.row {
                    for offset in (0..cell_row_len).step_by(S::LANES) {
                        let vector = simd.read(&sums[cell * cell_len + offset..][..S::LANES]);
                        simd.write(&mut row[cell * cell_row_len + offset..][..S::LANES], vector);
                    }
                }
                for x in 0..run_count {
                    let (run, rows) = (
                        &row[(first_column + x) * channel_count..],
                        [grid.output_strides.offset(sample, [y, x])],
                    );
                    for column in (0..run_len).step_by(S::LANES) {
                        let position = TilePosition {
                            rows,
                            row_count: 1,
                            column,
                            last_lanes: S::LANES.min(run_len - column),
                        };
                        // SAFETY: the run is within the block's row, and so within the repeated bias.
                        unsafe {
                            epilogue.store_tile(
                                simd,
                                [[simd.read(&run[column..][..S::LANES])]],
                                &position,
                            )
                        };
                    }
                }
            }
        }
    }
}
