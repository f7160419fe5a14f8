//! Removes the steps that no result needs, such as those whose output was only asked for its shape.

use crate::program::Program;

pub(super) fn remove_dead_steps(program: &mut Program) {
    let mut steps = std::mem::take(&mut program.steps);
    let get_root = |tensor| program.parent(tensor).unwrap_or(tensor);
    let mut is_needed = vec![false; program.tensors.len()];
    program.results.iter().for_each(|&(tensor, _)| is_needed[tensor] = true);
    steps.reverse();
    steps.retain(|step| {
        let is_live = step.outputs.iter().any(|output| is_needed[get_root(output.tensor)]);
        if is_live {
            step.inputs.iter().for_each(|input| is_needed[get_root(input.tensor)] = true);
        }
        is_live
    });
    steps.reverse();
    program.steps = steps;
}
