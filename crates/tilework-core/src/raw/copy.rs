//! Copying and transposing matrices.

use super::matrix::RawMat;
use crate::memory::CACHE_LINE_BYTES;
use bytemuck::Pod;
use tilework_simd::{Backend, Simd, prefetch, with_simd};

impl<T: Pod> RawMat<T> {
    /// Copies the elements of `source`, which have four bytes each.
    ///
    /// # Safety
    /// - The matrices have the same shape, and do not overlap.
    /// - `source` is readable, and `self` is writable.
    #[inline]
    pub unsafe fn copy_from(self, backend: Backend, source: Self) {
        // SAFETY: the casts keep the addresses, and the copy moves bits without interpreting them.
        unsafe { copy_matrix(backend, self.cast(), source.cast()) }
    }

    /// As [`copy_from`](Self::copy_from), one element at a time. It is faster on tiny matrices.
    ///
    /// # Safety
    /// As for [`copy_from`](Self::copy_from).
    #[inline(always)]
    pub unsafe fn copy_elements_from(self, source: Self) {
        debug_assert_eq!(self.shape(), source.shape());
        for row in 0..self.row_count {
            for column in 0..self.column_count {
                // SAFETY: the index is inside the shape of both matrices.
                unsafe { *self.at(row, column) = *source.at(row, column) };
            }
        }
    }
}

/// # Safety
/// As for [`RawMat::copy_from`].
unsafe fn copy_matrix(backend: Backend, target: RawMat, source: RawMat) {
    debug_assert_eq!(target.shape(), source.shape());
    let is_row_major = target.column_count > 1 && target.column_stride == 1;
    let (target, source) = if is_row_major { (target, source) } else { (target.t(), source.t()) };
    // SAFETY: transposing both keeps the same elements, and each arm has its function's strides.
    unsafe {
        match (target.column_stride, source.row_stride, source.column_stride) {
            (1, _, 1) => with_simd!(backend, |simd| copy_rows(simd, target, source)),
            (1, 1, _) => {
                // The vectorised transposition needs rows of at least one whole vector.
                let backend = backend.narrowed(target.column_count / 2 + 1);
                with_simd!(backend, |simd| transpose_matrix(simd, target, source))
            }
            _ => target.copy_elements_from(source),
        }
    }
}

/// # Safety
/// As for [`RawMat::copy_from`], and both column strides are 1.
#[inline(always)]
unsafe fn copy_rows<S: Simd>(simd: S, target: RawMat, source: RawMat) {
    /// The number of rows by which a prefetch precedes its load.
    const PREFETCH_DISTANCE_ROWS: usize = 16;
    const LINE_ELEMENTS: usize = CACHE_LINE_BYTES / size_of::<f32>();
    // Hardware prefetchers do not follow rows of a few cache lines that are far apart.
    let is_sparse = (LINE_ELEMENTS..=8 * LINE_ELEMENTS).contains(&source.column_count)
        && source.row_stride.unsigned_abs() >= 2 * source.column_count;
    for row in 0..target.row_count {
        let (target_row, source_row) = (target.at(row, 0), source.at(row, 0));
        for column in (0..if is_sparse { source.column_count } else { 0 }).step_by(LINE_ELEMENTS) {
            prefetch(source.at(row + PREFETCH_DISTANCE_ROWS, column));
        }
        for column in (0..target.column_count).step_by(S::LANES) {
            let remaining = target.column_count - column;
            // SAFETY: both rows have `remaining` contiguous elements from `column` on.
            unsafe {
                let vector = simd.load_up_to(source_row.add(column), remaining);
                simd.store_up_to(target_row.add(column), remaining, vector);
            }
        }
    }
}

/// Copies a column-major matrix to a row-major one, in tiles of 4 rows by one vector.
///
/// # Safety
/// As for [`RawMat::copy_from`], and `target.column_stride` and `source.row_stride` are 1.
#[inline(always)]
unsafe fn transpose_matrix<S: Simd>(simd: S, target: RawMat, source: RawMat) {
    /// The block length on the side with the larger stride. The cache lines that a block touches on
    /// the other side stay in L1 until they have been used completely.
    const BLOCK_ELEMENTS: usize = 96;
    let RawMat { row_count, column_count, .. } = target;
    if row_count < 4 || column_count < S::LANES {
        let is_tall = row_count > column_count;
        let (target, source) = if is_tall { (target.t(), source.t()) } else { (target, source) };
        // SAFETY: transposing both keeps the same elements.
        return unsafe { target.copy_elements_from(source) };
    }
    let (target, source) =
        (RawMat { column_stride: 1, ..target }, RawMat { row_stride: 1, ..source });
    // Lines that are far apart may map to one cache set, so few of them are in use at a time.
    // SAFETY: the matrices have at least 4 rows and `S::LANES` columns.
    unsafe {
        if target.row_stride.abs() >= source.column_stride.abs() {
            for first in (0..column_count).step_by(BLOCK_ELEMENTS) {
                let end = column_count.min(first + BLOCK_ELEMENTS);
                for row in (0..row_count).step_by(4) {
                    for column in (first..end).step_by(S::LANES) {
                        transpose_tile(simd, target, source, row, column);
                    }
                }
            }
        } else {
            for first in (0..row_count).step_by(BLOCK_ELEMENTS) {
                let end = row_count.min(first + BLOCK_ELEMENTS);
                for column in (0..column_count).step_by(S::LANES) {
                    for row in (first..end).step_by(4) {
                        transpose_tile(simd, target, source, row, column);
                    }
                }
            }
        }
    }
}

/// Copies the tile at `row` and `column`. An edge tile is moved back inside the matrix, and so
/// copies some elements a second time.
///
/// # Safety
/// As for [`transpose_matrix`], and the matrices have at least 4 rows and `S::LANES` columns.
#[inline(always)]
unsafe fn transpose_tile<S: Simd>(
    simd: S,
    target: RawMat,
    source: RawMat,
    row: usize,
    column: usize,
) {
    let (row, column) = (row.min(target.row_count - 4), column.min(target.column_count - S::LANES));
    let (target_tile, source_tile) = (target.at(row, column), source.at(row, column));
    let mut quads = [simd.zero(); 4];
    // SAFETY: the 4 rows and `S::LANES` columns from the clamped corner are inside both matrices.
    unsafe {
        for (i, quad) in quads.iter_mut().enumerate() {
            let first = source_tile.offset(i as isize * source.column_stride);
            *quad = simd.load_quads(first, 4 * source.column_stride);
        }
        for (i, &vector) in simd.transpose_quads(quads).iter().enumerate() {
            simd.store(target_tile.offset(i as isize * target.row_stride), vector);
        }
    }
}
