//! An allocator that counts allocations and injects failures. Its state is per thread, so tests can
//! run concurrently.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// What a thread allocated during [`count_allocations`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocations {
    /// The number of allocations and reallocations.
    pub count: usize,
    /// The peak of live bytes, relative to the start of the measurement.
    pub peak_bytes: usize,
}

thread_local! {
    static ALLOCATION_COUNT: Cell<usize> = const { Cell::new(0) };
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
    static PEAK_BYTES: Cell<isize> = const { Cell::new(0) };
    /// The number of large allocations that succeed before one fails.
    static SUCCESSES_BEFORE_FAILURE: Cell<Option<usize>> = const { Cell::new(None) };
    static MAX_ALLOCATION_BYTES: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// The smallest allocation that [`fail_each_allocation`] fails. Smaller ones, such as an `Arc`
/// or an error message, have a fixed size and may be infallible.
const MIN_FAILING_BYTES: usize = 2048;

/// The system's allocator, with counters. A test binary installs it with `#[global_allocator]`.
pub struct CountingAllocator;

/// Makes every later allocation of more than `max_bytes` on the calling thread fail.
pub fn set_allocation_limit(max_bytes: usize) {
    MAX_ALLOCATION_BYTES.set(max_bytes);
}

fn should_fail(layout: Layout) -> bool {
    if layout.size() > MAX_ALLOCATION_BYTES.get() {
        return true;
    }
    layout.size() >= MIN_FAILING_BYTES
        && SUCCESSES_BEFORE_FAILURE.get().is_some_and(|count| {
            SUCCESSES_BEFORE_FAILURE.set(count.checked_sub(1));
            count == 0
        })
}

fn record_allocation(pointer: *mut u8, layout: Layout) -> *mut u8 {
    if !pointer.is_null() {
        ALLOCATION_COUNT.set(ALLOCATION_COUNT.get() + 1);
        LIVE_BYTES.set(LIVE_BYTES.get().wrapping_add_unsigned(layout.size()));
        PEAK_BYTES.set(PEAK_BYTES.get().max(LIVE_BYTES.get()));
    }
    pointer
}

// SAFETY: every call returns null or goes to `System` unchanged, and the counters neither allocate nor unwind.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if should_fail(layout) {
            return std::ptr::null_mut();
        }
        // SAFETY: `GlobalAlloc::alloc` requires `layout` to have a non-zero size.
        record_allocation(unsafe { System.alloc(layout) }, layout)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        if should_fail(layout) {
            return std::ptr::null_mut();
        }
        // SAFETY: `GlobalAlloc::alloc_zeroed` requires `layout` to have a non-zero size.
        record_allocation(unsafe { System.alloc_zeroed(layout) }, layout)
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get().wrapping_sub_unsigned(layout.size()));
        // SAFETY: this allocator obtained `pointer` from `System`, with the same `layout`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs `work` and reports what the calling thread allocated during it.
///
/// # Panics
/// If [`CountingAllocator`] is not the global allocator.
pub fn count_allocations<R>(work: impl FnOnce() -> R) -> (R, Allocations) {
    ALLOCATION_COUNT.set(0);
    drop(std::hint::black_box(Box::new(0u8)));
    assert_eq!(ALLOCATION_COUNT.replace(0), 1, "CountingAllocator is not the global allocator");
    LIVE_BYTES.set(0);
    PEAK_BYTES.set(0);
    let result = work();
    (
        result,
        Allocations { count: ALLOCATION_COUNT.get(), peak_bytes: PEAK_BYTES.get().unsigned_abs() },
    )
}

/// Runs `work`, and fails the calling thread's allocation number `index` among those of 2 KiB or
/// more. Returns `None` if `work` made too few of them. An infallible allocation aborts the process.
fn inject_allocation_failure<R>(index: usize, work: impl FnOnce() -> R) -> Option<R> {
    SUCCESSES_BEFORE_FAILURE.set(Some(index));
    let result = work();
    SUCCESSES_BEFORE_FAILURE.take().is_none().then_some(result)
}

/// Fails each allocation of 2 KiB or more in `work` in turn, and returns the results. Each attempt
/// runs in a new pool of one thread, which has no scratch yet.
///
/// # Panics
/// If `work` makes no such allocation, or [`CountingAllocator`] is not the global allocator.
pub fn fail_each_allocation<R: Send>(mut work: impl FnMut() -> R + Send) -> Vec<R> {
    let attempt = |index| crate::run_in_pool(1, || inject_allocation_failure(index, &mut work));
    let results: Vec<_> = (0..).map_while(attempt).collect();
    assert!(!results.is_empty(), "no allocation of {MIN_FAILING_BYTES} bytes or more was observed");
    results
}
