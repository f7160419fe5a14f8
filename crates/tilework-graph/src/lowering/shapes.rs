//! Operators that only change a tensor's shape, or repeat its elements.

use super::emit::Lowering;
use super::strided::compute_broadcast_strides;
use super::view::{View, broadcast_shapes, list_axes, resolve_axes, resolve_axis};
use crate::tensor::Tensor;
use tilework_core::{Error, Result};

impl Lowering {
    pub(super) fn read_shape(&mut self, x: View, start: i64, end: i64) -> Result<View> {
        let rank = x.rank() as i64;
        let [start, end] = [start, end]
            .map(|axis| if axis < 0 { axis + rank } else { axis }.clamp(0, rank) as usize);
        let dimensions = x.shape[start..end.max(start)].iter().map(|&len| len as i64);
        self.declare_constant(Tensor::vector(dimensions.collect::<Vec<_>>()))
    }

    /// In `shape`, −1 is the length that is left, and 0 is the input's unless `allow_zero`.
    pub(super) fn reshape_with_placeholders(
        &mut self,
        x: View,
        shape: View,
        allow_zero: bool,
    ) -> Result<View> {
        let lengths: Vec<i64> = self.read(shape)?;
        let error = || {
            let expected = format_args!("a shape for the {} elements of {}", x.len(), x.shape);
            Error::shape("shape", expected, format_args!("{:?}", &lengths[..lengths.len().min(16)]))
        };
        let inferred_axis = lengths.iter().position(|&len| len == -1);
        let resolved = lengths.iter().enumerate().map(|(axis, &len)| match len {
            0 if !allow_zero => x.shape.get(axis).copied(),
            _ if Some(axis) == inferred_axis => Some(1),
            _ => usize::try_from(len).ok(),
        });
        let mut shape: Vec<usize> = resolved.collect::<Option<_>>().ok_or_else(error)?;
        if let Some(axis) = inferred_axis {
            let known_len =
                shape.iter().fold(1, |product: usize, &len| product.saturating_mul(len));
            let quotient = x.len().checked_div(known_len);
            shape[axis] = quotient.filter(|len| len * known_len == x.len()).ok_or_else(error)?;
        }
        self.reshape(x, &shape)
    }

    pub(super) fn flatten(&mut self, x: View, axis: i64) -> Result<View> {
        let axis = if axis == x.rank() as i64 { x.rank() } else { resolve_axis(axis, x.rank())? };
        let (outer, inner) = x.shape.split_at(axis);
        self.reshape(x, &[outer.iter().product(), inner.iter().product()])
    }

    pub(super) fn squeeze(&mut self, x: View, axes: Option<View>) -> Result<View> {
        let axes = match resolve_axes(&self.read_optional(axes)?, x.rank())? {
            axes if axes.is_empty() => (0..x.rank()).filter(|&axis| x.shape[axis] == 1).collect(),
            axes => axes,
        };
        match axes.iter().find(|&&axis| x.shape[axis] != 1) {
            Some(axis) => {
                Err(Error::shape("input", format_args!("length 1 on axis {axis}"), x.shape))
            }
            None => self.remove_axes(x, &axes),
        }
    }

    /// Removes `axes`, which have length 1.
    pub(super) fn remove_axes(&mut self, x: View, axes: &[usize]) -> Result<View> {
        let kept_axes = (0..x.rank()).filter(|axis| !axes.contains(axis));
        self.reshape(x, &kept_axes.map(|axis| x.shape[axis]).collect::<Vec<_>>())
    }

    pub(super) fn unsqueeze(&mut self, x: View, axes: View) -> Result<View> {
        let rank = x.rank() + axes.len();
        if rank > tilework_ops::MAX_RANK {
            return Err(Error::invalid(
                "axes",
                format_args!("a rank of at most {}", tilework_ops::MAX_RANK),
                rank,
            ));
        }
        let mut axes = resolve_axes(&self.read(axes)?, rank)?;
        axes.sort_unstable();
        let mut shape = x.shape.to_vec();
        axes.into_iter().for_each(|axis| shape.insert(axis, 1));
        self.reshape(x, &shape)
    }

    pub(super) fn expand(&mut self, x: View, shape: &[usize]) -> Result<View> {
        let shape = broadcast_shapes(&x.shape, shape)?;
        if shape.element_count() == x.len() {
            return self.reshape(x, &shape);
        }
        let x = x.extend_rank(shape.len())?;
        let order = if x.is_row_major() { list_axes(x.rank()) } else { x.order().to_vec() };
        let output = self.declare_output(x.data_type, &shape, &order)?;
        self.copy_strided("Expand", x, 0, &compute_broadcast_strides(&x, x.rank()), output)
    }

    pub(super) fn tile(&mut self, x: View, repeats: View) -> Result<View> {
        let repeats = self.read_lengths("repeats", repeats)?;
        if repeats.len() != x.rank() {
            return Err(Error::Length {
                argument: "repeats",
                expected: x.rank(),
                actual: repeats.len(),
            });
        }
        // Each axis in turn gets a new axis before it, which is expanded and merged into it.
        repeats.iter().enumerate().try_fold(x, |x, (axis, &count)| {
            let (outer, inner) = x.shape.split_at(axis);
            let (outer_len, inner_len) = (outer.iter().product(), inner.iter().product());
            let mut shape = x.shape.to_vec();
            shape[axis] = shape[axis].saturating_mul(count);
            let rows = self.reshape(x, &[outer_len, 1, inner_len])?;
            let repeated = self.expand(rows, &[outer_len, count, inner_len])?;
            self.reshape(repeated, &shape)
        })
    }
}
