//! The operators of `tilework-ops`, on row-major tensors.
//!
//! The references here compute single outputs, because the cases have up to 50 million of them.

mod case;

pub(super) mod attention;
pub(super) mod elementwise;
pub(super) mod layout;
pub(super) mod normalization;
pub(super) mod reduction;
pub(super) mod resize;
