//! The logarithm's documented error bound. `tilework-core` tests the activation functions.

use test_support::assert_close;
use tilework_simd::{Backend, Simd, math, with_simd};

#[test]
fn the_logarithm_is_within_its_bound_for_every_class_of_f32() {
    let step = if test_support::is_reduced_effort() { 400_009 } else { 4001 };
    let mut inputs = Vec::from_iter((0..=u32::MAX).step_by(step).map(f32::from_bits));
    inputs.extend([-0.0, 1.0, 1.0f32.next_up(), 1.0f32.next_down(), f32::MAX, f32::INFINITY]);
    for backend in Backend::available() {
        let mut outputs = inputs.clone();
        with_simd!(backend, |simd| for chunk in outputs.chunks_mut(backend.lanes()) {
            let [logarithm] = math::ln(simd, [simd.read(chunk)]);
            simd.write(chunk, logarithm);
        });
        let expected = inputs.iter().map(|&x| f64::from(x).ln()).map(|y| (y, 3e-7 * y.abs()));
        assert_close(&outputs, expected, backend);
    }
}
