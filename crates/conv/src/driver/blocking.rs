//! Block sizes: one choice for a whole call, which bounds its workspace before any output is written.

use super::block::{BlockLimits, BlockOperator, div_ceil_by_step};
use super::cost::CostModel;
use super::footprint::{AxisOutputs, StripMap};
use super::operation::{Conversions, Operation};
use super::staging::{Selection, max_staged_size};
use crate::window::map_axes;
use im2col::{Axis, Dims};
use std::ops::Range;
use tilework_core::memory::{CACHE_LINE_BYTES, WorkspaceSize};
use tilework_core::parallel::RangePartitioner;

/// The limit on the part of a thread's workspace that grows with the block: about one core's share
/// of L3. Blocks shrink below [`CostModel::min_block_pixels`] to meet it. Only a block of one tile,
/// whose size is proportional to that of the weights, can exceed it.
const MAX_BLOCK_WORKSPACE_BYTES: usize = 4 << 20;
/// The fraction of L2 that a block's staged input and output should occupy.
const BLOCK_L2_FRACTION: f64 = 0.25;

/// The arguments of block planning.
pub(super) struct BlockingProblem<'a> {
    pub operation: &'a Operation<'a>,
    pub operator: &'a dyn BlockOperator,
    pub conversions: Conversions,
    /// The axes that are blocked: the operation's, or upper bounds on their separated phases.
    pub axes: [Axis; 3],
    /// The cost model for those axes.
    pub cost: CostModel,
    /// An upper bound on the shape of each task's outputs.
    pub task_shape: Dims<usize>,
    /// The number of input elements for each output pixel and output channel.
    pub inputs_per_output: f64,
    /// The number of output channels.
    pub channel_count: usize,
    pub has_residual: bool,
}

/// The block sizes of a call, and the conversions that they need.
#[derive(Clone, Copy, Debug)]
pub(super) struct Blocking {
    max_shape: Dims<usize>,
    grain: Dims<usize>,
    /// The `[depth, height, width]` tile sizes.
    tile: [usize; 3],
    /// The dilated tiles of one grain are interleaved. If a whole grain exceeds the workspace limit,
    /// this is the number of them in a block, whose outputs are then strips of that length.
    strip_lens: [Option<usize>; 3],
    pub conversions: Conversions,
}

impl Blocking {
    /// One block of `shape`, for a call that stages nothing.
    #[inline]
    pub fn single_block(shape: Dims<usize>, conversions: Conversions) -> Self {
        debug_assert!(!conversions.stages_input && !conversions.stages_output);
        Self { max_shape: shape, grain: shape, tile: [1; 3], strip_lens: [None; 3], conversions }
    }

    /// Chooses the block sizes, and returns them with the workspace that a task needs.
    #[inline]
    pub fn plan(problem: &BlockingProblem<'_>) -> (Self, WorkspaceSize) {
        let mut blocking = Self::fit_cache(problem);
        if problem.conversions.has_extra_pass() || !problem.cost.has_bounded_workspace {
            blocking = blocking.fit_workspace_limit(problem);
        }
        let operator_size = problem.operator.workspace_size(&blocking.limits(&problem.axes));
        (blocking, blocking.staging_size(problem) + operator_size)
    }

