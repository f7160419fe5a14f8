//! The sizes that all bit kernels share.

/// The number of values in a word.
pub const WORD_BITS: usize = u32::BITS as usize;
/// The column count of a panel. One row's results from one panel fill a word.
pub const NR: usize = WORD_BITS;
/// The longest reduction, in bits. A dot product minus any threshold then fits in an `i32`.
pub const MAX_DEPTH_BITS: usize = 1 << 29;
