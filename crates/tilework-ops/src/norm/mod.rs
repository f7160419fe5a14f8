//! Normalisation by the input's own statistics, over groups that are contiguous (`contiguous`) or
//! interleaved by pixel (`interleaved`).

mod builder;
mod call;
mod contiguous;
mod interleaved;
mod layers;
mod normalizer;
mod output;
mod statistics;

pub use builder::NormBuilder;
pub use layers::{GroupNorm, InstanceNorm, LayerNorm, RmsNorm};
