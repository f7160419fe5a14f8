//! Matrix products.

use super::emit::Lowering;
use super::strided::compute_broadcast_strides;
use super::view::{View, broadcast_shapes, replace_len};
use crate::layers::LinearWeights;
use crate::program::{Access, Kernel, try_for_each_chunk};
use crate::tensor::DataType;
use gemm_pack::{Gemm, MatMut, MatRef};
use std::sync::Arc;
use tilework_core::{CpuProfile, Error, Result};
use tilework_ops::{Binary, MAX_RANK};
use tilework_simd::Backend;

/// The matrices of one operand of a batched product, wherever they are in its memory.
struct MatrixBatch {
    shape: [usize; 2],
    strides: [isize; 2],
    /// The length and the stride of each batch axis of the output.
    batch_axes: Vec<(usize, usize)>,
}

impl MatrixBatch {
    fn new(view: &View, batch_shape: &[usize]) -> Self {
        let strides = compute_broadcast_strides(view, batch_shape.len() + 2);
        let (batch_strides, strides) = strides.split_last_chunk().expect("a matrix has two axes");
        let batch_axes =
            batch_shape.iter().zip(batch_strides).map(|(&len, &stride)| (len, stride as usize));
        let shape = *view.shape.last_chunk().expect("a matrix has two axes");
        // A stride of 0 on an axis of length 1 would hide that the matrix is contiguous.
        Self {
            shape,
            strides: strides.map(|stride| stride.max(1)),
            batch_axes: batch_axes.collect(),
        }
    }

    fn find_offset(&self, mut index: usize) -> usize {
        let offsets = self.batch_axes.iter().rev().map(|&(len, stride)| {
            let offset = index % len * stride;
            index /= len;
            offset
        });
        offsets.sum()
    }

    fn view_matrix<'a>(&self, values: &'a [f32], index: usize) -> Result<MatRef<'a>> {
        MatRef::strided(&values[self.find_offset(index)..], self.shape, self.strides)
    }
}

impl Lowering {
    /// Each position of the leading axes is a row, whatever their order in memory.
    pub(super) fn apply_linear(&mut self, x: View, weights: Arc<LinearWeights>) -> Result<View> {
        let [input_count, output_count] = weights.matrix.shape();
        let x = self.arrange_rows(x, input_count)?;
        let last_axis = x.rank() - 1;
        let output = self.declare_output(
            DataType::F32,
            &replace_len(&x.shape, last_axis, output_count),
            x.order(),
        )?;
        let input = Access { tensor: x.tensor, row_len: Some(input_count) };
        let kernel = Kernel::layer(weights.plan_call(x.len() / input_count));
        self.emit_step(kernel, vec![input], &[output], Some(output_count))?;
        Ok(output)
    }

    /// `x` with its last axis, which must have `row_len` elements, innermost.
    pub(super) fn arrange_rows(&mut self, x: View, row_len: usize) -> Result<View> {
        if x.shape.last() != Some(&row_len) {
            return Err(Error::shape(
                "input",
                format_args!("{row_len} elements on the last axis"),
                x.shape,
            ));
        }
        self.move_inwards(x, &[x.rank() - 1])
    }

    /// `alpha · a · b + beta · c`.
    pub(super) fn gemm(
        &mut self,
        operands: [(View, bool); 2],
        c: Option<View>,
        [alpha, beta]: [f32; 2],
    ) -> Result<View> {
        let [a, b] = operands.map(|(matrix, is_transposed)| {
            matrix.check_rank("input", 2..=2)?;
            if is_transposed { matrix.transpose_matrices() } else { Ok(matrix) }
        });
        let product = self.multiply_matrices(a?, b?)?;
        let product = self.scale(product, alpha)?;
        let Some(c) = c else { return Ok(product) };
        let c = self.scale(c, beta)?;
        self.binary(Binary::Add, product, c)
    }

