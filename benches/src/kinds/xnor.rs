//! `xnor n= c= h= w= k= r= s=`: a binary convolution. The time includes binarising f32 input.

use super::epilogue::{Epilogue, ForwardApi};
use super::window::{ImageBatch, SlidingWindow, SpatialRank};
use super::{Problem, Workload};
use crate::accuracy::{Accuracy, Reference};
use crate::data::{LayerRotation, product, random};
use crate::keys::Keys;
use crate::peak;
use anyhow::{Result, ensure};
use test_support::reference::{Convolution, Tensor};
use xnor_conv::{
    Activation, BinaryConv2d, BinaryLinear, BitImages, BitImagesBuf, Images, ImagesBuf, Input, Isa,
    Sign,
};

#[derive(Clone, Copy, PartialEq)]
enum DataType {
    F32,
    Dots,
    Bits,
}

#[derive(Clone)]
struct XnorCase {
    window: SlidingWindow,
    /// `[k, c / groups, r, s]`.
    weight_shape: [usize; 4],
    output_pixels: f64,
    input: DataType,
    output: DataType,
    /// Whether the layer computes XNOR-Net's β.
    beta: bool,
    epilogue: Epilogue,
    cold: bool,
}

pub(super) fn parse(keys: &mut Keys) -> Result<Box<dyn Problem>> {
    let mut window = SlidingWindow::parse(keys, SpatialRank::Two)?;
    let (weight_shape, output_pixels) = (window.parse_weight_shape(keys)?, window.count_windows()?);
    let data_types = [("f32", DataType::F32), ("bits", DataType::Bits), ("dots", DataType::Dots)];
    let (input, output) =
        (keys.parse_choice("input", &data_types[..2])?, keys.parse_choice("output", &data_types)?);
    let (beta, epilogue, cold) =
        (keys.parse_flag("beta")?, Epilogue::parse(keys)?, keys.parse_flag("cold")?);
    let has_no_epilogue =
        !beta && epilogue.api == ForwardApi::Into && epilogue.activation() == Activation::Identity;
    ensure!(
        has_no_epilogue || output == DataType::F32,
        "beta, activation, residual and api require output=f32"
    );
    ensure!(!beta || input == DataType::F32, "beta requires input=f32");
    Ok(Box::new(XnorCase {
        window,
        weight_shape,
        output_pixels,
        input,
        output,
        beta,
        epilogue,
        cold,
    }))
}

impl Problem for XnorCase {
    fn estimate_bytes(&self) -> f64 {
        let outputs = self.output_pixels * self.weight_shape[0] as f64;
        // The accuracy check copies the input twice, and the weights and the output once.
        4.0 * (4.0 * (product(&self.window.input.shape) + outputs)
            + 4.0 * product(&self.weight_shape)
            + outputs)
    }

    fn count_operations(&self) -> f64 {
        2.0 * self.output_pixels * product(&self.weight_shape)
    }

    /// The binary micro-kernel's rate on a cache-resident GEMM that is below the parallel threshold.
    fn measure_peak(&self, isa: Isa) -> Result<f64> {
        const ROWS: usize = 32;
        const COLUMNS: usize = 256;
        const WORDS: usize = 63;
        const CALL_COUNT: usize = 50;
        let words = vec![0x1234_5678; COLUMNS * WORDS];
        let bits = |rows| BitImages::new(&words[..rows * WORDS], [rows, 1, 1, 32 * WORDS]);
        let (layer, x) =
            (BinaryLinear::builder_from_bits(bits(COLUMNS)?).isa(isa).build()?, bits(ROWS)?);
        Ok(peak::measure_best_rate(product(&[2, CALL_COUNT, ROWS, COLUMNS, 32 * WORDS]), || {
            for _ in 0..CALL_COUNT {
                layer.signs_into(x, &mut [0; ROWS * COLUMNS / 32]).expect("the shapes match");
            }
        }))
    }

