//! The interface between a layer and its algorithms.

use super::frame::FrameKernel;
use crate::algorithm::Algorithm;
use crate::driver::Operands;
use crate::filter::{ConvDescriptor, WeightSource};
use im2col::Axis;
use std::fmt::Debug;
use tilework_core::{CpuProfile, Result};

/// A layer applied to inputs of one size.
#[derive(Clone, Copy)]
pub(crate) struct ConvProblem<'a> {
    pub descriptor: &'a ConvDescriptor,
    pub profile: &'a CpuProfile,
    /// The `[depth, height, width]` axes.
    pub axes: [Axis; 3],
    /// See [`Operands::is_nchw`].
    pub is_nchw: bool,
    /// Whether the input is part of a stream, whose sums must have the order of a [`FrameKernel`].
    pub is_stream: bool,
}

impl ConvProblem<'_> {
    /// The forward axes that represent all phases in the cost model: those with the most taps.
    #[inline]
    pub fn representative_axes(&self) -> [Axis; 3] {
        /// The number of phases to examine, which bounds the planning time for large strides.
        const MAX_PHASE_COUNT: usize = 8;
        if !self.descriptor.is_transposed() {
            return self.axes;
        }
        self.axes.map(|axis| {
            let phases = axis.phases().take(MAX_PHASE_COUNT).map(|phase| phase.axis);
            phases.max_by_key(Axis::kernel).unwrap_or(axis)
        })
    }
}

/// A layer's weights, packed for one family of algorithms, such as Winograd with any tile.
pub(super) trait FamilyWeights: Debug + Send + Sync {
    /// Whether the family is faster than all others with vectors along the channels, so that where it
    /// is applicable they are not packed.
    fn is_dominant() -> bool
    where
        Self: Sized,
    {
        false
    }

    /// Whether the family can read [shared filters](WeightSource::pack_shared_filters) that are stored
    /// in half precision.
    fn reads_half_precision() -> bool
    where
        Self: Sized,
    {
        false
    }

    /// Whether the family can multiply words of integers.
    fn reads_integers() -> bool
    where
        Self: Sized,
    {
        false
    }

    /// Whether `algorithm` can compute the layer.
    fn is_applicable(descriptor: &ConvDescriptor, algorithm: Algorithm) -> bool
    where
        Self: Sized;

    /// Packs the weights of a layer to which the family is applicable.
    fn pack_weights(source: &WeightSource<'_>) -> Result<Self>
    where
        Self: Sized;

    /// The size of the packed weights, apart from [`WeightSource::pack_shared_filters`].
    fn packed_bytes(&self) -> usize {
        0
    }

    /// The family's kernel for single outputs of a stream, if it has one.
    fn as_frame_kernel(&self) -> Option<&dyn FrameKernel> {
        None
    }
}

/// The execution of a family of algorithms. [`FamilyWeights`] that are a
/// [`BlockKernel`](super::blocked::BlockKernel) implement it automatically.
///
/// Each method's `algorithm` is a member of the family that [is applicable](FamilyWeights::is_applicable).
pub(super) trait ConvAlgorithm: FamilyWeights {
    /// The cycles for the hinted batch on one core, or `None` if `algorithm` cannot run `problem`. To keep
    /// results reproducible, it must not depend on the profile's cache sizes or core count.
    fn estimate_cost(&self, problem: &ConvProblem<'_>, algorithm: Algorithm) -> Option<f64>;

    /// Packs anything that `algorithm` would otherwise pack in its first call.
    fn prepare(&self, _problem: &ConvProblem<'_>, _algorithm: Algorithm) -> Result<()> {
        Ok(())
    }

    /// Computes the output. It fails only before any output is written.
    ///
    /// # Safety
    /// - The weights were packed for `problem.descriptor`, and `estimate_cost` accepts `problem`.
    /// - The shapes of `operands` match the descriptor's channel counts and the problem's axes.
    /// - `problem.is_nchw` implies `operands.is_nchw()`.
    unsafe fn run(
        &self,
        problem: &ConvProblem<'_>,
        algorithm: Algorithm,
        operands: Operands<'_>,
    ) -> Result<()>;
}
