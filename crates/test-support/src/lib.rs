//! Shared code for Tilework's tests and benchmarks.
//!
//! [`mod@reference`] has f64 implementations that share no code with the crates under test. The
//! `harness` feature adds guarded buffers, a counting allocator, thread pools and proptest
//! configuration. `gemm` and `images` add fixtures for those crates' view types.

mod assertions;
mod data;
pub mod onnx;
mod partition;
pub mod reference;

pub use assertions::{assert_bitwise_equal, assert_close, assert_error_names_argument};
pub use data::{random, random_in};
pub use partition::find_best_partition_cycles;

#[cfg(feature = "harness")]
mod allocations;
#[cfg(feature = "harness")]
mod guard;
#[cfg(feature = "harness")]
mod harness;
#[cfg(feature = "harness")]
mod ranks;
#[cfg(all(feature = "harness", target_family = "wasm"))]
mod wasm_host;

#[cfg(feature = "activations")]
pub mod activations;
#[cfg(feature = "gemm")]
pub mod epilogue;
#[cfg(feature = "images")]
pub mod images;
#[cfg(feature = "gemm")]
pub mod matrices;
#[cfg(all(feature = "activations", feature = "harness"))]
pub mod quantized;

#[cfg(feature = "harness")]
pub use {
    allocations::{
        Allocations, CountingAllocator, count_allocations, fail_each_allocation,
        set_allocation_limit,
    },
    guard::{Guard, Guarded},
    harness::{
        boundary_size, boundary_stride, create_config, fuzz_arguments, is_reduced_effort,
        run_in_pool,
    },
    ranks::assert_error_names_rank,
};
