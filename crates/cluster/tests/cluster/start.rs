//! Starting and ending a world without an MPI launcher.

use std::assert_matches;
use std::process::Command;

use cluster::{Error, World};

#[test]
fn thread_ranks_divide_the_cores() {
    let core_count = std::thread::available_parallelism().unwrap().get();
    if std::env::var_os("RAYON_NUM_THREADS").is_none() {
        for rank_count in [1, 2, 5] {
            let thread_counts = World::spawn(rank_count, World::threads).unwrap();
            assert_eq!(thread_counts, vec![(core_count / rank_count).max(1); rank_count]);
        }
    }
    assert_eq!(World::builder().threads(3).spawn(2, World::threads), Ok(vec![3, 3]));
}

#[test]
fn out_of_range_counts_are_errors() {
    for count in [0, usize::MAX] {
        let result = World::spawn(count, |_| ());
        assert_matches!(result, Err(Error::Invalid { argument: "ranks", .. }));
        let result = World::builder().threads(count).spawn(2, |_| ());
        assert_matches!(result, Err(Error::Invalid { argument: "threads", .. }));
    }
}

#[test]
#[should_panic(expected = "injected on rank 2")]
fn panic_on_a_thread_rank_ends_the_job() {
    let _ = World::spawn(4, |world| {
        assert!(world.rank() != 2, "injected on rank 2");
        world.barrier()
    });
}

#[test]
#[ignore = "a subprocess of `foreign_launcher_is_an_error`"]
fn print_init_result() {
    let result = World::init().and_then(|world| world.broadcast_to_vec(&[world.ranks()]));
    println!("init: {:?}", result.map_err(|error| error.to_string()));
}

#[test]
fn foreign_launcher_is_an_error() {
    // An emulator may be unable to start a process of its guest architecture.
    if test_support::is_reduced_effort() {
        return;
    }
    let run_init = |variables: &[(&str, &str)]| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--ignored", "--nocapture", "--exact", "start::print_init_result"]);
        String::from_utf8(command.envs(variables.iter().copied()).output().unwrap().stdout).unwrap()
    };
    // An MPI library may itself reject the other variables when they come without a launcher.
    let names: &[_] = match cfg!(feature = "mpi") {
        true => &["SLURM_STEP_NUM_TASKS"],
        false => &["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"],
    };
    for name in names {
        let output = run_init(&[(name, "4")]);
        assert!(output.contains(&format!("4 processes were launched ({name})")), "{output}");
    }
    // `sbatch` sets the second variable for its script, which is one process.
    for variables in [&[][..], &[("SLURM_STEP_NUM_TASKS", "1"), ("SLURM_NTASKS", "4")]] {
        assert!(run_init(variables).contains("init: Ok([1])"));
    }
}
