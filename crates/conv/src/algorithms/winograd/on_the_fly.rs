//! The product stage of a filter that is not cached: each block is transformed as it is used.

use super::filter_transform::{FilterBlock, FilterTransform, RowPolynomial};
use super::fused_product::{FUSED_TAPS, FusedProduct};
use super::points::PointGroup;
use super::products::{PointInputs, Products};
use super::tile::Tile;
use crate::filter::PackedFilter;
use gemm_pack::kernel::{FloatKernel, KernelArgs, MicroKernel, TilePlan};
use std::num::NonZero;
use std::ops::Range;
use tilework_core::epilogue::TileEpilogue;
use tilework_core::memory::pad_leading_dimension;

/// The scratch for blocks of up to `block_len` elements for each point.
pub(super) fn scratch_len(tile: Tile, block_len: usize) -> usize {
    FilterTransform::scratch_len(tile, block_len) + 2 * pad_leading_dimension(block_len)
}

/// Whether the first register tile of each product evaluates the filter's horizontal pass.
pub(super) fn is_fused(filter: &PackedFilter, tile: Tile) -> bool {
    (tile.taps[1], tile.parts, tile.is_integer) == (FUSED_TAPS, [1; 2], false)
        && filter.matrices.panel_width() == filter.shape.backend.nr()
}

/// Runs all points on one K block before the next, since they are transformed together. Each point has
/// the K blocks of [`Products::multiply_cached`], and so the same result.
///
/// # Safety
/// `products` are valid, and the plan has a matrix for every point.
pub(super) unsafe fn multiply_on_the_fly(products: &Products<'_>, scratch: &mut [f32]) {
    let &Products { filter, plan, group, tile_count, .. } = products;
    let transform = FilterTransform { filter: filter.direct, tile: filter.tile };
    let (matrices, depth) = (&filter.direct.matrices, filter.tile.depth(&filter.direct.shape));
    let select_block = |columns: &Range<usize>, first_k: usize| FilterBlock {
        group,
        panels: columns.start / matrices.panel_width()
            ..columns.end.div_ceil(matrices.panel_width()),
        k: first_k..depth.min(first_k + plan.kc),
    };
    // The register tiles have equal heights, since a low one cannot hide the latency of its sums.
    let fused_tiles = match is_fused(filter.direct, filter.tile) {
        true => tile_count.div_ceil(tile_count.div_ceil(FloatKernel::MR)),
        false => 0,
    };
    let kernels = &mut [tile_count, tile_count - fused_tiles]
        .map(|row_count| matrices.kernel().plan_tiles(row_count, products.columns.len()));
    for first_k in (0..depth).step_by(plan.kc) {
        let block = select_block(&products.columns, first_k);
        // With several parts, a K block is not the same rows of every tap.
        let next_block = match (filter.tile.parts, block.k.end == depth) {
            ([1, 1], false) => select_block(&products.columns, block.k.end),
            ([1, 1], true) => select_block(&products.next_columns, 0),
            _ => select_block(&products.next_columns, first_k),
        };
        let block_len = block.panels.len() * block.k.len() * matrices.panel_width();
        let (weights, scratch) = scratch.split_at_mut(2 * pad_leading_dimension(block_len));
        let prefetcher = WeightPrefetcher::new(transform, &next_block, fused_tiles > 0);
        let mut rows = RowProducts {
            products,
            transform,
            block: &block,
            panel_count: block.panels.len(),
            first_fused: FusedProduct {
                backend: matrices.backend(),
                row_count: fused_tiles,
                depth: block.k.len(),
                inputs: products.locate_inputs(0, first_k),
                input_stride: plan.inputs.row_stride,
                sums: products.matrices.wrapping_add(plan.sums.start),
                sum_stride: plan.sums.row_stride,
                is_first_block: first_k == 0,
                taps: std::ptr::null(),
                tap_stride: 0,
                point: 0.0,
                weights: (tile_count > fused_tiles).then_some(weights.as_mut_ptr()),
                prefetch: std::ptr::null(),
                prefetch_bytes_per_k: prefetcher.bytes_per_k,
            },
            point_strides: [plan.inputs.point_stride, plan.sums.point_stride],
            kernels,
            weights,
            prefetcher,
        };
        // SAFETY: each polynomial is that of the block, at a row of the tile's points.
        transform.for_each_row(&block, scratch, &mut |row, polynomial| unsafe {
            rows.multiply_row(row, polynomial)
        });
    }
}

/// The products of one block of the filter.
struct RowProducts<'a> {
    products: &'a Products<'a>,
    transform: FilterTransform<'a>,
    block: &'a FilterBlock,
    panel_count: usize,
    /// The product of the first tiles at point 0, without its polynomial. It has no rows unless the
    /// filter [is fused](is_fused). Each product evicts L1, so these values are kept together.
    first_fused: FusedProduct,
    /// The point strides of the `[inputs, sums]`.
    point_strides: [usize; 2],
    /// The kernels for all tiles, and for those after the fused ones.
    kernels: &'a mut [TilePlan; 2],
    /// The scratch for the block's weights at a pair of points.
    weights: &'a mut [f32],
    prefetcher: WeightPrefetcher,
}

