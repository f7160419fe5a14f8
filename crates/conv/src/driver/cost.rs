//! The cost model of a blocked operation, and the thread partition that minimises it.

use im2col::{Dims, Layout};
use tilework_core::CpuProfile;
use tilework_core::parallel::{GridPartition, RangePartitioner};

/// An algorithm's costs in cycles of one core, and its constraints on block boundaries.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CostModel {
    /// The number of outputs along `[height, width]` that are computed together. They are one
    /// dilation apart.
    pub tile: [usize; 2],
    /// A block starts at a multiple of this in each dimension.
    pub grain: Dims<usize>,
    /// The cost of a pixel that does not depend on its output channels. Every channel partition
    /// repeats it.
    pub cycles_per_pixel: f64,
    /// The cost of one output element.
    pub cycles_per_output: f64,
    /// The cost of an output channel that does not depend on its pixels, such as transforming its
    /// weights. Every pixel partition repeats it.
    pub cycles_per_channel: f64,
    /// The cost of loading one output channel's weights. Every pixel partition repeats it.
    pub weight_cycles_per_channel: f64,
    /// The number of pixels in a block that amortises one pass over the weights.
    pub min_block_pixels: usize,
    /// The limit on the number of pixels in a block.
    pub max_block_pixels: usize,
    /// Whether each grain of output channels reads only its own input channels.
    pub is_channelwise: bool,
    /// Whether the operator bounds its workspace for any block. If not, the driver limits the blocks.
    pub has_bounded_workspace: bool,
}

/// The operand properties that the cost of a thread partition depends on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PartitionProblem {
    pub output_shape: Dims<usize>,
    pub output_layout: Layout,
    /// The number of input elements for each output pixel.
    pub inputs_per_pixel: f64,
}

impl CostModel {
    /// The model of an operator that has no tiles, and whose weights are negligible.
    #[inline]
    pub fn new(cycles_per_output: f64, channel_grain: usize) -> Self {
        Self {
            tile: [1; 2],
            grain: Dims { channels: channel_grain, ..Dims::splat(1) },
            cycles_per_pixel: 0.0,
            cycles_per_output,
            cycles_per_channel: 0.0,
            weight_cycles_per_channel: 0.0,
            min_block_pixels: 1,
            max_block_pixels: usize::MAX,
            is_channelwise: false,
            has_bounded_workspace: false,
        }
    }

    /// The cycles for a block of outputs of `shape`. A partial grain of pixels costs a whole one.
    #[inline]
    pub fn estimate_cycles(&self, profile: &CpuProfile, shape: Dims<usize>) -> f64 {
        let round_up = |len: usize, grain: usize| match grain {
            1 => len as f64,
            _ => len.div_ceil(grain) as f64 * grain as f64,
        };
        let pixel_count = (shape.batch as f64 * shape.depth as f64)
            * round_up(shape.height, self.grain.height)
            * round_up(shape.width, self.grain.width);
        let channel_count = shape.channels as f64;
        profile.overlap_cycles(
            pixel_count * (self.cycles_per_pixel + channel_count * self.cycles_per_output)
                + channel_count * self.cycles_per_channel,
            channel_count * self.weight_cycles_per_channel,
        )
    }

    /// Converts the model of one phase to that of all phases, given the `[depth, height, width]`
    /// distances between the outputs of a phase.
    #[inline]
    pub(super) fn interleave_phases(self, output_steps: [usize; 3]) -> Self {
        let phase_count = output_steps.into_iter().fold(1, usize::saturating_mul);
        let grain = [0, 1, 2].map(|i| self.grain.spatial()[i].saturating_mul(output_steps[i]));
        Self {
            grain: self.grain.with_spatial(grain),
            min_block_pixels: self.min_block_pixels.saturating_mul(phase_count),
            max_block_pixels: self.max_block_pixels.saturating_mul(phase_count),
            ..self
        }
    }

    /// The cycles for one thread's block of `shape`, including its traffic with other cores.
    fn estimate_thread_cycles(
        &self,
        profile: &CpuProfile,
        problem: &PartitionProblem,
        shape: Dims<usize>,
    ) -> f64 {
        /// The fraction of a column partition's inputs that the previous layer, which was
        /// partitioned by rows, wrote on another core, relative to a channel partition's.
        const COLUMN_SPLIT_CROSS_CORE_FRACTION: f64 = 0.25;
        let (whole, is_nchw) = (problem.output_shape, problem.output_layout == Layout::Nchw);
        let splits_columns = shape.width < whole.width;
        let shared_line_count = match is_nchw {
            true if splits_columns => shape.depth * shape.height * shape.channels,
            true if shape.height < whole.height => shape.depth * shape.channels,
            true if shape.depth < whole.depth => shape.channels,
            _ => 0,
        };
        let cross_core_elements_per_pixel = match shape.channels < whole.channels {
            true if is_nchw && self.is_channelwise => 0.0,
            true => problem.inputs_per_pixel + shape.channels as f64,
            false if splits_columns => problem.inputs_per_pixel * COLUMN_SPLIT_CROSS_CORE_FRACTION,
            false => 0.0,
        };
        let cross_core_elements =
            (shape.batch * shape.pixel_count()) as f64 * cross_core_elements_per_pixel;
        self.estimate_cycles(profile, shape)
            + profile.cross_core_cycles_per_element * cross_core_elements
            + profile.false_sharing_cycles * shared_line_count as f64
    }

    /// The fastest partition of the output over at most `thread_count` threads.
    #[inline]
    pub(super) fn partition(
        &self,
        profile: &CpuProfile,
        problem: &PartitionProblem,
        thread_count: usize,
    ) -> GridPartition<5> {
        let (shape, grain) = (problem.output_shape.into_array(), self.grain.into_array());
        let axes = std::array::from_fn(|axis| RangePartitioner::new(0..shape[axis], grain[axis]));
        let cost = |shape| self.estimate_thread_cycles(profile, problem, Dims::from_array(shape));
        GridPartition::new(axes, thread_count, cost).with_work_stealing(profile, cost)
    }
}

#[cfg(test)]
impl CostModel {
    /// Asserts that the partitions over 4 to 64 threads are as fast as those of an exhaustive search.
    pub fn assert_partitions_are_optimal(
        &self,
        profile: &CpuProfile,
        output_shape: Dims<usize>,
        inputs_per_pixel: f64,
    ) {
        for output_layout in [Layout::Nhwc, Layout::Nchw] {
            let problem = PartitionProblem { output_shape, output_layout, inputs_per_pixel };
            let cost =
                |shape| self.estimate_thread_cycles(profile, &problem, Dims::from_array(shape));
            for thread_count in 4..=64 {
                let actual = cost(self.partition(profile, &problem, thread_count).largest_block());
                let (shape, grain) = (output_shape.into_array(), self.grain.into_array());
                let best =
                    test_support::find_best_partition_cycles(shape, grain, thread_count, cost);
                assert_eq!(actual, best, "{problem:?} on {thread_count} threads");
            }
        }
    }
}
