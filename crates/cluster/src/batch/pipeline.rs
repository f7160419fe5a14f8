//! The scatter, compute and gather pipeline. While the ranks compute chunk `i`, the input of chunk
//! `i + 1` is scattered and the output of chunk `i - 1` is gathered.

use std::ops::Range;

use bytemuck::Pod;

use super::schedule::{Lengths, Schedule, Stage};
use crate::endpoint::{Endpoint, Operands};
use crate::{ROOT, Result};

pub(super) struct Pipeline<'a, I, O> {
    pub endpoint: &'a Endpoint,
    pub schedule: &'a Schedule,
    pub sample_lengths: Lengths,
    /// Computes one chunk. It must not unwind.
    pub compute: &'a mut dyn FnMut(&[I], &mut [O]),
}

/// One rank's buffers in one stage.
struct StageBuffers<'a, I, O> {
    scatter_send: &'a [I],
    scatter_receive: &'a mut [I],
    compute_input: &'a [I],
    compute_output: &'a mut [O],
    gather_send: &'a [O],
    gather_receive: &'a mut [O],
}

impl<I: Pod, O: Pod> Pipeline<'_, I, O> {
    /// The root computes its samples in place. They come first in the batch, so the rest of each
    /// buffer is the operand of the transfers.
    pub fn run_root(mut self, input: &[I], output: &mut [O]) -> Result<()> {
        let (schedule, lengths) = (self.schedule, self.sample_lengths);
        let sample_count = schedule.samples.range(ROOT).len();
        let (local_input, remote_input) = input.split_at(sample_count * lengths.input);
        let (local_output, remote_output) = output.split_at_mut(sample_count * lengths.output);
        for stage in schedule.stages() {
            let computed = schedule.get_chunk_samples(ROOT, stage.computed_chunk);
            let buffers = StageBuffers {
                scatter_send: remote_input,
                scatter_receive: &mut [],
                compute_input: &local_input[scale(computed.clone(), lengths.input)],
                compute_output: &mut local_output[scale(computed, lengths.output)],
                gather_send: &[],
                gather_receive: remote_output,
            };
            self.run_stage(&stage, buffers)?;
        }
        Ok(())
    }

    /// The other ranks double-buffer: even chunks use the start of each buffer, odd ones the rest.
    pub fn run_worker(mut self, input_buffer: &mut [I], output_buffer: &mut [O]) -> Result<()> {
        let (schedule, lengths, rank) = (self.schedule, self.sample_lengths, self.endpoint.rank());
        let count_samples = |chunk| schedule.get_chunk_samples(rank, chunk).len();
        let (mut next_input, mut input) =
            input_buffer.split_at_mut(count_samples(Some(0)) * lengths.input);
        let (mut previous_output, mut output) =
            output_buffer.split_at_mut(count_samples(Some(0)) * lengths.output);
        for stage in schedule.stages() {
            let computed_count = count_samples(stage.computed_chunk);
            let buffers = StageBuffers {
                scatter_send: &[],
                scatter_receive: &mut next_input
                    [..count_samples(stage.scattered_chunk) * lengths.input],
                compute_input: &input[..computed_count * lengths.input],
                compute_output: &mut output[..computed_count * lengths.output],
                gather_send: &previous_output
                    [..count_samples(stage.gathered_chunk) * lengths.output],
                gather_receive: &mut [],
            };
            self.run_stage(&stage, buffers)?;
            std::mem::swap(&mut next_input, &mut input);
            std::mem::swap(&mut previous_output, &mut output);
        }
        Ok(())
    }

    fn run_stage(&mut self, stage: &Stage, buffers: StageBuffers<'_, I, O>) -> Result<()> {
        let (schedule, lengths) = (self.schedule, self.sample_lengths);
        let scatter = Operands {
            ranges: &|rank| get_remote_range(schedule, rank, stage.scattered_chunk, lengths.input),
            send: buffers.scatter_send,
            receive: buffers.scatter_receive,
        };
        let gather = Operands {
            ranges: &|rank| get_remote_range(schedule, rank, stage.gathered_chunk, lengths.output),
            send: buffers.gather_send,
            receive: buffers.gather_receive,
        };
        let is_idle = buffers.compute_input.is_empty() && buffers.compute_output.is_empty();
        let compute: &mut dyn FnMut() =
            &mut || (self.compute)(buffers.compute_input, buffers.compute_output);
        self.endpoint.overlap_transfers(scatter, gather, (!is_idle).then_some(compute))
    }
}

/// Matches the other ranks' transfers, on a rank other than the root that has no buffers.
#[cfg(feature = "conv")]
pub(super) fn discard_transfers<I: Pod, O: Pod>(
    endpoint: &Endpoint,
    schedule: &Schedule,
    lengths: Lengths,
) -> Result<()> {
    schedule.stages().try_for_each(|stage| {
        endpoint.discard_scatter::<I>(&|rank| {
            get_remote_range(schedule, rank, stage.scattered_chunk, lengths.input)
        })?;
        endpoint.discard_gather::<O>(&|rank| {
            get_remote_range(schedule, rank, stage.gathered_chunk, lengths.output)
        })
    })
}

/// The elements of `rank`'s `chunk`, counted from the end of the root's samples.
fn get_remote_range(
    schedule: &Schedule,
    rank: usize,
    chunk: Option<usize>,
    sample_len: usize,
) -> Range<usize> {
    let first_remote_sample = schedule.samples.range(ROOT).end;
    let Range { start, end } = schedule.get_chunk_samples(rank, chunk);
    match rank {
        ROOT => 0..0,
        _ => scale(start - first_remote_sample..end - first_remote_sample, sample_len),
    }
}

fn scale(samples: Range<usize>, sample_len: usize) -> Range<usize> {
    samples.start * sample_len..samples.end * sample_len
}
