//! The part of an output that an epilogue is bound to.

use crate::{RawMat, ResolvedResidual};

/// One block of an output matrix. Both matrices have contiguous rows and the same shape.
#[derive(Clone, Copy, Debug)]
pub struct OutputBlock {
    /// Where the kernel stores.
    pub output: RawMat,
    /// The same block of the residual. It must not be [overwritten](ResolvedResidual::is_overwritten).
    pub residual: Option<ResolvedResidual<RawMat>>,
    /// The block's first row in the whole output, which indexes the row bias.
    pub first_row: usize,
    /// The block's first column in the whole output, which indexes the column bias and PReLU slopes.
    pub first_column: usize,
}
