//! The part of a layer that does not depend on its type parameters.

use crate::algorithms::{AlgorithmSet, ConvProblem};
use crate::driver::Operands;
use crate::filter::ConvDescriptor;
use crate::window::infer_output_shape;
use im2col::{Axis, Dims, Layout, WeightOrder};
use std::sync::Arc;
use tilework_core::{Activation, CpuProfile, Error, Result};

/// The weight tensor as the caller described it, for error messages.
#[derive(Clone, Debug)]
pub(crate) struct StoredWeights {
    pub shape: Vec<usize>,
    pub order: WeightOrder,
}

/// A layer's settings and packed weights.
#[derive(Clone, Debug)]
pub(crate) struct ConvCore {
    pub descriptor: ConvDescriptor,
    /// Created for `descriptor`, or for one that differs only in its activation.
    pub algorithms: Arc<AlgorithmSet>,
    pub stored_weights: StoredWeights,
}

impl ConvCore {
    /// The axes and the output shape for an `input` of this shape. Only errors use its `layout`.
    #[inline]
    pub fn infer_geometry(
        &self,
        input: Dims<usize>,
        layout: Option<Layout>,
    ) -> Result<([Axis; 3], Dims<usize>)> {
        self.check_input_channels(input, layout)?;
        let axes = self.descriptor.infer_axes(input.spatial())?;
        Ok((axes, infer_output_shape(&axes, input.batch, self.descriptor.output_channels())?))
    }

    #[inline]
    pub fn check_input_channels(&self, input: Dims<usize>, layout: Option<Layout>) -> Result<()> {
        match input.channels == self.descriptor.input_channels() {
            true => Ok(()),
            false => Err(self.channel_mismatch_error(input, layout)),
        }
    }

    #[cold]
    fn channel_mismatch_error(&self, input: Dims<usize>, layout: Option<Layout>) -> Error {
        let Self { descriptor, stored_weights: StoredWeights { shape, order }, .. } = self;
        let expected = format!(
            "{} for weights of shape {shape:?} in {order:?} order with groups = {}",
            descriptor.input_channels(),
            descriptor.filter.group_count
        );
        let (first_axis, axis_names) = match descriptor.window.axis_count {
            1 if input.height == 1 => (2, "L"),
            3 => (0, "DHW"),
            _ => (1, "HW"),
        };
        let (batch, channels, size) =
            (&[input.batch][..], &[input.channels][..], &input.spatial()[first_axis..]);
        let (names, dimensions) = match layout {
            Some(Layout::Nchw) => (format!("NC{axis_names}"), [batch, channels, size].concat()),
            _ => (format!("N{axis_names}C"), [batch, size, channels].concat()),
        };
        let actual = format_args!("{} in an input of {names} shape {dimensions:?}", input.channels);
        Error::shape("input channels", expected, actual)
    }

    /// The problem for `axes`, on the current thread's profile.
    #[inline]
    pub fn describe_problem(&self, axes: [Axis; 3], is_nchw: bool) -> ConvProblem<'_> {
        // The NCHW kernel has the channels as rows, and the epilogue indexes PReLU slopes by column.
        let is_nchw = is_nchw && !matches!(self.descriptor.activation, Activation::Prelu { .. });
        ConvProblem {
            descriptor: &self.descriptor,
            profile: CpuProfile::current(),
            axes,
            is_nchw,
            is_stream: false,
        }
    }

    /// Computes the output. It fails only before any output is written.
    ///
    /// # Safety
    /// - `axes` have the kernel sizes, strides, dilations and direction of the layer.
    /// - The shapes of `operands` have the layer's channel counts, the lengths of `axes`, and the same
    ///   batch size.
    pub unsafe fn run(&self, axes: [Axis; 3], operands: Operands<'_>) -> Result<()> {
        if operands.output().shape.batch == 0 {
            return Ok(());
        }
        // SAFETY: the algorithms belong to the descriptor, and the operands match it and the axes.
        unsafe { self.algorithms.run(&self.describe_problem(axes, operands.is_nchw()), operands) }
    }
}
