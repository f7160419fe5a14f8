//! The streaming strategy: windows are read in memory order, and sums are accumulated in f64.

use super::kernel::{PoolArgs, VECTORS_PER_TAP_LOOP};
use super::reduction::CHANNEL_GRAIN;
use im2col::{Axis, Layout, RawImages};
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_simd::{Backend, Simd, with_simd};

/// The number of taps that are summed in f32 before the sum is added to an f64 total. The error of a
/// mean is that of a sum of this length, whatever the size of the window.
const TAPS_PER_PARTIAL_SUM: usize = 64;
/// The number of input elements in one kernel call, which L1 holds while each vector of channels
/// passes over them.
const CHUNK_ELEMENTS: usize = 8192;
/// The number of taps that amortises loading and storing the partial result.
const MIN_CHUNK_TAPS: usize = 8;

/// The most channels of merged taps, which are enough vectors to hide the latency of the reduction.
const MAX_MERGED_CHANNELS: usize = 128;

/// The number of adjacent taps that are reduced as the channels of one tap, so that few channels fill
/// several vectors. It depends on the whole `input`, and not on a block, because it changes the sums.
pub(super) fn count_merged_taps(input: &RawImages, width_axis: &Axis) -> usize {
    let channel_count = input.shape.channels;
    let has_adjacent_taps = input.layout == Layout::Nhwc
        && input.strides.width == channel_count
        && width_axis.dilation() == 1
        && width_axis.footprint() == (0..width_axis.input() as isize);
    // Threads split more channels, and a block's taps are then not adjacent.
    if !has_adjacent_taps || !(1..CHANNEL_GRAIN).contains(&channel_count) {
        return 1;
    }
    let mut counts = (1..=MAX_MERGED_CHANNELS / channel_count).rev();
    counts.find(|&count| width_axis.kernel().is_multiple_of(count)).unwrap_or(1)
}

/// The workspace of [`reduce_large_windows`], for the channels of its merged taps.
pub(super) fn workspace_size(channel_count: usize) -> WorkspaceSize {
    WorkspaceSize::of::<f32>(channel_count) + WorkspaceSize::of::<f64>(channel_count)
}

/// Reduces the windows of the first line of `args`, one at a time.
///
/// # Safety
/// `args` are valid. If `merged_taps` exceeds 1, it divides a row's taps, which are adjacent.
pub(super) unsafe fn reduce_large_windows(
    backend: Backend,
    args: PoolArgs,
    merged_taps: usize,
    workspace: Workspace<'_>,
) {
    // SAFETY: `args` are valid, and the constant says whether they have a scale.
    with_simd!(backend, |simd| unsafe {
        match args.scale {
            None => reduce_windows::<_, true>(simd, args, merged_taps, workspace),
            Some(_) => reduce_windows::<_, false>(simd, args, merged_taps, workspace),
        }
    })
}

/// # Safety
/// As for [`reduce_large_windows`], and `IS_MAX` is set if `args` have no scale.
#[inline(always)]
unsafe fn reduce_windows<S: Simd, const IS_MAX: bool>(
    simd: S,
    args: PoolArgs,
    merged_taps: usize,
    mut workspace: Workspace<'_>,
) {
    let PoolArgs { taps: [height, width], mut tap_strides, scale, .. } = args;
    let (width, channel_count) = (width / merged_taps, args.channel_count * merged_taps);
    tap_strides[1] = tap_strides[1].wrapping_mul(merged_taps as isize);
    let (partial, totals) =
        (workspace.take::<f32>(channel_count), workspace.take::<f64>(channel_count));
    // Rows of taps that continue each other are one row.
    let is_one_row = tap_strides[1].checked_mul(width as isize) == Some(tap_strides[0]);
    let [height, width] = if is_one_row { [1, height * width] } else { [height, width] };
    let uses_totals = !IS_MAX && height * width * merged_taps > TAPS_PER_PARTIAL_SUM;
    let partial_len = if uses_totals { TAPS_PER_PARTIAL_SUM } else { usize::MAX };
    let max_chunk_len = (CHUNK_ELEMENTS / channel_count).max(MIN_CHUNK_TAPS);

    for window in 0..args.window_count {
        let window = PoolArgs {
            window_count: 1,
            prefetches: false,
            ..args.advance(window, args.window_strides)
        };
        totals.fill(-0.0);
        let mut partial_tap_count = 0;
        for row in 0..height {
            let mut input = window.input.wrapping_offset(tap_strides[0].wrapping_mul(row as isize));
            let mut remaining = width;
            while remaining > 0 {
                let chunk_len = max_chunk_len.min(remaining).min(partial_len - partial_tap_count);
                let chunk = PoolArgs {
                    input,
                    output: partial.as_mut_ptr(),
                    taps: [1, chunk_len],
                    tap_strides,
                    channel_count,
                    accumulates: partial_tap_count > 0,
                    scale: scale.map(|_| 1.0),
                    ..window
                };
                // SAFETY: the taps are some of the window's, and `partial` has `channel_count` values.
                unsafe { chunk.reduce_line::<S, IS_MAX, VECTORS_PER_TAP_LOOP>(simd) };
                input = input.wrapping_offset(tap_strides[1].wrapping_mul(chunk_len as isize));
                (remaining, partial_tap_count) =
                    (remaining - chunk_len, partial_tap_count + chunk_len);
                let is_last = remaining == 0 && row + 1 == height;
                if uses_totals && (partial_tap_count == partial_len || is_last) {
                    totals
                        .iter_mut()
                        .zip(&*partial)
                        .for_each(|(total, &sum)| *total += f64::from(sum));
                    partial_tap_count = 0;
                }
            }
        }
        if uses_totals {
            let (first, others) = totals.split_at_mut(args.channel_count);
            for other in others.chunks_exact(args.channel_count) {
                first.iter_mut().zip(other).for_each(|(total, &sum)| *total += sum);
            }
            partial.iter_mut().zip(&*first).for_each(|(sum, &total)| *sum = total as f32);
        }
        let taps = [usize::from(height * width > 0), if uses_totals { 1 } else { merged_taps }];
        let tap_strides = [0, args.channel_count as isize];
        // SAFETY: the taps are within `partial`, and the output is the window's.
        unsafe {
            PoolArgs { input: partial.as_ptr(), taps, tap_strides, ..window }
                .reduce_line::<S, IS_MAX, 1>(simd)
        };
    }
}
