//! Data parallelism: running any layer or network on each rank's part of a batch.

mod pipeline;
mod schedule;

use std::any::{Any, type_name};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use bytemuck::Pod;
use tilework_core::check;
use tilework_core::memory::try_zeroed_vec;

use crate::endpoint::Setting;
use crate::{Isa, Result, World};
use pipeline::Pipeline;
use schedule::{Lengths, Schedule};

/// The result of a layer, or the payload of its panic.
type LayerResult<E> = std::thread::Result<Result<(), E>>;

/// Runs a layer, or a whole network, on each rank's part of a batch.
///
/// The layer is any function from whole input samples to as many output samples. If a sample's
/// result does not depend on the batch that it is in, as with every Tilework layer, it does not
/// depend on the number of ranks either.
///
/// If the layer panics, the other ranks get [`Error::Panicked`](crate::Error::Panicked), and the
/// panic then resumes. Every later call of the world returns that error.
#[derive(Debug)]
pub struct BatchRunner<'w, I = f32, O = f32> {
    world: &'w World,
    sample_lengths: Lengths,
    max_chunk_samples: Option<usize>,
    isa: Isa,
    /// Two chunks each. They only grow, and stay empty on the root.
    input_buffer: Vec<I>,
    output_buffer: Vec<O>,
}

impl<'w, I: Pod, O: Pod> BatchRunner<'w, I, O> {
    /// A runner for samples of `input_len` elements that give results of `output_len` elements.
    pub fn new(world: &'w World, input_len: usize, output_len: usize) -> Self {
        Self {
            world,
            sample_lengths: Lengths { input: input_len, output: output_len },
            max_chunk_samples: None,
            isa: Isa::best(),
            input_buffer: Vec::new(),
            output_buffer: Vec::new(),
        }
    }

    /// Sets the maximum number of samples that a rank receives at a time. By default a rank's
    /// samples are divided into up to 8 chunks on one host, and up to 16 across hosts.
    #[must_use]
    pub fn chunk(self, samples: usize) -> Self {
        Self { max_chunk_samples: Some(samples), ..self }
    }

