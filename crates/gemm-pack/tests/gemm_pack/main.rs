//! GEMM and its micro-kernels, against f64.

#[cfg(feature = "ndarray")]
mod arrays;
mod bits;
mod case;
mod edge_cases;
mod gemm;
mod invalid_arguments;
mod invariants;
mod micro_kernels;

#[global_allocator]
static ALLOCATOR: test_support::CountingAllocator = test_support::CountingAllocator;
