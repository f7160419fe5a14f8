#![doc = include_str!("../README.md")]

mod axis;
mod columns;
mod view;
mod window;

#[doc(hidden)]
pub mod regions;
#[doc(hidden)]
pub mod weights;

pub use axis::{Axis, Run};
pub use columns::{col2im, im2col};
pub use tilework_core::{Error, Result};
pub use view::{
    BatchShape, Destination, Images, ImagesBuf, ImagesMut, Layout, ResizeToFit, Shape, VolumeShape,
    Volumes, VolumesBuf, VolumesMut,
};
#[doc(inline)]
pub use weights::WeightOrder;
pub use window::{Geometry, Padding, PaddingMode, PerAxis, Window};

#[doc(hidden)]
pub use {
    axis::Phase,
    view::{Dims, RawImages, for_each_pixel_run},
    window::{AxisPadding, AxisSettings, AxisWindow},
};
