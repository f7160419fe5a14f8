//! Strided matrices without a lifetime.

mod copy;
mod matrix;

pub use matrix::{RawMat, gcd};
