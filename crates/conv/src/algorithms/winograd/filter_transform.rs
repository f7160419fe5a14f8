//! The filter transform G · filter · Gᵀ, one block of the direct form at a time.
//!
//! Along each axis the transform evaluates the polynomial whose coefficients are the taps. In a
//! panel, the weights of one tap are contiguous and are in the order of the transformed matrix, so
//! both passes work on long runs. The vertical pass gives a [`RowPolynomial`] for each row of points.
//! The horizontal pass evaluates that, either here or [inside the product](super::fused_product).
//! Both use Horner's rule, so they give the same bits.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use super::arithmetic::{Arithmetic, Float, Pairs};
use super::points::PointGroup;
use super::tile::Tile;
use crate::filter::{FilterShape, PackedFilter};
use std::ops::Range;
use tilework_core::memory::pad_leading_dimension;
use tilework_simd::{Simd, with_simd};

/// Rows `k` and some panels of one group's transformed matrices.
#[derive(Clone, Debug)]
pub(super) struct FilterBlock {
    pub group: usize,
    pub panels: Range<usize>,
    pub k: Range<usize>,
}

/// A block's weights at one vertical point: a coefficient block for each horizontal tap. Strides are
/// in elements.
#[derive(Clone, Copy)]
pub(super) struct RowPolynomial<'a> {
    pub values: &'a [f32],
    pub tap_stride: usize,
    pub panel_stride: usize,
}

/// The rows of a block that belong to one panel and one part of the filter.
struct Run<'a> {
    /// The direct form, from the run's weights for the part's first tap on.
    source: &'a [f32],
    /// The run's position in the block.
    elements: Range<usize>,
    /// The number of `[height, width]` taps that the part has.
    taps: [usize; 2],
}

#[derive(Clone, Copy)]
pub(super) struct FilterTransform<'a> {
    pub filter: &'a PackedFilter,
    pub tile: Tile,
}

impl<'a> FilterTransform<'a> {
    /// The scratch of [`Self::for_each_row`], for blocks of up to `block_len` elements for each point.
    pub fn scratch_len(tile: Tile, block_len: usize) -> usize {
        2 * tile.taps[1] * pad_leading_dimension(block_len)
    }

    /// Calls `visit` with the index and the polynomial of each row of points. The taps that a part
    /// does not have are zeros.
    pub fn for_each_row(
        &self,
        block: &FilterBlock,
        scratch: &mut [f32],
        visit: &mut dyn FnMut(usize, RowPolynomial<'_>),
    ) {
        let (tile, PackedFilter { shape, matrices }) = (self.tile, self.filter);
        let (width, panel_stride) =
            (matrices.panel_width(), block.k.len() * matrices.panel_width());
        let tap_stride = pad_leading_dimension(block.panels.len() * panel_stride);
        let (plus, minus) = scratch.split_at_mut(tile.taps[1] * tap_stride);
        let column_stride = tile.stride[1] * shape.inputs * width;
        let row_stride = tile.stride[0] * shape.kernel[1] * shape.inputs * width;

        for (row, points) in tile.list_point_groups(0) {
            if let (PointGroup::Single { tap }, [1, 1]) = (points, tile.parts) {
                let values = &self.select_source(block)[tap * row_stride + block.k.start * width..];
                let panel_stride = shape.reduction_len() * width;
                visit(row, RowPolynomial { values, tap_stride: column_stride, panel_stride });
                continue;
            }
            self.for_each_run(block, |run| {
                for column in 0..tile.taps[1] {
                    let (start, len) =
                        (column * tap_stride + run.elements.start, run.elements.len());
                    let [plus, minus] = [&mut plus[start..][..len], &mut minus[start..][..len]];
                    match points {
                        PointGroup::Pair { point } if column < run.taps[1] => {
                            let polynomial = Polynomial {
                                values: &run.source[column * column_stride..],
                                tap_stride: row_stride,
                                tap_count: run.taps[0],
                            };
                            polynomial.evaluate_pair(shape, point, [plus, minus]);
                        }
                        PointGroup::Single { tap } if tap < run.taps[0] && column < run.taps[1] => {
                            let source = &run.source[tap * row_stride + column * column_stride..];
                            plus.copy_from_slice(&source[..len]);
                        }
                        _ => [plus, minus].into_iter().for_each(|values| values.fill(0.0)),
                    }
                }
            });
            visit(row, RowPolynomial { values: plus, tap_stride, panel_stride });
            if matches!(points, PointGroup::Pair { .. }) {
                visit(row + 1, RowPolynomial { values: minus, tap_stride, panel_stride });
            }
        }
    }

    /// Evaluates one `panel` of `row` at `point` and at −`point`. The `results` have the same length.
    pub fn evaluate_pair(
        &self,
        row: RowPolynomial<'_>,
        panel: usize,
        point: f32,
        results: [&mut [f32]; 2],
    ) {
        let values = &row.values[panel * row.panel_stride..];
        Polynomial { values, tap_stride: row.tap_stride, tap_count: self.tile.taps[1] }
            .evaluate_pair(&self.filter.shape, point, results);
    }

    /// The direct form of the panels of `block`.
    pub fn select_source(&self, block: &FilterBlock) -> &'a [f32] {
        let (PackedFilter { shape, matrices }, panels) = (self.filter, &block.panels);
        let panel_len = shape.reduction_len() * matrices.panel_width();
        let group_start = block.group * matrices.matrix_bytes() / size_of::<f32>();
        &matrices.as_slice()[group_start + panels.start * panel_len..][..panels.len() * panel_len]
    }

