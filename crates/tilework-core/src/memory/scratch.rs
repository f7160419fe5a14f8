//! Each thread's pool of reusable scratch buffers.

use super::buffer::Buffer;
use super::workspace::{Workspace, WorkspaceSize};
use crate::Result;
use std::cell::RefCell;

/// The deepest nesting of live [`Scratch`] values whose buffers a thread retains.
const SLOT_COUNT: usize = 8;

thread_local! {
    /// A slot is `None` while its buffer is in use. Calls take the first available slot, so a
    /// repeated call gets the same buffer for each purpose.
    static SCRATCH_POOL: RefCell<[Option<Buffer<u8>>; SLOT_COUNT]> =
        RefCell::new(std::array::from_fn(|_| Some(Buffer::default())));
}

/// A buffer from this thread's pool, to which it returns when dropped.
///
/// A call that repeats an earlier one allocates nothing. The pool is not borrowed while the value
/// lives, so it may be held across rayon calls that run other tasks on this thread.
#[derive(Debug, Default)]
pub struct Scratch {
    buffer: Buffer<u8>,
    size: WorkspaceSize,
    slot_index: Option<usize>,
}

impl Scratch {
    /// Acquires a buffer of at least `size`.
    #[inline]
    pub fn acquire(size: WorkspaceSize) -> Result<Self> {
        if size == WorkspaceSize::ZERO { Ok(Self::default()) } else { Self::acquire_slot(size) }
    }

    /// Frees the buffers that this thread retains and is not using. Its exit frees them too.
    pub fn free_retained() {
        let _ = SCRATCH_POOL.try_with(|pool| {
            pool.borrow_mut().iter_mut().flatten().for_each(|buffer| *buffer = Buffer::default())
        });
    }

    fn acquire_slot(size: WorkspaceSize) -> Result<Self> {
        // The pool no longer exists while the thread's destructors run.
        let slot = SCRATCH_POOL.try_with(|pool| {
            let mut slots = pool.borrow_mut();
            slots.iter_mut().enumerate().find_map(|(index, slot)| Some((Some(index), slot.take()?)))
        });
        let (slot_index, buffer) = slot.ok().flatten().unwrap_or_default();
        let mut scratch = Self { buffer, size, slot_index };
        if scratch.buffer.len() < size.bytes() {
            // The old buffer is freed first, to lower the peak.
            scratch.buffer = Buffer::default();
            scratch.buffer = Buffer::zeroed("scratch", size.bytes())?;
        }
        Ok(scratch)
    }

    /// The requested bytes, with the values that their last user left.
    #[inline]
    pub fn workspace(&mut self) -> Workspace<'_> {
        Workspace::new(&mut self.buffer[..self.size.bytes()])
    }
}

impl Drop for Scratch {
    #[inline]
    fn drop(&mut self) {
        if let Some(index) = self.slot_index {
            let buffer = std::mem::take(&mut self.buffer);
            let _ = SCRATCH_POOL.try_with(|pool| pool.borrow_mut()[index] = Some(buffer));
        }
    }
}
