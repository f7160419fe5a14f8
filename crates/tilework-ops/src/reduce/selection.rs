//! The axes that a reduction removes.

use crate::shape::{MAX_RANK, TensorShape};
use tilework_core::{Error, Result};

/// A reduction's `axes` and `keep_dims` settings.
#[derive(Clone, Debug, Default)]
pub(super) struct AxisSelection {
    /// `None` selects every axis.
    pub axes: Option<Vec<isize>>,
    pub keep_dims: bool,
}

impl AxisSelection {
    /// Whether each axis of `shape` is reduced.
    pub fn resolve(&self, shape: &TensorShape) -> Result<[bool; MAX_RANK]> {
        let Some(axes) = &self.axes else { return Ok([true; MAX_RANK]) };
        let mut is_reduced = [false; MAX_RANK];
        for &axis in axes {
            if std::mem::replace(&mut is_reduced[shape.resolve_axis("axes", axis)?], true) {
                let expected = format_args!("distinct axes of the input's shape {shape}");
                return Err(Error::invalid("axes", expected, format_args!("{axes:?}")));
            }
        }
        Ok(is_reduced)
    }

    pub fn infer_shape(&self, input: &TensorShape) -> Result<TensorShape> {
        let (mut dimensions, mut rank) = ([1; MAX_RANK], 0);
        for (&len, is_reduced) in input.iter().zip(self.resolve(input)?) {
            if !is_reduced {
                dimensions[rank] = len;
            }
            rank += usize::from(!is_reduced || self.keep_dims);
        }
        TensorShape::new(&dimensions[..rank])
    }
}

/// Defines a builder's setters for its `selection` field.
macro_rules! define_selection_setters {
    () => {
        /// Sets the axes to reduce, which count from the end if they are negative. The default is
        /// all axes, and an empty list reduces none.
        pub fn axes(mut self, axes: &[isize]) -> Self {
            self.selection.axes = Some(axes.to_vec());
            self
        }

        /// Sets whether the reduced axes stay in the output's shape, with length 1. By default they
        /// do not.
        pub fn keep_dims(mut self, keep_dims: bool) -> Self {
            self.selection.keep_dims = keep_dims;
            self
        }
    };
}

pub(super) use define_selection_setters;
