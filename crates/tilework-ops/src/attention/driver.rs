//! The blocked loops.
//!
//! A *band* of queries crosses the keys a block at a time, so each block is packed once for the band.
//! Within it, each *tile* of queries computes its scores, updates its running softmax, and adds its
//! weighted values to the output. Tiles and blocks start at fixed indices, so no result depends on
//! how bands are assigned to threads.

use super::inputs::{AttentionInputs, Dimensions, HeadOrder};
use super::scores::{HeadMask, RunningSoftmax, scale_values};
use crate::tasks::split_into_blocks;
use crate::tensor::RawTensor;
use gemm_pack::kernel::{FloatKernel, MatrixRows, Panels, RhsFormat, run_macro_kernel};
use gemm_pack::pack::pack_panels;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use tilework_core::epilogue::FusedEpilogue;
use tilework_core::memory::{Workspace, WorkspaceSize, pad_leading_dimension};
use tilework_core::{CpuProfile, RawMat, Result, parallel};
use tilework_simd::{Backend, Simd, with_simd};

/// The most keys of a block, whose packed keys and values stay in L2.
const BLOCK_KEYS: usize = 256;
/// The number of queries of a tile, whose scores for a whole block stay in L1.
const TILE_QUERIES: usize = 4 * FloatKernel::MR;
/// The most queries of a band, which amortise packing. Its queries and outputs stay in L2.
const MAX_BAND_QUERIES: usize = 16 * TILE_QUERIES;
/// The fewest queries that amortise packing the keys and the values.
const MIN_PACKING_QUERIES: usize = 4;
/// The most elements that a block's values span if they are read in place, from L1.
const MAX_UNPACKED_VALUES: usize = 4096;
/// The cost of the maximum and the exponential of one vector of scores.
const SOFTMAX_CYCLES_PER_VECTOR: f64 = 10.0;

/// One call, whose output is not empty.
pub(super) struct AttentionCall<'a> {
    pub backend: Backend,
    pub scale: f32,
    pub is_causal: bool,
    pub head_order: HeadOrder,
    pub inputs: &'a AttentionInputs<'a>,
    pub dimensions: Dimensions,
    pub output: RawTensor<'a>,
}

/// The right-hand side of a product.
#[derive(Clone, Copy)]
struct RightOperand {
    format: RhsFormat,
    panels: Panels<f32>,
    /// The factor that the product must still apply. The kernels are faster if it is 1.
    alpha: f32,
}