    /// NumPy's `matmul`.
    pub(super) fn multiply_matrices(&mut self, a: View, b: View) -> Result<View> {
        a.check_rank("a", 1..=MAX_RANK)?;
        b.check_rank("b", 1..=MAX_RANK)?;
        let (left, right) =
            (a.extend_rank(2)?, if b.rank() == 1 { self.reshape(b, &[b.len(), 1])? } else { b });
        let (left_batch, &[row_count, depth]) =
            left.shape.split_last_chunk().expect("the rank is at least 2");
        let (right_batch, &[right_depth, column_count]) =
            right.shape.split_last_chunk().expect("the rank is at least 2");
        if right_depth != depth {
            return Err(Error::shape(
                "b",
                format_args!("{depth} rows, for a of shape {}", a.shape),
                b.shape,
            ));
        }
        let batch_shape = broadcast_shapes(left_batch, right_batch)?;
        let shape = [&batch_shape[..], &[row_count, column_count]].concat();
        let product = if depth == 0 {
            let zero = self.declare_scalar(0.0_f32)?;
            self.expand(zero, &shape)?
        } else {
            let inputs = [
                self.make_rows_or_columns_contiguous(left)?,
                self.make_rows_or_columns_contiguous(right)?,
            ];
            let batches = inputs.map(|input| MatrixBatch::new(&input, &batch_shape));
            let kernel = if a.data_type == DataType::F32 {
                create_float_kernel(batches)
            } else {
                create_integer_kernel(batches)
            };
            let output = self.declare_output(inputs[0].data_type, &shape, &[])?;
            self.emit(kernel, &inputs, output)?
        };
        let vector_axes = [(a, shape.len() - 2), (b, shape.len() - 1)]
            .into_iter()
            .filter(|(view, _)| view.rank() == 1);
        let product =
            self.remove_axes(product, &vector_axes.map(|(_, axis)| axis).collect::<Vec<_>>())?;
        self.cast(product, a.data_type)
    }

    fn make_rows_or_columns_contiguous(&mut self, x: View) -> Result<View> {
        let (x, rank) = (self.widen(x)?, x.rank());
        if x.strides()[rank - 2..].contains(&1) {
            Ok(x)
        } else {
            self.move_inwards(x, &[rank - 2, rank - 1])
        }
    }
}

fn create_float_kernel([a, b]: [MatrixBatch; 2]) -> Kernel {
    let (shape, depth) = ([a.shape[0], b.shape[1]], a.shape[1]);
    Kernel::other("MatMul", move |operands| {
        let (left, right, output) =
            (operands.input(0), operands.input(1), operands.output::<f32>(0));
        let cycles =
            CpuProfile::current().fma_cycles(Backend::best(), output.len() as f64 * depth as f64);
        try_for_each_chunk(output, shape[0] * shape[1], cycles, |index, matrix| {
            Gemm::new().run(
                a.view_matrix(left, index)?,
                b.view_matrix(right, index)?,
                MatMut::row_major(matrix, shape)?,
            )
        })
    })
}

fn create_integer_kernel([a, b]: [MatrixBatch; 2]) -> Kernel {
    Kernel::other("MatMul", move |operands| {
        let read =
            |operand: usize, batch: &MatrixBatch, index: usize, [row, column]: [usize; 2]| {
                let offset = row * batch.strides[0] as usize + column * batch.strides[1] as usize;
                operands.input::<i64>(operand)[batch.find_offset(index) + offset]
            };
        for (position, element) in operands.output::<i64>(0).iter_mut().enumerate() {
            let (line, column) = (position / b.shape[1], position % b.shape[1]);
            let (index, row) = (line / a.shape[0], line % a.shape[0]);
            let terms = (0..a.shape[1]).map(|k| {
                read(0, &a, index, [row, k]).wrapping_mul(read(1, &b, index, [k, column]))
            });
            *element = terms.fold(0, i64::wrapping_add);
        }
        Ok(())
    })
}
