#![doc = include_str!("../README.md")]

mod activation;
pub mod batch_norm;
mod caches;
pub mod check;
pub mod epilogue;
mod error;
pub mod memory;
pub mod parallel;
mod profile;
pub mod quantized;
mod raw;
mod residual;
pub mod rows;
pub mod softmax;
#[cfg(feature = "half")]
pub mod weights;

pub use activation::Activation;
pub use batch_norm::BatchNorm;
pub use error::{Error, Result};
pub use profile::CpuProfile;
pub use quantized::{
    AsF32, AsI32, Format, Quantization, QuantizedElement, QuantizedFormat, QuantizedWeights,
};
pub use raw::{RawMat, gcd};
pub use residual::{Residual, ResolvedResidual};
#[cfg(feature = "half")]
pub use {
    half::{bf16, f16},
    weights::{Precision, Weights},
};
