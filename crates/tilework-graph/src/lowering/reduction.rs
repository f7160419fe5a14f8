//! Reductions and softmax.

use super::emit::Lowering;
use super::view::{View, list_axes, replace_len, resolve_axes, resolve_axis};
use crate::program::Kernel;
use crate::tensor::DataType;
use tilework_core::{Error, Result};
use tilework_ops::{ArgReduce, Extremum, Reduce, Reduction, Softmax};

impl Lowering {
    pub(super) fn reduce_listed_axes(
        &mut self,
        x: View,
        axes: Option<View>,
        reduction: Reduction,
        [keep_dims, noop_with_empty_axes]: [bool; 2],
    ) -> Result<View> {
        let axes = match resolve_axes(&self.read_optional(axes)?, x.rank())? {
            axes if axes.is_empty() && !noop_with_empty_axes => list_axes(x.rank()),
            axes => axes,
        };
        let y = self.reduce(x, &axes, reduction)?;
        if keep_dims { Ok(y) } else { self.remove_axes(y, &axes) }
    }

    /// The reduced axes stay, with length 1.
    pub(super) fn reduce(&mut self, x: View, axes: &[usize], reduction: Reduction) -> Result<View> {
        let shape = axes.iter().fold(x.shape.to_vec(), |shape, &axis| replace_len(&shape, axis, 1));
        if x.data_type != DataType::F32 {
            return self.reduce_integers(x, axes, reduction, &shape);
        }
        let positions: Vec<_> = axes.iter().map(|&axis| x.position(axis) as isize).collect();
        let (operator, input_shape) =
            (Reduce::builder(reduction).axes(&positions).build()?, x.memory_shape());
        let kernel = Kernel::other("Reduce", move |operands| {
            operator.forward_into(operands.input_tensor(0, &input_shape)?, operands.output(0))
        });
        let output = self.declare_output(DataType::F32, &shape, x.order())?;
        self.emit(kernel, &[x], output)
    }

    fn reduce_integers(
        &mut self,
        x: View,
        axes: &[usize],
        reduction: Reduction,
        shape: &[usize],
    ) -> Result<View> {
        let (min, max) = match x.data_type {
            DataType::I32 => (i32::MIN.into(), i32::MAX.into()),
            DataType::I8 => (i8::MIN.into(), i8::MAX.into()),
            DataType::U8 => (0, u8::MAX.into()),
            DataType::Bool => (0, 1),
            DataType::I64 | DataType::F32 => (i64::MIN, i64::MAX),
        };
        let (identity, combine): (i64, fn(i64, i64) -> i64) = match reduction {
            Reduction::Sum | Reduction::Mean => (0, i64::wrapping_add),
            Reduction::Max => (min, i64::max),
            Reduction::Min => (max, i64::min),
            Reduction::Product => (1, i64::wrapping_mul),
            Reduction::L2 => (0, |sum, x| sum.saturating_add(x.saturating_mul(x))),
            other => {
                return Err(Error::unsupported("reduction", format_args!("{other:?} on integers")));
            }
        };
        let line_len: usize = axes.iter().map(|&axis| x.shape[axis]).product();
        let kernel = Kernel::other("Reduce", move |operands| {
            for (index, result) in operands.output::<i64>(0).iter_mut().enumerate() {
                let line = &operands.input::<i64>(0)[index * line_len..][..line_len];
                let total = line.iter().copied().fold(identity, combine);
                *result = match reduction {
                    Reduction::Mean => total / line_len.max(1) as i64,
                    Reduction::L2 => total.isqrt(),
                    _ => total,
                };
            }
            Ok(())
        });
        let lines = self.arrange_lines(x, axes)?;
        let output = self.declare_output(DataType::I64, shape, lines.order())?;
        let output = self.emit(kernel, &[lines], output)?;
        self.cast(output, x.data_type)
    }

    /// The axis stays, with length 1.
    pub(super) fn find_extremum(
        &mut self,
        x: View,
        axis: usize,
        extremum: Extremum,
        selects_last: bool,
    ) -> Result<View> {
        let line_len = x.shape[axis];
        if line_len == 0 {
            return Err(Error::shape(
                "input",
                format_args!("at least one element on axis {axis}"),
                x.shape,
            ));
        }
        let (x, kernel) = if x.data_type == DataType::F32 {
            let builder = ArgReduce::builder(extremum).axes(&[x.position(axis) as isize]);
            let (operator, shape) =
                (builder.select_last_index(selects_last).build()?, x.memory_shape());
            let kernel = Kernel::other("ArgReduce", move |operands| {
                operator.forward_into(operands.input_tensor(0, &shape)?, operands.output(0))
            });
            (x, kernel)
        } else {
            let kernel = Kernel::other("ArgReduce", move |operands| {
                for (line, result) in
                    operands.input::<i64>(0).chunks(line_len).zip(operands.output::<i64>(0))
                {
                    // Complementing reverses the order of integers without overflow.
                    let get_key = |&index: &usize| {
                        let value =
                            if extremum == Extremum::Max { line[index] } else { !line[index] };
                        (value, if selects_last { index } else { !index })
                    };
                    *result = (0..line_len).max_by_key(get_key).unwrap_or(0) as i64;
                }
                Ok(())
            });
            (self.arrange_lines(x, &[axis])?, kernel)
        };
        let output =
            self.declare_output(DataType::I64, &replace_len(&x.shape, axis, 1), x.order())?;
        self.emit(kernel, &[x], output)
    }

    pub(super) fn softmax(&mut self, x: View, axis: i64, log: bool) -> Result<View> {
        let position = x.position(resolve_axis(axis, x.rank())?);
        let (operator, shape) =
            (Softmax::builder(position as isize).log(log).build()?, x.memory_shape());
        let kernel = Kernel::other(if log { "LogSoftmax" } else { "Softmax" }, move |operands| {
            operator.forward_into(operands.input_tensor(0, &shape)?, operands.output(0))
        });
        self.emit_like(kernel, x)
    }

    /// Adds a step whose output has the type, the shape and the order of its only input.
    pub(super) fn emit_like(&mut self, kernel: Kernel, x: View) -> Result<View> {
        let output = self.declare_output(x.data_type, &x.shape, x.order())?;
        self.emit(kernel, &[x], output)
    }
}
