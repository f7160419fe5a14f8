//! The depthwise kernel for strides 1 and 2. A tile is consecutive pixels of a row, so each input is
//! loaded once for all the windows that contain it.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use super::filter::DepthwiseFilter;
use crate::driver::{Block, div_ceil_by_step};
use crate::filter::FilterShape;
use tilework_core::CpuProfile;
use tilework_core::epilogue::{FusedEpilogue, TilePosition};
use tilework_core::memory::CACHE_LINE_BYTES;
use tilework_simd::{Simd, optimization_barrier, prefetch, with_simd};

/// The pixels of a tile. Image classifiers' rows are usually a multiple of it.
pub(super) const TILE_PIXELS: usize = 7;
/// Eight accumulators hide the latency of a multiply-add, and leave enough of 16 registers for seven
/// weights. The common kernels use this tile unless it computes more pixels past the end of a row.
const WIDE_TILE_PIXELS: usize = 8;
/// If a kernel of three taps at stride 2 is bound by memory, fewer streams are faster.
const MEMORY_BOUND_TILE_PIXELS: usize = 4;
/// As a kernel width: any width, processed a few taps at a time.
const ANY_WIDTH: usize = 0;

pub(super) fn is_applicable(shape: &FilterShape) -> bool {
    // At stride 1, a dilated row is interleaved rows without dilation.
    let max_stride = if shape.is_dilated[1] { 1 } else { 2 };
    (shape.inputs, shape.outputs) == (1, 1) && shape.stride[1] <= max_stride
}

/// Whether the kernel converts a u8 input as it loads it. A wider kernel uses each input so often that
/// converting it once, by staging, costs little.
pub(super) fn reads_bytes(shape: &FilterShape) -> bool {
    is_applicable(shape)
        && shape.kernel[1] == 3
        && shape.group_count.is_multiple_of(shape.backend.lanes())
}

/// The format of the input's elements.
trait InputFormat: Copy {
    type Element: Copy;

    /// # Safety
    /// `lane_count` elements are readable. For bytes, they are a whole vector.
    unsafe fn load<S: Simd>(
        self,
        simd: S,
        source: *const Self::Element,
        lane_count: usize,
    ) -> S::Vector;
}

#[derive(Clone, Copy)]
struct Floats;

impl InputFormat for Floats {
    type Element = f32;

    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S, source: *const f32, lane_count: usize) -> S::Vector {
        // SAFETY: these lanes are readable.
        unsafe { simd.load_up_to(source, lane_count) }
    }
}

#[derive(Clone, Copy)]
struct Bytes {
    zero_point: u8,
}

impl InputFormat for Bytes {
    type Element = u8;

    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S, source: *const u8, lane_count: usize) -> S::Vector {
        debug_assert_eq!(lane_count, S::LANES);
        // SAFETY: a whole vector is readable.
        let levels = unsafe { simd.load_u8(source) };
        simd.convert_to_float(simd.sub_int(levels, simd.splat_int(self.zero_point.into())))
    }
}

/// # Safety
/// - The kernel [is applicable](is_applicable) to the filter, and [reads bytes](reads_bytes) if the block has them.
/// - `block` is [valid](Block), and its axes are forward ones with the filter's kernel size and stride.
/// - Its channels are the filter's, and start on a strip.
pub(super) unsafe fn convolve_block(profile: &CpuProfile, filter: &DepthwiseFilter, block: &Block) {
    debug_assert!(is_applicable(&filter.shape));
    debug_assert_eq!(block.grid.axes[1].stride(), filter.shape.stride[1]);
    macro_rules! convolve {
        ($pixels:expr, $width:expr, $stride:literal) => {
            convolve!($pixels, $width, $stride, Floats)
        };
        ($pixels:expr, $width:expr, $stride:literal, $format:expr) => {
            // SAFETY: the preconditions are the same, and the match below has checked the constants.
            with_simd!(filter.shape.backend, |simd| unsafe {
                convolve_rows::<_, _, { $pixels }, { $width }, $stride>(
                    simd, profile, filter, block, $format,
                )
            })
        };
    }
    if let Some(zero_point) = block.input_zero_point {
        return match filter.shape.stride[1] {
            1 => convolve!(TILE_PIXELS, 3, 1, Bytes { zero_point }),
            _ => convolve!(TILE_PIXELS, 3, 2, Bytes { zero_point }),
        };
    }
    let width_axis = &block.grid.axes[1];
    let row_len = div_ceil_by_step(width_axis.output(), width_axis.dilation());
    let prefers_wide_tile =
        row_len.next_multiple_of(WIDE_TILE_PIXELS) <= row_len.next_multiple_of(TILE_PIXELS);
    match (filter.shape.kernel[1], filter.shape.stride[1]) {
        (3, 1) if prefers_wide_tile => convolve!(WIDE_TILE_PIXELS, 3, 1),
        (5, 1) if prefers_wide_tile => convolve!(WIDE_TILE_PIXELS, 5, 1),
        (7, 1) if prefers_wide_tile => convolve!(WIDE_TILE_PIXELS, 7, 1),
        (2, 1) => convolve!(TILE_PIXELS, 2, 1),
        (3, 1) => convolve!(TILE_PIXELS, 3, 1),
        (5, 1) => convolve!(TILE_PIXELS, 5, 1),
        (7, 1) => convolve!(TILE_PIXELS, 7, 1),
        (_, 1) => convolve!(TILE_PIXELS, ANY_WIDTH, 1),
        (3, _) if is_memory_bound(profile, block) => convolve!(MEMORY_BOUND_TILE_PIXELS, 3, 2),
        (3, _) => convolve!(TILE_PIXELS, 3, 2),
        (5, _) => convolve!(TILE_PIXELS, 5, 2),
        (_, _) => convolve!(TILE_PIXELS, ANY_WIDTH, 2),
    }
}

