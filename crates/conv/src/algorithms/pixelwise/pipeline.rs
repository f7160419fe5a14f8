//! One block: packing its planes, and computing and storing their cells a chunk at a time.
//!
//! The phases of a transposed layer share the planes. A cell then has an output pixel for each phase.

use super::output::{CellRun, count_sums, has_adjacent_rows};
use super::planes::{PlaneLayout, PlanePacker};
use super::product::{CHUNK_VECTORS, MAX_TILE_CELLS, Product};
use crate::algorithms::interface::ConvProblem;
use crate::driver::{Block, BlockLimits};
use crate::filter::{ConvDescriptor, FilterShape};
use im2col::{Axis, Phase};
use std::ops::Range;
use tilework_core::epilogue::{FusedEpilogue, TileEpilogue};
use tilework_core::memory::{Buffer, Workspace, WorkspaceSize};

/// The limit on the phases of a transposed layer's row, whose sums are in cache together.
pub(super) const MAX_COLUMN_PHASES: usize = 8;
/// The channels of the groups that are computed together, which use whole cache lines.
const PASS_CHANNELS: usize = 32;

/// The number of groups in one pass over a block.
pub(super) fn count_pass_groups(shape: &FilterShape) -> usize {
    (PASS_CHANNELS / shape.inputs.max(shape.outputs)).clamp(1, shape.group_count)
}

/// The distance between the outputs of one phase of `axis`.
pub(super) fn get_phase_step(axis: &Axis) -> usize {
    if axis.is_transposed() { axis.stride() } else { 1 }
}

/// The planes of one pass, which have this `[height, width]`.
fn create_layout(shape: &FilterShape, size: [usize; 2]) -> PlaneLayout {
    PlaneLayout::new(shape, size, count_pass_groups(shape) * shape.inputs)
}

/// The largest planes of any block whose phases have up to `output_size`.
pub(super) fn create_largest_layout(
    descriptor: &ConvDescriptor,
    output_size: [usize; 2],
) -> PlaneLayout {
    let shape = &descriptor.filter;
    // The windows of a transposed layer's phases start up to one input apart.
    let halo = |axis: usize| {
        (shape.kernel[axis] - 1) / shape.stride[axis] + usize::from(descriptor.is_transposed())
    };
    create_layout(shape, [0, 1].map(|axis| output_size[axis].saturating_add(halo(axis))))
}

/// The first input position that the phases of `axis` read, and the length of their planes.
fn measure_footprint(axis: &Axis) -> (isize, usize) {
    let phases = axis.phases().filter(|phase| phase.axis.kernel() > 0);
    let footprints = phases.map(|phase| phase.axis.footprint());
    let footprint =
        footprints.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0);
    let len = match axis.is_transposed() {
        true => footprint.len().max(axis.output().div_ceil(axis.stride())),
        false => footprint.len().div_ceil(axis.stride()),
    };
    (footprint.start, len)
}

/// The lengths of the planes, the sums and the offsets.
fn list_buffer_lens(
    descriptor: &ConvDescriptor,
    layout: &PlaneLayout,
    width_axis: &Axis,
) -> [usize; 3] {
    let (shape, phase_count) = (&descriptor.filter, get_phase_step(width_axis));
    [
        layout.element_count().saturating_add(MAX_TILE_CELLS),
        count_sums(descriptor.backend, phase_count * count_pass_groups(shape) * shape.outputs),
        phase_count * shape.reduction_len(),
    ]
}

/// The workspace of [`convolve_block`] for blocks within `limits`.
pub(super) fn workspace_size(problem: &ConvProblem<'_>, limits: &BlockLimits) -> WorkspaceSize {
    let layout = create_largest_layout(problem.descriptor, limits.size);
    let [planes, sums, offsets] = list_buffer_lens(problem.descriptor, &layout, &problem.axes[2]);
    WorkspaceSize::of::<f32>(planes)
        + WorkspaceSize::of::<f32>(sums)
        + WorkspaceSize::of::<usize>(offsets)
}

