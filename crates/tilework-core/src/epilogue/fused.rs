//! The stage that kernels apply to a tile in registers.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use crate::{Activation, RawMat};
use std::ptr;
use tilework_simd::{Simd, optimization_barrier};

/// What the macro-kernel needs of an in-register epilogue, for any accumulator and output type.
pub trait TileEpilogue: Copy {
    /// The type of the accumulators that it converts.
    type Accumulator;

    /// The epilogue whose column 0 is this one's `column`.
    fn skip_columns(self, column: usize) -> Self;
    /// The epilogue for one K block. The blocks of a reduction run in order.
    fn for_k_block(self, is_first: bool, is_last: bool) -> Self;
}

/// The limits of an activation that is a clamp.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClampRange {
    /// The lowest output.
    pub min: f32,
    /// The highest output.
    pub max: f32,
}

impl ClampRange {
    /// The range that changes no value.
    pub const UNBOUNDED: Self = Self { min: f32::NEG_INFINITY, max: f32::INFINITY };

    /// The range of `activation`, if it is a ReLU or a clamp.
    #[inline]
    pub fn of(activation: &Activation) -> Option<Self> {
        match *activation {
            Activation::Relu => Some(Self { min: 0.0, max: f32::INFINITY }),
            Activation::Clamp { min, max } => Some(Self { min, max }),
            _ => None,
        }
    }
}

/// The output elements of a register tile of `MR` rows.
#[derive(Clone, Copy, Debug)]
pub struct TilePosition<const MR: usize> {
    /// The output row of each tile row. Entries from `row_count` on repeat an earlier entry.
    pub rows: [usize; MR],
    /// The number of distinct rows.
    pub row_count: usize,
    /// The output column of the first lane.
    pub column: usize,
    /// The number of lanes in each row's last vector that are output columns.
    pub last_lanes: usize,
}

/// `output[i][j] = clamp(alpha · accumulator + column_bias[j] + row_bias[i] + beta · addend[i][j])`.
#[derive(Clone, Copy, Debug)]
pub struct FusedEpilogue {
    /// Row 0 and column 0 of the output. It is read only if it is also the addend.
    pub output: *mut f32,
    /// The output's row stride, in elements.
    pub output_stride: isize,
    /// The factor of the accumulators.
    pub alpha: f32,
    /// The factors of [`Self::scale_columns`]. Nothing else reads them.
    pub column_scale: *const f32,
    /// One value for each column, or null.
    pub column_bias: *const f32,
    /// One value for each row, or null.
    pub row_bias: *const f32,
    /// A matrix to add, or null.
    pub addend: *const f32,
    /// The addend's row stride, in elements.
    pub addend_stride: isize,
    /// The factor of the addend.
    pub beta: f32,
    /// The limits of the result.
    pub clamp: Option<ClampRange>,
    /// Whether the output and the addend are too large for L2, so that kernels prefetch them.
    pub exceeds_l2: bool,
}

/// `pointer + offset`, or null if `pointer` is null.
#[inline(always)]
fn offset_optional(pointer: *const f32, offset: isize) -> *const f32 {
    if pointer.is_null() { pointer } else { pointer.wrapping_offset(offset) }
}

impl TileEpilogue for FusedEpilogue {
    type Accumulator = f32;

    #[inline]
    fn skip_columns(self, column: usize) -> Self {
        Self {
            output: self.output.wrapping_add(column),
            column_scale: self.column_scale.wrapping_add(column),
            column_bias: offset_optional(self.column_bias, column as isize),
            addend: offset_optional(self.addend, column as isize),
            ..self
        }
    }

    /// The first block adds the biases and the addend, later blocks accumulate into the output, and
    /// the last one clamps.
    #[inline]
    fn for_k_block(self, is_first: bool, is_last: bool) -> Self {
        let clamp = self.clamp.filter(|_| is_last);
        if is_first {
            return Self { clamp, ..self };
        }
        Self {
            column_bias: ptr::null(),
            row_bias: ptr::null(),
            addend: self.output,
            addend_stride: self.output_stride,
            beta: 1.0,
            clamp,
            ..self
        }
    }
}

