//! Exhaustive search over partitions, as the reference for planners.

/// The lowest `cost` of the largest block, over every grid of at most `thread_count` blocks.
///
/// Axis `d` has length `lens[d]`, and is split at multiples of `grain_sizes[d]`. `cost` takes the
/// side lengths of a block.
pub fn find_best_partition_cycles<const D: usize>(
    lens: [usize; D],
    grain_sizes: [usize; D],
    thread_count: usize,
    cost: impl Fn([usize; D]) -> f64,
) -> f64 {
    let mut candidates = vec![(lens, thread_count)];
    for axis in 0..D {
        let grain_count = lens[axis].div_ceil(grain_sizes[axis]);
        let split_axis = |(mut block, thread_count): ([usize; D], usize)| {
            (1..=thread_count).map(move |part_count| {
                block[axis] = lens[axis].min(grain_count.div_ceil(part_count) * grain_sizes[axis]);
                (block, thread_count / part_count)
            })
        };
        candidates = candidates.into_iter().flat_map(split_axis).collect();
    }
    candidates.into_iter().map(|(block, _)| cost(block)).fold(f64::INFINITY, f64::min)
}
