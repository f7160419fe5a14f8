//! The GEMMs and the update of one team member's columns of the first stage.
//!
//! With few sequences, a step takes as long as reading R. Partitioned by block rows, R has a lower
//! triangle, a diagonal and an upper triangle:
//!
//! ```text
//!                  h of block row 0 1 2 3
//! accumulators of block row 0     D U U U
//!                           1     L D U U
//!                           2     L L D U
//!                           3     L L L D
//! ```
//!
//! An even step goes down the block rows. When it reaches a row of L, it already has the *new* h
//! that the row multiplies in the next step, so one read of the row serves both steps. An odd step
//! goes up, and does the same with U. This *two-step fusion* reads each triangle in every other step.

use std::ops::Range;

use tilework_core::RawMat;
use tilework_simd::{Simd, with_simd};

use crate::cell::{AccumulatorStrides, UpdateArgs, UpdateMatrices};
use crate::packed::{Addend, BlockRow, PackedCell, PackedLayer};

pub(super) const FUSED_STEP_COUNT: usize = 2;

/// A time block's matrices while a team shares them. All are valid for `'a` and do not overlap.
/// One that the cell does not need has no columns.
pub(super) struct StepOperands<'a> {
    pub layer: &'a PackedLayer,
    pub weights: &'a PackedCell,
    pub sequence_count: usize,
    pub fuses_two_steps: bool,
    /// Whether h is known to be zero before step 0.
    pub is_initial_h_zero: bool,
    /// The input of every step.
    pub x: RawMat,
    /// h before the first step, and after each step.
    pub history: RawMat,
    /// See [`UpdateMatrices::unit_state`].
    pub unit_state: RawMat,
    /// The first stage's pre-activations, for every step.
    pub accumulators: RawMat,
    /// `R·h + bias_hh` for two steps, if the cell keeps that term out of `accumulators`.
    pub recurrent_accumulators: RawMat,
    /// `U·h` for two steps, in block rows that also have a lower part. Fusion computes the two in
    /// either order, so summing them in place would make the rounding depend on the step's parity.
    pub upper_accumulators: RawMat,
    /// The candidate stage's pre-activations, for every step.
    pub candidate_accumulators: RawMat,
    /// The first stage's output for one step, if there is a second stage.
    pub intermediate: RawMat,
}

impl StepOperands<'_> {
    /// The rows of some steps, in a matrix with one row per step and sequence.
    #[inline]
    pub fn select_steps(&self, matrix: RawMat, steps: Range<usize>) -> RawMat {
        let rows = steps.start * self.sequence_count..steps.end * self.sequence_count;
        matrix.block(rows, 0..matrix.column_count)
    }

    /// h before `step`.
    #[inline]
    pub fn select_h(&self, step: usize) -> RawMat {
        self.select_steps(self.history, step..step + 1)
    }

    /// The arguments that update `units` in `step`, from accumulators that start at those units.
    ///
    /// # Safety
    /// - `units` is not empty, and is among the shard's units.
    /// - The accumulators and `output` have one row per sequence, and are parts of `self`.
    /// - In this phase, no other thread writes the accumulators, or accesses the columns `units` of
    ///   `output` and `unit_state`.
    #[inline]
    pub unsafe fn create_update_args(
        &self,
        step: usize,
        units: Range<usize>,
        accumulators: UpdateAccumulators,
        output: RawMat,
    ) -> UpdateArgs<'_> {
        let PackedLayer { descriptor, layout, .. } = self.layer;
        debug_assert!(layout.units.start <= units.start && units.end <= layout.units.end);
        let select_units = |matrix: RawMat, is_used: bool| {
            matrix.block(0..self.sequence_count, if is_used { units.clone() } else { 0..0 })
        };
        let has_projection = descriptor.structure.projection_size().is_some();
        let matrices = UpdateMatrices {
            accumulators: accumulators.main,
            recurrent_accumulators: accumulators.recurrent,
            previous_h: select_units(self.select_h(step), !has_projection),
            unit_state: select_units(self.unit_state, self.unit_state.column_count > 0),
            output: select_units(output, true),
        };
        let peepholes = self.weights.slice_peepholes(units.start - layout.units.start);
        let (activations, strides) = (&self.weights.activations, accumulators.strides);
        // SAFETY: each matrix is a block of one of `self`, which do not overlap. `previous_h` and
        // `output` are different rows, and `previous_h` was completed by an earlier phase. This
        // thread has exclusive access to the columns `units` of the two that are written.
        unsafe { UpdateArgs::new(descriptor.backend, activations, peepholes, strides, matrices) }
    }

    /// Runs the first stage's update of some unit blocks, whose accumulators are `main` and
    /// `recurrent`.
    ///
    /// # Safety
    /// - `main` and `recurrent` are parts of `self`, with one row per sequence.
    /// - In this phase, no other thread writes them or updates these unit blocks.
    #[inline]
    pub unsafe fn update_first_stage(
        &self,
        step: usize,
        unit_blocks: &Range<usize>,
        main: RawMat,
        recurrent: RawMat,
    ) {
        let PackedLayer { descriptor, layout, .. } = self.layer;
        let units = layout.to_units(unit_blocks);
        if units.is_empty() {
            return;
        }
        let has_second_stage = self.weights.second_stage.is_some();
        let output = if has_second_stage { self.intermediate } else { self.select_h(step + 1) };
        let accumulators =
            UpdateAccumulators { main, recurrent, strides: layout.accumulator_strides() };
        // SAFETY: `to_units` returns units of the shard, and only this thread updates them.
        descriptor
            .cell
            .update(unsafe { self.create_update_args(step, units, accumulators, output) });
    }
}

