//! Tests of the fully connected layer and softmax through the public API, against f64.

mod case;
mod invalid_arguments;
mod invariants;
mod linear;
mod quantized;
mod softmax;

#[global_allocator]
static ALLOCATOR: test_support::CountingAllocator = test_support::CountingAllocator;
