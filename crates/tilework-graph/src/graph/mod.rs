//! The graph as it is built and rewritten: operators on tensors whose shapes are not yet known.

mod interface;
mod nodes;
mod op;
mod quantized;
mod settings;
mod signature;

pub use interface::{Dimension, InputInfo, OutputInfo};
pub use nodes::Value;
pub(crate) use nodes::{Affine, Graph, Node, Operation};
pub use op::Op;
pub(crate) use quantized::{QuantizedProduct, Requantized};
pub use settings::{
    AspectRatio, Cell, Convolution, Pooling, Recurrence, Resizing, Transposition, Window,
    WindowPadding,
};
pub(crate) use signature::{infer_output_types, is_comparison};
