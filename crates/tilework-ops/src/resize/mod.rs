//! Resizing: settings (`builder`), each axis's taps (`taps`), and two separable passes (`driver`).

mod builder;
mod columns;
mod driver;
mod rows;
mod taps;

pub use builder::{Resize, ResizeBuilder};
pub use taps::{Coordinates, Interpolation, NearestRounding};