/// Computes `block` with `filters`, which start at those of its depth tap.
///
/// # Safety
/// `block` is [valid](Block), has whole groups, and has the height and width axes of `descriptor`.
pub(super) unsafe fn convolve_block(
    descriptor: &ConvDescriptor,
    filters: &[Buffer],
    block: &Block,
    mut workspace: Workspace<'_>,
) {
    let (shape, axes) = (&descriptor.filter, &block.grid.axes);
    let footprints = axes.each_ref().map(measure_footprint);
    let (origin, layout) =
        (footprints.map(|(start, _)| start), create_layout(shape, footprints.map(|(_, len)| len)));
    let packer = PlanePacker { backend: descriptor.backend, block, layout, origin };
    let [planes_len, sums_len, offsets_len] = list_buffer_lens(descriptor, &layout, &axes[1]);
    let (planes, sums, offsets) =
        (workspace.take(planes_len), workspace.take(sums_len), workspace.take(offsets_len));
    let (pass_groups, end_group) = (count_pass_groups(shape), block.channels.end / shape.outputs);
    packer.clear_padding(planes);

    for sample in 0..block.grid.batch {
        for first_group in (block.channels.start / shape.outputs..end_group).step_by(pass_groups) {
            let groups = first_group..end_group.min(first_group + pass_groups);
            // SAFETY: the groups are the block's, and the layout holds a pass.
            unsafe {
                packer.pack(sample, groups.start * shape.inputs..groups.end * shape.inputs, planes)
            };
            for rows in axes[0].phases() {
                let first_column = groups.start * shape.outputs - block.channels.start;
                let epilogue =
                    block.epilogue_at(sample, [rows.first_output, 0]).skip_columns(first_column);
                let pass = Pass {
                    descriptor,
                    filters,
                    packer: &packer,
                    groups: groups.clone(),
                    rows,
                    epilogue,
                };
                pass.list_offsets(offsets);
                // SAFETY: the buffers have their planned lengths, and hold this pass's planes and offsets.
                unsafe { pass.convolve(planes, offsets, sums) };
            }
        }
    }
}

/// The outputs of some groups in one phase of the rows of one sample.
struct Pass<'a> {
    descriptor: &'a ConvDescriptor,
    filters: &'a [Buffer],
    packer: &'a PlanePacker<'a>,
    groups: Range<usize>,
    rows: Phase,
    /// Row 0 is the first pixel of the phase, and column 0 the first output of `groups`.
    epilogue: FusedEpilogue,
}

