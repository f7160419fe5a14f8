//! Runs of horizontally adjacent tiles, and the input pixels under them.

use super::tile::Tile;
use crate::driver::{Block, div_ceil_by_step};
use bytemuck::{Pod, Zeroable};
use im2col::Axis;
use std::ops::Range;

/// Horizontally adjacent tiles of a block. A tile's outputs are one dilation apart, so a dilated
/// image consists of interleaved sub-grids, and a strip stays on one of them.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Strip {
    pub sample: usize,
    /// The `[row, column]` of its first output.
    pub first_output: [usize; 2],
    pub tile_count: usize,
}

/// A rectangle of input pixels, which may extend into the padding.
#[derive(Clone, Debug)]
pub(super) struct Patch {
    pub start: *const f32,
    /// The `[row, column]` strides, in elements.
    pub strides: [isize; 2],
    pub size: [usize; 2],
    /// Its rows and columns that are inside the image.
    pub valid: [Range<usize>; 2],
}

/// The number of tiles that cover `image_count` outputs of `size`, with the dilations of `axes`.
pub(super) fn count_tiles(
    tile: Tile,
    image_count: usize,
    size: [usize; 2],
    axes: &[Axis; 2],
) -> usize {
    (0..2).fold(image_count, |count, axis| {
        let (len, dilation) = (size[axis], axes[axis].dilation());
        let period = tile.outputs[axis].saturating_mul(dilation);
        count.saturating_mul(len / period * dilation + (len % period).min(dilation))
    })
}

/// Calls `visit` with the rows of tiles that cover `block`: sub-grid by sub-grid, from the top.
#[inline]
pub(super) fn for_each_strip(block: &Block, tile: Tile, mut visit: impl FnMut(Strip)) {
    let [rows, columns] = &block.grid.axes;
    for sample in 0..block.grid.batch {
        for first_y in 0..rows.dilation().min(rows.output()) {
            for x in 0..columns.dilation().min(columns.output()) {
                let tile_count =
                    (columns.output() - x).div_ceil(tile.outputs[1] * columns.dilation());
                for y in (first_y..rows.output()).step_by(tile.outputs[0] * rows.dilation()) {
                    visit(Strip { sample, first_output: [y, x], tile_count });
                }
            }
        }
    }
}

impl Strip {
    /// The strip of some of the `tiles`.
    #[inline]
    pub fn select(self, block: &Block, tile: Tile, tiles: Range<usize>) -> Self {
        let [y, x] = self.first_output;
        let x = x + tiles.start * tile.outputs[1] * block.grid.axes[1].dilation();
        Self { first_output: [y, x], tile_count: tiles.len(), ..self }
    }

    /// The number of the strip's `[rows, columns]` that are outputs of `block`. Its last row and last
    /// tile may extend past them.
    #[inline]
    pub fn count_outputs(self, block: &Block, tile: Tile) -> [usize; 2] {
        let size = [tile.outputs[0], self.tile_count * tile.outputs[1]];
        [0, 1].map(|i| {
            let axis = &block.grid.axes[i];
            div_ceil_by_step(axis.output() - self.first_output[i], axis.dilation()).min(size[i])
        })
    }

    /// The pixels that the tiles read, from `channel` on.
    #[inline]
    pub fn locate_patch(self, block: &Block, tile: Tile, channel: usize) -> Patch {
        let axes = &block.grid.axes;
        let cells = [tile.points[0], tile.count_cells(self.tile_count)];
        let size = [0, 1].map(|i| cells[i] * tile.stride[i]);
        let corner = [0, 1].map(|i| axes[i].position(self.first_output[i], 0));
        let valid = [0, 1].map(|i| {
            let count_before = |position: isize| {
                div_ceil_by_step((position - corner[i]).max(0) as usize, axes[i].dilation())
                    .min(size[i])
            };
            count_before(0)..count_before(axes[i].input() as isize)
        });
        let strides = [[axes[0].dilation() as isize, 0], [0, axes[1].dilation() as isize]]
            .map(|step| block.grid.input_strides.offset(0, step));
        Patch { start: block.input_at(self.sample, corner, channel), strides, size, valid }
    }
}

impl Patch {
    #[inline]
    pub fn has_padding(&self) -> bool {
        self.valid[0].len() < self.size[0] || self.valid[1].len() < self.size[1]
    }

    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> *const f32 {
        let row_start = self.start.wrapping_offset(self.strides[0].wrapping_mul(row as isize));
        row_start.wrapping_offset(self.strides[1].wrapping_mul(column as isize))
    }
}
