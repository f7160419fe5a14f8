//! The ways to split a layer over ranks.

use tilework_core::{Error, Result};

use crate::descriptor::Descriptor;
use crate::packed::{ShardAxis, ShardLayout};

/// With fewer recurrent weights than this, a step takes less time than the allgather that
/// `Split::Units` would add to it: a few microseconds on a fast network.
const MIN_UNIT_SPLIT_WEIGHT_COUNT: usize = 1 << 17;

/// From this many sequences per rank, a step is bound by arithmetic, not by reading the weights.
const MIN_COMPUTE_BOUND_BATCH: usize = 12;

/// How ranks divide a layer's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// By batch if the layer is small or every rank gets many sequences, and otherwise by units.
    /// The default is this, for a batch of 1.
    Auto {
        /// The expected number of sequences in a call. Any other number works too.
        batch: usize,
    },
    /// Each rank stores and computes some of the hidden units, for all sequences. There is one
    /// allgather per step, or two for an LSTM with a projection or a GRU without
    /// `linear_before_reset`.
    Units,
    /// Each rank stores all the weights and computes some of the sequences. There is no
    /// communication between steps.
    Batch,
    /// For an LSTM only: each of four ranks stores and computes one gate, and all of them update the
    /// state. Fewer ranks take several gates each. It transfers four times the data of `Units`, and
    /// serves as a baseline.
    Gates,
}

impl Default for Split {
    fn default() -> Self {
        Self::Auto { batch: 1 }
    }
}

impl Split {
    /// Validates the split for a layer, and replaces `Auto`.
    pub(super) fn resolve(self, descriptor: &Descriptor, rank_count: usize) -> Result<Self> {
        match self {
            Self::Auto { batch } => {
                let row_count = descriptor.structure.gate_count() * descriptor.settings.hidden_size;
                let is_small = row_count * descriptor.h_size() < MIN_UNIT_SPLIT_WEIGHT_COUNT;
                let is_compute_bound = batch / rank_count >= MIN_COMPUTE_BOUND_BATCH;
                Ok(if is_small || is_compute_bound { Self::Batch } else { Self::Units })
            }
            Self::Gates if !descriptor.structure.has_cell_state => Err(Error::unsupported(
                "split",
                format_args!(
                    "Split::Gates is only for Lstm; use Split::Units or Split::Batch for {}",
                    descriptor.cell.layer_name()
                ),
            )),
            _ => Ok(self),
        }
    }

    pub(super) fn select_layout(
        self,
        whole: &ShardLayout,
        rank: usize,
        rank_count: usize,
    ) -> ShardLayout {
        match self {
            Self::Units if rank_count > 1 => whole.split(ShardAxis::Units, rank, rank_count),
            Self::Gates if rank_count > 1 => whole.split(ShardAxis::Gates, rank, rank_count),
            _ => whole.clone(),
        }
    }
}
