//! `fc n= in= out=`: a fully connected layer, with pre-packed weights.

use super::epilogue::{Epilogue, ForwardApi};
use super::int8::{INPUT_FORMAT, Int8Layer, Int8Workload, Parameters, parse_dtype};
use super::{Problem, Workload};
use crate::accuracy::Accuracy;
use crate::data::{
    LayerRotation, StoredWeights, copy_aligned, create_nan_output, product, random, unravel,
};
use crate::keys::Keys;
use anyhow::Result;
use fc::{Linear, Quantization, QuantizedLinear, QuantizedWeights};
use gemm_pack::{Isa, MatRef, Precision};
use test_support::reference::Sum;
use tilework_core::memory::Buffer;

#[derive(Clone)]
struct LinearCase {
    batch: usize,
    inputs: usize,
    outputs: usize,
    /// `None` for i8 weights.
    precision: Option<Precision>,
    is_int8: bool,
    epilogue: Epilogue,
    is_cold: bool,
}

pub(super) fn parse(keys: &mut Keys) -> Result<Box<dyn Problem>> {
    let epilogue = Epilogue::parse(keys)?;
    let has_i8_weights = keys.parse_optional::<String>("weights")?.is_some_and(|name| name == "i8");
    Ok(Box::new(LinearCase {
        batch: keys.parse_size("n")?,
        inputs: keys.parse_size("in")?,
        outputs: keys.parse_size("out")?,
        precision: (!has_i8_weights).then(|| StoredWeights::parse_precision(keys)).transpose()?,
        is_int8: parse_dtype(keys, &epilogue)?,
        epilogue,
        is_cold: keys.parse_flag("cold")?,
    }))
}

impl Problem for LinearCase {
    fn estimate_bytes(&self) -> f64 {
        let Self { batch, inputs, outputs, .. } = *self;
        // Packing pads `outputs` to a multiple of at most 64.
        let weight_count = inputs as f64 * (2.0 * outputs as f64 + 64.0);
        4.0 * (weight_count + product(&[4, batch, outputs]) + product(&[2, batch, inputs]))
    }

    fn count_operations(&self) -> f64 {
        product(&[2, self.batch, self.inputs, self.outputs])
    }

    fn build(&self, isa: Isa) -> Result<Box<dyn Workload>> {
        let Self { batch, inputs, outputs, .. } = *self;
        if self.is_int8 {
            return self.build_int8(isa);
        }
        let mut weights = StoredWeights::random(
            self.precision.unwrap_or(Precision::F32),
            outputs * inputs,
            inputs,
            2,
        );
        // The largest weight that is drawn is √(3 / inputs).
        let scale = [(3.0 / inputs as f32).sqrt() / 127.0];
        let mut integers = Vec::new();
        if let (None, StoredWeights::F32(values)) = (self.precision, &mut weights) {
            integers = values.iter().map(|value| (value / scale[0]).round() as i8).collect();
            *values = integers.iter().map(|&integer| f32::from(integer) * scale[0]).collect();
        }
        let bias = self.epilogue.generate_bias(outputs);
        let build = || {
            let mut builder = match self.precision {
                Some(_) => Linear::builder(weights.view(), [outputs, inputs]),
                None => Linear::builder_quantized(
                    QuantizedWeights::new(&integers, &scale),
                    [outputs, inputs],
                ),
            }
            .isa(isa);
            if let Some(bias) = &bias {
                builder = builder.bias(bias);
            }
            Ok(builder.activation(self.epilogue.activation()).build()?)
        };
        Ok(Box::new(Operands {
            case: self.clone(),
            layers: LayerRotation::new(self.is_cold, build, Linear::packed_bytes)?,
            weights,
            bias,
            residual: self.epilogue.generate_residual(batch * outputs),
            x: copy_aligned(random(batch * inputs, 1))?,
            y: copy_aligned(create_nan_output(batch * outputs))?,
            allocated: None,
        }))
    }
}

struct Operands {
    case: LinearCase,
    layers: LayerRotation<Linear>,
    weights: StoredWeights,
    bias: Option<Vec<f32>>,
    residual: Vec<f32>,
    x: Buffer,
    y: Buffer,
    /// The result of `forward`, once that has been called.
    allocated: Option<Vec<f32>>,
}

impl Workload for Operands {
    fn call(&mut self) -> Result<()> {
        let LinearCase { batch, inputs, outputs, epilogue: Epilogue { api, .. }, .. } = self.case;
        let (layer, x) = (self.layers.advance(), MatRef::row_major(&self.x, [batch, inputs])?);
        if let Some(make_residual) = api.residual() {
            let residual = make_residual(MatRef::row_major(&self.residual, [batch, outputs])?);
            layer.forward_residual_into(x, residual, &mut self.y[..])?;
        } else if api == ForwardApi::Allocating {
            self.allocated = Some(layer.forward(x)?);
        } else {
            layer.forward_into(x, &mut self.y[..])?;
        }
        Ok(())
    }

    fn algorithm(&self) -> String {
        self.case
            .precision
            .map_or("packed i8".into(), |precision| format!("packed {precision:?}").to_lowercase())
    }

    fn pack_seconds(&self) -> f64 {
        self.layers.pack_seconds
    }

    fn measure_accuracy(&self) -> Option<Accuracy> {
        let LinearCase { batch, inputs, outputs, ref epilogue, .. } = self.case;
        Some(Accuracy::from_samples(self.allocated.as_deref().unwrap_or(&self.y), |index| {
            let [row, unit] = unravel(index, [batch, outputs]);
            let pair = |i| (self.weights.get(unit * inputs + i), self.x[row * inputs + i]);
            let bias = self.bias.as_ref().map(|bias| bias[unit]);
            epilogue.compute_reference(
                Sum::of((0..inputs).map(pair)),
                bias,
                self.residual.get(index).copied(),
            )
        }))
    }
}

impl LinearCase {
    fn build_int8(&self, isa: Isa) -> Result<Box<dyn Workload>> {
        let Self { batch, inputs, outputs, .. } = *self;
        let parameters = Parameters::generate(outputs * inputs, outputs, |index| index / inputs);
        let build = || {
            let builder = QuantizedLinear::builder(parameters.weights(), [outputs, inputs]);
            Ok(builder
                .bias(&parameters.bias)
                .activation(self.epilogue.activation())
                .isa(isa)
                .build()?)
        };
        let layers = LayerRotation::new(self.is_cold, build, QuantizedLinear::packed_bytes)?;
        Int8Workload::create(layers, parameters, &self.epilogue, [batch * inputs, batch * outputs])
    }
}

impl Int8Layer for QuantizedLinear {
    fn forward(
        &self,
        x: &[u8],
        output: Option<&mut [u8]>,
        format: Quantization,
    ) -> Result<Vec<u8>> {
        let Some(output) = output else { return Ok(self.forward(x, INPUT_FORMAT, format)?) };
        self.forward_into(x, INPUT_FORMAT, output, format)?;
        Ok(Vec::new())
    }

    fn compute_sum(&self, x: &[f32], weights: &[f32], index: usize) -> (usize, f64) {
        let (inputs, outputs) = (self.in_features(), self.out_features());
        let (row, unit) = (index / outputs, index % outputs);
        (
            unit,
            Sum::of((0..inputs).map(|i| (weights[unit * inputs + i], x[row * inputs + i]))).value,
        )
    }

    fn algorithm(&self) -> String {
        "packed i8".into()
    }
}
