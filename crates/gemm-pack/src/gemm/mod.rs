//! General matrix multiplication: validate (`api`), select a strategy (`driver`), plan and run.

mod api;
mod blocked;
mod driver;
mod plan;
mod problem;
mod quantized;
mod small;
mod sources;

pub use api::{Gemm, Operand, sgemm};
pub use driver::run_gemm_batch;
pub use problem::{GemmProblem, Lhs, Rhs};
pub use quantized::QuantizedGemm;
