//! Running one block: stage its operands, compute it, finish its epilogue, and write it back.

use super::block::{Block, BlockLimits, BlockOperator, VolumeBlock};
use super::blocking::Blocking;
use super::footprint::AxisOutputs;
use super::operands::Operands;
use super::operation::Operation;
use super::quantized::QuantizedOperands;
use super::staging::{OutputPhase, Selection};
use crate::window::map_axes;
use im2col::regions::{PixelGrid, PixelStrides};
use im2col::{Axis, Dims, PaddingMode, Phase, RawImages};
use std::ops::Range;
use tilework_core::epilogue::{DeferredEpilogue, FusedEpilogue, OutputBlock};
use tilework_core::memory::Workspace;
use tilework_core::{RawMat, ResolvedResidual};

/// The state that all blocks of a call, or of one of its phases, have in common.
///
/// It is *consistent* if `axes` match the shapes of the tensors, and the preconditions of [`run`](super::run) hold.
#[derive(Clone, Copy)]
pub(super) struct ExecutionContext<'a> {
    operation: &'a Operation<'a>,
    operator: &'a dyn BlockOperator,
    blocking: &'a Blocking,
    pub limits: BlockLimits,
    axes: [Axis; 3],
    tap_sets: [usize; 3],
    input: RawImages,
    output: RawImages,
    residual: Option<ResolvedResidual<RawImages>>,
    /// If set, its tensors replace the other three. They are those of the whole call.
    quantized: Option<&'a QuantizedOperands<'a>>,
    /// The outputs of the whole call that this context's outputs are.
    phase: Option<OutputPhase>,
}

impl<'a> ExecutionContext<'a> {
    #[inline]
    pub fn new(
        operation: &'a Operation<'a>,
        operands: &Operands<'a>,
        operator: &'a dyn BlockOperator,
        blocking: &'a Blocking,
        limits: BlockLimits,
    ) -> Self {
        let (input, output, residual) =
            (*operands.input(), *operands.output(), operands.residual().copied());
        Self {
            operation,
            operator,
            blocking,
            limits,
            axes: operation.axes,
            tap_sets: [0; 3],
            input,
            output,
            residual,
            quantized: operands.quantized(),
            phase: None,
        }
    }

    /// Computes the outputs in `ranges`, one phase at a time.
    ///
    /// # Safety
    /// As for [`Self::run_blocks`]. The output is staged.
    pub unsafe fn run_phases(&self, ranges: Dims<Range<usize>>, mut workspace: Workspace<'_>) {
        debug_assert!(self.blocking.conversions.stages_output);
        let (origin, size) = (ranges.map(|r| r.start).spatial(), ranges.map(|r| r.len()).spatial());
        let phases = |axis: usize| self.axes[axis].select(origin[axis], size[axis], 1).phases();
        let planar_phases = phases(1).flat_map(|y| phases(2).map(move |x| (y, x)));
        for phases in phases(0).flat_map(|z| planar_phases.clone().map(move |(y, x)| [z, y, x])) {
            let context = self.select_phase(origin, phases);
            let [depth, height, width] = phases.map(|phase| 0..phase.axis.output());
            let ranges = Dims { depth, height, width, ..ranges.clone() };
            // SAFETY: the phase's outputs are a subset of `ranges`, and its views match its axes.
            unsafe { context.run_blocks(ranges, workspace.reborrow()) };
        }
    }

    /// The context of the `phases` of the outputs from `origin` on.
    fn select_phase(&self, origin: [usize; 3], phases: [Phase; 3]) -> Self {
        let phase = OutputPhase {
            origin: map_axes(|axis| origin[axis] + phases[axis].first_output),
            steps: phases.map(|phase| phase.output_step),
            size: phases.map(|phase| phase.axis.output()),
        };
        let select = |tensor: RawImages| phase.select(tensor);
        Self {
            axes: phases.map(|phase| phase.axis),
            tap_sets: phases.map(|phase| phase.tap_set),
            phase: Some(phase),
            output: select(self.output),
            residual: self.residual.map(|residual| residual.map(select)),
            ..*self
        }
    }

