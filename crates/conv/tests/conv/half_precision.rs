//! f16 and bf16 weights.

use crate::layer::LayerSettings;
use crate::problem::{Problem, Tiles};
use crate::strategies::{any_case, pointwise_nchw_case, small_sizes, subpixel_case};
use conv::{Conv2d, Images, Precision, Result, Weights, bf16, f16};
use proptest::prelude::*;
use test_support::{assert_bitwise_equal, assert_error_names_argument, create_config, random};

proptest! {
    #![proptest_config(create_config(200))]

    /// The other tests compare f32 layers with f64.
    #[test]
    fn half_weights_equal_their_widened_values(
        case in prop_oneof![8 => any_case(small_sizes()), 1 => subpixel_case(), 1 => pointwise_nchw_case()],
        (is_bf16, tile) in (any::<bool>(), 0..1000usize),
    ) {
        let problem = Problem::new(case);
        for variant in problem.list_variants(Tiles::One(tile)) {
            problem.with_settings(variant, |settings| {
                let Weights::F32(values) = settings.weights else { unreachable!() };
                let f16_values: Vec<_> = values.iter().map(|&value| f16::from_f32(value)).collect();
                let bf16_values: Vec<_> = values.iter().map(|&value| bf16::from_f32(value)).collect();
                let (half, widened): (Weights<'_>, Vec<_>) = match is_bf16 {
                    true => ((&bf16_values).into(), bf16_values.iter().map(|value| value.to_f32()).collect()),
                    false => ((&f16_values).into(), f16_values.iter().map(|value| value.to_f32()).collect()),
                };
                let run = |weights, precision| problem.run(&*LayerSettings { weights, precision, ..settings.clone() }.build().unwrap());
                let expected = run((&widened).into(), None);
                assert_bitwise_equal(&run(half, None), &expected, (variant, "half"));
                if !problem.case.has_batch_norm && !problem.case.has_output_scale {
                    assert_bitwise_equal(&run(settings.weights, Some(half.precision())), &expected, (variant, "rounded"));
                }
            });
        }
    }
}

#[test]
fn half_precision_halves_the_packed_weights() -> Result<()> {
    let weights = random(64 * 32, 1);
    let builder = Conv2d::builder(&weights, [64, 32, 1, 1]);
    let single = builder.clone().build()?;
    for precision in [Precision::F16, Precision::Bf16] {
        let half = builder.clone().round_to(precision).build()?;
        assert_eq!((half.precision(), 2 * half.packed_bytes()), (precision, single.packed_bytes()));
    }
    Ok(())
}

#[test]
fn scaled_weights_are_rounded_only_on_request() -> Result<()> {
    let (weights, scale, x) = ([f16::ONE], [1.0 / 3.0], Images::nhwc(&[1.0], [1; 4])?);
    let builder = Conv2d::builder_from(&weights, [1; 4]).output_scale(&scale);
    let exact = builder.clone().build()?;
    assert_eq!((exact.precision(), exact.forward(x)?.as_slice()), (Precision::F32, &scale[..]));
    let rounded = builder.round_to(Precision::F16).build()?;
    assert_eq!(rounded.forward(x)?.as_slice(), [f16::from_f32(scale[0]).to_f32()]);
    Ok(())
}

#[test]
fn a_weight_that_is_not_finite_in_its_precision_is_an_error() {
    assert_error_names_argument(
        Conv2d::builder(&[7e4], [1; 4]).round_to(Precision::F16).build(),
        "weights",
    );
    assert_error_names_argument(Conv2d::builder_from(&[bf16::NAN], [1; 4]).build(), "weights");
    assert_error_names_argument(Conv2d::builder_from(&[f16::ONE; 2], [1; 4]).build(), "weights");
    let scaled = |weight| {
        Conv2d::builder(weight, [1; 4]).output_scale(&[0.5]).round_to(Precision::F16).build()
    };
    assert_error_names_argument(scaled(&[2e5]), "weights after batch_norm and output_scale");
    assert!(scaled(&[1e5]).is_ok());
}
