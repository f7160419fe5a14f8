//! Results are bitwise identical across thread counts, batches, cache sizes and clones.

use crate::case::{Case, PROFILE_WITHOUT_L2, SMALL_L2_PROFILE};
use crate::tensors::*;
use proptest::prelude::*;
use test_support::{assert_bitwise_equal, count_allocations, create_config, run_in_pool};
use tilework_core::CpuProfile;
use xnor_conv::*;

/// Builds a layer whose result depends on the summation order of β.
fn build_scaled_layer(case: &Case, weights: &[f32], isa: Isa) -> BinaryConv2d {
    let builder = case.create_builder(weights).mean_weight_scale().mean_input_scale();
    builder.activation(Activation::Silu).isa(isa).build().unwrap()
}

#[test]
fn results_do_not_depend_on_the_thread_count_or_the_batch() {
    for case in Case::list_large() {
        let (input, weights) = case.generate_operands();
        let (layer, batch) =
            (build_scaled_layer(&case, &weights, Isa::best()), case.input_shape[0]);
        for input in LAYOUTS.map(|layout| view_images(&input, case.input_shape, layout)) {
            let expected = run_in_pool(1, || layer.forward(input).unwrap());
            for thread_count in [2, 5, 7] {
                let actual =
                    run_in_pool(thread_count, || CpuProfile::ZEN3.scope(|| layer.forward(input)));
                let context = (thread_count, case);
                assert_bitwise_equal(actual.unwrap().as_slice(), expected.as_slice(), context);
            }
            let last_sample = layer.forward(input.samples(batch - 1..batch).unwrap()).unwrap();
            let offset = expected.as_slice().len() / batch * (batch - 1);
            assert_bitwise_equal(last_sample.as_slice(), &expected.as_slice()[offset..], case);
        }
    }
}

fn check_cache_independence(case: &Case, isa: Isa, layout: Layout) {
    let (input, weights) = case.generate_operands();
    let input = view_images(&input, case.input_shape, layout);
    let run_layers = || {
        let values = build_scaled_layer(case, &weights, isa).forward(input).unwrap();
        let layer = case.create_builder(&weights).isa(isa).build().unwrap();
        (values, layer.signs(&Sign::new().forward(input).unwrap()).unwrap())
    };
    let (expected_values, expected_signs) = CpuProfile::ZEN3.scope(run_layers);
    for profile in [&PROFILE_WITHOUT_L2, &SMALL_L2_PROFILE, &CpuProfile::LARGEST_CACHES] {
        let ((values, signs), l2_bytes) = (profile.scope(run_layers), profile.l2_bytes);
        assert_bitwise_equal(values.as_slice(), expected_values.as_slice(), (l2_bytes, isa, case));
        assert_eq!(signs.words(), expected_signs.words(), "{l2_bytes} {isa} {case:?}");
    }
}

#[test]
fn large_results_do_not_depend_on_the_cache_size() {
    for (index, case) in Case::list_large().iter().enumerate() {
        check_cache_independence(case, Isa::best(), LAYOUTS[index % 2]);
    }
}

proptest! {
    #![proptest_config(create_config(60))]

    #[test]
    fn small_results_do_not_depend_on_the_cache_size(case in Case::any(), layout in any_layout()) {
        Isa::available().for_each(|isa| check_cache_independence(&case, isa, layout));
    }
}

#[test]
fn clones_allocate_nothing_and_outlive_the_original() -> Result<()> {
    let case = Case::same_padded([1, 40, 4, 4], 40, 3);
    let (input, weights) = case.generate_operands();
    let prelu = Activation::Prelu { slopes: case.generate_values(40, 2) };
    let conv = case.create_builder(&weights).activation(prelu).build()?;
    let pool = BitMaxPool2d::builder(2).before_scale(&weights[..40]).build()?;
    let dense = BinaryLinear::builder(&weights[..480], [3, 160]).build()?;
    let run_layers = |(conv, pool, dense): (BinaryConv2d, BitMaxPool2d, BinaryLinear)| {
        let values = conv.forward(view_images(&input, case.input_shape, Layout::Nhwc))?;
        dense.dots(&pool.forward(&Sign::new().forward(&values)?)?)
    };
    let layers = (conv, pool, dense);
    let (clones, allocations) = count_allocations(|| layers.clone());
    assert_eq!(allocations.count, 0);
    assert_eq!(run_layers(layers)?, run_layers(clones)?);
    Ok(())
}
