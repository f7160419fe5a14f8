//! Inputs that have broken other libraries.

use crate::case::Case;
use gemm_pack::Isa;
use proptest::prelude::*;
use rayon::prelude::*;
use test_support::matrices::{large_sizes, small_sizes};
use test_support::{assert_bitwise_equal, assert_close, create_config, run_in_pool};

proptest! {
    #![proptest_config(create_config(200))]

    #[test]
    fn a_zero_beta_never_reads_c(case in Case::any(small_sizes())) {
        let problem = Case { beta: 0.0, ..case.without_epilogue() }.generate_problem();
        for isa in Isa::available() {
            prop_assert!(problem.run(isa).iter().all(|c| c.is_finite()), "{isa}");
        }
    }

    #[test]
    fn a_zero_alpha_never_reads_a_or_b(case in Case::any(small_sizes())) {
        let mut problem = Case { alpha: 0.0, ..case }.generate_problem();
        let expected = problem.compute_expected();
        problem.a.fill(f32::NAN);
        problem.b.fill(f32::INFINITY);
        for isa in Isa::available() {
            assert_close(&problem.run(isa), expected.iter().copied(), isa);
        }
    }

    #[test]
    fn an_empty_reduction_leaves_beta_c_and_the_epilogue(mut case in Case::any(small_sizes())) {
        case.sizes[2] = 0;
        case.generate_problem().assert_matches_f64();
    }

    #[test]
    fn a_nan_or_an_infinity_propagates_only_to_its_row_or_column(
        case in Case::any([1..20usize, 1..80usize, 1..70usize]),
        indices in any::<[prop::sample::Index; 2]>(),
        value in prop::sample::select(&[f32::NAN, f32::INFINITY][..]),
    ) {
        let mut problem = Case { alpha: 1.0, ..case.without_epilogue() }.generate_problem();
        *indices[0].get_mut(&mut problem.a) = value;
        *indices[1].get_mut(&mut problem.b) = value;
        problem.assert_matches_f64();
    }
}

proptest! {
    #![proptest_config(create_config(20))]

    #[test]
    fn stale_nan_in_scratch_reaches_no_later_call(case in Case::any(large_sizes())) {
        let mut with_nan = case.clone().generate_problem();
        with_nan.a.fill(f32::NAN);
        with_nan.b.fill(f32::NAN);
        let clean = Case { sizes: case.sizes.map(|size| size / 2 + 1), ..case }.generate_problem();
        for isa in Isa::available() {
            let after_nan = run_in_pool(1, || {
                with_nan.run(isa);
                clean.run(isa)
            });
            assert_bitwise_equal(&after_nan, &run_in_pool(1, || clean.run(isa)), isa);
        }
    }

    #[test]
    fn gemms_run_inside_a_parallel_iterator(case in Case::any(large_sizes()), thread_count in 1..5usize) {
        let (problem, isa) = (case.generate_problem(), Isa::best());
        let results: Vec<_> = run_in_pool(thread_count, || (0..6).into_par_iter().map(|_| problem.run(isa)).collect());
        let expected = problem.run(isa);
        results.iter().for_each(|result| assert_bitwise_equal(result, &expected, thread_count));
    }
}

#[test]
fn subnormals_are_not_flushed_during_and_after_a_call() {
    let subnormal = f32::MIN_POSITIVE / 4.0;
    let mut problem = Case::row_major([7, 33, 2]).generate_problem();
    problem.a.fill(subnormal);
    problem.b.fill(0.5);
    for isa in Isa::available() {
        assert_bitwise_equal(&problem.run(isa), &[subnormal; 7 * 33], isa);
        assert_ne!((std::hint::black_box(subnormal) * 0.5).to_bits(), 0, "{isa}");
    }
}
