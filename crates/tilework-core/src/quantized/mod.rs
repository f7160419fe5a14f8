//! 8-bit tensors in ONNX's scheme, and their path through the kernels.
//!
//! ```text
//! bytes ── Encoding ──▶ words ── the f32 layers' drivers ──▶ i32 sums ── QuantizedEpilogue ──▶ output
//! ```
//!
//! A *word* is 32 bits that hold one, two or four channels. Drivers type it as `f32` and only move it,
//! so the same blocking, padding regions and Winograd stages serve every [`Encoding`].

mod conversion;
mod encoding;
mod format;
mod weights;

pub use conversion::{Conversion, SumScaling, TypedMatrix};
pub use encoding::{Encoding, InputEncoder};
pub use format::{
    AsF32, AsI32, ByteQuantization, ElementFormat, Format, Quantization, QuantizedElement,
    QuantizedFormat,
};
pub use weights::{CenteredWeights, ChannelParameters, QuantizedWeights, WeightRange};
