//! One register tile of a product, whose weights are transformed in registers.
//!
//! A separate pass over the weights is bound by its stores, and on a few tiles takes as long as the
//! products. Here a weight of three taps costs two more multiply-adds.

use gemm_pack::kernel::FloatKernel;
use tilework_core::epilogue::{FusedEpilogue, TileEpilogue, TilePosition};
use tilework_core::memory::CACHE_LINE_BYTES;
use tilework_simd::{Backend, Simd, optimization_barrier, prefetch, with_simd};

/// The number of horizontal taps that the kernel evaluates.
pub(super) const FUSED_TAPS: usize = 3;
/// The number of k in one iteration of the K loop.
const UNROLL: usize = 4;

/// `sums = inputs · (taps[0] + point · (taps[1] + point · taps[2]))` for one panel. Strides are in
/// elements.
#[derive(Clone, Copy)]
pub(super) struct FusedProduct {
    pub backend: Backend,
    /// At most [`FloatKernel::MR`].
    pub row_count: usize,
    pub depth: usize,
    pub inputs: *const f32,
    pub input_stride: usize,
    pub sums: *mut f32,
    pub sum_stride: usize,
    /// Whether to overwrite the sums, rather than add to them.
    pub is_first_block: bool,
    /// The panel of tap 0, whose rows have `nr` elements.
    pub taps: *const f32,
    pub tap_stride: usize,
    pub point: f32,
    /// If set, the transformed panel is stored there for other rows. `row_count` is then at least 4.
    pub weights: Option<*mut f32>,
    /// An address to prefetch from, and how far it advances for each k: at most half a panel row.
    pub prefetch: *const u8,
    pub prefetch_bytes_per_k: usize,
}

impl FusedProduct {
    /// Moves to the next panel, whose taps are `panel_stride` elements later.
    #[inline(always)]
    pub fn advance_panel(&mut self, panel_stride: usize) {
        let nr = self.backend.nr();
        (self.sums, self.taps) = (self.sums.wrapping_add(nr), self.taps.wrapping_add(panel_stride));
        self.weights = self.weights.map(|weights| weights.wrapping_add(self.depth * nr));
    }

    /// # Safety
    /// - `row_count` rows of `depth` inputs are readable, and as many rows of `nr` sums are writable.
    /// - The three panels have `depth` readable rows, and `weights` has as many writable ones.
    pub unsafe fn multiply(&self) {
        const { assert!(FloatKernel::MR == 6) };
        macro_rules! dispatch {
            ($(($row_count:literal, $stores:literal))*) => {
                match (self.row_count, self.weights.is_some()) {
                    // SAFETY: the constants are this product's, and the preconditions are the same.
                    $(($row_count, $stores) => with_simd!(self.backend, |simd| unsafe {
                        self.select_width::<_, $row_count, $stores>(simd)
                    }),)*
                    _ => unreachable!("row_count is 1 to 6, and at least 4 if weights is set"),
                }
            };
        }
        dispatch!((1, false)(2, false)(3, false)(4, false)(5, false)(6, false)(4, true)(5, true)(
            6, true
        ))
    }

    /// # Safety
    /// As for [`Self::compute_tile`].
    #[inline(always)]
    unsafe fn select_width<S: Simd, const MR: usize, const STORES: bool>(&self, simd: S) {
        const { assert!(matches!(S::PANEL_VECTORS, 2 | 4)) };
        // SAFETY: `NV` is the panel's width.
        unsafe {
            if const { S::PANEL_VECTORS == 2 } {
                self.compute_tile::<S, MR, 2, STORES>(simd)
            } else {
                self.compute_tile::<S, MR, 4, STORES>(simd)
            }
        }
    }

    /// # Safety
    /// As for [`Self::multiply`]. `MR` is `row_count`, and `STORES` is whether `weights` is set.
    #[inline(always)]
    unsafe fn compute_tile<S: Simd, const MR: usize, const NV: usize, const STORES: bool>(
        &self,
        simd: S,
    ) {
        let (mut tile, point, nr) =
            ([[simd.zero(); NV]; MR], simd.splat(self.point), NV * S::LANES);
        let (mut inputs, mut taps, mut prefetch_ptr) = (self.inputs, self.taps, self.prefetch);
        let (mut weights, mut remaining) = (self.weights.unwrap_or_default(), self.depth);
        let Self { input_stride, tap_stride, prefetch_bytes_per_k, .. } = *self;
        macro_rules! accumulate_steps {
            ($count:expr) => {
                // Without the barrier, LLVM may keep a pointer for every row, and spill them.
                let input_stride = optimization_barrier(input_stride as isize) as usize;
                for k in 0..$count {
                    // SAFETY: `$count` rows of the panels, and columns of the inputs, remain.
                    unsafe {
                        let mut b = [simd.zero(); NV];
                        for v in 0..NV {
                            let offset = k * nr + v * S::LANES;
                            b[v] = simd.load(taps.add(2 * tap_stride + offset));
                            b[v] =
                                simd.mul_add(b[v], point, simd.load(taps.add(tap_stride + offset)));
                            b[v] = simd.mul_add(b[v], point, simd.load(taps.add(offset)));
                            if STORES {
                                simd.store(weights.add(offset), b[v]);
                            }
                        }
                        for i in 0..MR {
                            let a = simd.splat(*inputs.add(i * input_stride + k));
                            for v in 0..NV {
                                tile[i][v] = simd.accumulate(tile[i][v], a, b[v]);
                            }
                        }
                    }
                }
                (inputs, taps) = (inputs.wrapping_add($count), taps.wrapping_add($count * nr));
                (weights, remaining) = (weights.wrapping_add($count * nr), remaining - $count);
            };
        }
        while remaining >= UNROLL {
            for line in 0..(UNROLL * nr * size_of::<f32>()).div_ceil(2 * CACHE_LINE_BYTES) {
                prefetch(prefetch_ptr.wrapping_add(line * CACHE_LINE_BYTES));
            }
            prefetch_ptr = prefetch_ptr.wrapping_add(UNROLL * prefetch_bytes_per_k);
            accumulate_steps!(UNROLL);
        }
        while remaining > 0 {
            accumulate_steps!(1);
        }
        let rows = std::array::from_fn(|i| i);
        let position = TilePosition { rows, row_count: MR, column: 0, last_lanes: S::LANES };
        let epilogue = FusedEpilogue::new(self.sums, self.sum_stride as isize);
        // SAFETY: the position is `row_count` rows of `nr` sums.
        unsafe {
            epilogue.for_k_block(self.is_first_block, true).store_tile(simd, tile, &position)
        };
    }
}
