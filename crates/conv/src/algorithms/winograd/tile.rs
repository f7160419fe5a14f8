//! The shape of a Winograd tile for a given filter.

use super::points::{
    MAX_INTEGER_POINTS, MAX_POINTS, PointGroup, estimate_amplification, list_point_groups,
};
use crate::driver::MAX_TILED_STRIDE;
use crate::filter::{FilterShape, PackedFilter};
use gemm_pack::pack::PackedMatrices;

/// The largest factor by which a tile may amplify rounding errors. On uncorrelated weights it keeps
/// them under half of the documented bound.
const MAX_AMPLIFICATION: f64 = 56.0;
/// The limit on amplification · √taps. The transforms mix all taps, while each output of an isolated
/// input is the product of only one.
const MAX_ISOLATED_INPUT_ERROR: f64 = 200.0;
/// A filter gains from being split if it leaves a tile of the most points at most this many outputs.
const MAX_UNSPLIT_OUTPUTS: usize = 3;
const MAX_PARTS: usize = 4;

/// A tile's sizes, each as `[height, width]`.
///
/// A strided filter runs as one of stride 1 after space-to-depth: each *cell* of `stride` pixels is
/// one position, whose pixels are more input channels. The filter has a tap for each cell under it.
/// A filter that is too wide for the points is split into *parts* of `taps` columns, which are more
/// input channels too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tile {
    pub outputs: [usize; 2],
    pub taps: [usize; 2],
    /// `outputs + taps − 1`.
    pub points: [usize; 2],
    pub stride: [usize; 2],
    /// The number of sets of input channels: the stride, or the number of parts.
    pub parts: [usize; 2],
    /// Whether the transforms are in integer arithmetic.
    pub is_integer: bool,
    /// The number of cells under a tile, across its width.
    cell_count: usize,
}

/// One filter, ready to run with one tile.
#[derive(Clone, Copy)]
pub(super) struct TiledFilter<'a> {
    pub direct: &'a PackedFilter,
    pub tile: Tile,
    /// The transformed weights, as a matrix for each group and point.
    pub cached: Option<&'a PackedMatrices>,
    /// What the range check needs. Integers have no rounding errors to check.
    pub magnitudes: Option<WeightMagnitudes<'a>>,
}

/// The sizes of a filter's f32 weights.
#[derive(Clone, Copy)]
pub(super) struct WeightMagnitudes<'a> {
    /// The largest absolute weight of each input channel of each group.
    pub channel_scales: &'a [f32],
    /// The layer's largest absolute weight.
    pub max_weight: f32,
}

/// The most points on an axis.
fn limit_points(shape: &FilterShape) -> usize {
    if shape.is_integer() { MAX_INTEGER_POINTS } else { MAX_POINTS }
}

impl Tile {
    /// The tile with these `outputs`, if the filter can have it.
    pub fn new(shape: &FilterShape, outputs: [usize; 2]) -> Option<Self> {
        let is_wide = shape.kernel[1] + MAX_UNSPLIT_OUTPUTS > limit_points(shape);
        let max_parts = if is_wide { MAX_PARTS } else { 1 };
        (1..=max_parts)
            .find_map(|part_count| Self::with_any_amplification(shape, outputs, part_count))
            .filter(|tile| {
                tile.is_integer
                    || tile.amplification() <= MAX_AMPLIFICATION
                        && tile.estimate_isolated_input_error() <= MAX_ISOLATED_INPUT_ERROR
            })
    }

