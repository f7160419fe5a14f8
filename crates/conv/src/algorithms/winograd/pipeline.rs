//! One block: the range check, and the three stages on batches of the tiles that pass it.

use super::fallback::Fallback;
use super::input::{PixelRows, transform_columns, transform_row, transform_strip_rows};
use super::on_the_fly::multiply_on_the_fly;
use super::output::OutputTransform;
use super::plan::Plan;
use super::points::MAX_POINTS;
use super::products::Products;
use super::range_check::{MagnitudeRow, RangeCheck, SCRATCH_ROWS, Verdict};
use super::strip::{Patch, Strip, for_each_strip};
use super::tile::{TiledFilter, WeightMagnitudes};
use crate::driver::Block;
use std::ops::Range;
use tilework_core::CpuProfile;
use tilework_core::epilogue::TileEpilogue;
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_simd::with_simd;

/// The workspace of [`convolve_block`], in addition to that of direct convolution.
pub(super) fn workspace_size(plan: &Plan) -> WorkspaceSize {
    WorkspaceSize::of::<f32>(plan.matrices_len)
        + WorkspaceSize::of::<f32>(plan.intermediate_len)
        + WorkspaceSize::of::<Strip>(plan.batch_tiles)
        + WorkspaceSize::of::<MagnitudeRow>(SCRATCH_ROWS)
        + WorkspaceSize::of::<u8>(plan.batch_tiles * MAX_POINTS)
}

/// Computes `block` with `filter`.
///
/// # Safety
/// - `block` is [valid](Block), and its axes are forward ones with the filter's kernel and stride.
/// - Its channels are the filter's, and start on a panel of their group.
/// - `plan` is for this filter and the block's limits.
pub(super) unsafe fn convolve_block(
    profile: &CpuProfile,
    filter: &TiledFilter<'_>,
    plan: &Plan,
    block: &Block,
    mut workspace: Workspace<'_>,
) {
    let (shape, tile) = (&filter.direct.shape, filter.tile);
    let (matrices, intermediate) =
        (workspace.take(plan.matrices_len), workspace.take(plan.intermediate_len));
    let (strips, magnitudes) = (workspace.take(plan.batch_tiles), workspace.take(SCRATCH_ROWS));
    let empty_outputs = workspace.take(plan.batch_tiles * MAX_POINTS);

    for (group, columns) in shape.split_by_group(&block.channels) {
        let channels = group * shape.outputs + columns.start..group * shape.outputs + columns.end;
        let epilogue = block.epilogue.skip_columns(channels.start - block.channels.start);
        let block = &Block { epilogue, channels, ..block.clone() };
        let first_input = group * shape.inputs;
        let mut fallback = Fallback::new(profile, filter, block, workspace.reborrow());
        let mut batch = Batch {
            profile,
            filter,
            plan,
            group,
            block,
            columns,
            matrices,
            intermediate,
            strips,
            empty_outputs,
            fill: BatchFill::default(),
        };
        let mut has_flagged = false;
        for_each_strip(block, tile, |row| {
            let mut first = 0;
            while first < row.tile_count {
                let limit =
                    if has_flagged { usize::MAX } else { plan.batch_tiles - batch.fill.tile_count };
                let end = row.tile_count.min(first + plan.strip_tiles.min(limit));
                let strip = row.select(block, tile, first..end);
                first = end;
                let patch = &strip.locate_patch(block, tile, first_input);
                let Some(WeightMagnitudes { channel_scales, max_weight }) = filter.magnitudes
                else {
                    // SAFETY: the strip is part of the valid block, and fits the batch.
                    unsafe {
                        batch.append_strip(strip, patch);
                        batch.flush_if_full();
                    }
                    continue;
                };
                let check = RangeCheck {
                    patch,
                    tile,
                    kernel: shape.kernel,
                    output_size: strip.count_outputs(block, tile),
                    channel_scales: &channel_scales[first_input..][..shape.inputs],
                    max_weight,
                };
                // Unless the last strip had flagged tiles, this one is transformed before it is checked,
                // which also finds its largest input.
                let previous_fill = batch.fill;
                // SAFETY: the strip is part of the block, and fits the batch.
                let max_input = (!has_flagged).then(|| unsafe { batch.append_strip(strip, patch) });
                // SAFETY: the group's channels are readable at every pixel inside a valid block.
                let verdict = with_simd!(shape.backend, |simd| unsafe {
                    match max_input {
                        Some(max_input) if check.accepts_all_tiles(simd, max_input) => {
                            Verdict::default()
                        }
                        _ => check.check_tiles(simd, magnitudes),
                    }
                });
                let Verdict { fallback_tiles: flags, empty_windows } = verdict;
                has_flagged = flags != 0;
                if max_input.is_some() && flags == 0 {
                    batch.mark_empty_windows(strip.tile_count, empty_windows);
                    // SAFETY: the block is valid, and the plan is for its limits.
                    unsafe { batch.flush_if_full() };
                    continue;
                }
                batch.fill = previous_fill;
                for_each_bit_run(flags, strip.tile_count, |is_flagged, tiles| {
                    let empty_windows =
                        empty_windows.get(tiles.start * tile.outputs[1]..).unwrap_or_default();
                    let tiles = strip.select(block, tile, tiles);
                    // SAFETY: the tiles are part of the block, and no more than `plan.strip_tiles`.
                    unsafe {
                        if is_flagged {
                            fallback.push(tiles)
                        } else {
                            batch.push(tiles, empty_windows)
                        }
                    }
                });
            }
        });
        // SAFETY: the block is valid, and the plan is for its limits.
        unsafe {
            batch.flush();
            fallback.finish();
        }
    }
}

