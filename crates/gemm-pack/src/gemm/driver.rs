//! Selecting a strategy for one GEMM or a batch, and distributing it over threads.

use super::blocked::BlockedGemm;
use super::plan::{estimate_cycles, partition_output};
use super::problem::{GemmProblem, GemmShape, LinearGemm};
use super::small::SmallMethod;
use super::sources::describe_unpacked_rows;
use crate::kernel::{FloatKernel, KernelArgs, MicroKernel, RhsFormat, RowGroup, Segment};
use tilework_core::memory::{Scratch, Workspace, WorkspaceSize};
use tilework_core::parallel::{self, RangePartitioner};
use tilework_core::{CpuProfile, Result};
use tilework_simd::Backend;

/// Up to this many multiply-adds, planning would take longer than it saves.
const MAX_UNPLANNED_FMAS: usize = 1 << 16;

/// Runs a problem that needs neither a plan nor scratch, and returns whether this one is such.
///
/// # Safety
/// The problem is [valid](GemmProblem).
#[inline(always)]
unsafe fn try_run_unplanned(problem: &GemmProblem<'_>) -> bool {
    let GemmShape { m, n, .. } = problem.shape();
    // SAFETY: `gemm` is the valid problem.
    let try_run = |gemm| unsafe { try_run_tiny(problem.backend, &gemm) };
    m == 0 || n == 0 || problem.as_linear().is_some_and(try_run)
}

/// As [`try_run_unplanned`], and returns false if `gemm` is empty.
///
/// # Safety
/// `gemm` is valid, except that it may be empty.
#[inline(never)]
pub(super) unsafe fn try_run_tiny(backend: Backend, gemm: &LinearGemm) -> bool {
    let GemmShape { m, n, k } = gemm.shape();
    if !(1..=MAX_UNPLANNED_FMAS).contains(&(m * n).saturating_mul(k)) {
        return false;
    }
    let is_row_major =
        || [gemm.a, gemm.b, gemm.c].iter().all(|matrix| matrix.has_contiguous_rows());
    // SAFETY: each arm has checked what its function requires.
    unsafe {
        match SmallMethod::select(backend, gemm) {
            Some(method) => method.run(backend, gemm),
            None if 2 * n > backend.lanes() && is_row_major() => run_unblocked(backend, gemm),
            None => return false,
        }
    }
    true
}

/// Makes one micro-kernel call on the operands where they are.
///
/// # Safety
/// `gemm` is valid, and all its matrices have contiguous rows.
#[inline(never)]
unsafe fn run_unblocked(backend: Backend, gemm: &LinearGemm) {
    let segments = [Segment { lhs_offset: 0, rhs_row: 0, len: gemm.a.column_count }];
    let args = KernelArgs {
        rows: RowGroup::of_matrix(gemm.a, &segments, gemm.fused_epilogue()),
        rhs: describe_unpacked_rows(backend, gemm.b),
        column_count: gemm.c.column_count,
        prefetch_offset: None,
    };
    // SAFETY: the segment is all of the reduction, and `Rows` reads no padding.
    unsafe { FloatKernel::new(backend, RhsFormat::Rows).multiply(&args) };
}

/// How a problem runs once it is large enough to plan.
#[expect(clippy::large_enum_variant, reason = "it lives on the stack, and calls must not allocate")]
enum Strategy<'a> {
    Small(SmallMethod, LinearGemm),
    Blocked(BlockedGemm<'a>),
}

impl<'a> Strategy<'a> {
    fn select(profile: &'a CpuProfile, problem: &GemmProblem<'a>) -> Self {
        if let Some(gemm) = problem.as_linear()
            && let Some(method) = SmallMethod::select(problem.backend, &gemm)
        {
            let (method, gemm) = method.resolve_transposition(gemm);
            return Self::Small(method, gemm);
        }
        Self::Blocked(BlockedGemm::new(profile, problem))
    }

