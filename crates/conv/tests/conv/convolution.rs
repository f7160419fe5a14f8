//! Every option of the six layers, on every algorithm, with each tensor next to a guard page.

use crate::case::Case;
use crate::layer::ncdhw_shape;
use crate::problem::{Problem, Tiles, Variant, is_winograd};
use crate::strategies::{
    any_case, large_sizes, pixelwise_case, pointwise_nchw_case, shallow_case, small_sizes,
    subpixel_case,
};
use conv::{Algorithm, Isa, Layout};
use proptest::prelude::*;
use test_support::images::{GuardedImages, ImageStorage};
use test_support::{assert_bitwise_equal, create_config, fuzz_arguments};

proptest! {
    #![proptest_config(create_config(1200))]

    #[test]
    fn small_layers_match_f64(case in any_case(small_sizes()), tile in 0..1000usize) {
        Problem::new(case).check(Tiles::One(tile));
    }
}

proptest! {
    #![proptest_config(create_config(40))]

    #[test]
    fn large_layers_match_f64(case in any_case(large_sizes()), tile in 0..1000usize) {
        Problem::new(case).check(Tiles::One(tile));
    }

    #[test]
    fn pointwise_nchw_matches_f64(case in pointwise_nchw_case()) {
        let algorithms = [Some(Algorithm::PointwiseNchw), None];
        let variants = Isa::available().flat_map(|isa| algorithms.map(|algorithm| Variant { isa, algorithm }));
        Problem::new(case).check_variants(&variants.collect::<Vec<_>>());
    }

    #[test]
    fn pixelwise_matches_f64(case in pixelwise_case()) {
        let variants = Isa::available().map(|isa| Variant { isa, algorithm: Some(Algorithm::Pixelwise) });
        Problem::new(case).check_variants(&variants.collect::<Vec<_>>());
    }

    #[test]
    fn short_reductions_match_f64(case in shallow_case()) {
        let variants = Isa::available().map(|isa| Variant { isa, algorithm: Some(Algorithm::Direct) });
        Problem::new(case).check_variants(&variants.collect::<Vec<_>>());
    }

    #[test]
    fn forward_equals_forward_into_in_the_input_layout(mut case in any_case(small_sizes())) {
        let layout = case.storages[0].layout;
        (case.epilogue.residual, case.storages[1]) = (None, ImageStorage::dense(layout));
        let problem = Problem::new(case.clone());
        let layer = problem.build(Variant::default());
        let x = GuardedImages::stack_slices(&problem.x, case.input_shape, case.storages[0]);
        let output = layer.forward(x.volumes(case.size()[0]))?;
        prop_assert_eq!((output.shape(), output.layout()), (ncdhw_shape(case.output_shape()), layout));
        assert_bitwise_equal(output.to_layout(Layout::Nchw)?.as_slice(), &problem.run(&*layer), "forward");
    }
}

#[test]
fn subpixel_matches_f64() {
    // With four lanes, it applies only to layers with one output channel.
    fuzz_arguments(60, 0.15, (subpixel_case(), 0..1000usize), |(case, tile)| {
        let problem = Problem::new(case);
        problem.check(Tiles::One(tile));
        problem
            .build(Variant::default())
            .algorithms(problem.case.size())
            .unwrap()
            .contains(&Algorithm::Subpixel)
    });
}

#[test]
fn every_winograd_tile_matches_f64() {
    for (kernel, stride) in [(2, 1), (3, 1), (4, 1), (5, 1), (7, 1), (3, 2), (7, 2)] {
        let case = Case::new_2d([1, 17, 13, 16], 19, [kernel; 2], kernel / 2);
        let problem = Problem::new(case.with_settings(|settings| settings.stride = [stride; 3]));
        let algorithms = problem.build(Variant::default()).algorithms(problem.case.size()).unwrap();
        assert!(algorithms.iter().any(is_winograd));
        problem.check(Tiles::All);
    }
}

#[test]
fn the_automatic_choice_is_the_specialised_algorithm() {
    let select = |case: Case, layout| {
        Problem::new(case.clone()).build(Variant::default()).algorithm(case.size(), layout).unwrap()
    };
    let pointwise = Case::new_2d([1, 32, 32, 32], 32, [1, 1], 0);
    assert_eq!(select(pointwise.clone(), Layout::Nchw), Algorithm::PointwiseNchw);
    assert_eq!(select(pointwise, Layout::Nhwc), Algorithm::Direct);
    let depthwise =
        Case::new_2d([1, 32, 8, 8], 32, [3, 3], 1).with_settings(|settings| settings.groups = 32);
    assert_eq!(select(depthwise, Layout::Nchw), Algorithm::Lanewise);
    let blur =
        Case::new_2d([1, 3, 64, 64], 3, [5, 5], 2).with_settings(|settings| settings.groups = 3);
    assert_eq!(select(blur, Layout::Nhwc), Algorithm::Pixelwise);
    let upsampling = Case::new_2d([1, 16, 8, 8], 1, [8, 8], 2).with_settings(|settings| {
        (settings.stride, settings.output_padding) = ([4; 3], Some([0; 3]))
    });
    assert_eq!(select(upsampling, Layout::Nhwc), Algorithm::Subpixel);
    assert!(is_winograd(&select(Case::new_3d([1, 64, 4, 24, 24], 64, [3; 3], 1), Layout::Nhwc)));
}