/// Whether a sample of the input is well beyond L2.
#[inline(always)]
fn is_memory_bound(profile: &CpuProfile, block: &Block) -> bool {
    block.grid.input_strides.sample.unsigned_abs() > 2 * profile.l2_bytes / size_of::<f32>()
}

/// # Safety
/// As for [`convolve_block`]. `WIDTH` is the kernel width or [`ANY_WIDTH`], `STRIDE` the stride,
/// and `format` that of the input.
#[inline(always)]
unsafe fn convolve_rows<
    S: Simd,
    F: InputFormat,
    const PIXELS: usize,
    const WIDTH: usize,
    const STRIDE: usize,
>(
    simd: S,
    profile: &CpuProfile,
    filter: &DepthwiseFilter,
    block: &Block,
    format: F,
) {
    let (grid, channel_count) = (&block.grid, block.channels.len());
    let [height_axis, width_axis] = grid.axes;
    let (kernel_width, dilation) =
        (if WIDTH == ANY_WIDTH { width_axis.kernel() } else { WIDTH }, width_axis.dilation());
    let tile_columns = (PIXELS - 1) * STRIDE + kernel_width;
    let row_stride = grid.input_strides.offset(0, [height_axis.dilation() as isize, 0]);
    let column_stride = grid.input_strides.offset(0, [0, dilation as isize]);
    let strip_len = filter.shape.tap_count() * S::LANES;
    let weights =
        filter.weights.as_ptr().wrapping_add(block.channels.start * filter.shape.tap_count());
    let output_step = grid.output_strides.column.wrapping_mul(dilation);
    // Wider kernels have enough arithmetic to hide the latency.
    let is_float = size_of::<F::Element>() == size_of::<f32>();
    let is_memory_bound = WIDTH == 3 && is_float && is_memory_bound(profile, block);
    let is_uncached_stream = |stride: isize| is_memory_bound && stride == channel_count as isize;
    let prefetches = Prefetches {
        input: is_uncached_stream(column_stride),
        output: STRIDE == 1
            && is_uncached_stream(block.epilogue.select_rows(0, output_step).output_stride),
    };
    let count_steps = |distance: isize| div_ceil_by_step(distance.max(0) as usize, dilation);

    for (sample, y) in
        (0..grid.batch).flat_map(|sample| (0..height_axis.output()).map(move |y| (sample, y)))
    {
        let row_taps = height_axis.taps(y);
        // The outputs `first_x + i · dilation` form one row without dilation.
        for first_x in 0..dilation.min(width_axis.output()) {
            let origin = [height_axis.position(y, row_taps.start), width_axis.position(first_x, 0)];
            let row_bounds =
                [0, width_axis.input() as isize].map(|bound| count_steps(bound - origin[1]));
            let epilogue = block
                .epilogue
                .select_rows(grid.output_strides.offset(sample, [y, first_x]), output_step);
            let mut next = Tile::<F, PIXELS> {
                input: block
                    .input
                    .cast::<F::Element>()
                    .wrapping_offset(grid.input_strides.offset(sample, origin))
                    .wrapping_add(block.channels.start),
                format,
                row_stride,
                column_stride,
                weights: weights.wrapping_add(row_taps.start * kernel_width * S::LANES),
                row_count: row_taps.len(),
                kernel_width,
                // Constant fields let the compiler remove those steps of the epilogue.
                epilogue: FusedEpilogue { alpha: 1.0, row_bias: std::ptr::null(), ..epilogue },
                channel: 0,
            };
            let output_count = count_steps((width_axis.output() - first_x) as isize);
            for x in (0..output_count).step_by(PIXELS) {
                let (mut tile, pixel_count) = (next, PIXELS.min(output_count - x));
                let [start, end] =
                    row_bounds.map(|bound| bound.saturating_sub(x * STRIDE).min(tile_columns));
                let valid_columns = ValidColumns { start, end, edge_len: None };
                next.input = next
                    .input
                    .wrapping_offset(column_stride.wrapping_mul((PIXELS * STRIDE) as isize));
                next.epilogue = next.epilogue.skip_rows(PIXELS);
                // "Same" padding is at most half of the kernel, so it is within these edges.
                let edge_len = WIDTH / 2;
                let is_whole =
                    start <= edge_len && end + edge_len >= tile_columns && pixel_count == PIXELS;
                // SAFETY: the tile's rows and `valid_columns` are inside the image, its first
                // `pixel_count` pixels are the block's, and the lanes are within its channels.
                unsafe {
                    while const { S::HAS_SPECIALIZED_KERNELS && WIDTH != ANY_WIDTH }
                        && is_whole
                        && tile.channel + S::LANES <= channel_count
                    {
                        next.prefetch::<S, STRIDE>(prefetches, tile.channel);
                        let sums = tile.compute_sums::<S, WIDTH, STRIDE>(
                            simd,
                            ValidColumns { start, end, edge_len: Some(edge_len) },
                            S::LANES,
                        );
                        tile.store_and_advance(simd, sums, PIXELS, S::LANES, strip_len);
                    }
                    while tile.channel < channel_count {
                        next.prefetch::<S, STRIDE>(prefetches, tile.channel);
                        let lane_count = if is_float {
                            S::LANES.min(channel_count - tile.channel)
                        } else {
                            S::LANES
                        };
                        let sums = if const { size_of::<F::Element>() == 1 }
                            || const { S::HAS_SPECIALIZED_KERNELS } && lane_count == S::LANES
                        {
                            tile.compute_sums::<S, WIDTH, STRIDE>(simd, valid_columns, S::LANES)
                        } else {
                            tile.compute_sums::<S, WIDTH, STRIDE>(simd, valid_columns, lane_count)
                        };
                        tile.store_and_advance(simd, sums, pixel_count, lane_count, strip_len);
                    }
                }
            }
        }
    }
}

