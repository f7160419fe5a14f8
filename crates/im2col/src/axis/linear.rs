//! The input positions that each output's taps read.

use std::ops::Range;

/// A sliding window along one axis of an input of known length.
///
/// Output `o` reads input `o · stride + tap · dilation − pad`. On a transposed axis the roles are
/// swapped: input `i` contributes to output `i · stride + tap · dilation − pad`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub(crate) input: usize,
    pub(crate) output: usize,
    pub(crate) kernel: usize,
    pub(crate) stride: usize,
    pub(crate) dilation: usize,
    pub(crate) pad_before: isize,
    pub(crate) pad_after: isize,
    pub(crate) is_transposed: bool,
}

/// Consecutive outputs that have the same valid taps. A tap is valid if it is not in the padding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    /// The output indices.
    pub outputs: Range<usize>,
    /// The valid taps. Empty if the windows lie entirely in the padding.
    pub taps: Range<usize>,
    /// The input index under the first valid tap of the first output, or 0 if `taps` is empty.
    pub input: usize,
}

/// `len.div_ceil(step)`, without a division in the common case `step == 1`.
#[inline(always)]
fn div_ceil_by_step(len: usize, step: usize) -> usize {
    if step == 1 { len } else { len.div_ceil(step) }
}

impl Axis {
    /// The input length.
    #[inline]
    pub fn input(&self) -> usize {
        self.input
    }

    /// The output length.
    #[inline]
    pub fn output(&self) -> usize {
        self.output
    }

    /// The number of taps.
    #[inline]
    pub fn kernel(&self) -> usize {
        self.kernel
    }

    /// The distance between consecutive windows.
    #[inline]
    pub fn stride(&self) -> usize {
        self.stride
    }

    /// The distance between consecutive taps.
    #[inline]
    pub fn dilation(&self) -> usize {
        self.dilation
    }

    /// The padding `[before, after]` the input.
    #[inline]
    pub fn pad(&self) -> [isize; 2] {
        [self.pad_before, self.pad_after]
    }

    /// The input position that `tap` of `output` reads. It may be in the padding.
    #[inline]
    pub fn position(&self, output: usize, tap: usize) -> isize {
        let offset = output.wrapping_mul(self.stride).wrapping_add(tap.wrapping_mul(self.dilation));
        (offset as isize).wrapping_sub(self.pad_before)
    }

    /// The valid taps of `output`.
    #[inline]
    pub fn taps(&self, output: usize) -> Range<usize> {
        let taps = self.unnormalized_taps(output.min(self.output));
        if taps.is_empty() { 0..0 } else { taps }
    }

    /// The number of taps of `output` that read a position less than `position`.
    #[doc(hidden)]
    #[inline]
    pub fn count_taps_before(&self, output: usize, position: isize) -> usize {
        let distance = position.saturating_sub(self.position(output, 0)).max(0) as usize;
        div_ceil_by_step(distance, self.dilation).min(self.kernel)
    }

    /// As [`Self::taps`], except that an empty range keeps its position in the kernel.
    #[inline]
    fn unnormalized_taps(&self, output: usize) -> Range<usize> {
        self.count_taps_before(output, 0)..self.count_taps_before(output, self.input as isize)
    }

    /// The outputs for which `tap` is valid.
    #[doc(hidden)]
    #[inline]
    pub fn valid_output_range(&self, tap: usize) -> Range<usize> {
        let count_outputs_before = |position: isize| {
            let distance = position.saturating_sub(self.position(0, tap)).max(0) as usize;
            div_ceil_by_step(distance, self.stride).min(self.output)
        };
        count_outputs_before(0)..count_outputs_before(self.input as isize)
    }

    /// The output whose `tap` reads index `input`, if any.
    pub(crate) fn find_output(&self, input: usize, tap: usize) -> Option<usize> {
        let offset = usize::try_from(input as isize - self.position(0, tap)).ok()?;
        let output = offset / self.stride;
        (offset.is_multiple_of(self.stride) && output < self.output).then_some(output)
    }

