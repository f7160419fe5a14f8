//! A task's preallocated scratch, and the arithmetic that sizes it.

use super::buffer::CACHE_LINE_BYTES;
use bytemuck::Pod;
use std::ops::{Add, AddAssign};

/// The size of a [`Workspace`]. Add the sizes of slices that are live together, and take the `max`
/// of alternatives. The arithmetic saturates, so an overflow becomes an allocation failure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkspaceSize(usize);

impl WorkspaceSize {
    /// No scratch.
    pub const ZERO: Self = Self(0);

    /// What [`Workspace::take`] consumes for `len` elements.
    #[inline]
    pub fn of<T>(len: usize) -> Self {
        let line_count = len.saturating_mul(size_of::<T>()).div_ceil(CACHE_LINE_BYTES);
        Self(line_count.saturating_mul(CACHE_LINE_BYTES))
    }

    /// The size in bytes.
    #[inline]
    pub fn bytes(self) -> usize {
        self.0
    }
}

impl Add for WorkspaceSize {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for WorkspaceSize {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

/// A bump allocator over scratch whose size was computed before the call started. The default is
/// empty.
#[derive(Debug, Default)]
pub struct Workspace<'a>(&'a mut [u8]);

impl<'a> Workspace<'a> {
    /// `bytes` starts on a cache line.
    #[inline]
    pub(super) fn new(bytes: &'a mut [u8]) -> Self {
        Self(bytes)
    }

    /// Takes `len` elements that start on a cache line. Their values are unspecified.
    ///
    /// # Panics
    /// If the [`WorkspaceSize`] did not include them, which is a bug in the planner.
    #[inline]
    #[track_caller]
    pub fn take<T: Pod>(&mut self, len: usize) -> &'a mut [T] {
        if len == 0 {
            return &mut [];
        }
        let taken = self.0.split_off_mut(..WorkspaceSize::of::<T>(len).0);
        let taken = taken.expect("the planned workspace size includes every slice");
        bytemuck::cast_slice_mut(&mut taken[..len * size_of::<T>()])
    }

    /// The remaining scratch. What is taken from the result is available again once it is dropped.
    #[inline]
    pub fn reborrow(&mut self) -> Workspace<'_> {
        Workspace(self.0)
    }

    /// The size of the remaining scratch.
    #[inline]
    pub fn size(&self) -> WorkspaceSize {
        WorkspaceSize(self.0.len())
    }
}
