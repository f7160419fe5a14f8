//! The kernel of max pooling with indices. It keeps each maximum and its index in registers.

#![expect(clippy::needless_range_loop, reason = "plain loops unroll into registers")]

use im2col::{Axis, Dims, Layout, RawImages, Run};
use std::ops::Range;
use tilework_simd::{MAX_LANES, Simd, lanes_mut};

/// The number of vectors that share one loop over the taps.
const VECTORS_PER_TAP_LOOP: usize = 4;

/// The operands of a call. They are *valid* if `axes` match their shapes, the input is readable and has
/// at most 2³² pixels in a sample, and the outputs are writable.
pub(super) struct ArgmaxArgs {
    pub axes: [Axis; 3],
    pub input: RawImages,
    pub maxima: RawImages,
    pub indices: RawImages<i64>,
}

/// How the outputs of a line map to vectors. A vector has some channels of one window, or if they are
/// few, all channels of several windows and of the pixels between them.
struct LaneLayout<S: Simd> {
    channel_count: usize,
    /// The input stride between windows, in elements.
    window_stride: usize,
    windows_per_vector: usize,
    /// The input lane of each output lane.
    source_lanes: [u32; MAX_LANES],
    /// The distance in pixels from the vector's first window to each output lane's.
    index_offsets: S::IntVector,
    /// Whether a vector's results are adjacent in both outputs.
    is_output_contiguous: bool,
}

/// Adjacent windows of one output row that have the same taps.
#[derive(Clone, Copy)]
struct WindowLine {
    /// The first channel of the first window's first valid tap.
    input: *const f32,
    /// That tap's pixel index.
    first_index: usize,
    /// The number of valid `[depth, height, width]` taps.
    tap_counts: [usize; 3],
    window_count: usize,
    maxima: *mut f32,
    indices: *mut i64,
}

