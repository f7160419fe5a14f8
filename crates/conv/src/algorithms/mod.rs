//! The convolution algorithms. Each implements [`ConvAlgorithm`], and is listed in `registry`.

mod blocked;
mod depthwise;
mod direct;
mod frame;
mod gemm_cost;
mod interface;
mod pixelwise;
mod pointwise_nchw;
mod region_table;
mod registry;
mod subpixel;
mod winograd;

pub(crate) use frame::{FrameKernel, Lookahead};
pub(crate) use interface::ConvProblem;
pub(crate) use registry::{AlgorithmSet, Candidate, list_forcible};

#[cfg(test)]
mod load_balance_tests;
