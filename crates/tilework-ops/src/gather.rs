//! Copying many small planes through one table of offsets. Their rows are too short to amortise a loop
//! over each.

use crate::tasks::{fork_on_ranges, select_thread_count};
use crate::tensor::SharedPointer;
use std::mem::MaybeUninit;
use tilework_core::parallel::RangePartitioner;

/// The most elements of an output plane.
const MAX_PLANE_ELEMENTS: usize = 2048;
/// The planes that share each load of an offset.
const PLANES_PER_PASS: usize = 4;
/// The cost of copying an element, and of computing its offset.
const CYCLES_PER_ELEMENT: f64 = 0.8;
const CYCLES_PER_OFFSET: f64 = 6.0;

/// Contiguous planes, each of whose outputs is a copy of an input of the same plane.
#[derive(Clone, Copy)]
pub(crate) struct PlaneGather {
    pub plane_count: usize,
    /// The `[rows, columns]` of an input plane, and of an output plane.
    pub input_size: [usize; 2],
    pub output_size: [usize; 2],
}

impl PlaneGather {
    /// Whether it is faster than a kernel that spends `cycles_per_row` on each output row.
    pub fn is_faster(&self, cycles_per_row: f64) -> bool {
        let [row_count, row_len] = self.output_size;
        let element_cycles = CYCLES_PER_ELEMENT + CYCLES_PER_OFFSET / self.plane_count as f64;
        row_count * row_len <= MAX_PLANE_ELEMENTS
            && row_len as f64 * element_cycles < cycles_per_row
    }

    /// `find_source` maps an axis of a plane and an output index on it to the input index.
    ///
    /// # Safety
    /// The planes are readable at `source` and writable at `target`, and do not overlap.
    ///
    /// # Panics
    /// If an output plane is too large to [be faster](Self::is_faster), or an input index is out of range.
    pub unsafe fn run(
        &self,
        source: SharedPointer,
        target: SharedPointer,
        find_source: impl Fn(usize, usize) -> usize,
    ) {
        let Self { plane_count, input_size, output_size: [row_count, row_len] } = *self;
        let (input_len, mut storage) =
            (input_size[0] * input_size[1], [MaybeUninit::uninit(); MAX_PLANE_ELEMENTS]);
        let find_checked = |axis: usize, index: usize| {
            let index = find_source(axis, index);
            assert!(index < input_size[axis]);
            index
        };
        // The first row holds the columns' offsets until the other rows have been computed from it.
        let offsets = &mut storage[..row_count * row_len];
        for (column, offset) in offsets[..row_len].iter_mut().enumerate() {
            offset.write(find_checked(1, column));
        }
        for row in (0..row_count).rev() {
            let row_offset = find_checked(0, row) * input_size[1];
            for column in 0..row_len {
                // SAFETY: the first row has been initialised.
                let offset = row_offset + unsafe { offsets[column].assume_init() };
                offsets[row * row_len + column].write(offset);
            }
        }
        // SAFETY: every row has been initialised.
        let offsets = unsafe { offsets.assume_init_ref() };

        let len = plane_count * offsets.len();
        let thread_count =
            select_thread_count(len as f64 * CYCLES_PER_ELEMENT, len + plane_count * input_len);
        fork_on_ranges(
            RangePartitioner::new(0..plane_count, PLANES_PER_PASS),
            thread_count,
            |planes| {
                for first in planes.clone().step_by(PLANES_PER_PASS) {
                    // A short pass repeats its last plane.
                    let planes: [_; PLANES_PER_PASS] =
                        std::array::from_fn(|i| (first + i).min(planes.end - 1));
                    let sources = planes.map(|plane| source.at(plane * input_len));
                    let targets = planes.map(|plane| target.at(plane * offsets.len()));
                    for (index, &offset) in offsets.iter().enumerate() {
                        for (source, target) in sources.into_iter().zip(targets) {
                            // SAFETY: both are inside a plane, which no other task writes.
                            unsafe { *target.add(index) = *source.add(offset) };
                        }
                    }
                }
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plane_gather_is_selected_only_for_many_planes_of_short_rows() {
        let is_faster = |plane_count, output_size| {
            PlaneGather { plane_count, input_size: [3, 3], output_size }.is_faster(30.0)
        };
        assert!(is_faster(160, [14, 14]));
        assert!(
            !is_faster(1, [14, 14]) && !is_faster(160, [14, 100]) && !is_faster(160, [1000, 4])
        );
    }
}
