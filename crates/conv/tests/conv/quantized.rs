//! Quantised convolution and pooling against exact sums, on every algorithm and instruction set.

use crate::case::Case;
use crate::problem::{Tiles, Variant, select_variants, to_padding_mode};
use crate::strategies::{any_case, large_sizes, small_sizes, subpixel_case};
use bytemuck::Pod;
use conv::kind::{Dim2, Direction, Forward, Transposed};
use conv::{
    Activation, Algorithm, AsF32, AsI32, AvgPool2d, Format, GlobalAvgPool, GlobalMaxPool, Images,
    ImagesMut, Isa, Layout, MaxPool2d, Quantization, QuantizedConv, QuantizedConv1d,
    QuantizedConv2d, QuantizedConvBuilder, QuantizedWeights, Residual, WeightOrder,
};
use proptest::prelude::*;
use test_support::images::{ImageStorage, nchw_shape};
use test_support::quantized::{
    ByteCase, Levels, QuantizedCall, QuantizedCase, QuantizedOperands, dequantize, quantize,
};
use test_support::reference::{Pooling, Tensor, indices};
use test_support::{
    Guarded, assert_error_names_argument, boundary_size, count_allocations, create_config,
    fuzz_arguments, run_in_pool,
};

/// A tensor in guarded memory, whose unused channels hold zeros.
struct Stored<T> {
    data: Guarded<T>,
    /// `[n, c, h, w]`, with the unused channels.
    shape: [usize; 4],
    storage: ImageStorage,
}

impl<T: Pod> Stored<T> {
    fn new(values: &[T], [n, c, h, w]: [usize; 4], storage: ImageStorage) -> Self {
        let shape = [n, c + storage.margins[0] + storage.margins[1], h, w];
        let data = Guarded::new(&vec![T::zeroed(); shape.iter().product()], storage.guard);
        let mut tensor = Self { data, shape, storage };
        tensor
            .list_offsets()
            .into_iter()
            .zip(values)
            .for_each(|(i, &value)| tensor.data[i] = value);
        tensor
    }

    fn channels(&self) -> std::ops::Range<usize> {
        self.storage.margins[0]..self.shape[1] - self.storage.margins[1]
    }

    /// The offset of each element, in NCHW order.
    fn list_offsets(&self) -> Vec<usize> {
        let [_, c, h, w] = self.shape;
        let positions =
            indices(self.shape).filter(|position| self.channels().contains(&position[1]));
        let locate = |[sample, channel, y, x]: [usize; 4]| match self.storage.layout {
            Layout::Nhwc => ((sample * h + y) * w + x) * c + channel,
            Layout::Nchw => ((sample * c + channel) * h + y) * w + x,
        };
        positions.map(locate).collect()
    }

    fn view(&self) -> Images<'_, T> {
        let images = Images::new(&self.data, nchw_shape(self.shape), self.storage.layout);
        images.unwrap().channels(self.channels()).unwrap()
    }

    fn view_mut(&mut self) -> ImagesMut<'_, T> {
        let channels = self.channels();
        let images = ImagesMut::new(&mut self.data, nchw_shape(self.shape), self.storage.layout);
        images.unwrap().channels(channels).unwrap()
    }

    fn into_values(mut self) -> Vec<T> {
        let offsets = self.list_offsets().into_iter();
        let values = offsets.map(|i| std::mem::replace(&mut self.data[i], T::zeroed())).collect();
        assert!(bytemuck::cast_slice::<T, u8>(&self.data).iter().all(|&byte| byte == 0));
        values
    }
}

fn remove_depth([n, c, _, h, w]: [usize; 5]) -> [usize; 4] {
    [n, c, h, w]
}

struct Call<'a, D: Direction> {
    case: &'a Case,
    operands: &'a QuantizedOperands,
    layer: QuantizedConv<Dim2, D>,
}