    #[inline(always)]
    fn for_each_run(&self, block: &FilterBlock, mut visit: impl FnMut(Run<'a>)) {
        let (PackedFilter { shape, matrices }, tile) = (self.filter, self.tile);
        let (inputs, width, panels) =
            (shape.inputs, matrices.panel_width(), self.select_source(block));
        for row in 0..tile.parts[0] {
            for column in 0..tile.parts[1] {
                let part_start = (row * tile.parts[1] + column) * inputs;
                let k = block.k.start.max(part_start)..block.k.end.min(part_start + inputs);
                if k.is_empty() {
                    continue;
                }
                let count_taps = |axis: usize, part: usize| {
                    let whole_count = tile.count_weighted_parts(shape, axis, tile.points[axis] - 1);
                    tile.taps[axis] - usize::from(part >= whole_count)
                };
                let first_tap =
                    tile.locate_part(0, row) * shape.kernel[1] + tile.locate_part(1, column);
                let first_row = first_tap * inputs + k.start - part_start;
                for index in 0..block.panels.len() {
                    let start = (index * block.k.len() + k.start - block.k.start) * width;
                    visit(Run {
                        source: &panels[(index * shape.reduction_len() + first_row) * width..],
                        elements: start..start + k.len() * width,
                        taps: [count_taps(0, row), count_taps(1, column)],
                    });
                }
            }
        }
    }
}

/// A run of polynomials. Their coefficients are `tap_count` runs that start `tap_stride` elements apart.
#[derive(Clone, Copy)]
struct Polynomial<'a> {
    values: &'a [f32],
    tap_stride: usize,
    tap_count: usize,
}

