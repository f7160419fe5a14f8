//! Ranks that are MPI processes.

mod progress;
mod topology;

use std::cell::RefCell;
use std::ops::Range;

use mpi::Count;
use mpi::collective::SystemOperation;
use mpi::datatype::{Partition, PartitionMut};
use mpi::environment::{self, Threading, Universe};
use mpi::request::{Request, Scope, StaticScope};
use mpi::topology::{Process, SimpleCommunicator};
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Equivalence, Root, Source};
use tilework_core::parallel::SpinWait;

use super::{Envelope, OnIdle, ROOT, Transfer, Transport, ValidationWords, count_cores};
use crate::{Error, Result};
pub(crate) use topology::Topology;

/// MPI's counts and displacements are `i32`.
const MAX_COLLECTIVE_BYTES: usize = 1 << 30;

/// Between two ranks, a shorter collective is one message in each direction under any algorithm.
const MIN_PIPELINED_BYTES: usize = 1 << 20;

/// The exit status of a Rust program that panicked.
const PANIC_EXIT_STATUS: i32 = 101;

pub(crate) struct MpiTransport {
    /// Duplicates of the caller's communicator. Validation has its own, so that it can match
    /// neither data nor the caller's traffic.
    validation: SimpleCommunicator,
    data: SimpleCommunicator,
    is_single_host: bool,
    /// Whether any host has more threads than cores. All ranks have the same value.
    is_oversubscribed: bool,
    /// Whether a second thread may call MPI.
    is_thread_multiple: bool,
    pending_notifications: RefCell<Vec<Request<'static, [u8]>>>,
    /// Finalizes MPI if this transport initialized it. It is dropped after the communicators.
    _universe: Option<Universe>,
}

impl MpiTransport {
    /// Collective over `communicator`. `thread_count` is the size of this rank's pool.
    pub(crate) fn new(
        communicator: &impl Communicator,
        topology: &Topology,
        thread_count: usize,
        universe: Option<Universe>,
    ) -> Self {
        let validation = communicator.duplicate();
        let host_thread_count = topology.colocated_rank_count * thread_count;
        let (local_flag, mut global_flag) = (i32::from(host_thread_count > count_cores()), 0);
        validation.all_reduce_into(&local_flag, &mut global_flag, SystemOperation::max());
        Self {
            validation,
            data: communicator.duplicate(),
            is_single_host: topology.is_single_host,
            is_oversubscribed: global_flag != 0,
            is_thread_multiple: environment::threading_support() == Threading::Multiple,
            pending_notifications: RefCell::default(),
            _universe: universe,
        }
    }

