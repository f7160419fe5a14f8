//! The user-facing GEMM, and the validation of its arguments.

use super::driver::{run_gemm, run_gemm_batch, try_run_tiny};
use super::problem::{GemmProblem, GemmShape, Lhs, LinearGemm, Rhs};
use crate::matrix::{MatMut, MatRef};
use crate::pack::PackedB;
use tilework_core::epilogue::Epilogue;
use tilework_core::{Activation, CpuProfile, Error, Residual, ResolvedResidual, Result, check};
use tilework_simd::{Backend, Isa};

/// Computes `c = alpha · a · b + beta · c`. If `beta` is 0, `c` is never read.
#[inline]
pub fn sgemm(alpha: f32, a: MatRef<'_>, b: MatRef<'_>, beta: f32, c: MatMut<'_>) -> Result<()> {
    Gemm::new().alpha(alpha).beta(beta).run(a, b, c)
}

/// The right operand of a product: a [`MatRef`] or a [`&PackedB`](PackedB).
#[derive(Clone, Copy, Debug)]
pub enum Operand<'a> {
    /// Packed during the product, if that is faster.
    Plain(MatRef<'a>),
    /// Packed beforehand. Each row of the result is then bitwise independent of the other rows.
    Packed(&'a PackedB),
}

impl<'a> From<MatRef<'a>> for Operand<'a> {
    #[inline]
    fn from(b: MatRef<'a>) -> Self {
        Self::Plain(b)
    }
}

impl<'a> From<&'a PackedB> for Operand<'a> {
    #[inline]
    fn from(b: &'a PackedB) -> Self {
        Self::Packed(b)
    }
}

/// A matrix product with options: `c = activation(alpha · a · b + beta · c + bias)`.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Gemm<'a> {
    isa: Option<Isa>,
    epilogue: Epilogue<'a>,
    residual: Option<Residual<MatRef<'a>>>,
}

impl<'a> Gemm<'a> {
    /// The product `c = a · b`.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Scales the product. If `alpha` is 0, neither `a` nor `b` is read.
    #[inline]
    pub fn alpha(mut self, alpha: f32) -> Self {
        self.epilogue.alpha = alpha;
        self
    }

    /// Adds `beta` times the previous contents of `c`. If `beta` is 0, `c` is never read.
    #[inline]
    pub fn beta(mut self, beta: f32) -> Self {
        self.epilogue.beta = beta;
        self
    }

    /// Forces an instruction set. A packed `b` must have been packed for it.
    #[inline]
    pub fn isa(mut self, isa: Isa) -> Self {
        self.isa = Some(isa);
        self
    }

    /// Adds `bias[j]` to column `j`.
    #[inline]
    pub fn bias(mut self, bias: &'a [f32]) -> Self {
        self.epilogue.column_bias = Some(bias);
        self
    }

    /// Adds `row_bias[i]` to row `i`.
    #[inline]
    pub fn row_bias(mut self, row_bias: &'a [f32]) -> Self {
        self.epilogue.row_bias = Some(row_bias);
        self
    }

    /// Applies a function to each result. A PReLU's channels are the columns.
    #[inline]
    pub fn activation(mut self, activation: &'a Activation) -> Self {
        self.epilogue.activation = activation;
        self
    }

    /// Adds a matrix before or after the activation.
    #[inline]
    pub fn residual(mut self, residual: Residual<MatRef<'a>>) -> Self {
        self.residual = Some(residual);
        self
    }

