//! Tests that run on several ranks.

use std::fmt::Display;

/// Defines tests from functions that take a `&cluster::World`. Each function gets a new world,
/// which a rank drops when the function returns.
///
/// Each becomes a test on thread ranks. With the calling crate's `mpi` feature, the ignored test
/// `on_mpi` runs them all on the job that started it, which must have `EXPECTED_RANKS` ranks, or
/// one if that is not set.
#[macro_export]
macro_rules! rank_tests {
    ($($test:ident,)*) => {
        mod on_threads {
            $(#[test]
            fn $test() {
                let rank_counts =
                    if $crate::is_reduced_effort() { &[3][..] } else { &[1, 2, 3, 4, 5, 7] };
                for &rank_count in rank_counts {
                    // One configuration has several threads per rank, whatever the machine.
                    let thread_count = if rank_count == 2 { 3 } else { 1 };
                    let builder = cluster::World::builder().threads(thread_count);
                    builder.spawn(rank_count, super::$test).unwrap();
                }
            })*
        }

        #[cfg(feature = "mpi")]
        #[test]
        #[ignore = "needs an MPI job of its own"]
        fn on_mpi() {
            let initial_world = cluster::World::init().unwrap();
            let expected = std::env::var("EXPECTED_RANKS").unwrap_or("1".into());
            assert_eq!(initial_world.ranks().to_string(), expected);
            let communicator = cluster::mpi::topology::SimpleCommunicator::world();
            $($test(&cluster::World::builder().join(&communicator).unwrap());)*
        }
    };
}

/// Asserts that a collective call failed, with a message that names `rank` and contains `cause`.
#[track_caller]
pub fn assert_error_names_rank<T>(result: Result<T, impl Display>, rank: usize, cause: &str) {
    let message = result.err().expect("the call should fail").to_string();
    assert!(message.starts_with(&format!("rank {rank} ")) && message.contains(cause), "{message}");
}
