//! The bounds on an untrusted file. The crate's README lists them.

/// The newest version of the default operator set.
pub(crate) const MAX_OPSET: i64 = 29;

/// Protobuf's own limit. Larger models keep their weights in external data.
pub(crate) const MAX_FILE_BYTES: u64 = 2 << 30;

/// The most memory of the decoded messages, without the text of names and the data of tensors.
pub(crate) const MAX_STRUCTURE_BYTES: usize = 512 << 20;

/// The most nodes and constants, after operators are expanded.
pub(crate) const MAX_NODE_COUNT: usize = 1 << 20;

/// The most levels of subgraphs. Each takes 3 of the 100 levels of messages that prost decodes.
pub(crate) const MAX_SUBGRAPH_DEPTH: usize = 30;

/// Longer node names are truncated, because each node of an expansion holds a copy.
pub(crate) const MAX_NODE_NAME_BYTES: usize = 256;

pub(crate) const DEFAULT_MEMORY_LIMIT_BYTES: u64 = 8 << 30;
