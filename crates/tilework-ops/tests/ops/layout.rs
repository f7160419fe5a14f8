//! Transposition, padding, depth-to-space, and views of images.

use crate::harness::{any_shape, check_operator, count_elements, require_exactly};
use im2col::{Images, ImagesMut, Volumes};
use proptest::prelude::*;
use test_support::reference::{indices, operators};
use test_support::{assert_error_names_argument, create_config, random};
use tilework_ops::{
    BlockOrder, DepthToSpace, Layout, Pad, PaddingMode, SpaceToDepth, Tensor, TensorMut, Transpose,
};

fn check_transposition(shape: &[usize], permutation: &[usize]) {
    let x = random(count_elements(shape), 1);
    let expected = require_exactly(operators::transpose(&x, shape, permutation));
    let output_shape: Vec<_> = permutation.iter().map(|&axis| shape[axis]).collect();
    check_operator!(Transpose::builder(permutation), &x, shape, &expected, &output_shape);
}

fn find_padding_source(mode: PaddingMode, mut position: isize, len: isize) -> Option<isize> {
    while !(0..len).contains(&position) {
        position = match mode {
            PaddingMode::Zeros => return None,
            PaddingMode::Reflect if len == 1 => 0,
            PaddingMode::Reflect if position < 0 => -position,
            PaddingMode::Reflect => 2 * (len - 1) - position,
            PaddingMode::Replicate => position - position.signum(),
            PaddingMode::Circular => position - position.signum() * len,
        };
    }
    Some(position)
}

fn check_padding(shape: &[usize], amounts: &[[isize; 2]], mode: PaddingMode) {
    let x = random(count_elements(shape), 1);
    let expected =
        operators::pad(&x, shape, amounts, 2.5, |i, len| find_padding_source(mode, i, len));
    let pad_len =
        |(len, [before, after]): (&usize, &[isize; 2])| len.strict_add_signed(before + after);
    let output_shape: Vec<_> = shape.iter().zip(amounts).map(pad_len).collect();
    let mut builder = Pad::builder(amounts).mode(mode);
    if mode == PaddingMode::Zeros {
        builder = builder.value(2.5);
    }
    check_operator!(builder.clone(), &x, shape, &require_exactly(expected), &output_shape);
}

const PADDING_MODES: [PaddingMode; 4] =
    [PaddingMode::Zeros, PaddingMode::Reflect, PaddingMode::Replicate, PaddingMode::Circular];

proptest! {
    #![proptest_config(create_config(200))]

    #[test]
    fn transposition_matches_the_reference(shape in any_shape(0..=8, 8000), keys: [u8; 8]) {
        let mut permutation = Vec::from_iter(0..shape.len());
        permutation.sort_by_key(|&axis| keys[axis]);
        check_transposition(&shape, &permutation);
    }

    #[test]
    fn padding_matches_the_reference(
        shape in any_shape(0..=4, 600),
        amounts in prop::array::uniform4(prop_oneof![1 => Just([0, 0]), 2 => prop::array::uniform2(-2..6isize)]),
        mode in prop::sample::select(&PADDING_MODES[..]),
    ) {
        // At least one element survives cropping.
        let limit_crop = |(&len, amounts): (&usize, [isize; 2])| amounts.map(|n| n.max((1 - len as isize) / 2));
        check_padding(&shape, &Vec::from_iter(shape.iter().zip(amounts).map(limit_crop)), mode);
    }

    #[test]
    fn depth_to_space_and_its_inverse_match_their_definition(
        shape in any_shape(4..=4, 600),
        block in 1..5usize,
        order in prop::sample::select(&[BlockOrder::Crd, BlockOrder::Dcr][..]),
        layout in prop::sample::select(&[Layout::Nchw, Layout::Nhwc][..]),
    ) {
        let [batch, channels, height, width] = shape[..].try_into().unwrap();
        let arrange = |[n, c, y, x]: [usize; 4]| if layout == Layout::Nchw { [n, c, y, x] } else { [n, y, x, c] };
        let depth_shape = arrange([batch, channels * block * block, height, width]);
        let space_dimensions = [batch, channels, height * block, width * block];
        let space_shape = arrange(space_dimensions);
        let depth = random(count_elements(&depth_shape), 1);
        let mut space = vec![0.0; depth.len()];
        for [n, c, y, x] in indices(space_dimensions) {
            let position = y % block * block + x % block;
            let channel = if order == BlockOrder::Crd { c * block * block + position } else { position * channels + c };
            let source = operators::flatten_index(&arrange([n, channel, y / block, x / block]), &depth_shape);
            space[operators::flatten_index(&arrange([n, c, y, x]), &space_shape)] = depth[source];
        }
        let expect = |values: &[f32]| require_exactly(values.iter().map(|&x| x.into()).collect());
        let forward = DepthToSpace::builder(block).order(order).layout(layout);
        check_operator!(forward.clone(), &depth, &depth_shape, &expect(&space), &space_shape);
        let inverse = SpaceToDepth::builder(block).order(order).layout(layout);
        check_operator!(inverse.clone(), &space, &space_shape, &expect(&depth), &depth_shape);
    }
}

