//! A shape and an axis order for a flat tensor.

use crate::program::{Access, TensorId};
use crate::tensor::DataType;
use tilework_core::{Error, Result};
use tilework_ops::{MAX_RANK, TensorShape};

/// A tensor as an operator sees it. In memory it is contiguous, with its axes in `order`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct View {
    pub tensor: TensorId,
    pub data_type: DataType,
    pub shape: TensorShape,
    pub(super) order: [usize; MAX_RANK],
}

impl View {
    /// A view in row-major order.
    pub fn new(tensor: TensorId, data_type: DataType, shape: TensorShape) -> Self {
        Self { tensor, data_type, shape, order: std::array::from_fn(|axis| axis) }
    }

    /// The same shape and order on another tensor of the same type and length.
    pub fn with_tensor(self, tensor: TensorId) -> Self {
        Self { tensor, ..self }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn len(&self) -> usize {
        self.shape.element_count()
    }

    pub fn access(&self) -> Access {
        Access::contiguous(self.tensor)
    }

    /// The axes in memory order, outermost first.
    pub fn order(&self) -> &[usize] {
        &self.order[..self.rank()]
    }

    /// The same memory, declared to have its axes in `order`.
    pub fn relabel(mut self, order: &[usize]) -> Self {
        self.order[..order.len()].copy_from_slice(order);
        self
    }

    /// Whether the elements are where they would be in `order`.
    pub fn has_order(&self, order: &[usize]) -> bool {
        let is_long = |axis: &&usize| self.shape[**axis] != 1;
        self.len() == 0 || self.order().iter().filter(is_long).eq(order.iter().filter(is_long))
    }

    pub fn is_row_major(&self) -> bool {
        self.has_order(&list_axes(self.rank()))
    }

    /// The position of `axis` in memory order.
    pub fn position(&self, axis: usize) -> usize {
        self.order().iter().position(|&other| other == axis).expect("the axis is below the rank")
    }

    /// `values`, which has an entry for each axis, in memory order.
    pub fn to_memory_order<T: Copy>(self, values: &[T]) -> Vec<T> {
        self.order().iter().map(|&axis| values[axis]).collect()
    }

    pub fn memory_shape(&self) -> TensorShape {
        TensorShape::new(&self.to_memory_order(&self.shape))
            .expect("a permutation has the same size")
    }

    /// Each axis's stride, in elements.
    pub fn strides(&self) -> Vec<usize> {
        let (mut strides, mut stride) = (vec![0; self.rank()], 1);
        for &axis in self.order().iter().rev() {
            strides[axis] = stride;
            stride *= self.shape[axis];
        }
        strides
    }

    /// The order in which `axes` are innermost, and the others keep their relative order.
    pub fn order_ending_with(&self, axes: &[usize]) -> Vec<usize> {
        self.order().iter().filter(|axis| !axes.contains(axis)).chain(axes).copied().collect()
    }

    /// Axis `i` of the result is axis `permutation[i]`.
    pub fn transpose(&self, permutation: &[usize]) -> Result<Self> {
        let rank = self.rank();
        let find = |axis: &usize| permutation.iter().position(|other| other == axis);
        let order: Option<Vec<_>> = self.order().iter().map(find).collect();
        let Some(order) = order.filter(|_| permutation.len() == rank) else {
            let expected = format_args!("a permutation of the axes of the shape {}", self.shape);
            return Err(Error::invalid("perm", expected, format_args!("{permutation:?}")));
        };
        let shape: Vec<_> = permutation.iter().map(|&axis| self.shape[axis]).collect();
        Ok(Self { shape: TensorShape::new(&shape)?, ..*self }.relabel(&order))
    }

    /// Swaps the last two axes, which exist.
    pub fn transpose_matrices(&self) -> Result<Self> {
        let mut permutation = list_axes(self.rank());
        permutation.swap(self.rank() - 2, self.rank() - 1);
        self.transpose(&permutation)
    }

    /// Prepends axes of length 1, up to `rank`.
    pub fn extend_rank(&self, rank: usize) -> Result<Self> {
        let added_count = rank.saturating_sub(self.rank());
        let shape = TensorShape::new(&[&vec![1; added_count], &self.shape[..]].concat())?;
        let shifted_order = self.order().iter().map(|axis| axis + added_count);
        let order: Vec<_> = (0..added_count).chain(shifted_order).collect();
        Ok(Self { shape, ..*self }.relabel(&order))
    }

    /// Checks that the rank is in `ranks`.
    pub fn check_rank(
        &self,
        argument: &'static str,
        ranks: std::ops::RangeInclusive<usize>,
    ) -> Result<()> {
        let expected = match (*ranks.start(), *ranks.end()) {
            _ if ranks.contains(&self.rank()) => return Ok(()),
            (min, max) if min == max => format!("{min} axes"),
            (min, max) => format!("{min} to {max} axes"),
        };
        Err(Error::shape(argument, expected, self.shape))
    }
}

/// The row-major order of `rank` axes.
pub(super) fn list_axes(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}

/// The order in which axis 1 of `rank` axes is innermost.
pub(super) fn list_channels_last_axes(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// The index that `index` names among `len`, where a negative one counts from the end.
pub(super) fn resolve_index(argument: &'static str, index: i64, len: usize) -> Result<usize> {
    let resolved = if index < 0 { index + len as i64 } else { index };
    let error = || Error::invalid(argument, format_args!("-{len} to {}", len as i64 - 1), index);
    usize::try_from(resolved).ok().filter(|&index| index < len).ok_or_else(error)
}

pub(crate) fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    resolve_index("axis", axis, rank)
}

/// As [`resolve_axis`], for a list without repetitions.
pub(super) fn resolve_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut resolved = Vec::new();
    for &axis in axes {
        let index = resolve_index("axes", axis, rank)?;
        if resolved.contains(&index) {
            return Err(Error::invalid("axes", "distinct axes", format_args!("{axis} twice")));
        }
        resolved.push(index);
    }
    Ok(resolved)
}

/// The shape that both broadcast to, as in NumPy.
pub(super) fn broadcast_shapes(a: &[usize], b: &[usize]) -> Result<TensorShape> {
    TensorShape::new(a)?.broadcast("inputs", &TensorShape::new(b)?)
}

/// `shape` with `len` as the length of `axis`.
pub(super) fn replace_len(shape: &[usize], axis: usize, len: usize) -> Vec<usize> {
    let mut shape = shape.to_vec();
    shape[axis] = len;
    shape
}
