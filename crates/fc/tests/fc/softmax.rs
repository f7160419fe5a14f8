//! Softmax against f64 on every instruction set, including PyTorch's special values.

use fc::{Isa, softmax, softmax_with_isa};
use proptest::prelude::*;
use test_support::{
    Guard, Guarded, assert_bitwise_equal, assert_close, create_config, random_in, reference,
    run_in_pool,
};
use tilework_core::CpuProfile;

fn assert_matches_reference(values: &[f32], classes: usize, guard: Guard) {
    // Subtracting the maximum rounds, and the exponential multiplies that error by the difference.
    let tolerance_of = |p: f64| (1e-6 - 6e-8 * p.max(1e-38).ln()) * p + 2e-38;
    let expected: Vec<_> =
        values.chunks(classes).flat_map(reference::softmax).map(|p| (p, tolerance_of(p))).collect();
    for isa in Isa::available() {
        let mut actual = Guarded::new(values, guard);
        softmax_with_isa(&mut actual, classes, isa).unwrap();
        assert_close(&actual, expected.iter().copied(), (isa, classes));
    }
}

proptest! {
    #![proptest_config(create_config(400))]

    #[test]
    fn rows_match_f64(
        (row_count, classes) in prop_oneof![4 => (0..20usize, 1..70usize), 1 => (0..5usize, 1000..5000usize)],
        (center, radius) in (prop::sample::select(&[0.0, -1e4, 1e4f32][..]), 0.1..100.0f32),
        guard in prop::sample::select(&Guard::BOTH[..]),
    ) {
        let values = random_in(center - radius..center + radius, row_count * classes, 1);
        assert_matches_reference(&values, classes, guard);
    }

    #[test]
    fn special_values_affect_only_their_row(
        classes in 1..50usize,
        index in any::<prop::sample::Index>(),
        special_value in prop::sample::select(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN][..]),
    ) {
        let mut values = random_in(-5.0..5.0, 3 * classes, 1);
        *index.get_mut(&mut values) = special_value;
        assert_matches_reference(&values, classes, Guard::After);
    }
}

#[test]
fn results_do_not_depend_on_the_thread_count() {
    let mut expected = random_in(-9.0..9.0, 401 * 1001, 1);
    let mut actual = expected.clone();
    run_in_pool(1, || softmax_with_isa(&mut expected, 1001, Isa::best())).unwrap();
    run_in_pool(5, || CpuProfile::ZEN3.scope(|| softmax(&mut actual, 1001))).unwrap();
    assert_bitwise_equal(&actual, &expected, "softmax");
}