#[test]
fn narrow_and_large_matrices_are_transposed() {
    for len in [2, 3, 4, 5, 200, 300] {
        check_transposition(&[2, len, 211], &[0, 2, 1]);
        check_transposition(&[2, 211, len], &[0, 2, 1]);
    }
    check_transposition(&[3, 5, 1100], &[1, 0, 2]);
    check_transposition(&[3, 0, 4], &[2, 0, 1]);
}

#[test]
fn many_small_planes_are_padded() {
    for mode in PADDING_MODES {
        check_padding(&[2, 301, 5, 6], &[[0, 0], [0, 0], [1, 2], [3, 1]], mode);
        check_padding(&[7, 1, 4], &[[0, 0], [0, 0], [2, 2]], mode);
    }
}

#[test]
fn long_rows_and_empty_inputs_are_padded() {
    for mode in PADDING_MODES {
        check_padding(&[2, 3000], &[[1, 0], [700, 900]], mode);
        check_padding(&[4, 700], &[[2, 3], [0, 0]], mode);
    }
    check_padding(&[0, 3], &[[1, 1], [0, 2]], PaddingMode::Zeros);
    check_padding(&[2, 3], &[[0, 0], [-3, 2]], PaddingMode::Zeros);
}

#[test]
fn images_are_viewed_in_memory_order_and_change_layout() -> tilework_ops::Result<()> {
    let mut x = random(2 * 3 * 4 * 5, 1);
    let nchw = Images::nchw(&x, [2, 3, 4, 5])?;
    let nhwc = nchw.to_layout(Layout::Nhwc)?;
    let transposed =
        Transpose::to_layout(Layout::Nhwc).build()?.forward(Tensor::from_images(nchw)?)?;
    assert_eq!((transposed.shape(), transposed.as_slice()), (&[2, 4, 5, 3][..], nhwc.as_slice()));
    let restored =
        Transpose::to_layout(Layout::Nchw).build()?.forward(Tensor::from_images(&nhwc)?)?;
    assert_eq!((restored.shape(), restored.as_slice()), (&[2, 3, 4, 5][..], &x[..]));
    assert_eq!(Tensor::from_images(Volumes::ncdhw(&x, [2, 3, 1, 4, 5])?)?.shape(), [2, 3, 1, 4, 5]);
    assert_error_names_argument(Tensor::from_images(nchw.channels(0..2)?), "images");
    assert_eq!(
        TensorMut::from_images(ImagesMut::nhwc(&mut x, [2, 3, 4, 5])?)?.shape(),
        [2, 3, 4, 5]
    );
    Ok(())
}
