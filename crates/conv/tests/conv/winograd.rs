//! Winograd's cache, its fallback on sparse inputs, and the selection of its tile.

use crate::case::Case;
use crate::problem::{Problem, Tiles, is_winograd};
use crate::strategies::{any_case, small_sizes};
use conv::{Algorithm, Conv2d, Images, Result};
use proptest::prelude::*;
use test_support::reference::indices;
use test_support::{
    assert_bitwise_equal, assert_close, assert_error_names_argument, create_config,
    is_reduced_effort, random,
};

fn build_layer(weights: &[f32], channels: usize) -> Result<Conv2d> {
    Conv2d::builder(weights, [channels, channels, 3, 3]).padding(1).build()
}

#[test]
fn packed_weights_are_bounded_after_any_input_sizes() -> Result<()> {
    let channel_counts: &[usize] = if is_reduced_effort() { &[32] } else { &[32, 128, 256, 512] };
    for &channels in channel_counts {
        let weights = random(channels * channels * 9, 1);
        let (layer, weight_bytes) = (build_layer(&weights, channels)?, size_of_val(&*weights));
        assert_eq!(layer.packed_bytes(), weight_bytes);
        for [height, width] in indices([36, 36]) {
            layer.prepare([7 + height, 7 + width])?;
        }
        assert!(
            layer.packed_bytes() <= weight_bytes + (10 * weight_bytes).min(16 << 20),
            "{channels}"
        );
    }
    Ok(())
}

#[test]
fn a_full_cache_changes_no_result_bit() -> Result<()> {
    let (weights, size) = (random(48 * 48 * 9, 1), [36, 36]);
    let (fresh, used) = (build_layer(&weights, 48)?, build_layer(&weights, 48)?);
    let algorithm = fresh.algorithm(size)?;
    for other_size in indices([40, 40]).map(|size| size.map(|len| 41 - len)) {
        if used.algorithm(other_size)? != algorithm {
            used.prepare(other_size)?;
        }
    }
    let (x, [fresh_bytes, used_bytes]) =
        (random(36 * 36 * 48, 2), [&fresh, &used].map(Conv2d::packed_bytes));
    let x = Images::nhwc(&x, [1, 36, 36, 48])?;
    assert_bitwise_equal(used.forward(x)?.as_slice(), fresh.forward(x)?.as_slice(), algorithm);
    // One layer has cached this tile, and the other has transformed it on the fly.
    assert!(fresh.packed_bytes() > fresh_bytes && used.packed_bytes() == used_bytes);
    Ok(())
}

#[test]
fn a_batch_hint_selects_a_larger_tile_and_keeps_results_independent_of_the_batch() -> Result<()> {
    let channels = if is_reduced_effort() { 128 } else { 512 };
    let weights = random(channels * channels * 9, 1);
    let builder = Conv2d::builder(&weights, [channels, channels, 3, 3]).padding(1);
    let (default, hinted) = (builder.clone().build()?, builder.clone().batch_hint(16).build()?);
    let count_multiplications = |algorithm| match algorithm {
        Algorithm::Winograd { tile } => {
            tile.map(|len| 7usize.div_ceil(len) * (len + 2)).iter().product()
        }
        _ => 7 * 7 * 9,
    };
    let algorithms = [default.algorithm([7, 7])?, hinted.algorithm([7, 7])?];
    assert!(is_winograd(&algorithms[1]), "{algorithms:?}");
    assert!(
        count_multiplications(algorithms[1]) < count_multiplications(algorithms[0]),
        "{algorithms:?}"
    );

    let (x, sample_len) = (random(3 * 49 * channels, 2), 49 * channels);
    let batch = hinted.forward(Images::nhwc(&x, [3, 7, 7, channels])?)?;
    let sample = hinted.forward(Images::nhwc(&x[2 * sample_len..], [1, 7, 7, channels])?)?;
    assert_bitwise_equal(sample.as_slice(), &batch.as_slice()[2 * sample_len..], "the last sample");
    assert_error_names_argument(builder.batch_hint(0).build(), "batch_hint");
    Ok(())
}

#[test]
fn a_layer_with_three_input_channels_runs_directly() -> Result<()> {
    let weights = random(64 * 3 * 9, 1);
    let layer = Conv2d::builder(&weights, [64, 3, 3, 3]).padding(1).build()?;
    assert_eq!(layer.algorithm([224, 224])?, Algorithm::Direct);
    Ok(())
}

