//! The graph for one set of shapes: a list of kernels on flat tensors.
//!
//! [`Program::compile`] fuses the steps, turns copies into views, and assigns each tensor its
//! memory. The resulting [`Executable`] only calls kernels.

mod arena;
mod chain;
mod executable;
mod kernel;
mod operands;
mod passes;
mod steps;
mod tasks;

pub(crate) use chain::{Chain, ChainStep};
pub(crate) use executable::{Executable, Memory, evaluate_kernel};
pub(crate) use kernel::{Function, FusedLayer, Kernel, LayerKernel, ResidualPosition};
pub(crate) use operands::Operands;
pub(crate) use steps::{Access, Program, Rows, Step, Storage, TensorId};
pub(crate) use tasks::try_for_each_chunk;
