//! One rank's connection to the others: the layer between [`World`](crate::World) and a transport.
//!
//! This is public only for Tilework's distributed layers. Each of their calls runs one
//! [`validate`](Endpoint::validate), after which the ranks are known to execute the same sequence
//! of transfers. The transfers themselves are unchecked, like MPI's.

mod mailbox;
mod report;
mod transfer;
mod validation;

use std::cell::{Cell, OnceCell, RefCell};
use std::fmt;

pub use report::{CallDescriptor, Dimension, Setting};
pub(crate) use transfer::Operands;

use crate::transport::{ROOT, Transport};
use crate::{Error, Result};
use mailbox::Mailbox;

/// The longest window of a broadcast, a scatter or a gather: long enough to amortise a collective's
/// latency. The discard buffer has this length, but its pages are touched only after a failure.
const MAX_DISCARD_BYTES: usize = 8 << 20;

/// Identifies a distributed layer by its index in the order in which a world built its layers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LayerId(u64);

impl fmt::Debug for LayerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layer {} in build order", self.0)
    }
}

/// The communication of one rank during a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Traffic {
    /// The number of validation rounds.
    pub round_count: u64,
    /// The number of other operations: collectives, pipeline stages, sends and receives.
    pub transfer_count: u64,
}

/// One rank's connection to the others.
pub struct Endpoint {
    rank: usize,
    rank_count: usize,
    transport: Box<dyn Transport>,
    mailbox: RefCell<Mailbox>,
    /// The length of the mailbox's discard buffer.
    discard_bytes: usize,
    layer_count: Cell<u64>,
    operation_count: Cell<u64>,
    /// Set while the caller's code runs with transfers in flight.
    is_overlapping: Cell<bool>,
    /// Set once a rank has left or panicked. Every later call returns it without communicating.
    fatal_error: OnceCell<Error>,
}

impl Endpoint {
    pub(crate) fn new(rank: usize, rank_count: usize, transport: impl Transport + 'static) -> Self {
        let discard_bytes = transport.max_collective_bytes().min(MAX_DISCARD_BYTES);
        Self {
            rank,
            rank_count,
            transport: Box::new(transport),
            mailbox: RefCell::new(Mailbox::new(discard_bytes)),
            discard_bytes,
            layer_count: Cell::new(0),
            operation_count: Cell::new(0),
            is_overlapping: Cell::new(false),
            fatal_error: OnceCell::new(),
        }
    }

    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    pub(crate) fn rank_count(&self) -> usize {
        self.rank_count
    }

    pub(crate) fn is_root(&self) -> bool {
        self.rank == ROOT
    }

    pub(crate) fn is_single_host(&self) -> bool {
        self.transport.is_single_host()
    }

    /// Returns the next identity. Call it after a build has been validated, so that all ranks do.
    pub fn allocate_layer_id(&self) -> LayerId {
        LayerId(self.layer_count.replace(self.layer_count.get() + 1))
    }

    /// Runs `call`, and returns the communication that it caused.
    pub fn measure_traffic(&self, call: impl FnOnce()) -> Traffic {
        let (first_round, first_operation) =
            (self.mailbox.borrow().round(), self.operation_count.get());
        call();
        let round_count = self.mailbox.borrow().round() - first_round;
        let operation_count = self.operation_count.get() - first_operation;
        Traffic { round_count, transfer_count: operation_count - round_count }
    }

    /// Runs `operation` on the transport, unless an earlier error has poisoned the endpoint. An
    /// error from the transport poisons it.
    fn communicate<T>(&self, operation: impl FnOnce(&dyn Transport) -> Result<T>) -> Result<T> {
        self.check_usable()?;
        self.operation_count.update(|count| count + 1);
        operation(&*self.transport).map_err(|error| self.poison(error))
    }

    fn check_usable(&self) -> Result<()> {
        self.transport.check_running()?;
        if self.is_overlapping.get() {
            return Err(Error::NestedCall);
        }
        self.fatal_error.get().cloned().map_or(Ok(()), Err)
    }

    fn poison(&self, error: Error) -> Error {
        self.fatal_error.get_or_init(|| error).clone()
    }
}
