//! A sliding window's settings, their validation, and shape inference.

mod axis_window;
mod image_window;
mod padding;

pub use axis_window::{AxisSettings, AxisWindow};
pub use image_window::{Geometry, PerAxis, Window};
pub use padding::{AxisPadding, Padding, PaddingMode};
