//! GEMMs with so little arithmetic for each operand element that setting up the micro-kernels would
//! take longer than running them: tiny ones, and those with a very short side.
//!
//! Each kernel's summation order is the same for every block of C that starts on a panel, so
//! threads may share a GEMM.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

mod dots;
mod rank_update;
mod tiles;

use super::problem::{GemmShape, LinearGemm};
use std::mem::MaybeUninit;
use tilework_core::RawMat;
use tilework_simd::Backend;

/// The most elements of B that are transposed on the stack.
const MAX_COPIED_ELEMENTS: usize = 4096;

/// A kernel for small GEMMs.
#[derive(Clone, Copy)]
enum SmallKernel {
    /// It needs contiguous rows in C, and in B or its copy.
    RankUpdate,
    /// It needs contiguous rows in C, and in B or its copy.
    Tiles,
    /// It needs contiguous rows in A, and contiguous columns in B or its copy.
    Dots,
}

/// A way to compute a small GEMM.
#[derive(Clone, Copy)]
pub(super) struct SmallMethod {
    kernel: SmallKernel,
    /// Whether the kernel computes Cᵀ = Bᵀ · Aᵀ.
    is_transposed: bool,
}

impl SmallMethod {
    /// The method for `gemm`, if one is faster than the micro-kernels.
    #[inline(always)]
    pub fn select(backend: Backend, gemm: &LinearGemm) -> Option<Self> {
        let (LinearGemm { a, b, c, .. }, GemmShape { m, n, k }) = (*gemm, gemm.shape());
        // The kernels' vectors, or their groups of dot products, should lie along the long side.
        let is_transposed = match k <= rank_update::MAX_SHORT_DEPTH {
            true => m > n && a.t().has_contiguous_rows() && c.t().has_contiguous_rows(),
            false if n == 1 => !a.has_contiguous_rows() && a.t().has_contiguous_rows(),
            false => m < n.min(dots::TILE_ROWS) && !b.has_contiguous_rows(),
        };
        let kernel = match is_transposed {
            true => SmallKernel::select(backend.lanes(), &gemm.transposed()),
            false => SmallKernel::select(backend.lanes(), gemm),
        };
        kernel.map(|kernel| Self { kernel, is_transposed })
    }

    /// # Safety
    /// `gemm` is valid, and the method was selected for it or for a GEMM that it is a block of.
    #[inline(always)]
    pub unsafe fn run(self, backend: Backend, gemm: &LinearGemm) {
        let gemm = if self.is_transposed { &gemm.transposed() } else { gemm };
        let b = if let SmallKernel::Dots = self.kernel { gemm.b.t() } else { gemm.b };
        // SAFETY: `select` has checked the strides of A and C, and the size of a copy of B.
        unsafe {
            match b.has_contiguous_rows() {
                true => self.kernel.run(backend, gemm),
                false => self.kernel.run_on_copy(backend, gemm),
            }
        }
    }

    /// The same computation without the transposition. Only this GEMM may be split into blocks.
    pub fn resolve_transposition(self, gemm: LinearGemm) -> (Self, LinearGemm) {
        let gemm = if self.is_transposed { gemm.transposed() } else { gemm };
        (Self { is_transposed: false, ..self }, gemm)
    }
}

