//! A batch of packed B matrices.

use super::panels::pack_panels;
use crate::kernel::{FloatKernel, Panels, RhsFormat};
use crate::matrix::MatRef;
use bytemuck::Pod;
use std::ops::Range;
use tilework_core::memory::Buffer;
use tilework_core::{Error, RawMat, Result, check};
use tilework_simd::Backend;

/// Matrices of one shape in one buffer: matrix by matrix, panel by panel, row by row.
#[derive(Clone, Debug)]
pub struct PackedMatrices {
    data: Buffer,
    backend: Backend,
    format: RhsFormat,
    matrix_count: usize,
    row_count: usize,
    column_count: usize,
    panel_width: usize,
    /// The stored elements of one matrix, padding included.
    matrix_len: usize,
}

impl PackedMatrices {
    /// Allocates `matrix_count` matrices of zeros.
    pub fn zeroed(
        backend: Backend,
        format: RhsFormat,
        matrix_count: usize,
        row_count: usize,
        column_count: usize,
    ) -> Result<Self> {
        if format == RhsFormat::Rows || (format.is_half_precision() && !cfg!(feature = "half")) {
            return Err(Error::unsupported("format", format_args!("{format:?} cannot be packed")));
        }
        let panel_width = format.panel_width(backend, column_count);
        let panel_count = column_count.div_ceil(panel_width);
        let matrix_len = check::size("weights", &[panel_count, row_count, panel_width])?;
        let len = check::size("weights", &[matrix_count, matrix_len])?;
        let data = Buffer::zeroed("weights", len * format.element_bytes() / size_of::<f32>())?;
        Ok(Self {
            data,
            backend,
            format,
            matrix_count,
            row_count,
            column_count,
            panel_width,
            matrix_len,
        })
    }

    /// Packs `source` into matrix `index`, from `first_column` on, which is the first of a panel.
    /// A half-precision format rounds to the nearest.
    pub fn pack(&mut self, index: usize, first_column: usize, source: MatRef<'_>) -> Result<()> {
        let (backend, panel_width, source) = (self.backend, self.panel_width, source.raw());
        let RawMat { row_count, column_count, .. } = source;
        if index >= self.matrix_count
            || row_count != self.row_count
            || column_count > self.column_count.saturating_sub(first_column)
            || !first_column.is_multiple_of(panel_width)
        {
            let expected = format_args!("whole panels of a {:?} matrix", self.shape());
            let actual = format_args!("{:?} at column {first_column}", source.shape());
            return Err(Error::shape("b", expected, actual));
        }
        if row_count == 0 || column_count == 0 {
            return Ok(());
        }
        let start = index * self.matrix_len + first_column * row_count;
        #[cfg(feature = "half")]
        if self.format.is_half_precision() {
            let mut widened = Buffer::zeroed("weights", row_count * panel_width)?;
            let panels = bytemuck::cast_slice_mut::<f32, u16>(&mut self.data)[start..]
                .chunks_exact_mut(widened.len());
            for (first, panel) in (0..column_count).step_by(panel_width).zip(panels) {
                let block =
                    source.block(0..row_count, first..column_count.min(first + panel_width));
                // SAFETY: `block` is part of a borrowed view.
                unsafe { pack_panels(backend, block, &mut widened, panel_width) };
                super::panels::narrow_panel(backend, self.format, &widened, panel);
            }
            return Ok(());
        }
        let target = &mut self.data[start..];
        if self.format == RhsFormat::Columns {
            let columns =
                RawMat::row_major(target.as_mut_ptr(), column_count, row_count, row_count);
            // SAFETY: `source` is a borrowed view, and its columns were checked to be in the matrix.
            unsafe { columns.copy_from(backend, source.t()) };
        } else {
            // SAFETY: `source` is a borrowed view, and `target` is borrowed exclusively.
            unsafe { pack_panels(backend, source, target, panel_width) };
        }
        Ok(())
    }

    /// Sets each stored element of the only matrix to `columns[column · rows + row]`, converted.
    ///
    /// # Panics
    /// If `T` is not the size of a stored element, or `columns` is too short.
    pub fn pack_columns<C: Copy, T: Pod>(&mut self, columns: &[C], convert: impl Fn(C) -> T) {
        assert!(size_of::<T>() == self.format.element_bytes() && self.matrix_count == 1);
        let (row_count, width) = (self.row_count, self.panel_width);
        let elements = bytemuck::cast_slice_mut::<f32, T>(&mut self.data);
        for column in 0..self.column_count {
            let panel = &mut elements[column / width * width * row_count..][..width * row_count];
            for (row, &value) in panel.chunks_exact_mut(width).zip(&columns[column * row_count..]) {
                row[column % width] = convert(value);
            }
        }
    }

