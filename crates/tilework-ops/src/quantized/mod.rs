//! Operators on 8-bit tensors. Every instruction set gives the same result.

mod lookup;
mod quantizer;

pub use lookup::LookupTable;
pub use quantizer::Quantizer;
pub(crate) use quantizer::{convert_matrix, describe_slice};
