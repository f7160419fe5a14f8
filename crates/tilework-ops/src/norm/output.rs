//! The pass that writes normalised values.

use super::statistics::Standardizer;
use crate::tasks::LINE_ELEMENTS;
use tilework_simd::{Simd, prefetch};

/// `COUNT` adjacent rows of `len` elements, and the address of their results.
#[derive(Clone, Copy)]
pub(super) struct Rows<const COUNT: usize> {
    pub source: *const f32,
    pub target: *mut f32,
    pub len: usize,
    /// The distance in elements to the input that the next statistics pass reads.
    pub prefetch_offset: usize,
}

/// Consecutive elements, and the address of their results.
pub(super) type Run = Rows<1>;

impl<const COUNT: usize> Rows<COUNT> {
    /// Stores `function(x, index, lane_count)`, where x has each row's vector from element `index` on.
    ///
    /// # Safety
    /// The rows are readable at `source` and writable at `target`, which are identical or disjoint.
    #[inline(always)]
    unsafe fn map_vectors<S: Simd>(
        self,
        simd: S,
        function: impl Fn([S::Vector; COUNT], usize, usize) -> [S::Vector; COUNT],
    ) {
        let mut index = 0;
        macro_rules! map_column {
            ($lane_count:expr) => {
                let mut x = [simd.zero(); COUNT];
                // SAFETY: the loop conditions keep the lanes below `len`.
                unsafe {
                    for (row, x) in x.iter_mut().enumerate() {
                        *x = simd.load_up_to(self.source.add(row * self.len + index), $lane_count);
                    }
                    for (row, y) in function(x, index, $lane_count).into_iter().enumerate() {
                        simd.store_up_to(self.target.add(row * self.len + index), $lane_count, y);
                    }
                }
                index += S::LANES;
            };
        }
        while index + LINE_ELEMENTS <= self.len {
            for row in 0..COUNT {
                prefetch(self.source.wrapping_add(row * self.len + index + self.prefetch_offset));
            }
            for _ in 0..LINE_ELEMENTS / S::LANES {
                map_column!(S::LANES);
            }
        }
        while index < self.len {
            map_column!(self.len - index);
        }
    }

    /// # Safety
    /// As for [`map_vectors`](Self::map_vectors), and `scales` and `biases` have `len` elements.
    #[inline(always)]
    pub unsafe fn write_elements<S: Simd>(
        self,
        simd: S,
        standardizers: [Standardizer; COUNT],
        scales: &[f32],
        biases: &[f32],
    ) {
        // SAFETY: `map_vectors` passes only lanes below `len`.
        unsafe {
            self.map_vectors(
                simd,
                #[inline(always)]
                |mut x, index, lane_count| {
                    let column_scale = simd.load_up_to(scales.as_ptr().add(index), lane_count);
                    let column_bias = simd.load_up_to(biases.as_ptr().add(index), lane_count);
                    for (x, Standardizer { pivot, scale, shift }) in x.iter_mut().zip(standardizers)
                    {
                        let centered = simd.sub(*x, simd.splat(pivot));
                        let standardized =
                            simd.mul_add(centered, simd.splat(scale), simd.splat(shift));
                        *x = simd.mul_add(standardized, column_scale, column_bias);
                    }
                    x
                },
            )
        }
    }
}

impl Run {
    /// # Safety
    /// As for [`map_vectors`](Self::map_vectors).
    #[inline(always)]
    pub unsafe fn write_plane<S: Simd>(
        self,
        simd: S,
        standardizer: Standardizer,
        scale: f32,
        bias: f32,
    ) {
        let Standardizer { pivot, scale, shift } = standardizer.then_affine(scale, bias);
        let (pivot, scale, shift) = (simd.splat(pivot), simd.splat(scale), simd.splat(shift));
        // SAFETY: the preconditions are the same.
        unsafe {
            self.map_vectors(
                simd,
                #[inline(always)]
                |[x], _, _| [simd.mul_add(simd.sub(x, pivot), scale, shift)],
            )
        }
    }

    /// As [`write_plane`](Self::write_plane), with a function for each element.
    ///
    /// # Safety
    /// As for [`map_vectors`](Self::map_vectors), and the three slices have at least `len` elements.
    #[inline(always)]
    pub unsafe fn write_columns<S: Simd>(
        self,
        simd: S,
        pivots: &[f32],
        scales: &[f32],
        shifts: &[f32],
    ) {
        // SAFETY: `map_vectors` passes only lanes below `len`.
        unsafe {
            self.map_vectors(
                simd,
                #[inline(always)]
                |[x], index, lane_count| {
                    [simd.mul_add(
                        simd.sub(x, simd.load_up_to(pivots.as_ptr().add(index), lane_count)),
                        simd.load_up_to(scales.as_ptr().add(index), lane_count),
                        simd.load_up_to(shifts.as_ptr().add(index), lane_count),
                    )]
                },
            )
        }
    }
}
