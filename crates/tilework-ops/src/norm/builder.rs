//! The one builder of all four normalisation layers.

use super::normalizer::{Grouping, Normalizer};
use crate::operator::define_setters;
use im2col::Layout;
use std::marker::PhantomData;
use tilework_core::memory::Buffer;
use tilework_core::{Error, Result, check};
use tilework_simd::{Backend, Isa};

/// The settings of a normalisation layer `L`.
#[derive(Clone, Debug)]
#[must_use]
pub struct NormBuilder<'a, L> {
    /// An invalid shape is reported by `build`.
    grouping: Result<Grouping>,
    pub(super) layout: Layout,
    scale: Option<&'a [f32]>,
    bias: Option<&'a [f32]>,
    epsilon: f32,
    isa: Isa,
    layer: PhantomData<L>,
}

impl<'a, L> NormBuilder<'a, L> {
    pub(super) fn new(grouping: Result<Grouping>) -> Self {
        let (layout, isa) = (Layout::Nchw, Isa::best());
        Self { grouping, layout, scale: None, bias: None, epsilon: 1e-5, isa, layer: PhantomData }
    }

    define_setters! {
        /// Sets γ, which PyTorch calls `weight`. The default is ones.
        scale: &'a [f32] = Some,
        /// Sets β. The default is zeros.
        bias: &'a [f32] = Some,
        /// Sets the value that is added to the variance. The default is 1e-5.
        epsilon: f32,
    }

    pub(super) fn build_normalizer(self, is_centered: bool) -> Result<Normalizer> {
        let Self { grouping, layout, scale, bias, epsilon, isa, .. } = self;
        let grouping = grouping?;
        if !(0.0..f32::INFINITY).contains(&epsilon) {
            return Err(Error::invalid("epsilon", "a finite value of at least 0", epsilon));
        }
        let len = grouping.parameter_count();
        let copy_parameter = |argument, values: Option<&[f32]>, default: f32| match values {
            Some(values) => check::per_channel(argument, values, len)
                .and_then(|()| Buffer::copy_of(argument, values)),
            None => Buffer::from_fn(argument, len, |_| default),
        };
        let (scale, bias) =
            (copy_parameter("scale", scale, 1.0)?, copy_parameter("bias", bias, 0.0)?);
        let backend = Backend::new(isa)?;
        Ok(Normalizer { backend, grouping, layout, scale, bias, epsilon, is_centered })
    }
}
