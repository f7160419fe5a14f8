//! How many threads a call uses.

use crate::CpuProfile;
use std::cell::Cell;
use std::error::Error;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// Whether the target can spawn threads and read a clock. If not, every task runs on the caller.
pub(super) const HAS_THREADS: bool = !cfg!(target_family = "wasm");

/// How long a worker polls for the next call from outside the pool. Waking it takes about as long.
pub(super) const SPIN_TIMEOUT: Duration = Duration::from_micros(50);

/// The work of calls that have followed each other closely enough to keep workers awake.
#[derive(Clone, Copy)]
struct RecentWork {
    cycles: f64,
    /// The time by which the next call must start to be one of them.
    deadline: Instant,
}

thread_local! {
    static RECENT_WORK: Cell<Option<RecentWork>> = const { Cell::new(None) };
}

/// The number of threads that minimises the time of a call that starts now, and would take `cycles`
/// on one core. It is between 1 and the size of the caller's pool.
#[inline]
pub fn estimate_thread_count(profile: &CpuProfile, cycles: f64) -> usize {
    if !HAS_THREADS || cycles < 2.0 * profile.min_cycles_per_thread {
        return 1;
    }
    estimate_for_large_call(profile, cycles)
}

fn estimate_for_large_call(profile: &CpuProfile, cycles: f64) -> usize {
    let mut thread_count = (cycles / profile.min_cycles_per_thread) as usize;
    if rayon::current_thread_index().is_none() {
        thread_count = thread_count.min((record_work(cycles) / profile.wakeup_cycles) as usize);
    }
    // `pool_size` starts the global pool, which short calls do not need.
    if thread_count < 2 { 1 } else { thread_count.min(pool_size()) }
}

/// Adds a call to this thread's recent work, and returns the total, which amortises waking workers.
fn record_work(cycles: f64) -> f64 {
    let now = Instant::now();
    let recent = RECENT_WORK.get().filter(|recent| now <= recent.deadline);
    let total_cycles = cycles.max(0.0) + recent.map_or(0.0, |recent| recent.cycles);
    // A cycle takes under a nanosecond. Calls of over a second amortise the wake-up on their own.
    let deadline = now + SPIN_TIMEOUT + Duration::from_nanos(cycles.min(1e9) as u64);
    RECENT_WORK.set(Some(RecentWork { cycles: total_cycles, deadline }));
    total_cycles
}

/// The thread count of the caller's pool. It is 1 if that is the global pool, and it cannot start.
pub(super) fn pool_size() -> usize {
    static GLOBAL_POOL_SIZE: OnceLock<usize> = OnceLock::new();
    if rayon::current_thread_index().is_some() {
        return rayon::current_num_threads();
    }
    // This is the pool that rayon would start on first use, where a failure would be a panic.
    *GLOBAL_POOL_SIZE.get_or_init(|| match rayon::ThreadPoolBuilder::new().build_global() {
        // Only an I/O error, from spawning a thread, has a source.
        Err(error) if error.source().is_some() => 1,
        // rayon reports the application's own failed attempt as "already initialised", and panics.
        _ => std::panic::catch_unwind(rayon::current_num_threads).unwrap_or(1),
    })
}
