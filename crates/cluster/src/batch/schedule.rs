//! Which samples each rank handles in each stage of the pipeline.

use std::ops::Range;

use tilework_core::check;
use tilework_core::parallel::RangePartitioner;

use crate::{Error, Partition, ROOT, Result};

/// Bounds on the default division of a rank's samples into chunks.
struct ChunkLimits {
    /// Transferring a chunk must take much longer than a stage's latency, and than the layer takes
    /// to read its weights once more.
    min_chunk_bytes: usize,
    /// Only the first chunk's input and the last chunk's output are not overlapped with compute,
    /// so n chunks leave 1/n of the transfer time exposed.
    max_chunk_count: usize,
}

const SHARED_MEMORY_LIMITS: ChunkLimits =
    ChunkLimits { min_chunk_bytes: 8 << 20, max_chunk_count: 8 };
const NETWORK_LIMITS: ChunkLimits = ChunkLimits { min_chunk_bytes: 256 << 10, max_chunk_count: 16 };

/// A number of input elements and a number of output elements.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lengths {
    pub input: usize,
    pub output: usize,
}

impl Lengths {
    /// The lengths of `sample_count` samples of this size.
    pub fn multiply(self, sample_count: usize) -> Result<Self> {
        Ok(Self {
            input: check::size("input", &[sample_count, self.input])?,
            output: check::size("output", &[sample_count, self.output])?,
        })
    }
}

/// Every rank's samples are divided into the same number of chunks.
pub(super) struct Schedule {
    pub samples: Partition,
    chunk_count: usize,
}

/// The chunk at each step of the pipeline. `None` while the pipeline fills and drains.
pub(super) struct Stage {
    pub scattered_chunk: Option<usize>,
    pub computed_chunk: Option<usize>,
    pub gathered_chunk: Option<usize>,
}

impl Schedule {
    /// `batch_bytes` is the size of all inputs and outputs together.
    pub fn new(
        samples: Partition,
        batch_bytes: usize,
        max_chunk_samples: Option<usize>,
        is_single_host: bool,
    ) -> Result<Self> {
        let max_rank_samples = samples.range(ROOT).len();
        let limits = if is_single_host { SHARED_MEMORY_LIMITS } else { NETWORK_LIMITS };
        let chunk_count = match max_chunk_samples {
            Some(0) => return Err(Error::invalid("chunk", "at least 1", 0)),
            _ if batch_bytes == 0 || samples.parts() == 1 => 1,
            Some(max_chunk_samples) => max_rank_samples.div_ceil(max_chunk_samples),
            None => (batch_bytes / samples.parts() / limits.min_chunk_bytes)
                .clamp(1, limits.max_chunk_count.min(max_rank_samples)),
        };
        Ok(Self { samples, chunk_count })
    }

    /// The indices in the batch of one chunk of `rank`'s samples.
    pub fn get_chunk_samples(&self, rank: usize, chunk: Option<usize>) -> Range<usize> {
        let partitioner = RangePartitioner::new(self.samples.range(rank), 1);
        // The part after the last is empty.
        partitioner.part(self.chunk_count, chunk.unwrap_or(self.chunk_count))
    }

    /// The most samples that a rank other than the root holds: its first two chunks.
    pub fn max_buffered_samples(&self) -> usize {
        (0..2).map(|chunk| self.get_chunk_samples(ROOT + 1, Some(chunk)).len()).sum()
    }

    pub fn stages(&self) -> impl Iterator<Item = Stage> {
        (0..self.chunk_count.saturating_add(2)).map(|stage| {
            let get_chunk = |delay| stage.checked_sub(delay).filter(|&c| c < self.chunk_count);
            Stage {
                scattered_chunk: get_chunk(0),
                computed_chunk: get_chunk(1),
                gathered_chunk: get_chunk(2),
            }
        })
    }
}
