//! Batches of images and volumes: their shapes, borrowed views and owned buffers.

#[cfg(feature = "ndarray")]
mod arrays;
mod borrowed;
mod convert;
mod destination;
mod owned;
mod raw;
mod shape;

pub use borrowed::{Images, ImagesMut, Volumes, VolumesMut};
pub use destination::{Destination, ResizeToFit};
pub use owned::{ImagesBuf, VolumesBuf};
pub use raw::{RawImages, for_each_pixel_run};
pub use shape::{BatchShape, Dims, Layout, Shape, VolumeShape};
