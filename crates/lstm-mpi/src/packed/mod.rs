//! One rank's weights, from the checkpoint's layout to the micro-kernel's.

mod layer;
mod layout;
mod matrix;
mod shard;

pub(crate) use layer::{PackedCell, PackedGates, PackedLayer, PackedSecondStage};
pub(crate) use layout::{BlockRow, ShardAxis, ShardLayout};
pub(crate) use matrix::{Addend, PackedMatrix};
pub(crate) use shard::{Shard, ShardHeader};
