//! The three ways to create a world, and the size of each rank's thread pool.

#[cfg(feature = "mpi")]
mod finalize_hook;
mod launcher;

use std::{env, panic, thread};

#[cfg(feature = "mpi")]
use mpi::{Threading, environment, traits::Communicator};
use rayon::ThreadPoolBuilder;

use crate::endpoint::Endpoint;
use crate::transport::count_cores;
#[cfg(feature = "mpi")]
use crate::transport::mpi::{MpiTransport, Topology};
use crate::transport::threads::ThreadTransport;
use crate::{Error, Result, World};

const MAX_THREAD_RANK_COUNT: usize = 256;
const MAX_THREAD_COUNT: usize = 1024;

impl World {
    /// Starts a world with settings other than the defaults.
    pub fn builder() -> WorldBuilder {
        WorldBuilder::default()
    }

    /// [`WorldBuilder::init`] with the default settings.
    pub fn init() -> Result<Self> {
        Self::builder().init()
    }

    /// [`WorldBuilder::spawn`] with the default settings.
    pub fn spawn<R: Send>(ranks: usize, job: impl Fn(&Self) -> R + Sync) -> Result<Vec<R>> {
        Self::builder().spawn(ranks, job)
    }
}

/// Settings for a [`World`], and the ways to start it.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct WorldBuilder {
    thread_count: Option<usize>,
}

impl WorldBuilder {
    /// Sets the number of threads per rank, from 1 to 1024.
    ///
    /// The default is `RAYON_NUM_THREADS` if that is set, and otherwise the number of cores that
    /// the rank may run on, divided by the number of ranks that run on the same cores.
    pub fn threads(self, threads: usize) -> Self {
        Self { thread_count: Some(threads) }
    }

    /// Makes this process one rank of the job that `mpirun` or `srun` started.
    ///
    /// With the `mpi` feature this initializes MPI, which a process can do once, and dropping the
    /// world finalizes it. Without a launcher, or without the feature, the world has one rank.
    ///
    /// The calling thread joins the rank's rayon pool permanently. If it is already in a pool, the
    /// rank uses that one.
    pub fn init(self) -> Result<World> {
        cfg_select! {
            feature = "mpi" => {
                let (universe, _) = mpi::initialize_with_threading(Threading::Multiple)
                    .ok_or_else(|| Error::start("MPI is already initialized; use `join` instead"))?;
                launcher::check_launcher(universe.world().size() as usize)?;
                self.start_mpi(&universe.world(), Some(universe))
            }
            _ => {
                launcher::check_launcher(1)?;
                self.enter_pool(1)?;
                Ok(World::new(Endpoint::new(0, 1, ThreadTransport::connect(1)?.remove(0))))
            }
        }
    }

    /// Creates a world of the processes of a communicator that the caller already has.
    ///
    /// All of them call this, from a thread that may call MPI. MPI must have been initialized with
    /// at least `Threading::Funneled`, and transfers overlap with compute only with
    /// `Threading::Multiple`. The world uses duplicates of the communicator. If MPI is finalized
    /// first, the rank leaves the world, and its later calls return [`Error::MpiFinalized`].
    /// Threads are as for [`init`](Self::init).
    #[cfg(feature = "mpi")]
    pub fn join(self, communicator: &impl Communicator) -> Result<World> {
        if !environment::is_initialized() || environment::is_finalized() {
            return Err(Error::start("MPI is not initialized, or is already finalized"));
        }
        if communicator.test_inter() {
            let (expected, actual) = ("an intra-communicator", "an inter-communicator");
            return Err(Error::invalid("communicator", expected, actual));
        }
        let world = self.start_mpi(communicator, None)?;
        finalize_hook::leave_on_finalize(&world.endpoint);
        Ok(world)
    }

    /// Runs `job` on `ranks` ranks, 1 to 256, that are threads of this process, and returns what
    /// each rank returned. A panic on one rank ends the others' calls, and then resumes here.
    pub fn spawn<R: Send>(self, ranks: usize, job: impl Fn(&World) -> R + Sync) -> Result<Vec<R>> {
        if !(1..=MAX_THREAD_RANK_COUNT).contains(&ranks) {
            return Err(Error::invalid("ranks", format!("1 to {MAX_THREAD_RANK_COUNT}"), ranks));
        }
        let job = &job;
        thread::scope(|scope| {
            let start_rank = |(rank, transport)| {
                let pool = self.configure_pool(ranks)?.build().map_err(Error::start)?;
                let run_job = move || job(&World::new(Endpoint::new(rank, ranks, transport)));
                let builder = thread::Builder::new();
                builder.spawn_scoped(scope, move || pool.install(run_job)).map_err(Error::start)
            };
            let transports = ThreadTransport::connect(ranks)?.into_iter().enumerate();
            let handles = transports.map(start_rank).collect::<Result<Vec<_>>>()?;
            let results = handles.into_iter().map(|handle| handle.join());
            Ok(results.map(|result| result.unwrap_or_else(|p| panic::resume_unwind(p))).collect())
        })
    }

    #[cfg(feature = "mpi")]
    fn start_mpi(
        self,
        communicator: &impl Communicator,
        universe: Option<environment::Universe>,
    ) -> Result<World> {
        let (rank, rank_count) = (communicator.rank() as usize, communicator.size() as usize);
        let topology = Topology::detect(communicator);
        let pool_result = match environment::threading_support() {
            Threading::Single => Err(Error::start(
                "MPI was initialized with `Threading::Single`, but a rank has several threads; \
                 initialize it with `Threading::Funneled` or higher",
            )),
            _ => self.enter_pool(topology.colocated_rank_count),
        };
        let thread_count = pool_result.clone().unwrap_or(1);
        let transport = MpiTransport::new(communicator, &topology, thread_count, universe);
        let world = World::new(Endpoint::new(rank, rank_count, transport));
        world.agree("start", &[("cluster version", &env!("CARGO_PKG_VERSION"))], pool_result)?;
        Ok(world)
    }

    /// Makes the calling thread a member of a pool, so that it can alternate between MPI calls and
    /// parallel work without waking another thread. Returns the pool's size.
    fn enter_pool(self, colocated_rank_count: usize) -> Result<usize> {
        if rayon::current_thread_index().is_none() {
            let builder = self.configure_pool(colocated_rank_count)?.use_current_thread();
            // A thread cannot leave a pool, so the pool must live as long as the process.
            std::mem::forget(builder.build().map_err(Error::start)?);
        }
        let pool_size = rayon::current_num_threads();
        match self.thread_count {
            Some(thread_count) if thread_count != pool_size => {
                let expected = format!("{pool_size}, the size of the calling thread's pool");
                Err(Error::invalid("threads", expected, thread_count))
            }
            _ => Ok(pool_size),
        }
    }

    fn configure_pool(self, colocated_rank_count: usize) -> Result<ThreadPoolBuilder> {
        let builder = ThreadPoolBuilder::new();
        match self.thread_count {
            Some(count @ 1..=MAX_THREAD_COUNT) => Ok(builder.num_threads(count)),
            Some(count) => {
                Err(Error::invalid("threads", format!("1 to {MAX_THREAD_COUNT}"), count))
            }
            None if env::var_os("RAYON_NUM_THREADS").is_some() => Ok(builder),
            None => Ok(builder.num_threads((count_cores() / colocated_rank_count).max(1))),
        }
    }
}
