//! Long short-term memory.

use tilework_simd::{Simd, with_simd};

use super::activation::Nonlinearity::{Sigmoid, Tanh};
use super::activation::{
    Activations, SIGMOID_SATURATION_INPUT, add_to_exp, flush_to_zero, to_sigmoid_exponent,
    to_tanh_exponent,
};
use super::interface::{CellKind, CellStructure, NamedSetting, RnnCell, SecondStage};
use super::operands::{UpdateArgs, UpdateRow};

const INPUT_GATE: usize = 0;
const FORGET_GATE: usize = 1;
const CANDIDATE_GATE: usize = 2;
const OUTPUT_GATE: usize = 3;

/// The recurrence of an [`Lstm`](crate::Lstm). Each gate is `W·x + R·h + bias`.
///
/// ```text
/// c′ = sigmoid(f) · c + sigmoid(i) · tanh(g)
/// h′ = sigmoid(o) · tanh(c′)
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct LstmCell {
    pub(crate) projection: Option<usize>,
    pub(crate) input_forget: bool,
}

impl CellKind for LstmCell {}

impl RnnCell for LstmCell {
    fn layer_name(&self) -> &'static str {
        "Lstm"
    }

    fn list_settings(&self) -> Vec<NamedSetting<'_>> {
        vec![("projection", &self.projection), ("input_forget", &self.input_forget)]
    }

    fn structure(&self) -> CellStructure {
        CellStructure {
            onnx_gate_indices: &[0, 2, 3, 1],
            default_activations: &[Sigmoid, Tanh, Tanh],
            has_cell_state: true,
            separates_recurrent_term: false,
            second_stage: self.projection.map(|size| SecondStage::Projection { size }),
        }
    }

    fn update(&self, mut args: UpdateArgs<'_>) {
        let UpdateArgs { backend, activations, peepholes, .. } = args;
        if activations.is_default && peepholes[0].is_empty() && !self.input_forget {
            with_simd!(backend, |simd| for row in 0..args.row_count() {
                update_fused(simd, activations.limit, args.row(row));
            });
        } else {
            with_simd!(backend, |simd| for row in 0..args.row_count() {
                self.update_generic(simd, activations, peepholes, args.row(row));
            });
        }
    }
}

/// The default cell, as fractions of exponentials with three divisions instead of five. Each of the
/// two loops is short enough for out-of-order execution to overlap its iterations.
#[inline(always)]
fn update_fused<S: Simd>(simd: S, limit: f32, row: UpdateRow<'_>) {
    let (two, gates) = (simd.splat(2.0), row.accumulators);
    for block in 0..row.unit_block_count::<S>() {
        let exponents = [
            to_sigmoid_exponent(simd, gates.load(simd, block, INPUT_GATE), limit),
            to_sigmoid_exponent(simd, gates.load(simd, block, FORGET_GATE), limit),
            to_tanh_exponent(simd, gates.load(simd, block, CANDIDATE_GATE), limit),
        ];
        let [inverse_i, inverse_f, expm1_g] = add_to_exp(simd, exponents, [1.0, 1.0, -1.0]);
        let c = &mut row.unit_state[block * S::LANES..];
        let increment = simd.div(expm1_g, simd.mul(inverse_i, simd.add(expm1_g, two)));
        let new_c = simd.add(simd.div(simd.read(c), inverse_f), increment);
        simd.write(c, flush_to_zero(simd, new_c));
    }
    for block in 0..row.unit_block_count::<S>() {
        let c = simd.read(&row.unit_state[block * S::LANES..]);
        let exponents = [
            to_sigmoid_exponent(simd, gates.load(simd, block, OUTPUT_GATE), limit),
            to_tanh_exponent(simd, c, SIGMOID_SATURATION_INPUT),
        ];
        let [inverse_o, expm1_c] = add_to_exp(simd, exponents, [1.0, -1.0]);
        let h = simd.div(expm1_c, simd.mul(inverse_o, simd.add(expm1_c, two)));
        simd.write(&mut row.output[block * S::LANES..], flush_to_zero(simd, h));
    }
}

impl LstmCell {
    #[inline(always)]
    fn update_generic<S: Simd>(
        &self,
        simd: S,
        activations: &Activations,
        [peephole_i, peephole_f, peephole_o]: [&[f32]; 3],
        row: UpdateRow<'_>,
    ) {
        let gates = row.accumulators;
        for block in 0..row.unit_block_count::<S>() {
            let unit = block * S::LANES;
            let c = simd.read(&row.unit_state[unit..]);
            let i = add_peephole(simd, gates.load(simd, block, INPUT_GATE), peephole_i, unit, c);
            let i = activations.apply(simd, 0, i);
            let f = if self.input_forget {
                simd.sub(simd.splat(1.0), i)
            } else {
                let f = gates.load(simd, block, FORGET_GATE);
                activations.apply(simd, 0, add_peephole(simd, f, peephole_f, unit, c))
            };
            let g = activations.apply(simd, 1, gates.load(simd, block, CANDIDATE_GATE));
            let c = flush_to_zero(simd, simd.mul_add(f, c, simd.mul(i, g)));
            let o = add_peephole(simd, gates.load(simd, block, OUTPUT_GATE), peephole_o, unit, c);
            let o = activations.apply(simd, 0, o);
            let h = simd.mul(o, activations.functions[2].evaluate(simd, c));
            simd.write(&mut row.unit_state[unit..], c);
            simd.write(&mut row.output[unit..], flush_to_zero(simd, h));
        }
    }
}

/// `gate + weights[unit..] · c`, or `gate` if `weights` is empty.
#[inline(always)]
fn add_peephole<S: Simd>(
    simd: S,
    gate: S::Vector,
    weights: &[f32],
    unit: usize,
    c: S::Vector,
) -> S::Vector {
    if weights.is_empty() { gate } else { simd.mul_add(simd.read(&weights[unit..]), c, gate) }
}
