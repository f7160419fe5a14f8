//! Random fused epilogues, and their f64 reference.

pub use crate::activations::{activate, list_activations};
use crate::random;
use crate::reference::Sum;
use gemm_pack::{Activation, Residual};
use proptest::prelude::*;

/// Which parts of the epilogue a case uses.
#[derive(Clone, Debug)]
pub struct EpilogueCase {
    /// Whether there is a bias.
    pub bias: bool,
    activation: Activation,
    /// The residual's position and source.
    pub residual: Option<Residual<()>>,
}

impl EpilogueCase {
    /// No bias, activation or residual.
    pub const NONE: Self = Self { bias: false, activation: Activation::Identity, residual: None };

    /// A strategy for every combination.
    pub fn any() -> impl Strategy<Value = Self> {
        use Residual::{OutputAfter, OutputBefore, TensorAfter, TensorBefore};
        let residuals = vec![TensorBefore(()), TensorAfter(()), OutputBefore, OutputAfter];
        let activation = prop_oneof![1 => Just(Activation::Identity), 3 => prop::sample::select(list_activations(0))];
        (any::<bool>(), activation, prop::option::of(prop::sample::select(residuals)))
            .prop_map(|(bias, activation, residual)| Self { bias, activation, residual })
    }

    /// Generates the bias and the slopes for a layer of `channels` outputs.
    pub fn generate_reference(&self, channels: usize) -> EpilogueReference {
        let activation = match self.activation {
            Activation::Prelu { .. } => Activation::Prelu { slopes: random(channels, 101) },
            ref other => other.clone(),
        };
        EpilogueReference {
            bias: self.bias.then(|| random(channels, 102)),
            activation,
            residual: self.residual,
        }
    }
}

/// An epilogue with its parameters.
pub struct EpilogueReference {
    /// One value per output channel.
    pub bias: Option<Vec<f32>>,
    /// The activation, with a slope per output channel for a PReLU.
    pub activation: Activation,
    residual: Option<Residual<()>>,
}

impl EpilogueReference {
    /// The residual argument, which reads `view` unless it is the output's own contents.
    pub fn residual<V>(&self, view: V) -> Option<Residual<V>> {
        self.residual.map(|residual| residual.map(|()| view))
    }

    /// Whether the result depends on the output's previous contents.
    pub fn reads_output(&self) -> bool {
        matches!(self.residual, Some(Residual::OutputBefore | Residual::OutputAfter))
    }

    /// Adds the bias of `channel` to `sum`.
    pub fn add_bias(&self, sum: Sum, channel: usize) -> Sum {
        self.bias.as_ref().map_or(sum, |bias| sum.plus(bias[channel].into()))
    }

    /// Returns the expected output and its tolerance. `sum` includes the bias, and `extra_error`
    /// is the absolute error allowed in it beyond the dot-product bound.
    pub fn compute_expected(
        &self,
        sum: Sum,
        extra_error: f64,
        channel: usize,
        residual: f32,
    ) -> (f64, f64) {
        /// The largest derivative of any activation: hard swish's at x = 3.
        const MAX_DERIVATIVE: f64 = 1.5;
        /// The relative error of the activation approximations and the final addition.
        const APPROXIMATION_ERROR: f64 = 5e-7;
        let (sum, post_addend) = match self.residual {
            None => (sum, 0.0),
            Some(Residual::TensorBefore(()) | Residual::OutputBefore) => {
                (sum.plus(residual.into()), 0.0)
            }
            Some(Residual::TensorAfter(()) | Residual::OutputAfter) => (sum, f64::from(residual)),
        };
        let (value, error) =
            (activate(&self.activation, sum.value, channel), sum.error_bound() + extra_error);
        if self.activation == Activation::Identity && post_addend == 0.0 {
            return (value, error);
        }
        (value + post_addend, MAX_DERIVATIVE * error + APPROXIMATION_ERROR * (1.0 + value.abs()))
    }
}
