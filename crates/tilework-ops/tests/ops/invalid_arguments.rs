//! Invalid and extreme arguments: an error names the argument, and leaves the output unmodified.

use crate::harness::count_elements;
use proptest::prelude::*;
use test_support::{
    Guard, Guarded, assert_error_names_argument, boundary_size, boundary_stride,
    fail_each_allocation, fuzz_arguments, random,
};
use tilework_ops::*;

fn view_zeros(shape: &[usize]) -> Tensor<'static> {
    Tensor::new(&[0.0; 100][..count_elements(shape)], shape).unwrap()
}

/// Asserts that each call fails with an error that names the argument before it.
macro_rules! assert_errors {
    ($($argument:literal: $call:expr;)*) => {$(assert_error_names_argument($call, $argument);)*};
}

#[test]
fn invalid_settings_are_errors_at_build() {
    let (chain, resize) = (Elementwise::builder, || Resize::builder(Interpolation::Cubic));
    assert_errors! {
        "data": Tensor::new(&[0.0; 5], &[2, 3]);
        "shape": Tensor::new(&[0.0], &[1; 9]);
        "shape": Tensor::<f32>::new(&[], &[usize::MAX, 2, 0]);
        "inputs": chain().binary(Binary::Add, Operand::Input(usize::MAX)).build();
        "input_count": chain().binary(Binary::Add, Operand::Input(1)).input_count(1).build();
        "activation": chain().activation(Activation::Clamp { min: 1.0, max: 0.0 }).build();
        "alpha": chain().activation(Activation::Elu { alpha: f32::NAN }).build();
        "beta": chain().activation(Activation::HardSigmoid { alpha: 0.2, beta: f32::NAN }).build();
        "slopes": chain().activation(Activation::Prelu { slopes: vec![f32::NAN] }).build();
        "gamma": chain().unary(Unary::Selu { alpha: 1.0, gamma: f32::INFINITY }).build();
        "channels": ScaleShift::builder(0).build();
        "channels": ScaleShift::builder(usize::MAX).build();
        "scale": ScaleShift::builder(2).scale(&[1.0]).build();
        "normalized_shape": LayerNorm::builder(&[3, 0]).build();
        "scale": RmsNorm::builder(&[2]).scale(&[1.0, f32::NAN]).build();
        "bias": LayerNorm::builder(&[2]).bias(&[1.0]).build();
        "epsilon": LayerNorm::builder(&[2]).epsilon(-1.0).build();
        "groups": GroupNorm::builder(4, 6).build();
        "groups": GroupNorm::builder(0, 6).build();
        "channels": InstanceNorm::builder(0).build();
        "permutation": Transpose::builder(&[0, 0]).build();
        "amounts": Pad::builder(&[[0, 0]; 9]).build();
        "value": Pad::builder(&[[1, 1]]).mode(PaddingMode::Reflect).value(1.0).build();
        "block_size": DepthToSpace::builder(0).build();
        "sizes": resize().build();
        "scales": resize().scales(&[0.0]).build();
        "scales": resize().sizes(&[2, 2]).scales(&[1.0]).build();
        "crop": resize().sizes(&[2]).crop(&[[0.5, 0.25]]).build();
        "crop": resize().sizes(&[2]).crop(&[[0.0, 1.0]]).coordinates(Coordinates::Asymmetric).build();
        "cubic_coefficient": resize().sizes(&[2]).cubic_coefficient(f32::NAN).build();
        "isa": Softmax::builder(0).isa(if Isa::Neon.is_available() { Isa::Avx2 } else { Isa::Neon }).build();
    }
}

#[test]
fn mismatched_inputs_are_errors_at_the_call() -> Result<()> {
    let (x, empty) = (view_zeros(&[2, 3]), view_zeros(&[2, 0]));
    let add = Elementwise::builder().binary(Binary::Add, Operand::Input(1)).build()?;
    let resize = || Resize::builder(Interpolation::Linear).sizes(&[2, 2]);
    let prelu = |len| Activation::Prelu { slopes: vec![0.5; len] };
    assert_errors! {
        "inputs": add.forward(&[]);
        "inputs": add.forward(&[x, view_zeros(&[2])]);
        "output": add.forward_into(&[x, x], &mut [0.0; 5]);
        "other_inputs": add.forward_in_place(TensorMut::new(&mut [0.0; 3], &[3])?, &[x]);
        "input": Elementwise::builder().activation(prelu(2)).build()?.forward(&[x]);
        "slopes": Elementwise::builder().activation(prelu(3)).activation(prelu(2)).build()?.forward(&[x]);
        "input": ScaleShift::builder(2).build()?.forward(x);
        "input": LayerNorm::builder(&[2]).build()?.forward(x);
        "input": InstanceNorm::builder(3).layout(Layout::Nhwc).build()?.forward(view_zeros(&[3]));
        "axis": Softmax::builder(-3).build()?.forward(x);
        "output": Softmax::builder(0).build()?.forward_into(x, &mut [0.0; 7]);
        "axes": Reduce::builder(Reduction::Sum).axes(&[1, -1]).build()?.forward(x);
        "input": ArgReduce::builder(Extremum::Max).axes(&[1]).build()?.forward(empty);
        "input": Transpose::builder(&[0]).build()?.forward(x);
        "input": Pad::builder(&[[0, 0], [-2, -2]]).build()?.forward(x);
        "input": Pad::builder(&[[0, 0], [1, 0]]).mode(PaddingMode::Circular).build()?.forward(empty);
        "output": Pad::builder(&[[0, 0], [isize::MAX; 2]]).build()?.forward(x);
        "input": SpaceToDepth::builder(2).build()?.forward(view_zeros(&[1, 1, 2, 3]));
        "input": resize().build()?.forward(empty);
        "input": resize().scales(&[1.0, 1e-9]).antialias(true).build()?.forward(x);
    }
    Ok(())
}

