//! A packed weight matrix, and its product with rows of activations.

use std::ops::Range;

use gemm_pack::MatRef;
use gemm_pack::kernel::{
    Blocking, FloatKernel, KernelArgs, MatrixRows, MicroKernel, RhsFormat, RowGroup, Segment,
    run_macro_kernel,
};
use gemm_pack::pack::PackedMatrices;
use tilework_core::epilogue::FusedEpilogue;
use tilework_core::{CpuProfile, Precision, RawMat, Result};
use tilework_simd::Backend;

/// The B operand of a GEMM: `k` rows, and one column per gate and unit.
pub(crate) struct PackedMatrix {
    packed: PackedMatrices,
    kernel: FloatKernel,
    /// Selected once, because a small step takes only a few hundred cycles.
    blocking: Blocking,
    /// The profile that `blocking` was selected for.
    profile: &'static CpuProfile,
}

/// What a product is added to.
#[derive(Clone, Copy)]
pub(crate) enum Addend<'a> {
    Zero,
    /// One value for each of the matrix's columns.
    Bias(&'a [f32]),
    /// The output's previous contents.
    Output,
}

impl PackedMatrix {
    /// Packs column-major `weights`.
    ///
    /// The format never depends on the shape, and the K blocks never on the precision. So a rank's
    /// narrow shard has the summation order of the whole matrix, and half weights that of f32 ones.
    pub fn new(backend: Backend, weights: &[f32], k: usize, precision: Precision) -> Result<Self> {
        let column_count = weights.len() / k;
        let mut packed = PackedMatrices::zeroed(backend, precision.into(), 1, k, column_count)?;
        packed.pack(0, 0, MatRef::col_major(weights, [k, column_count])?)?;
        let profile = CpuProfile::current();
        let blocking = FloatKernel::new(backend, RhsFormat::Panels).select_blocking(profile, k);
        Ok(Self { kernel: packed.kernel(), packed, blocking, profile })
    }

    pub fn k(&self) -> usize {
        self.packed.shape()[0]
    }

    pub fn weight_count(&self) -> usize {
        self.packed.shape().iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.packed.bytes()
    }

    /// `output = addend + lhs[.., k_range] · self[k_range, first_column..]`.
    ///
    /// # Safety
    /// - `lhs` and `output` have contiguous rows, and the same number of them.
    /// - `k_range` is within `0..k`, and those columns of `lhs` are readable.
    /// - `output` is writable, and no other thread accesses it.
    /// - `output` is empty, or `first_column` starts a panel and this matrix and any bias have
    ///   `output.column_count` columns from there on.
    #[inline]
    pub unsafe fn multiply(
        &self,
        lhs: RawMat,
        k_range: Range<usize>,
        first_column: usize,
        addend: Addend<'_>,
        output: RawMat,
    ) {
        if output.column_count == 0 {
            return;
        }
        debug_assert!(lhs.row_count == output.row_count && output.has_contiguous_rows());
        debug_assert!(k_range.end <= self.k() && k_range.end <= lhs.column_count);
        debug_assert!(first_column.is_multiple_of(self.packed.backend().nr()));
        debug_assert!(first_column + output.column_count <= self.packed.shape()[1]);
        let mut epilogue = FusedEpilogue::new(output.start, output.row_stride);
        match addend {
            Addend::Zero => {}
            Addend::Bias(bias) => {
                epilogue.column_bias = bias[first_column..][..output.column_count].as_ptr();
            }
            Addend::Output => epilogue.set_addend(output, 1.0),
        }
        let mut rhs = self.packed.panels(0).skip(k_range.start, first_column);
        let (depth, column_count) = (k_range.len(), output.column_count);
        let lhs = lhs.block(0..lhs.row_count, k_range);
        let Self { mut kernel, blocking, profile, .. } = *self;
        // SAFETY: `lhs` has `depth` readable columns, and `rhs` has `depth` rows and the output's
        // columns, in the kernel's format. The output is exclusive, and is the only possible addend.
        unsafe {
            // Most products of a step are a single block, beside which the blocking loops are slow.
            if depth <= blocking.kc && (column_count <= blocking.nc || lhs.row_count == 1) {
                let segments = [Segment { lhs_offset: 0, rhs_row: 0, len: depth }];
                let rows = RowGroup::of_matrix(lhs, &segments, epilogue);
                return kernel.multiply(&KernelArgs {
                    rows,
                    rhs,
                    column_count,
                    prefetch_offset: None,
                });
            }
            let mut lhs = MatrixRows::new(lhs, epilogue);
            run_macro_kernel(
                profile,
                &mut kernel,
                blocking,
                &mut lhs,
                &mut rhs,
                depth,
                column_count,
            );
        }
    }
}
