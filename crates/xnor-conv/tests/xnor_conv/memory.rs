//! Out-of-bounds accesses, allocation counts, scratch bounds and allocation failures.

use crate::case::{Case, SMALL_L2_PROFILE, any_profile};
use crate::tensors::*;
use proptest::prelude::*;
use std::assert_matches;
use test_support::{
    Guard, Guarded, count_allocations, create_config, fail_each_allocation, is_reduced_effort,
    random, run_in_pool,
};
use xnor_conv::*;

proptest! {
    #![proptest_config(create_config(60))]

    #[test]
    fn no_access_is_out_of_bounds(
        case in Case::any(),
        layout in any_layout(),
        guard in prop::sample::select(Guard::BOTH.to_vec()),
        profile in any_profile(),
    ) {
        let ((input, weights), shape) = (case.generate_operands(), case.output_shape());
        let dots = convert_to_f32(&case.compute_dots(&input, &weights));
        let (expected_values, expected_signs) = (convert_layout(&dots, shape, layout), pack_signs(&dots, shape));
        let [data, weights, zeros] = [convert_layout(&input, case.input_shape, layout), weights, vec![0.0; dots.len()]]
            .map(|values| Guarded::new(&values, guard));
        let words = Guarded::new(&pack_signs_dirty(&input, case.input_shape), guard);
        let (images, bits) = (view_images(&data, case.input_shape, layout), view_bits(&words, case.input_shape));

        profile.scope(|| for isa in Isa::available() {
            let layer = case.create_builder(&weights).isa(isa).build().unwrap();
            let mut values = Guarded::new(&zeros, guard);
            let residual = Residual::Before(view_images(&zeros, shape, layout));
            layer.forward_residual_into(images, residual, &mut *values).unwrap();
            assert_eq!(*values, expected_values);

            let mut signs = Guarded::new(&vec![u32::MAX; expected_signs.len()], guard);
            layer.signs_into(bits, &mut *signs).unwrap();
            assert_eq!(*signs, expected_signs);

            // The input is within ±1, so β is at most 1.
            let layer = case.create_builder(&weights).mean_input_scale().isa(isa).build().unwrap();
            layer.forward_into(images, &mut *values).unwrap();
            assert!(values.iter().zip(&expected_values).all(|(value, dot)| value.abs() <= dot.abs()));
        });
    }
}

#[test]
fn warm_calls_allocate_nothing() {
    let case = Case::same_padded([2, 40, 26, 26], 40, 3).with_groups(2);
    let (input, weights) = case.generate_operands();
    for (isa, layout) in list_isas_and_layouts() {
        let input = view_images(&input, case.input_shape, layout);
        let builder = case.create_builder(&weights).isa(isa);
        let conv = builder.clone().build().unwrap();
        let scaled_conv = builder.mean_input_scale().activation(Activation::Tanh).build().unwrap();
        let pool = BitMaxPool2d::builder(13).before_scale(conv.scale()).build().unwrap();
        let dense = BinaryLinear::builder(&weights[..480], [3, 160]).isa(isa).build().unwrap();
        let (mut values, mut dots) = (conv.forward(input).unwrap(), conv.dots(input).unwrap());
        let [mut packed, mut signs] = [(); 2].map(|()| conv.signs(input).unwrap());
        let mut pooled = pool.forward(&signs).unwrap();
        let mut run_layers = || -> Result<()> {
            Sign::new().isa(isa).forward_into(input, &mut packed)?;
            packed.view().unpack_into(&mut values)?;
            scaled_conv.forward_residual_into(input, Residual::OutputAfter, &mut values)?;
            conv.dots_into(input, &mut dots)?;
            conv.signs_into(&packed, &mut signs)?;
            pool.forward_into(&signs, &mut pooled)?;
            dense.forward_into(&pooled, &mut [0.0; 6])
        };
        run_in_pool(1, || {
            run_layers().unwrap();
            assert_eq!(count_allocations(|| run_layers().unwrap()).1.count, 0);
        });
    }
}

const MAX_SCRATCH_BYTES: usize = 16 * SMALL_L2_PROFILE.l2_bytes;

