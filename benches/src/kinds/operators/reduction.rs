//! `reduce op= shape= axes=`.

use super::case::{Forward, Input, OperatorCase, Output, wrap_operator};
use crate::accuracy::{Accuracy, Reference};
use crate::data::product;
use crate::keys::Keys;
use crate::kinds::Problem;
use anyhow::{Context, Result, ensure};
use test_support::reference::Sum;
use test_support::reference::operators::unflatten_index;
use tilework_ops::{ArgReduce, Extremum, Isa, Reduce, Reduction};

#[derive(Clone, Copy)]
enum ReduceKind {
    Values(Reduction),
    ArgMax,
}

#[derive(Clone)]
struct ReduceCase {
    kind: ReduceKind,
    shape: Vec<usize>,
    /// In ascending order.
    axes: Vec<usize>,
}

pub(in crate::kinds) fn parse_reduce(keys: &mut Keys) -> Result<Box<dyn Problem>> {
    let kinds = [
        ("sum", ReduceKind::Values(Reduction::Sum)),
        ("mean", ReduceKind::Values(Reduction::Mean)),
        ("max", ReduceKind::Values(Reduction::Max)),
        ("min", ReduceKind::Values(Reduction::Min)),
        ("argmax", ReduceKind::ArgMax),
    ];
    let (kind, shape) = (keys.parse_required_choice("op", &kinds)?, keys.parse_shape("shape")?);
    let axes: Vec<usize> = keys.parse_list("axes", ',')?.context("the key axes is missing")?;
    ensure!(
        axes.is_sorted_by(|a, b| a < b) && axes.iter().all(|&axis| axis < shape.len()),
        "axes: expected ascending axes of shape {shape:?}, got {axes:?}"
    );
    Ok(ReduceCase { kind, shape, axes }.into_problem())
}

impl ReduceCase {
    /// The inputs that are reduced to the output at `output_index`, in row-major order.
    fn iterate_terms<'a>(
        &'a self,
        input: &'a Input,
        output_index: usize,
    ) -> impl Iterator<Item = f64> + 'a {
        let mut position = unflatten_index(output_index, &self.output_shape());
        let term_count = self.axes.iter().map(|&axis| self.shape[axis]).product();
        (0..term_count).map(move |mut term: usize| {
            for &axis in self.axes.iter().rev() {
                (position[axis], term) = (term % self.shape[axis], term / self.shape[axis]);
            }
            input.get(&position)
        })
    }
}

impl OperatorCase for ReduceCase {
    fn input_shapes(&self) -> Vec<Vec<usize>> {
        vec![self.shape.clone()]
    }

    fn output_shape(&self) -> Vec<usize> {
        let mut shape = self.shape.clone();
        self.axes.iter().for_each(|&axis| shape[axis] = 1);
        shape
    }

    fn build(&self, isa: Isa) -> Result<Forward> {
        let axes: Vec<_> = self.axes.iter().map(|axis| axis.cast_signed()).collect();
        if let ReduceKind::Values(reduction) = self.kind {
            return Ok(wrap_operator!(Reduce::builder(reduction).axes(&axes).isa(isa).build()?));
        }
        let operator = ArgReduce::builder(Extremum::Max).axes(&axes).isa(isa).build()?;
        Ok(Box::new(move |inputs, output| {
            output.indices.resize(output.values.len(), -1);
            operator.forward_into(inputs[0].view()?, &mut output.indices)
        }))
    }

    fn measure_accuracy(&self, inputs: &[Input], output: &Output) -> Accuracy {
        let terms = |index| self.iterate_terms(&inputs[0], index);
        let find_max = |index| terms(index).fold(f64::NEG_INFINITY, f64::max);
        let ReduceKind::Values(reduction) = self.kind else {
            // An index is correct if the term that it selects is the maximum.
            return Accuracy::from_pairs(Accuracy::sample_indices(output.indices.len()).map(
                |index| {
                    let selected = terms(index).nth(output.indices[index] as usize);
                    (
                        selected.map_or(f32::NAN, |term| term as f32),
                        Reference::exact(find_max(index)),
                    )
                },
            ));
        };
        let term_count = product(&self.shape) / product(&self.output_shape());
        Accuracy::from_samples(&output.values, |index| {
            let sum = || terms(index).fold(Sum::default(), Sum::plus);
            match reduction {
                Reduction::Max => Reference::exact(find_max(index)),
                Reduction::Min => Reference::exact(terms(index).fold(f64::INFINITY, f64::min)),
                Reduction::Mean => Reference::from_sum(sum().times(1.0 / term_count)),
                _ => Reference::from_sum(sum()),
            }
        })
    }
}
