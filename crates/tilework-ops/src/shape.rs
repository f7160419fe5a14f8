//! Shapes, axis arguments and broadcasting.

use im2col::Layout;
use std::fmt;
use std::ops::{Deref, Range};
use tilework_core::{Error, Result, check};

/// The most axes that a tensor can have.
pub const MAX_RANK: usize = 8;

/// The dimensions of a tensor, outermost first. It dereferences to `[usize]`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TensorShape {
    /// The entries from `rank` on are 0.
    dimensions: [usize; MAX_RANK],
    rank: usize,
    element_count: usize,
}

impl TensorShape {
    /// It is an error if the rank exceeds [`MAX_RANK`], or the size overflows the address space.
    #[inline]
    pub fn new(dimensions: &[usize]) -> Result<Self> {
        Self::from_argument("shape", dimensions)
    }

    /// As [`new`](Self::new), with errors that name `argument`.
    ///
    /// The product of any of the dimensions fits `isize`, even if another dimension is 0.
    #[inline]
    pub(crate) fn from_argument(argument: &'static str, dimensions: &[usize]) -> Result<Self> {
        let rank = check_rank(argument, dimensions.len())?;
        let nonzero_product =
            dimensions.iter().fold(1usize, |product, &len| product.saturating_mul(len.max(1)));
        check::size(argument, &[nonzero_product])
            .map_err(|_| Error::overflow(argument, dimensions))?;
        Ok(Self {
            dimensions: std::array::from_fn(|axis| dimensions.get(axis).copied().unwrap_or(0)),
            rank,
            element_count: if dimensions.contains(&0) { 0 } else { nonzero_product },
        })
    }

    /// The output shape of `rank` axes, at most [`MAX_RANK`], with the lengths `compute_len(axis)`.
    pub(crate) fn from_fn(
        rank: usize,
        mut compute_len: impl FnMut(usize) -> Result<usize>,
    ) -> Result<Self> {
        let mut dimensions = [0; MAX_RANK];
        for (axis, len) in dimensions[..rank].iter_mut().enumerate() {
            *len = compute_len(axis)?;
        }
        Self::from_argument("output", &dimensions[..rank])
    }

    /// The product of the dimensions.
    #[inline]
    pub fn element_count(&self) -> usize {
        self.element_count
    }

    /// The product of the dimensions of `axes`.
    #[inline]
    pub(crate) fn count_elements(&self, axes: Range<usize>) -> usize {
        self[axes].iter().product()
    }

    /// The stride of `axis` in a contiguous tensor.
    #[inline]
    pub(crate) fn stride(&self, axis: usize) -> usize {
        self.count_elements(axis + 1..self.rank)
    }

    /// The length of the axis that broadcasting aligns with `axis` of a tensor of `rank`.
    #[inline]
    pub(crate) fn aligned_len(&self, axis: usize, rank: usize) -> usize {
        (axis + self.rank).checked_sub(rank).map_or(1, |axis| self[axis])
    }

    /// The shape that both broadcast to. An error names `other` as `argument`.
    #[doc(hidden)]
    pub fn broadcast(&self, argument: &'static str, other: &Self) -> Result<Self> {
        let rank = self.rank.max(other.rank);
        Self::from_fn(rank, |axis| {
            match (self.aligned_len(axis, rank), other.aligned_len(axis, rank)) {
                (1, len) | (len, 1) => Ok(len),
                (len, other_len) if len == other_len => Ok(len),
                _ => {
                    let expected = format_args!("a shape that broadcasts with {self}");
                    Err(Error::shape(argument, expected, other))
                }
            }
        })
    }

    /// Checks that this shape, which an error names `argument`, broadcasts to `target`.
    pub(crate) fn check_broadcasts_to(&self, argument: &'static str, target: &Self) -> Result<()> {
        let mut pairs = self.iter().rev().zip(target.iter().rev());
        if self.rank <= target.rank && pairs.all(|(&len, &target)| len == 1 || len == target) {
            return Ok(());
        }
        Err(Error::shape(argument, format_args!("a shape that broadcasts to {target}"), self))
    }

    /// Checks that the input has the `rank` that the operator's settings imply.
    pub(crate) fn check_input_rank(&self, rank: usize) -> Result<()> {
        match self.rank == rank {
            true => Ok(()),
            false => Err(Error::shape("input", format_args!("{rank} axes"), self)),
        }
    }

    /// The index of `axis`, which counts from the end if it is negative.
    pub(crate) fn resolve_axis(&self, argument: &'static str, axis: isize) -> Result<usize> {
        let index = if axis < 0 { self.rank.wrapping_add_signed(axis) } else { axis as usize };
        if index < self.rank {
            return Ok(index);
        }
        Err(Error::invalid(argument, format_args!("an axis of the input's shape {self}"), axis))
    }

    /// The channel axis in `layout`, after checking that it has `channel_count` elements.
    pub(crate) fn find_channel_axis(&self, layout: Layout, channel_count: usize) -> Result<usize> {
        let axis = match layout {
            Layout::Nchw => 1,
            Layout::Nhwc => self.rank.saturating_sub(1).max(1),
        };
        if self.get(axis) == Some(&channel_count) {
            return Ok(axis);
        }
        Err(Error::shape("input", format_args!("{channel_count} channels on axis {axis}"), self))
    }
}

/// Returns `rank`, or an error that names `argument` if it exceeds [`MAX_RANK`].
#[inline]
pub(crate) fn check_rank(argument: &'static str, rank: usize) -> Result<usize> {
    if rank <= MAX_RANK {
        return Ok(rank);
    }
    Err(Error::unsupported(argument, format_args!("{rank} axes exceed the limit of {MAX_RANK}")))
}

impl Deref for TensorShape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.dimensions[..self.rank]
    }
}

impl fmt::Debug for TensorShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&**self, f)
    }
}

impl fmt::Display for TensorShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
