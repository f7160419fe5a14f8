//! Permuting the axes of a tensor.

use super::interleave::transpose_matrix;
use crate::axes::{StridedAxes, StridedAxis};
use crate::copy::gather_runs;
use crate::operator::{Operator, define_forward_methods, define_setters};
use crate::shape::{TensorShape, check_rank};
use crate::tasks::{LINE_ELEMENTS, fork_on_ranges, select_thread_count, split_into_blocks};
use crate::tensor::RawTensor;
use crate::writer::{BlockWriter, should_stream};
use im2col::Layout;
use tilework_core::parallel::RangePartitioner;
use tilework_core::{CpuProfile, Error, RawMat, Result};
use tilework_simd::{Backend, Isa};

/// A permutation of the axes, as `torch.permute` followed by `contiguous`.
#[derive(Clone, Debug)]
pub struct Transpose {
    backend: Backend,
    permutation: Vec<usize>,
}

/// The settings of a [`Transpose`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TransposeBuilder {
    permutation: Vec<usize>,
    isa: Isa,
}

impl Transpose {
    /// Starts a transposition whose output axis `i` is the input's axis `permutation[i]`.
    pub fn builder(permutation: &[usize]) -> TransposeBuilder {
        TransposeBuilder { permutation: permutation.to_vec(), isa: Isa::best() }
    }

    /// Starts a transposition of rank 4 that converts images to `layout` from the other one.
    pub fn to_layout(layout: Layout) -> TransposeBuilder {
        Self::builder(match layout {
            Layout::Nchw => &[0, 3, 1, 2],
            Layout::Nhwc => &[0, 2, 3, 1],
        })
    }
}

impl TransposeBuilder {
    define_setters!();

    /// Validates the settings.
    pub fn build(self) -> Result<Transpose> {
        let Self { permutation, isa } = self;
        let rank = check_rank("permutation", permutation.len())?;
        if !(0..rank).all(|axis| permutation.contains(&axis)) {
            let expected = format_args!("each axis below {rank} once");
            return Err(Error::invalid("permutation", expected, format_args!("{permutation:?}")));
        }
        Ok(Transpose { backend: Backend::new(isa)?, permutation })
    }
}

impl Operator for Transpose {
    type Element = f32;

    fn infer_shape(&self, input: &TensorShape) -> Result<TensorShape> {
        input.check_input_rank(self.permutation.len())?;
        TensorShape::from_fn(input.len(), |axis| Ok(input[self.permutation[axis]]))
    }

    unsafe fn run(&self, input: RawTensor<'_>, output: RawTensor<'_>) -> Result<()> {
        // SAFETY: `build` validated the permutation, and `infer_shape` its length.
        unsafe { permute_axes(self.backend, input, &self.permutation, output) };
        Ok(())
    }
}

define_forward_methods!(Transpose => f32);

/// Writes the elements of `input` to `output` in the order of the axes `permutation`.
///
/// # Safety
/// - `permutation` lists each axis of `input` once, and both tensors have as many elements.
/// - They are not empty and do not overlap. `input` is readable, and `output` is writable.
pub(super) unsafe fn permute_axes(
    backend: Backend,
    input: RawTensor<'_>,
    permutation: &[usize],
    output: RawTensor<'_>,
) {
    let axes: StridedAxes =
        permutation.iter().map(|&axis| StridedAxis::of(input.shape, axis)).collect();
    let (profile, len) = (CpuProfile::current(), input.shape.element_count());
    if axes.innermost().stride != 1 {
        let thread_count =
            select_thread_count(len as f64 * profile.transpose_cycles_per_element, 2 * len);
        // SAFETY: `axes` permutes the input's, and the other preconditions are the same.
        return unsafe { transpose_matrices(backend, input, &axes, output, thread_count) };
    }
    /// The cost of finding the next run.
    const CYCLES_PER_RUN: f64 = 6.0;
    let cycles = len as f64
        * (profile.copy_cycles_per_element + CYCLES_PER_RUN / axes.innermost().len as f64);
    let elements = RangePartitioner::new(0..len, LINE_ELEMENTS);
    fork_on_ranges(elements, select_thread_count(cycles, 2 * len), |range| {
        BlockWriter::scope(backend, should_stream(input, output), |writer| {
            for block in split_into_blocks(range, writer.limit_block_len(len)) {
                // SAFETY: the blocks are disjoint, and `axes` maps each of their indices to the input.
                unsafe {
                    writer.write(output.start.at(block.start), block.len(), |target| {
                        gather_runs(backend, input.start.at(0), &axes, block, target)
                    })
                }
            }
        })
    })
}

/// Copies a matrix for each index of the other axes. Its rows are the axis that is contiguous in the
/// input, and its columns the one that is contiguous in the output.
///
/// # Safety
/// As for [`permute_axes`]. `axes` are the output's with the input's strides, and the last is not
/// contiguous in the input.
unsafe fn transpose_matrices(
    backend: Backend,
    input: RawTensor<'_>,
    axes: &StridedAxes,
    output: RawTensor<'_>,
    thread_count: usize,
) {
    let (columns, axes) = (axes.innermost(), axes.as_slice());
    let row_axis = axes.iter().take_while(|axis| axis.stride != 1).count();
    let in_output = |axis: usize| StridedAxis {
        len: axes[axis].len,
        stride: axes[axis + 1..].iter().map(|axis| axis.len).product(),
    };
    let other_axes = (0..axes.len() - 1).filter(|&axis| axis != row_axis);
    let source_axes: StridedAxes = other_axes.clone().map(|axis| axes[axis]).collect();
    let target_axes: StridedAxes = other_axes.map(in_output).collect();
    let rows = in_output(row_axis);
    // Threads divide the longer side, in whole cache lines.
    let splits_rows = rows.len >= columns.len;
    let split_len = rows.len.max(columns.len);
    let lines_per_matrix = split_len.div_ceil(LINE_ELEMENTS);
    let lines = RangePartitioner::new(0..source_axes.index_count() * lines_per_matrix, 1);
    fork_on_ranges(lines, thread_count, |mut lines| {
        let (matrix, mut first_line) =
            (lines.start / lines_per_matrix, lines.start % lines_per_matrix);
        let mut source_offsets = source_axes.list_offsets(matrix);
        let mut target_offsets = target_axes.list_offsets(matrix);
        while !lines.is_empty() {
            let line_count = lines.len().min(lines_per_matrix - first_line);
            let part = first_line * LINE_ELEMENTS
                ..split_len.min((first_line + line_count) * LINE_ELEMENTS);
            let source = input.start.at(source_offsets.take_next());
            let source = RawMat::row_major(source, columns.len, rows.len, columns.stride).t();
            let target = output.start.at(target_offsets.take_next());
            let target = RawMat::row_major(target, rows.len, columns.len, rows.stride);
            let [target, source] = [target, source].map(|matrix| match splits_rows {
                true => matrix.block(part.clone(), 0..columns.len),
                false => matrix.block(0..rows.len, part.clone()),
            });
            // SAFETY: the blocks are the same elements of both tensors, and no other task has them.
            unsafe { transpose_matrix(backend, target, source) };
            (lines.start, first_line) = (lines.start + line_count, 0);
        }
    })
}