impl<D: Direction> QuantizedCall for Call<'_, D> {
    fn run<F: Format>(
        &self,
        format: F,
        values: Vec<F::Element>,
        residual_format: F,
    ) -> Vec<F::Element> {
        let Self { case, operands, layer } = self;
        let x = Stored::new(&operands.x, remove_depth(case.input_shape), case.storages[0]);
        let [mut y, addend] = [1, 2]
            .map(|i| Stored::new(&values, remove_depth(case.output_shape()), case.storages[i]));
        let (x, x_format) = (x.view(), operands.input_format);
        let result = match operands.case.residual.map(|residual| residual.map(|()| addend.view())) {
            None => layer.forward_into(x, x_format, y.view_mut(), format),
            Some(residual) => layer.forward_residual_into(
                x,
                x_format,
                residual,
                residual_format,
                y.view_mut(),
                format,
            ),
        };
        result.map(|()| y.into_values()).unwrap()
    }
}

/// Checks each variant, and that all give the same integers. Returns the algorithms that ran.
fn check_layer(case: &Case, quantized: QuantizedCase, tiles: Tiles) -> Vec<Algorithm> {
    match case.settings.output_padding {
        None => check_direction::<Forward>(case, quantized, tiles, |builder| {
            builder.padding_mode(to_padding_mode(case.settings.edge))
        }),
        Some([_, extra @ ..]) => check_direction::<Transposed>(case, quantized, tiles, |builder| {
            builder.output_padding(extra)
        }),
    }
}

