//! What a layer allocates, what memory it accesses, and what it does when an allocation fails.

use std::assert_matches;

use lstm_mpi::{Direction, Error, Isa};
use proptest::prelude::*;
use test_support::reference::RecurrentKind;
use test_support::{
    Guard, Guarded, assert_bitwise_equal, count_allocations, create_config, fail_each_allocation,
    is_reduced_effort, run_in_pool,
};

use crate::batch::{Batch, BatchShape, any_batch};
use crate::model::Model;
use crate::spec::{Spec, TestCell, any_spec};

test_each_kind! {
    repeated_calls_do_not_allocate,
    operands_may_adjoin_an_inaccessible_page,
    scratch_is_independent_of_sequence_length_and_batch_size,
    packed_weights_contain_no_zero_blocks,
    clone_shares_the_packed_weights,
    allocation_failure_in_build_is_an_error,
    allocation_failure_in_a_call_leaves_output_and_state_unmodified,
}

fn repeated_calls_do_not_allocate<C: TestCell>(kind: RecurrentKind) {
    proptest!(create_config(40), |(spec in any_spec(kind), shape in any_batch())| {
        let layer = Model::random(&spec).build::<C>(Isa::best());
        let batch = Batch::random(&spec, &shape);
        let (x, mut state) = (batch.view(&batch.x, spec.input_size), layer.state(shape.size)?);
        let step_output_len = shape.size * spec.output_size();
        let mut y = vec![0.0; shape.step_count * step_output_len];
        let mut call_each_method = || {
            layer.forward_into(x, &mut y).unwrap();
            layer.forward_with_state(x, &mut state, &mut y).unwrap();
            if spec.direction == Direction::Forward && shape.step_count > 0 {
                layer.stream(x, &mut state, &mut y).unwrap();
                let first_step = &batch.x[..shape.size * spec.input_size];
                layer.step(first_step, &mut state, &mut y[..step_output_len]).unwrap();
            }
        };
        let ((), allocations) = run_in_pool(1, || {
            call_each_method();
            count_allocations(call_each_method)
        });
        prop_assert_eq!(allocations.count, 0);
    });
}

fn operands_may_adjoin_an_inaccessible_page<C: TestCell>(kind: RecurrentKind) {
    proptest!(create_config(40), |(spec in any_spec(kind), shape in any_batch())| {
        let projection = Some(spec.hidden_size);
        let spec = Spec { has_bias: true, ..spec }.with_lstm_options(projection, true);
        let (model, batch) = (Model::random(&spec), Batch::random(&spec, &shape));
        for (isa, guard) in Isa::available().flat_map(|isa| Guard::BOTH.map(|guard| (isa, guard))) {
            let tensors = model.cells.iter().flat_map(|cell| {
                let optional = [&cell.bias, &cell.recurrent_bias, &cell.projection];
                let required = [&cell.input, &cell.recurrent].into_iter();
                required.chain(optional.into_iter().flatten()).chain(cell.peepholes.iter().flatten())
            });
            let copies: Vec<_> =
                tensors.map(|tensor| (tensor.as_ptr(), Guarded::new(tensor, guard))).collect();
            let builder = model.builder_with::<C>(|tensor| {
                &copies.iter().find(|(address, _)| *address == tensor.as_ptr()).unwrap().1
            });
            let expected = model.build::<C>(isa).forward(batch.view(&batch.x, spec.input_size))?;
            let x = Guarded::new(&batch.x, guard);
            let mut y = Guarded::new(&vec![0.0; expected.len()], guard);
            builder.isa(isa).build()?.forward_into(batch.view(&x, spec.input_size), &mut y)?;
            assert_bitwise_equal(&y, &expected, (isa, guard));
        }
    });
}

fn scratch_is_independent_of_sequence_length_and_batch_size<C: TestCell>(kind: RecurrentKind) {
    let large = if is_reduced_effort() { 2000 } else { 20_000 };
    for (layer_count, direction) in [(2, Direction::Reverse), (1, Direction::Bidirectional)] {
        let spec = Spec::new(kind, 4, 8).stacked(layer_count, direction);
        let layer = Model::random(&spec).build::<C>(Isa::best());
        let measure_scratch = |step_count, batch_size| {
            let batch = Batch::random(&spec, &BatchShape::new(step_count, batch_size));
            let mut y = vec![0.0; step_count * batch_size * spec.output_size()];
            let forward = || layer.forward_into(batch.view(&batch.x, 4), &mut y).unwrap();
            run_in_pool(1, || count_allocations(forward)).1.peak_bytes
        };
        assert_eq!(measure_scratch(large, 1), measure_scratch(large / 2, 1));
        assert_eq!(measure_scratch(1, large), measure_scratch(1, large / 2));
    }
}

/// The kernels multiply by every packed weight, so this also bounds the multiplications.
fn packed_weights_contain_no_zero_blocks<C: TestCell>(kind: RecurrentKind) {
    let checkpoint_bytes = size_of::<f32>() * kind.gate_count() * 128 * (64 + 128 + 2);
    for layer in Model::random(&Spec::new(kind, 64, 128)).build_for_each_isa::<C>() {
        assert!(
            layer.packed_bytes() <= checkpoint_bytes,
            "{}: {}",
            layer.isa(),
            layer.packed_bytes()
        );
    }
}

fn clone_shares_the_packed_weights<C: TestCell>(kind: RecurrentKind) {
    let spec = Spec::new(kind, 5, 20);
    let layer = Model::random(&spec).build::<C>(Isa::best());
    let batch = Batch::random(&spec, &BatchShape::new(3, 2));
    let expected = batch.run(&layer);
    let (clone, allocations) = count_allocations(|| layer.clone());
    assert_eq!(allocations.count, 0);
    drop(layer);
    let actual = run_in_pool(1, move || batch.run(&clone));
    actual.assert_bitwise_equal(&expected, "clone");
}

fn allocation_failure_in_build_is_an_error<C: TestCell>(kind: RecurrentKind) {
    let wide = Spec::new(kind, 3, 520).with_lstm_options(Some(2), true);
    let deep = Spec::new(kind, 1, 1).stacked(150, Direction::Bidirectional);
    for model in [wide, deep].iter().map(Model::random) {
        for result in fail_each_allocation(|| model.builder::<C>().build()) {
            assert_matches!(result, Err(Error::OutOfMemory { .. }));
        }
    }
}

fn allocation_failure_in_a_call_leaves_output_and_state_unmodified<C: TestCell>(
    kind: RecurrentKind,
) {
    // Each layer of the stack is a separate pass, and writes its part of the state.
    let spec = Spec::new(kind, 3, 40).stacked(3, Direction::Bidirectional);
    let layer = Model::random(&spec).build::<C>(Isa::best());
    let batch = Batch::random(&spec, &BatchShape::new(20, 9));
    let x = batch.view(&batch.x, spec.input_size);
    let (mut state, mut y) = (layer.state(batch.size).unwrap(), vec![7.0; 20 * 9 * 80]);
    let attempts = fail_each_allocation(|| {
        let result = layer.forward_with_state(x, &mut state, &mut y);
        let is_state_zero = state.h().iter().chain(state.c()).all(|&value| value == 0.0);
        (result, is_state_zero && y.iter().all(|&value| value == 7.0))
    });
    for (result, is_unmodified) in attempts {
        assert_matches!(result, Err(Error::OutOfMemory { .. }));
        assert!(is_unmodified);
    }
    for result in fail_each_allocation(|| layer.state(batch.size).and_then(|_| layer.forward(x))) {
        assert_matches!(result, Err(Error::OutOfMemory { .. }));
    }
}
