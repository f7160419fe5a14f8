//! Assertions whose messages give the first mismatch.

use std::fmt::{Debug, Display};

/// Asserts that each value is within its tolerance of the expected one, given as
/// `(value, tolerance)`. A NaN matches only a NaN, and an infinity only itself.
#[track_caller]
pub fn assert_close(
    actual: &[f32],
    expected: impl IntoIterator<Item = (f64, f64)>,
    context: impl Debug,
) {
    let expected: Vec<_> = expected.into_iter().collect();
    assert_eq!(actual.len(), expected.len(), "lengths differ: {context:?}");
    for (index, (&actual, (expected, tolerance))) in actual.iter().zip(expected).enumerate() {
        let is_close = if expected.is_finite() {
            (f64::from(actual) - expected).abs() <= tolerance
        } else {
            f64::from(actual) == expected || (actual.is_nan() && expected.is_nan())
        };
        assert!(
            is_close,
            "element {index} is {actual}, expected {expected} ± {tolerance:e}: {context:?}"
        );
    }
}

/// Asserts that two buffers are bitwise identical.
#[track_caller]
pub fn assert_bitwise_equal(actual: &[f32], expected: &[f32], context: impl Debug) {
    assert_eq!(actual.len(), expected.len(), "lengths differ: {context:?}");
    for (index, (a, e)) in actual.iter().zip(expected).enumerate() {
        assert!(
            a.to_bits() == e.to_bits(),
            "element {index} is {a:e}, expected {e:e}: {context:?}"
        );
    }
}

/// Asserts that a call failed with a message that starts with `argument`.
#[track_caller]
pub fn assert_error_names_argument<T>(result: Result<T, impl Display>, argument: &str) {
    let Err(error) = result else { panic!("an invalid {argument} was accepted") };
    assert!(
        error.to_string().starts_with(&format!("{argument}:")),
        "the error does not name {argument}: {error}"
    );
}