    /// Partitions the outputs into runs: one for the interior, and one for each distinct overlap
    /// with the padding.
    #[inline]
    pub fn runs(&self) -> impl Iterator<Item = Run> + Clone + use<> {
        let (axis, mut start) = (*self, 0);
        std::iter::from_fn(move || {
            if start >= axis.output {
                return None;
            }
            let taps = axis.unnormalized_taps(start);
            // The run ends when the last tap before either boundary of the input crosses it.
            let mut len = axis.output - start;
            for (tap_count, boundary) in [(taps.start, 0), (taps.end, axis.input as isize)] {
                if tap_count > 0 {
                    let distance = (boundary - axis.position(start, tap_count - 1)) as usize;
                    len = len.min(div_ceil_by_step(distance, axis.stride));
                }
            }
            let outputs = start..start + len;
            start += len;
            Some(match taps.is_empty() {
                true => Run { outputs, taps: 0..0, input: 0 },
                false => {
                    Run { input: axis.position(outputs.start, taps.start) as usize, outputs, taps }
                }
            })
        })
    }

    /// The range of input positions that the outputs read, padding included.
    #[inline]
    pub fn footprint(&self) -> Range<isize> {
        let (last_output, last_tap) =
            (self.output.saturating_sub(1), self.kernel.saturating_sub(1));
        if !self.is_transposed {
            return self.position(0, 0)..self.position(last_output, last_tap) + 1;
        }
        let input_at = |output: isize| (output + self.pad_before).div_euclid(self.stride as isize);
        input_at(-((last_tap * self.dilation) as isize))..input_at(last_output as isize) + 1
    }
}

/// Sub-axes, for the layer crates. Their padding may be negative.
#[doc(hidden)]
impl Axis {
    /// The depth axis of an image: one input, one output and one tap.
    pub const UNIT: Self = Self {
        input: 1,
        output: 1,
        kernel: 1,
        stride: 1,
        dilation: 1,
        pad_before: 0,
        pad_after: 0,
        is_transposed: false,
    };

    /// Whether the axis belongs to a transposed convolution.
    #[inline]
    pub fn is_transposed(&self) -> bool {
        self.is_transposed
    }

    /// The same axis with its input turned into padding, so that no tap is valid.
    #[inline]
    pub fn without_input(&self) -> Self {
        Self { input: 0, pad_after: self.pad_after + self.input as isize, ..*self }
    }

    /// Restricts the axis to the outputs `first + i · step` for `i < count`, renumbered from 0 and
    /// truncated at the end of the axis. A transposed axis ignores `step`.
    #[inline]
    pub fn select(&self, first: usize, count: usize, step: usize) -> Self {
        let first = first.min(self.output);
        let remaining = self.output - first;
        let step = if self.is_transposed { 1 } else { step.clamp(1, remaining.max(1)) };
        let shift =
            if self.is_transposed { first as isize } else { -((first * self.stride) as isize) };
        Self {
            output: count.min(div_ceil_by_step(remaining, step)),
            stride: self.stride * step,
            pad_before: self.pad_before + shift,
            ..*self
        }
    }

    /// The same axis over a copy of the input `positions`, which are clipped to the padded input.
    #[inline]
    pub fn rebase(&self, positions: Range<isize>) -> Self {
        let [before, after] = self.pad().map(|pad| if self.is_transposed { 0 } else { pad.max(0) });
        let limit = self.input as isize + after;
        let start = positions.start.clamp(-before, limit);
        let end = positions.end.clamp(start, limit);
        let shift = if self.is_transposed { -start * self.stride as isize } else { start };
        Self {
            input: (end - start) as usize,
            pad_before: self.pad_before + shift,
            pad_after: self.pad_after + self.input as isize - end,
            ..*self
        }
    }

    /// The same outputs, taps and stride over a rearranged copy of the input, which has `input`
    /// elements, taps `dilation` apart, and the padding `[before, after]`.
    #[inline]
    pub fn with_input(&self, input: usize, dilation: usize, padding: [isize; 2]) -> Self {
        let [pad_before, pad_after] = padding;
        Self { input, dilation: dilation.max(1), pad_before, pad_after, ..*self }
    }
}
