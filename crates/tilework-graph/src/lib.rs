#![doc = include_str!("../README.md")]

mod builder;
mod graph;
mod layers;
mod lowering;
mod program;
mod rewrites;
mod runtime;
mod tensor;

pub use builder::GraphBuilder;
pub use gemm_pack::Isa;
pub use graph::{
    AspectRatio, Cell, Convolution, Dimension, InputInfo, Op, OutputInfo, Pooling, Recurrence,
    Resizing, Transposition, Value, Window, WindowPadding,
};
pub use lstm_mpi::{Direction, Nonlinearity};
pub use runtime::{Model, Profile, StepProfile};
pub use tensor::{DataType, Element, Tensor, TensorView};
pub use tilework_core::{Error, Result};
pub use tilework_ops::{
    Activation, Binary, BlockOrder, Coordinates, Extremum, Interpolation, NearestRounding,
    PaddingMode, Reduction, Unary,
};