/// Asserts that the first call on a thread allocates at most [`MAX_SCRATCH_BYTES`].
#[track_caller]
fn assert_scratch_bounded(call: impl FnOnce() -> Result<()> + Send) {
    let (result, allocations) =
        run_in_pool(1, || SMALL_L2_PROFILE.scope(|| count_allocations(call)));
    result.unwrap();
    assert!(allocations.peak_bytes <= MAX_SCRATCH_BYTES, "{allocations:?}");
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs 64-bit sizes")]
fn convolution_scratch_is_bounded_for_any_size_stride_and_dilation() {
    let mut sequence = Case::same_padded([1, 1, 1, 200_000], 1, 3).with_dilation([1, 90_000]);
    (sequence.weight_shape[2], sequence.settings.padding) = (1, [0; 4]);
    let mut strided = Case::same_padded([1, 1, 1000, 500], 1, 1);
    strided.settings.stride = [100; 2];
    let mut cases = vec![sequence, strided];
    if !is_reduced_effort() {
        cases.extend([
            Case::same_padded([1, 3, 4096, 64], 2, 3),
            Case::same_padded([1, 2, 3, 60_000], 1, 3),
            Case::same_padded([1, 2, 400, 400], 1, 3).with_dilation([150; 2]),
        ]);
    }
    for case in cases {
        let (input, weights) = case.generate_operands();
        let layer = case.create_builder(&weights).mean_input_scale().build().unwrap();
        let mut output = vec![0.0; case.output_shape().iter().product()];
        for input in LAYOUTS.map(|layout| view_images(&input, case.input_shape, layout)) {
            assert_scratch_bounded(|| layer.forward_into(input, &mut output));
        }
    }
}

#[test]
fn dense_scratch_is_bounded_for_long_rows() {
    let (row_count, feature_count) = (20, 1 << 18);
    let words = vec![0; row_count * feature_count / 32];
    let bits = |rows| view_bits(&words[..rows * feature_count / 32], [rows, feature_count, 1, 1]);
    let layer = BinaryLinear::builder_from_bits(bits(1)).build().unwrap();
    let mut dots = vec![0; row_count];
    assert_scratch_bounded(|| layer.dots_into(bits(row_count), &mut dots));
    assert_eq!(dots, vec![feature_count as i32; row_count]);
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs 64-bit sizes")]
fn pooling_scratch_is_bounded_for_any_width_and_dilation() {
    let words = vec![u32::MAX; 2 * 200_000];
    let input = view_bits(&words, [1, 32, 2, 200_000]);
    for dilation in [1, 150_000] {
        let layer = BitMaxPool2d::builder(2).dilation([1, dilation]).build().unwrap();
        let mut output = BitImagesBuf::new(layer.output_shape(input.shape()).unwrap()).unwrap();
        assert_scratch_bounded(|| layer.forward_into(input, &mut output));
        assert!(output.words().iter().all(|&word| word == u32::MAX));
    }
}

#[track_caller]
fn assert_allocation_failures_are_errors<T>(call: impl Fn() -> Result<T> + Sync) {
    for result in fail_each_allocation(|| call().map(drop)) {
        assert_matches!(result, Err(Error::OutOfMemory { .. }));
    }
}

#[test]
fn allocation_failures_while_building_are_errors() {
    let (values, ones) = (random(1024 * 32, 1), vec![1.0; 1024]);
    let batch_norm =
        BatchNorm { scale: &ones, bias: &ones, mean: &ones, variance: &ones, epsilon: 0.0 };
    let builder = BinaryConv2d::builder(&values, [1024, 32, 1, 1]).groups(32);
    let builder = builder.input_thresholds(&ones).mean_weight_scale().batch_norm(batch_norm);
    assert_allocation_failures_are_errors(|| {
        builder.clone().padding_value(PaddingValue::PlusOne).build()
    });
    assert_allocation_failures_are_errors(|| {
        BinaryLinear::builder(&values, [1, 1024 * 32]).build()
    });
    assert_allocation_failures_are_errors(|| {
        BitMaxPool2d::builder(2).before_scale(&values).build()
    });
}

#[test]
fn allocation_failures_in_allocating_calls_are_errors() {
    let case = Case::same_padded([1, 33, 24, 24], 33, 3);
    let (input, weights) = case.generate_operands();
    let images = view_images(&input, case.input_shape, Layout::Nchw);
    let conv = case.create_builder(&weights).build().unwrap();
    let dense = BinaryLinear::builder(&weights[..33], [1, 33]).build().unwrap();
    let pool = BitMaxPool2d::builder(2).stride(1).build().unwrap();
    assert_allocation_failures_are_errors(|| {
        let bits = pool.forward(&conv.signs(&Sign::new().forward(images)?)?)?;
        bits.view().unpack(Layout::Nchw)?;
        conv.forward(images).and(conv.dots(&bits))?;
        dense.forward(&input).and(dense.dots(&input))
    });
}

#[test]
fn allocation_failures_leave_the_output_unmodified() {
    let case = Case::same_padded([2, 40, 30, 30], 40, 3);
    let (input, weights) = case.generate_operands();
    for (isa, layout) in list_isas_and_layouts() {
        let input = view_images(&input, case.input_shape, layout);
        let layer = case.create_builder(&weights).mean_input_scale().isa(isa).build().unwrap();
        let mut output = vec![7.0; case.output_shape().iter().product()];
        let outcomes = fail_each_allocation(|| {
            let result = layer.forward_residual_into(input, Residual::OutputAfter, &mut output);
            (result, output.iter().all(|&value| value == 7.0))
        });
        for outcome in outcomes {
            assert_matches!(outcome, (Err(Error::OutOfMemory { .. }), true));
        }
    }
}
