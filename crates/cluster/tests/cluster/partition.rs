use cluster::Partition;
use proptest::prelude::*;
use test_support::{boundary_size, create_config};

proptest! {
    #![proptest_config(create_config(256))]

    #[test]
    fn parts_cover_the_items_evenly(items in 0..500_usize, parts in 1..40_usize) {
        let partition = Partition::new(items, parts)?;
        let ranges: Vec<_> = (0..parts).map(|part| partition.range(part)).collect();
        prop_assert!(ranges.iter().cloned().flatten().eq(0..items));
        prop_assert!(ranges.iter().all(|range| ranges[0].len() - range.len() <= 1));
    }

    #[test]
    fn any_sizes_give_a_range_or_an_error([items, parts, width, part] in [(); 4].map(|()| boundary_size())) {
        match Partition::new(items, parts).and_then(|partition| partition.scaled(width)) {
            Ok(partition) => prop_assert!(partition.range(part).end <= partition.total()),
            Err(_) => prop_assert!(parts == 0 || items.checked_mul(width).is_none()),
        }
    }
}
