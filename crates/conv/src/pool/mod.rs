//! The pooling layers.

mod argmax;
mod builder;
mod global;
mod indices;
mod kernel;
mod large_window;
mod layer;
mod operator;
mod quantized;
mod reduction;

pub use builder::PoolBuilder;
pub use global::{GlobalAvgPool, GlobalMaxPool, GlobalPool};
pub use layer::{AvgPool2d, AvgPool3d, MaxPool2d, MaxPool3d, Pool};
