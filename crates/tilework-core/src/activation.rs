//! The activation functions that layers can fuse.

/// A function applied to each output. All of them propagate NaN.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// x.
    #[default]
    Identity,
    /// max(x, 0).
    Relu,
    /// x limited to a range. ReLU6 is 0 to 6.
    Clamp {
        /// The lowest output.
        min: f32,
        /// The highest output.
        max: f32,
    },
    /// x, multiplied by `slope` where it is negative.
    LeakyRelu {
        /// The factor for negative x.
        slope: f32,
    },
    /// A leaky ReLU with a slope for each output channel.
    Prelu {
        /// The factors for negative x.
        slopes: Vec<f32>,
    },
    /// 1 / (1 + e⁻ˣ).
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// x · sigmoid(x), also called swish.
    Silu,
    /// x · Φ(x), the exact form, which is PyTorch's default.
    Gelu,
    /// x · clamp(x / 6 + ½, 0, 1).
    HardSwish,
    /// clamp(`alpha` · x + `beta`, 0, 1).
    HardSigmoid {
        /// The slope: 1/6 in PyTorch, and 0.2 by default in ONNX.
        alpha: f32,
        /// The value at 0, which is ½ in both.
        beta: f32,
    },
    /// GELU's tanh approximation, which PyTorch selects with `approximate="tanh"`.
    GeluTanh,
    /// x, or `alpha` · (eˣ − 1) where x is negative.
    Elu {
        /// The negated limit at −∞, which is 1 by default in PyTorch and ONNX.
        alpha: f32,
    },
    /// ln(1 + eˣ).
    Softplus,
    /// x · tanh(softplus(x)).
    Mish,
}
