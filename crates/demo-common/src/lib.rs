//! The ImageNet classifiers, timing and the `--ranks` option, which the programs share.
//!
//! They are outside `demos` so that the benchmark does not compile its decoders and HTTP client.

pub mod classifier;
mod ranks;
pub mod timing;

pub use ranks::run_on_ranks;
