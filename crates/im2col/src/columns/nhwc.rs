//! Columns of NHWC images, in which a kernel row of a window is usually contiguous.

use crate::axis::Axis;
use crate::view::{Images, RawImages};
use crate::window::Geometry;
use bytemuck::Pod;
use std::ops::Range;
use std::slice;

/// Calls `visit` for each contiguous span of the input that the valid `taps` of `output` read,
/// with its first input column and its element range within the window's kernel row.
#[inline(always)]
fn for_each_span<T>(
    images: &RawImages<T>,
    width_axis: &Axis,
    output: usize,
    taps: Range<usize>,
    mut visit: impl FnMut(usize, Range<usize>),
) {
    let channels = images.shape.channels;
    let column = |tap| width_axis.position(output, tap) as usize;
    if width_axis.dilation() == 1 && images.strides.width == channels && !taps.is_empty() {
        visit(column(taps.start), taps.start * channels..taps.end * channels);
    } else {
        taps.for_each(|tap| visit(column(tap), tap * channels..(tap + 1) * channels));
    }
}

/// Fills the `windows` of output row `row_index = sample · output height + row`.
///
/// # Safety
/// - `images` are NHWC, and `geometry` is that of their size.
/// - `row_index` is less than `batch · output height`.
pub(super) unsafe fn gather_output_row<T: Pod>(
    images: Images<'_, T>,
    geometry: &Geometry,
    row_index: usize,
    windows: &mut [T],
) {
    let (Geometry { rows: height_axis, columns: width_axis }, images) = (geometry, images.raw());
    let (sample, output_row) = (row_index / height_axis.output(), row_index % height_axis.output());
    debug_assert!(sample < images.shape.batch && width_axis.input() == images.shape.width);
    let row_taps = height_axis.taps(output_row);
    let kernel_row_len = width_axis.kernel() * images.shape.channels;
    let windows = windows.chunks_exact_mut(height_axis.kernel() * kernel_row_len);
    for (output, window) in windows.enumerate() {
        let taps = width_axis.taps(output);
        if taps.len() < width_axis.kernel() || row_taps.len() < height_axis.kernel() {
            window.fill(T::zeroed());
        }
        for row_tap in row_taps.clone() {
            let row = height_axis.position(output_row, row_tap) as usize;
            let kernel_row = &mut window[row_tap * kernel_row_len..];
            for_each_span(&images, width_axis, output, taps.clone(), |column, elements| {
                let start = images.at_pixel([sample, row, column, 0]);
                // SAFETY: valid taps are inside the image, and a span has only the view's channels.
                let span = unsafe { slice::from_raw_parts(start, elements.len()) };
                kernel_row[elements].copy_from_slice(span);
            });
        }
    }
}

/// Sets image row `row_index = sample · height + row` to the sum of its copies in `columns`.
///
/// # Safety
/// - `images` are NHWC, and `geometry` is that of their size.
/// - `row_index` is less than `batch · height`.
/// - That row is writable by this thread alone.
pub(super) unsafe fn scatter_image_row(
    columns: &[f32],
    geometry: &Geometry,
    row_index: usize,
    images: RawImages,
) {
    let (Geometry { rows: height_axis, columns: width_axis }, shape) = (geometry, images.shape);
    let (sample, row) = (row_index / shape.height, row_index % shape.height);
    debug_assert!(sample < shape.batch && width_axis.input() == shape.width);
    let span_at = |column, len| {
        // SAFETY: each caller below requests elements of this row, and drops the slice before the
        // next request.
        unsafe { slice::from_raw_parts_mut(images.at_pixel([sample, row, column, 0]), len) }
    };
    if images.strides.width == shape.channels {
        span_at(0, shape.width * shape.channels).fill(0.0);
    } else {
        (0..shape.width).for_each(|column| span_at(column, shape.channels).fill(0.0));
    }
    let kernel_row_len = width_axis.kernel() * shape.channels;
    let window_len = height_axis.kernel() * kernel_row_len;
    for row_tap in 0..height_axis.kernel() {
        let Some(output_row) = height_axis.find_output(row, row_tap) else { continue };
        let first_window = (sample * height_axis.output() + output_row) * width_axis.output();
        let kernel_rows = &columns[first_window * window_len + row_tap * kernel_row_len..];
        if shape.channels == 1 && width_axis.stride() < width_axis.kernel() {
            // Short overlapping spans would stall on store forwarding, so add tap by tap.
            let sum_stride = width_axis.stride() * images.strides.width;
            for tap in 0..width_axis.kernel() {
                let outputs = width_axis.valid_output_range(tap);
                let column = width_axis.position(outputs.start, tap) as usize;
                let mut sum = images.at_pixel([sample, row, column, 0]);
                for output in outputs {
                    // SAFETY: the tap is valid for `output`, so `sum` is a pixel of this row.
                    unsafe { *sum += kernel_rows[output * window_len + tap] };
                    sum = sum.wrapping_add(sum_stride);
                }
            }
            continue;
        }
        // In reverse output order, each pixel receives its addends in ascending tap order.
        for output in (0..width_axis.output()).rev() {
            let (kernel_row, taps) = (&kernel_rows[output * window_len..], width_axis.taps(output));
            for_each_span(&images, width_axis, output, taps, |column, elements| {
                let sums = span_at(column, elements.len()).iter_mut();
                sums.zip(&kernel_row[elements]).for_each(|(sum, addend)| *sum += addend);
            });
        }
    }
}
