//! The operands that both drivers take.

use super::statistics::Estimator;
use crate::tensor::SharedPointer;
use tilework_simd::Backend;

/// The settings and the tensors of one call.
#[derive(Clone, Copy)]
pub(super) struct NormCall<'a> {
    pub backend: Backend,
    pub estimator: Estimator,
    pub scale: &'a [f32],
    pub bias: &'a [f32],
    pub source: SharedPointer,
    pub target: SharedPointer,
    pub is_streaming: bool,
}