/// Builds an operator, and runs it beside guard pages unless its output is huge. Evaluates to whether
/// it wrote an output.
macro_rules! try_operator {
    ($builder:expr, $shape:expr) => {{
        const MAX_ELEMENTS: usize = 10_000;
        const STALE: f32 = -12345.0;
        let run = || -> Result<bool> {
            let (operator, len) = ($builder.build()?, TensorShape::new($shape)?.element_count());
            let output_len = operator.output_shape($shape)?.element_count();
            if len.max(output_len) > MAX_ELEMENTS {
                return Ok(false);
            }
            let x = Guarded::new(&random(len, 1), Guard::After);
            let mut output = Guarded::new(&vec![STALE; output_len], Guard::After);
            let result = operator.forward_into(Tensor::new(&x, $shape)?, &mut output);
            assert!(output.iter().all(|&y| (y == STALE) == result.is_err()), "{result:?}");
            result.map(|()| output_len > 0)
        };
        run().unwrap_or(false)
    }};
}

#[test]
fn extreme_shapes_and_settings_never_panic() {
    use prop::array::{uniform2, uniform4};
    let shape = || uniform4(boundary_size());
    fuzz_arguments(
        600,
        0.1,
        (shape(), boundary_size(), boundary_stride(), any::<bool>()),
        |(shape, size, axis, is_nhwc)| {
            let layout = if is_nhwc { Layout::Nhwc } else { Layout::Nchw };
            let channels = shape[if is_nhwc { 3 } else { 1 }].min(100);
            try_operator!(Transpose::to_layout(layout), &shape);
            try_operator!(DepthToSpace::builder(size).layout(layout), &shape);
            try_operator!(SpaceToDepth::builder(size).layout(layout), &shape);
            try_operator!(GroupNorm::builder(size, channels).layout(layout), &shape);
            try_operator!(ScaleShift::builder(channels).layout(layout), &shape);
            try_operator!(Softmax::builder(axis), &shape)
                & try_operator!(Reduce::builder(Reduction::Mean).axes(&[axis]), &shape)
        },
    );
    let modes =
        prop::sample::select(vec![PaddingMode::Zeros, PaddingMode::Reflect, PaddingMode::Circular]);
    let amount = prop_oneof![9 => boundary_stride(), 1 => Just(isize::MIN)];
    fuzz_arguments(
        600,
        0.02,
        (uniform2(boundary_size()), uniform2(uniform2(amount)), modes),
        |(shape, amounts, mode)| try_operator!(Pad::builder(&amounts).mode(mode), &shape),
    );
    let number = || prop::sample::select(vec![1.0, 0.3, 2.5, 1e-3, 1e-30, 1e30]);
    let settings = (uniform2(number()), uniform2(uniform2(number())), any::<[bool; 4]>());
    fuzz_arguments(
        600,
        0.1,
        (uniform2(boundary_size()), uniform2(boundary_size()), settings),
        |(shape, sizes, settings)| {
            let (scales, ends, [has_scales, has_crop, antialias, is_cubic]) = settings;
            let crop = ends.map(|[first, last]| [-first, last]);
            let interpolation =
                if is_cubic { Interpolation::Cubic } else { Interpolation::Nearest };
            let mut builder = Resize::builder(interpolation).sizes(&sizes).antialias(antialias);
            builder = if has_scales { builder.scales(&scales) } else { builder };
            builder = if has_crop {
                builder.crop(&crop)
            } else {
                builder.coordinates(Coordinates::HalfPixelSymmetric)
            };
            try_operator!(builder.clone(), &shape)
        },
    );
}

#[test]
fn an_allocation_failure_is_an_error_that_leaves_the_output_unmodified() -> Result<()> {
    let (values, shape) = (random(4 * 600, 1), [1, 4, 600]);
    let (x, column) = (Tensor::new(&values, &shape)?, view_zeros(&[4, 1]));
    let chain =
        Elementwise::builder().unary(Unary::Abs).binary(Binary::Add, Operand::Input(1)).build()?;
    let resize = Resize::builder(Interpolation::Linear).sizes(&[1, 8, 300]).build()?;
    let sum = Reduce::builder(Reduction::Sum).axes(&[0]).build()?;
    let norm = || InstanceNorm::builder(600).layout(Layout::Nhwc).build();
    type Call<'a> = &'a (dyn Fn(&mut [f32]) -> Result<()> + Sync);
    let calls: [Call<'_>; 5] = [
        &|output| chain.forward_into(&[x, column], output),
        &|output| resize.forward_into(x, output),
        &|output| sum.forward_into(x, output),
        &|output| norm()?.forward_into(x, output),
        &|_| resize.forward(x).map(drop),
    ];
    for call in calls {
        let mut output = vec![7.0; values.len()];
        for result in fail_each_allocation(|| {
            output.fill(7.0);
            call(&mut output).inspect_err(|_| assert!(output.iter().all(|&y| y == 7.0)))
        }) {
            std::assert_matches!(result, Err(Error::OutOfMemory { .. }));
        }
    }
    Ok(())
}
