//! An invalid argument gives an error that names it, and leaves the output unmodified.

use test_support::assert_error_names_argument;
use xnor_conv::*;

const ONES: [f32; 72] = [1.0; 72];

fn create_builder() -> BinaryBuilder<'static, BinaryConv2d> {
    BinaryConv2d::builder(&ONES, [4, 2, 3, 3])
}

fn view_ones(nhwc_shape: [usize; 4]) -> Images<'static> {
    Images::nhwc(&ONES[..nhwc_shape.iter().product()], nhwc_shape).unwrap()
}

#[test]
fn invalid_settings_are_named() {
    assert_error_names_argument(create_builder().stride(0).build(), "stride");
    assert_error_names_argument(create_builder().dilation(0).build(), "dilation");
    assert_error_names_argument(create_builder().groups(0).build(), "groups");
    assert_error_names_argument(create_builder().groups(3).build(), "groups");
    assert_error_names_argument(create_builder().scale(&ONES).build(), "scale");
    assert_error_names_argument(create_builder().bias(&[f32::NAN; 4]).build(), "bias");
    assert_error_names_argument(
        create_builder().input_thresholds(&ONES[..4]).build(),
        "input_thresholds",
    );
    let prelu = Activation::Prelu { slopes: vec![] };
    assert_error_names_argument(create_builder().activation(prelu).build(), "slopes");
    assert_error_names_argument(BinaryConv2d::builder(&ONES, [4, 2, 3, 2]).build(), "weights");
    assert_error_names_argument(BinaryConv2d::builder(&[], [4, 0, 3, 3]).build(), "weights");
    let overflowing = BinaryLinear::builder(&[3e38], [1, 1]).mean_weight_scale().scale(&[2.0]);
    assert_error_names_argument(overflowing.build(), "folded scale");
    let packed = BinaryConv2d::builder_from_bits(BitImages::new(&[0], [1, 1, 1, 8]).unwrap());
    assert_error_names_argument(packed.mean_weight_scale().build(), "mean_weight_scale");
    assert_error_names_argument(BitImages::new(&[0], [1, 1, 1, 33]), "words");
    assert_error_names_argument(BitMaxPool2d::builder(0).build(), "kernel");
    assert_error_names_argument(
        BitMaxPool2d::builder(2).before_scale(&[f32::NAN]).build(),
        "before_scale",
    );

    let error = BinaryLinear::builder(&[0.0, f32::INFINITY], [1, 2]).build().unwrap_err();
    assert_eq!(error, Error::NonFinite { argument: "weights", index: 1 });
}

#[test]
fn invalid_call_arguments_are_named_and_leave_the_output_unmodified() {
    let (layer, input) = (create_builder().build().unwrap(), view_ones([1, 3, 3, 2]));
    let output = &mut [7.0; 4][..];
    assert_error_names_argument(layer.forward_into(view_ones([1, 3, 3, 3]), &mut *output), "input");
    assert_error_names_argument(
        layer.forward_into(view_ones([1, 2, 3, 2]), &mut *output),
        "height",
    );
    assert_error_names_argument(layer.forward_into(input, &mut output[..3]), "output");
    let residual = Residual::Before(input);
    assert_error_names_argument(
        layer.forward_residual_into(input, residual, &mut *output),
        "residual",
    );
    let scaled = Input::from(input).scaled_by(&ONES);
    assert_error_names_argument(layer.forward_into(scaled, &mut *output), "scaled_by");
    assert_error_names_argument(layer.signs_into(input, &mut BitImagesBuf::default()), "output");
    assert_error_names_argument(layer.signs_into(input, &mut [0; 2]), "output");
    assert_error_names_argument(Sign::new().thresholds(&ONES).forward(input), "thresholds");

    let bits = Sign::new().forward(input).unwrap();
    let dense = BinaryLinear::builder(&ONES[..20], [4, 5]).build().unwrap();
    assert_error_names_argument(dense.forward_into(&ONES[..6], &mut *output), "input");
    assert_error_names_argument(dense.forward_into(&bits, &mut *output), "input");
    let residual = Residual::After(MatRef::row_major(&ONES[..4], [4, 1]).unwrap());
    assert_error_names_argument(
        dense.forward_residual_into(&ONES[..5], residual, &mut *output),
        "residual",
    );
    let pool = BitMaxPool2d::builder(2).before_scale(&ONES).build().unwrap();
    assert_error_names_argument(pool.forward(&bits), "input");
    let layer = create_builder().mean_input_scale().build().unwrap();
    assert_error_names_argument(layer.forward_into(&bits, &mut *output), "input");
    assert_eq!(output, [7.0; 4]);
}

#[test]
fn beta_and_activations_require_f32_output() {
    let input = view_ones([1, 3, 3, 2]);
    let (layer, scaled) = (create_builder().build().unwrap(), Input::from(input).scaled_by(&[1.0]));
    assert_error_names_argument(layer.signs(scaled), "scaled_by");
    assert_error_names_argument(layer.dots(scaled), "scaled_by");
    let layer = create_builder().mean_input_scale().build().unwrap();
    assert_error_names_argument(layer.signs(input), "mean_input_scale");
    let layer = create_builder().activation(Activation::Relu).build().unwrap();
    assert_error_names_argument(layer.signs(input), "activation");
}

#[track_caller]
fn assert_message_contains<T>(result: Result<T>, fragments: &[&str]) {
    let message = result.err().expect("the call fails").to_string();
    for fragment in fragments {
        assert!(message.contains(fragment), "{fragment:?} is missing from {message:?}");
    }
}

#[test]
fn channel_mismatch_reports_the_input_shape_layout_weight_shape_and_groups() {
    // A depthwise layer without `groups`.
    let layer = BinaryConv2d::builder(&ONES, [8, 1, 3, 3]).build().unwrap();
    let input = view_ones([1, 3, 3, 8]);
    let fragments = ["NHWC [1, 3, 3, 8]", "[8, 1, 3, 3]", "groups = 1"];
    assert_message_contains(layer.forward(input), &fragments);
    let bits = Sign::new().forward(input).unwrap();
    assert_message_contains(layer.signs(&bits), &["bit-packed NHWC [1, 3, 3, 8]", "groups = 1"]);

    // NHWC dimensions passed to `nchw`. The weight shape is reported as it was given.
    let builder = BinaryConv2d::builder(&ONES[..32], [1, 1, 4, 8]).weight_order(WeightOrder::Hwio);
    let input = Images::nchw(&ONES, [1, 3, 3, 8]).unwrap();
    let fragments = ["NCHW [1, 3, 3, 8]", "[1, 1, 4, 8]", "groups = 2"];
    assert_message_contains(builder.groups(2).build().unwrap().dots(input), &fragments);

    let dense = BinaryLinear::builder(&ONES[..20], [4, 5]).build().unwrap();
    assert_message_contains(dense.forward(&bits), &["[1, 3, 3, 8]", "in_features = 5"]);
}