impl SmallKernel {
    #[inline(always)]
    fn select(lanes: usize, gemm: &LinearGemm) -> Option<Self> {
        /// The fixed cost of planning a GEMM, and of one micro-kernel call without a plan.
        const PLANNING_CYCLES: usize = 2000;
        const KERNEL_ENTRY_CYCLES: usize = 280;
        /// The cost of a dot product's horizontal sum and store.
        const DOT_REDUCTION_CYCLES: usize = 4;
        /// The fixed cost of copying B, which its first load waits for.
        const COPY_SETUP_CYCLES: usize = 40;
        /// A longer row of C has more vectors than a register tile.
        const MAX_TILE_VECTORS: usize = 8;

        let (LinearGemm { a, b, c, .. }, GemmShape { m, n, k }) = (*gemm, gemm.shape());
        let has_rows = b.has_contiguous_rows() && c.has_contiguous_rows();
        let is_copyable = n.saturating_mul(k) <= MAX_COPIED_ELEMENTS;
        if k <= rank_update::MAX_SHORT_DEPTH {
            return (has_rows || (is_copyable && c.has_contiguous_rows()))
                .then_some(Self::RankUpdate);
        }
        let count_vectors = |len: usize| (len + lanes - 1) >> lanes.ilog2();
        let is_one_update = k <= rank_update::CHUNK_DEPTH && (m == 1 || n < lanes);
        if has_rows && (is_one_update || (m == 1 && n > MAX_TILE_VECTORS * lanes)) {
            return Some(Self::RankUpdate);
        }
        if n == 1 && a.has_contiguous_rows() && b.t().has_contiguous_rows() {
            return Some(Self::Dots);
        }
        let copy_cycles = |is_needed: bool| match is_needed {
            false => 0,
            true if is_copyable => COPY_SETUP_CYCLES + n * k,
            true => usize::MAX,
        };
        // One k takes half the latency of a multiply-add, however few rows the tile has.
        let tile_cycles = (m.max(2) * count_vectors(n))
            .saturating_mul(k)
            .saturating_add(copy_cycles(!b.has_contiguous_rows()));
        let dot_cycles = (m * n)
            .saturating_mul(count_vectors(k) + DOT_REDUCTION_CYCLES)
            .saturating_add(copy_cycles(!b.t().has_contiguous_rows()));
        // The micro-kernel's tiles save loads only if they are several dot products wide and high.
        let is_thin = n < dots::TILE_ROWS;
        if dot_cycles < tile_cycles
            && (is_thin || dot_cycles < PLANNING_CYCLES)
            && a.has_contiguous_rows()
        {
            return Some(Self::Dots);
        }
        let is_faster = if n <= lanes {
            // On one vector of columns, the micro-kernels gain only from higher tiles or dot products.
            k < tiles::MIN_SPLIT_DEPTH || tile_cycles < PLANNING_CYCLES || m <= tiles::TILE_ROWS
        } else {
            tile_cycles < KERNEL_ENTRY_CYCLES || (m <= tiles::TILE_ROWS && n <= 2 * lanes)
        };
        (is_faster && tile_cycles < usize::MAX && c.has_contiguous_rows()).then_some(Self::Tiles)
    }

    /// # Safety
    /// `gemm` is valid, and has the strides that the kernel needs.
    #[inline(always)]
    unsafe fn run(self, backend: Backend, gemm: &LinearGemm) {
        // SAFETY: each kernel requires only that.
        unsafe {
            match self {
                Self::RankUpdate => rank_update::compute(backend, gemm),
                Self::Tiles => tiles::compute(backend, gemm),
                Self::Dots => dots::compute(backend, gemm),
            }
        }
    }

    /// # Safety
    /// As for [`run`](Self::run), except that B has any strides and at most [`MAX_COPIED_ELEMENTS`].
    #[inline(never)]
    unsafe fn run_on_copy(self, backend: Backend, gemm: &LinearGemm) {
        let GemmShape { n, k, .. } = gemm.shape();
        debug_assert!(k * n <= MAX_COPIED_ELEMENTS);
        let mut buffer = [const { MaybeUninit::<f32>::uninit() }; MAX_COPIED_ELEMENTS];
        let start = buffer.as_mut_ptr().cast();
        // SAFETY: `buffer` holds B, and the copy has the strides that the kernel needs.
        unsafe {
            let b = if let Self::Dots = self {
                let columns = RawMat::row_major(start, n, k, k);
                columns.copy_elements_from(gemm.b.t());
                columns.t()
            } else {
                let rows = RawMat::row_major(start, k, n, n);
                rows.copy_from(backend, gemm.b);
                rows
            };
            self.run(backend, &LinearGemm { b, ..*gemm });
        }
    }
}