    /// Computes the outputs in `ranges`.
    ///
    /// # Safety
    /// - The context is consistent.
    /// - `ranges` are within the output, start on a grain, and are writable by this thread alone.
    #[inline]
    pub unsafe fn run_blocks(&self, ranges: Dims<Range<usize>>, mut workspace: Workspace<'_>) {
        self.blocking.for_each_block(&self.axes, ranges, |selection, outputs| {
            // SAFETY: the selection is a subset of `ranges`.
            unsafe { self.run_block(selection, outputs, workspace.reborrow()) }
        });
    }

    /// # Safety
    /// - The context is consistent.
    /// - `selection` is a block of `self.blocking`, and is writable by this thread alone.
    pub unsafe fn run_block(
        &self,
        selection: &Selection,
        outputs: [AxisOutputs; 3],
        mut workspace: Workspace<'_>,
    ) {
        let (backend, stages_output) =
            (self.operation.backend, self.blocking.conversions.stages_output);
        // SAFETY: the context is consistent, and the selection is within the output.
        let input = unsafe { self.prepare_input(selection, outputs, &mut workspace) };
        let (output, residual) = if stages_output {
            let residual = self.residual.map(|residual| {
                // SAFETY: the residual has the output's shape. If it is the output, this thread
                // alone writes the selection.
                residual.with_copy(unsafe {
                    selection.gather(backend, &residual.tensor, PaddingMode::Zeros, &mut workspace)
                })
            });
            (selection.allocate(&mut workspace), residual)
        } else {
            let select =
                |tensor: RawImages| RawImages { start: tensor.at(selection.origin()), ..tensor };
            (select(self.output), self.residual.map(|residual| residual.map(select)))
        };

        let shape = selection.shape();
        // The number of epilogue rows between the samples, slices and rows of `output`.
        let row_strides = Dims { channels: 1, ..output.shape }.contiguous_strides(output.layout);
        let (mut fused, deferred) = self.bind_epilogue(selection, output, residual);
        fused.exceeds_l2 = !stages_output
            && output.strides.batch * size_of::<f32>() > self.operation.profile.l2_bytes / 4;
        let [depth_axis, height_axis, width_axis] = input.axes;
        let input_strides = input.strides.map(|&stride| stride as isize);
        let grid = PixelGrid {
            axes: [height_axis, width_axis],
            batch: shape.batch,
            input_strides: PixelStrides {
                sample: input_strides.batch,
                row: input_strides.height,
                column: input_strides.width,
            },
            output_strides: PixelStrides {
                sample: row_strides.batch,
                row: row_strides.height,
                column: 1,
            },
        };
        let block = VolumeBlock {
            first_slice: Block {
                grid,
                input: input.channel_zero,
                input_zero_point: input.zero_point,
                epilogue: fused,
                channels: selection.channels.clone(),
                limits: self.limits,
            },
            depth_axis,
            input_slice_stride: input_strides.depth,
            output_slice_stride: row_strides.depth,
            tap_sets: self.tap_sets,
        };
        // SAFETY: the block is valid: its input is the NHWC tensor or a staged copy of its footprint,
        // and its output and addend are the selection or staged blocks of the same shape.
        unsafe { self.operator.run_block(&block, workspace) };

        if !deferred.is_identity() {
            let (row_count, row_len) = match shape.width == output.shape.width {
                true => (1, shape.height * shape.width),
                false => (shape.height, shape.width),
            };
            for sample in 0..shape.batch {
                for slice in 0..shape.depth {
                    for row in 0..row_count {
                        let first_pixel = sample * row_strides.batch
                            + slice * row_strides.depth
                            + row * row_strides.height;
                        // SAFETY: these pixels are the block's, and the operator has written them.
                        unsafe { deferred.apply(backend, first_pixel..first_pixel + row_len) };
                    }
                }
            }
        }
        if stages_output {
            // SAFETY: `output` was allocated above, and this thread alone writes the selection.
            unsafe {
                match self.quantized {
                    Some(tensors) => tensors.scatter(selection, &output, self.phase),
                    None => selection.scatter(backend, &output, &self.output),
                }
            }
        }
    }

