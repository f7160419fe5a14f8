//! One thread's part of the output: the loops over its cache blocks, and over their merged groups.

use super::call::LayerCall;
use super::output::{Block, KernelTarget, Output};
use super::plan::{BLOCK_GRAIN, Plan};
use super::region_batch::RegionBatch;
use super::staging::StagedInput;
use gemm_pack::bits::{BitEpilogue, BitRowGroup, NR};
use im2col::regions;
use std::ops::Range;
use std::ptr;
use tilework_core::CpuProfile;
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_core::parallel::RangePartitioner;

pub(super) struct Task<'a> {
    pub profile: &'a CpuProfile,
    pub call: &'a LayerCall<'a>,
    pub plan: &'a Plan,
    pub output: Output,
}

/// Hands out the next block's input for prefetching, in proportion to the work done.
struct PrefetchQueue {
    next: *const u8,
    bytes_per_panel_row: usize,
}

impl PrefetchQueue {
    /// Spreads `range` over `panel_row_count` pairs of a pixel and a panel.
    fn new(range: Option<Range<*const u8>>, panel_row_count: usize) -> Self {
        let Range { start, end } = range.unwrap_or(ptr::null()..ptr::null());
        Self { next: start, bytes_per_panel_row: (end.addr() - start.addr()) / panel_row_count }
    }

    fn take(&mut self, panel_row_count: usize) -> Range<*const u8> {
        let start = self.next;
        self.next = start.wrapping_add(self.bytes_per_panel_row * panel_row_count);
        start..self.next
    }
}

impl Task<'_> {
    fn beta_capacity(&self) -> usize {
        if self.plan.staging.has_magnitudes { self.plan.block_pixels } else { 0 }
    }

    /// The scratch of [`compute_block`](Self::compute_block) for at most `panel_count` panels.
    pub fn workspace_size(&self, panel_count: usize) -> WorkspaceSize {
        let (filters, &Plan { block_pixels, block_panels, .. }) =
            (&self.call.layer.filters, self.plan);
        let groups = filters.groups;
        let group_count =
            ((panel_count - 1).div_ceil(groups.panels_per_group()) + 1).min(groups.count);
        self.plan.staging.workspace_size(groups, group_count)
            + WorkspaceSize::of::<f32>(self.beta_capacity())
            + self.output.workspace_size(groups, block_pixels, block_panels)
            + RegionBatch::workspace_size(self.call, block_pixels, block_panels)
            + filters.panels.workspace_size()
    }

    /// Computes `pixels` × `panels` of the output.
    ///
    /// # Safety
    /// - Those elements are within the output, are writable, and are accessed by no other thread.
    /// - The residual is readable there, and overlaps the output only if it is marked as the output.
    /// - If the output's panels share words, `panels` is all of them.
    pub unsafe fn compute_block(
        &self,
        pixels: Range<usize>,
        panels: Range<usize>,
        workspace: Workspace<'_>,
    ) {
        let (Self { call, plan, output, .. }, mut workspace) = (self, workspace);
        let groups = call.layer.filters.groups.groups_of_panels(&panels);
        let mut input = StagedInput::new(call, plan.staging, groups, &mut workspace);
        let computed_beta = workspace.take::<f32>(self.beta_capacity());

        let mut pixel_blocks =
            RangePartitioner::new(pixels, BLOCK_GRAIN).chunks(plan.block_pixels).peekable();
        while let Some(pixels) = pixel_blocks.next() {
            input.load(pixels.clone());
            let next_input = pixel_blocks.peek().and_then(|next| input.find_prefetch_range(next));
            let mut prefetch = PrefetchQueue::new(next_input, pixels.len() * panels.len());
            if plan.staging.has_magnitudes {
                input.compute_beta(&mut computed_beta[..pixels.len()]);
            }
            let beta = call.beta.map_or(&*computed_beta, |beta| &beta[pixels.clone()]);
            for panels in
                RangePartitioner::new(panels.clone(), BLOCK_GRAIN).chunks(plan.block_panels)
            {
                let block = Block { layer: call.layer, pixels: pixels.clone(), panels, beta };
                // SAFETY: `block` is part of this thread's elements, and the panels ascend.
                // `write_block` passes a writable target of its shape, and `input` holds its pixels.
                unsafe {
                    output.write_block(&block, workspace.reborrow(), |target, workspace| {
                        self.multiply_block(&block, &input, target, &mut prefetch, workspace)
                    });
                }
            }
        }
    }

    /// Runs the macro-kernel on each batch of regions and each merged group of `block`.
    ///
    /// # Safety
    /// - `input` has last loaded `block.pixels`.
    /// - `target` has the shape of `block`, is writable, and is accessed by no other thread.
    unsafe fn multiply_block(
        &self,
        block: &Block<'_>,
        input: &StagedInput<'_>,
        target: KernelTarget,
        prefetch: &mut PrefetchQueue,
        mut workspace: Workspace<'_>,
    ) {
        let filters = &self.call.layer.filters;
        let (groups, panels_per_group) = (filters.groups, filters.groups.panels_per_group());
        let mut regions = regions::regions(&self.call.geometry.axes());
        let mut workspace = workspace.reborrow();
        let mut batch = RegionBatch::new(self.call, block, &mut workspace);
        while batch.refill(input, &mut regions) {
            for group in groups.groups_of_panels(&block.panels) {
                let panels = block.panels.start.max(group * panels_per_group)
                    ..block.panels.end.min((group + 1) * panels_per_group);
                let (lhs, output) =
                    (input.group_words(group).as_ptr(), target.bind(block, panels.start));
                let skipped_columns = (panels.start - block.panels.start) * NR;
                let row_groups = batch.list_regions().map(|region| BitRowGroup {
                    row_count: region.rows.len(),
                    lhs,
                    lhs_stride: groups.pixel_words() as isize,
                    lhs_exceeds_l2: false,
                    indirection: region.rows,
                    segments: region.segments,
                    epilogue: BitEpilogue {
                        compensation: &region.compensation[skipped_columns..],
                        doubles_distance: groups.pass_count() == 1,
                        output,
                    },
                });
                let columns =
                    panels.start * NR..panels.start * NR + groups.channels_of_panels(&panels).len();
                let (prefetch, workspace) =
                    (prefetch.take(batch.row_count() * panels.len()), workspace.reborrow());
                // SAFETY: a region's valid taps are inside the image, so `input` has staged them.
                // The segments are distinct taps of the filters, the rows are distinct pixels of
                // `block`, and the epilogue's slices are padded to whole panels.
                unsafe {
                    filters.panels.multiply(self.profile, row_groups, columns, prefetch, workspace)
                };
            }
        }
    }
}
