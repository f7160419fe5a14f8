//! `dtype=int8`: u8 inputs and outputs, i8 weights with a scale for each channel, and an i32 bias.

use super::Workload;
use super::epilogue::{Epilogue, ForwardApi};
use crate::accuracy::Accuracy;
use crate::data::LayerRotation;
use crate::keys::Keys;
use anyhow::{Result, ensure};
use gemm_pack::{Activation, Quantization, QuantizedWeights};
use test_support::reference::requantize;
use tilework_core::memory::Buffer;

/// The input's zero point is 0, as after a ReLU.
pub(super) const INPUT_FORMAT: Quantization = Quantization::new(1.0 / 64.0, 0);

/// Parses `dtype`, and returns whether it is `int8`.
pub(super) fn parse_dtype(keys: &mut Keys, epilogue: &Epilogue) -> Result<bool> {
    let is_int8 = keys.parse_choice("dtype", &[("f32", false), ("int8", true)])?;
    let is_supported = matches!(epilogue.activation(), Activation::Identity | Activation::Relu)
        && epilogue.api.residual::<()>().is_none();
    ensure!(!is_int8 || is_supported, "dtype=int8 takes no residual, and no activation but relu");
    Ok(is_int8)
}

/// A layer's weights, bias and output format.
pub(super) struct Parameters {
    values: Vec<i8>,
    scales: Vec<f32>,
    pub bias: Vec<i32>,
    pub output_format: Quantization,
}

impl Parameters {
    /// Draws `len` weights from a normal distribution, and quantises each output channel by its largest.
    /// `get_channel` maps an index to its channel.
    pub fn generate(
        len: usize,
        channel_count: usize,
        get_channel: impl Fn(usize) -> usize,
    ) -> Self {
        /// The root mean square of the inputs, and that of the outputs less their zero point.
        const INPUT_RMS: f32 = 147.0;
        const OUTPUT_RMS: f32 = 40.0;
        let mut rng = fastrand::Rng::with_seed(2);
        let mut draw_normal =
            || (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos();
        let weights: Vec<_> = (0..len).map(|_| draw_normal()).collect();
        let mut scales = vec![f32::MIN_POSITIVE; channel_count];
        for (index, weight) in weights.iter().enumerate() {
            let scale = &mut scales[get_channel(index)];
            *scale = scale.max(weight.abs() / 127.0);
        }
        let quantize =
            |(index, weight): (usize, &f32)| (weight / scales[get_channel(index)]).round() as i8;
        let sum_rms = INPUT_RMS * INPUT_FORMAT.scale * ((len / channel_count) as f32).sqrt();
        Self {
            values: weights.iter().enumerate().map(quantize).collect(),
            bias: (0..channel_count).map(|_| rng.i32(-1000..1000)).collect(),
            output_format: Quantization::new(sum_rms / OUTPUT_RMS, 128),
            scales,
        }
    }

    pub fn weights(&self) -> QuantizedWeights<'_> {
        QuantizedWeights::new(&self.values, &self.scales)
    }
}

/// What the kinds of int8 layer do differently.
pub(super) trait Int8Layer: Send {
    /// Runs the layer into `output`, or returns a new one if there is none.
    fn forward(&self, x: &[u8], output: Option<&mut [u8]>, format: Quantization)
    -> Result<Vec<u8>>;

    /// The channel of the output at `index`, and its sum. The operands are integers.
    fn compute_sum(&self, x: &[f32], weights: &[f32], index: usize) -> (usize, f64);

    fn algorithm(&self) -> String;

    fn list_algorithms(&self) -> Vec<String> {
        Vec::new()
    }
}

pub(super) struct Int8Workload<L> {
    layers: LayerRotation<L>,
    parameters: Parameters,
    epilogue: Epilogue,
    x: Buffer<u8>,
    y: Buffer<u8>,
    /// The last result of `forward`, or empty.
    allocated: Vec<u8>,
}

impl<L: Int8Layer + 'static> Int8Workload<L> {
    pub fn create(
        layers: LayerRotation<L>,
        parameters: Parameters,
        epilogue: &Epilogue,
        [input_len, output_len]: [usize; 2],
    ) -> Result<Box<dyn Workload>> {
        let (mut x, y) =
            (Buffer::zeroed("input", input_len)?, Buffer::zeroed("output", output_len)?);
        fastrand::Rng::with_seed(1).fill(&mut x);
        Ok(Box::new(Self {
            layers,
            parameters,
            epilogue: epilogue.clone(),
            x,
            y,
            allocated: Vec::new(),
        }))
    }
}

impl<L: Int8Layer> Workload for Int8Workload<L> {
    fn call(&mut self) -> Result<()> {
        self.allocated = Vec::new(); // frees the previous result first, as an application would
        let output = (self.epilogue.api == ForwardApi::Into).then_some(&mut self.y[..]);
        self.allocated =
            self.layers.advance().forward(&self.x, output, self.parameters.output_format)?;
        Ok(())
    }

    fn algorithm(&self) -> String {
        self.layers.first().algorithm()
    }

    fn pack_seconds(&self) -> f64 {
        self.layers.pack_seconds
    }

    /// The error is in steps of the output.
    fn measure_accuracy(&self) -> Option<Accuracy> {
        let Parameters { values, scales, bias, output_format } = &self.parameters;
        let output = if self.allocated.is_empty() { &self.y[..] } else { &self.allocated };
        let x: Vec<_> = self.x.iter().copied().map(f32::from).collect();
        let weights: Vec<_> = values.iter().copied().map(f32::from).collect();
        let zero_point = output_format.zero_point.into();
        let min = if self.epilogue.activation() == Activation::Relu { zero_point } else { 0 };
        let errors = Accuracy::sample_indices(output.len()).map(|index| {
            let (channel, sum) = self.layers.first().compute_sum(&x, &weights, index);
            let factor = INPUT_FORMAT.scale * scales[channel] / output_format.scale;
            let expected =
                requantize(sum as i64 + i64::from(bias[channel]), factor, zero_point, min..=255);
            expected.abs_diff(output[index].into())
        });
        Some(Accuracy { error: errors.max()?.into(), bound: 0.0 })
    }

    fn list_algorithms(&self) -> Vec<String> {
        self.layers.first().list_algorithms()
    }
}
