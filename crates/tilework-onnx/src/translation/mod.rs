//! What an operator's translation reads and writes.

mod attributes;
mod emitter;
mod node;
mod ranks;

pub(crate) use emitter::Emitter;
pub(crate) use node::Node;
