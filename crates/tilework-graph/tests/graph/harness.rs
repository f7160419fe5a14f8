//! Builds a graph, and also evaluates each node in a model of its own, where nothing can be fused.

use test_support::random;
use tilework_graph::{
    Activation, Binary, Convolution, DataType, GraphBuilder, Model, Op, Reduction, Result, Tensor,
    TensorView, Value,
};

/// The error that rewrites may add, relative to the largest output.
const TOLERANCE: f32 = 1e-4;

/// A value, and its elements for the graph's inputs.
#[derive(Clone, Debug)]
pub struct Traced {
    pub value: Value,
    pub tensor: Tensor,
}

impl Traced {
    pub fn shape(&self) -> &[usize] {
        self.tensor.shape()
    }
}

#[derive(Default)]
pub struct TracedGraph {
    builder: GraphBuilder,
    inputs: Vec<Tensor>,
    seed: u64,
    /// A line for each node, for failure messages.
    log: Vec<String>,
}

/// A built graph whose outputs have been checked.
pub struct CheckedModel {
    pub model: Model,
    pub inputs: Vec<Tensor>,
}

pub fn create_random(shape: &[usize], seed: u64) -> Tensor {
    Tensor::new(random(shape.iter().product(), seed), shape).unwrap()
}

pub fn view_all(tensors: &[Tensor]) -> Vec<TensorView<'_>> {
    tensors.iter().map(Tensor::view).collect()
}

pub fn create_reduce(reduction: Reduction) -> Op {
    Op::Reduce { reduction, keep_dims: true, noop_with_empty_axes: false }
}

/// Runs one node, with all of its inputs as the model's.
pub fn evaluate(op: &Op, inputs: &[&Tensor], output_count: usize) -> Result<Vec<Tensor>> {
    let mut builder = GraphBuilder::new();
    let values: Vec<_> =
        inputs.iter().map(|input| Some(builder.add_input("", input.data_type(), None))).collect();
    for output in builder.add_node("", op.clone(), &values, output_count)? {
        builder.add_output("", output)?;
    }
    builder.build()?.forward(&inputs.iter().map(|input| input.view()).collect::<Vec<_>>())
}

impl TracedGraph {
    pub fn add_input(&mut self, tensor: Tensor) -> Traced {
        let value = self.builder.add_input("x", tensor.data_type(), None);
        self.inputs.push(tensor.clone());
        self.log.push(format!("{value:?} = input {tensor:?}"));
        Traced { value, tensor }
    }

    pub fn add_constant(&mut self, tensor: Tensor) -> Traced {
        Traced { value: self.builder.add_constant(tensor.clone()), tensor }
    }

    pub fn add_random_input(&mut self, shape: &[usize]) -> Traced {
        self.seed += 1;
        self.add_input(create_random(shape, self.seed))
    }

    pub fn add_weights(&mut self, shape: &[usize]) -> Traced {
        self.seed += 1;
        self.add_constant(create_random(shape, self.seed))
    }

    pub fn add_list(&mut self, values: &[i64]) -> Traced {
        self.add_constant(Tensor::vector(values))
    }

    /// Adds nothing if the node is invalid for these inputs.
    pub fn try_add_node(
        &mut self,
        op: Op,
        inputs: &[&Traced],
        output_count: usize,
    ) -> Result<Vec<Traced>> {
        let tensors = evaluate(
            &op,
            &inputs.iter().map(|input| &input.tensor).collect::<Vec<_>>(),
            output_count,
        )?;
        let values: Vec<_> = inputs.iter().map(|input| Some(input.value)).collect();
        let values = self.builder.add_node("node", op.clone(), &values, output_count)?;
        self.log.push(format!("{values:?} {tensors:?} = {op:?} {inputs:?}"));
        Ok(values
            .into_iter()
            .zip(tensors)
            .map(|(value, tensor)| Traced { value, tensor })
            .collect())
    }

    #[track_caller]
    pub fn apply(&mut self, op: Op, inputs: &[&Traced]) -> Traced {
        self.try_add_node(op, inputs, 1).unwrap().remove(0)
    }

    /// Applies `op` to `x` and to constant lists of integers.
    #[track_caller]
    pub fn apply_with_lists(&mut self, op: Op, x: &Traced, lists: &[&[i64]]) -> Traced {
        let lists: Vec<_> = lists.iter().map(|list| self.add_list(list)).collect();
        self.apply(op, &[x].into_iter().chain(&lists).collect::<Vec<_>>())
    }

    pub fn apply_binary(&mut self, function: Binary, a: &Traced, b: &Traced) -> Traced {
        self.apply(Op::Binary(function), &[a, b])
    }

    pub fn apply_scalar(&mut self, function: Binary, x: &Traced, value: f32) -> Traced {
        let scalar = self.add_constant(Tensor::scalar(value));
        self.apply_binary(function, x, &scalar)
    }

    pub fn activate(&mut self, activation: Activation, x: &Traced) -> Traced {
        self.apply(Op::Activation(activation), &[x])
    }

    pub fn transpose(&mut self, x: &Traced, permutation: &[usize]) -> Traced {
        self.apply(Op::Transpose(permutation.into()), &[x])
    }

    pub fn reshape(&mut self, x: &Traced, shape: &[i64]) -> Traced {
        self.apply_with_lists(Op::Reshape { allow_zero: false }, x, &[shape])
    }

    /// A convolution with a bias that keeps the spatial size.
    pub fn convolve(&mut self, x: &Traced, channels: usize, kernel: usize) -> Traced {
        let shape = [vec![channels, x.shape()[1]], vec![kernel; x.shape().len() - 2]].concat();
        let (weights, bias) = (self.add_weights(&shape), self.add_weights(&[channels]));
        self.apply(Op::Conv(Convolution::new(1, kernel / 2)), &[x, &weights, &bias])
    }

    /// Builds the model, and asserts that a cold and a warm call both give the traced `outputs`.
    #[track_caller]
    pub fn check(mut self, outputs: &[&Traced]) -> CheckedModel {
        outputs.iter().for_each(|output| self.builder.add_output("y", output.value).unwrap());
        let (model, log) = (self.builder.build().unwrap(), self.log.join("\n"));
        let results =
            model.forward(&view_all(&self.inputs)).unwrap_or_else(|error| panic!("{error}\n{log}"));
        for (actual, expected) in results.iter().zip(outputs) {
            assert!(
                are_close(actual, &expected.tensor),
                "{expected:?} is wrong: {actual:?}\n{log}"
            );
        }
        assert_eq!(model.forward(&view_all(&self.inputs)).unwrap(), results, "{log}");
        CheckedModel { model, inputs: self.inputs }
    }
}

fn are_close(actual: &Tensor, expected: &Tensor) -> bool {
    if expected.data_type() != DataType::F32 || actual.shape() != expected.shape() {
        return actual == expected;
    }
    let [actual, expected] = [actual, expected].map(|tensor| tensor.as_slice::<f32>().unwrap());
    let tolerance = TOLERANCE * expected.iter().fold(1.0_f32, |max, value| max.max(value.abs()));
    actual
        .iter()
        .zip(expected)
        .all(|(a, b)| a == b || (a - b).abs() <= tolerance || a.is_nan() && b.is_nan())
}

impl CheckedModel {
    /// What each step computes.
    pub fn list_kernels(&self) -> Vec<String> {
        let profile = self.model.profile(&view_all(&self.inputs)).unwrap();
        profile.steps.into_iter().map(|step| step.kernel).collect()
    }

    pub fn has_independent_samples(&self) -> bool {
        self.model.has_independent_samples(&view_all(&self.inputs)).unwrap()
    }
}
