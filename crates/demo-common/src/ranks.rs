//! The `--ranks` option of the `demo`, `bench` and `run` programs.

use anyhow::{Result, ensure};
use cluster::World;

/// Runs `work` on every rank, with `thread_count` threads each. By default the ranks divide the
/// cores equally.
///
/// With the `mpi` feature this process is one of `rank_count` that `mpirun` started. Otherwise
/// the ranks are threads. Only the root returns an error, so that it is printed once.
pub fn run_on_ranks(
    rank_count: usize,
    thread_count: Option<usize>,
    work: impl Fn(&World) -> Result<()> + Sync,
) -> Result<()> {
    let builder = thread_count.map_or_else(World::builder, |count| World::builder().threads(count));
    let run_checked = |world: &World| {
        let job_size = world.ranks();
        ensure!(job_size == rank_count, "--ranks is {rank_count}, but the job has {job_size}");
        let local_result = work(world);
        let global_result =
            world.check(local_result.as_ref().map(drop).map_err(|error| format!("{error:#}")));
        if world.is_root() { local_result.and(global_result.map_err(Into::into)) } else { Ok(()) }
    };
    if cfg!(feature = "mpi") {
        run_checked(&builder.init()?)
    } else {
        builder.spawn(rank_count, run_checked)?.into_iter().collect()
    }
}
