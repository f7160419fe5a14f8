//! Results against the f64 reference, on ordinary and on extreme values.

use lstm_mpi::{Direction, ElmanCell, Isa};
use proptest::prelude::*;
use test_support::reference::{OnnxActivation, RecurrentKind};
use test_support::{assert_bitwise_equal, create_config, is_reduced_effort, run_in_pool};

use crate::batch::{Batch, BatchShape, any_batch};
use crate::model::Model;
use crate::spec::{ACTIVATION_NAMES, RNN, Spec, TestCell, any_spec};

test_each_kind! {
    every_option_matches_the_reference,
    sizes_beyond_one_block_match_the_reference,
    default_initial_state_is_zero,
    padded_steps_output_zeros_and_preserve_the_state,
    extreme_gate_inputs_saturate,
    nan_affects_only_its_own_sequence_and_call,
    decaying_state_reaches_zero_without_subnormals,
}

#[track_caller]
fn assert_matches_reference<C: TestCell>(model: &Model, batch: &Batch) {
    let expected = model.run_reference(batch);
    for layer in model.build_for_each_isa::<C>() {
        batch.run(&layer).assert_close(&expected, (layer.isa(), &model.spec));
    }
}

fn every_option_matches_the_reference<C: TestCell>(kind: RecurrentKind) {
    proptest!(create_config(200), |(spec in any_spec(kind), shape in any_batch())| {
        assert_matches_reference::<C>(&Model::random(&spec), &Batch::random(&spec, &shape));
    });
}

fn sizes_beyond_one_block_match_the_reference<C: TestCell>(kind: RecurrentKind) {
    let bidirectional = Spec::new(kind, 3, 5).stacked(3, Direction::Bidirectional);
    let reverse =
        Spec::new(kind, 3, 5).stacked(2, Direction::Reverse).with_lstm_options(Some(4), false);
    let wide =
        if is_reduced_effort() { Spec::new(kind, 300, 40) } else { Spec::new(kind, 1100, 530) };
    for (spec, step_count, batch_size) in
        [(&bidirectional, 400, 2), (&reverse, 400, 2), (&bidirectional, 5, 300), (&wide, 3, 7)]
    {
        let shape = BatchShape::new(step_count, batch_size)
            .with_lengths(|sample| step_count - sample * 7 % (step_count + 1));
        let (model, batch) = (Model::random(spec), Batch::random(spec, &shape));
        run_in_pool(1, || assert_matches_reference::<C>(&model, &batch));
    }
}

/// A call without a state skips the first step's `R·h`, in one or several block rows and time blocks.
fn default_initial_state_is_zero<C: TestCell>(kind: RecurrentKind) {
    let ragged = BatchShape::new(5, 3).with_lengths(|sample| 5 - 2 * sample);
    for (hidden_size, shape) in [(9, ragged.clone()), (200, ragged), (200, BatchShape::new(1, 2))] {
        let spec = Spec::new(kind, 4, hidden_size).stacked(2, Direction::Bidirectional);
        let layer = Model::random(&spec).build::<C>(Isa::best());
        let mut batch = Batch::random(&spec, &shape);
        // This call leaves a non-zero state in the scratch.
        batch.run(&layer);
        batch.h.fill(0.0);
        batch.c.fill(0.0);
        let actual = layer.forward(batch.view(&batch.x, 4)).unwrap();
        assert_bitwise_equal(&actual, &batch.run(&layer).y, (hidden_size, &shape));
    }
}

fn padded_steps_output_zeros_and_preserve_the_state<C: TestCell>(kind: RecurrentKind) {
    const LENGTHS: [usize; 3] = [0, 3, 1];
    for direction in [Direction::Forward, Direction::Reverse, Direction::Bidirectional] {
        let spec = Spec::new(kind, 1, 6).stacked(2, direction);
        let shape = BatchShape::new(5, 3).with_lengths(|sample| LENGTHS[sample]);
        let (model, mut batch) = (Model::random(&spec), Batch::random(&spec, &shape));
        let padding_rows = (0..15).filter(|row| row / 3 >= LENGTHS[row % 3]);
        padding_rows.clone().for_each(|row| batch.x[row] = f32::NAN);
        assert_matches_reference::<C>(&model, &batch);

        let outputs = batch.run(&model.build::<C>(Isa::best()));
        let rows: Vec<_> = outputs.y.chunks(spec.output_size()).collect();
        assert!(padding_rows.flat_map(|row| rows[row]).all(|&value| value == 0.0));
        assert_eq!(outputs.h[..spec.h_size()], batch.h[..spec.h_size()]);
        assert_eq!(outputs.c[..spec.c_size()], batch.c[..spec.c_size()]);
    }
}

