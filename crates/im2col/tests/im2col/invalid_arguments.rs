//! An invalid argument returns an error that names it, never panics, and leaves the output unmodified.

use im2col::{Axis, Error, Images, ImagesBuf, ImagesMut, Layout, Padding, PaddingMode, Window};
use im2col::{Volumes, col2im, im2col};
use proptest::prelude::*;
use std::assert_matches;
use test_support::images::nchw_shape;
use test_support::{Guard, Guarded, assert_error_names_argument};
use test_support::{boundary_size, boundary_stride, fuzz_arguments};

fn any_window() -> impl Strategy<Value = Window> {
    // Values just within the window's limits pass validation and stress the arithmetic.
    let size =
        || prop_oneof![6 => Just(1), 3 => boundary_size(), 1 => Just(1 << (usize::BITS / 2 - 2))];
    let named = prop::sample::select(&[Padding::Same, Padding::SameLower, Padding::Valid][..]);
    let padding = prop_oneof![named, [size(), size(), size(), size()].prop_map(Padding::from)];
    ([size(), size()], [size(), size()], [size(), size()], padding, any::<bool>()).prop_map(
        |(kernel, stride, dilation, padding, ceil_mode)| {
            let window = Window::new(kernel).stride(stride).dilation(dilation);
            window.padding(padding).ceil_mode(ceil_mode)
        },
    )
}

/// Calls every method of `axis`, and checks that its runs are consecutive.
fn call_axis_methods(axis: Axis, [a, b, c]: [usize; 3]) {
    let _ = (axis.position(a, b), axis.footprint());
    assert!(axis.taps(c).end <= axis.kernel());
    axis.runs().take(9).fold(0, |start, run| {
        assert!(run.outputs.start == start && !run.outputs.is_empty());
        run.outputs.end
    });
    for mode in
        [PaddingMode::Zeros, PaddingMode::Reflect, PaddingMode::Replicate, PaddingMode::Circular]
    {
        let _ = mode.check(&axis);
        assert!(mode.source(a.cast_signed(), b).is_none_or(|index| index < b));
    }
    // Finding a phase's first tap takes time proportional to the kernel size.
    if axis.kernel() < 100 {
        axis.phases().take(3).for_each(|phase| _ = phase.axis.runs().take(9).count());
    }
}

#[test]
fn arbitrary_geometry_never_panics() {
    let output_padding = prop_oneof![Just([0; 2]), [boundary_size(), boundary_size()]];
    let arguments = (
        any_window(),
        [boundary_size(), boundary_size()],
        prop::option::of(output_padding),
        prop::array::uniform3(boundary_size()),
        [boundary_stride(), boundary_stride()],
    );
    fuzz_arguments(
        10_000,
        0.15,
        arguments,
        |(window, size, output_padding, [a, b, c], [start, end])| {
            let geometry = output_padding
                .map_or(window.over(size), |extra| window.transposed_over(size, extra));
            let Ok(geometry) = geometry else { return false };
            let _ = geometry.output_shape(a, b);
            for axis in geometry.axes().into_iter().flat_map(|axis| [axis, axis.select(a, b, c)]) {
                call_axis_methods(axis, [a, b, c]);
                call_axis_methods(axis.rebase(start..end), [a, b, c]);
            }
            true
        },
    );
}

#[test]
fn arbitrary_images_never_panic() {
    let arguments = (
        prop::array::uniform4(boundary_size()),
        prop::sample::select(&[Layout::Nhwc, Layout::Nchw][..]),
        prop::array::uniform2(prop::option::weighted(0.2, [boundary_size(), boundary_size()])),
        any_window(),
        prop::array::uniform2(prop::option::weighted(0.1, 0..40usize)),
    );
    fuzz_arguments(
        10_000,
        0.04,
        arguments,
        |(dimensions, layout, [channels, samples], window, lens)| {
            let shape = nchw_shape(dimensions);
            let _ =
                ImagesBuf::<f32>::zeros(shape, layout).map(|x| x.view().get(dimensions).copied());
            let len = dimensions.into_iter().fold(1, usize::wrapping_mul).min(300);
            let mut pixels = Guarded::new(&vec![7.0; lens[0].unwrap_or(len)], Guard::After);
            let mut run_both_directions = || {
                let mut images = ImagesMut::new(&mut pixels, shape, layout)?;
                if let Some([start, end]) = channels {
                    images = images.channels(start..end)?.split_channels(start / 2)?.1;
                }
                if let Some([start, end]) = samples {
                    images = images.samples(start..end)?;
                }
                let len = window.columns_shape(images.shape()).and_then(|shape| shape.elements());
                let mut columns = vec![1.0; lens[1].or(len.ok()).unwrap_or(0).min(5000)];
                let result = im2col(images.view(), &window, &mut columns);
                assert!(result.is_ok() || columns.iter().all(|&x| x == 1.0));
                col2im(&columns, &window, images).map(|()| columns.len())
            };
            let result = run_both_directions();
            assert!(result.is_ok() || pixels.iter().all(|&x| x == 7.0));
            result.is_ok_and(|columns_len| columns_len > 0)
        },
    );
}

#[test]
fn errors_name_the_argument() -> im2col::Result<()> {
    let (image, window) = (Images::nhwc(&[0.0; 8], [1, 2, 4, 1])?, Window::new(2));
    assert_error_names_argument(Images::nhwc(&[0.0; 8], [1, 2, 4, 2]), "images");
    assert_error_names_argument(Volumes::ndhwc(&[0.0; 8], [1, 2, 2, 4, 1]), "images");
    assert_error_names_argument(image.channels(0..2), "channels");
    assert_error_names_argument(image.samples(1..2), "samples");
    assert_error_names_argument(image.copy_into(&mut [0.0; 7]), "output");
    assert_error_names_argument(Window::new(0).over([4, 4]), "kernel");
    assert_error_names_argument(window.stride(0).over([4, 4]), "stride");
    assert_error_names_argument(window.dilation([1, 0]).over([4, 4]), "dilation");
    assert_error_names_argument(Window::new(3).stride(2).over([2, 4]), "height");
    assert_error_names_argument(window.padding(2).transposed_over([2, 2], [0, 0]), "padding");
    assert_error_names_argument(window.transposed_over([2, 2], [0, 1]), "output_padding");
    assert_error_names_argument(im2col(image, &window, &mut [0.0; 11]), "columns");
    Ok(())
}

#[test]
#[cfg_attr(target_pointer_width = "32", ignore = "needs 64-bit sizes")]
fn shapes_that_overflow_or_cannot_be_allocated_are_errors() {
    assert_matches!(Images::<f32>::nhwc(&[], [1 << 16; 4]), Err(Error::Overflow { .. }));
    let petabytes = ImagesBuf::<f32>::zeros(nchw_shape([1 << 13; 4]), Layout::Nhwc);
    assert_matches!(petabytes, Err(Error::OutOfMemory { .. }));
}
