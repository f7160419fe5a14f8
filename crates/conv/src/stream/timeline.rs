//! Which outputs a stream can compute from the frames that it has received.
//!
//! Frames and outputs are numbered from the start of the stream.

use im2col::{AxisPadding, AxisSettings, AxisWindow};
use tilework_core::{Error, Result};

/// The part of a sequence that one call computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Step {
    pub frame_count: usize,
    pub output_count: usize,
    /// The leading padding of an axis over those frames and outputs.
    pub pad_before: isize,
}

/// The window of a one-dimensional layer, over a sequence whose length is not yet known.
#[derive(Clone, Copy, Debug)]
pub(super) struct Timeline {
    stride: i64,
    effective_kernel_size: i64,
    pad_before: i64,
    /// For a transposed layer: the outputs that are cropped from the end, less the output padding.
    pad_after: i64,
    is_transposed: bool,
}

impl Timeline {
    /// It is an error if the padding depends on the length of the sequence.
    pub fn new(window: &AxisWindow) -> Result<Self> {
        let &AxisSettings { stride, padding, output_padding, .. } = window.settings();
        let is_explicit = matches!(padding, AxisPadding::Explicit { .. });
        if !is_explicit && output_padding.is_none() && stride > 1 {
            let reason = format_args!(
                "{padding:?} with stride {stride} depends on the total length; give [left, right] instead"
            );
            return Err(Error::unsupported("padding", reason));
        }
        let extent = window.effective_kernel_size() + output_padding.unwrap_or(0);
        let [before, after] = padding.resolve(|| extent.saturating_sub(stride));
        // `Same` extends a transposed output to a whole number of strides.
        let extension = if is_explicit { 0 } else { stride.saturating_sub(extent) };
        Ok(Self {
            stride: stride as i64,
            effective_kernel_size: window.effective_kernel_size() as i64,
            pad_before: before as i64,
            pad_after: after as i64 - (output_padding.unwrap_or(0) + extension) as i64,
            is_transposed: output_padding.is_some(),
        })
    }

    pub fn has_padding(&self) -> bool {
        (self.pad_before, self.pad_after) != (0, 0)
    }

    /// The most frames in a stream. Within this limit, no position overflows.
    pub fn max_frame_count(&self) -> i64 {
        i64::MAX / 2 / self.stride
    }

    /// The output length for a whole sequence of `frame_count` frames, or 0 if it is too short.
    #[inline]
    pub fn count_outputs(&self, frame_count: i64) -> i64 {
        let Self { stride, effective_kernel_size, pad_before, pad_after, is_transposed } = *self;
        let count = match frame_count {
            0 => 0,
            _ if is_transposed => {
                (frame_count - 1) * stride + effective_kernel_size - pad_before - pad_after
            }
            _ => self.count_windows(frame_count + pad_after),
        };
        count.max(0)
    }

    /// The number of outputs that no frame from `frame_count` on can change.
    #[inline]
    pub fn count_final_outputs(&self, frame_count: i64) -> i64 {
        match frame_count {
            0 => 0,
            _ if self.is_transposed => (frame_count * self.stride - self.pad_before)
                .clamp(0, self.count_outputs(frame_count)),
            _ => self.count_windows(frame_count).max(0),
        }
    }

    /// The number of forward windows that end before frame `end`. It may be negative.
    #[inline]
    fn count_windows(&self, end: i64) -> i64 {
        let max_start = end + self.pad_before - self.effective_kernel_size;
        if self.stride == 1 { max_start + 1 } else { max_start.div_euclid(self.stride) + 1 }
    }

    /// A lower bound on the frames that the outputs from `output` on read. It may be negative.
    #[inline]
    pub fn find_first_frame(&self, output: i64) -> i64 {
        match self.is_transposed {
            true => {
                (output + self.pad_before - self.effective_kernel_size).div_euclid(self.stride) + 1
            }
            false => output * self.stride - self.pad_before,
        }
    }

    /// An upper bound on the received frames that later outputs read.
    pub fn max_history_len(&self) -> usize {
        let len = match self.is_transposed {
            true => (self.effective_kernel_size + self.pad_after.max(0)) / self.stride + 1,
            false => self.effective_kernel_size - 1,
        };
        len as usize
    }

    /// The step that follows the arrival of one frame, once the padding has passed, if that yields outputs.
    pub fn describe_steady_step(&self) -> Step {
        let (stride, extent) = (self.stride as usize, self.effective_kernel_size as usize);
        if !self.is_transposed {
            return Step { frame_count: extent, output_count: 1, pad_before: 0 };
        }
        let frame_count = extent.div_ceil(stride);
        Step {
            frame_count,
            output_count: stride,
            pad_before: ((frame_count - 1) * stride) as isize,
        }
    }

    /// The leading padding of an axis whose input 0 is `first_frame` and whose output 0 is `first_output`.
    #[inline]
    pub fn shift_padding(&self, first_frame: i64, first_output: i64) -> isize {
        let shift = match self.is_transposed {
            true => first_output - first_frame * self.stride,
            false => first_frame - first_output * self.stride,
        };
        (self.pad_before + shift) as isize
    }
}
