//! The 8-bit operators against ONNX's formulas, on every instruction set.

use im2col::{Images, ImagesMut};
use proptest::prelude::*;
use test_support::activations::{activate, list_activations};
use test_support::quantized::{ByteCase, dequantize, quantize};
use test_support::reference::indices;
use test_support::{
    Guard, Guarded, assert_error_names_argument, create_config, random_in, run_in_pool,
};
use tilework_ops::{
    Activation, Interpolation, Isa, LookupTable, Quantization, Quantizer, Resize, Tensor,
};

fn any_len() -> impl Strategy<Value = usize> {
    prop_oneof![10 => 0..200usize, 1 => 100_000..100_100usize]
}

fn create_output<T: bytemuck::Pod>(len: usize) -> Guarded<T> {
    Guarded::new(&vec![T::zeroed(); len], Guard::After)
}

proptest! {
    #![proptest_config(create_config(60))]

    #[test]
    fn conversions_match_the_scalar_formulas(len in any_len(), case in ByteCase::any(), special in prop::num::f32::ANY) {
        // Multiples of half the scale include the ties.
        let format = case.to_format(0.25);
        let mut values = Vec::from_iter(random_in(-600.0..600.0, len, 1).iter().map(|x| x.round() / 8.0));
        values.iter_mut().step_by(7).for_each(|value| *value = special);
        for quantizer in Isa::available().map(|isa| Quantizer::with_isa(isa).unwrap()) {
            let (mut bytes, mut restored) = (create_output(len), create_output(len));
            run_in_pool(2, || quantizer.quantize(&Guarded::new(&values, Guard::After), &mut bytes, format)).unwrap();
            prop_assert!(bytes.iter().zip(&values).all(|(&bits, &value)| bits == quantize(value, format)));
            quantizer.dequantize(&bytes, format, &mut restored).unwrap();
            prop_assert!(restored.iter().zip(&*bytes).all(|(&value, &bits)| value == dequantize(bits, format)));
        }
    }

    #[test]
    fn dynamic_quantization_covers_the_range_and_zero(len in any_len(), low in -9.0..9.0f32, width in 0.1..9.0f32) {
        let values = random_in(low..low + width, len, 1);
        let [min, max] = [f32::min, f32::max].map(|select| values.iter().copied().fold(0.0, select));
        let scale = if len == 0 { 1.0 } else { (max - min) / 255.0 };
        let expected = Quantization::new(scale, (-min / scale).round_ties_even() as u8);
        for quantizer in Isa::available().map(|isa| Quantizer::with_isa(isa).unwrap()) {
            let mut bytes = create_output(len);
            prop_assert_eq!(run_in_pool(2, || quantizer.quantize_dynamic(&values, &mut bytes)), Ok(expected));
            prop_assert!(bytes.iter().zip(&values).all(|(&bits, &value)| bits == quantize(value, expected.into())));
        }
    }

    #[test]
    fn sums_match_the_real_values(len in any_len(), cases in prop::array::uniform3(ByteCase::any()), index in 0..3usize) {
        let [a_format, b_format, format] = [(0, 0.02), (1, 0.03), (2, 0.04)].map(|(i, scale)| cases[i].to_format(scale));
        let ([a, b], activation) = ([0, 1].map(|i| cases[i].generate(len, i as u64)), &list_activations(0)[index]);
        let add = |(&a, &b)| activate(activation, (dequantize(a, a_format) + dequantize(b, b_format)).into(), 0);
        let expected = Vec::from_iter(a.iter().zip(&b).map(|pair| quantize(add(pair) as f32, format)));
        for quantizer in Isa::available().map(|isa| Quantizer::with_isa(isa).unwrap()) {
            let mut output = create_output(len);
            quantizer.add((&a, a_format), (&b, b_format), activation, &mut output, format).unwrap();
            prop_assert_eq!(&*output, &expected);
        }
    }

    #[test]
    fn concatenation_requantizes_each_part(
        [rows, first, second] in [0..40usize, 0..50, 0..50],
        cases in prop::array::uniform3(ByteCase::any()),
    ) {
        let formats = [(0, 0.02), (1, 0.04), (2, 0.04)].map(|(i, scale)| cases[i].to_format(scale));
        let (lens, total) = ([first, second], first + second);
        let parts = [0, 1].map(|i| cases[i].generate(rows * lens[i], i as u64));
        let expected = Vec::from_iter(indices([rows, total]).map(|[row, column]| {
            let (part, column) = if column < first { (0, column) } else { (1, column - first) };
            quantize(dequantize(parts[part][row * lens[part] + column], formats[part]), formats[2])
        }));
        for quantizer in Isa::available().map(|isa| Quantizer::with_isa(isa).unwrap()) {
            let tensors = [0, 1].map(|i| (Tensor::new(&parts[i], &[rows, lens[i]]).unwrap(), formats[i]));
            let (mut joined, mut channels) = (create_output(rows * total), create_output(rows * total));
            let shape = quantizer.concatenate(&tensors, 1, &mut joined, formats[2]).unwrap();
            prop_assert_eq!((&shape[..], &*joined), (&[rows, total][..], &expected[..]));
            for (i, range) in [0..first, first..total].into_iter().enumerate() {
                let output = ImagesMut::nlc(&mut channels, [1, rows, total]).unwrap().channels(range).unwrap();
                let input = Images::nlc(&parts[i], [1, rows, lens[i]]).unwrap();
                quantizer.requantize(input, formats[i], output, formats[2]).unwrap();
            }
            prop_assert_eq!(&*channels, &expected);
        }
    }

    #[test]
    fn tables_match_their_activations(len in any_len(), [input, output] in [ByteCase::any(), ByteCase::any()], index in 0..15usize) {
        let (from, to, activation) = (input.to_format(0.03), output.to_format(0.02), list_activations(1).swap_remove(index));
        let table = LookupTable::new(activation.clone(), from, to);
        if matches!(activation, Activation::Prelu { .. }) {
            assert_error_names_argument(table, "activation");
            return Ok(());
        }
        let (x, mut y) = (input.generate(len, 1), create_output(len));
        table.unwrap().forward_into(&x, &mut y).unwrap();
        for (&x, y) in x.iter().zip(&*y).take(1000) {
            let value = activate(&activation, dequantize(x, from).into(), 0) as f32;
            prop_assert!([value - 1e-5, value + 1e-5].map(|value| quantize(value, to)).contains(y));
        }
    }

    #[test]
    fn resizing_interpolates_the_real_values(
        shape in [1..3usize, 1..20, 1..20, 1..40],
        [height, width] in [1..40usize, 1..300],
        interpolation in prop::sample::select(&[Interpolation::Nearest, Interpolation::Linear, Interpolation::Cubic][..]),
        ([input, output], is_cropped) in ([ByteCase::any(), ByteCase::any()], any::<bool>()),
    ) {
        let (from, to, sizes) = (input.to_format(0.03), output.to_format(0.04), [shape[0], height, width, shape[3]]);
        let x = input.generate(shape.iter().product(), 1);
        let build = |isa| {
            let builder = Resize::builder(interpolation).sizes(&sizes).extrapolation_value(1.0).isa(isa);
            if is_cropped { builder.crop(&[[0.0, 1.0], [-0.2, 0.9], [0.1, 1.3], [0.0, 1.0]]) } else { builder }.build().unwrap()
        };
        let values = Vec::from_iter(x.iter().map(|&bits| dequantize(bits, from)));
        let expected = build(Isa::Portable).forward(Tensor::new(&values, &shape).unwrap()).unwrap();
        let expected = Vec::from_iter(expected.as_slice().iter().map(|&value| quantize(value, to)));
        for isa in Isa::available() {
            let mut y = create_output(expected.len());
            build(isa).forward_quantized_into(Tensor::new(&x, &shape).unwrap(), from, &mut y, to).unwrap();
            prop_assert_eq!(&*y, &expected);
        }
    }
}

