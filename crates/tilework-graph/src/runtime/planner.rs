//! Lowers as much of a graph as the known shapes allow.
//!
//! A node is blocked if one of its parameters, such as a shape or a condition, is computed from the
//! inputs' elements. Everything that is not blocked forms a segment. Running it yields those
//! parameters, and their values select the next segment. Most graphs have one segment.

use crate::graph::{Graph, Op, Operation, Value};
use crate::lowering::{FoldLimits, Lowering, View};
use crate::program::{Executable, Storage};
use crate::tensor::Tensor;
use std::collections::HashMap;
use std::sync::Arc;
use tilework_core::Result;
use tilework_ops::TensorShape;

/// The steps between two points at which the planner needs values.
pub(super) struct Segment {
    /// Its results are the graph's outputs, or the continuation's parameters and carried tensors.
    pub executable: Executable,
    pub continuation: Option<Continuation>,
    /// An upper bound on the constants that it keeps alive.
    pub constant_bytes: usize,
}

/// What the planner needs to go on after a segment.
pub(super) struct Continuation {
    /// The values that block a node.
    pub parameters: Vec<Value>,
    /// The first index in [`Storage::Carried`] of this segment's remaining results.
    pub first_carried_index: usize,
    carried_count: usize,
    /// The values that later segments may read, with their storage.
    live_values: Vec<(Value, View, Storage)>,
}

#[derive(Clone, Copy, PartialEq)]
enum NodeState {
    Unvisited,
    Blocked,
    Lowered,
}

pub(super) struct Planner<'a> {
    graph: &'a Graph,
    input_shapes: &'a [TensorShape],
    pub lowering: Lowering,
    states: Vec<NodeState>,
    pub views: HashMap<Value, View>,
    parameters: Vec<Value>,
    carried_count: usize,
}

impl<'a> Planner<'a> {
    pub fn new(graph: &'a Graph, input_shapes: &'a [TensorShape], memory_limit: usize) -> Self {
        Self {
            graph,
            input_shapes,
            lowering: Lowering::new(memory_limit, FoldLimits::PLAN),
            states: vec![NodeState::Unvisited; graph.nodes.len()],
            views: HashMap::new(),
            parameters: Vec::new(),
            carried_count: 0,
        }
    }

    /// Continues after a segment whose parameters had these `values`.
    pub fn resume(&mut self, continuation: &Continuation, values: &[Arc<Tensor>]) -> Result<()> {
        let mut tensors = HashMap::new();
        for (value, view, storage) in &continuation.live_values {
            let program = &mut self.lowering.program;
            let declare = || program.push_tensor(view.data_type, view.len(), storage.clone());
            let tensor = *tensors.entry(view.tensor).or_insert_with(declare);
            self.views.insert(*value, view.with_tensor(tensor));
        }
        for (&value, tensor) in continuation.parameters.iter().zip(values) {
            self.views.insert(value, self.lowering.declare_constant(Arc::clone(tensor))?);
        }
        self.views.keys().for_each(|value| self.states[value.node] = NodeState::Lowered);
        self.carried_count = continuation.carried_count;
        Ok(())
    }

    /// Lowers every node that the outputs need and that is not blocked. Returns whether none is.
    pub fn lower_graph(&mut self) -> Result<bool> {
        // Nodes wait here for their inputs. A chain of nodes is too long for recursion.
        let mut stack: Vec<usize> =
            self.graph.output_values.iter().rev().map(|value| value.node).collect();
        while let Some(&index) = stack.last() {
            let stack_len = stack.len();
            if self.states[index] == NodeState::Unvisited {
                let inputs = self.list_needed_inputs(index)?;
                let is_unvisited = |node: &usize| self.states[*node] == NodeState::Unvisited;
                stack.extend(
                    inputs.iter().rev().flatten().map(|value| value.node).filter(is_unvisited),
                );
                if stack.len() > stack_len {
                    continue;
                }
                self.states[index] = self.visit_node(index, &inputs)?;
            }
            stack.pop();
        }
        Ok(self.parameters.is_empty())
    }

    /// Of an [`Op::If`], only the condition and, once that is known, the selected input.
    fn list_needed_inputs(&mut self, index: usize) -> Result<Vec<Option<Value>>> {
        let node = &self.graph.nodes[index];
        let (Some(Op::If), Some(condition)) = (node.op(), node.input(0)) else {
            return Ok(node.inputs.clone());
        };
        let Some(view) = self.find_constant_view(condition) else {
            return Ok(vec![Some(condition)]);
        };
        let is_true = self
            .lowering
            .read_scalar("condition", view)
            .map_err(|error| node.describe_error(error))?;
        Ok(vec![Some(condition), node.input(if is_true { 1 } else { 2 })])
    }

