//! `unary op= shape=` and `binary op= shape= rhs=`.

use super::case::{Forward, Input, OperatorCase, Output};
use crate::accuracy::{Accuracy, Reference};
use crate::keys::Keys;
use crate::kinds::Problem;
use crate::kinds::epilogue::{ACTIVATIONS, ActivationPair};
use anyhow::{Result, ensure};
use std::ops::Range;
use test_support::reference::activation::erf;
use test_support::reference::operators::unflatten_index;
use tilework_ops::{Activation, Binary, Elementwise, Isa, Operand, Unary};

#[derive(Clone)]
enum UnaryFunction {
    Activation(Activation),
    Math(Unary),
}

type UnaryPair = (UnaryFunction, fn(f64) -> f64);
type BinaryPair = (Binary, fn(f64, f64) -> f64);

const MATH_FUNCTIONS: &[(&str, UnaryPair)] = &[
    ("exp", (UnaryFunction::Math(Unary::Exp), f64::exp)),
    ("log", (UnaryFunction::Math(Unary::Log), f64::ln)),
    ("sqrt", (UnaryFunction::Math(Unary::Sqrt), f64::sqrt)),
    ("sin", (UnaryFunction::Math(Unary::Sin), f64::sin)),
    ("erf", (UnaryFunction::Math(Unary::Erf), erf)),
];

const BINARY_FUNCTIONS: &[(&str, BinaryPair)] = &[
    ("add", (Binary::Add, |a, b| a + b)),
    ("sub", (Binary::Sub, |a, b| a - b)),
    ("mul", (Binary::Mul, |a, b| a * b)),
    ("div", (Binary::Div, |a, b| a / b)),
    ("max", (Binary::Max, f64::max)),
    ("pow", (Binary::Pow, f64::powf)),
];

/// Inputs in the domain of `log`, `sqrt`, `div` and `pow`.
const POSITIVE_RANGE: Range<f32> = 0.25..4.0;

#[derive(Clone)]
struct UnaryCase {
    function: UnaryPair,
    shape: Vec<usize>,
}

pub(in crate::kinds) fn parse_unary(keys: &mut Keys) -> Result<Box<dyn Problem>> {
    let to_unary = |(name, (activation, reference)): &(&'static str, ActivationPair)| {
        (*name, (UnaryFunction::Activation(activation.clone()), *reference))
    };
    let functions: Vec<_> =
        ACTIVATIONS.iter().map(to_unary).chain(MATH_FUNCTIONS.to_vec()).collect();
    let function = keys.parse_required_choice("op", &functions)?;
    Ok(UnaryCase { function, shape: keys.parse_shape("shape")? }.into_problem())
}

impl OperatorCase for UnaryCase {
    fn input_shapes(&self) -> Vec<Vec<usize>> {
        vec![self.shape.clone()]
    }

    fn input_range(&self) -> Range<f32> {
        match self.function.0 {
            UnaryFunction::Math(Unary::Log | Unary::Sqrt) => POSITIVE_RANGE,
            _ => -4.0..4.0,
        }
    }

    fn build(&self, isa: Isa) -> Result<Forward> {
        let builder = match self.function.0.clone() {
            UnaryFunction::Activation(activation) => Elementwise::builder().activation(activation),
            UnaryFunction::Math(function) => Elementwise::builder().unary(function),
        };
        let operator = builder.isa(isa).build()?;
        Ok(Box::new(move |inputs, output| {
            operator.forward_into(&[inputs[0].view()?], &mut output.values)
        }))
    }

    fn measure_accuracy(&self, inputs: &[Input], output: &Output) -> Accuracy {
        Accuracy::from_samples(&output.values, |index| {
            Reference::rounded(self.function.1(inputs[0].values[index].into()))
        })
    }
}

#[derive(Clone)]
struct BinaryCase {
    function: BinaryPair,
    shape: Vec<usize>,
    /// It broadcasts to `shape`.
    rhs_shape: Vec<usize>,
}

pub(in crate::kinds) fn parse_binary(keys: &mut Keys) -> Result<Box<dyn Problem>> {
    let function = keys.parse_required_choice("op", BINARY_FUNCTIONS)?;
    let shape = keys.parse_shape("shape")?;
    let rhs_shape = keys.parse_list("rhs", 'x')?.unwrap_or_else(|| shape.clone());
    let mut dimensions = rhs_shape.iter().rev().zip(shape.iter().rev());
    ensure!(
        rhs_shape.len() <= shape.len() && dimensions.all(|(&rhs, &lhs)| rhs == lhs || rhs == 1),
        "rhs {rhs_shape:?} does not broadcast to shape {shape:?}"
    );
    Ok(BinaryCase { function, shape, rhs_shape }.into_problem())
}

impl OperatorCase for BinaryCase {
    fn input_shapes(&self) -> Vec<Vec<usize>> {
        vec![self.shape.clone(), self.rhs_shape.clone()]
    }

    fn input_range(&self) -> Range<f32> {
        POSITIVE_RANGE
    }

    fn build(&self, isa: Isa) -> Result<Forward> {
        let operator =
            Elementwise::builder().binary(self.function.0, Operand::Input(1)).isa(isa).build()?;
        Ok(Box::new(move |inputs, output| {
            operator.forward_into(&[inputs[0].view()?, inputs[1].view()?], &mut output.values)
        }))
    }

    fn measure_accuracy(&self, inputs: &[Input], output: &Output) -> Accuracy {
        Accuracy::from_samples(&output.values, |index| {
            let position = unflatten_index(index, &self.shape);
            let trailing = &position[self.shape.len() - self.rhs_shape.len()..];
            let rhs_position: Vec<_> =
                trailing.iter().zip(&self.rhs_shape).map(|(i, len)| i % len).collect();
            Reference::rounded(self.function.1(
                inputs[0].get(&position),
                inputs[1].get(&rhs_position),
            ))
        })
    }
}