    /// The blocks that the cost model and the size of L2 ask for: whole samples, slices or rows if
    /// possible.
    #[inline]
    fn fit_cache(problem: &BlockingProblem<'_>) -> Self {
        let BlockingProblem { operation, conversions, cost, task_shape, .. } = *problem;
        let (grain, mut max_shape) = (cost.grain, task_shape);
        if cost.is_channelwise && conversions.stages_input {
            // With few channels a block has many rows, so fewer rows are staged twice.
            // A small image takes as many channels as fill L1, which amortises the cost of a block.
            let pixel_count = task_shape.batch as f64
                * task_shape.pixel_count() as f64
                * problem.inputs_per_output.max(1.0);
            let grain_bytes = pixel_count * (grain.channels * size_of::<f32>()) as f64;
            // Quantised blocks still read and write whole cache lines.
            let min_channels = if conversions.is_quantized { CACHE_LINE_BYTES } else { 1 };
            let grain_count = ((operation.profile.l1_bytes as f64 / grain_bytes) as usize)
                .max(min_channels.div_ceil(grain.channels));
            max_shape.channels = task_shape.channels.min(grain_count * grain.channels);
        }
        let mut max_pixels = cost.max_block_pixels;
        if conversions.has_extra_pass() {
            let staged_inputs = match conversions.stages_input {
                true if cost.is_channelwise => {
                    problem.inputs_per_output * max_shape.channels as f64
                }
                true => problem.inputs_per_output * problem.channel_count as f64,
                false => 0.0,
            };
            let pixel_bytes = (staged_inputs + max_shape.channels as f64) * size_of::<f32>() as f64;
            let l2_pixels = operation.profile.l2_bytes as f64 * BLOCK_L2_FRACTION / pixel_bytes;
            max_pixels = max_pixels.min((l2_pixels as usize).max(cost.min_block_pixels));
        }
        let Dims { batch, depth, height, width, .. } = task_shape;
        if batch * task_shape.pixel_count() > max_pixels {
            let longest_chunk = |len: usize, grain: usize, max_len: usize| {
                RangePartitioner::new(0..len, grain).longest_chunk(max_len)
            };
            max_shape.batch = longest_chunk(batch, 1, max_pixels / task_shape.pixel_count());
            max_shape.depth = longest_chunk(depth, grain.depth, max_pixels / (height * width));
            max_shape.height = longest_chunk(height, grain.height, max_pixels / width);
            // Each split of a row adds a halo, so rows may reach twice the limit.
            let max_width = (max_pixels / grain.height.min(height)).saturating_mul(2);
            max_shape.width = longest_chunk(width, grain.width, max_width);
        }
        let tile = [1, cost.tile[0], cost.tile[1]];
        Self { max_shape, grain, tile, strip_lens: [None; 3], conversions }
    }

    /// Repeatedly halves the dimension that saves the most, until the workspace limit holds.
    #[inline]
    fn fit_workspace_limit(mut self, problem: &BlockingProblem<'_>) -> Self {
        let measure = |blocking: &Self| match problem.cost.has_bounded_workspace {
            true => blocking.staging_size(problem),
            false => {
                let limits = blocking.limits(&problem.axes);
                blocking.staging_size(problem) + problem.operator.workspace_size(&limits)
            }
        };
        while measure(&self).bytes() > MAX_BLOCK_WORKSPACE_BYTES {
            let spatial = (0..3).map(|axis| self.halve_axis(problem, axis));
            let candidates = [self.halve_batch(), self.halve_channels(problem)].into_iter();
            // A halving that saves nothing may enable a later one, if the input is clipped.
            match candidates.chain(spatial).flatten().min_by_key(measure) {
                Some(smaller) => self = smaller,
                None => break,
            }
        }
        self
    }

    #[cold]
    fn halve_batch(mut self) -> Option<Self> {
        self.max_shape.batch = halve(self.max_shape.batch, 1)?;
        Some(self)
    }

    #[cold]
    fn halve_channels(mut self, problem: &BlockingProblem<'_>) -> Option<Self> {
        let Operation { groups, padding_fill, .. } = problem.operation;
        let are_channels_independent = groups.is_none() && padding_fill.is_none();
        if are_channels_independent {
            self.grain.channels = 1;
        }
        self.max_shape.channels = halve(self.max_shape.channels, self.grain.channels)?;
        // One plane of an NCHW tensor is an NHWC image already.
        let is_plane = are_channels_independent && self.max_shape.channels == 1;
        self.conversions.stages_input &= !is_plane || self.conversions.is_quantized;
        Some(self)
    }

    #[cold]
    fn halve_axis(mut self, problem: &BlockingProblem<'_>, axis: usize) -> Option<Self> {
        let (mut size, grain) = (self.max_shape.spatial(), self.grain.spatial()[axis]);
        let (dilation, tile) = (problem.axes[axis].dilation(), self.tile[axis]);
        if let Some(len) = halve(size[axis], grain) {
            size[axis] = len;
        } else if grain == tile * dilation
            && self.conversions.stages_input
            && !problem.axes[axis].is_transposed()
        {
            let strip_len = halve(self.strip_lens[axis].unwrap_or(dilation.min(size[axis])), 1)?;
            (self.strip_lens[axis], size[axis]) = (Some(strip_len), tile * strip_len);
            self.conversions.stages_output = true;
        } else {
            return None;
        }
        self.max_shape = self.max_shape.with_spatial(size);
        Some(self)
    }

