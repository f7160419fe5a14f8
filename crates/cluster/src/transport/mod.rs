//! The subset of MPI that the crate uses, implemented on MPI and on threads.
//!
//! Buffers are bytes. As in MPI, the ranks' collectives must match in order and in their counts,
//! which [`crate::endpoint`] validates first.

#[cfg(feature = "mpi")]
pub(crate) mod mpi;
pub(crate) mod threads;

use std::ops::Range;

use crate::Result;

/// The rank on which data starts and ends.
pub const ROOT: usize = 0;

/// The maximum length of one point-to-point message. Longer slices are sent in segments.
pub(crate) const MAX_SEGMENT_BYTES: usize = 256 << 10;

/// The operand of the validation allreduce. Every call uses the same size, so that ranks in
/// different calls still match. It is signed because some MPI releases compare `u64` as `i64`.
pub(crate) type ValidationWords = [i64; 16];

/// Called repeatedly while an operation waits for another rank.
pub(crate) type OnIdle<'a> = &'a mut dyn FnMut();

pub(crate) trait Transport {
    /// The maximum length of a buffer in one collective.
    fn max_collective_bytes(&self) -> usize;

    /// Whether all ranks share memory.
    fn is_single_host(&self) -> bool;

    /// Fails if the underlying library has been shut down.
    fn check_running(&self) -> Result<()> {
        Ok(())
    }

    /// `MPI_Allreduce` with `MPI_MAX`. It never matches a data collective.
    fn allreduce_max(&self, words: ValidationWords, on_idle: OnIdle<'_>)
    -> Result<ValidationWords>;

    /// `MPI_Barrier`.
    fn barrier(&self, on_idle: OnIdle<'_>) -> Result<()>;

    /// `MPI_Bcast`.
    fn broadcast(&self, source: usize, data: &mut [u8]) -> Result<()>;

    /// `MPI_Allgatherv`.
    fn allgather(&self, transfer: Transfer<'_>) -> Result<()>;

    /// Starts an `MPI_Iscatterv` for each of `scatters` and an `MPI_Igatherv` for each of
    /// `gathers`, runs `compute`, which must not unwind, and waits for them all.
    fn scatter_gather(
        &self,
        scatters: Vec<Transfer<'_>>,
        gathers: Vec<Transfer<'_>>,
        compute: Option<&mut dyn FnMut()>,
    ) -> Result<()>;

    /// `MPI_Ssend` of at most [`MAX_SEGMENT_BYTES`]: returns once `destination` has received it.
    fn send(&self, destination: usize, tag: u16, data: &[u8], on_idle: OnIdle<'_>) -> Result<()>;

    /// Starts to send an empty message, and returns at once.
    fn notify(&self, destination: usize, tag: u16);

    /// Waits until every message from [`notify`](Self::notify) has been received.
    fn flush_notifications(&self, on_idle: OnIdle<'_>) -> Result<()>;

    /// `MPI_Iprobe` for any source and tag. Messages from one source arrive in order.
    fn probe(&self) -> Option<Envelope>;

    /// `MPI_Recv` of the message that [`probe`](Self::probe) has just returned.
    fn receive(&self, envelope: Envelope, data: &mut [u8]);

    /// Polls until `is_done` returns true.
    fn wait_until(&self, is_done: &mut dyn FnMut() -> bool) -> Result<()>;

    /// Ends the job after a panic on this rank, unless dropping the transport already does.
    fn abort(&self) {}
}

/// The operands of one scatterv, gatherv or allgatherv.
pub(crate) struct Transfer<'a> {
    pub send: &'a [u8],
    pub receive: &'a mut [u8],
    /// Each rank's count and displacement: in the root's `send` for a scatter, in the root's
    /// `receive` for a gather, and in every `receive` for an allgather.
    pub ranges: Vec<Range<usize>>,
}

/// A point-to-point message that has arrived.
#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    pub source: usize,
    pub tag: u16,
    pub byte_count: usize,
}

/// The number of cores that this process may run on.
pub(crate) fn count_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
