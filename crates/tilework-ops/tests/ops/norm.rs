//! Layer, RMS, group and instance normalisation, including inputs with a large mean.

use crate::harness::{any_shape, assert_same_values, check_operator, count_elements};
use proptest::prelude::*;
use test_support::reference::operators::normalize_groups;
use test_support::{create_config, random, random_in};
use tilework_ops::{GroupNorm, InstanceNorm, LayerNorm, Layout, RmsNorm, Tensor};

const EPSILON: f32 = 1e-5;

/// The mean and the half-width of the input's distribution.
fn any_distribution() -> impl Strategy<Value = (f32, f32)> {
    let distributions =
        [(0.0, 1.0), (1.0, 1.0), (30.0, 1.0), (-1e4, 1.0), (1e6, 0.5), (7.3, 0.0), (1e20, 1e14)];
    prop::sample::select(distributions.to_vec())
}

fn generate_input((mean, radius): (f32, f32), shape: &[usize]) -> Vec<f32> {
    random_in(mean - radius..mean + radius, count_elements(shape), 1)
}

/// Applies the parameters, whose entries each cover `stride` elements, and adds the documented bound.
fn apply_parameters(
    normalized: &[f64],
    scale: &[f32],
    bias: &[f32],
    stride: usize,
) -> Vec<(f64, f64)> {
    let apply = |(index, &y): (usize, &f64)| {
        let [scale, bias] =
            [scale, bias].map(|values| f64::from(values[index / stride % values.len()]));
        (y * scale + bias, 2e-6 * (1.0 + y.abs()) * scale.abs() + 2e-7 * bias.abs())
    };
    normalized.iter().enumerate().map(apply).collect()
}

fn check_last_axes(x: &[f32], shape: &[usize], first_axis: usize, is_centered: bool) {
    let (axes, normalized_shape) = (Vec::from_iter(first_axis..shape.len()), &shape[first_axis..]);
    let [scale, bias] = [2, 3].map(|seed| random(count_elements(normalized_shape), seed));
    let normalized = normalize_groups(x, shape, &axes, EPSILON.into(), is_centered);
    if is_centered {
        let expected = apply_parameters(&normalized, &scale, &bias, 1);
        check_operator!(
            LayerNorm::builder(normalized_shape).scale(&scale).bias(&bias),
            x,
            shape,
            &expected,
            in_place
        );
    } else {
        let expected = apply_parameters(&normalized, &scale, &[0.0], 1);
        check_operator!(
            RmsNorm::builder(normalized_shape).scale(&scale),
            x,
            shape,
            &expected,
            in_place
        );
    }
}

/// `dimensions` are the batch, the groups, the channels of a group, and the pixels.
fn check_channel_groups(x: &[f32], dimensions: [usize; 4], layout: Layout) {
    let [batch, groups, group_size, pixels] = dimensions;
    let channels = groups * group_size;
    let (shape, factored_shape, axes, stride) = match layout {
        Layout::Nchw => ([batch, channels, pixels], dimensions, [2, 3], pixels),
        Layout::Nhwc => ([batch, pixels, channels], [batch, pixels, groups, group_size], [1, 3], 1),
    };
    let [scale, bias] = [2, 3].map(|seed| random(channels, seed));
    let normalized = normalize_groups(x, &factored_shape, &axes, EPSILON.into(), true);
    let expected = apply_parameters(&normalized, &scale, &bias, stride);
    let builder = GroupNorm::builder(groups, channels).scale(&scale).bias(&bias).layout(layout);
    check_operator!(builder.clone(), x, &shape, &expected, in_place);
    if group_size == 1 {
        let expected = apply_parameters(&normalized, &[1.0], &[0.0], 1);
        check_operator!(
            InstanceNorm::builder(channels).layout(layout),
            x,
            &shape,
            &expected,
            in_place
        );
    }
    let (norm, sample_len) = (builder.build().unwrap(), channels * pixels);
    let whole = norm.forward(Tensor::new(x, &shape).unwrap()).unwrap();
    let first =
        norm.forward(Tensor::new(&x[..sample_len], &[1, shape[1], shape[2]]).unwrap()).unwrap();
    assert_same_values(first.as_slice(), &whole.as_slice()[..sample_len], &"a sample alone");
}

proptest! {
    #![proptest_config(create_config(120))]

    #[test]
    fn layer_and_rms_norm_match_f64(
        shape in any_shape(1..=4, 8000),
        first_axis: prop::sample::Index,
        distribution in any_distribution(),
    ) {
        let (x, first_axis) = (generate_input(distribution, &shape), first_axis.index(shape.len()));
        check_last_axes(&x, &shape, first_axis, true);
        // The squares of larger values overflow.
        if distribution.0 < 1e15 {
            check_last_axes(&x, &shape, first_axis, false);
        }
    }

    #[test]
    fn group_and_instance_norm_match_f64(shape in any_shape(4..=4, 8000), distribution in any_distribution()) {
        for layout in [Layout::Nchw, Layout::Nhwc] {
            check_channel_groups(&generate_input(distribution, &shape), shape[..].try_into().unwrap(), layout);
        }
    }
}

#[test]
fn groups_that_threads_share_match_f64() {
    for distribution in [(0.0, 1.0), (1e5, 1.0)] {
        let x = generate_input(distribution, &[200_007]);
        check_last_axes(&x, &[1, x.len()], 1, true);
        for layout in [Layout::Nchw, Layout::Nhwc] {
            check_channel_groups(&x, [1, 1, 3, x.len() / 3], layout);
            check_channel_groups(&x[..180_400], [1, 11, 100, 164], layout);
        }
    }
}

#[test]
fn special_values_and_large_means_affect_only_their_group() {
    for special_value in [f32::NAN, f32::INFINITY, 1e6] {
        let mut x = random(2 * 6 * 40, 1);
        x[100] = special_value;
        x[240..360].iter_mut().for_each(|x| *x += 500.0);
        check_last_axes(&x, &[12, 40], 1, true);
        check_last_axes(&x, &[12, 40], 1, false);
        for layout in [Layout::Nchw, Layout::Nhwc] {
            check_channel_groups(&x, [2, 2, 3, 40], layout);
        }
    }
}

#[test]
fn a_row_has_the_same_bits_alone_and_in_a_batch() -> tilework_ops::Result<()> {
    for row_len in [3, 100, 1024, 1031] {
        let (mut x, scale) = (random(11 * row_len, 1), random(row_len, 2));
        // Only this row needs a second pass.
        x[5 * row_len..6 * row_len].iter_mut().for_each(|x| *x += 500.0);
        for isa in tilework_ops::Isa::available() {
            let layer = LayerNorm::builder(&[row_len]).scale(&scale).isa(isa).build()?;
            let batch = layer.forward(tilework_ops::Tensor::new(&x, &[11, row_len])?)?;
            for (row, expected) in x.chunks(row_len).zip(batch.as_slice().chunks(row_len)) {
                let actual = layer.forward(tilework_ops::Tensor::new(row, &[row_len])?)?;
                test_support::assert_bitwise_equal(actual.as_slice(), expected, (isa, row_len));
            }
        }
    }
    Ok(())
}