    fn build(&self, isa: Isa) -> Result<Box<dyn Workload>> {
        let SlidingWindow { input, settings, .. } = self.window;
        let weights = random(self.weight_shape.iter().product(), 2);
        let bias = self.epilogue.generate_bias(self.weight_shape[0]);
        let build = || {
            let mut builder = BinaryConv2d::builder(&weights, self.weight_shape)
                .stride(settings.stride)
                .dilation(settings.dilation)
                .padding(settings.padding)
                .groups(settings.groups);
            if let Some(bias) = &bias {
                builder = builder.bias(bias);
            }
            if self.beta {
                builder = builder.mean_input_scale();
            }
            Ok(builder.activation(self.epilogue.activation()).isa(isa).build()?)
        };
        let layers = LayerRotation::new(self.cold, build, BinaryConv2d::packed_bytes)?;

        let layout = input.layout();
        let mut x = ImagesBuf::zeros(input.to_shape(), layout)?;
        x.as_mut_slice().copy_from_slice(&random(input.element_count(), 1));
        let shape = layers.first().output_shape(x.shape())?;
        let mut values = ImagesBuf::zeros(shape, layout)?;
        values.as_mut_slice().fill(f32::NAN);
        Ok(Box::new(Operands {
            case: self.clone(),
            layers,
            weights,
            bias,
            residual: self.epilogue.generate_residual(shape.elements()?),
            packed: Sign::new().forward(&x)?,
            x,
            values,
            dots: ImagesBuf::zeros(shape, layout)?,
            signs: BitImagesBuf::new(shape)?,
        }))
    }
}

struct Operands {
    case: XnorCase,
    layers: LayerRotation<BinaryConv2d>,
    weights: Vec<f32>,
    bias: Option<Vec<f32>>,
    residual: Vec<f32>,
    x: ImagesBuf,
    packed: BitImagesBuf,
    values: ImagesBuf,
    dots: ImagesBuf<i32>,
    signs: BitImagesBuf,
}

impl Workload for Operands {
    fn call(&mut self) -> Result<()> {
        let (layer, api) = (self.layers.advance(), self.case.epilogue.api);
        let x: Input<'_> = if self.case.input == DataType::Bits {
            (&self.packed).into()
        } else {
            (&self.x).into()
        };
        match (self.case.output, api.residual()) {
            (DataType::Dots, _) => layer.dots_into(x, &mut self.dots)?,
            (DataType::Bits, _) => layer.signs_into(x, &mut self.signs)?,
            (_, Some(make_residual)) => {
                let residual =
                    Images::new(&self.residual, self.values.shape(), self.values.layout())?;
                layer.forward_residual_into(x, make_residual(residual), &mut self.values)?;
            }
            _ if api == ForwardApi::Allocating => self.values = layer.forward(x)?,
            _ => layer.forward_into(x, &mut self.values)?,
        }
        Ok(())
    }

    fn algorithm(&self) -> String {
        format!("bits {}", self.layers.first().isa())
    }

    fn pack_seconds(&self) -> f64 {
        self.layers.pack_seconds
    }

    fn measure_accuracy(&self) -> Option<Accuracy> {
        let XnorCase {
            window: SlidingWindow { input, settings, .. },
            weight_shape,
            beta,
            ref epilogue,
            ..
        } = self.case;
        let output =
            ImageBatch { shape: settings.output_shape(input.shape, weight_shape), ..input };
        let map =
            |values: &[f32], f: fn(f32) -> f32| values.iter().copied().map(f).collect::<Vec<_>>();
        let sign = |x| if x < 0.0 { -1.0 } else { 1.0 };
        let (x, weights) = (map(self.x.as_slice(), sign), map(&self.weights, sign));
        let magnitudes = if beta { map(self.x.as_slice(), f32::abs) } else { Vec::new() };
        let window = [1, input.shape[1], weight_shape[2], weight_shape[3]];
        let ones = vec![1.0; window.iter().product()];

        let actual = match self.case.output {
            DataType::F32 => self.values.as_slice().to_vec(),
            DataType::Dots => self.dots.as_slice().iter().map(|&dot| dot as f32).collect(),
            DataType::Bits => self
                .signs
                .view()
                .unpack(self.x.layout())
                .expect("as large as the f32 output")
                .into_vec(),
        };
        Some(Accuracy::from_samples(&actual, |index| {
            let position @ [n, k, row, column] = output.position(index);
            let mut sum =
                settings.at(input.tensor(&x), Tensor::nchw(&weights, weight_shape), position);
            if beta {
                let (dense, ones) =
                    (Convolution { groups: 1, ..settings }, Tensor::nchw(&ones, window));
                let total = dense.at(input.tensor(&magnitudes), ones, [n, 0, row, column]);
                sum = sum.times(total.value / product(&window));
            }
            let bias = self.bias.as_ref().map(|bias| bias[k]);
            let reference =
                epilogue.compute_reference(sum, bias, self.residual.get(index).copied());
            match self.case.output {
                DataType::F32 => reference,
                DataType::Dots => Reference::exact(sum.value),
                DataType::Bits => Reference::exact(sign(reference.value as f32).into()),
            }
        }))
    }
}
