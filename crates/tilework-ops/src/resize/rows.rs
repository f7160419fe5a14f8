//! The first pass: an output row as a weighted sum of input rows, before its columns are resized.

use super::taps::ResizedAxis;
use std::ops::Range;
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_simd::{Simd, vector_array};

/// The most weights of the innermost axis that are kept for the next plane.
const MAX_CACHED_WEIGHTS: usize = 4096;

/// The taps of a window of consecutive output indices on one axis.
struct TapCache<'a> {
    indices: Range<usize>,
    first_taps: &'a mut [isize],
    weights: &'a mut [f32],
}

/// Offsets of input rows, and their weights.
struct TapList<'a> {
    offsets: &'a mut [usize],
    weights: &'a mut [f32],
}

/// The taps of consecutive output rows. They are the product of the taps of the *planes*, which are
/// all axes but the innermost, and those of the innermost axis.
pub(super) struct RowTaps<'a> {
    plane_axes: &'a [ResizedAxis],
    row_axis: &'a ResizedAxis,
    /// The length of an input row.
    row_len: usize,
    plane: usize,
    row: usize,
    cache: TapCache<'a>,
    plane_taps: TapList<'a>,
    taps: TapList<'a>,
}

/// The product of the tap counts of `axes`.
pub(super) fn count_taps<'a>(axes: impl IntoIterator<Item = &'a ResizedAxis>) -> usize {
    axes.into_iter().fold(1, |count, axis| count.saturating_mul(axis.tap_count))
}

fn count_cached_rows(axis: &ResizedAxis) -> usize {
    (MAX_CACHED_WEIGHTS / axis.tap_count).clamp(1, axis.output_len)
}

impl<'a> TapList<'a> {
    fn new(len: usize, workspace: &mut Workspace<'a>) -> Self {
        Self { offsets: workspace.take(len), weights: workspace.take(len) }
    }
}

impl<'a> RowTaps<'a> {
    pub fn workspace_size(plane_axes: &[ResizedAxis], row_axis: &ResizedAxis) -> WorkspaceSize {
        let (cached_count, plane_tap_count) = (count_cached_rows(row_axis), count_taps(plane_axes));
        let list_size = |len| WorkspaceSize::of::<usize>(len) + WorkspaceSize::of::<f32>(len);
        WorkspaceSize::of::<isize>(cached_count)
            + WorkspaceSize::of::<f32>(cached_count * row_axis.tap_count)
            + list_size(plane_tap_count)
            + list_size(plane_tap_count * row_axis.tap_count)
    }

    /// Starts at the output's flat row index `first_row`.
    pub fn new(
        plane_axes: &'a [ResizedAxis],
        row_axis: &'a ResizedAxis,
        row_len: usize,
        first_row: usize,
        workspace: &mut Workspace<'a>,
    ) -> Self {
        let (cached_count, plane_tap_count) = (count_cached_rows(row_axis), count_taps(plane_axes));
        let cache = TapCache {
            indices: 0..0,
            first_taps: workspace.take(cached_count),
            weights: workspace.take(cached_count * row_axis.tap_count),
        };
        let plane_taps = TapList::new(plane_tap_count, workspace);
        let taps = TapList::new(plane_tap_count * row_axis.tap_count, workspace);
        let (plane, row) = (first_row / row_axis.output_len, first_row % row_axis.output_len);
        let mut row_taps =
            Self { plane_axes, row_axis, row_len, plane, row, cache, plane_taps, taps };
        row_taps.list_plane_taps();
        row_taps
    }

    fn list_plane_taps(&mut self) {
        let TapList { offsets, weights } = &mut self.plane_taps;
        let (mut plane, mut stride, mut len) =
            (self.plane, self.row_axis.input_len * self.row_len, 1);
        (offsets[0], weights[0]) = (0, 1.0);
        for axis in self.plane_axes.iter().rev() {
            let axis_weights = &mut self.taps.weights[..axis.tap_count];
            let first_tap = axis.compute_taps(plane % axis.output_len, axis_weights);
            // Tap 0 comes last, since it overwrites the entries that the others are computed from.
            for (tap, &weight) in axis_weights.iter().enumerate().rev() {
                let offset = clamp_tap(axis, first_tap + tap as isize) * stride;
                for i in 0..len {
                    offsets[tap * len + i] = offsets[i] + offset;
                    weights[tap * len + i] = weights[i] * weight;
                }
            }
            (plane, stride, len) =
                (plane / axis.output_len, stride * axis.input_len, len * axis.tap_count);
        }
    }

    fn refill_cache(&mut self) {
        let (axis, cache) = (self.row_axis, &mut self.cache);
        let start = self.row.min(axis.output_len - cache.first_taps.len());
        cache.indices = start..start + cache.first_taps.len();
        let entries = cache.first_taps.iter_mut().zip(cache.weights.chunks_mut(axis.tap_count));
        for ((first_tap, weights), index) in entries.zip(start..) {
            *first_tap = axis.compute_taps(index, weights);
        }
    }

