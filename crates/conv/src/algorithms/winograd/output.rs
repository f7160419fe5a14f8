//! The output transform. Its horizontal pass turns the sums of a row of points into a row of pixels.
//! Its vertical pass turns those rows, through the epilogue, into outputs.

use super::axis_transform::{OutputRows, OutputTarget, StridedPtr, TransformBatch};
use super::exactness::ExactDivisor;
use super::plan::Plan;
use super::strip::Strip;
use super::tile::TiledFilter;
use crate::driver::Block;
use std::ops::Range;
use tilework_core::epilogue::TileEpilogue;

/// The output transform of some channels of a batch.
pub(super) struct OutputTransform<'a> {
    pub filter: &'a TiledFilter<'a>,
    pub plan: &'a Plan,
    pub block: &'a Block,
    /// Columns of the block's epilogue, at most the plan's `batch_channels`.
    pub channels: Range<usize>,
    /// If any window is empty, a mask for each sequence of the last pass: a column of a tile, or a tile
    /// that has one row of points. Bit `i` is set if the window of its output `i` is empty.
    pub empty_outputs: Option<&'a [u8]>,
}

impl OutputTransform<'_> {
    /// The horizontal pass, on the sums from `first_matrix` on. It writes the pixels of `tile_count`
    /// tiles to `row`.
    ///
    /// # Safety
    /// - `matrices` has the plan's `matrices_len`, and a matrix for each horizontal point from
    ///   `first_matrix` on. `tile_count` is within its batch.
    /// - `row` has the plan's `point_row_stride`.
    pub unsafe fn transform_row(
        &self,
        matrices: &[f32],
        first_matrix: usize,
        tile_count: usize,
        row: &mut [f32],
    ) {
        let (tile, layout, pixel_len) = (self.filter.tile, self.plan.sums, self.pixel_len());
        debug_assert!(tile_count * tile.outputs[1] * pixel_len <= row.len());
        let sums = matrices[layout.locate(first_matrix, 0)..].as_ptr();
        let source = StridedPtr::new(sums, layout.point_stride, layout.row_stride);
        let target = StridedPtr::new(row.as_mut_ptr(), pixel_len, tile.outputs[1] * pixel_len);
        // SAFETY: the rows of the sums and the pixels of `row` are whole vectors.
        unsafe {
            TransformBatch { source, sequence_count: tile_count, channel_count: pixel_len }
                .transform_outputs(
                    &self.filter.direct.shape,
                    [tile.points[1], tile.outputs[1]],
                    &OutputTarget::Scratch(target),
                )
        }
    }

    /// The vertical pass, from `rows` to the outputs of `strips`.
    ///
    /// # Safety
    /// - The block is valid, and the strips and the channels are part of it.
    /// - `rows` has each vertical point's result of [`Self::transform_row`] for the strips' tiles.
    pub unsafe fn store_columns(&self, rows: &[f32], strips: &[Strip]) {
        let (tile, pixel_len, [row_step, column_step]) =
            (self.filter.tile, self.pixel_len(), self.compute_output_steps());
        let source = StridedPtr::new(rows.as_ptr(), self.plan.point_row_stride, pixel_len);
        let mut first = 0;
        for &strip in strips {
            let [row_count, column_count] = strip.count_outputs(self.block, tile);
            // SAFETY: these rows and columns of the strip are outputs of the valid block.
            unsafe {
                self.store_sequences(
                    0,
                    source,
                    strip,
                    first..first + column_count,
                    row_count,
                    [column_step, row_step],
                )
            };
            first += strip.tile_count * tile.outputs[1];
        }
    }

    /// The whole transform of a tile that has one row of points: from the sums to the outputs of
    /// `strips`.
    ///
    /// # Safety
    /// - The block is valid, and the strips and the channels are part of it.
    /// - `matrices` has the plan's `matrices_len`, and the strips' tiles are within its batch.
    pub unsafe fn store_rows(&self, matrices: &[f32], strips: &[Strip]) {
        let (tile, layout, [_, step]) =
            (self.filter.tile, self.plan.sums, self.compute_output_steps());
        let (tile_width, sums) = (tile.outputs[1], matrices[layout.start..].as_ptr());
        let steps = [step.wrapping_mul(tile_width), step];
        let (source, mut first) =
            (StridedPtr::new(sums, layout.point_stride, layout.row_stride), 0);
        for &strip in strips {
            // The last tile may extend past the image.
            let last = strip.tile_count - 1;
            let last_width = strip.count_outputs(self.block, tile)[1] - last * tile_width;
            let whole_count = last + usize::from(last_width == tile_width);
            // SAFETY: these columns of the strip are outputs of the valid block.
            unsafe {
                self.store_sequences(
                    1,
                    source,
                    strip,
                    first..first + whole_count,
                    tile_width,
                    steps,
                );
                if whole_count == last {
                    let partial = strip.select(self.block, tile, last..last + 1);
                    self.store_sequences(
                        1,
                        source,
                        partial,
                        first + last..first + last + 1,
                        last_width,
                        steps,
                    );
                }
            }
            first += strip.tile_count;
        }
    }

    /// Transforms `sequences` along `axis`, and stores `output_count` outputs of each, from the first
    /// output of `strip` on. The steps are in rows of the epilogue.
    ///
    /// # Safety
    /// The sequences are readable in `source`, and those outputs are part of the valid block.
    #[inline]
    unsafe fn store_sequences(
        &self,
        axis: usize,
        source: StridedPtr,
        strip: Strip,
        sequences: Range<usize>,
        output_count: usize,
        [sequence_step, output_step]: [usize; 2],
    ) {
        let (tile, epilogue) =
            (self.filter.tile, self.block.epilogue_at(strip.sample, strip.first_output));
        let target = OutputTarget::Epilogue(OutputRows {
            epilogue: &epilogue.skip_columns(self.channels.start),
            sequence_step,
            output_step,
            divisor: ExactDivisor::of(tile),
            is_truncated: output_count < tile.outputs[axis],
            empty_outputs: self.empty_outputs.map_or(&[], |masks| &masks[sequences.clone()]),
        });
        let (source, sequence_count) = (source.skip_sequences(sequences.start), sequences.len());
        // SAFETY: the preconditions are the same.
        unsafe {
            TransformBatch { source, sequence_count, channel_count: self.channels.len() }
                .transform_outputs(
                    &self.filter.direct.shape,
                    [tile.points[axis], output_count],
                    &target,
                )
        }
    }

    /// The elements of a pixel between the passes: whole vectors.
    fn pixel_len(&self) -> usize {
        self.channels.len().next_multiple_of(self.filter.direct.shape.backend.lanes())
    }

    /// The rows of the epilogue between a tile's adjacent `[rows, columns]`.
    fn compute_output_steps(&self) -> [usize; 2] {
        let (strides, [rows, columns]) = (self.block.grid.output_strides, &self.block.grid.axes);
        [strides.row.wrapping_mul(rows.dilation()), strides.column.wrapping_mul(columns.dilation())]
    }
}
