//! The operands and the timed call that all operator cases have in common.

use crate::accuracy::Accuracy;
use crate::data::{copy_aligned, create_nan_output, product};
use crate::kinds::{Problem, Workload};
use anyhow::Result;
use std::ops::Range;
use test_support::random_in;
use test_support::reference::operators::flatten_index;
use tilework_core::memory::Buffer;
use tilework_ops::{Isa, Tensor};

pub(super) struct Input {
    pub values: Buffer,
    pub shape: Vec<usize>,
}

impl Input {
    pub fn view(&self) -> tilework_ops::Result<Tensor<'_>> {
        Tensor::new(&self.values, &self.shape)
    }

    pub fn get(&self, position: &[usize]) -> f64 {
        self.values[flatten_index(position, &self.shape)].into()
    }
}

pub(super) struct Output {
    pub values: Buffer,
    /// The result of `argmax`, which leaves `values` unwritten.
    pub indices: Vec<i64>,
}

/// A built operator's `forward_into`.
pub(super) type Forward = Box<dyn Fn(&[Input], &mut Output) -> tilework_ops::Result<()> + Send>;

/// Wraps an operator with one input as a [`Forward`]. The operators share no public trait.
macro_rules! wrap_operator {
    ($operator:expr) => {{
        let operator = $operator;
        Box::new(move |inputs: &[Input], output: &mut Output| {
            operator.forward_into(inputs[0].view()?, &mut output.values)
        })
    }};
}
pub(super) use wrap_operator;

/// What distinguishes one kind of operator case from the others.
pub(super) trait OperatorCase: Clone + Send + Sync + 'static {
    fn input_shapes(&self) -> Vec<Vec<usize>>;

    /// The range of the inputs' values.
    fn input_range(&self) -> Range<f32> {
        -4.0..4.0
    }

    fn output_shape(&self) -> Vec<usize> {
        self.input_shapes().swap_remove(0)
    }

    /// By default, one for each element of the larger of the first input and the output.
    fn count_operations(&self) -> f64 {
        product(&self.input_shapes()[0]).max(product(&self.output_shape()))
    }

    fn build(&self, isa: Isa) -> Result<Forward>;

    fn measure_accuracy(&self, inputs: &[Input], output: &Output) -> Accuracy;

    fn into_problem(self) -> Box<dyn Problem> {
        Box::new(OperatorProblem(self))
    }
}

struct OperatorProblem<C>(C);

impl<C: OperatorCase> Problem for OperatorProblem<C> {
    fn estimate_bytes(&self) -> f64 {
        // Besides the copy that aligns it, an input may need parameters or an f64 copy of its size.
        let input_len: f64 = self.0.input_shapes().iter().map(|shape| product(shape)).sum();
        20.0 * input_len + 16.0 * product(&self.0.output_shape())
    }

    fn count_operations(&self) -> f64 {
        self.0.count_operations()
    }

    fn build(&self, isa: Isa) -> Result<Box<dyn Workload>> {
        let case = self.0.clone();
        let generate_input = |(shape, seed): (Vec<usize>, u64)| {
            let values = random_in(case.input_range(), shape.iter().product(), seed);
            Ok(Input { values: copy_aligned(values)?, shape })
        };
        let inputs =
            case.input_shapes().into_iter().zip(1..).map(generate_input).collect::<Result<_>>()?;
        let values = copy_aligned(create_nan_output(case.output_shape().iter().product()))?;
        let output = Output { values, indices: Vec::new() };
        Ok(Box::new(OperatorWorkload { forward: case.build(isa)?, case, inputs, output }))
    }
}

struct OperatorWorkload<C> {
    case: C,
    forward: Forward,
    inputs: Vec<Input>,
    output: Output,
}

impl<C: OperatorCase> Workload for OperatorWorkload<C> {
    fn call(&mut self) -> Result<()> {
        Ok((self.forward)(&self.inputs, &mut self.output)?)
    }

    fn algorithm(&self) -> String {
        "operator".into()
    }

    fn measure_accuracy(&self) -> Option<Accuracy> {
        Some(self.case.measure_accuracy(&self.inputs, &self.output))
    }
}