    fn workspace_size(&self) -> WorkspaceSize {
        match self {
            Self::Small(..) => WorkspaceSize::ZERO,
            Self::Blocked(gemm) => gemm.workspace_size(),
        }
    }

    /// # Safety
    /// The problem is valid, and `backend` is its backend.
    unsafe fn run(
        &self,
        profile: &CpuProfile,
        backend: Backend,
        may_fork: bool,
        workspace: Workspace<'_>,
    ) {
        let shape = match self {
            Self::Small(_, gemm) => gemm.shape(),
            Self::Blocked(gemm) => gemm.shape(),
        };
        let cycles = estimate_cycles(profile, backend, shape);
        let thread_count =
            if may_fork { parallel::estimate_thread_count(profile, cycles) } else { 1 };
        let partition = partition_output(profile, backend, shape, thread_count);
        // SAFETY: the partition's blocks are disjoint parts of the valid problem's output.
        partition.run_in(workspace, |[rows, columns], workspace| unsafe {
            match self {
                Self::Small(method, gemm) => method.run(backend, &gemm.block(rows, columns)),
                Self::Blocked(gemm) => gemm.compute(rows, columns, workspace),
            }
        });
    }
}

/// Runs one GEMM on the caller's pool.
///
/// # Safety
/// The problem is [valid](GemmProblem).
#[inline(always)]
pub(super) unsafe fn run_gemm(problem: &GemmProblem<'_>) -> Result<()> {
    // SAFETY: both functions require only that the problem is valid.
    unsafe { if try_run_unplanned(problem) { Ok(()) } else { plan_and_run(problem) } }
}

/// # Safety
/// The problem is [valid](GemmProblem).
unsafe fn plan_and_run(problem: &GemmProblem<'_>) -> Result<()> {
    let profile = CpuProfile::current();
    let strategy = Strategy::select(profile, problem);
    let mut scratch = Scratch::acquire(strategy.workspace_size())?;
    // SAFETY: the strategy was selected for this valid problem.
    unsafe { strategy.run(profile, problem.backend, true, scratch.workspace()) };
    Ok(())
}

/// Runs `describe(0)` to `describe(problem_count - 1)` on the caller's pool. If any of them is an
/// error, none runs.
///
/// # Safety
/// - `describe` always returns the same result for an index.
/// - Each problem is [valid](GemmProblem), and its output overlaps no other problem's operands.
pub unsafe fn run_gemm_batch<'a>(
    profile: &'a CpuProfile,
    problem_count: usize,
    describe: &(dyn Fn(usize) -> Result<GemmProblem<'a>> + Sync),
) -> Result<()> {
    /// Whole problems balance well enough if each thread has this many of the largest.
    const MIN_PROBLEMS_PER_THREAD: usize = 4;
    let (mut total_cycles, mut max_cycles, mut workspace_size) = (0.0, 0.0f64, WorkspaceSize::ZERO);
    for index in 0..problem_count {
        let problem = describe(index)?;
        let shape @ GemmShape { m, n, .. } = problem.shape();
        if m > 0 && n > 0 {
            let cycles = estimate_cycles(profile, problem.backend, shape);
            (total_cycles, max_cycles) = (total_cycles + cycles, max_cycles.max(cycles));
            workspace_size =
                workspace_size.max(Strategy::select(profile, &problem).workspace_size());
        }
    }
    let thread_count = parallel::estimate_thread_count(profile, total_cycles);
    let may_fork = max_cycles * (MIN_PROBLEMS_PER_THREAD * thread_count) as f64 > total_cycles;
    let (indices, task_count) =
        (RangePartitioner::new(0..problem_count, 1), thread_count.min(problem_count));
    parallel::run(task_count, workspace_size, |task, mut workspace| {
        for problem in indices.part(task_count, task).flat_map(describe) {
            // SAFETY: the problem is valid, and only this task runs it.
            unsafe {
                if !try_run_unplanned(&problem) {
                    let strategy = Strategy::select(profile, &problem);
                    strategy.run(profile, problem.backend, may_fork, workspace.reborrow());
                }
            }
        }
    })
}
