//! Ranks that are threads of one process.
//!
//! In a collective, the senders write a shared staging buffer, and after a barrier the receivers
//! read it. All buffers are allocated before the ranks start, and have a fixed size.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};
use std::time::{Duration, Instant};

use tilework_core::memory::try_zeroed_vec;
use tilework_core::parallel::SpinWait;

use super::{Envelope, MAX_SEGMENT_BYTES, OnIdle, ROOT, Transfer, Transport, ValidationWords};
use crate::{Error, Result};

/// The size of the staging buffer: it stays in cache, and takes longer to copy than a barrier.
const STAGING_BYTES: usize = 1 << 20;

/// After waiting this long a rank sleeps between polls, which adds a few percent to the wait.
const BUSY_WAIT_TIMEOUT: Duration = Duration::from_millis(5);
const SLEEP_INTERVAL: Duration = Duration::from_micros(100);

pub(crate) struct ThreadTransport {
    rank: usize,
    shared: Arc<SharedState>,
}

struct SharedState {
    ranks: Vec<RankState>,
    staging: RwLock<Vec<u8>>,
    /// The arrivals at all barriers so far. A barrier completes at a multiple of the rank count.
    barrier_arrivals: AtomicUsize,
    /// The first rank that dropped its transport. No operation that still waits can complete.
    exited_rank: OnceLock<usize>,
}

struct RankState {
    validation_words: Mutex<ValidationWords>,
    incoming: Mutex<VecDeque<Envelope>>,
    /// The payload of the message that this rank is sending.
    outgoing: Mutex<Vec<u8>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ThreadTransport {
    /// Returns one transport for each rank, in rank order.
    pub(crate) fn connect(rank_count: usize) -> Result<Vec<Self>> {
        let new_rank_state = |_| -> Result<_> {
            Ok(RankState {
                validation_words: Mutex::default(),
                incoming: Mutex::default(),
                outgoing: Mutex::new(try_zeroed_vec("ranks", MAX_SEGMENT_BYTES)?),
            })
        };
        let shared = Arc::new(SharedState {
            ranks: (0..rank_count).map(new_rank_state).collect::<Result<_>>()?,
            staging: RwLock::new(try_zeroed_vec("ranks", STAGING_BYTES)?),
            barrier_arrivals: AtomicUsize::new(0),
            exited_rank: OnceLock::new(),
        });
        Ok((0..rank_count).map(|rank| Self { rank, shared: Arc::clone(&shared) }).collect())
    }

    /// Copies each of `sends`, an offset and its bytes, into the staging buffer. Once every
    /// rank has done so, passes the buffer to `read`.
    fn copy_through_staging<'a>(
        &self,
        sends: impl IntoIterator<Item = (usize, &'a [u8])>,
        read: impl FnOnce(&[u8]),
    ) -> Result<()> {
        let staging = &self.shared.staging;
        for (offset, send) in sends {
            let mut staging = staging.write().unwrap_or_else(PoisonError::into_inner);
            staging[offset..][..send.len()].copy_from_slice(send);
        }
        self.barrier(&mut || ())?;
        read(&staging.read().unwrap_or_else(PoisonError::into_inner));
        self.barrier(&mut || ())
    }

    /// A gather to every rank whose `receive` is not empty.
    fn gather(&self, Transfer { send, receive, ranges }: Transfer<'_>) -> Result<()> {
        self.copy_through_staging([(ranges[self.rank].start, send)], |staging| {
            if !receive.is_empty() {
                for range in &ranges {
                    receive[range.clone()].copy_from_slice(&staging[range.clone()]);
                }
            }
        })
    }

    fn scatter(&self, Transfer { send, receive, ranges }: Transfer<'_>) -> Result<()> {
        let sent_ranges = if self.rank == ROOT { &ranges[..] } else { &[] };
        let sends = sent_ranges.iter().map(|range| (range.start, &send[range.clone()]));
        self.copy_through_staging(sends, |staging| {
            receive.copy_from_slice(&staging[ranges[self.rank].clone()]);
        })
    }

    fn wait_with(&self, on_idle: OnIdle<'_>, mut is_done: impl FnMut() -> bool) -> Result<()> {
        let (mut spin_wait, mut yielding_since) = (SpinWait::default(), None);
        loop {
            // Read first: a rank may exit as soon as the awaited operation has completed.
            let exited_rank = self.shared.exited_rank.get();
            if is_done() {
                return Ok(());
            }
            if let Some(&rank) = exited_rank {
                return Err(Error::Left { rank });
            }
            if spin_wait.is_yielding() {
                on_idle();
                if yielding_since.get_or_insert_with(Instant::now).elapsed() > BUSY_WAIT_TIMEOUT {
                    std::thread::sleep(SLEEP_INTERVAL);
                }
            }
            spin_wait.pause();
        }
    }

    fn has_message_in_flight_to(&self, destination: &RankState) -> bool {
        lock(&destination.incoming).iter().any(|envelope| envelope.source == self.rank)
    }
}

impl Transport for ThreadTransport {
    fn max_collective_bytes(&self) -> usize {
        STAGING_BYTES
    }

