//! The pooling kernel: it reduces a two-dimensional grid of windows that have the same taps.

use tilework_simd::{
    Backend, MAX_LANES, Simd, optimization_barrier, prefetch, vector_array, with_simd,
};

/// The number of vectors that share one loop over the taps, unless the tap counts are constants.
pub(super) const VECTORS_PER_TAP_LOOP: usize = 4;
/// The distance by which a prefetch precedes its load.
const PREFETCH_DISTANCE_ELEMENTS: usize = 1024;

/// A stride in the input and the corresponding one in the output, in elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Strides {
    pub input: isize,
    pub output: isize,
}

impl Strides {
    #[inline(always)]
    pub fn splat(stride: usize) -> Self {
        Self { input: stride as isize, output: stride as isize }
    }
}

/// The arguments of the kernel.
///
/// They are *valid* if `channel_count` values are readable at every tap of every window, and as many
/// are writable by this thread alone at every output, and initialised if `accumulates` is set.
#[derive(Clone, Copy)]
pub(super) struct PoolArgs {
    /// The first tap of the first window.
    pub input: *const f32,
    /// The output of the first window.
    pub output: *mut f32,
    /// The number of taps, as `[rows, columns]`.
    pub taps: [usize; 2],
    /// The input strides between taps, as `[rows, columns]`.
    pub tap_strides: [isize; 2],
    pub line_count: usize,
    pub line_strides: Strides,
    /// The number of windows in a line.
    pub window_count: usize,
    pub window_strides: Strides,
    pub channel_count: usize,
    /// Whether the input between the windows of a line is readable too.
    pub is_line_contiguous: bool,
    /// Whether to prefetch the input, because it is too large for the caches.
    pub prefetches: bool,
    /// Whether the reduction starts from the output's values rather than from the identity.
    pub accumulates: bool,
    /// The factor of a sum, or `None` for a maximum.
    pub scale: Option<f32>,
}

impl PoolArgs {
    /// Reduces all windows.
    ///
    /// # Safety
    /// The arguments are valid.
    pub unsafe fn reduce(mut self, backend: Backend) {
        // Adjacent windows are one window with more channels. So, then, are adjacent lines.
        for _ in 0..2 {
            if self.window_count == 1 || self.window_strides == Strides::splat(self.channel_count) {
                self.is_line_contiguous &= self.line_count == 1;
                self.channel_count *= self.window_count;
                (self.window_count, self.window_strides) = (self.line_count, self.line_strides);
                self.line_count = 1;
            }
        }
        let shares_columns = self.taps == [3, 3]
            && self.window_strides.input == self.tap_strides[1].wrapping_mul(2)
            && (backend.lanes()..=3 * backend.lanes()).contains(&self.channel_count);
        if shares_columns && !self.accumulates && !self.prefetches {
            // SAFETY: merging kept the same elements, and the other conditions were just checked.
            return with_simd!(backend, |simd| unsafe {
                match (self.scale, self.channel_count.div_ceil(backend.lanes())) {
                    (None, 1) => self.reduce_sliding::<_, true, 1>(simd),
                    (None, 2) => self.reduce_sliding::<_, true, 2>(simd),
                    (None, _) => self.reduce_sliding::<_, true, 3>(simd),
                    (Some(_), 1) => self.reduce_sliding::<_, false, 1>(simd),
                    (Some(_), 2) => self.reduce_sliding::<_, false, 2>(simd),
                    (Some(_), _) => self.reduce_sliding::<_, false, 3>(simd),
                }
            });
        }
        macro_rules! reduce {
            ($vector_count:expr, $($field:ident: $constant:expr),*) => {
                // SAFETY: merging kept the same elements, and the match below has checked that each
                // constant equals its field, apart from `prefetches`, which is only a hint.
                with_simd!(backend, |simd| unsafe {
                    let args = Self { $($field: $constant,)* ..self };
                    match self.scale {
                        None => args.reduce_lines::<_, true, $vector_count>(simd),
                        Some(_) => args.reduce_lines::<_, false, $vector_count>(simd),
                    }
                })
            };
        }
        // Loops over so few taps would cost more than the reduction, so they are unrolled. The
        // one-row windows are the second passes of separable 3 × 3 and 5 × 5 windows.
        match (self.taps, self.accumulates, self.prefetches) {
            ([2, 2], false, true) => reduce!(1, taps: [2, 2], accumulates: false, prefetches: true),
            ([3, 3], false, true) => reduce!(1, taps: [3, 3], accumulates: false, prefetches: true),
            ([2, 2], false, _) => reduce!(1, taps: [2, 2], accumulates: false, prefetches: false),
            ([3, 3], false, _) => reduce!(1, taps: [3, 3], accumulates: false, prefetches: false),
            ([1, 3], false, _) => reduce!(1, taps: [1, 3], accumulates: false, prefetches: false),
            ([1, 5], false, _) => reduce!(1, taps: [1, 5], accumulates: false, prefetches: false),
            _ => reduce!(VECTORS_PER_TAP_LOOP, prefetches: false),
        }
    }

