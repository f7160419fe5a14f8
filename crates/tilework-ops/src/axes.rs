//! Mapping the flat indices of one tensor to offsets in another.

use crate::shape::{MAX_RANK, TensorShape};
use std::ops::Range;

/// An axis, and the distance between its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StridedAxis {
    pub len: usize,
    pub stride: usize,
}

/// Up to [`MAX_RANK`] axes, outermost first. Axes of length 1 are dropped, and adjacent axes that
/// have the offsets of a single one are merged.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StridedAxes {
    axes: [StridedAxis; MAX_RANK],
    rank: usize,
}

impl StridedAxis {
    /// One element.
    const UNIT: Self = Self { len: 1, stride: 1 };

    /// An axis of a contiguous tensor.
    #[inline]
    pub fn of(shape: &TensorShape, axis: usize) -> Self {
        Self { len: shape[axis], stride: shape.stride(axis) }
    }
}

impl FromIterator<StridedAxis> for StridedAxes {
    #[inline]
    fn from_iter<I: IntoIterator<Item = StridedAxis>>(axes: I) -> Self {
        let mut merged = Self { axes: [StridedAxis::UNIT; MAX_RANK], rank: 0 };
        for axis in axes.into_iter().filter(|axis| axis.len != 1) {
            match merged.axes[..merged.rank].last_mut() {
                Some(outer) if outer.stride == axis.len * axis.stride => {
                    *outer = StridedAxis { len: outer.len * axis.len, ..axis };
                }
                _ => {
                    merged.axes[merged.rank] = axis;
                    merged.rank += 1;
                }
            }
        }
        merged
    }
}

impl StridedAxes {
    /// The axes of `target`, with the strides of a tensor of `shape` that is broadcast to it.
    #[inline]
    pub fn broadcast(shape: &TensorShape, target: &TensorShape) -> Self {
        let describe_axis = |axis: usize| match shape.aligned_len(axis, target.len()) {
            1 => StridedAxis { len: target[axis], stride: 0 },
            _ => StridedAxis::of(shape, axis + shape.len() - target.len()),
        };
        (0..target.len()).map(describe_axis).collect()
    }

    #[inline]
    pub fn as_slice(&self) -> &[StridedAxis] {
        &self.axes[..self.rank]
    }

    /// The last axis. Without axes, it is one of length 1 and stride 1.
    #[inline]
    pub fn innermost(&self) -> StridedAxis {
        self.axes[self.rank.saturating_sub(1)]
    }

    /// The number of flat indices.
    #[inline]
    pub fn index_count(&self) -> usize {
        self.as_slice().iter().map(|axis| axis.len).product()
    }

    /// The offset of a flat index. No axis may be empty.
    #[inline]
    pub fn compute_offset(&self, index: usize) -> usize {
        compute_offset(self.as_slice(), index)
    }

    /// Splits `indices` at the ends of the innermost axis. No axis may be empty.
    #[inline]
    pub fn split_into_runs(&self, indices: Range<usize>) -> Runs<'_> {
        let (innermost, outer_axes) = (self.innermost(), &self.axes[..self.rank.saturating_sub(1)]);
        let (row, column) = match outer_axes {
            [] => (0, indices.start),
            _ => (indices.start / innermost.len, indices.start % innermost.len),
        };
        Runs { innermost, row_offsets: Offsets::new(outer_axes, row), column, indices }
    }

    /// The offsets of the flat indices from `first_index` on. No axis may be empty.
    #[inline]
    pub fn list_offsets(&self, first_index: usize) -> Offsets<'_> {
        Offsets::new(self.as_slice(), first_index)
    }
}

#[inline]
fn compute_offset(axes: &[StridedAxis], mut index: usize) -> usize {
    let Some((outermost, inner_axes)) = axes.split_first() else { return 0 };
    let mut offset = 0;
    for axis in inner_axes.iter().rev() {
        offset += index % axis.len * axis.stride;
        index /= axis.len;
    }
    offset + index * outermost.stride
}

/// The offsets of consecutive flat indices. It divides only at the ends of the innermost axis.
pub(crate) struct Offsets<'a> {
    axes: &'a [StridedAxis],
    index: usize,
    /// The first index that `offset` and `stride` do not describe.
    run_end: usize,
    offset: usize,
    stride: usize,
}

impl<'a> Offsets<'a> {
    #[inline]
    fn new(axes: &'a [StridedAxis], index: usize) -> Self {
        let stride = axes.last().map_or(0, |axis| axis.stride);
        Self { axes, index, run_end: index, offset: 0, stride }
    }

    /// The offset of the next index, which must exist.
    #[inline(always)]
    pub fn take_next(&mut self) -> usize {
        if self.index == self.run_end {
            self.offset = compute_offset(self.axes, self.index);
            self.run_end = match self.axes {
                [_, .., innermost] => self.index + innermost.len - self.index % innermost.len,
                _ => usize::MAX,
            };
        }
        let offset = self.offset;
        (self.index, self.offset) = (self.index + 1, offset + self.stride);
        offset
    }
}

/// Consecutive flat indices that differ only on the innermost axis.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub first_index: usize,
    pub first_offset: usize,
    pub len: usize,
}

/// The iterator of [`StridedAxes::split_into_runs`].
pub(crate) struct Runs<'a> {
    innermost: StridedAxis,
    row_offsets: Offsets<'a>,
    column: usize,
    indices: Range<usize>,
}

impl Iterator for Runs<'_> {
    type Item = Run;

    #[inline(always)]
    fn next(&mut self) -> Option<Run> {
        if self.indices.is_empty() {
            return None;
        }
        let run = Run {
            first_index: self.indices.start,
            first_offset: self.row_offsets.take_next() + self.column * self.innermost.stride,
            len: self.indices.len().min(self.innermost.len - self.column),
        };
        (self.indices.start, self.column) = (run.first_index + run.len, 0);
        Some(run)
    }
}