    fn find_constant_view(&self, value: Value) -> Option<View> {
        self.views.get(&value).copied().filter(|view| self.lowering.find_constant(view).is_some())
    }

    fn visit_node(&mut self, index: usize, inputs: &[Option<Value>]) -> Result<NodeState> {
        let node = &self.graph.nodes[index];
        let mut is_blocked = false;
        for (position, &value) in inputs.iter().enumerate() {
            let Some(value) = value else { continue };
            if self.states[value.node] == NodeState::Blocked {
                is_blocked = true;
            } else if node.is_parameter(position) && self.find_constant_view(value).is_none() {
                self.parameters.push(value);
                is_blocked = true;
            }
        }
        if is_blocked {
            return Ok(NodeState::Blocked);
        }
        let inputs: Vec<_> =
            inputs.iter().map(|input| input.map(|value| self.views[&value])).collect();
        let outputs = match node.operation {
            Operation::Input(input) => {
                let (data_type, shape) = (node.output_types[0], &self.input_shapes[input]);
                vec![self.lowering.declare(data_type, shape, Storage::Input(input))?]
            }
            Operation::Op(Op::If) => inputs[1].into_iter().collect(),
            _ => self.lowering.lower_node(node, &inputs)?,
        };
        self.views.extend(
            outputs
                .into_iter()
                .enumerate()
                .map(|(output, view)| (Value { node: index, output }, view)),
        );
        Ok(NodeState::Lowered)
    }

    /// Compiles what [`Self::lower_graph`] lowered.
    pub fn compile(mut self) -> Result<Segment> {
        self.parameters.sort_unstable_by_key(|value| (value.node, value.output));
        self.parameters.dedup();
        let is_complete = self.parameters.is_empty();
        for value in if is_complete { &self.graph.output_values } else { &self.parameters } {
            let view = self.lowering.make_row_major(self.views[value])?;
            self.lowering.program.results.push((view.tensor, view.shape));
        }
        let continuation = if is_complete { None } else { Some(self.carry_live_values()?) };
        let folded_bytes =
            FoldLimits::PLAN.remaining_bytes - self.lowering.fold_limits.remaining_bytes;
        let constant_bytes = folded_bytes + self.lowering.packed_bytes;
        Ok(Segment { executable: self.lowering.program.compile()?, continuation, constant_bytes })
    }

    /// Makes a result of each arena tensor that a later segment may read.
    fn carry_live_values(&mut self) -> Result<Continuation> {
        let first_carried_index = self.carried_count;
        let (mut carried_indices, mut live_values) = (HashMap::new(), Vec::new());
        for value in self.list_live_values()? {
            let (view, program) = (self.views[&value], &mut self.lowering.program);
            let storage = match &program.tensors[view.tensor].storage {
                Storage::Arena => {
                    Storage::Carried(*carried_indices.entry(view.tensor).or_insert_with(|| {
                        program.results.push((view.tensor, view.memory_shape()));
                        self.carried_count += 1;
                        self.carried_count - 1
                    }))
                }
                storage => storage.clone(),
            };
            live_values.push((value, view, storage));
        }
        let parameters = std::mem::take(&mut self.parameters);
        Ok(Continuation {
            parameters,
            first_carried_index,
            carried_count: self.carried_count,
            live_values,
        })
    }

    /// The lowered values that are outputs, or that a node which may still be lowered reads.
    fn list_live_values(&mut self) -> Result<Vec<Value>> {
        let (mut live_values, mut pending) = (Vec::new(), self.graph.output_values.clone());
        let mut is_seen = vec![false; self.graph.nodes.len()];
        while let Some(value) = pending.pop() {
            if self.states[value.node] == NodeState::Lowered {
                live_values.push(value);
            } else if !std::mem::replace(&mut is_seen[value.node], true) {
                let inputs = self.list_needed_inputs(value.node)?;
                // Both branches are live until the condition is known.
                let inputs =
                    if inputs.len() == 1 { &self.graph.nodes[value.node].inputs } else { &inputs };
                pending.extend(inputs.iter().flatten());
            }
        }
        live_values.sort_unstable_by_key(|value| (value.node, value.output));
        live_values.dedup();
        Ok(live_values)
    }
}
