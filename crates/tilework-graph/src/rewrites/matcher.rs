//! Queries for matching patterns of nodes.

use crate::graph::{Graph, Node, Op, Operation, Value};
use crate::tensor::{DataType, Tensor};
use tilework_ops::Binary;

/// How far a constant may be from the exact one, relative to it. Exporters round to a few digits.
const CONSTANT_TOLERANCE: f32 = 2e-6;

pub(super) struct Matcher<'a> {
    pub graph: &'a Graph,
    use_counts: &'a [usize],
}

type Rewrite = fn(&Matcher<'_>, Value) -> Option<Node>;

/// Replaces each f32 node for which `rewrite` returns another, in order.
pub(super) fn rewrite_nodes(graph: &mut Graph, rewrite: Rewrite) {
    rewrite_nodes_of_type(graph, |data_type| data_type == DataType::F32, rewrite)
}

/// As [`rewrite_nodes`], for the nodes of one output whose type `is_selected`.
pub(super) fn rewrite_nodes_of_type(
    graph: &mut Graph,
    is_selected: fn(DataType) -> bool,
    rewrite: Rewrite,
) {
    let mut use_counts = graph.remove_unused_nodes();
    for index in 0..graph.nodes.len() {
        if !matches!(graph.nodes[index].output_types[..], [data_type] if is_selected(data_type)) {
            continue;
        }
        let matcher = Matcher { graph, use_counts: &use_counts };
        let Some(node) = rewrite(&matcher, Value { node: index, output: 0 }) else { continue };
        node.inputs.iter().flatten().for_each(|input| use_counts[input.node] += 1);
        let mut released = std::mem::replace(&mut graph.nodes[index], node).inputs;
        while let Some(input) = released.pop() {
            let Some(Value { node, .. }) = input else { continue };
            use_counts[node] -= 1;
            if use_counts[node] == 0 {
                released.append(&mut graph.nodes[node].remove());
            }
        }
    }
}

impl<'a> Matcher<'a> {
    pub fn node(&self, value: Value) -> &'a Node {
        &self.graph.nodes[value.node]
    }

    pub fn op(&self, value: Value) -> Option<&'a Op> {
        self.node(value).op()
    }

    pub fn data_type(&self, value: Value) -> DataType {
        self.node(value).output_types[value.output]
    }

    /// `value`, if exactly one input reads it.
    pub fn unshared(&self, value: Value) -> Option<Value> {
        (self.use_counts[value.node] == 1).then_some(value)
    }

    /// The first `N` inputs, if `value` is the result of `op`.
    pub fn match_op<const N: usize>(&self, value: Value, op: &Op) -> Option<[Value; N]> {
        let node = Some(self.node(value)).filter(|node| node.op() == Some(op))?;
        let inputs: Vec<_> = (0..N).map(|index| node.input(index)).collect::<Option<_>>()?;
        inputs.try_into().ok()
    }

    pub fn match_binary(&self, value: Value, function: Binary) -> Option<[Value; 2]> {
        self.match_op(value, &Op::Binary(function))
    }

    /// Calls `test` on the operands of a commutative `function`, in both orders.
    pub fn match_commutative<T>(
        &self,
        value: Value,
        function: Binary,
        test: impl Fn(Value, Value) -> Option<T>,
    ) -> Option<T> {
        let [a, b] = self.match_binary(value, function)?;
        test(a, b).or_else(|| test(b, a))
    }

    pub fn constant(&self, value: Value) -> Option<&'a Tensor> {
        self.graph.constant(value).map(|tensor| &**tensor)
    }

    /// The value of an f32 constant with one element. It has at most one axis, so it can only
    /// change the rank of a scalar.
    pub fn scalar(&self, value: Value) -> Option<f32> {
        let tensor = self.constant(value).filter(|tensor| tensor.shape().len() <= 1)?;
        <[f32; 1]>::try_from(tensor.as_slice().ok()?).ok().map(|[scalar]| scalar)
    }

    /// Whether `value`, a matched element-wise function of `x` and of [scalars](Self::scalar), has the
    /// shape of `x`.
    pub fn keeps_shape(&self, value: Value, x: Value) -> bool {
        /// The most element-wise operators that are searched for the source of a rank.
        const MAX_DEPTH: usize = 4;
        !self.broadcasts_to_one_axis(value, x) || self.has_axes(x, MAX_DEPTH)
    }

    fn broadcasts_to_one_axis(&self, value: Value, x: Value) -> bool {
        let mut operands = self.list_elementwise_operands(value);
        value != x
            && (self.constant(value).is_some_and(|tensor| !tensor.shape().is_empty())
                || operands.any(|operand| self.broadcasts_to_one_axis(operand, x)))
    }

    /// Whether `value` is known not to be a scalar.
    fn has_axes(&self, value: Value, depth: usize) -> bool {
        let node = self.node(value);
        let op = node.quantized_product().map(|product| &product.op).or(node.op());
        let mut operands = self.list_elementwise_operands(value);
        let has_input_axes =
            || depth > 0 && node.input(0).is_some_and(|x| self.has_axes(x, depth - 1));
        match op {
            Some(
                Op::Conv(_)
                | Op::ConvTranspose(..)
                | Op::Gemm { .. }
                | Op::MaxPool { .. }
                | Op::AveragePool { .. }
                | Op::GlobalAveragePool
                | Op::Concat { .. }
                | Op::Flatten { .. }
                | Op::BatchNormalization { .. }
                | Op::InstanceNormalization { .. }
                | Op::GroupNormalization { .. }
                | Op::LayerNormalization { .. },
            ) => true,
            Some(Op::DequantizeLinear { .. }) => has_input_axes(),
            None if matches!(node.operation, Operation::Lookup(_)) => has_input_axes(),
            _ if let Some(tensor) = self.constant(value) => !tensor.shape().is_empty(),
            _ => depth > 0 && operands.any(|operand| self.has_axes(operand, depth - 1)),
        }
    }

    /// The inputs whose shapes broadcast to that of `value`.
    fn list_elementwise_operands(&self, value: Value) -> impl Iterator<Item = Value> {
        let count = match self.op(value) {
            Some(Op::Binary(_)) => 2,
            Some(Op::Unary(_) | Op::Activation(_) | Op::Clip | Op::QuantizeLinear { .. }) => 1,
            _ => 0,
        };
        self.node(value).inputs.iter().take(count).flatten().copied()
    }

    /// `x` and `c`, if `value` is `x + c` for a scalar `c`.
    pub fn match_offset(&self, value: Value) -> Option<(Value, f32)> {
        self.match_commutative(value, Binary::Add, |x, offset| Some((x, self.scalar(offset)?)))
    }

    /// `x` and `c`, if `value` is `x · c` or `x / (1 / c)` for a scalar `c`.
    pub fn match_scaling(&self, value: Value) -> Option<(Value, f32)> {
        self.match_commutative(value, Binary::Mul, |x, factor| Some((x, self.scalar(factor)?)))
            .or_else(|| {
                let [x, divisor] = self.match_binary(value, Binary::Div)?;
                Some((x, self.scalar(divisor)?.recip()))
            })
    }

    /// A node with the name and the type of `value`'s.
    pub fn create_node(
        &self,
        value: Value,
        operation: Operation,
        inputs: &[Option<Value>],
    ) -> Node {
        let Node { name, output_types, .. } = self.node(value);
        Node {
            name: name.clone(),
            operation,
            inputs: inputs.into(),
            output_types: output_types.clone(),
            affine: None,
        }
    }
}

pub(super) fn is_close(actual: f32, expected: f32) -> bool {
    (actual - expected).abs() <= CONSTANT_TOLERANCE * expected.abs()
}
