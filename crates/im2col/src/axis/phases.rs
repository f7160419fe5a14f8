//! The polyphase decomposition of a transposed axis.

use super::linear::Axis;

/// The outputs of a transposed axis that are congruent modulo its stride. They form a forward
/// convolution of stride 1 with a subset of the taps, so no inserted zero is multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Phase {
    /// The forward convolution. Its kernel size is 0 if no tap contributes to these outputs.
    pub axis: Axis,
    /// The index of the phase's first output on the transposed axis.
    pub first_output: usize,
    /// The distance between the phase's outputs on the transposed axis.
    pub output_step: usize,
    /// The index of its tap set (see `AxisWindow::tap_set`), or 0 if it has no taps.
    pub tap_set: usize,
}

#[doc(hidden)]
impl Axis {
    /// The phases of the axis. A forward axis is its own only phase.
    #[inline]
    pub fn phases(&self) -> impl Iterator<Item = Phase> + Clone + use<> {
        let axis = *self;
        let phase_count = if self.is_transposed { self.stride.min(self.output) } else { 1 };
        (0..phase_count).map(move |first_output| match axis.is_transposed {
            true => axis.compute_phase(first_output),
            false => Phase { axis, first_output, output_step: 1, tap_set: 0 },
        })
    }

    /// The same window over `input` elements and `output` outputs of a longer sequence.
    #[inline]
    pub fn over_part(&self, input: usize, output: usize, pad_before: isize) -> Self {
        let axis = Self { input, output, pad_before, pad_after: 0, ..*self };
        match self.is_transposed {
            true => axis,
            false => Self { pad_after: (axis.footprint().end - input as isize).max(0), ..axis },
        }
    }

    /// A forward axis whose output length and kernel size are at least those of every phase.
    pub fn phase_upper_bound(&self) -> Self {
        if !self.is_transposed {
            return *self;
        }
        let tap_step = phase_tap_step(self.stride, self.dilation);
        Self { kernel: self.kernel.div_ceil(tap_step), ..self.compute_phase(0).axis }
    }

    /// The sub-pixel form of a transposed axis: a forward axis with one output for each group of
    /// `stride` outputs, and the index of output 0 within the first group. A group starts at an
    /// output of tap 0. A forward axis is returned unchanged.
    pub fn to_subpixel(&self) -> (Self, usize) {
        if !self.is_transposed {
            return (*self, 0);
        }
        let offset = self.pad_before.rem_euclid(self.stride as isize);
        let (output, pad_before) = (self.output + offset as usize, self.pad_before - offset);
        (Self { output, pad_before, ..*self }.compute_phase(0).axis, offset as usize)
    }

    fn compute_phase(&self, first_output: usize) -> Phase {
        let (stride, tap_step) = (self.stride as isize, phase_tap_step(self.stride, self.dilation));
        // `stride` times the input index that `tap` carries to `first_output`.
        let scaled_input =
            |tap: usize| first_output as isize + self.pad_before - (tap * self.dilation) as isize;
        let first_tap = (0..tap_step.min(self.kernel)).find(|&tap| scaled_input(tap) % stride == 0);
        let kernel = first_tap.map_or(0, |tap| (self.kernel - tap).div_ceil(tap_step));
        // The last tap of the set reads the lowest input index, so it is the phase's tap 0.
        let origin =
            first_tap.map_or(0, |tap| scaled_input(tap + (kernel - 1) * tap_step) / stride);
        let axis = Self {
            input: self.input,
            output: (self.output - first_output).div_ceil(self.stride),
            kernel,
            stride: 1,
            dilation: self.dilation / (self.stride / tap_step),
            pad_before: -origin,
            pad_after: 0,
            is_transposed: false,
        };
        Phase { axis, first_output, output_step: self.stride, tap_set: first_tap.unwrap_or(0) }
    }
}

/// The distance between the taps of one phase: `stride / gcd(stride, dilation)`.
#[inline]
pub(crate) fn phase_tap_step(stride: usize, dilation: usize) -> usize {
    if dilation == 1 { stride } else { stride / tilework_core::gcd(stride, dilation) }
}
