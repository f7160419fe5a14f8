//! Dividing a reduction into tiles of outputs and chunks of terms.

use super::kernel::{MAX_TILE_LEN, ReductionInput, ReductionKernel};
use super::selection::AxisSelection;
use crate::axes::StridedAxis;
use crate::tasks::{
    LINE_ELEMENTS, ReductionChunks, run_on_ranges, select_thread_count, split_into_blocks,
};
use crate::tensor::RawTensor;
use std::ops::Range;
use tilework_core::Result;
use tilework_core::memory::WorkspaceSize;
use tilework_core::parallel::RangePartitioner;
use tilework_simd::Backend;

/// The cost of one vector of terms.
const CYCLES_PER_VECTOR: f64 = 1.0;
/// The cost of the partial vector and the horizontal reduction of an output with contiguous terms.
const CYCLES_PER_OUTPUT: f64 = 12.0;

/// Receives a tile's first output index and its results, which it may overwrite.
pub(super) type TileConsumer<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

impl ReductionInput {
    /// Separates the reduced axes of `tensor`, which is not empty, from the others.
    pub fn new(backend: Backend, tensor: RawTensor<'_>, selection: &AxisSelection) -> Result<Self> {
        let is_reduced = selection.resolve(tensor.shape)?;
        let collect_axes = |expected: bool| {
            let axes = (0..tensor.shape.len()).filter(|&axis| is_reduced[axis] == expected);
            axes.map(|axis| StridedAxis::of(tensor.shape, axis)).collect()
        };
        let (output_axes, term_axes) = (collect_axes(false), collect_axes(true));
        Ok(Self { backend, start: tensor.start, output_axes, term_axes })
    }

    /// Calls `consume` once for each tile of a partition of the outputs, or never if it fails. Unless
    /// the terms are contiguous, a tile's outputs differ only on their innermost axis.
    ///
    /// # Safety
    /// The input is readable.
    pub unsafe fn run(&self, kernel: ReductionKernel, consume: TileConsumer<'_>) -> Result<()> {
        let (output_count, term_count) =
            (self.output_axes.index_count(), self.term_axes.index_count());
        let (len, has_contiguous_terms) = (output_count * term_count, self.has_contiguous_terms());
        let mut cycles = CYCLES_PER_VECTOR * len as f64 / self.backend.lanes() as f64;
        // Chunks are independent of the number of outputs, which may include the batch.
        let (chunks, grain_size) = if has_contiguous_terms {
            cycles += CYCLES_PER_OUTPUT * output_count as f64;
            (ReductionChunks::new(term_count, 1), 1)
        } else {
            // A split of the rows of a tile would break each thread's streams at every row.
            let chunks = ReductionChunks::new(term_count, MAX_TILE_LEN / 8);
            (chunks, if chunks.count() > 1 { MAX_TILE_LEN } else { 16 * LINE_ELEMENTS })
        };
        let outputs = RangePartitioner::new(0..output_count, grain_size);
        let thread_count = select_thread_count(cycles, len + output_count);
        let threads = chunks.assign_threads(outputs.grain_count(), thread_count);
        // Each chunk has a row of results and a row of scratch, on cache lines of their own.
        let row_len = output_count.min(MAX_TILE_LEN).next_multiple_of(LINE_ELEMENTS);
        let buffer_len = chunks.count() * 2 * row_len;
        let workspace_size = WorkspaceSize::of::<f32>(buffer_len);
        run_on_ranges(outputs, threads.for_items, workspace_size, |outputs, mut workspace| {
            let buffer = workspace.take::<f32>(buffer_len);
            self.for_each_tile(outputs, &mut |tile| {
                let reduce_chunk = |terms, rows: &mut [f32]| {
                    let (results, scratch) = rows.split_at_mut(row_len);
                    let results = &mut results[..tile.len()];
                    // SAFETY: the tile and the chunk are inside the input and are not empty.
                    unsafe { (kernel.reduce_tile)(self, tile.start, terms, results, scratch) }
                };
                match chunks.count() {
                    1 => reduce_chunk(0..term_count, buffer),
                    _ => chunks.reduce_each(buffer, threads.for_chunks, reduce_chunk),
                }
                let (first_chunk, other_chunks) = buffer.split_at_mut(2 * row_len);
                let results = &mut first_chunk[..tile.len()];
                for others in other_chunks.chunks(2 * row_len) {
                    (kernel.merge)(self.backend, results, others);
                }
                consume(tile.start, results);
            })
        })
    }

    fn for_each_tile(&self, outputs: Range<usize>, visit: &mut dyn FnMut(Range<usize>)) {
        if self.has_contiguous_terms() {
            return split_into_blocks(outputs, MAX_TILE_LEN).for_each(visit);
        }
        for run in self.output_axes.split_into_runs(outputs) {
            split_into_blocks(run.first_index..run.first_index + run.len, MAX_TILE_LEN)
                .for_each(&mut *visit);
        }
    }
}
