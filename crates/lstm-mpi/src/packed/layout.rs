//! Which part of every cell a rank computes, and the order of the first stage's columns.
//!
//! A *unit block* is one vector of hidden units. Its gates are adjacent, so that any range of unit
//! blocks can be multiplied and updated on its own. Only a split by gates keeps each gate apart:
//!
//! ```text
//! interleaved:  | i0 f0 g0 o0 | i1 f1 g1 o1 | …        i0 is the input gate of unit block 0
//! by gates:     | i0 i1 … | f0 f1 … | g0 g1 … | o0 o1 … |
//! ```
//!
//! A *column block* is one `|…|` of the first line, or one vector of the second.

use std::ops::Range;

use tilework_core::gcd;
use tilework_core::parallel::RangePartitioner;
use tilework_simd::Backend;

use crate::cell::AccumulatorStrides;
use crate::descriptor::Descriptor;

/// With fewer units, the reduction over a block row's diagonal is too short to amortise a kernel call.
const MIN_BLOCK_ROW_UNITS: usize = 64;
/// Beyond this, more block rows save under 2% of the reads each.
const MAX_BLOCK_ROW_COUNT: usize = 8;
/// With n block rows, a step reads (1 + 1/n) / 2 of R and makes 2n kernel calls. A count of
/// √(hidden / this) balances the two.
const UNITS_PER_SQUARED_BLOCK_ROW_COUNT: usize = 16;

/// The axis along which several ranks split a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ShardAxis {
    /// Each rank has all gates of some units.
    Units,
    /// Each rank has some gates of all units.
    Gates,
}

/// Rows of R (columns of the packed matrix) whose product with h is summed in the same three parts:
/// lower, diagonal and upper. Two-step fusion needs those parts. Every other schedule uses them
/// too, so that all give bitwise identical results.
#[derive(Clone, Debug)]
pub(crate) struct BlockRow {
    pub column_blocks: Range<usize>,
    /// The indices of h in the diagonal part: the units of the whole block row.
    pub diagonal: Range<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct ShardLayout {
    lanes: usize,
    nr: usize,
    /// The number of gates in the whole cell's first stage.
    gate_count: usize,
    /// `None` if this is the whole cell.
    pub axis: Option<ShardAxis>,
    /// The units that the rank updates.
    pub units: Range<usize>,
    /// The gates that it multiplies in the first stage.
    pub gates: Range<usize>,
    /// The indices of h that it computes in the second stage.
    pub outputs: Range<usize>,
    /// They cover its column blocks, in order.
    pub block_rows: Vec<BlockRow>,
    /// Whether some block row has both a lower and an upper part.
    pub has_interior_block_rows: bool,
    /// The fewest units whose interleaved gates fill whole panels. Ranks split at multiples of it.
    pub unit_alignment: usize,
    /// Ranks split the indices of h at multiples of this in the second stage.
    pub output_alignment: usize,
    /// The fewest column blocks that fill whole panels. Threads split at multiples of it.
    pub column_block_alignment: usize,
}

impl ShardLayout {
    pub fn whole(descriptor: &Descriptor) -> Self {
        let (hidden_size, structure) = (descriptor.settings.hidden_size, descriptor.structure);
        let (lanes, nr) = (descriptor.backend.lanes(), descriptor.backend.nr());
        let gate_count = structure.first_stage_gate_count();
        let unit_alignment = nr / gcd(gate_count, nr / lanes);
        let to_block_row = |units: Range<usize>, diagonal| BlockRow {
            column_blocks: units.start.div_ceil(lanes)..units.end.div_ceil(lanes),
            diagonal,
        };
        let block_rows: Vec<_> = if structure.second_stage.is_some() {
            // No element of h is known before the first stage is complete, so steps cannot be fused.
            vec![to_block_row(0..hidden_size, 0..descriptor.h_size())]
        } else {
            let count = select_block_row_count(hidden_size, descriptor.backend);
            let partitioner = RangePartitioner::new(0..hidden_size, nr);
            let parts = (0..count).map(|index| partitioner.part(count, index));
            parts.map(|units| to_block_row(units.clone(), units)).collect()
        };
        Self {
            lanes,
            nr,
            gate_count,
            axis: None,
            units: 0..hidden_size,
            gates: 0..gate_count,
            outputs: 0..descriptor.h_size(),
            has_interior_block_rows: block_rows.len() > 2,
            block_rows,
            unit_alignment,
            // The candidate stage reads z, which only the rank that owns the unit has.
            output_alignment: if structure.has_candidate_stage() { unit_alignment } else { 1 },
            column_block_alignment: unit_alignment / lanes,
        }
    }

