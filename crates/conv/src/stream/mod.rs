//! Streaming one-dimensional convolution.

mod conv_stream;
mod frame_queue;
mod steady;
mod timeline;

pub use conv_stream::ConvStream;
