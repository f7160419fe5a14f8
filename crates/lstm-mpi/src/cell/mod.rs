//! The recurrences. Each implements [`RnnCell`], and the rest of the crate serves all of them.

mod activation;
mod elman;
mod gru;
mod interface;
mod lstm;
mod operands;

pub(crate) use activation::Activations;
pub use activation::Nonlinearity;
pub use elman::ElmanCell;
pub use gru::GruCell;
pub use interface::CellKind;
pub(crate) use interface::{CellStructure, NamedSetting, RnnCell, SecondStage};
pub use lstm::LstmCell;
pub(crate) use operands::{AccumulatorStrides, UpdateArgs, UpdateMatrices};
