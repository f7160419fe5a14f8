//! The mathematics in f64, one output at a time, with no regard for speed.

pub mod activation;
mod convolution;
pub mod operators;
mod pooling;
mod recurrent;
mod tensor;
mod volume;

pub use convolution::{Convolution, Edge, TransposedConvolution};
pub use pooling::Pooling;
pub use recurrent::{OnnxActivation, Recurrent, RecurrentKind, RecurrentState, RecurrentWeights};
pub use tensor::{Tensor, indices};
pub use volume::{VolumeConvolution, VolumePooling};

/// A sum of products, with what it takes to bound its rounding error.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sum {
    /// Σ w·x.
    pub value: f64,
    /// Σ |w||x|.
    pub magnitude: f64,
    /// The number of products.
    pub terms: usize,
}

impl Sum {
    /// The sum of the pairs' products.
    pub fn of(pairs: impl IntoIterator<Item = (f32, f32)>) -> Self {
        pairs.into_iter().fold(Self::default(), |sum, (w, x)| sum.plus(f64::from(w) * f64::from(x)))
    }

    /// This sum with one more term, such as a bias.
    #[inline]
    pub fn plus(self, term: f64) -> Self {
        let (value, magnitude) = (self.value + term, self.magnitude + term.abs());
        Self { value, magnitude, terms: self.terms + 1 }
    }

    /// This sum times a factor, which costs one more rounding.
    pub fn times(self, factor: f64) -> Self {
        let (value, magnitude) = (self.value * factor, self.magnitude * factor.abs());
        Self { value, magnitude, terms: self.terms + 1 }
    }

    /// The usual bound on the error of this sum in f32, in any order: (n + 1)·2⁻²⁴·Σ|w||x|.
    pub fn error_bound(self) -> f64 {
        (self.terms + 1) as f64 * f64::from(f32::EPSILON / 2.0) * self.magnitude
    }
}

/// Element `[i, j]` of the product of row-major matrices `a` (m×k) and `b` (k×n).
pub fn gemm_at(a: &[f32], b: &[f32], [_, n, k]: [usize; 3], [i, j]: [usize; 2]) -> Sum {
    Sum::of((0..k).map(|p| (a[i * k + p], b[p * n + j])))
}

/// The row-major product of row-major matrices `a` (m×k) and `b` (k×n).
pub fn gemm(a: &[f32], b: &[f32], [m, n, k]: [usize; 3]) -> Vec<Sum> {
    indices([m, n]).map(|index| gemm_at(a, b, [m, n, k], index)).collect()
}

/// The softmax of one row.
pub fn softmax(row: &[f32]) -> Vec<f64> {
    let largest = f64::from(row.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    let powers = row.iter().map(|&x| (f64::from(x) - largest).exp());
    let total: f64 = powers.clone().sum();
    powers.map(|power| power / total).collect()
}

/// An exact `sum` as ONNX's `QLinearConv` requantises it: times `factor` in f32, rounded with ties to even,
/// plus `zero_point`, and limited to `range`.
pub fn requantize(
    sum: i64,
    factor: f32,
    zero_point: i32,
    range: std::ops::RangeInclusive<i32>,
) -> i32 {
    let steps = (sum as f32 * factor).round_ties_even() as i32;
    steps.saturating_add(zero_point).clamp(*range.start(), *range.end())
}
