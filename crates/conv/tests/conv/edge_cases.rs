//! Inputs that have broken other libraries, on every algorithm and in both layouts.

use crate::case::Case;
use crate::invariants::check_outlier_confinement;
use crate::problem::{Problem, Tiles, Variant, WINOGRAD_BOUND};
use conv::{Activation, Layout};
use test_support::reference::{Edge, indices};
use test_support::{assert_close, is_reduced_effort};

fn in_both_layouts(case: Case) -> impl Iterator<Item = Problem> {
    [Layout::Nhwc, Layout::Nchw].into_iter().map(move |layout| Problem::new(case.in_layout(layout)))
}

fn check_case(case: Case) {
    in_both_layouts(case).for_each(|problem| problem.check(Tiles::All));
}

/// Checks a result that is known without the reference. The last weight is the largest output.
fn check_known_result(case: Case, x: &[f32], weights: &[f32], expected: &[f32]) {
    let tolerance = WINOGRAD_BOUND * f64::from(weights[weights.len() - 1]);
    for mut problem in in_both_layouts(case) {
        (problem.x, problem.weights) = (x.to_vec(), weights.to_vec());
        for variant in problem.list_variants(Tiles::All) {
            let expected = expected.iter().map(|&y| (y.into(), tolerance));
            assert_close(&problem.run(&*problem.build(variant)), expected, variant);
        }
    }
}

#[test]
fn groups_read_their_own_channels() {
    let case =
        Case::new_2d([1, 4, 1, 1], 16, [1, 1], 0).with_settings(|settings| settings.groups = 2);
    check_known_result(case, &[0.0, 0.0, 0.0, 1.0], &[1.0; 32], &[[0.0; 8], [1.0; 8]].concat());
}

#[test]
fn the_layout_is_not_inferred_from_equal_dimensions() {
    check_case(Case::new_2d([1, 4, 4, 4], 4, [3, 3], 1));
    check_case(Case::new_2d([1, 4, 4, 4], 4, [1, 1], 0));
    check_case(Case::new_3d([1, 4, 4, 4, 4], 4, [3; 3], 1));
}

#[test]
fn depthwise_tiles_of_both_widths_match_f64_at_every_edge() {
    for (kernel, stride) in [(3, 1), (5, 1), (7, 1), (3, 2), (5, 2)] {
        for width in [7, 8, 14, 15, 16, 23] {
            // The last padding extends beyond the columns that a whole tile tests.
            for padding in [0, kernel / 2, kernel / 2 + 1] {
                let case = Case::new_2d([1, 19, 7, width], 19, [kernel; 2], padding);
                check_case(case.with_settings(|s| (s.groups, s.stride) = (19, [stride; 3])));
            }
        }
    }
}

#[test]
fn a_dilated_depthwise_layer_writes_every_output() {
    let case = Case::new_2d([1, 4, 5, 5], 4, [3, 3], 2);
    check_case(case.with_settings(|settings| (settings.groups, settings.dilation) = (4, [2; 3])));
}

#[test]
fn a_sequence_may_be_shorter_than_its_kernel() {
    let channels = if is_reduced_effort() { 32 } else { 1024 };
    let case = Case { rank: 1, ..Case::new_2d([1, channels, 1, 9], channels, [1, 128], 64) };
    Problem::new(case.with_settings(|settings| settings.groups = 16)).check(Tiles::All);
}

#[test]
fn windows_entirely_in_the_padding_give_the_bias() {
    let wide = if is_reduced_effort() { 20 } else { 100 };
    let cases = [
        Case::new_2d([1, 3, 4, 5], 2, [1; 2], 1),
        Case::new_2d([1, 3, 4, 5], 2, [3; 2], wide),
        Case::new_2d([1, 3, 4, 5], 2, [3; 2], 0)
            .with_settings(|settings| settings.padding = [0, 1, 3, 0, 1, 3]),
        Case::new_3d([2, 3, 2, 4, 5], 2, [3; 3], 4),
    ];
    for mut case in cases {
        case.epilogue.bias = true;
        check_case(case);
    }
}

#[test]
fn replicated_padding_may_be_much_larger_than_the_input() {
    let padding = if is_reduced_effort() { 20 } else { 520 };
    let case = Case::new_2d([1, 1, 2, 2], 1, [1; 2], padding);
    Problem::new(case.with_settings(|settings| settings.edge = Edge::Replicate))
        .check_variants(&[Variant::default()]);
}