    /// The same arguments with both addresses advanced by `count` times `strides`.
    #[inline(always)]
    pub fn advance(&self, count: usize, strides: Strides) -> Self {
        Self {
            input: self.input.wrapping_offset(strides.input.wrapping_mul(count as isize)),
            output: self.output.wrapping_offset(strides.output.wrapping_mul(count as isize)),
            ..*self
        }
    }

    /// The address of a tap of the first window.
    #[inline(always)]
    fn locate_tap(&self, row: usize, column: usize) -> *const f32 {
        let [row_stride, column_stride] = self.tap_strides;
        let row_start = self.input.wrapping_offset(row_stride.wrapping_mul(row as isize));
        row_start.wrapping_offset(column_stride.wrapping_mul(column as isize))
    }

    /// # Safety
    /// The arguments are valid. If `N` is 1, `accumulates` is not set.
    #[inline(always)]
    unsafe fn reduce_lines<S: Simd, const IS_MAX: bool, const N: usize>(&self, simd: S) {
        // With loops over the taps, a vector of one window is slower than `N` that share the loops.
        let packed_stride = if N == 1 { 0 } else { self.window_strides.input as usize };
        let can_pack_windows = self.is_line_contiguous
            && self.window_strides.output == self.channel_count as isize
            && self.window_count > 1
            && !self.accumulates
            && packed_stride.saturating_add(self.channel_count) < S::LANES + usize::from(N > 1);

        // SAFETY: the arguments are valid, and each branch's condition is its function's.
        unsafe {
            if const { S::HAS_SPECIALIZED_KERNELS } && can_pack_windows {
                self.reduce_packed_windows::<S, IS_MAX>(simd)
            } else if const { N == 1 } {
                self.reduce_each_vector::<S, IS_MAX>(simd)
            } else {
                for line in 0..self.line_count {
                    self.advance(line, self.line_strides).reduce_line::<S, IS_MAX, N>(simd);
                }
            }
        }
    }

    /// Keeps the last column of each window, of `N` vectors, as the first column of the next one.
    ///
    /// # Safety
    /// As for [`Self::reduce_each_vector`]. The windows are 3 × 3, and two columns apart, and the
    /// channels fill a vector and span `N`.
    #[inline(always)]
    unsafe fn reduce_sliding<S: Simd, const IS_MAX: bool, const N: usize>(&self, simd: S) {
        let select_vector = |window: &Self, index: usize| {
            let channel =
                if index + 1 < N { index * S::LANES } else { self.channel_count - S::LANES };
            window.advance(channel, Strides::splat(1))
        };
        for line in 0..self.line_count {
            let mut window = self.advance(line, self.line_strides);
            // SAFETY: the vectors are within the channels, and the windows are the line's.
            unsafe {
                let mut columns = vector_array!(simd, |i| select_vector(&window, i)
                    .reduce_column::<S, IS_MAX>(simd, 0, S::LANES));
                for _ in 0..self.window_count {
                    for (index, column) in columns.iter_mut().enumerate() {
                        let args = select_vector(&window, index);
                        let [result, last] = args.reduce_3x3::<S, IS_MAX>(simd, *column, S::LANES);
                        simd.store(args.output, result);
                        *column = last;
                    }
                    window = window.advance(1, self.window_strides);
                }
            }
        }
    }

