//! The description of one call, and the conversions that the driver must add to it.

use super::cost::CostModel;
use super::operands::Operands;
use super::quantized::QuantizedOperands;
use im2col::{Axis, Layout, PaddingMode};
use std::ops::Range;
use tilework_core::CpuProfile;
use tilework_core::epilogue::Epilogue;
use tilework_simd::Backend;

/// A layer applied to inputs of one size.
pub(crate) struct Operation<'a> {
    pub backend: Backend,
    pub profile: &'a CpuProfile,
    /// The `[depth, height, width]` axes.
    pub axes: [Axis; 3],
    /// An upper bound on the number of inputs of one output.
    pub reduction_len: usize,
    /// `None` if each output channel reads the input channel of the same index and no other.
    pub groups: Option<ChannelGroups>,
    /// If set, the input is staged together with its padding. Otherwise the operator skips padding.
    pub padding_fill: Option<PaddingMode>,
    /// Whether to stage an NHWC input too, because its pixel stride causes L1 set conflicts.
    pub has_set_conflicts: bool,
    /// Whether the operator can read a u8 input without its encoding. The axes are then two forward ones.
    pub reads_bytes: bool,
    pub epilogue: Epilogue<'a>,
    /// Whether the operator accumulates into the output in several passes, so that it cannot clamp.
    pub defers_clamp: bool,
}

/// The channel counts of one group of a convolution.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ChannelGroups {
    pub inputs: usize,
    pub outputs: usize,
}

impl<'a> Operation<'a> {
    /// An operation on independent channels that skips padding and has no epilogue.
    #[inline]
    pub fn new(backend: Backend, profile: &'a CpuProfile, axes: [Axis; 3]) -> Self {
        Self {
            backend,
            profile,
            axes,
            reduction_len: axes
                .iter()
                .fold(1, |len: usize, axis| len.saturating_mul(axis.kernel())),
            groups: None,
            padding_fill: None,
            has_set_conflicts: false,
            reads_bytes: false,
            epilogue: Epilogue::default(),
            defers_clamp: false,
        }
    }

    /// The input channels that the output `channels` read.
    #[inline]
    pub(super) fn input_channels(&self, channels: Range<usize>) -> Range<usize> {
        match self.groups {
            None => channels,
            Some(ChannelGroups { inputs, outputs }) => {
                channels.start / outputs * inputs..channels.end.div_ceil(outputs) * inputs
            }
        }
    }

    /// The input positions along `axis` that staging copies, or fills if they are padding.
    #[inline]
    pub(super) fn stageable_positions(&self, axis: &Axis) -> Range<isize> {
        let [before, after] = self.padding_fill.map_or([0; 2], |_| axis.pad());
        -before..axis.input() as isize + after
    }
}

/// The passes that the driver adds around the operator.
#[derive(Clone, Copy, Debug)]
pub(super) struct Conversions {
    /// Whether each block's input is copied to the workspace.
    pub stages_input: bool,
    /// Whether each block's output is computed in the workspace, with a copy of its residual.
    pub stages_output: bool,
    pub has_deferred_epilogue: bool,
    /// Whether the phases of transposed axes are staged separately. The inputs of a dilated phase
    /// are evenly spaced strips, which those of all phases together are not.
    pub separates_phases: bool,
    /// Whether staging converts the elements, so that no block size can replace it.
    pub is_quantized: bool,
}

impl Conversions {
    #[inline]
    pub fn new(operation: &Operation<'_>, operands: &Operands<'_>) -> Self {
        let (axes, residual) = (&operation.axes, operands.residual());
        let is_quantized = operands.quantized().is_some();
        let is_unreadable = match operands.quantized() {
            Some(QuantizedOperands { input, encoder, .. }) => {
                !operation.reads_bytes
                    || input.layout == Layout::Nchw
                    || encoder.quantization.sign_bit != 0
            }
            None => operands.input().layout == Layout::Nchw || operation.has_set_conflicts,
        };
        let stages_input = is_unreadable
            || (operation.padding_fill.is_some() && axes.iter().any(|axis| axis.pad() != [0; 2]));
        let separates_phases =
            stages_input && axes.iter().any(|axis| axis.is_transposed() && axis.dilation() > 1);
        let stages_output = is_quantized
            || separates_phases
            || operands.output().layout == Layout::Nchw
            || residual.is_some_and(|r| r.tensor.layout == Layout::Nchw || r.is_overwritten());
        let has_deferred_epilogue =
            operation.defers_clamp || operation.epilogue.has_deferred_stage(residual);
        Self { stages_input, stages_output, has_deferred_epilogue, separates_phases, is_quantized }
    }

    /// Whether a block makes more than one pass over its data, and should therefore fit in L2.
    #[inline]
    pub fn has_extra_pass(&self) -> bool {
        self.stages_input || self.stages_output || self.has_deferred_epilogue
    }

    /// Adds the cost of these passes to `cost`.
    #[inline]
    pub fn add_costs(
        &self,
        mut cost: CostModel,
        profile: &CpuProfile,
        inputs_per_pixel: f64,
        channel_count: usize,
    ) -> CostModel {
        let pass_cycles = profile.transpose_cycles_per_element;
        let output_pass_count = u8::from(self.stages_output) + u8::from(self.has_deferred_epilogue);
        cost.cycles_per_output += pass_cycles * f64::from(output_pass_count);
        if self.stages_input && cost.is_channelwise {
            cost.cycles_per_output += pass_cycles * inputs_per_pixel / channel_count as f64;
        } else if self.stages_input {
            cost.cycles_per_pixel += pass_cycles * inputs_per_pixel;
        }
        cost
    }
}
