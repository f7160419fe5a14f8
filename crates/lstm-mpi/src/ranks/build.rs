//! Building a layer on all ranks, from weights that only the root has.

use cluster::World;
use tilework_core::Result;
use tilework_core::memory::{try_reserve, try_zeroed_vec};

use super::distributed::DistributedRecurrent;
use super::protocol::RankLayer;
use super::split::Split;
use crate::builder::RecurrentBuilder;
use crate::cell::CellKind;
use crate::descriptor::Descriptor;
use crate::packed::{PackedCell, PackedLayer, Shard, ShardHeader, ShardLayout};
use crate::weights::{CellWeights, has_only_onnx_weights};

impl<C: CellKind> RecurrentBuilder<'_, C> {
    /// Builds the layer on all ranks of `world`, which call this with the same settings.
    ///
    /// Only the root needs the weights: it sends every other rank its shard. Ranks with different
    /// instruction sets get an error: on mixed machines, force one [`isa`](Self::isa).
    pub fn build_on(self, world: &World, split: Split) -> Result<DistributedRecurrent<'_, C>> {
        let call_name = &format!("{}Builder::build_on", self.cell.layer_name());
        let prepared = self.validate_settings().and_then(|descriptor| {
            let split = split.resolve(&descriptor, world.ranks())?;
            let weights =
                if world.is_root() { self.validate_weights(&descriptor)? } else { Vec::new() };
            Ok((descriptor, split, weights))
        });
        let mut settings = self.settings.list_with(&self.cell);
        settings.push(("split", &split));
        let (mut descriptor, split, weights) = world.agree(call_name, &settings, prepared)?;

        let mut is_onnx = [u8::from(has_only_onnx_weights(&weights))];
        world.endpoint().broadcast(&mut is_onnx)?;
        if is_onnx == [1] {
            descriptor.apply_onnx_defaults();
        }
        let whole = ShardLayout::whole(&descriptor);
        let distributor =
            WeightDistributor { world, call_name, descriptor: &descriptor, split, whole };
        let (layout, cells) =
            (distributor.select_layout(world.rank()), distributor.pack_cells(&weights)?);
        let local = PackedLayer { descriptor, layout, cells };
        Ok(DistributedRecurrent::new(RankLayer::new(world, split, local)))
    }
}

struct WeightDistributor<'a> {
    world: &'a World,
    call_name: &'a str,
    descriptor: &'a Descriptor,
    split: Split,
    whole: ShardLayout,
}

impl WeightDistributor<'_> {
    fn select_layout(&self, rank: usize) -> ShardLayout {
        self.split.select_layout(&self.whole, rank, self.world.ranks())
    }

    /// Returns `result` if it is `Ok` on every rank, and otherwise the same error on all of them.
    fn validate<T>(&self, result: Result<T>) -> Result<T> {
        self.world.agree(self.call_name, &[], result)
    }

    /// Packs this rank's shard of every cell. `weights` is empty except on the root.
    fn pack_cells(&self, weights: &[CellWeights<'_>]) -> Result<Vec<PackedCell>> {
        let mut cells = Vec::new();
        self.validate(try_reserve("layers", &mut cells, self.descriptor.cell_count()))?;
        for cell_index in 0..self.descriptor.cell_count() {
            let shard = self.distribute_cell(cell_index, weights.get(cell_index))?;
            cells.push(self.validate(PackedCell::new(self.descriptor, cell_index, &shard))?);
        }
        Ok(cells)
    }

    /// Gives every rank its shard of one cell. Only the root has the `weights`.
    fn distribute_cell(
        &self,
        cell_index: usize,
        weights: Option<&CellWeights<'_>>,
    ) -> Result<Shard> {
        let (world, descriptor, endpoint) = (self.world, self.descriptor, self.world.endpoint());
        let encode_header = |weights| ShardHeader::new(descriptor, weights).to_bytes();
        let mut header = weights.map(encode_header).unwrap_or_default();
        endpoint.broadcast(&mut header)?;
        let header = ShardHeader::from_bytes(header);
        // The root copies a shard out of its weights. The other ranks allocate one to receive into.
        let create_shard = |rank| match weights {
            Some(weights) => {
                Shard::extract(descriptor, cell_index, &self.select_layout(rank), weights)
            }
            None => Shard::zeroed(descriptor, cell_index, &self.select_layout(rank), header),
        };

        if self.select_layout(world.rank()).axis.is_none() {
            let mut shard = self.validate(create_shard(world.rank()))?;
            shard.tensors_mut().into_iter().try_for_each(|tensor| endpoint.broadcast(tensor))?;
            return Ok(shard);
        }

        let prepared = create_shard(world.rank()).and_then(|mut shard| {
            let receive_buffer = try_zeroed_vec("weights", count_elements(&mut shard))?;
            let source_ranks = 0..if world.is_root() { world.ranks() } else { 0 };
            Ok((shard, receive_buffer, concatenate_shards(source_ranks.map(create_shard))?))
        });
        let (mut shard, mut receive_buffer, ConcatenatedShards { values, mut offsets }) =
            self.validate(prepared)?;
        offsets.resize(world.ranks() + 1, 0);
        endpoint.broadcast(&mut offsets)?;
        let get_range = |rank: usize| offsets[rank]..offsets[rank + 1];
        endpoint.scatter(&get_range, &values, &mut receive_buffer)?;
        let mut unread = &receive_buffer[..];
        for tensor in shard.tensors_mut() {
            tensor.copy_from_slice(unread.split_off(..tensor.len()).unwrap_or_default());
        }
        Ok(shard)
    }
}

/// The send buffer of a scatter: the tensors of each shard in turn.
struct ConcatenatedShards {
    values: Vec<f32>,
    /// The start of each shard, and the end of the last.
    offsets: Vec<usize>,
}

fn concatenate_shards(shards: impl Iterator<Item = Result<Shard>>) -> Result<ConcatenatedShards> {
    let (mut values, mut offsets) = (Vec::new(), vec![0]);
    for shard in shards {
        let mut shard = shard?;
        try_reserve("weights", &mut values, count_elements(&mut shard))?;
        shard.tensors_mut().into_iter().for_each(|tensor| values.extend_from_slice(tensor));
        offsets.push(values.len());
    }
    Ok(ConcatenatedShards { values, offsets })
}

fn count_elements(shard: &mut Shard) -> usize {
    shard.tensors_mut().iter().map(|tensor| tensor.len()).sum()
}
