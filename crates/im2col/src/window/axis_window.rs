//! Validation and shape inference for one spatial axis.

use super::padding::AxisPadding;
use crate::axis::{Axis, phase_tap_step};
use tilework_core::{Error, Result};

/// The limit on a kernel size, stride, dilation, padding and effective kernel size.
const MAX_WINDOW_PARAMETER: usize = isize::MAX.isqrt() as usize / 2;
/// The limit on an axis length. Within these two limits, no position overflows `isize`.
const MAX_AXIS_LENGTH: usize = isize::MAX as usize / 4;

/// The unvalidated settings of a window along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AxisSettings {
    /// The number of taps.
    pub kernel: usize,
    /// The distance between consecutive windows.
    pub stride: usize,
    /// The distance between consecutive taps.
    pub dilation: usize,
    /// The padding of the input, or of the output if the axis is transposed.
    pub padding: AxisPadding,
    /// Whether a last window that extends beyond the padding is kept.
    pub ceil_mode: bool,
    /// For a transposed axis, the extra outputs at its end. `None` for a forward axis.
    pub output_padding: Option<usize>,
}

impl AxisSettings {
    /// The identity: one tap, stride 1, and no padding.
    pub const UNIT: Self = Self {
        kernel: 1,
        stride: 1,
        dilation: 1,
        padding: AxisPadding::NONE,
        ceil_mode: false,
        output_padding: None,
    };

    /// Makes the checks that do not depend on the input. Errors call the axis `axis_name`.
    #[inline]
    pub fn validate(self, axis_name: &'static str) -> Result<AxisWindow> {
        let Self { kernel, stride, dilation, padding, output_padding, .. } = self;
        let check_range = |argument, min: usize, value: usize| {
            if (min..=MAX_WINDOW_PARAMETER).contains(&value) {
                return Ok(());
            }
            let expected = format!("{min} to {MAX_WINDOW_PARAMETER} along the {axis_name}");
            Err(Error::invalid(argument, expected, value))
        };
        check_range("kernel", 1, kernel)?;
        check_range("stride", 1, stride)?;
        check_range("dilation", 1, dilation)?;
        let window = AxisWindow { settings: self, axis_name };
        check_range("dilation × kernel", 1, window.effective_kernel_size())?;
        padding.resolve(|| 0).into_iter().try_for_each(|pad| check_range("padding", 0, pad))?;
        if let Some(output_padding) = output_padding.filter(|&extra| extra >= stride.max(dilation))
        {
            let expected = format!(
                "less than the stride ({stride}) or the dilation ({dilation}) along the {axis_name}"
            );
            return Err(Error::invalid("output_padding", expected, output_padding));
        }
        Ok(window)
    }
}

/// The validated settings of a window along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AxisWindow {
    settings: AxisSettings,
    axis_name: &'static str,
}

impl AxisWindow {
    /// The settings.
    #[inline]
    pub fn settings(&self) -> &AxisSettings {
        &self.settings
    }

    /// The distance from the first tap to the last, inclusive.
    #[inline]
    pub fn effective_kernel_size(&self) -> usize {
        (self.settings.kernel - 1) * self.settings.dilation + 1
    }

    /// The number of distinct, non-empty tap sets among the phases. A forward axis has one.
    #[inline]
    pub fn tap_set_count(&self) -> usize {
        self.tap_step().min(self.settings.kernel)
    }

    /// The kernel taps in tap set `index`, in the order of the phase's own taps. Set 0 is the
    /// largest.
    #[inline]
    pub fn tap_set(&self, index: usize) -> impl ExactSizeIterator<Item = usize> + Clone + use<> {
        let (step, is_reversed) = (self.tap_step(), self.settings.output_padding.is_some());
        let len = self.settings.kernel.saturating_sub(index).div_ceil(step);
        (0..len).map(move |tap| index + step * if is_reversed { len - 1 - tap } else { tap })
    }

    #[inline]
    fn tap_step(&self) -> usize {
        let AxisSettings { stride, dilation, output_padding, .. } = self.settings;
        output_padding.map_or(1, |_| phase_tap_step(stride, dilation))
    }

