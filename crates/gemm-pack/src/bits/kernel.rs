//! The bit kernels as a [`MicroKernel`].

use super::backend::{BitBackend, Variant};
use super::epilogue::BitEpilogue;
use super::format::NR;
use super::popcount;
use super::tile::{BitKernelArgs, Prefetcher};
#[cfg(target_arch = "x86_64")]
use super::{lookup, masked};
use crate::kernel::MicroKernel;
use std::ops::Range;
use tilework_core::memory::{Workspace, WorkspaceSize};

/// The micro-kernel of a [`BitBackend`], with its scratch.
///
/// Its output may be too narrow for a partial sum, so the reduction must be one K block. It does
/// not prefetch B: there is enough arithmetic for each word to hide the latency of L3.
#[derive(Debug)]
pub struct BitKernel<'a> {
    variant: Variant,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    workspace: Workspace<'a>,
    next_prefetch: *const u8,
    prefetch_bytes_per_panel_row: usize,
}

impl<'a> BitKernel<'a> {
    /// The kernel prefetches `prefetch` at an even rate during its next `panel_row_count` products of
    /// a row and a panel. That memory need not be valid.
    #[inline]
    pub fn new(
        backend: BitBackend,
        workspace: Workspace<'a>,
        prefetch: Range<*const u8>,
        panel_row_count: usize,
    ) -> Self {
        let byte_count = prefetch.end.addr().saturating_sub(prefetch.start.addr());
        Self {
            variant: backend.0,
            workspace,
            next_prefetch: prefetch.start,
            prefetch_bytes_per_panel_row: byte_count / panel_row_count.max(1),
        }
    }

    /// The scratch that `backend` needs for reductions of at most `depth` words.
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub fn workspace_size(backend: BitBackend, depth: usize) -> WorkspaceSize {
        #[cfg(target_arch = "x86_64")]
        if let Variant::Avx2Lookup(_) = backend.0 {
            return lookup::workspace_size(depth);
        }
        WorkspaceSize::ZERO
    }
}

impl<'a> MicroKernel for BitKernel<'a> {
    type Lhs = u32;
    type Rhs = u32;
    type Accumulator = i32;
    type Epilogue = BitEpilogue<'a>;
    const KR: usize = 1;

    #[inline]
    fn mr(&self) -> usize {
        self.variant.properties().mr
    }

    #[inline]
    fn nr(&self) -> usize {
        NR
    }

    /// The segments must also be disjoint in B, which bounds the accumulators.
    #[inline]
    unsafe fn multiply(&mut self, args: &BitKernelArgs<'_, 'a>) {
        debug_assert!([0, args.rows.row_count].contains(&args.rows.indirection.len()));
        let (row_count, panel_count) = (args.rows.row_count, args.column_count.div_ceil(NR));
        let first_prefetch = self.next_prefetch;
        self.next_prefetch = first_prefetch
            .wrapping_add(self.prefetch_bytes_per_panel_row * row_count * panel_count);
        let prefetcher = Prefetcher::new(
            first_prefetch..self.next_prefetch,
            row_count.div_ceil(self.mr()) * panel_count,
        );
        // SAFETY: each kernel has the preconditions of this method, B is in the variant's format,
        // and the variant's token proves that the CPU supports the kernel's instructions.
        unsafe {
            match self.variant {
                Variant::PortablePopcount(token) => {
                    popcount::multiply::<_, { popcount::PORTABLE_MR }, 8>(token, args, prefetcher)
                }
                #[cfg(target_arch = "wasm32")]
                Variant::Simd128Popcount(token) => {
                    popcount::multiply::<_, { popcount::SIMD128_MR }, 8>(token, args, prefetcher)
                }
                #[cfg(target_arch = "aarch64")]
                Variant::NeonPopcount(token) => {
                    popcount::multiply::<_, { popcount::NEON_MR }, 8>(token, args, prefetcher)
                }
                #[cfg(target_arch = "x86_64")]
                Variant::Avx512Popcount(token) => {
                    popcount::multiply::<_, { popcount::AVX512_MR }, 2>(token, args, prefetcher)
                }
                #[cfg(target_arch = "x86_64")]
                Variant::Avx2Lookup(token) => {
                    lookup::multiply(token, args, prefetcher, self.workspace.reborrow())
                }
                #[cfg(target_arch = "x86_64")]
                Variant::Avx2Masked { token, planes } => {
                    masked::multiply(token, args, prefetcher, planes)
                }
            }
        }
    }
}
