//! Operands that are packed once and multiplied many times.

mod matrices;
mod operands;
mod panels;
mod quantized;

pub use matrices::PackedMatrices;
pub use operands::{PackedA, PackedB};
pub use panels::pack_panels;
pub use quantized::QuantizedB;
