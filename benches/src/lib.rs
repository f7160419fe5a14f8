//! Parses benchmark cases, builds their layers, times them and checks their results.
//!
//! The `bench` program and the criterion benchmarks share this library.

pub mod accuracy;
pub mod case;
pub mod data;
pub mod keys;
pub mod kinds;
pub mod peak;
pub mod random;

pub use demo_common::timing;
pub use gemm_pack::Isa;

/// Compiles the examples of the workspace's README. This crate depends on every crate that they use.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct ReadmeExamples;
