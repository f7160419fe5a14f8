//! One block of direct convolution on the macro-kernel.

use super::cost::is_shallow;
use super::windows::{LineWindows, RegionWindows, describe_line};
use crate::algorithms::region_table::{RegionCapacity, RegionTable};
use crate::driver::{Block, BlockLimits};
use crate::filter::PackedFilter;
use gemm_pack::kernel::{
    Blocking, FloatKernel, LhsSource, RowOffsets, Segment, ShallowKernel, ShallowMode,
    run_macro_kernel,
};
use im2col::regions::{Line, PixelGrid, Region, SegmentLayout, TapRect};
use im2col::{Axis, Run};
use std::ops::Range;
use tilework_core::CpuProfile;
use tilework_core::epilogue::{FusedEpilogue, TileEpilogue};
use tilework_core::memory::{Workspace, WorkspaceSize};

/// Evenly spaced rows are faster than an indirection buffer, if there are this many to fill tiles.
const MIN_LINE_PIXELS: usize = 8 * FloatKernel::MR;
/// The same for the shallow kernel, which saves more on each tile.
const MIN_SHALLOW_LINE_PIXELS: usize = 4 * FloatKernel::MR;
/// The limit on the segments of one batch of regions, which then occupy 384 KiB.
const MAX_SEGMENT_COUNT: usize = 1 << 14;

/// The buffer sizes for one filter.
struct Plan {
    segments_per_region: usize,
    capacity: RegionCapacity,
}

impl Plan {
    #[inline]
    fn new(profile: &CpuProfile, filter: &PackedFilter, limits: &BlockLimits) -> Self {
        let shape = &filter.shape;
        let blocking = select_blocking(profile, filter);
        // A K block spans at most `kc / inputs` whole taps, and one partial tap at each end.
        let segments_per_region = shape.tap_count().min(blocking.kc / shape.inputs + 2);
        let capacity =
            RegionCapacity::new(limits, shape.kernel, MAX_SEGMENT_COUNT / segments_per_region);
        Self { segments_per_region, capacity }
    }
}

/// The largest blocks of the filter's matrices.
#[inline]
pub(super) fn select_blocking(profile: &CpuProfile, filter: &PackedFilter) -> Blocking {
    filter.matrices.kernel().select_blocking(profile, filter.shape.reduction_len())
}

/// The workspace of [`convolve_block`] for blocks within `limits`.
#[inline]
pub(in crate::algorithms) fn workspace_size(
    profile: &CpuProfile,
    filter: &PackedFilter,
    limits: &BlockLimits,
) -> WorkspaceSize {
    let Plan { segments_per_region, capacity } = Plan::new(profile, filter, limits);
    capacity.workspace_size()
        + WorkspaceSize::of::<Segment>(capacity.entry_count * segments_per_region)
        + WorkspaceSize::of::<usize>(capacity.entry_count)
}

/// Computes `block` with `filter`.
///
/// # Safety
/// - `block` is [valid](Block), and its axes are forward ones with the filter's kernel size.
/// - Its channels are the filter's, and start on a panel of their group.
pub(in crate::algorithms) unsafe fn convolve_block(
    profile: &CpuProfile,
    filter: &PackedFilter,
    block: &Block,
    workspace: Workspace<'_>,
) {
    // SAFETY: the preconditions are the same.
    unsafe {
        convolve_block_with_blocking(
            profile,
            filter,
            select_blocking(profile, filter),
            block,
            workspace,
        )
    }
}

