#![doc = include_str!("../README.md")]

mod builder;
mod cell;
mod descriptor;
mod packed;
mod ranks;
mod recurrent;
mod run;
mod sequences;
mod state;
mod weights;

pub use builder::{GruBuilder, LstmBuilder, RecurrentBuilder, RnnBuilder};
pub use cell::{CellKind, ElmanCell, GruCell, LstmCell, Nonlinearity};
pub use cluster::World;
pub use descriptor::Direction;
pub use ranks::{DistributedGru, DistributedLstm, DistributedRecurrent, DistributedRnn, Split};
pub use recurrent::{Gru, Lstm, Recurrent, Rnn};
pub use sequences::Sequences;
pub use state::State;
pub use tilework_core::{Error, Precision, Result, Weights, bf16, f16};
pub use tilework_simd::Isa;
pub use weights::{CellWeights, OnnxWeights};
