//! Every option of `Linear`, on every instruction set, against f64.

use crate::case::Case;
use fc::{BatchNorm, Isa, Linear, MatRef, Precision, Result, Weights, bf16, f16};
use im2col::{ImagesBuf, Layout, Shape};
use proptest::prelude::*;
use test_support::matrices::{large_sizes, small_sizes};
use test_support::reference::indices;
use test_support::{assert_close, create_config, is_reduced_effort, random, random_in};

proptest! {
    #![proptest_config(create_config(1500))]

    #[test]
    fn small_layers_match_f64(case in Case::any(small_sizes())) {
        case.assert_matches_reference();
    }
}

proptest! {
    #![proptest_config(create_config(50))]

    #[test]
    fn large_layers_match_f64(case in Case::any(large_sizes())) {
        case.assert_matches_reference();
    }

    #[test]
    fn batch_norm_matches_f64(
        (outputs, inputs) in (1..40usize, 0..20usize),
        [is_transposed, has_bias] in any::<[bool; 2]>(),
    ) {
        let (weights, input) = (random(outputs * inputs, 1), random(inputs, 2));
        let [bias, scale, shift, mean] = [3, 4, 5, 6].map(|seed| random(outputs, seed));
        let variance = random_in(0.5..2.0, outputs, 7);
        let expected = (0..outputs).map(|j| {
            let weight_at = |i: usize| weights[if is_transposed { i * outputs + j } else { j * inputs + i }];
            let sum: f64 = (0..inputs).map(|i| f64::from(input[i]) * f64::from(weight_at(i))).sum();
            let [bias, scale, shift, mean, variance] = [bias[j], scale[j], shift[j], mean[j], variance[j]].map(f64::from);
            let centered = sum + if has_bias { bias } else { 0.0 } - mean;
            (centered / (variance + 0.25).sqrt() * scale + shift, 1e-5)
        });

        let mut builder = match is_transposed {
            true => Linear::builder(&weights, [inputs, outputs]).transposed(),
            false => Linear::builder(&weights, [outputs, inputs]),
        };
        if has_bias {
            builder = builder.bias(&bias);
        }
        let batch_norm = BatchNorm { scale: &scale, bias: &shift, mean: &mean, variance: &variance, epsilon: 0.25 };
        let actual = builder.batch_norm(batch_norm).build()?.forward(MatRef::row_major(&input, [1, inputs])?)?;
        assert_close(&actual, expected, ());
    }
}

/// Each tile height and width has its own kernel, for each precision.
#[test]
fn every_edge_tile_matches_f64() {
    let step = if is_reduced_effort() { 31 } else { 1 };
    for [batch, outputs] in indices([9, 130]).step_by(step) {
        for source_precision in [Precision::F16, Precision::Bf16] {
            Case { source_precision, ..Case::new([batch + 1, outputs + 1, 3]) }
                .assert_matches_reference();
        }
    }
}

#[test]
fn zero_input_features_give_the_bias() -> Result<()> {
    let layer = Linear::builder(&[0.0f32; 0], [2, 0]).bias(&[1.5, -2.0]).build()?;
    assert_eq!(layer.forward(MatRef::row_major(&[], [2, 0])?)?, [1.5, -2.0, 1.5, -2.0]);
    Ok(())
}

#[test]
fn each_sample_of_an_image_buffer_is_one_row() -> Result<()> {
    let layer = Linear::builder(&[1.0, 10.0, 100.0, 1000.0], [1, 4]).build()?;
    let pooled = Shape { batch: 2, height: 1, width: 1, channels: 4 };
    let unpooled = Shape { batch: 2, height: 2, width: 1, channels: 2 };
    for (shape, layout) in
        [(pooled, Layout::Nhwc), (pooled, Layout::Nchw), (unpooled, Layout::Nchw)]
    {
        let mut images = ImagesBuf::zeros(shape, layout)?;
        images.as_mut_slice().copy_from_slice(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
        assert_eq!(layer.forward(&images)?, [4321.0, 8765.0]);
    }
    Ok(())
}

#[test]
fn every_finite_half_precision_weight_is_stored_exactly() -> Result<()> {
    let patterns = (0..=u16::MAX).step_by(if is_reduced_effort() { 31 } else { 1 });
    let f16_values: Vec<_> =
        patterns.clone().map(f16::from_bits).filter(|w| w.is_finite()).collect();
    let bf16_values: Vec<_> = patterns.map(bf16::from_bits).filter(|w| w.is_finite()).collect();
    let cases: [(Weights, Vec<_>); 2] = [
        (Weights::from(&f16_values), f16_values.iter().map(|w| w.to_f32()).collect()),
        (Weights::from(&bf16_values), bf16_values.iter().map(|w| w.to_f32()).collect()),
    ];
    for (weights, expected) in cases {
        for isa in Isa::available() {
            let layer = Linear::builder(weights, [expected.len(), 1]).isa(isa).build()?;
            assert_close(&layer.forward(&[1.0])?, expected.iter().map(|&w| (w.into(), 0.0)), isa);
            assert!(layer.packed_bytes() < 2 * expected.len() + 256);
        }
    }
    Ok(())
}
