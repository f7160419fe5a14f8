//! The declared inputs and outputs of a graph.

use crate::tensor::{DataType, TensorView};
use std::fmt;
use tilework_core::{Error, Result};

/// The declared length of one axis of an input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    /// Exactly this length.
    Fixed(usize),
    /// Any length. The name only describes the axis, and may be empty.
    Dynamic(String),
}

impl From<usize> for Dimension {
    fn from(len: usize) -> Self {
        Self::Fixed(len)
    }
}

impl From<&str> for Dimension {
    fn from(name: &str) -> Self {
        Self::Dynamic(name.into())
    }
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(len) => len.fmt(f),
            Self::Dynamic(name) if name.is_empty() => f.write_str("?"),
            Self::Dynamic(name) => name.fmt(f),
        }
    }
}

/// An input of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InputInfo {
    /// Its name.
    pub name: String,
    /// The type of its elements.
    pub data_type: DataType,
    /// Its dimensions, or `None` if any rank is accepted.
    pub shape: Option<Vec<Dimension>>,
}

/// An output of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutputInfo {
    /// Its name.
    pub name: String,
    /// The type of its elements.
    pub data_type: DataType,
}

impl InputInfo {
    /// Checks that `tensor` has the declared type and shape.
    pub(crate) fn check(&self, tensor: &TensorView<'_>) -> Result<()> {
        let name_input = |error: Error| error.context(format_args!("input `{}`", self.name));
        if tensor.data_type() != self.data_type {
            return Err(name_input(Error::invalid("type", self.data_type, tensor.data_type())));
        }
        let Some(shape) = &self.shape else { return Ok(()) };
        let is_match = |(dimension, len): (&Dimension, &usize)| match dimension {
            Dimension::Fixed(expected) => expected == len,
            Dimension::Dynamic(_) => true,
        };
        if shape.len() == tensor.shape().len() && shape.iter().zip(tensor.shape()).all(is_match) {
            return Ok(());
        }
        let expected: Vec<_> = shape.iter().map(Dimension::to_string).collect();
        let (expected, actual) = (expected.join(", "), tensor.shape());
        let error = Error::shape("shape", format_args!("[{expected}]"), format_args!("{actual:?}"));
        Err(name_input(error))
    }
}
