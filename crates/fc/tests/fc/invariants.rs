//! The reproducibility and the memory behavior of `Linear`.

use crate::case::Case;
use fc::{BatchNorm, Error, Isa, Linear, MatMut, MatRef, Precision, Residual, Result};
use proptest::prelude::*;
use rayon::prelude::*;
use std::assert_matches;
use test_support::matrices::large_sizes;
use test_support::{
    assert_bitwise_equal, count_allocations, create_config, fail_each_allocation,
    is_reduced_effort, random, run_in_pool,
};
use tilework_core::CpuProfile;

proptest! {
    #![proptest_config(create_config(50))]

    #[test]
    fn results_do_not_depend_on_the_thread_count(case in Case::any(large_sizes()), thread_count in 2..=7usize) {
        for layer in Isa::available().map(|isa| case.build_layer(isa)) {
            let compute_on = |thread_count| {
                case.compute_output(&layer, |call| run_in_pool(thread_count, || CpuProfile::ZEN3.scope(call)).unwrap())
            };
            assert_bitwise_equal(&compute_on(thread_count), &compute_on(1), layer.isa());
        }
    }

    #[test]
    fn results_do_not_depend_on_the_cache_sizes(case in Case::any(large_sizes())) {
        for isa in Isa::available() {
            let compute_with = |profile: &'static CpuProfile| {
                profile.scope(|| case.compute_output(&case.build_layer(isa), |call| call().unwrap()))
            };
            let expected = compute_with(&CpuProfile::LARGEST_CACHES);
            assert_bitwise_equal(&compute_with(&CpuProfile::SMALLEST_CACHES), &expected, isa);
        }
    }

    #[test]
    fn results_do_not_depend_on_the_batch(
        mut case in Case::any([2..101usize, 1..150usize, 1..150usize]),
        (is_deep, is_narrow) in (prop::bool::weighted(0.3), prop::bool::weighted(0.3)),
    ) {
        if is_deep {
            case.in_features *= 12;
        }
        if is_narrow {
            case.out_features = case.out_features / 12 + 1;
        }
        let input = case.generate_input();
        for layer in Isa::available().map(|isa| case.build_layer(isa)) {
            // This also shares one layer between the tasks of a parallel iterator.
            let rows = input.par_chunks(case.in_features);
            let expected: Vec<_> = rows.flat_map_iter(|row| layer.forward(row).unwrap()).collect();
            assert_bitwise_equal(&layer.forward(&input)?, &expected, layer.isa());
        }
    }

    #[test]
    fn warm_calls_allocate_nothing(case in Case::any(large_sizes())) {
        case.compute_output(&case.build_layer(Isa::best()), |call| run_in_pool(1, || {
            call().unwrap();
            assert_eq!(count_allocations(|| call().unwrap()).1.count, 0);
        }));
    }
}

#[test]
fn clones_allocate_nothing_and_outlive_the_original() -> Result<()> {
    let layer = Linear::builder(&[1.0, 2.0], [1, 2]).bias(&[0.5]).build()?;
    let (clone, allocations) = count_allocations(|| layer.clone());
    drop(layer);
    assert_eq!((allocations.count, clone.forward(&[3.0, 4.0])?), (0, vec![11.5]));
    Ok(())
}

#[test]
fn allocation_failures_are_errors() {
    let (weights, ones) = (random(600 * 40, 1), vec![1.0; 600]);
    let batch_norm =
        BatchNorm { scale: &ones, bias: &ones, mean: &ones, variance: &ones, epsilon: 0.0 };
    for precision in [Precision::F32, Precision::F16] {
        let builder =
            Linear::builder(&weights, [600, 40]).batch_norm(batch_norm).round_to(precision);
        for result in fail_each_allocation(|| builder.clone().build()?.forward(&weights[..400])) {
            assert_matches!(result, Err(Error::OutOfMemory { .. }));
        }
    }
}

/// Column-major operands, and a residual that the kernel would overwrite, all need scratch.
fn call_with_scratch(layer: &Linear, input: &[f32], output: &mut [f32]) -> Result<()> {
    let batch = output.len() / layer.out_features();
    let input = MatRef::col_major(input, [batch, layer.in_features()])?;
    let output = MatMut::col_major(output, [batch, layer.out_features()])?;
    layer.forward_residual_into(input, Residual::OutputAfter, output)
}

fn build_tanh_layer(out_features: usize, in_features: usize) -> Linear {
    let weights = random(out_features * in_features, 1);
    Linear::builder(&weights, [out_features, in_features])
        .activation(fc::Activation::Tanh)
        .build()
        .unwrap()
}

#[test]
fn allocation_failures_leave_the_output_unmodified() {
    let (layer, input, mut output) =
        (build_tanh_layer(40, 600), random(300 * 600, 2), vec![7.0; 300 * 40]);
    let outcomes = fail_each_allocation(|| {
        (call_with_scratch(&layer, &input, &mut output), output.iter().all(|&value| value == 7.0))
    });
    for outcome in outcomes {
        assert_matches!(outcome, (Err(Error::OutOfMemory { .. }), true));
    }
}

#[test]
fn scratch_is_bounded_for_any_shape() {
    let (long, profile) = (if is_reduced_effort() { 20_000 } else { 300_000 }, &CpuProfile::ZEN3);
    for [batch, out_features, in_features] in [[long, 8, 8], [8, long, 8], [8, 8, long]] {
        let layer = build_tanh_layer(out_features, in_features);
        let (input, mut output) = (random(batch * in_features, 2), vec![0.0; batch * out_features]);
        let call = || count_allocations(|| call_with_scratch(&layer, &input, &mut output).unwrap());
        let ((), allocations) = run_in_pool(1, || profile.scope(call));
        assert!(allocations.peak_bytes <= 4 * profile.l2_bytes, "{allocations:?} for {layer:?}");
    }
}
