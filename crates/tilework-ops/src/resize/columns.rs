//! The second pass: resizing a block of columns, in rows that the first pass has staged.
//!
//! A *pixel* is the elements of one column, on the axes after the last resized one. Vectors run along
//! a pixel if it fills one. Otherwise they run along the row, and their lanes are shuffled from the
//! one or two input vectors that hold their taps.

use super::rows::WeightedRows;
use super::taps::ResizedAxis;
use crate::copy::copy_run;
use std::ops::Range;
use tilework_core::RawMat;
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_simd::{MAX_LANES, Simd, lanes_mut};

/// The sizes of a call's blocks of columns.
#[derive(Clone, Copy, Debug)]
pub(super) struct ColumnPlan<'a> {
    pub axis: &'a ResizedAxis,
    pub pixel_len: usize,
    pub lane_count: usize,
    /// The most output columns of a block.
    pub max_columns: usize,
    /// The most input columns of a block, which is at least the tap count.
    pub max_staged_columns: usize,
}

impl ColumnPlan<'_> {
    fn is_shuffled(&self) -> bool {
        self.pixel_len < self.lane_count
    }

    /// The number of lanes in a row of a block that is shuffled.
    fn count_shuffled_lanes(&self) -> usize {
        let len = if self.is_shuffled() { self.max_columns * self.pixel_len } else { 0 };
        len.next_multiple_of(self.lane_count)
    }

    pub fn workspace_size(&self) -> WorkspaceSize {
        let (lane_count, tap_count) = (self.count_shuffled_lanes(), self.axis.tap_count);
        WorkspaceSize::of::<u32>(self.max_columns)
            + WorkspaceSize::of::<f32>(self.max_columns * tap_count)
            + WorkspaceSize::of::<usize>(tap_count)
            + WorkspaceSize::of::<[u32; 2]>(lane_count / self.lane_count)
            + WorkspaceSize::of::<u32>(lane_count + MAX_LANES)
            + WorkspaceSize::of::<f32>(lane_count * tap_count)
    }
}

/// The taps of a block of output columns.
pub(super) struct ColumnBlock<'a> {
    plan: ColumnPlan<'a>,
    /// The output columns.
    pub columns: Range<usize>,
    /// The input columns of a staged row. They may extend past both ends of the input.
    pub staged_columns: Range<isize>,
    /// The offset in a staged row of each column's first tap.
    first_offsets: &'a [u32],
    /// The weights of each column.
    weights: &'a [f32],
    /// The offset of each tap from the first.
    tap_offsets: &'a [usize],
    /// If the block is shuffled, the *window* of each output vector: the offset in a staged row from
    /// which its first taps are loaded, and the number of vectors that they span.
    windows: &'a [[u32; 2]],
    /// The offset of each lane's first tap in its window, followed by [`MAX_LANES`] spare entries.
    lane_offsets: &'a [u32],
    /// If the block is shuffled, a vector of weights for each tap of each output vector.
    lane_weights: &'a [f32],
}

