#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod batch;
mod collectives;
#[cfg(feature = "conv")]
mod convolution;
#[doc(hidden)]
pub mod endpoint;
mod partition;
mod point_to_point;
mod start;
mod transport;
mod world;

pub use batch::BatchRunner;
#[cfg(feature = "conv")]
pub use convolution::{DistributedConv, DistributedConv2d};
pub use endpoint::Setting;
/// The MPI bindings that [`WorldBuilder::join`] takes its communicator from.
#[cfg(feature = "mpi")]
pub use mpi;
pub use partition::Partition;
pub use point_to_point::Agreed;
pub use start::WorldBuilder;
pub use tilework_core::{Error, Result};
pub use tilework_simd::Isa;
pub use transport::ROOT;
pub use world::World;