/// One step's accumulators, as in [`UpdateMatrices`].
pub(super) struct UpdateAccumulators {
    pub main: RawMat,
    pub recurrent: RawMat,
    pub strides: AccumulatorStrides,
}

/// The part of an accumulator matrix that one member owns.
///
/// It is stored densely, where `columns` would be if the matrix were column-major. In shared rows,
/// each core's hardware prefetcher would keep taking its neighbour's cache lines.
#[inline]
pub(super) fn select_private_columns(matrix: RawMat, columns: &Range<usize>) -> RawMat {
    if matrix.column_count == 0 {
        return matrix;
    }
    debug_assert!(columns.end <= matrix.column_count);
    let start = matrix.start.wrapping_add(columns.start * matrix.row_count);
    RawMat::row_major(start, matrix.row_count, columns.len(), columns.len())
}

/// The column blocks that one member owns in a phase, with their accumulators.
pub(super) struct GateTile<'a> {
    operands: &'a StepOperands<'a>,
    column_blocks: Range<usize>,
    column_block_width: usize,
    accumulators: RawMat,
    recurrent_accumulators: RawMat,
    upper_accumulators: RawMat,
}

impl<'a> GateTile<'a> {
    /// # Safety
    /// - `column_blocks` is among the shard's, and is empty or starts on a panel boundary.
    /// - While the tile is live, no other thread has a tile with any of these column blocks.
    /// - Every tile of the time block that has one of these column blocks has exactly these.
    #[inline]
    pub unsafe fn new(operands: &'a StepOperands<'a>, column_blocks: Range<usize>) -> Self {
        let layout = &operands.layer.layout;
        debug_assert!(column_blocks.end <= layout.column_block_count());
        let width = layout.column_block_width();
        let columns = column_blocks.start * width..column_blocks.end * width;
        let accumulators = if layout.is_split_by_gates() {
            // The ranks exchange whole rows.
            let (matrix, offset) = (operands.accumulators, layout.columns().start);
            matrix.block(0..matrix.row_count, offset + columns.start..offset + columns.end)
        } else {
            select_private_columns(operands.accumulators, &columns)
        };
        Self {
            operands,
            column_blocks,
            column_block_width: width,
            accumulators,
            recurrent_accumulators: select_private_columns(
                operands.recurrent_accumulators,
                &columns,
            ),
            upper_accumulators: select_private_columns(operands.upper_accumulators, &columns),
        }
    }