impl AttentionCall<'_> {
    /// Writes every element of the output, or none if it fails.
    ///
    /// # Safety
    /// `dimensions` are those of the inputs and the output, which is writable and overlaps no input.
    pub unsafe fn run(&self) -> Result<()> {
        let Dimensions { batch, head_count, query_count, key_count, head_size, value_size, .. } =
            self.dimensions;
        let (profile, matrix_count) = (CpuProfile::current(), batch * head_count);
        let feature_count = (head_size + value_size) as f64;
        let cycles_per_query = profile.fma_cycles(self.backend, feature_count)
            + SOFTMAX_CYCLES_PER_VECTOR / self.backend.lanes() as f64;
        let cycles_per_key = query_count as f64 * cycles_per_query
            + feature_count * profile.transpose_cycles_per_element;
        let cycles = matrix_count as f64 * key_count as f64 * cycles_per_key;
        let thread_count = parallel::estimate_thread_count(profile, cycles);
        // Causal bands differ in cost, so threads claim them one by one, and need several each.
        let min_band_count =
            if thread_count == 1 { 1 } else { (4 * thread_count).div_ceil(matrix_count) };
        let bands_per_matrix = query_count.div_ceil(MAX_BAND_QUERIES).max(min_band_count);
        let band_len = query_count.div_ceil(bands_per_matrix).next_multiple_of(TILE_QUERIES);
        let bands_per_matrix = query_count.div_ceil(band_len);
        let (band_count, next_band) = (matrix_count * bands_per_matrix, AtomicUsize::new(0));
        let workspace_size = self
            .list_buffer_lens()
            .into_iter()
            .fold(WorkspaceSize::ZERO, |size, len| size + WorkspaceSize::of::<f32>(len));
        parallel::run(thread_count.min(band_count), workspace_size, |_, mut workspace| {
            while let band = next_band.fetch_add(1, Ordering::Relaxed)
                && band < band_count
            {
                // The last queries of a causal head take the longest, so they come first.
                let first_query = (bands_per_matrix - 1 - band % bands_per_matrix) * band_len;
                let queries = first_query..query_count.min(first_query + band_len);
                // SAFETY: each band is claimed once, and has at most `MAX_BAND_QUERIES`.
                unsafe {
                    self.run_band(profile, band / bands_per_matrix, queries, workspace.reborrow())
                };
            }
        })
    }

    fn packs_blocks(&self) -> bool {
        self.dimensions.query_count >= MIN_PACKING_QUERIES
    }

    /// The most queries of a tile. With fewer keys than a block, more queries share the cost of starting
    /// a product, unless they would compute scores that are not visible.
    fn select_tile_len(&self) -> usize {
        let block_len = self.dimensions.key_count.clamp(1, BLOCK_KEYS);
        TILE_QUERIES * if self.is_causal { 1 } else { (BLOCK_KEYS / block_len).min(4) }
    }

    /// The lengths of the buffers for a tile's scores, a block's keys, and its values.
    fn list_buffer_lens(&self) -> [usize; 3] {
        let Dimensions { key_count, head_size, value_size, .. } = self.dimensions;
        let (block_len, nr) = (key_count.min(BLOCK_KEYS), self.backend.nr());
        let packed_len = if self.packs_blocks() { block_len } else { 0 };
        [
            self.select_tile_len() * pad_leading_dimension(block_len),
            head_size.saturating_mul(packed_len.next_multiple_of(nr)),
            packed_len.saturating_mul(value_size.next_multiple_of(nr)),
        ]
    }

    /// The number of keys that `query` may attend to.
    #[inline(always)]
    fn count_visible_keys(&self, query: usize) -> usize {
        let limit = if self.is_causal {
            self.inputs.past_len.saturating_add(query + 1)
        } else {
            usize::MAX
        };
        limit.min(self.dimensions.key_count)
    }

    /// # Safety
    /// As for [`run`](Self::run). `queries` is 1 to [`MAX_BAND_QUERIES`] rows of the head with the flat
    /// index `matrix`, and no other task has them.
    unsafe fn run_band(
        &self,
        profile: &CpuProfile,
        matrix: usize,
        queries: Range<usize>,
        mut workspace: Workspace<'_>,
    ) {
        let Self { backend, head_order, inputs, .. } = *self;
        let Dimensions { head_count, key_head_count, key_count, head_size, value_size, .. } =
            self.dimensions;
        let (sample, head) = (matrix / head_count, matrix % head_count);
        let [query, output] = [inputs.query.raw(), self.output]
            .map(|tensor| head_order.select_head(tensor, sample, head));
        let [key, value] = [&inputs.key, &inputs.value].map(|tensor| {
            head_order.select_head(tensor.raw(), sample, head / (head_count / key_head_count))
        });
        let mask = inputs.mask.as_ref().map(|mask| HeadMask::new(mask, sample, head));
        let [scores, key_buffer, value_buffer] =
            self.list_buffer_lens().map(|len| workspace.take::<f32>(len));
        let score_stride = pad_leading_dimension(key_count.min(BLOCK_KEYS));
        let mut states = [RunningSoftmax::EMPTY; MAX_BAND_QUERIES];
        if key_count == 0 {
            // SAFETY: these are the band's rows of the output.
            return queries.for_each(|row| unsafe { output.at(row, 0).write_bytes(0, value_size) });
        }
        for keys in split_into_blocks(0..self.count_visible_keys(queries.end - 1), BLOCK_KEYS) {
            // SAFETY: `keys` are rows of both matrices, and the buffers hold a block.
            let (key_block, value_block) = unsafe {
                (
                    self.prepare_operand(
                        key.block(keys.clone(), 0..head_size).t(),
                        RhsFormat::Columns,
                        self.scale,
                        key_buffer,
                    ),
                    self.prepare_operand(
                        value.block(keys.clone(), 0..value_size),
                        RhsFormat::Rows,
                        1.0,
                        value_buffer,
                    ),
                )
            };
            for tile in split_into_blocks(queries.clone(), self.select_tile_len()) {
                let keys = keys.start..keys.end.min(self.count_visible_keys(tile.end - 1));
                if keys.is_empty() {
                    continue;
                }
                let states = &mut states[tile.start - queries.start..][..tile.len()];
                let output = output.block(tile.clone(), 0..value_size);
                let mut score_epilogue =
                    FusedEpilogue::new(scores.as_mut_ptr(), score_stride as isize);
                score_epilogue.alpha = key_block.alpha;
                let mut output_epilogue = FusedEpilogue::new(output.start, output.row_stride);
                if keys.start > 0 {
                    output_epilogue.set_addend(output, 1.0);
                }
                // SAFETY: `scores` holds the tile's scores for `keys`, which are the first of the
                // block. `output` belongs to this task, and the first block has initialised it.
                unsafe {
                    let query = query.block(tile.clone(), 0..head_size);
                    self.multiply(profile, query, key_block, keys.len(), score_epilogue);
                    let tile_scores = TileScores {
                        scores,
                        score_stride,
                        first_query: tile.start,
                        keys: keys.clone(),
                    };
                    with_simd!(backend, |simd| self.exponentiate_scores(
                        simd,
                        tile_scores,
                        mask,
                        states,
                        output
                    ));
                    let weights = RawMat::row_major(
                        scores.as_mut_ptr(),
                        tile.len(),
                        keys.len(),
                        score_stride,
                    );
                    self.multiply(profile, weights, value_block, value_size, output_epilogue);
                }
            }
        }
        with_simd!(backend, |simd| for (row, state) in queries.zip(&states) {
            // SAFETY: this is a row of the band, which the first block has initialised.
            let values = unsafe { std::slice::from_raw_parts_mut(output.at(row, 0), value_size) };
            scale_values(simd, values, state.compute_normalizer());
        })
    }

    /// Packs `scale` · `matrix` into `buffer`, or describes it in place if the call has few queries, or
    /// if it is small and has contiguous rows.
    ///
    /// # Safety
    /// `matrix` is readable, and is laid out as `unpacked_format` requires.
    unsafe fn prepare_operand(
        &self,
        matrix: RawMat,
        unpacked_format: RhsFormat,
        scale: f32,
        buffer: &mut [f32],
    ) -> RightOperand {
        let backend = self.backend;
        let is_in_l1 = unpacked_format == RhsFormat::Rows
            && matrix.row_count.saturating_mul(matrix.row_stride.unsigned_abs())
                <= MAX_UNPACKED_VALUES;
        let is_packed = self.packs_blocks() && !is_in_l1;
        let (format, start, row_stride, panel_stride) = if is_packed {
            let width = RhsFormat::Panels.panel_width(backend, matrix.column_count);
            // SAFETY: `matrix` is readable, and `buffer` is scratch.
            unsafe { pack_panels(backend, matrix, buffer, width) };
            if scale != 1.0 {
                let len = matrix.row_count * matrix.column_count.next_multiple_of(width);
                with_simd!(backend, |simd| scale_values(simd, &mut buffer[..len], scale));
            }
            (
                RhsFormat::Panels,
                buffer.as_mut_ptr(),
                width as isize,
                (width * matrix.row_count) as isize,
            )
        } else if unpacked_format == RhsFormat::Columns {
            (unpacked_format, matrix.start, 1, matrix.column_stride)
        } else {
            (unpacked_format, matrix.start, matrix.row_stride, backend.nr() as isize)
        };
        RightOperand {
            format,
            panels: format.describe_panels(backend, start, row_stride, panel_stride),
            alpha: if is_packed { 1.0 } else { scale },
        }
    }

    /// Multiplies `left` by the first `column_count` columns of `right`.
    ///
    /// # Safety
    /// - `left` is readable and has contiguous rows. `right` has a row for each of its columns.
    /// - The epilogue's output is writable for the product, and overlaps neither operand.
    unsafe fn multiply(
        &self,
        profile: &CpuProfile,
        left: RawMat,
        mut right: RightOperand,
        column_count: usize,
        epilogue: FusedEpilogue,
    ) {
        let (mut kernel, depth) = (FloatKernel::new(self.backend, right.format), left.column_count);
        let (blocking, mut rows) =
            (kernel.select_blocking(profile, depth), MatrixRows::new(left, epilogue));
        // SAFETY: every block of the product is inside both operands and the output.
        unsafe {
            run_macro_kernel(
                profile,
                &mut kernel,
                blocking,
                &mut rows,
                &mut right.panels,
                depth,
                column_count,
            )
        }
    }

    /// Turns a tile's scores into exponentials, and rescales `output` to their new maxima.
    ///
    /// # Safety
    /// `output` has a writable row for each state, which is initialised unless the keys start at 0.
    #[inline(always)]
    unsafe fn exponentiate_scores<S: Simd>(
        &self,
        simd: S,
        TileScores { scores, score_stride, first_query, keys }: TileScores<'_>,
        mask: Option<HeadMask<'_>>,
        states: &mut [RunningSoftmax],
        output: RawMat,
    ) {
        let padded_len = keys.len().next_multiple_of(S::LANES);
        for (row, (state, scores)) in
            states.iter_mut().zip(scores.chunks_exact_mut(score_stride)).enumerate()
        {
            let visible_keys = keys.start..keys.end.min(self.count_visible_keys(first_query + row));
            let visible_len = visible_keys.len();
            if let Some(mask) = mask {
                mask.apply(first_query + row, keys.start, &mut scores[..visible_len]);
            }
            // Whole vectors are stored, so that the loads which follow can be forwarded.
            for first in (visible_len - visible_len % S::LANES..padded_len).step_by(S::LANES) {
                let (vector, count) =
                    (&mut scores[first..first + S::LANES], visible_len.saturating_sub(first));
                simd.write(
                    vector,
                    simd.select_first(count, simd.read(vector), simd.splat(f32::NEG_INFINITY)),
                );
            }
            let factor = state.update_maximum(simd, &scores[..padded_len]);
            if keys.start > 0 && factor != 1.0 {
                // SAFETY: this is an initialised row of the output.
                let values = unsafe {
                    std::slice::from_raw_parts_mut(output.at(row, 0), output.column_count)
                };
                scale_values(simd, values, factor);
            }
        }
        for (state, scores) in states.iter_mut().zip(scores.chunks_exact_mut(score_stride)) {
            state.exponentiate(simd, &mut scores[..padded_len]);
        }
    }
}

/// The scores of a tile of queries for some keys, a row for each query.
struct TileScores<'a> {
    scores: &'a mut [f32],
    /// It is at least the number of keys, rounded up to whole vectors.
    score_stride: usize,
    first_query: usize,
    keys: Range<usize>,
}
