//! Adds layers to a graph, with their tensors from a checkpoint.

use super::IMAGE_SIZE;
use super::network::Network;
use anyhow::Result;
use tilework_graph::{
    self as graph, Activation, Binary, Convolution, DataType, GraphBuilder, Isa, Op, Pooling,
    Tensor, Window,
};

/// Loads a tensor, given its name and its expected shape.
pub type Checkpoint<'a> = dyn FnMut(&str, &[usize]) -> Result<Vec<f32>> + 'a;

/// The input image, or a layer's output.
#[derive(Clone, Copy)]
pub(super) struct Value {
    tensor: graph::Value,
    channels: usize,
}

impl Value {
    pub fn channels(self) -> usize {
        self.channels
    }
}

/// A convolution with a square kernel and `kernel_size / 2` padding.
pub(super) struct ConvSpec {
    name: String,
    output_channels: usize,
    kernel_size: usize,
    stride: usize,
    depthwise: bool,
    /// The name of the batch norm that follows. A layer without one has a bias.
    norm: Option<String>,
    activation: Activation,
}

impl ConvSpec {
    pub fn new(
        name: impl Into<String>,
        output_channels: usize,
        kernel_size: usize,
        activation: Activation,
    ) -> Self {
        Self {
            name: name.into(),
            output_channels,
            kernel_size,
            stride: 1,
            depthwise: false,
            norm: None,
            activation,
        }
    }

    pub fn stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    pub fn depthwise(self) -> Self {
        Self { depthwise: true, ..self }
    }

    pub fn norm(self, name: impl Into<String>) -> Self {
        Self { norm: Some(name.into()), ..self }
    }
}

/// A network under construction. The graph fuses its nodes, and plans their memory.
pub(super) struct NetworkBuilder<'a, 'c> {
    checkpoint: &'a mut Checkpoint<'c>,
    graph: GraphBuilder,
    weight_bytes: usize,
}

impl<'a, 'c> NetworkBuilder<'a, 'c> {
    /// Returns an empty network, and the value that stands for its input.
    pub fn new(checkpoint: &'a mut Checkpoint<'c>, isa: Isa) -> Result<(Self, Value)> {
        let mut graph = GraphBuilder::new();
        graph.set_isa(isa);
        let shape = ["batch".into(), IMAGE_SIZE.into(), IMAGE_SIZE.into(), 3.into()];
        let pixels = graph.add_input("images", DataType::F32, Some(&shape));
        // The convolutions read interleaved channels, so this moves no data.
        let tensor = graph.apply("images", Op::Transpose(vec![0, 3, 1, 2]), &[pixels])?;
        Ok((Self { checkpoint, graph, weight_bytes: 0 }, Value { tensor, channels: 3 }))
    }

    pub fn add_conv(&mut self, x: Value, spec: ConvSpec) -> Result<Value> {
        let y = self.add_normalized_conv(x, &spec)?;
        self.add_activation(y, &spec.name, spec.activation)
    }

    /// Adds a convolution of `x` to `sum`, before the activation.
    pub fn add_residual_conv(&mut self, sum: Value, x: Value, spec: ConvSpec) -> Result<Value> {
        let y = self.add_normalized_conv(x, &spec)?;
        let y = self.apply(y, &spec.name, Op::Binary(Binary::Add), &[sum.tensor])?;
        self.add_activation(y, &spec.name, spec.activation)
    }

    pub fn add_max_pool(
        &mut self,
        x: Value,
        name: &str,
        kernel_size: usize,
        stride: usize,
    ) -> Result<Value> {
        let window = Window::new(stride, (kernel_size - 1) / 2);
        let pooling = Pooling { kernel: vec![kernel_size; 2], window, ceil_mode: false };
        self.apply(x, name, Op::MaxPool { pooling, column_major_indices: false }, &[])
    }

    pub fn add_global_pool(&mut self, x: Value) -> Result<Value> {
        self.apply(x, "global_pool", Op::GlobalAveragePool, &[])
    }

    /// Adds a fully connected layer on the flattened `x`. `shape` is that of the stored weights.
    pub fn add_dense(
        &mut self,
        x: Value,
        name: &str,
        shape: &[usize],
        activation: Activation,
    ) -> Result<Value> {
        let (weights, channels) = (self.load_values(name, "weight", shape)?, shape[0]);
        let matrix_shape = [channels, weights.len() / channels];
        let weights = self.graph.add_constant(Tensor::new(weights, &matrix_shape)?);
        let bias = self.add_tensor(name, "bias", &[channels])?;
        let rows = self.apply(x, name, Op::Flatten { axis: 1 }, &[])?;
        let gemm = Op::Gemm { alpha: 1.0, beta: 1.0, transpose_a: false, transpose_b: true };
        let y = self.apply(rows, name, gemm, &[weights, bias])?;
        self.add_activation(Value { channels, ..y }, name, activation)
    }

    pub fn finish(mut self, logits: Value) -> Result<Network> {
        self.graph.add_output("logits", logits.tensor)?;
        Ok(Network { graph: self.graph.build()?, weight_bytes: self.weight_bytes })
    }

    /// Adds the convolution with its bias or batch norm, without the activation.
    fn add_normalized_conv(&mut self, x: Value, spec: &ConvSpec) -> Result<Value> {
        let ConvSpec { ref name, output_channels: channels, kernel_size, .. } = *spec;
        let groups = if spec.depthwise { x.channels } else { 1 };
        let shape = [channels, x.channels / groups, kernel_size, kernel_size];
        let mut parameters = vec![self.add_tensor(name, "weight", &shape)?];
        if spec.norm.is_none() {
            parameters.push(self.add_tensor(name, "bias", &[channels])?);
        }
        let settings = Convolution { groups, ..Convolution::new(spec.stride, kernel_size / 2) };
        let y = Value { channels, ..self.apply(x, name, Op::Conv(settings), &parameters)? };
        let Some(norm) = &spec.norm else { return Ok(y) };
        let parts = ["weight", "bias", "running_mean", "running_var"].into_iter();
        let parameters = parts.map(|part| self.add_tensor(norm, part, &[channels]));
        let parameters = parameters.collect::<Result<Vec<_>>>()?;
        self.apply(y, norm, Op::BatchNormalization { epsilon: 1e-5 }, &parameters)
    }

    fn add_activation(&mut self, x: Value, name: &str, activation: Activation) -> Result<Value> {
        match activation {
            Activation::Identity => Ok(x),
            _ => self.apply(x, name, Op::Activation(activation), &[]),
        }
    }

    /// Adds a node on `x` and `other_inputs`. The result has the channel count of `x`.
    fn apply(
        &mut self,
        x: Value,
        name: &str,
        op: Op,
        other_inputs: &[graph::Value],
    ) -> Result<Value> {
        let inputs = [&[x.tensor], other_inputs].concat();
        Ok(Value { tensor: self.graph.apply(name, op, &inputs)?, ..x })
    }

    fn add_tensor(&mut self, layer: &str, part: &str, shape: &[usize]) -> Result<graph::Value> {
        let tensor = Tensor::new(self.load_values(layer, part, shape)?, shape)?;
        Ok(self.graph.add_constant(tensor))
    }

    fn load_values(&mut self, layer: &str, part: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let values = (self.checkpoint)(&format!("{layer}.{part}"), shape)?;
        self.weight_bytes += size_of_val(&values[..]);
        Ok(values)
    }
}
