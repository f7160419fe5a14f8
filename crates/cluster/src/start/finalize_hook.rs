//! Leaving the worlds that are still alive when the caller finalizes MPI.
//!
//! `MPI_Finalize` first deletes the attributes of `MPI_COMM_SELF`, while MPI is fully usable. The
//! hook is such an attribute. Without it, the other ranks would wait for this one forever.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use mpi::attribute::CommAttribute;
use mpi::topology::SimpleCommunicator;
use mpi::traits::AnyCommunicator;

use crate::endpoint::Endpoint;

thread_local! {
    /// The endpoints that this thread has joined, oldest first.
    static ENDPOINTS: RefCell<Vec<Weak<Endpoint>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone)]
struct FinalizeHook;

impl CommAttribute for FinalizeHook {}

impl Drop for FinalizeHook {
    fn drop(&mut self) {
        let endpoints = ENDPOINTS.try_with(RefCell::take).unwrap_or_default();
        endpoints.iter().rev().filter_map(Weak::upgrade).for_each(|endpoint| endpoint.leave());
    }
}

/// Makes `endpoint` leave its world if this thread finalizes MPI first.
pub(super) fn leave_on_finalize(endpoint: &Rc<Endpoint>) {
    let mut communicator = SimpleCommunicator::self_comm();
    if communicator.get_attr::<FinalizeHook>().is_none() {
        communicator.set_attr(FinalizeHook);
    }
    ENDPOINTS.with_borrow_mut(|endpoints| {
        endpoints.retain(|endpoint| endpoint.strong_count() > 0);
        endpoints.push(Rc::downgrade(endpoint));
    });
}
