//! A matrix product whose right operand is a constant.

use crate::graph::{Affine, Op};
use crate::program::{Function, LayerKernel};
use crate::tensor::Tensor;
use gemm_pack::{Gemm, Isa, MatRef, PackedB};
use std::borrow::Cow;
use std::sync::Arc;
use tilework_core::{Activation, Residual, Result};

#[derive(Debug)]
pub(crate) struct LinearWeights {
    pub matrix: PackedB,
    bias: Option<Vec<f32>>,
}

struct LinearKernel {
    weights: Arc<LinearWeights>,
    row_count: usize,
}

impl LinearWeights {
    /// The number of output columns, if `op` with these constants can be packed.
    pub fn count_outputs(op: &Op, weights: &Tensor, bias: Option<&Tensor>) -> Option<usize> {
        let [rows, columns] = weights.shape().try_into().ok()?;
        let output_count = match *op {
            Op::Gemm { transpose_a: false, transpose_b: true, .. } => rows,
            Op::Gemm { transpose_a: false, .. } | Op::MatMul => columns,
            _ => return None,
        };
        let is_per_column = bias
            .is_none_or(|bias| bias.shape() == [output_count] || bias.shape() == [1, output_count]);
        (is_per_column && weights.as_slice::<f32>().is_ok_and(|values| !values.is_empty()))
            .then_some(output_count)
    }

    /// [`Self::count_outputs`] accepts the arguments.
    pub(super) fn pack(
        op: &Op,
        weights: &Tensor,
        bias: Option<&Tensor>,
        affine: Option<&Affine>,
        isa: Isa,
    ) -> Result<Self> {
        let (alpha, beta, is_transposed) = match *op {
            Op::Gemm { alpha, beta, transpose_b, .. } => (alpha, beta, transpose_b),
            _ => (1.0, 1.0, false),
        };
        let shape = [weights.shape()[0], weights.shape()[1]];
        let output_count = shape[usize::from(!is_transposed)];
        let shift = match bias {
            Some(bias) => bias.as_slice::<f32>()?.iter().map(|value| value * beta).collect(),
            None => vec![0.0; output_count],
        };
        let own = Affine { scale: vec![alpha; output_count], shift };
        let Affine { scale, shift } = affine.map_or_else(|| own.clone(), |affine| own.then(affine));
        let mut values = Cow::Borrowed(weights.as_slice::<f32>()?);
        if scale.iter().any(|&factor| factor != 1.0) {
            for (index, row) in values.to_mut().chunks_mut(shape[1]).enumerate() {
                match is_transposed {
                    true => row.iter_mut().for_each(|value| *value *= scale[index]),
                    false => {
                        row.iter_mut().zip(&scale).for_each(|(value, factor)| *value *= factor)
                    }
                }
            }
        }
        let matrix = MatRef::row_major(&values, shape)?;
        let matrix = PackedB::new(if is_transposed { matrix.t() } else { matrix }, isa)?;
        Ok(Self { matrix, bias: (bias.is_some() || affine.is_some()).then_some(shift) })
    }

    pub fn plan_call(self: Arc<Self>, row_count: usize) -> impl LayerKernel {
        LinearKernel { weights: self, row_count }
    }
}

impl LayerKernel for LinearKernel {
    fn name(&self) -> &'static str {
        "Linear"
    }

    fn channel_count(&self) -> usize {
        self.weights.matrix.shape()[1]
    }

    fn count_operations(&self) -> u64 {
        let [inputs, outputs] = self.weights.matrix.shape();
        (self.row_count as u64).saturating_mul(2 * (inputs * outputs) as u64)
    }

    fn compile(
        &self,
        activation: Activation,
        residual: Option<Residual<usize>>,
    ) -> Result<Function> {
        let weights = Arc::clone(&self.weights);
        let [input_shape, output_shape] = weights.matrix.shape().map(|len| [self.row_count, len]);
        Ok(Box::new(move |operands| {
            let mut gemm = Gemm::new().isa(weights.matrix.isa()).activation(&activation);
            if let Some(bias) = &weights.bias {
                gemm = gemm.bias(bias);
            }
            if let Some(residual) = residual {
                gemm =
                    gemm.residual(residual.map(|index| operands.input_matrix(index, output_shape)));
            }
            gemm.run(
                operands.input_matrix(0, input_shape),
                &weights.matrix,
                operands.output_matrix(output_shape),
            )
        }))
    }
}