    fn is_single_host(&self) -> bool {
        true
    }

    fn allreduce_max(
        &self,
        mut words: ValidationWords,
        on_idle: OnIdle<'_>,
    ) -> Result<ValidationWords> {
        *lock(&self.shared.ranks[self.rank].validation_words) = words;
        self.barrier(on_idle)?;
        for rank in &self.shared.ranks {
            let other_words = *lock(&rank.validation_words);
            words = std::array::from_fn(|index| words[index].max(other_words[index]));
        }
        self.barrier(&mut || ())?;
        Ok(words)
    }

    fn barrier(&self, on_idle: OnIdle<'_>) -> Result<()> {
        let arrivals = &self.shared.barrier_arrivals;
        let target = (arrivals.fetch_add(1, AcqRel) + 1).next_multiple_of(self.shared.ranks.len());
        self.wait_with(on_idle, || arrivals.load(Acquire) >= target)
    }

    fn broadcast(&self, source: usize, data: &mut [u8]) -> Result<()> {
        if self.rank == source {
            self.copy_through_staging([(0, &*data)], |_| ())
        } else {
            self.copy_through_staging([], |staging| data.copy_from_slice(&staging[..data.len()]))
        }
    }

    fn allgather(&self, transfer: Transfer<'_>) -> Result<()> {
        self.gather(transfer)
    }

    /// The ranks' own threads do the copying, so there is nothing to overlap with `compute`.
    fn scatter_gather(
        &self,
        scatters: Vec<Transfer<'_>>,
        gathers: Vec<Transfer<'_>>,
        compute: Option<&mut dyn FnMut()>,
    ) -> Result<()> {
        scatters.into_iter().try_for_each(|transfer| self.scatter(transfer))?;
        gathers.into_iter().try_for_each(|transfer| self.gather(transfer))?;
        if let Some(compute) = compute {
            compute();
        }
        Ok(())
    }

    fn send(&self, destination: usize, tag: u16, data: &[u8], on_idle: OnIdle<'_>) -> Result<()> {
        lock(&self.shared.ranks[self.rank].outgoing)[..data.len()].copy_from_slice(data);
        let destination = &self.shared.ranks[destination];
        let envelope = Envelope { source: self.rank, tag, byte_count: data.len() };
        lock(&destination.incoming).push_back(envelope);
        self.wait_with(on_idle, || !self.has_message_in_flight_to(destination))
    }

    fn notify(&self, destination: usize, tag: u16) {
        let envelope = Envelope { source: self.rank, tag, byte_count: 0 };
        lock(&self.shared.ranks[destination].incoming).push_back(envelope);
    }

    /// Messages that were never received are freed with the shared state.
    fn flush_notifications(&self, _: OnIdle<'_>) -> Result<()> {
        Ok(())
    }

    fn probe(&self) -> Option<Envelope> {
        lock(&self.shared.ranks[self.rank].incoming).front().copied()
    }

    fn receive(&self, envelope: Envelope, data: &mut [u8]) {
        data.copy_from_slice(&lock(&self.shared.ranks[envelope.source].outgoing)[..data.len()]);
        lock(&self.shared.ranks[self.rank].incoming).pop_front();
    }

    fn wait_until(&self, is_done: &mut dyn FnMut() -> bool) -> Result<()> {
        self.wait_with(&mut || (), is_done)
    }
}

impl Drop for ThreadTransport {
    fn drop(&mut self) {
        self.shared.exited_rank.get_or_init(|| self.rank);
    }
}