impl FusedEpilogue {
    /// Stores the accumulators unchanged.
    #[inline]
    pub fn new(output: *mut f32, output_stride: isize) -> Self {
        Self {
            output,
            output_stride,
            alpha: 1.0,
            column_scale: ptr::null(),
            column_bias: ptr::null(),
            row_bias: ptr::null(),
            addend: ptr::null(),
            addend_stride: 0,
            beta: 1.0,
            clamp: None,
            exceeds_l2: false,
        }
    }

    /// Whether it stores the accumulators unchanged.
    #[inline(always)]
    pub fn is_identity(&self) -> bool {
        let has_no_addend =
            self.column_bias.is_null() & self.row_bias.is_null() & self.addend.is_null();
        has_no_addend & (self.alpha == 1.0) & self.clamp.is_none()
    }

    /// Adds `beta` times a matrix with contiguous rows.
    #[inline]
    pub fn set_addend(&mut self, addend: RawMat, beta: f32) {
        (self.addend, self.addend_stride, self.beta) = (addend.start, addend.row_stride, beta);
    }

    /// The epilogue whose row 0 is this one's `row`.
    #[inline]
    pub fn skip_rows(self, row: usize) -> Self {
        Self {
            output: self.output.wrapping_offset(self.output_stride.wrapping_mul(row as isize)),
            row_bias: offset_optional(self.row_bias, row as isize),
            addend: offset_optional(self.addend, self.addend_stride.wrapping_mul(row as isize)),
            ..self
        }
    }

    /// The epilogue whose row `i` is this one's row `first + i * step`. With a row bias, `step` is 1.
    #[inline]
    pub fn select_rows(self, first: usize, step: usize) -> Self {
        debug_assert!(step == 1 || self.row_bias.is_null());
        Self {
            output_stride: self.output_stride.wrapping_mul(step as isize),
            addend_stride: self.addend_stride.wrapping_mul(step as isize),
            ..self.skip_rows(first)
        }
    }

    /// Multiplies each column of a tile by its scale.
    ///
    /// # Safety
    /// The columns of `position` are readable in `column_scale`.
    #[inline(always)]
    pub unsafe fn scale_columns<S: Simd, const MR: usize, const NV: usize>(
        &self,
        simd: S,
        tile: &mut [[S::Vector; NV]; MR],
        position: &TilePosition<MR>,
    ) {
        for v in 0..NV {
            let source = self.column_scale.wrapping_add(position.column + v * S::LANES);
            let lane_count = if v + 1 == NV { position.last_lanes } else { S::LANES };
            // SAFETY: these lanes are columns of the tile.
            let scale = unsafe { simd.load_up_to(source, lane_count) };
            for i in 0..MR {
                tile[i][v] = simd.mul(tile[i][v], scale);
            }
        }
    }

    /// Stores a tile of i32 words. Of the epilogue's terms it adds only the addend, as i32 words too.
    ///
    /// # Safety
    /// As for [`Self::store_tile`].
    #[inline(always)]
    pub unsafe fn store_integer_tile<S: Simd, const MR: usize, const NV: usize>(
        &self,
        simd: S,
        mut tile: [[S::Vector; NV]; MR],
        position: &TilePosition<MR>,
    ) {
        debug_assert!(Self { addend: ptr::null(), ..*self }.is_identity() && self.beta == 1.0);
        // SAFETY: the preconditions are the same.
        unsafe {
            self.combine_with_addend(
                simd,
                &mut tile,
                position,
                #[inline(always)]
                |sum, addend| {
                    simd.cast_to_float(
                        simd.add_int(simd.cast_to_int(sum), simd.cast_to_int(addend)),
                    )
                },
            );
            Self::new(self.output, self.output_stride).store_tile(simd, tile, position)
        }
    }

