//! The general GEMM: blocks of C, each through the macro-kernel and the epilogue.

use super::plan::{self, PackingPlan};
use super::problem::{GemmProblem, GemmShape, Lhs, Rhs};
use super::sources::{LhsBlocks, RhsBlocks, staging_matrix, staging_stride};
use crate::kernel::{FewRowsKernel, FloatKernel, RhsFormat, Segment, run_macro_kernel};
use std::ops::Range;
use tilework_core::epilogue::{FusedEpilogue, OutputBlock};
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_core::parallel::RangePartitioner;
use tilework_core::{CpuProfile, RawMat, ResolvedResidual};

/// A problem with its plan.
pub(super) struct BlockedGemm<'a> {
    profile: &'a CpuProfile,
    /// It may be the transpose of the user's.
    problem: GemmProblem<'a>,
    packing: PackingPlan,
    /// The size of the blocks of C, each of which is completed before the next starts.
    max_block_rows: usize,
    max_block_columns: usize,
    buffer_lens: BufferLens,
}

/// The length of each scratch buffer, which is 0 if its operand is used in place.
#[derive(Clone, Copy, Default)]
struct BufferLens {
    output: usize,
    residual: usize,
    lhs: usize,
    rhs: usize,
}

impl<'a> BlockedGemm<'a> {
    /// Plans a problem whose output is not empty.
    pub fn new(profile: &'a CpuProfile, problem: &GemmProblem<'a>) -> Self {
        let mut problem = *problem;
        let packing = orient_and_plan_packing(profile, &mut problem);
        let is_lhs_staged = !matches!(problem.lhs, Lhs::Strided(a) if a.has_contiguous_rows());
        let is_output_staged = !problem.output.has_contiguous_rows();
        // A block that is read again after its K loop must stay in L2. Otherwise it is as high as
        // the scratch for A allows, which makes copying B for every block cost under 1%.
        let is_revisited = is_output_staged
            || problem.residual.is_some()
            || problem.epilogue.has_deferred_stage(problem.residual.as_ref());
        let (max_block_rows, max_block_columns): (usize, usize) = match is_revisited {
            false => (if is_lhs_staged { 512 } else { 1024 }, 4096),
            true => (if packing.copies_rhs { 256 } else { 128 }, 512),
        };
        let max_block_rows = max_block_rows.next_multiple_of(FloatKernel::MR);

        let (m, n) =
            (problem.shape().m.min(max_block_rows), problem.shape().n.min(max_block_columns));
        let (kc, nc) = (packing.blocking.kc, packing.blocking.nc.min(n));
        let len_if = |is_staged: bool, len: usize| if is_staged { len } else { 0 };
        let buffer_lens = BufferLens {
            output: len_if(is_output_staged, m * staging_stride(n)),
            residual: len_if(problem.residual.is_some_and(needs_copy), m * staging_stride(n)),
            lhs: len_if(is_lhs_staged, m * staging_stride(kc)),
            rhs: len_if(
                packing.copies_rhs,
                match packing.format {
                    RhsFormat::Columns => nc * staging_stride(kc),
                    _ => kc * nc.next_multiple_of(problem.backend.nr()),
                },
            ),
        };
        Self { profile, problem, packing, max_block_rows, max_block_columns, buffer_lens }
    }

    pub fn shape(&self) -> GemmShape {
        self.problem.shape()
    }

    /// The scratch that [`compute`](Self::compute) needs for any rows and columns.
    pub fn workspace_size(&self) -> WorkspaceSize {
        let (BufferLens { output, residual, lhs, rhs }, size) =
            (self.buffer_lens, WorkspaceSize::of::<f32>);
        size(output) + size(residual) + size(lhs) + size(rhs)
    }

    /// Computes `rows` and `columns` of C.
    ///
    /// # Safety
    /// The problem is valid. The ranges are inside C, `columns` starts on a panel, and no other
    /// thread accesses that part of C.
    pub unsafe fn compute(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        mut workspace: Workspace<'_>,
    ) {
        let columns = RangePartitioner::new(columns, self.problem.backend.nr());
        for rows in RangePartitioner::new(rows, FloatKernel::MR).chunks(self.max_block_rows) {
            for columns in columns.chunks(self.max_block_columns) {
                // SAFETY: the block is inside the given ranges, and starts on a panel.
                unsafe { self.compute_block(rows.clone(), columns, workspace.reborrow()) };
            }
        }
    }

