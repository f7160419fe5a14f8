//! The micro-kernels, and the one macro-kernel that runs them.
//!
//! A micro-kernel is a batch-reduce GEMM, as in oneDNN, with an optional indirection buffer, as in
//! XNNPACK. It broadcasts values from unpacked rows of A against packed panels of B, and reduces
//! over a list of [`Segment`]s. A GEMM has one segment, and a convolution one for each kernel row.
//!
//! ```text
//! accumulator[i][j] = Σ segments Σ k < len   A[row i][lhs_offset + k] · B[rhs_row + k][j]
//! ```
//!
//! The summation order is the same in every register tile. So a result depends on the segments, the
//! K blocks and B's format, but never on which rows and columns are computed with it.

mod float;
mod macro_kernel;
mod micro_kernel;

pub(crate) use float::{FewRowsKernel, reduce_to_lanes};
pub use float::{
    FloatKernel, FloatKernelArgs, FloatRowGroup, RhsFormat, ShallowKernel, ShallowMode, TilePlan,
};
pub use macro_kernel::{Blocking, LhsSource, MatrixRows, RhsSource, Successive, run_macro_kernel};
pub use micro_kernel::{KernelArgs, MicroKernel, Panels, RowGroup, RowOffsets, Segment};