fn check_direction<D: Direction>(
    case: &Case,
    quantized: QuantizedCase,
    tiles: Tiles,
    configure: impl Fn(QuantizedConvBuilder<'_, Dim2, D>) -> QuantizedConvBuilder<'_, Dim2, D>,
) -> Vec<Algorithm> {
    let (weight_shape, settings) = (case.weight_shape(), case.settings);
    let [input_len, weight_count] =
        [case.input_shape, weight_shape].map(|shape| shape.iter().product());
    let operands =
        &QuantizedOperands::new(quantized, input_len, weight_count, case.output_channels);
    let [outer, inner, _, r, s] = weight_shape;
    let weights = operands.center_weights(|index| match D::IS_TRANSPOSED {
        true => index / (weight_count / settings.groups) * inner + index / (r * s) % inner,
        false => index / (weight_count / outer),
    });
    let x = operands.center_input();
    let sums =
        settings.all(Tensor::ncdhw(&x, case.input_shape), Tensor::ncdhw(&weights, weight_shape));
    let sums: Vec<_> =
        indices(case.output_shape()).zip(sums).map(|(at, sum)| (at[1], sum.value as i64)).collect();

    let bytes: Vec<_> = operands.weights.iter().copied().map(f32::from).collect();
    let (stored, stored_shape) = case.reorder_weights(&bytes);
    let stored: Vec<_> = stored.into_iter().map(|bits| bits as u8).collect();
    let build = |Variant { isa, algorithm }| {
        let ([_, stride @ ..], [_, dilation @ ..]) = (settings.stride, settings.dilation);
        let [_, top, left, _, bottom, right] = settings.padding;
        let shape = stored_shape[..].try_into().unwrap();
        let mut builder =
            QuantizedConv::<Dim2, D>::builder(operands.describe_weights(&stored), shape)
                .weight_order(case.order)
                .stride(stride)
                .dilation(dilation)
                .padding([top, left, bottom, right])
                .groups(settings.groups)
                .bias(&operands.bias)
                .activation(operands.activation.clone())
                .isa(isa);
        builder = operands.real_bias.iter().fold(builder, |builder, bias| builder.real_bias(bias));
        configure(algorithm.into_iter().fold(builder, QuantizedConvBuilder::algorithm))
            .build()
            .unwrap()
    };
    let [_, size @ ..] = case.size();
    let variants = select_variants(tiles, |isa| {
        let layer = build(Variant { isa, algorithm: None });
        (layer.algorithms(), layer.algorithm(size).unwrap())
    });
    let (mut first_outputs, mut algorithms) = (None, Vec::new());
    for variant in variants {
        let layer = build(variant);
        algorithms.push(layer.algorithm(size).unwrap());
        assert!(
            variant.algorithm.is_none_or(|forced| algorithms.ends_with(&[forced])),
            "{variant:?}"
        );
        let outputs =
            operands.check(&Call { case, operands, layer }, &sums, &format!("{variant:?}"));
        assert!(*first_outputs.get_or_insert_with(|| outputs.clone()) == outputs, "{variant:?}");
    }
    algorithms
}

/// The same layer on images. A sequence becomes an image of one row.
fn to_images(case: Case) -> Case {
    Case { rank: 2, ..Case { rank: case.rank.min(2), ..case }.make_valid() }
}

proptest! {
    #![proptest_config(create_config(300))]

    #[test]
    fn small_layers_are_exact(case in any_case(small_sizes()), quantized in QuantizedCase::any(), tile: usize) {
        check_layer(&to_images(case), quantized, Tiles::One(tile));
    }
}

proptest! {
    #![proptest_config(create_config(100))]

    /// With three columns and whole vectors of channels, the kernel reads a u8 input in place.
    #[test]
    fn depthwise_layers_are_exact(
        case in any_case((1..3usize, (1..6usize).prop_map(|count| [16 * count, 1, 1]), [1..30usize, 1..30usize])),
        quantized in QuantizedCase::any(),
        thread_count in 1..3usize,
    ) {
        let case = Case { kernel: [1, case.kernel[1], 3], ..to_images(case) }.make_valid();
        let algorithms = run_in_pool(thread_count, || check_layer(&case, quantized, Tiles::One(0)));
        prop_assert!(algorithms.contains(&Algorithm::Lanewise));
    }
}

proptest! {
    #![proptest_config(create_config(20))]

    #[test]
    fn large_layers_are_exact_on_any_thread_count(
        case in prop_oneof![3 => any_case(large_sizes()), 1 => subpixel_case()],
        quantized in QuantizedCase::any(),
        (tile, thread_count) in (any::<usize>(), 1..4usize),
    ) {
        run_in_pool(thread_count, || check_layer(&to_images(case), quantized, Tiles::One(tile)));
    }
}

#[test]
fn extreme_operands_are_exact_on_every_tile() {
    let create = |levels, is_signed, zero_level| ByteCase { levels, is_signed, zero_level };
    let input = create(Levels::AllHighest, false, 0);
    // Tiles of 4 × 4 are exact on these weights up to 114 channels, and on those of 127 up to 115.
    for (channels, has_largest_tile) in [(114, true), (116, false)] {
        for levels in [Levels::AllLowest, Levels::AllHighest] {
            let case = Case::new_2d([1, channels, 6, 7], 9, [3, 3], 1);
            let algorithms = check_layer(
                &case,
                QuantizedCase::of_sums(input, create(levels, true, 128)),
                Tiles::All,
            );
            let largest = Algorithm::Winograd { tile: [4, 4] };
            assert_eq!(algorithms.contains(&largest), has_largest_tile, "{channels} channels");
            assert!(algorithms.contains(&Algorithm::Direct));
        }
    }
    // Alternating signs give the largest transformed values.
    let (input, weights) =
        (create(Levels::LowestOrHighest, false, 0), create(Levels::LowestOrHighest, true, 128));
    for (kernel, stride) in [([3, 3], 1), ([4, 4], 1), ([5, 5], 1), ([7, 7], 2), ([1, 11], 1)] {
        let case = Case::new_2d([1, 6, 15, 17], 17, kernel, 2)
            .with_settings(|s| s.stride = [1, stride, stride]);
        check_layer(&case, QuantizedCase::of_sums(input, weights), Tiles::All);
    }
}

#[test]
fn large_filters_are_transformed_on_the_fly_exactly() {
    let [input, weights] = [(false, 7), (true, 128)].map(|(is_signed, zero_level)| ByteCase {
        levels: Levels::Uniform,
        is_signed,
        zero_level,
    });
    let channels = if test_support::is_reduced_effort() { 40 } else { 270 };
    let case = Case::new_2d([1, channels, 5, 9], channels, [3, 3], 1);
    let algorithms = check_layer(&case, QuantizedCase::of_sums(input, weights), Tiles::Largest);
    assert!(algorithms.contains(&Algorithm::Winograd { tile: [4, 4] }));
}

#[test]
fn a_sum_that_could_overflow_is_an_error_at_build() {
    // 255 · 128 · 65,793 is 2³¹ − 128.
    let build = |len: usize, bias: i32| {
        let weights = vec![i8::MIN; len];
        QuantizedConv1d::builder(QuantizedWeights::new(&weights, &[1.0]), [1, len, 1])
            .bias(&[bias])
            .build()
    };
    assert_error_names_argument(build(65_794, 0), "weights");
    assert_error_names_argument(build(65_793, -128), "weights");
    let x = vec![u8::MAX; 65_793];
    let x = Images::nlc(&x, [1, 1, x.len()]).unwrap();
    let y = build(65_793, -127).unwrap().forward(x, Quantization::new(1.0, 0u8), AsI32).unwrap();
    assert_eq!(y.as_slice(), [-i32::MAX]);
}

#[test]
fn ties_round_to_even_before_the_zero_point_is_added() {
    let layer =
        QuantizedConv1d::builder(QuantizedWeights::new(&[1i8], &[0.5]), [1, 1, 1]).build().unwrap();
    let x = Images::nlc(&[-3i8, -1, 1, 3, 5], [1, 5, 1]).unwrap();
    let y = layer.forward(x, Quantization::new(1.0, 0i8), Quantization::new(1.0, 11u8)).unwrap();
    assert_eq!(y.as_slice(), [9, 11, 11, 13, 13]);
}

#[test]
fn a_real_bias_that_overflows_in_steps_of_the_output_saturates_with_the_right_sign() {
    let builder = QuantizedConv1d::builder(QuantizedWeights::new(&[1i8], &[1.0]), [1, 1, 1]);
    let layer = builder.real_bias(&[10.0]).build().unwrap();
    let x = Images::nlc(&[-8i8, -12], [1, 2, 1]).unwrap();
    let y = layer.forward(x, Quantization::new(1.0, 0i8), Quantization::new(2e-38, 9u8)).unwrap();
    assert_eq!(y.as_slice(), [255, 0]);
}

#[test]
fn invalid_arguments_are_named_and_leave_the_output() {
    let (weights, format) = ([1i8; 4], Quantization::new(1.0, 0u8));
    let start =
        |scales| QuantizedConv2d::builder(QuantizedWeights::new(&weights, scales), [2, 2, 1, 1]);
    assert_error_names_argument(start(&[1.0; 3]).build(), "scales");
    assert_error_names_argument(start(&[f32::NAN]).build(), "scales");
    assert_error_names_argument(start(&[1.0]).bias(&[0]).build(), "bias");
    assert_error_names_argument(start(&[1.0]).real_bias(&[0.0; 3]).build(), "real_bias");
    assert_error_names_argument(
        start(&[1.0]).algorithm(Algorithm::PointwiseNchw).build(),
        "algorithm",
    );
    let layer = start(&[1e30]).activation(Activation::Relu).build().unwrap();
    let (x, mut y) = (Images::nhwc(&[1u8; 2], [1, 1, 1, 2]).unwrap(), [7u8; 2]);
    for scale in [0.0, -1.0, f32::NAN, f32::INFINITY, 1e-40] {
        let invalid = Quantization::new(scale, 0u8);
        assert_error_names_argument(layer.forward_into(x, invalid, &mut y, format), "input_format");
        assert_error_names_argument(
            layer.forward_into(x, format, &mut y, invalid),
            "output_format",
        );
        let result =
            layer.forward_residual_into(x, format, Residual::OutputBefore, invalid, &mut y, format);
        assert_error_names_argument(result, "residual_format");
    }
    assert_error_names_argument(
        layer.forward(x, Quantization::new(1e30, 0u8), AsF32),
        "output_format",
    );
    assert_error_names_argument(layer.forward(x, format, AsI32), "output_format");
    assert_error_names_argument(
        layer.forward_into(x.channels(0..1).unwrap(), format, &mut y, format),
        "input channels",
    );
    assert_eq!(y, [7; 2]);
}

#[test]
fn boundary_arguments_never_panic() {
    let sizes = || prop::array::uniform4(boundary_size());
    fuzz_arguments(2000, 0.01, (sizes(), sizes(), sizes()), |(shape, window, [n, h, w, _])| {
        let count = |shape: [usize; 4]| shape.into_iter().fold(1, usize::saturating_mul).min(256);
        let (weights, x) = (vec![-128i8; count(shape)], vec![255u8; count([n, h, w, shape[1]])]);
        let run = || {
            let builder = QuantizedConv2d::builder(QuantizedWeights::new(&weights, &[1.0]), shape);
            let builder = builder.stride(window[0]).dilation(window[1]).padding(window[2]);
            let x = Images::nhwc(&x, [n, h, w, shape[1]])?;
            builder.weight_order(WeightOrder::Oihw).build()?.forward(
                x,
                Quantization::new(1.0, 3u8),
                AsF32,
            )
        };
        run().is_ok_and(|y| !y.as_slice().is_empty())
    });
}

#[test]
fn warm_calls_allocate_nothing() {
    let (weights, x, mut y) = (vec![3i8; 32 * 32 * 9], vec![5u8; 400 * 32], vec![0u8; 400 * 32]);
    let builder = QuantizedConv2d::builder(QuantizedWeights::new(&weights, &[1.0]), [32, 32, 3, 3]);
    let (layer, format) = (builder.padding(1).build().unwrap(), Quantization::new(1.0, 0u8));
    let mut call =
        || layer.forward_into(Images::nhwc(&x, [1, 20, 20, 32]).unwrap(), format, &mut y, format);
    run_in_pool(1, || {
        call().unwrap();
        let (result, allocations) = count_allocations(&mut call);
        assert_eq!((result, allocations.count), (Ok(()), 0));
    });
}

proptest! {
    #![proptest_config(create_config(100))]

    #[test]
    fn pooling_matches_the_real_values(
        shape in [1..3usize, 1..70, 5..24, 5..24],
        (kernel, stride, is_padded) in ([1..6usize, 1..6], [1..4usize, 1..4], any::<bool>()),
        [is_max, is_global, count_include_pad]: [bool; 3],
        [input, output] in [ByteCase::any(), ByteCase::any()],
        storages in [ImageStorage::any(), ImageStorage::any()],
    ) {
        let [top, left] = kernel.map(|len| usize::from(is_padded) * (len / 2));
        let padding = [top, left, top, left];
        let reference = match is_global {
            true => Pooling::new([shape[2], shape[3]]),
            false => Pooling { stride, padding, count_include_pad, ..Pooling::new(kernel) },
        };
        let (from, to) = (input.to_format(0.05), output.to_format(0.04));
        let bytes = input.generate(shape.iter().product(), 1);
        let values: Vec<_> = bytes.iter().map(|&bits| dequantize(bits, from)).collect();
        let (x, output_shape) = (Stored::new(&bytes, shape, storages[0]), reference.output_shape(shape));
        let outputs = Vec::from_iter(Isa::available().map(|isa| {
            let mut y = Stored::new(&[], output_shape, storages[1]);
            macro_rules! pool {
                ($layer:expr) => { $layer.unwrap().forward_quantized_into(x.view(), from, y.view_mut(), to).unwrap() };
            }
            match (is_global, is_max) {
                (true, true) => pool!(GlobalMaxPool::with_isa(isa)),
                (true, false) => pool!(GlobalAvgPool::with_isa(isa)),
                (false, true) => pool!(MaxPool2d::builder(kernel).stride(stride).padding(padding).isa(isa).build()),
                (false, false) => pool!(AvgPool2d::builder(kernel).stride(stride).padding(padding).count_include_pad(count_include_pad).isa(isa).build()),
            }
            y.into_values()
        }));
        prop_assert!(outputs.iter().all(|y| *y == outputs[0]));
        let x = Tensor::nchw(&values, shape);
        for (at, &actual) in indices(output_shape).zip(&outputs[0]) {
            let (value, tolerance) = match is_max {
                true => (reference.max_at(x, at), 0.0),
                false => (reference.average_at(x, at).value as f32, 1e-5),
            };
            prop_assert!([value - tolerance, value + tolerance].map(|value| quantize(value, to)).contains(&actual), "{at:?}");
        }
    }
}
