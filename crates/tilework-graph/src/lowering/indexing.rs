//! Operators that read or write at indices which are themselves tensors.

use super::cast::Number;
use super::emit::Lowering;
use super::integer::select_integer_function;
use super::strided::{StridedLoop, compute_broadcast_strides, dispatch_size};
use super::view::{View, list_axes, resolve_axis, resolve_index};
use crate::program::Kernel;
use crate::tensor::DataType;
use bytemuck::Pod;
use tilework_core::{Error, Result};
use tilework_ops::{Binary, MAX_RANK};

/// Finds blocks of a row-major tensor by tuples of indices.
struct BlockIndexer {
    /// The lengths of the axes that a tuple indexes.
    lengths: Vec<usize>,
    block_len: usize,
}

impl BlockIndexer {
    /// The offset of the block that `tuple` names in batch `batch`.
    fn find_block(&self, batch: usize, tuple: &[i64]) -> Result<usize> {
        let mut pairs = tuple.iter().zip(&self.lengths);
        let block = pairs.try_fold(batch, |block, (&index, &len)| {
            resolve_index("indices", index, len).map(|index| block * len + index)
        })?;
        Ok(block * self.block_len)
    }
}

impl Lowering {
    pub(super) fn gather(&mut self, x: View, indices: View, axis: usize) -> Result<View> {
        let shape = [&x.shape[..axis], &indices.shape, &x.shape[axis + 1..]].concat();
        if indices.len() == 1 && self.find_constant(&indices).is_some() {
            let index =
                resolve_index("indices", self.read_scalar("indices", indices)?, x.shape[axis])?;
            let slice = self.slice_axis(x, axis, index..index + 1)?;
            return self.reshape(slice, &shape);
        }
        let block_len = x.shape[axis + 1..].iter().product();
        let indexer = BlockIndexer { lengths: vec![x.shape[axis]], block_len };
        self.gather_blocks("Gather", [x, indices], indexer, indices.len(), &shape)
    }

    pub(super) fn gather_nd(&mut self, x: View, indices: View, batch_dims: usize) -> Result<View> {
        let (indexer, tuple_shape) = create_tuple_indexer(&x, &indices, batch_dims)?;
        let shape = [tuple_shape, &x.shape[batch_dims + indexer.lengths.len()..]].concat();
        let tuple_count = tuple_shape[batch_dims..].iter().product();
        self.gather_blocks("GatherND", [x, indices], indexer, tuple_count, &shape)
    }

    /// Each batch of the output has `tuple_count` blocks. The tuples repeat if there are too few.
    fn gather_blocks(
        &mut self,
        name: &'static str,
        [x, indices]: [View; 2],
        indexer: BlockIndexer,
        tuple_count: usize,
        shape: &[usize],
    ) -> Result<View> {
        fn create<T: Pod>(name: &'static str, indexer: BlockIndexer, tuple_count: usize) -> Kernel {
            Kernel::other(name, move |operands| {
                let tuples = operands.input::<i64>(1).chunks(indexer.lengths.len()).cycle();
                let blocks = operands.output::<T>(0).chunks_mut(indexer.block_len);
                for (index, (block, tuple)) in blocks.zip(tuples).enumerate() {
                    let offset = indexer.find_block(index / tuple_count, tuple)?;
                    block.copy_from_slice(&operands.input(0)[offset..][..block.len()]);
                }
                Ok(())
            })
        }
        let inputs = [self.make_row_major(x)?, self.widen_row_major(indices)?];
        let output = self.declare_output(x.data_type, shape, &[])?;
        self.emit(
            dispatch_size!(x.data_type.size(), create(name, indexer, tuple_count)),
            &inputs,
            output,
        )
    }

    pub(super) fn gather_elements(&mut self, x: View, indices: View, axis: i64) -> Result<View> {
        fn create<T: Pod>(rows: StridedLoop<2>, len: usize, axis_stride: usize) -> Kernel {
            Kernel::other("GatherElements", move |operands| {
                let (x, indices) = (operands.input::<T>(0), operands.input::<i64>(1));
                let ([x_stride, index_stride], mut result) = (rows.inner_strides(), Ok(()));
                rows.for_each_row(operands.output(0), |row, [x_offset, index_offset]| {
                    for (column, element) in (0..).zip(row) {
                        let index = indices[(index_offset + column * index_stride) as usize];
                        match resolve_index("indices", index, len) {
                            Ok(index) => {
                                *element =
                                    x[(x_offset + column * x_stride) as usize + index * axis_stride]
                            }
                            Err(error) => result = Err(error),
                        }
                    }
                });
                result
            })
        }
        let (rank, axis) = (x.rank(), resolve_axis(axis, x.rank())?);
        if indices.rank() != rank
            || (0..rank).any(|other| other != axis && indices.shape[other] > x.shape[other])
        {
            let expected = format_args!("a shape within {} on all axes but {axis}", x.shape);
            return Err(Error::shape("indices", expected, indices.shape));
        }
        let indices = self.widen(indices)?;
        let output = self.declare_output(x.data_type, &indices.shape, indices.order())?;
        let mut x_strides = compute_broadcast_strides(&x, rank);
        x_strides[axis] = 0;
        let rows =
            StridedLoop::new(&output, [&x_strides, &compute_broadcast_strides(&indices, rank)]);
        let kernel =
            dispatch_size!(x.data_type.size(), create(rows, x.shape[axis], x.strides()[axis]));
        self.emit(kernel, &[x, indices], output)
    }

