//! One output of a stream. The K blocks before its newest frame are computed together with those of the
//! next outputs.

use super::windows::{LineWindows, describe_line};
use super::{Direct, implicit_gemm};
use crate::algorithms::frame::{FrameKernel, FrameSchedule, Lookahead};
use crate::algorithms::interface::ConvProblem;
use crate::driver::Block;
use crate::filter::PackedFilter;
use gemm_pack::kernel::{Blocking, RhsFormat, RowOffsets, Segment, run_macro_kernel};
use im2col::Axis;
use im2col::regions::{SegmentLayout, TapRect};
use std::ops::Range;
use tilework_core::CpuProfile;
use tilework_core::epilogue::{FusedEpilogue, TileEpilogue};

/// With fewer weights before the last tap, a second K block costs more than sharing their loads saves.
const MIN_HISTORY_WEIGHTS: usize = 4096;
/// This many rows hide the loads of the weights from L2.
const MAX_LOOKAHEAD_ROWS: usize = 3;
/// The most segments in a window.
const MAX_SEGMENT_COUNT: usize = 16;

/// The length of a stream's reduction before its last tap, if the next output's has arrived too, and it is
/// long enough to be computed early.
#[inline]
fn compute_history_len(problem: &ConvProblem<'_>, filter: &PackedFilter) -> Option<usize> {
    let (shape, dilation) = (&filter.shape, problem.axes[2].dilation());
    let history_len = shape.reduction_len() - shape.inputs;
    let is_useful =
        shape.stride[1] <= dilation && history_len * shape.outputs >= MIN_HISTORY_WEIGHTS;
    (problem.is_stream && shape.group_count == 1 && is_useful).then_some(history_len)
}

/// The blocks for `problem`. If a stream [starts outputs early](compute_history_len), the first ends
/// before the last tap, whatever the chunk.
#[inline]
pub(super) fn select_blocking(problem: &ConvProblem<'_>, filter: &PackedFilter) -> Blocking {
    let blocking = implicit_gemm::select_blocking(problem.profile, filter);
    Blocking {
        kc: blocking.kc.min(compute_history_len(problem, filter).unwrap_or(usize::MAX)),
        ..blocking
    }
}

impl FrameKernel for Direct {
    fn plan_frame(
        &self,
        problem: &ConvProblem<'_>,
        filter_index: usize,
        axis: &Axis,
    ) -> Option<FrameSchedule> {
        let filter @ PackedFilter { shape, matrices } = &self.filters[filter_index];
        let (kc, history_len) =
            (select_blocking(problem, filter).kc, compute_history_len(problem, filter));
        // The history of an output that is up to one dilation later has arrived.
        let row_count = history_len
            .map_or(1, |_| (1 + axis.dilation() / axis.stride()).min(MAX_LOOKAHEAD_ROWS));
        // The sums of dot products depend on the segments, and so on the driver's staging.
        let is_supported = shape.group_count == 1
            && matrices.format() != RhsFormat::Columns
            && shape.reduction_len() <= MAX_SEGMENT_COUNT * shape.segment_len();
        is_supported.then(|| FrameSchedule {
            row_count,
            history_len: history_len.unwrap_or(0) / kc * kc,
            kc,
        })
    }

    unsafe fn run_frame(
        &self,
        profile: &CpuProfile,
        filter_index: usize,
        block: &Block,
        lookahead: &mut Lookahead,
    ) {
        let (PackedFilter { shape, matrices }, grid) = (&self.filters[filter_index], &block.grid);
        let (FrameSchedule { row_count, history_len, kc }, depth) =
            (lookahead.schedule, shape.reduction_len());
        let mut segments = [Segment::default(); MAX_SEGMENT_COUNT];
        let mut multiply = |k: Range<usize>, row_count: usize, epilogue: FusedEpilogue| {
            let mut windows = LineWindows {
                grid,
                layout: SegmentLayout {
                    channel_count: shape.inputs,
                    merges_columns: shape.has_contiguous_rows(),
                },
                taps: TapRect {
                    first_row: 0,
                    row_count: 1,
                    first_column: 0,
                    column_count: shape.kernel[1],
                },
                first_k: k.start,
                rows: describe_line(grid, block.input, epilogue, RowOffsets::default(), row_count),
                segments: &mut segments,
            };
            let (mut kernel, mut panels) = (matrices.kernel(), matrices.panels(0).skip(k.start, 0));
            let blocking = Blocking { kc, nc: shape.outputs };
            // SAFETY: `k` of each of these windows is inside the block's window, and the epilogue has their rows.
            unsafe {
                run_macro_kernel(
                    profile,
                    &mut kernel,
                    blocking,
                    &mut windows,
                    &mut panels,
                    k.len(),
                    shape.outputs,
                )
            }
        };
        // The first K block adds the residual, which later outputs do not have yet.
        if row_count == 1 || !block.epilogue.addend.is_null() {
            lookahead.clear();
            return multiply(0..depth, 1, block.epilogue);
        }
        let (_, sums) = lookahead.take_row(|sums| {
            let epilogue = FusedEpilogue {
                output: sums,
                output_stride: shape.outputs as isize,
                ..block.epilogue
            };
            multiply(0..history_len, row_count, epilogue.for_k_block(true, false))
        });
        multiply(
            history_len..depth,
            1,
            FusedEpilogue { addend: sums, ..block.epilogue.for_k_block(false, true) },
        );
    }
}
