//! The packed weights of every cell.

use std::fmt;

use tilework_core::Result;
use tilework_core::memory::Buffer;

use super::layout::ShardLayout;
use super::matrix::PackedMatrix;
use super::shard::{Shard, StageShard};
use crate::cell::{Activations, SecondStage};
use crate::descriptor::Descriptor;
use crate::weights::PEEPHOLE_COUNT;

/// A layer, or one rank's shard of it.
pub(crate) struct PackedLayer {
    pub descriptor: Descriptor,
    pub layout: ShardLayout,
    pub cells: Vec<PackedCell>,
}

/// One layer in one direction. The matrices' columns are those of the [`ShardLayout`].
pub(crate) struct PackedCell {
    pub first_stage: PackedGates,
    /// `bias_hh` if the cell separates the recurrent term. Otherwise it is empty, and
    /// `first_stage.bias` is the sum of both biases.
    pub recurrent_bias: Buffer,
    /// `[PEEPHOLE_COUNT, units]`, or empty.
    peepholes: Buffer,
    pub second_stage: Option<PackedSecondStage>,
    pub activations: Activations,
}

/// The operands of `W·x + R·h + bias` for the gates of one stage.
pub(crate) struct PackedGates {
    pub input: PackedMatrix,
    pub recurrent: PackedMatrix,
    pub bias: Buffer,
}

pub(crate) enum PackedSecondStage {
    Projection(PackedMatrix),
    Candidate(PackedGates),
}

impl PackedLayer {
    pub fn count_bytes(&self) -> usize {
        let count_cell_bytes = |cell: &PackedCell| {
            let matrices = cell.list_input_matrices().chain(cell.list_recurrent_matrices());
            let candidate_bias = cell.candidate().map(|gates| &gates.bias);
            let vectors = [&cell.first_stage.bias, &cell.recurrent_bias, &cell.peepholes];
            let vectors = vectors.into_iter().chain(candidate_bias);
            matrices.map(PackedMatrix::bytes).sum::<usize>()
                + vectors.map(|vector| size_of_val(&**vector)).sum::<usize>()
        };
        self.cells.iter().map(count_cell_bytes).sum()
    }
}

impl fmt::Debug for PackedLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Descriptor { settings, cell, .. } = &self.descriptor;
        let mut fields = f.debug_struct(cell.layer_name());
        for (name, value) in settings.list_with(&**cell) {
            fields.field(name, value);
        }
        fields.finish_non_exhaustive()
    }
}

impl PackedCell {
    pub fn new(descriptor: &Descriptor, cell_index: usize, shard: &Shard) -> Result<Self> {
        let (header, hidden_size) = (shard.header, descriptor.settings.hidden_size);
        let pack = |weights: &[f32], k, precision| {
            PackedMatrix::new(descriptor.backend, weights, k, precision)
        };
        let pack_gates = |stage: &StageShard| -> Result<_> {
            let input_size = descriptor.cell_input_size(cell_index);
            Ok(PackedGates {
                input: pack(&stage.input, input_size, header.input_precision)?,
                recurrent: pack(&stage.recurrent, descriptor.h_size(), header.recurrent_precision)?,
                bias: Buffer::copy_of("bias", &stage.bias)?,
            })
        };
        let pack_second_stage = |stage| match stage {
            SecondStage::Projection { .. } => {
                pack(&shard.second_stage.recurrent, hidden_size, header.projection_precision)
                    .map(PackedSecondStage::Projection)
            }
            SecondStage::Candidate => {
                pack_gates(&shard.second_stage).map(PackedSecondStage::Candidate)
            }
        };
        Ok(Self {
            first_stage: pack_gates(&shard.first_stage)?,
            recurrent_bias: Buffer::copy_of("recurrent_bias", &shard.recurrent_bias)?,
            peepholes: Buffer::copy_of("peepholes", &shard.peepholes)?,
            second_stage: descriptor.structure.second_stage.map(pack_second_stage).transpose()?,
            activations: descriptor.select_activations(cell_index),
        })
    }

    /// The peephole weights of i, f and o from the shard's unit `first` on, or empty slices.
    #[inline]
    pub fn slice_peepholes(&self, first: usize) -> [&[f32]; PEEPHOLE_COUNT] {
        let unit_count = self.peepholes.len() / PEEPHOLE_COUNT;
        if unit_count == 0 {
            return [&[]; PEEPHOLE_COUNT];
        }
        std::array::from_fn(|index| &self.peepholes[index * unit_count..][first..unit_count])
    }

    fn candidate(&self) -> Option<&PackedGates> {
        match &self.second_stage {
            Some(PackedSecondStage::Candidate(gates)) => Some(gates),
            Some(PackedSecondStage::Projection(_)) | None => None,
        }
    }

    /// The matrices that multiply x, for many steps at once.
    pub fn list_input_matrices(&self) -> impl Iterator<Item = &PackedMatrix> {
        std::iter::once(&self.first_stage).chain(self.candidate()).map(|gates| &gates.input)
    }

    /// The matrices that every step reads, one per stage.
    pub fn list_recurrent_matrices(&self) -> impl Iterator<Item = &PackedMatrix> {
        let second = self.second_stage.as_ref().map(|stage| match stage {
            PackedSecondStage::Projection(matrix) => matrix,
            PackedSecondStage::Candidate(gates) => &gates.recurrent,
        });
        std::iter::once(&self.first_stage.recurrent).chain(second)
    }
}
