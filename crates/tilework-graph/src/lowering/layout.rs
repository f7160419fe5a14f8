//! Changing the order of axes in memory, and reshaping with as few such changes as possible.

use super::emit::Lowering;
use super::view::{View, list_axes, list_channels_last_axes};
use crate::program::{Kernel, TensorId};
use std::ops::Range;
use tilework_core::{Error, Result};
use tilework_ops::{Layout, TensorShape, Transpose};

/// A transposition of a tensor's memory.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Reordering {
    tensor: TensorId,
    shape: TensorShape,
    permutation: Vec<usize>,
}

/// Consecutive axes before and after a reshape that have the same number of elements.
struct AxisGroup {
    /// Without the axes of length 1.
    old_axes: Vec<usize>,
    new_axes: Range<usize>,
}

impl Lowering {
    /// The same tensor with its axes in `order`.
    pub(super) fn reorder(&mut self, view: View, order: &[usize]) -> Result<View> {
        if view.has_order(order) {
            return Ok(view.relabel(order));
        }
        let permutation: Vec<_> = order.iter().map(|&axis| view.position(axis)).collect();
        let shape = view.memory_shape();
        let key = Reordering { tensor: view.tensor, shape, permutation };
        if let Some(&tensor) = self.reorderings.get(&key) {
            return Ok(view.with_tensor(tensor).relabel(order));
        }
        let output = self.declare_output(view.data_type, &view.shape, order)?;
        if view.data_type.size() == size_of::<f32>() {
            let transpose = Transpose::builder(&key.permutation).build()?;
            let kernel = Kernel::Permutation(
                "Transpose",
                Box::new(move |operands| {
                    transpose.forward_into(operands.input_tensor(0, &shape)?, operands.output(0))
                }),
            );
            self.emit(kernel, &[view], output)?;
        } else {
            let strides: Vec<_> = view.strides().iter().map(|&stride| stride as isize).collect();
            self.copy_strided("Transpose", view, 0, &strides, output)?;
        }
        self.reorderings.insert(key, output.tensor);
        Ok(output)
    }

    pub fn make_row_major(&mut self, view: View) -> Result<View> {
        self.reorder(view, &list_axes(view.rank()))
    }

    /// The same images in the layout that they already have, or else in NHWC.
    pub(super) fn arrange_images(&mut self, view: View) -> Result<(View, Layout)> {
        let channels_last = list_channels_last_axes(view.rank());
        match view.is_row_major() && !view.has_order(&channels_last) {
            true => Ok((self.make_row_major(view)?, Layout::Nchw)),
            false => Ok((self.reorder(view, &channels_last)?, Layout::Nhwc)),
        }
    }

    /// The same tensor with `axes` innermost.
    pub(super) fn move_inwards(&mut self, view: View, axes: &[usize]) -> Result<View> {
        self.reorder(view, &view.order_ending_with(axes))
    }

    /// Splitting an axis is free. So is merging axes that are consecutive in memory too.
    pub(super) fn reshape(&mut self, view: View, shape: &[usize]) -> Result<View> {
        let shape = TensorShape::new(shape)?;
        if shape.element_count() != view.len() {
            let expected = format_args!("the {} elements of {}", view.len(), view.shape);
            return Err(Error::shape("shape", expected, shape));
        }
        if view.is_row_major() {
            return Ok(View::new(view.tensor, view.data_type, shape));
        }
        let mut groups = group_axes(&view.shape, &shape);
        groups.sort_by_key(|group| group.old_axes.iter().map(|&axis| view.position(axis)).max());
        let unit_axes = (0..view.rank()).filter(|&axis| view.shape[axis] == 1);
        let long_axes = groups.iter().flat_map(|group| group.old_axes.iter().copied());
        let view = self.reorder(view, &unit_axes.chain(long_axes).collect::<Vec<_>>())?;
        let order: Vec<_> = groups.into_iter().flat_map(|group| group.new_axes).collect();
        Ok(View { shape, ..view }.relabel(&order))
    }
}

/// The smallest groups. Both shapes have the same, non-zero number of elements.
fn group_axes(old_shape: &[usize], new_shape: &[usize]) -> Vec<AxisGroup> {
    let mut old_axes = (0..old_shape.len()).filter(|&axis| old_shape[axis] != 1);
    let (mut groups, mut end) = (Vec::new(), 0);
    while end < new_shape.len() {
        let (start, mut axes) = (end, Vec::new());
        let (mut old_len, mut new_len) = (1, new_shape[end]);
        end += 1;
        while old_len != new_len {
            if old_len < new_len {
                let axis = old_axes.next().expect("the shapes have the same size");
                old_len *= old_shape[axis];
                axes.push(axis);
            } else {
                new_len *= new_shape[end];
                end += 1;
            }
        }
        groups.push(AxisGroup { old_axes: axes, new_axes: start..end });
    }
    groups
}
