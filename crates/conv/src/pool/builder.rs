//! The settings of a pooling layer, and their validation.

use super::layer::Pool;
use super::reduction::{Divisor, Reduction};
use crate::kind::{Avg, PoolKind, Rank};
use crate::window::WindowSettings;
use im2col::AxisPadding;
use std::marker::PhantomData;
use tilework_core::{Error, Result, check};
use tilework_simd::{Backend, Isa};

/// The settings of a [`Pool`]. They are validated by [`build`](Self::build).
///
/// A per-axis setting is one number for all axes, or `[rows, columns]`, or for a 3-D layer
/// `[depth, rows, columns]`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PoolBuilder<R: Rank, K: PoolKind> {
    window: WindowSettings,
    count_include_pad: bool,
    divisor_override: Option<usize>,
    isa: Isa,
    marker: PhantomData<(R, K)>,
}

impl<R: Rank, K: PoolKind> Pool<R, K> {
    /// Starts a layer with windows of the per-axis size `kernel`.
    pub fn builder(kernel: impl Into<R::PerAxis>) -> PoolBuilder<R, K> {
        let mut window = WindowSettings::UNIT;
        window.set_per_axis::<R>(&kernel.into(), |axis, size| {
            (axis.kernel, axis.stride) = (size, size)
        });
        PoolBuilder {
            window,
            count_include_pad: true,
            divisor_override: None,
            isa: Isa::best(),
            marker: PhantomData,
        }
    }
}

impl<R: Rank> PoolBuilder<R, Avg> {
    /// Sets whether padding counts towards the divisor. The default is `true`, as in PyTorch; ONNX
    /// and TensorFlow use `false`.
    pub fn count_include_pad(self, count_include_pad: bool) -> Self {
        Self { count_include_pad, ..self }
    }

    /// Divides every sum by `divisor` instead of by a tap count.
    pub fn divisor_override(self, divisor: usize) -> Self {
        Self { divisor_override: Some(divisor), ..self }
    }
}

impl<R: Rank, K: PoolKind> PoolBuilder<R, K> {
    /// Sets the per-axis stride. The default is the kernel size.
    pub fn stride(mut self, stride: impl Into<R::PerAxis>) -> Self {
        self.window.set_per_axis::<R>(&stride.into(), |axis, stride| axis.stride = stride);
        self
    }

    /// Sets the per-axis dilation.
    pub fn dilation(mut self, dilation: impl Into<R::PerAxis>) -> Self {
        self.window.set_per_axis::<R>(&dilation.into(), |axis, dilation| axis.dilation = dilation);
        self
    }

    /// Sets the padding: see [`Padding`](crate::Padding), or [`Padding3d`](crate::Padding3d). Each
    /// side must be less than the effective kernel size.
    pub fn padding(mut self, padding: impl Into<R::Padding>) -> Self {
        self.window.set_padding::<R>(padding.into());
        self
    }

    /// Keeps a last window that extends beyond the padded input.
    pub fn ceil_mode(mut self, ceil_mode: bool) -> Self {
        self.window.0.iter_mut().for_each(|axis| axis.ceil_mode = ceil_mode);
        self
    }

    /// Forces an instruction set.
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa, ..self }
    }

    /// Validates the settings.
    pub fn build(self) -> Result<Pool<R, K>> {
        let window = self.window.validate(R::AXIS_COUNT)?;
        for axis in window.axes {
            if let AxisPadding::Explicit { before, after } = axis.settings().padding
                && before.max(after) >= axis.effective_kernel_size()
            {
                let expected = format!(
                    "less than the effective kernel size, {}",
                    axis.effective_kernel_size()
                );
                return Err(Error::invalid("padding", expected, before.max(after)));
            }
        }
        let divisor = match self.divisor_override {
            Some(divisor) => {
                check::positive("divisor_override", divisor).map(|()| Divisor::Fixed(divisor))?
            }
            None if self.count_include_pad => Divisor::PaddedTaps,
            None => Divisor::ValidTaps,
        };
        let reduction = if K::IS_MAX { Reduction::Max } else { Reduction::Mean(divisor) };
        Ok(Pool { backend: Backend::new(self.isa)?, window, reduction, marker: PhantomData })
    }
}
