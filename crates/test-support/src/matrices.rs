//! Matrices with arbitrary strides, adjacent to a guard page.

use crate::guard::{Guard, Guarded, POISON_BITS};
use crate::reference::indices;
use gemm_pack::{MatMut, MatRef};
use proptest::prelude::*;

/// The memory layout of a [`GuardedMatrix`].
#[derive(Clone, Copy, Debug)]
pub struct MatrixStorage {
    /// Whether the elements of a column are closer than those of a row.
    pub col_major: bool,
    /// The stride within a row, or within a column if `col_major`.
    pub step: usize,
    /// The unused elements after each row, or each column if `col_major`.
    pub gap: usize,
    /// Whether the row stride and the column stride are negative.
    pub reversed: [bool; 2],
    /// The position of the guard page.
    pub guard: Guard,
}

impl MatrixStorage {
    /// Dense and row-major.
    pub const ROW_MAJOR: Self =
        Self { col_major: false, step: 1, gap: 0, reversed: [false; 2], guard: Guard::After };

    /// A strategy for all layouts, biased towards dense ones.
    pub fn any() -> impl Strategy<Value = Self> {
        let step = prop_oneof![8 => Just(1), 1 => 2..4usize];
        let gap = prop_oneof![2 => Just(0), 1 => 1..20usize];
        let reversed = [prop::bool::weighted(0.1); 2];
        let guard = prop::sample::select(&Guard::BOTH[..]);
        (prop::bool::weighted(0.35), step, gap, reversed, guard).prop_map(
            |(col_major, step, gap, reversed, guard)| Self {
                col_major,
                step,
                gap,
                reversed,
                guard,
            },
        )
    }
}

/// A strided matrix whose unused elements hold a poison value.
pub struct GuardedMatrix {
    data: Guarded,
    shape: [usize; 2],
    strides: [isize; 2],
    /// The offset of each element, in row-major order.
    offsets: Vec<usize>,
}

impl GuardedMatrix {
    /// Stores row-major `values`.
    pub fn new(values: &[f32], shape: [usize; 2], storage: MatrixStorage) -> Self {
        let MatrixStorage { col_major, step, gap, reversed, guard } = storage;
        let leading_dimension = shape[usize::from(!col_major)] * step + gap;
        let steps = if col_major { [step, leading_dimension] } else { [leading_dimension, step] };
        let axis_offset =
            |axis: usize, i| steps[axis] * if reversed[axis] { shape[axis] - 1 - i } else { i };
        let offsets: Vec<_> =
            indices(shape).map(|[i, j]| axis_offset(0, i) + axis_offset(1, j)).collect();
        let mut data =
            vec![f32::from_bits(POISON_BITS); offsets.iter().max().map_or(0, |last| last + 1)];
        offsets.iter().zip(values).for_each(|(&offset, &value)| data[offset] = value);
        let strides = [0, 1].map(|axis| steps[axis] as isize * if reversed[axis] { -1 } else { 1 });
        Self { data: Guarded::new(&data, guard), shape, strides, offsets }
    }

    /// A shared view.
    pub fn view(&self) -> MatRef<'_> {
        MatRef::strided(&self.data, self.shape, self.strides).unwrap()
    }

    /// A mutable view.
    pub fn view_mut(&mut self) -> MatMut<'_> {
        MatMut::strided(&mut self.data, self.shape, self.strides).unwrap()
    }

    /// Returns the elements in row-major order, and asserts that no unused element was written.
    pub fn into_values(mut self) -> Vec<f32> {
        let take = |&offset: &usize| {
            std::mem::replace(&mut self.data[offset], f32::from_bits(POISON_BITS))
        };
        let values = self.offsets.iter().map(take).collect();
        assert!(self.data.iter().all(|gap| gap.to_bits() == POISON_BITS), "a gap was written");
        values
    }
}

/// A strategy for `[m, n, k]` with one or two dimensions that span several cache blocks and threads.
pub fn large_sizes() -> impl Strategy<Value = [usize; 3]> {
    let max_cost: usize = if crate::is_reduced_effort() { 1 << 20 } else { 1 << 24 };
    let dimension = || prop_oneof![1..20usize, 20..300usize, 300..1300usize, 4000..5000usize];
    [dimension(), dimension(), dimension()].prop_map(move |mut sizes| {
        let cost = |[m, n, k]: [usize; 3]| m * n * k + 16 * (m * n + m * k + n * k);
        while cost(sizes) > max_cost {
            let mut order = [0, 1, 2];
            order.sort_by_key(|&axis| sizes[axis]);
            sizes[order[1]] = sizes[order[1]] * 3 / 4;
        }
        sizes
    })
}

/// A strategy for `[m, n, k]` of a few micro-tiles, occasionally with a zero dimension.
pub fn small_sizes() -> impl Strategy<Value = [usize; 3]> {
    let dimension = |end: usize| prop_oneof![1 => Just(0), 12 => 1..9usize, 24 => 1..end];
    [dimension(30), dimension(140), dimension(70)]
}
