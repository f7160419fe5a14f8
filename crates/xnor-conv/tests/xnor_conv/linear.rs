//! The dense layer, against the reference.

use crate::tensors::*;
use proptest::prelude::*;
use test_support::reference::{Tensor, indices};
use test_support::{assert_close, assert_error_names_argument, create_config, random};
use xnor_conv::*;

/// Computes the ±1 dot product of each row of `input` with each row of `weights`.
fn compute_dots(input: &[f32], weights: &[f32], row_len: usize) -> Vec<i32> {
    let dot = |x: &[f32], w: &[f32]| {
        x.iter().zip(w).map(|(&x, &w)| (binarize(x) * binarize(w)) as i32).sum()
    };
    input.chunks(row_len).flat_map(|x| weights.chunks(row_len).map(move |w| dot(x, w))).collect()
}

fn transpose(values: &[f32], [rows, columns]: [usize; 2]) -> Vec<f32> {
    Tensor::nchw(values, [1, 1, rows, columns]).permute([0, 1, 3, 2]).to_vec()
}

proptest! {
    #![proptest_config(create_config(150))]

    #[test]
    fn every_input_and_weight_format_is_exact(
        (n, k, c, [h, w]) in (1..40usize, any_channel_count(), any_channel_count(), [1..4usize, 1..3]),
        seed in 0..u64::MAX,
    ) {
        let len = h * w * c;
        let (input, weights) = (random(n * len, seed), random(k * len, seed + 1));
        let expected = compute_dots(&input, &weights, len);
        let pack_rows = |rows: &[f32], row_count| {
            pack_signs_dirty(&Tensor::nhwc(rows, [row_count, h, w, c]).to_vec(), [row_count, c, h, w])
        };
        let (input_words, weight_words) = (pack_rows(&input, n), pack_rows(&weights, k));
        let (transposed_input, transposed_weights) = (transpose(&input, [n, len]), transpose(&weights, [k, len]));
        let reversed_input: Vec<_> = input.iter().rev().copied().collect();
        let mut images = ImagesBuf::zeros(Shape { batch: n, height: h, width: w, channels: c }, Layout::Nhwc).unwrap();
        images.as_mut_slice().copy_from_slice(&input);
        let inputs: [Rows<'_>; 5] = [
            (&input).into(),
            (&images).into(),
            MatRef::col_major(&transposed_input, [n, len]).unwrap().into(),
            MatRef::strided(&reversed_input, [n, len], [-(len as isize), -1]).unwrap().into(),
            view_bits(&input_words, [n, c, h, w]).into(),
        ];
        let builders = [
            BinaryLinear::builder(&weights, [k, len]),
            BinaryLinear::builder(&transposed_weights, [len, k]).transposed(),
            BinaryLinear::builder_from_bits(view_bits(&weight_words, [k, c, h, w])),
        ];
        for (builder, isa) in builders.iter().flat_map(|builder| Isa::available().map(move |isa| (builder, isa))) {
            let layer = builder.clone().isa(isa).build().unwrap();
            prop_assert_eq!([layer.out_features(), layer.in_features()], [k, len]);
            for rows in inputs {
                prop_assert_eq!(&layer.dots(rows).unwrap(), &expected);
            }
            let signs = layer.signs(&input).unwrap();
            prop_assert_eq!(signs.words(), pack_signs(&convert_to_f32(&expected), [n, k, 1, 1]));
        }
    }

    #[test]
    fn scaling_and_residual_match_f64(
        (n, k, len) in (1..20usize, any_channel_count(), any_channel_count()),
        supplies_beta in any::<bool>(),
        seed in 0..u64::MAX / 2,
    ) {
        let [input, weights, bias, addends] =
            [(n * len, 0), (k * len, 1), (k, 2), (n * k, 3)].map(|(len, stream)| random(len, seed + stream));
        let average_magnitudes = |rows: &[f32]| -> Vec<f32> {
            rows.chunks(len).map(|row| row.iter().map(|x| x.abs()).sum::<f32>() / len as f32).collect()
        };
        let alpha = average_magnitudes(&weights);
        let beta = if supplies_beta { random(n, seed + 4) } else { average_magnitudes(&input) };
        let expected = indices([n, k]).zip(compute_dots(&input, &weights, len)).map(|([i, j], dot)| {
            let y = f64::from(dot) * f64::from(alpha[j]) * f64::from(beta[i]) + f64::from(bias[j]);
            (y.max(0.0) + f64::from(addends[j * n + i]), 1e-4)
        });

        let builder = BinaryLinear::builder(&weights, [k, len]).mean_weight_scale().mean_input_scale();
        let layer = builder.bias(&bias).activation(Activation::Relu).build().unwrap();
        let rows = if supplies_beta { Rows::from(&input).scaled_by(&beta) } else { Rows::from(&input) };
        let (residual, mut output) = (MatRef::col_major(&addends, [n, k]).unwrap(), vec![f32::NAN; n * k]);
        layer.forward_residual_into(rows, Residual::After(residual), &mut output).unwrap();
        assert_close(&output, expected, ());
    }
}

#[test]
fn images_are_rejected_unless_each_sample_is_one_row() {
    let layer = BinaryLinear::builder(&[1.0; 4], [1, 4]).build().unwrap();
    let unpooled = Shape { batch: 1, height: 2, width: 2, channels: 4 };
    let images = ImagesBuf::zeros(unpooled, Layout::Nchw).unwrap();
    assert_error_names_argument(layer.forward(&images), "input");
}
