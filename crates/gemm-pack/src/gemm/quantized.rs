//! The integer GEMM. It encodes a block of A's rows, and converts each block of sums while it is in L2.

use super::api::check_shape;
use super::plan::{estimate_cycles, partition_output};
use super::problem::GemmShape;
use crate::kernel::{FloatKernel, MatrixRows, Panels, Successive, run_macro_kernel};
use crate::matrix::{MatMut, MatRef};
use crate::pack::QuantizedB;
use std::ops::Range;
use tilework_core::epilogue::{FusedEpilogue, QuantizedEpilogue};
use tilework_core::memory::{Workspace, WorkspaceSize, pad_leading_dimension};
use tilework_core::parallel::{RangePartitioner, estimate_thread_count};
use tilework_core::quantized::{InputEncoder, TypedMatrix};
use tilework_core::{
    Activation, CpuProfile, Format, QuantizedFormat, RawMat, Residual, ResolvedResidual, Result,
    check,
};

/// `c = activation(a · b + bias)` for 8-bit `a` and `b`, with exact i32 sums. Every instruction set gives
/// the same integers.
///
/// Each matrix comes with its format: a [`Quantization`](crate::Quantization), or for `c` also
/// [`AsF32`](crate::AsF32) or [`AsI32`](crate::AsI32).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct QuantizedGemm<'a> {
    activation: &'a Activation,
}

impl Default for QuantizedGemm<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a> QuantizedGemm<'a> {
    /// A product without an activation.
    pub fn new() -> Self {
        Self { activation: &Activation::Identity }
    }

    /// Applies a function to each real output, before it is quantised.
    pub fn activation(self, activation: &'a Activation) -> Self {
        Self { activation }
    }

    /// Multiplies an m × k `a` by a k × n `b` into an m × n `c`, on the caller's rayon pool.
    pub fn run<Q: QuantizedFormat, F: Format>(
        &self,
        a: MatRef<'_, Q::Byte>,
        a_format: Q,
        b: &QuantizedB,
        c: MatMut<'_, F::Element>,
        c_format: F,
    ) -> Result<()> {
        let output = TypedMatrix::new(c.raw(), c_format.describe("output_format")?);
        // SAFETY: the views borrow their elements, `c` exclusively.
        unsafe { self.validate_args(a, a_format, b, None, output)?.run() }
    }

    /// As [`run`](Self::run), and adds a residual of `c`'s element type before or after the activation.
    #[expect(clippy::too_many_arguments, reason = "each of three matrices has a format")]
    pub fn run_with_residual<Q: QuantizedFormat, F: Format>(
        &self,
        a: MatRef<'_, Q::Byte>,
        a_format: Q,
        b: &QuantizedB,
        residual: Residual<MatRef<'_, F::Element>>,
        residual_format: F,
        c: MatMut<'_, F::Element>,
        c_format: F,
    ) -> Result<()> {
        let output = TypedMatrix::new(c.raw(), c_format.describe("output_format")?);
        let format = residual_format.describe("residual_format")?;
        let residual = ResolvedResidual::new(residual.map(|r| r.raw()), self.activation, c.raw());
        let residual = residual.map(|matrix| TypedMatrix::new(matrix, format));
        // SAFETY: the views borrow their elements, `c` exclusively.
        unsafe { self.validate_args(a, a_format, b, Some(residual), output)?.run() }
    }

    fn validate_args<Q: QuantizedFormat>(
        &self,
        a: MatRef<'_, Q::Byte>,
        a_format: Q,
        b: &'a QuantizedB,
        residual: Option<ResolvedResidual<TypedMatrix>>,
        output: TypedMatrix,
    ) -> Result<QuantizedProblem<'a>> {
        let ([m, k], [_, n]) = (a.shape(), b.shape());
        check_shape("b", [k, n], b.shape())?;
        check_shape("c", [m, n], output.bytes.shape())?;
        residual.map_or(Ok(()), |r| check_shape("residual", [m, n], r.tensor.bytes.shape()))?;
        check::activation(self.activation, n)?;
        let quantization = a_format.describe_bytes("input_format")?;
        let encoder =
            InputEncoder { backend: b.matrices.backend(), encoding: b.encoding, quantization };
        let has_residual = residual.is_some();
        let epilogue = QuantizedEpilogue::new(
            &b.channels,
            self.activation,
            encoder,
            output.format,
            has_residual,
        )?;
        let (start, RawMat { row_stride, column_stride, .. }) = (a.raw().start.cast(), a.raw());
        let a = RawMat { start, row_count: m, column_count: k, row_stride, column_stride };
        Ok(QuantizedProblem { a, encoder, b, epilogue, residual, output })
    }
}

/// A product whose shapes match. It is *valid* if the output is writable, and the other matrices are
/// readable and do not overlap it, unless the residual is the output.
struct QuantizedProblem<'a> {
    a: RawMat<u8>,
    encoder: InputEncoder,
    b: &'a QuantizedB,
    epilogue: QuantizedEpilogue<'a>,
    residual: Option<ResolvedResidual<TypedMatrix>>,
    output: TypedMatrix,
}

