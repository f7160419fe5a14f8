//! A GEMM whose arguments have been validated.

use crate::pack::PackedMatrices;
use std::ops::Range;
use tilework_core::epilogue::{Epilogue, FusedEpilogue};
use tilework_core::{RawMat, ResolvedResidual};
use tilework_simd::Backend;

/// The left operand.
#[derive(Clone, Copy, Debug)]
pub enum Lhs<'a> {
    /// A matrix with any strides.
    Strided(RawMat),
    /// The transpose of one packed matrix.
    TransposedPacked {
        /// The packed matrices.
        matrices: &'a PackedMatrices,
        /// The index of the matrix.
        index: usize,
    },
}

/// The right operand.
#[derive(Clone, Copy, Debug)]
pub enum Rhs<'a> {
    /// A matrix with any strides.
    Strided(RawMat),
    /// Matrix 0 of a batch that is packed for the problem's backend.
    Packed(&'a PackedMatrices),
}

/// `output = epilogue(lhs · rhs)`.
///
/// A problem is *valid* if:
/// - A has the output's rows and B its columns, and both cover `depth`;
/// - the residual has the output's shape, and the epilogue's slices cover the output;
/// - the output's elements are distinct and writable, and are initialised if they are read;
/// - the other operands are readable, and do not overlap the output unless `residual.is_output`.
#[derive(Clone, Copy, Debug)]
pub struct GemmProblem<'a> {
    /// The instruction set.
    pub backend: Backend,
    /// A.
    pub lhs: Lhs<'a>,
    /// B.
    pub rhs: Rhs<'a>,
    /// C.
    pub output: RawMat,
    /// The length of the reduction.
    pub depth: usize,
    /// The scale, bias and activation.
    pub epilogue: Epilogue<'a>,
    /// The residual.
    pub residual: Option<ResolvedResidual<RawMat>>,
}

/// The dimensions of a GEMM.
#[derive(Clone, Copy, Debug)]
pub(super) struct GemmShape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

/// `c = alpha · a · b + beta · c` on strided matrices, where the reduction is not empty. It is valid
/// under the conditions of [`GemmProblem`].
#[derive(Clone, Copy)]
pub(super) struct LinearGemm {
    pub a: RawMat,
    pub b: RawMat,
    pub c: RawMat,
    pub alpha: f32,
    pub beta: f32,
}

impl GemmProblem<'_> {
    #[inline]
    pub(super) fn shape(&self) -> GemmShape {
        GemmShape { m: self.output.row_count, n: self.output.column_count, k: self.depth }
    }

    /// The problem as a [`LinearGemm`], if it has no packed operand, bias, residual or activation.
    #[inline(always)]
    pub(super) fn as_linear(&self) -> Option<LinearGemm> {
        let (Lhs::Strided(a), Rhs::Strided(b)) = (self.lhs, self.rhs) else { return None };
        let Epilogue { alpha, beta, .. } = self.epilogue;
        let is_linear = self.depth > 0 && self.epilogue.is_linear() && self.residual.is_none();
        is_linear.then_some(LinearGemm { a, b, c: self.output, alpha, beta })
    }
}

impl LinearGemm {
    #[inline]
    pub fn shape(&self) -> GemmShape {
        GemmShape { m: self.c.row_count, n: self.c.column_count, k: self.a.column_count }
    }

    /// The GEMM that computes one block of C.
    #[inline]
    pub fn block(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let k = self.a.column_count;
        let (a, b) = (self.a.block(rows.clone(), 0..k), self.b.block(0..k, columns.clone()));
        Self { a, b, c: self.c.block(rows, columns), ..*self }
    }

    /// The epilogue, if C's rows are contiguous.
    #[inline(always)]
    pub fn fused_epilogue(&self) -> FusedEpilogue {
        let mut epilogue = FusedEpilogue::new(self.c.start, self.c.row_stride);
        epilogue.alpha = self.alpha;
        if self.beta != 0.0 {
            epilogue.set_addend(self.c, self.beta);
        }
        epilogue
    }

    /// The same GEMM as Cᵀ = Bᵀ · Aᵀ.
    #[inline]
    pub fn transposed(&self) -> Self {
        Self { a: self.b.t(), b: self.a.t(), c: self.c.t(), ..*self }
    }
}
