//! The one range partitioner.

use std::ops::Range;

/// Splits a range into balanced parts, at multiples of a grain size from its start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RangePartitioner {
    start: usize,
    len: usize,
    grain_size: usize,
    grain_count: usize,
}

impl RangePartitioner {
    /// A `grain_size` of 0 counts as 1.
    #[inline]
    pub fn new(range: Range<usize>, grain_size: usize) -> Self {
        let (len, grain_size) = (range.len(), grain_size.max(1));
        Self { start: range.start, len, grain_size, grain_count: len.div_ceil(grain_size) }
    }

    /// The whole range.
    #[inline]
    pub fn range(self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// The grain size.
    #[inline]
    pub fn grain_size(self) -> usize {
        self.grain_size
    }

    /// The number of grains, which is the largest number of non-empty parts.
    #[inline]
    pub fn grain_count(self) -> usize {
        self.grain_count
    }

    /// Part `index` of `part_count`. Parts differ by at most one grain, and the longer ones come
    /// first. Parts from `part_count` on are empty.
    #[inline]
    pub fn part(self, part_count: usize, index: usize) -> Range<usize> {
        if part_count <= 1 {
            let whole = self.range();
            return if index == 0 { whole } else { whole.end..whole.end };
        }
        let (quotient, remainder) = (self.grain_count / part_count, self.grain_count % part_count);
        let boundary = |index: usize| {
            let grain_count = index.saturating_mul(quotient).saturating_add(index.min(remainder));
            self.start + grain_count.saturating_mul(self.grain_size).min(self.len)
        };
        boundary(index)..boundary(index.saturating_add(1))
    }

    /// The fewest balanced parts that are no longer than `max_len`, or than one grain.
    #[inline]
    pub fn chunks(self, max_len: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
        let chunk_count = match self.len {
            0 => 0,
            len if len <= max_len => 1,
            _ => self.grain_count.div_ceil((max_len / self.grain_size).max(1)),
        };
        (0..chunk_count).map(move |index| self.part(chunk_count, index))
    }

    /// The length of the longest of [`chunks`](Self::chunks), or 0 if the range is empty.
    #[inline]
    pub fn longest_chunk(self, max_len: usize) -> usize {
        self.chunks(max_len).next().map_or(0, |chunk| chunk.len())
    }
}