/// The tensors that the kernel prefetches. A tile is read strip by strip, which is not a sequential
/// stream that the hardware would detect.
#[derive(Clone, Copy)]
struct Prefetches {
    input: bool,
    output: bool,
}

/// The range of a tile's input columns that are inside the image.
#[derive(Clone, Copy)]
struct ValidColumns {
    start: usize,
    end: usize,
    /// If set, only this many columns at each end of the tile may be invalid, so that the others need
    /// no test. It is set only if the kernel width is a constant.
    edge_len: Option<usize>,
}

/// One strip of a tile.
///
/// It is *readable* for some columns and lanes if the input is readable there in each of its rows, and
/// `weights` has a vector for each tap of those rows.
#[derive(Clone, Copy)]
struct Tile<F: InputFormat, const PIXELS: usize> {
    /// The first valid kernel row, at the tile's first input column, which may be in the padding.
    input: *const F::Element,
    format: F,
    /// The input strides between taps, in elements.
    row_stride: isize,
    column_stride: isize,
    /// The weights of the first valid kernel row.
    weights: *const f32,
    /// The number of valid kernel rows.
    row_count: usize,
    kernel_width: usize,
    /// Row `i` is the tile's pixel `i`.
    epilogue: FusedEpilogue,
    /// The strip's first channel, counted from the block's.
    channel: usize,
}

impl<F: InputFormat, const PIXELS: usize> Tile<F, PIXELS> {
    /// Prefetches the part of this tile's new input rows and of its outputs that corresponds to the
    /// strip at `channel` of the previous tile.
    #[inline(always)]
    fn prefetch<S: Simd, const STRIDE: usize>(&self, prefetches: Prefetches, channel: usize) {
        let prefetch_part = |start: *const f32, pixel_count: usize| {
            for line in 0..(pixel_count * size_of::<S::Vector>()).div_ceil(CACHE_LINE_BYTES) {
                prefetch(
                    start
                        .wrapping_add(pixel_count * channel)
                        .wrapping_byte_add(line * CACHE_LINE_BYTES),
                );
            }
        };
        for rows_from_end in 1..=if prefetches.input { STRIDE as isize } else { 0 } {
            let offset = self.row_stride.wrapping_mul(self.row_count as isize - rows_from_end);
            prefetch_part(self.input.wrapping_offset(offset).cast(), PIXELS * STRIDE);
        }
        if prefetches.output {
            prefetch_part(self.epilogue.output, PIXELS);
        }
    }

