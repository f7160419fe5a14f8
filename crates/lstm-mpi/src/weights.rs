//! Weights as checkpoints store them, and their validation.

use std::ops::Range;

use tilework_core::weights::validate_weights;
use tilework_core::{Error, Precision, Result, Weights, check};

use crate::descriptor::Descriptor;

/// The gates i, f and o of an LSTM have peepholes.
pub(crate) const PEEPHOLE_COUNT: usize = 3;

/// For the peepholes of i, f and o, their index in ONNX's `P`.
const ONNX_PEEPHOLE_INDICES: [usize; PEEPHOLE_COUNT] = [0, 2, 1];

/// The weights of one layer in one direction, as PyTorch stores them. Matrices are row-major, may
/// be f32, f16 or bf16, and keep their precision.
///
/// | layer | `gates` | order |
/// | --- | --- | --- |
/// | [`Lstm`](crate::Lstm) | 4 | i, f, g, o |
/// | [`Gru`](crate::Gru) | 3 | r, z, n |
/// | [`Rnn`](crate::Rnn) | 1 | |
///
/// Below, `output` is the projection's size if there is one, and otherwise `hidden`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct CellWeights<'a> {
    pub(crate) input: Weights<'a>,
    pub(crate) recurrent: Weights<'a>,
    pub(crate) bias: Option<&'a [f32]>,
    pub(crate) recurrent_bias: Option<&'a [f32]>,
    pub(crate) peepholes: Option<[&'a [f32]; PEEPHOLE_COUNT]>,
    pub(crate) projection: Option<Weights<'a>>,
    pub(crate) has_onnx_gate_order: bool,
}

impl<'a> CellWeights<'a> {
    /// Takes `weight_ih`, `[gates·hidden, layer's input]`, and `weight_hh`, `[gates·hidden, output]`.
    pub fn new(input: impl Into<Weights<'a>>, recurrent: impl Into<Weights<'a>>) -> Self {
        Self {
            input: input.into(),
            recurrent: recurrent.into(),
            bias: None,
            recurrent_bias: None,
            peepholes: None,
            projection: None,
            has_onnx_gate_order: false,
        }
    }

    /// Adds `bias_ih`, or a checkpoint's only bias: `gates·hidden` values.
    pub fn bias(self, bias: &'a [f32]) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Adds `bias_hh`: `gates·hidden` values.
    pub fn recurrent_bias(self, bias: &'a [f32]) -> Self {
        Self { recurrent_bias: Some(bias), ..self }
    }

    /// Adds an LSTM's peephole connections, of `hidden` weights each. Those of the output gate
    /// multiply the new cell state, and the others the previous one.
    pub fn peepholes(self, input: &'a [f32], forget: &'a [f32], output: &'a [f32]) -> Self {
        Self { peepholes: Some([input, forget, output]), ..self }
    }

    /// Adds `weight_hr`, `[output, hidden]`, for an LSTM with a
    /// [`projection`](crate::RecurrentBuilder::projection).
    pub fn projection(self, weights: impl Into<Weights<'a>>) -> Self {
        Self { projection: Some(weights.into()), ..self }
    }

    pub(crate) fn validate(&self, descriptor: &Descriptor, cell_index: usize) -> Result<()> {
        let (hidden_size, h_size) = (descriptor.settings.hidden_size, descriptor.h_size());
        let row_count = descriptor.structure.gate_count() * hidden_size;
        let input_shape = [row_count, descriptor.cell_input_size(cell_index)];
        validate_matrix(descriptor, "input", self.input, &input_shape)?;
        validate_matrix(descriptor, "recurrent", self.recurrent, &[row_count, h_size])?;
        for (name, bias) in [("bias", self.bias), ("recurrent_bias", self.recurrent_bias)] {
            bias.map_or(Ok(()), |bias| check::per_channel(name, bias, row_count))?;
        }

        let reject = |name| {
            let layer_name = descriptor.cell.layer_name();
            Err(Error::unsupported(
                name,
                format_args!("only Lstm has these weights, not {layer_name}"),
            ))
        };
        let is_lstm = descriptor.structure.has_cell_state;
        if self.peepholes.is_some() && !is_lstm {
            return reject("peepholes");
        }
        for weights in self.peepholes.into_iter().flatten() {
            check::per_channel("peepholes", weights, hidden_size)?;
        }
        let shape = [h_size, hidden_size];
        match (self.projection, descriptor.structure.projection_size()) {
            (None, None) => Ok(()),
            (Some(weights), Some(_)) => validate_matrix(descriptor, "projection", weights, &shape),
            (Some(_), None) if !is_lstm => reject("projection"),
            (Some(_), None) => Err(Error::conflict(
                "projection",
                "CellWeights::projection is set, but LstmBuilder::projection(size) is not",
            )),
            (None, Some(size)) => Err(Error::conflict(
                "projection",
                format_args!(
                    "LstmBuilder::projection({size}) is set, but CellWeights::projection \
                     (weight_hr, {shape:?}) is missing"
                ),
            )),
        }
    }
}

/// Whether a layer with these cells has ONNX's defaults rather than PyTorch's.
pub(crate) fn has_only_onnx_weights(cells: &[CellWeights<'_>]) -> bool {
    cells.iter().all(|cell| cell.has_onnx_gate_order)
}

/// The precision in which a layer stores `weights`.
pub(crate) fn select_precision(descriptor: &Descriptor, weights: Weights<'_>) -> Precision {
    descriptor.settings.round_to.unwrap_or(weights.precision())
}

fn validate_matrix(
    descriptor: &Descriptor,
    name: &'static str,
    weights: Weights<'_>,
    shape: &[usize],
) -> Result<()> {
    validate_weights(name, weights, shape, select_precision(descriptor, weights))
}

/// The weights of one layer in all its directions, as the inputs of an ONNX node store them.
///
/// | node | layer | `gates` | order |
/// | --- | --- | --- | --- |
/// | `LSTM` | [`Lstm`](crate::Lstm) | 4 | i, o, f, c |
/// | `GRU` | [`Gru`](crate::Gru) | 3 | z, r, h |
/// | `RNN` | [`Rnn`](crate::Rnn) | 1 | |
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct OnnxWeights<'a> {
    w: Weights<'a>,
    r: Weights<'a>,
    b: Option<&'a [f32]>,
    p: Option<&'a [f32]>,
}

impl<'a> OnnxWeights<'a> {
    /// Takes `W`, `[directions, gates·hidden, layer's input]`, and `R`,
    /// `[directions, gates·hidden, hidden]`.
    pub fn new(w: impl Into<Weights<'a>>, r: impl Into<Weights<'a>>) -> Self {
        Self { w: w.into(), r: r.into(), b: None, p: None }
    }

