//! One team member's task in one phase of a step.
//!
//! Within a phase, members write disjoint columns, and read only their own columns and what earlier
//! phases wrote. That is why they can share the matrices.

use std::ops::Range;

use gemm_pack::kernel::FloatKernel;
use tilework_core::memory::CACHE_LINE_BYTES;
use tilework_core::parallel::RangePartitioner;
use tilework_core::{CpuProfile, RawMat, gcd};
use tilework_simd::prefetch;

use super::tile::{
    FUSED_STEP_COUNT, GateTile, StepOperands, UpdateAccumulators, select_private_columns,
};
use crate::cell::AccumulatorStrides;
use crate::packed::{Addend, BlockRow, PackedGates, PackedSecondStage};

/// The width of the micro-kernel's widest tile for one row, in vectors.
const SINGLE_ROW_TILE_VECTORS: usize = 8;
/// A common multiple of the widths of its tiles for several rows, in vectors.
const MULTI_ROW_TILE_VECTORS: usize = 12;

/// Runs the phases of a time block.
///
/// # Safety
/// Every `run_*` method requires the *team protocol*:
/// - It is called once for each `member` below `member_count`, and each step below `step_count`.
/// - All calls of one phase happen before any call of the next.
/// - A time block uses either `run_fused_block_row` or the other methods, as
///   `operands.fuses_two_steps` says.
pub(super) struct StepKernel<'a> {
    operands: StepOperands<'a>,
    member_count: usize,
    step_count: usize,
    /// Whether step 0 reads the weights from last to first.
    sweeps_backwards: bool,
    /// The number of column blocks that a sweep multiplies at a time.
    chunk_len: usize,
}

impl<'a> StepKernel<'a> {
    #[inline]
    pub fn new(
        profile: &CpuProfile,
        operands: StepOperands<'a>,
        member_count: usize,
        step_count: usize,
        sweeps_backwards: bool,
    ) -> Self {
        let chunk_len = select_chunk_len(profile, &operands);
        Self { operands, member_count, step_count, sweeps_backwards, chunk_len }
    }

    /// Computes the block row that `step` visits in `phase`, and its triangle's part of the next step.
    ///
    /// # Safety
    /// The team protocol, with one phase per block row.
    pub unsafe fn run_fused_block_row(&self, step: usize, phase: usize, member: usize) {
        let operands = &self.operands;
        let (block_rows, is_downward) = (&operands.layer.layout.block_rows, step.is_multiple_of(2));
        let get_block_row = |phase: usize| {
            &block_rows[if is_downward { phase } else { block_rows.len() - 1 - phase }]
        };
        let select_h_block = |step, block_row: &BlockRow| {
            operands.select_h(step).block(0..operands.sequence_count, block_row.diagonal.clone())
        };
        // What the previous phase wrote.
        self.prefetch_shared(match (step, phase) {
            (0, 0) => operands.x,
            (_, 0) => select_h_block(step, get_block_row(0)),
            _ => select_h_block(step + 1, get_block_row(phase - 1)),
        });

        let BlockRow { column_blocks, diagonal } = get_block_row(phase).clone();
        let part =
            &BlockRow { column_blocks: self.select_member_blocks(column_blocks, member), diagonal };
        let steps = step..self.step_count.min(step + FUSED_STEP_COUNT);
        // SAFETY: the member has the same aligned part of this block row in every step. The triangle
        // multiplies the block rows that `step` has already visited, so h is complete there for both
        // `steps`. All of h before `step` is complete.
        unsafe {
            let tile = GateTile::new(operands, part.column_blocks.clone());
            if step == 0 {
                tile.multiply_input(&part.column_blocks);
                tile.multiply_upper(part, 0..1);
            }
            if is_downward {
                tile.multiply_lower(part, steps)
            } else {
                tile.multiply_upper(part, steps)
            }
            tile.multiply_diagonal(part, step);
            tile.update(step, &part.diagonal);
        }
    }

