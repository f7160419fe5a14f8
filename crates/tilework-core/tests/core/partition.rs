//! The range and grid partitioners.

use proptest::prelude::*;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use test_support::{create_config, find_best_partition_cycles, run_in_pool};
use tilework_core::CpuProfile;
use tilework_core::memory::WorkspaceSize;
use tilework_core::parallel::{GridPartition, RangePartitioner, for_each_chunk_mut};

proptest! {
    #![proptest_config(create_config(300))]

    #[test]
    fn parts_are_aligned_balanced_and_cover_the_range_once(
        (start, len, grain_size, part_count) in (0..50usize, 0..200usize, 1..20usize, 1..12usize),
    ) {
        let partitioner = RangePartitioner::new(start..start + len, grain_size);
        let parts = Vec::from_iter((0..part_count + 3).map(|i| partitioner.part(part_count, i)));
        prop_assert!(parts.iter().cloned().flatten().eq(start..start + len));
        let max_len = len.div_ceil(grain_size).div_ceil(part_count) * grain_size;
        for part in parts.iter().filter(|part| !part.is_empty()) {
            prop_assert!((part.start - start) % grain_size == 0 && part.len() <= max_len);
        }
        prop_assert!(partitioner.chunks(30).flatten().eq(start..start + len));
        prop_assert!(partitioner.chunks(30).all(|chunk| chunk.len() <= 30));
    }

    #[test]
    fn the_grid_search_matches_an_exhaustive_one(
        lens in [1..40usize, 1..200usize, 1..200usize],
        grain_sizes in [1..3usize, 1..7usize, 1..17usize],
        split_penalties in [0.0..50.0f64, 0.0..500.0f64, 0.0..5000.0f64],
        thread_count in 2..=64usize,
    ) {
        let cost = |block: [usize; 3]| {
            let penalty = (0..3).filter(|&d| block[d] < lens[d]).map(|d| split_penalties[d]);
            (block[0] * block[1] * block[2] + 30 * block[2]) as f64 + penalty.sum::<f64>()
        };
        let axes = [0, 1, 2].map(|d| RangePartitioner::new(0..lens[d], grain_sizes[d]));
        let grid = GridPartition::new(axes, thread_count, cost);
        prop_assert!(grid.block_count() <= thread_count);
        let best_cycles = find_best_partition_cycles(lens, grain_sizes, thread_count, cost);
        prop_assert_eq!(cost(grid.largest_block()), best_cycles);
    }
}

proptest! {
    #![proptest_config(create_config(40))]

    #[test]
    fn grid_tasks_cover_each_element_once(lens in [1..60usize, 1..60usize], threads in 1..7usize) {
        let cost = |[rows, columns]: [usize; 2]| 1e5 * (rows * columns) as f64;
        let axes = [RangePartitioner::new(0..lens[0], 1), RangePartitioner::new(0..lens[1], 4)];
        let grid = GridPartition::new(axes, threads, cost).with_work_stealing(&CpuProfile::ZEN3, cost);
        let visits = Vec::from_iter((0..lens[0] * lens[1]).map(|_| AtomicUsize::new(0)));
        run_in_pool(threads, || grid.run(WorkspaceSize::ZERO, |[rows, columns], _| {
            for index in rows.flat_map(|row| columns.clone().map(move |j| row * lens[1] + j)) {
                visits[index].fetch_add(1, Relaxed);
            }
        }))?;
        prop_assert!(visits.iter().all(|count| count.load(Relaxed) == 1));
    }

    #[test]
    fn chunks_cover_a_slice_once(len in 0..300usize, grain_size in 0..9usize, chunk_count in 0..9usize) {
        let mut values = vec![0; len];
        for_each_chunk_mut(&mut values, grain_size, chunk_count, |first_index, chunk| {
            chunk.iter_mut().zip(first_index..).for_each(|(value, index)| *value += index + 1);
        });
        prop_assert!(values.into_iter().eq(1..=len));
    }
}
