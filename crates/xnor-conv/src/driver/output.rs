//! Writing one cache block of each kind of output.

use super::call::BinaryLayer;
use crate::pixel_matrix::{PixelMatrix, scratch_matrix_size, take_scratch_matrix};
use crate::weights::MergedGroups;
use crate::words::append_bits;
use gemm_pack::bits::{BitOutput, NR};
use std::ops::Range;
use std::slice;
use tilework_core::epilogue::{
    DeferredEpilogue, Epilogue, FusedEpilogue, OutputBlock, TileEpilogue,
};
use tilework_core::memory::{Workspace, WorkspaceSize};
use tilework_core::{RawMat, ResolvedResidual};
use tilework_simd::with_simd;

/// The whole output of a call.
#[derive(Clone, Copy)]
pub(super) enum Output {
    Dots(PixelMatrix<i32>),
    Floats {
        matrix: PixelMatrix,
        residual: Option<ResolvedResidual<PixelMatrix>>,
        has_beta: bool,
    },
    /// One row of words for each pixel.
    Signs(RawMat<u32>),
}

/// What is adjacent in the output's memory. Splitting it between threads causes false sharing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Adjacency {
    Channels,
    Pixels,
    /// The bits of different panels share a word, so splitting them would be a data race.
    Bits,
}

/// A cache block of the output.
pub(super) struct Block<'a> {
    pub layer: &'a BinaryLayer,
    pub pixels: Range<usize>,
    pub panels: Range<usize>,
    /// The β of each of `pixels`, if the output has one.
    pub beta: &'a [f32],
}

/// Where the kernel stores a [`Block`]. Row 0 and column 0 are the block's first pixel and panel.
#[derive(Clone, Copy)]
pub(super) enum KernelTarget {
    Dots(RawMat<i32>),
    Floats { fused: FusedEpilogue, has_beta: bool },
    Signs(RawMat<u32>),
}

impl KernelTarget {
    /// The kernel's output for the panels of `block` from `first_panel` on.
    #[inline]
    pub fn bind<'a>(self, block: &Block<'a>, first_panel: usize) -> BitOutput<'a> {
        let BinaryLayer { filters, output_parameters, .. } = block.layer;
        let skipped_panels = block.panels.start..first_panel;
        let skipped_channels = || filters.groups.channels_of_panels(&skipped_panels).len();
        match self {
            Self::Dots(dots) => {
                BitOutput::Dots(RawMat { start: dots.at(0, skipped_channels()), ..dots })
            }
            Self::Floats { fused, has_beta } => output_parameters.bind_floats(
                first_panel,
                has_beta,
                fused.skip_columns(skipped_channels()),
            ),
            Self::Signs(words) => {
                let words = RawMat { start: words.at(0, skipped_panels.len()), ..words };
                output_parameters.bind_signs(first_panel, words)
            }
        }
    }
}

impl Output {
    pub fn has_beta(&self) -> bool {
        matches!(self, Self::Floats { has_beta: true, .. })
    }

    pub fn adjacency(&self, groups: MergedGroups) -> Adjacency {
        let of_layout =
            |is_row_major| if is_row_major { Adjacency::Channels } else { Adjacency::Pixels };
        match self {
            Self::Dots(matrix) => of_layout(matrix.as_row_major().is_some()),
            Self::Floats { matrix, .. } => of_layout(matrix.as_row_major().is_some()),
            Self::Signs(_) if groups.count > 1 && !groups.output_channels.is_multiple_of(NR) => {
                Adjacency::Bits
            }
            Self::Signs(_) => Adjacency::Channels,
        }
    }

    /// Whether the kernel stores to scratch, from which the results are then copied.
    fn uses_scratch(&self, groups: MergedGroups) -> bool {
        // The kernel must not overwrite a residual that is added in the deferred stage.
        let overwrites_residual = matches!(self, Self::Floats { residual: Some(residual), has_beta, .. }
            if residual.is_overwritten() || (residual.is_output && *has_beta));
        overwrites_residual || self.adjacency(groups) != Adjacency::Channels
    }

    /// The scratch that [`write_block`](Self::write_block) takes.
    pub fn workspace_size(
        &self,
        groups: MergedGroups,
        pixel_count: usize,
        panel_count: usize,
    ) -> WorkspaceSize {
        let copies_residual = matches!(self, Self::Floats { residual: Some(residual), .. }
            if residual.tensor.as_row_major().is_none());
        let size_if = |is_needed: bool| {
            scratch_matrix_size(if is_needed { pixel_count } else { 0 }, panel_count * NR)
        };
        size_if(self.uses_scratch(groups)) + size_if(copies_residual)
    }

