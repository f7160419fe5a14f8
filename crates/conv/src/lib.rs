#![doc = include_str!("../README.md")]

mod algorithm;
mod algorithms;
mod builder;
mod driver;
mod filter;
pub mod kind;
mod layer;
mod padding;
mod pool;
mod stream;
mod window;

pub use algorithm::Algorithm;
#[doc(hidden)]
pub use builder::replication;
pub use builder::{ConvBuilder, QuantizedConvBuilder, QuantizedTensors};
pub use im2col::{
    BatchShape, Destination, Images, ImagesBuf, ImagesMut, Layout, Padding, PaddingMode, PerAxis,
    ResizeToFit, Shape, VolumeShape, Volumes, VolumesBuf, VolumesMut, WeightOrder,
};
pub use layer::{
    Conv, Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, QuantizedConv,
    QuantizedConv1d, QuantizedConv2d, QuantizedConvTranspose1d, QuantizedConvTranspose2d,
};
pub use padding::{Padding1d, Padding3d};
pub use pool::{
    AvgPool2d, AvgPool3d, GlobalAvgPool, GlobalMaxPool, GlobalPool, MaxPool2d, MaxPool3d, Pool,
    PoolBuilder,
};
pub use stream::ConvStream;
pub use tilework_core::{
    Activation, AsF32, AsI32, BatchNorm, Error, Format, Quantization, QuantizedElement,
    QuantizedFormat, QuantizedWeights, Residual, Result,
};
#[cfg(feature = "half")]
pub use tilework_core::{Precision, Weights, bf16, f16};
pub use tilework_simd::Isa;