    /// The shard of `rank`. `self` is the whole cell.
    pub fn split(&self, axis: ShardAxis, rank: usize, rank_count: usize) -> Self {
        let select_part = |range: &Range<usize>, alignment| {
            RangePartitioner::new(range.clone(), alignment).part(rank_count, rank)
        };
        let outputs = select_part(&self.outputs, self.output_alignment);
        let mut shard = Self { axis: Some(axis), outputs, ..self.clone() };
        match axis {
            ShardAxis::Units => {
                shard.units = select_part(&self.units, self.unit_alignment);
                let first = shard.units.start.div_ceil(self.lanes);
                let count = shard.unit_block_count();
                let rebase = |block: usize| block.saturating_sub(first).min(count);
                for BlockRow { column_blocks, .. } in &mut shard.block_rows {
                    *column_blocks = rebase(column_blocks.start)..rebase(column_blocks.end);
                }
            }
            ShardAxis::Gates => {
                shard.gates = select_part(&self.gates, 1);
                shard.column_block_alignment = self.nr / self.lanes;
                let blocks_per_gate = shard.gate_width() / self.lanes;
                let repeat_for_gate = |index: usize| {
                    let offset = index * blocks_per_gate;
                    self.block_rows.iter().map(move |BlockRow { column_blocks, diagonal }| {
                        BlockRow {
                            column_blocks: offset + column_blocks.start..offset + column_blocks.end,
                            diagonal: diagonal.clone(),
                        }
                    })
                };
                shard.block_rows = (0..shard.gates.len()).flat_map(repeat_for_gate).collect();
            }
        }
        shard
    }

    #[inline]
    pub fn is_split_by_gates(&self) -> bool {
        self.axis == Some(ShardAxis::Gates)
    }

    #[inline]
    pub fn unit_block_count(&self) -> usize {
        (self.units.len() + self.lanes - 1) >> self.lanes.ilog2()
    }

    /// The units of some of the shard's unit blocks.
    #[inline]
    pub fn to_units(&self, unit_blocks: &Range<usize>) -> Range<usize> {
        let to_unit = |block: usize| self.units.end.min(self.units.start + block * self.lanes);
        to_unit(unit_blocks.start)..to_unit(unit_blocks.end)
    }

    /// The column count of one gate: whole vectors, or whole panels in a split by gates.
    #[inline]
    pub fn gate_width(&self) -> usize {
        if self.is_split_by_gates() {
            self.units.len().next_multiple_of(self.nr)
        } else {
            self.unit_block_count() * self.lanes
        }
    }

    /// The column count of all first-stage gates of the shard's units.
    #[inline]
    pub fn accumulator_width(&self) -> usize {
        self.gate_count * self.gate_width()
    }

    #[inline]
    pub fn accumulator_strides(&self) -> AccumulatorStrides {
        if self.is_split_by_gates() {
            AccumulatorStrides { unit_block: self.lanes, gate: self.gate_width() }
        } else {
            AccumulatorStrides { unit_block: self.gate_count * self.lanes, gate: self.lanes }
        }
    }

    /// The columns that the rank multiplies, within [`accumulator_width`](Self::accumulator_width).
    #[inline]
    pub fn columns(&self) -> Range<usize> {
        self.gates.start * self.gate_width()..self.gates.end * self.gate_width()
    }

    #[inline]
    pub fn column_block_width(&self) -> usize {
        self.accumulator_strides().unit_block
    }

    /// The number of column blocks that the rank multiplies.
    #[inline]
    pub fn column_block_count(&self) -> usize {
        self.block_rows.last().map_or(0, |block_row| block_row.column_blocks.end)
    }

    /// The column of the shard's first-stage matrices that holds a `gate` of a `unit`.
    pub fn column_index(&self, gate: usize, unit: usize) -> usize {
        let (strides, offset) = (self.accumulator_strides(), unit - self.units.start);
        let block_start = offset / self.lanes * strides.unit_block;
        block_start + (gate - self.gates.start) * strides.gate + offset % self.lanes
    }
}

fn select_block_row_count(hidden_size: usize, backend: Backend) -> usize {
    let balanced_count = (hidden_size / UNITS_PER_SQUARED_BLOCK_ROW_COUNT).isqrt();
    let max_count = hidden_size / MIN_BLOCK_ROW_UNITS.max(backend.nr());
    balanced_count.min(max_count).clamp(1, MAX_BLOCK_ROW_COUNT)
}
