//! Tests of the public modules.

mod activations;
mod memory;
mod partition;
mod threads;

#[global_allocator]
static ALLOCATOR: test_support::CountingAllocator = test_support::CountingAllocator;
