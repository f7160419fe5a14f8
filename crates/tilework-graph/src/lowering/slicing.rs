//! Slicing, splitting and concatenation. Along one axis they are copies from or to a strided view,
//! which the program's passes can often remove.

use super::emit::Lowering;
use super::view::{View, replace_len, resolve_axes, resolve_axis};
use crate::program::{Access, Kernel, Rows, Storage, TensorId};
use crate::tensor::Tensor;
use std::ops::Range;
use std::sync::Arc;
use tilework_core::{Error, Result};

/// The columns that a tensor was copied from.
#[derive(Clone)]
pub(super) struct SliceOrigin {
    source: TensorId,
    source_row_len: usize,
    columns: Range<usize>,
}

/// The indices `start + i · step` for `i` below `len`.
#[derive(Clone, Copy)]
struct AxisSlice {
    start: usize,
    step: isize,
    len: usize,
}

impl AxisSlice {
    /// Clamps ONNX's arguments to an axis of `len`. `step` is not 0.
    fn new(len: usize, [start, end, step]: [i64; 3]) -> Self {
        let len = len as i64;
        let (min, max) = if step > 0 { (0, len) } else { (-1, len - 1) };
        let [start, end] =
            [start, end].map(|index| if index < 0 { index + len } else { index }.clamp(min, max));
        let step = step.clamp(-len.max(1), len.max(1));
        let distance = ((end - start) * step.signum()).max(0) as usize;
        Self {
            start: start.max(0) as usize,
            step: step as isize,
            len: distance.div_ceil(step.unsigned_abs() as usize),
        }
    }
}

impl Lowering {
    pub(super) fn slice(
        &mut self,
        x: View,
        [starts, ends, axes, steps]: [Option<View>; 4],
    ) -> Result<View> {
        let (starts, ends): (Vec<i64>, Vec<i64>) =
            (self.read_optional(starts)?, self.read_optional(ends)?);
        let axes = axes.map_or(Ok((0..starts.len() as i64).collect()), |axes| self.read(axes))?;
        let steps = steps.map_or(Ok(vec![1; starts.len()]), |steps| self.read(steps))?;
        for (argument, actual) in
            [("ends", ends.len()), ("axes", axes.len()), ("steps", steps.len())]
        {
            if actual != starts.len() {
                return Err(Error::Length { argument, expected: starts.len(), actual });
            }
        }
        if steps.contains(&0) {
            return Err(Error::invalid("steps", "non-zero values", 0));
        }
        let mut slices: Vec<_> =
            x.shape.iter().map(|&len| AxisSlice { start: 0, step: 1, len }).collect();
        for (index, axis) in resolve_axes(&axes, x.rank())?.into_iter().enumerate() {
            slices[axis] =
                AxisSlice::new(x.shape[axis], [starts[index], ends[index], steps[index]]);
        }
        let is_changed =
            |&axis: &usize| slices[axis].step != 1 || slices[axis].len != x.shape[axis];
        match (0..x.rank()).filter(is_changed).collect::<Vec<_>>()[..] {
            [] => Ok(x),
            [axis] if slices[axis].step == 1 => {
                self.slice_axis(x, axis, slices[axis].start..slices[axis].start + slices[axis].len)
            }
            _ => self.slice_strided(x, &slices),
        }
    }

    pub(super) fn split(
        &mut self,
        x: View,
        axis: i64,
        lengths: Option<View>,
        count: usize,
    ) -> Result<Vec<View>> {
        let axis = resolve_axis(axis, x.rank())?;
        let (len, part_len) = (x.shape[axis], x.shape[axis].div_ceil(count));
        let lengths = match lengths {
            Some(lengths) => self.read_lengths("split", lengths)?,
            None => {
                (0..count).map(|index| part_len.min(len.saturating_sub(index * part_len))).collect()
            }
        };
        if lengths.len() != count || lengths.iter().copied().fold(0, usize::saturating_add) != len {
            let expected = format_args!("{count} lengths whose sum is {len}");
            return Err(Error::invalid("split", expected, format_args!("{lengths:?}")));
        }
        let mut end = 0;
        let parts = lengths.into_iter().map(|len| {
            end += len;
            self.slice_axis(x, axis, end - len..end)
        });
        parts.collect()
    }

    /// `range` is inside `axis`.
    pub(super) fn slice_axis(&mut self, x: View, axis: usize, range: Range<usize>) -> Result<View> {
        if range.len() == x.shape[axis] {
            return Ok(x);
        }
        if range.is_empty() || x.len() == 0 || self.find_constant(&x).is_some() {
            let mut slices: Vec<_> =
                x.shape.iter().map(|&len| AxisSlice { start: 0, step: 1, len }).collect();
            slices[axis] = AxisSlice { start: range.start, step: 1, len: range.len() };
            return self.slice_strided(x, &slices);
        }
        let output =
            self.declare_output(x.data_type, &replace_len(&x.shape, axis, range.len()), x.order())?;
        let stride = x.strides()[axis];
        let (source_row_len, columns) =
            (x.shape[axis] * stride, range.start * stride..range.end * stride);
        let source = self.declare_columns(x, source_row_len, columns.clone());
        let target = Access { tensor: output.tensor, ..source };
        self.push_step(
            Kernel::Copy { row_len: columns.len() },
            vec![source],
            vec![target],
            output.memory_shape(),
        );
        self.slice_origins
            .insert(output.tensor, SliceOrigin { source: x.tensor, source_row_len, columns });
        Ok(output)
    }

