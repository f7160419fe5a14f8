//! Operators that move elements without changing them.

mod blocks;
mod interleave;
mod pad;
mod transpose;

pub use blocks::{
    BlockOrder, DepthToSpace, DepthToSpaceBuilder, SpaceToDepth, SpaceToDepthBuilder,
};
pub use pad::{Pad, PadBuilder};
pub use transpose::{Transpose, TransposeBuilder};
