//! The convolution and pooling layers, tested through the public API against f64.

mod accuracy;
mod api;
mod case;
mod convolution;
mod edge_cases;
mod fuzz;
mod half_precision;
mod invalid_arguments;
mod invariants;
mod layer;
mod memory;
mod pooling;
mod problem;
mod quantized;
mod strategies;
mod streaming;
mod winograd;

#[global_allocator]
static ALLOCATOR: test_support::CountingAllocator = test_support::CountingAllocator;