    /// Has `multiply` store `block` to a [`KernelTarget`], and completes that block of the output.
    ///
    /// # Safety
    /// - `block` is within the output, is writable, and is accessed by no other thread.
    /// - The residual is readable there, and overlaps the output only if it is marked as the output.
    /// - With [`Adjacency::Bits`], this thread writes all panels of these pixels, in ascending order.
    #[inline]
    pub unsafe fn write_block(
        &self,
        block: &Block<'_>,
        mut workspace: Workspace<'_>,
        multiply: impl FnOnce(KernelTarget, Workspace<'_>),
    ) {
        let (backend, groups) = (block.layer.backend(), block.layer.filters.groups);
        let (pixels, channels) = (block.pixels.clone(), groups.channels_of_panels(&block.panels));
        let uses_scratch = self.uses_scratch(groups);
        match *self {
            Self::Dots(matrix) => {
                let write =
                    |dots, workspace: Workspace<'_>| multiply(KernelTarget::Dots(dots), workspace);
                // SAFETY: these pixels and channels are `block`, which only this thread accesses.
                unsafe { matrix.write_block(backend, pixels, channels, false, workspace, write) }
            }
            Self::Floats { matrix, residual, has_beta } => {
                let residual = residual.map(|residual| match residual.tensor.as_row_major() {
                    Some(tensor) => {
                        let tensor = tensor.block(pixels.clone(), channels.clone());
                        if uses_scratch {
                            residual.with_copy(tensor)
                        } else {
                            residual.map(|_| tensor)
                        }
                    }
                    // SAFETY: the residual is readable in `block`.
                    None => residual.with_copy(unsafe {
                        residual.tensor.copy_to_scratch(
                            backend,
                            pixels.clone(),
                            channels.clone(),
                            &mut workspace,
                        )
                    }),
                });
                let first_column = channels.start;
                let write = |output, workspace: Workspace<'_>| {
                    let target = OutputBlock {
                        output,
                        residual,
                        first_row: block.pixels.start,
                        first_column,
                    };
                    // SAFETY: `output` is `block` or scratch of its shape, and the residual is
                    // row-major. `uses_scratch` keeps a deferred residual from aliasing `output`.
                    unsafe {
                        write_floats(block, target, has_beta, |target| multiply(target, workspace))
                    }
                };
                // SAFETY: these pixels and channels are `block`, which only this thread accesses.
                unsafe {
                    matrix.write_block(backend, pixels, channels, uses_scratch, workspace, write)
                }
            }
            Self::Signs(words) if uses_scratch => {
                let panel_words =
                    take_scratch_matrix(&mut workspace, pixels.len(), block.panels.len());
                multiply(KernelTarget::Signs(panel_words), workspace);
                // SAFETY: with `Adjacency::Bits`, only this thread accesses these pixels, and it
                // has written their earlier panels. `panel_words` is scratch of the block's shape.
                unsafe { concatenate_panels(block, panel_words, words) }
            }
            Self::Signs(words) => {
                multiply(KernelTarget::Signs(words.block(pixels, block.panels.clone())), workspace)
            }
        }
    }
}

/// Runs `multiply` and the f32 epilogue on `target`.
///
/// # Safety
/// - `target.output` is row-major, writable and accessed by no other thread.
/// - `target.residual` is row-major and readable. It aliases the output only if it precedes the
///   activation and `has_beta` is false.
#[inline]
unsafe fn write_floats(
    block: &Block<'_>,
    target: OutputBlock,
    has_beta: bool,
    multiply: impl FnOnce(KernelTarget),
) {
    let (layer, OutputBlock { output, first_column, .. }) = (block.layer, target);
    // β comes between the kernel's scale and everything else, so with it nothing can be fused.
    let (fused, deferred) = if has_beta {
        (
            FusedEpilogue::new(output.start, output.row_stride),
            DeferredEpilogue::new(&layer.activation, target),
        )
    } else {
        Epilogue { activation: &layer.activation, ..Epilogue::default() }.bind(target)
    };
    multiply(KernelTarget::Floats { fused, has_beta });
    if has_beta {
        let bias = &layer.output_parameters.by_channel.bias[first_column..];
        with_simd!(layer.backend(), |_simd| {
            for (row, &beta) in block.beta[..output.row_count].iter().enumerate() {
                // SAFETY: `row` is a contiguous row of the output, and is borrowed only here.
                let values =
                    unsafe { slice::from_raw_parts_mut(output.at(row, 0), output.column_count) };
                for (value, bias) in values.iter_mut().zip(bias) {
                    *value = *value * beta + bias;
                }
            }
        });
    }
    // SAFETY: the kernel has initialized every row of the output, and both matrices are row-major.
    unsafe { deferred.apply(layer.backend(), 0..output.row_count) };
}

/// Appends the used bits of each of `panel_words` to the pixels of `block` in `output`.
///
/// # Safety
/// - `panel_words` is readable, with one row for each pixel and one column for each panel of `block`.
/// - The rows `block.pixels` of `output` are contiguous, writable and accessed by no other thread.
unsafe fn concatenate_panels(block: &Block<'_>, panel_words: RawMat<u32>, output: RawMat<u32>) {
    debug_assert_eq!(panel_words.shape(), [block.pixels.len(), block.panels.len()]);
    debug_assert_eq!(output.row_stride, output.column_count as isize);
    let pixel_words = output.column_count;
    // SAFETY: these are the rows `block.pixels`, which are contiguous.
    let pixels = unsafe {
        slice::from_raw_parts_mut(
            output.at(block.pixels.start, 0),
            block.pixels.len() * pixel_words,
        )
    };
    for (column, panel) in block.panels.clone().enumerate() {
        let channels = block.layer.filters.groups.channels_of_panels(&(panel..panel + 1));
        for (row, pixel) in pixels.chunks_exact_mut(pixel_words).enumerate() {
            // SAFETY: `row` counts the block's pixels, and `column` its panels.
            let word = unsafe { *panel_words.at(row, column) };
            append_bits(pixel, channels.start, &[word], 0..channels.len());
        }
    }
}
