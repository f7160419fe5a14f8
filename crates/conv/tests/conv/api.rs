//! Conventions and conveniences of the public API.

use conv::{
    Activation, Algorithm, Conv1d, Conv2d, Conv3d, ConvTranspose2d, Images, ImagesBuf, ImagesMut,
    Layout, MaxPool2d, Padding, Residual, Result, Volumes, WeightOrder,
};
use test_support::{assert_bitwise_equal, count_allocations, random};

#[test]
fn with_activation_equals_building_with_it() -> Result<()> {
    let (weights, x) = (random(24 * 16, 1), random(16 * 20 * 20, 2));
    let (builder, images) =
        (Conv2d::builder(&weights, [24, 16, 1, 1]), Images::nchw(&x, [1, 16, 20, 20])?);
    let plain = builder.clone().build()?;
    // The first call selects the NCHW kernel, which has no PReLU.
    plain.forward(images)?;
    for activation in [Activation::Silu, Activation::Prelu { slopes: random(24, 3) }] {
        let expected = builder.clone().activation(activation.clone()).build()?.forward(images)?;
        let actual = plain.with_activation(activation.clone())?.forward(images)?;
        assert_bitwise_equal(actual.as_slice(), expected.as_slice(), activation);
    }
    assert!(plain.with_activation(Activation::Prelu { slopes: vec![1.0] }).is_err());
    Ok(())
}

#[test]
fn named_paddings_equal_their_explicit_forms() -> Result<()> {
    let (weights, x) = (random(2 * 3 * 4 * 3, 1), random(3 * 6 * 8, 2));
    let images = Images::nhwc(&x, [1, 6, 8, 3])?;
    let run = |padding| {
        Conv2d::builder(&weights, [2, 3, 4, 3])
            .stride([1, 2])
            .padding(padding)
            .build()?
            .forward(images)
    };
    let pairs = [
        (Padding::Same, [1, 0, 2, 1]),
        (Padding::SameLower, [2, 1, 1, 0]),
        (Padding::Valid, [0; 4]),
    ];
    for (named, explicit) in pairs {
        assert_bitwise_equal(run(named)?.as_slice(), run(explicit.into())?.as_slice(), named);
    }

    let (volumes, builder) =
        (Volumes::ndhwc(&x, [1, 3, 2, 8, 3])?, Conv3d::builder(&weights, [2, 3, 2, 2, 3]));
    let same = builder.clone().padding(Padding::Same).build()?.forward(volumes)?;
    let explicit = builder.padding([0, 0, 1, 1, 1, 1]).build()?.forward(volumes)?;
    assert_bitwise_equal(same.as_slice(), explicit.as_slice(), "3-D");

    let causal = Conv1d::builder(&[1.0, 10.0], [1, 1, 2]).padding([1, 0]).build()?;
    assert_eq!(
        causal.forward(Images::ncl(&[1.0, 2.0, 3.0], [1, 1, 3])?)?.as_slice(),
        [10.0, 21.0, 32.0]
    );
    Ok(())
}

#[test]
fn a_tflite_transposed_filter_has_its_output_channels_first() -> Result<()> {
    let layer = ConvTranspose2d::builder(&[1.0, 2.0, 3.0, 4.0], [2, 1, 1, 2])
        .weight_order(WeightOrder::Ohwi)
        .build()?;
    assert_eq!(layer.forward(Images::nhwc(&[1.0, 10.0], [1, 1, 1, 2])?)?.as_slice(), [21.0, 43.0]);
    Ok(())
}

#[test]
fn keras_and_tflite_depthwise_filters_load_as_stored() -> Result<()> {
    // Two taps, two input channels, and a depth multiplier of 2.
    let (weights, x) = ([1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0], [1.0, 10.0, 100.0, 1000.0]);
    let keras = Conv2d::builder(&weights, [1, 2, 2, 2]).weight_order(WeightOrder::Hwcm);
    let tflite = Conv2d::builder(&weights, [1, 1, 2, 4]).weight_order(WeightOrder::Ihwo);
    for builder in [keras.clone(), keras.groups(2), tflite.clone().groups(2)] {
        let output = builder.build()?.forward(Images::nhwc(&x, [1, 1, 2, 2])?)?;
        assert_eq!(output.as_slice(), [501.0, 602.0, 7030.0, 8040.0]);
    }
    let without_multiplier = tflite.build()?.forward(Images::nhwc(&[1.0; 8], [1, 1, 2, 4])?)?;
    assert_eq!(without_multiplier.as_slice(), [6.0, 8.0, 10.0, 12.0]);
    Ok(())
}