    /// Reduces one vector at a time. A window's last vector may overlap the one before it.
    ///
    /// # Safety
    /// The arguments are valid, and `accumulates` is not set.
    #[inline(always)]
    unsafe fn reduce_each_vector<S: Simd, const IS_MAX: bool>(&self, simd: S) {
        let element = Strides::splat(1);
        for line in 0..self.line_count {
            let mut window = self.advance(line, self.line_strides);
            let Some(last_channel) = self.channel_count.checked_sub(S::LANES) else {
                for _ in 0..self.window_count {
                    // SAFETY: the lanes are the window's channels.
                    unsafe {
                        window.reduce_and_store::<S, IS_MAX, 1>(simd, element, self.channel_count)
                    };
                    window = window.advance(1, self.window_strides);
                }
                continue;
            };
            for _ in 0..self.window_count {
                let mut channel = 0;
                // SAFETY: no vector starts after `last_channel`.
                unsafe {
                    while channel < last_channel {
                        window.advance(channel, element).reduce_and_store::<S, IS_MAX, 1>(
                            simd,
                            element,
                            S::LANES,
                        );
                        channel = optimization_barrier(channel as isize) as usize + S::LANES;
                    }
                    window.advance(last_channel, element).reduce_and_store::<S, IS_MAX, 1>(
                        simd,
                        element,
                        S::LANES,
                    );
                }
                window = window.advance(1, self.window_strides);
            }
        }
    }

    /// Reduces all the windows that one input vector spans, and compacts their results.
    ///
    /// # Safety
    /// - The arguments are valid, `is_line_contiguous` is set, and `accumulates` is not.
    /// - The outputs of a line are contiguous, and one window fits in a vector.
    #[inline(always)]
    unsafe fn reduce_packed_windows<S: Simd, const IS_MAX: bool>(&self, simd: S) {
        let (channel_count, stride) = (self.channel_count, self.window_strides.input as usize);
        let (mut source_lanes, mut windows_per_vector) = ([0; MAX_LANES], 0);
        while windows_per_vector * stride + channel_count <= S::LANES {
            for channel in 0..channel_count {
                source_lanes[windows_per_vector * channel_count + channel] =
                    (windows_per_vector * stride + channel) as u32;
            }
            windows_per_vector += 1;
        }
        let (min_whole_windows, adjacent) = (S::LANES.div_ceil(channel_count), Strides::splat(0));
        for line in 0..self.line_count {
            let (mut args, mut remaining) =
                (self.advance(line, self.line_strides), self.window_count);
            // The excess lanes of each store are overwritten by the next windows.
            while remaining >= min_whole_windows {
                // SAFETY: the remaining windows span a vector of the output, and so of the input.
                unsafe {
                    let [results] = args.reduce_vectors::<S, IS_MAX, 1>(simd, adjacent, S::LANES);
                    simd.store(args.output, simd.permute(results, &source_lanes));
                }
                args = args.advance(windows_per_vector, self.window_strides);
                remaining -= windows_per_vector;
            }
            while remaining > 0 {
                let window_count = windows_per_vector.min(remaining);
                let lane_count = (window_count - 1) * stride + channel_count;
                // SAFETY: the lanes span these windows of a contiguous line, whose outputs are adjacent.
                unsafe {
                    let [results] = args.reduce_vectors::<S, IS_MAX, 1>(simd, adjacent, lane_count);
                    let compacted = simd.permute(results, &source_lanes);
                    simd.store_partial(args.output, window_count * channel_count, compacted);
                }
                args = args.advance(windows_per_vector, self.window_strides);
                remaining -= window_count;
            }
        }
    }

