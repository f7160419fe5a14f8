//! Arguments at the boundaries where arithmetic overflows give a correct result or an error.

use crate::tensors::any_layout;
use proptest::prelude::*;
use std::assert_matches;
use test_support::{boundary_size, fuzz_arguments};
use xnor_conv::*;

const CASE_COUNT: u32 = 3000;
/// Results from this size up to [`UNALLOCATABLE_LEN`] would take too long to compute.
const MAX_COMPUTED_LEN: usize = 100_000;
/// A result of this size cannot be allocated on any machine.
const UNALLOCATABLE_LEN: u64 = 1 << 52;

/// A tensor shape, and a slice length that usually matches it.
#[derive(Clone, Copy, Debug)]
struct FuzzTensor {
    shape: [usize; 4],
    /// What is added to the matching length.
    length_error: usize,
}

impl FuzzTensor {
    fn any() -> impl Strategy<Value = Self> {
        ([(); 4].map(|()| boundary_size()), prop_oneof![11 => Just(0), 1 => Just(1)])
            .prop_map(|(shape, length_error)| Self { shape, length_error })
    }

    fn allocate<T: Clone>(self, value: T) -> Vec<T> {
        let len = self.shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size));
        vec![value; len.filter(|&len| len < 10_000).unwrap_or(5) + self.length_error]
    }

    /// Allocates words for an NHWC tensor of −1.
    fn allocate_words(mut self) -> Vec<u32> {
        self.shape[3] = self.shape[3].div_ceil(32);
        self.allocate(u32::MAX)
    }

    fn image_shape(self) -> Shape {
        let [batch, height, width, channels] = self.shape;
        Shape { batch, height, width, channels }
    }
}

fn any_window_parameter() -> impl Strategy<Value = usize> {
    prop_oneof![6 => Just(1), 1 => boundary_size(), 1 => Just(1 << 29)]
}

fn is_too_slow(output_shape: &Result<Shape>) -> bool {
    let len = output_shape.as_ref().ok().and_then(|shape| shape.elements().ok());
    len.is_some_and(|len| len >= MAX_COMPUTED_LEN && (len as u64) < UNALLOCATABLE_LEN)
}

/// Asserts that a call succeeds exactly if `expected` is a shape that can be allocated. Returns the
/// result if it is not empty.
fn check_outcome<T>(
    result: Result<T>,
    expected: &Result<Shape>,
    shape_of: fn(&T) -> Shape,
) -> Option<T> {
    let Ok(expected) = expected else {
        assert!(result.is_err(), "output_shape failed with {expected:?}, but the call succeeded");
        return None;
    };
    let len = expected.elements().unwrap();
    if len >= MAX_COMPUTED_LEN {
        assert_matches!(result.err(), Some(Error::OutOfMemory { .. } | Error::Overflow { .. }));
        return None;
    }
    let result = result.unwrap();
    assert_eq!(shape_of(&result), *expected);
    (len > 0).then_some(result)
}

#[test]
fn convolution_arguments() {
    let window = [(); 4].map(|()| any_window_parameter());
    let tensors = (FuzzTensor::any(), FuzzTensor::any(), prop::bool::weighted(0.9));
    fuzz_arguments(
        CASE_COUNT,
        0.03,
        (tensors, window, any_layout()),
        |(tensors, window, layout)| {
            let (filters, mut input, has_matching_channels) = tensors;
            let [stride, dilation, groups, padding] = window;
            let [k, c, r, s] = filters.shape;
            if has_matching_channels {
                input.shape[3] = c.wrapping_mul(groups);
            }
            // Inputs, weights and padding are all −1, so every dot product is the filter's size.
            let packed_filters = FuzzTensor { shape: [k, r, s, c], ..filters };
            let (weights, weight_words) = (filters.allocate(-1.0), packed_filters.allocate_words());
            let (values, words) = (input.allocate(-1.0), input.allocate_words());
            let images = Images::new(&values, input.image_shape(), layout).map(Input::from);
            let inputs = [images, BitImages::new(&words, input.shape).map(Input::from)];
            let builders = [
                Ok(BinaryConv2d::builder(&weights, filters.shape)),
                BitImages::new(&weight_words, [k, r, s, c]).map(BinaryConv2d::builder_from_bits),
            ];
            let mut has_run = false;
            for builder in builders.into_iter().flatten() {
                let builder =
                    builder.stride(stride).dilation(dilation).groups(groups).padding(padding);
                let Ok(layer) = builder.padding_value(PaddingValue::MinusOne).build() else {
                    continue;
                };
                let expected = layer.output_shape(input.image_shape());
                for &input in inputs.iter().flatten() {
                    let mut dots = [0; 4];
                    let is_written = layer.dots_into(input, &mut dots).is_ok();
                    assert_eq!(dots, [if is_written { (c * r * s) as i32 } else { 0 }; 4]);
                    if is_too_slow(&expected) {
                        continue;
                    }
                    if let Some(output) =
                        check_outcome(layer.forward(input), &expected, ImagesBuf::shape)
                    {
                        assert!(output.as_slice().iter().all(|&value| value == (c * r * s) as f32));
                        has_run = true;
                    }
                    if let Some(output) =
                        check_outcome(layer.signs(input), &expected, BitImagesBuf::shape)
                    {
                        assert!(output.words().iter().all(|&word| word == 0));
                    }
                }
            }
            has_run
        },
    );
}

