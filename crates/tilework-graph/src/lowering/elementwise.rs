//! Element-wise operators. Those on f32 and booleans become chains.

use super::emit::Lowering;
use super::view::{View, broadcast_shapes};
use crate::graph::is_comparison;
use crate::program::{Chain, ChainStep, Kernel};
use crate::tensor::DataType::{Bool, F32};
use tilework_core::{Activation, Error, Result};
use tilework_ops::{Binary, Operand, TensorShape, Unary};

impl Lowering {
    pub(super) fn unary(&mut self, function: Unary, x: View) -> Result<View> {
        if !matches!(x.data_type, F32 | Bool) {
            return self.unary_integer(function, x);
        }
        let y = self.emit_chain(&[x], |_| ChainStep::Unary(function))?;
        if matches!(function, Unary::Not | Unary::IsNan) {
            self.cast_truth_values(y)
        } else {
            Ok(y)
        }
    }

    pub(super) fn activation(&mut self, activation: &Activation, x: View) -> Result<View> {
        match activation {
            Activation::Identity => Ok(x),
            Activation::Prelu { .. } => Err(Error::unsupported("activation", "use Binary::Prelu")),
            Activation::Relu if x.data_type != F32 => {
                self.map_integers("Relu", [x], x.data_type, |[x]| Some(x.max(0)))
            }
            _ => self.emit_chain(&[x], |_| ChainStep::Activation(activation.clone())),
        }
    }

    pub(super) fn binary(&mut self, function: Binary, a: View, b: View) -> Result<View> {
        if !matches!(a.data_type, F32 | Bool) {
            return self.binary_integer(function, a, b);
        }
        let is_reversed = self.find_scalar(&a).is_some() || a.len() < b.len();
        let inputs = if is_reversed { [b, a] } else { [a, b] };
        let y = self.emit_chain(&inputs, |operands| match (function, operands[1]) {
            (Binary::Prelu, Operand::Scalar(slope)) if !is_reversed && slope.is_finite() => {
                ChainStep::Activation(Activation::LeakyRelu { slope })
            }
            (_, operand) => ChainStep::Binary { function, operand, is_reversed },
        })?;
        if a.data_type == Bool || is_comparison(function) {
            self.cast_truth_values(y)
        } else {
            Ok(y)
        }
    }

    /// `function(x, value)` on f32.
    pub(super) fn binary_scalar(&mut self, function: Binary, x: View, value: f32) -> Result<View> {
        let scalar = self.declare_scalar(value)?;
        self.binary(function, x, scalar)
    }

    pub(super) fn scale(&mut self, x: View, factor: f32) -> Result<View> {
        if factor == 1.0 { Ok(x) } else { self.binary_scalar(Binary::Mul, x, factor) }
    }

    /// `x · scale + bias`, without the parts that are omitted.
    pub(super) fn scale_and_shift(
        &mut self,
        x: View,
        scale: Option<View>,
        bias: Option<View>,
    ) -> Result<View> {
        if let (Some(scale), Some(bias)) = (scale, bias) {
            return self.emit_chain(&[x, scale, bias], |operands| ChainStep::MulAdd {
                scale: operands[1],
                shift: operands[2],
            });
        }
        let x = scale.map_or(Ok(x), |scale| self.binary(Binary::Mul, x, scale))?;
        bias.map_or(Ok(x), |bias| self.binary(Binary::Add, x, bias))
    }

    pub(super) fn select(
        &mut self,
        condition: View,
        if_true: View,
        if_false: View,
    ) -> Result<View> {
        let inputs = [condition, if_true, if_false];
        if if_true.data_type != F32 {
            let select = |[condition, a, b]: [i64; 3]| Some(if condition != 0 { a } else { b });
            return self.map_integers("Where", inputs, if_true.data_type, select);
        }
        self.emit_chain(&inputs, |operands| ChainStep::Select {
            if_true: operands[1],
            if_false: operands[2],
        })
    }

    pub(super) fn clip(&mut self, x: View, min: Option<View>, max: Option<View>) -> Result<View> {
        let find_bound = |bound: Option<View>, default: f32| match bound {
            Some(bound) => self.find_scalar(&bound),
            None => Some(default),
        };
        if x.data_type == F32
            && let Some(min) = find_bound(min, f32::NEG_INFINITY)
            && let Some(max) = find_bound(max, f32::INFINITY)
            && min <= max
        {
            return self.activation(&Activation::Clamp { min, max }, x);
        }
        [(Binary::Max, min), (Binary::Min, max)].into_iter().try_fold(x, |x, (function, bound)| {
            let Some(bound) = bound else { return Ok(x) };
            let bound = self.reshape(bound, &[])?;
            self.binary(function, x, bound)
        })
    }

    /// The shape that `inputs` broadcast to, and the order that the fewest elements must move for.
    pub(super) fn plan_broadcast(&self, inputs: &[View]) -> Result<(TensorShape, Vec<usize>)> {
        let mut shape = inputs[0].shape;
        for input in &inputs[1..] {
            shape = broadcast_shapes(&shape, &input.shape)?;
        }
        // Among equals, the latest tensor has the order that the following layers will need too.
        let get_priority =
            |view: &&View| (view.len(), self.find_constant(view).is_none(), view.tensor);
        let largest = inputs.iter().max_by_key(get_priority).expect("there is an input");
        Ok((shape, largest.extend_rank(shape.len())?.order().to_vec()))
    }

    /// Adds a chain of one step, whose value is input 0. `create_step` gets an operand for each input.
    fn emit_chain(
        &mut self,
        inputs: &[View],
        create_step: impl FnOnce(&[Operand]) -> ChainStep,
    ) -> Result<View> {
        let (shape, order) = self.plan_broadcast(inputs)?;
        let (mut tensors, mut input_shapes, mut operands) =
            (Vec::<View>::new(), Vec::new(), Vec::new());
        for &input in inputs {
            let input = self.cast(input, F32)?.extend_rank(shape.len())?;
            let input = self.reorder(input, &order)?;
            let is_same = |other: &View| (other.tensor, other.shape) == (input.tensor, input.shape);
            operands.push(match (self.find_scalar(&input), tensors.iter().position(is_same)) {
                (_, Some(0)) => Operand::Value,
                (_, Some(index)) => Operand::Input(index),
                (Some(value), None) if !tensors.is_empty() => Operand::Scalar(value),
                _ => {
                    input_shapes.push(input.memory_shape());
                    tensors.push(input);
                    Operand::Input(tensors.len() - 1)
                }
            });
        }
        let output = self.declare_output(F32, &shape, &order)?;
        let (steps, shape) = (vec![create_step(&operands)], output.memory_shape());
        self.emit(
            Kernel::Chain(Chain { steps, input_shapes, shape, is_in_place: false }),
            &tensors,
            output,
        )
    }
}
