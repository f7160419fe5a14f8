use std::panic::{AssertUnwindSafe, catch_unwind};

use cluster::{BatchRunner, Error, Isa, World};
use test_support::assert_error_names_rank;

use crate::{get_faulty_rank, is_faulty_rank};

/// A layer from three `u16` to two `f64`.
fn run_layer(input: &[u16], output: &mut [f64]) -> Result<(), String> {
    assert_eq!(input.len() / 3, output.len() / 2);
    for (x, y) in input.chunks(3).zip(output.chunks_mut(2)) {
        y.copy_from_slice(&[f64::from(x[0] + x[1]), f64::from(x[2]) / 4.0]);
    }
    Ok(())
}

struct Problem {
    input: Vec<u16>,
    /// Filled with -1.
    output: Vec<f64>,
    expected: Vec<f64>,
}

fn create_problem(sample_count: usize) -> Problem {
    let input: Vec<u16> = (0..3 * sample_count as u16).collect();
    let mut expected = vec![0.0; 2 * sample_count];
    run_layer(&input, &mut expected).unwrap();
    Problem { input, output: vec![-1.0; 2 * sample_count], expected }
}

fn count_local_samples(world: &World, batch: usize) -> usize {
    if world.is_root() { batch } else { 0 }
}

pub fn every_sample_is_computed_once(world: &World) {
    for chunk in [1, 2, 100] {
        let mut runner = BatchRunner::new(world, 3, 2).chunk(chunk);
        for batch in [0, 1, 2, 6, 31, 8] {
            let Problem { input, mut output, expected } =
                create_problem(count_local_samples(world, batch));
            let mut computed_count = 0;
            let counting_layer = |x: &[u16], y: &mut [f64]| {
                assert!(x.len() / 3 <= chunk || world.ranks() == 1);
                computed_count += x.len() / 3;
                run_layer(x, y)
            };
            runner.run(batch, &input, &mut output, counting_layer).unwrap();
            assert_eq!(output, expected);
            assert_eq!(computed_count, world.partition(batch).range(world.rank()).len());
        }
    }
}

pub fn large_parts_are_divided_into_chunks(world: &World) {
    let (batch, len) = (2 * world.ranks(), 8 << 20);
    let samples = 0..count_local_samples(world, batch) as u8;
    let input: Vec<u8> =
        samples.clone().map(|sample| vec![sample; len]).collect::<Vec<_>>().concat();
    let mut output = vec![0; samples.len()];
    let mut call_count = 0;
    let copy_last_bytes = |x: &[u8], y: &mut [u8]| {
        call_count += 1;
        y.iter_mut().zip(x.chunks(len)).for_each(|(y, x)| *y = x[len - 1]);
        Ok::<_, String>(())
    };
    BatchRunner::new(world, len, 1).run(batch, &input, &mut output, copy_last_bytes).unwrap();
    assert!(output.into_iter().eq(samples));
    assert_eq!(call_count, world.ranks().min(2));
}

pub fn resident_parts_may_be_uneven(world: &World) {
    let samples = world.rank() * 2 % 5;
    let Problem { input, mut output, expected } = create_problem(samples);
    BatchRunner::new(world, 3, 2).run_resident(samples, &input, &mut output, run_layer).unwrap();
    assert_eq!(output, expected);
}

pub fn invalid_batch_leaves_the_output_unmodified(world: &World) {
    let Problem { input, mut output, .. } = create_problem(count_local_samples(world, 9));
    let mut run = |input_len, batch| {
        BatchRunner::new(world, input_len, 2).run(batch, &input, &mut output, run_layer)
    };
    assert_error_names_rank(run(3, 8), 0, "input: expected 24 elements, got 27");
    if let rank @ 1.. = get_faulty_rank(world) {
        let is_faulty = is_faulty_rank(world);
        assert_error_names_rank(
            run(3, 9 + usize::from(is_faulty)),
            rank,
            "`batch`: expected 9, got 10",
        );
        assert_error_names_rank(run(3 + usize::from(is_faulty), 9), rank, "`input_len`");
    }
    assert!(output.iter().all(|&value| value == -1.0));
}

