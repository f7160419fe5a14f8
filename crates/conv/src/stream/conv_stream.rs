//! The state of a streaming layer.

use super::frame_queue::FrameQueue;
use super::steady::SteadyStep;
use super::timeline::{Step, Timeline};
use crate::algorithms::{Candidate, ConvProblem};
use crate::driver::Operands;
use crate::kind::{Dim1, Direction};
use crate::layer::{Conv, ConvCore};
use im2col::{Axis, BatchShape, Destination, Images, ImagesBuf, Layout, PaddingMode, Shape};
use std::sync::Arc;
use tilework_core::{CpuProfile, Error, Residual, Result};

/// A new stream has space for chunks of this many frames.
const INITIAL_CHUNK_CAPACITY: usize = 32;

/// A [`Conv1d`](crate::Conv1d) or [`ConvTranspose1d`](crate::ConvTranspose1d) that receives its input
/// one chunk at a time. [`Conv::stream`] creates it.
///
/// Each call returns the outputs that later frames cannot change, and [`finish`](Self::finish) returns
/// the rest. Together they are the layer's output for the whole sequence, and are bitwise identical
/// for any chunking. A stream never uses Winograd's algorithm. If a call fails, the stream is unchanged.
///
/// ```
/// use conv::{Conv1d, Images};
///
/// let causal = Conv1d::builder(&[1.0, 10.0], [1, 1, 2]).padding([1, 0]).build()?;
/// let mut stream = causal.stream(1)?;
/// assert_eq!(stream.forward(Images::nlc(&[1.0, 2.0], [1, 2, 1])?)?.as_slice(), [10.0, 21.0]);
/// assert_eq!(stream.forward(Images::nlc(&[3.0], [1, 1, 1])?)?.as_slice(), [32.0]);
/// # Ok::<(), conv::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ConvStream {
    core: Arc<ConvCore>,
    candidate: Candidate,
    timeline: Timeline,
    /// The last received frames, which include all that later outputs read.
    history: FrameQueue,
    steady_step: Option<SteadyStep>,
    frame_count: i64,
    output_count: i64,
    /// The layout of the last chunk.
    layout: Layout,
}

impl<D: Direction> Conv<Dim1, D> {
    /// Starts streaming `batch` sequences through this layer.
    ///
    /// It is an error if the padding is not zeros, if it is [`Same`](crate::Padding::Same) on a forward
    /// layer with a stride above 1, or if Winograd's algorithm is forced.
    pub fn stream(&self, batch: usize) -> Result<ConvStream> {
        let descriptor = &self.core.descriptor;
        let timeline = Timeline::new(&descriptor.window.axes[2])?;
        if descriptor.padding_mode != PaddingMode::Zeros && timeline.has_padding() {
            let reason =
                format_args!("a stream supports only zeros, got {:?}", descriptor.padding_mode);
            return Err(Error::unsupported("padding_mode", reason));
        }
        let candidate = self.core.algorithms.find_untiled().ok_or_else(|| {
            Error::conflict(
                "algorithm",
                "a stream cannot use Winograd, whose rounding depends on the chunks",
            )
        })?;
        let mut stream = ConvStream {
            core: Arc::clone(&self.core),
            candidate,
            timeline,
            history: FrameQueue::new(batch, descriptor.input_channels()),
            steady_step: None,
            frame_count: 0,
            output_count: 0,
            layout: Layout::Nhwc,
        };
        stream.reserve(INITIAL_CHUNK_CAPACITY)?;
        // Several sequences share their weights' loads already.
        if batch == 1
            && let Some(kernel) = self.core.algorithms.find_frame_kernel(candidate)
        {
            let step = timeline.describe_steady_step();
            stream.steady_step =
                SteadyStep::plan(kernel, &describe_problem(&self.core, step), step)?;
        }
        Ok(stream)
    }
}

#[inline]
fn describe_problem(core: &ConvCore, step: Step) -> ConvProblem<'_> {
    let axis = core.descriptor.window.axes[2].over_part(
        step.frame_count,
        step.output_count,
        step.pad_before,
    );
    ConvProblem { is_stream: true, ..core.describe_problem([Axis::UNIT, Axis::UNIT, axis], false) }
}

