//! Transposing planes of sums into pixels, and applying the epilogue.

use super::product::CHUNK_VECTORS;
use tilework_core::epilogue::{FusedEpilogue, TilePosition};
use tilework_simd::{Backend, MAX_LANES, Simd, vector_array, with_simd};

/// With more planes, transposing is faster than interleaving.
pub(super) const MAX_INTERLEAVED_PLANES: usize = 3;
/// The cells that are transposed together.
const QUAD_LEN: usize = 4;

/// The length of a buffer for the sums of `plane_count` planes, which includes what vectors read
/// beyond them.
pub(super) fn count_sums(backend: Backend, plane_count: usize) -> usize {
    (plane_count + backend.lanes()) * CHUNK_VECTORS * backend.lanes() + MAX_LANES
}

/// Consecutive cells of some planes of sums, which are a chunk apart.
///
/// They are *valid* if `sums` is inside a buffer of [`count_sums`] for these planes, and the epilogue
/// is valid for a row for each cell and a column for each plane.
#[derive(Clone, Copy)]
pub(super) struct CellRun {
    pub sums: *const f32,
    pub plane_count: usize,
    pub cell_count: usize,
    /// Its bias is ignored, since the sums include it.
    pub epilogue: FusedEpilogue,
}

/// Whether rows of `column_count` columns are adjacent in the output and in the addend.
#[inline]
pub(super) fn has_adjacent_rows(epilogue: &FusedEpilogue, column_count: usize) -> bool {
    epilogue.output_stride == column_count as isize
        && (epilogue.addend.is_null() || epilogue.addend_stride == column_count as isize)
}

impl CellRun {
    /// # Safety
    /// The run is valid.
    pub unsafe fn store(&self, backend: Backend) {
        // SAFETY: the run is valid, and each arm's condition is its function's.
        with_simd!(backend, |simd| unsafe {
            let (column_bias, row_bias) = (std::ptr::null(), std::ptr::null());
            // Constant fields let the compiler remove those steps of the epilogue.
            let epilogue = FusedEpilogue { alpha: 1.0, column_bias, row_bias, ..self.epilogue };
            let run = Self { epilogue, ..*self };
            match (run.plane_count, has_adjacent_rows(&epilogue, run.plane_count)) {
                (1, true) => run.store_interleaved::<_, 1>(simd),
                (2, true) => run.store_interleaved::<_, 2>(simd),
                (MAX_INTERLEAVED_PLANES, true) => {
                    run.store_interleaved::<_, MAX_INTERLEAVED_PLANES>(simd)
                }
                _ => run.store_transposed(simd),
            }
        })
    }

    /// Interleaves the planes into whole vectors of the output.
    ///
    /// # Safety
    /// The run is valid, and has `N` planes and [adjacent rows](has_adjacent_rows).
    #[inline(always)]
    unsafe fn store_interleaved<S: Simd, const N: usize>(self, simd: S) {
        for cell in (0..self.cell_count).step_by(S::LANES) {
            let (sums, chunk_len) = (self.sums.wrapping_add(cell), CHUNK_VECTORS * S::LANES);
            // SAFETY: the buffer extends a vector beyond the cells.
            let planes = unsafe { vector_array!(simd, |i| simd.load(sums.add(i * chunk_len))) };
            let vectors = interleave(simd, planes);
            let (column, len) = (cell * N, (self.cell_count - cell) * N);
            let position = TilePosition { rows: [0], row_count: 1, column, last_lanes: S::LANES };
            // SAFETY: `len` outputs follow `column`, and no store exceeds them.
            unsafe {
                if len >= N * S::LANES {
                    self.epilogue.store_tile(simd, [vectors], &position);
                    continue;
                }
                for (first, vector) in (0..len).step_by(S::LANES).zip(vectors) {
                    let (column, last_lanes) = (column + first, S::LANES.min(len - first));
                    self.epilogue.store_tile(
                        simd,
                        [[vector]],
                        &TilePosition { column, last_lanes, ..position },
                    );
                }
            }
        }
    }

    /// # Safety
    /// The run is valid.
    #[inline(always)]
    unsafe fn store_transposed<S: Simd>(self, simd: S) {
        let whole_len = self.cell_count / QUAD_LEN * QUAD_LEN;
        for plane in (0..self.plane_count).step_by(S::LANES) {
            let lane_count = S::LANES.min(self.plane_count - plane);
            macro_rules! store_whole_quads {
                ($lane_count:expr) => {
                    for cell in (0..whole_len).step_by(QUAD_LEN) {
                        self.store_quad(simd, [cell, plane], [QUAD_LEN, $lane_count]);
                    }
                };
            }
            // SAFETY: all of these cells and planes are the run's.
            unsafe {
                // A constant lane count removes the branches of a partial store.
                match lane_count {
                    4 => store_whole_quads!(4),
                    _ if lane_count == S::LANES => store_whole_quads!(S::LANES),
                    _ => store_whole_quads!(lane_count),
                }
                if whole_len < self.cell_count {
                    let size = [self.cell_count - whole_len, lane_count];
                    self.store_quad(simd, [whole_len, plane], size);
                }
            }
        }
    }

    /// Stores up to [`QUAD_LEN`] cells of up to a vector of planes.
    ///
    /// # Safety
    /// The run is valid, and has those cells and planes.
    #[inline(always)]
    unsafe fn store_quad<S: Simd>(
        &self,
        simd: S,
        [cell, plane]: [usize; 2],
        [cell_count, plane_count]: [usize; 2],
    ) {
        let chunk_len = CHUNK_VECTORS * S::LANES;
        let mut quads = [simd.zero(); QUAD_LEN];
        for (index, quad) in quads.iter_mut().enumerate() {
            let source = self.sums.wrapping_add((plane + index) * chunk_len + cell);
            // SAFETY: the buffer extends a vector of planes and a vector of cells beyond the run.
            *quad = unsafe { simd.load_quads(source, (QUAD_LEN * chunk_len) as isize) };
        }
        let [a, b, c, d] = simd.transpose_quads(quads);
        let position = TilePosition {
            rows: std::array::from_fn(|index| index.min(cell_count - 1)),
            row_count: cell_count,
            column: plane,
            last_lanes: plane_count,
        };
        // SAFETY: the position has only those cells and planes.
        unsafe { self.epilogue.skip_rows(cell).store_tile(simd, [[a], [b], [c], [d]], &position) };
    }
}

/// The vectors whose element `cell · N + plane` is lane `cell` of that plane.
#[inline(always)]
fn interleave<S: Simd, const N: usize>(simd: S, planes: [S::Vector; N]) -> [S::Vector; N] {
    vector_array!(simd, |index| {
        let (mut cells, mut sources) = ([0; MAX_LANES], [0.0; MAX_LANES]);
        for lane in 0..S::LANES {
            let element = index * S::LANES + lane;
            (cells[lane], sources[lane]) = ((element / N) as u32, (element % N) as f32);
        }
        let mut vector = simd.permute(planes[0], &cells);
        for (plane, &values) in planes.iter().enumerate().skip(1) {
            let (sources, values) = (simd.read(&sources), simd.permute(values, &cells));
            vector = simd.select_equal(sources, simd.splat(plane as f32), values, vector);
        }
        vector
    })
}