impl ArgmaxArgs {
    /// # Safety
    /// The operands are valid, and this thread alone writes `block` of the outputs.
    #[inline(always)]
    pub unsafe fn pool_block<S: Simd>(&self, simd: S, block: Dims<Range<usize>>) {
        let [depth_axis, height_axis, width_axis] = self.axes;
        let channel_count =
            if self.input.layout == Layout::Nhwc { block.channels.len() } else { 1 };
        let layout = self.plan_lanes(simd, channel_count);
        let columns = width_axis.select(block.width.start, block.width.len(), 1);
        for batch in block.batch {
            for channels in block.channels.clone().step_by(channel_count) {
                for depth in block.depth.clone() {
                    let depth_taps = depth_axis.taps(depth);
                    for Run { outputs, taps: column_taps, input: column } in columns.runs() {
                        for height in block.height.clone() {
                            let row_taps = height_axis.taps(height);
                            let (slice, row) = (
                                depth_axis.position(depth, depth_taps.start) as usize,
                                height_axis.position(height, row_taps.start) as usize,
                            );
                            let width = block.width.start + outputs.start;
                            let first_output = Dims { batch, depth, height, width, channels };
                            let mut line = WindowLine {
                                input: self.input.start,
                                first_index: 0,
                                tap_counts: [depth_taps.len(), row_taps.len(), column_taps.len()],
                                window_count: outputs.len(),
                                maxima: self.maxima.at(first_output),
                                indices: self.indices.at(first_output),
                            };
                            if line.tap_counts.contains(&0) {
                                // SAFETY: the line's outputs are the block's.
                                unsafe { self.store_empty_windows(&line, channel_count) };
                                continue;
                            }
                            let Dims { height, width, .. } = self.input.shape;
                            line.input =
                                self.input.at(first_output.with_spatial([slice, row, column]));
                            line.first_index = (slice * height + row) * width + column;
                            // SAFETY: the line's outputs are the block's, and its taps are valid.
                            unsafe { self.pool_line(simd, &layout, &line) };
                        }
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn plan_lanes<S: Simd>(&self, simd: S, channel_count: usize) -> LaneLayout<S> {
        let (pixel_stride, stride) = (self.input.strides.width, self.axes[2].stride());
        let window_stride = stride.saturating_mul(pixel_stride);
        // The pixels between a vector's windows must be readable.
        let windows_per_vector = match pixel_stride == channel_count {
            true => S::LANES.saturating_sub(channel_count) / window_stride + 1,
            false => 1,
        };
        let (mut source_lanes, mut index_offsets) = ([0; MAX_LANES], simd.zero());
        for lane in 0..S::LANES.min(windows_per_vector * channel_count) {
            let (window, channel) = (lane / channel_count, lane % channel_count);
            source_lanes[lane] = (window * window_stride + channel) as u32;
            lanes_mut(&mut index_offsets)[lane] = f32::from_bits((window * stride) as u32);
        }
        let is_output_contiguous =
            [self.maxima.strides, self.indices.strides].iter().all(|strides| {
                (channel_count == 1 || strides.channels == 1)
                    && (windows_per_vector == 1 || strides.width == channel_count)
            });
        let index_offsets = simd.cast_to_int(index_offsets);
        LaneLayout {
            channel_count,
            window_stride,
            windows_per_vector,
            source_lanes,
            index_offsets,
            is_output_contiguous,
        }
    }

    /// Stores −∞ and the index −1, for windows that are all padding.
    ///
    /// # Safety
    /// This thread alone writes `channel_count` channels of the line's outputs.
    unsafe fn store_empty_windows(&self, line: &WindowLine, channel_count: usize) {
        for window in 0..line.window_count {
            for channel in 0..channel_count {
                let (maximum, index) = self.locate_outputs(line, window, channel);
                // SAFETY: these are outputs of the line.
                unsafe { (*maximum, *index) = (f32::NEG_INFINITY, -1) };
            }
        }
    }

    #[inline(always)]
    fn locate_outputs(
        &self,
        line: &WindowLine,
        window: usize,
        channel: usize,
    ) -> (*mut f32, *mut i64) {
        let offset = |strides: Dims<usize>| window * strides.width + channel * strides.channels;
        (
            line.maxima.wrapping_add(offset(self.maxima.strides)),
            line.indices.wrapping_add(offset(self.indices.strides)),
        )
    }

    /// # Safety
    /// The operands are valid, the line has taps and all are valid, and this thread alone writes the
    /// layout's channels of its outputs.
    #[inline(always)]
    unsafe fn pool_line<S: Simd>(&self, simd: S, layout: &LaneLayout<S>, line: &WindowLine) {
        const N: usize = VECTORS_PER_TAP_LOOP;
        let LaneLayout { channel_count, window_stride, windows_per_vector, .. } = *layout;
        // SAFETY: every vector is within one pixel, or between the line's first element and its last.
        unsafe {
            if windows_per_vector == 1 {
                for window in 0..line.window_count {
                    let mut channel = 0;
                    while channel + N * S::LANES <= channel_count {
                        self.pool_vectors::<S, N>(
                            simd,
                            layout,
                            line,
                            [window, channel],
                            [0, S::LANES],
                            S::LANES,
                        );
                        channel += N * S::LANES;
                    }
                    while channel < channel_count {
                        let lane_count = channel_count - channel;
                        self.pool_vectors::<S, 1>(
                            simd,
                            layout,
                            line,
                            [window, channel],
                            [0; 2],
                            lane_count,
                        );
                        channel += S::LANES;
                    }
                }
                return;
            }
            let (mut window, line_len) =
                (0, (line.window_count - 1) * window_stride + channel_count);
            while (window + (N - 1) * windows_per_vector) * window_stride + S::LANES <= line_len {
                self.pool_vectors::<S, N>(
                    simd,
                    layout,
                    line,
                    [window, 0],
                    [windows_per_vector, 0],
                    S::LANES,
                );
                window += N * windows_per_vector;
            }
            while window < line.window_count {
                let lane_count = line_len - window * window_stride;
                self.pool_vectors::<S, 1>(simd, layout, line, [window, 0], [0; 2], lane_count);
                window += windows_per_vector;
            }
        }
    }

    /// Computes and stores `N` vectors, which start at the line's `[window, channel]` and are `step` apart.
    ///
    /// # Safety
    /// As for [`Self::pool_line`]. At each tap, up to `lane_count` lanes of each vector are readable.
    #[inline(always)]
    unsafe fn pool_vectors<S: Simd, const N: usize>(
        &self,
        simd: S,
        layout: &LaneLayout<S>,
        line: &WindowLine,
        [window, channel]: [usize; 2],
        [window_step, channel_step]: [usize; 2],
        lane_count: usize,
    ) {
        let LaneLayout { channel_count, window_stride, windows_per_vector, .. } = *layout;
        let (Dims { height, width, .. }, strides) = (self.input.shape, self.input.strides);
        let [depth_dilation, row_dilation, column_dilation] =
            self.axes.each_ref().map(Axis::dilation);
        let (start, vector_stride) = (
            line.input.wrapping_add(window * window_stride + channel),
            window_step * window_stride + channel_step,
        );
        let to_float_bits = |index: usize| f32::from_bits(index as u32);
        let (mut maxima, mut distances) = ([simd.splat(f32::NEG_INFINITY); N], [simd.zero(); N]);
        for depth_tap in 0..line.tap_counts[0] {
            for row_tap in 0..line.tap_counts[1] {
                let (slice, row) = (depth_tap * depth_dilation, row_tap * row_dilation);
                let mut input = start.wrapping_add(slice * strides.depth + row * strides.height);
                let mut distance = (slice * height + row) * width;
                for _ in 0..line.tap_counts[2] {
                    let tap = simd.splat(to_float_bits(distance));
                    for i in 0..N {
                        // SAFETY: the tap is valid, so these lanes are readable.
                        let x =
                            unsafe { simd.load_up_to(input.add(i * vector_stride), lane_count) };
                        // A greater value or a NaN replaces the maximum.
                        distances[i] = simd.select_less(
                            maxima[i],
                            x,
                            tap,
                            simd.select_equal(x, x, distances[i], tap),
                        );
                        maxima[i] = simd.select_less(
                            maxima[i],
                            x,
                            x,
                            simd.select_equal(x, x, maxima[i], x),
                        );
                    }
                    input = input.wrapping_add(column_dilation.wrapping_mul(strides.width));
                    distance = distance.wrapping_add(column_dilation);
                }
            }
        }
        for i in 0..N {
            let (window, channel) = (window + i * window_step, channel + i * channel_step);
            let first_index =
                simd.splat(to_float_bits(line.first_index + window * self.axes[2].stride()));
            let (mut values, mut distances) = (maxima[i], distances[i]);
            // The outputs from this vector's first to the end of its pixel, or of its packed line.
            let mut remaining_len = channel_count - channel;
            if windows_per_vector > 1 {
                values = simd.permute(values, &layout.source_lanes);
                distances = simd.permute(distances, &layout.source_lanes);
                remaining_len *= line.window_count - window;
            }
            let first_indices = simd.add_int(simd.cast_to_int(first_index), layout.index_offsets);
            let mut indices =
                simd.cast_to_float(simd.add_int(first_indices, simd.cast_to_int(distances)));
            let (maxima_target, index_target) = self.locate_outputs(line, window, channel);
            // SAFETY: each branch stores at most `remaining_len` outputs of the line. The lanes of a
            // whole vector that are not results are overwritten by the next vector.
            unsafe {
                if layout.is_output_contiguous && remaining_len >= S::LANES {
                    simd.store(maxima_target, values);
                    for (lane, index) in lanes_mut(&mut indices).iter().enumerate() {
                        *index_target.add(lane) = index.to_bits().into();
                    }
                    continue;
                }
                let (mut window, mut channel) = (window, channel);
                for lane in 0..remaining_len.min(windows_per_vector * channel_count).min(S::LANES) {
                    let (maximum, index) = self.locate_outputs(line, window, channel);
                    *maximum = lanes_mut(&mut values)[lane];
                    *index = lanes_mut(&mut indices)[lane].to_bits().into();
                    (window, channel) = if channel + 1 < channel_count {
                        (window, channel + 1)
                    } else {
                        (window + 1, 0)
                    };
                }
            }
        }
    }
}
