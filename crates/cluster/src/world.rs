//! One rank's handle on all the ranks.

use std::fmt::{self, Display};
use std::rc::Rc;

use crate::endpoint::{CallDescriptor, Endpoint, Setting};
use crate::{Partition, Result};

/// One rank's handle on all the ranks of a job.
///
/// Every method that returns a `Result` is *collective*: all ranks call it, in the same order.
/// It first validates that they did, and that their arguments are consistent, so an error on one
/// rank is an error on all. Dropping the world is collective too: ranks that are in another call
/// then get [`Error::Left`](crate::Error::Left). A panic on one rank ends the job.
///
/// A world stays on the thread that created it. That thread is a member of the rank's rayon pool,
/// so layers called from it use the rank's cores.
pub struct World {
    pub(crate) endpoint: Rc<Endpoint>,
}

impl World {
    pub(crate) fn new(endpoint: Endpoint) -> Self {
        Self { endpoint: Rc::new(endpoint) }
    }

    /// This rank's index, from 0.
    pub fn rank(&self) -> usize {
        self.endpoint.rank()
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.endpoint.rank_count()
    }

    /// Whether this rank is the [`ROOT`](crate::ROOT).
    pub fn is_root(&self) -> bool {
        self.endpoint.is_root()
    }

    /// The number of threads in this rank's pool.
    pub fn threads(&self) -> usize {
        rayon::current_num_threads()
    }

    /// Partitions `items` items evenly over the ranks.
    pub fn partition(&self, items: usize) -> Partition {
        Partition::new_unchecked(items, self.ranks())
    }

    /// Checks that all ranks are in the same `call` with the same `settings`, and that every
    /// rank's `result` is `Ok`. Returns this rank's value, or the same error on every rank.
    ///
    /// ```
    /// let errors = cluster::World::spawn(3, |world| {
    ///     let stride = if world.rank() == 2 { 1 } else { 2 };
    ///     world.agree("my layer", &[("stride", &stride)], Ok::<_, String>(())).unwrap_err()
    /// })?;
    /// let message = "rank 2 differs from the root in `stride`: expected 2, got 1";
    /// assert!(errors.iter().all(|error| error.to_string() == message));
    /// # Ok::<(), cluster::Error>(())
    /// ```
    pub fn agree<T, E: Display>(
        &self,
        call: &str,
        settings: &[Setting<'_>],
        result: Result<T, E>,
    ) -> Result<T> {
        self.endpoint.validate(CallDescriptor::new(call, settings), result)
    }

    /// Returns this rank's value if every rank's `result` is `Ok`, and otherwise the lowest
    /// failing rank's error, on every rank. Use it after work that may fail on one rank only.
    pub fn check<T, E: Display>(&self, result: Result<T, E>) -> Result<T> {
        self.agree("check", &[], result)
    }

    #[doc(hidden)]
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.endpoint.leave();
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World").field("rank", &self.rank()).field("ranks", &self.ranks()).finish()
    }
}
