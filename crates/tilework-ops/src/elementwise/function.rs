//! The functions that a chain is made of.

use tilework_core::Activation;

/// A function of the chain's value x. A truth value is 1 or 0.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Unary {
    /// −x.
    Neg,
    /// |x|.
    Abs,
    /// √x.
    Sqrt,
    /// 1 / x.
    Reciprocal,
    /// eˣ.
    Exp,
    /// The natural logarithm.
    Log,
    /// The sine.
    Sin,
    /// The cosine.
    Cos,
    /// The error function.
    Erf,
    /// Rounds towards −∞.
    Floor,
    /// Rounds towards +∞.
    Ceil,
    /// Rounds to the nearest integer, with ties to the even one.
    Round,
    /// Rounds towards zero.
    Trunc,
    /// −1 or 1. Zero and NaN are unchanged.
    Sign,
    /// x = 0.
    Not,
    /// Whether x is NaN.
    IsNan,
    /// `gamma` · ELU(x).
    Selu {
        /// The ELU's parameter: 1.6732632 in PyTorch, and by default in ONNX.
        alpha: f32,
        /// The factor: 1.050701 in PyTorch, and by default in ONNX.
        gamma: f32,
    },
}

/// A function of the chain's value x and an operand y. A truth value is 1 or 0, and any argument
/// but 0 counts as true.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Binary {
    /// x + y.
    Add,
    /// x − y.
    Sub,
    /// x · y.
    Mul,
    /// x / y.
    Div,
    /// xʸ, with the special cases of [`f32::powf`].
    Pow,
    /// The remainder that has the sign of x: `torch.fmod`, and ONNX's `Mod` with `fmod = 1`.
    Fmod,
    /// The remainder that has the sign of y: `torch.remainder`.
    Remainder,
    /// The minimum, or NaN if either is NaN.
    Min,
    /// The maximum, or NaN if either is NaN.
    Max,
    /// x, multiplied by y where x is negative.
    Prelu,
    /// x = y.
    Equal,
    /// x < y.
    Less,
    /// x ≤ y.
    LessOrEqual,
    /// x > y.
    Greater,
    /// x ≥ y.
    GreaterOrEqual,
    /// Whether both are true.
    And,
    /// Whether either is true.
    Or,
    /// Whether exactly one is true.
    Xor,
}

/// An argument of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Operand {
    /// The call's input with this index, broadcast to the output's shape.
    Input(usize),
    /// A constant.
    Scalar(f32),
    /// The chain's value: input 0, or the result of the previous step.
    Value,
}

/// The most arguments of a [`Function`].
pub(super) const MAX_ARITY: usize = 3;

/// What a step computes from its arguments x, y and z.
#[derive(Clone, Debug)]
pub(super) enum Function {
    /// Any activation but PReLU, which is [`Binary::Prelu`].
    Activation(Activation),
    Unary(Unary),
    Binary(Binary),
    /// x · y + z.
    MulAdd,
    /// y where x is not 0, and z elsewhere.
    Select,
}

/// A function and its arguments. Those beyond its arity are [`Operand::Value`].
#[derive(Clone, Debug)]
pub(super) struct Step {
    pub function: Function,
    pub arguments: [Operand; MAX_ARITY],
}

impl Function {
    /// The cost of one vector in L1.
    pub fn estimate_cycles_per_vector(&self) -> f64 {
        const ARITHMETIC_CYCLES: f64 = 1.5;
        const DIVISION_CYCLES: f64 = 5.0;
        const POLYNOMIAL_CYCLES: f64 = 10.0;
        const POWER_CYCLES: f64 = 30.0;
        const LIBRARY_CALL_CYCLES: f64 = 150.0;
        use {Activation as A, Binary as B, Unary as U};
        match self {
            Self::Activation(A::Identity | A::Relu | A::Clamp { .. } | A::LeakyRelu { .. })
            | Self::Activation(A::HardSigmoid { .. } | A::HardSwish) => ARITHMETIC_CYCLES,
            Self::Activation(_)
            | Self::Unary(U::Exp | U::Log | U::Sin | U::Cos | U::Erf | U::Selu { .. }) => {
                POLYNOMIAL_CYCLES
            }
            Self::Unary(U::Sqrt | U::Reciprocal) | Self::Binary(B::Div) => DIVISION_CYCLES,
            Self::Binary(B::Pow) => POWER_CYCLES,
            Self::Binary(B::Fmod | B::Remainder) => LIBRARY_CALL_CYCLES,
            _ => ARITHMETIC_CYCLES,
        }
    }
}
