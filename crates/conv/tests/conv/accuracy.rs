//! Winograd's error bound on structured weights and inputs, whose rounding errors do not average out.

use crate::case::Case;
use crate::problem::{Problem, Tiles, WINOGRAD_BOUND, is_winograd};
use conv::Layout;
use proptest::prelude::*;
use test_support::reference::indices;
use test_support::{assert_close, create_config, is_reduced_effort, random};

/// The taps of one filter.
#[derive(Clone, Copy, Debug)]
enum FilterPattern {
    Random,
    Box,
    /// One non-zero tap: the identity or a shift.
    Impulse(usize),
    Sobel,
    Laplacian,
}

/// How the pixels of one channel vary.
#[derive(Clone, Copy, Debug)]
enum ImagePattern {
    Noise,
    Signs,
    NonNegative,
    Constant,
    Checkerboard,
}

#[derive(Clone, Debug)]
struct Structure {
    filter: FilterPattern,
    image: ImagePattern,
    /// The number of distinct filters of an output channel, and of distinct channels of the image.
    distinct_filters: usize,
    distinct_channels: usize,
    /// The relative size of the noise that is added to every weight and every input.
    jitter: f32,
    /// Each channel's weights are scaled by up to this many decades, and its inputs by the inverse.
    scale_decades: f32,
    /// The powers of ten by which all weights, and all inputs, are scaled.
    weight_exponent: i32,
    input_exponent: i32,
}

impl Structure {
    const CORRELATED: Self = Self {
        filter: FilterPattern::Box,
        image: ImagePattern::Noise,
        distinct_filters: 1,
        distinct_channels: 1,
        jitter: 0.0,
        scale_decades: 0.0,
        weight_exponent: -1,
        input_exponent: 0,
    };

    fn any() -> impl Strategy<Value = Self> {
        use {FilterPattern::*, ImagePattern::*};
        let filter = prop_oneof![
            (0..49usize).prop_map(Impulse),
            prop::sample::select(&[Random, Box, Sobel, Laplacian][..]),
        ];
        let image =
            prop::sample::select(&[Noise, Noise, Signs, NonNegative, Constant, Checkerboard][..]);
        let distinct = || prop::sample::select(&[1, 1, 1, 2, 9, usize::MAX][..]);
        let jitter = prop::sample::select(&[0.0, 0.0, 1e-6, 1e-4, 1e-2][..]);
        let decades = prop::sample::select(&[0.0, 0.0, 0.3, 5.0][..]);
        let exponents = prop_oneof![
            6 => Just([-1, 0]),
            1 => prop::sample::select(&[[-32, 20], [20, -32], [-15, -15], [10, 10], [-8, -8]][..]),
        ];
        (filter, image, [distinct(), distinct()], jitter, decades, exponents).prop_map(
            |(
                filter,
                image,
                [distinct_filters, distinct_channels],
                jitter,
                scale_decades,
                exponents,
            )| Self {
                filter,
                image,
                distinct_filters,
                distinct_channels,
                jitter,
                scale_decades,
                weight_exponent: exponents[0],
                input_exponent: exponents[1],
            },
        )
    }

    /// `case` is one sample of a 2-D layer with one group.
    fn generate_problem(&self, case: Case) -> Problem {
        let ([outputs, inputs, _, r, s], [_, height, width]) = (case.weight_shape(), case.size());
        let mut problem = Problem::new(case);
        let scales = Vec::from_iter(
            random(inputs, 11).iter().map(|x| 10f64.powf((x * self.scale_decades).into())),
        );
        let (noise, jitter) = (problem.weights.clone(), random(problem.weights.len(), 12));
        for (index, [output, input, y, x]) in indices([outputs, inputs, r, s]).enumerate() {
            let (variant, tap) = (input % self.distinct_filters, y * s + x);
            let value = match self.filter {
                FilterPattern::Random => noise[(output * inputs + variant) * r * s + tap],
                FilterPattern::Box => 1.0,
                FilterPattern::Impulse(first) => {
                    f32::from(tap == (first + output + variant) % (r * s))
                }
                FilterPattern::Sobel => {
                    let [along, across] =
                        if variant % 2 == 0 { [[x, s], [y, r]] } else { [[y, r], [x, s]] };
                    (along[0] as f32 - (along[1] / 2) as f32)
                        * if across[0] == across[1] / 2 { 2.0 } else { 1.0 }
                }
                FilterPattern::Laplacian => {
                    if tap == r * s / 2 {
                        (r * s - 1) as f32
                    } else {
                        -1.0
                    }
                }
            };
            let scale = scales[input] * 10f64.powi(self.weight_exponent);
            problem.weights[index] =
                (f64::from(value + self.jitter * jitter[index]) * scale) as f32;
        }
        let (noise, jitter) = (problem.x.clone(), random(problem.x.len(), 13));
        for (index, [input, y, x]) in indices([inputs, height, width]).enumerate() {
            let noise = noise[(input % self.distinct_channels * height + y) * width + x];
            let value = match self.image {
                ImagePattern::Noise => noise,
                ImagePattern::Signs => noise.signum(),
                ImagePattern::NonNegative => noise.abs(),
                ImagePattern::Constant => 0.7,
                ImagePattern::Checkerboard => 0.7 - 1.4 * ((x + y) % 2) as f32,
            };
            let scale = 10f64.powi(self.input_exponent) / scales[input];
            problem.x[index] = (f64::from(value + self.jitter * jitter[index]) * scale) as f32;
        }
        problem
    }
}