    /// Locates the block's input, after staging it if necessary.
    ///
    /// # Safety
    /// The context is consistent, and `selection` is within the output.
    #[inline]
    unsafe fn prepare_input(
        &self,
        selection: &Selection,
        outputs: [AxisOutputs; 3],
        workspace: &mut Workspace<'_>,
    ) -> BlockInput {
        let (operation, origin) = (self.operation, selection.origin());
        let first_outputs = origin.spatial();
        if !self.blocking.conversions.stages_input {
            // The channel stride is 1, unless the block is one plane of an NCHW tensor.
            let Dims { batch, channels, .. } = origin;
            let axes = map_axes(|i| self.axes[i].select(first_outputs[i], outputs[i].count, 1));
            return match self.quantized {
                None => BlockInput {
                    channel_zero: self
                        .input
                        .at(Dims { batch, channels, ..Dims::default() })
                        .wrapping_sub(channels),
                    zero_point: None,
                    strides: self.input.strides,
                    axes,
                },
                Some(QuantizedOperands { input, encoder, .. }) => BlockInput {
                    channel_zero: input.at(Dims { batch, ..Dims::default() }).cast(),
                    zero_point: Some(encoder.quantization.zero_level),
                    strides: input.strides,
                    axes,
                },
            };
        }
        let staged_axes = map_axes(|i| {
            let stageable = operation.stageable_positions(&self.axes[i]);
            outputs[i].stage_inputs(&self.axes[i], first_outputs[i], stageable)
        });
        let axes = staged_axes.each_ref().map(|(_, axis)| *axis);
        let footprint = Selection {
            samples: selection.samples.clone(),
            positions: staged_axes.map(|(positions, _)| positions),
            channels: operation.input_channels(selection.channels.clone()),
        };
        let mode = operation.padding_fill.unwrap_or_default();
        // SAFETY: the input has the output's samples and these channels, and no thread writes it.
        let staged = unsafe {
            match self.quantized {
                Some(tensors) => tensors.gather(&footprint, mode, workspace),
                None => footprint.gather(operation.backend, &self.input, mode, workspace),
            }
        };
        let channel_zero = staged.start.wrapping_sub(footprint.channels.start);
        BlockInput { channel_zero, zero_point: None, strides: staged.strides, axes }
    }

    /// The epilogue stages for NHWC tensors that start at the first element of `selection`.
    #[inline]
    fn bind_epilogue(
        &self,
        selection: &Selection,
        output: RawImages,
        residual: Option<ResolvedResidual<RawImages>>,
    ) -> (FusedEpilogue, DeferredEpilogue<'_>) {
        let Operation { epilogue, defers_clamp, .. } = self.operation;
        let to_matrix = |tensor: RawImages| {
            let pixel_count = tensor.shape.batch * tensor.shape.pixel_count();
            RawMat::row_major(
                tensor.start,
                pixel_count,
                selection.channels.len(),
                tensor.strides.width,
            )
        };
        let block = OutputBlock {
            output: to_matrix(output),
            residual: residual.map(|residual| residual.map(to_matrix)),
            first_row: 0,
            first_column: selection.channels.start,
        };
        let (mut fused, mut deferred) = epilogue.bind(block);
        if *defers_clamp && fused.clamp.take().is_some() {
            let residual = block.residual.filter(|residual| residual.is_post_activation);
            deferred =
                DeferredEpilogue::new(epilogue.activation, OutputBlock { residual, ..block });
        }
        (fused, deferred)
    }
}

/// The input of one block, in the caller's tensor or in the workspace.
struct BlockInput {
    /// See [`Block::input`].
    channel_zero: *const f32,
    /// See [`Block::input_zero_point`].
    zero_point: Option<u8>,
    strides: Dims<usize>,
    axes: [Axis; 3],
}
