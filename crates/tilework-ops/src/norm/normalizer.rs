//! What the four layers have in common, and the choice of a driver.

use super::call::NormCall;
use super::contiguous::{ContiguousGroups, ParameterAxis};
use super::interleaved::InterleavedGroups;
use super::statistics::Estimator;
use crate::shape::TensorShape;
use crate::tasks::select_thread_count;
use crate::tensor::RawTensor;
use crate::writer::should_stream;
use im2col::Layout;
use tilework_core::memory::Buffer;
use tilework_core::{Error, Result, check};
use tilework_simd::Backend;

/// The cost of both passes over one vector.
const CYCLES_PER_VECTOR: f64 = 3.5;
/// The cost of a group's horizontal sums and square root.
const CYCLES_PER_GROUP: f64 = 40.0;

/// Which elements share their statistics. No dimension is 0.
#[derive(Clone, Copy, Debug)]
pub(super) enum Grouping {
    /// Those of the last axes, which have this shape.
    LastAxes(TensorShape),
    /// Those of consecutive channels in one sample. `group_count` divides `channel_count`.
    Channels { group_count: usize, channel_count: usize },
}

impl Grouping {
    pub fn by_last_axes(normalized_shape: &[usize]) -> Result<Self> {
        match TensorShape::from_argument("normalized_shape", normalized_shape)? {
            shape if shape.element_count() > 0 => Ok(Self::LastAxes(shape)),
            shape => Err(Error::invalid("normalized_shape", "dimensions of at least 1", shape)),
        }
    }

    pub fn by_channels(group_count: usize, channel_count: usize) -> Result<Self> {
        check::positive("channels", channel_count)?;
        if !channel_count.is_multiple_of(group_count) {
            let expected = format_args!("a divisor of channels = {channel_count}");
            return Err(Error::invalid("groups", expected, group_count));
        }
        Ok(Self::Channels { group_count, channel_count })
    }

    /// The length of the scale and of the bias.
    pub fn parameter_count(&self) -> usize {
        match *self {
            Self::LastAxes(shape) => shape.element_count(),
            Self::Channels { channel_count, .. } => channel_count,
        }
    }
}

/// A validated normalisation layer.
#[derive(Clone, Debug)]
pub(super) struct Normalizer {
    pub backend: Backend,
    pub grouping: Grouping,
    pub layout: Layout,
    pub scale: Buffer,
    pub bias: Buffer,
    pub epsilon: f32,
    pub is_centered: bool,
}

impl Normalizer {
    pub fn check_shape(&self, input: &TensorShape) -> Result<()> {
        match self.grouping {
            Grouping::LastAxes(shape) if input.ends_with(&shape) => Ok(()),
            Grouping::LastAxes(shape) => {
                Err(Error::shape("input", format_args!("a shape that ends with {shape}"), input))
            }
            Grouping::Channels { channel_count, .. } => {
                input.find_channel_axis(self.layout, channel_count).map(|_| ())
            }
        }
    }

    /// Writes every element of the output, or none if it fails.
    ///
    /// # Safety
    /// - Both tensors have one non-empty shape, which passed [`check_shape`](Self::check_shape).
    /// - `input` is readable, `output` is writable, and they are identical or disjoint.
    pub unsafe fn run(&self, input: RawTensor<'_>, output: RawTensor<'_>) -> Result<()> {
        let Self { backend, epsilon, is_centered, .. } = *self;
        let (len, scale, bias) = (input.shape.element_count(), &*self.scale, &*self.bias);
        let (group_len, pixel_count) = match self.grouping {
            Grouping::LastAxes(shape) => (shape.element_count(), 1),
            Grouping::Channels { group_count, channel_count } => {
                let sample_len = input.shape.stride(0);
                (sample_len / group_count, sample_len / channel_count)
            }
        };
        let group_count = len / group_len;
        let cycles = CYCLES_PER_VECTOR * len as f64 / backend.lanes() as f64
            + CYCLES_PER_GROUP * group_count as f64;
        let thread_count = select_thread_count(cycles, 2 * len);
        let estimator = Estimator { inverse_count: 1.0 / group_len as f64, epsilon, is_centered };
        let (is_streaming, source, target) =
            (should_stream(input, output), input.start, output.start);
        let call = NormCall { backend, estimator, scale, bias, source, target, is_streaming };
        if self.layout == Layout::Nhwc && pixel_count > 1 && scale.len() > 1 {
            let (sample_count, channels_per_group) = (input.shape[0], group_len / pixel_count);
            let groups = InterleavedGroups { call, pixel_count, channels_per_group };
            // SAFETY: both tensors are `sample_count` samples of `pixel_count` pixels.
            return unsafe { groups.run(sample_count, thread_count) };
        }
        let parameter_axis = match pixel_count {
            1 => ParameterAxis::Elements,
            plane_len => ParameterAxis::Planes { plane_len },
        };
        let groups = ContiguousGroups { call, group_len, parameter_axis };
        // SAFETY: both tensors are `group_count` groups of `group_len`.
        unsafe { groups.run(group_count, thread_count) };
        Ok(())
    }
}