#[test]
fn dense_arguments() {
    let arguments =
        (FuzzTensor::any(), boundary_size(), prop_oneof![3 => Just(0), 1 => Just(1usize)]);
    fuzz_arguments(CASE_COUNT, 0.15, arguments, |(input, outputs, output_length_error)| {
        let [batch, height, width, channels] = input.shape;
        let features = height.wrapping_mul(width).wrapping_mul(channels);
        let filters = FuzzTensor { shape: [outputs, height, width, channels], ..input };
        let (weights, weight_words) = (filters.allocate(-1.0), filters.allocate_words());
        let (values, words) = (input.allocate(-1.0), input.allocate_words());
        let inputs = [
            Ok(Rows::from(&values)),
            BitImages::new(&words, input.shape).map(Rows::from),
            MatRef::strided(&values, [batch, features], [0, 0]).map(Rows::from),
        ];
        let builders = [
            Ok(BinaryLinear::builder(&weights, [features, outputs]).transposed()),
            BitImages::new(&weight_words, filters.shape).map(BinaryLinear::builder_from_bits),
        ];
        let output =
            FuzzTensor { shape: [batch, 1, 1, outputs], length_error: output_length_error };
        let mut has_run = false;
        for layer in builders.into_iter().flatten().flat_map(|builder| builder.build()) {
            for &rows in inputs.iter().flatten() {
                let (mut values, mut signs) = (output.allocate(0.0), output.allocate_words());
                let is_written = layer.forward_into(rows, &mut values).is_ok();
                let expected = if is_written { features as f32 } else { 0.0 };
                assert!(values.iter().all(|&value| value == expected));
                has_run |= is_written && !values.is_empty();
                let expected =
                    if layer.signs_into(rows, &mut signs).is_ok() { 0 } else { u32::MAX };
                assert!(signs.iter().all(|&word| word == expected));
            }
        }
        has_run
    });
}

#[test]
fn pooling_arguments() {
    let window = ([boundary_size(), boundary_size()], [(); 3].map(|()| any_window_parameter()));
    fuzz_arguments(CASE_COUNT, 0.08, (FuzzTensor::any(), window), |(input, window)| {
        let ((kernel, [stride, dilation, padding]), words) = (window, input.allocate_words());
        let builder = BitMaxPool2d::builder(kernel).stride(stride).dilation(dilation);
        let (Ok(layer), Ok(bits)) =
            (builder.padding(padding).build(), BitImages::new(&words, input.shape))
        else {
            return false;
        };
        let expected = layer.output_shape(bits.shape());
        if is_too_slow(&expected) {
            return false;
        }
        let output = check_outcome(layer.forward(bits), &expected, BitImagesBuf::shape);
        let all_channels = |channels: usize| (1u32 << channels) - 1;
        output.is_some_and(|output| {
            assert!(output.words().iter().all(|&word| word == all_channels(input.shape[3])));
            true
        })
    });
}

#[test]
fn packing_arguments() {
    let arguments = (FuzzTensor::any(), [(); 4].map(|()| boundary_size()), any_layout());
    fuzz_arguments(CASE_COUNT, 0.25, arguments, |(input, index, layout)| {
        let values = input.allocate(-1.0);
        let Ok(images) = Images::new(&values, input.image_shape(), layout) else { return false };
        let bits = Sign::new().forward(images).unwrap();
        assert_eq!(bits.view().unpack(layout).unwrap().as_slice(), values);
        assert_eq!(bits.view().get(index), images.get(index).map(|_| -1));
        !values.is_empty()
    });
}
