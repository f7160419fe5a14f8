//! Element-wise operators on integers, which are computed in i64 and wrap to their own type.

use super::emit::Lowering;
use super::strided::{StridedLoop, compute_broadcast_strides};
use super::view::View;
use crate::graph::is_comparison;
use crate::program::Kernel;
use crate::tensor::DataType;
use tilework_core::{Error, Result};
use tilework_ops::{Binary, Unary};

/// A function that returns `None` for a division by zero.
pub(super) type IntegerFunction<const N: usize> = fn([i64; N]) -> Option<i64>;

impl Lowering {
    pub(super) fn unary_integer(&mut self, function: Unary, x: View) -> Result<View> {
        let (name, function): (_, IntegerFunction<1>) = match function {
            Unary::Neg => ("Neg", |[x]| Some(x.wrapping_neg())),
            Unary::Abs => ("Abs", |[x]| Some(x.wrapping_abs())),
            Unary::Sign => ("Sign", |[x]| Some(x.signum())),
            _ => return Err(Error::invalid("type", DataType::F32, x.data_type)),
        };
        self.map_integers(name, [x], x.data_type, function)
    }

    pub(super) fn binary_integer(&mut self, function: Binary, a: View, b: View) -> Result<View> {
        if b.data_type == DataType::F32 {
            let base = self.cast(a, DataType::F32)?;
            let power = self.binary(function, base, b)?;
            return self.truncate_power(power, a.data_type);
        }
        let data_type = if is_comparison(function) { DataType::Bool } else { a.data_type };
        let (name, function) = select_integer_function(function)?;
        self.map_integers(name, [a, b], data_type, function)
    }

    /// Applies `function` to the broadcast `inputs`, and converts its results to `data_type`.
    pub(super) fn map_integers<const N: usize>(
        &mut self,
        name: &'static str,
        mut inputs: [View; N],
        data_type: DataType,
        function: IntegerFunction<N>,
    ) -> Result<View> {
        let (shape, order) = self.plan_broadcast(&inputs)?;
        for input in &mut inputs {
            *input = self.widen(*input)?;
        }
        let output = self.declare_output(DataType::I64, &shape, &order)?;
        let strides = inputs.map(|input| compute_broadcast_strides(&input, shape.len()));
        let rows = StridedLoop::new(&output, strides.each_ref().map(Vec::as_slice));
        let kernel = Kernel::other(name, move |operands| {
            let inputs: [&[i64]; N] = std::array::from_fn(|index| operands.input(index));
            let (strides, mut is_defined) = (rows.inner_strides(), true);
            rows.for_each_row(operands.output(0), |row, offsets| {
                for (column, element) in (0..).zip(row) {
                    let read = |i: usize| inputs[i][(offsets[i] + column * strides[i]) as usize];
                    let result = function(std::array::from_fn(read));
                    is_defined &= result.is_some();
                    *element = result.unwrap_or(0);
                }
            });
            if is_defined {
                Ok(())
            } else {
                Err(Error::invalid("divisor", "a non-zero integer", 0))
            }
        });
        let output = self.emit(kernel, &inputs, output)?;
        self.cast(output, data_type)
    }

    /// Truncates a power that was computed in f32, where an exact integer may be a few ulps too small.
    fn truncate_power(&mut self, power: View, data_type: DataType) -> Result<View> {
        let nearest = self.unary(Unary::Round, power)?;
        let ratio = self.binary(Binary::Div, power, nearest)?;
        let is_exact = self.binary_scalar(Binary::Greater, ratio, 1.0 - 4.0 * f32::EPSILON)?;
        let power = self.select(is_exact, nearest, power)?;
        self.cast(power, data_type)
    }
}

pub(super) fn select_integer_function(
    function: Binary,
) -> Result<(&'static str, IntegerFunction<2>)> {
    Ok(match function {
        Binary::Add => ("Add", |[a, b]| Some(a.wrapping_add(b))),
        Binary::Sub => ("Sub", |[a, b]| Some(a.wrapping_sub(b))),
        Binary::Mul => ("Mul", |[a, b]| Some(a.wrapping_mul(b))),
        Binary::Div => ("Div", |[a, b]| (b != 0).then(|| a.wrapping_div(b))),
        Binary::Pow => ("Pow", |[a, b]| compute_power(a, b)),
        Binary::Fmod => ("Fmod", |[a, b]| (b != 0).then(|| a.wrapping_rem(b))),
        Binary::Remainder => ("Remainder", |[a, b]| {
            let remainder = (b != 0).then(|| a.wrapping_rem(b))?;
            Some(if remainder != 0 && (remainder < 0) != (b < 0) {
                remainder + b
            } else {
                remainder
            })
        }),
        Binary::Min => ("Min", |[a, b]| Some(a.min(b))),
        Binary::Max => ("Max", |[a, b]| Some(a.max(b))),
        Binary::Prelu => ("Prelu", |[a, b]| Some(if a < 0 { a.wrapping_mul(b) } else { a })),
        Binary::Equal => ("Equal", |[a, b]| Some((a == b).into())),
        Binary::Less => ("Less", |[a, b]| Some((a < b).into())),
        Binary::LessOrEqual => ("LessOrEqual", |[a, b]| Some((a <= b).into())),
        Binary::Greater => ("Greater", |[a, b]| Some((a > b).into())),
        Binary::GreaterOrEqual => ("GreaterOrEqual", |[a, b]| Some((a >= b).into())),
        _ => return Err(Error::unsupported("function", format_args!("{function:?} on integers"))),
    })
}

/// A negative exponent gives the truncated reciprocal.
fn compute_power(base: i64, exponent: i64) -> Option<i64> {
    match (u32::try_from(exponent), base) {
        (Ok(exponent), _) => Some(base.wrapping_pow(exponent)),
        (_, 1 | -1) => Some(if exponent % 2 == 0 { 1 } else { base }),
        (_, 0) if exponent < 0 => None,
        _ => Some(0),
    }
}
