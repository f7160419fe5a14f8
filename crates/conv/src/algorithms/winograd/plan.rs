//! How many tiles and channels go through the three stages at once: plain arithmetic.

use super::on_the_fly;
use super::range_check::{MAX_STRIP_COLUMNS, MAX_STRIP_TILES};
use super::tile::Tile;
use crate::filter::PackedFilter;
use gemm_pack::kernel::FloatKernel;
use tilework_core::CpuProfile;
use tilework_core::memory::pad_leading_dimension;
use tilework_core::parallel::RangePartitioner;

/// The limit on the transformed inputs of one batch, unless it is a single register tile high.
const MAX_BATCH_BYTES: usize = 3584 << 10;
/// The limit on the tiles of one batch.
const MAX_BATCH_TILES: usize = 16 * FloatKernel::MR;
/// The number of tiles that amortises one pass over cached weights that are not in L2.
const MIN_BATCH_TILES: usize = 5 * FloatKernel::MR;
const ELEMENT_BYTES: usize = size_of::<f32>();

/// The choices that depend only on the layer and the image size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Schedule {
    /// The length of a K block, which determines the summation order.
    pub kc: usize,
    /// Whether the transformed filters are read from the cache.
    pub is_cached: bool,
}

impl Schedule {
    pub fn new(filter: &PackedFilter, tile: Tile, max_kc: usize, is_cached: bool) -> Self {
        /// The size of one tap's block of a panel on the fly. A row's polynomial then stays in L1.
        const BLOCK_BYTES: usize = 8 << 10;
        /// A shorter K block would not amortise its accumulators.
        const MIN_KC: usize = 64;
        let on_the_fly_kc = (BLOCK_BYTES / ELEMENT_BYTES / filter.shape.backend.nr()).max(MIN_KC);
        let max_kc = if is_cached { max_kc } else { max_kc.min(on_the_fly_kc) };
        let depth = RangePartitioner::new(0..tile.depth(&filter.shape), FloatKernel::KC_ALIGNMENT);
        Self { kc: depth.longest_chunk(max_kc), is_cached }
    }
}

/// The layout of one matrix for each point, with a row for each tile. Strides are in elements.
#[derive(Clone, Copy, Debug)]
pub(super) struct PointMatrices {
    /// The offset of the first matrix in the scratch.
    pub start: usize,
    pub row_stride: usize,
    pub point_stride: usize,
}

impl PointMatrices {
    /// The offset of `row` of matrix `matrix` in the scratch.
    #[inline(always)]
    pub fn locate(&self, matrix: usize, row: usize) -> usize {
        self.start + matrix * self.point_stride + row * self.row_stride
    }
}

/// The block sizes and the scratch layout for all blocks of a call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub kc: usize,
    /// The most columns in a block of cached weights.
    pub nc: usize,
    /// The most tiles in a batch.
    pub batch_tiles: usize,
    /// The most output channels whose sums are held at once.
    pub batch_channels: usize,
    /// The most tiles in a strip, so that its pixels stay in L2 after the range check.
    pub strip_tiles: usize,
    /// Whether each row of points goes through its horizontal passes and its products before the next.
    /// The scratch then holds the matrices of one row, which stay in L2.
    pub runs_row_by_row: bool,
    /// The first K block of the transformed inputs, and the stride between K blocks.
    pub inputs: PointMatrices,
    pub input_block_stride: usize,
    pub sums: PointMatrices,
    /// The length of the scratch that holds `inputs` and `sums`.
    pub matrices_len: usize,
    /// The length of the scratch between the passes of any transform.
    pub intermediate_len: usize,
    /// The stride between the vertical points' rows of pixels in that scratch, in elements.
    pub point_row_stride: usize,
}

/// The most tiles whose transformed inputs meet the workspace limit.
pub(super) fn limit_batch_tiles(tile: Tile, depth: usize) -> usize {
    (MAX_BATCH_BYTES / (tile.point_count() * depth * ELEMENT_BYTES))
        .clamp(FloatKernel::MR, MAX_BATCH_TILES)
}

