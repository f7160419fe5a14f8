//! The keys `bias`, `activation` and `residual`, and `api`, which excludes `residual`.

use crate::accuracy::Reference;
use crate::data::random;
use crate::keys::Keys;
use anyhow::{Result, ensure};
use gemm_pack::{Activation, Residual};
use test_support::reference::{Sum, activation};

/// PyTorch's default negative slope.
const LEAKY_RELU_SLOPE: f32 = 0.01;

/// An activation and its reference.
pub type ActivationPair = (Activation, fn(f64) -> f64);

/// The values of `activation`.
pub const ACTIVATIONS: &[(&str, ActivationPair)] = &[
    ("none", (Activation::Identity, |x| x)),
    ("relu", (Activation::Relu, activation::relu)),
    ("relu6", (Activation::Clamp { min: 0.0, max: 6.0 }, |x| x.clamp(0.0, 6.0))),
    (
        "leaky_relu",
        (Activation::LeakyRelu { slope: LEAKY_RELU_SLOPE }, |x| {
            activation::leaky_relu(x, LEAKY_RELU_SLOPE.into())
        }),
    ),
    ("sigmoid", (Activation::Sigmoid, activation::sigmoid)),
    ("tanh", (Activation::Tanh, f64::tanh)),
    ("silu", (Activation::Silu, activation::silu)),
    ("gelu", (Activation::Gelu, activation::gelu)),
    ("hard_swish", (Activation::HardSwish, activation::hard_swish)),
    (
        "hard_sigmoid",
        (Activation::HardSigmoid { alpha: 1.0 / 6.0, beta: 0.5 }, |x| {
            activation::hard_sigmoid(x, 1.0 / 6.0, 0.5)
        }),
    ),
    ("gelu_tanh", (Activation::GeluTanh, activation::gelu_tanh)),
    ("elu", (Activation::Elu { alpha: 1.0 }, |x| activation::elu(x, 1.0))),
    ("softplus", (Activation::Softplus, activation::softplus)),
    ("mish", (Activation::Mish, activation::mish)),
];

/// The method that a case times.
#[derive(Clone, Copy, PartialEq)]
pub enum ForwardApi {
    /// `forward_into`.
    Into,
    /// `forward`, which allocates its result.
    Allocating,
    /// `forward_residual_into`, adding before the activation.
    ResidualBefore,
    /// `forward_residual_into`, adding after it.
    ResidualAfter,
}

impl ForwardApi {
    /// Parses `api`.
    pub fn parse(keys: &mut Keys) -> Result<Self> {
        keys.parse_choice("api", &[("forward_into", Self::Into), ("forward", Self::Allocating)])
    }

    /// The constructor of the residual argument, if this method has one.
    pub fn residual<V>(self) -> Option<fn(V) -> Residual<V>> {
        match self {
            Self::ResidualBefore => Some(Residual::Before),
            Self::ResidualAfter => Some(Residual::After),
            Self::Into | Self::Allocating => None,
        }
    }
}

/// A layer's bias, activation and residual.
#[derive(Clone)]
pub struct Epilogue {
    has_bias: bool,
    function: ActivationPair,
    /// The method that is timed.
    pub api: ForwardApi,
}

impl Epilogue {
    /// Parses the four keys.
    pub fn parse(keys: &mut Keys) -> Result<Self> {
        let (has_bias, function) =
            (keys.parse_flag("bias")?, keys.parse_choice("activation", ACTIVATIONS)?);
        let base_api = ForwardApi::parse(keys)?;
        let apis = [
            ("none", base_api),
            ("before", ForwardApi::ResidualBefore),
            ("after", ForwardApi::ResidualAfter),
        ];
        let api = keys.parse_choice("residual", &apis)?;
        ensure!(api == base_api || base_api == ForwardApi::Into, "api=forward takes no residual");
        Ok(Self { has_bias, function, api })
    }

    /// The layer's activation.
    pub fn activation(&self) -> Activation {
        self.function.0.clone()
    }

    /// Generates the layer's bias, if it has one.
    pub fn generate_bias(&self, channels: usize) -> Option<Vec<f32>> {
        self.has_bias.then(|| random(channels, 3))
    }

    /// Generates the residual for `len` outputs. It is empty if the method takes none.
    pub fn generate_residual(&self, len: usize) -> Vec<f32> {
        random(self.api.residual::<()>().map_or(0, |_| len), 4)
    }

    /// Applies the epilogue in f64 to one output's `sum`.
    pub fn compute_reference(
        &self,
        sum: Sum,
        bias: Option<f32>,
        residual: Option<f32>,
    ) -> Reference {
        let [bias, residual] = [bias, residual].map(|term| term.map_or(0.0, f64::from));
        let (before, after) =
            if self.api == ForwardApi::ResidualAfter { (0.0, residual) } else { (residual, 0.0) };
        Reference::from_sum(sum.plus(bias).plus(before)).map(|x| self.function.1(x) + after)
    }
}
