//! How the ranks of a communicator are placed on hosts and cores.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use mpi::traits::{Communicator, CommunicatorCollectives};

pub(crate) struct Topology {
    /// The number of ranks, this one included, with the same host and CPU affinity mask.
    pub colocated_rank_count: usize,
    pub is_single_host: bool,
}

impl Topology {
    /// Collective over `communicator`.
    pub fn detect(communicator: &impl Communicator) -> Self {
        let host = communicator.split_shared(0);
        let affinity_hash = hash_cpu_affinity();
        let mut affinity_hashes = vec![0; host.size() as usize];
        host.all_gather_into(&affinity_hash, &mut affinity_hashes[..]);
        let colocated_rank_count =
            affinity_hashes.iter().filter(|&&hash| hash == affinity_hash).count();
        Self { colocated_rank_count, is_single_host: host.size() == communicator.size() }
    }
}

/// Without Linux's `/proc`, every process gets the same hash.
fn hash_cpu_affinity() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find(|line| line.starts_with("Cpus_allowed:"));
    BuildHasherDefault::<DefaultHasher>::default().hash_one(mask)
}