    /// Multiplies an m × k `a` by a k × n `b` into an m × n `c`, on the caller's rayon pool.
    #[inline(always)]
    pub fn run<'b>(
        &self,
        a: MatRef<'_>,
        b: impl Into<Operand<'b>>,
        mut c: MatMut<'_>,
    ) -> Result<()> {
        let b = b.into();
        if matches!(b, Operand::Plain(b) if self.try_run_tiny(a, b, &mut c)) {
            return Ok(());
        }
        self.validate_and_run(a, b, c)
    }

    /// Runs a valid, tiny product with a linear epilogue, and returns whether this one is such.
    /// Building its [`GemmProblem`] would take longer than its arithmetic.
    #[inline(always)]
    fn try_run_tiny(&self, a: MatRef<'_>, b: MatRef<'_>, c: &mut MatMut<'_>) -> bool {
        let Epilogue { alpha, beta, .. } = self.epilogue;
        let gemm = LinearGemm { a: a.raw(), b: b.raw(), c: c.raw(), alpha, beta };
        let GemmShape { m, n, k } = gemm.shape();
        let is_valid = gemm.a.row_count == m && gemm.b.row_count == k && gemm.b.column_count == n;
        let is_linear = alpha != 0.0 && self.epilogue.is_linear() && self.residual.is_none();
        let Ok(backend) = self.isa.map_or_else(|| Ok(Backend::best()), Backend::new) else {
            return false;
        };
        // SAFETY: the shapes agree, and the views borrow their elements, `c` exclusively.
        is_valid && is_linear && unsafe { try_run_tiny(backend, &gemm) }
    }

    #[inline(never)]
    fn validate_and_run(&self, a: MatRef<'_>, b: Operand<'_>, c: MatMut<'_>) -> Result<()> {
        let problem = self.validate_args(a, b, &c)?;
        // SAFETY: the shapes were validated, and the views borrow their elements, `c` exclusively.
        unsafe { run_gemm(&problem) }
    }

    /// Runs independent products `(a, b, c)` of any shapes. All are validated before any runs.
    pub fn run_batch<'b, B>(&self, products: &mut [(MatRef<'_>, B, MatMut<'_>)]) -> Result<()>
    where
        B: Into<Operand<'b>> + Copy + Sync,
    {
        let products = &*products;
        let validate_product = |index: usize| {
            let (a, b, c) = &products[index];
            self.validate_args(*a, (*b).into(), c)
        };
        // SAFETY: the shapes are validated on each use, and the views borrow their elements. Each
        // `c` is borrowed exclusively, so it overlaps no other product's operand.
        unsafe { run_gemm_batch(CpuProfile::current(), products.len(), &validate_product) }
    }

    #[inline(always)]
    fn validate_args<'p>(
        &self,
        a: MatRef<'_>,
        b: Operand<'p>,
        c: &MatMut<'_>,
    ) -> Result<GemmProblem<'p>>
    where
        'a: 'p,
    {
        let (backend, rhs, rhs_shape) = match (b, self.isa) {
            (Operand::Plain(b), None) => (Backend::best(), Rhs::Strided(b.raw()), b.shape()),
            (Operand::Plain(b), Some(isa)) => {
                (Backend::new(isa)?, Rhs::Strided(b.raw()), b.shape())
            }
            (Operand::Packed(b), Some(isa)) if isa != b.isa() => {
                let reason = format_args!("{isa} is forced, but b is packed for {}", b.isa());
                return Err(Error::conflict("isa", reason));
            }
            (Operand::Packed(b), _) => (b.matrices.backend(), Rhs::Packed(&b.matrices), b.shape()),
        };
        let ([m, k], [_, n], mut epilogue) = (a.shape(), rhs_shape, self.epilogue);
        if let Operand::Packed(b) = b {
            epilogue.column_scale = b.column_scales.as_deref();
        }
        check_shape("b", [k, n], rhs_shape)?;
        check_shape("c", [m, n], c.shape())?;
        let residual = self.residual.map(|residual| {
            ResolvedResidual::new(residual.map(|view| view.raw()), epilogue.activation, c.raw())
        });
        if let Some(residual) = residual {
            check_shape("residual", [m, n], residual.tensor.shape())?;
        }
        if let Some(bias) = epilogue.column_bias {
            check::length("bias", &[n], bias.len())?;
        }
        if let Some(bias) = epilogue.row_bias {
            check::length("row_bias", &[m], bias.len())?;
        }
        check::activation(epilogue.activation, n)?;
        let depth = if epilogue.alpha == 0.0 { 0 } else { k };
        if depth == 0 {
            // An empty sum stays zero even if alpha is infinite.
            epilogue.alpha = 1.0;
        }
        let lhs = Lhs::Strided(a.raw());
        Ok(GemmProblem { backend, lhs, rhs, output: c.raw(), depth, epilogue, residual })
    }
}

#[inline]
pub(super) fn check_shape(
    argument: &'static str,
    expected: [usize; 2],
    actual: [usize; 2],
) -> Result<()> {
    #[cold]
    fn mismatch(argument: &'static str, [m, n]: [usize; 2], [rows, columns]: [usize; 2]) -> Error {
        Error::shape(
            argument,
            format_args!("a {m} × {n} matrix"),
            format_args!("{rows} × {columns}"),
        )
    }
    if expected == actual { Ok(()) } else { Err(mismatch(argument, expected, actual)) }
}
