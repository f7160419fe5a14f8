//! Packing the root's operands, so that a call takes one message to each rank and one back.
//!
//! An input packet holds one rank's sequences as `[x, h, c, lengths]`, and an output packet as
//! `[y, h, c]`. Each tensor keeps its order of axes, and absent ones are empty.

use std::ops::Range;

use cluster::endpoint::Dimension;
use tilework_core::memory::{Scratch, WorkspaceSize, try_zeroed_vec};
use tilework_core::{Result, check};

use crate::descriptor::Descriptor;
use crate::run::Arguments;
use crate::sequences::{BatchShape, Sequences};
use crate::state::{State, StateLayout};

/// A sequence length travels as the bits of this many `f32`.
const WORDS_PER_LENGTH: usize = size_of::<usize>() / size_of::<f32>();

/// What all ranks know about the root's operands after validation.
#[derive(Clone, Copy)]
pub(super) struct CallShape {
    pub batch: BatchShape,
    has_lengths: bool,
    has_state: bool,
}

impl CallShape {
    pub fn new(input: Sequences<'_>, state: Option<&State>) -> Self {
        Self {
            batch: input.shape,
            has_lengths: input.lengths.is_some(),
            has_state: state.is_some(),
        }
    }

    /// The dimensions that a rank supplies for validation. Only the root has a `root_shape`.
    pub fn list_dimensions(
        input: Option<Sequences<'_>>,
        root_shape: Option<Self>,
    ) -> [Dimension; 6] {
        [
            ("steps", input.map(|x| x.steps())),
            ("batch", input.map(|x| x.batch())),
            ("features", input.map(|x| x.features())),
            ("batch_first", input.map(|x| x.shape.batch_first.into())),
            ("has_lengths", root_shape.map(|shape| shape.has_lengths.into())),
            ("has_state", root_shape.map(|shape| shape.has_state.into())),
        ]
        .map(|(name, value)| Dimension { name, value })
    }

    /// The inverse of [`list_dimensions`](Self::list_dimensions).
    pub fn from_dimensions([step_count, batch_size, _, flags @ ..]: [usize; 6]) -> Self {
        let [batch_first, has_lengths, has_state] = flags.map(|flag| flag != 0);
        Self { batch: BatchShape { step_count, batch_size, batch_first }, has_lengths, has_state }
    }
}

/// A tensor of shape `[outer, batch, inner]`.
#[derive(Clone, Copy)]
struct TensorShape {
    outer: usize,
    batch: usize,
    inner: usize,
}

impl TensorShape {
    fn sample_len(self) -> usize {
        self.outer * self.inner
    }

    /// The contiguous runs of the tensor that hold `samples`, in order.
    fn list_runs(self, samples: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        (0..self.outer).map(move |index| {
            let first = index * self.batch;
            (first + samples.start) * self.inner..(first + samples.end) * self.inner
        })
    }

    /// Copies `samples` of `tensor` to the start of `packet`, and advances `packet` past them.
    fn pack(self, tensor: &[f32], samples: &Range<usize>, packet: &mut &mut [f32]) {
        for run in self.list_runs(samples) {
            let destination = packet.split_off_mut(..run.len()).unwrap_or_default();
            destination.copy_from_slice(&tensor[run]);
        }
    }

    /// The inverse of [`pack`](Self::pack).
    fn unpack(self, packet: &mut &[f32], samples: &Range<usize>, tensor: &mut [f32]) {
        for run in self.list_runs(samples) {
            let source = packet.split_off(..run.len()).unwrap_or_default();
            tensor[run].copy_from_slice(source);
        }
    }
}

/// The shapes of the root's tensors, which determine the packets' contents.
pub(super) struct PacketLayout<'a> {
    descriptor: &'a Descriptor,
    shape: CallShape,
    x: TensorShape,
    y: TensorShape,
    h: TensorShape,
    c: TensorShape,
}

impl<'a> PacketLayout<'a> {
    /// The root has tensors of these shapes, and they are not empty, so no size overflows.
    pub fn new(descriptor: &'a Descriptor, shape: CallShape) -> Self {
        let BatchShape { step_count, batch_size, batch_first } = shape.batch;
        let to_sequence_shape = |features: usize| match batch_first {
            true => TensorShape { outer: 1, batch: batch_size, inner: step_count * features },
            false => TensorShape { outer: step_count, batch: batch_size, inner: features },
        };
        let cell_count = if shape.has_state { descriptor.cell_count() } else { 0 };
        let adjacent_count = StateLayout::new(descriptor, shape.batch).adjacent_cell_count;
        let to_state_shape = |size: usize| TensorShape {
            outer: cell_count / adjacent_count,
            batch: batch_size,
            inner: adjacent_count * size,
        };
        Self {
            descriptor,
            shape,
            x: to_sequence_shape(descriptor.settings.input_size),
            y: to_sequence_shape(descriptor.output_size()),
            h: to_state_shape(descriptor.h_size()),
            c: to_state_shape(descriptor.c_size()),
        }
    }

