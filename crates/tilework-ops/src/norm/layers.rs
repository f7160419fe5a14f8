//! The public normalisation layers.

use super::builder::NormBuilder;
use super::normalizer::{Grouping, Normalizer};
use crate::operator::{Operator, define_forward_methods};
use crate::shape::TensorShape;
use crate::tensor::RawTensor;
use im2col::Layout;
use tilework_core::Result;

macro_rules! define_layers {
    ($($(#[$doc:meta])* $layer:ident, is_centered: $is_centered:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $layer(Normalizer);

        impl NormBuilder<'_, $layer> {
            /// Validates the settings, and copies the parameters.
            pub fn build(self) -> Result<$layer> {
                self.build_normalizer($is_centered).map($layer)
            }
        }

        impl Operator for $layer {
            type Element = f32;

            fn infer_shape(&self, input: &TensorShape) -> Result<TensorShape> {
                self.0.check_shape(input).map(|()| *input)
            }

            unsafe fn run(&self, input: RawTensor<'_>, output: RawTensor<'_>) -> Result<()> {
                // SAFETY: both tensors have the non-empty shape that `check_shape` accepted.
                unsafe { self.0.run(input, output) }
            }
        }

        define_forward_methods!($layer, in_place);
    )*};
}

define_layers! {
    /// `(x − mean) / √(variance + epsilon) · scale + bias`, with statistics over the last axes.
    LayerNorm, is_centered: true;
    /// `x / √(mean(x²) + epsilon) · scale + bias`, with the mean over the last axes.
    RmsNorm, is_centered: false;
    /// As [`LayerNorm`], over each group of channels of each sample, with a scale and a bias for each
    /// channel.
    GroupNorm, is_centered: true;
    /// A [`GroupNorm`] with a group for each channel.
    InstanceNorm, is_centered: true;
}

impl LayerNorm {
    /// Starts a layer for inputs whose shape ends with `normalized_shape`, which is also the shape of
    /// the scale and the bias.
    pub fn builder<'a>(normalized_shape: &[usize]) -> NormBuilder<'a, Self> {
        NormBuilder::new(Grouping::by_last_axes(normalized_shape))
    }
}

impl RmsNorm {
    /// As [`LayerNorm::builder`].
    pub fn builder<'a>(normalized_shape: &[usize]) -> NormBuilder<'a, Self> {
        NormBuilder::new(Grouping::by_last_axes(normalized_shape))
    }
}

impl GroupNorm {
    /// Starts a layer for inputs with a batch axis, `channels` channels and any spatial axes.
    pub fn builder<'a>(groups: usize, channels: usize) -> NormBuilder<'a, Self> {
        NormBuilder::new(Grouping::by_channels(groups, channels))
    }
}

impl InstanceNorm {
    /// Starts a layer for inputs with a batch axis, `channels` channels and any spatial axes.
    pub fn builder<'a>(channels: usize) -> NormBuilder<'a, Self> {
        NormBuilder::new(Grouping::by_channels(channels, channels))
    }
}

macro_rules! define_layout_setters {
    ($($layer:ident),*) => {$(
        impl NormBuilder<'_, $layer> {
            /// Sets the channel axis: axis 1 for [`Layout::Nchw`], which is the default, and the last
            /// one for [`Layout::Nhwc`].
            pub fn layout(mut self, layout: Layout) -> Self {
                self.layout = layout;
                self
            }
        }
    )*};
}
define_layout_setters!(GroupNorm, InstanceNorm);
