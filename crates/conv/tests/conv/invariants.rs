//! Properties of every layer: reproducibility, confinement of outliers, and Winograd's error bound.

use crate::case::Case;
use crate::problem::{Problem, Tiles, Variant, WINOGRAD_BOUND};
use crate::strategies::{
    any_case, large_sizes, pixelwise_case, pointwise_nchw_case, small_sizes, subpixel_case,
};
use conv::Algorithm;
use proptest::prelude::*;
use rayon::prelude::*;
use test_support::epilogue::EpilogueCase;
use test_support::{
    assert_bitwise_equal, assert_close, create_config, is_reduced_effort, random_in, run_in_pool,
};
use tilework_core::CpuProfile;

/// Checks that setting the inputs at `indices` to `value` affects only the windows that contain them.
pub fn check_outlier_confinement(case: Case, indices: &[usize], value: f32, tiles: Tiles) {
    let case = Case {
        epilogue: EpilogueCase::NONE,
        has_batch_norm: false,
        has_output_scale: false,
        ..case
    };
    let mut problem = Problem::new(case);
    problem.x = random_in(0.5..1.5, problem.x.len(), 1);
    let clean_sums = problem.compute_sums();
    let max_clean_magnitude = clean_sums.iter().map(|sum| sum.magnitude).fold(0.0, f64::max);
    indices.iter().for_each(|&index| problem.x[index] = value);
    let sums = problem.compute_sums();
    let max_magnitude =
        sums.iter().map(|sum| sum.magnitude).filter(|m| m.is_finite()).fold(0.0, f64::max);
    let expected = sums.into_iter().zip(clean_sums).map(|(sum, clean)| match sum == clean {
        true => (clean.value, WINOGRAD_BOUND * max_clean_magnitude),
        false => (sum.value, WINOGRAD_BOUND * max_magnitude),
    });
    let expected: Vec<_> = expected.collect();
    for variant in problem.list_variants(tiles) {
        assert_close(
            &problem.run(&*problem.build(variant)),
            expected.iter().copied(),
            (variant, value),
        );
    }
}

/// Checks that the thread count, the batch, the cache sizes and earlier calls change no bit.
fn check_reproducibility(case: Case, thread_count: usize, tile: usize) {
    let problem = Problem::new(case.clone());
    let mut last_sample = case.clone();
    last_sample.input_shape[0] = 1;
    let mut last_sample = Problem::new(last_sample);
    for (sample, batch) in
        [(&mut last_sample.x, &problem.x), (&mut last_sample.residual, &problem.residual)]
    {
        *sample = batch[batch.len() - sample.len()..].to_vec();
    }
    let mut all_nan = Problem::new(case);
    all_nan.x.fill(f32::NAN);
    for variant in problem.list_variants(Tiles::One(tile)) {
        let layer = &*problem.build(variant);
        let (expected, sample) = run_in_pool(1, || {
            all_nan.run(layer);
            (problem.run(layer), last_sample.run(layer))
        });
        assert_bitwise_equal(
            &run_in_pool(thread_count, || problem.run(layer)),
            &expected,
            (variant, "threads"),
        );
        assert_bitwise_equal(
            &sample,
            &expected[expected.len() - sample.len()..],
            (variant, "batch"),
        );
        for profile in [&CpuProfile::SMALLEST_CACHES, &CpuProfile::LARGEST_CACHES] {
            let actual = profile.scope(|| problem.run(&*problem.build(variant)));
            assert_bitwise_equal(&actual, &expected, (variant, profile));
        }
    }
}

proptest! {
    #![proptest_config(create_config(250))]

    #[test]
    fn an_outlier_affects_only_its_windows(
        case in any_case(small_sizes()),
        index in any::<prop::sample::Index>(),
        value in prop::sample::select(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e30, -1e6, 1e4][..]),
        tile in 0..1000usize,
    ) {
        let index = index.index(case.input_shape.iter().product());
        check_outlier_confinement(case, &[index], value, Tiles::One(tile));
    }
}

