//! The activations' documented error bounds, over the whole range of f32.

use test_support::activations::{activate, compute_tolerance, list_activations};
use test_support::assert_close;
use tilework_core::epilogue::DeferredEpilogue;
use tilework_core::{Activation, RawMat};
use tilework_simd::{Backend, Isa};

fn apply_activation(activation: &Activation, isa: Isa, inputs: &[f32]) -> Vec<f32> {
    let mut outputs = vec![0.0; inputs.len()];
    let [source, output] = [inputs.as_ptr().cast_mut(), outputs.as_mut_ptr()]
        .map(|start| RawMat::row_major(start, 1, inputs.len(), inputs.len()));
    let epilogue = DeferredEpilogue::from_source(activation, source, output);
    // SAFETY: the one row of each matrix is a whole slice, and only `outputs` is written.
    unsafe { epilogue.apply(Backend::new(isa).unwrap(), 0..1) };
    outputs
}

/// Checks every `step`th finite f32.
fn check_error_bounds(step: usize) {
    let mut all =
        (0..=u32::MAX).step_by(step).map(f32::from_bits).filter(|x| x.is_finite()).peekable();
    while all.peek().is_some() {
        let inputs: Vec<_> = all.by_ref().take(1 << 16).collect();
        for activation in list_activations(inputs.len()) {
            let exact = inputs.iter().enumerate().map(|(channel, &x)| {
                let y = activate(&activation, x.into(), channel);
                (y, compute_tolerance(&activation, x.into(), y))
            });
            let exact: Vec<_> = exact.collect();
            for isa in Isa::available() {
                let name = std::mem::discriminant(&activation);
                let outputs = apply_activation(&activation, isa, &inputs);
                assert_close(&outputs, exact.iter().copied(), (name, isa, inputs[0]));
            }
        }
    }
}

#[test]
fn errors_are_within_their_bounds() {
    check_error_bounds(if test_support::is_reduced_effort() { 400_009 } else { 4001 })
}

#[test]
#[ignore = "slow: tries 330 million inputs"]
fn errors_are_within_their_bounds_on_a_dense_sweep() {
    check_error_bounds(13)
}

#[test]
fn nan_propagates_in_a_vector_and_in_its_tail() {
    for (activation, isa) in
        list_activations(35).iter().flat_map(|a| Isa::available().map(move |i| (a, i)))
    {
        for nan in [f32::NAN, -f32::NAN, f32::from_bits(0x7fc0_01ff)] {
            assert!(
                apply_activation(activation, isa, &[nan; 35]).iter().all(|y| y.is_nan()),
                "{activation:?} {isa}"
            );
        }
    }
}

#[test]
fn sigmoid_and_tanh_saturate() {
    let inputs = [f32::NEG_INFINITY, -3000.0, -89.0, 89.0, 3000.0, f32::INFINITY];
    for isa in Isa::available() {
        assert_eq!(
            apply_activation(&Activation::Sigmoid, isa, &inputs),
            [0.0, 0.0, 0.0, 1.0, 1.0, 1.0]
        );
        assert_eq!(
            apply_activation(&Activation::Tanh, isa, &inputs),
            [-1.0, -1.0, -1.0, 1.0, 1.0, 1.0]
        );
    }
}
