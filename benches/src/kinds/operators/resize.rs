//! `resize op= shape= oh= ow=`: NCHW images, with the defaults of PyTorch's `interpolate`.

use super::case::{Forward, Input, OperatorCase, Output, wrap_operator};
use crate::accuracy::{Accuracy, Reference};
use crate::data::unravel;
use crate::keys::Keys;
use crate::kinds::Problem;
use anyhow::Result;
use test_support::reference::Sum;
use test_support::reference::operators::{Tap, cubic_kernel, linear_kernel, list_filter_taps};
use tilework_ops::{Interpolation, Isa, Resize};

/// PyTorch's parameter of the cubic kernel.
const CUBIC_COEFFICIENT: f64 = -0.75;

#[derive(Clone)]
struct ResizeCase {
    interpolation: Interpolation,
    input_shape: [usize; 4],
    output_shape: [usize; 4],
}

pub(in crate::kinds) fn parse_resize(keys: &mut Keys) -> Result<Box<dyn Problem>> {
    use Interpolation::{Cubic, Linear, Nearest};
    let interpolations = [("nearest", Nearest), ("linear", Linear), ("cubic", Cubic)];
    let interpolation = keys.parse_required_choice("op", &interpolations)?;
    let input_shape @ [n, c, _, _] = keys.parse_nchw_shape("shape")?;
    let output_shape = [n, c, keys.parse_size("oh")?, keys.parse_size("ow")?];
    Ok(ResizeCase { interpolation, input_shape, output_shape }.into_problem())
}

impl ResizeCase {
    fn list_taps(&self, axis: usize, index: usize) -> Vec<Tap> {
        let (input_len, output_len) = (self.input_shape[axis], self.output_shape[axis]);
        let position = (index as f64 + 0.5) * input_len as f64 / output_len as f64 - 0.5;
        match self.interpolation {
            Interpolation::Nearest => vec![(index * input_len / output_len, 1.0)],
            Interpolation::Linear => {
                list_filter_taps(position, input_len, 1.0, false, linear_kernel)
            }
            _ => list_filter_taps(position, input_len, 1.0, false, |distance| {
                cubic_kernel(distance, CUBIC_COEFFICIENT)
            }),
        }
    }
}

impl OperatorCase for ResizeCase {
    fn input_shapes(&self) -> Vec<Vec<usize>> {
        vec![self.input_shape.to_vec()]
    }

    fn output_shape(&self) -> Vec<usize> {
        self.output_shape.to_vec()
    }

    fn build(&self, isa: Isa) -> Result<Forward> {
        Ok(wrap_operator!(
            Resize::builder(self.interpolation).sizes(&self.output_shape).isa(isa).build()?
        ))
    }

    fn measure_accuracy(&self, inputs: &[Input], output: &Output) -> Accuracy {
        Accuracy::from_samples(&output.values, |index| {
            let [n, c, y, x] = unravel(index, self.output_shape);
            let mut sum = Sum::default();
            for (row, row_weight) in self.list_taps(2, y) {
                for (column, column_weight) in self.list_taps(3, x) {
                    sum =
                        sum.plus(row_weight * column_weight * inputs[0].get(&[n, c, row, column]));
                }
            }
            Reference::from_sum(sum)
        })
    }
}
