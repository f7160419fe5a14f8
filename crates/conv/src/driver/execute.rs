//! Running an operation: partitioning it over threads, and sizing its blocks and its workspace.

use super::block::BlockOperator;
use super::blocking::{Blocking, BlockingProblem};
use super::context::ExecutionContext;
use super::cost::PartitionProblem;
use super::footprint::{AxisOutputs, StripMap};
use super::operands::Operands;
use super::operation::{Conversions, Operation};
use super::staging::Selection;
use crate::window::map_axes;
use im2col::Dims;
use tilework_core::Result;
use tilework_core::memory::Scratch;
use tilework_core::parallel::estimate_thread_count;

/// Up to this many terms in all sums, planning would take longer than it saves.
const MAX_UNPLANNED_TERMS: usize = 1 << 16;

/// Runs `operator` on blocks that cover the output. It fails only before any output is written.
///
/// # Safety
/// - The axes and channel groups of `operation` are those of the shapes of `operands`.
/// - The epilogue's bias has one value for each output channel.
/// - `operator` belongs to `operation`.
pub(crate) unsafe fn run(
    operation: &Operation<'_>,
    operands: Operands<'_>,
    operator: &dyn BlockOperator,
) -> Result<()> {
    let (axes, operands) = (&operation.axes, operands.prefer_nhwc());
    let (input_shape, output_shape) = (operands.input().shape, operands.output().shape);
    debug_assert_eq!(axes.map(|axis| axis.input()), input_shape.spatial());
    debug_assert_eq!(axes.map(|axis| axis.output()), output_shape.spatial());
    debug_assert_eq!(operation.input_channels(0..output_shape.channels), 0..input_shape.channels);
    debug_assert_eq!(input_shape.batch, output_shape.batch);
    if output_shape.batch == 0 || output_shape.channels == 0 {
        return Ok(());
    }

    let conversions = Conversions::new(operation, &operands);
    let output_count = output_shape.batch * output_shape.pixel_count() * output_shape.channels;
    let is_small = output_count.saturating_mul(operation.reduction_len) <= MAX_UNPLANNED_TERMS;
    if !is_small || conversions.stages_input || conversions.stages_output {
        // SAFETY: the preconditions are the same, and the output is not empty.
        return unsafe { plan_and_run(operation, &operands, operator, conversions) };
    }
    let blocking = Blocking::single_block(output_shape, conversions);
    let context =
        ExecutionContext::new(operation, &operands, operator, &blocking, blocking.limits(axes));
    let size = output_shape.spatial();
    let selection = Selection {
        samples: 0..output_shape.batch,
        positions: map_axes(|axis| StripMap::contiguous(0, size[axis])),
        channels: 0..output_shape.channels,
    };
    let outputs = map_axes(|axis| AxisOutputs { count: size[axis], tile: 1, strip_len: None });
    let mut scratch = Scratch::acquire(operator.workspace_size(&context.limits))?;
    // SAFETY: the selection is the whole output, which `operands` borrows exclusively.
    unsafe { context.run_block(&selection, outputs, scratch.workspace()) };
    Ok(())
}

/// # Safety
/// As for [`run`]. The output is not empty, and `conversions` are those of the operands.
unsafe fn plan_and_run(
    operation: &Operation<'_>,
    operands: &Operands<'_>,
    operator: &dyn BlockOperator,
    conversions: Conversions,
) -> Result<()> {
    let &Operation { profile, axes, .. } = operation;
    let (input_shape, output_shape) = (operands.input().shape, operands.output().shape);
    let phase_steps = map_axes(|i| if axes[i].is_transposed() { axes[i].stride() } else { 1 });
    let inputs_per_pixel = (input_shape.pixel_count() * input_shape.channels) as f64
        / output_shape.pixel_count() as f64;
    let phase_cost = conversions.add_costs(
        operator.cost_model(),
        profile,
        inputs_per_pixel,
        output_shape.channels,
    );
    let cost = phase_cost.interleave_phases(phase_steps);
    let thread_count = estimate_thread_count(profile, cost.estimate_cycles(profile, output_shape));
    let output_layout = operands.output().layout;
    let problem = PartitionProblem { output_shape, output_layout, inputs_per_pixel };
    let partition = cost.partition(profile, &problem, thread_count);

    let mut problem = BlockingProblem {
        operation,
        operator,
        conversions,
        axes,
        cost,
        task_shape: Dims::from_array(partition.largest_block()),
        inputs_per_output: inputs_per_pixel / output_shape.channels as f64,
        channel_count: output_shape.channels,
        has_residual: operands.residual().is_some(),
    };
    if conversions.separates_phases {
        let size = map_axes(|i| problem.task_shape.spatial()[i].div_ceil(phase_steps[i]));
        problem.task_shape = problem.task_shape.with_spatial(size);
        problem.inputs_per_output *= phase_steps.map(|step| step as f64).iter().product::<f64>();
        (problem.axes, problem.cost) = (axes.map(|axis| axis.phase_upper_bound()), phase_cost);
    }
    let (blocking, workspace_size) = Blocking::plan(&problem);
    let context = ExecutionContext::new(
        operation,
        operands,
        operator,
        &blocking,
        blocking.limits(&problem.axes),
    );
    partition.run(workspace_size, |ranges, workspace| {
        // SAFETY: the partition's blocks are disjoint parts of the output, which `operands` borrows
        // exclusively, and the context satisfies this function's preconditions.
        unsafe {
            match conversions.separates_phases {
                true => context.run_phases(Dims::from_array(ranges), workspace),
                false => context.run_blocks(Dims::from_array(ranges), workspace),
            }
        }
    })
}
