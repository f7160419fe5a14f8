//! The interface of a micro-kernel, for any element type.

use bytemuck::{Pod, Zeroable};
use std::num::NonZero;
use tilework_core::RawMat;
use tilework_core::epilogue::TileEpilogue;

/// A family of register-tiled kernels for one instruction set and one format of B.
pub trait MicroKernel {
    /// The element type of A.
    type Lhs: Copy;
    /// The element type of B, after any widening from its stored format.
    type Rhs: Copy;
    /// The type in which products are summed.
    type Accumulator;
    /// Converts a tile of accumulators to outputs.
    type Epilogue: TileEpilogue<Accumulator = Self::Accumulator>;
    /// The number of consecutive k that one instruction reduces. K blocks start at multiples of it.
    const KR: usize;

    /// The row count of the main register tile.
    fn mr(&self) -> usize;
    /// The column count of the main register tile. N blocks start at multiples of it.
    fn nr(&self) -> usize;

    /// Computes the [formula](super) for all rows and columns of `args`, and applies the epilogue.
    ///
    /// # Safety
    /// - Every element of A and B that the formula names is readable, and so is the padding of B's
    ///   panels. B is in this kernel's format.
    /// - The indirection buffer is empty, or has `row_count` entries.
    /// - The epilogue's operands are readable for these rows and columns.
    /// - The output's elements are writable and distinct. They overlap no other operand, except
    ///   that the epilogue may read the element that it writes.
    unsafe fn multiply(&mut self, args: &KernelArgs<'_, Self::Lhs, Self::Rhs, Self::Epilogue>);
}

/// A part of the reduction that is contiguous in a row of A and in B.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Segment {
    /// Its offset from the start of A's row, in elements.
    pub lhs_offset: isize,
    /// Its first row of B, counted from the start of the K block.
    pub rhs_row: usize,
    /// Its length.
    pub len: usize,
}

/// An entry of an indirection buffer. In a convolution, an input and an output pixel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct RowOffsets {
    /// The row of A.
    pub lhs_row: usize,
    /// The row of the output, and of the epilogue's other matrices.
    pub output_row: usize,
}

/// Rows of a GEMM that reduce over the same segments.
#[derive(Clone, Copy, Debug)]
pub struct RowGroup<'a, Lhs, Epilogue> {
    /// The number of rows.
    pub row_count: usize,
    /// The start of A's row 0.
    pub lhs: *const Lhs,
    /// A's row stride, in elements.
    pub lhs_stride: isize,
    /// Whether A is too large for L2, so that kernels read it in long sequential streams.
    pub lhs_exceeds_l2: bool,
    /// The rows to compute. If it is empty, they are `0..row_count` in both A and the output.
    pub indirection: &'a [RowOffsets],
    /// What to reduce over.
    pub segments: &'a [Segment],
    /// The output, and what is applied to it.
    pub epilogue: Epilogue,
}

impl<'a, Lhs, Epilogue> RowGroup<'a, Lhs, Epilogue> {
    /// All rows of a matrix whose rows are contiguous.
    #[inline]
    pub fn of_matrix(matrix: RawMat<Lhs>, segments: &'a [Segment], epilogue: Epilogue) -> Self {
        Self {
            row_count: matrix.row_count,
            lhs: matrix.start,
            lhs_stride: matrix.row_stride,
            lhs_exceeds_l2: false,
            indirection: &[],
            segments,
            epilogue,
        }
    }
}

/// B as panels of columns, each stored row by row.
#[derive(Clone, Copy, Debug)]
pub struct Panels<Rhs> {
    /// Row 0 of panel 0.
    pub start: *const Rhs,
    /// The row stride, in bytes.
    pub row_stride: isize,
    /// The panel stride, in bytes.
    pub panel_stride: isize,
    /// The base-2 logarithm of a whole panel's column count.
    pub log2_width: u32,
}

impl<Rhs> Panels<Rhs> {
    /// The submatrix from `row` and `column` on. `column` is the first of a panel.
    #[inline]
    pub fn skip(self, row: usize, column: usize) -> Self {
        let row_offset = self.row_stride.wrapping_mul(row as isize);
        let panel_offset = self.panel_stride.wrapping_mul((column >> self.log2_width) as isize);
        Self {
            start: self.start.wrapping_byte_offset(row_offset.wrapping_add(panel_offset)),
            ..self
        }
    }
}

/// The arguments of one micro-kernel call.
#[derive(Clone, Copy, Debug)]
pub struct KernelArgs<'a, Lhs, Rhs, Epilogue> {
    /// A and the output.
    pub rows: RowGroup<'a, Lhs, Epilogue>,
    /// B.
    pub rhs: Panels<Rhs>,
    /// The number of columns.
    pub column_count: usize,
    /// The offset in bytes from B to a block of the same shape. The kernel prefetches that block at
    /// an even rate.
    pub prefetch_offset: Option<NonZero<isize>>,
}