/// The size of the blocks of C, and the row strides of their scratch in words.
#[derive(Clone, Copy)]
struct BlockPlan {
    row_count: usize,
    column_count: usize,
    lhs_stride: usize,
    sum_stride: usize,
}

impl BlockPlan {
    /// For tasks of up to `m` rows and `n` columns, and a reduction of `k` words.
    fn new(profile: &CpuProfile, nr: usize, GemmShape { m, n, k }: GemmShape) -> Self {
        /// The rows that amortise a pass over B, and the most that are encoded at once.
        const ROW_COUNTS: [usize; 2] = [8 * FloatKernel::MR, 24 * FloatKernel::MR];
        let block_words = profile.l2_bytes / 4 / size_of::<f32>();
        let max_rows = (2 * block_words / k.max(1)).clamp(ROW_COUNTS[0], ROW_COUNTS[1]);
        let row_count = m.min(max_rows.next_multiple_of(FloatKernel::MR));
        let column_count = n.min((block_words / row_count).next_multiple_of(nr));
        // Short rows stay adjacent, so that the passes over them can join them.
        let pad = |len: usize| if len < 256 { len } else { pad_leading_dimension(len) };
        Self { row_count, column_count, lhs_stride: pad(k), sum_stride: pad(column_count) }
    }
}

impl QuantizedProblem<'_> {
    /// # Safety
    /// The problem is valid.
    unsafe fn run(&self) -> Result<()> {
        let (profile, backend) = (CpuProfile::current(), self.encoder.backend);
        let (m, [k, n]) = (self.a.row_count, self.b.matrices.shape());
        if m == 0 || n == 0 {
            return Ok(());
        }
        let shape = GemmShape { m, n, k };
        let thread_count = estimate_thread_count(profile, estimate_cycles(profile, backend, shape));
        let partition = partition_output(profile, backend, shape, thread_count);
        let [m, n] = partition.largest_block();
        let plan = BlockPlan::new(profile, backend.nr(), GemmShape { m, n, k });
        let [lhs_size, sum_size] = [plan.lhs_stride, plan.sum_stride]
            .map(|stride| WorkspaceSize::of::<f32>(stride.saturating_mul(plan.row_count)));
        // SAFETY: the partition's blocks are disjoint parts of the output, and start on a panel.
        partition.run(lhs_size + sum_size, |[rows, columns], workspace| unsafe {
            self.compute(profile, plan, rows, columns, workspace)
        })
    }

    /// # Safety
    /// The problem is valid. The ranges are inside C, `columns` starts on a panel, and no other thread
    /// accesses that part of C.
    unsafe fn compute(
        &self,
        profile: &CpuProfile,
        plan: BlockPlan,
        rows: Range<usize>,
        columns: Range<usize>,
        mut workspace: Workspace<'_>,
    ) {
        let (matrices, depth) = (&self.b.matrices, self.b.matrices.shape()[0]);
        let [lhs, sums] = [plan.lhs_stride, plan.sum_stride]
            .map(|stride| workspace.take::<f32>(plan.row_count * stride).as_mut_ptr());
        let kernel = &mut matrices.kernel();
        let blocking = kernel.select_blocking(profile, depth);
        let locate = |column: usize| -> Panels<f32> { matrices.panels(0).skip(0, column) };
        let column_blocks = RangePartitioner::new(columns.clone(), self.encoder.backend.nr());
        for rows in RangePartitioner::new(rows, FloatKernel::MR).chunks(plan.row_count) {
            let a = self.a.block(rows.clone(), 0..self.a.column_count);
            // SAFETY: these are rows of A, and the scratch holds `plan.row_count` rows of words.
            unsafe { self.encoder.encode(a, lhs, plan.lhs_stride) };
            let lhs = RawMat::row_major(lhs, rows.len(), depth, plan.lhs_stride);
            for block in column_blocks.chunks(plan.column_count) {
                let sums = RawMat::row_major(sums, rows.len(), block.len(), plan.sum_stride);
                let lhs =
                    &mut MatrixRows::new(lhs, FusedEpilogue::new(sums.start, sums.row_stride));
                let next_column = if block.end < columns.end { block.end } else { columns.start };
                let rhs =
                    &mut Successive { panels: locate(block.start), next: locate(next_column) };
                let select = |matrix: TypedMatrix| matrix.block(rows.clone(), block.clone());
                let residual = self.residual.map(|residual| residual.map(select));
                // SAFETY: the block is inside the plan's scratch and inside this thread's part of C.
                unsafe {
                    run_macro_kernel(profile, kernel, blocking, lhs, rhs, depth, block.len());
                    self.epilogue.apply(sums, block.start, residual, select(self.output));
                }
            }
        }
    }
}