    /// The geometry of the window over an input of length `input`.
    #[inline]
    pub fn over(&self, input: usize) -> Result<Axis> {
        if !(1..=MAX_AXIS_LENGTH).contains(&input) {
            let expected = format_args!("1 to {MAX_AXIS_LENGTH}");
            return Err(Error::invalid(self.axis_name, expected, input));
        }
        let AxisSettings { kernel, stride, dilation, output_padding, .. } = self.settings;
        let (output, padding) = match output_padding {
            None => self.infer_forward_output(input)?,
            Some(output_padding) => self.infer_transposed_output(input, output_padding)?,
        };
        let [pad_before, pad_after] = padding.map(|pad| pad as isize);
        let is_transposed = output_padding.is_some();
        Ok(Axis { input, output, kernel, stride, dilation, pad_before, pad_after, is_transposed })
    }

    /// The geometry of `output` outputs over `input` elements of a longer sequence. `pad_before` relates
    /// their positions, as in [`Axis`], and may be negative.
    #[inline]
    pub fn over_part(&self, input: usize, output: usize, pad_before: isize) -> Axis {
        let AxisSettings { kernel, stride, dilation, output_padding, .. } = self.settings;
        let is_transposed = output_padding.is_some();
        Axis { kernel, stride, dilation, is_transposed, ..Axis::UNIT }
            .over_part(input, output, pad_before)
    }

    /// Returns the output length and the padding `[before, after]`.
    #[inline]
    fn infer_forward_output(&self, input: usize) -> Result<(usize, [usize; 2])> {
        let AxisSettings { stride, padding, ceil_mode, .. } = self.settings;
        let span = self.effective_kernel_size();
        let padding @ [before, after] =
            padding.resolve(|| ((input - 1) / stride * stride + span).saturating_sub(input));
        let overhang = if ceil_mode { stride - 1 } else { 0 };
        let Some(max_start) = (input + before + after + overhang).checked_sub(span) else {
            return Err(self.input_too_short_error(input, padding));
        };
        let last = if stride == 1 { max_start } else { max_start / stride };
        // As in PyTorch, `ceil_mode` adds no window that starts beyond the input.
        let starts_beyond_input = ceil_mode && last * stride >= input + before;
        Ok((last + usize::from(!starts_beyond_input), padding))
    }

    #[cold]
    fn input_too_short_error(&self, input: usize, [before, after]: [usize; 2]) -> Error {
        let AxisSettings { kernel, stride, dilation, ceil_mode, .. } = self.settings;
        let overhang = if ceil_mode { stride - 1 } else { 0 };
        let expected = format!(
            "at least {} for kernel size {kernel}, dilation {dilation} and padding [{before}, {after}]",
            self.effective_kernel_size() - before - after - overhang
        );
        Error::invalid(self.axis_name, expected, input)
    }

    /// Returns the output length and the padding `[before, after]`.
    fn infer_transposed_output(
        &self,
        input: usize,
        output_padding: usize,
    ) -> Result<(usize, [usize; 2])> {
        let (AxisSettings { stride, padding, .. }, axis_name) = (self.settings, self.axis_name);
        if input.saturating_mul(stride) > MAX_AXIS_LENGTH {
            let expected = format_args!("at most {} for stride {stride}", MAX_AXIS_LENGTH / stride);
            return Err(Error::invalid(axis_name, expected, input));
        }
        let span = self.effective_kernel_size() + output_padding;
        let amounts @ [before, after] = padding.resolve(|| span.saturating_sub(stride));
        let unpadded_output = (input - 1) * stride + span;
        match padding {
            AxisPadding::Same | AxisPadding::SameLower => Ok((input * stride, amounts)),
            _ if before + after < unpadded_output => {
                Ok((unpadded_output - before - after, amounts))
            }
            _ => {
                let expected = format_args!(
                    "a total less than the unpadded output {axis_name}, which is {unpadded_output} \
                     for input {axis_name} {input}"
                );
                Err(Error::invalid("padding", expected, format_args!("{before} + {after}")))
            }
        }
    }
}
