//! Copies between the caller's tensors and NHWC blocks in the workspace.

use super::footprint::{Span, StripMap};
use crate::window::map_axes;
use im2col::{Dims, Layout, PaddingMode, RawImages};
use std::ops::Range;
use tilework_core::memory::{CACHE_LINE_BYTES, Workspace, WorkspaceSize};
use tilework_simd::Backend;

/// Pixel strides that are a multiple of this many elements map to few L1 sets during a transpose.
const CONFLICTING_STRIDE_ELEMENTS: usize = 128;
const LINE_ELEMENTS: usize = CACHE_LINE_BYTES / size_of::<f32>();

/// An upper bound on the workspace of a staged block whose dimensions are at most `shape`.
#[inline]
pub(super) fn max_staged_size(shape: Dims<usize>) -> WorkspaceSize {
    let margin = if shape.channels >= CONFLICTING_STRIDE_ELEMENTS { LINE_ELEMENTS } else { 0 };
    let padded = Dims { channels: shape.channels + margin, ..shape };
    WorkspaceSize::of::<f32>(padded.into_array().into_iter().fold(1, usize::saturating_mul))
}

/// The outputs of one phase of transposed axes. Each field is `[depth, height, width]`.
#[derive(Clone, Copy, Debug)]
pub(super) struct OutputPhase {
    pub origin: [usize; 3],
    pub steps: [usize; 3],
    pub size: [usize; 3],
}

impl OutputPhase {
    /// Those elements of `tensor`, which has the shape of the whole output.
    #[inline]
    pub fn select<T>(self, tensor: RawImages<T>) -> RawImages<T> {
        let strides =
            map_axes(|axis| tensor.strides.spatial()[axis].wrapping_mul(self.steps[axis]));
        RawImages {
            start: tensor.at(Dims::default().with_spatial(self.origin)),
            shape: tensor.shape.with_spatial(self.size),
            strides: tensor.strides.with_spatial(strides),
            ..tensor
        }
    }
}

/// The elements of a tensor that a staged block holds.
#[derive(Clone, Debug)]
pub(super) struct Selection {
    pub samples: Range<usize>,
    /// The `[depth, height, width]` positions.
    pub positions: [StripMap; 3],
    pub channels: Range<usize>,
}

impl Selection {
    #[inline]
    pub fn shape(&self) -> Dims<usize> {
        let [depth, height, width] = map_axes(|axis| self.positions[axis].len());
        Dims { batch: self.samples.len(), depth, height, width, channels: self.channels.len() }
    }

    /// The index of the first element, for a selection of outputs.
    #[inline]
    pub fn origin(&self) -> Dims<usize> {
        let [depth, height, width] = map_axes(|axis| self.positions[axis].start());
        Dims { batch: self.samples.start, depth, height, width, channels: self.channels.start }
    }

    /// Takes an NHWC block of this shape from `workspace`. Its values are unspecified.
    #[inline]
    pub fn allocate(&self, workspace: &mut Workspace<'_>) -> RawImages {
        let shape = self.shape();
        let has_conflicts = shape.channels.is_multiple_of(CONFLICTING_STRIDE_ELEMENTS);
        let pixel_stride = shape.channels + if has_conflicts { LINE_ELEMENTS } else { 0 };
        let strides = Dims { channels: pixel_stride, ..shape }.contiguous_strides(Layout::Nhwc);
        let start = workspace.take::<f32>(shape.batch * strides.batch).as_mut_ptr();
        RawImages { start, shape, strides, layout: Layout::Nhwc }
    }

    /// As [`Self::allocate`]. If the block has zero padding around a tensor of `tensor_shape`, it is
    /// filled with `padding_byte`.
    #[inline]
    pub fn allocate_padded(
        &self,
        tensor_shape: Dims<usize>,
        mode: PaddingMode,
        padding_byte: u8,
        workspace: &mut Workspace<'_>,
    ) -> RawImages {
        let staged = self.allocate(workspace);
        let mut axes = self.positions.iter().zip(tensor_shape.spatial());
        if mode == PaddingMode::Zeros && axes.any(|(map, len)| map.includes_padding(len)) {
            // SAFETY: `allocate` took exactly this many elements.
            unsafe {
                staged.start.write_bytes(padding_byte, staged.shape.batch * staged.strides.batch)
            };
        }
        staged
    }

    /// Copies the selection of `tensor` into `workspace`, with padding according to `mode`.
    ///
    /// # Safety
    /// - The selected samples and channels are within `tensor`.
    /// - No other thread writes the selected elements.
    pub unsafe fn gather(
        &self,
        backend: Backend,
        tensor: &RawImages,
        mode: PaddingMode,
        workspace: &mut Workspace<'_>,
    ) -> RawImages {
        let staged = self.allocate_padded(tensor.shape, mode, 0, workspace);
        self.for_each_box(tensor, &staged, mode, |tensor_box, staged_box| {
            // SAFETY: each box is within its tensor, and the workspace overlaps no operand.
            unsafe { staged_box.copy_from(backend, tensor_box) }
        });
        staged
    }

    /// Copies `staged` to the selection of `tensor`.
    ///
    /// # Safety
    /// - `staged` is a live result of [`Self::allocate`].
    /// - The selected samples and channels are within `tensor`.
    /// - The selected elements are writable by this thread alone.
    pub unsafe fn scatter(&self, backend: Backend, staged: &RawImages, tensor: &RawImages) {
        self.for_each_box(tensor, staged, PaddingMode::Zeros, |tensor_box, staged_box| {
            // SAFETY: each box is within its tensor, and the workspace overlaps no operand.
            unsafe { tensor_box.copy_from(backend, staged_box) }
        });
    }

    /// Calls `visit` with the corresponding boxes of `tensor` and `staged` for each triple of spans.
    #[inline(always)]
    pub fn for_each_box<T>(
        &self,
        tensor: &RawImages<T>,
        staged: &RawImages,
        mode: PaddingMode,
        mut visit: impl FnMut(RawImages<T>, RawImages),
    ) {
        self.for_each_box_origin(tensor.shape, mode, |origin, staged_origin, shape| {
            let staged_shape = Dims { channels: staged.shape.channels, ..shape };
            visit(tensor.block(origin, shape), staged.block(staged_origin, staged_shape))
        })
    }

    /// Calls `visit` with each box's origin in a tensor of `tensor_shape`, its origin in the staged
    /// block, and its shape.
    #[inline(always)]
    pub fn for_each_box_origin(
        &self,
        tensor_shape: Dims<usize>,
        mode: PaddingMode,
        mut visit: impl FnMut(Dims<usize>, Dims<usize>, Dims<usize>),
    ) {
        debug_assert!(self.samples.end <= tensor_shape.batch);
        debug_assert!(self.channels.end <= tensor_shape.channels);
        let spans = |axis: usize| self.positions[axis].spans(mode, tensor_shape.spatial()[axis]);
        let (batch, channels) = (&self.samples, &self.channels);
        let origin = Dims { batch: batch.start, channels: channels.start, ..Dims::default() };
        let shape = Dims { batch: batch.len(), channels: channels.len(), ..Dims::default() };
        for slices in spans(0) {
            for rows in spans(1) {
                for columns in spans(2) {
                    let spans: [Span; 3] = [slices, rows, columns];
                    visit(
                        origin.with_spatial(spans.map(|span| span.tensor_start)),
                        Dims::default().with_spatial(spans.map(|span| span.staged_start)),
                        shape.with_spatial(spans.map(|span| span.len)),
                    );
                }
            }
        }
    }
}
