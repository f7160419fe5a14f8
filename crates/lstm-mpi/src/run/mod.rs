//! The scheduler, which all recurrences share.
//!
//! | level | module | covers |
//! | --- | --- | --- |
//! | call | `call`, `plan` | all layers, directions and sequences, as parallel tasks |
//! | pass | `pass` | a group of sequences, through the cells of one direction |
//! | time block | `time_block`, `schedule` | the steps of one cell that share an input GEMM |
//! | phase | `team`, `step` | the part of a step between two barriers of a thread team |
//! | tile | `tile` | one team member's columns of the first stage |

mod call;
mod matrices;
mod pass;
mod plan;
mod schedule;
mod step;
mod team;
mod tile;
mod time_block;

pub(crate) use call::{Arguments, PreparedCall, allocate_output, validate_arguments};
pub(crate) use matrices::ScratchMatrix;
pub(crate) use schedule::MAX_TIME_BLOCK_ROWS;
