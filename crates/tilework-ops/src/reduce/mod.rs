//! Reductions over any set of axes.

mod indices;
mod kernel;
mod plan;
mod reducers;
mod selection;
mod values;

pub use indices::{ArgReduce, ArgReduceBuilder, Extremum};
pub use kernel::Reduction;
pub(crate) use reducers::{Sum, merge_four_vectors};
pub use values::{Reduce, ReduceBuilder};
