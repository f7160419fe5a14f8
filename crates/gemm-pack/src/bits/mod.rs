//! GEMM on ±1 matrices that are stored as bits.
//!
//! A set bit is −1 and a clear one +1. Value `i` of a row is bit `i % 32` of word `i / 32`. The dot
//! product of two rows is their length minus twice their Hamming distance.
//!
//! [`BitKernel`] is a [micro-kernel](crate::kernel) whose elements are words, and whose accumulators
//! are distances. [`BitEpilogue`] converts them to integers, scaled floats or bits.
//!
//! ```text
//! distance[i][j] = Σ segments Σ k < len   popcount(A[row i][lhs_offset + k] ^ B[rhs_row + k][j])
//! dot[i][j]      = compensation[j] − distance[i][j] · (2 if doubles_distance, else 1)
//! ```

mod backend;
mod epilogue;
mod format;
mod kernel;
#[cfg(target_arch = "x86_64")]
mod lookup;
#[cfg(target_arch = "x86_64")]
mod masked;
mod panels;
mod popcount;
mod signs;
mod tile;

pub use backend::BitBackend;
pub use epilogue::{BitEpilogue, BitOutput, Threshold};
pub use format::{MAX_DEPTH_BITS, NR, WORD_BITS};
pub use kernel::BitKernel;
pub use panels::BitPanels;
pub use signs::{pack_signs, unpack_signs};
pub use tile::BitRowGroup;