impl Pass<'_> {
    /// For each phase of the columns, lists the offset of each `[input][tap]` of a group in its planes.
    fn list_offsets(&self, offsets: &mut [usize]) {
        let (PlanePacker { block, layout, origin, .. }, shape) =
            (self.packer, &self.descriptor.filter);
        let lists = offsets.chunks_exact_mut(shape.reduction_len());
        for (columns, offsets) in block.grid.axes[1].phases().zip(lists) {
            let mut tap_count = 0;
            for row in 0..self.rows.axis.kernel() {
                for column in 0..columns.axis.kernel() {
                    let y = self.rows.axis.position(0, row) - origin[0];
                    let x = columns.axis.position(0, column) - origin[1];
                    offsets[tap_count] = layout.locate(0, [y as usize, x as usize]);
                    tap_count += 1;
                }
            }
            for index in tap_count..tap_count * shape.inputs {
                offsets[index] = offsets[index - tap_count] + layout.locate_plane([0; 2], 1);
            }
        }
    }

    /// The number of cells whose sums are computed and stored together.
    fn chunk_len(&self) -> usize {
        CHUNK_VECTORS * self.packer.backend.lanes()
    }

    /// # Safety
    /// As for [`convolve_block`]. The buffers have the lengths of [`list_buffer_lens`], and `offsets`
    /// are those of [`Self::list_offsets`].
    unsafe fn convolve(&self, planes: &[f32], offsets: &[usize], sums: &mut [f32]) {
        let (shape, width_axis) = (&self.descriptor.filter, &self.packer.block.grid.axes[1]);
        let row_cells = width_axis.output().div_ceil(get_phase_step(width_axis));
        let cell_count = (self.rows.axis.output() - 1) * self.packer.layout.size[1] + row_cells;
        // The filter and the offsets of each phase of the columns.
        let mut phases = [(&[][..], &[][..]); MAX_COLUMN_PHASES];
        for (index, columns) in width_axis.phases().enumerate() {
            let filter = self.descriptor.filter_index(0, [self.rows.tap_set, columns.tap_set]);
            let len = self.rows.axis.kernel() * columns.axis.kernel() * shape.inputs;
            phases[index] =
                (&self.filters[filter], &offsets[index * shape.reduction_len()..][..len]);
        }
        let phases = &phases[..get_phase_step(width_axis).min(width_axis.output())];
        let group_stride = self.packer.layout.locate_plane([0; 2], shape.inputs);

        for first_cell in (0..cell_count).step_by(self.chunk_len()) {
            let cells = first_cell..cell_count.min(first_cell + self.chunk_len());
            let mut first_sum = 0;
            for &(weights, offsets) in phases {
                for (index, group) in self.groups.clone().enumerate() {
                    let product = Product {
                        planes: planes[index * group_stride + first_cell..].as_ptr(),
                        offsets,
                        weights: weights[group * offsets.len() * shape.outputs..].as_ptr(),
                        bias: self.epilogue.skip_columns(index * shape.outputs).column_bias,
                        sums: sums[first_sum..].as_mut_ptr(),
                        output_count: shape.outputs,
                        cell_count: cells.len(),
                    };
                    // SAFETY: every tap of every output is inside its plane, and `MAX_TILE_CELLS`
                    // follow the last plane. The weights, the bias and the sums are the group's.
                    unsafe { product.compute(self.packer.backend) };
                    first_sum += shape.outputs * self.chunk_len();
                }
            }
            // SAFETY: `sums` holds these cells.
            unsafe { self.store_chunk(cells, sums) };
        }
    }

    /// Stores the outputs of `cells`, whose `sums` are `[phase][channel][cell]`.
    ///
    /// # Safety
    /// As for [`Self::convolve`], and `cells` are one chunk of the pass.
    unsafe fn store_chunk(&self, cells: Range<usize>, sums: &[f32]) {
        let (grid, row_len) = (&self.packer.block.grid, self.packer.layout.size[1]);
        let (strides, width) = (grid.output_strides, grid.axes[1].output());
        let step = get_phase_step(&grid.axes[1]);
        let channel_count = self.groups.len() * self.descriptor.filter.outputs;
        // If the pixels of a cell are adjacent in memory, they are one row of the epilogue.
        let is_dense = strides.column == 1 && has_adjacent_rows(&self.epilogue, channel_count);
        let merged_cells = if is_dense { width / step } else { 0 };
        for row in cells.start / row_len..cells.end.div_ceil(row_len) {
            let row_start = row * row_len;
            let store = |phases: Range<usize>, columns: Range<usize>| {
                let first = cells.start.max(row_start + columns.start);
                let end = cells.end.min(row_start + columns.end);
                if first >= end {
                    return;
                }
                let pixel =
                    [row * self.rows.output_step, (first - row_start) * step + phases.start];
                let first_sum =
                    phases.start * channel_count * self.chunk_len() + first - cells.start;
                let epilogue =
                    self.epilogue.select_rows(strides.offset(0, pixel), step * strides.column);
                let run = CellRun {
                    sums: sums[first_sum..].as_ptr(),
                    plane_count: phases.len() * channel_count,
                    cell_count: end - first,
                    epilogue,
                };
                // SAFETY: the run is part of the chunk, and its pixels are outputs of the block.
                unsafe { run.store(self.packer.backend) }
            };
            store(0..step, 0..merged_cells);
            for phase in 0..step.min(width - merged_cells * step) {
                store(phase..phase + 1, merged_cells..(width - phase).div_ceil(step));
            }
        }
    }
}
