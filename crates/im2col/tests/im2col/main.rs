//! Tests of the geometry, the views and the column matrix.

#[cfg(feature = "ndarray")]
mod arrays;
mod buffers;
mod columns;
mod geometry;
mod invalid_arguments;
mod regions;
