//! A layer on several ranks.

mod allgather;
mod build;
mod distributed;
mod packet;
mod protocol;
mod split;

pub use distributed::{DistributedGru, DistributedLstm, DistributedRecurrent, DistributedRnn};
pub use split::Split;
