//! The dimensions of one filter.

use gemm_pack::kernel::RhsFormat;
use std::ops::Range;
use tilework_core::quantized::Encoding;
use tilework_simd::Backend;

/// The dimensions of a two-dimensional forward filter, and the backend that it runs on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FilterShape {
    pub backend: Backend,
    pub encoding: Encoding,
    pub group_count: usize,
    /// The input channels of one group, in words.
    pub inputs: usize,
    /// The output channels of one group.
    pub outputs: usize,
    /// `[height, width]`, as are the next two fields.
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub is_dilated: [bool; 2],
}

impl FilterShape {
    pub fn tap_count(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    /// The length of one output's reduction: the GEMM dimension K.
    pub fn reduction_len(&self) -> usize {
        self.tap_count() * self.inputs
    }

    /// Whether the taps of a kernel row are contiguous in a contiguous NHWC input.
    pub fn has_contiguous_rows(&self) -> bool {
        self.group_count == 1 && !self.is_dilated[1]
    }

    /// The number of a window's elements that are contiguous in a contiguous NHWC input.
    pub fn segment_len(&self) -> usize {
        if self.has_contiguous_rows() { self.inputs * self.kernel[1] } else { self.inputs }
    }

    /// Whether there are several groups, and a vector holds at least two.
    pub fn is_lanewise(&self) -> bool {
        self.group_count > 1 && 2 * self.inputs.max(self.outputs) <= self.backend.lanes()
    }

    /// Whether the words are integers.
    #[inline]
    pub fn is_integer(&self) -> bool {
        self.encoding != Encoding::Float
    }

    /// The faster 32-bit format of the weight matrices. Dot products suit few output channels, if the
    /// segments are long enough to fill their vectors.
    pub fn select_format(&self) -> RhsFormat {
        if let Some(format) = RhsFormat::select_integer(self.backend, self.encoding) {
            return format;
        }
        let segment_len = self.segment_len();
        // In multiply-add instructions for each segment, with a margin for the loop overhead.
        let dot_product_cost =
            segment_len.div_ceil(self.backend.lanes()) * self.outputs * 4 / 3 + 2;
        if dot_product_cost >= segment_len {
            return RhsFormat::Panels;
        }
        RhsFormat::select_packed(self.backend, self.reduction_len(), self.outputs)
    }

    /// The narrowest backend whose vectors hold all output channels. A wider, half-empty vector takes
    /// as long, and crosses cache lines.
    pub fn select_backend(&self) -> Backend {
        /// No x86 backend with narrower vectors has fused multiply-adds.
        const MIN_LANES: usize = 8;
        let Self { backend, group_count, inputs, outputs, .. } = *self;
        let lane_count = if group_count == 1 { outputs } else { group_count * inputs.max(outputs) };
        match self.select_format() {
            RhsFormat::Panels => backend.narrowed(lane_count.max(MIN_LANES)),
            _ => backend,
        }
    }

    /// Splits output `channels` by group, into each group's index and its own channel numbers.
    pub fn split_by_group(
        &self,
        channels: &Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let (Range { start, end }, outputs) = (channels.clone(), self.outputs);
        let groups =
            if self.group_count == 1 { 0..1 } else { start / outputs..end.div_ceil(outputs) };
        groups.map(move |group| {
            (group, start.saturating_sub(group * outputs)..outputs.min(end - group * outputs))
        })
    }
}
