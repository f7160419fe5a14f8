//! Special values, odd sizes and long reductions.

use crate::case::Case;
use crate::tensors::*;
use proptest::prelude::*;
use test_support::create_config;
use test_support::reference::{Pooling, Tensor, indices};
use xnor_conv::*;

#[test]
fn zeros_and_nans_are_plus_one_in_full_vectors_and_remainders() {
    let case = Case::same_padded([1, 37, 1, 19], 1, 1);
    for value in [0.0, -0.0, f32::NAN, -f32::NAN, f32::INFINITY, 1e-45] {
        let input = vec![value; 37 * 19];
        for (isa, layout) in list_isas_and_layouts() {
            let input = view_images(&input, case.input_shape, layout);
            let bits = Sign::new().isa(isa).forward(input).unwrap();
            assert_eq!(bits.words(), [0; 2 * 19], "{value} on {isa}");
            let layer = case.create_builder(&[-0.0; 37]).isa(isa).build().unwrap();
            assert_eq!(layer.dots(input).unwrap().as_slice(), [37; 19], "{value} on {isa}");
        }
    }
}

#[test]
fn odd_channel_counts_are_exact_with_groups_strides_and_dilation() {
    for channels in [1, 31, 33, 65, 100] {
        for (groups, stride, dilation) in [(1, 1, 1), (2, 2, 1), (3, 1, 2)] {
            let (input_shape, outputs) = ([1, groups * channels, 4, 5], groups * channels.min(33));
            let mut case = Case::same_padded(input_shape, outputs, 3).with_groups(groups);
            (case.settings.stride, case.settings.dilation) = ([stride; 2], [dilation; 2]);
            case.assert_outputs_exact(Layout::Nhwc);
        }
    }
}

#[test]
fn fully_padded_windows_sum_only_the_padding() {
    for padding_value in [PaddingValue::Zero, PaddingValue::PlusOne] {
        let mut case = Case { padding_value, ..Case::same_padded([2, 3, 2, 1], 2, 3) };
        case.settings.padding = [20, 5, 30, 4];
        case.assert_outputs_exact(Layout::Nchw);
    }
}

#[test]
fn accumulators_do_not_overflow_in_long_reductions() {
    // Each sample and each filter is all +1 or all −1.
    for (channels, size) in [(140_001, 1), (7_300, 3)] {
        let len = channels * size * size;
        let values = [vec![1.0; len], vec![-1.0; len], vec![-1.0; len]].concat();
        let expected = [1, -1, -1, -1, 1, 1, -1, 1, 1].map(|sign| sign * len as i32);
        for isa in Isa::available() {
            let builder = BinaryConv2d::builder(&values, [3, channels, size, size]).isa(isa);
            let input = Images::nhwc(&values, [3, size, size, channels]).unwrap();
            assert_eq!(builder.build().unwrap().dots(input).unwrap().as_slice(), expected, "{isa}");
        }
    }
}

#[test]
fn accumulators_do_not_overflow_in_narrow_groups() {
    // A 32-bit target allows no kernel that overflows a 16-bit accumulator.
    let longest = if usize::BITS == 64 { 70_000 } else { 20_000 };
    for (channels, taps) in [(1, 255), (1, 256), (4, 63), (4, 64), (8, 31), (8, 32), (1, longest)] {
        let len = 4 * channels * taps;
        let (input, weights) = (vec![1.0; len], vec![-1.0; len]);
        let input = Images::nlc(&input, [1, taps, 4 * channels]).unwrap();
        for isa in Isa::available() {
            let builder = BinaryConv2d::builder(&weights, [4, channels, 1, taps]).groups(4);
            let dots = builder.isa(isa).build().unwrap().dots(input).unwrap();
            assert_eq!(dots.as_slice(), [-((channels * taps) as i32); 4], "{isa}");
        }
    }
}

#[test]
fn empty_batch_gives_an_empty_output() {
    let layer = BinaryConv2d::builder(&[1.0; 18], [2, 1, 3, 3]).build().unwrap();
    let input = Images::nhwc(&[], [0, 4, 5, 1]).unwrap();
    let expected = Shape { batch: 0, height: 2, width: 3, channels: 2 };
    assert_eq!(layer.forward(input).unwrap().shape(), expected);
    assert_eq!(layer.signs(input).unwrap().shape(), expected);
    assert_eq!(BinaryLinear::builder(&[1.0; 6], [2, 3]).build().unwrap().forward(&[]).unwrap(), []);
}

proptest! {
    #![proptest_config(create_config(100))]

    /// The batch norm's means are integers, so many outputs are within a rounding error of zero.
    #[test]
    fn thresholds_match_the_f32_sign_before_and_after_pooling(case in Case::any(), layout in any_layout()) {
        let ((input, weights), shape @ [_, k, h, w]) = (case.generate_operands(), case.output_shape());
        let special_scales = [0.0, -0.0, 1e-40, -1e-40, 3e38, -3e38];
        let scale = case.generate_values(k, 2).into_iter().enumerate();
        let scale: Vec<_> = scale.map(|(j, value)| special_scales.get(j % 16).unwrap_or(&value) / 64.0).collect();
        let bias: Vec<_> = case.generate_values(k, 3).iter().map(|&b| if b.abs() < 0.5 { 0.0 } else { b }).collect();
        let mean: Vec<_> = case.generate_values(k, 4).iter().map(|mean| (4.0 * mean).round()).collect();
        let batch_norm = BatchNorm { scale: &scale, bias: &bias, mean: &mean, variance: &vec![3.0; k], epsilon: 1e-5 };
        let input = convert_layout(&input, case.input_shape, layout);
        let input = view_images(&input, case.input_shape, layout);

        for isa in Isa::available() {
            let layer = case.create_builder(&weights).batch_norm(batch_norm).isa(isa).build().unwrap();
            let (values, bits) = (collect_nchw(layer.forward(input).unwrap().view()), layer.signs(input).unwrap());
            prop_assert_eq!(bits.words(), pack_signs(&values, shape));

            // Pooling before the batch norm selects the output of the largest dot product.
            let dots = convert_to_f32(&collect_nchw(layer.dots(input).unwrap().view()));
            let pooling = Pooling::new([h.min(2), w.min(2)]);
            let select_output = |index @ [n, j, ..]: [usize; 4]| {
                let (maximum, plane_start) = (pooling.max_at(Tensor::nchw(&dots, shape), index), (n * k + j) * h * w);
                values[plane_start + dots[plane_start..].iter().position(|&dot| dot == maximum).unwrap()]
            };
            let expected: Vec<_> = indices(pooling.output_shape(shape)).map(select_output).collect();
            let pool = BitMaxPool2d::builder(pooling.kernel).before_scale(layer.scale()).build().unwrap();
            let pooled = pool.forward(&bits).unwrap();
            prop_assert_eq!(pooled.words(), pack_signs(&expected, pooling.output_shape(shape)));
        }
    }
}
