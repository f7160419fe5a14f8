//! A batch of images in either layout, addressed as a matrix of pixels × channels.
//!
//! A pixel index counts through the columns, then the rows, then the samples.

use bytemuck::Pod;
use gemm_pack::MatMut;
use im2col::{ImagesMut, Layout, RawImages, Shape};
use std::ops::Range;
use tilework_core::RawMat;
use tilework_core::memory::{Workspace, WorkspaceSize, pad_leading_dimension};
use tilework_core::parallel::{self, RangePartitioner};
use tilework_simd::Backend;

/// The pixels `first + i · step` for `i < len`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PixelRun {
    pub first: usize,
    pub step: usize,
    pub len: usize,
}

impl From<Range<usize>> for PixelRun {
    #[inline]
    fn from(pixels: Range<usize>) -> Self {
        Self { first: pixels.start, step: 1, len: pixels.len() }
    }
}

/// An address and strides, without a lifetime. NHWC is one strided matrix, and NCHW is one for
/// each sample.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PixelMatrix<T = f32> {
    first_matrix: RawMat<T>,
    /// The stride between the matrices, in elements, if each is one sample.
    sample_stride: Option<usize>,
}

impl<T> From<RawMat<T>> for PixelMatrix<T> {
    fn from(first_matrix: RawMat<T>) -> Self {
        Self { first_matrix, sample_stride: None }
    }
}

impl<T> From<RawImages<T>> for PixelMatrix<T> {
    fn from(RawImages { start, shape, strides, layout }: RawImages<T>) -> Self {
        let sample_pixels = shape.pixel_count();
        let (row_count, row_stride, sample_stride) = match layout {
            Layout::Nchw if sample_pixels > 1 => {
                (sample_pixels, strides.width, Some(strides.batch))
            }
            Layout::Nchw => (shape.batch * sample_pixels, strides.batch, None),
            Layout::Nhwc => (shape.batch * sample_pixels, strides.width, None),
        };
        let first_matrix = RawMat {
            start,
            row_count,
            column_count: shape.channels,
            row_stride: row_stride as isize,
            column_stride: strides.channels as isize,
        };
        Self { first_matrix, sample_stride }
    }
}

impl<T: Pod> PixelMatrix<T> {
    pub fn channel_count(&self) -> usize {
        self.first_matrix.column_count
    }

    /// The batch as one matrix, if its rows are contiguous and at ascending addresses. Kernels can
    /// then access it in place.
    #[inline]
    pub fn as_row_major(&self) -> Option<RawMat<T>> {
        let matrix = self.first_matrix;
        (self.sample_stride.is_none() && matrix.has_contiguous_rows() && matrix.row_stride >= 0)
            .then_some(matrix)
    }

    /// Splits `pixels` × `channels` into strided matrices. Each comes with the indices of its rows
    /// within `pixels`.
    #[inline]
    pub fn split_by_sample(
        self,
        pixels: PixelRun,
        channels: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, RawMat<T>)> {
        let (Self { first_matrix, sample_stride }, mut start) = (self, 0);
        std::iter::from_fn(move || {
            if start == pixels.len {
                return None;
            }
            let (mut row, mut row_count) = (pixels.first + start * pixels.step, pixels.len - start);
            let mut sample_offset = 0;
            if let Some(stride) = sample_stride {
                sample_offset = row / first_matrix.row_count * stride;
                row %= first_matrix.row_count;
                row_count = row_count.min((first_matrix.row_count - row).div_ceil(pixels.step));
            }
            let matrix = RawMat {
                start: first_matrix.at(row, channels.start).wrapping_add(sample_offset),
                row_count,
                column_count: channels.len(),
                row_stride: first_matrix.row_stride.wrapping_mul(pixels.step as isize),
                column_stride: first_matrix.column_stride,
            };
            start += row_count;
            Some((start - row_count..start, matrix))
        })
    }

