//! Operators that work on each line of one axis in turn: running sums and sorting.

use super::cast::Number;
use super::emit::Lowering;
use super::view::{View, replace_len, resolve_axis};
use crate::program::Kernel;
use crate::tensor::DataType;
use std::cmp::Ordering;
use tilework_core::{Error, Result};

impl Lowering {
    /// `x` widened, with `axes` innermost.
    pub(super) fn arrange_lines(&mut self, x: View, axes: &[usize]) -> Result<View> {
        let x = self.move_inwards(x, axes)?;
        self.widen(x)
    }

    pub(super) fn accumulate(
        &mut self,
        x: View,
        axis: View,
        [is_exclusive, is_reversed]: [bool; 2],
    ) -> Result<View> {
        fn create<T: Number>(
            line_len: usize,
            is_exclusive: bool,
            is_reversed: bool,
            add: fn(T, T) -> T,
        ) -> Kernel {
            Kernel::other("CumSum", move |operands| {
                let lines = operands.input::<T>(0).chunks(line_len);
                for (line, sums) in lines.zip(operands.output::<T>(0).chunks_mut(line_len)) {
                    let mut sum = T::zeroed();
                    for index in
                        (0..line_len).map(|i| if is_reversed { line_len - 1 - i } else { i })
                    {
                        let previous = sum;
                        sum = add(sum, line[index]);
                        sums[index] = if is_exclusive { previous } else { sum };
                    }
                }
                Ok(())
            })
        }
        let axis = resolve_axis(self.read_scalar("axis", axis)?, x.rank())?;
        let kernel = match x.data_type {
            DataType::F32 => create::<f32>(x.shape[axis], is_exclusive, is_reversed, |a, b| a + b),
            _ => create(x.shape[axis], is_exclusive, is_reversed, i64::wrapping_add),
        };
        let lines = self.arrange_lines(x, &[axis])?;
        let sums = self.emit_like(kernel, lines)?;
        self.cast(sums, x.data_type)
    }

    /// Equal values keep their order, and NaN is the largest value.
    pub(super) fn select_top(
        &mut self,
        x: View,
        k: View,
        axis: i64,
        is_largest: bool,
    ) -> Result<Vec<View>> {
        fn create<T: Number>(line_len: usize, k: usize, is_largest: bool) -> Kernel {
            Kernel::other("TopK", move |operands| {
                let (values, indices) = (operands.output::<T>(0), operands.output::<i64>(1));
                let candidates = operands.output::<i64>(2);
                let outputs = values.chunks_mut(k).zip(indices.chunks_mut(k));
                for (line, (values, indices)) in
                    operands.input::<T>(0).chunks(line_len).zip(outputs)
                {
                    let compare = |&a: &i64, &b: &i64| {
                        let order = compare_with_nan_last(line[a as usize], line[b as usize]);
                        (if is_largest { order.reverse() } else { order }).then(a.cmp(&b))
                    };
                    (0..).zip(&mut *candidates).for_each(|(index, candidate)| *candidate = index);
                    candidates.select_nth_unstable_by(k - 1, compare);
                    indices.copy_from_slice(&candidates[..k]);
                    indices.sort_unstable_by(compare);
                    values
                        .iter_mut()
                        .zip(indices)
                        .for_each(|(value, index)| *value = line[*index as usize]);
                }
                Ok(())
            })
        }
        let axis = resolve_axis(axis, x.rank())?;
        let (line_len, requested) = (x.shape[axis], self.read_scalar::<i64>("k", k)?);
        let k = usize::try_from(requested).ok().filter(|&k| k <= line_len);
        let k = k.ok_or_else(|| Error::invalid("k", format_args!("0 to {line_len}"), requested))?;
        let kernel = match x.data_type {
            DataType::F32 => create::<f32>(line_len, k, is_largest),
            _ => create::<i64>(line_len, k, is_largest),
        };
        let (lines, shape) = (self.arrange_lines(x, &[axis])?, replace_len(&x.shape, axis, k));
        let values = self.declare_output(lines.data_type, &shape, lines.order())?;
        let indices = self.declare_output(DataType::I64, &shape, lines.order())?;
        let scratch = self.declare_output(
            DataType::I64,
            &[if values.len() == 0 { 0 } else { line_len }],
            &[],
        )?;
        self.emit_step(kernel, vec![lines.access()], &[values, indices, scratch], None)?;
        Ok(vec![self.cast(values, x.data_type)?, indices])
    }
}

fn compare_with_nan_last<T: Number>(a: T, b: T) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.to_f32().is_nan().cmp(&b.to_f32().is_nan()))
}
