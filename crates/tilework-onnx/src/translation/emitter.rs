//! A graph builder that continues after an error, so that one pass finds every unsupported feature.

use super::ranks::{KnownShape, infer_rank};
use crate::file::{ElementType, TensorProto, TensorReader};
use crate::limits::MAX_NODE_COUNT;
use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use tilework_graph::{DataType, Dimension, Error, GraphBuilder, Model, Op, Result, Tensor, Value};

/// After the first failure it adds nothing to the graph, and every value is a placeholder.
pub(crate) struct Emitter {
    builder: GraphBuilder,
    tensor_reader: TensorReader,
    placeholder: Value,
    node_count: usize,
    shapes: HashMap<Value, KnownShape>,
    first_error: Option<Error>,
    unsupported_features: BTreeSet<String>,
}

impl Emitter {
    pub fn new(tensor_reader: TensorReader, memory_limit: usize) -> Self {
        let mut builder = GraphBuilder::new();
        builder.set_memory_limit(memory_limit);
        Self {
            placeholder: builder.add_constant(Tensor::default()),
            builder,
            tensor_reader,
            node_count: 0,
            shapes: HashMap::new(),
            first_error: None,
            unsupported_features: BTreeSet::new(),
        }
    }

    /// Builds the model. Unsupported features take precedence over other errors, which they may cause.
    pub fn build(self) -> Result<Model> {
        if !self.unsupported_features.is_empty() {
            let features = Vec::from_iter(self.unsupported_features).join("; ");
            return Err(Error::unsupported("model", format_args!("unsupported: {features}")));
        }
        drop(self.shapes);
        self.first_error.map_or_else(|| self.builder.build(), Err)
    }

    pub fn has_failed(&self) -> bool {
        self.first_error.is_some() || !self.unsupported_features.is_empty()
    }

    /// The value of a node that could not be added.
    pub fn placeholder(&self) -> Value {
        self.placeholder
    }

    /// Records that the model is invalid.
    pub fn report_error(&mut self, error: Error) {
        self.first_error.get_or_insert(error);
    }

    /// Records that the model needs a `feature` that is not implemented.
    pub fn report_unsupported(&mut self, feature: impl Display) {
        self.unsupported_features.insert(feature.to_string());
    }

    pub fn add_input(
        &mut self,
        name: &str,
        data_type: DataType,
        shape: Option<&[Dimension]>,
    ) -> Value {
        if !self.reserve_node() {
            return self.placeholder;
        }
        let value = self.builder.add_input(name, data_type, shape);
        self.shapes.extend(shape.map(|shape| (value, KnownShape::Rank(shape.len()))));
        value
    }

    pub fn add_output(&mut self, name: &str, value: Value) {
        if self.reserve_node()
            && let Err(error) = self.builder.add_output(name, value)
        {
            self.report_error(error);
        }
    }

    pub fn add_constant(&mut self, tensor: Tensor) -> Value {
        if !self.reserve_node() {
            return self.placeholder;
        }
        let shape = KnownShape::Dimensions(tensor.shape().into());
        let value = self.builder.add_constant(tensor);
        self.shapes.insert(value, shape);
        value
    }

    /// Converts the tensor that errors call `name`, or returns an empty one after a failure.
    pub fn read_tensor(&mut self, name: &str, proto: TensorProto) -> Tensor {
        let element_type = ElementType::from(proto.data_type);
        if element_type.to_constant_type().is_none() {
            self.report_unsupported(format_args!("constants of {element_type}"));
        }
        if self.has_failed() {
            return Tensor::default();
        }
        self.tensor_reader.read_tensor(proto).unwrap_or_else(|error| {
            self.report_error(error.context(format_args!("tensor `{name}`")));
            Tensor::default()
        })
    }

    /// Adds a node, and returns its first `output_count` outputs.
    pub fn add_node(
        &mut self,
        name: &str,
        op: Op,
        inputs: &[Option<Value>],
        output_count: usize,
    ) -> Result<Vec<Value>> {
        if !self.reserve_node() {
            return Ok(vec![self.placeholder; output_count]);
        }
        let rank = infer_rank(&op, |index| self.shapes.get(inputs.get(index)?.as_ref()?));
        let outputs = self.builder.add_node(name, op, inputs, output_count)?;
        if let Some(rank) = rank {
            self.shapes.extend(outputs.iter().map(|&value| (value, KnownShape::Rank(rank))));
        }
        Ok(outputs)
    }

    pub fn data_type(&self, value: Value) -> DataType {
        self.builder.data_type(value).expect("every value is this builder's")
    }

    /// The rank of `value`, if it is the same in every call and simple to infer.
    pub fn rank(&self, value: Value) -> Option<usize> {
        self.shapes.get(&value).map(KnownShape::rank)
    }

    /// The shape of `value`, if it is a constant.
    pub fn constant_shape(&self, value: Value) -> Option<&[usize]> {
        self.shapes.get(&value)?.dimensions()
    }

    /// Returns whether one more node may be added.
    fn reserve_node(&mut self) -> bool {
        self.node_count += 1;
        if self.node_count == MAX_NODE_COUNT + 1 {
            let expected = format_args!("at most {MAX_NODE_COUNT} nodes and constants");
            self.report_error(Error::invalid("graph", expected, "more"));
        }
        !self.has_failed()
    }
}
