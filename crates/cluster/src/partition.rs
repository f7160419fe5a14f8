//! A balanced block distribution of items over ranks.

use std::ops::Range;

use tilework_core::check;
use tilework_core::parallel::RangePartitioner;

use crate::{Error, Result};

/// Consecutive items divided into parts whose sizes differ by at most one item. The larger parts
/// come first.
///
/// ```
/// let rows = cluster::Partition::new(7, 3)?;
/// assert_eq!([rows.range(0), rows.range(1), rows.range(2)], [0..3, 3..5, 5..7]);
/// assert_eq!(rows.scaled(10)?.range(1), 30..50); // ten elements per row
/// # Ok::<(), cluster::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partition {
    item_count: usize,
    part_count: usize,
    /// Elements per item. `item_count * item_len` does not overflow.
    item_len: usize,
}

impl Partition {
    /// Divides `items` items of one element each into `parts` parts, at least one.
    pub fn new(items: usize, parts: usize) -> Result<Self> {
        check::positive("parts", parts)?;
        Ok(Self::new_unchecked(items, parts))
    }

    pub(crate) fn new_unchecked(item_count: usize, part_count: usize) -> Self {
        debug_assert!(part_count > 0);
        Self { item_count, part_count, item_len: 1 }
    }

    /// The same parts, with `width` times as many elements per item.
    pub fn scaled(self, width: usize) -> Result<Self> {
        let item_len = (self.item_len.checked_mul(width))
            .filter(|&item_len| self.item_count.checked_mul(item_len).is_some())
            .ok_or_else(|| Error::overflow("width", &[self.item_count, self.item_len, width]))?;
        Ok(Self { item_len, ..self })
    }

    /// The number of parts.
    pub fn parts(&self) -> usize {
        self.part_count
    }

    /// The number of elements in all parts together.
    pub fn total(&self) -> usize {
        self.item_count * self.item_len
    }

    /// The element indices of one part. Parts past the last are empty.
    pub fn range(&self, part: usize) -> Range<usize> {
        let items = RangePartitioner::new(0..self.item_count, 1).part(self.part_count, part);
        items.start * self.item_len..items.end * self.item_len
    }
}
