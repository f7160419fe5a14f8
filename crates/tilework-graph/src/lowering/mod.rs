//! Turns nodes into steps, once the shapes are known.
//!
//! A [`View`] gives a flat tensor a shape and an axis order, so transposing and most reshaping cost
//! nothing. Each operator either works in its input's order or asks for the one that it needs. That
//! keeps images NHWC from the first convolution to the last. A step on constants runs at once, which
//! evaluates shape arithmetic with the same kernels as everything else.

mod attention;
mod cast;
mod convolution;
mod detection;
mod dispatch;
mod elementwise;
mod emit;
mod generators;
mod indexing;
mod integer;
mod layout;
mod lines;
mod matmul;
mod normalization;
mod pooling;
mod quantization;
mod quantized_products;
mod recurrent;
mod reduction;
mod resampling;
mod shapes;
mod slicing;
mod strided;
mod view;

pub(crate) use emit::{FoldLimits, Lowering};
pub(crate) use view::{View, resolve_axis};