    /// The length of an input packet, per sequence.
    pub fn input_sample_len(&self) -> usize {
        let length_words = if self.shape.has_lengths { WORDS_PER_LENGTH } else { 0 };
        self.x.sample_len() + self.h.sample_len() + self.c.sample_len() + length_words
    }

    /// The length of an output packet, per sequence.
    pub fn output_sample_len(&self) -> usize {
        self.y.sample_len() + self.h.sample_len() + self.c.sample_len()
    }

    /// Writes the input packet of `samples` to the start of `packets`, and advances `packets`.
    pub fn pack_input(
        &self,
        input: Sequences<'_>,
        state: Option<&State>,
        samples: &Range<usize>,
        packets: &mut &mut [f32],
    ) {
        self.x.pack(input.data, samples, packets);
        if let Some(state) = state {
            self.h.pack(state.h(), samples, packets);
            self.c.pack(state.c(), samples, packets);
        }
        if let Some(lengths) = input.lengths {
            let shape = TensorShape { outer: 1, batch: lengths.len(), inner: WORDS_PER_LENGTH };
            shape.pack(bytemuck::cast_slice(lengths), samples, packets);
        }
    }

    /// Reads the output packet of `samples` from the start of `packets`, and advances `packets`.
    pub fn unpack_output(
        &self,
        packets: &mut &[f32],
        samples: &Range<usize>,
        state: Option<&mut State>,
        output: &mut [f32],
    ) {
        self.y.unpack(packets, samples, output);
        if let Some(state) = state {
            self.h.unpack(packets, samples, state.h_mut());
            self.c.unpack(packets, samples, state.c_mut());
        }
    }

    /// Unpacks an input packet of `batch` sequences, and allocates their output packet.
    pub fn unpack_input<'p>(
        &self,
        mut packet: &'p [f32],
        batch: usize,
    ) -> Result<LocalOperands<'p>> {
        let mut take = |len| packet.split_off(..len).unwrap_or_default();
        let shape = BatchShape { batch_size: batch, ..self.shape.batch };
        let x = Sequences::new(
            take(batch * self.x.sample_len()),
            shape,
            self.descriptor.settings.input_size,
        )?;
        let mut state =
            self.shape.has_state.then(|| State::zeroed(self.descriptor, batch)).transpose()?;
        if let Some(state) = &mut state {
            state.h_mut().copy_from_slice(take(batch * self.h.sample_len()));
            state.c_mut().copy_from_slice(take(batch * self.c.sample_len()));
        }
        let mut lengths =
            self.shape.has_lengths.then(|| try_zeroed_vec("lengths", batch)).transpose()?;
        if let Some(lengths) = &mut lengths {
            bytemuck::cast_slice_mut(lengths).copy_from_slice(take(batch * WORDS_PER_LENGTH));
        }
        let output_packet = TransferBuffer::acquire("output", &[batch, self.output_sample_len()])?;
        Ok(LocalOperands { x, lengths, state, output_packet, y_len: batch * self.y.sample_len() })
    }
}

/// One rank's operands, for a call whose data starts and ends on the root.
pub(super) struct LocalOperands<'a> {
    x: Sequences<'a>,
    lengths: Option<Vec<usize>>,
    state: Option<State>,
    output_packet: TransferBuffer,
    y_len: usize,
}

impl LocalOperands<'_> {
    pub fn as_arguments(&mut self) -> Arguments<'_> {
        Arguments {
            input: Sequences { lengths: self.lengths.as_deref(), ..self.x },
            state: self.state.as_mut(),
            output: &mut self.output_packet.as_mut_slice()[..self.y_len],
        }
    }

    /// Appends the final state to the output that the call has written.
    pub fn into_output_packet(mut self) -> TransferBuffer {
        if let Some(state) = &self.state {
            let (h, c) =
                self.output_packet.as_mut_slice()[self.y_len..].split_at_mut(state.h().len());
            h.copy_from_slice(state.h());
            c.copy_from_slice(state.c());
        }
        self.output_packet
    }
}

/// Scratch that holds packets.
pub(super) struct TransferBuffer {
    scratch: Scratch,
    len: usize,
}

impl TransferBuffer {
    pub fn acquire(argument: &'static str, shape: &[usize]) -> Result<Self> {
        let len = check::size(argument, shape)?;
        Ok(Self { scratch: Scratch::acquire(WorkspaceSize::of::<f32>(len))?, len })
    }

    pub fn as_mut_slice(&mut self) -> &mut [f32] {
        self.scratch.workspace().take(self.len)
    }
}
