//! One rank's weights for one cell, in f32: what the root sends, and what is then packed.

use tilework_core::memory::try_zeroed_vec;
use tilework_core::weights::widen_weights;
use tilework_core::{Precision, Result, Weights, check};

use super::layout::ShardLayout;
use crate::cell::SecondStage;
use crate::descriptor::Descriptor;
use crate::weights::{CellWeights, PEEPHOLE_COUNT, select_precision};

/// The properties of a cell that follow from its weights rather than from the settings.
#[derive(Clone, Copy)]
pub(crate) struct ShardHeader {
    pub input_precision: Precision,
    pub recurrent_precision: Precision,
    pub projection_precision: Precision,
    pub has_peepholes: bool,
}

impl ShardHeader {
    const PRECISIONS: [Precision; 3] = [Precision::F32, Precision::F16, Precision::Bf16];

    pub fn new(descriptor: &Descriptor, weights: &CellWeights<'_>) -> Self {
        let projection = weights.projection.unwrap_or(weights.input);
        Self {
            input_precision: select_precision(descriptor, weights.input),
            recurrent_precision: select_precision(descriptor, weights.recurrent),
            projection_precision: select_precision(descriptor, projection),
            has_peepholes: weights.peepholes.is_some(),
        }
    }

    pub fn to_bytes(self) -> [u8; 4] {
        let encode =
            |precision| Self::PRECISIONS.iter().take_while(|&&p| p != precision).count() as u8;
        [
            encode(self.input_precision),
            encode(self.recurrent_precision),
            encode(self.projection_precision),
            self.has_peepholes.into(),
        ]
    }

    pub fn from_bytes([codes @ .., has_peepholes]: [u8; 4]) -> Self {
        let [input_precision, recurrent_precision, projection_precision] =
            codes.map(|code| Self::PRECISIONS[usize::from(code)]);
        let has_peepholes = has_peepholes != 0;
        Self { input_precision, recurrent_precision, projection_precision, has_peepholes }
    }
}

/// The weights of a [`ShardLayout`]. f32 represents every precision exactly.
pub(crate) struct Shard {
    pub header: ShardHeader,
    pub first_stage: StageShard,
    /// Empty, unless the cell separates the recurrent term.
    pub recurrent_bias: Vec<f32>,
    /// `[PEEPHOLE_COUNT, units]`, or empty.
    pub peepholes: Vec<f32>,
    /// A projection has only `recurrent`.
    pub second_stage: StageShard,
}

/// Column-major matrices, with zeros in the padding columns.
#[derive(Default)]
pub(crate) struct StageShard {
    pub input: Vec<f32>,
    pub recurrent: Vec<f32>,
    pub bias: Vec<f32>,
}

fn allocate_tensor(shape: &[usize]) -> Result<Vec<f32>> {
    try_zeroed_vec("weights", check::size("weights", shape)?)
}

impl Shard {
    pub fn zeroed(
        descriptor: &Descriptor,
        cell_index: usize,
        layout: &ShardLayout,
        header: ShardHeader,
    ) -> Result<Self> {
        let allocate_gates = |column_count: usize| -> Result<_> {
            Ok(StageShard {
                input: allocate_tensor(&[column_count, descriptor.cell_input_size(cell_index)])?,
                recurrent: allocate_tensor(&[column_count, descriptor.h_size()])?,
                bias: allocate_tensor(&[column_count])?,
            })
        };
        let second_stage = match descriptor.structure.second_stage {
            None => StageShard::default(),
            Some(SecondStage::Candidate) => allocate_gates(layout.gate_width())?,
            Some(SecondStage::Projection { .. }) => StageShard {
                recurrent: allocate_tensor(&[
                    layout.outputs.len(),
                    descriptor.settings.hidden_size,
                ])?,
                ..StageShard::default()
            },
        };
        let column_count = layout.columns().len();
        let recurrent_bias_count = usize::from(descriptor.structure.separates_recurrent_term);
        let peephole_count = if header.has_peepholes { PEEPHOLE_COUNT } else { 0 };
        Ok(Self {
            header,
            first_stage: allocate_gates(column_count)?,
            recurrent_bias: allocate_tensor(&[recurrent_bias_count, column_count])?,
            peepholes: allocate_tensor(&[peephole_count, layout.units.len()])?,
            second_stage,
        })
    }

    /// Copies a shard out of validated `weights`.
    pub fn extract(
        descriptor: &Descriptor,
        cell_index: usize,
        layout: &ShardLayout,
        weights: &CellWeights<'_>,
    ) -> Result<Self> {
        let header = ShardHeader::new(descriptor, weights);
        let mut shard = Self::zeroed(descriptor, cell_index, layout, header)?;
        let (structure, hidden_size) = (descriptor.structure, descriptor.settings.hidden_size);
        let to_row = |gate: usize, unit: usize| match weights.has_onnx_gate_order {
            true => structure.onnx_gate_indices[gate] * hidden_size + unit,
            false => gate * hidden_size + unit,
        };
        let summed_biases = match structure.separates_recurrent_term {
            true => [weights.bias, None],
            false => [weights.bias, weights.recurrent_bias],
        };
        let copy_gate = |stage: &mut StageShard, row: usize, column: usize| {
            let input_size = descriptor.cell_input_size(cell_index);
            copy_row(weights.input, input_size, row, &mut stage.input, column);
            copy_row(weights.recurrent, descriptor.h_size(), row, &mut stage.recurrent, column);
            stage.bias[column] = summed_biases.iter().flatten().map(|bias| bias[row]).sum();
        };

        for unit in layout.units.clone() {
            for gate in layout.gates.clone() {
                let (row, column) = (to_row(gate, unit), layout.column_index(gate, unit));
                copy_gate(&mut shard.first_stage, row, column);
                if structure.separates_recurrent_term
                    && let Some(bias) = weights.recurrent_bias
                {
                    shard.recurrent_bias[column] = bias[row];
                }
            }
            if structure.has_candidate_stage() {
                let row = to_row(structure.first_stage_gate_count(), unit);
                copy_gate(&mut shard.second_stage, row, unit - layout.units.start);
            }
        }
        let peepholes =
            weights.peepholes.iter().flatten().flat_map(|all| &all[layout.units.clone()]);
        shard.peepholes.iter_mut().zip(peepholes).for_each(|(target, source)| *target = *source);
        if let Some(projection) = weights.projection {
            let start = layout.outputs.start * hidden_size;
            widen_weights(projection, start, &mut shard.second_stage.recurrent);
        }
        Ok(shard)
    }

    pub fn tensors_mut(&mut self) -> [&mut [f32]; 8] {
        [
            &mut self.first_stage.input,
            &mut self.first_stage.recurrent,
            &mut self.first_stage.bias,
            &mut self.recurrent_bias,
            &mut self.peepholes,
            &mut self.second_stage.input,
            &mut self.second_stage.recurrent,
            &mut self.second_stage.bias,
        ]
    }
}

/// Widens a `row` of `k` weights into a `column` of the column-major `target`.
fn copy_row(source: Weights<'_>, k: usize, row: usize, target: &mut [f32], column: usize) {
    widen_weights(source, row * k, &mut target[column * k..][..k]);
}
