//! Every [`Activation`], its value in f64, and its documented error bound.

use crate::random;
use crate::reference::activation;
use tilework_core::Activation;

/// One of each activation.
pub fn list_activations(channels: usize) -> Vec<Activation> {
    vec![
        Activation::Identity,
        Activation::Relu,
        Activation::Clamp { min: -0.5, max: 1.5 },
        Activation::LeakyRelu { slope: 0.125 },
        Activation::Prelu { slopes: random(channels, 101) },
        Activation::Sigmoid,
        Activation::Tanh,
        Activation::Silu,
        Activation::Gelu,
        Activation::HardSwish,
        Activation::HardSigmoid { alpha: 0.2, beta: 0.4 },
        Activation::GeluTanh,
        Activation::Elu { alpha: 0.75 },
        Activation::Softplus,
        Activation::Mish,
    ]
}

/// Evaluates `function` at `x` in f64.
pub fn activate(function: &Activation, x: f64, channel: usize) -> f64 {
    match *function {
        Activation::Identity => x,
        Activation::Relu => activation::relu(x),
        Activation::Clamp { min, max } => x.clamp(min.into(), max.into()),
        Activation::LeakyRelu { slope } => activation::leaky_relu(x, slope.into()),
        Activation::Prelu { ref slopes } => activation::leaky_relu(x, slopes[channel].into()),
        Activation::Sigmoid => activation::sigmoid(x),
        Activation::Tanh => x.tanh(),
        Activation::Silu => activation::silu(x),
        Activation::Gelu => activation::gelu(x),
        Activation::HardSwish => activation::hard_swish(x),
        Activation::HardSigmoid { alpha, beta } => {
            activation::hard_sigmoid(x, alpha.into(), beta.into())
        }
        Activation::GeluTanh => activation::gelu_tanh(x),
        Activation::Elu { alpha } => activation::elu(x, alpha.into()),
        Activation::Softplus => activation::softplus(x),
        Activation::Mish => activation::mish(x),
        _ => panic!("{function:?} has no reference"),
    }
}

/// The largest permitted difference from `y`, the exact value at `x`.
pub fn compute_tolerance(activation: &Activation, x: f64, y: f64) -> f64 {
    let underflow = f64::from(f32::MIN_POSITIVE);
    match activation {
        Activation::Identity | Activation::Relu | Activation::Clamp { .. } => 0.0,
        Activation::Sigmoid | Activation::Silu | Activation::Mish if x < -87.0 => y.abs(),
        Activation::Sigmoid | Activation::Silu => 4e-7 * y.abs() + underflow,
        Activation::Mish => 6e-7 * y.abs() + underflow,
        Activation::HardSigmoid { .. } => 1.2e-7,
        Activation::Tanh | Activation::Elu { .. } | Activation::Softplus => {
            5e-7 * y.abs() + underflow
        }
        Activation::Gelu | Activation::GeluTanh => 5e-7 * x.abs() + underflow,
        _ => 2.4e-7 * y.abs() + underflow,
    }
}
