use cluster::{Error, Partition, World};
use test_support::assert_error_names_rank;

use crate::{get_faulty_rank, is_faulty_rank};

/// Empty, fewer items than ranks, above an eager limit, and several windows of thread ranks.
const LENGTHS: [usize; 7] = [0, 1, 2, 5, 23, 20_000, 270_000];

fn create_sequence(len: usize) -> Vec<u32> {
    (1..=len as u32).collect()
}

fn copy_on_root(world: &World, data: &[u32]) -> Vec<u32> {
    if world.is_root() { data.to_vec() } else { Vec::new() }
}

pub fn broadcast_reaches_every_rank(world: &World) {
    for expected in LENGTHS.map(create_sequence) {
        let mut data = copy_on_root(world, &expected);
        assert_eq!(world.broadcast_to_vec(&data).unwrap(), expected);
        data.resize(expected.len(), 0);
        world.broadcast(&mut data).unwrap();
        assert_eq!(data, expected);
    }
}

pub fn scatter_and_gather_are_inverses(world: &World) {
    for items in LENGTHS {
        let parts = world.partition(items).scaled(3).unwrap();
        let (expected, range) = (create_sequence(parts.total()), parts.range(world.rank()));
        let mut whole = copy_on_root(world, &expected);
        let mut part = vec![0; range.len()];
        world.scatter(parts, &whole, &mut part).unwrap();
        assert_eq!(part, expected[range]);
        whole.fill(0);
        world.gather(parts, &part, &mut whole).unwrap();
        assert_eq!(whole, copy_on_root(world, &expected));
    }
}

pub fn allgather_fills_every_copy(world: &World) {
    for items in LENGTHS {
        let parts = world.partition(items).scaled(3).unwrap();
        let (expected, range) = (create_sequence(parts.total()), parts.range(world.rank()));
        let mut whole = vec![0; expected.len()];
        whole[range.clone()].copy_from_slice(&expected[range]);
        world.allgather(parts, &mut whole).unwrap();
        assert_eq!(whole, expected);
    }
}

pub fn mismatched_argument_names_its_rank(world: &World) {
    let rank @ 1.. = get_faulty_rank(world) else { return };
    let is_faulty = is_faulty_rank(world);
    let mut data = vec![world.rank(); 4 + usize::from(is_faulty)];
    assert_error_names_rank(world.broadcast(&mut data), rank, "`length`: expected 4, got 5");
    assert_error_names_rank(
        world.allgather(world.partition(data.len()), &mut data),
        rank,
        "`parts`",
    );
    assert_error_names_rank(
        world.allgather(world.partition(4), &mut data),
        rank,
        "whole: expected 4",
    );
    assert!(data.iter().all(|&value| value == world.rank()));

    let result =
        if is_faulty { world.broadcast(&mut [0_u32]) } else { world.broadcast(&mut [0_f32]) };
    assert_error_names_rank(result, rank, "`element type`");
    world.barrier().unwrap();
}

pub fn mismatched_call_names_its_rank(world: &World) {
    let rank @ 1.. = get_faulty_rank(world) else { return };
    let is_faulty = is_faulty_rank(world);
    let result = if is_faulty { world.barrier() } else { world.broadcast(&mut [0_u8; 9]) };
    assert_error_names_rank(result, rank, "expected broadcast, got barrier");
    let settings: &[cluster::Setting] = if is_faulty { &[("extra", &1)] } else { &[] };
    assert_error_names_rank(world.agree("call", settings, Ok::<_, String>(())), rank, "extra");
}

pub fn lowest_failing_rank_is_reported_to_all(world: &World) {
    for rank in 0..world.ranks() {
        let result = if world.rank() >= rank { Err("no such file") } else { Ok(()) };
        assert_error_names_rank(world.check(result), rank, "no such file");
    }
    assert_eq!(world.check(Ok::<_, String>(world.rank())), Ok(world.rank()));
}

pub fn oversized_collective_arguments_are_errors(world: &World) {
    let too_many_parts = Partition::new(0, usize::MAX).unwrap();
    let too_many_items = world.partition(usize::MAX);
    for (parts, cause) in [(too_many_items, "whole: "), (too_many_parts, "parts: expected")] {
        assert_error_names_rank(world.scatter(parts, &[0_u8], &mut [0]), 0, cause);
        assert_error_names_rank(world.gather(parts, &[0_u8], &mut [0]), 0, cause);
        assert_error_names_rank(world.allgather(parts, &mut [0_u8]), 0, cause);
    }
    assert_eq!(world.broadcast(&mut [(); 3]), Ok(()));
}

pub fn dropped_world_fails_every_later_call(world: &World) {
    let rank = world.ranks() / 2;
    if world.rank() != rank {
        assert_eq!(world.agreed().broadcast(&mut [0_u8; 4]), Err(Error::Left { rank }));
        assert_eq!(world.barrier(), Err(Error::Left { rank }));
    }
}

pub fn agreed_collectives_check_their_counts(world: &World) {
    let rank @ 1.. = get_faulty_rank(world) else { return };
    let mut data = vec![world.rank(); 1000 + usize::from(is_faulty_rank(world))];
    assert_error_names_rank(world.agreed().broadcast(&mut data), rank, "expected 1000, got 1001");
    let parts = world.partition(data.len());
    assert_error_names_rank(world.agreed().allgather(parts, &mut data), rank, "`parts`");
    assert!(data.iter().all(|&value| value == world.rank()));
}
