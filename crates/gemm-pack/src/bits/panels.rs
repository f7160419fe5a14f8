//! Packing B for a bit kernel, and multiplying by it.

use super::backend::BitBackend;
use super::format::{MAX_DEPTH_BITS, NR, WORD_BITS};
use super::kernel::BitKernel;
use super::tile::{BitRowGroup, RowGroups};
use crate::kernel::{Blocking, Panels, run_macro_kernel};
use std::marker::PhantomData;
use std::ops::Range;
use tilework_core::memory::{Buffer, Workspace, WorkspaceSize};
use tilework_core::{CpuProfile, Error, Result, check};

/// A matrix of bits, packed in panels of [`NR`] columns.
#[derive(Debug)]
pub struct BitPanels {
    backend: BitBackend,
    words: Buffer<u32>,
    /// The words of one column.
    depth: usize,
    /// The words of one panel.
    panel_len: usize,
}

impl BitPanels {
    /// Packs `column_count` columns of `depth` words. `write_column` receives each column's index,
    /// and zeroed words to fill.
    ///
    /// With `mask_bits`, which requires [`BitBackend::can_mask`], each column compares only the bits
    /// of each word that are in the mask that `write_column` returns. That mask has at most
    /// `mask_bits` bits, within `mask_bits.div_ceil(4)` adjacent nibbles. Otherwise it is ignored.
    pub fn pack(
        mut backend: BitBackend,
        depth: usize,
        column_count: usize,
        mask_bits: Option<usize>,
        mut write_column: impl FnMut(usize, &mut [u32]) -> u32,
    ) -> Result<Self> {
        check::positive("depth", depth)?;
        if depth > MAX_DEPTH_BITS / WORD_BITS {
            let reason = format_args!(
                "a filter has {depth} words of {WORD_BITS} bits, and the limit is {MAX_DEPTH_BITS} bits"
            );
            return Err(Error::unsupported("weights", reason));
        }
        if let Some(mask_bits) = mask_bits {
            backend = backend.to_masked(mask_bits, depth, column_count).ok_or_else(|| {
                let reason = format_args!(
                    "the masked kernel requires AVX2, mask_bits ≤ 32 and depth · mask_bits ≤ 255; \
                     got {}, mask_bits = {mask_bits} and depth = {depth}",
                    backend.float_backend().isa()
                );
                Error::unsupported("mask_bits", reason)
            })?;
        }
        let properties = backend.0.properties();
        let panel_len = properties.header_words + depth * properties.row_words;
        let len = check::size("weights", &[column_count.div_ceil(NR), panel_len])?;
        let mut words = Buffer::zeroed("weights", len)?;
        let mut column_words = Buffer::zeroed("weights", depth)?;
        for column in 0..column_count {
            column_words.fill(0);
            let mask = write_column(column, &mut column_words);
            mask_bits.map(|mask_bits| check_mask(mask, mask_bits)).transpose()?;
            let panel = &mut words[column / NR * panel_len..][..panel_len];
            backend.0.pack_column(panel, column % NR, &column_words, mask);
        }
        Ok(Self { backend, words, depth, panel_len })
    }

    /// The kernel that the panels are packed for.
    #[inline]
    pub fn backend(&self) -> BitBackend {
        self.backend
    }

    /// The cost of multiplying one row by one panel, without the epilogue.
    #[inline]
    pub fn cycles_per_panel_row(&self) -> f64 {
        self.backend.0.properties().estimate_cycles(self.depth)
    }

    /// The size of one panel.
    #[inline]
    pub fn panel_bytes(&self) -> usize {
        self.panel_len * size_of::<u32>()
    }

    /// The size of all panels.
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.words)
    }

    /// One K block, and N blocks of half of L2. An N block has at least two panels, which the lookup
    /// kernel needs to amortize its table offsets.
    #[inline]
    fn select_blocking(&self, profile: &CpuProfile) -> Blocking {
        Blocking { kc: self.depth, nc: (profile.l2_bytes / 2 / self.panel_bytes()).max(2) * NR }
    }

    /// The scratch that [`multiply`](Self::multiply) takes.
    pub fn workspace_size(&self) -> WorkspaceSize {
        BitKernel::workspace_size(self.backend, self.depth)
    }

    /// Multiplies `row_groups` by `columns` of the panels, which become each epilogue's columns from 0 on.
    /// It also prefetches `prefetch`, which need not be valid memory.
    ///
    /// # Safety
    /// - `columns` starts on a panel, and is within the packed columns.
    /// - Each group's segments are within the panels' depth, and are disjoint there.
    /// - Each group meets the preconditions of [`MicroKernel::multiply`](crate::kernel::MicroKernel::multiply)
    ///   for A, the epilogue and the output. The epilogue's slices cover whole panels.
    #[inline]
    pub unsafe fn multiply<'a>(
        &self,
        profile: &CpuProfile,
        row_groups: impl Iterator<Item = BitRowGroup<'a>> + Clone,
        columns: Range<usize>,
        prefetch: Range<*const u8>,
        workspace: Workspace<'a>,
    ) {
        debug_assert!(columns.start.is_multiple_of(NR));
        debug_assert!(columns.end.div_ceil(NR) * self.panel_len <= self.words.len());
        debug_assert!(
            row_groups
                .clone()
                .flat_map(|group| group.segments)
                .all(|segment| segment.rhs_row + segment.len <= self.depth)
        );
        let mut rhs = Panels {
            start: self.words[columns.start / NR * self.panel_len..].as_ptr(),
            // There is one K block, so no row is ever skipped.
            row_stride: 0,
            panel_stride: self.panel_bytes() as isize,
            log2_width: NR.ilog2(),
        };
        let (blocking, depth) = (self.select_blocking(profile), self.depth);
        let row_count: usize = row_groups.clone().map(|group| group.row_count).sum();
        let panel_row_count = row_count * columns.len().div_ceil(NR);
        let kernel = &mut BitKernel::new(self.backend, workspace, prefetch, panel_row_count);
        let lhs = &mut RowGroups(row_groups, PhantomData);
        // SAFETY: `rhs` holds `columns` in the kernel's format, and each group is valid for the whole
        // reduction, which is the only K block.
        unsafe { run_macro_kernel(profile, kernel, blocking, lhs, &mut rhs, depth, columns.len()) }
    }
}

fn check_mask(mask: u32, mask_bits: usize) -> Result<()> {
    let nibble_count = mask_bits.div_ceil(4);
    let end_bit = (mask.trailing_zeros() / 4 + nibble_count as u32) * 4;
    if mask.count_ones() as usize <= mask_bits && mask.unbounded_shr(end_bit) == 0 {
        return Ok(());
    }
    let expected = format_args!("at most {mask_bits} bits within {nibble_count} adjacent nibbles");
    Err(Error::invalid("mask", expected, format_args!("{mask:#x}")))
}
