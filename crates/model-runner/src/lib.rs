//! The parts of `cargo xtask run` that the benchmark of whole models shares.

pub mod memory;
pub mod npy;
