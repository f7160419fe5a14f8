//! A kernel's safe view of its step's memory.

use bytemuck::Pod;
use gemm_pack::{MatMut, MatRef};
use im2col::{BatchShape, Dims, Images, ImagesMut, Layout, RawImages};
use std::cell::Cell;
use std::marker::PhantomData;
use tilework_core::{CpuProfile, RawMat, Result, parallel};
use tilework_ops::Tensor;

/// The memory of one tensor. Lengths are in elements.
#[derive(Clone, Copy, Debug)]
pub(super) struct Region {
    pub start: *mut u8,
    pub element_size: usize,
    pub len: usize,
    /// The length and the stride of its rows, unless it is contiguous.
    pub rows: Option<super::Rows>,
}

impl Region {
    pub const EMPTY: Self =
        Self { start: std::ptr::null_mut(), element_size: 1, len: 0, rows: None };

    fn as_slice<T: Pod>(&self) -> *mut [T] {
        assert!(self.rows.is_none(), "a contiguous access is never given a strided view");
        std::ptr::slice_from_raw_parts_mut(self.cast_start(), self.len)
    }

    fn cast_start<T: Pod>(&self) -> *mut T {
        assert_eq!(size_of::<T>(), self.element_size);
        if self.len == 0 { std::ptr::dangling_mut() } else { self.start.cast() }
    }

    fn as_matrix<T: Pod>(&self, [row_count, row_len]: [usize; 2]) -> RawMat<T> {
        assert_eq!(row_count.checked_mul(row_len), Some(self.len));
        assert!(self.rows.is_none_or(|rows| rows.len == row_len));
        let row_stride = self.rows.map_or(row_len, |rows| rows.stride);
        RawMat::row_major(self.cast_start(), row_count, row_len, row_stride)
    }

    fn as_images<T: Pod>(&self, shape: Dims<usize>, layout: Layout) -> RawImages<T> {
        let matrix = self.as_matrix([shape.batch * shape.pixel_count(), shape.channels]);
        assert!(layout == Layout::Nhwc || self.rows.is_none());
        let parent_shape = Dims { channels: matrix.row_stride as usize, ..shape };
        RawImages { shape, ..RawImages::contiguous(matrix.start, parent_shape, layout) }
    }
}

/// The rows of an input that has gaps.
#[derive(Clone, Copy)]
pub(super) struct InputRows<'a>(RawMat, PhantomData<&'a [f32]>);

impl<'a> InputRows<'a> {
    pub fn row_len(self) -> usize {
        self.0.column_count
    }

    pub fn get(self, row: usize) -> &'a [f32] {
        assert!(row < self.0.row_count);
        // SAFETY: the row is contiguous, and is part of an input that is borrowed for `'a`.
        unsafe { std::slice::from_raw_parts(self.0.at(row, 0), self.row_len()) }
    }
}

/// The inputs and outputs of a step. A method panics if its shape or type does not match the tensor,
/// or if an output is taken twice.
pub(crate) struct Operands<'a> {
    inputs: &'a [Region],
    outputs: &'a [Region],
    /// A bit for each output that has been handed out.
    taken_outputs: Cell<u8>,
    marker: PhantomData<&'a mut [u8]>,
}

impl<'a> Operands<'a> {
    /// # Safety
    /// For `'a`:
    /// - Every region is initialised, and aligned to its element size.
    /// - Nothing writes to the inputs' elements.
    /// - Nothing else accesses an output's elements, which are writable.
    pub(super) unsafe fn new(inputs: &'a [Region], outputs: &'a [Region]) -> Self {
        debug_assert!(outputs.len() <= u8::BITS as usize);
        let is_aligned = |r: &Region| r.len == 0 || r.start.addr().is_multiple_of(r.element_size);
        debug_assert!(inputs.iter().chain(outputs).all(is_aligned));
        Self { inputs, outputs, taken_outputs: Cell::new(0), marker: PhantomData }
    }

