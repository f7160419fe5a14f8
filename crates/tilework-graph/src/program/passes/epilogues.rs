//! Fuses activations and residual additions into the layer that precedes them.

use super::VisitedSteps;
use crate::program::{Access, ChainStep, FusedLayer, Kernel, Program, ResidualPosition, Step};
use crate::tensor::Tensor;
use tilework_core::Activation;
use tilework_ops::{Binary, Operand};

/// Every chain still has one step.
pub(super) fn fuse_epilogues(program: &mut Program) {
    let constants: Vec<_> =
        (0..program.tensors.len()).map(|tensor| program.constant(tensor).cloned()).collect();
    VisitedSteps::rewrite(program, |visited, step| {
        let Kernel::Chain(chain) = &step.kernel else { return Some(step) };
        let fused = match &chain.steps[0] {
            ChainStep::Activation(activation) => fuse_activation(visited, &step, activation),
            ChainStep::Binary { function: Binary::Add, operand: Operand::Input(1), .. }
                if chain.is_full(0) && chain.is_full(1) =>
            {
                // The later layer's output is the one that is still in cache.
                let later = usize::from(step.inputs[1].tensor > step.inputs[0].tensor);
                fuse_residual(visited, &step, later)
                    .or_else(|| fuse_residual(visited, &step, 1 - later))
            }
            ChainStep::Binary {
                function: Binary::Prelu,
                operand: Operand::Input(1),
                is_reversed: false,
            } => {
                let slopes = constants[step.inputs[1].tensor]
                    .as_deref()
                    .filter(|_| chain.find_row_len().is_some());
                slopes.and_then(|slopes| fuse_slopes(visited, &step, slopes))
            }
            _ => None,
        };
        // The fused step takes the position of the last of its parts, where all inputs exist.
        let Some(mut fused) = fused else { return Some(step) };
        fused.outputs[0].tensor = step.outputs[0].tensor;
        Some(fused)
    });
}

fn get_layer(step: &mut Option<Step>) -> Option<&mut FusedLayer> {
    match &mut step.as_mut()?.kernel {
        Kernel::Layer(layer) => Some(layer),
        _ => None,
    }
}

/// Returns the step that precedes `step`. It is the layer, or a permutation of the layer's output.
fn fuse_activation(
    visited: &mut VisitedSteps,
    step: &Step,
    activation: &Activation,
) -> Option<Step> {
    let input = step.inputs[0].tensor;
    let layer_output = match visited.find_sole_producer(input)?.as_ref()? {
        Step { kernel: Kernel::Permutation(..), inputs, .. } => inputs[0].tensor,
        _ => input,
    };
    let layer = get_layer(visited.find_sole_producer(layer_output)?)?;
    if layer.activation != Activation::Identity {
        return None;
    }
    layer.activation = activation.clone();
    visited.find_sole_producer(input)?.take()
}

/// Returns the layer that precedes the PReLU `step`, if `slopes` are one row of its output.
fn fuse_slopes(visited: &mut VisitedSteps, step: &Step, slopes: &Tensor) -> Option<Step> {
    let slopes = slopes.as_slice::<f32>().ok()?.to_vec();
    let layer = get_layer(visited.find_sole_producer(step.inputs[0].tensor)?)?;
    if slopes.len() != layer.layer.channel_count() || !slopes.iter().all(|slope| slope.is_finite())
    {
        return None;
    }
    fuse_activation(visited, step, &Activation::Prelu { slopes })
}

/// Returns the layer that writes input `index` of `step`, with the other input as its residual.
fn fuse_residual(visited: &mut VisitedSteps, step: &Step, index: usize) -> Option<Step> {
    let producer = visited.find_sole_producer(step.inputs[index].tensor)?;
    let layer = get_layer(producer).filter(|layer| layer.residual.is_none())?;
    layer.residual = Some(match layer.activation {
        Activation::Identity => ResidualPosition::BeforeActivation,
        _ => ResidualPosition::AfterActivation,
    });
    let row_len = Some(layer.layer.channel_count());
    let mut fused = producer.take()?;
    fused.inputs.insert(1, Access { tensor: step.inputs[1 - index].tensor, row_len });
    Some(fused)
}
