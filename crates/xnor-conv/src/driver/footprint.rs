//! The range of input pixels that a range of output pixels reads.
//!
//! A footprint consists of whole *lines*: image rows, or single pixels if the images are sequences.

use im2col::{Axis, Geometry};
use std::ops::Range;

#[derive(Clone, Copy)]
pub(super) struct Footprints {
    /// The axis that counts lines.
    axis: Axis,
    input_line_pixels: usize,
    output_line_pixels: usize,
}

impl Footprints {
    pub fn new(&Geometry { rows, columns }: &Geometry) -> Self {
        if rows.input() == 1 && rows.output() == 1 {
            return Self { axis: columns, input_line_pixels: 1, output_line_pixels: 1 };
        }
        Self {
            axis: rows,
            input_line_pixels: columns.input(),
            output_line_pixels: columns.output(),
        }
    }

    /// The input line of one sample at `position`, limited to `0..=axis.input()`.
    fn clamp_line(&self, position: isize) -> usize {
        position.clamp(0, self.axis.input() as isize) as usize
    }

    /// The footprint of `outputs`, which is not empty. Both of its ends are non-decreasing
    /// functions of those of `outputs`.
    pub fn find(&self, outputs: &Range<usize>) -> Range<usize> {
        let axis = self.axis;
        let find_boundary = |output_pixel: usize, tap: usize, offset: isize| {
            let line = output_pixel / self.output_line_pixels;
            let (sample, index) = (line / axis.output(), line % axis.output());
            let input_line = self.clamp_line(axis.position(index, tap) + offset);
            (sample * axis.input() + input_line) * self.input_line_pixels
        };
        find_boundary(outputs.start, 0, 0)..find_boundary(outputs.end - 1, axis.kernel() - 1, 1)
    }

    /// An upper bound on the footprint of any `output_count` consecutive pixels, which is at least
    /// 1, in a batch of `sample_count`.
    pub fn max_len(&self, output_count: usize, sample_count: usize) -> usize {
        let axis = self.axis;
        let line_steps = (output_count - 1).div_ceil(self.output_line_pixels);
        let sample_steps = line_steps.div_ceil(axis.output()).min(sample_count - 1);
        // The input lines from the last window of one sample to the start of the next sample.
        let sample_gap = axis.input() - self.clamp_line(axis.position(axis.output() - 1, 0));
        let window_lines = ((axis.kernel() - 1) * axis.dilation() + 1).min(axis.input());
        let line_count = (line_steps - sample_steps)
            .saturating_mul(axis.stride())
            .saturating_add(sample_steps * sample_gap.max(axis.stride().min(axis.input())))
            .saturating_add(window_lines);
        line_count.min(sample_count * axis.input()) * self.input_line_pixels
    }
}

#[cfg(test)]
mod tests {
    use super::Footprints;
    use im2col::Window;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(test_support::create_config(500))]

        #[test]
        fn max_len_bounds_every_footprint(
            (size, kernel) in ([prop_oneof![Just(1), 1..12usize], prop_oneof![Just(1), 1..12usize]], [1..4usize, 1..4]),
            (stride, dilation, padding) in ([1..7usize, 1..7], [1..4usize, 1..4], [0..6usize, 0..6, 0..6, 0..6]),
            (sample_count, output_count) in (1..5usize, 1..40usize),
        ) {
            let window = Window::new(kernel).stride(stride).dilation(dilation).padding(padding);
            let Ok(geometry) = window.over(size) else { return Ok(()) };
            let footprints = Footprints::new(&geometry);
            let pixel_count = sample_count * geometry.rows.output() * geometry.columns.output();
            for first in 0..pixel_count {
                let footprint = footprints.find(&(first..pixel_count.min(first + output_count)));
                prop_assert!(footprint.len() <= footprints.max_len(output_count, sample_count));
            }
        }
    }
}
