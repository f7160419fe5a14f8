#![doc = include_str!("../README.md")]

#[cfg(feature = "attention")]
mod attention;
mod axes;
mod copy;
mod elementwise;
mod gather;
mod layout;
mod norm;
mod operator;
mod quantized;
mod reduce;
mod resize;
mod shape;
mod softmax;
mod tasks;
mod tensor;
mod writer;

#[cfg(feature = "attention")]
pub use attention::{Attention, AttentionBuilder, AttentionInputs, HeadOrder};
pub use elementwise::{
    Binary, Elementwise, ElementwiseBuilder, Operand, ScaleShift, ScaleShiftBuilder, Unary,
};
pub use im2col::{Layout, PaddingMode};
pub use layout::{
    BlockOrder, DepthToSpace, DepthToSpaceBuilder, Pad, PadBuilder, SpaceToDepth,
    SpaceToDepthBuilder, Transpose, TransposeBuilder,
};
pub use norm::{GroupNorm, InstanceNorm, LayerNorm, NormBuilder, RmsNorm};
pub use quantized::{LookupTable, Quantizer};
pub use reduce::{ArgReduce, ArgReduceBuilder, Extremum, Reduce, ReduceBuilder, Reduction};
pub use resize::{Coordinates, Interpolation, NearestRounding, Resize, ResizeBuilder};
pub use shape::{MAX_RANK, TensorShape};
pub use softmax::{Softmax, SoftmaxBuilder};
pub use tensor::{Tensor, TensorBuf, TensorMut};
pub use tilework_core::{
    Activation, BatchNorm, Error, Quantization, QuantizedElement, QuantizedFormat, Result,
};
pub use tilework_simd::Isa;
