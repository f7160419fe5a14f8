//! What the weight packer and the scheduler know about a recurrence.
//!
//! A step has one or two stages. Every unit of a stage depends on every unit of the stage before:
//!
//! ```text
//! first stage:   accumulators = W·x + R·h + bias     update        → h, or the intermediate
//! projection:    h = P·intermediate
//! candidate:     accumulators = Wₙ·x + Rₙ·intermediate + bias     update_candidate → h
//! ```

use std::fmt::Debug;

use super::activation::Nonlinearity;
use super::operands::UpdateArgs;

/// The recurrence of a layer: [`LstmCell`](crate::LstmCell), [`GruCell`](crate::GruCell) or
/// [`ElmanCell`](crate::ElmanCell). It cannot be implemented outside this crate.
#[expect(private_bounds, reason = "the supertrait seals this one")]
pub trait CellKind: RnnCell + Copy + Default + 'static {}

/// The name of a builder method, and the value that it set.
pub(crate) type NamedSetting<'a> = (&'static str, &'a dyn Debug);

/// The accumulators that a recurrence needs, and its element-wise state update.
pub(crate) trait RnnCell: Debug + Send + Sync {
    /// The name of the public layer type.
    fn layer_name(&self) -> &'static str;

    /// The options that only this recurrence has.
    fn list_settings(&self) -> Vec<NamedSetting<'_>>;

    /// Gives unset options ONNX's defaults rather than PyTorch's.
    fn apply_onnx_defaults(&mut self) {}

    fn structure(&self) -> CellStructure;

    /// Computes the first stage's output from its accumulators.
    fn update(&self, args: UpdateArgs<'_>);

    /// Computes h from the accumulators of [`SecondStage::Candidate`], if the cell has that stage.
    fn update_candidate(&self, _args: UpdateArgs<'_>) {}
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CellStructure {
    /// For each gate in PyTorch's order, its index in ONNX's order.
    pub onnx_gate_indices: &'static [usize],
    /// ONNX's default `activations` for one direction.
    pub default_activations: &'static [Nonlinearity],
    /// Whether the state includes c, and the weights may include peepholes.
    pub has_cell_state: bool,
    /// Whether `R·h + bias_hh` has its own accumulators, apart from those of `W·x + bias_ih`.
    pub separates_recurrent_term: bool,
    pub second_stage: Option<SecondStage>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SecondStage {
    /// Multiplies the intermediate by a `[size, hidden]` matrix.
    Projection { size: usize },
    /// Computes the last gate, whose recurrent weights multiply the intermediate rather than h.
    Candidate,
}

impl CellStructure {
    /// The rows of a checkpoint's weight matrices, per hidden unit.
    pub fn gate_count(&self) -> usize {
        self.onnx_gate_indices.len()
    }

    pub fn first_stage_gate_count(&self) -> usize {
        self.gate_count() - usize::from(self.has_candidate_stage())
    }

    pub fn has_candidate_stage(&self) -> bool {
        self.second_stage == Some(SecondStage::Candidate)
    }

    pub fn projection_size(&self) -> Option<usize> {
        match self.second_stage {
            Some(SecondStage::Projection { size }) => Some(size),
            Some(SecondStage::Candidate) | None => None,
        }
    }
}