    /// If there is an addend, replaces each vector of `tile` with `combine(vector, addend)`.
    ///
    /// # Safety
    /// The elements at `position` are readable in the addend, unless it is null.
    #[inline(always)]
    unsafe fn combine_with_addend<S: Simd, const MR: usize, const NV: usize>(
        &self,
        simd: S,
        tile: &mut [[S::Vector; NV]; MR],
        position: &TilePosition<MR>,
        combine: impl Fn(S::Vector, S::Vector) -> S::Vector,
    ) {
        if !self.addend.is_null() {
            let start = self.addend.wrapping_add(position.column);
            let stride = optimization_barrier(self.addend_stride);
            for i in 0..MR {
                let source = start.wrapping_offset(position.rows[i] as isize * stride);
                for v in 0..NV {
                    let lane_count = if v + 1 == NV { position.last_lanes } else { S::LANES };
                    // SAFETY: these lanes are columns of the tile, in one of its rows.
                    let addend = unsafe { simd.load_up_to(source.add(v * S::LANES), lane_count) };
                    tile[i][v] = combine(tile[i][v], addend);
                }
            }
        }
    }

    /// Applies the epilogue to a tile of `MR` rows by `NV` vectors, and stores it.
    ///
    /// # Safety
    /// - The elements at `position` are writable in the output, and readable in each of the biases
    ///   and the addend that is not null.
    /// - `position.last_lanes` is at most `S::LANES`.
    #[inline(always)]
    pub unsafe fn store_tile<S: Simd, const MR: usize, const NV: usize>(
        &self,
        simd: S,
        mut tile: [[S::Vector; NV]; MR],
        position: &TilePosition<MR>,
    ) {
        let TilePosition { ref rows, row_count, column, last_lanes } = *position;
        debug_assert!(last_lanes <= S::LANES && row_count <= MR);
        let lane_count = |v: usize| if v + 1 == NV { last_lanes } else { S::LANES };
        if self.alpha != 1.0 {
            for i in 0..MR {
                for v in 0..NV {
                    tile[i][v] = simd.mul(tile[i][v], simd.splat(self.alpha));
                }
            }
        }
        if !self.column_bias.is_null() {
            for v in 0..NV {
                let source = self.column_bias.wrapping_add(column + v * S::LANES);
                // SAFETY: these lanes are columns of the tile.
                let bias = unsafe { simd.load_up_to(source, lane_count(v)) };
                for i in 0..MR {
                    tile[i][v] = simd.add(tile[i][v], bias);
                }
            }
        }
        if !self.row_bias.is_null() {
            for i in 0..MR {
                // SAFETY: `rows[i]` is a row of the tile.
                let bias = simd.splat(unsafe { *self.row_bias.add(rows[i]) });
                for v in 0..NV {
                    tile[i][v] = simd.add(tile[i][v], bias);
                }
            }
        }
        // SAFETY: the preconditions are the same.
        unsafe {
            self.combine_with_addend(
                simd,
                &mut tile,
                position,
                #[inline(always)]
                |sum, addend| simd.mul_add(addend, simd.splat(self.beta), sum),
            )
        };
        if let Some(ClampRange { min, max }) = self.clamp {
            for i in 0..MR {
                for v in 0..NV {
                    tile[i][v] = simd.clamp(tile[i][v], min, max);
                }
            }
        }
        // SAFETY: both branches store only elements at `position`.
        unsafe {
            if last_lanes == S::LANES {
                // Rows are stored in reverse order, so a repeated row is overwritten by its first
                // occurrence, and whole vectors need no test.
                let whole = TilePosition { row_count: MR, last_lanes: S::LANES, ..*position };
                self.store_rows(simd, &tile, &whole);
            } else {
                self.store_rows(simd, &tile, position);
            }
        }
    }

    /// # Safety
    /// The elements at `position` are writable in the output.
    #[inline(always)]
    unsafe fn store_rows<S: Simd, const MR: usize, const NV: usize>(
        &self,
        simd: S,
        tile: &[[S::Vector; NV]; MR],
        position: &TilePosition<MR>,
    ) {
        let start = self.output.wrapping_add(position.column);
        let stride = optimization_barrier(self.output_stride);
        for i in (0..MR).rev() {
            if i < position.row_count {
                let target = start.wrapping_offset(position.rows[i] as isize * stride);
                for v in 0..NV {
                    let lane_count = if v + 1 == NV { position.last_lanes } else { S::LANES };
                    // SAFETY: these lanes are columns of the tile, in one of its rows.
                    unsafe { simd.store_up_to(target.add(v * S::LANES), lane_count, tile[i][v]) };
                }
            }
        }
    }
}
