//! Max pooling on bits, against f32 pooling.

use crate::case::any_profile;
use crate::tensors::*;
use proptest::prelude::*;
use test_support::reference::{Pooling, Tensor, indices};
use test_support::{create_config, random, random_in, run_in_pool};
use xnor_conv::BitMaxPool2d;

fn check_pooling(pooling: Pooling, shape: [usize; 4], has_scale: bool, seed: u64) {
    // The values are mostly negative, since nearly every maximum would otherwise be +1.
    let input = random_in(-1.0..0.3, shape.iter().product(), seed);
    let scale = if has_scale { random(shape[1], seed + 1) } else { vec![1.0; shape[1]] };
    let scaled: Vec<_> = indices(shape).zip(&input).map(|([_, c, ..], x)| x * scale[c]).collect();
    let output_shape = pooling.output_shape(shape);
    let expected: Vec<_> = indices(output_shape)
        .map(|index| pooling.max_at(Tensor::nchw(&input, shape), index) * scale[index[1]])
        .collect();

    let Pooling { kernel, stride, dilation, padding, ceil_mode, .. } = pooling;
    let builder = BitMaxPool2d::builder(kernel).stride(stride).dilation(dilation);
    let builder = builder.padding(padding).ceil_mode(ceil_mode);
    let layer = if has_scale { builder.before_scale(&scale) } else { builder }.build().unwrap();
    let actual = layer.forward(view_bits(&pack_signs_dirty(&scaled, shape), shape)).unwrap();
    assert_eq!(actual.words(), pack_signs(&expected, output_shape));
}

proptest! {
    #![proptest_config(create_config(200))]

    #[test]
    fn output_is_the_sign_of_f32_pooling(
        shape in (0..3usize, any_channel_count(), 5..10usize, 5..10usize),
        (kernel, stride, dilation) in ([1..4usize, 1..4], [1..4usize, 1..4], [1..3usize, 1..3]),
        padding in [0..2usize, 0..2, 0..2, 0..2],
        (ceil_mode, has_scale, seed) in (any::<bool>(), any::<bool>(), 0..u64::MAX),
        profile in any_profile(),
    ) {
        let pooling = Pooling { stride, dilation, padding, ceil_mode, ..Pooling::new(kernel) };
        profile.scope(|| check_pooling(pooling, shape.into(), has_scale, seed));
    }
}

#[test]
fn large_batch_is_exact_on_several_threads() {
    let pooling = Pooling { stride: [1; 2], ..Pooling::new([3; 2]) };
    run_in_pool(3, || check_pooling(pooling, [3, 5, 70, 80], true, 1));
}