#[test]
fn a_layer_reads_one_half_of_a_tensor_while_writing_the_other() -> Result<()> {
    let (weights, x) = (random(9 * 9 * 3 * 3, 1), random(2 * 18 * 7 * 8, 2));
    let layer = Conv2d::builder(&weights, [9, 9, 3, 3]).padding(1).build()?;
    for layout in [Layout::Nhwc, Layout::Nchw] {
        let mut both = Images::nchw(&x, [2, 18, 7, 8])?.to_layout(layout)?;
        let mut expected = both.clone();
        layer.forward_into(both.view().channels(0..9)?, expected.view_mut().channels(9..18)?)?;
        let (input, output) = both.view_mut().split_channels(9)?;
        layer.forward_into(input.view(), output)?;
        assert_bitwise_equal(both.as_slice(), expected.as_slice(), layout);
    }
    Ok(())
}

#[test]
fn one_buffer_receives_outputs_of_varying_size() -> Result<()> {
    let (layer, pool) = (Conv2d::builder(&[2.0], [1; 4]).build()?, MaxPool2d::builder(1).build()?);
    let (x, mut buffer) = (random(64, 1), ImagesBuf::default());
    for width in [64, 3, 40] {
        let x = Images::nhwc(&x[..width], [1, 1, width, 1])?;
        let (result, allocations) =
            count_allocations(|| layer.forward_into(x, buffer.resize_to_fit()));
        result?;
        assert!(width == 64 || allocations.count == 0, "{allocations:?}");
        assert_eq!(buffer.as_slice(), layer.forward(x)?.as_slice());
        pool.forward_into(x, buffer.resize_to_fit())?;
        assert_eq!(Some(buffer.as_slice()), x.as_slice());
    }
    Ok(())
}

#[test]
fn a_residual_may_be_a_buffer_a_view_or_the_output() -> Result<()> {
    let layer = Conv2d::builder(&[-2.0], [1; 4]).activation(Activation::Relu).build()?;
    let (x, mut output) = (Images::nhwc(&[1.0], [1; 4])?, [0.0]);
    let buffer = Images::nhwc(&[5.0], [1; 4])?.to_layout(Layout::Nhwc)?;
    layer.forward_residual_into(x, Residual::Before(&buffer), &mut output)?;
    assert_eq!(output, [3.0]);
    layer.forward_residual_into(
        x,
        Residual::OutputBefore,
        ImagesMut::nhwc(&mut output, [1; 4])?,
    )?;
    assert_eq!(output, [1.0]);
    layer.forward_residual_into(x, Residual::After(buffer.view()), &mut output)?;
    assert_eq!(output, [5.0]);
    Ok(())
}

#[test]
fn a_clone_shares_the_packed_weights() -> Result<()> {
    let (weights, x) = (random(16 * 16 * 3 * 3, 1), random(16 * 8 * 8, 2));
    let (layer, x) =
        (Conv2d::builder(&weights, [16, 16, 3, 3]).build()?, Images::nhwc(&x, [1, 8, 8, 16])?);
    let (clone, allocations) = count_allocations(|| layer.clone());
    assert_eq!(allocations.count, 0);
    let expected = layer.forward(x)?;
    drop(layer);
    assert_bitwise_equal(clone.forward(x)?.as_slice(), expected.as_slice(), "clone");
    Ok(())
}

#[test]
fn algorithms_parse_from_their_names() {
    let names = [
        ("direct", Algorithm::Direct),
        ("lanewise", Algorithm::Lanewise),
        ("pixelwise", Algorithm::Pixelwise),
        ("subpixel", Algorithm::Subpixel),
        ("pointwise-nchw", Algorithm::PointwiseNchw),
        ("winograd4x2", Algorithm::Winograd { tile: [4, 2] }),
    ];
    for (name, algorithm) in names {
        assert_eq!((name.parse(), algorithm.to_string().as_str()), (Ok(algorithm), name));
    }
}