impl RowProducts<'_> {
    /// # Safety
    /// As for [`multiply_on_the_fly`]. `polynomial` is that of the block at vertical point `row`.
    unsafe fn multiply_row(&mut self, row: usize, polynomial: RowPolynomial<'_>) {
        let FilterTransform { filter, tile } = self.transform;
        let panel_len = self.block.k.len() * filter.matrices.panel_width();
        for (column, points) in tile.list_point_groups(1) {
            let index = row * tile.points[1] + column;
            // SAFETY: each product gets the block's weights at its point.
            unsafe {
                match points {
                    PointGroup::Single { tap } => {
                        let weights = polynomial.values[tap * polynomial.tap_stride..].as_ptr();
                        self.multiply_stored(index, 0, weights, polynomial.panel_stride);
                    }
                    PointGroup::Pair { point } if self.first_fused.row_count > 0 => {
                        self.multiply_fused(index, polynomial, point);
                        self.multiply_fused(index + 1, polynomial, -point);
                    }
                    PointGroup::Pair { point } => {
                        let (plus, minus) = self.weights.split_at_mut(self.weights.len() / 2);
                        for panel in 0..self.panel_count {
                            let results = [&mut *plus, &mut *minus]
                                .map(|weights| &mut weights[panel * panel_len..][..panel_len]);
                            self.transform.evaluate_pair(polynomial, panel, point, results);
                        }
                        let (plus, minus) = (plus.as_ptr(), minus.as_ptr());
                        self.multiply_stored(index, 0, plus, panel_len);
                        self.multiply_stored(index + 1, 0, minus, panel_len);
                    }
                }
            }
        }
    }

    /// The product of point `index`, whose weights are `polynomial` at `point`.
    ///
    /// # Safety
    /// As for [`Self::multiply_row`]. The filter [is fused](is_fused).
    #[inline(always)]
    unsafe fn multiply_fused(&mut self, index: usize, polynomial: RowPolynomial<'_>, point: f32) {
        let (first, [input_stride, sum_stride]) = (self.first_fused, self.point_strides);
        let mut product = FusedProduct {
            inputs: first.inputs.wrapping_add(index * input_stride),
            sums: first.sums.wrapping_add(index * sum_stride),
            taps: polynomial.values.as_ptr(),
            tap_stride: polynomial.tap_stride,
            point,
            ..first
        };
        for _ in 0..self.panel_count {
            product.prefetch = self.prefetcher.advance().cast();
            // SAFETY: the rows of the sums are whole panels, and the scratch holds the block.
            unsafe { product.multiply() };
            product.advance_panel(polynomial.panel_stride);
        }
        if let Some(weights) = first.weights {
            let panel_len = first.depth * first.backend.nr();
            // SAFETY: the fused products have stored the weights.
            unsafe { self.multiply_stored(index, first.row_count, weights, panel_len) };
        }
    }

    /// The product of point `index`, for the tiles from `first_tile` on.
    ///
    /// # Safety
    /// As for [`multiply_on_the_fly`]. `weights` has the block at that point, in panels that are
    /// `panel_stride` elements apart.
    unsafe fn multiply_stored(
        &mut self,
        index: usize,
        first_tile: usize,
        weights: *const f32,
        panel_stride: usize,
    ) {
        let (products, k, matrices) =
            (self.products, &self.block.k, &self.transform.filter.matrices);
        let mut inputs = PointInputs::new(products, index, index);
        let mut rows = inputs.describe_rows(first_tile..products.tile_count, k.clone());
        if rows.segments.is_empty() {
            return;
        }
        rows.epilogue = rows.epilogue.for_k_block(k.start == 0, true);
        let rhs = matrices.format().describe_panels(
            matrices.backend(),
            weights,
            matrices.panel_width() as isize,
            panel_stride as isize,
        );
        let prefetch = match self.first_fused.row_count {
            0 => self.prefetcher.advance(),
            _ if products.tile_count > FloatKernel::MR => {
                products.locate_inputs(index + 1, k.start)
            }
            _ => weights,
        };
        let prefetch_offset = NonZero::new(prefetch.addr().wrapping_sub(weights.addr()) as isize);
        let args = KernelArgs { rows, rhs, column_count: products.columns.len(), prefetch_offset };
        // SAFETY: `weights` has this K block of the columns' panels, and the segments are inside it.
        unsafe { self.kernels[usize::from(first_tile > 0)].multiply(&args) };
    }
}

/// Divides the direct form of a later block among the kernel calls of this one, which prefetch it.
/// That block is a run of rows in each tap of each panel.
struct WeightPrefetcher {
    /// The current run, and the number of later ones.
    run: *const f32,
    remaining_runs: usize,
    run_stride: usize,
    /// The number of calls that share a run, the number that have had their part, and its length.
    part_count: usize,
    part_index: usize,
    part_len: usize,
    bytes_per_k: usize,
}

impl WeightPrefetcher {
    fn new(transform: FilterTransform<'_>, block: &FilterBlock, is_fused: bool) -> Self {
        let FilterTransform { filter: PackedFilter { shape, matrices }, tile } = transform;
        let (width, filter_parts) = (matrices.panel_width(), tile.parts[0] * tile.parts[1]);
        let run_count = block.panels.len() * shape.tap_count();
        let call_count = match is_fused {
            true => block.panels.len() * tile.points[0] * ((tile.points[1] - 1) & !1),
            false => tile.point_count(),
        };
        let part_count = (call_count / run_count).max(1);
        Self {
            run: transform.select_source(block)[block.k.start / filter_parts * width..].as_ptr(),
            remaining_runs: run_count - 1,
            run_stride: shape.inputs * width,
            part_count,
            part_index: 0,
            part_len: block.k.len() / filter_parts * width / part_count,
            bytes_per_k: width * size_of::<f32>() / part_count.max(2),
        }
    }

    /// The address from which the next call prefetches.
    #[inline(always)]
    fn advance(&mut self) -> *const f32 {
        if self.part_index == self.part_count {
            if self.remaining_runs == 0 {
                return self.run;
            }
            self.run = self.run.wrapping_add(self.run_stride);
            (self.remaining_runs, self.part_index) = (self.remaining_runs - 1, 0);
        }
        self.part_index += 1;
        self.run.wrapping_add((self.part_index - 1) * self.part_len)
    }
}
