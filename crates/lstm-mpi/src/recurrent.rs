//! The layer in one process.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use tilework_core::{Error, Result, check};
use tilework_simd::Isa;

use crate::cell::{CellKind, ElmanCell, GruCell, LstmCell};
use crate::descriptor::Direction;
use crate::packed::PackedLayer;
use crate::run::{Arguments, PreparedCall, allocate_output};
use crate::sequences::Sequences;
use crate::state::State;

/// PyTorch's `nn.LSTM` and ONNX's `LSTM`.
pub type Lstm = Recurrent<LstmCell>;
/// PyTorch's `nn.GRU` and ONNX's `GRU`.
pub type Gru = Recurrent<GruCell>;
/// PyTorch's `nn.RNN` and ONNX's `RNN`.
pub type Rnn = Recurrent<ElmanCell>;

/// One or more stacked recurrent layers with packed weights: an [`Lstm`], a [`Gru`] or an [`Rnn`].
///
/// It is immutable, takes any number of steps and sequences, and runs on the caller's rayon pool.
/// A sequence's result is bitwise identical in any batch and on any number of threads. Clones share
/// the packed weights.
#[derive(Clone)]
pub struct Recurrent<C> {
    layer: Arc<PackedLayer>,
    kind: PhantomData<C>,
}

impl<C: CellKind> Recurrent<C> {
    pub(crate) fn new(layer: PackedLayer) -> Self {
        Self { layer: Arc::new(layer), kind: PhantomData }
    }

    /// Runs whole sequences from a zero state, and returns every step's output.
    ///
    /// The output has the input's steps and batch, in the same order, with
    /// [`output_size`](Self::output_size) features.
    pub fn forward(&self, input: Sequences<'_>) -> Result<Vec<f32>> {
        let mut output = allocate_output(&self.layer.descriptor, input)?;
        self.forward_into(input, &mut output)?;
        Ok(output)
    }

    /// As [`forward`](Self::forward), into the caller's buffer. A repeated call does not allocate.
    pub fn forward_into(&self, input: Sequences<'_>, output: &mut [f32]) -> Result<()> {
        self.run(Arguments { input, state: None, output })
    }

    /// As [`forward_into`](Self::forward_into), from an initial `state`, which becomes the final one.
    pub fn forward_with_state(
        &self,
        input: Sequences<'_>,
        state: &mut State,
        output: &mut [f32],
    ) -> Result<()> {
        self.run(Arguments { input, state: Some(state), output })
    }

    /// Continues sequences with their next `chunk` of steps. For any chunking, the results are
    /// bitwise identical to one call on the whole. A layer with a reverse direction cannot stream.
    pub fn stream(
        &self,
        chunk: Sequences<'_>,
        state: &mut State,
        output: &mut [f32],
    ) -> Result<()> {
        match self.layer.descriptor.settings.direction {
            Direction::Forward => self.forward_with_state(chunk, state, output),
            direction => Err(Error::conflict(
                "direction",
                format_args!(
                    "streaming requires Direction::Forward, but the layer is {direction:?}"
                ),
            )),
        }
    }

    /// As [`stream`](Self::stream), for one step: `[batch, input_size]` to `[batch, output_size]`.
    pub fn step(&self, input: &[f32], state: &mut State, output: &mut [f32]) -> Result<()> {
        let shape = [1, state.batch(), self.input_size()];
        check::length("input", &shape, input.len())?;
        self.stream(Sequences::time_major(input, shape)?, state, output)
    }

    /// A state of zeros for `batch` sequences.
    pub fn state(&self, batch: usize) -> Result<State> {
        State::zeroed(&self.layer.descriptor, batch)
    }

    /// The feature count of one step of the input.
    pub fn input_size(&self) -> usize {
        self.layer.descriptor.settings.input_size
    }

    /// The number of units in each layer and direction.
    pub fn hidden_size(&self) -> usize {
        self.layer.descriptor.settings.hidden_size
    }

    /// The feature count of one step of the output: the hidden or projected size, times the number
    /// of directions.
    pub fn output_size(&self) -> usize {
        self.layer.descriptor.output_size()
    }

    /// The instruction set that the layer runs on.
    pub fn isa(&self) -> Isa {
        self.layer.descriptor.settings.isa
    }

    /// The size of the packed weights, in bytes.
    pub fn packed_bytes(&self) -> usize {
        self.layer.count_bytes()
    }

    fn run(&self, arguments: Arguments<'_>) -> Result<()> {
        PreparedCall::new(&self.layer, arguments).map(|call| call.run(None))
    }
}

impl<C> fmt::Debug for Recurrent<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layer.fmt(f)
    }
}