    fn slice_strided(&mut self, x: View, slices: &[AxisSlice]) -> Result<View> {
        let shape: Vec<_> = slices.iter().map(|slice| slice.len).collect();
        let output = self.declare_output(x.data_type, &shape, x.order())?;
        let pairs = || slices.iter().zip(x.strides());
        let start = pairs().map(|(slice, stride)| slice.start * stride).sum();
        let strides: Vec<_> = pairs().map(|(slice, stride)| slice.step * stride as isize).collect();
        self.copy_strided("Slice", x, start, &strides, output)
    }

    pub(super) fn concatenate(&mut self, parts: &[View], axis: usize) -> Result<View> {
        let first_shape = parts[0].shape;
        let mut len = 0_usize;
        for part in parts {
            if part.rank() != first_shape.len()
                || replace_len(&part.shape, axis, first_shape[axis]) != first_shape[..]
            {
                let expected = format_args!("{first_shape} on all axes but {axis}");
                return Err(Error::shape("inputs", expected, part.shape));
            }
            len = len.saturating_add(part.shape[axis]);
        }
        if let Some(&only) = parts.iter().find(|part| part.shape[axis] == len) {
            return Ok(only);
        }
        let largest =
            parts.iter().max_by_key(|part| (self.find_constant(part).is_none(), part.len()));
        let order = largest.expect("there is an input").order().to_vec();
        let output =
            self.declare_output(parts[0].data_type, &replace_len(&first_shape, axis, len), &order)?;
        let parts =
            parts.iter().filter(|part| part.len() > 0).map(|&part| self.reorder(part, &order));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let row_len = len * output.strides()[axis];
        let row_count = output.len() / row_len.max(1);
        if let Some(constants) = self.try_fold(parts.iter().map(|part| part.tensor), &[output]) {
            let tensor = concatenate_rows(&constants, row_count, &output)?;
            self.program.tensors[output.tensor].storage = Storage::Constant(Arc::new(tensor));
            return Ok(output);
        }
        let mut end = 0;
        let tensors = self.rejoin_slices(&parts, row_count);
        for tensor in self.reuse_concatenation(tensors, row_count, output.tensor) {
            let part_row_len = self.program.tensors[tensor].len / row_count;
            end += part_row_len;
            let target = self.declare_columns(output, row_len, end - part_row_len..end);
            let kernel = Kernel::Copy { row_len: part_row_len };
            self.push_step(
                kernel,
                vec![Access { tensor, ..target }],
                vec![target],
                output.memory_shape(),
            );
        }
        Ok(output)
    }

    /// Records that `output` joins `tensors`. If all but the last have been joined before, as in
    /// DenseNet, that result replaces them, so that it can become a view of `output`.
    fn reuse_concatenation(
        &mut self,
        tensors: Vec<TensorId>,
        row_count: usize,
        output: TensorId,
    ) -> Vec<TensorId> {
        let earlier = tensors.split_last().and_then(|(&last, others)| {
            Some(vec![*self.concatenations.get(&(others.to_vec(), row_count))?, last])
        });
        self.concatenations.insert((tensors.clone(), row_count), output);
        earlier.unwrap_or(tensors)
    }

    /// The tensors of `parts`, with each run of slices that make up a whole tensor replaced by it.
    fn rejoin_slices(&self, parts: &[View], row_count: usize) -> Vec<TensorId> {
        let mut tensors = Vec::new();
        // The columns that the last few tensors cover from column 0 on, and the index of the first.
        let mut run: Option<(SliceOrigin, usize)> = None;
        for part in parts {
            let origin = self.slice_origins.get(&part.tensor);
            let origin = origin.filter(|origin| origin.columns.len() * row_count == part.len());
            run = origin.and_then(|origin| match &run {
                _ if origin.columns.start == 0 => Some((origin.clone(), tensors.len())),
                Some((last, index))
                    if (last.source, last.columns.end) == (origin.source, origin.columns.start) =>
                {
                    Some((origin.clone(), *index))
                }
                _ => None,
            });
            tensors.push(part.tensor);
            if let Some((origin, index)) =
                run.take_if(|(origin, _)| origin.columns.end == origin.source_row_len)
            {
                tensors.truncate(index);
                tensors.push(origin.source);
            }
        }
        tensors
    }

    /// A view of `columns` of `x`, as a matrix with rows of `row_len`.
    fn declare_columns(&mut self, x: View, row_len: usize, columns: Range<usize>) -> Access {
        let row_count = x.len() / row_len;
        let is_strided = row_count > 1 && columns.len() < row_len;
        let rows = is_strided.then_some(Rows { len: columns.len(), stride: row_len });
        let storage = Storage::View { parent: x.tensor, offset: columns.start, rows };
        let tensor = self.program.push_tensor(x.data_type, row_count * columns.len(), storage);
        Access { tensor, row_len: Some(columns.len()) }
    }
}

/// Each of `parts` has `row_count` rows, and is not empty.
fn concatenate_rows(parts: &[Arc<Tensor>], row_count: usize, output: &View) -> Result<Tensor> {
    let mut tensor = Tensor::zeroed(output.data_type, output.shape)?;
    let mut remaining = tensor.as_bytes_mut();
    for row in 0..row_count {
        for bytes in parts.iter().map(|part| part.as_bytes()) {
            let row_bytes = bytes.len() / row_count;
            let target = remaining.split_off_mut(..row_bytes).expect("the parts fill the output");
            target.copy_from_slice(&bytes[row * row_bytes..][..row_bytes]);
        }
    }
    Ok(tensor)
}
