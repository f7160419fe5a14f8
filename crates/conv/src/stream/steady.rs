//! The step that repeats while one sequence arrives a frame at a time. It is planned once, because the
//! driver's planning would take longer than its arithmetic.

use super::timeline::Step;
use crate::algorithms::{ConvProblem, FrameKernel, Lookahead};
use crate::driver::{Block, BlockLimits, Operands};
use crate::filter::ConvDescriptor;
use im2col::regions::{PixelGrid, PixelStrides};
use im2col::{Axis, Layout, RawImages};
use tilework_core::epilogue::OutputBlock;
use tilework_core::memory::try_reserve;
use tilework_core::parallel::estimate_thread_count;
use tilework_core::{CpuProfile, RawMat, Result};

/// The plan of a [steady step](super::timeline::Timeline::describe_steady_step).
#[derive(Clone, Debug)]
pub(super) struct SteadyStep {
    step: Step,
    /// One for a forward layer, and one for each phase of a transposed one.
    outputs: Vec<OutputPlan>,
    /// The time to load all weights from L2.
    load_cycles: f64,
}

/// One output of a [`SteadyStep`].
#[derive(Clone, Debug)]
struct OutputPlan {
    filter_index: usize,
    /// The first frame of its window, which ends with the newest frame.
    first_frame: usize,
    axis: Axis,
    lookahead: Lookahead,
}

impl SteadyStep {
    /// `problem` has the geometry of `step`. There is no plan unless `kernel` supports every output.
    pub fn plan(
        kernel: &dyn FrameKernel,
        problem: &ConvProblem<'_>,
        step: Step,
    ) -> Result<Option<Self>> {
        let (descriptor, mut outputs) = (problem.descriptor, Vec::new());
        let channel_count = descriptor.output_channels();
        if step.output_count > descriptor.filter_count() {
            return Ok(None);
        }
        try_reserve("stream", &mut outputs, step.output_count)?;
        for phase in problem.axes[2].phases() {
            let (window, filter_index) =
                (phase.axis.footprint(), descriptor.filter_index(0, [0, phase.tap_set]));
            let ends_at_newest_frame = phase.axis.kernel() > 0
                && window.start >= 0
                && window.end == step.frame_count as isize;
            let axis = phase.axis.over_part(window.len(), 1, 0);
            let Some(schedule) = ends_at_newest_frame
                .then(|| kernel.plan_frame(problem, filter_index, &axis))
                .flatten()
            else {
                return Ok(None);
            };
            let lookahead = Lookahead::new(schedule, channel_count)?;
            outputs.push(OutputPlan {
                filter_index,
                first_frame: window.start as usize,
                axis,
                lookahead,
            });
        }
        let weight_count = step.output_count * channel_count * descriptor.filter.reduction_len();
        let load_cycles =
            (weight_count * size_of::<f32>()) as f64 / problem.profile.l2_bytes_per_cycle;
        Ok(Some(Self { step, outputs, load_cycles }))
    }

    /// Whether this is `step`, and needs neither the driver's staging nor its threads.
    #[inline]
    pub fn accepts(&self, profile: &CpuProfile, step: Step, operands: &Operands<'_>) -> bool {
        // One pixel is contiguous in both layouts.
        let has_contiguous_pixels =
            |tensor: &RawImages| step.output_count == 1 || tensor.layout == Layout::Nhwc;
        step == self.step
            && has_contiguous_pixels(operands.output())
            && operands.residual().is_none_or(|residual| {
                has_contiguous_pixels(&residual.tensor) && !residual.is_overwritten()
            })
            && estimate_thread_count(profile, self.load_cycles) == 1
    }

    /// Discards the outputs that were started early. It must follow any other step that has outputs.
    #[inline]
    pub fn clear_lookahead(&mut self) {
        self.outputs.iter_mut().for_each(|output| output.lookahead.clear());
    }

    /// # Safety
    /// - The step was planned for `kernel` and `descriptor`, and [accepts](Self::accepts) `operands`,
    ///   whose output has one sample, the step's outputs and the layer's channels.
    /// - The step's frames are contiguous and readable at `frames`.
    #[inline]
    pub unsafe fn run(
        &mut self,
        kernel: &dyn FrameKernel,
        profile: &CpuProfile,
        descriptor: &ConvDescriptor,
        frames: *const f32,
        operands: &Operands<'_>,
    ) {
        let (frame_len, channel_count) =
            (descriptor.input_channels(), descriptor.output_channels());
        let row_count = self.outputs.len();
        let to_rows = |tensor: &RawImages| {
            RawMat::row_major(tensor.start, row_count, channel_count, tensor.strides.width)
        };
        let (fused, deferred) = descriptor.epilogue().bind(OutputBlock {
            output: to_rows(operands.output()),
            residual: operands.residual().map(|residual| residual.map(|tensor| to_rows(&tensor))),
            first_row: 0,
            first_column: 0,
        });
        for (row, output) in self.outputs.iter_mut().enumerate() {
            let block = Block {
                grid: PixelGrid {
                    axes: [Axis::UNIT, output.axis],
                    batch: 1,
                    input_strides: PixelStrides { sample: 0, row: 0, column: frame_len as isize },
                    output_strides: PixelStrides::contiguous([1, 1]),
                },
                input: frames.wrapping_add(output.first_frame * frame_len),
                input_zero_point: None,
                epilogue: fused.skip_rows(row),
                channels: 0..channel_count,
                limits: BlockLimits { batch: 1, size: [1, 1], channel_count },
            };
            // SAFETY: the block is this output and its window, and other steps have cleared the lookahead.
            unsafe {
                kernel.run_frame(profile, output.filter_index, &block, &mut output.lookahead)
            };
        }
        // SAFETY: the rows have been written, and the residual has their shape.
        unsafe { deferred.apply(descriptor.filter.backend, 0..row_count) };
    }

    #[cfg(test)]
    pub fn has_started_outputs(&self) -> bool {
        self.outputs.iter().all(|output| !output.lookahead.is_clear())
    }
}
