//! Tests of the binary layers through the public API, against ±1 arithmetic in f64.

mod case;
mod convolution;
mod edge_cases;
mod fuzzing;
mod invalid_arguments;
mod invariants;
mod linear;
mod memory;
mod packing;
mod pooling;
mod tensors;

#[global_allocator]
static ALLOCATOR: test_support::CountingAllocator = test_support::CountingAllocator;
