//! The one aligned buffer.

use crate::{Error, Result};
use bytemuck::Zeroable;
use std::alloc::{self, Layout};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::num::NonZero;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::{fmt, slice};

/// The size of a cache line.
pub const CACHE_LINE_BYTES: usize = 64;
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// An owned slice that starts on a cache line. Its elements are never dropped.
pub struct Buffer<T = f32> {
    start: NonNull<T>,
    len: usize,
    /// The allocation, which contains the elements.
    allocation: NonNull<u8>,
    /// The allocation's layout. Its size is zero if nothing was allocated.
    layout: Layout,
}

// SAFETY: the buffer owns its elements exclusively, as a `Box<[T]>` does.
unsafe impl<T: Send> Send for Buffer<T> {}
// SAFETY: a shared buffer gives out only `&[T]`.
unsafe impl<T: Sync> Sync for Buffer<T> {}

impl<T> Buffer<T> {
    /// Allocates `len` uninitialised elements, or returns an error that names `argument`.
    pub fn uninit(argument: &'static str, len: usize) -> Result<Buffer<MaybeUninit<T>>> {
        const { assert!(align_of::<T>() <= CACHE_LINE_BYTES) };
        let bytes = len.saturating_mul(size_of::<T>());
        if bytes == 0 {
            return Ok(Buffer { len, ..Buffer::default() });
        }
        let out_of_memory = || Error::OutOfMemory { argument, bytes };
        let alignment = if bytes >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { CACHE_LINE_BYTES };
        let layout = Layout::from_size_align(bytes, alignment).map_err(|_| out_of_memory())?;
        // SAFETY: `bytes` is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or_else(out_of_memory)?;
        // Without huge pages, streaming through weights costs a TLB miss every 4 KiB.
        #[cfg(target_os = "linux")]
        if bytes >= HUGE_PAGE_BYTES {
            // SAFETY: the range is this allocation, and the advice does not change its contents.
            unsafe { libc::madvise(start.as_ptr().cast(), bytes, libc::MADV_HUGEPAGE) };
        }
        Ok(Buffer { start: start.cast(), len, allocation: start, layout })
    }

    /// As [`uninit`](Self::uninit), but inside the allocation of a slightly longer `Vec<T>`, which
    /// [`into_vec`](Self::into_vec) reuses. It requests no huge pages.
    pub fn uninit_in_vec(argument: &'static str, len: usize) -> Result<Buffer<MaybeUninit<T>>> {
        if len == 0 || size_of::<T>() == 0 {
            return Self::uninit(argument, len);
        }
        let out_of_memory =
            || Error::OutOfMemory { argument, bytes: len.saturating_mul(size_of::<T>()) };
        let capacity = len.saturating_add(CACHE_LINE_BYTES.div_ceil(size_of::<T>()));
        let layout = Layout::array::<T>(capacity).map_err(|_| out_of_memory())?;
        // SAFETY: the size is not zero.
        let allocation = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or_else(out_of_memory)?;
        let offset = allocation.addr().get().wrapping_neg() % CACHE_LINE_BYTES;
        // SAFETY: the allocation has a spare cache line.
        Ok(Buffer { start: unsafe { allocation.add(offset) }.cast(), len, allocation, layout })
    }

    /// The elements as a vector. This allocates, as `Vec` does, only if the buffer does not come from
    /// [`uninit_in_vec`](Self::uninit_in_vec).
    pub fn into_vec(self) -> Vec<T>
    where
        T: Copy,
    {
        if self.layout.size() == 0 || self.layout.align() != align_of::<T>() {
            return self.to_vec();
        }
        let buffer = ManuallyDrop::new(self);
        let (start, capacity) =
            (buffer.allocation.cast::<T>(), buffer.layout.size() / size_of::<T>());
        // SAFETY: the allocation has the layout of `capacity` elements and contains the initialised
        // ones, and the buffer is not dropped.
        unsafe {
            start.copy_from(buffer.start, buffer.len);
            Vec::from_raw_parts(start.as_ptr(), buffer.len, capacity)
        }
    }

    /// Allocates `len` zeros, or returns an error that names `argument`.
    pub fn zeroed(argument: &'static str, len: usize) -> Result<Self>
    where
        T: Zeroable,
    {
        let buffer = Self::uninit(argument, len)?;
        // SAFETY: the buffer has `len` elements, and zero bytes are a valid `T`.
        unsafe {
            buffer.start.write_bytes(0, len);
            Ok(buffer.assume_init())
        }
    }

    /// Allocates `element(index)` for each index below `len`, or returns an error that names
    /// `argument`.
    pub fn from_fn(
        argument: &'static str,
        len: usize,
        mut element: impl FnMut(usize) -> T,
    ) -> Result<Self> {
        let mut buffer = Self::uninit(argument, len)?;
        for (index, target) in buffer.iter_mut().enumerate() {
            target.write(element(index));
        }
        // SAFETY: the loop has written every element.
        Ok(unsafe { buffer.assume_init() })
    }

    /// Allocates a copy of `values`, or returns an error that names `argument`.
    pub fn copy_of(argument: &'static str, values: &[T]) -> Result<Self>
    where
        T: Copy,
    {
        Self::from_fn(argument, values.len(), |index| values[index])
    }
}

impl<T> Buffer<MaybeUninit<T>> {
    /// Converts to a buffer of initialised elements.
    ///
    /// # Safety
    /// Every element has been initialised.
    pub unsafe fn assume_init(self) -> Buffer<T> {
        let buffer = ManuallyDrop::new(self);
        let Self { start, len, allocation, layout } = *buffer;
        Buffer { start: start.cast(), len, allocation, layout }
    }
}

impl<T> Default for Buffer<T> {
    fn default() -> Self {
        let address = const { NonZero::new(CACHE_LINE_BYTES).unwrap() };
        const { assert!(align_of::<T>() <= CACHE_LINE_BYTES) };
        let allocation = NonNull::without_provenance(address);
        Self { start: allocation.cast(), len: 0, allocation, layout: Layout::new::<()>() }
    }
}

/// `Clone` cannot return an error, so it handles an allocation failure as `Vec` does.
impl<T: Clone> Clone for Buffer<T> {
    fn clone(&self) -> Self {
        Self::from_fn("clone", self.len, |index| self[index].clone())
            .unwrap_or_else(|_| alloc::handle_alloc_error(self.layout))
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        if self.layout.size() > 0 {
            // SAFETY: the buffer owns `allocation`, which has this layout.
            unsafe { alloc::dealloc(self.allocation.as_ptr(), self.layout) }
        }
    }
}

impl<T> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the buffer owns `len` aligned, valid elements.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the buffer owns `len` aligned, valid elements, and is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} elements)", self.len)
    }
}
