//! If rayon's global pool cannot start, every call runs on the calling thread.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use tilework_core::memory::Workspace;
use tilework_core::{CpuProfile, parallel};

fn main() {
    // SAFETY: the process has only this thread.
    unsafe { std::env::set_var("RUST_MIN_STACK", (usize::MAX / 4).to_string()) };
    assert!(std::thread::Builder::new().spawn(|| ()).is_err(), "a thread could still be spawned");

    for _ in 0..2 {
        assert_eq!(parallel::estimate_thread_count(&CpuProfile::ZEN3, 1e12), 1);
        let call_count = AtomicUsize::new(0);
        parallel::run_in(5, Workspace::default(), |_, _| {
            call_count.fetch_add(1, Relaxed);
        });
        assert_eq!(call_count.into_inner(), 5);
    }
}
