//! Every test of several ranks is a function of a world. `cargo test` runs each on threads, and
//! `cargo xtask test-mpi` runs the same functions on MPI.

mod batch;
mod collectives;
#[cfg(feature = "conv")]
mod convolution;
#[cfg(feature = "mpi")]
mod mpi;
mod partition;
mod point_to_point;
mod start;

use batch::*;
use cluster::World;
use collectives::*;
use point_to_point::*;

#[global_allocator]
static ALLOCATOR: test_support::CountingAllocator = test_support::CountingAllocator;

test_support::rank_tests! {
    broadcast_reaches_every_rank,
    scatter_and_gather_are_inverses,
    allgather_fills_every_copy,
    mismatched_argument_names_its_rank,
    mismatched_call_names_its_rank,
    lowest_failing_rank_is_reported_to_all,
    oversized_collective_arguments_are_errors,
    dropped_world_fails_every_later_call,
    agreed_collectives_check_their_counts,
    every_sample_is_computed_once,
    large_parts_are_divided_into_chunks,
    resident_parts_may_be_uneven,
    invalid_batch_leaves_the_output_unmodified,
    layer_error_reaches_every_rank,
    caught_panic_poisons_every_rank,
    caught_resident_panic_poisons_every_rank,
    layer_cannot_call_the_world_during_transfers,
    different_instruction_sets_are_an_error,
    batch_is_validated_once_before_and_once_after,
    oversized_batches_are_errors,
    ranks_may_all_send_before_they_receive,
    messages_never_match_collectives,
    message_of_another_length_is_an_error,
    receive_from_a_dropped_world_is_an_error,
    receive_from_a_rank_in_a_collective_is_an_error,
    invalid_peer_is_an_error,
}

/// The rank on which the tests inject faults.
fn get_faulty_rank(world: &World) -> usize {
    world.ranks() - 1
}

fn is_faulty_rank(world: &World) -> bool {
    world.rank() == get_faulty_rank(world)
}