pub fn layer_error_reaches_every_rank(world: &World) {
    let (rank, is_faulty) = (get_faulty_rank(world), is_faulty_rank(world));
    let failing_layer = |x: &[u16], y: &mut [f64]| {
        if is_faulty { Err("injected error".into()) } else { run_layer(x, y) }
    };
    let mut runner = BatchRunner::new(world, 3, 2).chunk(1);
    let Problem { input, mut output, expected } = create_problem(count_local_samples(world, 20));
    assert_error_names_rank(
        runner.run(20, &input, &mut output, failing_layer),
        rank,
        "injected error",
    );
    assert_error_names_rank(
        runner.run_resident(1, &[0; 3], &mut [0.0; 2], failing_layer),
        rank,
        "injected error",
    );
    runner.run(20, &input, &mut output, run_layer).unwrap();
    assert_eq!(output, expected);
}

pub fn oversized_batches_are_errors(world: &World) {
    for (input_len, batch, chunk) in
        [(usize::MAX, 2, 1), (3, usize::MAX, 1), (1 << 50, 9, 1), (3, 0, 0)]
    {
        let mut runner = BatchRunner::new(world, input_len, 2).chunk(chunk);
        assert!(runner.run(batch, &[], &mut [], run_layer).is_err());
    }
    assert_eq!(
        BatchRunner::new(world, 0, 0).chunk(1).run(usize::MAX, &[], &mut [], run_layer),
        Ok(())
    );
}

/// Calls `run`, in which only the faulty rank's layer panics, and then checks the next calls.
fn assert_panic_poisons(world: &World, run: impl FnOnce(&dyn Fn()) -> Result<(), Error>) {
    let inject_panic = || assert!(!is_faulty_rank(world), "injected panic");
    let expected =
        Error::Panicked { rank: get_faulty_rank(world), message: "injected panic".into() };
    match catch_unwind(AssertUnwindSafe(|| run(&inject_panic))) {
        Ok(result) => assert_eq!((result, is_faulty_rank(world)), (Err(expected.clone()), false)),
        Err(_) => assert!(is_faulty_rank(world)),
    }
    let Problem { input, mut output, .. } = create_problem(count_local_samples(world, 20));
    let result = BatchRunner::new(world, 3, 2).run(20, &input, &mut output, run_layer);
    assert_eq!(result, Err(expected));
}

pub fn caught_panic_poisons_every_rank(world: &World) {
    let Problem { input, mut output, .. } = create_problem(count_local_samples(world, 30));
    assert_panic_poisons(world, |inject_panic| {
        BatchRunner::new(world, 3, 2).chunk(1).run(30, &input, &mut output, |x, y| {
            inject_panic();
            run_layer(x, y)
        })
    });
}

pub fn caught_resident_panic_poisons_every_rank(world: &World) {
    assert_panic_poisons(world, |inject_panic| {
        BatchRunner::new(world, 3, 2).run_resident(1, &[0; 3], &mut [0.0; 2], |x, y| {
            inject_panic();
            run_layer(x, y)
        })
    });
}

pub fn layer_cannot_call_the_world_during_transfers(world: &World) {
    let rank @ 1.. = get_faulty_rank(world) else { return };
    let Problem { input, mut output, .. } = create_problem(count_local_samples(world, 30));
    let layer =
        |_: &[u16], _: &mut [f64]| if is_faulty_rank(world) { world.barrier() } else { Ok(()) };
    let result = BatchRunner::new(world, 3, 2).chunk(1).run(30, &input, &mut output, layer);
    assert_error_names_rank(result, rank, &Error::NestedCall.to_string());
    world.barrier().unwrap();
}

pub fn different_instruction_sets_are_an_error(world: &World) {
    let rank @ 1.. = get_faulty_rank(world) else { return };
    let runner = BatchRunner::new(world, 3, 2);
    let other_isa = if Isa::best() == Isa::Portable { Isa::Avx2 } else { Isa::Portable };
    let mut runner = if is_faulty_rank(world) { runner.isa(other_isa) } else { runner };
    assert_error_names_rank(runner.run(0, &[], &mut [], run_layer), rank, "`isa`");
    assert_error_names_rank(runner.run_resident(0, &[], &mut [], run_layer), rank, "`isa`");
    assert_eq!(runner.isa(Isa::Portable).run(0, &[], &mut [], run_layer), Ok(()));
}

pub fn batch_is_validated_once_before_and_once_after(world: &World) {
    let Problem { input, mut output, .. } = create_problem(count_local_samples(world, 30));
    let mut runner = BatchRunner::new(world, 3, 2).chunk(1);
    let run = || runner.run(30, &input, &mut output, run_layer).unwrap();
    assert_eq!(world.endpoint().measure_traffic(run).round_count, 2);
}
