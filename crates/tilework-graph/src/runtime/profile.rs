//! The measurements of one call.

use super::call::Observer;
use crate::program::Executable;
use std::time::Instant;
use tilework_core::Error;

/// What [`Model::profile`](crate::Model::profile) measures.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Profile {
    /// The steps, in the order that they ran. A step that ran once for each sub-batch is listed once.
    pub steps: Vec<StepProfile>,
    /// The size of the activation arena that the call needs.
    pub arena_bytes: usize,
}

/// One node after fusion.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepProfile {
    /// The name of its first node.
    pub name: String,
    /// What it computes, such as `Conv + Add + Relu`.
    pub kernel: String,
    /// A convolution's algorithm.
    pub algorithm: Option<String>,
    /// The shape of its first output, with the axes in memory order.
    pub shape: Vec<usize>,
    /// The floating-point operations of a layer, counting a convolution as direct. Otherwise 0.
    pub operations: u64,
    /// Its duration.
    pub seconds: f64,
}

impl StepProfile {
    /// `error` with this step's name.
    pub(crate) fn describe_error(&self, error: Error) -> Error {
        error.context(format_args!("node `{}`", self.name))
    }
}

/// The current time, if the target has a clock.
fn read_clock() -> Option<Instant> {
    cfg!(not(all(target_family = "wasm", target_os = "unknown"))).then(Instant::now)
}

/// Collects a [`Profile`] during a call.
pub(super) struct Profiler {
    profile: Profile,
    /// The index of the step to add the next time to, if it exists.
    next_index: usize,
    step_start: Option<Instant>,
}

impl Profiler {
    pub fn new() -> Self {
        Self { profile: Profile::default(), next_index: 0, step_start: read_clock() }
    }

    pub fn into_profile(self) -> Profile {
        self.profile
    }
}

impl Observer for Profiler {
    fn start_segment(&mut self, executable: &Executable, is_repeated: bool) {
        self.profile.arena_bytes = self.profile.arena_bytes.max(executable.arena_bytes);
        self.next_index = if is_repeated { 0 } else { self.profile.steps.len() };
        self.step_start = read_clock();
    }

    fn end_step(&mut self, step: &StepProfile) {
        let seconds = self.step_start.map_or(0.0, |start| start.elapsed().as_secs_f64());
        let steps = &mut self.profile.steps;
        // The steps of a smaller last sub-batch may differ slightly.
        let is_same = |other: &StepProfile| other.name == step.name && other.kernel == step.kernel;
        match steps[self.next_index..].iter().position(is_same) {
            Some(offset) => {
                let total = &mut steps[self.next_index + offset];
                total.seconds += seconds;
                total.operations = total.operations.saturating_add(step.operations);
                self.next_index += offset + 1;
            }
            None => {
                steps.insert(self.next_index, StepProfile { seconds, ..step.clone() });
                self.next_index += 1;
            }
        }
        self.step_start = read_clock();
    }
}
