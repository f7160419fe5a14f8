//! What a pooling layer computes from a window, and in which order.

use im2col::{Axis, Run};

/// Channel partitions are whole pairs of cache lines.
pub(super) const CHANNEL_GRAIN: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reduction {
    Max,
    Mean(Divisor),
}

/// The divisor of a window's sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Divisor {
    /// The number of taps inside the input.
    ValidTaps,
    /// The number of taps inside the padded input. With `ceil_mode`, a window can extend beyond it.
    PaddedTaps,
    Fixed(usize),
}

impl Reduction {
    /// The result for an empty window, before division.
    #[inline]
    pub fn identity(self) -> f32 {
        if self == Self::Max { f32::NEG_INFINITY } else { -0.0 }
    }

    /// The factor of a partial sum, or `None` for a maximum.
    #[inline]
    pub fn unit_scale(self) -> Option<f32> {
        (self != Self::Max).then_some(1.0)
    }

    /// The number of taps that `axis` contributes to the divisor of the outputs in `run`, which is
    /// one of [`uniform_runs`].
    #[inline]
    pub fn count_divisor_taps(self, axis: &Axis, run: &Run) -> usize {
        match self {
            Self::Mean(Divisor::PaddedTaps) => {
                axis.count_taps_before(run.outputs.start, padded_end(axis))
            }
            _ => run.taps.len(),
        }
    }

    /// The factor of a sum whose axes contribute `tap_count` in total, or `None` for a maximum.
    #[inline]
    pub fn compute_scale(self, tap_count: usize) -> Option<f32> {
        match self {
            Self::Max => None,
            Self::Mean(Divisor::Fixed(divisor)) => Some(1.0 / divisor as f32),
            Self::Mean(_) => Some(1.0 / tap_count as f32),
        }
    }

    /// Whether treating the padding of `axis` as [identity](Self::identity) values changes no result.
    #[inline]
    pub fn allows_filled_padding(self, axis: &Axis) -> bool {
        match self {
            Self::Max | Self::Mean(Divisor::Fixed(_)) => true,
            Self::Mean(Divisor::PaddedTaps) => axis.footprint().end <= padded_end(axis),
            Self::Mean(Divisor::ValidTaps) => false,
        }
    }
}

#[inline]
fn padded_end(axis: &Axis) -> isize {
    axis.input() as isize + axis.pad()[1]
}

/// The runs of `axis`, split so that the outputs of each have the same divisor: a last window that
/// extends beyond the padding has a run of its own.
#[inline]
pub(super) fn uniform_runs(axis: &Axis) -> impl Iterator<Item = Run> + use<> {
    let (last_output, stride) = (axis.output() - 1, axis.stride());
    let has_overhang = axis.footprint().end > padded_end(axis);
    let (mut runs, mut last_run) = (axis.runs(), None);
    std::iter::from_fn(move || {
        let Some(mut run) = runs.next() else { return last_run.take() };
        if has_overhang && run.outputs.len() > 1 && run.outputs.contains(&last_output) {
            run.outputs.end = last_output;
            let input = run.input + run.outputs.len() * stride;
            last_run =
                Some(Run { outputs: last_output..last_output + 1, taps: run.taps.clone(), input });
        }
        Some(run)
    })
}

/// The order in which taps are reduced. It determines the rounding of a mean, so for a mean it
/// depends on the geometry only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Strategy {
    /// Each window is reduced in registers.
    InRegisters,
    /// Input columns are reduced first, and overlapping windows share the results.
    Separable,
    /// A window is reduced in chunks of pixels with all their channels, so that it is read in order.
    Streaming,
}

impl Strategy {
    /// The fastest strategy for the `[height, width]` axes, and its number of vector loads and stores
    /// for each vector of outputs. `is_along_rows` says that vectors span pixels, not channels.
    pub fn select([height_axis, width_axis]: [Axis; 2], is_along_rows: bool) -> (Self, f64) {
        /// The number of concurrent address streams that a hardware prefetcher tracks.
        const MAX_PREFETCH_STREAMS: f64 = 32.0;
        /// The limit on the length of a sum in f32, which bounds its rounding error.
        const MAX_SEQUENTIAL_TAPS: f64 = 1024.0;
        /// The limit on the extent of a separable window, in pixels. Each block stores one reduced
        /// row of that extent, including the columns between dilated taps.
        const MAX_SEPARABLE_EXTENT: usize = 4096;
        let [height, width] =
            [height_axis, width_axis].map(|axis| axis.kernel().min(axis.input()) as f64);
        let inputs_per_output = width_axis.input() as f64 / width_axis.output() as f64;
        let tap_count = height * width;
        let separable_accesses = (height + 1.0) * inputs_per_output + width;
        // Vectors along a row also reduce the windows between the strided ones.
        let is_separable_faster = match is_along_rows {
            true => height + 1.0 + width < tap_count,
            false => separable_accesses + 2.0 < tap_count,
        };
        let extent = (width_axis.kernel() * width_axis.dilation()).min(width_axis.input());
        if is_separable_faster
            && extent <= MAX_SEPARABLE_EXTENT
            && height.max(width) <= MAX_SEQUENTIAL_TAPS
        {
            (Self::Separable, separable_accesses + 1.0)
        } else if tap_count > MAX_SEQUENTIAL_TAPS
            || (tap_count > MAX_PREFETCH_STREAMS && width <= inputs_per_output)
        {
            (Self::Streaming, tap_count + 1.0)
        } else {
            (Self::InRegisters, tap_count + 1.0)
        }
    }
}
