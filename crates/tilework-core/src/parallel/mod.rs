//! Partitioning, and fork-join on the caller's rayon pool.

mod fork_join;
mod grid;
mod range;
mod spin;
mod tasks;
mod thread_count;

pub use grid::GridPartition;
pub use range::RangePartitioner;
pub use spin::SpinWait;
pub use tasks::{for_each_chunk_mut, run, run_in, run_on_chunks};
pub use thread_count::estimate_thread_count;
