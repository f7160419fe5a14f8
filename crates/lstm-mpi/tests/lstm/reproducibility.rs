//! A sequence's result is bitwise identical whatever the threads, caches, batch and chunking.

use lstm_mpi::{CellWeights, Direction, Isa, Precision, Sequences, bf16, f16};
use proptest::prelude::*;
use rayon::prelude::*;
use test_support::reference::RecurrentKind;
use test_support::{assert_bitwise_equal, create_config, is_reduced_effort, run_in_pool};
use tilework_core::CpuProfile;

use crate::batch::{Batch, BatchShape, any_batch};
use crate::model::Model;
use crate::spec::{Spec, TestCell, any_spec};

test_each_kind! {
    across_thread_counts,
    inside_a_busy_pool,
    across_cache_sizes,
    alone_and_in_a_batch,
    whole_and_in_chunks,
    with_fused_steps_and_step_by_step,
    with_weights_rounded_to_half_precision,
    with_weights_given_in_half_precision,
}

/// Runs `work` with `thread_count` threads, planned as if each had a core.
fn run_on_cores<R: Send>(thread_count: usize, work: impl FnOnce() -> R + Send) -> R {
    run_in_pool(thread_count, || CpuProfile::ZEN3.scope(work))
}

/// Layers and batches with enough work for each kind of parallelism.
fn list_parallel_cases(kind: RecurrentKind) -> Vec<(Spec, BatchShape)> {
    let (hidden_size, step_count) = if is_reduced_effort() { (200, 4) } else { (330, 12) };
    let wide = Spec::new(kind, 30, hidden_size);
    let create_ragged_batch = |size| {
        BatchShape::new(step_count, size)
            .with_lengths(|sample| step_count - sample % (step_count + 1))
    };
    let projected = wide.clone().with_lstm_options(Some(100), true);
    vec![
        (wide.clone(), BatchShape::new(4 * step_count, 1)),
        (projected.stacked(2, Direction::Forward), create_ragged_batch(5)),
        (wide.stacked(2, Direction::Bidirectional), create_ragged_batch(2)),
        (Spec::new(kind, 9, 24).stacked(1, Direction::Reverse), create_ragged_batch(150)),
    ]
}

fn across_thread_counts<C: TestCell>(kind: RecurrentKind) {
    for (spec, shape) in list_parallel_cases(kind) {
        let batch = Batch::random(&spec, &shape);
        for layer in Model::random(&spec).build_for_each_isa::<C>() {
            let expected = run_in_pool(1, || batch.run(&layer));
            batch.run(&layer).assert_bitwise_equal(&expected, ("outside a pool", &spec));
            for thread_count in 2..=7 {
                let actual = run_on_cores(thread_count, || batch.run(&layer));
                actual.assert_bitwise_equal(&expected, (thread_count, &spec));
            }
        }
    }
}

fn inside_a_busy_pool<C: TestCell>(kind: RecurrentKind) {
    for (spec, shape) in list_parallel_cases(kind) {
        let layer = Model::random(&spec).build::<C>(Isa::best());
        let batch = Batch::random(&spec, &shape);
        let expected = run_in_pool(1, || batch.run(&layer));
        let check_call = |index| batch.run(&layer).assert_bitwise_equal(&expected, (index, &spec));
        run_in_pool(3, || (0..8).into_par_iter().for_each(check_call));
    }
}

/// The input is longer than any K block, and R exceeds the smallest L2.
fn across_cache_sizes<C: TestCell>(kind: RecurrentKind) {
    const HALF_L2: CpuProfile = CpuProfile { l2_bytes: 256 << 10, ..CpuProfile::ZEN3 };
    let spec = Spec::new(kind, 2100, if is_reduced_effort() { 70 } else { 270 });
    let model = Model::random(&spec);
    for isa in Isa::available() {
        for shape in [BatchShape::new(1, 1), BatchShape::new(3, 8)] {
            let batch = Batch::random(&spec, &shape);
            let build_and_run = || batch.run(&model.build::<C>(isa));
            let expected = CpuProfile::ZEN3.scope(build_and_run);
            for profile in [&CpuProfile::SMALLEST_CACHES, &HALF_L2, &CpuProfile::LARGEST_CACHES] {
                profile
                    .scope(build_and_run)
                    .assert_bitwise_equal(&expected, (isa, profile.l2_bytes));
            }
        }
    }
}

