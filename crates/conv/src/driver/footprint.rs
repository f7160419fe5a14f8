//! The input positions that a block reads along one axis, and their order in a staged copy.
//!
//! With a large dilation, the taps of a block read short strips of the input that are far apart. The
//! copy holds only the strips, back to back, so its size is independent of the dilation. The
//! operator sees an axis whose dilation is the strip length.

use im2col::{Axis, PaddingMode};
use std::ops::Range;

/// The largest stride at which an algorithm may use tiles. Such a tile reads whole strides.
pub(crate) const MAX_TILED_STRIDE: usize = 4;

/// Maps index `i` of a staged axis to the tensor position
/// `origin + i / strip_len · period + i % strip_len`.
#[derive(Clone, Debug)]
pub(super) struct StripMap {
    origin: isize,
    strip_len: usize,
    period: usize,
    /// The indices that are staged. The copy numbers them from 0.
    indices: Range<usize>,
}

/// Elements of an axis that are consecutive both in the staged copy and in the tensor.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub staged_start: usize,
    pub tensor_start: usize,
    pub len: usize,
}

impl StripMap {
    /// `len` consecutive positions from `origin` on.
    #[inline]
    pub fn contiguous(origin: isize, len: usize) -> Self {
        Self::strided(origin, len, 1, 1)
    }

    /// `len` positions from `origin` on, in strips of `strip_len` that start `period` apart.
    #[inline]
    pub fn strided(origin: isize, len: usize, strip_len: usize, period: usize) -> Self {
        Self { origin, strip_len, period, indices: 0..len }
    }

    /// The positions from `origin` on that are less than `end`, in strips as for [`Self::strided`].
    pub fn strided_until(origin: usize, end: usize, strip_len: usize, period: usize) -> Self {
        let mut map = Self::strided(origin as isize, 0, strip_len, period);
        map.indices.end = map.count_before(end as isize);
        map
    }

    /// The number of staged elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.indices.len()
    }

    /// The position of the first staged element, for a map of outputs.
    #[inline]
    pub fn start(&self) -> usize {
        self.origin as usize
    }

    #[inline]
    fn is_contiguous(&self) -> bool {
        self.strip_len == self.period
    }

    /// The position of `index`, and the number of elements from there to the end of its strip.
    #[inline]
    fn locate(&self, index: usize) -> (isize, usize) {
        if self.is_contiguous() {
            return (self.origin + index as isize, usize::MAX);
        }
        let (strip, offset) = (index / self.strip_len, index % self.strip_len);
        (self.origin + (strip * self.period + offset) as isize, self.strip_len - offset)
    }

    /// The number of indices, staged or not, whose position is less than `position`.
    #[inline]
    fn count_before(&self, position: isize) -> usize {
        let distance = (position - self.origin).max(0) as usize;
        if self.is_contiguous() {
            return distance;
        }
        distance / self.period * self.strip_len + (distance % self.period).min(self.strip_len)
    }

    /// The staged indices whose positions are within `positions`.
    #[inline]
    fn clip(&self, positions: Range<isize>) -> Range<usize> {
        let start = self.count_before(positions.start).clamp(self.indices.start, self.indices.end);
        start..self.count_before(positions.end).clamp(start, self.indices.end)
    }

    /// Whether any staged position is outside a tensor axis of length `len`.
    #[inline]
    pub fn includes_padding(&self, len: usize) -> bool {
        self.clip(0..len as isize) != self.indices
    }

    /// The spans to copy from or to a tensor axis of length `len`. Padding is resolved by `mode`;
    /// zero padding is omitted.
    #[inline]
    pub fn spans(&self, mode: PaddingMode, len: usize) -> impl Iterator<Item = Span> + use<'_> {
        let mut remaining = match mode {
            PaddingMode::Zeros => self.clip(0..len as isize),
            _ => self.indices.clone(),
        };
        std::iter::from_fn(move || {
            if remaining.is_empty() {
                return None;
            }
            let (position, strip_remainder) = self.locate(remaining.start);
            let tensor_start = mode.source(position, len)?;
            let is_ascending = tensor_start as isize == position || mode == PaddingMode::Circular;
            let max_len = if is_ascending { len - tensor_start } else { 1 };
            let len = max_len.min(strip_remainder).min(remaining.len());
            let staged_start = remaining.start - self.indices.start;
            remaining.start += len;
            Some(Span { staged_start, tensor_start, len })
        })
    }
}

/// The outputs of a block along one axis.
#[derive(Clone, Copy, Debug)]
pub(super) struct AxisOutputs {
    /// The number of outputs.
    pub count: usize,
    /// The algorithm's tile size. A last, partial tile reads the inputs of a whole one.
    pub tile: usize,
    /// If set, the outputs are strips of this length, one dilation apart, and the stride is 1.
    pub strip_len: Option<usize>,
}

impl AxisOutputs {
    /// The strip length and the total length of the inputs of a forward `axis`, before clipping.
    #[inline]
    fn measure_inputs(&self, axis: &Axis) -> (usize, usize) {
        let tap_extent = |count: usize| (count - 1).saturating_mul(axis.stride()).saturating_add(1);
        let strip_len = self.strip_len.unwrap_or(tap_extent(self.count).min(axis.dilation()));
        let count = match self.tile {
            1 => self.count,
            tile => self.count.next_multiple_of(tile * strip_len),
        };
        let stride_remainder = axis.stride().min(MAX_TILED_STRIDE) - 1;
        let other_taps = axis.kernel().saturating_sub(1) * strip_len;
        (strip_len, tap_extent(count).saturating_add(other_taps + stride_remainder))
    }

    /// An upper bound on the length that [`Self::stage_inputs`] gives, for up to as many outputs
    /// anywhere on `axis`.
    #[inline]
    pub fn max_staged_len(&self, axis: &Axis, stageable: Range<isize>) -> usize {
        let len = match axis.is_transposed() {
            true => (self.count + axis.kernel() - 2).div_ceil(axis.stride()) + self.tile,
            false => self.measure_inputs(axis).1,
        };
        len.min(stageable.len())
    }

    /// For these outputs, from `first_output` of `axis` on: the `stageable` positions that they read,
    /// and their axis over a copy of those. A transposed `axis` must have dilation 1.
    #[inline]
    pub fn stage_inputs(
        &self,
        axis: &Axis,
        first_output: usize,
        stageable: Range<isize>,
    ) -> (StripMap, Axis) {
        let axis = axis.select(first_output, self.count, 1);
        if axis.is_transposed() {
            let footprint = axis.footprint();
            let start = footprint.start.clamp(stageable.start, stageable.end);
            let end = (footprint.end + self.tile as isize - 1).clamp(start, stageable.end);
            return (StripMap::contiguous(start, (end - start) as usize), axis.rebase(start..end));
        }
        let (strip_len, len) = self.measure_inputs(&axis);
        let mut map = StripMap::strided(axis.position(0, 0), len, strip_len, axis.dilation());
        map.indices = map.clip(stageable);
        let padded_end = map.count_before(axis.input() as isize + axis.pad()[1]);
        let padding = [map.indices.start as isize, padded_end as isize - map.indices.end as isize];
        let staged_axis = axis.with_input(map.len(), strip_len, padding);
        (map, staged_axis)
    }
}