    /// Computes the first stage of `step`. It sweeps the weights in the opposite order to the
    /// previous step, so that it starts with those that are still in the cache.
    ///
    /// # Safety
    /// The team protocol.
    pub unsafe fn run_first_stage(&self, step: usize, member: usize) {
        let (operands, layout) = (&self.operands, &self.operands.layer.layout);
        let blocks = self.select_member_blocks(0..layout.column_block_count(), member);
        self.prefetch_shared(if step == 0 { operands.x } else { operands.select_h(step) });
        // SAFETY: the member has the same aligned column blocks in every step.
        let tile = unsafe { GateTile::new(operands, blocks.clone()) };
        // A single step reads W only once too, so W is part of the sweep.
        let sweeps_input = self.step_count == 1;
        if step == 0 && !sweeps_input {
            // SAFETY: `blocks` are the tile's.
            unsafe { tile.multiply_input(&blocks) };
        }

        let is_backwards = self.sweeps_backwards == step.is_multiple_of(2);
        let list_indices = |count: usize| {
            (0..count).map(move |index| if is_backwards { count - 1 - index } else { index })
        };
        for block_row in
            list_indices(layout.block_rows.len()).map(|index| &layout.block_rows[index])
        {
            let start = block_row.column_blocks.start.max(blocks.start);
            let end = block_row.column_blocks.end.min(blocks.end);
            for chunk_index in list_indices(end.saturating_sub(start).div_ceil(self.chunk_len)) {
                let first = start + chunk_index * self.chunk_len;
                let column_blocks = first..end.min(first + self.chunk_len);
                let chunk = &BlockRow { column_blocks, diagonal: block_row.diagonal.clone() };
                // SAFETY: the chunk is among the tile's column blocks. `start` and `chunk_len` are
                // whole panels. h before `step` is complete.
                unsafe {
                    if sweeps_input {
                        tile.multiply_input(&chunk.column_blocks);
                    }
                    tile.multiply_lower(chunk, step..step + 1);
                    tile.multiply_upper(chunk, step..step + 1);
                    tile.multiply_diagonal(chunk, step);
                }
            }
        }
        if !layout.is_split_by_gates() {
            // SAFETY: the cell is not split by gates.
            unsafe { tile.update(step, &layout.units) };
        }
    }

    /// Runs the first stage's update, from accumulators that the ranks have exchanged.
    ///
    /// # Safety
    /// The team protocol, for a cell that is split by gates.
    pub unsafe fn run_update(&self, step: usize, member: usize) {
        let (operands, layout) = (&self.operands, &self.operands.layer.layout);
        debug_assert!(layout.is_split_by_gates());
        let blocks =
            RangePartitioner::new(0..layout.unit_block_count(), 1).part(self.member_count, member);
        let columns = blocks.start * layout.column_block_width()..layout.accumulator_width();
        let rows = operands.select_steps(operands.accumulators, step..step + 1);
        let (main, unused) = (rows.block(0..rows.row_count, columns), rows.block(0..0, 0..0));
        // SAFETY: no thread writes the accumulators in this phase, and `blocks` are this member's.
        unsafe { operands.update_first_stage(step, &blocks, main, unused) };
    }

    /// Computes h from the intermediate.
    ///
    /// # Safety
    /// The team protocol.
    pub unsafe fn run_second_stage(&self, step: usize, member: usize) {
        let (operands, layer) = (&self.operands, self.operands.layer);
        self.prefetch_shared(operands.intermediate);
        let partitioner =
            RangePartitioner::new(layer.layout.outputs.clone(), layer.descriptor.backend.nr());
        let outputs = partitioner.part(self.member_count, member);
        if outputs.is_empty() {
            return;
        }
        match &operands.weights.second_stage {
            Some(PackedSecondStage::Projection(matrix)) => {
                let first_column = outputs.start - layer.layout.outputs.start;
                let h = operands.select_h(step + 1).block(0..operands.sequence_count, outputs);
                // SAFETY: the intermediate is complete. `outputs` starts a panel, and is this member's.
                unsafe {
                    matrix.multiply(
                        operands.intermediate,
                        0..matrix.k(),
                        first_column,
                        Addend::Zero,
                        h,
                    );
                }
            }
            // SAFETY: `outputs` starts a panel, is not empty, and is this member's in every step.
            Some(PackedSecondStage::Candidate(gates)) => unsafe {
                self.run_candidate(gates, step, outputs)
            },
            None => {}
        }
    }

