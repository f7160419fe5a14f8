//! Asynchronous progress.
//!
//! Most MPI libraries advance a nonblocking transfer only inside an MPI call. While the rank's own
//! thread computes, a second one therefore calls `MPI_Iprobe`, which runs the progress engine for
//! all communicators and consumes no message. This requires `MPI_THREAD_MULTIPLE`.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Source};

/// Smaller transfers are sent eagerly, or take less time than starting a thread.
pub(super) const MIN_BYTES: usize = 64 << 10;

/// The sleep between bursts of polls. Socket buffers cover it, and waking this often costs about
/// 1% of a core.
const SLEEP_INTERVAL: Duration = Duration::from_millis(1);

/// A burst ends after this many idle polls in a row, or at the latest after the timeout.
const MAX_IDLE_POLL_COUNT: u32 = 8;
const BURST_TIMEOUT: Duration = Duration::from_millis(2);

/// MPI does not say whether a poll made progress. One that takes this much longer than the fastest
/// is assumed to have copied data.
const MIN_COPY_TIME: Duration = Duration::from_micros(5);

/// A probe that matches may return without making progress, so it asks for an unlikely message:
/// one from the process itself, with the largest tag that every MPI supports.
const PROBE_TAG: mpi::Tag = 32767;

/// Runs `compute` on this thread. If no thread can be started, transfers wait until it returns.
pub(super) fn run_with_progress_thread(compute: &mut dyn FnMut()) {
    thread::scope(|scope| {
        let (stop_sender, stop_receiver) = mpsc::channel();
        let builder = thread::Builder::new().name("mpi-progress".into());
        let _ = builder.spawn_scoped(scope, move || poll_until_disconnected(&stop_receiver));
        compute();
        drop(stop_sender);
    });
}

fn poll_until_disconnected(stop_receiver: &Receiver<()>) {
    let world = SimpleCommunicator::world();
    let mut min_poll_time = BURST_TIMEOUT;
    while stop_receiver.recv_timeout(SLEEP_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        let (burst_start, mut idle_poll_count) = (Instant::now(), 0);
        while idle_poll_count < MAX_IDLE_POLL_COUNT && burst_start.elapsed() < BURST_TIMEOUT {
            let poll_start = Instant::now();
            world.this_process().immediate_probe_with_tag(PROBE_TAG);
            let poll_time = poll_start.elapsed();
            min_poll_time = min_poll_time.min(poll_time);
            let is_idle = poll_time < min_poll_time + MIN_COPY_TIME;
            idle_poll_count = if is_idle { idle_poll_count + 1 } else { 0 };
        }
    }
}
