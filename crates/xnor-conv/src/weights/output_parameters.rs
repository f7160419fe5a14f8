//! The per-channel parameters that convert dot products to f32 values or to bits.

use super::filters::PackedFilters;
use gemm_pack::bits::{BitOutput, NR, Threshold};
use tilework_core::epilogue::FusedEpilogue;
use tilework_core::memory::Buffer;
use tilework_core::{RawMat, Result};

/// `value = dot · scale + bias`.
#[derive(Debug)]
pub(crate) struct ChannelScaling {
    pub scale: Buffer,
    pub bias: Buffer,
}

impl ChannelScaling {
    pub fn zeroed(len: usize) -> Result<Self> {
        Ok(Self { scale: Buffer::zeroed("scale", len)?, bias: Buffer::zeroed("bias", len)? })
    }
}

#[derive(Debug)]
pub(crate) struct OutputParameters {
    /// Indexed by output channel.
    pub by_channel: ChannelScaling,
    /// Indexed by panel column, as are the remaining fields.
    by_column: ChannelScaling,
    zero_bias: Buffer,
    limits: Buffer<i32>,
    /// One bit for each column.
    inversions: Buffer<u32>,
}

impl OutputParameters {
    pub fn new(filters: &PackedFilters, by_channel: ChannelScaling) -> Result<Self> {
        let panel_count = filters.groups.total_panels();
        let mut by_column = ChannelScaling::zeroed(panel_count * NR)?;
        let mut limits = Buffer::zeroed("scale", panel_count * NR)?;
        let mut inversions = Buffer::zeroed("scale", panel_count)?;
        for column in 0..panel_count * NR {
            let mut threshold = Threshold::ALWAYS_CLEAR;
            if let Some(channel) = filters.groups.channel_of_column(column) {
                let (scale, bias) = (by_channel.scale[channel], by_channel.bias[channel]);
                (by_column.scale[column], by_column.bias[column]) = (scale, bias);
                threshold = Threshold::new(filters.panels.backend().float_backend(), scale, bias);
            }
            limits[column] = threshold.limit;
            inversions[column / NR] |= u32::from(threshold.is_inverted) << (column % NR);
        }
        let zero_bias = Buffer::zeroed("bias", panel_count * NR)?;
        Ok(Self { by_channel, by_column, zero_bias, limits, inversions })
    }

    /// The f32 output for the panels from `first_panel` on. If `has_beta`, it omits the bias, which
    /// must be added after β is applied.
    pub fn bind_floats(
        &self,
        first_panel: usize,
        has_beta: bool,
        fused: FusedEpilogue,
    ) -> BitOutput<'_> {
        let bias = if has_beta { &self.zero_bias } else { &self.by_column.bias };
        let first_column = first_panel * NR;
        BitOutput::Floats {
            scale: &self.by_column.scale[first_column..],
            bias: &bias[first_column..],
            fused,
        }
    }

    /// The bit output for the panels from `first_panel` on.
    pub fn bind_signs(&self, first_panel: usize, words: RawMat<u32>) -> BitOutput<'_> {
        let (limits, inversions) =
            (&self.limits[first_panel * NR..], &self.inversions[first_panel..]);
        BitOutput::Signs { limits, inversions, words }
    }
}
