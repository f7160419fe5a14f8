//! From accumulators to outputs.
//!
//! ```text
//! output = activation(alpha · accumulator + bias + beta · output + residual_before) + residual_after
//! ```
//!
//! [`Epilogue::bind`] splits that into two stages. A kernel applies the [`FusedEpilogue`] to each
//! tile in registers. The driver applies the [`DeferredEpilogue`] to each block while it is in
//! cache: it has the activations that would spill a tile, and what must follow them.
//!
//! An integer kernel's fused stage only adds up K blocks. The [`QuantizedEpilogue`] then converts each
//! block of sums to real values, runs the same deferred stage on them, and quantises the result.

mod block;
mod deferred;
mod fused;
mod quantized;

pub use block::OutputBlock;
pub use deferred::DeferredEpilogue;
pub use fused::{ClampRange, FusedEpilogue, TileEpilogue, TilePosition};
pub use quantized::{QuantizedEpilogue, select_reproducible_backend};

use crate::{Activation, ResolvedResidual};

/// The epilogue of a whole output matrix, whose columns are channels.
#[derive(Clone, Copy, Debug)]
pub struct Epilogue<'a> {
    /// The factor of the accumulators.
    pub alpha: f32,
    /// The factor of the output's previous contents, which are not read if it is 0.
    pub beta: f32,
    /// A factor for each column, which only the kernels for 8-bit weights apply.
    pub column_scale: Option<&'a [f32]>,
    /// One value for each column.
    pub column_bias: Option<&'a [f32]>,
    /// One value for each row.
    pub row_bias: Option<&'a [f32]>,
    /// The activation.
    pub activation: &'a Activation,
}

impl Default for Epilogue<'_> {
    #[inline]
    fn default() -> Self {
        let activation = &Activation::Identity;
        Self {
            alpha: 1.0,
            beta: 0.0,
            column_scale: None,
            column_bias: None,
            row_bias: None,
            activation,
        }
    }
}

impl<'a> Epilogue<'a> {
    /// Whether it is only `alpha · accumulator + beta · output`.
    #[inline]
    pub fn is_linear(&self) -> bool {
        self.column_bias.is_none()
            && self.row_bias.is_none()
            && matches!(self.activation, Activation::Identity)
    }

    /// Whether the deferred stage has any work, given the call's residual.
    #[inline]
    pub fn has_deferred_stage<V>(&self, residual: Option<&ResolvedResidual<V>>) -> bool {
        let is_fusable = matches!(self.activation, Activation::Identity)
            || ClampRange::of(self.activation).is_some();
        !is_fusable || residual.is_some_and(|residual| !self.can_fuse(residual))
    }

    /// The fused stage has one addend, which a non-zero `beta` uses for the output.
    #[inline]
    fn can_fuse<V>(&self, residual: &ResolvedResidual<V>) -> bool {
        !residual.is_post_activation && (self.beta == 0.0 || residual.is_output)
    }

    /// The two stages for `block`.
    ///
    /// # Panics
    /// If the block starts past the end of a bias.
    #[inline]
    pub fn bind(&self, block: OutputBlock) -> (FusedEpilogue, DeferredEpilogue<'a>) {
        let OutputBlock { output, mut residual, first_row, first_column } = block;
        let mut fused = FusedEpilogue::new(output.start, output.row_stride);
        fused.alpha = self.alpha;
        if let Some(scale) = self.column_scale {
            fused.column_scale = scale[first_column..].as_ptr();
        }
        if let Some(bias) = self.column_bias {
            fused.column_bias = bias[first_column..].as_ptr();
        }
        if let Some(bias) = self.row_bias {
            fused.row_bias = bias[first_row..].as_ptr();
        }
        match residual.take_if(|residual| self.can_fuse(residual)) {
            Some(residual) if residual.is_output => fused.set_addend(output, self.beta + 1.0),
            Some(residual) => fused.set_addend(residual.tensor, 1.0),
            None if self.beta != 0.0 => fused.set_addend(output, self.beta),
            None => {}
        }
        // A deferred residual that precedes the activation defers the activation too.
        if residual.is_none_or(|residual| residual.is_post_activation) {
            fused.clamp = ClampRange::of(self.activation);
        }
        let activation =
            if fused.clamp.is_some() { &Activation::Identity } else { self.activation };
        (fused, DeferredEpilogue::new(activation, OutputBlock { residual, ..block }))
    }
}
