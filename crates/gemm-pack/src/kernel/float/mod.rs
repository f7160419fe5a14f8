//! The f32 micro-kernels. B may be stored in half precision.

mod args;
mod dot;
mod family;
mod few_rows;
mod format;
mod outer;
mod rhs_load;
mod shallow;
mod table;
mod tiling;

pub use args::{FloatKernelArgs, FloatRowGroup};
pub(crate) use dot::reduce_to_lanes;
pub use family::{FloatKernel, TilePlan};
pub(crate) use few_rows::FewRowsKernel;
pub use format::RhsFormat;
pub use shallow::{ShallowKernel, ShallowMode};
