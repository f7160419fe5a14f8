#![doc = include_str!("../README.md")]

#[cfg(feature = "ndarray")]
mod arrays;
mod matrix;

// The modules that Tilework's layers are built from. They are not a stable interface.
#[doc(hidden)]
pub mod bits;
#[doc(hidden)]
pub mod gemm;
#[doc(hidden)]
pub mod kernel;
#[doc(hidden)]
pub mod pack;

#[doc(inline)]
pub use gemm::{Gemm, Operand, QuantizedGemm, sgemm};
pub use matrix::{MatMut, MatRef};
#[doc(inline)]
pub use pack::{PackedA, PackedB, QuantizedB};
pub use tilework_core::{
    Activation, AsF32, AsI32, BatchNorm, Error, Format, Quantization, QuantizedElement,
    QuantizedFormat, QuantizedWeights, Residual, Result,
};
#[cfg(feature = "half")]
pub use tilework_core::{Precision, Weights, bf16, f16};
pub use tilework_simd::Isa;
