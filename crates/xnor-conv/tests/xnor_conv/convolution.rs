//! Every option of the convolution, against the reference.

use crate::case::{Case, any_profile};
use crate::tensors::*;
use proptest::prelude::*;
use test_support::reference::{Convolution, Tensor, indices};
use test_support::{assert_bitwise_equal, assert_close, create_config, run_in_pool};
use xnor_conv::*;

/// Computes β: the mean |x| over the channels, averaged over each window.
fn compute_beta(case: &Case, input: &[f32]) -> Vec<f32> {
    let ([_, c, ..], [.., r, s]) = (case.input_shape, case.weight_shape);
    let magnitudes: Vec<_> = input.iter().map(|x| x.abs()).collect();
    let ones = vec![1.0; c * r * s];
    let sums = Convolution { groups: 1, ..case.settings }
        .all(Tensor::nchw(&magnitudes, case.input_shape), Tensor::nchw(&ones, [1, c, r, s]));
    sums.iter().map(|sum| (sum.value / ones.len() as f64) as f32).collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum BetaSource {
    None,
    InputMean,
    Argument,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum ResidualKind {
    None,
    Before,
    After,
    OutputBefore,
    OutputAfter,
}

const RESIDUAL_KINDS: [ResidualKind; 5] = {
    use ResidualKind::*;
    [Before, After, OutputBefore, OutputAfter, None]
};

#[derive(Clone, Copy, Debug)]
struct EpilogueOptions {
    input_layout: Layout,
    residual_layout: Layout,
    output_layout: Layout,
    beta_source: BetaSource,
    residual_kind: ResidualKind,
}

/// Checks a layer with α, scale, bias, batch norm and PReLU, on every instruction set.
fn check_epilogue(case: &Case, options: EpilogueOptions) {
    let ((input, weights), shape @ [_, k, h, w]) = (case.generate_operands(), case.output_shape());
    let [scale, bias, gamma, shift, mean, slopes] =
        [2, 3, 4, 5, 6, 7].map(|stream| case.generate_values(k, stream));
    let (variance, beta) = (vec![0.75; k], compute_beta(case, &input));
    let batch_norm =
        BatchNorm { scale: &gamma, bias: &shift, mean: &mean, variance: &variance, epsilon: 3.25 };
    let addends = case.generate_values(shape.iter().product(), 8);

    let terms = indices(shape).zip(case.compute_dots(&input, &weights)).zip(&addends);
    let expected = terms.map(|(([n, j, y, x], dot), &addend)| {
        let filter = weights.chunks(weights.len() / k).nth(j).unwrap();
        let alpha = filter.iter().map(|w| f64::from(w.abs())).sum::<f64>() / filter.len() as f64;
        let has_beta = options.beta_source != BetaSource::None;
        let beta = if has_beta { f64::from(beta[(n * h + y) * w + x]) } else { 1.0 };
        let [scale, bias, gamma, shift, mean, slope, addend] =
            [scale[j], bias[j], gamma[j], shift[j], mean[j], slopes[j], addend].map(f64::from);
        let y = (f64::from(dot) * scale * alpha * beta + bias - mean) / 2.0 * gamma + shift;
        let prelu = |y: f64| if y < 0.0 { y * slope } else { y };
        let y = match options.residual_kind {
            ResidualKind::None => prelu(y),
            ResidualKind::Before | ResidualKind::OutputBefore => prelu(y + addend),
            ResidualKind::After | ResidualKind::OutputAfter => prelu(y) + addend,
        };
        (y, 2e-6 * (f64::from(dot.abs()) + 2.0))
    });
    let expected: Vec<_> = expected.collect();

    let input = convert_layout(&input, case.input_shape, options.input_layout);
    let mut input = Input::from(view_images(&input, case.input_shape, options.input_layout));
    if options.beta_source == BetaSource::Argument {
        input = input.scaled_by(&beta);
    }
    let tensor = convert_layout(&addends, shape, options.residual_layout);
    let tensor = view_images(&tensor, shape, options.residual_layout);
    let residual = match options.residual_kind {
        ResidualKind::None => None,
        ResidualKind::Before => Some(Residual::Before(tensor)),
        ResidualKind::After => Some(Residual::After(tensor)),
        ResidualKind::OutputBefore => Some(Residual::OutputBefore),
        ResidualKind::OutputAfter => Some(Residual::OutputAfter),
    };
    for isa in Isa::available() {
        let mut builder = case.create_builder(&weights).isa(isa);
        builder = builder.mean_weight_scale().scale(&scale).bias(&bias).batch_norm(batch_norm);
        if options.beta_source == BetaSource::InputMean {
            builder = builder.mean_input_scale();
        }
        let layer =
            builder.activation(Activation::Prelu { slopes: slopes.clone() }).build().unwrap();
        let mut output = ImagesBuf::zeros(tensor.shape(), options.output_layout).unwrap();
        output.as_mut_slice().copy_from_slice(&convert_layout(
            &addends,
            shape,
            options.output_layout,
        ));
        match residual {
            Some(residual) => layer.forward_residual_into(input, residual, &mut output).unwrap(),
            None => layer.forward_into(input, &mut output).unwrap(),
        }
        assert_close(&collect_nchw(output.view()), expected.iter().copied(), (isa, case, options));
    }
}

proptest! {
    #![proptest_config(create_config(200))]

    #[test]
    fn unscaled_outputs_are_exact(case in Case::any(), layout in any_layout()) {
        case.assert_outputs_exact(layout);
    }

    #[test]
    fn packed_windows_are_exact(case in Case::any_narrow(), layout in any_layout(), profile in any_profile()) {
        profile.scope(|| case.assert_outputs_exact(layout));
    }

    #[test]
    fn epilogue_matches_f64(
        case in Case::any(),
        [input_layout, residual_layout, output_layout] in [any_layout(), any_layout(), any_layout()],
        beta_source in prop::sample::select(vec![BetaSource::None, BetaSource::InputMean, BetaSource::Argument]),
        residual_kind in prop::sample::select(&RESIDUAL_KINDS[..]),
    ) {
        let options = EpilogueOptions { input_layout, residual_layout, output_layout, beta_source, residual_kind };
        check_epilogue(&case, options);
    }

    #[test]
    fn weight_orders_and_packed_weights_are_equivalent(case in Case::any()) {
        let (input, weights) = case.generate_operands();
        let input = view_images(&input, case.input_shape, Layout::Nchw);
        let run_layer = |builder: BinaryBuilder<'_, BinaryConv2d>| {
            case.apply_settings(builder).build().unwrap().forward(input).unwrap()
        };
        let oihw = BinaryConv2d::builder(&weights, case.weight_shape);
        let expected = run_layer(oihw.clone().mean_weight_scale());
        for (order, axes) in [(WeightOrder::Hwio, [2, 3, 1, 0]), (WeightOrder::Ohwi, [0, 2, 3, 1])] {
            let tensor = Tensor::nchw(&weights, case.weight_shape).permute(axes);
            let stored = tensor.to_vec();
            let actual = run_layer(BinaryConv2d::builder(&stored, tensor.shape()).weight_order(order).mean_weight_scale());
            assert_close(actual.as_slice(), expected.as_slice().iter().map(|&y| (y.into(), 1e-4)), order);
        }
        let words = pack_signs_dirty(&weights, case.weight_shape);
        let actual = run_layer(BinaryConv2d::builder_from_bits(view_bits(&words, case.weight_shape)));
        assert_bitwise_equal(actual.as_slice(), run_layer(oihw).as_slice(), "packed weights");
    }

    #[test]
    fn depthwise_weights_load_as_keras_and_tflite_store_them(
        (channels, multiplier, kernel) in (any_channel_count(), 1..4usize, 1..4usize),
    ) {
        let outputs = channels * multiplier;
        let case = Case::same_padded([1, channels, 4, 5], outputs, kernel).with_groups(channels);
        let (input, weights) = case.generate_operands();
        let input = view_images(&input, case.input_shape, Layout::Nhwc);
        let expected = case.create_builder(&weights).mean_weight_scale().build()?.forward(input)?;

        // Both frameworks store the elements as `[h, w, channel, multiplier]`.
        let stored = Tensor::nchw(&weights, case.weight_shape).permute([1, 2, 3, 0]).to_vec();
        let keras = BinaryConv2d::builder(&stored, [kernel, kernel, channels, multiplier]).weight_order(WeightOrder::Hwcm);
        let tflite = BinaryConv2d::builder(&stored, [1, kernel, kernel, outputs]).weight_order(WeightOrder::Ihwo);
        let tflite = if multiplier == 1 { tflite } else { tflite.groups(channels) };
        for builder in [keras, tflite] {
            let actual = builder.padding(kernel / 2).mean_weight_scale().build()?.forward(input)?;
            assert_bitwise_equal(actual.as_slice(), expected.as_slice(), case);
        }
    }

    /// With fewer groups than channels, each group has its own multipliers for its own channels.
    #[test]
    fn keras_depthwise_order_accepts_wider_groups((groups, inputs, outputs) in (1..5usize, 1..5usize, 1..4usize)) {
        let case = Case::same_padded([1, groups * inputs, 3, 3], groups * outputs, 3).with_groups(groups);
        let (input, weights) = case.generate_operands();
        let input = view_images(&input, case.input_shape, Layout::Nhwc);
        let expected = case.create_builder(&weights).mean_weight_scale().build()?.forward(input)?;
        let stored = Tensor::nchw(&weights, [groups, outputs, inputs, 9]).permute([3, 0, 2, 1]).to_vec();
        let builder = BinaryConv2d::builder(&stored, [3, 3, groups * inputs, outputs]).weight_order(WeightOrder::Hwcm);
        let actual = case.apply_settings(builder).mean_weight_scale().build()?.forward(input)?;
        assert_close(actual.as_slice(), expected.as_slice().iter().map(|&y| (y.into(), 1e-4)), case);
    }

    #[test]
    fn input_thresholds_are_subtracted_before_the_sign(case in Case::any(), layout in any_layout()) {
        let (input, weights) = case.generate_operands();
        let thresholds = case.generate_values(case.input_shape[1], 2);
        let shifted: Vec<_> = indices(case.input_shape).zip(&input).map(|([_, c, ..], x)| x - thresholds[c]).collect();
        let expected = case.compute_dots(&shifted, &weights);
        let data = convert_layout(&input, case.input_shape, layout);
        for isa in Isa::available() {
            let layer = case.create_builder(&weights).input_thresholds(&thresholds).isa(isa).build().unwrap();
            let dots = layer.dots(view_images(&data, case.input_shape, layout)).unwrap();
            prop_assert_eq!(&collect_nchw(dots.view()), &expected);
        }
    }

    #[test]
    fn channel_views_leave_the_other_channels_unmodified(
        case in Case::any(),
        [input_layout, output_layout] in [any_layout(), any_layout()],
    ) {
        let ([n, c, h, w], [_, k, height, width]) = (case.input_shape, case.output_shape());
        let (wide_input, (_, weights)) = (case.generate_values(n * (c + 3) * h * w, 2), case.generate_operands());
        let input = view_images(&wide_input, [n, c + 3, h, w], input_layout).channels(1..c + 1).unwrap();
        let mut output = ImagesBuf::zeros(Shape { batch: n, height, width, channels: k + 3 }, output_layout).unwrap();
        output.as_mut_slice().fill(i32::MIN);
        let layer = case.create_builder(&weights).build().unwrap();
        layer.dots_into(input, output.view_mut().channels(2..k + 2).unwrap()).unwrap();

        let expected = case.compute_dots(&collect_nchw(input), &weights);
        prop_assert_eq!(output.as_slice().iter().filter(|&&dot| dot != i32::MIN).count(), expected.len());
        prop_assert_eq!(collect_nchw(output.view().channels(2..k + 2).unwrap()), expected);
    }
}

#[test]
fn large_layers_match_the_reference() {
    for (index, case) in Case::list_large().iter().enumerate() {
        let layout = LAYOUTS[index % 2];
        run_in_pool(3, || case.assert_outputs_exact(layout));
        let options = EpilogueOptions {
            input_layout: layout,
            residual_layout: Layout::Nchw,
            output_layout: layout,
            beta_source: BetaSource::InputMean,
            residual_kind: RESIDUAL_KINDS[index % 4],
        };
        run_in_pool(1, || check_epilogue(case, options));
    }
}

#[test]
fn residual_accepts_a_reference_to_a_buffer() -> Result<()> {
    let layer = BinaryConv2d::builder(&[1.0], [1, 1, 1, 1]).activation(Activation::Relu).build()?;
    let input = Images::nhwc(&[3.0, -3.0], [1, 1, 2, 1])?;
    let (mut shortcut, mut output) = (layer.forward(input)?, [0.0; 2]);
    shortcut.as_mut_slice().fill(0.5);
    layer.forward_residual_into(input, Residual::Before(&shortcut), &mut output)?;
    assert_eq!(output, [1.5, 0.0]);
    layer.forward_residual_into(input, Residual::After(&shortcut), &mut output)?;
    assert_eq!(output, [1.5, 0.5]);
    Ok(())
}
