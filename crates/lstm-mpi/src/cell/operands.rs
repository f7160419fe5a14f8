//! The operands of a state update, as safe slices of matrices that several threads share.

use std::slice;

use tilework_core::RawMat;
use tilework_simd::{Backend, Simd};

use super::activation::Activations;

/// The distances between the vectors in a row of accumulators, in elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AccumulatorStrides {
    pub unit_block: usize,
    pub gate: usize,
}

/// One row per sequence, restricted to a range of units. An unused matrix has no columns.
#[derive(Clone, Copy)]
pub(crate) struct UpdateMatrices {
    /// The gates' pre-activations, in whole vectors.
    pub accumulators: RawMat,
    /// `R·h + bias_hh`, if the cell keeps that term out of `accumulators`.
    pub recurrent_accumulators: RawMat,
    /// h before this step, unless the cell has a projection.
    pub previous_h: RawMat,
    /// What a unit keeps between updates: an LSTM's c, or a two-stage GRU's z.
    pub unit_state: RawMat,
    /// h after this step, or the intermediate if a second stage follows.
    pub output: RawMat,
}

/// The arguments of [`RnnCell::update`](super::RnnCell::update).
pub(crate) struct UpdateArgs<'a> {
    pub backend: Backend,
    pub activations: &'a Activations,
    /// The peephole weights of i, f and o, from the first unit of the range on, or empty slices.
    pub peepholes: [&'a [f32]; 3],
    strides: AccumulatorStrides,
    matrices: UpdateMatrices,
}

/// One sequence's row of each of the [`UpdateMatrices`].
pub(super) struct UpdateRow<'a> {
    pub accumulators: Accumulators<'a>,
    pub recurrent_accumulators: Accumulators<'a>,
    pub previous_h: &'a [f32],
    pub unit_state: &'a mut [f32],
    pub output: &'a mut [f32],
}

#[derive(Clone, Copy)]
pub(super) struct Accumulators<'a> {
    values: &'a [f32],
    strides: AccumulatorStrides,
}

impl<'a> UpdateArgs<'a> {
    /// # Safety
    /// - Each of `matrices` has contiguous rows, and as many as `matrices.output`.
    /// - During `'a`, all of them are readable and no other thread writes to them.
    /// - During `'a`, `unit_state` and `output` are writable, overlap no other matrix, and no other
    ///   thread reads them.
    #[inline]
    pub unsafe fn new(
        backend: Backend,
        activations: &'a Activations,
        peepholes: [&'a [f32]; 3],
        strides: AccumulatorStrides,
        matrices: UpdateMatrices,
    ) -> Self {
        debug_assert_eq!(matrices.accumulators.row_count, matrices.output.row_count);
        debug_assert!(matrices.output.has_contiguous_rows());
        Self { backend, activations, peepholes, strides, matrices }
    }

    #[inline(always)]
    pub(super) fn row_count(&self) -> usize {
        self.matrices.output.row_count
    }

    #[inline(always)]
    pub(super) fn row(&mut self, index: usize) -> UpdateRow<'_> {
        assert!(index < self.row_count());
        let Self { strides, matrices, .. } = *self;
        // SAFETY: `index` is a row of every matrix, and `new` requires those to be readable.
        let read = |matrix: RawMat| unsafe {
            slice::from_raw_parts(matrix.at(index, 0).cast_const(), matrix.column_count)
        };
        // SAFETY: `new` gives `self` exclusive access to the two written matrices, and the row
        // borrows `self` mutably.
        let write = |matrix: RawMat| unsafe {
            slice::from_raw_parts_mut(matrix.at(index, 0), matrix.column_count)
        };
        let read_accumulators = |matrix| Accumulators { values: read(matrix), strides };
        UpdateRow {
            accumulators: read_accumulators(matrices.accumulators),
            recurrent_accumulators: read_accumulators(matrices.recurrent_accumulators),
            previous_h: read(matrices.previous_h),
            unit_state: write(matrices.unit_state),
            output: write(matrices.output),
        }
    }
}

impl UpdateRow<'_> {
    #[inline(always)]
    pub fn unit_block_count<S: Simd>(&self) -> usize {
        self.output.len().div_ceil(S::LANES)
    }
}

impl Accumulators<'_> {
    #[inline(always)]
    pub fn load<S: Simd>(self, simd: S, unit_block: usize, gate: usize) -> S::Vector {
        let offset = unit_block * self.strides.unit_block + gate * self.strides.gate;
        simd.read(&self.values[offset..offset + S::LANES])
    }
}
