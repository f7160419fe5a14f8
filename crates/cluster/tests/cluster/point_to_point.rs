use cluster::{Error, ROOT, World};
use test_support::assert_error_names_rank;

use crate::{get_faulty_rank, is_faulty_rank};

/// Empty, below and above an eager limit, exactly one segment, and several segments.
const LENGTHS: [usize; 5] = [0, 6, 4096, 1 << 16, 150_000];

fn create_message(source: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (source << 24 | index) as u32).collect()
}

/// Each rank's neighbours in a ring: the next and the previous.
fn get_neighbours(world: &World) -> (usize, usize) {
    ((world.rank() + 1) % world.ranks(), (world.rank() + world.ranks() - 1) % world.ranks())
}

#[track_caller]
fn assert_receives(world: &World, source: usize, len: usize) {
    let mut data = vec![0_u32; len];
    world.agreed().receive(source, &mut data).unwrap();
    assert_eq!(data, create_message(source, len));
}

pub fn ranks_may_all_send_before_they_receive(world: &World) {
    let (next, previous) = get_neighbours(world);
    if world.ranks() > 1 {
        for len in LENGTHS {
            world.agreed().send(next, &create_message(world.rank(), len)).unwrap();
        }
        LENGTHS.into_iter().for_each(|len| assert_receives(world, previous, len));
    }
}

pub fn messages_never_match_collectives(world: &World) {
    let (next, previous) = get_neighbours(world);
    for len in LENGTHS.into_iter().chain([32]).filter(|_| world.ranks() > 1) {
        world.agreed().send(next, &create_message(world.rank(), len)).unwrap();
        let data = create_message(world.rank(), len);
        assert_eq!(world.broadcast_to_vec(&data), Ok(create_message(ROOT, len)));
        assert_receives(world, previous, len);
    }
}

pub fn message_of_another_length_is_an_error(world: &World) {
    let rank @ 1.. = get_faulty_rank(world) else { return };
    for sent_len in [0, 999, 1001, 150_000] {
        if is_faulty_rank(world) {
            world.agreed().send(ROOT, &create_message(rank, sent_len)).unwrap();
            world.agreed().send(ROOT, &create_message(rank, 3)).unwrap();
        } else if world.is_root() {
            let mut data = [7_u32; 1000];
            let error = Error::MessageLength { rank, expected: 4000, actual: 4 * sent_len };
            assert_eq!(world.agreed().receive(rank, &mut data), Err(error));
            assert_eq!(data, [7; 1000]);
            assert_receives(world, rank, 3);
        }
    }
    world.barrier().unwrap();
}

pub fn receive_from_a_dropped_world_is_an_error(world: &World) {
    let rank = get_faulty_rank(world);
    if !is_faulty_rank(world) {
        // Each rank waits for the next one, so most of them wait for the faulty rank indirectly.
        let mut data = [7.0_f32; 1000];
        assert_eq!(world.agreed().receive(world.rank() + 1, &mut data), Err(Error::Left { rank }));
        assert_eq!(data, [7.0; 1000]);
        assert_eq!(world.agreed().send(rank, &data), Err(Error::Left { rank }));
    }
}

pub fn receive_from_a_rank_in_a_collective_is_an_error(world: &World) {
    let rank @ 1.. = get_faulty_rank(world) else { return };
    for _ in 0..3 {
        let result = match is_faulty_rank(world) {
            true => world.agreed().receive(ROOT, &mut [0_u64; 3]),
            false => world.barrier(),
        };
        assert_error_names_rank(result, rank, "expected barrier, got receive");
        // The notification that ended that receive must not end the next one.
        if world.is_root() {
            world.agreed().send(rank, &create_message(ROOT, 5)).unwrap();
        } else if is_faulty_rank(world) {
            assert_receives(world, ROOT, 5);
        }
    }
}

pub fn invalid_peer_is_an_error(world: &World) {
    for rank in [world.rank(), world.ranks(), usize::MAX] {
        assert!(world.agreed().send(rank, &[0_u8]).unwrap_err().to_string().starts_with("to: "));
        let error = world.agreed().receive(rank, &mut [0_u8]).unwrap_err();
        assert!(error.to_string().starts_with("from: "));
    }
}