    fn process(&self, rank: usize) -> Process<'_> {
        self.data.process_at_rank(rank as mpi::Rank)
    }

    /// MPI libraries tune their blocking collectives best: those pipeline a long broadcast, and
    /// take log(n) steps for an allgather. But they spin without yielding, which stalls a rank that
    /// has lost its core. Where the tuning cannot help, the nonblocking ones are polled instead.
    fn should_poll(&self, byte_count: usize) -> bool {
        self.is_oversubscribed || (self.data.size() <= 2 && byte_count < MIN_PIPELINED_BYTES)
    }

    /// Runs `compute`, with a progress thread if the transfers in flight need one.
    fn overlap(&self, byte_count: usize, compute: Option<&mut dyn FnMut()>) {
        match compute {
            Some(compute) if self.is_thread_multiple && byte_count >= progress::MIN_BYTES => {
                progress::run_with_progress_thread(compute);
            }
            Some(compute) => compute(),
            None => {}
        }
    }

    fn scatter_gather_on_root(
        &self,
        mut scatters: Vec<Transfer<'_>>,
        mut gathers: Vec<Transfer<'_>>,
        compute: impl FnOnce(),
    ) {
        let mut scatters: Vec<_> = (scatters.iter_mut())
            .map(|scatter| (partition(scatter.send, &scatter.ranges), &mut *scatter.receive))
            .collect();
        let mut gathers: Vec<_> = (gathers.iter_mut())
            .map(|gather| (gather.send, partition_mut(gather.receive, &gather.ranges)))
            .collect();
        let root = self.process(ROOT);
        mpi::request::scope(|scope| {
            let scatters: Vec<_> = (scatters.iter_mut())
                .map(|(send, receive)| {
                    root.immediate_scatter_varcount_into_root(scope, send, to_buffer_mut(receive))
                })
                .collect();
            let gathers: Vec<_> = (gathers.iter_mut())
                .map(|(send, receive)| {
                    root.immediate_gather_varcount_into_root(scope, to_buffer(send), receive)
                })
                .collect();
            compute();
            scatters.into_iter().for_each(|request| wait(request, &mut || ()));
            gathers.into_iter().for_each(|request| wait(request, &mut || ()));
        });
    }

    fn scatter_gather_on_worker(
        &self,
        mut scatters: Vec<Transfer<'_>>,
        gathers: Vec<Transfer<'_>>,
        compute: impl FnOnce(),
    ) {
        let root = self.process(ROOT);
        mpi::request::scope(|scope| {
            let scatters = scatters.iter_mut().map(|scatter| {
                root.immediate_scatter_varcount_into(scope, to_buffer_mut(scatter.receive))
            });
            let gathers = (gathers.iter())
                .map(|gather| root.immediate_gather_varcount_into(scope, to_buffer(gather.send)));
            let requests: Vec<_> = scatters.chain(gathers).collect();
            compute();
            requests.into_iter().for_each(|request| wait(request, &mut || ()));
        });
    }
}

impl Transport for MpiTransport {
    fn max_collective_bytes(&self) -> usize {
        MAX_COLLECTIVE_BYTES
    }

    fn is_single_host(&self) -> bool {
        self.is_single_host
    }

    fn check_running(&self) -> Result<()> {
        if environment::is_finalized() { Err(Error::MpiFinalized) } else { Ok(()) }
    }

    fn allreduce_max(
        &self,
        words: ValidationWords,
        on_idle: OnIdle<'_>,
    ) -> Result<ValidationWords> {
        let mut maxima = words;
        mpi::request::scope(|scope| {
            let (send, receive, max) = (&words[..], &mut maxima[..], SystemOperation::max());
            wait(self.validation.immediate_all_reduce_into(scope, send, receive, max), on_idle);
        });
        Ok(maxima)
    }

    fn barrier(&self, on_idle: OnIdle<'_>) -> Result<()> {
        wait(self.data.immediate_barrier(), on_idle);
        Ok(())
    }

    fn broadcast(&self, source: usize, data: &mut [u8]) -> Result<()> {
        let source = self.process(source);
        if self.should_poll(data.len()) {
            mpi::request::scope(|scope| {
                wait(source.immediate_broadcast_into(scope, data), &mut || ());
            });
        } else {
            source.broadcast_into(data);
        }
        Ok(())
    }

    fn allgather(&self, Transfer { send, receive, ranges }: Transfer<'_>) -> Result<()> {
        let should_poll = self.should_poll(receive.len());
        let (send, receive) = (to_buffer(send), &mut partition_mut(receive, &ranges));
        if should_poll {
            mpi::request::scope(|scope| {
                let request = self.data.immediate_all_gather_varcount_into(scope, send, receive);
                wait(request, &mut || ());
            });
        } else {
            self.data.all_gather_varcount_into(send, receive);
        }
        Ok(())
    }

    fn scatter_gather(
        &self,
        scatters: Vec<Transfer<'_>>,
        gathers: Vec<Transfer<'_>>,
        compute: Option<&mut dyn FnMut()>,
    ) -> Result<()> {
        let ranges = scatters.iter().chain(&gathers).flat_map(|transfer| &transfer.ranges);
        let byte_count = ranges.map(Range::len).sum();
        let compute = || self.overlap(byte_count, compute);
        if self.data.rank() as usize == ROOT {
            self.scatter_gather_on_root(scatters, gathers, compute);
        } else {
            self.scatter_gather_on_worker(scatters, gathers, compute);
        }
        Ok(())
    }

