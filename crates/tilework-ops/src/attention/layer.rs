//! The public operator.

use super::driver::AttentionCall;
use super::inputs::{AttentionInputs, Dimensions, HeadOrder};
use crate::operator::define_setters;
use crate::shape::TensorShape;
use crate::tensor::{RawTensor, SharedPointer, TensorBuf, check_len};
use tilework_core::{Result, check};
use tilework_simd::{Backend, Isa};

/// `softmax(scale · query · keyᵀ + mask) · value` for each head, as PyTorch's
/// `scaled_dot_product_attention`.
///
/// The scores exist only a block at a time, so the scratch does not grow with the sequence length.
/// A query for which every key is masked gets zeros.
///
/// ```
/// use tilework_ops::{Attention, AttentionInputs, Tensor};
///
/// let zeros = Tensor::new(&[0.0; 2], &[1, 1, 2, 1])?;
/// let value = Tensor::new(&[2.0, 4.0], &[1, 1, 2, 1])?;
/// let attention = Attention::builder().causal(true).build()?;
/// let output = attention.forward(AttentionInputs::new(zeros, zeros, value))?;
/// assert_eq!(output.as_slice(), [2.0, 3.0]);
/// # Ok::<(), tilework_ops::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Attention {
    backend: Backend,
    scale: Option<f32>,
    is_causal: bool,
    head_order: HeadOrder,
}

/// The settings of an [`Attention`].
#[derive(Clone, Debug)]
#[must_use]
pub struct AttentionBuilder {
    scale: Option<f32>,
    causal: bool,
    head_order: HeadOrder,
    isa: Isa,
}

impl AttentionBuilder {
    define_setters! {
        /// Sets the factor of the scores. The default is 1 / √head_size.
        scale: f32 = Some,
        /// Sets whether query `i` attends only to the keys up to `i`. It combines with a mask.
        causal: bool,
        /// Sets the order of the axes. The default is PyTorch's.
        head_order: HeadOrder,
    }

    /// Validates the settings.
    pub fn build(self) -> Result<Attention> {
        let Self { scale, causal: is_causal, head_order, isa } = self;
        check::finite("scale", scale.as_slice())?;
        Ok(Attention { backend: Backend::new(isa)?, scale, is_causal, head_order })
    }
}

impl Attention {
    /// Starts an operator that is not causal.
    pub fn builder() -> AttentionBuilder {
        let (head_order, isa) = (HeadOrder::default(), Isa::best());
        AttentionBuilder { scale: None, causal: false, head_order, isa }
    }

    /// The shape of the output: the query's, with the value's head size.
    pub fn output_shape(&self, inputs: AttentionInputs<'_>) -> Result<TensorShape> {
        Ok(inputs.validate(self.head_order)?.output_shape)
    }

    /// Applies the operator to `inputs`, and returns a new tensor.
    pub fn forward(&self, inputs: AttentionInputs<'_>) -> Result<TensorBuf> {
        let dimensions = inputs.validate(self.head_order)?;
        // SAFETY: the output is a new buffer of the output's shape, all of which `run` initialises.
        unsafe {
            TensorBuf::written_by(dimensions.output_shape, |output| {
                self.run(&inputs, dimensions, output)
            })
        }
    }

    /// As [`forward`](Self::forward), into a slice of exactly the output's length. Repeated calls
    /// allocate nothing.
    pub fn forward_into(&self, inputs: AttentionInputs<'_>, output: &mut [f32]) -> Result<()> {
        let dimensions = inputs.validate(self.head_order)?;
        check_len("output", &dimensions.output_shape, output.len())?;
        // SAFETY: the output holds the output's shape, and is borrowed exclusively.
        unsafe { self.run(&inputs, dimensions, SharedPointer(output.as_mut_ptr())) }
    }

    /// # Safety
    /// `dimensions` are those of `inputs`. Their output shape is writable at `output`, and overlaps no
    /// input.
    unsafe fn run(
        &self,
        inputs: &AttentionInputs<'_>,
        dimensions: Dimensions,
        output: SharedPointer,
    ) -> Result<()> {
        if dimensions.output_shape.element_count() == 0 {
            return Ok(());
        }
        let call = AttentionCall {
            backend: self.backend,
            scale: self
                .scale
                .unwrap_or_else(|| (dimensions.head_size as f64).sqrt().recip() as f32),
            is_causal: self.is_causal,
            head_order: self.head_order,
            inputs,
            dimensions,
            output: RawTensor { start: output, shape: &dimensions.output_shape },
        };
        // SAFETY: the output is not empty, and the other preconditions are the same.
        unsafe { call.run() }
    }
}
