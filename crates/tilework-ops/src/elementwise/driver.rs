//! Running a chain: each block of the output passes through all steps while it is in L1.

use super::function::{MAX_ARITY, Operand, Step};
use super::kernel::{Block, Values};
use super::reader::{BLOCK_ELEMENTS, InputReader};
use crate::tasks::{LINE_ELEMENTS, run_on_ranges, select_thread_count};
use crate::tensor::RawTensor;
use crate::writer::should_stream;
use std::mem::MaybeUninit;
use std::ops::Range;
use tilework_core::Result;
use tilework_core::memory::{CACHE_LINE_BYTES, Workspace, WorkspaceSize};
use tilework_core::parallel::RangePartitioner;
use tilework_simd::{Backend, fence_streaming_stores};

/// The most tensors that a chain reads.
pub(super) const MAX_INPUT_COUNT: usize = 8;

/// One call of a chain.
pub(super) struct ChainCall<'a> {
    pub backend: Backend,
    pub steps: &'a [Step],
    pub inputs: &'a [RawTensor<'a>],
    pub output: RawTensor<'a>,
}

impl ChainCall<'_> {
    /// Writes every element of the output, or none if it fails.
    ///
    /// # Safety
    /// - There is a step, and there are between 1 and [`MAX_INPUT_COUNT`] inputs.
    /// - The inputs are readable, and broadcast to the output, which is writable.
    /// - The output is either identical to input 0 or overlaps no input.
    pub unsafe fn run(&self) -> Result<()> {
        let Self { backend, steps, inputs, output } = *self;
        debug_assert!(!steps.is_empty() && (1..=MAX_INPUT_COUNT).contains(&inputs.len()));
        let len = output.shape.element_count();
        let mut workspace_size = WorkspaceSize::of::<f32>(self.intermediate_len());
        let mut accessed_count = len;
        for input in inputs {
            workspace_size += InputReader::workspace_size(input.shape, output.shape);
            accessed_count = accessed_count.saturating_add(input.shape.element_count());
        }
        let cycles_per_vector: f64 =
            steps.iter().map(|step| step.function.estimate_cycles_per_vector()).sum();
        let cycles = cycles_per_vector * len as f64 / backend.lanes() as f64;
        let thread_count = select_thread_count(cycles, accessed_count);
        let is_streaming = should_stream(inputs[0], output);
        let elements = RangePartitioner::new(0..len, LINE_ELEMENTS);
        run_on_ranges(elements, thread_count, workspace_size, |range, workspace| {
            // SAFETY: the ranges are disjoint parts of the output, and none is empty.
            unsafe { self.run_range(range, workspace, is_streaming) }
        })
    }

    /// The length of the buffer for the results of all steps but the last.
    fn intermediate_len(&self) -> usize {
        if self.steps.len() > 1 { BLOCK_ELEMENTS } else { 0 }
    }

    /// # Safety
    /// As for [`run`](Self::run). `range` is a non-empty part of the output that no other task writes.
    unsafe fn run_range(
        &self,
        mut range: Range<usize>,
        mut workspace: Workspace<'_>,
        is_streaming: bool,
    ) {
        let Self { backend, steps, inputs, output } = *self;
        let intermediate = workspace.take::<f32>(self.intermediate_len()).as_mut_ptr();
        // Initialising the unused readers would cost as much as a small call's arithmetic.
        let mut readers = [const { MaybeUninit::uninit() }; MAX_INPUT_COUNT];
        let readers = &mut readers[..inputs.len()];
        for (reader, &input) in readers.iter_mut().zip(inputs) {
            // SAFETY: the input is readable, and broadcasts to the output, which contains `range`.
            reader.write(unsafe {
                InputReader::new(backend, input, output.shape, !is_streaming, &mut workspace)
            });
        }
        // SAFETY: the loop has written every reader.
        let readers: &mut [InputReader<'_>] = unsafe { readers.assume_init_mut() };
        let max_len = if steps.len() > 1 { BLOCK_ELEMENTS } else { usize::MAX };
        let run_len = readers.iter().filter_map(InputReader::run_len).min();
        while !range.is_empty() {
            let (first_index, result) = (range.start, output.start.at(range.start));
            let limit_len = |row_len| {
                let limits =
                    readers.iter().map(|reader| reader.limit_block_len(first_index, row_len));
                limits.fold(range.len().min(max_len), usize::min)
            };
            let mut row_len = run_len.map_or(usize::MAX, |len| len - first_index % len);
            // Streaming stores start on a cache line.
            let head_len = if is_streaming { result.align_offset(CACHE_LINE_BYTES) } else { 0 };
            if head_len > 0 {
                row_len = row_len.min(head_len);
            }
            let max_block_len = limit_len(row_len);
            let has_rows = !is_streaming && run_len == Some(row_len) && max_block_len > row_len;
            let row_count = if has_rows { max_block_len / row_len } else { 1 };
            row_len = row_len.min(max_block_len);
            range.start += row_count * row_len;

            let mut input_values = [const { MaybeUninit::uninit() }; MAX_INPUT_COUNT];
            let input_values = &mut input_values[..readers.len()];
            for (values, reader) in input_values.iter_mut().zip(&mut *readers) {
                // SAFETY: the block is inside the task's range and within the reader's limit, and its
                // rows are within the shortest runs.
                values.write(unsafe { reader.read(backend, first_index..range.start, row_len) });
            }
            // SAFETY: the loop has written every entry.
            let input_values: &[Values] = unsafe { input_values.assume_init_ref() };
            let mut value = input_values[0];
            for (index, step) in steps.iter().enumerate() {
                let is_last = index + 1 == steps.len();
                let target = if is_last { result } else { intermediate };
                let mut arguments = [value; MAX_ARITY];
                for (values, operand) in arguments.iter_mut().zip(&step.arguments) {
                    match operand {
                        Operand::Input(index) => *values = input_values[*index],
                        Operand::Scalar(scalar) => *values = Values::scalar(scalar),
                        Operand::Value => {}
                    }
                }
                let is_streaming = is_streaming && is_last && head_len == 0;
                let block = Block { arguments, target, row_count, row_len, is_streaming };
                // SAFETY: every argument has the block's rows. One that overlaps the target is the
                // intermediate buffer, or this block of input 0, and so is the target. A streamed
                // block is one aligned row, and the fence follows.
                unsafe { block.apply(backend, &step.function) };
                value = Values::contiguous(target, row_len);
            }
        }
        if is_streaming {
            fence_streaming_stores();
        }
    }
}
