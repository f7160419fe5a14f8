//! The blocking driver that convolution and pooling share.
//!
//! It partitions the output over threads and into cache-sized blocks, and passes each block to a
//! [`BlockOperator`] in one canonical form: channels last, zero padding, and an epilogue that fits in
//! registers. It converts everything else itself, block by block, while the block is in cache: it
//! stages NCHW tensors and non-zero padding in the workspace, and applies the deferred epilogue. It
//! stages quantised tensors too, as [words](tilework_core::quantized).

mod block;
mod blocking;
mod context;
mod cost;
mod execute;
mod footprint;
mod operands;
mod operation;
mod quantized;
mod staging;

pub(crate) use block::{Block, BlockLimits, BlockOperator, VolumeBlock, div_ceil_by_step};
pub(crate) use cost::CostModel;
pub(crate) use execute::run;
pub(crate) use footprint::MAX_TILED_STRIDE;
pub(crate) use operands::{Operands, check_residual_shape};
pub(crate) use operation::{ChannelGroups, Operation};
pub(crate) use quantized::{OutputStage, QuantizedOperands, TypedImages};
