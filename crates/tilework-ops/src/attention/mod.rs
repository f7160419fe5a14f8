//! Scaled dot-product attention, in blocks of keys with a running softmax.

mod driver;
mod inputs;
mod layer;
mod scores;

pub use inputs::{AttentionInputs, HeadOrder};
pub use layer::{Attention, AttentionBuilder};