proptest! {
    #![proptest_config(create_config(40))]

    #[test]
    fn results_are_independent_of_threads_batch_and_cache_sizes(
        case in prop_oneof![
            4 => any_case(large_sizes()),
            2 => any_case(small_sizes()),
            1 => pixelwise_case(),
            1 => subpixel_case(),
            1 => pointwise_nchw_case(),
        ],
        (thread_count, tile) in (2..=7usize, 0..1000usize),
    ) {
        check_reproducibility(case, thread_count, tile);
    }

    #[test]
    fn results_with_outliers_are_independent_of_threads(
        case in any_case(large_sizes()),
        (thread_count, tile) in (2..=7usize, 0..1000usize),
    ) {
        // Magnitudes over several decades put some tiles just beyond Winograd's dynamic range.
        let mut problem = Problem::new(case);
        let exponents = random_in(0.0..12.0, problem.x.len(), 8);
        problem.x.iter_mut().zip(exponents).step_by(499).for_each(|(x, exponent)| *x *= exponent.exp());
        for variant in problem.list_variants(Tiles::One(tile)) {
            let layer = &*problem.build(variant);
            let run_on = |thread_count| run_in_pool(thread_count, || problem.run(layer));
            assert_bitwise_equal(&run_on(thread_count), &run_on(1), variant);
        }
    }
}

/// Every window contains the outlier, so no tile falls back.
#[test]
fn winograd_meets_its_error_bound_on_an_outlier_under_a_large_kernel() {
    for index in (0..12).map(|pixel| pixel * 13) {
        check_outlier_confinement(
            Case::new_2d([1, 15, 4, 3], 33, [7, 7], 3),
            &[index],
            -1e6,
            Tiles::Largest,
        );
    }
}

#[test]
fn a_reduction_of_several_k_blocks_is_independent_of_cache_sizes() {
    check_reproducibility(Case::new_2d([2, 300, 6, 7], 40, [3, 3], 1), 3, 5);
}

/// The first calls race to pack the weights, in a pool whose threads are all callers.
#[test]
fn one_layer_serves_many_sizes_inside_a_parallel_iterator() {
    let channels = if is_reduced_effort() { 16 } else { 96 };
    let problems = [3, 20, 7, 20, 1, 12, 20, 7]
        .map(|size| Problem::new(Case::new_2d([1, channels, size, size], channels, [3, 3], 1)));
    for thread_count in [1, 4] {
        let shared = &*problems[0].build(Variant::default());
        let results: Vec<_> = run_in_pool(thread_count, || {
            problems.par_iter().map(|problem| problem.run(shared)).collect()
        });
        for (result, problem) in results.iter().zip(&problems) {
            assert_bitwise_equal(
                result,
                &problem.run(&*problem.build(Variant::default())),
                problem.case.size(),
            );
        }
    }
}

/// Trained layers have non-negative inputs, and smooth filters whose terms cancel.
#[test]
fn winograd_meets_its_error_bound_on_deep_layers() {
    let channels = if is_reduced_effort() { 32 } else { 512 };
    let cases =
        [3, 5].map(|kernel| Case::new_2d([1, channels, 12, 12], 8, [kernel; 2], kernel / 2));
    for case in cases.into_iter().chain([Case::new_3d([1, channels / 2, 3, 8, 8], 8, [3; 3], 1)]) {
        let mut problem = Problem::new(case);
        problem.check(Tiles::All);
        problem.x.iter_mut().for_each(|x| *x = x.max(0.0));
        problem.check(Tiles::All);

        problem.x = random_in(99.0..101.0, problem.x.len(), 1);
        problem.weights.as_chunks_mut().0.iter_mut().for_each(|[first, second]| *second = -*first);
        let sums = problem.compute_sums();
        let tolerance = WINOGRAD_BOUND * sums.iter().map(|sum| sum.magnitude).fold(0.0, f64::max);
        for variant in problem.list_variants(Tiles::All) {
            if variant.algorithm != Some(Algorithm::Direct) {
                let expected = sums.iter().map(|sum| (sum.value, tolerance));
                assert_close(&problem.run(&*problem.build(variant)), expected, variant);
            }
        }
    }
}
