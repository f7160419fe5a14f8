//! Element-wise functions over the whole range of f32, broadcasting, and chains.

use crate::harness::{
    any_shape, assert_same_values, check_call, check_operator, count_elements, require_exactly,
    run_eagerly,
};
use proptest::prelude::*;
use test_support::activations::{activate, compute_tolerance, list_activations};
use test_support::reference::{activation, operators};
use test_support::{Guard, Guarded, create_config, is_reduced_effort, random, random_in};
use tilework_ops::Operand::{Input, Scalar, Value};
use tilework_ops::{
    Activation, BatchNorm, Binary, Elementwise, ElementwiseBuilder, Layout, ScaleShift, Tensor,
    TensorMut, Unary,
};

const SPECIAL_VALUES: [f32; 20] = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    2.0,
    -2.0,
    2.5,
    3.0,
    -3.0,
    1e-40,
    88.7,
    -100.0,
    16_777_215.0,
    f32::MAX,
    f32::MIN,
    f32::INFINITY,
    f32::NEG_INFINITY,
    f32::NAN,
];
/// The spacing of subnormal values.
const SUBNORMAL_STEP: f64 = 1.5e-45;

/// Checks a chain on `inputs`, which are values and shapes, into a slice, a new tensor, and in place.
fn check_chain(
    builder: &ElementwiseBuilder,
    inputs: &[(&[f32], &[usize])],
    expected: &[(f64, f64)],
) {
    let guarded: Vec<_> =
        inputs.iter().map(|(values, _)| Guarded::new(values, Guard::After)).collect();
    let views: Vec<_> =
        guarded.iter().zip(inputs).map(|(x, (_, shape))| Tensor::new(x, shape).unwrap()).collect();
    let (views, shapes) = (&views, Vec::from_iter(inputs.iter().map(|(_, shape)| *shape)));
    let outputs = check_call(inputs[0].0, expected, &(builder, &shapes), &|isa| {
        let chain = builder.clone().isa(isa).build().unwrap();
        Box::new(move |x, output| {
            let mut tensors = [Tensor::new(x, views[0].shape())?; 8];
            tensors[1..views.len()].copy_from_slice(&views[1..]);
            chain.forward_into(&tensors[..views.len()], output)
        })
    });
    for (isa, expected) in outputs {
        let chain = builder.clone().isa(isa).build().unwrap();
        let output = chain.forward(views).unwrap();
        assert_eq!(*output.shape(), *chain.output_shape(&shapes).unwrap());
        assert_same_values(output.as_slice(), &expected, &"forward");
        if output.shape() == shapes[0] {
            let mut values = inputs[0].0.to_vec();
            let view = TensorMut::new(&mut values, shapes[0]).unwrap();
            run_eagerly(|| chain.forward_in_place(view, &views[1..])).unwrap();
            assert_same_values(&values, &expected, &(isa, "in place"));
        }
    }
}

/// Values of every magnitude, and densely where the approximations differ from their limits.
fn list_arguments() -> Vec<f32> {
    let step = if is_reduced_effort() { 4_000_037 } else { 200_003 };
    let sweep = (0..=u32::MAX).step_by(step).map(f32::from_bits);
    let dense =
        [5.0, 110.0, 60_000.0].into_iter().flat_map(|limit| random_in(-limit..limit, 5000, 1));
    sweep.chain(dense).chain(SPECIAL_VALUES).collect()
}

/// The nearest f32, which a correctly rounded function must return.
fn round_exactly(y: f64) -> (f64, f64) {
    ((y as f32).into(), 0.0)
}

fn allow_relative_error(y: f64, error: f64) -> (f64, f64) {
    if (y as f32).is_finite() { (y, error * y.abs() + SUBNORMAL_STEP) } else { round_exactly(y) }
}

fn encode_truth(is_true: bool) -> (f64, f64) {
    (is_true.into(), 0.0)
}

#[test]
fn unary_functions_are_within_their_bounds() {
    type Reference = fn(f64) -> (f64, f64);
    let functions: [(Unary, Reference); 17] = [
        (Unary::Neg, |x| round_exactly(-x)),
        (Unary::Abs, |x| round_exactly(x.abs())),
        (Unary::Sqrt, |x| round_exactly(x.sqrt())),
        (Unary::Reciprocal, |x| round_exactly(x.recip())),
        (Unary::Exp, |x| allow_relative_error(x.exp(), 3e-7)),
        (Unary::Log, |x| allow_relative_error(x.ln(), 3e-7)),
        (Unary::Sin, |x| (x.sin(), 3e-7 * x.abs().min(1.0))),
        (Unary::Cos, |x| (x.cos(), 3e-7)),
        (Unary::Erf, |x| allow_relative_error(activation::erf(x), 5e-7)),
        (Unary::Floor, |x| round_exactly(x.floor())),
        (Unary::Ceil, |x| round_exactly(x.ceil())),
        (Unary::Round, |x| round_exactly(x.round_ties_even())),
        (Unary::Trunc, |x| round_exactly(x.trunc())),
        (Unary::Sign, |x| round_exactly(if x == 0.0 { x } else { x.signum() })),
        (Unary::Not, |x| encode_truth(x == 0.0)),
        (Unary::IsNan, |x| encode_truth(x.is_nan())),
        (Unary::Selu { alpha: 1.5, gamma: 0.5 }, |x| {
            allow_relative_error(0.5 * activation::elu(x, 1.5), 6e-7)
        }),
    ];
    let x = list_arguments();
    for (function, reference) in functions {
        let expected: Vec<_> = x.iter().map(|&x| reference(x.into())).collect();
        check_chain(&Elementwise::builder().unary(function), &[(&x, &[x.len()])], &expected);
    }
}

