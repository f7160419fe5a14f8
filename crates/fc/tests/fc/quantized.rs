//! `QuantizedLinear`, and `Linear` with 8-bit weights, on every instruction set.

use fc::{
    AsI32, BatchNorm, Format, Isa, Linear, MatMut, MatRef, Precision, Quantization,
    QuantizedLinear, QuantizedWeights,
};
use proptest::prelude::*;
use test_support::quantized::{ByteCase, Levels, QuantizedCall, QuantizedCase, QuantizedOperands};
use test_support::reference::{Sum, indices};
use test_support::{
    Guard, Guarded, assert_error_names_argument, boundary_size, create_config, fuzz_arguments,
    random, run_in_pool,
};

/// `[batch, inputs, outputs]`, around the sizes of tiles and of blocks.
fn any_shape() -> impl Strategy<Value = [usize; 3]> {
    let scale = if test_support::is_reduced_effort() { 1 } else { 10 };
    prop_oneof![
        20 => [0..15usize, 1..70usize, 1..140usize],
        1 => [1..9usize, 200 * scale..500 * scale, 1..70usize],
        1 => [14 * scale..40 * scale, 1..40usize, 20 * scale..60 * scale],
    ]
}

/// Moves the elements of a row-major `[rows, columns]` matrix to column-major order, if `is_transposed`.
fn transpose_if<T: Copy>(is_transposed: bool, values: &[T], [rows, columns]: [usize; 2]) -> Vec<T> {
    match is_transposed {
        true => {
            indices([columns, rows]).map(|[column, row]| values[row * columns + column]).collect()
        }
        false => values.to_vec(),
    }
}

struct Call<'a> {
    layer: QuantizedLinear,
    operands: &'a QuantizedOperands,
    batch: usize,
    is_col_major: bool,
}

impl QuantizedCall for Call<'_> {
    fn run<F: Format>(
        &self,
        format: F,
        values: Vec<F::Element>,
        residual_format: F,
    ) -> Vec<F::Element> {
        let &Self { ref layer, operands, batch, is_col_major } = self;
        let (input_shape, shape) = ([batch, layer.in_features()], [batch, layer.out_features()]);
        let x = Guarded::new(&transpose_if(is_col_major, &operands.x, input_shape), Guard::After);
        let mut y = Guarded::new(&transpose_if(is_col_major, &values, shape), Guard::After);
        let (x, output) = match is_col_major {
            true => (MatRef::col_major(&x, input_shape), MatMut::col_major(&mut y, shape)),
            false => (MatRef::row_major(&x, input_shape), MatMut::row_major(&mut y, shape)),
        };
        let (x, x_format, output) = (x.unwrap(), operands.input_format, output.unwrap());
        match operands.case.residual.map(|r| r.map(|()| MatRef::row_major(&values, shape).unwrap())) {
            None => layer.forward_into(x, x_format, output, format),
            Some(residual) => layer.forward_residual_into(x, x_format, residual, residual_format, output, format),
        }
        .unwrap();
        transpose_if(is_col_major, &y, [shape[1], shape[0]])
    }
}

fn check_layer(
    [batch, inputs, outputs]: [usize; 3],
    case: QuantizedCase,
    [is_transposed, is_col_major]: [bool; 2],
) {
    let operands = &QuantizedOperands::new(case, batch * inputs, outputs * inputs, outputs);
    let (x, weights) = (operands.center_input(), operands.center_weights(|index| index / inputs));
    let compute_sum = |[row, output]: [usize; 2]| {
        let pairs = x[row * inputs..][..inputs].iter().zip(&weights[output * inputs..]);
        (output, pairs.map(|(&x, &weight)| x as i64 * weight as i64).sum())
    };
    let sums: Vec<_> = indices([batch, outputs]).map(compute_sum).collect();
    let stored = transpose_if(is_transposed, &operands.weights, [outputs, inputs]);
    let results = Vec::from_iter(Isa::available().map(|isa| {
        let builder = match is_transposed {
            true => QuantizedLinear::builder(operands.describe_weights(&stored), [inputs, outputs])
                .transposed(),
            false => {
                QuantizedLinear::builder(operands.describe_weights(&stored), [outputs, inputs])
            }
        };
        let builder =
            operands.real_bias.iter().fold(builder, |builder, bias| builder.real_bias(bias));
        let layer = builder
            .bias(&operands.bias)
            .activation(operands.activation.clone())
            .isa(isa)
            .build()
            .unwrap();
        operands.check(&Call { layer, operands, batch, is_col_major }, &sums, &isa.to_string())
    }));
    assert!(results.iter().all(|result| *result == results[0]));
}

