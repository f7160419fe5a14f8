//! Weights in single or half precision.

use crate::check::{self, find_invalid};
use crate::{Error, Result};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// The format in which a layer stores its weights. Arithmetic is always in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Precision {
    /// Single precision.
    F32,
    /// IEEE half precision: 11 significant bits, up to 65,504.
    F16,
    /// bfloat16: 8 significant bits, with the range of f32.
    Bf16,
}

impl Precision {
    /// Whether `value` is finite after rounding to this precision.
    fn can_represent(self, value: f32) -> bool {
        // Each limit is halfway from the largest finite value to the next power of two.
        match self {
            Self::F32 => value.is_finite(),
            Self::F16 => value.abs() < 65_520.0,
            Self::Bf16 => value.abs() < f32::from_bits(0x7f7f_8000),
        }
    }
}

/// A slice of weights in any [`Precision`].
#[derive(Clone, Copy, Debug)]
pub enum Weights<'a> {
    /// Single precision.
    F32(&'a [f32]),
    /// IEEE half precision.
    F16(&'a [f16]),
    /// bfloat16.
    Bf16(&'a [bf16]),
}

macro_rules! define_conversions {
    ($($variant:ident: $element:ty),*) => {$(
        impl<'a> From<&'a [$element]> for Weights<'a> {
            fn from(values: &'a [$element]) -> Self {
                Self::$variant(values)
            }
        }

        impl<'a> From<&'a Vec<$element>> for Weights<'a> {
            fn from(values: &'a Vec<$element>) -> Self {
                Self::$variant(values)
            }
        }

        impl<'a, const N: usize> From<&'a [$element; N]> for Weights<'a> {
            fn from(values: &'a [$element; N]) -> Self {
                Self::$variant(values)
            }
        }
    )*};
}
define_conversions!(F32: f32, F16: f16, Bf16: bf16);

impl Weights<'_> {
    /// The precision of the slice's elements.
    pub fn precision(self) -> Precision {
        match self {
            Self::F32(_) => Precision::F32,
            Self::F16(_) => Precision::F16,
            Self::Bf16(_) => Precision::Bf16,
        }
    }
}

/// Checks that `weights` is a tensor of `shape`, and is finite after rounding to `precision`.
pub fn validate_weights(
    argument: &'static str,
    weights: Weights<'_>,
    shape: &[usize],
    precision: Precision,
) -> Result<()> {
    let (len, invalid_index) = match weights {
        Weights::F32(w) => (w.len(), find_invalid(w, |x| precision.can_represent(x))),
        Weights::F16(w) => (w.len(), find_invalid(w, f16::is_finite)),
        Weights::Bf16(w) => (w.len(), find_invalid(w, |x| precision.can_represent(x.to_f32()))),
    };
    check::length(argument, shape, len)?;
    let Some(index) = invalid_index else { return Ok(()) };
    let mut value = [0.0];
    widen_weights(weights, index, &mut value);
    if !value[0].is_finite() {
        return Err(Error::NonFinite { argument, index });
    }
    let expected = format_args!("values that do not overflow {precision:?}");
    Err(Error::invalid(argument, expected, format_args!("{} at index {index}", value[0])))
}

/// The nearest value to `value` that `precision` represents, which may be infinite.
#[inline]
pub fn round_weight(value: f32, precision: Precision) -> f32 {
    match precision {
        Precision::F32 => value,
        Precision::F16 => f16::from_f32(value).to_f32(),
        Precision::Bf16 => bf16::from_f32(value).to_f32(),
    }
}

/// Converts `target.len()` weights from index `start` on to f32, exactly.
///
/// # Panics
/// If that range exceeds `weights`.
pub fn widen_weights(weights: Weights<'_>, start: usize, target: &mut [f32]) {
    let range = start..start + target.len();
    match weights {
        Weights::F32(values) => target.copy_from_slice(&values[range]),
        Weights::F16(values) => values[range].convert_to_f32_slice(target),
        Weights::Bf16(values) => values[range].convert_to_f32_slice(target),
    }
}
