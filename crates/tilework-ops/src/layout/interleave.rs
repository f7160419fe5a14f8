//! Transposing a matrix that has only two or three rows or columns, such as an RGB image.
//!
//! `K` vectors of pixels are a permutation of `K` vectors of planes, so each output vector is `K`
//! shuffles and the blends between them.

use tilework_core::RawMat;
use tilework_simd::{Backend, MAX_LANES, Simd, with_simd};

/// Where the lanes of `K` output vectors come from.
struct ShuffleTable<const K: usize> {
    vectors: [[f32; MAX_LANES]; K],
    lanes: [[u32; MAX_LANES]; K],
}

impl<const K: usize> ShuffleTable<K> {
    const fn new(lane_count: usize, is_interleaving: bool) -> Self {
        let mut table = Self { vectors: [[0.0; MAX_LANES]; K], lanes: [[0; MAX_LANES]; K] };
        let mut index = 0;
        while index < K * lane_count {
            let (vector, lane) = (index / lane_count, index % lane_count);
            let source = if is_interleaving {
                index % K * lane_count + index / K
            } else {
                lane * K + vector
            };
            table.vectors[vector][lane] = (source / lane_count) as f32;
            table.lanes[vector][lane] = (source % lane_count) as u32;
            index += 1;
        }
        table
    }
}

/// As [`RawMat::copy_from`], for a row-major `target` and a column-major `source`.
///
/// # Safety
/// - The matrices have the same shape, and do not overlap.
/// - `source` is readable and has row stride 1. `target` is writable and has column stride 1.
pub(super) unsafe fn transpose_matrix(backend: Backend, target: RawMat, source: RawMat) {
    let RawMat { row_count, column_count, .. } = target;
    let is_tall = row_count >= backend.lanes() && target.row_stride == column_count as isize;
    let is_wide = column_count >= backend.lanes() && source.column_stride == row_count as isize;
    // SAFETY: the guards ensure dense pixels of `K` elements, and at least one vector of them.
    unsafe {
        match (row_count, column_count) {
            (_, 2) if is_tall => shuffle_pixels::<2, true>(backend, target.start, source.t()),
            (_, 3) if is_tall => shuffle_pixels::<3, true>(backend, target.start, source.t()),
            (2, _) if is_wide => shuffle_pixels::<2, false>(backend, source.start, target),
            (3, _) if is_wide => shuffle_pixels::<3, false>(backend, source.start, target),
            _ => target.copy_from(backend, source),
        }
    }
}

/// Copies the `K` rows of `planes` to dense `pixels` of `K` elements, or back unless `IS_INTERLEAVING`.
///
/// # Safety
/// - `planes` has `K` contiguous rows of at least one vector, and there is a pixel for each column.
/// - The source is readable, the target is writable, and they do not overlap.
unsafe fn shuffle_pixels<const K: usize, const IS_INTERLEAVING: bool>(
    backend: Backend,
    pixels: *mut f32,
    planes: RawMat,
) {
    #[inline(always)]
    fn shuffle<S: Simd, const K: usize, const IS_INTERLEAVING: bool>(
        simd: S,
        inputs: [S::Vector; K],
    ) -> [S::Vector; K] {
        let table = const { &ShuffleTable::<K>::new(S::LANES, IS_INTERLEAVING) };
        let mut outputs = inputs;
        for (index, output) in outputs.iter_mut().enumerate() {
            let (sources, lanes) = (simd.read(&table.vectors[index]), &table.lanes[index]);
            for (source, &input) in inputs.iter().enumerate() {
                let permuted = simd.permute(input, lanes);
                *output = simd.select_equal(sources, simd.splat(source as f32), permuted, *output);
            }
        }
        outputs
    }
    with_simd!(backend, |simd| {
        let lane_count = count_lanes(simd);
        for vector in 0..planes.column_count.div_ceil(lane_count) {
            // The last vector overlaps the one before it.
            let column = (vector * lane_count).min(planes.column_count - lane_count);
            let in_planes = |k: usize| planes.at(k, 0).wrapping_add(column);
            let in_pixels = |k: usize| pixels.wrapping_add(column * K + k * lane_count);
            let mut inputs = [simd.zero(); K];
            // SAFETY: the `K` vectors on each side are the pixels from `column` on.
            unsafe {
                for (k, input) in inputs.iter_mut().enumerate() {
                    *input = simd.load(if IS_INTERLEAVING { in_planes(k) } else { in_pixels(k) });
                }
                for (k, output) in
                    shuffle::<_, K, IS_INTERLEAVING>(simd, inputs).into_iter().enumerate()
                {
                    simd.store(if IS_INTERLEAVING { in_pixels(k) } else { in_planes(k) }, output);
                }
            }
        }
    })
}

const fn count_lanes<S: Simd>(_: S) -> usize {
    S::LANES
}
