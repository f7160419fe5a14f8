//! Nodes and their edges.

use super::interface::{InputInfo, OutputInfo};
use super::op::Op;
use super::quantized::{QuantizedProduct, Requantized};
use super::signature::is_parameter;
use crate::layers::Layer;
use crate::tensor::{DataType, Tensor};
use std::sync::Arc;
use tilework_core::Error;

/// A tensor in a graph: one output of a node. It is valid only for the builder that returned it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    pub(crate) node: usize,
    pub(crate) output: usize,
}

/// What a node computes.
#[derive(Clone, Debug)]
pub(crate) enum Operation {
    /// The graph's input with this index.
    Input(usize),
    /// A tensor for each output.
    Constants(Vec<Arc<Tensor>>),
    Op(Op),
    /// An operator whose weights are packed. The node no longer has them as inputs.
    Layer(Layer),
    /// A layer normalization over one axis, without a scale or a bias.
    Standardize {
        axis: i64,
        epsilon: f32,
    },
    /// Normalizes `groups` equal parts of each sample. A constant input 1 is the output's shape.
    StandardizeGroups {
        groups: usize,
        epsilon: f32,
    },
    /// [`Op::Attention`] whose softmax is over `axis`, which may or may not be the last.
    Attention {
        scale: f32,
        axis: i64,
    },
    QuantizedProduct(Box<QuantizedProduct>),
    Requantized(Box<Requantized>),
    /// Maps 8-bit elements. Entry `i` is the output for the input with the bits `i`.
    Lookup(Box<[u8; 256]>),
    /// A node that no output needs.
    Removed,
}

/// `x · scale + shift`. Each has a value for each output channel.
#[derive(Clone, Debug)]
pub(crate) struct Affine {
    pub scale: Vec<f32>,
    pub shift: Vec<f32>,
}

impl Affine {
    pub fn identity(channel_count: usize) -> Self {
        Self { scale: vec![1.0; channel_count], shift: vec![0.0; channel_count] }
    }

    /// This function followed by `next`, which has as many channels.
    pub fn then(&self, next: &Self) -> Self {
        let channels = 0..self.scale.len();
        Self {
            scale: channels.clone().map(|c| self.scale[c] * next.scale[c]).collect(),
            shift: channels.map(|c| self.shift[c] * next.scale[c] + next.shift[c]).collect(),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub name: Arc<str>,
    pub operation: Operation,
    /// `None` is an omitted optional input.
    pub inputs: Vec<Option<Value>>,
    pub output_types: Vec<DataType>,
    /// A function of a convolution's or a matrix product's output, to be folded into its weights.
    pub affine: Option<Box<Affine>>,
}

impl Node {
    pub fn op(&self) -> Option<&Op> {
        match &self.operation {
            Operation::Op(op) => Some(op),
            _ => None,
        }
    }

    /// As [`Self::op`], and also the operator that a node applies to the real values of 8-bit tensors.
    pub fn real_op(&self) -> Option<&Op> {
        match &self.operation {
            Operation::Requantized(settings) => Some(&settings.op),
            _ => self.op(),
        }
    }

    /// Whether planning needs the elements of input `index`, and not only its shape.
    pub fn is_parameter(&self, index: usize) -> bool {
        match self.quantized_product() {
            Some(product) => product.op != Op::MatMul && index >= QuantizedProduct::WEIGHTS,
            None => self.real_op().is_some_and(|op| is_parameter(op, index)),
        }
    }

    pub fn input(&self, index: usize) -> Option<Value> {
        self.inputs.get(index).copied().flatten()
    }

    /// Frees what the node holds, and returns its inputs.
    pub fn remove(&mut self) -> Vec<Option<Value>> {
        (self.operation, self.affine) = (Operation::Removed, None);
        std::mem::take(&mut self.inputs)
    }

    /// `error` with this node's name.
    pub fn describe_error(&self, error: Error) -> Error {
        error.context(format_args!("node `{}`", self.name))
    }
}

/// A node's inputs precede it.
#[derive(Debug, Default)]
pub(crate) struct Graph {
    pub nodes: Vec<Node>,
    pub inputs: Vec<InputInfo>,
    pub outputs: Vec<OutputInfo>,
    pub output_values: Vec<Value>,
}

impl Graph {
    /// Appends a node, and returns its index.
    pub fn push_node(
        &mut self,
        name: Arc<str>,
        operation: Operation,
        inputs: Vec<Option<Value>>,
        output_types: Vec<DataType>,
    ) -> usize {
        self.nodes.push(Node { name, operation, inputs, output_types, affine: None });
        self.nodes.len() - 1
    }

    pub fn push_constant(&mut self, tensor: Tensor) -> Value {
        let types = vec![tensor.data_type()];
        let operation = Operation::Constants(vec![Arc::new(tensor)]);
        Value { node: self.push_node(Arc::default(), operation, Vec::new(), types), output: 0 }
    }

    pub fn constant(&self, value: Value) -> Option<&Arc<Tensor>> {
        match &self.nodes[value.node].operation {
            Operation::Constants(tensors) => Some(&tensors[value.output]),
            _ => None,
        }
    }

    /// For each node, the number of graph outputs and of inputs of live nodes that read it.
    pub fn count_uses(&self) -> Vec<usize> {
        let mut use_counts = vec![0; self.nodes.len()];
        self.output_values.iter().for_each(|value| use_counts[value.node] += 1);
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if use_counts[index] > 0 {
                node.inputs.iter().flatten().for_each(|value| use_counts[value.node] += 1);
            }
        }
        use_counts
    }

    /// Frees the nodes that no output needs, and returns [`Self::count_uses`].
    pub fn remove_unused_nodes(&mut self) -> Vec<usize> {
        let use_counts = self.count_uses();
        for (node, _) in self.nodes.iter_mut().zip(&use_counts).filter(|(_, count)| **count == 0) {
            node.remove();
        }
        use_counts
    }

    /// For each node, whether it runs whichever branch each [`Op::If`] selects.
    pub fn mark_unconditional_nodes(&self) -> Vec<bool> {
        let mut is_marked = vec![false; self.nodes.len()];
        self.output_values.iter().for_each(|value| is_marked[value.node] = true);
        for (index, node) in self.nodes.iter().enumerate().rev() {
            let input_count = if node.op() == Some(&Op::If) { 1 } else { node.inputs.len() };
            if is_marked[index] {
                let inputs = node.inputs[..input_count].iter().flatten();
                inputs.for_each(|value| is_marked[value.node] = true);
            }
        }
        is_marked
    }
}
