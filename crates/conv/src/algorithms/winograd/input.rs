//! The input transform. Its vertical pass turns a strip's pixels into a row of pixels for each
//! vertical point. Its horizontal pass turns such a row into rows of its points' matrices.

use super::axis_transform::{StridedPtr, TransformBatch};
use super::plan::Plan;
use super::strip::{Patch, Strip};
use super::tile::TiledFilter;
use crate::driver::div_ceil_by_step;
use std::ops::Range;

/// A strip at one vertical point: a row of pixels for each row of a cell. Strides are in elements.
#[derive(Clone, Copy)]
pub(super) struct PixelRows {
    pub start: *const f32,
    pub row_stride: usize,
    /// The pixels of a cell's row are contiguous.
    pub cell_stride: isize,
    /// Whether these are the image's own pixels.
    is_in_place: bool,
}

impl PixelRows {
    /// The rows that [`transform_columns`] has written at `start`, for `tile_count` tiles.
    #[inline]
    pub fn describe_transformed(
        filter: &TiledFilter<'_>,
        start: *const f32,
        tile_count: usize,
    ) -> Self {
        let cell_len = filter.tile.stride[1] * filter.direct.shape.inputs;
        let row_stride = filter.tile.count_cells(tile_count) * cell_len;
        Self { start, row_stride, cell_stride: cell_len as isize, is_in_place: false }
    }

    /// The pixels of `patch` themselves, if the vertical pass would only copy them.
    #[inline]
    pub fn describe_in_place(filter: &TiledFilter<'_>, patch: &Patch) -> Option<Self> {
        let is_copy = patch.size[0] == 1 && filter.tile.stride[1] == 1 && !patch.has_padding();
        is_copy.then_some(Self {
            start: patch.start,
            row_stride: 0,
            cell_stride: patch.strides[1],
            is_in_place: true,
        })
    }
}

/// The vertical pass. It writes the [`PixelRows`] of each vertical point, from `target` on and
/// `plan.point_row_stride` apart. Returns the bits of the largest absolute input.
///
/// # Safety
/// - The filter's input channels are readable at the patch's valid pixels.
/// - Those rows are writable for the patch's columns.
pub(super) unsafe fn transform_columns(
    filter: &TiledFilter<'_>,
    plan: &Plan,
    patch: &Patch,
    target: *mut f32,
) -> u32 {
    let mut max_bits = 0;
    let (tile, shape) = (filter.tile, &filter.direct.shape);
    let ([valid_rows, valid_columns], cell_height) = (patch.valid.clone(), tile.stride[0]);
    let [valid_start, valid_end, row_len] =
        [valid_columns.start, valid_columns.end, patch.size[1]].map(|index| index * shape.inputs);
    for cell_row in 0..cell_height {
        let target = target.wrapping_add(cell_row * row_len);
        for padding in [0..valid_start, valid_end..row_len] {
            for point in 0..if padding.is_empty() { 0 } else { tile.points[0] } {
                let start = target.wrapping_add(point * plan.point_row_stride + padding.start);
                // SAFETY: the padding is part of this point's row.
                unsafe { start.write_bytes(0, padding.len()) };
            }
        }
        let source = StridedPtr {
            start: patch.at(cell_row, valid_columns.start).cast_mut(),
            point_stride: patch.strides[0].wrapping_mul(cell_height as isize),
            sequence_stride: patch.strides[1],
        };
        let batch = TransformBatch {
            source,
            sequence_count: valid_columns.len(),
            channel_count: shape.inputs,
        };
        let target =
            StridedPtr::new(target.wrapping_add(valid_start), plan.point_row_stride, shape.inputs);
        let count_points_before =
            |row: usize| div_ceil_by_step(row.saturating_sub(cell_row), cell_height);
        let valid_points =
            count_points_before(valid_rows.start)..count_points_before(valid_rows.end);
        // SAFETY: only valid pixels are read, and the target is inside the rows.
        max_bits = max_bits.max(unsafe {
            batch.merge_if_contiguous().transform_pixels(
                shape,
                tile.points[0],
                valid_points,
                target,
            )
        });
    }
    max_bits
}

