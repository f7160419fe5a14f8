//! Building a convolution layer: its settings, their validation, and packing.

mod conv_builder;
#[cfg(feature = "half")]
mod half;
mod quantized;
pub mod replication;
mod settings;
mod weights;

pub use conv_builder::ConvBuilder;
pub use quantized::{QuantizedConvBuilder, QuantizedTensors};
