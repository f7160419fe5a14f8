//! Buffers adjacent to a guard page, so that an out-of-bounds access faults.

use bytemuck::Pod;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

/// A NaN with a recognisable payload, for unused elements: reads propagate it and writes change it.
#[cfg(any(feature = "gemm", feature = "images"))]
pub(crate) const POISON_BITS: u32 = 0x7fc0_1234;

/// Which end of a buffer is adjacent to the guard page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    /// The page comes just before the first element.
    Before,
    /// The page comes just after the last element, so the start has only the element's alignment.
    After,
}

impl Guard {
    /// Both ends.
    pub const BOTH: [Self; 2] = [Self::Before, Self::After];
}

/// A slice adjacent to a guard page. Systems other than Unix get a plain buffer.
pub struct Guarded<T = f32> {
    pages: Pages,
    bytes: Range<usize>,
    element: PhantomData<T>,
}

impl<T: Pod> Guarded<T> {
    /// A copy of `values` with the inaccessible page at the given end.
    pub fn new(values: &[T], guard: Guard) -> Self {
        let size = size_of_val(values);
        let pages = Pages::new(size);
        let start = if guard == Guard::Before { 0 } else { pages.bytes().len() - size };
        let mut guarded = Self { pages, bytes: start..start + size, element: PhantomData };
        guarded.copy_from_slice(values);
        guarded
    }
}

impl<T: Pod> Deref for Guarded<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.pages.bytes()[self.bytes.clone()])
    }
}

impl<T: Pod> DerefMut for Guarded<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.pages.bytes_mut()[self.bytes.clone()])
    }
}

/// Zeroed pages between two `PROT_NONE` regions.
#[cfg(unix)]
struct Pages {
    start: *mut u8,
    len: usize,
}

#[cfg(unix)]
impl Pages {
    /// A multiple of every common page size.
    const GUARD_BYTES: usize = 1 << 16;

    fn new(size: usize) -> Self {
        use libc::{MAP_ANON, MAP_FAILED, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE};
        let len = size.max(1).next_multiple_of(Self::GUARD_BYTES);
        let total = len + 2 * Self::GUARD_BYTES;
        // SAFETY: the mapping is new and anonymous, and only its middle changes protection.
        unsafe {
            let base =
                libc::mmap(std::ptr::null_mut(), total, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
            assert_ne!(base, MAP_FAILED, "mmap failed");
            let start = base.byte_add(Self::GUARD_BYTES);
            assert_eq!(libc::mprotect(start, len, PROT_READ | PROT_WRITE), 0, "mprotect failed");
            Self { start: start.cast(), len }
        }
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: these bytes are mapped, initialised and owned by `self`.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: these bytes are mapped and initialised, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

#[cfg(unix)]
impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping that `new` made, and no borrow of it is left.
        unsafe {
            libc::munmap(self.start.sub(Self::GUARD_BYTES).cast(), self.len + 2 * Self::GUARD_BYTES)
        };
    }
}

// SAFETY: `Pages` owns its bytes, as a `Box<[u8]>` does.
#[cfg(unix)]
unsafe impl Send for Pages {}
// SAFETY: a shared `Pages` only reads.
#[cfg(unix)]
unsafe impl Sync for Pages {}

#[cfg(not(unix))]
struct Pages(Vec<u128>);

#[cfg(not(unix))]
impl Pages {
    fn new(size: usize) -> Self {
        Self(vec![0; size.div_ceil(size_of::<u128>())])
    }

    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