    /// Copies `rows` and `columns` of matrix `index` into `target`, which has their shape. Half
    /// precision is widened exactly.
    ///
    /// # Safety
    /// `target` is writable, and does not overlap these matrices.
    ///
    /// # Panics
    /// If the block is outside the matrices.
    pub unsafe fn unpack(
        &self,
        index: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        target: RawMat,
    ) {
        assert!(
            index < self.matrix_count
                && rows.end <= self.row_count
                && columns.end <= self.column_count
        );
        assert_eq!(target.shape(), [rows.len(), columns.len()]);
        let (width, mut first) = (self.panel_width, columns.start);
        while first < columns.end {
            let panel_start = first / width * width;
            let end = columns.end.min(panel_start + width);
            let panel_offset = index * self.matrix_len + panel_start * self.row_count;
            let elements = panel_offset + rows.start * width..panel_offset + rows.end * width;
            let mut target_row = 0;
            self.for_each_widened_chunk(elements, |chunk| {
                let row_count = chunk.len() / width;
                let source = RawMat::row_major(chunk.as_ptr().cast_mut(), row_count, width, width);
                let source = source.block(0..row_count, first - panel_start..end - panel_start);
                let target = target.block(
                    target_row..target_row + row_count,
                    first - columns.start..end - columns.start,
                );
                // SAFETY: `source` is inside the chunk, and `target` is a block of the same shape.
                unsafe { target.copy_from(self.backend, source) };
                target_row += row_count;
            });
            first = end;
        }
    }

    /// Calls `visit` with consecutive chunks of the stored `elements` as f32. The range and each chunk
    /// are whole panel rows.
    pub fn for_each_widened_chunk(&self, elements: Range<usize>, mut visit: impl FnMut(&[f32])) {
        #[cfg(feature = "half")]
        if self.format.is_half_precision() {
            let mut widened = [0.0; 1024];
            let chunk_len = widened.len() / self.panel_width * self.panel_width;
            for chunk in bytemuck::cast_slice::<f32, u16>(&self.data)[elements].chunks(chunk_len) {
                super::panels::widen_panel(
                    self.backend,
                    self.format,
                    chunk,
                    &mut widened[..chunk.len()],
                );
                visit(&widened[..chunk.len()]);
            }
            return;
        }
        visit(&self.data[elements])
    }

    /// Matrix `index`, as the kernel reads it.
    #[inline]
    pub fn panels(&self, index: usize) -> Panels<f32> {
        let start = self.data.as_ptr().wrapping_byte_add(index.wrapping_mul(self.matrix_bytes()));
        let row_stride = self.panel_width as isize;
        let panel_stride = row_stride.wrapping_mul(self.row_count as isize);
        self.format.describe_panels(self.backend, start, row_stride, panel_stride)
    }

    /// The kernel that reads these matrices.
    #[inline]
    pub fn kernel(&self) -> FloatKernel {
        FloatKernel::new(self.backend, self.format)
    }

    /// The backend that they are packed for.
    #[inline]
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// The format.
    #[inline]
    pub fn format(&self) -> RhsFormat {
        self.format
    }

    /// `[rows, columns]` of each matrix.
    #[inline]
    pub fn shape(&self) -> [usize; 2] {
        [self.row_count, self.column_count]
    }

    /// The number of elements in a row of a panel.
    #[inline]
    pub fn panel_width(&self) -> usize {
        self.panel_width
    }

    /// The whole buffer. In an f32 format, these are the elements.
    #[inline]
    pub fn as_slice(&self) -> &[f32] {
        &self.data
    }

    /// The whole buffer, to pack in place.
    #[inline]
    pub fn as_mut_slice(&mut self) -> &mut [f32] {
        &mut self.data
    }

    /// The stride between matrices, in bytes.
    #[inline]
    pub fn matrix_bytes(&self) -> usize {
        self.matrix_len * self.format.element_bytes()
    }

    /// The size of the buffer.
    #[inline]
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.data)
    }
}
