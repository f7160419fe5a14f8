//! Lets a step overwrite an input that no later step reads, which halves its cache footprint.

use crate::program::{Kernel, Program, ResidualPosition, Step, Storage};

pub(super) fn overwrite_dead_inputs(program: &mut Program) {
    let tensor_count = program.tensors.len();
    let is_whole: Vec<_> =
        program.tensors.iter().map(|tensor| matches!(tensor.storage, Storage::Arena)).collect();
    // A tensor that has views or is a result is never overwritten.
    let mut last_reads = vec![0; tensor_count];
    for (index, step) in program.steps.iter().enumerate() {
        step.inputs.iter().for_each(|input| last_reads[input.tensor] = index);
    }
    let parents = (0..tensor_count).filter_map(|tensor| program.parent(tensor));
    let results = program.results.iter().map(|result| result.0);
    parents.chain(results).for_each(|tensor| last_reads[tensor] = usize::MAX);

    for (index, step) in program.steps.iter_mut().enumerate() {
        let Some(input_index) = find_overwritable_input(step) else { continue };
        let (input, output) = (step.inputs[input_index].tensor, step.outputs[0].tensor);
        let is_read_once = step.inputs.iter().filter(|other| other.tensor == input).count() == 1;
        if !(is_whole[input] && is_whole[output] && last_reads[input] == index && is_read_once) {
            continue;
        }
        program.tensors[output].storage = Storage::View { parent: input, offset: 0, rows: None };
        step.inputs.remove(input_index);
        match &mut step.kernel {
            Kernel::Chain(chain) => chain.is_in_place = true,
            Kernel::Layer(layer) => layer.is_in_place = true,
            _ => unreachable!("only chains and layers have an overwritable input"),
        }
    }
}

fn find_overwritable_input(step: &Step) -> Option<usize> {
    match &step.kernel {
        Kernel::Chain(chain) => chain.is_full(0).then_some(0),
        // A residual after the activation would have to be copied first.
        Kernel::Layer(layer) => {
            (layer.residual == Some(ResidualPosition::BeforeActivation)).then_some(1)
        }
        _ => None,
    }
}
