//! Element-wise operators: chains of steps (`chain`), run block by block (`driver`, `kernel`).

mod chain;
mod driver;
mod function;
mod kernel;
mod math;
mod reader;
mod scale_shift;

pub use chain::{Elementwise, ElementwiseBuilder};
pub use function::{Binary, Operand, Unary};
pub use scale_shift::{ScaleShift, ScaleShiftBuilder};
