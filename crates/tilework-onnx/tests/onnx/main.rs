//! Loads models that the tests write, and ONNX's backend node cases.

mod contrib;
mod exercise;
mod external_data;
mod malformed;
mod mutation;
mod node_cases;
mod opsets;
mod resources;
mod structure;
mod support;
mod tensors;
mod unsupported;

#[global_allocator]
static ALLOCATOR: test_support::CountingAllocator = test_support::CountingAllocator;
