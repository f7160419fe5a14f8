//! The gated recurrent unit.
//!
//! With `linear_before_reset`, a step is one stage: `W·x` and `R·h` have three gates each, in
//! separate accumulators. Without it, Rₙ multiplies `r · h`, so n is a second stage.

use tilework_simd::{Simd, with_simd};

use super::activation::Nonlinearity::{Sigmoid, Tanh};
use super::activation::{
    Activations, add_to_exp, flush_to_zero, to_sigmoid_exponent, to_tanh_exponent,
};
use super::interface::{CellKind, CellStructure, NamedSetting, RnnCell, SecondStage};
use super::operands::{UpdateArgs, UpdateRow};

const RESET_GATE: usize = 0;
const UPDATE_GATE: usize = 1;
const CANDIDATE_GATE: usize = 2;

/// The recurrence of a [`Gru`](crate::Gru). The gates r and z are `sigmoid(W·x + R·h + bias)`.
///
/// ```text
/// n  = tanh(Wₙ·x + bias_ih + r · (Rₙ·h + bias_hh))     with linear_before_reset
/// n  = tanh(Wₙ·x + bias_ih + Rₙ·(r · h) + bias_hh)     without
/// h′ = (1 − z) · n + z · h
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct GruCell {
    pub(crate) linear_before_reset: Option<bool>,
}

impl GruCell {
    fn is_linear_before_reset(&self) -> bool {
        self.linear_before_reset.unwrap_or(true)
    }
}

impl CellKind for GruCell {}

impl RnnCell for GruCell {
    fn layer_name(&self) -> &'static str {
        "Gru"
    }

    fn list_settings(&self) -> Vec<NamedSetting<'_>> {
        vec![("linear_before_reset", &self.linear_before_reset)]
    }

    fn apply_onnx_defaults(&mut self) {
        self.linear_before_reset.get_or_insert(false);
    }

    fn structure(&self) -> CellStructure {
        CellStructure {
            onnx_gate_indices: &[1, 0, 2],
            default_activations: &[Sigmoid, Tanh],
            has_cell_state: false,
            separates_recurrent_term: self.is_linear_before_reset(),
            second_stage: (!self.is_linear_before_reset()).then_some(SecondStage::Candidate),
        }
    }

    fn update(&self, mut args: UpdateArgs<'_>) {
        let UpdateArgs { backend, activations, .. } = args;
        if !self.is_linear_before_reset() {
            with_simd!(backend, |simd| for row in 0..args.row_count() {
                apply_reset_gate(simd, activations, args.row(row));
            });
        } else if activations.is_default {
            with_simd!(backend, |simd| for row in 0..args.row_count() {
                update_fused(simd, activations.limit, args.row(row));
            });
        } else {
            with_simd!(backend, |simd| for row in 0..args.row_count() {
                update_generic(simd, activations, args.row(row));
            });
        }
    }

    fn update_candidate(&self, mut args: UpdateArgs<'_>) {
        let UpdateArgs { backend, activations, .. } = args;
        with_simd!(backend, |simd| for row in 0..args.row_count() {
            apply_update_gate(simd, activations, args.row(row));
        });
    }
}