    /// Moves to the next output row, which must exist, and returns its entry in the cache.
    #[inline(always)]
    fn load_next_row(&mut self) -> usize {
        let axis = self.row_axis;
        if self.row == axis.output_len {
            (self.plane, self.row) = (self.plane + 1, 0);
            match self.plane_axes.iter().all(ResizedAxis::is_unchanged) {
                true => self.plane_taps.offsets[0] += axis.input_len * self.row_len,
                false => self.list_plane_taps(),
            }
        }
        if !self.cache.indices.contains(&self.row) {
            self.refill_cache();
        }
        self.row += 1;
        self.row - 1 - self.cache.indices.start
    }

    /// As [`advance`](Self::advance), for rows with one tap. It moves over 1 to `max_count` rows, and
    /// returns the input offset of their plane and the input row of each.
    #[inline(always)]
    pub fn advance_in_plane(&mut self, max_count: usize) -> (usize, &[isize]) {
        let entry = self.load_next_row();
        let count = max_count.min(self.cache.first_taps.len() - entry);
        self.row += count - 1;
        (self.plane_taps.offsets[0], &self.cache.first_taps[entry..][..count])
    }

    /// Moves to the next output row, which must exist, and returns its taps.
    #[inline(always)]
    pub fn advance(&mut self) -> WeightedRows<'_> {
        let (axis, entry) = (self.row_axis, self.load_next_row());
        let row_weights = &self.cache.weights[entry * axis.tap_count..][..axis.tap_count];
        let (first_tap, mut index) = (self.cache.first_taps[entry], 0);
        for (&plane_offset, &plane_weight) in
            self.plane_taps.offsets.iter().zip(&*self.plane_taps.weights)
        {
            for (&weight, tap) in row_weights.iter().zip(first_tap..) {
                self.taps.offsets[index] = plane_offset + clamp_tap(axis, tap) * self.row_len;
                self.taps.weights[index] = plane_weight * weight;
                index += 1;
            }
        }
        WeightedRows { offsets: self.taps.offsets, weights: self.taps.weights }
    }
}

#[inline(always)]
fn clamp_tap(axis: &ResizedAxis, tap: isize) -> usize {
    (tap.max(0) as usize).min(axis.input_len - 1)
}

/// At least one offset, and as many weights.
#[derive(Clone, Copy)]
pub(super) struct WeightedRows<'a> {
    pub offsets: &'a [usize],
    pub weights: &'a [f32],
}

impl WeightedRows<'_> {
    /// Writes the weighted sum of the runs of `len` elements at `source` plus each offset.
    ///
    /// # Safety
    /// Those runs are readable. `len` elements are writable at `target`, and overlap none of them.
    #[inline(always)]
    pub unsafe fn write_sum<S: Simd>(
        self,
        simd: S,
        source: *const f32,
        target: *mut f32,
        len: usize,
    ) {
        // SAFETY: every vector is below `len`. The last group or vector overlaps the one before it.
        unsafe {
            if len >= 4 * S::LANES {
                self.write_groups::<S, 4>(simd, source, target, len)
            } else if len >= S::LANES {
                self.write_groups::<S, 1>(simd, source, target, len)
            } else {
                let [sum] = self.sum_vectors::<S, 1>(simd, source, len);
                simd.store_partial(target, len, sum)
            }
        }
    }

    /// # Safety
    /// As for [`write_sum`](Self::write_sum), and `len` is at least `N` vectors.
    #[inline(always)]
    unsafe fn write_groups<S: Simd, const N: usize>(
        self,
        simd: S,
        source: *const f32,
        target: *mut f32,
        len: usize,
    ) {
        for group in 0..len.div_ceil(N * S::LANES) {
            let index = (group * N * S::LANES).min(len - N * S::LANES);
            // SAFETY: `N` vectors from `index` on are below `len`.
            unsafe {
                let sums = self.sum_vectors::<S, N>(simd, source.add(index), S::LANES);
                for (i, sum) in sums.into_iter().enumerate() {
                    simd.store(target.add(index + i * S::LANES), sum);
                }
            }
        }
    }

    /// # Safety
    /// `N` vectors of `lane_count` lanes are readable at `source` plus each offset.
    #[inline(always)]
    unsafe fn sum_vectors<S: Simd, const N: usize>(
        self,
        simd: S,
        source: *const f32,
        lane_count: usize,
    ) -> [S::Vector; N] {
        // Adding to −0 changes no value, so a single tap of weight 1 is an exact copy.
        let mut sums = [simd.splat(-0.0); N];
        for (&offset, &weight) in self.offsets.iter().zip(self.weights) {
            sums = vector_array!(simd, |i| {
                // SAFETY: this is vector `i` at one of the offsets.
                let x = unsafe { simd.load_up_to(source.add(offset + i * S::LANES), lane_count) };
                simd.mul_add(x, simd.splat(weight), sums[i])
            });
        }
        sums
    }
}
