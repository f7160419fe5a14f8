//! Tests of graphs through the public API. Single operators are checked against ONNX's backend
//! cases in `tilework-onnx`; these tests check that rewriting and planning change no result.

mod batching;
mod dynamic_shapes;
mod harness;
mod invalid_arguments;
mod load_time_rewrites;
mod plan_time_rewrites;
mod quantized;
mod random_graphs;
mod runtime;

#[global_allocator]
static ALLOCATOR: test_support::CountingAllocator = test_support::CountingAllocator;