    /// Reduces the first line: `N` vectors of one window at a time, and then the remaining channels
    /// of `N` windows at a time.
    ///
    /// # Safety
    /// The arguments are valid for the first line.
    #[inline(always)]
    pub unsafe fn reduce_line<S: Simd, const IS_MAX: bool, const N: usize>(&self, simd: S) {
        let (group_len, element, vector) =
            (N * S::LANES, Strides::splat(1), Strides::splat(S::LANES));
        let grouped_channels = self.channel_count / group_len * group_len;
        for first_window in (0..self.window_count).step_by(N) {
            let first = self.advance(first_window, self.window_strides);
            let window_count = N.min(self.window_count - first_window);
            // SAFETY: every vector below is within `channel_count` of one of these windows.
            unsafe {
                for window in 0..window_count {
                    let (args, mut channel) = (first.advance(window, self.window_strides), 0);
                    while channel < grouped_channels {
                        args.advance(channel, element).reduce_and_store::<S, IS_MAX, N>(
                            simd,
                            vector,
                            S::LANES,
                        );
                        channel += group_len;
                    }
                }
                let mut channel = grouped_channels;
                while channel < self.channel_count {
                    let args = first.advance(channel, element);
                    let lane_count = S::LANES.min(self.channel_count - channel);
                    if window_count == N {
                        args.reduce_and_store::<S, IS_MAX, N>(
                            simd,
                            self.window_strides,
                            lane_count,
                        );
                    } else {
                        for window in 0..window_count {
                            let args = args.advance(window, self.window_strides);
                            args.reduce_and_store::<S, IS_MAX, 1>(simd, vector, lane_count);
                        }
                    }
                    channel += S::LANES;
                }
            }
        }
    }

    /// Stores the results of [`Self::reduce_vectors`].
    ///
    /// # Safety
    /// As for [`Self::reduce_vectors`], and those lanes of the output are writable.
    #[inline(always)]
    unsafe fn reduce_and_store<S: Simd, const IS_MAX: bool, const N: usize>(
        &self,
        simd: S,
        vector_strides: Strides,
        lane_count: usize,
    ) {
        // SAFETY: the preconditions include those of the callee.
        let results =
            unsafe { self.reduce_vectors::<S, IS_MAX, N>(simd, vector_strides, lane_count) };
        for (index, result) in results.into_iter().enumerate() {
            // SAFETY: `lane_count` lanes of each of the `N` outputs are writable.
            unsafe {
                simd.store_up_to(self.advance(index, vector_strides).output, lane_count, result)
            };
        }
    }

    /// Reduces one column of the first window, which has three rows.
    ///
    /// # Safety
    /// `lane_count` lanes are readable at each tap of that column.
    #[inline(always)]
    unsafe fn reduce_column<S: Simd, const IS_MAX: bool>(
        &self,
        simd: S,
        column: usize,
        lane_count: usize,
    ) -> S::Vector {
        // SAFETY: these are the taps of the column.
        let [top, middle, bottom] = unsafe {
            [
                simd.load_up_to(self.locate_tap(0, column), lane_count),
                simd.load_up_to(self.locate_tap(1, column), lane_count),
                simd.load_up_to(self.locate_tap(2, column), lane_count),
            ]
        };
        reduce_pair::<S, IS_MAX>(simd, reduce_pair::<S, IS_MAX>(simd, top, middle), bottom)
    }

