//! Converts windows and shapes of one to three spatial axes to those of the `conv` crate.
//!
//! Lists here are `[depth, height, width]`. A sequence is an image of height 1.

use crate::graph::{Window, WindowPadding};
use conv::kind::{Dim2, Dim3, Rank};
use im2col::{Dims, Padding};
use tilework_core::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct SpatialWindow {
    pub strides: [usize; 3],
    pub dilations: [usize; 3],
    /// The padding before and after each axis, unless `same_padding` is set.
    pub padding: [[usize; 3]; 2],
    pub same_padding: Option<Padding>,
}

impl SpatialWindow {
    /// `axis_count` is 1 to 3.
    pub fn new(window: &Window, axis_count: usize) -> Result<Self> {
        let (sides, same_padding) = match &window.padding {
            WindowPadding::Explicit(sides) => (&sides[..], None),
            WindowPadding::SameUpper => (&[][..], Some(Padding::Same)),
            WindowPadding::SameLower => (&[][..], Some(Padding::SameLower)),
        };
        let (before, after) = match sides.len() {
            0 | 1 => (sides, sides),
            len if len == 2 * axis_count => sides.split_at(axis_count),
            actual => {
                return Err(Error::Length { argument: "pads", expected: 2 * axis_count, actual });
            }
        };
        let expand =
            |argument, values, default| Self::expand_list(argument, values, axis_count, default);
        Ok(Self {
            strides: expand("strides", &window.strides, 1)?,
            dilations: expand("dilations", &window.dilations, 1)?,
            padding: [expand("pads", before, 0)?, expand("pads", after, 0)?],
            same_padding,
        })
    }

    /// `values` has one entry for each of the last `axis_count` axes, or one for all, or none.
    pub fn expand_list(
        argument: &'static str,
        values: &[usize],
        axis_count: usize,
        default: usize,
    ) -> Result<[usize; 3]> {
        let mut expanded = [default; 3];
        match *values {
            [] => {}
            [value] => expanded[3 - axis_count..].fill(value),
            _ if values.len() == axis_count => expanded[3 - axis_count..].copy_from_slice(values),
            _ => {
                return Err(Error::Length { argument, expected: axis_count, actual: values.len() });
            }
        }
        Ok(expanded)
    }

    pub fn to_padding<R: SpatialRank>(&self) -> R::Padding {
        self.same_padding.map_or_else(|| R::to_explicit_padding(self.padding), Into::into)
    }
}

/// A [`Rank`] whose arguments can be made from lists of three axes.
pub(crate) trait SpatialRank: Rank {
    fn to_per_axis(values: [usize; 3]) -> Self::PerAxis;
    fn to_size(size: [usize; 3]) -> Self::Size;
    fn to_weight_shape(channels: [usize; 2], kernel: [usize; 3]) -> Self::WeightShape;
    fn to_explicit_padding(sides: [[usize; 3]; 2]) -> Self::Padding;
}

impl SpatialRank for Dim2 {
    fn to_per_axis(values: [usize; 3]) -> Self::PerAxis {
        Self::to_size(values).into()
    }

    fn to_size([_, height, width]: [usize; 3]) -> Self::Size {
        [height, width]
    }

    fn to_weight_shape(
        [outer, inner]: [usize; 2],
        [_, height, width]: [usize; 3],
    ) -> Self::WeightShape {
        [outer, inner, height, width]
    }

    fn to_explicit_padding([[_, top, left], [_, bottom, right]]: [[usize; 3]; 2]) -> Self::Padding {
        [top, left, bottom, right].into()
    }
}

impl SpatialRank for Dim3 {
    fn to_per_axis(values: [usize; 3]) -> Self::PerAxis {
        values.into()
    }

    fn to_size(size: [usize; 3]) -> Self::Size {
        size
    }

    fn to_weight_shape(
        [outer, inner]: [usize; 2],
        [depth, height, width]: [usize; 3],
    ) -> Self::WeightShape {
        [outer, inner, depth, height, width]
    }

    fn to_explicit_padding(
        [[front, top, left], [back, bottom, right]]: [[usize; 3]; 2],
    ) -> Self::Padding {
        [front, top, left, back, bottom, right].into()
    }
}

/// The dimensions of `shape`, which is `[batch, channels]` and one to three spatial axes.
pub(crate) fn to_dims(shape: &[usize]) -> Dims<usize> {
    let mut size = [1; 3];
    size[5 - shape.len()..].copy_from_slice(&shape[2..]);
    Dims { batch: shape[0], channels: shape[1], ..Dims::splat(1) }.with_spatial(size)
}

/// The inverse of [`to_dims`], for a shape of `rank` axes.
pub(crate) fn to_shape(dims: Dims<usize>, rank: usize) -> Vec<usize> {
    [&[dims.batch, dims.channels], &dims.spatial()[5 - rank..]].concat()
}
