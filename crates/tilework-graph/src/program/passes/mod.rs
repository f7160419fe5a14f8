//! The rewrites that need shapes. Each takes time linear in the number of steps.

mod chains;
mod dead_steps;
mod epilogues;
mod in_place;
mod views;

use super::steps::{Program, Step, TensorId};

pub(super) fn rewrite_program(program: &mut Program) {
    dead_steps::remove_dead_steps(program);
    epilogues::fuse_epilogues(program);
    chains::fuse_chains(program);
    views::replace_copies_with_views(program);
    in_place::overwrite_dead_inputs(program);
}

/// The steps that a fusion pass has visited, from which it can remove a step's producer.
struct VisitedSteps {
    steps: Vec<Option<Step>>,
    producers: Vec<Option<usize>>,
    read_counts: Vec<usize>,
}

impl VisitedSteps {
    /// Calls `fuse` on each step in order, and keeps the step that it returns, if any.
    fn rewrite(program: &mut Program, mut fuse: impl FnMut(&mut Self, Step) -> Option<Step>) {
        let (producers, read_counts) = (vec![None; program.tensors.len()], program.count_reads());
        let mut visited = Self { steps: Vec::new(), producers, read_counts };
        for step in std::mem::take(&mut program.steps) {
            if let Some(step) = fuse(&mut visited, step) {
                visited.producers[step.outputs[0].tensor] = Some(visited.steps.len());
                visited.steps.push(Some(step));
            }
        }
        program.steps = visited.steps.into_iter().flatten().collect();
    }

    /// The entry of the step that writes `tensor`, if only one input reads that tensor.
    fn find_sole_producer(&mut self, tensor: TensorId) -> Option<&mut Option<Step>> {
        let index = self.producers[tensor].filter(|_| self.read_counts[tensor] == 1)?;
        Some(&mut self.steps[index])
    }
}
