//! The explicit column matrix, and its adjoint.

mod index_table;
mod nchw;
mod nhwc;
mod transform;

pub use transform::{col2im, im2col};
