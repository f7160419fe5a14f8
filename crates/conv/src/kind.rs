//! The type parameters of [`Conv`](crate::Conv) and [`Pool`](crate::Pool).
//!
//! Only code that is generic over layers needs them; other code uses aliases such as
//! [`Conv2d`](crate::Conv2d). All the traits here are sealed.

use crate::padding::{Padding1d, Padding3d};
use im2col::{AxisPadding, BatchShape, Padding, PerAxis, Shape, VolumeShape};
use std::fmt::Debug;

mod sealed {
    pub trait Sealed: Copy + std::fmt::Debug + Send + Sync + 'static {}
}

macro_rules! define_markers {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub enum $name {}
        impl sealed::Sealed for $name {}
    )*};
}
define_markers! {
    /// One spatial axis: sequences, which are images of height 1.
    Dim1;
    /// Two spatial axes: images.
    Dim2;
    /// Three spatial axes: volumes.
    Dim3;
    /// An ordinary convolution.
    Forward;
    /// A transposed convolution.
    Transposed;
    /// Pooling to the maximum.
    Max;
    /// Pooling to the mean.
    Avg;
}

/// The number of spatial axes of a layer: [`Dim1`], [`Dim2`] or [`Dim3`].
pub trait Rank: sealed::Sealed {
    /// The shape of inputs and outputs.
    type Shape: BatchShape;
    /// The spatial size of an input: `length`, `[height, width]` or `[depth, height, width]`.
    type Size: Copy + Debug;
    /// The shape of a weight tensor: two channel axes and the spatial axes.
    type WeightShape: Copy + Debug + AsRef<[usize]>;
    /// A setting with one value for each spatial axis.
    type PerAxis: From<usize>;
    /// A padding.
    type Padding: From<usize> + From<Padding>;

    /// The number of spatial axes.
    const AXIS_COUNT: usize;

    /// `size` as `[depth, height, width]`.
    #[doc(hidden)]
    fn expand_size(size: Self::Size) -> [usize; 3];
    /// The values of the last `AXIS_COUNT` of `[depth, height, width]`.
    #[doc(hidden)]
    fn per_axis_values(setting: &Self::PerAxis) -> &[usize];
    /// `padding` as `[depth, height, width]`.
    #[doc(hidden)]
    fn expand_padding(padding: Self::Padding) -> [AxisPadding; 3];
}

macro_rules! impl_rank {
    ($rank:ty, $count:literal, $shape:ty, $padding:ty, |$size:tt: $size_type:ty| $expanded:expr) => {
        impl Rank for $rank {
            type Shape = $shape;
            type Size = $size_type;
            type WeightShape = [usize; $count + 2];
            type PerAxis = PerAxis<$count>;
            type Padding = $padding;

            const AXIS_COUNT: usize = $count;

            fn expand_size($size: $size_type) -> [usize; 3] {
                $expanded
            }

            fn per_axis_values(setting: &Self::PerAxis) -> &[usize] {
                &setting.0
            }

            fn expand_padding(padding: Self::Padding) -> [AxisPadding; 3] {
                Padding3d::from(padding).per_axis()
            }
        }
    };
}
impl_rank!(Dim1, 1, Shape, Padding1d, |length: usize| [1, 1, length]);
impl_rank!(Dim2, 2, Shape, Padding, |[height, width]: [usize; 2]| [1, height, width]);
impl_rank!(Dim3, 3, VolumeShape, Padding3d, |size: [usize; 3]| size);

/// The direction of a convolution: [`Forward`] or [`Transposed`].
pub trait Direction: sealed::Sealed {
    /// Whether this is [`Transposed`].
    const IS_TRANSPOSED: bool;
}

impl Direction for Forward {
    const IS_TRANSPOSED: bool = false;
}

impl Direction for Transposed {
    const IS_TRANSPOSED: bool = true;
}

/// The reduction of a pooling layer: [`Max`] or [`Avg`].
pub trait PoolKind: sealed::Sealed {
    /// Whether this is [`Max`].
    const IS_MAX: bool;
}

impl PoolKind for Max {
    const IS_MAX: bool = true;
}

impl PoolKind for Avg {
    const IS_MAX: bool = false;
}
