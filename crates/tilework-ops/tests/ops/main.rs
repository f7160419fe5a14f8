//! Every operator against its f64 reference, on every instruction set.

#[cfg(feature = "attention")]
mod attention;
mod elementwise;
mod harness;
mod invalid_arguments;
mod layout;
mod norm;
mod quantized;
mod reduce;
mod resize;
mod softmax;

#[global_allocator]
static ALLOCATOR: test_support::CountingAllocator = test_support::CountingAllocator;
