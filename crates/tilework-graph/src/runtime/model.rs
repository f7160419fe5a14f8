//! The public model.

use super::cache::PlanCache;
use super::call::{Call, Observer, Workspace};
use super::profile::{Profile, Profiler};
use crate::graph::{Graph, InputInfo, Operation, OutputInfo};
use crate::tensor::{Tensor, TensorView};
use std::fmt;
use std::sync::{Mutex, PoisonError};
use tilework_core::{Error, Result};

/// A graph with its weights packed. Any number of threads may call it at once.
///
/// The first call with each set of input shapes plans the graph for them. The model keeps the 128
/// most recently used plans, up to 128 MiB, and one arena for each call that has run concurrently.
/// Work runs on the caller's rayon pool.
pub struct Model {
    pub(super) graph: Graph,
    pub(super) memory_limit: usize,
    pub(super) plans: PlanCache,
    workspaces: Mutex<Vec<Workspace>>,
}

impl Model {
    pub(crate) fn new(graph: Graph, memory_limit: usize) -> Self {
        Self { graph, memory_limit, plans: PlanCache::default(), workspaces: Mutex::default() }
    }

    /// The inputs, in the order that a call takes them.
    pub fn inputs(&self) -> &[InputInfo] {
        &self.graph.inputs
    }

    /// The outputs, in the order that a call returns them.
    pub fn outputs(&self) -> &[OutputInfo] {
        &self.graph.outputs
    }

    /// Runs the model, and allocates its outputs.
    pub fn forward(&self, inputs: &[TensorView<'_>]) -> Result<Vec<Tensor>> {
        let mut outputs = Vec::new();
        self.forward_into(inputs, &mut outputs).map(|()| outputs)
    }

    /// As [`forward`](Self::forward), replacing `outputs` and reusing their memory. A call with the
    /// shapes of the previous one allocates nothing. An error leaves `outputs` unmodified.
    pub fn forward_into(&self, inputs: &[TensorView<'_>], outputs: &mut Vec<Tensor>) -> Result<()> {
        self.run(inputs, outputs, &mut ())
    }

    /// Runs the model once, and times each step. On `wasm32-unknown-unknown`, which has no clock, the
    /// times are 0.
    pub fn profile(&self, inputs: &[TensorView<'_>]) -> Result<Profile> {
        let mut profiler = Profiler::new();
        self.run(inputs, &mut Vec::new(), &mut profiler).map(|()| profiler.into_profile())
    }

    /// Whether axis 0 of all inputs and outputs is a batch whose samples can run separately. It is
    /// `false` wherever that cannot be proved, as for recurrent layers and data-dependent shapes.
    pub fn has_independent_samples(&self, inputs: &[TensorView<'_>]) -> Result<bool> {
        let call = self.start_call(inputs)?;
        let compare = |batch: usize| call.compare_batch_sizes([batch.max(2), 1], |_| Some(()));
        Ok(call.find_batch_size().and_then(compare).is_some())
    }

    /// The current size of the layers' packed weights, in bytes.
    pub fn packed_bytes(&self) -> usize {
        let sizes = self.graph.nodes.iter().map(|node| match &node.operation {
            Operation::Layer(layer) => layer.packed_bytes(),
            _ => 0,
        });
        sizes.sum()
    }

    fn start_call<'a>(&'a self, inputs: &'a [TensorView<'a>]) -> Result<Call<'a>> {
        if inputs.len() != self.inputs().len() {
            let names: Vec<_> =
                self.inputs().iter().map(|input| format!("`{}`", input.name)).collect();
            let expected = format_args!("{} ({})", names.len(), names.join(", "));
            return Err(Error::invalid("inputs", expected, inputs.len()));
        }
        self.inputs().iter().zip(inputs).try_for_each(|(info, input)| info.check(input))?;
        Ok(Call { model: self, inputs })
    }

    fn run(
        &self,
        inputs: &[TensorView<'_>],
        outputs: &mut Vec<Tensor>,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let call = self.start_call(inputs)?;
        let lock_workspaces = || self.workspaces.lock().unwrap_or_else(PoisonError::into_inner);
        let mut workspace = lock_workspaces().pop().unwrap_or_default();
        let result = call.run(&mut workspace, outputs, observer);
        lock_workspaces().push(workspace);
        result
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}
