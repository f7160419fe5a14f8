//! Columns of many small NCHW planes, whose rows are too short to amortise a loop each.

use super::nchw;
use crate::view::Shape;
use crate::window::Geometry;
use bytemuck::Pod;

/// The limit on the elements of a plane, and on those of its matrix rows.
const MAX_ELEMENTS: usize = 1024;
/// The number of planes that amortises building the table.
const MIN_PLANE_COUNT: usize = 8;
/// The widest outputs for which a table is faster than contiguous and than strided row copies.
const MAX_CONTIGUOUS_WIDTH: usize = 4;
const MAX_STRIDED_WIDTH: usize = 8;

/// For each element of a plane's matrix rows, 1 + its offset in the plane, or 0 for padding.
pub(super) struct IndexTable {
    entries: [u16; MAX_ELEMENTS],
    len: usize,
}

impl IndexTable {
    /// The table for NCHW images of `shape`, if it is faster than copying rows. It is the column
    /// matrix of a plane that holds 1, 2, 3 and so on.
    pub fn new(shape: Shape, geometry: &Geometry) -> Option<Self> {
        let Geometry { rows: height_axis, columns: width_axis } = geometry;
        let kernel_row_len = width_axis.kernel() * height_axis.output() * width_axis.output();
        let len = height_axis.kernel() * kernel_row_len;
        let max_width =
            if width_axis.stride() == 1 { MAX_CONTIGUOUS_WIDTH } else { MAX_STRIDED_WIDTH };
        if width_axis.output() > max_width
            || len > MAX_ELEMENTS
            || shape.batch * shape.channels < MIN_PLANE_COUNT
        {
            return None;
        }
        let plane: [u16; MAX_ELEMENTS] = std::array::from_fn(|offset| offset as u16 + 1);
        let plane = plane.get(..shape.height * shape.width)?;
        let mut entries = [0; MAX_ELEMENTS];
        for (row_tap, matrix_rows) in entries[..len].chunks_exact_mut(kernel_row_len).enumerate() {
            nchw::gather_kernel_row(plane, geometry, row_tap, matrix_rows);
        }
        Some(Self { entries, len })
    }

    /// The plane offset of each element of the matrix rows. Padding has `usize::MAX`.
    #[inline]
    fn offsets(&self) -> impl Iterator<Item = usize> {
        self.entries[..self.len].iter().map(|&entry| usize::from(entry).wrapping_sub(1))
    }

    /// Fills the `matrix_rows` of all taps of one `plane`.
    pub fn gather_plane<T: Pod>(&self, plane: &[T], matrix_rows: &mut [T]) {
        for (value, offset) in matrix_rows.iter_mut().zip(self.offsets()) {
            *value = plane.get(offset).copied().unwrap_or(T::zeroed());
        }
    }

    /// Sets `plane` to the sum of its `matrix_rows`.
    pub fn scatter_plane(&self, matrix_rows: &[f32], plane: &mut [f32]) {
        plane.fill(0.0);
        for (addend, offset) in matrix_rows.iter().zip(self.offsets()) {
            if let Some(sum) = plane.get_mut(offset) {
                *sum += addend;
            }
        }
    }
}
