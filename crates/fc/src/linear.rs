//! The fully connected layer.

use crate::rows::{Rows, RowsMut};
use gemm_pack::{Gemm, MatRef, PackedB};
use std::sync::Arc;
use tilework_core::batch_norm::ChannelAffine;
use tilework_core::memory::{Buffer, try_zeroed_vec};
use tilework_core::weights::{validate_weights, widen_weights};
use tilework_core::{
    Activation, BatchNorm, Error, Precision, QuantizedWeights, Residual, Result, Weights, check,
};
use tilework_simd::Isa;

/// `y = activation(x · Wᵀ + bias)`, as PyTorch's `nn.Linear`. Clones share the packed weights.
#[derive(Clone, Debug)]
pub struct Linear(Arc<Parameters>);

#[derive(Debug)]
struct Parameters {
    /// `[in_features, out_features]`.
    weights: PackedB,
    precision: Precision,
    bias: Option<Buffer>,
    activation: Activation,
}

/// The settings of a [`Linear`]. They are validated by [`build`](Self::build).
#[derive(Clone, Debug)]
#[must_use]
pub struct LinearBuilder<'a> {
    weights: Weights<'a>,
    /// If set, these replace `weights`.
    quantized: Option<QuantizedWeights<'a>>,
    shape: [usize; 2],
    is_transposed: bool,
    precision: Precision,
    bias: Option<&'a [f32]>,
    batch_norm: Option<BatchNorm<'a>>,
    activation: Activation,
    isa: Isa,
}

impl<'a> LinearBuilder<'a> {
    /// Declares that the weights and their shape are `[in, out]`, as Keras and ONNX's `MatMul` store
    /// them.
    pub fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    /// Adds one value to each output.
    pub fn bias(self, bias: &'a [f32]) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Folds a batch norm that follows the layer into the weights and the bias. The folded weights
    /// are rounded to the layer's precision.
    pub fn batch_norm(self, batch_norm: BatchNorm<'a>) -> Self {
        Self { batch_norm: Some(batch_norm), ..self }
    }

    /// Applies an activation to each output.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Stores the weights in `precision`, rounded to the nearest. A weight that would overflow is an
    /// error. The default is the precision of the weights that were passed.
    pub fn round_to(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Forces an instruction set.
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa, ..self }
    }

    /// Validates the settings and packs the weights.
    pub fn build(self) -> Result<Linear> {
        let Self { shape: [rows, columns], is_transposed, precision, isa, .. } = self;
        let shape @ [_, out_features] =
            if is_transposed { [rows, columns] } else { [columns, rows] };
        let affine = ChannelAffine::new(self.bias, self.batch_norm, out_features)?;
        check::activation(&self.activation, out_features)?;
        let weights = match self.quantized {
            Some(_) if precision != Precision::F32 => {
                return Err(Error::conflict("round_to", "8-bit weights cannot be rounded"));
            }
            Some(weights) => {
                weights.validate(&self.shape, out_features)?;
                let fold =
                    |output| (f64::from(weights.scale(output)) * affine.fold(output).scale) as f32;
                let scales = Buffer::from_fn("scales", out_features, fold)?;
                PackedB::from_quantized(weights.with_scales(&scales), shape, !is_transposed, isa)?
            }
            None => {
                let folded = self.batch_norm.map(|_| self.fold_weights(&affine)).transpose()?;
                let weights = folded.as_deref().map_or(self.weights, Weights::F32);
                PackedB::from_weights(weights, shape, !is_transposed, precision, isa)?
            }
        };
        let mut bias = None;
        if !affine.is_identity() {
            let folded =
                Buffer::from_fn("bias", out_features, |output| affine.fold(output).shift as f32)?;
            check::finite("folded bias", &folded)?;
            bias = Some(folded);
        }
        Ok(Linear(Arc::new(Parameters { weights, precision, bias, activation: self.activation })))
    }

