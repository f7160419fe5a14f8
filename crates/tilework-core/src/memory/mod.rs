//! Aligned buffers, fallible allocation, and reusable scratch.

mod buffer;
mod scratch;
mod workspace;

pub use buffer::{Buffer, CACHE_LINE_BYTES};
pub use scratch::Scratch;
pub use workspace::{Workspace, WorkspaceSize};

use crate::{Error, Result};
use bytemuck::Zeroable;

/// The smallest row stride for `len` f32 values that is an odd number of cache lines, so that
/// successive rows map to different cache sets.
#[inline]
pub fn pad_leading_dimension(len: usize) -> usize {
    const ELEMENTS_PER_LINE: usize = CACHE_LINE_BYTES / size_of::<f32>();
    (len.div_ceil(ELEMENTS_PER_LINE) | 1).saturating_mul(ELEMENTS_PER_LINE)
}

/// A vector of `len` zeros, or an error that names `argument`.
pub fn try_zeroed_vec<T: Zeroable>(argument: &'static str, len: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| out_of_memory::<T>(argument, len))
}

/// As [`Iterator::collect`], but an allocation failure is an error that names `argument`.
pub fn try_collect<T>(
    argument: &'static str,
    items: impl IntoIterator<Item = T>,
) -> Result<Vec<T>> {
    let (mut items, mut collected) = (items.into_iter(), Vec::new());
    while let Some(item) = items.next() {
        try_reserve(argument, &mut collected, items.size_hint().0.saturating_add(1))?;
        collected.push(item);
    }
    Ok(collected)
}

/// As [`Vec::reserve`], but an allocation failure is an error that names `argument`.
pub fn try_reserve<T>(argument: &'static str, vec: &mut Vec<T>, additional: usize) -> Result<()> {
    let len = vec.len().saturating_add(additional);
    vec.try_reserve(additional).map_err(|_| out_of_memory::<T>(argument, len))
}

fn out_of_memory<T>(argument: &'static str, len: usize) -> Error {
    Error::OutOfMemory { argument, bytes: len.saturating_mul(size_of::<T>()) }
}