/// Calls `visit` with the value and the indices of each run of equal bits among the lowest `bit_count`.
#[inline]
fn for_each_bit_run(bits: u64, bit_count: usize, mut visit: impl FnMut(bool, Range<usize>)) {
    let mut start = 0;
    while start < bit_count {
        let (rest, is_set) = (bits >> start, bits >> start & 1 == 1);
        let len = if is_set { rest.trailing_ones() } else { rest.trailing_zeros() };
        let end = bit_count.min(start + len as usize);
        visit(is_set, start..end);
        start = end;
    }
}

/// The tiles of one group whose inputs have been through the vertical pass. Each is one row of every
/// point's matrix.
struct Batch<'a> {
    profile: &'a CpuProfile,
    filter: &'a TiledFilter<'a>,
    plan: &'a Plan,
    group: usize,
    /// It has only this group's channels, which are `columns` of its matrices.
    block: &'a Block,
    columns: Range<usize>,
    matrices: &'a mut [f32],
    /// A row of pixels for each vertical point.
    intermediate: &'a mut [f32],
    strips: &'a mut [Strip],
    /// See [`OutputTransform::empty_outputs`].
    empty_outputs: &'a mut [u8],
    fill: BatchFill,
}

/// How much of a [`Batch`] is in use.
#[derive(Clone, Copy, Default)]
struct BatchFill {
    strip_count: usize,
    tile_count: usize,
    /// The number of elements in each row of pixels that await the horizontal pass.
    row_len: usize,
    has_empty_windows: bool,
}

