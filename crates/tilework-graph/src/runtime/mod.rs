//! Plans a graph for each set of input shapes, caches the plans, and runs them.

mod batching;
mod cache;
mod call;
mod model;
mod planner;
mod profile;

pub use model::Model;
pub use profile::{Profile, StepProfile};