/// Checks every variant that runs as Winograd against the largest Σ|w||x|, and returns their number.
fn check_error_bound(problem: &Problem, tiles: Tiles) -> usize {
    let sums = problem.compute_sums();
    let tolerance = WINOGRAD_BOUND * sums.iter().map(|sum| sum.magnitude).fold(0.0, f64::max);
    let mut winograd_count = 0;
    for variant in problem.list_variants(tiles) {
        let layer = &*problem.build(variant);
        let algorithm = layer.algorithm(problem.case.size(), Layout::Nhwc).unwrap();
        if is_winograd(&algorithm) {
            let expected = sums.iter().map(|sum| (sum.value, tolerance));
            assert_close(&problem.run(layer), expected, (variant, algorithm));
            winograd_count += 1;
        }
    }
    winograd_count
}

fn any_layer() -> impl Strategy<Value = Case> {
    let max_inputs: usize = if is_reduced_effort() { 100 } else { 600 };
    let inputs = prop_oneof![1..8usize, 8..70usize, 70..max_inputs];
    let windows = [
        ([3, 3], 1),
        ([3, 3], 1),
        ([3, 3], 1),
        ([3, 3], 2),
        ([2, 2], 1),
        ([5, 5], 1),
        ([7, 7], 2),
        ([1, 3], 1),
        ([1, 7], 1),
        ([1, 11], 1),
    ];
    (inputs, prop::sample::select(windows.to_vec()), any::<bool>()).prop_map(
        |(inputs, (kernel, stride), is_narrow)| {
            let side = if inputs < 70 { 28 } else { 14 };
            Case::new_2d(
                [1, inputs, side, side],
                if is_narrow { 2 } else { 9 },
                kernel,
                kernel[0] / 2,
            )
            .with_settings(|settings| settings.stride = [1, stride, stride])
        },
    )
}

proptest! {
    #![proptest_config(create_config(150))]

    #[test]
    fn structured_layers_meet_the_error_bound(case in any_layer(), structure in Structure::any(), tile in 0..1000usize) {
        // The last tiles are the largest, and have the largest errors.
        let problem = structure.generate_problem(case);
        check_error_bound(&problem, Tiles::One(tile));
        check_error_bound(&problem, Tiles::Largest);
    }
}

#[test]
fn identical_channels_and_filters_meet_the_error_bound() {
    let inputs = if is_reduced_effort() { 64 } else { 256 };
    for filter in [FilterPattern::Impulse(0), FilterPattern::Box] {
        let structure = Structure { filter, ..Structure::CORRELATED };
        let problem = structure.generate_problem(Case::new_2d([1, inputs, 28, 28], 16, [3, 3], 1));
        assert!(check_error_bound(&problem, Tiles::Largest) > 0);
    }
}

#[test]
fn shifts_of_one_channel_meet_the_error_bound() {
    let structure = Structure {
        filter: FilterPattern::Impulse(0),
        image: ImagePattern::Signs,
        ..Structure::CORRELATED
    };
    for scale in [1.0, 3.7, 7.7] {
        let mut problem = structure.generate_problem(Case::new_2d([1, 1, 70, 70], 9, [3, 3], 1));
        problem.weights.iter_mut().for_each(|weight| *weight *= scale);
        assert!(check_error_bound(&problem, Tiles::Largest) > 0);
    }
}

#[test]
fn subnormal_inputs_and_weights_meet_the_error_bound() {
    for (weight_exponent, input_exponent) in [(0, -38), (-38, 20)] {
        let structure = Structure {
            filter: FilterPattern::Random,
            distinct_filters: usize::MAX,
            distinct_channels: usize::MAX,
            weight_exponent,
            input_exponent,
            ..Structure::CORRELATED
        };
        let problem = structure.generate_problem(Case::new_2d([1, 16, 14, 14], 16, [3, 3], 1));
        assert!(check_error_bound(&problem, Tiles::Largest) > 0);
    }
}

#[test]
fn a_large_channel_with_small_weights_does_not_hide_an_outlier() {
    let (side, mut problem) = (24, Problem::new(Case::new_2d([1, 32, 24, 24], 32, [3, 3], 1)));
    problem.x[..side * side].fill(1e4);
    for (index, weight) in problem.weights.iter_mut().enumerate() {
        *weight *= if index / 9 % 32 == 0 { 1e-5 } else { 0.1 };
    }
    let clean_sums = problem.compute_sums();
    let tolerance =
        WINOGRAD_BOUND * clean_sums.iter().map(|sum| sum.value.abs()).fold(0.0, f64::max);
    problem.x[(5 * side + 11) * side + 13] = 5e5;
    let expected =
        problem.compute_sums().into_iter().zip(clean_sums).map(|(sum, clean)| {
            (sum.value, if sum == clean { tolerance } else { sum.error_bound() })
        });
    let expected: Vec<_> = expected.collect();
    for variant in problem.list_variants(Tiles::Largest) {
        assert_close(&problem.run(&*problem.build(variant)), expected.iter().copied(), variant);
    }
}
