//! The driver of the convolution and of the dense layer.
//!
//! A call is a GEMM whose rows are output pixels and whose columns are output channels. [`plan`]
//! partitions it over threads, and into cache blocks. For each block of pixels, a [`task`]
//! binarizes the input into scratch ([`staging`]), multiplies it one padding region at a time, so
//! that no padded tap is read, and writes the results ([`output`]). The taps of a narrow group are
//! first packed into [`windows`].

mod call;
mod entry;
mod footprint;
mod output;
mod plan;
mod region_batch;
mod staging;
mod task;
mod windows;

pub(crate) use call::{BinaryLayer, LayerCall};