impl Plan {
    /// For blocks of up to `tile_count` tiles and `channel_count` output channels.
    pub fn new(
        profile: &CpuProfile,
        filter: &PackedFilter,
        tile: Tile,
        schedule: Schedule,
        tile_count: usize,
        channel_count: usize,
    ) -> Self {
        let (shape, Schedule { kc, is_cached }) = (&filter.shape, schedule);
        let (backend, point_count, depth) = (shape.backend, tile.point_count(), tile.depth(shape));
        let outputs = shape.outputs.min(channel_count);

        let (lanes, nr) = (backend.lanes(), backend.nr());

        // Every batch reads all the weights, so it is as large as one row of points allows in L2.
        let row_len = tile.points[1] * depth.max(outputs.next_multiple_of(lanes));
        let l2_tiles = profile.l2_bytes / 8 / (row_len * ELEMENT_BYTES);
        let max_tiles = if is_cached { l2_tiles.max(MIN_BATCH_TILES) } else { MAX_BATCH_TILES };
        let max_tiles = max_tiles.min(limit_batch_tiles(tile, depth));
        let batch_tiles =
            RangePartitioner::new(0..tile_count, FloatKernel::MR).longest_chunk(max_tiles).max(1);
        let batch_channels = outputs.min(if is_cached {
            (MAX_BATCH_BYTES / (point_count * batch_tiles * ELEMENT_BYTES) / nr).max(1) * nr
        } else {
            // More tiles leave L2, and need more columns to amortise reading them.
            if batch_tiles <= 2 * FloatKernel::MR { nr } else { nr.max(32) }
        });
        let is_single_pass = is_cached && batch_channels == outputs;
        let runs_row_by_row = is_single_pass && tile.points[0] > 1;
        let matrix_count = if runs_row_by_row { tile.points[1] } else { point_count };

        let sum_stride = match batch_channels.next_multiple_of(if is_cached { lanes } else { nr }) {
            len if len.is_multiple_of(256) => pad_leading_dimension(len),
            len => len,
        };
        let point_stride = pad_leading_dimension(batch_tiles * sum_stride);
        let mut sums = PointMatrices { start: 0, row_stride: sum_stride, point_stride };
        let (row_stride, block_count) = (kc.min(depth).next_multiple_of(lanes), depth.div_ceil(kc));
        let block_len = pad_leading_dimension(batch_tiles * row_stride);
        // The inputs are in the order in which the products read them.
        let (point_stride, input_block_stride) = match is_cached {
            true => (pad_leading_dimension(block_count * block_len), block_len),
            false => (block_len, matrix_count * block_len),
        };
        let mut inputs =
            PointMatrices { start: matrix_count * sums.point_stride, row_stride, point_stride };
        if is_single_pass {
            // The points run in order and each is used once, so a point's sums can overwrite the
            // inputs of the point before it.
            let point_stride = inputs.point_stride.max(sums.point_stride);
            (inputs.start, inputs.point_stride, sums.point_stride) =
                (point_stride, point_stride, point_stride);
        }

        let cell_len = tile.cell_len(shape);
        let max_cells = (profile.l2_bytes / 2 / (tile.points[0] * cell_len * ELEMENT_BYTES))
            .min(MAX_STRIP_COLUMNS / tile.stride[1]);
        let strip_tiles = (max_cells.saturating_sub(tile.count_cells(1)) / tile.outputs[1] + 1)
            .min(MAX_STRIP_TILES);
        // At worst, every tile of a batch is a strip of its own.
        let input_cells = match runs_row_by_row {
            true => batch_tiles * tile.count_cells(1),
            false => tile.count_cells(strip_tiles.min(batch_tiles)),
        };
        let output_len = batch_tiles * tile.outputs[1] * batch_channels.next_multiple_of(lanes);
        let point_row_stride = pad_leading_dimension(output_len.max(input_cells * cell_len));
        let filter_block_len = kc * batch_channels.next_multiple_of(filter.matrices.panel_width());
        let filter_len =
            if is_cached { 0 } else { on_the_fly::scratch_len(tile, filter_block_len) };
        Self {
            kc,
            nc: (profile.l2_bytes / 4 / (kc * ELEMENT_BYTES) / nr).max(1) * nr,
            batch_tiles,
            batch_channels,
            strip_tiles,
            runs_row_by_row,
            inputs,
            input_block_stride,
            sums,
            matrices_len: inputs.locate(matrix_count - 1, 0)
                + (block_count - 1) * input_block_stride
                + inputs.point_stride,
            intermediate_len: filter_len.max(tile.points[0] * point_row_stride),
            point_row_stride,
        }
    }
}
