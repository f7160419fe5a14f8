//! Argument validation that all layers share. Each error names `argument`.

use crate::{Activation, Error, Result};

/// The product of `shape`, if a slice of that many f32 values fits the address space.
#[inline]
pub fn size(argument: &'static str, shape: &[usize]) -> Result<usize> {
    let element_count = shape.iter().fold(1usize, |product, &len| product.saturating_mul(len));
    if element_count <= isize::MAX as usize / size_of::<f32>() {
        Ok(element_count)
    } else {
        Err(Error::overflow(argument, shape))
    }
}

/// Checks that a slice of length `actual` holds exactly a tensor of `shape`.
#[inline]
pub fn length(argument: &'static str, shape: &[usize], actual: usize) -> Result<()> {
    match size(argument, shape)? {
        expected if expected == actual => Ok(()),
        expected => Err(Error::Length { argument, expected, actual }),
    }
}

/// Checks that `value` is at least 1.
#[inline]
pub fn positive(argument: &'static str, value: usize) -> Result<()> {
    if value > 0 { Ok(()) } else { Err(Error::invalid(argument, "at least 1", value)) }
}

/// Checks that no value is NaN or infinite.
pub fn finite(argument: &'static str, values: &[f32]) -> Result<()> {
    find_invalid(values, f32::is_finite)
        .map_or(Ok(()), |index| Err(Error::NonFinite { argument, index }))
}

/// Checks that `values` holds one finite number for each channel.
pub fn per_channel(argument: &'static str, values: &[f32], channel_count: usize) -> Result<()> {
    length(argument, &[channel_count], values.len())?;
    finite(argument, values)
}

/// Checks an activation's parameters for a layer with `channel_count` outputs.
#[inline]
pub fn activation(activation: &Activation, channel_count: usize) -> Result<()> {
    match activation {
        Activation::Clamp { min, max }
            if min.partial_cmp(max).is_none_or(|order| order.is_gt()) =>
        {
            Err(Error::invalid("activation", "min ≤ max", format_args!("min = {min}, max = {max}")))
        }
        Activation::LeakyRelu { slope } => finite("slope", &[*slope]),
        Activation::HardSigmoid { alpha, beta } => {
            finite("alpha", &[*alpha]).and_then(|()| finite("beta", &[*beta]))
        }
        Activation::Elu { alpha } => finite("alpha", &[*alpha]),
        Activation::Prelu { slopes } => per_channel("slopes", slopes, channel_count),
        _ => Ok(()),
    }
}

/// The index of the first value for which `is_valid` is false. The first scan has no early exit, so
/// that it vectorises.
pub(crate) fn find_invalid<T: Copy>(values: &[T], is_valid: impl Fn(T) -> bool) -> Option<usize> {
    if values.iter().fold(true, |all_valid, &value| all_valid & is_valid(value)) {
        return None;
    }
    values.iter().position(|&value| !is_valid(value))
}
