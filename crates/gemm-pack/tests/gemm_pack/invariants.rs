//! Reproducibility, bounded scratch, and allocation failure.

use crate::case::{Case, thin_sizes};
use gemm_pack::{Error, Gemm, Isa};
use proptest::prelude::*;
use std::assert_matches;
use test_support::matrices::{MatrixStorage, large_sizes, small_sizes};
use test_support::{
    assert_bitwise_equal, count_allocations, create_config, run_in_pool, set_allocation_limit,
};
use tilework_core::CpuProfile;

proptest! {
    #![proptest_config(create_config(100))]

    #[test]
    fn results_do_not_depend_on_the_thread_count(case in Case::any(large_sizes()), thread_count in 2..=7usize) {
        let problem = case.generate_problem();
        for isa in Isa::available() {
            let run_on = |thread_count| problem.run_with(isa, |call| run_in_pool(thread_count, call));
            let expected = run_on(1);
            assert_bitwise_equal(&run_on(thread_count), &expected, isa);
            assert_bitwise_equal(&problem.run(isa), &expected, (isa, "from outside the pool"));
        }
    }

    #[test]
    fn thin_gemms_do_not_depend_on_the_thread_count(
        case in Case::any(prop_oneof![1 => [200..500usize, 100..500usize, 1..4usize], 2 => thin_sizes()]),
        thread_count in 2..=7usize,
    ) {
        let problem = case.into_sgemm().generate_problem();
        let run_on = |count| problem.run_with(Isa::best(), |call| run_in_pool(count, call));
        assert_bitwise_equal(&run_on(thread_count), &run_on(1), thread_count);
    }

    #[test]
    fn results_do_not_depend_on_the_cache_sizes(case in Case::any(large_sizes())) {
        let problem = case.generate_problem();
        let expected = CpuProfile::SMALLEST_CACHES.scope(|| problem.run(Isa::best()));
        for profile in [&CpuProfile::ZEN3, &CpuProfile::ZEN5, &CpuProfile::LARGEST_CACHES] {
            assert_bitwise_equal(&profile.scope(|| problem.run(Isa::best())), &expected, profile);
        }
    }

    #[test]
    fn scratch_is_bounded_and_a_warm_call_allocates_nothing(case in Case::any(large_sizes())) {
        case.generate_problem().run_with(Isa::best(), |call| run_in_pool(1, || {
            let cold = count_allocations(&mut *call).1;
            assert!(cold.peak_bytes <= 8 << 20, "{cold:?}");
            let (result, warm) = count_allocations(call);
            assert_eq!(warm.count, 0);
            result
        }));
    }

    #[test]
    fn a_batch_is_bitwise_equal_to_separate_calls(
        sizes in prop::collection::vec(prop_oneof![12 => small_sizes(), 1 => large_sizes()], 0..9),
        thread_count in 1..=4usize,
    ) {
        let problems = Vec::from_iter(sizes.into_iter().map(|sizes| Case::row_major(sizes).generate_problem()));
        for isa in Isa::available() {
            let mut matrices: Vec<_> = problems.iter().map(|problem| problem.store_matrices()).collect();
            let mut batch: Vec<_> =
                matrices.iter_mut().map(|[a, b, c, _]| (a.view(), b.view(), c.view_mut())).collect();
            run_in_pool(thread_count, || Gemm::new().isa(isa).run_batch(&mut batch)).unwrap();
            for ([_, _, c, _], problem) in matrices.into_iter().zip(&problems) {
                assert_bitwise_equal(&c.into_values(), &problem.run(isa), (isa, &problem.case));
            }
        }
    }
}

#[test]
fn an_allocation_failure_leaves_the_output_unmodified() {
    let storage = MatrixStorage { step: 2, ..MatrixStorage::ROW_MAJOR };
    let case = Case { beta: 0.5, storages: [storage; 4], ..Case::row_major([300, 40, 20]) };
    let problem = case.generate_problem();
    let output = problem.run_with(Isa::best(), |call| {
        let result = run_in_pool(1, || {
            set_allocation_limit(4096);
            call()
        });
        assert_matches!(result, Err(Error::OutOfMemory { .. }));
        Ok(())
    });
    assert_bitwise_equal(&output, &problem.c, "after the failure");
}

#[test]
fn a_batch_allocates_for_its_last_product_before_it_runs_the_first() {
    let problems =
        [[2, 2, 2], [100, 300, 100]].map(|sizes| Case::row_major(sizes).generate_problem());
    let mut matrices = problems.each_ref().map(|problem| problem.store_matrices());
    let mut batch = matrices.each_mut().map(|[a, b, c, _]| (a.view(), b.view(), c.view_mut()));
    let result = run_in_pool(1, || {
        set_allocation_limit(4096);
        Gemm::new().run_batch(&mut batch)
    });
    assert_matches!(result, Err(Error::OutOfMemory { .. }));
    for ([_, _, c, _], problem) in matrices.into_iter().zip(&problems) {
        assert_bitwise_equal(&c.into_values(), &problem.c, &problem.case);
    }
}
