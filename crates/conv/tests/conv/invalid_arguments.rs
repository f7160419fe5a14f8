//! An invalid argument returns an error that names it, and leaves the output unmodified.

use conv::{
    Activation, Algorithm, AvgPool2d, BatchNorm, Conv1d, Conv2d, Conv3d, ConvTranspose2d, Error,
    GlobalAvgPool, Images, ImagesBuf, ImagesMut, MaxPool2d, Padding, PaddingMode, Residual, Result,
    Volumes,
};
use std::assert_matches;
use test_support::assert_error_names_argument;

#[test]
fn invalid_settings_are_named() {
    let builder = || Conv2d::builder(&[1.0; 72], [4, 2, 3, 3]);
    let norm = BatchNorm {
        scale: &[1.0; 4],
        bias: &[0.0; 4],
        mean: &[0.0; 4],
        variance: &[1.0; 4],
        epsilon: 0.0,
    };
    let cases = [
        (builder().stride(0), "stride"),
        (builder().dilation([1, 0]), "dilation"),
        (builder().groups(0), "groups"),
        (builder().groups(3), "groups"),
        (builder().padding(usize::MAX), "padding"),
        (builder().bias(&[0.0; 3]), "bias"),
        (builder().bias(&[f32::NAN; 4]), "bias"),
        (builder().output_scale(&[1.0; 3]), "output_scale"),
        (builder().output_scale(&[f32::INFINITY; 4]), "output_scale"),
        (builder().activation(Activation::Prelu { slopes: vec![0.5] }), "slopes"),
        (builder().batch_norm(BatchNorm { mean: &[0.0; 5], ..norm }), "batch_norm.mean"),
        (builder().batch_norm(BatchNorm { variance: &[0.0; 4], ..norm }), "batch_norm.variance"),
        (builder().algorithm(Algorithm::Winograd { tile: [9, 9] }), "algorithm"),
        (builder().algorithm(Algorithm::Subpixel), "algorithm"),
        (builder().algorithm(Algorithm::PointwiseNchw), "algorithm"),
        (Conv2d::builder(&[1.0; 71], [4, 2, 3, 3]), "weights"),
        (Conv2d::builder(&[], [4, 2, 0, 3]), "kernel"),
    ];
    for (builder, argument) in cases {
        assert_error_names_argument(builder.build(), argument);
    }
    let transposed = ConvTranspose2d::builder(&[1.0], [1; 4]).stride(2);
    assert_error_names_argument(transposed.output_padding(2).build(), "output_padding");
    assert_error_names_argument(
        Conv1d::builder(&[1.0], [1; 3]).padding(Padding::from(1)).build(),
        "padding",
    );
    assert_error_names_argument(MaxPool2d::builder(2).padding(2).build(), "padding");
    assert_error_names_argument(
        AvgPool2d::builder(2).divisor_override(0).build(),
        "divisor_override",
    );
    assert_error_names_argument("fft".parse::<Algorithm>(), "algorithm");
}

#[test]
fn invalid_calls_are_named_and_leave_the_output_unmodified() -> Result<()> {
    let (x, mut y) = ([1.0; 18], [7.0; 4]);
    let builder = Conv2d::builder(&[1.0; 72], [4, 2, 3, 3]).stride(2);
    let (layer, valid) = (builder.clone().build()?, Images::nhwc(&x, [1, 3, 3, 2])?);
    assert_error_names_argument(
        layer.forward_into(Images::nhwc(&x[..12], [1, 2, 3, 2])?, &mut y),
        "height",
    );
    assert_error_names_argument(
        layer.forward_into(Images::nchw(&x, [1, 3, 3, 2])?, &mut y),
        "input channels",
    );
    assert_error_names_argument(layer.forward_into(valid, &mut y[..3]), "output");
    assert_error_names_argument(
        layer.forward_into(valid, ImagesMut::nhwc(&mut y, [1, 2, 2, 1])?),
        "output",
    );
    assert_error_names_argument(
        layer.forward_residual_into(valid, Residual::Before(valid), &mut y),
        "residual",
    );
    let reflecting = builder.padding(3).padding_mode(PaddingMode::Reflect).build()?;
    assert_error_names_argument(reflecting.forward_into(valid, &mut y), "padding");
    let volume_layer = Conv3d::builder(&[1.0; 2], [1, 1, 2, 1, 1]).build()?;
    assert_error_names_argument(
        volume_layer.forward_into(Volumes::ndhwc(&x[..4], [1, 1, 2, 2, 1])?, &mut y),
        "depth",
    );
    assert_error_names_argument(
        GlobalAvgPool::new().forward_into(Images::nhwc(&[], [1, 0, 3, 4])?, &mut y),
        "height",
    );
    assert_eq!(y, [7.0; 4]);

    let mut buffer = ImagesBuf::default();
    assert!(
        layer
            .forward_residual_into(valid, Residual::Before(valid), buffer.resize_to_fit())
            .is_err()
    );
    assert!(buffer.as_slice().is_empty());
    Ok(())
}

#[test]
fn a_channel_mismatch_reports_the_input_the_weights_and_the_groups() -> Result<()> {
    let (x, layer) = ([0.0; 32 * 4 * 5], Conv2d::builder(&[1.0; 32 * 9], [32, 1, 3, 3]).build()?);
    assert_eq!(
        layer.forward(Images::nchw(&x, [1, 32, 4, 5])?).unwrap_err().to_string(),
        "input channels: expected 1 for weights of shape [32, 1, 3, 3] in Oihw order with groups = 1, \
         got 32 in an input of NCHW shape [1, 32, 4, 5]"
    );
    let message = layer.forward(Images::nhwc(&x, [1, 32, 4, 5])?).unwrap_err().to_string();
    assert!(message.ends_with("got 5 in an input of NHWC shape [1, 32, 4, 5]"), "{message}");
    Ok(())
}

#[test]
fn a_short_sequence_reports_its_length_and_the_window() -> Result<()> {
    let layer = Conv1d::builder(&[1.0; 3], [1, 1, 3]).dilation(4).padding([1, 2]).build()?;
    assert_eq!(
        layer.forward(Images::nlc(&[0.0; 5], [1, 5, 1])?).unwrap_err().to_string(),
        "length: expected at least 6 for kernel size 3, dilation 4 and padding [1, 2], got 5"
    );
    Ok(())
}

#[test]
fn a_non_finite_weight_is_reported_with_its_index() {
    for value in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let mut weights = [1.0; 72];
        weights[61] = value;
        let result = Conv2d::builder(&weights, [4, 2, 3, 3]).build();
        assert_matches!(result, Err(Error::NonFinite { argument: "weights", index: 61 }));
    }
    let scale_weights =
        |scales| Conv2d::builder(&[1e30, 1.0], [2, 1, 1, 1]).output_scale(scales).build();
    assert_matches!(scale_weights(&[1e30, 1.0]), Err(Error::NonFinite { index: 0, .. }));
    assert!(scale_weights(&[1.0, 1e30]).is_ok());
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs 64-bit sizes")]
fn an_output_that_overflows_or_cannot_be_allocated_is_an_error() -> Result<()> {
    let x = Images::nhwc(&[1.0], [1; 4])?;
    let run_with_padding = |padding: usize| {
        Conv2d::builder(&[1.0; 4], [4, 1, 1, 1]).padding(padding).build()?.forward(x)
    };
    assert_matches!(run_with_padding(1 << 24), Err(Error::OutOfMemory { argument: "output", .. }));
    assert_matches!(run_with_padding(1 << 30), Err(Error::Overflow { argument: "output", .. }));
    Ok(())
}
