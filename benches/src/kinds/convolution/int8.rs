//! Convolutions with `dtype=int8`. A sequence runs as an image of one row.

use super::{CaseRank, ConvCase};
use crate::data::LayerRotation;
use crate::kinds::Workload;
use crate::kinds::int8::{INPUT_FORMAT, Int8Layer, Int8Workload, Parameters};
use anyhow::Result;
use conv::kind::{Dim2, Direction, Forward, Transposed};
use conv::{Algorithm, Images, Isa, Quantization, QuantizedConv, QuantizedConvBuilder};

struct Layer<D: Direction> {
    case: ConvCase,
    conv: QuantizedConv<Dim2, D>,
    algorithm: Algorithm,
}

impl ConvCase {
    pub(super) fn build_int8(&self, isa: Isa) -> Result<Box<dyn Workload>> {
        match self.settings.output_padding {
            None => {
                self.build_layers::<Forward>(isa, |builder| builder.padding_mode(self.padding_mode))
            }
            Some([_, extra @ ..]) => {
                self.build_layers::<Transposed>(isa, |b| b.output_padding(extra))
            }
        }
    }

    fn build_layers<D: Direction>(
        &self,
        isa: Isa,
        configure: impl Fn(QuantizedConvBuilder<'_, Dim2, D>) -> QuantizedConvBuilder<'_, Dim2, D>,
    ) -> Result<Box<dyn Workload>> {
        let ([outer, inner, _, r, s], settings) = (self.weight_shape, self.window.settings);
        let (len, size) = (outer * inner * r * s, self.input_size::<Dim2>());
        let get_channel = |index: usize| match D::IS_TRANSPOSED {
            true => index / (len / self.settings.groups) * inner + index / (r * s) % inner,
            false => index / (len / outer),
        };
        let parameters = Parameters::generate(len, self.output_channels, get_channel);
        let build = || {
            let builder =
                QuantizedConv::<Dim2, D>::builder(parameters.weights(), [outer, inner, r, s])
                    .stride(settings.stride)
                    .dilation(settings.dilation)
                    .padding(settings.padding)
                    .bias(&parameters.bias);
            let conv = configure(self.configure_algorithm(builder, isa)).build()?;
            conv.prepare(size)?;
            Ok(Layer { case: self.clone(), algorithm: conv.algorithm(size)?, conv })
        };
        let layers = LayerRotation::new(self.is_cold, build, |layer| layer.conv.packed_bytes())?;
        let lens = [self.input_shape(), self.output_shape()].map(|shape| shape.iter().product());
        Int8Workload::create(layers, parameters, &self.epilogue, lens)
    }
}

impl<D: Direction> Int8Layer for Layer<D> {
    fn forward(
        &self,
        x: &[u8],
        output: Option<&mut [u8]>,
        format: Quantization,
    ) -> Result<Vec<u8>> {
        let x = Images::new(
            x,
            Dim2::to_shape(self.case.input_shape()),
            self.case.window.input.layout(),
        )?;
        let Some(output) = output else {
            return Ok(self.conv.forward(x, INPUT_FORMAT, format)?.into_vec());
        };
        self.conv.forward_into(x, INPUT_FORMAT, output, format)?;
        Ok(Vec::new())
    }

    fn compute_sum(&self, x: &[f32], weights: &[f32], index: usize) -> (usize, f64) {
        let (channel, sum) = self.case.compute_sum(x, weights, index);
        (channel, sum.value)
    }

    fn algorithm(&self) -> String {
        self.algorithm.to_string()
    }

    fn list_algorithms(&self) -> Vec<String> {
        self.conv.algorithms().iter().map(Algorithm::to_string).collect()
    }
}
