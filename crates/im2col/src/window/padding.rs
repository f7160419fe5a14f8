//! The amount of padding, and the values in it.

use crate::axis::Axis;
use tilework_core::{Error, Result};

/// The amount of padding around an image.
///
/// It converts from one number for all sides, from `[rows, columns]`, and from ONNX's
/// `[top, left, bottom, right]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Padding {
    /// A number of pixels for each side.
    Explicit {
        /// Above the first row.
        top: usize,
        /// Below the last row.
        bottom: usize,
        /// Before the first column.
        left: usize,
        /// After the last column.
        right: usize,
    },
    /// The least that gives an output length of ⌈input / stride⌉, or input × stride if transposed.
    /// An odd pixel goes at the end, as in PyTorch, TensorFlow and ONNX's `SAME_UPPER`.
    Same,
    /// As `Same`, with an odd pixel at the start: ONNX's `SAME_LOWER`.
    SameLower,
    /// No padding.
    Valid,
}

impl From<usize> for Padding {
    fn from(all_sides: usize) -> Self {
        [all_sides; 4].into()
    }
}

impl From<[usize; 2]> for Padding {
    fn from([rows, columns]: [usize; 2]) -> Self {
        [rows, columns, rows, columns].into()
    }
}

impl From<[usize; 4]> for Padding {
    fn from([top, left, bottom, right]: [usize; 4]) -> Self {
        Self::Explicit { top, bottom, left, right }
    }
}

impl Padding {
    /// The padding of the `[height, width]` axes.
    #[doc(hidden)]
    pub fn per_axis(self) -> [AxisPadding; 2] {
        match self {
            Self::Explicit { top, bottom, left, right } => [
                AxisPadding::Explicit { before: top, after: bottom },
                AxisPadding::Explicit { before: left, after: right },
            ],
            Self::Same => [AxisPadding::Same; 2],
            Self::SameLower => [AxisPadding::SameLower; 2],
            Self::Valid => [AxisPadding::NONE; 2],
        }
    }
}

/// The padding of one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AxisPadding {
    /// A number of elements for each end.
    Explicit {
        /// Before the first element.
        before: usize,
        /// After the last element.
        after: usize,
    },
    /// See [`Padding::Same`].
    Same,
    /// See [`Padding::SameLower`].
    SameLower,
}

impl AxisPadding {
    /// No padding.
    pub const NONE: Self = Self::Explicit { before: 0, after: 0 };

    /// The amounts `[before, after]`. `same_total` computes their sum for `Same` and `SameLower`.
    #[inline]
    pub fn resolve(self, same_total: impl FnOnce() -> usize) -> [usize; 2] {
        if let Self::Explicit { before, after } = self {
            return [before, after];
        }
        let total = same_total();
        let before = if self == Self::Same { total / 2 } else { total.div_ceil(2) };
        [before, total - before]
    }
}

/// The values in the padding. The examples pad `a b c` by two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PaddingMode {
    /// `0 0 a b c 0 0`.
    #[default]
    Zeros,
    /// `c b a b c b a`. The padding must be less than the input length.
    Reflect,
    /// `a a a b c c c`.
    Replicate,
    /// `b c a b c a b`. The padding must be at most the input length.
    Circular,
}

impl PaddingMode {
    /// The index in `0..len` whose value appears at `position`, or `None` if the value is zero.
    #[inline]
    pub fn source(self, position: isize, len: usize) -> Option<usize> {
        let last = isize::try_from(len.checked_sub(1)?).ok()?;
        let index = match self {
            Self::Zeros => position,
            Self::Reflect => {
                last - last.saturating_sub_unsigned(position.unsigned_abs()).saturating_abs()
            }
            Self::Replicate => position.clamp(0, last),
            Self::Circular => position.rem_euclid(last.saturating_add(1)),
        };
        (0..=last).contains(&index).then_some(index as usize)
    }

    /// Checks that the input of `axis` is long enough to supply its padding.
    #[inline]
    pub fn check(self, axis: &Axis) -> Result<()> {
        let max_padding = match self {
            Self::Zeros | Self::Replicate => return Ok(()),
            Self::Reflect => axis.input().saturating_sub(1),
            Self::Circular => axis.input(),
        };
        let padding = axis.pad_before.max(axis.pad_after);
        if padding > max_padding as isize {
            let expected = format!(
                "at most {max_padding} for PaddingMode::{self:?} on an axis of length {}",
                axis.input()
            );
            return Err(Error::invalid("padding", expected, padding));
        }
        Ok(())
    }
}
