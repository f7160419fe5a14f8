//! The packed weights of a depthwise or small-group filter.
//!
//! The channels are split into *strips*: as many whole groups as fit in a vector. A strip has one
//! vector of weights for each tap and each input channel of a group. No lane multiplies another
//! group's input, so NaN does not propagate between groups.

use crate::filter::{FilterShape, WeightsView};
use tilework_core::memory::Buffer;
use tilework_core::{Result, check};

/// The channel counts of a strip.
#[derive(Clone, Copy, Debug)]
pub(super) struct Strip {
    pub inputs: usize,
    pub outputs: usize,
}

#[derive(Debug)]
pub(super) struct DepthwiseFilter {
    pub shape: FilterShape,
    pub strip: Strip,
    /// Whether a group has the same power of two of inputs and outputs. In vector `j` of a tap, lane
    /// `l` then takes input `l` to output `l ^ j`. Otherwise it takes the group's input `j` to
    /// output `l`.
    pub is_square: bool,
    /// `[strip][tap][j][lane]`.
    pub weights: Buffer,
}

impl DepthwiseFilter {
    pub fn new(view: &WeightsView<'_>) -> Result<Self> {
        let shape @ FilterShape { group_count, inputs, outputs, .. } = view.shape;
        let (lanes, tap_count) = (shape.backend.lanes(), shape.tap_count());
        let strip_groups = (lanes / inputs.max(outputs)).max(1);
        let strip = Strip { inputs: strip_groups * inputs, outputs: strip_groups * outputs };
        let is_square = inputs == outputs && inputs.is_power_of_two();
        let len = check::size(
            "weights",
            &[group_count.div_ceil(strip_groups), tap_count, inputs, lanes],
        )?;
        let mut weights = Buffer::zeroed("weights", len)?;
        for channel in 0..group_count * outputs {
            let (group, member) = (channel / outputs, channel % outputs);
            let lane_start =
                channel / strip.outputs * tap_count * inputs * lanes + channel % strip.outputs;
            for tap in 0..tap_count {
                for j in 0..inputs {
                    let (output, input) =
                        if is_square { (member ^ j, member) } else { (member, j) };
                    weights[lane_start + (tap * inputs + j) * lanes] =
                        view.get(group, output, input, tap);
                }
            }
        }
        Ok(Self { shape, strip, is_square, weights })
    }
}