    /// The weights in their given order, each multiplied by its output's batch-norm scale.
    fn fold_weights(&self, affine: &ChannelAffine<'_>) -> Result<Buffer> {
        let [rows, columns] = self.shape;
        validate_weights("weights", self.weights, &self.shape, Precision::F32)?;
        let out_features = if self.is_transposed { columns } else { rows };
        let scales =
            Buffer::from_fn("batch_norm", out_features, |output| affine.fold(output).scale)?;
        let mut folded = Buffer::zeroed("weights", rows * columns)?;
        widen_weights(self.weights, 0, &mut folded);
        for (row, weights) in folded.chunks_exact_mut(columns.max(1)).enumerate() {
            for (column, weight) in weights.iter_mut().enumerate() {
                let scale = scales[if self.is_transposed { column } else { row }];
                *weight = (f64::from(*weight) * scale) as f32;
            }
        }
        check::finite("folded weights", &folded)?;
        Ok(folded)
    }
}

impl Linear {
    /// Starts a layer from f32, f16 or bf16 weights of shape `[out, in]`.
    pub fn builder<'a>(weights: impl Into<Weights<'a>>, shape: [usize; 2]) -> LinearBuilder<'a> {
        let weights = weights.into();
        LinearBuilder {
            weights,
            quantized: None,
            shape,
            is_transposed: false,
            precision: weights.precision(),
            bias: None,
            batch_norm: None,
            activation: Activation::Identity,
            isa: Isa::best(),
        }
    }

    /// Starts a layer from 8-bit weights of shape `[out, in]`. Its activations and its arithmetic are f32.
    /// With few rows a layer waits for its weights, and these are a quarter of the size.
    pub fn builder_quantized(
        weights: QuantizedWeights<'_>,
        shape: [usize; 2],
    ) -> LinearBuilder<'_> {
        LinearBuilder { quantized: Some(weights), ..Self::builder(Weights::F32(&[]), shape) }
    }

    /// Computes one output row for each row of `input`, and allocates the result.
    pub fn forward<'x>(&self, input: impl Rows<'x>) -> Result<Vec<f32>> {
        let input = input.rows(self.in_features())?;
        let len = check::size("output", &[input.shape()[0], self.out_features()])?;
        let mut output = try_zeroed_vec("output", len)?;
        self.forward_into(input, &mut output)?;
        Ok(output)
    }

    /// As [`forward`](Self::forward), into `output`, which must have the result's size.
    pub fn forward_into<'x, 'y>(
        &self,
        input: impl Rows<'x>,
        output: impl RowsMut<'y>,
    ) -> Result<()> {
        self.run_gemm(Gemm::new(), input, output)
    }

    /// As [`forward_into`](Self::forward_into), adding a residual before or after the activation.
    pub fn forward_residual_into<'x, 'y>(
        &self,
        input: impl Rows<'x>,
        residual: Residual<MatRef<'_>>,
        output: impl RowsMut<'y>,
    ) -> Result<()> {
        self.run_gemm(Gemm::new().residual(residual), input, output)
    }

    fn run_gemm<'x, 'y>(
        &self,
        gemm: Gemm<'_>,
        input: impl Rows<'x>,
        output: impl RowsMut<'y>,
    ) -> Result<()> {
        let Parameters { weights, bias, activation, .. } = &*self.0;
        let input = input.rows(self.in_features())?;
        let output = output.rows([input.shape()[0], self.out_features()])?;
        let gemm = bias.as_ref().map_or(gemm, |bias| gemm.bias(bias));
        gemm.activation(activation).run(input, weights, output)
    }

    /// The length of an input row.
    pub fn in_features(&self) -> usize {
        self.0.weights.shape()[0]
    }

    /// The length of an output row.
    pub fn out_features(&self) -> usize {
        self.0.weights.shape()[1]
    }

    /// The precision in which the weights are stored, or `F32` if they are 8-bit ones.
    pub fn precision(&self) -> Precision {
        self.0.precision
    }

    /// The instruction set that the layer runs on.
    pub fn isa(&self) -> Isa {
        self.0.weights.isa()
    }

    /// The size of the packed weights, in bytes.
    pub fn packed_bytes(&self) -> usize {
        self.0.weights.bytes()
    }
}
