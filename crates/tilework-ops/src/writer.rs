//! Writing an output block by block, past the caches if it would not stay in them.
//!
//! An ordinary store first loads its cache line, which is a third of a copy's memory traffic.
//! Streaming stores avoid that, but only for whole lines. So kernels write to a staging buffer in
//! L1, from which whole lines are streamed. That copy overlaps no arithmetic, so it suits only
//! operators that are limited by memory.

use crate::tasks::LINE_ELEMENTS;
use crate::tensor::RawTensor;
use std::mem::MaybeUninit;
use std::ops::Range;
use tilework_core::CpuProfile;
use tilework_simd::{Backend, Simd, fence_streaming_stores, with_simd};

/// The longest block that can be staged. Longer ones are written directly.
const MAX_STAGED_ELEMENTS: usize = 4096;
/// The preferred length of a staged block: short, so that its loads overlap the stores of the last.
const STAGED_BLOCK_ELEMENTS: usize = 512;

/// Whether to stream `output`: it is not `input`, and the two do not fit in L3 together.
#[inline]
pub(crate) fn should_stream(input: RawTensor<'_>, output: RawTensor<'_>) -> bool {
    let element_count = input.shape.element_count() + output.shape.element_count();
    input.start.0 != output.start.0
        && element_count > CpuProfile::current().l3_bytes / size_of::<f32>()
}

/// Element 0 corresponds to the start of a cache line of the output.
#[repr(align(64))]
struct StagingBuffer([MaybeUninit<f32>; MAX_STAGED_ELEMENTS + 2 * LINE_ELEMENTS]);

/// One task's access to an output.
pub(crate) struct BlockWriter<'a> {
    backend: Backend,
    staging: Option<&'a mut StagingBuffer>,
    /// The address in the output that the staging buffer's element 0 corresponds to.
    line_start: *mut f32,
    /// The elements of the staging buffer that have not been stored. Between two blocks they are
    /// less than a line.
    pending: Range<usize>,
}

impl BlockWriter<'_> {
    /// Calls `task` with a writer. All of its blocks have been stored when this returns.
    #[inline]
    pub fn scope(backend: Backend, is_streaming: bool, task: impl FnOnce(&mut BlockWriter<'_>)) {
        let mut staging = MaybeUninit::<StagingBuffer>::uninit();
        // SAFETY: the buffer's elements need no initialisation.
        let staging = is_streaming.then(|| unsafe { staging.assume_init_mut() });
        let mut writer =
            BlockWriter { backend, staging, line_start: std::ptr::null_mut(), pending: 0..0 };
        task(&mut writer);
        if is_streaming {
            writer.store_pending();
            fence_streaming_stores();
        }
    }

    /// The best length for a block, if `max_len` is the best one for ordinary stores.
    #[inline]
    pub fn limit_block_len(&self, max_len: usize) -> usize {
        if self.staging.is_some() { max_len.min(STAGED_BLOCK_ELEMENTS) } else { max_len }
    }

    /// Calls `fill` with the address at which to write the `len` elements for `target`. Blocks that
    /// follow each other in memory are the fastest.
    ///
    /// # Safety
    /// - `len` elements at `target` are writable, and nothing else accesses them until the scope
    ///   ends, unless it is not streaming.
    /// - `fill` initialises all `len` elements.
    #[inline(always)]
    pub unsafe fn write(&mut self, target: *mut f32, len: usize, fill: impl FnOnce(*mut f32)) {
        let is_staged = self.staging.is_some() && len <= MAX_STAGED_ELEMENTS;
        fill(if is_staged { self.begin_block(target) } else { target });
        if is_staged {
            self.pending.end += len;
            // SAFETY: the pending elements are initialised, and correspond to writable ones.
            unsafe { self.stream_whole_lines() }
        }
    }

    #[inline]
    fn staging_start(&mut self) -> *mut f32 {
        self.staging.as_mut().map_or(std::ptr::null_mut(), |buffer| buffer.0.as_mut_ptr().cast())
    }

    /// The address in the staging buffer that corresponds to `target`.
    #[inline]
    fn begin_block(&mut self, target: *mut f32) -> *mut f32 {
        if target != self.line_start.wrapping_add(self.pending.end) {
            self.store_pending();
            let offset = target.addr() / size_of::<f32>() % LINE_ELEMENTS;
            (self.line_start, self.pending) = (target.wrapping_sub(offset), offset..offset);
        }
        self.staging_start().wrapping_add(self.pending.end)
    }

    /// Stores the pending elements of the first line with ordinary stores.
    fn store_pending(&mut self) {
        let Range { start, end } = self.pending;
        let (end, staging) = (end.min(LINE_ELEMENTS), self.staging_start());
        if start < end {
            let target = self.line_start.wrapping_add(start);
            // SAFETY: only `write` adds pending elements, which are initialised and stay writable.
            unsafe { target.copy_from_nonoverlapping(staging.add(start), end - start) };
        }
        self.pending.start = end;
    }

    /// # Safety
    /// The pending elements are initialised, and correspond to writable elements of the output.
    unsafe fn stream_whole_lines(&mut self) {
        let whole_end = self.pending.end / LINE_ELEMENTS * LINE_ELEMENTS;
        if whole_end == 0 {
            return;
        }
        if self.pending.start > 0 {
            self.store_pending();
        }
        let (staging, line_start) = (self.staging_start(), self.line_start);
        let lines = self.pending.start / LINE_ELEMENTS..whole_end / LINE_ELEMENTS;
        with_simd!(self.backend, |simd| for line in lines {
            let index = line * LINE_ELEMENTS;
            // SAFETY: the line is pending and aligned in the output, and the scope ends with a fence.
            unsafe { stream_line(simd, staging.add(index), line_start.wrapping_add(index)) }
        });
        // SAFETY: the buffer has a spare line, and `whole_end` is past the first one.
        unsafe { staging.copy_from_nonoverlapping(staging.add(whole_end), LINE_ELEMENTS) };
        self.line_start = line_start.wrapping_add(whole_end);
        self.pending = 0..self.pending.end - whole_end;
    }
}

/// # Safety
/// - A line is readable at `source`, and `target` is the start of a writable cache line.
/// - A fence precedes the next access to `target`.
#[inline(always)]
unsafe fn stream_line<S: Simd>(simd: S, source: *const f32, target: *mut f32) {
    for vector in 0..LINE_ELEMENTS / S::LANES {
        let index = vector * S::LANES;
        // SAFETY: the vector is inside the line, whose size is a multiple of the vector's.
        unsafe { simd.store_streaming(target.add(index), simd.load(source.add(index))) }
    }
}
