//! The fully connected layer on 8-bit activations.

use crate::rows::{Rows, RowsMut};
use gemm_pack::{MatRef, QuantizedB, QuantizedGemm};
use std::sync::Arc;
use tilework_core::memory::try_zeroed_vec;
use tilework_core::{
    Activation, Format, QuantizedFormat, QuantizedWeights, Residual, Result, check,
};
use tilework_simd::Isa;

/// A [`Linear`](crate::Linear) of 8-bit activations and weights. Clones share the packed weights.
///
/// Its sums are exact, so every instruction set gives the same integers. Each tensor of a call comes with
/// its format: a [`Quantization`](crate::Quantization), or for the output also [`AsF32`](crate::AsF32)
/// or [`AsI32`](crate::AsI32). Formats may change from call to call.
#[derive(Clone, Debug)]
pub struct QuantizedLinear {
    /// `[in_features, out_features]`.
    weights: Arc<QuantizedB>,
    activation: Activation,
}

/// The settings of a [`QuantizedLinear`]. They are validated by [`build`](Self::build).
#[derive(Clone, Debug)]
#[must_use]
pub struct QuantizedLinearBuilder<'a> {
    weights: QuantizedWeights<'a>,
    shape: [usize; 2],
    is_transposed: bool,
    bias: Option<&'a [i32]>,
    real_bias: Option<&'a [f32]>,
    activation: Activation,
    isa: Isa,
}

impl<'a> QuantizedLinearBuilder<'a> {
    /// Declares that the weights and their shape are `[in, out]`, as ONNX's `MatMulInteger` stores them.
    pub fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    /// Adds one value to each output's sum, in units of the input's scale times the output's weight scale.
    pub fn bias(self, bias: &'a [i32]) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Adds one real value to each output, after the sums are scaled. Unlike [`bias`](Self::bias), it
    /// suits inputs whose scale changes from call to call.
    pub fn real_bias(self, bias: &'a [f32]) -> Self {
        Self { real_bias: Some(bias), ..self }
    }

    /// Applies an activation to each real output, before it is quantised.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Forces an instruction set.
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa, ..self }
    }

    /// Validates the settings and packs the weights. It is an error if a sum could overflow i32.
    pub fn build(self) -> Result<QuantizedLinear> {
        let Self { shape: [rows, columns], is_transposed, .. } = self;
        let shape = if is_transposed { [rows, columns] } else { [columns, rows] };
        check::activation(&self.activation, shape[1])?;
        let mut weights = QuantizedB::new(self.weights, shape, !is_transposed, self.isa)?;
        if let Some(bias) = self.bias {
            weights = weights.with_bias(bias)?;
        }
        if let Some(bias) = self.real_bias {
            weights = weights.with_real_bias(bias)?;
        }
        Ok(QuantizedLinear { weights: Arc::new(weights), activation: self.activation })
    }
}

impl QuantizedLinear {
    /// Starts a layer from weights of shape `[out, in]`.
    pub fn builder(weights: QuantizedWeights<'_>, shape: [usize; 2]) -> QuantizedLinearBuilder<'_> {
        QuantizedLinearBuilder {
            weights,
            shape,
            is_transposed: false,
            bias: None,
            real_bias: None,
            activation: Activation::Identity,
            isa: Isa::best(),
        }
    }

    /// Computes one output row for each row of `input`, and allocates the result.
    pub fn forward<'x, Q: QuantizedFormat, F: Format>(
        &self,
        input: impl Rows<'x, Q::Byte>,
        input_format: Q,
        output_format: F,
    ) -> Result<Vec<F::Element>> {
        let input = input.rows(self.in_features())?;
        let len = check::size("output", &[input.shape()[0], self.out_features()])?;
        let mut output = try_zeroed_vec("output", len)?;
        self.forward_into(input, input_format, &mut output, output_format)?;
        Ok(output)
    }

    /// As [`forward`](Self::forward), into `output`, which must have the result's size.
    pub fn forward_into<'x, 'y, Q: QuantizedFormat, F: Format>(
        &self,
        input: impl Rows<'x, Q::Byte>,
        input_format: Q,
        output: impl RowsMut<'y, F::Element>,
        output_format: F,
    ) -> Result<()> {
        let input = input.rows(self.in_features())?;
        let output = output.rows([input.shape()[0], self.out_features()])?;
        self.create_gemm().run(input, input_format, &self.weights, output, output_format)
    }

    /// As [`forward_into`](Self::forward_into), adding a residual of the output's element type before or
    /// after the activation.
    pub fn forward_residual_into<'x, 'y, Q: QuantizedFormat, F: Format>(
        &self,
        input: impl Rows<'x, Q::Byte>,
        input_format: Q,
        residual: Residual<MatRef<'_, F::Element>>,
        residual_format: F,
        output: impl RowsMut<'y, F::Element>,
        output_format: F,
    ) -> Result<()> {
        let input = input.rows(self.in_features())?;
        let output = output.rows([input.shape()[0], self.out_features()])?;
        self.create_gemm().run_with_residual(
            input,
            input_format,
            &self.weights,
            residual,
            residual_format,
            output,
            output_format,
        )
    }

    fn create_gemm(&self) -> QuantizedGemm<'_> {
        QuantizedGemm::new().activation(&self.activation)
    }

    /// The length of an input row.
    pub fn in_features(&self) -> usize {
        self.weights.shape()[0]
    }

    /// The length of an output row.
    pub fn out_features(&self) -> usize {
        self.weights.shape()[1]
    }

    /// The instruction set that the layer runs on.
    pub fn isa(&self) -> Isa {
        self.weights.isa()
    }

    /// The size of the packed weights, in bytes.
    pub fn packed_bytes(&self) -> usize {
        self.weights.bytes()
    }
}
