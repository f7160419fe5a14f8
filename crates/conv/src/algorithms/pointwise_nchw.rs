//! A 1 × 1 convolution of NCHW tensors as one GEMM for each sample and group: the weight matrix times
//! the planes. No image is transposed.

use super::blocked;
use super::direct::Direct;
use super::interface::{ConvAlgorithm, ConvProblem, FamilyWeights};
use crate::algorithm::Algorithm;
use crate::driver::Operands;
use crate::filter::{ConvDescriptor, FilterShape, WeightSource};
use gemm_pack::gemm::{GemmProblem, Lhs, Rhs, run_gemm_batch};
use im2col::{AxisSettings, Dims, RawImages};
use tilework_core::epilogue::Epilogue;
use tilework_core::{Activation, RawMat, Result};

/// It reads the weights as direct convolution has packed them.
#[derive(Debug)]
pub(super) struct PointwiseNchw(Direct);

impl FamilyWeights for PointwiseNchw {
    fn reads_half_precision() -> bool {
        true
    }

    fn is_applicable(descriptor: &ConvDescriptor, _: Algorithm) -> bool {
        if descriptor.weight_range.is_some() {
            return false;
        }
        let is_pointwise = |&AxisSettings { kernel, stride, padding, output_padding, .. }| {
            (kernel, stride, output_padding.unwrap_or(0)) == (1, 1, 0)
                && padding.resolve(|| 0) == [0; 2]
        };
        // The epilogue indexes PReLU slopes by column, and here the channels are rows.
        descriptor.window.axes.iter().all(|axis| is_pointwise(axis.settings()))
            && !matches!(descriptor.activation, Activation::Prelu { .. })
    }

    fn pack_weights(source: &WeightSource<'_>) -> Result<Self> {
        Direct::pack_weights(source).map(Self)
    }
}

impl ConvAlgorithm for PointwiseNchw {
    /// The other algorithms' estimates omit layout conversions. So this one is that of direct
    /// convolution, less what it saves relative to transposing both tensors.
    fn estimate_cost(&self, problem: &ConvProblem<'_>, _: Algorithm) -> Option<f64> {
        if !problem.is_nchw {
            return None;
        }
        let ConvProblem { descriptor, profile, axes, .. } = *problem;
        let (backend, FilterShape { inputs, outputs, .. }) =
            (descriptor.backend, descriptor.filter);
        let (copy_cycles, transpose_cycles) =
            (profile.copy_cycles_per_element, profile.transpose_cycles_per_element);
        let round_to_vectors =
            |len: f64| (len / backend.lanes() as f64).ceil() * backend.lanes() as f64;
        let (inputs, outputs) = (inputs as f64, outputs as f64);
        let pixel_count: f64 = axes.iter().map(|axis| axis.output() as f64).product();

        let transposing_cycles = pixel_count
            * (profile.fma_cycles(backend, inputs * round_to_vectors(outputs))
                + transpose_cycles * (inputs + outputs));
        // Each input channel has one row of B to pack, and one column of A to unpack.
        let column_count = round_to_vectors(pixel_count);
        let cycles_per_input = profile.fma_cycles(backend, outputs * column_count)
            + copy_cycles * column_count
            + transpose_cycles * outputs;
        let gemm_cycles = inputs * cycles_per_input + copy_cycles * outputs * column_count;
        Some(blocked::estimate_cost(&self.0, problem) - (transposing_cycles - gemm_cycles))
    }

    unsafe fn run(
        &self,
        problem: &ConvProblem<'_>,
        _: Algorithm,
        operands: Operands<'_>,
    ) -> Result<()> {
        debug_assert!(operands.is_nchw());
        let (descriptor, matrices) = (problem.descriptor, &self.0.filters[0].matrices);
        let (FilterShape { group_count, inputs, outputs, .. }, epilogue) =
            (descriptor.filter, descriptor.epilogue());
        let describe_gemm = |index: usize| {
            let (sample, group) = (index / group_count, index % group_count);
            let select_planes = |tensor: RawImages, plane_count: usize| {
                let start = tensor.at(Dims {
                    batch: sample,
                    channels: group * plane_count,
                    ..Dims::default()
                });
                RawMat::row_major(
                    start,
                    plane_count,
                    tensor.shape.pixel_count(),
                    tensor.strides.channels,
                )
            };
            let row_bias = epilogue.column_bias.map(|bias| &bias[group * outputs..][..outputs]);
            Ok(GemmProblem {
                backend: descriptor.backend,
                lhs: Lhs::TransposedPacked { matrices, index: group },
                rhs: Rhs::Strided(select_planes(*operands.input(), inputs)),
                output: select_planes(*operands.output(), outputs),
                depth: inputs,
                epilogue: Epilogue { column_bias: None, row_bias, ..epilogue },
                residual: operands
                    .residual()
                    .map(|residual| residual.map(|tensor| select_planes(tensor, outputs))),
            })
        };
        // SAFETY: all operands are NCHW and have the same pixels, so each matrix is one group's planes
        // of one sample. The outputs are disjoint, and borrowed exclusively.
        unsafe {
            run_gemm_batch(
                problem.profile,
                operands.output().shape.batch * group_count,
                &describe_gemm,
            )
        }
    }
}
