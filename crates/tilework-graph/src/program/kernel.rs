//! What a step computes.

use super::chain::Chain;
use super::operands::Operands;
use tilework_core::{Activation, Residual, Result};

/// A compiled kernel. It has captured its shapes and settings.
pub(crate) type Function = Box<dyn Fn(&Operands<'_>) -> Result<()> + Send + Sync>;

/// The variants are the kinds of step that the passes rewrite.
pub(crate) enum Kernel {
    /// Copies rows of this length.
    Copy {
        row_len: usize,
    },
    Chain(Chain),
    Layer(FusedLayer),
    /// Moves the elements of its only input, so it commutes with an activation.
    Permutation(&'static str, Function),
    Other(&'static str, Function),
}

/// A convolution or a matrix product, for one input shape. It reads input 0, and writes rows of
/// channels.
pub(crate) trait LayerKernel {
    fn name(&self) -> &'static str;

    fn channel_count(&self) -> usize;

    fn count_operations(&self) -> u64;

    fn describe_algorithm(&self) -> Option<String> {
        None
    }

    /// The function that also applies `activation` and `residual`, whose tensor is an input index.
    fn compile(
        &self,
        activation: Activation,
        residual: Option<Residual<usize>>,
    ) -> Result<Function>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ResidualPosition {
    BeforeActivation,
    AfterActivation,
}

/// A layer and its epilogue. The residual is input 1.
pub(crate) struct FusedLayer {
    pub layer: Box<dyn LayerKernel>,
    pub activation: Activation,
    pub residual: Option<ResidualPosition>,
    /// Whether the residual is the output's previous contents instead.
    pub is_in_place: bool,
}

impl Kernel {
    pub fn layer(layer: impl LayerKernel + 'static) -> Self {
        let (layer, activation) = (Box::new(layer), Activation::Identity);
        Self::Layer(FusedLayer { layer, activation, residual: None, is_in_place: false })
    }

    pub fn other(
        name: &'static str,
        function: impl Fn(&Operands<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::Other(name, Box::new(function))
    }

    /// The names of the fused operators, such as `Conv + Add + Relu`.
    pub fn describe(&self) -> String {
        match self {
            Self::Copy { .. } => "Copy".into(),
            Self::Chain(chain) => chain.describe(),
            Self::Layer(FusedLayer { layer, activation, residual, .. }) => {
                let add_at = |position| (*residual == Some(position)).then(|| "Add".into());
                let names = [
                    Some(layer.name().into()),
                    add_at(ResidualPosition::BeforeActivation),
                    (*activation != Activation::Identity).then(|| get_variant_name(activation)),
                    add_at(ResidualPosition::AfterActivation),
                ];
                names.into_iter().flatten().collect::<Vec<String>>().join(" + ")
            }
            Self::Permutation(name, _) | Self::Other(name, _) => (*name).into(),
        }
    }

    pub fn compile(self) -> Result<Function> {
        match self {
            Self::Copy { row_len } => Ok(Box::new(move |operands| {
                operands.copy_rows(row_len);
                Ok(())
            })),
            Self::Chain(chain) => chain.compile(),
            Self::Layer(FusedLayer { layer, activation, residual, is_in_place }) => {
                let residual = residual.map(|position| match (position, is_in_place) {
                    (ResidualPosition::BeforeActivation, false) => Residual::TensorBefore(1),
                    (ResidualPosition::AfterActivation, false) => Residual::TensorAfter(1),
                    (ResidualPosition::BeforeActivation, true) => Residual::OutputBefore,
                    (ResidualPosition::AfterActivation, true) => Residual::OutputAfter,
                });
                layer.compile(activation, residual)
            }
            Self::Permutation(_, function) | Self::Other(_, function) => Ok(function),
        }
    }
}

/// The name of an enum's variant, without its fields.
pub(super) fn get_variant_name(value: &impl std::fmt::Debug) -> String {
    let mut name = format!("{value:?}");
    name.truncate(name.find([' ', '(']).unwrap_or(name.len()));
    name
}
