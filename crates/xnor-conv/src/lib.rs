#![doc = include_str!("../README.md")]

mod bit_images;
mod builder;
mod conv;
mod driver;
mod input;
mod linear;
mod pixel_matrix;
mod pixel_source;
mod pool;
mod sign;
mod weights;
mod words;

pub use bit_images::{BitDestination, BitImages, BitImagesBuf};
pub use builder::BinaryBuilder;
pub use conv::BinaryConv2d;
pub use gemm_pack::MatRef;
pub use im2col::{
    Destination, Images, ImagesBuf, ImagesMut, Layout, Padding, PerAxis, Shape, WeightOrder,
};
pub use input::{Input, Rows};
pub use linear::BinaryLinear;
pub use pool::{BitMaxPool2d, BitMaxPool2dBuilder};
pub use sign::Sign;
pub use tilework_core::{Activation, BatchNorm, Error, Residual, Result};
pub use tilework_simd::Isa;
pub use weights::PaddingValue;
