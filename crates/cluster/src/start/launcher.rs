//! Detecting a launcher that does not belong to the MPI library.
//!
//! Each of its processes then initializes as a singleton, and would run the whole job as the root.

use std::env;

use crate::{Error, Result};

/// The variables in which launchers give the number of processes: Open MPI, MPICH and Intel MPI,
/// MVAPICH, and Slurm. Slurm is last, because `mpirun` inherits its variable from the job step in
/// which its daemons run.
const PROCESS_COUNT_VARIABLES: [&str; 4] =
    ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

/// Fails if several processes were launched, but the world has only one rank.
pub(super) fn check_launcher(rank_count: usize) -> Result<()> {
    let read_count = |name| Some((name, env::var(name).ok()?.parse::<usize>().ok()?));
    match PROCESS_COUNT_VARIABLES.into_iter().find_map(read_count) {
        Some((name, process_count @ 2..)) if rank_count == 1 => Err(Error::start(format!(
            "{process_count} processes were launched ({name}) but cannot reach each other; build \
             with the `mpi` feature, against the MPI library that the launcher belongs to"
        ))),
        _ => Ok(()),
    }
}
