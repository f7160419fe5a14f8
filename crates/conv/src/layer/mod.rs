//! The convolution layers.

mod conv_layer;
mod core;
mod quantized;

pub use conv_layer::{
    Conv, Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d,
};
pub(crate) use core::{ConvCore, StoredWeights};
pub(crate) use quantized::QuantizedCore;
pub use quantized::{
    QuantizedConv, QuantizedConv1d, QuantizedConv2d, QuantizedConvTranspose1d,
    QuantizedConvTranspose2d,
};