    /// # Safety
    /// - `units` is not empty, is among the shard's, and starts on a panel boundary of `gates`.
    /// - In each step's second stage, exactly one thread has `units`, and no other has any of them.
    unsafe fn run_candidate(&self, gates: &PackedGates, step: usize, units: Range<usize>) {
        let (operands, layer) = (&self.operands, self.operands.layer);
        let (first_column, lanes) =
            (units.start - layer.layout.units.start, layer.descriptor.backend.lanes());
        let columns = first_column..first_column + units.len().next_multiple_of(lanes);
        let all_steps = select_private_columns(operands.candidate_accumulators, &columns);
        let main = operands.select_steps(all_steps, step..step + 1);
        let strides = AccumulatorStrides { unit_block: lanes, gate: 0 };
        let accumulators = UpdateAccumulators { main, recurrent: main.block(0..0, 0..0), strides };
        let PackedGates { input, recurrent, bias } = gates;
        // SAFETY: `columns` are within the matrices, which are padded to whole vectors. Those columns
        // of the accumulators, and `units` of z and the new h, are this thread's. The first stage
        // has completed the intermediate.
        unsafe {
            if step == 0 {
                input.multiply(
                    operands.x,
                    0..input.k(),
                    first_column,
                    Addend::Bias(bias),
                    all_steps,
                );
            }
            recurrent.multiply(
                operands.intermediate,
                0..recurrent.k(),
                first_column,
                Addend::Output,
                main,
            );
            let args =
                operands.create_update_args(step, units, accumulators, operands.select_h(step + 1));
            layer.descriptor.cell.update_candidate(args);
        }
    }

    #[inline]
    fn select_member_blocks(&self, column_blocks: Range<usize>, member: usize) -> Range<usize> {
        if self.member_count == 1 {
            return column_blocks;
        }
        let alignment = self.operands.layer.layout.column_block_alignment;
        RangePartitioner::new(column_blocks, alignment).part(self.member_count, member)
    }

    /// Prefetches a matrix that other cores wrote. The micro-kernel would miss on one cache line at
    /// a time.
    #[inline]
    fn prefetch_shared(&self, matrix: RawMat) {
        if self.member_count > 1 {
            for row in 0..matrix.row_count {
                let line_starts =
                    (0..matrix.column_count).step_by(CACHE_LINE_BYTES / size_of::<f32>());
                line_starts.for_each(|column| prefetch(matrix.at(row, column)));
            }
        }
    }
}

/// With one row of register tiles, a chunk of R is a small fraction of L2, so that reversing the
/// sweep finds most of the cached weights. With more rows, the macro-kernel blocks for L2 itself.
/// A chunk is whole register tiles, and so whole panels.
#[inline]
fn select_chunk_len(profile: &CpuProfile, operands: &StepOperands<'_>) -> usize {
    const CHUNKS_PER_L2: usize = 8;
    let (layer, sequence_count) = (operands.layer, operands.sequence_count);
    let bytes = if sequence_count <= FloatKernel::MR {
        profile.l2_bytes / CHUNKS_PER_L2
    } else {
        2 * profile.l2_bytes
    };
    let block_width = layer.layout.column_block_width();
    let block_bytes = size_of::<f32>() * block_width * operands.history.column_count;
    if block_bytes * layer.layout.column_block_count() <= bytes {
        return layer.layout.column_block_count().max(1);
    }
    let tile_vectors =
        if sequence_count == 1 { SINGLE_ROW_TILE_VECTORS } else { MULTI_ROW_TILE_VECTORS };
    let alignment =
        tile_vectors / gcd(tile_vectors, block_width / layer.descriptor.backend.lanes());
    bytes.div_ceil(block_bytes).next_multiple_of(alignment)
}
