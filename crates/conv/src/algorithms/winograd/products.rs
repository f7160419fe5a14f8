//! The product stage: one GEMM for each point, from transformed inputs to sums, with cached filters or
//! [on the fly](super::on_the_fly).

use super::plan::Plan;
use super::tile::TiledFilter;
use crate::driver::MAX_TILED_STRIDE;
use gemm_pack::kernel::{
    Blocking, FloatRowGroup, LhsSource, RowGroup, Segment, Successive, run_macro_kernel,
};
use gemm_pack::pack::PackedMatrices;
use std::ops::Range;
use tilework_core::epilogue::FusedEpilogue;
use tilework_core::{CpuProfile, RawMat};

/// The products of one batch and one block of output channels.
///
/// It is *valid* if the plan is for the filter, `matrices` has its `matrices_len`, `tile_count` and
/// `columns` are within its batch, and `columns` are the group's and start on a panel.
pub(super) struct Products<'a> {
    pub profile: &'a CpuProfile,
    pub filter: &'a TiledFilter<'a>,
    pub plan: &'a Plan,
    pub group: usize,
    pub matrices: *mut f32,
    pub tile_count: usize,
    pub columns: Range<usize>,
    /// The columns of the next products, whose weights are prefetched.
    pub next_columns: Range<usize>,
}

impl Products<'_> {
    /// Runs `points` in order, each through the macro-kernel. The first uses matrix 0.
    ///
    /// # Safety
    /// The products are valid, the plan has a matrix for each of `points`, and `cached` is the filter's.
    pub unsafe fn multiply_cached(&self, cached: &PackedMatrices, points: Range<usize>) {
        let (&Self { profile, plan, .. }, point_count) = (self, self.filter.tile.point_count());
        let ([depth, _], column_count) = (cached.shape(), self.columns.len());
        let kernel = &mut cached.kernel().plan_tiles(self.tile_count, column_count.min(plan.nc));
        let blocking = Blocking { kc: plan.kc, nc: plan.nc };
        let locate = |point: usize, column: usize| {
            cached.panels(self.group * point_count + point).skip(0, column)
        };
        for (matrix, point) in points.enumerate() {
            let next = if point + 1 < point_count {
                locate(point + 1, self.columns.start)
            } else {
                locate(0, self.next_columns.start)
            };
            let weights = &mut Successive { panels: locate(point, self.columns.start), next };
            let inputs = &mut PointInputs::new(self, point, matrix);
            // SAFETY: the point's inputs and weights have `depth`, and its sums have these columns.
            unsafe {
                run_macro_kernel(profile, kernel, blocking, inputs, weights, depth, column_count)
            };
        }
    }

    /// The address of the K block from `first_k` on in row 0 of input matrix `matrix`.
    #[inline(always)]
    pub fn locate_inputs(&self, matrix: usize, first_k: usize) -> *mut f32 {
        let block = if first_k == 0 { 0 } else { first_k / self.plan.kc };
        let offset = self.plan.inputs.locate(matrix, 0) + block * self.plan.input_block_stride;
        self.matrices.wrapping_add(offset)
    }
}

/// One point's transformed inputs as A, and its sums as the output.
pub(super) struct PointInputs<'a> {
    products: &'a Products<'a>,
    point: usize,
    /// The index of the point's matrices in the scratch.
    matrix: usize,
    segments: [Segment; MAX_TILED_STRIDE],
}

impl<'a> PointInputs<'a> {
    #[inline(always)]
    pub fn new(products: &'a Products<'a>, point: usize, matrix: usize) -> Self {
        Self { products, point, matrix, segments: Default::default() }
    }

    /// The rows of `tiles` for the K block `k`. Its segments omit the parts that have no weights
    /// at this point, which never include the first.
    #[inline(always)]
    pub fn describe_rows(&mut self, tiles: Range<usize>, k: Range<usize>) -> FloatRowGroup<'_> {
        let &Products { filter: &TiledFilter { direct, tile, .. }, plan, matrices, .. } =
            self.products;
        let (shape, mut segment_count) = (&direct.shape, 0);
        let mut add_segment = |start: usize, end: usize| {
            let (start, end) = (start.max(k.start), end.min(k.end));
            if start < end {
                let rhs_row = start - k.start;
                self.segments[segment_count] =
                    Segment { lhs_offset: rhs_row as isize, rhs_row, len: end - start };
                segment_count += 1;
            }
        };
        if tile.parts == [1; 2] {
            add_segment(k.start, k.end);
        } else {
            let rows = tile.count_weighted_parts(shape, 0, self.point / tile.points[1]);
            let columns = tile.count_weighted_parts(shape, 1, self.point % tile.points[1]);
            let row_len = tile.parts[1] * shape.inputs;
            if columns == tile.parts[1] {
                add_segment(0, rows * row_len);
            } else {
                (0..rows).for_each(|row| {
                    add_segment(row * row_len, row * row_len + columns * shape.inputs)
                });
            }
        }
        let (inputs, stride) =
            (self.products.locate_inputs(self.matrix, k.start), plan.inputs.row_stride);
        let inputs = RawMat::row_major(
            inputs.wrapping_add(tiles.start * stride),
            tiles.len(),
            k.len(),
            stride,
        );
        let sums = matrices.wrapping_add(plan.sums.locate(self.matrix, tiles.start));
        let sums = FusedEpilogue::new(sums, plan.sums.row_stride as isize);
        RowGroup::of_matrix(inputs, &self.segments[..segment_count], sums)
    }
}

impl LhsSource<f32, FusedEpilogue> for PointInputs<'_> {
    #[inline(always)]
    unsafe fn load_block(
        &mut self,
        k: Range<usize>,
    ) -> impl Iterator<Item = FloatRowGroup<'_>> + Clone {
        std::iter::once(self.describe_rows(0..self.products.tile_count, k))
    }
}