    /// Initialises the accumulators of `column_blocks` with `W·x + bias`, for every step.
    ///
    /// # Safety
    /// - `column_blocks` is among the tile's, and is empty or starts on a panel boundary.
    #[inline]
    pub unsafe fn multiply_input(&self, column_blocks: &Range<usize>) {
        let (gates, x) = (&self.operands.weights.first_stage, self.operands.x);
        let output = self.select_columns(self.accumulators, column_blocks);
        let first_column = column_blocks.start * self.column_block_width;
        // SAFETY: `x` has `k` columns and as many rows as the accumulators. `output` is this tile's.
        unsafe {
            gates.input.multiply(
                x,
                0..gates.input.k(),
                first_column,
                Addend::Bias(&gates.bias),
                output,
            );
        }
    }

    /// Adds `L·h` for `steps`.
    ///
    /// # Safety
    /// - `part` is among the tile's column blocks, and is empty or starts on a panel boundary.
    /// - `steps` has at most [`FUSED_STEP_COUNT`] steps of the time block, and one without fusion.
    /// - The elements of h before `steps` that this triangle multiplies are complete.
    #[inline]
    pub unsafe fn multiply_lower(&self, part: &BlockRow, steps: Range<usize>) {
        if part.diagonal.start > 0 {
            let (output, addend) =
                (self.select_recurrent_sum(part, steps.clone()), self.first_addend());
            // SAFETY: `output` has the rows of `steps` and the columns of `part`.
            unsafe { self.multiply_recurrent(part, steps, 0..part.diagonal.start, addend, output) };
        }
    }

    /// Adds `U·h` for `steps`, or stores it in `upper_accumulators` if `part` has a lower part too.
    ///
    /// # Safety
    /// As for [`multiply_lower`](Self::multiply_lower).
    #[inline]
    pub unsafe fn multiply_upper(&self, part: &BlockRow, steps: Range<usize>) {
        let k_range = part.diagonal.end..self.operands.history.column_count;
        if k_range.is_empty() {
            return;
        }
        let (output, addend) = match part.diagonal.start {
            0 => (self.select_recurrent_sum(part, steps.clone()), self.first_addend()),
            _ => (
                self.select_slots(self.upper_accumulators, steps.clone(), UPPER_PARITY),
                Addend::Zero,
            ),
        };
        // SAFETY: `output` has the rows of `steps`, and the tile's columns.
        unsafe { self.multiply_recurrent(part, steps, k_range, addend, output) };
    }

    /// Adds `D·h`, and any separate `U·h`, which completes the accumulators of `step`.
    ///
    /// # Safety
    /// As for [`multiply_lower`](Self::multiply_lower), with `steps = step..step + 1`.
    #[inline]
    pub unsafe fn multiply_diagonal(&self, part: &BlockRow, step: usize) {
        let has_lower = part.diagonal.start > 0;
        let has_upper = part.diagonal.end < self.operands.history.column_count;
        let addend = if has_lower || has_upper { Addend::Output } else { self.first_addend() };
        let sum = self.select_recurrent_sum(part, step..step + 1);
        // SAFETY: `sum` has the rows of `step`, and the tile's columns.
        unsafe {
            self.multiply_recurrent(part, step..step + 1, part.diagonal.clone(), addend, sum)
        };
        if has_lower && has_upper {
            let upper = self.select_slots(self.upper_accumulators, step..step + 1, UPPER_PARITY);
            let [sum, upper] =
                [sum, upper].map(|matrix| self.select_columns(matrix, &part.column_blocks));
            // SAFETY: both are this tile's, and have the same whole vectors of columns.
            with_simd!(self.operands.layer.descriptor.backend, |simd| unsafe {
                add_assign(simd, sum, upper)
            });
        }
    }

    /// Updates all units of the tile. With fusion, `diagonal` is that of their block row.
    ///
    /// # Safety
    /// - The cell is not split by gates, so that column blocks are unit blocks.
    #[inline]
    pub unsafe fn update(&self, step: usize, diagonal: &Range<usize>) {
        let main = self.operands.select_steps(self.accumulators, step..step + 1);
        let parity = select_sum_parity(diagonal);
        let recurrent = self.select_slots(self.recurrent_accumulators, step..step + 1, parity);
        // SAFETY: the accumulators and the unit blocks are this tile's.
        unsafe { self.operands.update_first_stage(step, &self.column_blocks, main, recurrent) };
    }

