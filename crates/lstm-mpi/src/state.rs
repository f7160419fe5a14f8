//! The values that a layer carries from one step to the next.

use std::fmt;

use tilework_core::memory::try_zeroed_vec;
use tilework_core::{Error, Result, check};

use crate::descriptor::Descriptor;
use crate::sequences::BatchShape;

/// The h, and an LSTM's c, of every layer and direction, for a batch of sequences.
///
/// Both are `[layers, directions, batch, size]`, as in PyTorch and in ONNX with `layout = 0`. For
/// batch-first input to a layer with ONNX weights they are `[layers, batch, directions, size]`, as
/// with `layout = 1`: see [`onnx_state_layout`](crate::RecurrentBuilder::onnx_state_layout).
///
/// `size` is the hidden size, except for the h of an LSTM with a projection.
#[derive(Clone, Debug)]
pub struct State {
    pub(crate) h: Vec<f32>,
    pub(crate) c: Vec<f32>,
    shape: StateShape,
    /// Whether the next step reads the weights from last to first. It affects only the speed.
    pub(crate) sweeps_backwards: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct StateShape {
    cell_count: usize,
    batch_size: usize,
    h_size: usize,
    c_size: usize,
}

impl StateShape {
    fn new(descriptor: &Descriptor, batch_size: usize) -> Self {
        let (h_size, c_size) = (descriptor.h_size(), descriptor.c_size());
        Self { cell_count: descriptor.cell_count(), batch_size, h_size, c_size }
    }
}

impl fmt::Display for StateShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cell_count, batch_size, h_size, c_size } = *self;
        write!(f, "h of shape {:?} and ", [cell_count, batch_size, h_size])?;
        match c_size {
            0 => write!(f, "no c"),
            _ => write!(f, "c of shape {:?}", [cell_count, batch_size, c_size]),
        }
    }
}

/// The row order of h and c in one call: `[cells / adjacent_cell_count, batch, adjacent_cell_count]`.
#[derive(Clone, Copy)]
pub(crate) struct StateLayout {
    batch_size: usize,
    /// The number of cells whose rows for one sequence are adjacent: 1, or both directions.
    pub adjacent_cell_count: usize,
}

impl StateLayout {
    pub fn new(descriptor: &Descriptor, shape: BatchShape) -> Self {
        let is_batch_first =
            shape.batch_first && descriptor.settings.onnx_state_layout == Some(true);
        let adjacent_cell_count = if is_batch_first { descriptor.direction_count() } else { 1 };
        Self { batch_size: shape.batch_size, adjacent_cell_count }
    }

    pub fn row_index(self, cell_index: usize, sample: usize) -> usize {
        let inner_index = cell_index & (self.adjacent_cell_count - 1);
        (cell_index - inner_index) * self.batch_size
            + sample * self.adjacent_cell_count
            + inner_index
    }
}

impl State {
    pub(crate) fn zeroed(descriptor: &Descriptor, batch_size: usize) -> Result<Self> {
        let shape = StateShape::new(descriptor, batch_size);
        let allocate = |size| {
            try_zeroed_vec("batch", check::size("batch", &[shape.cell_count, batch_size, size])?)
        };
        let (h, c) = (allocate(shape.h_size)?, allocate(shape.c_size)?);
        Ok(Self { h, c, shape, sweeps_backwards: false })
    }

    pub(crate) fn validate(&self, descriptor: &Descriptor, batch_size: usize) -> Result<()> {
        let expected = StateShape::new(descriptor, batch_size);
        if self.shape == expected {
            Ok(())
        } else {
            Err(Error::shape("state", expected, self.shape))
        }
    }

    /// The number of sequences.
    pub fn batch(&self) -> usize {
        self.shape.batch_size
    }

    /// The hidden state: the last output of each layer and direction.
    pub fn h(&self) -> &[f32] {
        &self.h
    }

    /// An LSTM's cell state. It is empty for a GRU or an RNN.
    pub fn c(&self) -> &[f32] {
        &self.c
    }

    /// As [`h`](Self::h), to set the initial value.
    pub fn h_mut(&mut self) -> &mut [f32] {
        &mut self.h
    }

    /// As [`c`](Self::c), to set the initial value.
    pub fn c_mut(&mut self) -> &mut [f32] {
        &mut self.c
    }

    /// Sets h and c to zero, to start new sequences.
    pub fn reset(&mut self) {
        self.h.fill(0.0);
        self.c.fill(0.0);
    }
}