    /// The result of a 3 × 3 window whose first column reduces to `left`, and that of its last column.
    ///
    /// # Safety
    /// `lane_count` lanes are readable at every tap of the first window.
    #[inline(always)]
    unsafe fn reduce_3x3<S: Simd, const IS_MAX: bool>(
        &self,
        simd: S,
        left: S::Vector,
        lane_count: usize,
    ) -> [S::Vector; 2] {
        // SAFETY: both are columns of the window.
        let [middle, right] = unsafe {
            [
                self.reduce_column::<S, IS_MAX>(simd, 1, lane_count),
                self.reduce_column::<S, IS_MAX>(simd, 2, lane_count),
            ]
        };
        let result =
            reduce_pair::<S, IS_MAX>(simd, reduce_pair::<S, IS_MAX>(simd, left, middle), right);
        [
            if IS_MAX { result } else { simd.mul(result, simd.splat(self.scale.unwrap_or(1.0))) },
            right,
        ]
    }

    /// Reduces `N` vectors that start at the first window and are `vector_strides` apart.
    ///
    /// # Safety
    /// `lane_count` lanes of each vector are readable at every tap, and in the output if
    /// `accumulates` is set.
    #[inline(always)]
    unsafe fn reduce_vectors<S: Simd, const IS_MAX: bool, const N: usize>(
        &self,
        simd: S,
        vector_strides: Strides,
        lane_count: usize,
    ) -> [S::Vector; N] {
        // An earlier window has already loaded the cache lines of all but the last 2 × 2 taps.
        for corner in 0..if self.prefetches { 4 } else { 0 } {
            let tap = self.locate_tap(self.taps[0] - 1 - corner / 2, self.taps[1] - 1 - corner % 2);
            prefetch(tap.wrapping_add(PREFETCH_DISTANCE_ELEMENTS));
        }
        if const { N == 1 } && self.taps == [3, 3] && !self.accumulates {
            // SAFETY: these lanes are readable at every tap.
            return unsafe {
                let left = self.reduce_column::<S, IS_MAX>(simd, 0, lane_count);
                [self.reduce_3x3::<S, IS_MAX>(simd, left, lane_count)[0]; N]
            };
        }
        let [row_stride, column_stride] =
            self.tap_strides.map(|input| Strides { input, output: 0 });
        let mut results = [simd.splat(if IS_MAX { f32::NEG_INFINITY } else { -0.0 }); N];
        for (index, result) in results.iter_mut().enumerate().filter(|_| self.accumulates) {
            // SAFETY: `accumulates` is set, so these lanes of the output are readable.
            *result =
                unsafe { simd.load_up_to(self.advance(index, vector_strides).output, lane_count) };
        }
        let starts_from_tap = self.taps[0] > 1 && !self.accumulates;
        for row in 0..self.taps[0] {
            let mut tap = self.advance(row, row_stride);
            for column in 0..self.taps[1] {
                for (index, result) in results.iter_mut().enumerate() {
                    // SAFETY: these lanes are readable at every tap.
                    let x = unsafe {
                        simd.load_up_to(tap.advance(index, vector_strides).input, lane_count)
                    };
                    let is_first = (row, column) == (0, 0) && starts_from_tap;
                    *result = if is_first { x } else { reduce_pair::<S, IS_MAX>(simd, *result, x) };
                }
                tap = tap.advance(1, column_stride);
            }
        }
        // A window of one row may or may not include filled padding, whose −∞ sets the sign bit of a NaN.
        for result in results.iter_mut().filter(|_| IS_MAX && self.taps[0] == 1) {
            *result = simd.select_equal(*result, *result, *result, simd.splat(f32::NAN));
        }
        for result in results.iter_mut().filter(|_| !IS_MAX) {
            *result = simd.mul(*result, simd.splat(self.scale.unwrap_or(1.0)));
        }
        results
    }
}

/// The sum of `a` and `b`, or their maximum with NaN propagated.
#[inline(always)]
pub(super) fn reduce_pair<S: Simd, const IS_MAX: bool>(
    simd: S,
    a: S::Vector,
    b: S::Vector,
) -> S::Vector {
    // `max(a, b)` returns `b` if either is NaN, and NaN | x is NaN.
    if IS_MAX { simd.or(simd.max(a, b), simd.max(b, a)) } else { simd.add(a, b) }
}
