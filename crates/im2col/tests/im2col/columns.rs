//! `im2col` and `col2im` against their definitions.

use im2col::{Images, ImagesMut, Layout, Window, col2im, im2col};
use proptest::prelude::*;
use test_support::images::{GuardedImages, ImageStorage, nchw_shape};
use test_support::reference::{Convolution, indices};
use test_support::{Guarded, assert_bitwise_equal, create_config, random, run_in_pool};

/// Checks both directions on `[n, c, h, w]` images, exactly.
fn check_both_directions(
    input @ [n, c, h, w]: [usize; 4],
    [r, s]: [usize; 2],
    settings: Convolution,
    storage: ImageStorage,
) {
    let Convolution { stride, dilation, padding, .. } = settings;
    let window = Window::new([r, s]).stride(stride).dilation(dilation).padding(padding);
    let [_, _, rows, columns] = settings.output_shape(input, [1, c, r, s]);
    assert_eq!(
        window.columns_shape(nchw_shape(input)),
        Ok(nchw_shape([n, c * r * s, rows, columns]))
    );

    // Each element's index in the columns and in the images, in PyTorch's order.
    let copies =
        indices([n, c, r, s, rows, columns]).enumerate().map(|(index, [n, k, i, j, y, x])| {
            let column_index = match storage.layout {
                Layout::Nchw => index,
                Layout::Nhwc => ((((n * rows + y) * columns + x) * r + i) * s + j) * c + k,
            };
            let pixel = settings.source(0, h, y, i).zip(settings.source(1, w, x, j));
            (column_index, pixel.map(|(y, x)| ((n * c + k) * h + y) * w + x))
        });
    let (pixels, values) = (random(n * c * h * w, 1), random(n * c * r * s * rows * columns, 2));
    let (mut unfolded, mut folded) = (vec![0.0; values.len()], vec![0.0; pixels.len()]);
    for (column_index, pixel) in
        copies.filter_map(|(column_index, pixel)| Some((column_index, pixel?)))
    {
        unfolded[column_index] = pixels[pixel];
        folded[pixel] += values[column_index];
    }

    let (mut images, mut matrix) =
        (GuardedImages::new(&pixels, input, storage), Guarded::new(&values, storage.guard));
    im2col(images.view(), &window, &mut matrix).unwrap();
    assert_bitwise_equal(&matrix, &unfolded, "im2col");
    matrix.copy_from_slice(&values);
    col2im(&matrix, &window, images.view_mut()).unwrap();
    assert_bitwise_equal(&images.into_values(), &folded, "col2im");
}

proptest! {
    #![proptest_config(create_config(2000))]

    #[test]
    fn both_directions_are_exact(
        [n, c, h, w] in [0..3usize, 0..6usize, 1..9usize, 1..20usize],
        kernel in [1..5usize, 1..5usize],
        [stride, dilation] in prop::array::uniform2(prop_oneof![Just([1; 2]), [1..5usize, 1..5usize]]),
        padding in prop::option::of(prop::array::uniform4(0..6usize)),
        storage in ImageStorage::any(),
    ) {
        let last_tap_offset = [0, 1].map(|axis| (kernel[axis] - 1) * dilation[axis]);
        let padding = padding.unwrap_or([last_tap_offset[0] / 2, last_tap_offset[1] / 2, last_tap_offset[0].div_ceil(2), last_tap_offset[1].div_ceil(2)]);
        let min_len = |axis: usize| (last_tap_offset[axis] + 1).saturating_sub(padding[axis] + padding[axis + 2]);
        let settings = Convolution { stride, dilation, padding, ..Convolution::default() };
        check_both_directions([n, c, h.max(min_len(0)), w.max(min_len(1))], kernel, settings, storage);
    }
}

#[test]
fn large_images_are_exact_on_several_threads() {
    for layout in [Layout::Nhwc, Layout::Nchw] {
        let settings = Convolution { padding: [1; 4], ..Convolution::default() };
        let storage = ImageStorage { margins: [1, 2], ..ImageStorage::dense(layout) };
        run_in_pool(3, || check_both_directions([2, 11, 37, 41], [3, 3], settings, storage));
    }
}

/// PyTorch's results for `arange(12).view(1, 2, 2, 3)`, a kernel of 2, padding (0, 1) and stride (1, 2).
#[test]
fn the_order_matches_unfold_and_fold() -> im2col::Result<()> {
    let window = Window::new(2).padding([0, 1]).stride([1, 2]);
    let (pixels, mut columns) = (Vec::from_iter(0..12u8), [99; 16]);
    im2col(Images::nchw(&pixels, [1, 2, 2, 3])?, &window, &mut columns)?;
    assert_eq!(columns, [0, 1, 0, 2, 0, 4, 3, 5, 0, 7, 6, 8, 0, 10, 9, 11]);
    let mut sums = [f32::NAN; 12];
    col2im(&columns.map(f32::from), &window, ImagesMut::nchw(&mut sums, [1, 2, 2, 3])?)?;
    assert_eq!(sums.map(|sum| sum as u8), *pixels);
    Ok(())
}