/// The horizontal pass. It writes rows `tiles` of the input matrices from `first_matrix` on. If the
/// pixels are in place, it returns the bits of their largest absolute input.
///
/// # Safety
/// - `pixels` are readable for `tiles.len()` tiles.
/// - `matrices` has the plan's `matrices_len`. `tiles` are within its batch, and it has a matrix for
///   each horizontal point from `first_matrix` on.
pub(super) unsafe fn transform_row(
    filter: &TiledFilter<'_>,
    plan: &Plan,
    pixels: PixelRows,
    tiles: Range<usize>,
    first_matrix: usize,
    matrices: &mut [f32],
) -> u32 {
    debug_assert!(tiles.end <= plan.batch_tiles && matrices.len() >= plan.matrices_len);
    let (tile, shape, layout) = (filter.tile, &filter.direct.shape, plan.inputs);
    // A cell's row is contiguous, and so takes one pass.
    let (run_len, split_count) = (tile.stride[1] * shape.inputs, tile.parts[1] / tile.stride[1]);
    let mut block = matrices.as_mut_ptr().wrapping_add(layout.locate(first_matrix, tiles.start));
    let (mut column, mut max_bits, point_count) = (0, 0, tile.points[1]);
    for run in 0..tile.stride[0] * split_count {
        let first_cell = if split_count > 1 { tile.locate_part(1, run) } else { 0 };
        let start = match split_count {
            1 => pixels.start.wrapping_add(run * pixels.row_stride),
            _ => pixels.start.wrapping_offset(pixels.cell_stride.wrapping_mul(first_cell as isize)),
        };
        let valid_count = point_count.min(tile.count_cells(1) - first_cell);
        let mut channel = 0;
        while channel < run_len {
            let source = StridedPtr {
                start: start.wrapping_add(channel).cast_mut(),
                point_stride: pixels.cell_stride,
                sequence_stride: pixels.cell_stride.wrapping_mul(tile.outputs[1] as isize),
            };
            let channel_count = (run_len - channel).min(plan.kc - column);
            let target =
                StridedPtr::new(block.wrapping_add(column), layout.point_stride, layout.row_stride);
            let batch = TransformBatch { source, sequence_count: tiles.len(), channel_count };
            // SAFETY: the source is inside `pixels`, and the target inside one K block of the matrices.
            unsafe {
                if pixels.is_in_place || valid_count < point_count {
                    let bits = batch.transform_pixels(shape, point_count, 0..valid_count, target);
                    max_bits = max_bits.max(bits);
                } else {
                    batch.transform_inputs(shape, point_count, target);
                }
            }
            (channel, column) = (channel + channel_count, column + channel_count);
            if column == plan.kc {
                (block, column) = (block.wrapping_add(plan.input_block_stride), 0);
            }
        }
    }
    max_bits
}

/// The horizontal pass of a batch of `strips` at one vertical point, into the first matrices.
///
/// # Safety
/// - `pixels` has the strips' [`PixelRows`] at that point, one after another.
/// - `matrices` has the plan's `matrices_len`, and the strips' tiles are within its batch.
pub(super) unsafe fn transform_strip_rows(
    filter: &TiledFilter<'_>,
    plan: &Plan,
    strips: &[Strip],
    pixels: &[f32],
    matrices: &mut [f32],
) {
    let (mut start, mut first_tile) = (pixels.as_ptr(), 0);
    for &Strip { tile_count, .. } in strips {
        let pixels = PixelRows::describe_transformed(filter, start, tile_count);
        // SAFETY: these are the strip's pixels and its rows of the batch.
        unsafe {
            transform_row(filter, plan, pixels, first_tile..first_tile + tile_count, 0, matrices)
        };
        start = start.wrapping_add(filter.tile.stride[0] * pixels.row_stride);
        first_tile += tile_count;
    }
}
