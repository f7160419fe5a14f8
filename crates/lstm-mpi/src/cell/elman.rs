//! The Elman recurrence, which has a single gate.

use tilework_simd::{Simd, with_simd};

use super::activation::{Activations, Nonlinearity, flush_to_zero};
use super::interface::{CellKind, CellStructure, NamedSetting, RnnCell};
use super::operands::{UpdateArgs, UpdateRow};

/// The recurrence of an [`Rnn`](crate::Rnn): `h′ = tanh(W·x + R·h + bias)`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ElmanCell;

impl CellKind for ElmanCell {}

impl RnnCell for ElmanCell {
    fn layer_name(&self) -> &'static str {
        "Rnn"
    }

    fn list_settings(&self) -> Vec<NamedSetting<'_>> {
        Vec::new()
    }

    fn structure(&self) -> CellStructure {
        CellStructure {
            onnx_gate_indices: &[0],
            default_activations: &[Nonlinearity::Tanh],
            has_cell_state: false,
            separates_recurrent_term: false,
            second_stage: None,
        }
    }

    fn update(&self, mut args: UpdateArgs<'_>) {
        let UpdateArgs { backend, activations, .. } = args;
        with_simd!(backend, |simd| for row in 0..args.row_count() {
            update_row(simd, activations, args.row(row));
        });
    }
}

#[inline(always)]
fn update_row<S: Simd>(simd: S, activations: &Activations, row: UpdateRow<'_>) {
    for block in 0..row.unit_block_count::<S>() {
        let h = activations.apply(simd, 0, row.accumulators.load(simd, block, 0));
        simd.write(&mut row.output[block * S::LANES..], flush_to_zero(simd, h));
    }
}
