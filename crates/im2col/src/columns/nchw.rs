//! Columns of NCHW images. Each tap has one row of the column matrix for each plane, which is a
//! shifted and subsampled copy of that plane.

use crate::view::{Images, RawImages};
use crate::window::Geometry;
use bytemuck::Pod;
use std::ops::Range;
use std::ptr;

/// The address of plane `sample · channels + channel`.
pub(super) fn plane_ptr<T>(images: RawImages<T>, plane_index: usize) -> *mut [T] {
    let channels = images.shape.channels;
    let start = images.at_pixel([plane_index / channels, 0, 0, plane_index % channels]);
    ptr::slice_from_raw_parts_mut(start, images.shape.pixel_count())
}

/// Plane `sample · channels + channel` of NCHW `images`.
pub(super) fn get_plane<'a, T>(images: Images<'a, T>, plane_index: usize) -> &'a [T] {
    let channels = images.shape().channels;
    images.get_plane(plane_index / channels, plane_index % channels).expect("an NCHW plane")
}

/// The outputs for which one tap is valid.
struct ValidOutputs {
    rows: Range<usize>,
    columns: Range<usize>,
    /// The offset in the plane that the tap reads for the first of these outputs.
    plane_offset: usize,
}

impl ValidOutputs {
    #[inline]
    fn new(geometry: &Geometry, [row_tap, column_tap]: [usize; 2]) -> Option<Self> {
        let rows = geometry.rows.valid_output_range(row_tap);
        let columns = geometry.columns.valid_output_range(column_tap);
        (!rows.is_empty() && !columns.is_empty()).then(|| {
            let row = geometry.rows.position(rows.start, row_tap) as usize;
            let column = geometry.columns.position(columns.start, column_tap) as usize;
            Self { rows, columns, plane_offset: row * geometry.columns.input() + column }
        })
    }

    /// For each output row, its range in the tap's matrix row, and its first offset in the plane.
    #[inline]
    fn lines(&self, geometry: &Geometry) -> impl Iterator<Item = (Range<usize>, usize)> {
        let (output_width, input_width) = (geometry.columns.output(), geometry.columns.input());
        let stride = geometry.rows.stride();
        self.rows.clone().enumerate().map(move |(index, row)| {
            let start = row * output_width;
            let outputs = start + self.columns.start..start + self.columns.end;
            (outputs, self.plane_offset + index * stride * input_width)
        })
    }
}

/// Fills the matrix rows of all taps in kernel row `row_tap` of one `plane`.
pub(super) fn gather_kernel_row<T: Pod>(
    plane: &[T],
    geometry: &Geometry,
    row_tap: usize,
    matrix_rows: &mut [T],
) {
    let Geometry { rows: height_axis, columns: width_axis } = geometry;
    let width = width_axis.output();
    for (tap, matrix_row) in matrix_rows.chunks_exact_mut(height_axis.output() * width).enumerate()
    {
        let Some(valid) = ValidOutputs::new(geometry, [row_tap, tap]) else {
            matrix_row.fill(T::zeroed());
            continue;
        };
        let start = valid.rows.start * width + valid.columns.start;
        let end = (valid.rows.end - 1) * width + valid.columns.end;
        let lines = valid.lines(geometry);
        match width_axis.stride() {
            // Input and output rows have the same stride, so one copy moves all of them.
            1 if height_axis.stride() == 1 && width == width_axis.input() => {
                matrix_row[start..end].copy_from_slice(&plane[valid.plane_offset..][..end - start]);
            }
            1 => lines.for_each(|(outputs, offset)| {
                matrix_row[outputs.clone()].copy_from_slice(&plane[offset..][..outputs.len()])
            }),
            2 => lines.for_each(|(outputs, offset)| {
                copy_strided(&mut matrix_row[outputs], &plane[offset..], 2)
            }),
            stride => lines.for_each(|(outputs, offset)| {
                copy_strided(&mut matrix_row[outputs], &plane[offset..], stride)
            }),
        }
        matrix_row[..start].fill(T::zeroed());
        matrix_row[end..].fill(T::zeroed());
        // Only a few padded elements separate two output rows, so zero them column by column.
        for column in valid.columns.len()..width {
            let padded = matrix_row[start..end].iter_mut().skip(column).step_by(width);
            padded.for_each(|value| *value = T::zeroed());
        }
    }
}

/// Sets `destination[i] = source[i · stride]`. It vectorises if `stride` is a constant.
#[inline(always)]
fn copy_strided<T: Copy>(destination: &mut [T], source: &[T], stride: usize) {
    let Some((last, rest)) = destination.split_last_mut() else { return };
    *last = source[rest.len() * stride];
    rest.iter_mut().zip(source.chunks_exact(stride)).for_each(|(value, chunk)| *value = chunk[0]);
}

/// Sets `plane` to the sum of its `matrix_rows`, one for each tap.
pub(super) fn scatter_plane(matrix_rows: &[f32], geometry: &Geometry, plane: &mut [f32]) {
    let Geometry { rows: height_axis, columns: width_axis } = geometry;
    plane.fill(0.0);
    let mut matrix_rows = matrix_rows.chunks_exact(height_axis.output() * width_axis.output());
    for row_tap in 0..height_axis.kernel() {
        for (tap, matrix_row) in (0..width_axis.kernel()).zip(&mut matrix_rows) {
            let Some(valid) = ValidOutputs::new(geometry, [row_tap, tap]) else { continue };
            for (outputs, offset) in valid.lines(geometry) {
                let (addends, sums) = (&matrix_row[outputs], plane[offset..].iter_mut());
                match width_axis.stride() {
                    1 => sums.zip(addends).for_each(|(sum, addend)| *sum += addend),
                    stride => {
                        sums.step_by(stride).zip(addends).for_each(|(sum, addend)| *sum += addend)
                    }
                }
            }
        }
    }
}
