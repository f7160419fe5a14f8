//! The layers against an f64 reference, and the reference against PyTorch and ONNX.

#[macro_use]
mod spec;

mod accuracy;
mod batch;
mod fixtures;
mod invalid_arguments;
mod memory;
mod model;
#[cfg(not(target_family = "wasm"))]
mod ranks;
mod reproducibility;

#[global_allocator]
static ALLOCATOR: test_support::CountingAllocator = test_support::CountingAllocator;