impl ConvStream {
    /// Makes space for chunks of `chunk_len` frames. Otherwise, a chunk that is longer than any before
    /// it may allocate.
    #[inline]
    pub fn reserve(&mut self, chunk_len: usize) -> Result<()> {
        // With space for twice the history, moving it to the front costs O(1) for each frame.
        self.history
            .reserve(self.timeline.max_history_len().saturating_mul(2).saturating_add(chunk_len))
    }

    /// Discards the received frames, and starts new sequences.
    pub fn reset(&mut self) {
        self.history.commit(0, 0);
        self.steady_step.iter_mut().for_each(SteadyStep::clear_lookahead);
        (self.frame_count, self.output_count) = (0, 0);
    }

    /// The shape of the output for a next chunk of `chunk_len` frames. Its length may be 0.
    pub fn output_shape(&self, chunk_len: usize) -> Result<Shape> {
        let frame_count =
            i64::try_from(chunk_len).ok().and_then(|len| len.checked_add(self.frame_count));
        let Some(frame_count) =
            frame_count.filter(|&count| count <= self.timeline.max_frame_count())
        else {
            let expected = format_args!(
                "at most {} more frames",
                self.timeline.max_frame_count() - self.frame_count
            );
            return Err(Error::invalid("length", expected, chunk_len));
        };
        Ok(self.shape_of_outputs_until(self.timeline.count_final_outputs(frame_count)))
    }

    /// The shape of the output of [`finish`](Self::finish). Its length may be 0.
    pub fn finish_shape(&self) -> Shape {
        self.shape_of_outputs_until(self.timeline.count_outputs(self.frame_count))
    }

    fn shape_of_outputs_until(&self, end: i64) -> Shape {
        let width = usize::try_from(end - self.output_count).unwrap_or(usize::MAX);
        Shape {
            batch: self.history.batch(),
            height: 1,
            width,
            channels: self.core.descriptor.output_channels(),
        }
    }