impl Batch<'_> {
    /// Adds `tiles` with their [`Verdict::empty_windows`], and computes the batch whenever it is full.
    ///
    /// # Safety
    /// As for [`convolve_block`]. `tiles` are part of the block, and at most `plan.strip_tiles`.
    unsafe fn push(&mut self, mut tiles: Strip, mut empty_windows: &[f32]) {
        let Self { filter, plan, block, .. } = *self;
        while tiles.tile_count > 0 {
            let count = tiles.tile_count.min(plan.batch_tiles - self.fill.tile_count);
            let strip = Strip { tile_count: count, ..tiles };
            let patch =
                strip.locate_patch(block, filter.tile, self.group * filter.direct.shape.inputs);
            // SAFETY: the strip is part of `tiles`, and fits the batch.
            unsafe {
                self.append_strip(strip, &patch);
                self.mark_empty_windows(count, empty_windows);
                self.flush_if_full();
            }
            empty_windows = empty_windows.get(count * filter.tile.outputs[1]..).unwrap_or_default();
            tiles = tiles.select(block, filter.tile, count..tiles.tile_count);
        }
    }

    /// Starts the input transform of `strip`, and returns its largest absolute input, or NaN.
    ///
    /// # Safety
    /// As for [`Self::push`]. The batch has space for `strip`, and `patch` is the strip's.
    unsafe fn append_strip(&mut self, strip: Strip, patch: &Patch) -> f32 {
        let Self { filter: filter @ &TiledFilter { tile, .. }, plan, .. } = *self;
        let tiles = self.fill.tile_count..self.fill.tile_count + strip.tile_count;
        self.strips[self.fill.strip_count] = strip;
        (self.fill.strip_count, self.fill.tile_count) = (self.fill.strip_count + 1, tiles.end);
        let rows = self.intermediate.as_mut_ptr().wrapping_add(self.fill.row_len);
        // SAFETY: the patch is the strip's. The plan's rows hold a whole batch if it runs row by row,
        // and otherwise one strip; its matrices then hold all points.
        unsafe {
            if let Some(pixels) = PixelRows::describe_in_place(filter, patch) {
                return f32::from_bits(transform_row(
                    filter,
                    plan,
                    pixels,
                    tiles,
                    0,
                    self.matrices,
                ));
            }
            let max_bits = transform_columns(filter, plan, patch, rows);
            if plan.runs_row_by_row {
                self.fill.row_len +=
                    tile.count_cells(strip.tile_count) * tile.cell_len(&filter.direct.shape);
            } else {
                for row in 0..tile.points[0] {
                    let start = rows.wrapping_add(row * plan.point_row_stride);
                    let pixels = PixelRows::describe_transformed(filter, start, strip.tile_count);
                    transform_row(
                        filter,
                        plan,
                        pixels,
                        tiles.clone(),
                        row * tile.points[1],
                        self.matrices,
                    );
                }
            }
            f32::from_bits(max_bits)
        }
    }

    /// Records the [`Verdict::empty_windows`] of the last `tile_count` tiles.
    #[inline]
    fn mark_empty_windows(&mut self, tile_count: usize, empty_windows: &[f32]) {
        if empty_windows.is_empty() {
            return;
        }
        if !std::mem::replace(&mut self.fill.has_empty_windows, true) {
            self.empty_outputs.fill(0);
        }
        let (tile, first_tile) = (self.filter.tile, self.fill.tile_count - tile_count);
        if tile.points[0] == 1 {
            let masks = &mut self.empty_outputs[first_tile..][..tile_count];
            for (mask, columns) in masks.iter_mut().zip(empty_windows.chunks(tile.outputs[1])) {
                *mask = columns.iter().rfold(0, |mask, &bit| mask << 1 | bit as u8);
            }
        } else {
            let masks = &mut self.empty_outputs[first_tile * tile.outputs[1]..]
                [..tile_count * tile.outputs[1]];
            masks.iter_mut().zip(empty_windows).for_each(|(mask, &rows)| *mask = rows as u8);
        }
    }

    /// # Safety
    /// As for [`convolve_block`].
    #[inline]
    unsafe fn flush_if_full(&mut self) {
        if self.fill.tile_count == self.plan.batch_tiles {
            // SAFETY: the preconditions are the same.
            unsafe { self.flush() };
        }
    }

    /// Computes the outputs of the batch's tiles, and empties it.
    ///
    /// # Safety
    /// As for [`convolve_block`].
    unsafe fn flush(&mut self) {
        if self.fill.tile_count == 0 {
            return;
        }
        let (all_columns, step) = (self.columns.clone(), self.plan.batch_channels);
        let select_from = |first: usize| first..all_columns.end.min(first + step);
        for columns in all_columns.clone().step_by(step).map(select_from) {
            let next = if columns.end < all_columns.end { columns.end } else { all_columns.start };
            // SAFETY: the columns are the group's, start on a panel, and are within the plan's batch.
            unsafe { self.compute_columns(columns, select_from(next)) };
        }
        self.fill = BatchFill::default();
    }

    /// # Safety
    /// As for [`convolve_block`]. `columns` make valid [`Products`].
    unsafe fn compute_columns(&mut self, columns: Range<usize>, next_columns: Range<usize>) {
        let Self {
            profile, filter, plan, group, block, fill: BatchFill { tile_count, .. }, ..
        } = *self;
        let channels = columns.start - self.columns.start..columns.end - self.columns.start;
        let empty_outputs = self.fill.has_empty_windows.then_some(&*self.empty_outputs);
        let output = OutputTransform { filter, plan, block, channels, empty_outputs };
        let strips = &self.strips[..self.fill.strip_count];
        let [row_count, row_points] = filter.tile.points;
        let step = if plan.runs_row_by_row { 1 } else { row_count };
        for rows in (0..row_count).step_by(step).map(|first| first..first + step) {
            // SAFETY: the scratch is the plan's, and its matrices hold the points of `rows`.
            unsafe {
                if plan.runs_row_by_row {
                    let pixels = &self.intermediate[rows.start * plan.point_row_stride..];
                    transform_strip_rows(filter, plan, strips, pixels, self.matrices);
                }
                let products = Products {
                    profile,
                    filter,
                    plan,
                    group,
                    matrices: self.matrices.as_mut_ptr(),
                    tile_count,
                    columns: columns.clone(),
                    next_columns: next_columns.clone(),
                };
                let points = rows.start * row_points..rows.end * row_points;
                match filter.cached {
                    Some(cached) => products.multiply_cached(cached, points),
                    None => multiply_on_the_fly(&products, self.intermediate),
                }
                if row_count == 1 {
                    return output.store_rows(self.matrices, strips);
                }
                for (index, row) in rows.enumerate() {
                    let stride = plan.point_row_stride;
                    let pixels = &mut self.intermediate[row * stride..][..stride];
                    output.transform_row(self.matrices, index * row_points, tile_count, pixels);
                }
            }
        }
        // SAFETY: the strips and the channels are part of the valid block, and every row is complete.
        unsafe { output.store_columns(self.intermediate, strips) };
    }
}