impl<'a> ColumnBlock<'a> {
    /// The longest block of `plan` that starts with the first of `columns`, which is not empty.
    pub fn new(plan: ColumnPlan<'a>, columns: Range<usize>, workspace: &mut Workspace<'a>) -> Self {
        let ColumnPlan { axis, pixel_len, lane_count, max_columns, max_staged_columns } = plan;
        let tap_count = axis.tap_count;
        let first_offsets = workspace.take::<u32>(max_columns);
        let weights = workspace.take::<f32>(max_columns * tap_count);
        let (mut staged_columns, mut column_count) = (0..0, 0);
        for (column, weights) in columns.clone().zip(weights.chunks_exact_mut(tap_count)) {
            let first_tap = axis.compute_taps(column, weights);
            let start = if column_count == 0 { first_tap } else { staged_columns.start };
            let skipped_count = (first_tap - start) as usize;
            if skipped_count > max_staged_columns - tap_count {
                break;
            }
            first_offsets[column_count] = (skipped_count * pixel_len) as u32;
            staged_columns = start..first_tap + tap_count as isize;
            column_count += 1;
        }
        let tap_offsets = workspace.take::<usize>(tap_count);
        tap_offsets.iter_mut().zip(0..).for_each(|(offset, tap)| *offset = tap * pixel_len);

        let shuffled_len = if plan.is_shuffled() { column_count * pixel_len } else { 0 };
        let windows = workspace.take::<[u32; 2]>(shuffled_len.div_ceil(lane_count));
        let lane_offsets = workspace.take::<u32>(windows.len() * lane_count + MAX_LANES);
        let lane_weights = workspace.take::<f32>(windows.len() * lane_count * tap_count);
        let last_window = (staged_columns.len() * pixel_len).saturating_sub(lane_count) as u32;
        let (mut column, mut element) = (0, 0);
        let vector_weights = lane_weights.chunks_exact_mut(lane_count * tap_count);
        let vectors = lane_offsets.chunks_exact_mut(lane_count).zip(vector_weights);
        for (window, (offsets, lane_weights)) in windows.iter_mut().zip(vectors) {
            let first = first_offsets[column].min(last_window);
            for (lane, offset) in offsets.iter_mut().enumerate() {
                *offset = first_offsets[column] + element as u32 - first;
                for tap in 0..tap_count {
                    lane_weights[tap * lane_count + lane] = weights[column * tap_count + tap];
                }
                // The lanes past the end of the row repeat its last element.
                if element + 1 < pixel_len {
                    element += 1;
                } else if column + 1 < column_count {
                    (column, element) = (column + 1, 0);
                }
            }
            *window = [first, offsets.iter().max().map_or(0, |last| last / lane_count as u32 + 1)];
        }
        Self {
            plan,
            columns: columns.start..columns.start + column_count,
            staged_columns,
            first_offsets: &first_offsets[..column_count],
            weights,
            tap_offsets,
            windows,
            lane_offsets,
            lane_weights,
        }
    }

    /// Resizes each row of `staged` into the same row of `target`.
    ///
    /// # Safety
    /// - `simd` has the plan's lane count.
    /// - `staged` has the pixels of `staged_columns`, and two more vectors are readable after each row.
    /// - `target` is writable, has as many rows, has the pixels of `columns`, and does not overlap it.
    #[inline(always)]
    pub unsafe fn resize_rows<S: Simd>(&self, simd: S, staged: RawMat, target: RawMat) {
        let ColumnPlan { axis, pixel_len, .. } = self.plan;
        if self.plan.is_shuffled() {
            // SAFETY: the preconditions are the same, and each constant is the tap count.
            return unsafe {
                match axis.tap_count {
                    1 => self.shuffle_rows(simd, staged, target, 1),
                    2 => self.shuffle_rows(simd, staged, target, 2),
                    tap_count => self.shuffle_rows(simd, staged, target, tap_count),
                }
            };
        }
        for row in 0..target.row_count {
            let columns = self.first_offsets.iter().zip(self.weights.chunks_exact(axis.tap_count));
            for (column, (&first_offset, weights)) in columns.enumerate() {
                let (source, target) =
                    (staged.at(row, first_offset as usize), target.at(row, column * pixel_len));
                // SAFETY: a column's taps are pixels of the staged row.
                unsafe {
                    WeightedRows { offsets: self.tap_offsets, weights }
                        .write_sum(simd, source, target, pixel_len)
                };
            }
        }
    }

