//! The kinds of case. Each parses its keys into a [`Problem`], which builds a [`Workload`].

mod convolution;
mod epilogue;
mod gemm;
mod im2col;
mod int8;
mod linear;
mod network;
mod operators;
mod pooling;
mod recurrent;
mod softmax;
mod window;
mod xnor;

use crate::accuracy::Accuracy;
use crate::keys::Keys;
use crate::{Isa, peak};
use anyhow::Result;
use cluster::World;
use pooling::PoolingKind;
use serde::{Deserialize, Serialize};
use window::SpatialRank;

type Parser = fn(&mut Keys) -> Result<Box<dyn Problem>>;

/// Each kind's name, and the parser of its keys.
pub(crate) const KINDS: &[(&str, Parser)] = &[
    ("gemm", gemm::parse),
    ("fc", linear::parse),
    ("softmax", softmax::parse),
    ("conv", |keys| convolution::parse(keys, SpatialRank::Two, false)),
    ("conv1d", |keys| convolution::parse(keys, SpatialRank::One, false)),
    ("conv3d", |keys| convolution::parse(keys, SpatialRank::Three, false)),
    ("deconv", |keys| convolution::parse(keys, SpatialRank::Two, true)),
    ("deconv1d", |keys| convolution::parse(keys, SpatialRank::One, true)),
    ("maxpool", |keys| pooling::parse(keys, PoolingKind::Max)),
    ("avgpool", |keys| pooling::parse(keys, PoolingKind::Average)),
    ("globalpool", |keys| pooling::parse(keys, PoolingKind::Global)),
    ("im2col", |keys| im2col::parse(keys, false)),
    ("col2im", |keys| im2col::parse(keys, true)),
    ("lstm", recurrent::parse_lstm),
    ("gru", recurrent::parse_gru),
    ("xnor", xnor::parse),
    ("net", network::parse),
    ("unary", operators::elementwise::parse_unary),
    ("binary", operators::elementwise::parse_binary),
    ("norm", operators::normalization::parse_norm),
    ("softmax_axis", operators::normalization::parse_softmax),
    ("reduce", operators::reduction::parse_reduce),
    ("layout", operators::layout::parse_layout),
    ("resize", operators::resize::parse_resize),
    ("attention", operators::attention::parse_attention),
];

/// A parsed case. Nothing is allocated until it is built.
///
/// Counts are floats, because sizes come from the user and their products may overflow.
pub trait Problem: Send + Sync {
    /// An upper estimate of the memory that building, calling and checking the case takes, not
    /// counting the per-thread scratch and the copies of a cold case.
    fn estimate_bytes(&self) -> f64;

    /// The arithmetic operations of one call, as the direct algorithm counts them.
    fn count_operations(&self) -> f64;

    /// Measures the peak operations per second of the current pool. It is called once per kind.
    fn measure_peak(&self, isa: Isa) -> Result<f64> {
        peak::measure_fma_rate(isa)
    }

    /// Generates seeded random operands, and packs the weights.
    fn build(&self, isa: Isa) -> Result<Box<dyn Workload>>;

    /// As [`build`](Self::build), over the ranks of `world`. It is a collective call.
    fn build_distributed<'w>(
        &self,
        _isa: Isa,
        _world: &'w World,
    ) -> Result<Box<dyn DistributedWorkload + 'w>> {
        anyhow::bail!("--ranks runs only conv, net, lstm and gru cases")
    }
}

/// One rank's part of a [`Workload`]. All ranks make the same calls.
pub trait DistributedWorkload {
    /// The call that is timed.
    fn call(&mut self) -> Result<()>;

    /// The name of the algorithm or partitioning.
    fn algorithm(&self) -> String;

    /// Measures the error of the last call's outputs on this rank, if it has any.
    fn measure_accuracy(&self) -> Option<Accuracy>;
}

/// The number of samples of `batch` whose inputs and outputs are stored on this rank.
fn count_local_samples(world: &World, batch: usize, resident: bool) -> usize {
    match resident {
        true => world.partition(batch).range(world.rank()).len(),
        false => batch * usize::from(world.is_root()),
    }
}

/// A layer with its operands, ready for repeated calls.
pub trait Workload: Send {
    /// The call that is timed.
    fn call(&mut self) -> Result<()>;

    /// The name of the layer's algorithm.
    fn algorithm(&self) -> String;

    /// The seconds that building the layer took.
    fn pack_seconds(&self) -> f64 {
        0.0
    }

    /// Measures the last call's error against f64, on sampled outputs.
    fn measure_accuracy(&self) -> Option<Accuracy>;

    /// The values that its `algorithm` key may take.
    fn list_algorithms(&self) -> Vec<String> {
        Vec::new()
    }

    /// A network's memory use.
    fn memory(&self) -> Option<Memory> {
        None
    }

    /// Calls a network once, and times each of its layers.
    fn time_layers(&mut self) -> Result<Vec<LayerTime>> {
        Ok(Vec::new())
    }
}

/// A network's memory, in bytes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Memory {
    /// The weights as a checkpoint holds them.
    pub weights: usize,
    /// The layers' packed weights.
    pub packed: usize,
    /// The buffers between the layers.
    pub activations: usize,
}

/// One layer's part of a network's time.
#[derive(Clone, Serialize, Deserialize)]
pub struct LayerTime {
    /// The layer's name in the checkpoint, and its shape.
    pub layer: String,
    /// The name of its algorithm.
    pub algorithm: String,
    /// As in [`Problem::count_operations`].
    pub operations: f64,
    /// Its time within a forward pass of the whole network.
    pub seconds: f64,
}