/// The default cell, as fractions of exponentials. Each of the two loops is short enough for
/// out-of-order execution to overlap its iterations. `output` holds n's pre-activation in between.
#[inline(always)]
fn update_fused<S: Simd>(simd: S, limit: f32, row: UpdateRow<'_>) {
    for block in 0..row.unit_block_count::<S>() {
        let exponent = to_sigmoid_exponent(simd, sum_terms(simd, &row, block, RESET_GATE), limit);
        let [inverse_r] = add_to_exp(simd, [exponent], [1.0]);
        let gated =
            simd.div(row.recurrent_accumulators.load(simd, block, CANDIDATE_GATE), inverse_r);
        let n = simd.add(row.accumulators.load(simd, block, CANDIDATE_GATE), gated);
        simd.write(&mut row.output[block * S::LANES..], n);
    }
    for block in 0..row.unit_block_count::<S>() {
        let unit = block * S::LANES;
        let exponents = [
            to_sigmoid_exponent(simd, sum_terms(simd, &row, block, UPDATE_GATE), limit),
            to_tanh_exponent(simd, simd.read(&row.output[unit..]), limit),
        ];
        // With z = 1 / (1 + odds), h′ = (odds · n + h) / (odds + 1).
        let [odds, expm1_n] = add_to_exp(simd, exponents, [-0.0, -1.0]);
        let n = simd.div(expm1_n, simd.add(expm1_n, simd.splat(2.0)));
        let numerator = simd.mul_add(odds, n, simd.read(&row.previous_h[unit..]));
        let h = simd.div(numerator, simd.add(odds, simd.splat(1.0)));
        simd.write(&mut row.output[unit..], flush_to_zero(simd, h));
    }
}

#[inline(always)]
fn update_generic<S: Simd>(simd: S, activations: &Activations, row: UpdateRow<'_>) {
    for block in 0..row.unit_block_count::<S>() {
        let unit = block * S::LANES;
        let r = activations.apply(simd, 0, sum_terms(simd, &row, block, RESET_GATE));
        let z = activations.apply(simd, 0, sum_terms(simd, &row, block, UPDATE_GATE));
        let recurrent_term = row.recurrent_accumulators.load(simd, block, CANDIDATE_GATE);
        let n = simd.mul_add(r, recurrent_term, row.accumulators.load(simd, block, CANDIDATE_GATE));
        let (n, h) = (activations.apply(simd, 1, n), simd.read(&row.previous_h[unit..]));
        simd.write(&mut row.output[unit..], interpolate(simd, z, n, h));
    }
}

/// The first of two stages: writes `r · h` to `output`, and z to `unit_state`.
#[inline(always)]
fn apply_reset_gate<S: Simd>(simd: S, activations: &Activations, row: UpdateRow<'_>) {
    for block in 0..row.unit_block_count::<S>() {
        let unit = block * S::LANES;
        let r = activations.apply(simd, 0, row.accumulators.load(simd, block, RESET_GATE));
        let z = activations.apply(simd, 0, row.accumulators.load(simd, block, UPDATE_GATE));
        let reset_h = simd.mul(r, simd.read(&row.previous_h[unit..]));
        simd.write(&mut row.output[unit..], flush_to_zero(simd, reset_h));
        simd.write(&mut row.unit_state[unit..], z);
    }
}

/// The second of two stages: computes n, and h from it.
#[inline(always)]
fn apply_update_gate<S: Simd>(simd: S, activations: &Activations, row: UpdateRow<'_>) {
    for block in 0..row.unit_block_count::<S>() {
        let unit = block * S::LANES;
        let n = activations.apply(simd, 1, row.accumulators.load(simd, block, 0));
        let (z, h) = (simd.read(&row.unit_state[unit..]), simd.read(&row.previous_h[unit..]));
        simd.write(&mut row.output[unit..], interpolate(simd, z, n, h));
    }
}

/// The pre-activation of r or z, from the separate input and recurrent terms.
#[inline(always)]
fn sum_terms<S: Simd>(simd: S, row: &UpdateRow<'_>, block: usize, gate: usize) -> S::Vector {
    let recurrent_term = row.recurrent_accumulators.load(simd, block, gate);
    simd.add(row.accumulators.load(simd, block, gate), recurrent_term)
}

/// `(1 − z) · n + z · h`, which is exactly h for z = 1, so that a held state does not drift.
#[inline(always)]
fn interpolate<S: Simd>(simd: S, z: S::Vector, n: S::Vector, h: S::Vector) -> S::Vector {
    flush_to_zero(simd, simd.mul_add(z, h, simd.mul(simd.sub(simd.splat(1.0), z), n)))
}
