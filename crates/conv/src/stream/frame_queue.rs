//! A first-in, first-out queue of frames that are contiguous in memory.

use im2col::{Dims, Images, Layout, RawImages};
use tilework_core::memory::Buffer;
use tilework_core::{Result, check};
use tilework_simd::Backend;

/// The queued frames of each sample, as `[batch, capacity, channels]`.
#[derive(Clone, Debug)]
pub(super) struct FrameQueue {
    buffer: Buffer,
    batch: usize,
    channel_count: usize,
    /// The number of frames that each sample has space for.
    capacity: usize,
    /// The slot of the oldest frame.
    start: usize,
    len: usize,
}

impl FrameQueue {
    pub fn new(batch: usize, channel_count: usize) -> Self {
        Self { buffer: Buffer::default(), batch, channel_count, capacity: 0, start: 0, len: 0 }
    }

    pub fn batch(&self) -> usize {
        self.batch
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Grows the capacity to at least `capacity` frames.
    #[inline]
    pub fn reserve(&mut self, capacity: usize) -> Result<()> {
        if capacity <= self.capacity { Ok(()) } else { self.grow(capacity) }
    }

    #[cold]
    fn grow(&mut self, capacity: usize) -> Result<()> {
        let sample_len = check::size("stream", &[capacity, self.channel_count])?;
        let mut buffer =
            Buffer::zeroed("stream", check::size("stream", &[self.batch, sample_len])?)?;
        for (sample, frames) in buffer.chunks_exact_mut(sample_len).enumerate() {
            let queued = &self.buffer[(sample * self.capacity + self.start) * self.channel_count..];
            frames[..self.len * self.channel_count]
                .copy_from_slice(&queued[..self.len * self.channel_count]);
        }
        (self.buffer, self.capacity, self.start) = (buffer, capacity, 0);
        Ok(())
    }

    /// Copies `chunk` behind the queued frames, and returns both as one NHWC tensor, which is readable
    /// until the queue is next modified. The chunk is not queued until [`Self::commit`].
    ///
    /// # Panics
    /// If the chunk's batch size or channel count is not the queue's, or the capacity is too small.
    #[inline]
    pub fn stage(&mut self, backend: Backend, chunk: Images<'_>) -> RawImages {
        let frames = chunk.as_slice().filter(|_| chunk.layout() == Layout::Nhwc && self.batch == 1);
        let (chunk, channel_count) = (chunk.raw(), self.channel_count);
        let shape = Dims {
            batch: self.batch,
            channels: channel_count,
            width: chunk.shape.width,
            ..Dims::splat(1)
        };
        assert!(chunk.shape == shape && self.len + shape.width <= self.capacity);
        if self.start + self.len + shape.width > self.capacity {
            let queued = self.start * channel_count..(self.start + self.len) * channel_count;
            let samples = self.buffer.chunks_exact_mut(self.capacity * channel_count);
            samples.for_each(|frames| frames.copy_within(queued.clone(), 0));
            self.start = 0;
        }
        // For one frame, a strided copy takes longer to set up than to run.
        if let Some(frames) = frames {
            self.buffer[(self.start + self.len) * channel_count..][..frames.len()]
                .copy_from_slice(frames);
        }
        let slots = RawImages::contiguous(
            self.buffer.as_mut_ptr(),
            Dims { width: self.capacity, ..shape },
            Layout::Nhwc,
        );
        let select = |first: usize, width: usize| {
            slots.block(Dims { width: first, ..Dims::default() }, Dims { width, ..shape })
        };
        if frames.is_none() {
            // SAFETY: the slots are within the capacity, and the queue, which owns them, is borrowed exclusively.
            unsafe { select(self.start + self.len, shape.width).copy_from(backend, chunk) };
        }
        select(self.start, self.len + shape.width)
    }

    /// Queues the `staged_count` frames of the last [`Self::stage`], and drops all but the newest
    /// `retained_count` frames.
    #[inline]
    pub fn commit(&mut self, staged_count: usize, retained_count: usize) {
        let len = self.len + staged_count;
        self.len = retained_count.min(len);
        self.start += len - self.len;
    }
}
