//! An invalid argument gives an error that names it, and leaves the output unmodified.

use crate::case::any_precision;
use fc::{
    Activation, BatchNorm, Error, Linear, MatRef, Precision, Residual, Result, Weights, bf16, f16,
    softmax,
};
use im2col::{ImagesBuf, Layout, Shape};
use proptest::prelude::*;
use test_support::{
    Guard, Guarded, assert_close, assert_error_names_argument, boundary_size, fuzz_arguments,
};

/// The value of every element in the fuzz tests. It is exact in every precision.
const FILL: f32 = 7.0;
const MAX_SLICE_LEN: usize = 20;

/// Usually `None`, which stands for the length that matches the shape.
fn any_length_override() -> impl Strategy<Value = Option<usize>> {
    prop::option::weighted(0.1, 0..MAX_SLICE_LEN)
}

fn allocate_matrix(rows: usize, columns: usize, length_override: Option<usize>) -> Guarded {
    let len = length_override.unwrap_or(rows.wrapping_mul(columns).min(MAX_SLICE_LEN));
    Guarded::new(&vec![FILL; len], Guard::After)
}

#[test]
fn fuzzed_layers_give_the_exact_result_or_an_error() {
    let sizes = prop::array::uniform3(boundary_size());
    let arguments =
        (sizes, prop::array::uniform4(any_length_override()), any::<[bool; 3]>(), any_precision());
    fuzz_arguments(
        10_000,
        0.25,
        arguments,
        |([batch, outputs, inputs], lens, flags, precision)| {
            let [is_transposed, has_bias, uses_matrix] = flags;
            let (weights, bias) =
                (allocate_matrix(outputs, inputs, lens[0]), allocate_matrix(outputs, 1, lens[1]));
            let (input, mut output) =
                (allocate_matrix(batch, inputs, lens[2]), allocate_matrix(batch, outputs, lens[3]));
            let layer_value = inputs as f32 * FILL * FILL + if has_bias { FILL } else { 0.0 };
            let mut run_layer = || {
                let mut builder = match is_transposed {
                    true => Linear::builder(&*weights, [inputs, outputs]).transposed(),
                    false => Linear::builder(&*weights, [outputs, inputs]),
                };
                if has_bias {
                    builder = builder.bias(&bias);
                }
                let layer = builder.round_to(precision).build()?;
                if !uses_matrix {
                    assert!(layer.forward(&*input)?.iter().all(|&value| value == layer_value));
                    return layer.forward_into(&*input, &mut *output).map(|()| layer_value);
                }
                let input = MatRef::row_major(&input, [batch, inputs])?;
                assert!(layer.forward(input)?.iter().all(|&value| value == layer_value));
                layer
                    .forward_residual_into(input, Residual::OutputAfter, &mut *output)
                    .map(|()| layer_value + FILL)
            };
            let result = run_layer();
            let expected = *result.as_ref().unwrap_or(&FILL);
            assert!(output.iter().all(|&value| value == expected), "{result:?}");
            result.is_ok() && !output.is_empty()
        },
    );
}

#[test]
fn fuzzed_softmax_gives_a_uniform_distribution_or_an_error() {
    let arguments = (boundary_size(), boundary_size(), any_length_override());
    fuzz_arguments(2000, 0.4, arguments, |(rows, classes, length_override)| {
        let mut values = allocate_matrix(rows, classes, length_override);
        let is_valid = values.len().is_multiple_of(classes);
        assert_eq!(softmax(&mut values, classes).is_ok(), is_valid);
        let expected = if is_valid { (1.0 / classes as f64, 1e-7) } else { (FILL.into(), 0.0) };
        assert_close(&values, vec![expected; values.len()], classes);
        is_valid && !values.is_empty()
    });
}

#[test]
fn errors_name_the_argument() -> Result<()> {
    let builder = Linear::builder(&[2.0f32; 6], [2, 3]);
    assert_error_names_argument(Linear::builder(&[1.0f32; 5], [2, 3]).build(), "weights");
    assert_error_names_argument(builder.clone().bias(&[0.0; 3]).build(), "bias");
    assert_error_names_argument(builder.clone().bias(&[0.0, f32::NAN]).build(), "bias");
    let prelu = Activation::Prelu { slopes: vec![0.5] };
    assert_error_names_argument(builder.clone().activation(prelu).build(), "slopes");
    let zeros = &[0.0; 2];
    let batch_norm =
        BatchNorm { scale: &[3e38; 2], bias: zeros, mean: zeros, variance: zeros, epsilon: 1.0 };
    assert_error_names_argument(builder.clone().batch_norm(batch_norm).build(), "folded weights");

    let (layer, mut output) = (builder.build()?, [FILL; 2]);
    assert_error_names_argument(layer.forward_into(&[0.0; 4], &mut output), "input");
    let input = MatRef::row_major(&[0.0; 6], [3, 2])?;
    assert_error_names_argument(layer.forward_into(input, &mut output), "input");
    assert_error_names_argument(layer.forward_into(&[0.0; 6], &mut output), "output");
    let residual = Residual::Before(MatRef::row_major(&[0.0; 2], [2, 1])?);
    assert_error_names_argument(
        layer.forward_residual_into(&[0.0; 3], residual, &mut output),
        "residual",
    );
    assert_error_names_argument(softmax(&mut output, 3), "values");
    assert_eq!(output, [FILL; 2]);
    Ok(())
}

#[test]
fn images_that_were_not_pooled_are_rejected_with_their_shape_and_layout() -> Result<()> {
    let layer = Linear::builder(&[1.0f32; 6], [2, 3]).build()?;
    let images =
        ImagesBuf::zeros(Shape { batch: 1, height: 7, width: 5, channels: 3 }, Layout::Nchw)?;
    assert_eq!(
        layer.forward(&images).unwrap_err().to_string(),
        "input: expected rows of in_features = 3 values, got rows of 105 in NCHW [1, 3, 7, 5]"
    );
    Ok(())
}

#[test]
fn non_finite_weights_are_named_by_index() {
    for value in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let values = [1.0, 1.0, 1.0, 1.0, value, 1.0];
        let (f16_values, bf16_values) = (values.map(f16::from_f32), values.map(bf16::from_f32));
        for weights in [Weights::from(&values), (&f16_values).into(), (&bf16_values).into()] {
            let error = Linear::builder(weights, [2, 3]).build().unwrap_err();
            assert_eq!(error, Error::NonFinite { argument: "weights", index: 4 });
        }
    }
}

#[test]
fn rounding_that_overflows_is_an_error() {
    let build_layer =
        |weight: f32, precision| Linear::builder(&[weight], [1, 1]).round_to(precision).build();
    let largest = build_layer(-65_519.0, Precision::F16).and_then(|layer| layer.forward(&[1.0]));
    assert_eq!(largest, Ok(vec![-65_504.0]));
    assert_error_names_argument(build_layer(65_520.0, Precision::F16), "weights");
    assert_error_names_argument(build_layer(f32::MAX, Precision::Bf16), "weights");
}
