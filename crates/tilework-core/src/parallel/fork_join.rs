//! Fork-join in which the calling thread also runs tasks.
//!
//! Inside a pool that is `rayon::join`. From outside, rayon would put the caller to sleep and wake
//! the pool for every call, which takes longer than many layers do. So the caller publishes its
//! tasks in a [`TaskQueue`], and pool threads poll that queue while its calls follow each other.

use super::spin::SpinWait;
use super::thread_count::{SPIN_TIMEOUT, pool_size};
use std::cell::{RefCell, UnsafeCell};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// The most tasks in one [`fork_join`].
pub(super) const MAX_TASK_COUNT: usize = 1024;
/// After this long a worker returns to the pool between two calls, so that other jobs can run.
const MAX_WORKER_HOLD_TIME: Duration = Duration::from_millis(5);

type TaskRef<'a> = &'a (dyn Fn(usize) + Sync);

thread_local! {
    /// This thread's queues that are not in use. A nested call takes a second one.
    static IDLE_QUEUES: RefCell<Vec<Arc<TaskQueue>>> = const { RefCell::new(Vec::new()) };
}

/// Calls `task` with each index below `task_count`, which is in `1..=MAX_TASK_COUNT`. If tasks
/// panic, one panic is resumed after all tasks have ended.
pub(super) fn fork_join(task_count: usize, task: TaskRef<'_>) {
    assert!((1..=MAX_TASK_COUNT).contains(&task_count));
    if rayon::current_thread_index().is_some() {
        return join_recursively(0..task_count, task);
    }
    let first_panic = Mutex::new(None);
    let catching_task = |index: usize| {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| task(index))) {
            match &mut *first_panic.lock().unwrap_or_else(PoisonError::into_inner) {
                slot @ None => *slot = Some(payload),
                // Dropping a payload could panic again, while other threads still borrow `task`.
                Some(_) => std::mem::forget(payload),
            }
        }
    };
    // The list no longer exists while the thread's destructors run.
    let queue = IDLE_QUEUES.try_with(|queues| queues.borrow_mut().pop()).ok().flatten();
    let queue = queue.unwrap_or_default();
    // SAFETY: this thread has taken `queue` out of its list, so it is the only publisher.
    // `catching_task` catches every panic and drops no payload. `task_count` was asserted above.
    unsafe { queue.publish_and_run(task_count, &catching_task) };
    let _ = IDLE_QUEUES.try_with(|queues| queues.borrow_mut().push(queue));
    if let Some(payload) = first_panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        resume_unwind(payload);
    }
}

fn join_recursively(indices: Range<usize>, task: TaskRef<'_>) {
    if indices.len() == 1 {
        return task(indices.start);
    }
    let middle = indices.start + indices.len() / 2;
    rayon::join(
        || join_recursively(indices.start..middle, task),
        || join_recursively(middle..indices.end, task),
    );
}

/// The end of the queue from which a thread claims tasks. The publisher always takes the front, so
/// that in successive calls it gets the part of the data that is in its cache.
#[derive(Clone, Copy)]
enum QueueEnd {
    Front,
    Back,
}

#[derive(Default)]
#[repr(align(128))]
struct TaskQueue {
    /// The range of unclaimed task indices: its start in the low 16 bits, and its end in the high.
    unclaimed: AtomicU32,
    /// Readable from a successful claim until that task is subtracted from `unfinished_count`.
    task: UnsafeCell<Option<TaskRef<'static>>>,
    unfinished_count: AtomicUsize,
    /// The workers that are polling this queue, or have been spawned to.
    worker_count: AtomicUsize,
}

// SAFETY: `task` is written only while no task is unfinished, and read only while one is.
unsafe impl Sync for TaskQueue {}

fn unpack_range(packed: u32) -> Range<u32> {
    packed & 0xffff..packed >> 16
}

impl TaskQueue {
    /// Runs `task_count` tasks on this thread and on the workers that arrive in time.
    ///
    /// # Safety
    /// - No other call of this function is in progress on the queue.
    /// - `task` never unwinds.
    /// - `task_count` is in `1..=MAX_TASK_COUNT`.
    unsafe fn publish_and_run(self: &Arc<Self>, task_count: usize, task: TaskRef<'_>) {
        debug_assert_eq!(self.unfinished_count.load(Relaxed), 0);
        let target_worker_count = task_count.min(pool_size()) - 1;
        for _ in self.worker_count.load(Relaxed)..target_worker_count {
            self.worker_count.fetch_add(1, Relaxed);
            let queue = Arc::clone(self);
            rayon::spawn(move || queue.run_worker());
        }
        // SAFETY: no task is unfinished, so no thread is reading the cell. The reference is used
        // only by unfinished tasks, and nothing below returns or unwinds while there are any.
        unsafe { *self.task.get() = Some(std::mem::transmute::<TaskRef<'_>, TaskRef<'_>>(task)) };
        self.unfinished_count.store(task_count, Relaxed);
        self.unclaimed.store((task_count as u32) << 16, Release);
        while self.try_run_task(QueueEnd::Front) {}
        SpinWait::wait_until(|| self.unfinished_count.load(Acquire) == 0);
    }

    fn run_worker(&self) {
        let start_time = Instant::now();
        loop {
            while self.try_run_task(QueueEnd::Back) {}
            if start_time.elapsed() > MAX_WORKER_HOLD_TIME || !self.wait_for_tasks() {
                self.worker_count.fetch_sub(1, Relaxed);
                return;
            }
        }
    }

    /// Returns whether tasks were published within [`SPIN_TIMEOUT`].
    fn wait_for_tasks(&self) -> bool {
        let (start_time, mut spin_wait) = (Instant::now(), SpinWait::default());
        while unpack_range(self.unclaimed.load(Relaxed)).is_empty() {
            if spin_wait.is_yielding() && start_time.elapsed() > SPIN_TIMEOUT {
                return false;
            }
            spin_wait.pause();
        }
        true
    }

    /// Claims and runs one task. Returns false if none was unclaimed.
    fn try_run_task(&self, end: QueueEnd) -> bool {
        let claim = |packed: u32| match end {
            _ if unpack_range(packed).is_empty() => None,
            QueueEnd::Front => Some(packed + 1),
            QueueEnd::Back => Some(packed - (1 << 16)),
        };
        let Ok(packed) = self.unclaimed.try_update(Acquire, Relaxed, claim) else { return false };
        let index = match end {
            QueueEnd::Front => unpack_range(packed).start,
            QueueEnd::Back => unpack_range(packed).end - 1,
        };
        // SAFETY: the claim acquired the publisher's write, and keeps it in `publish_and_run`.
        if let Some(task) = unsafe { *self.task.get() } {
            task(index as usize);
        }
        self.unfinished_count.fetch_sub(1, Release);
        true
    }
}
