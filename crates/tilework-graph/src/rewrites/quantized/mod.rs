//! Keeps quantised graphs in 8 bits.
//!
//! In a QDQ graph every operator is real, between `DequantizeLinear` and `QuantizeLinear` nodes. Each
//! rewrite here replaces such a pattern. A node that none matches runs in f32, as written.

mod formats;
mod operators;
mod products;
mod tables;

pub(super) use operators::recognize_requantized;
pub(super) use products::{
    absorb_quantization, absorb_scales, convert_large_bias, recognize_product,
};
pub(super) use tables::recognize_table;
