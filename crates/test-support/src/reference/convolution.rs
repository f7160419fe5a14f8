//! Convolution and its transpose. Pairs are `[rows, columns]`.

use super::{Sum, Tensor, indices};

/// What lies beyond an image's edge: PyTorch's padding modes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Edge {
    /// Zeros.
    #[default]
    Zeros,
    /// The image mirrored, without repeating the edge.
    Reflect,
    /// The edge, repeated.
    Replicate,
    /// The other side of the image.
    Circular,
}

impl Edge {
    /// The pixel that `position` stands for on an axis of `len`, if any.
    fn source(self, position: isize, len: usize) -> Option<usize> {
        let last = len as isize - 1;
        let source = match self {
            Self::Zeros => position,
            Self::Reflect => last - (last - position.abs()).abs(),
            Self::Replicate => position.clamp(0, last),
            Self::Circular => position.rem_euclid(last + 1),
        };
        (0..=last).contains(&source).then_some(source as usize)
    }
}

/// The settings of a convolution whose weights are `[k, c / groups, r, s]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Convolution {
    /// The step between windows.
    pub stride: [usize; 2],
    /// The step between taps.
    pub dilation: [usize; 2],
    /// `[top, left, bottom, right]`.
    pub padding: [usize; 4],
    /// What the padding holds.
    pub edge: Edge,
    /// The number of channel groups.
    pub groups: usize,
}

impl Default for Convolution {
    fn default() -> Self {
        Self { stride: [1; 2], dilation: [1; 2], padding: [0; 4], edge: Edge::Zeros, groups: 1 }
    }
}

impl Convolution {
    /// `[n, k, h, w]` of the output, from the shapes of the input and the weights.
    pub fn output_shape(&self, input: [usize; 4], weights: [usize; 4]) -> [usize; 4] {
        let side = |axis: usize| {
            let padded = input[2 + axis] + self.padding[axis] + self.padding[2 + axis];
            (padded - self.dilation[axis] * (weights[2 + axis] - 1) - 1) / self.stride[axis] + 1
        };
        [input[0], weights[0], side(0), side(1)]
    }

    /// The input row (axis 0) or column (axis 1) under a tap of an output's window, if any.
    pub fn source(&self, axis: usize, len: usize, output: usize, tap: usize) -> Option<usize> {
        let padded = output * self.stride[axis] + tap * self.dilation[axis];
        self.edge.source(padded as isize - self.padding[axis] as isize, len)
    }

    /// The output at `[n, k, y, x]`.
    pub fn at(&self, input: Tensor, weights: Tensor, [n, k, y, x]: [usize; 4]) -> Sum {
        let ([_, _, h, w], [filters, depth, r, s]) = (input.shape(), weights.shape());
        let first = k / (filters / self.groups) * depth;
        let rows = (0..r).filter_map(|i| Some((i, self.source(0, h, y, i)?)));
        Sum::of(rows.flat_map(|(i, row)| {
            let columns = (0..s).filter_map(move |j| Some((j, self.source(1, w, x, j)?)));
            columns.flat_map(move |(j, column)| {
                (0..depth)
                    .map(move |c| (weights.at([k, c, i, j]), input.at([n, first + c, row, column])))
            })
        }))
    }

    /// Every output, in NCHW order.
    pub fn all(&self, input: Tensor, weights: Tensor) -> Vec<Sum> {
        let shape = self.output_shape(input.shape(), weights.shape());
        indices(shape).map(|index| self.at(input, weights, index)).collect()
    }
}

/// The adjoint of a zero-padded convolution. Its weights are `[c, k / groups, r, s]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TransposedConvolution {
    /// The convolution that this is the adjoint of.
    pub forward: Convolution,
    /// Extra rows at the bottom and columns on the right.
    pub output_padding: [usize; 2],
}

impl TransposedConvolution {
    /// `[n, k, h, w]` of the output, from the shapes of the input and the weights.
    pub fn output_shape(&self, input: [usize; 4], weights: [usize; 4]) -> [usize; 4] {
        let Convolution { stride, dilation, padding, groups, .. } = self.forward;
        let side = |axis: usize| {
            let reach =
                (input[2 + axis] - 1) * stride[axis] + (weights[2 + axis] - 1) * dilation[axis];
            reach + 1 + self.output_padding[axis] - padding[axis] - padding[2 + axis]
        };
        [input[0], weights[1] * groups, side(0), side(1)]
    }

    /// The input row or column that a tap carries to an output, if any.
    pub fn source(&self, axis: usize, len: usize, output: usize, tap: usize) -> Option<usize> {
        let Convolution { stride, dilation, padding, .. } = self.forward;
        let start = (output + padding[axis]).checked_sub(tap * dilation[axis])?;
        let source = start / stride[axis];
        (start.is_multiple_of(stride[axis]) && source < len).then_some(source)
    }

    /// The output at `[n, k, y, x]`.
    pub fn at(&self, input: Tensor, weights: Tensor, [n, k, y, x]: [usize; 4]) -> Sum {
        let ([_, _, h, w], [channels, filters, r, s]) = (input.shape(), weights.shape());
        let depth = channels / self.forward.groups;
        let (first, k) = (k / filters * depth, k % filters);
        let rows = (0..r).filter_map(|i| Some((i, self.source(0, h, y, i)?)));
        Sum::of(rows.flat_map(|(i, row)| {
            let columns = (0..s).filter_map(move |j| Some((j, self.source(1, w, x, j)?)));
            columns.flat_map(move |(j, column)| {
                (first..first + depth)
                    .map(move |c| (weights.at([c, k, i, j]), input.at([n, c, row, column])))
            })
        }))
    }

    /// Every output, in NCHW order.
    pub fn all(&self, input: Tensor, weights: Tensor) -> Vec<Sum> {
        let shape = self.output_shape(input.shape(), weights.shape());
        indices(shape).map(|index| self.at(input, weights, index)).collect()
    }
}
