//! The public builder.

use crate::graph::{
    Dimension, Graph, InputInfo, Op, Operation, OutputInfo, QuantizedProduct, Value,
    infer_output_types,
};
use crate::rewrites::rewrite_graph;
use crate::runtime::Model;
use crate::tensor::{DataType, Tensor};
use gemm_pack::Isa;
use std::sync::Arc;
use tilework_core::{Error, Result};
use tilework_ops::Reduction;

const DEFAULT_MEMORY_LIMIT_BYTES: u64 = 8 << 30;

/// Builds a [`Model`], node by node. A node's inputs exist before it, so a graph has no cycle.
#[derive(Debug)]
pub struct GraphBuilder {
    graph: Graph,
    memory_limit: usize,
    isa: Isa,
}

impl Default for GraphBuilder {
    fn default() -> Self {
        let memory_limit = usize::try_from(DEFAULT_MEMORY_LIMIT_BYTES).unwrap_or(usize::MAX);
        Self { graph: Graph::default(), memory_limit, isa: Isa::best() }
    }
}

impl GraphBuilder {
    /// Starts an empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the most bytes of any computed tensor, of a call's arena, and of all packed weights.
    /// Exceeding it is an error, before the memory is allocated. The default is 8 GiB.
    pub fn set_memory_limit(&mut self, bytes: usize) {
        self.memory_limit = bytes;
    }

    /// Sets the instruction set of the layers whose weights [`build`](Self::build) packs. The default
    /// is [`Isa::best`], which all other operators use.
    pub fn set_isa(&mut self, isa: Isa) {
        self.isa = isa;
    }

    /// Declares the next input. Without a `shape` it may have any.
    pub fn add_input(
        &mut self,
        name: &str,
        data_type: DataType,
        shape: Option<&[Dimension]>,
    ) -> Value {
        let operation = Operation::Input(self.graph.inputs.len());
        let shape = shape.map(Vec::from);
        self.graph.inputs.push(InputInfo { name: name.into(), data_type, shape });
        let node = self.graph.push_node(name.into(), operation, Vec::new(), vec![data_type]);
        Value { node, output: 0 }
    }

    /// Adds a constant, such as a layer's weights.
    pub fn add_constant(&mut self, tensor: Tensor) -> Value {
        self.graph.push_constant(tensor)
    }

    /// Adds a node with one output. Errors and profiles show its `name`.
    pub fn apply(&mut self, name: &str, op: Op, inputs: &[Value]) -> Result<Value> {
        let inputs: Vec<_> = inputs.iter().copied().map(Some).collect();
        Ok(self.add_node(name, op, &inputs, 1)?[0])
    }

    /// As [`apply`](Self::apply), where `None` omits an optional input. It returns the operator's
    /// first `output_count` outputs.
    pub fn add_node(
        &mut self,
        name: &str,
        op: Op,
        inputs: &[Option<Value>],
        output_count: usize,
    ) -> Result<Vec<Value>> {
        let output_types = self
            .infer_types(&op, inputs, output_count)
            .map_err(|error| error.context(format_args!("node `{name}`")))?;
        // An operator whose output shape depends on its input's elements runs in two nodes. The
        // first counts the results, and the planner reads that count like any other parameter.
        match (&op, inputs) {
            (Op::NonZero, &[Some(x)]) => {
                let count = self.count_nonzero(name, x)?;
                Ok(self.push_op(name, op, vec![Some(x), Some(count)], output_types))
            }
            (Op::NonMaxSuppression { .. }, _) => {
                let results = self.push_op(name, op, inputs.into(), vec![DataType::I64; 2]);
                let start = self.add_constant(Tensor::vector([0_i64]));
                Ok(vec![self.apply(name, Op::Slice, &[results[0], start, results[1]])?])
            }
            _ => Ok(self.push_op(name, op, inputs.into(), output_types)),
        }
    }

    /// Declares the next output.
    pub fn add_output(&mut self, name: &str, value: Value) -> Result<()> {
        let data_type = self.data_type(value)?;
        self.graph.outputs.push(OutputInfo { name: name.into(), data_type });
        self.graph.output_values.push(value);
        Ok(())
    }

    /// The type of `value`'s elements.
    pub fn data_type(&self, value: Value) -> Result<DataType> {
        let node = self.graph.nodes.get(value.node);
        let data_type = node.and_then(|node| node.output_types.get(value.output));
        let error = || Error::invalid("value", "one of this builder's", format_args!("{value:?}"));
        data_type.copied().ok_or_else(error)
    }

    /// Rewrites the graph, and packs its weights.
    pub fn build(mut self) -> Result<Model> {
        rewrite_graph(&mut self.graph, self.memory_limit, self.isa)?;
        Ok(Model::new(self.graph, self.memory_limit))
    }

    fn infer_types(
        &self,
        op: &Op,
        inputs: &[Option<Value>],
        output_count: usize,
    ) -> Result<Vec<DataType>> {
        let types = inputs.iter().map(|input| input.map(|value| self.data_type(value)).transpose());
        infer_output_types(op, &types.collect::<Result<Vec<_>>>()?, output_count)
    }

    fn push_op(
        &mut self,
        name: &str,
        op: Op,
        inputs: Vec<Option<Value>>,
        output_types: Vec<DataType>,
    ) -> Vec<Value> {
        let outputs = 0..output_types.len();
        let (operation, inputs) =
            QuantizedProduct::from_op(&op, &inputs).unwrap_or((Operation::Op(op), inputs));
        let node = self.graph.push_node(Arc::from(name), operation, inputs, output_types);
        outputs.map(|output| Value { node, output }).collect()
    }

    fn count_nonzero(&mut self, name: &str, x: Value) -> Result<Value> {
        let is_nonzero = self.apply(name, Op::Cast(DataType::Bool), &[x])?;
        let ones = self.apply(name, Op::Cast(DataType::I64), &[is_nonzero])?;
        let reduction = Reduction::Sum;
        let sum = Op::Reduce { reduction, keep_dims: false, noop_with_empty_axes: false };
        self.apply(name, sum, &[ones])
    }
}