fn extreme_gate_inputs_saturate<C: TestCell>(kind: RecurrentKind) {
    let extremes = [-18.25, 89.0, -89.0, 3000.0, -3000.0, f32::INFINITY, f32::NEG_INFINITY];
    let spec = Spec { has_bias: false, ..Spec::new(kind, 1, 19) };
    let mut model = Model::random(&spec);
    // Across the units, the gates' input weights take every combination of signs.
    let select_sign = |row: usize| if (row % 19) >> (row / 19) & 1 == 1 { -1.0 } else { 1.0 };
    model.cells[0].input = (0..kind.gate_count() * 19).map(select_sign).collect();
    let mut batch = Batch::random(&spec, &BatchShape::new(3, extremes.len()));
    batch.x = extremes.repeat(3);
    batch.c.fill(0.0);
    assert_matches_reference::<C>(&model, &batch);
    for layer in model.build_for_each_isa::<C>() {
        assert!(batch.run(&layer).y.iter().all(|h| h.abs() <= 1.0), "{}", layer.isa());
    }
}

fn nan_affects_only_its_own_sequence_and_call<C: TestCell>(kind: RecurrentKind) {
    let spec = Spec { layer_count: 2, clip: Some(2.0), ..Spec::new(kind, 5, 21) };
    let (model, mut batch) = (Model::random(&spec), Batch::random(&spec, &BatchShape::new(4, 3)));
    let row = batch.row_index(1, 1);
    batch.x[row * spec.input_size] = f32::NAN;
    run_in_pool(1, || {
        assert_matches_reference::<C>(&model, &batch);
        assert_matches_reference::<C>(&model, &Batch::random(&spec, &BatchShape::new(3, 2)));
    });
}

fn decaying_state_reaches_zero_without_subnormals<C: TestCell>(kind: RecurrentKind) {
    let step_count = if is_reduced_effort() { 500 } else { 10_000 };
    for projection in [None, Some(3)] {
        let spec = Spec { has_bias: false, ..Spec::new(kind, 2, 11) };
        let spec = spec.with_lstm_options(projection, false);
        let mut model = Model::random(&spec);
        // An Elman RNN has no gate that damps it, so R itself must be a contraction.
        model.cells[0].recurrent.fill(if kind == RNN { -0.05 } else { -0.1 });
        let mut batch = Batch::random(&spec, &BatchShape::new(step_count, 1));
        batch.x.fill(0.0);
        for layer in model.build_for_each_isa::<C>() {
            let (outputs, isa) = (batch.run(&layer), layer.isa());
            assert!(!outputs.y.iter().any(|h| h.is_subnormal()), "{isa}");
            assert!(outputs.h.iter().chain(&outputs.c).all(|&value| value == 0.0), "{isa}");
        }
    }
}

/// With one step, a unit input weight and no other term, an RNN's output is its activation of x.
#[test]
fn every_activation_matches_the_reference_and_propagates_nan() {
    let small_inputs = (-200..=200).map(|index| index as f32 / 16.0);
    for x in [small_inputs.chain([f32::NAN]).collect(), vec![-3000.0, -89.0, 89.0, 600.0]] {
        for name in ACTIVATION_NAMES {
            let activations = vec![OnnxActivation { name, alpha: 0.75, beta: 0.25 }];
            let spec = Spec { has_bias: false, activations, ..Spec::new(RNN, 1, 1) };
            let mut model = Model::random(&spec);
            (model.cells[0].input[0], model.cells[0].recurrent[0]) = (1.0, 0.0);
            let batch = Batch::random(&spec, &BatchShape::new(1, x.len()));
            assert_matches_reference::<ElmanCell>(&model, &Batch { x: x.clone(), ..batch });
        }
    }
}
