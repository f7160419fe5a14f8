//! The axis orders in which frameworks store convolution weights.

use tilework_core::{Error, Result};

/// The axis order of a weight tensor, outermost first.
///
/// O is the output channels, I the input channels of one group, and H and W the kernel's rows and
/// columns. A 1-D layer's tensor has no H, and a 3-D layer's has a depth axis before H.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum WeightOrder {
    /// PyTorch and ONNX: `[out, in / groups, h, w]`. Transposed: `[in, out / groups, h, w]`.
    #[default]
    Oihw,
    /// Keras and TensorFlow: `[h, w, in / groups, out]`. Transposed: `[h, w, out / groups, in]`.
    Hwio,
    /// TFLite: `[out, h, w, in / groups]`, for transposed layers too.
    Ohwi,
    /// Keras's and TensorFlow's depthwise layers: `[h, w, in, multiplier]`. The layer has one
    /// group for each input channel, so `groups` need not be set.
    Hwcm,
    /// TFLite's depthwise layers: `[1, h, w, out]`, which is `[in / groups, h, w, out]`. `groups`
    /// defaults to `out`; with a depth multiplier, set it to the number of input channels.
    Ihwo,
}

/// A weight tensor's dimensions, and its strides in elements, independent of its axis order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeightLayout {
    /// The number of groups.
    pub group_count: usize,
    /// The input channels of one group.
    pub group_inputs: usize,
    /// The output channels of one group.
    pub group_outputs: usize,
    /// The kernel size as `[depth, height, width]`. Axes that the tensor lacks have size 1.
    pub kernel: [usize; 3],
    /// The stride between groups.
    pub group_stride: usize,
    /// The stride between the input channels of a group.
    pub input_stride: usize,
    /// The stride between the output channels of a group.
    pub output_stride: usize,
    /// The strides between taps, as `[depth, height, width]`.
    pub tap_strides: [usize; 3],
}

impl WeightLayout {
    /// Interprets `shape`, which has two channel axes and one to three spatial axes in `order`.
    /// `groups` is `None` if the user has not set it. Strides saturate if the tensor is too large
    /// to exist, so the caller must check its length.
    pub fn new(
        order: WeightOrder,
        shape: &[usize],
        groups: Option<usize>,
        is_transposed: bool,
    ) -> Result<Self> {
        let rank = shape.len();
        if !(3..=5).contains(&rank) {
            return Err(Error::invalid("weights", "3 to 5 axes", rank));
        }
        let stride_of = |axis: usize| {
            shape[axis + 1..].iter().fold(1usize, |stride, &len| stride.saturating_mul(len))
        };
        // The grouped axis holds the channels of all groups; the other holds those of one group.
        let (grouped_axis, other_axis, first_spatial_axis) = match order {
            WeightOrder::Oihw => (0, 1, 2),
            WeightOrder::Hwio => (rank - 1, rank - 2, 0),
            WeightOrder::Ohwi => (0, rank - 1, 1),
            WeightOrder::Hwcm => (rank - 2, rank - 1, 0),
            WeightOrder::Ihwo => (rank - 1, 0, 1),
        };
        let is_input_grouped = match order {
            WeightOrder::Oihw | WeightOrder::Hwio => is_transposed,
            WeightOrder::Hwcm => true,
            WeightOrder::Ohwi | WeightOrder::Ihwo => false,
        };
        let is_depthwise = matches!(order, WeightOrder::Hwcm | WeightOrder::Ihwo);
        let channel_count = shape[grouped_axis];
        let group_count = groups.unwrap_or(if is_depthwise { channel_count.max(1) } else { 1 });
        if group_count == 0 || !channel_count.is_multiple_of(group_count) {
            let side = if is_input_grouped { "input" } else { "output" };
            let expected = format!(
                "a divisor of the {channel_count} {side} channels of {order:?} weights {shape:?}"
            );
            return Err(Error::invalid("groups", expected, group_count));
        }

        let (mut kernel, mut tap_strides) = ([1; 3], [0; 3]);
        for (axis, stored_axis) in (5 - rank..3).zip(first_spatial_axis..) {
            (kernel[axis], tap_strides[axis]) = (shape[stored_axis], stride_of(stored_axis));
        }
        let grouped = (channel_count / group_count, stride_of(grouped_axis));
        let other = (shape[other_axis], stride_of(other_axis));
        let ((group_inputs, input_stride), (group_outputs, output_stride)) =
            if is_input_grouped { (grouped, other) } else { (other, grouped) };
        Ok(Self {
            group_count,
            group_inputs,
            group_outputs,
            kernel,
            group_stride: grouped.0.saturating_mul(grouped.1),
            input_stride,
            output_stride,
            tap_strides,
        })
    }
}