    /// # Safety
    /// As for [`compute`](Self::compute).
    unsafe fn compute_block(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        mut workspace: Workspace<'_>,
    ) {
        let GemmProblem { backend, ref epilogue, .. } = self.problem;
        let select_block = |matrix: RawMat| matrix.block(rows.clone(), columns.clone());
        let mut stage = |len: usize, source: Option<RawMat>| {
            let staged = staging_matrix(workspace.take(len), rows.len(), columns.len());
            if let Some(source) = source {
                // SAFETY: `source` is a block of C or of the residual, with the shape of `staged`.
                unsafe { staged.copy_from(backend, source) };
            }
            staged
        };
        let target = select_block(self.problem.output);
        let mut residual = self.problem.residual.map(|residual| residual.map(select_block));
        if let Some(original) = self.problem.residual.filter(|&residual| needs_copy(residual)) {
            let copy = stage(self.buffer_lens.residual, Some(select_block(original.tensor)));
            residual = Some(original.with_copy(copy));
        }
        let is_output_staged = self.buffer_lens.output > 0;
        let is_output_read = epilogue.beta != 0.0 || residual.is_some_and(|r| r.is_output);
        let output = match is_output_staged {
            true => stage(self.buffer_lens.output, is_output_read.then_some(target)),
            false => target,
        };

        let block =
            OutputBlock { output, residual, first_row: rows.start, first_column: columns.start };
        let (mut fused, deferred) = epilogue.bind(block);
        fused.exceeds_l2 = !is_output_staged && plan::exceeds_l2(self.profile, self.problem.output);
        // SAFETY: both stages are bound to this block, whose matrices have contiguous rows, and the
        // macro-kernel initialises it before it is read.
        unsafe {
            self.multiply(rows.clone(), columns, fused, workspace);
            deferred.apply(backend, 0..rows.len());
            if is_output_staged {
                target.copy_from(backend, output);
            }
        }
    }

    /// # Safety
    /// As for [`compute`](Self::compute), and `epilogue` is bound to this block of C.
    #[inline]
    unsafe fn multiply(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        epilogue: FusedEpilogue,
        mut workspace: Workspace<'_>,
    ) {
        let Self { profile, packing: plan, .. } = *self;
        let GemmProblem { backend, lhs, rhs, depth, .. } = self.problem;
        let lhs = &mut LhsBlocks {
            backend,
            lhs,
            rows,
            exceeds_l2: matches!(lhs, Lhs::Strided(a) if plan::exceeds_l2(profile, a)),
            epilogue,
            buffer: workspace.take(self.buffer_lens.lhs),
            segment: Segment::default(),
        };
        let (kernel, n) = (&mut FloatKernel::new(backend, plan.format), columns.len());
        // SAFETY: both sources start at the block's first row and column, are inside the valid
        // problem's operands, and supply B in the kernel's format. `LhsBlocks` has one segment
        // and no indirection, and the plan has limited `kc` for the kernel.
        unsafe {
            match rhs {
                Rhs::Packed(matrices) => {
                    let rhs = &mut matrices.panels(0).skip(0, columns.start);
                    run_macro_kernel(profile, kernel, plan.blocking, lhs, rhs, depth, n)
                }
                Rhs::Strided(b) => {
                    let buffer = workspace.take(self.buffer_lens.rhs);
                    let rhs =
                        &mut RhsBlocks { backend, rhs: b.block(0..depth, columns), plan, buffer };
                    if plan.has_few_rows {
                        let kernel = &mut FewRowsKernel(backend);
                        return run_macro_kernel(
                            profile,
                            kernel,
                            plan.blocking,
                            lhs,
                            rhs,
                            depth,
                            n,
                        );
                    }
                    run_macro_kernel(profile, kernel, plan.blocking, lhs, rhs, depth, n)
                }
            }
        }
    }
}

/// Whether the epilogue needs a copy of the residual. One that is the output, and that the fused
/// stage adds, is staged with the output instead.
fn needs_copy(residual: ResolvedResidual<RawMat>) -> bool {
    residual.is_overwritten() || (!residual.is_output && !residual.tensor.has_contiguous_rows())
}

/// Selects the kernel and the packing of B. If Cᵀ = Bᵀ · Aᵀ is faster, `problem` becomes that.
fn orient_and_plan_packing(profile: &CpuProfile, problem: &mut GemmProblem<'_>) -> PackingPlan {
    let (backend, depth) = (problem.backend, problem.depth);
    let plan_without_choice = |format: RhsFormat, copies_rhs: bool| {
        let blocking = FloatKernel::new(backend, format).select_blocking(profile, depth);
        PackingPlan::new(format, copies_rhs, blocking)
    };
    match (problem.lhs, problem.rhs) {
        (_, Rhs::Packed(b)) => plan_without_choice(b.format(), false),
        // A is a layer's weights, so the summation order may depend only on the depth.
        (Lhs::TransposedPacked { .. }, _) => plan_without_choice(RhsFormat::Panels, true),
        (Lhs::Strided(a), Rhs::Strided(mut b)) => {
            let mut choice = plan::select_kernel(backend, a, b, problem.output);
            if let Some(gemm) = problem.as_linear().map(|gemm| gemm.transposed())
                && let transposed = plan::select_kernel(backend, gemm.a, gemm.b, gemm.c)
                && transposed.cycles < choice.cycles
            {
                (choice, b) = (transposed, gemm.b);
                (problem.lhs, problem.rhs) = (Lhs::Strided(gemm.a), Rhs::Strided(gemm.b));
                problem.output = gemm.c;
            }
            plan::plan_packing(profile, backend, choice.format, problem.output.row_count, b)
        }
    }
}
