//! The error of sampled outputs against f64.

use std::collections::BTreeSet;
use test_support::reference::Sum;

/// The error that any algorithm may have, relative to the largest sum.
const RELATIVE_TOLERANCE: f64 = 3e-5;

/// The number of outputs that are checked at random indices, besides the first and the last.
const SAMPLE_COUNT: usize = 256;

/// One output, computed in f64.
#[derive(Clone, Copy)]
pub struct Reference {
    /// The expected value.
    pub value: f64,
    /// The largest error that rounding in f32 accounts for.
    pub tolerance: f64,
}

impl Reference {
    /// A result that involves no rounding.
    pub fn exact(value: f64) -> Self {
        Self { value, tolerance: 0.0 }
    }

    /// A result of a few operations without cancellation.
    pub fn rounded(value: f64) -> Self {
        Self { value, tolerance: RELATIVE_TOLERANCE * value.abs() }
    }

    /// A sum of products. Its tolerance scales with the terms' magnitude, to allow for cancellation.
    pub fn from_sum(sum: Sum) -> Self {
        let sqrt_term_count = (sum.terms.max(1) as f64).sqrt();
        let relative_tolerance =
            RELATIVE_TOLERANCE.max(2.0 * f64::from(f32::EPSILON) * sqrt_term_count);
        Self {
            value: sum.value,
            tolerance: relative_tolerance * sum.value.abs().max(sum.magnitude / sqrt_term_count),
        }
    }

    /// Applies a function whose derivative is at most about 1, such as an activation.
    pub fn map(self, function: impl FnOnce(f64) -> f64) -> Self {
        let Self { value, tolerance } = Self::rounded(function(self.value));
        Self { value, tolerance: tolerance.max(self.tolerance) }
    }
}

/// An error and its bound, both relative to the largest reference value.
#[derive(Clone, Copy, Debug)]
pub struct Accuracy {
    /// The largest error.
    pub error: f64,
    /// The largest acceptable error.
    pub bound: f64,
}

impl Accuracy {
    /// Draws the seeded random indices at which an output of `len` elements is checked.
    ///
    /// They are distinct and ascending. So a check never does more arithmetic than one call of the
    /// layer, and a reference can cache what neighbouring outputs share.
    pub fn sample_indices(len: usize) -> impl Iterator<Item = usize> {
        let mut rng = fastrand::Rng::with_seed(0);
        let random_indices = (0..SAMPLE_COUNT).map(|_| rng.usize(..len));
        random_indices.chain([0, len - 1]).collect::<BTreeSet<_>>().into_iter()
    }

    /// Compares `output` with `reference` at the [sampled indices](Self::sample_indices).
    pub fn from_samples(output: &[f32], mut reference: impl FnMut(usize) -> Reference) -> Self {
        Self::from_pairs(
            Self::sample_indices(output.len()).map(|index| (output[index], reference(index))),
        )
    }

    /// As [`from_samples`](Self::from_samples), for a reference that computes `row_len` consecutive
    /// outputs at once from their row index.
    pub fn from_sampled_rows(
        output: &[f32],
        row_len: usize,
        compute_row: impl Fn(usize) -> Vec<Reference>,
    ) -> Self {
        let (mut row_index, mut row) = (None, Vec::new());
        Self::from_samples(output, |index| {
            if row_index.replace(index / row_len) != Some(index / row_len) {
                row = Vec::new(); // frees the previous row first
                row = compute_row(index / row_len);
            }
            row[index % row_len]
        })
    }

    /// Compares outputs with their references. A NaN counts as the largest possible error.
    pub fn from_pairs(pairs: impl Iterator<Item = (f32, Reference)>) -> Self {
        let (mut error, mut bound, mut largest) = (0.0_f64, 0.0_f64, 0.0_f64);
        for (actual, reference) in pairs {
            let difference = (f64::from(actual) - reference.value).abs();
            error = error.max(if difference.is_nan() { f64::INFINITY } else { difference });
            bound = bound.max(reference.tolerance);
            largest = largest.max(reference.value.abs());
        }
        let scale = if largest > 0.0 { largest } else { 1.0 };
        Self { error: (error / scale).min(f64::MAX), bound: bound / scale }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_accepted(actual: f32, terms: &[f32]) -> bool {
        let sum = Sum::of(terms.iter().map(|&term| (1.0, term)));
        let accuracy = Accuracy::from_samples(&[actual], |_| Reference::from_sum(sum));
        accuracy.error <= accuracy.bound
    }

    #[test]
    fn rounding_errors_pass_despite_cancellation() {
        assert!(is_accepted(3.000_001, &[1.0, 2.0]));
        assert!(is_accepted(1e-7, &[1.0, -1.0]));
    }

    #[test]
    fn incorrect_and_nan_outputs_fail() {
        assert!(!is_accepted(3.001, &[1.0, 2.0]));
        assert!(!is_accepted(f32::NAN, &[1.0, 2.0]));
    }
}