#[test]
fn a_kernel_with_hundreds_of_padding_regions_matches_f64() {
    let size = if is_reduced_effort() { 9 } else { 25 };
    Problem::new(Case::new_2d([2, 2, size + 1, size + 2], 5, [size; 2], size / 2))
        .check(Tiles::All);
}

#[test]
fn a_dilated_transposed_kernel_contributes_to_the_even_pixels() {
    let case = Case::new_2d([1, 1, 3, 3], 1, [3, 3], 2).with_settings(|settings| {
        (settings.stride, settings.dilation, settings.output_padding) =
            ([2; 3], [2; 3], Some([0; 3]))
    });
    let x = [0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0];
    let weights = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0];
    let expected = indices([5, 5])
        .map(|[y, x]| if y % 2 == 0 && x % 2 == 0 { weights[y / 2 * 3 + x / 2] } else { 0.0 });
    check_known_result(case, &x, &weights, &expected.collect::<Vec<_>>());
}

#[test]
fn a_transposed_layer_is_the_adjoint_of_the_forward_one() {
    let dot = |a: &[f32], b: &[f32]| {
        a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>()
    };
    let cases = [
        (Case::new_2d([1, 6, 4, 5], 7, [5; 2], 1), [0, 0, 1]),
        (Case::new_2d([1, 6, 4, 5], 7, [5; 2], 1), [0, 2, 2]),
        (Case::new_3d([1, 6, 2, 2, 3], 3, [4; 3], 1), [1, 0, 2]),
    ];
    for (case, output_padding) in cases {
        let case = case.with_settings(|settings| {
            (settings.stride, settings.output_padding) = ([3; 3], Some(output_padding))
        });
        check_case(case.clone());
        let forward = Case { input_shape: case.output_shape(), output_channels: 6, ..case.clone() };
        let forward =
            Problem::new(forward.with_settings(|settings| settings.output_padding = None));
        let transposed = Problem::new(case);
        let expected = dot(&forward.run(&*forward.build(Variant::default())), &transposed.x);
        for variant in transposed.list_variants(Tiles::All) {
            let actual = dot(&transposed.run(&*transposed.build(variant)), &forward.x);
            assert!(
                (actual - expected).abs() < 1e-3,
                "{variant:?}: expected {expected}, got {actual}"
            );
        }
    }
}

#[test]
fn an_empty_batch_gives_an_empty_output() {
    for case in
        [Case::new_2d([0, 8, 6, 6], 8, [3; 2], 1), Case::new_3d([0, 8, 2, 6, 6], 8, [3; 3], 1)]
    {
        check_case(case.clone());
        check_case(case.with_settings(|settings| settings.output_padding = Some([0; 3])));
    }
}

#[test]
fn an_outlier_pixel_affects_only_its_windows() {
    let (channels, size) = (9, 13);
    let pixel: Vec<_> = (0..channels).map(|channel| (channel * size + 5) * size + 7).collect();
    for value in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e30, 1e6] {
        let case = Case::new_2d([1, channels, size, size], 10, [3, 3], 1);
        check_outlier_confinement(case.clone(), &pixel, value, Tiles::All);
        check_outlier_confinement(case, &pixel[channels - 1..], value, Tiles::All);
    }
}

#[test]
fn relu_propagates_nan() {
    for case in
        [Case::new_2d([1, 8, 9, 9], 8, [3; 2], 1), Case::new_3d([1, 8, 3, 5, 5], 8, [3; 3], 1)]
    {
        for groups in [1, 8] {
            for mut problem in
                in_both_layouts(case.clone().with_settings(|settings| settings.groups = groups))
            {
                (problem.x[40], problem.epilogue.activation) = (f32::NAN, Activation::Relu);
                problem.check(Tiles::All);
            }
        }
    }
}

#[test]
fn outputs_of_few_tiles_or_one_column_match_f64() {
    for [height, width] in [[4, 4], [4, 8], [12, 4], [4, 20], [9, 1], [1, 9], [1, 1]] {
        check_case(Case::new_2d([1, 16, height + 2, width + 2], 20, [3, 3], 0));
    }
}
