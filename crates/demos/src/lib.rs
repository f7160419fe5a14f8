//! Trained networks, implemented on Tilework's public API, and readers for their input files.

pub mod audio;
pub mod binary;
pub mod classic_lstm;
pub mod hub;
pub mod images;
pub mod tensors;
pub mod vad;