    pub(super) fn scatter_nd(
        &mut self,
        [x, indices, updates]: [View; 3],
        reduction: Option<Binary>,
    ) -> Result<View> {
        fn create<T: Number>(
            indexer: BlockIndexer,
            combine: impl Fn(T, T) -> T + Send + Sync + 'static,
        ) -> Kernel {
            Kernel::other("ScatterND", move |operands| {
                let output = operands.output::<T>(0);
                output.copy_from_slice(operands.input(0));
                let tuples = operands.input::<i64>(1).chunks(indexer.lengths.len());
                for (tuple, block) in tuples.zip(operands.input::<T>(2).chunks(indexer.block_len)) {
                    let targets = &mut output[indexer.find_block(0, tuple)?..];
                    targets.iter_mut().zip(block).for_each(|(old, &new)| *old = combine(*old, new));
                }
                Ok(())
            })
        }
        let (indexer, tuple_shape) = create_tuple_indexer(&x, &indices, 0)?;
        let expected = [tuple_shape, &x.shape[indexer.lengths.len()..]].concat();
        if updates.shape[..] != expected {
            return Err(Error::shape("updates", format_args!("{expected:?}"), updates.shape));
        }
        let combine_floats: fn(f32, f32) -> f32 = match reduction {
            None => |_, new| new,
            Some(Binary::Add) => |old, new| old + new,
            Some(Binary::Mul) => |old, new| old * new,
            Some(Binary::Min) => |old, new| if new < old || new.is_nan() { new } else { old },
            Some(Binary::Max) => |old, new| if new > old || new.is_nan() { new } else { old },
            Some(other) => {
                return Err(Error::invalid(
                    "reduction",
                    "Add, Mul, Min or Max",
                    format_args!("{other:?}"),
                ));
            }
        };
        let combine_integers = reduction.map(select_integer_function).transpose()?;
        let kernel = match x.data_type {
            DataType::F32 => create(indexer, combine_floats),
            _ => create(indexer, move |old, new| {
                combine_integers.and_then(|(_, function)| function([old, new])).unwrap_or(new)
            }),
        };
        let mut inputs = [x, indices, updates];
        for input in &mut inputs {
            *input = self.widen_row_major(*input)?;
        }
        let output = self.declare_output(inputs[0].data_type, &x.shape, &list_axes(x.rank()))?;
        let output = self.emit(kernel, &inputs, output)?;
        self.cast(output, x.data_type)
    }

    /// `count` is the number of non-zero elements.
    pub(super) fn find_nonzero(&mut self, x: View, count: View) -> Result<View> {
        let count = self.read_scalar::<i64>("count", count)? as usize;
        let is_nonzero = self.cast(x, DataType::Bool)?;
        let (is_nonzero, shape) = (self.make_row_major(is_nonzero)?, x.shape);
        let kernel = Kernel::other("NonZero", move |operands| {
            let output = operands.output::<i64>(0);
            let positions = (0..).zip(operands.input::<u8>(0)).filter(|&(_, &value)| value != 0);
            for (column, (mut position, _)) in (0..count).zip(positions) {
                for (axis, &len) in shape.iter().enumerate().rev() {
                    output[axis * count + column] = position % len as i64;
                    position /= len as i64;
                }
            }
            Ok(())
        });
        let output = self.declare_output(DataType::I64, &[x.rank(), count], &[])?;
        self.emit(kernel, &[is_nonzero], output)
    }

    /// `x` widened, in row-major order.
    pub(super) fn widen_row_major(&mut self, x: View) -> Result<View> {
        let x = self.widen(x)?;
        self.make_row_major(x)
    }
}

/// The indexer for tuples along the last axis of `indices`, and the shape of the other axes.
fn create_tuple_indexer<'a>(
    x: &View,
    indices: &'a View,
    batch_dims: usize,
) -> Result<(BlockIndexer, &'a [usize])> {
    indices.check_rank("indices", batch_dims.saturating_add(1)..=MAX_RANK)?;
    let (tuple_shape, tuple_len) =
        (&indices.shape[..indices.rank() - 1], indices.shape[indices.rank() - 1]);
    if tuple_len == 0
        || batch_dims + tuple_len > x.rank()
        || tuple_shape[..batch_dims] != x.shape[..batch_dims]
    {
        let expected =
            format_args!("tuples of indices into {} after {batch_dims} batch axes", x.shape);
        return Err(Error::shape("indices", expected, indices.shape));
    }
    let (lengths, block_shape) = x.shape[batch_dims..].split_at(tuple_len);
    Ok((
        BlockIndexer { lengths: lengths.to_vec(), block_len: block_shape.iter().product() },
        tuple_shape,
    ))
}