    /// # Safety
    /// - As for [`multiply_lower`](Self::multiply_lower), for the elements `k_range` of h.
    /// - `output` is one of the tile's matrices, restricted to one row per step and sequence.
    #[inline]
    unsafe fn multiply_recurrent(
        &self,
        part: &BlockRow,
        steps: Range<usize>,
        mut k_range: Range<usize>,
        addend: Addend<'_>,
        output: RawMat,
    ) {
        // The weights are finite, so their product with a zero h is an empty sum.
        if self.operands.is_initial_h_zero && steps.end == 1 {
            k_range.end = k_range.start;
        }
        let h = self.operands.select_steps(self.operands.history, steps);
        let output = self.select_columns(output, &part.column_blocks);
        let first_column = part.column_blocks.start * self.column_block_width;
        let matrix = &self.operands.weights.first_stage.recurrent;
        // SAFETY: `k_range` is within h, whose elements there no thread writes any more. `output` is
        // this tile's, and has as many rows as `h`.
        unsafe { matrix.multiply(h, k_range, first_column, addend, output) };
    }

    fn is_recurrent_term_separate(&self) -> bool {
        self.operands.layer.descriptor.structure.separates_recurrent_term
    }

    /// What the first of a block row's parts is added to.
    #[inline]
    fn first_addend(&self) -> Addend<'a> {
        match self.is_recurrent_term_separate() {
            true => Addend::Bias(&self.operands.weights.recurrent_bias),
            false => Addend::Output,
        }
    }

    /// The rows in which the parts of `R·h` are summed for `steps`.
    #[inline]
    fn select_recurrent_sum(&self, part: &BlockRow, steps: Range<usize>) -> RawMat {
        match self.is_recurrent_term_separate() {
            true => self.select_slots(
                self.recurrent_accumulators,
                steps,
                select_sum_parity(&part.diagonal),
            ),
            false => self.operands.select_steps(self.accumulators, steps),
        }
    }

    /// The rows of `steps` in a matrix that holds one fused pair, whose first step has `parity`.
    #[inline]
    fn select_slots(&self, matrix: RawMat, steps: Range<usize>, parity: usize) -> RawMat {
        let slot = if self.operands.fuses_two_steps { (steps.start + parity) % 2 } else { 0 };
        debug_assert!(slot + steps.len() <= FUSED_STEP_COUNT);
        if matrix.column_count == 0 {
            return matrix.block(0..0, 0..0);
        }
        self.operands.select_steps(matrix, slot..slot + steps.len())
    }

    #[inline]
    fn select_columns(&self, matrix: RawMat, column_blocks: &Range<usize>) -> RawMat {
        debug_assert!(column_blocks.end <= self.column_blocks.end);
        let to_column = |block: usize| (block - self.column_blocks.start) * self.column_block_width;
        matrix.block(
            0..matrix.row_count,
            to_column(column_blocks.start)..to_column(column_blocks.end),
        )
    }
}

/// The parity of the first step in a pair that shares a read of L, and of U.
const LOWER_PARITY: usize = 0;
const UPPER_PARITY: usize = 1;

/// A block row's sum starts with its lower part, or with its upper part if it has none.
#[inline]
fn select_sum_parity(diagonal: &Range<usize>) -> usize {
    if diagonal.start > 0 { LOWER_PARITY } else { UPPER_PARITY }
}

/// `target += source`.
///
/// # Safety
/// - The matrices have the same shape, and contiguous rows of whole vectors.
/// - `target` is writable, and `source` is readable.
#[inline(always)]
unsafe fn add_assign<S: Simd>(simd: S, target: RawMat, source: RawMat) {
    debug_assert!(target.shape() == source.shape() && target.column_count.is_multiple_of(S::LANES));
    for row in 0..target.row_count {
        let (target_row, source_row) = (target.at(row, 0), source.at(row, 0));
        for column in (0..target.column_count / S::LANES).map(|vector| vector * S::LANES) {
            // SAFETY: the vector at `column` is inside both rows.
            unsafe {
                let sum =
                    simd.add(simd.load(target_row.add(column)), simd.load(source_row.add(column)));
                simd.store(target_row.add(column), sum);
            }
        }
    }
}