#[test]
fn invalid_arguments_are_named() {
    let (quantizer, format, mut y) = (Quantizer::new(), Quantization::new(1.0, 0u8), [7u8; 2]);
    assert_error_names_argument(quantizer.quantize(&[0.0], &mut y, format), "output");
    assert_error_names_argument(
        quantizer.quantize(&[0.0; 2], &mut y, Quantization::new(0.0, 0u8)),
        "format",
    );
    assert_error_names_argument(quantizer.quantize_dynamic(&[0.0, f32::INFINITY], &mut y), "range");
    let x = (&[1u8; 2][..], format);
    assert_error_names_argument(
        quantizer.add(x, (&[1], format), &Activation::Relu, &mut y, format),
        "b",
    );
    assert_error_names_argument(
        quantizer.add(x, x, &Activation::Tanh, &mut y, format),
        "activation",
    );
    let parts =
        [[1, 1], [2, 1]].map(|shape| (Tensor::new(&x.0[..shape[0]], &shape).unwrap(), format));
    assert_error_names_argument(quantizer.concatenate(&parts, 1, &mut y, format), "parts");
    assert_error_names_argument(quantizer.concatenate(&parts, 2, &mut y, format), "axis");
    assert_error_names_argument(quantizer.concatenate(&parts, 0, &mut y, format), "output");
    assert_eq!(y, [7; 2]);
}
