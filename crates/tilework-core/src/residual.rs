//! Residual connections.

use crate::Activation;

/// A tensor of the output's shape, added before or after the activation.
///
/// [`Residual::Before`] and [`Residual::After`] create the first two variants from a view, or from
/// a reference to a buffer.
#[derive(Clone, Copy, Debug)]
pub enum Residual<V> {
    /// `activation(layer(x) + v)`, as in ResNet.
    TensorBefore(V),
    /// `activation(layer(x)) + v`, as in YOLO.
    TensorAfter(V),
    /// As `TensorBefore`, where `v` is the output's contents before the call.
    OutputBefore,
    /// As `TensorAfter`, where `v` is the output's contents before the call.
    OutputAfter,
}

impl<V> Residual<V> {
    /// Adds `tensor` before the activation.
    #[expect(
        non_snake_case,
        reason = "it reads as a variant, which could not convert its argument"
    )]
    #[inline]
    pub fn Before(tensor: impl Into<V>) -> Self {
        Self::TensorBefore(tensor.into())
    }

    /// Adds `tensor` after the activation.
    #[expect(non_snake_case, reason = "as for `Before`")]
    #[inline]
    pub fn After(tensor: impl Into<V>) -> Self {
        Self::TensorAfter(tensor.into())
    }

    /// The tensor, unless it is the output itself.
    pub fn tensor(self) -> Option<V> {
        match self {
            Self::TensorBefore(tensor) | Self::TensorAfter(tensor) => Some(tensor),
            Self::OutputBefore | Self::OutputAfter => None,
        }
    }

    /// The same residual with its tensor converted.
    #[inline]
    pub fn map<U>(self, convert: impl FnOnce(V) -> U) -> Residual<U> {
        match self {
            Self::TensorBefore(tensor) => Residual::TensorBefore(convert(tensor)),
            Self::TensorAfter(tensor) => Residual::TensorAfter(convert(tensor)),
            Self::OutputBefore => Residual::OutputBefore,
            Self::OutputAfter => Residual::OutputAfter,
        }
    }
}

/// A [`Residual`] of one call, whose tensor is explicit.
#[derive(Clone, Copy, Debug)]
pub struct ResolvedResidual<V> {
    /// The tensor to add.
    pub tensor: V,
    /// Whether `tensor` aliases the output.
    pub is_output: bool,
    /// Whether it is added after an activation other than the identity.
    pub is_post_activation: bool,
}

impl<V> ResolvedResidual<V> {
    /// Resolves `residual` for a call that applies `activation` and writes `output`.
    #[inline]
    pub fn new(residual: Residual<V>, activation: &Activation, output: V) -> Self {
        let is_after = matches!(residual, Residual::TensorAfter(_) | Residual::OutputAfter);
        let tensor = residual.tensor();
        Self {
            is_output: tensor.is_none(),
            is_post_activation: is_after && !matches!(activation, Activation::Identity),
            tensor: tensor.unwrap_or(output),
        }
    }

    /// The tensors to add before and after the activation.
    #[inline]
    pub fn split(residual: Option<Self>) -> (Option<V>, Option<V>) {
        match residual {
            Some(residual) if residual.is_post_activation => (None, Some(residual.tensor)),
            _ => (residual.map(|residual| residual.tensor), None),
        }
    }

    /// Whether the kernel would overwrite the tensor before it is added. The driver must then copy
    /// it, or send the kernel's results to scratch.
    #[inline]
    pub fn is_overwritten(&self) -> bool {
        self.is_output && self.is_post_activation
    }

    /// The same residual on another view of its tensor, such as one block.
    #[inline]
    pub fn map<U>(self, convert: impl FnOnce(V) -> U) -> ResolvedResidual<U> {
        let Self { tensor, is_output, is_post_activation } = self;
        ResolvedResidual { tensor: convert(tensor), is_output, is_post_activation }
    }

    /// The same residual on a tensor that does not alias the kernel's output.
    #[inline]
    pub fn with_copy<U>(&self, tensor: U) -> ResolvedResidual<U> {
        ResolvedResidual { tensor, is_output: false, is_post_activation: self.is_post_activation }
    }
}
