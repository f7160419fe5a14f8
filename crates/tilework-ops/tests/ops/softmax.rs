//! Softmax and log-softmax on every axis, including PyTorch's special values.

use crate::harness::{
    any_shape, any_special_indices, check_operator, count_elements, insert_special_values,
};
use proptest::prelude::*;
use test_support::reference::operators::softmax;
use test_support::{create_config, random_in};
use tilework_ops::Softmax;

fn check_softmax(x: &[f32], shape: &[usize], axis: usize) {
    for is_log in [false, true] {
        // Subtracting the maximum rounds, and the exponential multiplies that error by the difference.
        let add_tolerance = |y: f64| match is_log {
            true => (y, 1e-6 + 3e-7 * y.abs()),
            false => (y, (1e-6 - 6e-8 * y.max(1e-38).ln()) * y + 2e-38),
        };
        let expected: Vec<_> =
            softmax(x, shape, axis, is_log).into_iter().map(add_tolerance).collect();
        let signed_axis = axis as isize - if is_log { shape.len() as isize } else { 0 };
        check_operator!(Softmax::builder(signed_axis).log(is_log), x, shape, &expected, in_place);
    }
}

proptest! {
    #![proptest_config(create_config(150))]

    #[test]
    fn every_axis_matches_f64(
        shape in any_shape(1..=4, 6000),
        axis: prop::sample::Index,
        (center, radius) in (prop::sample::select(&[0.0, -1e4, 1e4f32][..]), 0.1..100.0f32),
        special_indices in any_special_indices(),
    ) {
        let mut x = random_in(center - radius..center + radius, count_elements(&shape), 1);
        insert_special_values(&mut x, &special_indices);
        check_softmax(&x, &shape, axis.index(shape.len()));
    }
}

#[test]
fn long_axes_and_wide_strips_match_f64() {
    let x = random_in(-5.0..5.0, 3 * 9001, 1);
    for (shape, axis) in [([3, 9001], 0), ([3, 9001], 1), ([9001, 3], 0)] {
        check_softmax(&x, &shape, axis);
    }
}