/// # Safety
/// As for [`convolve_block`]. `blocking` is no larger than that of [`select_blocking`].
pub(super) unsafe fn convolve_block_with_blocking(
    profile: &CpuProfile,
    filter: &PackedFilter,
    blocking: Blocking,
    block: &Block,
    mut workspace: Workspace<'_>,
) {
    let shape = &filter.shape;
    debug_assert_eq!(block.grid.axes.map(|axis| axis.kernel()), shape.kernel);
    debug_assert!(block.channels.end <= shape.group_count * shape.outputs);
    let Plan { segments_per_region, capacity } = Plan::new(profile, filter, &block.limits);
    let layout =
        SegmentLayout { channel_count: shape.inputs, merges_columns: shape.has_contiguous_rows() };
    let (grid, gemm) = (
        &block.grid,
        GroupGemm { profile, filter, kernel: select_kernel(profile, filter, block), blocking },
    );
    let segments = workspace.take(capacity.entry_count * segments_per_region);
    if let Some((taps, line)) = find_single_line(grid) {
        for (group, columns) in shape.split_by_group(&block.channels) {
            let (input, epilogue) = gemm.locate_group(block, group, &columns);
            let offsets = RowOffsets { lhs_row: line.input as usize, output_row: line.output };
            let rows = describe_line(grid, input, epilogue, offsets, line.len);
            let mut windows = LineWindows { grid, layout, taps, first_k: 0, rows, segments };
            // SAFETY: the taps are valid for the line, whose pixels are distinct outputs of the block.
            unsafe { gemm.multiply(&mut windows, group, columns) };
        }
        return;
    }
    let segment_counts = workspace.take(capacity.entry_count);
    let table = RegionTable::new(capacity, &mut workspace);
    let min_line_len = if is_shallow(filter) { MIN_SHALLOW_LINE_PIXELS } else { MIN_LINE_PIXELS };
    table.for_each_batch(grid, Some(min_line_len), &mut |regions| {
        let mut windows = RegionWindows {
            grid,
            layout,
            regions,
            input: block.input,
            epilogue: block.epilogue,
            segments,
            segment_counts,
            segments_per_region,
            listed_k: 0..0,
        };
        for (group, columns) in shape.split_by_group(&block.channels) {
            (windows.input, windows.epilogue) = gemm.locate_group(block, group, &columns);
            // SAFETY: a region's taps are valid for its pixels, which are distinct outputs of the block.
            unsafe { gemm.multiply(&mut windows, group, columns) };
        }
    });
}

#[inline]
fn select_kernel(profile: &CpuProfile, filter: &PackedFilter, block: &Block) -> ShallowKernel {
    let sample_len = block
        .grid
        .output_strides
        .sample
        .saturating_mul(block.epilogue.output_stride.unsigned_abs());
    let mode = match is_shallow(filter) {
        false => ShallowMode::Disabled,
        true if sample_len > 4 * profile.l2_bytes / size_of::<f32>() => ShallowMode::Prefetching,
        true => ShallowMode::Cached,
    };
    ShallowKernel::new(filter.shape.backend, filter.matrices.format(), mode)
}

/// The taps and the pixels of `grid`, if no window is padded and the pixels form one line. That is
/// usual for 1 × 1 layers and for streams, whose calls are too short to amortise a region table.
#[inline]
fn find_single_line(grid: &PixelGrid) -> Option<(TapRect, Line)> {
    let to_run = |axis: &Axis| {
        let footprint = axis.footprint();
        (footprint.start >= 0 && footprint.end <= axis.input() as isize).then(|| Run {
            outputs: 0..axis.output(),
            taps: 0..axis.kernel(),
            input: footprint.start as usize,
        })
    };
    let region = Region { rows: to_run(&grid.axes[0])?, columns: to_run(&grid.axes[1])? };
    Some((region.taps(), region.lines(grid).to_single_line()?))
}

/// The GEMM of one group of a filter.
struct GroupGemm<'a> {
    profile: &'a CpuProfile,
    filter: &'a PackedFilter,
    kernel: ShallowKernel,
    blocking: Blocking,
}

impl GroupGemm<'_> {
    /// The group's first input channel in `block`, and the epilogue of its `columns`.
    #[inline]
    fn locate_group(
        &self,
        block: &Block,
        group: usize,
        columns: &Range<usize>,
    ) -> (*const f32, FusedEpilogue) {
        let shape = &self.filter.shape;
        let first_column = group * shape.outputs + columns.start - block.channels.start;
        (block.input.wrapping_add(group * shape.inputs), block.epilogue.skip_columns(first_column))
    }

    /// # Safety
    /// - `columns` are outputs of `group`, and start on a panel.
    /// - The windows' segments are readable, and their outputs are valid for those columns.
    #[inline]
    unsafe fn multiply(
        &self,
        windows: &mut impl LhsSource<f32, FusedEpilogue>,
        group: usize,
        columns: Range<usize>,
    ) {
        let PackedFilter { shape, matrices } = self.filter;
        let (mut kernel, mut panels) = (self.kernel, matrices.panels(group).skip(0, columns.start));
        let depth = shape.reduction_len();
        // SAFETY: the panels have `depth` rows and these columns, and the windows are valid.
        unsafe {
            run_macro_kernel(
                self.profile,
                &mut kernel,
                self.blocking,
                windows,
                &mut panels,
                depth,
                columns.len(),
            )
        }
    }
}