fn alone_and_in_a_batch<C: TestCell>(kind: RecurrentKind) {
    proptest!(create_config(40), |(spec in any_spec(kind), batch_size in 2..100_usize)| {
        let sequence_len = 3 * spec.input_size;
        let x = test_support::random(batch_size * sequence_len, 1);
        for layer in Model::random(&spec).build_for_each_isa::<C>() {
            let forward = |x: &[f32]| {
                let shape = [x.len() / sequence_len, 3, spec.input_size];
                layer.forward(Sequences::batch_first(x, shape).unwrap()).unwrap()
            };
            let expected: Vec<f32> = x.chunks(sequence_len).flat_map(forward).collect();
            assert_bitwise_equal(&forward(&x), &expected, layer.isa());
        }
    });
}

/// Streams `batch` in chunks of `chunk_len` steps, and compares the result with one whole call.
fn assert_streaming_is_exact<C: TestCell>(model: &Model, batch: &Batch, chunk_len: usize) {
    let spec = &model.spec;
    let (x_step_len, y_step_len) = (batch.size * spec.input_size, batch.size * spec.output_size());
    for layer in model.build_for_each_isa::<C>() {
        let actual =
            batch.run_with(layer.state(batch.size).unwrap(), spec.output_size(), |state, y| {
                let y_chunks = y.chunks_mut(chunk_len * y_step_len);
                for (x, y) in batch.x.chunks(chunk_len * x_step_len).zip(y_chunks) {
                    let shape = [x.len() / x_step_len, batch.size, spec.input_size];
                    let chunk = Sequences::time_major(x, shape).unwrap();
                    match chunk.steps() {
                        1 => layer.step(x, state, y).unwrap(),
                        _ => layer.stream(chunk, state, y).unwrap(),
                    }
                }
            });
        actual.assert_bitwise_equal(&run_in_pool(1, || batch.run(&layer)), (layer.isa(), spec));
    }
}

fn whole_and_in_chunks<C: TestCell>(kind: RecurrentKind) {
    let cases = (any_spec(kind), 1..5_usize, 1..6_usize);
    proptest!(create_config(40), |((spec, batch_size, chunk_len) in cases)| {
        let spec = Spec { direction: Direction::Forward, ..spec };
        let batch = Batch::random(&spec, &BatchShape::new(11, batch_size));
        assert_streaming_is_exact::<C>(&Model::random(&spec), &batch, chunk_len);
    });
}

/// R has two to four block rows here, so a whole call fuses pairs of steps and `step` cannot.
fn with_fused_steps_and_step_by_step<C: TestCell>(kind: RecurrentKind) {
    for (hidden_size, step_count, batch_size) in [(128, 6, 1), (200, 5, 2), (300, 7, 5)] {
        let spec = Spec::new(kind, 3, hidden_size);
        let model = Model::random(&spec);
        let batch = Batch::random(&spec, &BatchShape::new(step_count, batch_size));
        assert_streaming_is_exact::<C>(&model, &batch, 1);
        let expected = model.run_reference(&batch);
        for layer in model.build_for_each_isa::<C>() {
            batch.run(&layer).assert_close(&expected, (layer.isa(), hidden_size));
        }
    }
}

fn with_weights_rounded_to_half_precision<C: TestCell>(kind: RecurrentKind) {
    proptest!(create_config(40), |(spec in any_spec(kind), shape in any_batch())| {
        let (model, batch) = (Model::random(&spec).round_to_half(), Batch::random(&spec, &shape));
        for isa in Isa::available() {
            let expected = batch.run(&model.build::<C>(isa));
            for precision in [Precision::F16, Precision::Bf16] {
                let layer = model.builder::<C>().isa(isa).round_to(precision).build()?;
                batch.run(&layer).assert_bitwise_equal(&expected, (isa, precision));
            }
        }
    });
}

fn with_weights_given_in_half_precision<C: TestCell>(kind: RecurrentKind) {
    let spec = Spec { has_bias: false, ..Spec::new(kind, 70, 64) };
    let model = Model::random(&spec).round_to_half();
    let batch = Batch::random(&spec, &BatchShape::new(4, 2));
    let input: Vec<_> = model.cells[0].input.iter().copied().map(f16::from_f32).collect();
    let recurrent: Vec<_> = model.cells[0].recurrent.iter().copied().map(bf16::from_f32).collect();
    for single in model.build_for_each_isa::<C>() {
        let builder = spec.builder::<C>().weights(CellWeights::new(&input, &recurrent));
        let half = builder.isa(single.isa()).build().unwrap();
        batch.run(&half).assert_bitwise_equal(&batch.run(&single), single.isa());
        assert!(half.packed_bytes() < single.packed_bytes() * 11 / 20);
    }
}
