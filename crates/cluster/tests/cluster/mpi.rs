//! A process can initialize MPI only once, so `cargo xtask test-mpi` starts each of these tests as
//! a job of its own.

use std::assert_matches;
use std::path::Path;
use std::time::{Duration, Instant};

use cluster::mpi::topology::Color;
use cluster::mpi::traits::Communicator;
use cluster::mpi::{Threading, initialize_with_threading};
use cluster::{BatchRunner, Error, World};
use test_support::assert_error_names_rank;

use crate::{get_faulty_rank, is_faulty_rank};

#[test]
#[ignore = "needs an MPI job of its own"]
fn join_uses_the_given_communicator() {
    let (universe, _) = initialize_with_threading(Threading::Funneled).unwrap();
    let all_ranks = universe.world();
    let color = all_ranks.rank() % 2;
    let subset = all_ranks.split_by_color(Color::with_value(color)).unwrap();
    let world = World::builder().threads(2).join(&subset).unwrap();
    assert_eq!((world.rank(), world.ranks()), (subset.rank() as usize, subset.size() as usize));
    assert_eq!(world.threads(), 2);
    assert_eq!(world.broadcast_to_vec(&[all_ranks.rank()]), Ok(vec![color]));
    crate::large_parts_are_divided_into_chunks(&world);
    drop(world);
    assert_matches!(World::init(), Err(Error::Start { .. }));
    assert_eq!(World::builder().join(&all_ranks).unwrap().barrier(), Ok(()));
}

#[test]
#[ignore = "needs an MPI job of its own"]
fn join_rejects_single_threaded_mpi() {
    let (universe, threading) = initialize_with_threading(Threading::Single).unwrap();
    assert_eq!(threading, Threading::Single);
    assert_error_names_rank(World::builder().join(&universe.world()), 0, "`Threading::Single`");
    assert_eq!(rayon::current_thread_index(), None, "no pool should have been started");
}

#[test]
#[ignore = "needs an MPI job of its own"]
fn finalizing_mpi_leaves_the_world() {
    let (universe, _) = initialize_with_threading(Threading::Funneled).unwrap();
    let world = World::builder().join(&universe.world()).unwrap();
    if !is_faulty_rank(&world) {
        assert_eq!(world.barrier(), Err(Error::Left { rank: get_faulty_rank(&world) }));
    }
    drop(universe);
    assert_eq!(world.barrier(), Err(Error::MpiFinalized));
    let peer = (world.rank() + 1) % world.ranks();
    assert_eq!(world.agreed().receive(peer, &mut [0_u8]), Err(Error::MpiFinalized));
}

/// The end of the last part is beyond `i32::MAX` bytes.
#[test]
#[ignore = "needs an MPI job of its own"]
fn collectives_exceed_2_gib() {
    let world = World::init().unwrap();
    let len = (1 << 28) + 1000;
    // Only the marked elements are written, so pages that are only sent cost no memory.
    let marked_indices = || (0..len).rev().step_by(1_000_003);
    let assert_and_clear_marks = |data: &mut [u64]| {
        assert!(marked_indices().all(|index| std::mem::take(&mut data[index]) == index as u64));
    };
    let mut whole = vec![0_u64; len];
    if world.is_root() {
        marked_indices().for_each(|index| whole[index] = index as u64);
    }
    world.broadcast(&mut whole).unwrap();

    let parts = world.partition(len);
    let range = parts.range(world.rank());
    let mut part = vec![0; range.len()];
    world.scatter(parts, &whole, &mut part).unwrap();
    assert_and_clear_marks(&mut whole);
    world.gather(parts, &part, &mut whole).unwrap();
    if world.is_root() {
        assert_and_clear_marks(&mut whole);
    }
    for index in marked_indices().filter(|index| range.contains(index)) {
        whole[index] = part[index - range.start];
    }
    drop(part);
    world.allgather(parts, &mut whole).unwrap();
    assert_and_clear_marks(&mut whole);
}

/// The root stays in its first chunk until rank 1 has started its second. Over TCP, that chunk's
/// input arrives only if the root's MPI makes progress meanwhile.
#[test]
#[ignore = "needs an MPI job of its own"]
fn transfers_progress_during_compute() {
    const SAMPLE_LEN: usize = 16 << 20;
    const TIMEOUT: Duration = Duration::from_secs(30);
    let world = World::init().unwrap();
    let root_process_id = world.broadcast_to_vec(&[std::process::id()]).unwrap()[0];
    let marker = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("chunk-{root_process_id}"));
    let batch = 2 * world.ranks();
    let local_batch = if world.is_root() { batch } else { 0 };
    let (input, mut output) = (vec![0_u8; local_batch * SAMPLE_LEN], vec![0_u8; local_batch]);

    let mut chunk_indices = 0..;
    let layer = |_: &[u8], _: &mut [u8]| match (world.rank(), chunk_indices.next()) {
        (0, Some(0)) => {
            let start = Instant::now();
            while !marker.exists() && start.elapsed() < TIMEOUT {
                std::thread::sleep(Duration::from_millis(1));
            }
            std::fs::remove_file(&marker)
        }
        (1, Some(1)) => std::fs::write(&marker, ""),
        _ => Ok(()),
    };
    BatchRunner::new(&world, SAMPLE_LEN, 1)
        .chunk(1)
        .run(batch, &input, &mut output, layer)
        .unwrap();
}

/// Calls `terminate` in the faulty rank's layer, while the other ranks wait for its results.
fn terminate_in_layer(terminate: impl Fn()) {
    let world = World::init().unwrap();
    let (input, mut output) = ([0_u8; 64], [0_u8; 64]);
    let result = BatchRunner::new(&world, 1, 1).chunk(1).run(64, &input, &mut output, |_, _| {
        if is_faulty_rank(&world) {
            println!("terminating one rank");
            terminate();
        }
        Ok::<_, String>(())
    });
    if result.is_ok() {
        println!("the call succeeded");
    }
}

#[test]
#[ignore = "aborts its MPI job"]
fn panic_in_a_layer_aborts() {
    terminate_in_layer(|| panic!("injected panic"));
}

#[test]
#[ignore = "aborts its MPI job"]
fn killed_rank_aborts() {
    let process_id = std::process::id().to_string();
    terminate_in_layer(|| {
        std::process::Command::new("kill").args(["-KILL", &process_id]).status().unwrap();
    });
}

#[test]
#[ignore = "aborts its MPI job"]
fn panic_between_calls_aborts() {
    let world = World::init().unwrap();
    if is_faulty_rank(&world) {
        println!("terminating one rank");
        panic!("injected panic");
    }
    if world.barrier().is_ok() {
        println!("the call succeeded");
    }
}
