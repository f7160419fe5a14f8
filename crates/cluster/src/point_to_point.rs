//! Messages between two ranks.

use std::ops::Deref;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::{Error, Result, World};

impl World {
    /// Point-to-point messages, for ranks that have agreed on who sends what.
    pub fn agreed(&self) -> Agreed<'_> {
        Agreed { world: self }
    }
}

/// Point-to-point messages. Only the two ranks take part, and messages between them stay in order.
///
/// It dereferences to its [`World`], whose collectives can be mixed with messages in any order.
///
/// ```
/// let received = cluster::World::spawn(2, |world| {
///     let (peer, mut data) = (1 - world.rank(), [0usize]);
///     world.agreed().send(peer, &[world.rank()])?;
///     world.agreed().receive(peer, &mut data).map(|()| data)
/// })?;
/// assert_eq!(received, [Ok([1]), Ok([0])]);
/// # Ok::<(), cluster::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Agreed<'w> {
    world: &'w World,
}

impl Agreed<'_> {
    /// Sends `data` to the rank `to`, and returns once that rank has buffered it. A rank buffers
    /// messages of any size whenever it waits in a call of its world, a `send` included.
    pub fn send<T: Pod>(self, to: usize, data: &[T]) -> Result<()> {
        self.check_peer("to", to)?;
        self.endpoint.send(to, cast_slice(data))
    }

    /// Fills `data` with the next message from the rank `from`.
    ///
    /// A message of another length is an error on this rank, and is discarded. If `from` enters a
    /// collective call or drops its world instead of sending, that is an error on all ranks.
    pub fn receive<T: Pod>(self, from: usize, data: &mut [T]) -> Result<()> {
        self.check_peer("from", from)?;
        while !self.endpoint.try_receive(from, cast_slice_mut(data))? {
            self.agree("receive", &[], Ok::<_, Error>(()))?;
        }
        Ok(())
    }

    fn check_peer(self, argument: &'static str, rank: usize) -> Result<()> {
        if rank < self.ranks() && rank != self.rank() {
            return Ok(());
        }
        let expected = format!("a rank below {} other than {}", self.ranks(), self.rank());
        Err(Error::invalid(argument, expected, rank))
    }
}

impl Deref for Agreed<'_> {
    type Target = World;

    fn deref(&self) -> &World {
        self.world
    }
}
