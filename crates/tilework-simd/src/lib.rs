#![doc = include_str!("../README.md")]

mod arch;
mod hint;
mod isa;
pub mod math;
mod popcount;
mod vector;

pub use arch::*;
pub use hint::{fence_streaming_stores, optimization_barrier, prefetch};
pub use isa::{Backend, Isa, IsaError};
pub use popcount::{CountVector, Popcount};
pub use vector::{MAX_LANES, Rounding, Simd, lanes_mut};
