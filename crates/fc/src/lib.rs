#![doc = include_str!("../README.md")]

mod linear;
mod quantized;
mod rows;
mod softmax;

pub use gemm_pack::{MatMut, MatRef};
pub use linear::{Linear, LinearBuilder};
pub use quantized::{QuantizedLinear, QuantizedLinearBuilder};
pub use rows::{Rows, RowsMut};
pub use softmax::{softmax, softmax_with_isa};
pub use tilework_core::{
    Activation, AsF32, AsI32, BatchNorm, Error, Format, Precision, Quantization, QuantizedElement,
    QuantizedFormat, QuantizedWeights, Residual, Result, Weights, bf16, f16,
};
pub use tilework_simd::Isa;
