//! Barrier, broadcast, scatter, gather and allgather, each with a validation round before it.

use std::any::type_name;

use bytemuck::Pod;
use tilework_core::check;
use tilework_core::memory::try_zeroed_vec;

use crate::endpoint::{CallDescriptor, Dimension, Setting};
use crate::{Error, Partition, Result, World};

impl World {
    /// Waits until all ranks have called it.
    pub fn barrier(&self) -> Result<()> {
        self.agree("barrier", &[], Ok::<_, Error>(()))?;
        self.endpoint.barrier()
    }

    /// Copies the root's `data` into every other rank's, which must be as long.
    pub fn broadcast<T: Pod>(&self, data: &mut [T]) -> Result<()> {
        self.validate_transfer::<T, _>("broadcast", ("length", &data.len()), Ok(()))?;
        self.endpoint.broadcast(data)
    }

    /// Gives every rank a copy of the root's `data`, whatever its length. Only the root's is read.
    pub fn broadcast_to_vec<T: Pod>(&self, data: &[T]) -> Result<Vec<T>> {
        let settings: [Setting<'_>; _] = [("element type", &type_name::<T>())];
        let call = CallDescriptor::new("broadcast_to_vec", &settings);
        let shape = [Dimension { name: "length", value: self.is_root().then_some(data.len()) }];
        let ((), [len]) = self.endpoint.validate_with_shape(call, shape, Ok::<_, Error>(()))?;
        let mut copy = self.endpoint.validate(call, try_zeroed_vec("data", len))?;
        if self.is_root() {
            copy.copy_from_slice(data);
        }
        self.endpoint.broadcast(&mut copy)?;
        Ok(copy)
    }

    /// Copies each rank's range of the root's `whole` into its `part`. Only the root's `whole` is
    /// read; the other ranks may pass an empty slice.
    pub fn scatter<T: Pod>(&self, parts: Partition, whole: &[T], part: &mut [T]) -> Result<()> {
        let checked = self.check_rooted_operands(parts, whole, part);
        self.validate_transfer::<T, _>("scatter", ("parts", &parts), checked)?;
        let whole = if self.is_root() { whole } else { &[] };
        self.endpoint.scatter(&|rank| parts.range(rank), whole, part)
    }

    /// Copies each rank's `part` into its range of the root's `whole`. Only the root's `whole` is
    /// written; the other ranks may pass an empty slice.
    pub fn gather<T: Pod>(&self, parts: Partition, part: &[T], whole: &mut [T]) -> Result<()> {
        let checked = self.check_rooted_operands(parts, whole, part);
        self.validate_transfer::<T, _>("gather", ("parts", &parts), checked)?;
        let whole = if self.is_root() { whole } else { &mut [] };
        self.endpoint.gather(&|rank| parts.range(rank), part, whole)
    }

    /// An in-place allgather: each rank has filled its own range of `whole`, and gets the others'.
    pub fn allgather<T: Pod>(&self, parts: Partition, whole: &mut [T]) -> Result<()> {
        // The bindings have no `MPI_IN_PLACE`, so the send buffer is a copy.
        let range = parts.range(self.rank());
        let part =
            self.check_whole(parts, whole).and_then(|()| try_zeroed_vec("whole", range.len()));
        let mut part = self.validate_transfer::<T, _>("allgather", ("parts", &parts), part)?;
        part.copy_from_slice(&whole[range]);
        self.endpoint.allgather(&|rank| parts.range(rank), &part, whole)
    }

    fn validate_transfer<T, R>(
        &self,
        call: &str,
        size: Setting<'_>,
        result: Result<R>,
    ) -> Result<R> {
        let element_type = format_args!("{} of {} bytes", type_name::<T>(), size_of::<T>());
        self.agree(call, &[("element type", &element_type), size], result)
    }

    fn check_part_count(&self, parts: Partition) -> Result<()> {
        if parts.parts() == self.ranks() {
            return Ok(());
        }
        Err(Error::invalid("parts", format!("{}, one for each rank", self.ranks()), parts.parts()))
    }

    fn check_whole<T>(&self, parts: Partition, whole: &[T]) -> Result<()> {
        self.check_part_count(parts)?;
        check::length("whole", &[parts.total()], whole.len())
    }

    fn check_rooted_operands<T>(&self, parts: Partition, whole: &[T], part: &[T]) -> Result<()> {
        if self.is_root() { self.check_whole(parts, whole) } else { self.check_part_count(parts) }?;
        check::length("part", &[parts.range(self.rank()).len()], part.len())
    }
}