    /// Stores the strip's sums, and advances to the next strip.
    ///
    /// # Safety
    /// `lane_count` channels of the first `pixel_count` pixels are valid outputs.
    #[inline(always)]
    unsafe fn store_and_advance<S: Simd>(
        &mut self,
        simd: S,
        sums: [[S::Vector; 1]; PIXELS],
        pixel_count: usize,
        lane_count: usize,
        strip_len: usize,
    ) {
        let rows = std::array::from_fn(|i| i.min(pixel_count - 1));
        let position = TilePosition {
            rows,
            row_count: pixel_count,
            column: self.channel,
            last_lanes: lane_count,
        };
        // SAFETY: the position has only those pixels and channels.
        unsafe { self.epilogue.store_tile(simd, sums, &position) };
        self.input = self.input.wrapping_add(S::LANES);
        self.weights = self.weights.wrapping_add(strip_len);
        self.channel += S::LANES;
    }

    /// The sums over `valid_columns`.
    ///
    /// # Safety
    /// The tile is readable for those columns and `lane_count` lanes.
    #[inline(always)]
    unsafe fn compute_sums<S: Simd, const WIDTH: usize, const STRIDE: usize>(
        &self,
        simd: S,
        valid_columns: ValidColumns,
        lane_count: usize,
    ) -> [[S::Vector; 1]; PIXELS] {
        let mut sums = [[simd.zero()]; PIXELS];
        // SAFETY: the tile is readable, and each call's taps are within the kernel width.
        unsafe {
            if const { WIDTH != ANY_WIDTH } {
                self.accumulate::<S, WIDTH, STRIDE>(simd, &mut sums, 0, valid_columns, lane_count);
                return sums;
            }
            let mut tap = 0;
            while tap + 7 <= self.kernel_width {
                self.accumulate::<S, 7, STRIDE>(simd, &mut sums, tap, valid_columns, lane_count);
                tap += 7;
            }
            while tap + 2 <= self.kernel_width {
                self.accumulate::<S, 2, STRIDE>(simd, &mut sums, tap, valid_columns, lane_count);
                tap += 2;
            }
            if tap < self.kernel_width {
                self.accumulate::<S, 1, STRIDE>(simd, &mut sums, tap, valid_columns, lane_count);
            }
        }
        sums
    }

    /// Adds the kernel columns `first_tap..first_tap + TAPS` to `sums`.
    ///
    /// # Safety
    /// As for [`Self::compute_sums`], and those columns are within the kernel width.
    #[inline(always)]
    unsafe fn accumulate<S: Simd, const TAPS: usize, const STRIDE: usize>(
        &self,
        simd: S,
        sums: &mut [[S::Vector; 1]; PIXELS],
        first_tap: usize,
        valid_columns: ValidColumns,
        lane_count: usize,
    ) {
        let column_count = (PIXELS - 1) * STRIDE + TAPS;
        let to_bit = |column: usize| 1u32 << column.saturating_sub(first_tap).min(column_count);
        let valid_mask = to_bit(valid_columns.end) - to_bit(valid_columns.start);
        let unchecked_mask =
            valid_columns.edge_len.map_or(0, |len| (1u32 << (column_count - len)) - (1 << len));
        let mut row_start =
            self.input.wrapping_offset(self.column_stride.wrapping_mul(first_tap as isize));
        for row in 0..if valid_mask | unchecked_mask == 0 { 0 } else { self.row_count } {
            let mut weights = [simd.zero(); TAPS];
            for tap in 0..TAPS {
                let index = row * self.kernel_width + first_tap + tap;
                // SAFETY: the row is valid, and the tap is within the kernel width.
                weights[tap] = unsafe { simd.load(self.weights.add(index * S::LANES)) };
            }
            let (mut input, column_stride) = (row_start, optimization_barrier(self.column_stride));
            let valid_mask = optimization_barrier(valid_mask as isize) | unchecked_mask as isize;
            // LLVM does not unroll a loop with a body this long.
            macro_rules! unroll_columns {
                ($($column:literal)*) => {$(
                    if const { $column < (PIXELS - 1) * STRIDE + TAPS } && valid_mask >> $column & 1 == 1 {
                        // SAFETY: the mask says that the column is inside the image.
                        let value = unsafe { self.format.load(simd, input, lane_count) };
                        let last = const { if $column / STRIDE < PIXELS { $column / STRIDE } else { PIXELS - 1 } };
                        let mut i = const { usize::saturating_sub($column + 1, TAPS).div_ceil(STRIDE) };
                        while i <= last {
                            sums[i][0] = simd.accumulate(sums[i][0], value, weights[$column - i * STRIDE]);
                            i += 1;
                        }
                    }
                    input = input.wrapping_offset(column_stride);
                )*};
            }
            const { assert!((PIXELS - 1) * STRIDE + TAPS <= 19) };
            unroll_columns!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
            let _ = input;
            row_start = row_start.wrapping_offset(self.row_stride);
        }
    }
}
