//! The allgather in every step, between ranks that each compute some columns of a cell.

use cluster::World;
use tilework_core::Result;

use super::packet::TransferBuffer;
use crate::packed::PackedLayer;
use crate::run::{MAX_TIME_BLOCK_ROWS, ScratchMatrix};

pub(super) struct ColumnAllgather<'a> {
    world: &'a World,
    /// The send buffer, with this rank's columns of every row, and then the receive buffer, with
    /// every rank's in rank order.
    buffer: TransferBuffer,
}

impl<'a> ColumnAllgather<'a> {
    pub fn new(world: &'a World, layer: &PackedLayer, batch_size: usize) -> Result<Self> {
        let PackedLayer { descriptor, layout, .. } = layer;
        let padded_size = descriptor.settings.hidden_size.next_multiple_of(layout.unit_alignment);
        let max_width = padded_size.max(descriptor.h_size()).max(layout.accumulator_width());
        let shape = [2, batch_size.min(MAX_TIME_BLOCK_ROWS), max_width];
        Ok(Self { world, buffer: TransferBuffer::acquire("batch", &shape)? })
    }

    /// Fills in the other ranks' columns of `rows`. They are partitioned over the ranks in blocks
    /// of `block_width` columns.
    pub fn run(&mut self, mut rows: ScratchMatrix<'_>, block_width: usize) -> Result<()> {
        let (rank, width) = (self.world.rank(), rows.column_count);
        let padded_columns =
            self.world.partition(width.div_ceil(block_width)).scaled(block_width)?;
        let parts = padded_columns.scaled(rows.row_count)?;
        let (send, receive) = self.buffer.as_mut_slice().split_at_mut(parts.range(rank).len());
        // A rank's columns, and the row stride of its part of a buffer.
        let get_columns = |rank| {
            let padded = padded_columns.range(rank);
            (padded.start.min(width)..padded.end.min(width), padded.len())
        };

        let (columns, stride) = get_columns(rank);
        for row in 0..rows.row_count {
            send[row * stride..][..columns.len()].copy_from_slice(&rows.row(row)[columns.clone()]);
        }
        let receive = &mut receive[..parts.total()];
        self.world.endpoint().allgather(&|rank| parts.range(rank), send, receive)?;
        for source in (0..self.world.ranks()).filter(|&source| source != rank) {
            let ((columns, stride), part) = (get_columns(source), &receive[parts.range(source)]);
            for row in 0..rows.row_count {
                let values = &part[row * stride..][..columns.len()];
                rows.row_mut(row)[columns.clone()].copy_from_slice(values);
            }
        }
        Ok(())
    }
}