    /// Declares the instruction set that the layer was built for. The default is [`Isa::best`].
    ///
    /// Results differ between instruction sets, so ranks that declare different ones get an error.
    /// On mixed machines, pass one that all of them have to this and to the layer's builder.
    #[must_use]
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa, ..self }
    }

    /// Changes the sizes of the samples, and keeps the buffers.
    pub fn set_sample_lengths(&mut self, input_len: usize, output_len: usize) {
        self.sample_lengths = Lengths { input: input_len, output: output_len };
    }

    /// Runs `layer` on a batch that starts in the root's `input` and ends in the root's `output`.
    /// The other ranks pass the same `batch` and empty slices, and hold two chunks at a time.
    ///
    /// Transfers overlap with `layer`, which therefore cannot call the world. If `layer` fails on
    /// any rank, all ranks get its error, and `output` may be partly written.
    pub fn run<E: Display>(
        &mut self,
        batch: usize,
        input: &[I],
        output: &mut [O],
        layer: impl FnMut(&[I], &mut [O]) -> Result<(), E>,
    ) -> Result<()> {
        const CALL: &str = "BatchRunner::run";
        let schedule = self.plan_schedule(batch).and_then(|schedule| {
            if self.world.is_root() {
                self.check_lengths(batch, input, output)?;
            }
            self.grow_buffers(&schedule)?;
            Ok(schedule)
        });
        let schedule = self.validate(CALL, ("batch", &batch), schedule)?;
        self.run_pipeline(CALL, &schedule, input, output, layer)
    }

    /// Runs `layer` on samples that are already on the ranks: `input` and `output` are this
    /// rank's `samples` samples, any number of them. No data moves, but errors reach all ranks.
    pub fn run_resident<E: Display>(
        &self,
        samples: usize,
        input: &[I],
        output: &mut [O],
        layer: impl FnOnce(&[I], &mut [O]) -> Result<(), E>,
    ) -> Result<()> {
        const CALL: &str = "BatchRunner::run_resident";
        self.validate(CALL, ("data", &"resident"), self.check_lengths(samples, input, output))?;
        let compute = || if samples == 0 { Ok(()) } else { layer(input, output) };
        self.propagate_result(CALL, catch_unwind(AssertUnwindSafe(compute)))
    }

    /// As [`run`](Self::run), inside a `call` that has already validated the sample lengths,
    /// `batch` and the root's slices. The round after the layer reports a failure to grow the buffers.
    #[cfg(feature = "conv")]
    pub(crate) fn run_validated<E: Display>(
        &mut self,
        call: &str,
        batch: usize,
        input: &[I],
        output: &mut [O],
        layer: impl FnMut(&[I], &mut [O]) -> Result<(), E>,
    ) -> Result<()> {
        let schedule = self.plan_schedule(batch)?;
        if let Err(error) = self.grow_buffers(&schedule) {
            pipeline::discard_transfers::<I, O>(
                &self.world.endpoint,
                &schedule,
                self.sample_lengths,
            )?;
            return self.world.agree(call, &[], Err(error));
        }
        self.run_pipeline(call, &schedule, input, output, layer)
    }

    fn validate<T>(&self, call: &str, batch: Setting<'_>, result: Result<T>) -> Result<T> {
        let settings = [
            batch,
            ("input_len", &self.sample_lengths.input),
            ("output_len", &self.sample_lengths.output),
            ("chunk", &self.max_chunk_samples),
            ("element types", &type_name::<(I, O)>()),
            ("element sizes", &[size_of::<I>(), size_of::<O>()]),
            ("isa", &self.isa),
        ];
        self.world.agree(call, &settings, result)
    }

    fn check_lengths(&self, sample_count: usize, input: &[I], output: &[O]) -> Result<()> {
        let expected = self.sample_lengths.multiply(sample_count)?;
        check::length("input", &[expected.input], input.len())?;
        check::length("output", &[expected.output], output.len())
    }

    fn plan_schedule(&self, batch: usize) -> Result<Schedule> {
        let lengths = self.sample_lengths.multiply(batch)?;
        let batch_bytes = (lengths.input.saturating_mul(size_of::<I>()))
            .saturating_add(lengths.output.saturating_mul(size_of::<O>()));
        let is_single_host = self.world.endpoint.is_single_host();
        Schedule::new(
            self.world.partition(batch),
            batch_bytes,
            self.max_chunk_samples,
            is_single_host,
        )
    }

    /// It cannot fail on the root.
    fn grow_buffers(&mut self, schedule: &Schedule) -> Result<()> {
        if !self.world.is_root() {
            let lengths = self.sample_lengths.multiply(schedule.max_buffered_samples())?;
            grow_buffer(&mut self.input_buffer, lengths.input)?;
            grow_buffer(&mut self.output_buffer, lengths.output)?;
        }
        Ok(())
    }

    fn run_pipeline<E: Display>(
        &mut self,
        call: &str,
        schedule: &Schedule,
        input: &[I],
        output: &mut [O],
        mut layer: impl FnMut(&[I], &mut [O]) -> Result<(), E>,
    ) -> Result<()> {
        // After an error or a panic a rank stops computing, but completes the remaining transfers:
        // MPI cannot cancel a collective.
        let mut result = Ok(Ok(()));
        let pipeline = Pipeline {
            endpoint: &self.world.endpoint,
            schedule,
            sample_lengths: self.sample_lengths,
            compute: &mut |input, output| {
                if let Ok(Ok(())) = result {
                    result = catch_unwind(AssertUnwindSafe(|| layer(input, output)));
                }
            },
        };
        let transfer_result = if self.world.is_root() {
            pipeline.run_root(input, output)
        } else {
            pipeline.run_worker(&mut self.input_buffer, &mut self.output_buffer)
        };
        transfer_result.and(self.propagate_result(call, result))
    }

    /// The validation round after the layer has run.
    fn propagate_result(&self, call: &str, result: LayerResult<impl Display>) -> Result<()> {
        match result {
            Ok(result) => self.world.agree(call, &[], result),
            Err(payload) => {
                self.world.endpoint.report_panic(get_panic_message(&*payload));
                resume_unwind(payload)
            }
        }
    }
}

/// Reallocates `buffer` if it is shorter than `len`. Its contents are not preserved.
fn grow_buffer<T: Pod>(buffer: &mut Vec<T>, len: usize) -> Result<()> {
    if buffer.len() < len {
        *buffer = try_zeroed_vec("batch", len)?;
    }
    Ok(())
}

fn get_panic_message(payload: &(dyn Any + Send)) -> &str {
    let message = payload.downcast_ref::<String>().map(String::as_str);
    message.or_else(|| payload.downcast_ref().copied()).unwrap_or("the payload is not a string")
}