    /// An upper bound on the workspace for a block's staged input, output and residual.
    #[inline]
    fn staging_size(&self, problem: &BlockingProblem<'_>) -> WorkspaceSize {
        let BlockingProblem { operation, ref axes, has_residual, .. } = *problem;
        let mut size = WorkspaceSize::ZERO;
        if self.conversions.stages_input {
            let staged_size = map_axes(|axis| {
                let outputs = AxisOutputs {
                    count: self.max_shape.spatial()[axis],
                    tile: self.tile[axis],
                    strip_len: self.strip_lens[axis],
                };
                outputs.max_staged_len(&axes[axis], operation.stageable_positions(&axes[axis]))
            });
            let channels = operation.input_channels(0..self.max_shape.channels).len();
            size += max_staged_size(Dims { channels, ..self.max_shape.with_spatial(staged_size) });
        }
        if self.conversions.stages_output {
            let output_size = max_staged_size(self.max_shape);
            size += if has_residual { output_size + output_size } else { output_size };
        }
        size
    }

    /// The limits that the operator sees, for the blocked `axes`.
    #[inline]
    pub fn limits(&self, axes: &[Axis; 3]) -> BlockLimits {
        let [depth, height, width] = map_axes(|axis| {
            let step = if axes[axis].is_transposed() { axes[axis].stride() } else { 1 };
            div_ceil_by_step(self.max_shape.spatial()[axis], step)
        });
        let (batch, channel_count) = (self.max_shape.batch.max(depth), self.max_shape.channels);
        BlockLimits { batch, size: [height, width], channel_count }
    }

    /// Calls `visit` with each block of a task's `ranges`, and its outputs along each of `axes`.
    #[inline]
    pub fn for_each_block(
        &self,
        axes: &[Axis; 3],
        ranges: Dims<Range<usize>>,
        mut visit: impl FnMut(&Selection, [AxisOutputs; 3]),
    ) {
        let Dims { batch, depth, height, width, channels } = ranges;
        let split = |axis: usize, range: &Range<usize>| self.split_axis(axis, &axes[axis], range);
        for channels in split_range(channels, self.grain.channels, self.max_shape.channels) {
            for samples in split_range(batch.clone(), 1, self.max_shape.batch) {
                for (slices, depth_outputs) in split(0, &depth) {
                    for (rows, height_outputs) in split(1, &height) {
                        for (columns, width_outputs) in split(2, &width) {
                            let selection = Selection {
                                samples: samples.clone(),
                                positions: [slices.clone(), rows.clone(), columns],
                                channels: channels.clone(),
                            };
                            visit(&selection, [depth_outputs, height_outputs, width_outputs]);
                        }
                    }
                }
            }
        }
    }

    /// Splits the output `range` of spatial axis `index`.
    #[inline]
    fn split_axis(
        &self,
        index: usize,
        axis: &Axis,
        range: &Range<usize>,
    ) -> impl Iterator<Item = (StripMap, AxisOutputs)> + use<> {
        let (tile, max_strip_len, dilation) =
            (self.tile[index], self.strip_lens[index], axis.dilation());
        let max_len = if max_strip_len.is_some() { 0 } else { self.max_shape.spatial()[index] };
        let mut chunks = split_range(range.clone(), self.grain.spatial()[index], max_len);
        // With strips: the current grain, and the first of its interleaved tiles that is left.
        let (mut grain, mut offset) = (0..0, 0);
        std::iter::from_fn(move || {
            let Some(max_strip_len) = max_strip_len else {
                let chunk = chunks.next()?;
                let outputs = AxisOutputs { count: chunk.len(), tile, strip_len: None };
                return Some((StripMap::contiguous(chunk.start as isize, chunk.len()), outputs));
            };
            if offset >= dilation.min(grain.len()) {
                (grain, offset) = (chunks.next()?, 0);
            }
            let strip_len = max_strip_len.min(dilation - offset);
            let map = StripMap::strided_until(grain.start + offset, grain.end, strip_len, dilation);
            offset += strip_len;
            let outputs = AxisOutputs { count: map.len(), tile, strip_len: Some(strip_len) };
            Some((map, outputs))
        })
    }
}

/// The fewest balanced chunks of `range` that are no longer than `max_len`, or than one `grain`.
#[inline]
fn split_range(
    range: Range<usize>,
    grain: usize,
    max_len: usize,
) -> impl Iterator<Item = Range<usize>> {
    // Most calls have one block, and need no division.
    let grain = if range.len() <= max_len { 1 } else { grain };
    RangePartitioner::new(range, grain).chunks(max_len)
}

/// About half of `len` in whole grains, or `None` if `len` is at most one `grain`.
fn halve(len: usize, grain: usize) -> Option<usize> {
    (len > grain).then(|| len.div_ceil(grain).div_ceil(2) * grain)
}