    /// Copies `pixels` × `channels` to a row-major matrix in `workspace`.
    ///
    /// # Safety
    /// Those elements are within the batch, and readable.
    pub unsafe fn copy_to_scratch(
        self,
        backend: Backend,
        pixels: Range<usize>,
        channels: Range<usize>,
        workspace: &mut Workspace<'_>,
    ) -> RawMat<T> {
        let copy = take_scratch_matrix(workspace, pixels.len(), channels.len());
        for (rows, source) in self.split_by_sample(pixels.into(), channels) {
            // SAFETY: `source` is among the readable elements, and the target is a block of the
            // same shape in scratch, which overlaps no tensor.
            unsafe { copy.block(rows, 0..copy.column_count).copy_from(backend, source) };
        }
        copy
    }

    /// Has `write` fill a row-major matrix that becomes `pixels` × `channels`. That matrix is in
    /// `workspace` if `needs_scratch` is set or the batch is not [row-major](Self::as_row_major).
    ///
    /// # Safety
    /// Those elements are within the batch, writable, and accessed by no other thread.
    #[inline]
    pub unsafe fn write_block(
        self,
        backend: Backend,
        pixels: Range<usize>,
        channels: Range<usize>,
        needs_scratch: bool,
        mut workspace: Workspace<'_>,
        write: impl FnOnce(RawMat<T>, Workspace<'_>),
    ) {
        let in_place = self.as_row_major().filter(|_| !needs_scratch);
        let block = match in_place {
            Some(matrix) => matrix.block(pixels.clone(), channels.clone()),
            None => take_scratch_matrix(&mut workspace, pixels.len(), channels.len()),
        };
        write(block, workspace);
        if in_place.is_none() {
            for (rows, target) in self.split_by_sample(pixels.into(), channels) {
                // SAFETY: `target` is among the writable elements, and the source is a block of
                // the same shape in scratch, which overlaps no tensor.
                unsafe { target.copy_from(backend, block.block(rows, 0..block.column_count)) };
            }
        }
    }
}

/// As [`parallel::for_each_chunk_mut`] for the pixels of `images`, whose chunks need not be slices.
/// `task` gets a range of pixels, and their matrix of pixels × channels.
pub(crate) fn for_each_pixel_chunk_mut(
    images: ImagesMut<'_>,
    thread_count: usize,
    task: impl Fn(Range<usize>, MatMut<'_>) + Sync,
) {
    let Shape { batch, height, width, channels } = images.shape();
    if [batch, height, width, channels].contains(&0) {
        return;
    }
    let pixel_count = batch * height * width;
    let (matrix, task_count) = (PixelMatrix::from(images.raw()), thread_count.min(pixel_count));
    parallel::run_in(task_count, Workspace::default(), |index, _| {
        let pixels = RangePartitioner::new(0..pixel_count, 1).part(task_count, index);
        for (rows, chunk) in matrix.split_by_sample(pixels.clone().into(), 0..channels) {
            // SAFETY: the chunk is part of `images`, which this call owns, and the tasks' pixel
            // ranges are disjoint.
            let chunk = unsafe { MatMut::from_raw(chunk) };
            task(pixels.start + rows.start..pixels.start + rows.end, chunk);
        }
    });
}

/// What [`take_scratch_matrix`] consumes for 4-byte elements.
pub(crate) fn scratch_matrix_size(row_count: usize, column_count: usize) -> WorkspaceSize {
    WorkspaceSize::of::<f32>(row_count * pad_leading_dimension(column_count))
}

/// Takes a row-major matrix whose rows map to different cache sets.
pub(crate) fn take_scratch_matrix<T: Pod>(
    workspace: &mut Workspace<'_>,
    row_count: usize,
    column_count: usize,
) -> RawMat<T> {
    let row_stride = pad_leading_dimension(column_count);
    let elements = workspace.take::<T>(row_count * row_stride);
    RawMat::row_major(elements.as_mut_ptr(), row_count, column_count, row_stride)
}
