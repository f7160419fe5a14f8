//! The one spin-wait.

/// Waits between polls of a condition: first by spinning, then by yielding to the OS scheduler.
#[derive(Debug, Default)]
pub struct SpinWait {
    poll_count: u32,
}

impl SpinWait {
    /// After this many polls, the awaited thread may be descheduled and need this core.
    const MAX_SPIN_COUNT: u32 = 200;

    /// Polls `condition` until it is true.
    #[inline]
    pub fn wait_until(mut condition: impl FnMut() -> bool) {
        let mut spin_wait = Self::default();
        while !condition() {
            spin_wait.pause();
        }
    }

    /// Waits before the next poll.
    #[inline]
    pub fn pause(&mut self) {
        if self.is_yielding() {
            std::thread::yield_now();
        } else {
            self.poll_count += 1;
            std::hint::spin_loop();
        }
    }

    /// Whether the spinning phase is over. From then on a poll costs a system call anyway.
    #[inline]
    pub fn is_yielding(&self) -> bool {
        self.poll_count >= Self::MAX_SPIN_COUNT
    }
}
