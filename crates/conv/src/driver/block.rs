//! The unit of work that the driver passes to an operator.

use super::cost::CostModel;
use im2col::regions::{PixelGrid, PixelStrides};
use im2col::{Axis, Phase};
use std::ops::Range;
use tilework_core::epilogue::FusedEpilogue;
use tilework_core::memory::{Workspace, WorkspaceSize};

/// The computation that the driver runs on each block.
pub(crate) trait BlockOperator: Sync {
    /// The cost model. For transposed axes, its grain and block sizes are those of one phase.
    fn cost_model(&self) -> CostModel;

    /// An upper bound on the workspace of [`Self::run_block`] for blocks within `limits`.
    fn workspace_size(&self, limits: &BlockLimits) -> WorkspaceSize;

    /// Computes every output of `block`.
    ///
    /// # Safety
    /// `block` is [valid](Block), and is part of the operation that this operator belongs to.
    unsafe fn run_block(&self, block: &VolumeBlock, workspace: Workspace<'_>);
}

/// Upper bounds on the dimensions of all [`Block`]s of one call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockLimits {
    /// The number of images: samples, or depth slices of one sample.
    pub batch: usize,
    /// The output `[height, width]` of one phase.
    pub size: [usize; 2],
    /// The number of output channels.
    pub channel_count: usize,
}

impl BlockLimits {
    /// The number of output pixels of one phase.
    pub fn pixel_count(&self) -> usize {
        self.batch.saturating_mul(self.size[0]).saturating_mul(self.size[1])
    }
}

/// A two-dimensional block of outputs. Its samples, rows and columns are numbered from 0.
///
/// A block is *valid* if:
/// - at every pixel within its axes, the input channels of the groups that `channels` overlaps are
///   contiguous and readable;
/// - its outputs are writable by this thread alone, and the epilogue's bias and addend are readable
///   for them;
/// - its dimensions are within `limits`.
#[derive(Clone, Debug)]
pub(crate) struct Block {
    /// The geometry. Input strides are in elements, and output strides in rows of `epilogue`.
    pub grid: PixelGrid,
    /// The address that channel 0 of the first input pixel has, or would have if it were staged.
    pub input: *const f32,
    /// If set, the input's elements are u8 with this zero point. Only an operation that
    /// [reads bytes](super::Operation::reads_bytes) gets such blocks.
    pub input_zero_point: Option<u8>,
    /// The destination. A row is a pixel, and column 0 is channel `channels.start`.
    pub epilogue: FusedEpilogue,
    /// The output channels.
    pub channels: Range<usize>,
    pub limits: BlockLimits,
}

impl Block {
    /// The address of an input element. `position` may be in the padding.
    #[inline(always)]
    pub fn input_at(&self, sample: usize, position: [isize; 2], channel: usize) -> *const f32 {
        self.input
            .wrapping_offset(self.grid.input_strides.offset(sample, position))
            .wrapping_add(channel)
    }

    /// The epilogue whose row 0 is the output `pixel` of `sample`.
    #[inline(always)]
    pub fn epilogue_at(&self, sample: usize, pixel: [usize; 2]) -> FusedEpilogue {
        self.epilogue.skip_rows(self.grid.output_strides.offset(sample, pixel))
    }

    /// The block of the outputs of one `[height, width]` pair of phases.
    #[inline]
    pub fn select_phase(&self, phases: [Phase; 2]) -> Self {
        let (first, step) = (phases.map(|p| p.first_output), phases.map(|p| p.output_step));
        let mut block = self.offset_and_stride(0, first, step);
        block.grid.axes = phases.map(|phase| phase.axis);
        block
    }

    /// The block of up to `count` outputs of one sample, which start at `first` and are `step` apart.
    pub fn select(
        &self,
        sample: usize,
        first: [usize; 2],
        count: [usize; 2],
        step: [usize; 2],
    ) -> Self {
        let mut block = self.offset_and_stride(sample, first, step);
        block.grid.axes = [0, 1].map(|i| self.grid.axes[i].select(first[i], count[i], step[i]));
        block.grid.batch = 1;
        block
    }

    /// Updates the addresses and the output strides, but not the axes.
    #[inline]
    fn offset_and_stride(&self, sample: usize, first: [usize; 2], step: [usize; 2]) -> Self {
        let strides = self.grid.output_strides;
        let output_strides = PixelStrides {
            row: strides.row.wrapping_mul(step[0]),
            column: strides.column.wrapping_mul(step[1]),
            ..strides
        };
        Self {
            grid: PixelGrid { output_strides, ..self.grid },
            input: self.input_at(sample, [0; 2], 0),
            epilogue: self.epilogue_at(sample, first),
            ..self.clone()
        }
    }
}

/// A [`Block`] with a depth axis. Kernels are two-dimensional: an operator runs one depth tap at a
/// time, with depth slices as the batch. For images, `depth_axis` is [`Axis::UNIT`].
#[derive(Clone, Debug)]
pub(crate) struct VolumeBlock {
    /// Input slice 0 and output slice 0 of every sample.
    pub first_slice: Block,
    pub depth_axis: Axis,
    /// The stride between input slices, in elements.
    pub input_slice_stride: isize,
    /// The stride between output slices, in rows of the epilogue.
    pub output_slice_stride: usize,
    /// If the driver has already decomposed transposed axes into phases, the `[depth, height,
    /// width]` tap sets of this block's phase. Otherwise 0.
    pub tap_sets: [usize; 3],
}

impl VolumeBlock {
    /// Calls `visit` with blocks that cover the output `slices` of a depth `phase` in all samples,
    /// and whose inputs are the slices under depth `tap`. They are valid if `tap` is valid for all
    /// of `slices`; otherwise only their outputs are.
    #[inline]
    pub fn for_each_slice_batch(
        &self,
        phase: &Phase,
        slices: Range<usize>,
        tap: usize,
        mut visit: impl FnMut(Block),
    ) {
        let input_offset =
            self.input_slice_stride.wrapping_mul(phase.axis.position(slices.start, tap));
        let first_output = phase.first_output + slices.start * phase.output_step;
        let all_samples = Block {
            input: self.first_slice.input.wrapping_offset(input_offset),
            epilogue: self.first_slice.epilogue.skip_rows(first_output * self.output_slice_stride),
            ..self.first_slice.clone()
        };
        match slices.len() {
            0 => {}
            1 => visit(all_samples),
            slice_count => (0..all_samples.grid.batch).for_each(|sample| {
                let mut block = all_samples.offset_and_stride(sample, [0; 2], [1; 2]);
                block.grid.batch = slice_count;
                block.grid.input_strides.sample =
                    self.input_slice_stride.wrapping_mul(phase.axis.stride() as isize);
                block.grid.output_strides.sample = self.output_slice_stride * phase.output_step;
                visit(block)
            }),
        }
    }
}

/// `len.div_ceil(step)`, without a division in the common case `step == 1`.
#[inline(always)]
pub(crate) fn div_ceil_by_step(len: usize, step: usize) -> usize {
    if step == 1 { len } else { len.div_ceil(step) }
}