proptest! {
    #![proptest_config(create_config(300))]

    #[test]
    fn quantized_layers_are_exact(shape in any_shape(), case in QuantizedCase::any(), orders: [bool; 2], thread_count in 1..4usize) {
        run_in_pool(thread_count, || check_layer(shape, case, orders));
    }

    #[test]
    fn f32_activations_meet_the_dot_product_bound([batch, inputs, outputs] in any_shape(), case in QuantizedCase::any()) {
        let operands = QuantizedOperands::new(case, 0, outputs * inputs, outputs);
        let (x, weights) = (random(batch * inputs, 1), operands.center_weights(|index| index / inputs));
        let (scale, bias, zeros) = (random(outputs, 2), random(outputs, 3), vec![0.0; outputs]);
        let norm = BatchNorm { scale: &scale, bias: &bias, mean: &zeros, variance: &zeros, epsilon: 1.0 };
        for isa in Isa::available() {
            let builder = Linear::builder_quantized(operands.describe_weights(&operands.weights), [outputs, inputs]);
            let y = builder.batch_norm(norm).isa(isa).build().unwrap().forward(&x).unwrap();
            for ([row, output], actual) in indices([batch, outputs]).zip(y) {
                let factor = scale[output] * operands.weight_scale(output);
                let terms = (0..inputs).map(|i| (weights[output * inputs + i] * factor, x[row * inputs + i]));
                let sum = Sum::of(terms).plus(bias[output].into());
                let tolerance = (inputs + 8) as f64 * f64::from(f32::EPSILON) * sum.magnitude;
                prop_assert!((f64::from(actual) - sum.value).abs() <= tolerance, "{isa}: {actual}, {sum:?}");
            }
        }
    }
}

#[test]
fn every_register_tile_is_exact_on_extreme_operands() {
    let input = ByteCase { levels: Levels::AllHighest, is_signed: false, zero_level: 0 };
    // The zero point selects between panels of bytes and of pairs.
    let weights = [(Levels::AllLowest, 128), (Levels::AllHighest, 128), (Levels::Uniform, 0)];
    let step = if test_support::is_reduced_effort() { 17 } else { 3 };
    for (batch, outputs) in
        (1..=13).flat_map(|batch| (1..100).step_by(step).map(move |n| (batch, n)))
    {
        for (levels, zero_level) in weights {
            let case =
                QuantizedCase::of_sums(input, ByteCase { levels, is_signed: true, zero_level });
            check_layer([batch, 23, outputs], case, [false; 2]);
        }
    }
}

#[test]
fn symmetric_weights_stay_in_eight_bits() {
    let values = vec![-128i8; 64 * 256];
    let weights = QuantizedWeights::new(&values, &[1.0]);
    assert_eq!(
        QuantizedLinear::builder(weights, [64, 256]).build().unwrap().packed_bytes(),
        values.len()
    );
    assert_eq!(
        Linear::builder_quantized(weights, [64, 256]).build().unwrap().packed_bytes(),
        values.len()
    );
    assert_error_names_argument(
        Linear::builder_quantized(weights, [64, 256]).round_to(Precision::F16).build(),
        "round_to",
    );
}

#[test]
fn a_sum_that_could_overflow_is_an_error_at_build() {
    let values = vec![i8::MIN; 65_794];
    let build = |len: usize, bias: i32| {
        QuantizedLinear::builder(QuantizedWeights::new(&values[..len], &[1.0]), [1, len])
            .bias(&[bias])
            .build()
    };
    assert_error_names_argument(build(65_794, 0), "weights");
    assert_error_names_argument(build(1, i32::MIN), "weights");
    let y = build(65_793, -127).unwrap().forward(
        &vec![u8::MAX; 65_793],
        Quantization::new(1.0, 0u8),
        AsI32,
    );
    assert_eq!(y.unwrap(), [-i32::MAX]);
}

#[test]
fn boundary_arguments_never_panic() {
    fuzz_arguments(
        1000,
        0.2,
        prop::array::uniform3(boundary_size()),
        |[batch, inputs, outputs]| {
            let weights = vec![1i8; outputs.saturating_mul(inputs).min(16)];
            let x = vec![2u8; batch.saturating_mul(inputs).min(16)];
            let run = || {
                let layer = QuantizedLinear::builder(
                    QuantizedWeights::new(&weights, &[1.0]),
                    [outputs, inputs],
                )
                .build()?;
                layer.forward(
                    MatRef::row_major(&x, [batch, inputs])?,
                    Quantization::new(1.0, 0u8),
                    AsI32,
                )
            };
            run()
                .inspect(|y| assert!(y.iter().all(|&sum| sum as usize == 2 * inputs)))
                .is_ok_and(|y| !y.is_empty())
        },
    );
}
