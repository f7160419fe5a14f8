//! Pooling with PyTorch's options. Pairs are `[rows, columns]`.

use super::{Sum, Tensor};

/// The settings of a pooling layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pooling {
    /// The window's taps.
    pub kernel: [usize; 2],
    /// The step between windows.
    pub stride: [usize; 2],
    /// The step between taps.
    pub dilation: [usize; 2],
    /// `[top, left, bottom, right]`.
    pub padding: [usize; 4],
    /// Whether a last window may hang over the padded image, if it starts before the image's end.
    pub ceil_mode: bool,
    /// Whether an average counts the taps in the padding.
    pub count_include_pad: bool,
    /// A fixed divisor for averages.
    pub divisor_override: Option<usize>,
}

impl Pooling {
    /// PyTorch's defaults: windows side by side, with no padding.
    pub fn new(kernel: [usize; 2]) -> Self {
        Self {
            kernel,
            stride: kernel,
            dilation: [1; 2],
            padding: [0; 4],
            ceil_mode: false,
            count_include_pad: true,
            divisor_override: None,
        }
    }

    /// `[n, c, h, w]` of the output.
    pub fn output_shape(&self, input: [usize; 4]) -> [usize; 4] {
        let side = |axis: usize| {
            let (end, stride) = (self.padding[axis] + input[2 + axis], self.stride[axis]);
            let span = self.dilation[axis] * (self.kernel[axis] - 1) + 1;
            let overhang = if self.ceil_mode { stride - 1 } else { 0 };
            let last = (end + self.padding[2 + axis] + overhang - span) / stride;
            if self.ceil_mode && last * stride >= end { last } else { last + 1 }
        };
        [input[0], input[1], side(0), side(1)]
    }

    /// The number of taps of window `output` on `axis` whose padded coordinate is below `limit`.
    fn count_taps_below(&self, axis: usize, output: usize, limit: usize) -> usize {
        let distance = limit.saturating_sub(output * self.stride[axis]);
        distance.div_ceil(self.dilation[axis]).min(self.kernel[axis])
    }

    /// The input values in the window of an output. Taps in the padding are never visited, so the
    /// cost is bounded by the image size, however large the kernel is.
    fn iterate_window(
        self,
        input: Tensor<'_>,
        [n, c, y, x]: [usize; 4],
    ) -> impl Iterator<Item = f32> {
        let list_sources = move |axis: usize, output: usize| {
            let (start, len) = (self.padding[axis], input.shape()[2 + axis]);
            let taps = self.count_taps_below(axis, output, start)
                ..self.count_taps_below(axis, output, start + len);
            taps.map(move |tap| output * self.stride[axis] + tap * self.dilation[axis] - start)
        };
        list_sources(0, y).flat_map(move |row| {
            list_sources(1, x).map(move |column| input.at([n, c, row, column]))
        })
    }

    /// The maximum at `[n, c, y, x]`, which is NaN if any tap is.
    pub fn max_at(&self, input: Tensor, index: [usize; 4]) -> f32 {
        let select_max =
            |max: f32, value: f32| if value > max || value.is_nan() { value } else { max };
        self.iterate_window(input, index).fold(f32::NEG_INFINITY, select_max)
    }

    /// The average at `[n, c, y, x]`.
    pub fn average_at(&self, input: Tensor, index: [usize; 4]) -> Sum {
        let sum = Sum::of(self.iterate_window(input, index).map(|value| (1.0, value)));
        let count_padded_taps = |axis: usize| {
            let padded_len = self.padding[axis] + input.shape()[2 + axis] + self.padding[2 + axis];
            self.count_taps_below(axis, index[2 + axis], padded_len) as f64
        };
        let divisor = match self.divisor_override {
            Some(divisor) => divisor as f64,
            None if self.count_include_pad => count_padded_taps(0) * count_padded_taps(1),
            None => sum.terms as f64,
        };
        sum.times(1.0 / divisor)
    }
}