fn compute_binary(function: Binary, x: f64, y: f64) -> (f64, f64) {
    let propagate_nan =
        |result| round_exactly(if x.is_nan() || y.is_nan() { f64::NAN } else { result });
    match function {
        Binary::Add => round_exactly(x + y),
        Binary::Sub => round_exactly(x - y),
        Binary::Mul => round_exactly(x * y),
        Binary::Div => round_exactly(x / y),
        Binary::Pow => {
            let power = x.powf(y);
            allow_relative_error(power, 4e-7 * (1.0 + power.abs().max(1e-50).ln().abs()))
        }
        Binary::Fmod => round_exactly(x % y),
        Binary::Remainder if x % y != 0.0 && (x < 0.0) != (y < 0.0) => round_exactly(x % y + y),
        Binary::Remainder => round_exactly(x % y),
        Binary::Min => propagate_nan(x.min(y)),
        Binary::Max => propagate_nan(x.max(y)),
        Binary::Prelu => round_exactly(activation::leaky_relu(x, y)),
        Binary::Equal => encode_truth(x == y),
        Binary::Less => encode_truth(x < y),
        Binary::LessOrEqual => encode_truth(x <= y),
        Binary::Greater => encode_truth(x > y),
        Binary::GreaterOrEqual => encode_truth(x >= y),
        Binary::And => encode_truth(x != 0.0 && y != 0.0),
        Binary::Or => encode_truth(x != 0.0 || y != 0.0),
        Binary::Xor => encode_truth((x != 0.0) != (y != 0.0)),
        _ => panic!("{function:?} has no reference"),
    }
}

#[test]
fn binary_functions_are_within_their_bounds() {
    use Binary::*;
    // The largest finite values are left out, since an inexact power of them may overflow.
    let values = SPECIAL_VALUES.into_iter().filter(|x| x.abs() != f32::MAX);
    let values: Vec<_> = values.chain(random_in(-9.0..9.0, 41, 1)).collect();
    let len = values.len();
    let arithmetic = [Add, Sub, Mul, Div, Pow, Fmod, Remainder, Min, Max, Prelu];
    let predicates = [Equal, Less, LessOrEqual, Greater, GreaterOrEqual, And, Or, Xor];
    for function in arithmetic.into_iter().chain(predicates) {
        let compute_row =
            |x: f32| values.iter().map(move |&y| compute_binary(function, x.into(), y.into()));
        let expected: Vec<_> = values.iter().copied().flat_map(compute_row).collect();
        let (column, row): ((&[f32], &[usize]), _) =
            ((&values, &[len, 1]), (&values[..], &[len][..]));
        check_chain(&Elementwise::builder().binary(function, Input(1)), &[column, row], &expected);
        check_chain(
            &Elementwise::builder().binary_reversed(function, Input(1)),
            &[row, column],
            &expected,
        );
        for y in [1.0, 2.0, -1.0, 0.5, 3.0] {
            let expected: Vec<_> =
                values.iter().map(|&x| compute_binary(function, x.into(), y.into())).collect();
            check_chain(&Elementwise::builder().binary(function, Scalar(y)), &[row], &expected);
        }
    }
}

#[test]
fn every_activation_applies_on_its_own_in_both_layouts() {
    const CHANNELS: usize = 5;
    let x = random_in(-12.0..12.0, 2 * CHANNELS * 37, 1);
    for activation in list_activations(CHANNELS) {
        for (layout, shape, stride) in
            [(Layout::Nchw, [2, CHANNELS, 37], 37), (Layout::Nhwc, [2, 37, CHANNELS], 1)]
        {
            let compute_expected = |(index, &x): (usize, &f32)| {
                let y = activate(&activation, x.into(), index / stride % CHANNELS);
                (y, compute_tolerance(&activation, x.into(), y))
            };
            let expected: Vec<_> = x.iter().enumerate().map(compute_expected).collect();
            let builder = Elementwise::builder().activation(activation.clone()).layout(layout);
            check_chain(&builder, &[(&x, &shape)], &expected);
        }
    }
}