    /// Adds `B`, `[directions, 2·gates·hidden]`.
    pub fn bias(self, b: &'a [f32]) -> Self {
        Self { b: Some(b), ..self }
    }

    /// Adds an LSTM's `P`, `[directions, 3·hidden]`.
    pub fn peepholes(self, p: &'a [f32]) -> Self {
        Self { p: Some(p), ..self }
    }

    /// Validates the tensors as those of a cell's layer, and returns the cell's direction of them.
    pub(crate) fn select_cell(
        &self,
        descriptor: &Descriptor,
        cell_index: usize,
    ) -> Result<CellWeights<'a>> {
        let (hidden_size, direction_count) =
            (descriptor.settings.hidden_size, descriptor.direction_count());
        let row_count = descriptor.structure.gate_count() * hidden_size;
        let direction = descriptor.direction_index(cell_index);
        let select_range = |len: usize| direction * len..(direction + 1) * len;
        let select_matrix = |name, weights: Weights<'a>, column_count: usize| -> Result<_> {
            validate_matrix(
                descriptor,
                name,
                weights,
                &[direction_count, row_count, column_count],
            )?;
            Ok(slice_weights(weights, select_range(row_count * column_count)))
        };
        let select_vector = |name, values: Option<&'a [f32]>, len: usize| -> Result<_> {
            let Some(values) = values else { return Ok(None) };
            check::per_channel(name, values, direction_count * len)?;
            Ok(Some(&values[select_range(len)]))
        };
        let biases = select_vector("B", self.b, 2 * row_count)?;
        let peepholes = select_vector("P", self.p, PEEPHOLE_COUNT * hidden_size)?;
        Ok(CellWeights {
            input: select_matrix("W", self.w, descriptor.cell_input_size(cell_index))?,
            recurrent: select_matrix("R", self.r, descriptor.h_size())?,
            bias: biases.map(|biases| &biases[..row_count]),
            recurrent_bias: biases.map(|biases| &biases[row_count..]),
            peepholes: peepholes.map(|p| {
                ONNX_PEEPHOLE_INDICES.map(|index| &p[index * hidden_size..][..hidden_size])
            }),
            projection: None,
            has_onnx_gate_order: true,
        })
    }
}

fn slice_weights(weights: Weights<'_>, range: Range<usize>) -> Weights<'_> {
    match weights {
        Weights::F32(values) => Weights::F32(&values[range]),
        Weights::F16(values) => Weights::F16(&values[range]),
        Weights::Bf16(values) => Weights::Bf16(&values[range]),
    }
}