    fn with_any_amplification(
        shape: &FilterShape,
        outputs: [usize; 2],
        part_count: usize,
    ) -> Option<Self> {
        let FilterShape { kernel, stride, is_dilated, .. } = *shape;
        let mut tile = Self {
            outputs,
            taps: kernel,
            points: [0; 2],
            stride,
            parts: stride,
            cell_count: 0,
            is_integer: shape.is_integer(),
        };
        if part_count > 1 {
            (tile.parts[1], tile.taps[1]) = (part_count, kernel[1].div_ceil(part_count));
            // The last part may lack one tap, whose pixel only the point ∞ would read.
            if stride != [1; 2] || outputs[1] == 1 || part_count * tile.taps[1] > kernel[1] + 1 {
                return None;
            }
        }
        for axis in 0..2 {
            if stride[axis] > 1 {
                if is_dilated[axis] || stride[axis] > MAX_TILED_STRIDE.min(kernel[axis]) {
                    return None;
                }
                tile.taps[axis] = kernel[axis].div_ceil(stride[axis]);
            }
            tile.points[axis] = outputs[axis].checked_sub(1)?.saturating_add(tile.taps[axis]);
            if tile.points[axis] > limit_points(shape)
                || (tile.taps[axis] == 1 && outputs[axis] > 1)
            {
                return None;
            }
        }
        tile.cell_count = outputs[1] + kernel[1].div_ceil(stride[1]) - 1;
        (outputs != [1, 1]).then_some(tile)
    }

    /// This tile for another phase of a transposed layer, which may have fewer taps and so fewer
    /// points. It is `None` if the phase has too few taps for a tile.
    pub fn adapt_to_phase(self, shape: &FilterShape) -> Option<Self> {
        let outputs =
            [0, 1].map(|axis| if shape.kernel[axis] == 1 { 1 } else { self.outputs[axis] });
        Self::with_any_amplification(shape, outputs, self.parts[1] / self.stride[1])
    }

    /// The groups of points along `axis`, each with the index of its first point.
    #[inline]
    pub fn list_point_groups(self, axis: usize) -> impl Iterator<Item = (usize, PointGroup)> {
        list_point_groups(self.points[axis], self.taps[axis], self.is_integer)
    }

    fn estimate_isolated_input_error(&self) -> f64 {
        self.amplification() * ((self.taps[0] * self.taps[1]) as f64).sqrt()
    }

    pub fn point_count(&self) -> usize {
        self.points[0] * self.points[1]
    }

    /// The number of cells under one row of `tile_count` adjacent tiles.
    #[inline]
    pub fn count_cells(&self, tile_count: usize) -> usize {
        (tile_count - 1) * self.outputs[1] + self.cell_count
    }

    /// The number of input elements in a cell.
    #[inline]
    pub fn cell_len(&self, shape: &FilterShape) -> usize {
        self.stride[0] * self.stride[1] * shape.inputs
    }

    /// The GEMM dimension K: the input channels of all parts, ordered by row, column and channel.
    pub fn depth(&self, shape: &FilterShape) -> usize {
        self.parts[0] * self.parts[1] * shape.inputs
    }

    /// The kernel index of the first tap of `part` of `axis`. Its taps are a stride apart.
    #[inline]
    pub fn locate_part(&self, axis: usize, part: usize) -> usize {
        if self.stride[axis] > 1 { part } else { part * self.taps[axis] }
    }

    /// The number of parts of `axis` that have weights at `point`. The last point, ∞, depends only on
    /// the last tap, which the last parts may lack.
    #[inline]
    pub fn count_weighted_parts(&self, shape: &FilterShape, axis: usize, point: usize) -> usize {
        if point + 1 == self.points[axis] {
            shape.kernel[axis] - (self.taps[axis] - 1) * self.parts[axis]
        } else {
            self.parts[axis]
        }
    }

    /// The number of transformed weights of one output channel, which is also its number of
    /// multiplications for each tile.
    pub fn count_weights(&self, shape: &FilterShape) -> usize {
        let count_along = |axis: usize| {
            let last = self.points[axis] - 1;
            last * self.parts[axis] + self.count_weighted_parts(shape, axis, last)
        };
        count_along(0) * count_along(1) * shape.inputs
    }

    /// The factor by which the transforms amplify the relative rounding errors of the products.
    pub fn amplification(&self) -> f64 {
        let along = |axis: usize| estimate_amplification(self.points[axis], self.taps[axis]);
        (along(0) * along(1)).sqrt()
    }
}
