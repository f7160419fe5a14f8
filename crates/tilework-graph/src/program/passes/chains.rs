//! Joins consecutive element-wise steps, so that they make one pass over memory.

use super::VisitedSteps;
use crate::program::{Chain, ChainStep, Kernel, Program, Step};
use tilework_ops::Operand;

/// Every chain still has one step, and no tensor is among its inputs twice.
pub(super) fn fuse_chains(program: &mut Program) {
    VisitedSteps::rewrite(program, |visited, mut step| {
        let input_count = step.inputs.len();
        (0..input_count)
            .find_map(|index| append_to_producer(visited, &mut step, index))
            .or(Some(step))
    });
    for step in &mut program.steps {
        if let Kernel::Chain(chain) = &step.kernel {
            step.inputs[0].row_len = chain.find_row_len();
        }
    }
}

/// Returns the chain that writes input `index` of `step`, followed by `step`.
fn append_to_producer(visited: &mut VisitedSteps, step: &mut Step, index: usize) -> Option<Step> {
    let Kernel::Chain(chain) = &mut step.kernel else { return None };
    let mut appended = chain.steps[0].clone();
    match (&mut appended, index) {
        (_, 0) => {}
        (ChainStep::Binary { operand, is_reversed, .. }, _) => {
            (*operand, *is_reversed) = (Operand::Input(0), !*is_reversed);
        }
        _ => return None,
    }
    // An input that the step reads twice is added twice.
    let is_added =
        |operand: &&mut Operand| matches!(**operand, Operand::Input(other) if other != index);
    let added_count = appended.operands_mut().filter(is_added).count();
    let entry = visited.find_sole_producer(step.inputs[index].tensor)?;
    let Some(Step { kernel: Kernel::Chain(producer), inputs, outputs, shape, .. }) = entry else {
        return None;
    };
    let can_join = chain.is_full(index)
        && inputs.len() + added_count <= Chain::MAX_INPUT_COUNT
        && (producer.try_reshape(chain.shape) || chain.try_reshape(producer.shape));
    if !can_join {
        return None;
    }
    for operand in appended.operands_mut() {
        match *operand {
            Operand::Input(other) if other == index => *operand = Operand::Value,
            Operand::Input(other) => {
                *operand = Operand::Input(inputs.len());
                inputs.push(step.inputs[other]);
                producer.input_shapes.push(chain.input_shapes[other]);
            }
            _ => {}
        }
    }
    producer.steps.push(appended);
    (outputs[0], *shape) = (step.outputs[0], step.shape);
    entry.take()
}
