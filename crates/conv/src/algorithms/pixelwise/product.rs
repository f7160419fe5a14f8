//! The kernel: broadcast weights times vectors of cells.

use std::array::from_fn;
use tilework_core::epilogue::{FusedEpilogue, TilePosition};

use tilework_simd::{Backend, MAX_LANES, Simd, with_simd};

/// The vectors of a tile of 1, 2, 3 and 4 outputs, which fill 16 registers.
const TILE_VECTORS: [usize; 4] = [8, 6, 4, 3];
/// The vectors of cells whose sums are in L1 together. It is a multiple of every tile.
pub(super) const CHUNK_VECTORS: usize = 24;
/// An upper bound on the cells of a tile.
pub(super) const MAX_TILE_CELLS: usize = TILE_VECTORS[0] * MAX_LANES;

/// The `[outputs, vectors]` of the fewest tiles that cover `output_count` outputs, balanced.
#[inline]
pub(super) fn list_tiles(mut output_count: usize) -> impl Iterator<Item = [usize; 2]> {
    std::iter::from_fn(move || {
        let outputs = match output_count {
            0 => return None,
            5 | 6 | 9 => 3,
            _ => output_count.min(TILE_VECTORS.len()),
        };
        output_count -= outputs;
        Some([outputs, TILE_VECTORS[outputs - 1]])
    })
}

/// `sums[output][cell] = bias[output] + Σₖ weights[k][output] · planes[offsets[k] + cell]`.
///
/// It is *valid* if:
/// - `planes` has `cell_count + MAX_TILE_CELLS` readable elements from each offset on;
/// - `weights` has a row for each offset;
/// - `cell_count` is at most a chunk, and `sums` has a writable chunk for each output;
/// - `bias` is null, or has a value for each output.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub planes: *const f32,
    pub offsets: &'a [usize],
    pub weights: *const f32,
    pub bias: *const f32,
    pub sums: *mut f32,
    pub output_count: usize,
    pub cell_count: usize,
}

impl Product<'_> {
    /// # Safety
    /// The product is valid.
    pub unsafe fn compute(&self, backend: Backend) {
        let mut first_output = 0;
        macro_rules! compute {
            ($outputs:literal) => {
                // SAFETY: the tiles partition the outputs of a valid product.
                with_simd!(backend, |simd| unsafe {
                    self.compute_tiles::<_, $outputs, { TILE_VECTORS[$outputs - 1] }>(
                        simd,
                        first_output,
                    )
                })
            };
        }
        for [outputs, _] in list_tiles(self.output_count) {
            match outputs {
                1 => compute!(1),
                2 => compute!(2),
                3 => compute!(3),
                _ => compute!(4),
            }
            first_output += outputs;
        }
    }

    /// # Safety
    /// The product is valid, and has `OUTPUTS` outputs from `first_output` on.
    #[inline(always)]
    unsafe fn compute_tiles<S: Simd, const OUTPUTS: usize, const VECTORS: usize>(
        self,
        simd: S,
        first_output: usize,
    ) {
        let chunk_len = (CHUNK_VECTORS * S::LANES) as isize;
        let epilogue =
            FusedEpilogue { row_bias: self.bias, ..FusedEpilogue::new(self.sums, chunk_len) }
                .skip_rows(first_output);
        for cell in (0..self.cell_count).step_by(VECTORS * S::LANES) {
            let mut tile = [[simd.zero(); VECTORS]; OUTPUTS];
            let (cells, mut weights) =
                (self.planes.wrapping_add(cell), self.weights.wrapping_add(first_output));
            for &offset in self.offsets {
                let scalars = from_fn(|output| weights.wrapping_add(output));
                let vectors =
                    from_fn(|index| cells.wrapping_add(offset).wrapping_add(index * S::LANES));
                // SAFETY: a tile has at most `MAX_TILE_CELLS`, and the weights are this offset's.
                unsafe {
                    accumulate_outer_product::<S, OUTPUTS, VECTORS>(
                        simd, &mut tile, scalars, vectors,
                    )
                };
                weights = weights.wrapping_add(self.output_count);
            }
            let rows = from_fn(|output| output);
            let position =
                TilePosition { rows, row_count: OUTPUTS, column: cell, last_lanes: S::LANES };
            // SAFETY: a chunk is whole tiles.
            unsafe { epilogue.store_tile(simd, tile, &position) };
        }
    }
}

/// Adds the product of each of `scalars` and each of `vectors` to `tile`. The operand that has fewer
/// elements stays in registers.
///
/// # Safety
/// An element is readable at each of `scalars`, and a vector at each of `vectors`.
#[inline(always)]
unsafe fn accumulate_outer_product<S: Simd, const MR: usize, const NV: usize>(
    simd: S,
    tile: &mut [[S::Vector; NV]; MR],
    scalars: [*const f32; MR],
    vectors: [*const f32; NV],
) {
    let (mut a, mut b) = ([simd.zero(); MR], [simd.zero(); NV]);
    for outer in 0..MR.max(NV) {
        for inner in 0..MR.min(NV) {
            let [i, v] = if MR > NV { [outer, inner] } else { [inner, outer] };
            // SAFETY: these are a scalar and a vector of the operands.
            unsafe {
                if i == 0 {
                    b[v] = simd.load(vectors[v]);
                }
                if v == 0 {
                    a[i] = simd.splat(*scalars[i]);
                }
            }
            // With one row, a plain multiply-add can take the vector as a memory operand.
            tile[i][v] = match MR {
                1 => simd.mul_add(a[i], b[v], tile[i][v]),
                _ => simd.accumulate(tile[i][v], a[i], b[v]),
            };
        }
    }
}
