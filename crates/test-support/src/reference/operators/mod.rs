//! The operators of `tilework-ops`, on row-major tensors of any rank.

mod attention;
mod layout;
mod lines;
mod resize;

pub use attention::{AttentionShape, attention};
pub use layout::{broadcast, flatten_index, list_indices, pad, transpose, unflatten_index};
pub use lines::{normalize_groups, reduce, softmax};
pub use resize::{Tap, cubic_kernel, linear_kernel, list_filter_taps, resize};