    pub fn input<T: Pod>(&self, index: usize) -> &'a [T] {
        // SAFETY: the slice is exactly an input's elements, and any bits are a valid `T`.
        unsafe { &*self.inputs[index].as_slice() }
    }

    pub fn input_tensor<T: Pod>(&self, index: usize, shape: &[usize]) -> Result<Tensor<'a, T>> {
        Tensor::new(self.input(index), shape)
    }

    pub fn has_gaps(&self, index: usize) -> bool {
        self.inputs[index].rows.is_some()
    }

    pub(super) fn input_rows(&self, index: usize) -> InputRows<'a> {
        let region = &self.inputs[index];
        let row_len = region.rows.expect("the input has gaps").len;
        InputRows(region.as_matrix([region.len / row_len, row_len]), PhantomData)
    }

    pub fn input_matrix<T: Pod>(&self, index: usize, shape: [usize; 2]) -> MatRef<'a, T> {
        // SAFETY: the matrix is exactly an input's elements.
        unsafe { MatRef::from_raw(self.inputs[index].as_matrix(shape)) }
    }

    pub fn input_images<T: Pod, S: BatchShape>(
        &self,
        index: usize,
        shape: S,
        layout: Layout,
    ) -> Images<'a, T, S> {
        // SAFETY: the images are exactly an input's elements, with the strides of a channel range.
        unsafe { Images::from_raw(self.inputs[index].as_images(shape.to_dims(), layout)) }
    }

    pub fn output<T: Pod>(&self, index: usize) -> &'a mut [T] {
        // SAFETY: the slice is exactly an output's elements, which are handed out once.
        unsafe { &mut *self.take_output(index).as_slice() }
    }

    pub fn output_matrix<T: Pod>(&self, shape: [usize; 2]) -> MatMut<'a, T> {
        // SAFETY: the matrix is exactly output 0's elements, which are handed out once.
        unsafe { MatMut::from_raw(self.take_output(0).as_matrix(shape)) }
    }

    /// Output 0 in NHWC.
    pub fn output_images<T: Pod, S: BatchShape>(&self, shape: S) -> ImagesMut<'a, T, S> {
        // SAFETY: the images are exactly output 0's elements, which are handed out once.
        unsafe { ImagesMut::from_raw(self.take_output(0).as_images(shape.to_dims(), Layout::Nhwc)) }
    }

    /// Copies input 0 to output 0. Both have rows of `row_len` elements, which is not 0.
    pub fn copy_rows(&self, row_len: usize) {
        match self.inputs[0].element_size {
            1 => self.copy_rows_of::<u8>(row_len),
            4 => self.copy_rows_of::<u32>(row_len),
            _ => self.copy_rows_of::<u64>(row_len),
        }
    }

    fn copy_rows_of<T: Pod + Send + Sync>(&self, row_len: usize) {
        let len = self.inputs[0].len;
        let shape = [len / row_len, row_len];
        let (source, target) =
            (self.inputs[0].as_matrix::<T>(shape), self.take_output(0).as_matrix::<T>(shape));
        let profile = CpuProfile::current();
        let cycles = len as f64 * profile.copy_cycles_per_element;
        let thread_count = parallel::estimate_thread_count(profile, cycles);
        // Zero-sized elements give each task a range of the row indices.
        let mut rows = vec![(); shape[0]];
        parallel::for_each_chunk_mut(&mut rows, 1, thread_count, |first_row, rows| {
            for row in first_row..first_row + rows.len() {
                // SAFETY: both matrices have this row, which no other task copies, and an output
                // overlaps no input.
                unsafe { target.at(row, 0).copy_from_nonoverlapping(source.at(row, 0), row_len) };
            }
        });
    }

    fn take_output(&self, index: usize) -> &Region {
        let taken = self.taken_outputs.replace(self.taken_outputs.get() | 1 << index);
        assert_eq!(taken & 1 << index, 0, "output {index} is taken twice");
        &self.outputs[index]
    }
}
