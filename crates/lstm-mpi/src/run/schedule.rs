//! Partitioning the steps of a group of sequences into time blocks.

use std::ops::Range;

use tilework_core::parallel::RangePartitioner;

/// The most rows, steps times sequences, in a time block. It makes the input GEMM compute-bound even
/// if W is in main memory. It is the same on every CPU, because ranks must use the same time blocks.
pub(crate) const MAX_TIME_BLOCK_ROWS: usize = 128;

/// Consecutive steps in which the same sequences are active.
#[derive(Debug)]
pub(super) struct StepRange {
    steps: Range<usize>,
    is_reversed: bool,
    /// The active sequences are this many longest ones of the group.
    pub active_count: usize,
}

impl StepRange {
    /// The steps in execution order.
    pub fn steps(&self) -> impl ExactSizeIterator<Item = usize> {
        let Range { start, end } = self.steps;
        (0..end - start)
            .map(move |index| if self.is_reversed { end - 1 - index } else { start + index })
    }
}

/// The time blocks of `sequence_count` sequences, in execution order. `get_length` must not increase
/// with the index. No time block contains padding.
pub(super) fn schedule_time_blocks(
    sequence_count: usize,
    get_length: impl Fn(usize) -> usize,
    is_reversed: bool,
) -> impl Iterator<Item = StepRange> {
    (0..sequence_count).flat_map(move |index| {
        let active_count = if is_reversed { index + 1 } else { sequence_count - index };
        let start = if active_count < sequence_count { get_length(active_count) } else { 0 };
        let end = get_length(active_count - 1);
        let chunks =
            RangePartitioner::new(0..end - start, 1).chunks(MAX_TIME_BLOCK_ROWS / active_count);
        chunks.map(move |chunk| StepRange {
            steps: match is_reversed {
                true => end - chunk.end..end - chunk.start,
                false => start + chunk.start..start + chunk.end,
            },
            is_reversed,
            active_count,
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unpadded_step_runs_once_and_in_order() {
        let lengths = [700, 300, 300, 299, 1, 0];
        for is_reversed in [false, true] {
            let blocks: Vec<_> =
                schedule_time_blocks(lengths.len(), |index| lengths[index], is_reversed).collect();
            for block in &blocks {
                assert!(block.steps().len() * block.active_count <= MAX_TIME_BLOCK_ROWS);
            }
            for (index, length) in lengths.into_iter().enumerate() {
                let active_blocks = blocks.iter().filter(|block| index < block.active_count);
                let expected = (0..length).map(|t| if is_reversed { length - 1 - t } else { t });
                assert!(active_blocks.flat_map(StepRange::steps).eq(expected));
            }
        }
    }
}