impl Polynomial<'_> {
    /// Writes the values at `point` and at −`point`.
    #[inline(never)]
    fn evaluate_pair(self, shape: &FilterShape, point: f32, results: [&mut [f32]; 2]) {
        let len = results[0].len();
        assert!(results[1].len() == len && self.tap_count > 0);
        assert!((self.tap_count - 1) * self.tap_stride + len <= self.values.len());
        let results = results.map(<[f32]>::as_mut_ptr);
        // SAFETY: the assertions cover `len` elements of every run.
        with_simd!(shape.backend, |simd| unsafe {
            match shape.is_integer() {
                true if self.tap_count == 3 && point == 1.0 => {
                    self.evaluate_quadratics(simd, 1.0, results, len)
                }
                true if self.tap_count == 3 && point == 2.0 => {
                    self.evaluate_quadratics(simd, 2.0, results, len)
                }
                true => self.evaluate_run::<_, Pairs>(simd, point, results, len),
                false => self.evaluate_run::<_, Float>(simd, point, results, len),
            }
        })
    }

    /// As [`Self::evaluate_run`], for three integer taps. Integers are exact in any order, so both values
    /// share the even and the odd terms, and a constant `point` needs no multiply.
    ///
    /// # Safety
    /// As for [`Self::evaluate_run`]. `len` is whole vectors, as every integer panel is.
    #[inline(always)]
    unsafe fn evaluate_quadratics<S: Simd>(
        self,
        simd: S,
        point: f32,
        [plus, minus]: [*mut f32; 2],
        len: usize,
    ) {
        debug_assert!(len.is_multiple_of(S::LANES));
        let taps = [0, 1, 2].map(|tap| self.values.as_ptr().wrapping_add(tap * self.tap_stride));
        for offset in (0..len / S::LANES).map(|vector| vector * S::LANES) {
            // SAFETY: every run has a vector from `offset` on.
            unsafe {
                let (constant, linear) =
                    (simd.load(taps[0].add(offset)), simd.load(taps[1].add(offset)));
                let even = Pairs::add_scaled(
                    simd,
                    constant,
                    point * point,
                    simd.load(taps[2].add(offset)),
                );
                let odd = Pairs::add_scaled(simd, simd.zero(), point, linear);
                simd.store(plus.add(offset), Pairs::add(simd, even, odd));
                simd.store(minus.add(offset), Pairs::sub(simd, even, odd));
            }
        }
    }

    /// # Safety
    /// Both `results`, and the run of each tap, have `len` elements.
    #[inline(always)]
    unsafe fn evaluate_run<S: Simd, A: Arithmetic>(
        self,
        simd: S,
        point: f32,
        results: [*mut f32; 2],
        len: usize,
    ) {
        let (points, mut offset) = ([A::splat(simd, point), A::splat(simd, -point)], 0);
        // SAFETY: the loops stay below `len`.
        unsafe {
            while offset + 4 * S::LANES <= len {
                self.evaluate_vectors::<S, A, 4>(simd, points, results, offset, S::LANES);
                offset += 4 * S::LANES;
            }
            while offset < len {
                self.evaluate_vectors::<S, A, 1>(simd, points, results, offset, len - offset);
                offset += S::LANES;
            }
        }
    }

    /// # Safety
    /// From `offset` on, every run has `COUNT` vectors of `min(lane_count, LANES)` elements.
    #[inline(always)]
    unsafe fn evaluate_vectors<S: Simd, A: Arithmetic, const COUNT: usize>(
        self,
        simd: S,
        points: [S::Vector; 2],
        results: [*mut f32; 2],
        offset: usize,
        lane_count: usize,
    ) {
        let mut values = [[simd.zero(); 2]; COUNT];
        // SAFETY: every access is to one of those vectors.
        unsafe {
            let mut tap = self.values.as_ptr().add((self.tap_count - 1) * self.tap_stride + offset);
            for v in 0..COUNT {
                values[v] = [simd.load_up_to(tap.add(v * S::LANES), lane_count); 2];
            }
            for _ in 1..self.tap_count {
                tap = tap.sub(self.tap_stride);
                for v in 0..COUNT {
                    let coefficient = simd.load_up_to(tap.add(v * S::LANES), lane_count);
                    for i in 0..2 {
                        values[v][i] = A::mul_add(simd, values[v][i], points[i], coefficient);
                    }
                }
            }
            for i in 0..2 {
                for v in 0..COUNT {
                    let target = results[i].add(offset + v * S::LANES);
                    simd.store_up_to(target, lane_count, values[v][i]);
                }
            }
        }
    }
}
