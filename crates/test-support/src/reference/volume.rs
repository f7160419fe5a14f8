//! Convolution and pooling with three spatial axes. Triples are `[depth, rows, columns]`, and paddings
//! are `[front, top, left, back, bottom, right]`.

use super::{Convolution, Edge, Pooling, Sum, Tensor, TransposedConvolution, indices};

/// The settings of a convolution whose weights are `[k, c / groups, t, r, s]`, or of a transposed one
/// whose weights are `[c, k / groups, t, r, s]`. It sums 2-D convolutions of slices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VolumeConvolution {
    /// The distance between windows.
    pub stride: [usize; 3],
    /// The distance between taps.
    pub dilation: [usize; 3],
    /// The amount of padding.
    pub padding: [usize; 6],
    /// The values in the padding.
    pub edge: Edge,
    /// The number of channel groups.
    pub groups: usize,
    /// `Some` if the convolution is transposed.
    pub output_padding: Option<[usize; 3]>,
}

impl Default for VolumeConvolution {
    fn default() -> Self {
        let (stride, dilation, padding) = ([1; 3], [1; 3], [0; 6]);
        Self { stride, dilation, padding, edge: Edge::Zeros, groups: 1, output_padding: None }
    }
}

/// The entries of a padding for two `axes`, as `[top, left, bottom, right]`.
fn project_padding(padding: [usize; 6], [first, second]: [usize; 2]) -> [usize; 4] {
    [first, second, first + 3, second + 3].map(|side| padding[side])
}

/// The entries of a shape for two spatial `axes`.
fn project_shape(shape: [usize; 5], [first, second]: [usize; 2]) -> [usize; 4] {
    [shape[0], shape[1], shape[2 + first], shape[2 + second]]
}

impl VolumeConvolution {
    /// The settings along two `axes`.
    fn project(&self, axes: [usize; 2]) -> TransposedConvolution {
        let Self { stride, dilation, padding, edge, groups, output_padding } = *self;
        let [stride, dilation, output_padding] =
            [stride, dilation, output_padding.unwrap_or([0; 3])]
                .map(|values| axes.map(|axis| values[axis]));
        let padding = project_padding(padding, axes);
        TransposedConvolution {
            forward: Convolution { stride, dilation, padding, edge, groups },
            output_padding,
        }
    }

    /// `[n, k, d, h, w]` of the output, from the shapes of the input and the weights.
    pub fn output_shape(&self, input: [usize; 5], weights: [usize; 5]) -> [usize; 5] {
        let [[_, _, d, _], [n, k, h, w]] = [[0, 1], [1, 2]].map(|axes| {
            let (input, weights) = (project_shape(input, axes), project_shape(weights, axes));
            match self.output_padding {
                Some(_) => self.project(axes).output_shape(input, weights),
                None => self.project(axes).forward.output_shape(input, weights),
            }
        });
        [n, k, d, h, w]
    }

    /// The output at `[n, k, z, y, x]`.
    pub fn at(&self, input: Tensor<5>, weights: Tensor<5>, [n, k, z, y, x]: [usize; 5]) -> Sum {
        let (along_depth, in_slice, depth) =
            (self.project([0, 1]), self.project([1, 2]), input.shape()[2]);
        let slice_sums = (0..weights.shape()[2]).filter_map(|tap| {
            let (weights, index) = (weights.slice(tap), [n, k, y, x]);
            Some(match self.output_padding {
                Some(_) => {
                    in_slice.at(input.slice(along_depth.source(0, depth, z, tap)?), weights, index)
                }
                None => in_slice.forward.at(
                    input.slice(along_depth.forward.source(0, depth, z, tap)?),
                    weights,
                    index,
                ),
            })
        });
        slice_sums.fold(Sum::default(), |a, b| Sum {
            value: a.value + b.value,
            magnitude: a.magnitude + b.magnitude,
            terms: a.terms + b.terms,
        })
    }

    /// Every output, in NCDHW order.
    pub fn all(&self, input: Tensor<5>, weights: Tensor<5>) -> Vec<Sum> {
        let shape = self.output_shape(input.shape(), weights.shape());
        indices(shape).map(|index| self.at(input, weights, index)).collect()
    }
}

/// The settings of a pooling layer. The fields are those of [`Pooling`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are documented in `Pooling`")]
pub struct VolumePooling {
    pub kernel: [usize; 3],
    pub stride: [usize; 3],
    pub dilation: [usize; 3],
    pub padding: [usize; 6],
    pub ceil_mode: bool,
    pub count_include_pad: bool,
    pub divisor_override: Option<usize>,
}

impl VolumePooling {
    /// PyTorch's defaults: the stride is the kernel size, and there is no padding.
    pub fn new(kernel: [usize; 3]) -> Self {
        Self {
            kernel,
            stride: kernel,
            dilation: [1; 3],
            padding: [0; 6],
            ceil_mode: false,
            count_include_pad: true,
            divisor_override: None,
        }
    }

    /// `[n, c, d, h, w]` of the output.
    pub fn output_shape(&self, input: [usize; 5]) -> [usize; 5] {
        let [[_, _, d, _], [n, c, h, w]] = [[0, 1], [1, 2]].map(|axes| {
            let [kernel, stride, dilation] = [self.kernel, self.stride, self.dilation]
                .map(|values| axes.map(|axis| values[axis]));
            let (padding, ceil_mode) = (project_padding(self.padding, axes), self.ceil_mode);
            Pooling { stride, dilation, padding, ceil_mode, ..Pooling::new(kernel) }
                .output_shape(project_shape(input, axes))
        });
        [n, c, d, h, w]
    }

    /// A window's taps within the padded volume, in row-major order: the index of each within its
    /// channel and its value, or `None` in the padding.
    fn list_taps(&self, input: Tensor<5>, output: [usize; 5]) -> Vec<Option<(usize, f32)>> {
        let [_, _, size @ ..] = input.shape();
        let taps = indices(self.kernel).filter_map(|tap| {
            let position = [0, 1, 2].map(|axis| {
                (output[2 + axis] * self.stride[axis] + tap[axis] * self.dilation[axis])
                    .wrapping_sub(self.padding[axis])
            });
            let is_in_padded_volume = (0..3).all(|axis| {
                (position[axis] as isize) < (size[axis] + self.padding[3 + axis]) as isize
            });
            let ([z, y, x], is_valid) = (position, (0..3).all(|axis| position[axis] < size[axis]));
            let read =
                || ((z * size[1] + y) * size[2] + x, input.at([output[0], output[1], z, y, x]));
            is_in_padded_volume.then(|| is_valid.then(read))
        });
        taps.collect()
    }

    /// The maximum at `[n, c, z, y, x]` and its index within the channel, as in PyTorch: that of the
    /// last NaN, or else of the first maximum. It is `None` if the window is entirely padding.
    pub fn max_at(&self, input: Tensor<5>, index: [usize; 5]) -> Option<(usize, f32)> {
        let taps = self.list_taps(input, index).into_iter().flatten();
        taps.reduce(|best, tap| if tap.1 > best.1 || tap.1.is_nan() { tap } else { best })
    }

    /// The average at `[n, c, z, y, x]`.
    pub fn average_at(&self, input: Tensor<5>, index: [usize; 5]) -> Sum {
        let taps = self.list_taps(input, index);
        let sum = Sum::of(taps.iter().flatten().map(|&(_, value)| (1.0, value)));
        let count = if self.count_include_pad { taps.len() } else { sum.terms };
        sum.times(1.0 / self.divisor_override.unwrap_or(count) as f64)
    }
}
