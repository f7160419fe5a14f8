//! Finding the tiles that must fall back to direct convolution.
//!
//! The transforms mix all pixels of a tile. So a NaN, an infinity or the rounding error of an outlier
//! would reach outputs whose windows do not contain it, and subnormal values would lose too many bits.
//! A pixel's *magnitude* is the largest |x| · |w| that any of its channels can contribute.
//! A window of magnitude 0 is *empty*. It needs no fallback, since its sums can be set to 0.
//!
//! Most strips pass a cheaper, sufficient test, so that their pixels need not all be measured.

use super::points::MAX_POINTS;
use super::strip::Patch;
use super::tile::Tile;
use crate::driver::MAX_TILED_STRIDE;
use tilework_simd::{MAX_LANES, Simd, lanes_mut, optimization_barrier, prefetch};

/// The largest ratio of a tile's magnitude to that of any of its windows that is not empty.
const MAX_DYNAMIC_RANGE: f32 = 64.0;
/// The largest absolute input and weight: 2⁴⁰. Their transforms and products cannot overflow.
pub(super) const MAX_MAGNITUDE: f32 = (1u64 << 40) as f32;
/// The smallest non-zero magnitude of a tile: 2⁻⁶⁰. Both of its factors are then at least 2⁻¹⁰⁰, so
/// the errors of subnormal values are negligible beside it.
const MIN_MAGNITUDE: f32 = 1.0 / (1u64 << 60) as f32;

/// The limits on a strip that is checked at once.
pub(super) const MAX_STRIP_COLUMNS: usize = 128;
pub(super) const MAX_STRIP_TILES: usize = u64::BITS as usize;

/// A value for each column of a strip, with space for vector accesses past its end.
pub(super) type MagnitudeRow = [f32; 256];
/// The number of rows of scratch that [`RangeCheck::check_tiles`] needs.
pub(super) const SCRATCH_ROWS: usize = MAX_POINTS * MAX_TILED_STRIDE + 3;
const _: () =
    assert!(MAX_STRIP_COLUMNS + SCRATCH_ROWS + MAX_LANES <= size_of::<MagnitudeRow>() / 4);

/// The result for one strip.
#[derive(Clone, Copy, Default)]
pub(super) struct Verdict<'a> {
    /// Bit `i` is set if tile `i` must fall back.
    pub fallback_tiles: u64,
    /// For each output column, an integer whose bit `y` is set if the window of row `y` is empty. It
    /// has no columns if no window is.
    pub empty_windows: &'a [f32],
}

/// The check of one strip.
pub(super) struct RangeCheck<'a> {
    pub patch: &'a Patch,
    pub tile: Tile,
    /// The filter's `[height, width]`.
    pub kernel: [usize; 2],
    /// The strip's `[rows, columns]` of outputs.
    pub output_size: [usize; 2],
    /// The largest absolute weight of each input channel.
    pub channel_scales: &'a [f32],
    /// An upper bound on `channel_scales`.
    pub max_weight: f32,
}