    /// # Safety
    /// As for [`resize_rows`](Self::resize_rows). The block is shuffled, and has `tap_count` taps.
    #[inline(always)]
    unsafe fn shuffle_rows<S: Simd>(
        &self,
        simd: S,
        staged: RawMat,
        target: RawMat,
        tap_count: usize,
    ) {
        let pixel_len = self.plan.pixel_len;
        let vector_weights = self.lane_weights.chunks_exact(S::LANES * tap_count);
        let vectors = self.lane_offsets.chunks_exact(S::LANES).zip(vector_weights);
        for (i, (&[first, span], (offsets, weights))) in
            self.windows.iter().zip(vectors).enumerate()
        {
            let (column, lane_count) = (i * S::LANES, target.column_count - i * S::LANES);
            let (mut lanes, mut in_second_vector) = ([0; MAX_LANES], simd.zero());
            for ((lane, flag), &offset) in
                lanes.iter_mut().zip(lanes_mut(&mut in_second_vector)).zip(offsets)
            {
                (*lane, *flag) = (offset % S::LANES as u32, (offset / S::LANES as u32) as f32);
            }
            macro_rules! sum_taps {
                (|$window:ident| $tap_values:expr) => {
                    for row in 0..target.row_count {
                        // SAFETY: a tap's window starts inside the staged row, and has at most two
                        // vectors unless each of its lanes is loaded from the row separately.
                        unsafe {
                            let (start, mut sum) =
                                (staged.at(row, 0).add(first as usize), simd.zero());
                            for tap in 0..tap_count {
                                let $window = start.add(tap * pixel_len);
                                let (x, weights) =
                                    ($tap_values, simd.load(weights.as_ptr().add(tap * S::LANES)));
                                sum = if tap == 0 {
                                    simd.mul(x, weights)
                                } else {
                                    simd.mul_add(x, weights, sum)
                                };
                            }
                            simd.store_up_to(target.at(row, 0).add(column), lane_count, sum);
                        }
                    }
                };
            }
            match span {
                1 => sum_taps!(|window| simd.permute(simd.load(window), &lanes)),
                2 => sum_taps!(|window| {
                    let low = simd.permute(simd.load(window), &lanes);
                    let high = simd.permute(simd.load(window.add(S::LANES)), &lanes);
                    simd.select_equal(in_second_vector, simd.zero(), low, high)
                }),
                _ => sum_taps!(|window| {
                    let mut gathered = simd.zero();
                    for (value, &offset) in lanes_mut(&mut gathered).iter_mut().zip(offsets) {
                        *value = *window.add(offset as usize);
                    }
                    gathered
                }),
            }
        }
    }

    /// Whether [`copy_row`](Self::copy_row) applies: there is one tap, and no window leaves the row.
    pub fn can_copy_rows(&self) -> bool {
        let ColumnPlan { axis, pixel_len, lane_count, .. } = self.plan;
        axis.tap_count == 1
            && self.staged_columns.len() * pixel_len >= lane_count
            && self.windows.iter().all(|&[_, span]| span == 1)
    }

    /// Resizes one row without staging it, into each of `targets`.
    ///
    /// # Safety
    /// - `simd` has the plan's lane count, and [`can_copy_rows`](Self::can_copy_rows) is true.
    /// - The pixels of `staged_columns` are readable at `source`.
    /// - The pixels of `columns` are writable at each target, and do not overlap the source.
    #[inline(always)]
    pub unsafe fn copy_row<S: Simd, const COUNT: usize>(
        &self,
        simd: S,
        source: *const f32,
        targets: [*mut f32; COUNT],
    ) {
        let pixel_len = self.plan.pixel_len;
        if !self.plan.is_shuffled() {
            for target in targets {
                for (column, &offset) in self.first_offsets.iter().enumerate() {
                    // SAFETY: these are a pixel of the source and one of the target.
                    unsafe {
                        copy_run(
                            simd,
                            source.add(offset as usize),
                            target.add(column * pixel_len),
                            pixel_len,
                        )
                    };
                }
            }
            return;
        }
        // Local copies are not reloaded after each store.
        let Self { windows, lane_offsets, .. } = *self;
        let len = self.first_offsets.len() * pixel_len;
        macro_rules! copy_vector {
            ($vector:expr, $lane_count:expr) => {
                let index = $vector * S::LANES;
                // SAFETY: each vector of the row has a window, which is one vector inside the source.
                // `lane_offsets` has `MAX_LANES` entries from any vector's on, and the stored lanes
                // are below `len`.
                unsafe {
                    let window = source.add(windows.get_unchecked($vector)[0] as usize);
                    let lanes = &*lane_offsets.as_ptr().add(index).cast::<[u32; MAX_LANES]>();
                    let values = simd.permute(simd.load(window), lanes);
                    for target in targets {
                        simd.store_up_to(target.add(index), $lane_count, values);
                    }
                }
            };
        }
        for vector in 0..len / S::LANES {
            copy_vector!(vector, S::LANES);
        }
        if !len.is_multiple_of(S::LANES) {
            copy_vector!(len / S::LANES, len % S::LANES);
        }
    }
}