/// Checks `relu(x) · y − z`, selected against the original `x`, on small integers, which is exact.
fn check_broadcasting(shapes: [&[usize]; 3], output_shape: &[usize]) {
    let values = [0, 1, 2].map(|i| -> Vec<f32> {
        random_in(-50.0..50.0, count_elements(shapes[i]), i as u64)
            .iter()
            .map(|x| x.round())
            .collect()
    });
    let [x, y, z] = [0, 1, 2].map(|i| operators::broadcast(&values[i], shapes[i], output_shape));
    let inputs = [0, 1, 2].map(|i| (&values[i][..], shapes[i]));
    let expect =
        |function: &dyn Fn(usize) -> f64| require_exactly((0..x.len()).map(function).collect());

    let single_step = Elementwise::builder().mul_add(Input(1), Input(2));
    check_chain(&single_step, &inputs, &expect(&|i| x[i] * y[i] + z[i]));
    let chain = Elementwise::builder()
        .activation(Activation::Relu)
        .binary(Binary::Mul, Input(1))
        .binary_reversed(Binary::Sub, Input(0))
        .select(Value, Input(2));
    let differences = |i: usize| x[i] - x[i].max(0.0) * y[i];
    check_chain(
        &chain,
        &inputs,
        &expect(&|i| if differences(i) != 0.0 { differences(i) } else { z[i] }),
    );
    check_chain(&Elementwise::builder().input_count(3), &inputs, &expect(&|i| x[i]));
}

#[test]
fn long_short_periodic_and_empty_broadcasts_match() {
    check_broadcasting([&[3, 5, 700], &[700], &[5, 1]], &[3, 5, 700]);
    check_broadcasting([&[5, 1], &[3, 1, 700], &[]], &[3, 5, 700]);
    check_broadcasting([&[4, 90, 49], &[90, 1], &[4, 1, 49]], &[4, 90, 49]);
    check_broadcasting([&[3000, 3], &[3], &[3000, 1]], &[3000, 3]);
    check_broadcasting([&[1], &[2, 0, 3], &[3]], &[2, 0, 3]);
}

#[test]
fn broadcasts_whose_runs_are_rows_of_a_block_match() {
    let shape: &[usize] = &[3, 5, 7, 67];
    // Runs of one value and of consecutive values, alone and beside runs that are several rows long.
    let broadcast_shapes: [&[usize]; 4] =
        [&[3, 5, 7, 1], &[3, 1, 1, 67], &[3, 5, 1, 1], &[3, 1, 7, 67]];
    for first in broadcast_shapes {
        for second in broadcast_shapes {
            check_broadcasting([shape, first, second], shape);
            check_broadcasting([first, shape, second], shape);
        }
    }
}

proptest! {
    #![proptest_config(create_config(80))]

    #[test]
    fn broadcasting_matches_numpy(shape in any_shape(0..=8, 6000), masks: [(u8, u8); 2], full_index in 0..3usize) {
        let mut shapes: Vec<Vec<usize>> = Vec::from(masks.map(|(kept_axes, dropped_count)| {
            let axes = shape.iter().enumerate().skip(usize::from(dropped_count % 3));
            axes.map(|(axis, &len)| if kept_axes >> axis & 1 == 1 { len } else { 1 }).collect()
        }));
        shapes.insert(full_index, shape.clone());
        check_broadcasting([&shapes[0], &shapes[1], &shapes[2]], &shape);
    }

    #[test]
    fn scale_shift_matches_batch_norm(shape in any_shape(2..=5, 6000), is_nhwc: bool, has_affine: bool) {
        let (layout, axis) = if is_nhwc { (Layout::Nhwc, shape.len() - 1) } else { (Layout::Nchw, 1) };
        let (channels, stride) = (shape[axis], count_elements(&shape[axis + 1..]));
        let [gamma, beta, mean, scale, bias] = [1, 2, 3, 4, 5].map(|seed| random(channels, seed));
        let (variance, x) = (random_in(0.5..2.0, channels, 6), random(count_elements(&shape), 7));
        let batch_norm = BatchNorm { scale: &gamma, bias: &beta, mean: &mean, variance: &variance, epsilon: 0.125 };
        let mut builder = ScaleShift::builder(channels).batch_norm(batch_norm).layout(layout);
        if has_affine {
            builder = builder.scale(&scale).bias(&bias);
        }
        let compute_expected = |(index, &x): (usize, &f32)| {
            let at = |values: &[f32]| f64::from(values[index / stride % channels]);
            let x = if has_affine { f64::from(x) * at(&scale) + at(&bias) } else { x.into() };
            ((x - at(&mean)) / (at(&variance) + 0.125).sqrt() * at(&gamma) + at(&beta), 1e-6)
        };
        let expected: Vec<_> = x.iter().enumerate().map(compute_expected).collect();
        check_operator!(builder.clone(), &x, &shape, &expected, in_place);
    }
}