impl RangeCheck<'_> {
    /// Whether `max_input`, the patch's largest absolute input, and one pixel of each window prove that
    /// [`Self::check_tiles`] would flag no tile, and find no empty window.
    ///
    /// # Safety
    /// As for [`Self::check_tiles`].
    #[inline(always)]
    pub unsafe fn accepts_all_tiles<S: Simd>(&self, simd: S, max_input: f32) -> bool {
        let (patch, kernel, scales) = (self.patch, self.kernel, self.channel_scales);
        let last_windows = [0, 1].map(|axis| (self.output_size[axis] - 1) * self.tile.stride[axis]);
        let has_pixels_in_every_window = (0..2).all(|axis| {
            let valid = &patch.valid[axis];
            valid.start < kernel[axis].min(valid.end) && last_windows[axis] < valid.end
        });
        if !(has_pixels_in_every_window && max_input <= MAX_MAGNITUDE) {
            return false;
        }
        let limit = simd.splat(MIN_MAGNITUDE.max(max_input * self.max_weight / MAX_DYNAMIC_RANGE));
        let tail_start = scales.len() / S::LANES * S::LANES;
        // The pixels are a kernel apart, and are moved inside the image.
        let list_samples = |axis: usize| {
            let (step, last) = (kernel[axis], patch.valid[axis].end - 1);
            (step - 1..last_windows[axis] + step).step_by(step).map(move |index| index.min(last))
        };
        for row in list_samples(0) {
            for column in list_samples(1) {
                let (pixel, mut magnitudes, mut channel) = (patch.at(row, column), simd.zero(), 0);
                macro_rules! accumulate {
                    ($lane_count:expr) => {{
                        // SAFETY: the pixel is valid, and these lanes are among its channels.
                        let products = unsafe {
                            let scale = simd.load_up_to(scales.as_ptr().add(channel), $lane_count);
                            simd.mul(scale, simd.load_up_to(pixel.add(channel), $lane_count))
                        };
                        magnitudes = simd.max(magnitudes, simd.abs(products));
                    }};
                }
                while channel < tail_start {
                    accumulate!(S::LANES);
                    channel = optimization_barrier(channel as isize) as usize + S::LANES;
                }
                if channel < scales.len() {
                    accumulate!(scales.len() - channel);
                }
                if simd.sign_mask(simd.sub(limit, magnitudes)) == 0 {
                    return false;
                }
            }
        }
        true
    }

    /// Measures every pixel, and checks each tile.
    ///
    /// # Safety
    /// Each valid pixel of the patch has as many readable channels as there are scales.
    ///
    /// # Panics
    /// If the strip exceeds the limits, or `scratch` has fewer than [`SCRATCH_ROWS`].
    #[inline(always)]
    pub unsafe fn check_tiles<'s, S: Simd>(
        &self,
        simd: S,
        scratch: &'s mut [MagnitudeRow],
    ) -> Verdict<'s> {
        let (tile, kernel, [row_count, column_count]) = (self.tile, self.kernel, self.patch.size);
        let [column_maxima, window_minima, empty_windows, magnitudes @ ..] =
            &mut scratch[..row_count + 3]
        else {
            unreachable!("the slice has at least three rows")
        };
        // SAFETY: the preconditions are the same.
        unsafe { self.measure_pixels(simd, magnitudes) };

        // For each column: the largest pixel, and the smallest and the empty ones of the windows that
        // start there.
        for column in (0..column_count).step_by(S::LANES) {
            let (mut maximum, mut minimum) = (simd.zero(), simd.splat(f32::INFINITY));
            let (mut empty_rows, mut row_bit) = (simd.zero(), simd.splat(1.0));
            for row in &*magnitudes {
                maximum = simd.max(maximum, simd.read(&row[column..][..S::LANES]));
            }
            for y in 0..self.output_size[0] {
                let mut window = simd.zero();
                for row in &magnitudes[y * tile.stride[0]..][..kernel[0]] {
                    for pixels in row[column..][..kernel[1] + S::LANES - 1].windows(S::LANES) {
                        window = simd.max_bits(window, simd.read(pixels));
                    }
                }
                minimum =
                    simd.select_equal(window, simd.zero(), minimum, simd.min(minimum, window));
                empty_rows = simd.select_equal(
                    window,
                    simd.zero(),
                    simd.add(empty_rows, row_bit),
                    empty_rows,
                );
                row_bit = simd.add(row_bit, row_bit);
            }
            simd.write(&mut column_maxima[column..][..S::LANES], maximum);
            simd.write(&mut empty_windows[column..][..S::LANES], empty_rows);
            simd.write(&mut window_minima[column..][..S::LANES], minimum);
        }

        // Non-negative floats are ordered as their bits are.
        let (mut flags, mut first_output, mut flag) = (0, 0, 1u64);
        while first_output < self.output_size[1] {
            let columns = &column_maxima[first_output * tile.stride[1]..]
                [..tile.count_cells(1) * tile.stride[1]];
            let (mut largest, mut smallest) = (0, u32::MAX);
            for maximum in columns {
                largest = largest.max(maximum.to_bits());
            }
            for x in first_output..self.output_size[1].min(first_output + tile.outputs[1]) {
                smallest = smallest.min(window_minima[x * tile.stride[1]].to_bits());
            }
            let (largest, smallest) = (f32::from_bits(largest), f32::from_bits(smallest));
            let is_in_range = (MIN_MAGNITUDE..f32::INFINITY).contains(&largest)
                && largest <= MAX_DYNAMIC_RANGE * smallest;
            flags |= if is_in_range || largest == 0.0 { 0 } else { flag };
            (first_output, flag) = (first_output + tile.outputs[1], flag << 1);
        }
        let mut any_empty = 0;
        for x in 0..self.output_size[1] {
            empty_windows[x] = empty_windows[x * tile.stride[1]];
            any_empty |= empty_windows[x].to_bits();
        }
        let len = if any_empty == 0 { 0 } else { self.output_size[1] };
        Verdict { fallback_tiles: flags, empty_windows: &empty_windows[..len] }
    }

    /// Writes each pixel's magnitude. It is 0 in the padding, and infinite if a channel is NaN or
    /// exceeds [`MAX_MAGNITUDE`].
    ///
    /// # Safety
    /// As for [`Self::check_tiles`].
    #[inline(always)]
    unsafe fn measure_pixels<S: Simd>(&self, simd: S, magnitudes: &mut [MagnitudeRow]) {
        let (patch, scales) = (self.patch, self.channel_scales);
        let [rows, columns] = patch.valid.clone();
        let (tail_start, mut max_input) = (scales.len() / S::LANES * S::LANES, simd.zero());
        if patch.has_padding() {
            magnitudes.iter_mut().for_each(|row| row[..patch.size[1]].fill(0.0));
        }
        for row in rows.clone() {
            let mut first = columns.start;
            while first < columns.end {
                let (mut pixels, mut maxima) = ([patch.start; 4], [simd.zero(); 4]);
                for (i, pixel) in pixels.iter_mut().enumerate() {
                    *pixel = patch.at(row, (first + i).min(columns.end - 1));
                }
                macro_rules! accumulate {
                    ($channel:expr, $lane_count:expr) => {{
                        // SAFETY: the pixels are valid, and these lanes are among their channels.
                        unsafe {
                            let scale = simd.load_up_to(scales.as_ptr().add($channel), $lane_count);
                            let mut inputs = [simd.zero(); 4];
                            for i in 0..4 {
                                // This is the first read of the pixels, and its rows are too short
                                // for the hardware prefetcher.
                                prefetch(pixels[i].add($channel).wrapping_offset(patch.strides[0]));
                                inputs[i] =
                                    simd.abs(simd.load_up_to(pixels[i].add($channel), $lane_count));
                                maxima[i] = simd.max_bits(maxima[i], simd.mul(inputs[i], scale));
                            }
                            let [a, b, c, d] = inputs;
                            max_input = simd.max_bits(
                                max_input,
                                simd.max_bits(simd.max_bits(a, b), simd.max_bits(c, d)),
                            );
                        }
                    }};
                }
                let mut channel = 0;
                while channel < tail_start {
                    accumulate!(channel, S::LANES);
                    channel += S::LANES;
                }
                if tail_start < scales.len() {
                    accumulate!(tail_start, scales.len() - tail_start);
                }
                let [a, b, c, d] = simd.transpose_quads(maxima);
                let mut quad = simd.max_bits(simd.max_bits(a, b), simd.max_bits(c, d));
                for level in 2..S::LANES.ilog2() {
                    quad = simd.max_bits(quad, simd.swap_lanes(quad, 1 << level));
                }
                magnitudes[row][first..][..4].copy_from_slice(&lanes_mut(&mut quad)[..4]);
                first += 4;
            }
            // The last group of four may have written past the valid columns.
            magnitudes[row][columns.end..][..4].fill(0.0);
        }
        // Adding to the bits carries into the sign bit exactly above the limit, and for NaN.
        let headroom = simd.splat_int(i32::MAX - MAX_MAGNITUDE.to_bits().cast_signed());
        if simd.sign_mask(simd.cast_to_float(simd.add_int(simd.cast_to_int(max_input), headroom)))
            != 0
        {
            // SAFETY: the preconditions are the same.
            unsafe { self.mark_extreme_pixels(magnitudes) };
        }
    }

    /// # Safety
    /// As for [`Self::check_tiles`].
    #[cold]
    unsafe fn mark_extreme_pixels(&self, magnitudes: &mut [MagnitudeRow]) {
        for row in self.patch.valid[0].clone() {
            for column in self.patch.valid[1].clone() {
                // SAFETY: the pixel is valid, and has a channel for each scale.
                let channels = unsafe {
                    std::slice::from_raw_parts(
                        self.patch.at(row, column),
                        self.channel_scales.len(),
                    )
                };
                if !channels.iter().fold(true, |all, input| all & (input.abs() <= MAX_MAGNITUDE)) {
                    magnitudes[row][column] = f32::INFINITY;
                }
            }
        }
    }
}
