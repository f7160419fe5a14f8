#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod file;
mod graph;
mod limits;
mod loader;
mod operators;
mod order;
mod translation;

pub use loader::{Loader, decode_tensor, load, load_bytes};
pub use tilework_graph::{
    DataType, Dimension, Element, Error, InputInfo, Model, OutputInfo, Profile, Result,
    StepProfile, Tensor, TensorView,
};