    /// Receives a chunk, and allocates the new outputs in its layout.
    pub fn forward<'x>(&mut self, chunk: impl Into<Images<'x>>) -> Result<ImagesBuf> {
        let chunk = chunk.into();
        let mut output = ImagesBuf::zeros(self.validate_chunk(chunk)?, chunk.layout())?;
        self.forward_into(chunk, &mut output).map(|()| output)
    }

    /// Receives a chunk, and writes the new outputs to `out`, which must have the
    /// [output shape](Self::output_shape), or be [`buffer.resize_to_fit()`](ImagesBuf::resize_to_fit).
    pub fn forward_into<'x, 'y>(
        &mut self,
        chunk: impl Into<Images<'x>>,
        out: impl Destination<'y>,
    ) -> Result<()> {
        self.receive(chunk.into(), None, out)
    }

    /// As [`forward_into`](Self::forward_into), and adds a residual to the new outputs.
    pub fn forward_residual_into<'x, 'y>(
        &mut self,
        chunk: impl Into<Images<'x>>,
        residual: Residual<Images<'_>>,
        out: impl Destination<'y>,
    ) -> Result<()> {
        self.receive(chunk.into(), Some(residual), out)
    }

    /// Ends the sequences, allocates their remaining outputs in the layout of the last chunk, and
    /// [resets](Self::reset) the stream.
    pub fn finish(&mut self) -> Result<ImagesBuf> {
        let mut output = ImagesBuf::zeros(self.finish_shape(), self.layout)?;
        self.finish_into(&mut output).map(|()| output)
    }

    /// As [`finish`](Self::finish), into `out`, which must have the [shape](Self::finish_shape).
    pub fn finish_into<'y>(&mut self, out: impl Destination<'y>) -> Result<()> {
        let (shape, descriptor) = (self.finish_shape(), &self.core.descriptor);
        let no_frames = Images::new(
            &[],
            Shape { width: 0, channels: descriptor.input_channels(), ..shape },
            self.layout,
        )?;
        let operands = Operands::validate(no_frames, None, &descriptor.activation, out, shape)?;
        self.advance(no_frames, &operands)?;
        self.reset();
        Ok(())
    }

    /// Returns the shape of the chunk's output.
    #[inline]
    fn validate_chunk(&self, chunk: Images<'_>) -> Result<Shape> {
        let (shape, batch) = (chunk.shape(), self.history.batch());
        self.core.check_input_channels(shape.to_dims(), Some(chunk.layout()))?;
        if (shape.batch, shape.height) != (batch, 1) {
            return Err(Error::shape(
                "chunk",
                format_args!("{batch} sequences, which have height 1"),
                shape,
            ));
        }
        self.output_shape(shape.width)
    }

    #[inline]
    fn receive<'y>(
        &mut self,
        chunk: Images<'_>,
        residual: Option<Residual<Images<'_>>>,
        out: impl Destination<'y>,
    ) -> Result<()> {
        let shape = self.validate_chunk(chunk)?;
        self.reserve(chunk.shape().width)?;
        let operands =
            Operands::validate(chunk, residual, &self.core.descriptor.activation, out, shape)?;
        self.advance(chunk, &operands)
    }

    /// Computes the next outputs into `operands`, from the history followed by `chunk`.
    ///
    /// # Panics
    /// If the chunk has not been validated and reserved for, or the output's batch size or channel
    /// count is not the stream's.
    fn advance(&mut self, chunk: Images<'_>, operands: &Operands<'_>) -> Result<()> {
        let (descriptor, output_shape, chunk_len) =
            (&self.core.descriptor, operands.output().shape, chunk.shape().width);
        assert!(
            output_shape
                == self
                    .shape_of_outputs_until(self.output_count + output_shape.width as i64)
                    .to_dims()
        );
        let first_frame = self.frame_count - self.history.len() as i64;
        // Every chunk is read from the queue, so that its layout cannot change the summation order.
        let frames = self.history.stage(descriptor.backend, chunk);
        if output_shape.batch > 0 && output_shape.width > 0 {
            let step = Step {
                frame_count: frames.shape.width,
                output_count: output_shape.width,
                pad_before: self.timeline.shift_padding(first_frame, self.output_count),
            };
            let (algorithms, profile) = (&self.core.algorithms, CpuProfile::current());
            // SAFETY: the frames are readable until `commit`, and have the stream's batch size and the
            // layer's input channels. The step has their length and the output's, whose other
            // dimensions were asserted. The candidate accepts any problem of this layer.
            unsafe {
                if let Some(steady_step) = &mut self.steady_step
                    && steady_step.accepts(profile, step, operands)
                    && let Some(kernel) = algorithms.find_frame_kernel(self.candidate)
                {
                    steady_step.run(kernel, profile, descriptor, frames.start, operands);
                } else {
                    self.steady_step.iter_mut().for_each(SteadyStep::clear_lookahead);
                    let problem = describe_problem(&self.core, step);
                    algorithms.run_candidate(
                        self.candidate,
                        &problem,
                        operands.with_input(frames),
                    )?;
                }
            }
        }
        self.frame_count += chunk_len as i64;
        self.output_count += output_shape.width as i64;
        let needed_count = self.frame_count - self.timeline.find_first_frame(self.output_count);
        self.history.commit(chunk_len, needed_count.max(0) as usize);
        self.layout = chunk.layout();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::{Conv1d, ConvTranspose1d, Images, Result};

    #[test]
    fn single_frames_start_later_outputs_and_longer_chunks_discard_them() -> Result<()> {
        let weights = vec![1.0; 64 * 64 * 4];
        for (mut stream, window_len) in [
            (Conv1d::builder(&weights, [64, 64, 4]).build()?.stream(1)?, 4),
            (Conv1d::builder(&weights[..64 * 15], [64, 1, 15]).groups(64).build()?.stream(1)?, 15),
            (ConvTranspose1d::builder(&weights, [64, 64, 4]).stride(2).build()?.stream(1)?, 2),
        ] {
            for (len, expected) in [(window_len + 1, false), (1, true), (2, false), (1, true)] {
                stream.forward(Images::nlc(&weights[..len * 64], [1, len, 64])?)?;
                let actual = stream.steady_step.as_ref().map(|step| step.has_started_outputs());
                assert_eq!(actual, Some(expected), "window of {window_len}, chunk of {len}");
            }
        }
        Ok(())
    }
}