    fn send(&self, destination: usize, tag: u16, data: &[u8], on_idle: OnIdle<'_>) -> Result<()> {
        let process = self.process(destination);
        mpi::request::scope(|scope| {
            wait(process.immediate_synchronous_send_with_tag(scope, data, tag.into()), on_idle);
        });
        Ok(())
    }

    fn notify(&self, destination: usize, tag: u16) {
        let mut pending = self.pending_notifications.borrow_mut();
        *pending = pending.drain(..).filter_map(|request| request.test().err()).collect();
        let process = self.process(destination);
        pending.push(process.immediate_synchronous_send_with_tag(StaticScope, &[][..], tag.into()));
    }

    fn flush_notifications(&self, on_idle: OnIdle<'_>) -> Result<()> {
        self.pending_notifications.take().into_iter().for_each(|request| wait(request, on_idle));
        Ok(())
    }

    fn probe(&self) -> Option<Envelope> {
        self.data.any_process().immediate_probe().map(|status| Envelope {
            source: status.source_rank() as usize,
            tag: status.tag() as u16,
            byte_count: status.count(u8::equivalent_datatype()) as usize,
        })
    }

    fn receive(&self, envelope: Envelope, data: &mut [u8]) {
        let (process, tag) = (self.process(envelope.source), envelope.tag.into());
        mpi::request::scope(|scope| {
            wait(process.immediate_receive_into_with_tag(scope, data, tag), &mut || ());
        });
    }

    fn wait_until(&self, is_done: &mut dyn FnMut() -> bool) -> Result<()> {
        SpinWait::wait_until(is_done);
        Ok(())
    }

    fn abort(&self) {
        if !environment::is_finalized() {
            self.validation.abort(PANIC_EXIT_STATUS);
        }
    }
}

impl Drop for MpiTransport {
    fn drop(&mut self) {
        // Freeing a handle after `MPI_Finalize` would abort the process.
        if environment::is_finalized() {
            for communicator in [&mut self.validation, &mut self.data] {
                std::mem::forget(std::mem::replace(communicator, SimpleCommunicator::world()));
            }
            std::mem::forget(self.pending_notifications.take());
        }
    }
}

fn wait<'a, D: ?Sized>(mut request: Request<'a, D, impl Scope<'a>>, on_idle: OnIdle<'_>) {
    let mut spin_wait = SpinWait::default();
    while let Err(pending) = request.test() {
        request = pending;
        if spin_wait.is_yielding() {
            on_idle();
        }
        spin_wait.pause();
    }
}

/// An empty byte slice can have the address 1, which Open MPI reads as `MPI_IN_PLACE`. An empty
/// `u64` slice cannot.
fn to_buffer(bytes: &[u8]) -> &[u8] {
    if bytes.is_empty() { bytemuck::cast_slice::<u64, u8>(&[]) } else { bytes }
}

/// As [`to_buffer`].
fn to_buffer_mut(bytes: &mut [u8]) -> &mut [u8] {
    if bytes.is_empty() { bytemuck::cast_slice_mut::<u64, u8>(&mut []) } else { bytes }
}

fn list_counts(ranges: &[Range<usize>]) -> Vec<Count> {
    ranges.iter().map(|range| range.len() as Count).collect()
}

fn list_displacements(ranges: &[Range<usize>]) -> Vec<Count> {
    ranges.iter().map(|range| range.start as Count).collect()
}

fn partition<'a>(
    bytes: &'a [u8],
    ranges: &[Range<usize>],
) -> Partition<'a, [u8], Vec<Count>, Vec<Count>> {
    Partition::new(bytes, list_counts(ranges), list_displacements(ranges))
}

fn partition_mut<'a>(
    bytes: &'a mut [u8],
    ranges: &[Range<usize>],
) -> PartitionMut<'a, [u8], Vec<Count>, Vec<Count>> {
    PartitionMut::new(bytes, list_counts(ranges), list_displacements(ranges))
}