#[test]
fn a_window_of_zeros_gives_exactly_the_bias() -> Result<()> {
    let (height, width, channels, bias) = (17, 150, 12, random(12, 3));
    let is_set = |y: usize, x: usize| (y * 7 + x * 3).is_multiple_of(23);
    let mut x = random(height * width * channels, 2);
    for (pixel, [row, column]) in x.chunks_mut(channels).zip(indices([height, width])) {
        pixel.iter_mut().for_each(|x| *x *= f32::from(is_set(row, column)));
    }
    let windows =
        [([3, 3], 1, [7, 4]), ([3, 3], 2, [4, 4]), ([1, 3], 1, [1, 7]), ([1, 11], 1, [1, 4])];
    for ([r, s], stride, tile) in windows {
        let weights = random(channels * channels * r * s, 1);
        let builder = Conv2d::builder(&weights, [channels, channels, r, s]).stride(stride);
        let builder = builder.bias(&bias);
        let input = Images::nhwc(&x, [1, height, width, channels])?;
        let actual =
            builder.clone().algorithm(Algorithm::Winograd { tile }).build()?.forward(input)?;
        let direct = builder.algorithm(Algorithm::Direct).build()?.forward(input)?;
        let pixels = actual.as_slice().chunks(channels).zip(direct.as_slice().chunks(channels));
        let size = [(height - r) / stride + 1, (width - s) / stride + 1];
        for ((actual, direct), [row, column]) in pixels.zip(indices(size)) {
            if indices([r, s]).any(|[i, j]| is_set(row * stride + i, column * stride + j)) {
                assert_close(actual, direct.iter().map(|&y| (f64::from(y), 1e-3)), tile);
            } else {
                assert_bitwise_equal(actual, &bias, (tile, row, column));
            }
        }
    }
    Ok(())
}

/// With 17 outputs, the padded panels of the largest tiles exceed the cache's capacity.
#[test]
fn filters_that_are_transformed_on_the_fly_match_f64_on_any_number_of_tiles() {
    for tile_count in 1..=13 {
        Problem::new(Case::new_2d([1, 21, 7, 5 * tile_count], 17, [3, 3], 1)).check(Tiles::Largest);
    }
}

#[test]
fn wide_kernels_are_split_and_match_f64() -> Result<()> {
    let weights = random(32 * 32 * 11, 1);
    let layer = Conv2d::builder(&weights, [32, 32, 1, 11]).build()?;
    assert!(is_winograd(&layer.algorithm([1, 4000])?));
    for (kernel, dilation, outputs) in
        [([1, 11], 1, 9), ([1, 11], 3, 17), ([2, 15], 1, 2), ([1, 32], 2, 8)]
    {
        let case = Case::new_2d([2, 10, 2, 330], outputs, kernel, 0).with_settings(|settings| {
            (settings.dilation[2], settings.padding[2]) = (dilation, kernel[1] / 2);
        });
        Problem::new(case).check(Tiles::All);
    }
    Ok(())
}

proptest! {
    #![proptest_config(create_config(100))]

    /// Tiles with a window of small values fall back, and are mixed with those that do not. A window of
    /// zeros is masked instead.
    #[test]
    fn sparse_inputs_match_f64(
        case in prop_oneof![any_case(small_sizes()), Just(Case::new_2d([2, 8, 40, 150], 8, [3, 3], 1))],
        density in 0.02..0.7f32,
        background in prop::sample::select(&[[0.0; 2], [1e-4; 2], [0.0, 1e-4f32]][..]),
        tile in 0..1000usize,
    ) {
        let pixel_count: usize = case.size().iter().product();
        let (mut problem, mask) = (Problem::new(case), random(pixel_count, 9));
        for (index, x) in problem.x.iter_mut().enumerate() {
            let pixel = index % pixel_count;
            *x *= if mask[pixel].abs() < density { 1.0 } else { background[pixel / 16 % 2] };
        }
        problem.check(Tiles::One(tile));
    }
}

#[test]
fn cold_weights_store_fewer_transformed_filters_for_small_images() -> Result<()> {
    let weights = random(128 * 128 * 9, 1);
    let builder = Conv2d::builder(&weights, [128, 128, 3, 3]).padding(1);
    let measure_growth = |is_cold: bool, size: usize| -> Result<usize> {
        let builder = builder.clone().algorithm(Algorithm::Winograd { tile: [4, 4] });
        let layer = builder.cold_weights(is_cold).build()?;
        let direct_bytes = layer.packed_bytes();
        layer.prepare([size; 2])?;
        Ok(layer.packed_bytes() - direct_bytes)
    };
    let transformed_bytes = 4 * size_of_val(&weights[..]);
    assert_eq!(measure_growth(false, 20)?, transformed_bytes);
    assert_eq!(measure_growth(true, 20)?, 0);
    assert_eq!(measure_growth(true, 40)?, transformed_bytes);
    Ok(())
}
