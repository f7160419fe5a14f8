//! `conv` and `deconv`, their one-dimensional forms, and `conv3d`.

mod int8;
mod stream;

use super::epilogue::{Epilogue, ForwardApi};
use super::int8::parse_dtype;
use super::window::{PADDING_MODES, SlidingWindow, SpatialRank};
use super::{DistributedWorkload, Problem, Workload};
use crate::accuracy::Accuracy;
use crate::data::{LayerRotation, copy_aligned, create_nan_output, generate_weights};
use crate::data::{product, random, unravel};
use crate::keys::Keys;
use anyhow::{Result, ensure};
use cluster::{DistributedConv2d, World};
use conv::kind::{Dim1, Dim2, Dim3, Direction, Forward, Rank, Transposed};
use conv::{Algorithm, Conv, ConvBuilder, Images, ImagesBuf, Isa, PaddingMode, Shape, VolumeShape};
use std::num::NonZero;
use test_support::reference::{Sum, Tensor, VolumeConvolution};
use tilework_core::memory::Buffer;

/// A convolution layer and its input. Shapes have three spatial axes, of which a layer of lower
/// rank uses the last.
#[derive(Clone)]
struct ConvCase {
    rank: SpatialRank,
    window: SlidingWindow,
    settings: VolumeConvolution,
    /// In PyTorch's order.
    weight_shape: [usize; 5],
    output_channels: usize,
    /// Over the whole batch.
    output_pixels: f64,
    padding_mode: PaddingMode,
    algorithm: Option<Algorithm>,
    batch_hint: usize,
    epilogue: Epilogue,
    is_int8: bool,
    is_cold: bool,
    /// If set, the layer runs as a stream, on chunks of this many frames.
    chunk_len: Option<NonZero<usize>>,
    /// With `--ranks`, whether each rank has its partition of the batch locally.
    is_resident: bool,
}

pub(super) fn parse(
    keys: &mut Keys,
    rank: SpatialRank,
    is_transposed: bool,
) -> Result<Box<dyn Problem>> {
    let mut window = SlidingWindow::parse(keys, rank)?;
    let [k, group_inputs, r, s] = window.parse_weight_shape(keys)?;
    let (mut settings, t) = (window.to_volume_settings(), window.depth.kernel);
    let mut padding_mode = PaddingMode::Zeros;
    let (weight_shape, output_pixels) = if is_transposed {
        let output_pad = keys.parse_optional("output_pad")?.unwrap_or(0);
        let output_padding = [0, if rank == SpatialRank::One { 0 } else { output_pad }, output_pad];
        settings.output_padding = Some(output_padding);
        let weight_shape = [window.input.shape[1], k / settings.groups, t, r, s];
        (weight_shape, window.count_transposed_outputs(output_padding)?)
    } else {
        (padding_mode, settings.edge) = keys.parse_choice("pad_mode", PADDING_MODES)?;
        ([k, group_inputs, t, r, s], window.count_windows()?)
    };
    let batch_hint = keys.parse_optional("batch_hint")?.unwrap_or(window.input.shape[0]);
    let epilogue = Epilogue::parse(keys)?;
    let is_int8 = parse_dtype(keys, &epilogue)?;
    ensure!(!is_int8 || rank < SpatialRank::Three, "conv3d has no dtype=int8");
    let is_cold = keys.parse_flag("cold")?;
    let chunk_len = if rank == SpatialRank::One { keys.parse_optional("chunk")? } else { None };
    let is_one_sequence = window.input.shape[0] == 1 && !window.input.is_nchw;
    ensure!(
        chunk_len.is_none()
            || (is_one_sequence && epilogue.api == ForwardApi::Into && !is_int8 && !is_cold),
        "chunk requires n=1, and the defaults of layout, residual, api, cold and dtype"
    );
    Ok(Box::new(ConvCase {
        rank,
        window,
        settings,
        weight_shape,
        output_channels: k,
        output_pixels,
        padding_mode,
        algorithm: keys.parse_optional("algorithm")?,
        batch_hint,
        epilogue,
        is_int8,
        is_cold,
        chunk_len,
        is_resident: keys.parse_flag("resident")?,
    }))
}

/// Converts a case's three-axis shapes and settings to the types that a layer of this rank takes.
trait CaseRank: Rank<Shape: Send> {
    fn create_builder<'a, D: Direction>(
        case: &ConvCase,
        weights: &'a [f32],
    ) -> ConvBuilder<'a, Self, D>;

    fn to_size(size: [usize; 3]) -> Self::Size;

    fn to_shape(ncdhw: [usize; 5]) -> Self::Shape;
}

impl CaseRank for Dim1 {
    fn create_builder<'a, D: Direction>(
        case: &ConvCase,
        weights: &'a [f32],
    ) -> ConvBuilder<'a, Self, D> {
        let VolumeConvolution { stride, dilation, padding, .. } = case.settings;
        let ([k, c, _, _, s], [_, _, left, _, _, right]) = (case.weight_shape, padding);
        let builder = Conv::<Self, D>::builder(weights, [k, c, s]);
        builder.stride(stride[2]).dilation(dilation[2]).padding([left, right])
    }

    fn to_size([_, _, width]: [usize; 3]) -> usize {
        width
    }

    fn to_shape(ncdhw: [usize; 5]) -> Shape {
        Dim2::to_shape(ncdhw)
    }
}

impl CaseRank for Dim2 {
    fn create_builder<'a, D: Direction>(
        case: &ConvCase,
        weights: &'a [f32],
    ) -> ConvBuilder<'a, Self, D> {
        let (settings, [k, c, _, r, s]) = (case.window.settings, case.weight_shape);
        let builder = Conv::<Self, D>::builder(weights, [k, c, r, s]);
        builder.stride(settings.stride).dilation(settings.dilation).padding(settings.padding)
    }

    fn to_size([_, size @ ..]: [usize; 3]) -> [usize; 2] {
        size
    }

    fn to_shape([batch, channels, _, height, width]: [usize; 5]) -> Shape {
        Shape { batch, height, width, channels }
    }
}

impl CaseRank for Dim3 {
    fn create_builder<'a, D: Direction>(
        case: &ConvCase,
        weights: &'a [f32],
    ) -> ConvBuilder<'a, Self, D> {
        let VolumeConvolution { stride, dilation, padding, .. } = case.settings;
        let builder = Conv::<Self, D>::builder(weights, case.weight_shape);
        builder.stride(stride).dilation(dilation).padding(padding)
    }

    fn to_size(size: [usize; 3]) -> [usize; 3] {
        size
    }

    fn to_shape([batch, channels, depth, height, width]: [usize; 5]) -> VolumeShape {
        VolumeShape { batch, depth, height, width, channels }
    }
}

impl ConvCase {
    /// `[n, c, d, h, w]`.
    fn input_shape(&self) -> [usize; 5] {
        let [n, c, h, w] = self.window.input.shape;
        [n, c, self.window.depth.len, h, w]
    }

    /// `[n, k, d, h, w]`.
    fn output_shape(&self) -> [usize; 5] {
        self.settings.output_shape(self.input_shape(), self.weight_shape)
    }

    /// The channel of the output at `index`, and its sum in f64.
    fn compute_sum(&self, x: &[f32], weights: &[f32], index: usize) -> (usize, Sum) {
        let to_channels_last = |[n, c, d, h, w]: [usize; 5]| [n, d, h, w, c];
        let (x, position) = if self.window.input.is_nchw {
            (Tensor::ncdhw(x, self.input_shape()), unravel(index, self.output_shape()))
        } else {
            let [n, z, y, column, k] = unravel(index, to_channels_last(self.output_shape()));
            (Tensor::ndhwc(x, to_channels_last(self.input_shape())), [n, k, z, y, column])
        };
        (position[1], self.settings.at(x, Tensor::ncdhw(weights, self.weight_shape), position))
    }

    fn input_size<R: CaseRank>(&self) -> R::Size {
        let [_, _, size @ ..] = self.input_shape();
        R::to_size(size)
    }

    fn generate_parameters(&self) -> Parameters {
        let len = self.weight_shape.iter().product();
        Parameters {
            weights: generate_weights(len, len / self.output_channels, 2),
            bias: self.epilogue.generate_bias(self.output_channels),
        }
    }

    /// Applies the settings that forward and transposed layers have in common.
    fn configure_builder<'a, R: CaseRank, D: Direction>(
        &self,
        parameters: &'a Parameters,
        isa: Isa,
    ) -> ConvBuilder<'a, R, D> {
        let mut builder = R::create_builder(self, &parameters.weights);
        if let Some(bias) = &parameters.bias {
            builder = builder.bias(bias);
        }
        self.configure_algorithm(builder, isa)
    }

    /// Applies the settings that f32 and int8 layers of every rank have in common.
    fn configure_algorithm<'a, R: Rank, D: Direction, Q>(
        &self,
        builder: ConvBuilder<'a, R, D, Q>,
        isa: Isa,
    ) -> ConvBuilder<'a, R, D, Q> {
        let mut builder = builder.batch_hint(self.batch_hint);
        if let Some(algorithm) = self.algorithm {
            builder = builder.algorithm(algorithm);
        }
        builder.groups(self.settings.groups).activation(self.epilogue.activation()).isa(isa)
    }

    fn build_forward<R: CaseRank>(&self, isa: Isa) -> Result<Box<dyn Workload>> {
        self.build_workload::<R, Forward>(|parameters| {
            self.configure_builder(parameters, isa).padding_mode(self.padding_mode)
        })
    }

    fn build_transposed<R: CaseRank>(
        &self,
        isa: Isa,
        output_pad: usize,
    ) -> Result<Box<dyn Workload>> {
        self.build_workload::<R, Transposed>(|parameters| {
            self.configure_builder(parameters, isa).output_padding(output_pad)
        })
    }

    fn build_workload<R: CaseRank, D: Direction>(
        &self,
        configure: impl Fn(&Parameters) -> ConvBuilder<'_, R, D>,
    ) -> Result<Box<dyn Workload>> {
        let (parameters, size) = (self.generate_parameters(), self.input_size::<R>());
        let build_layer = || {
            let layer = configure(&parameters).build()?;
            layer.prepare(size)?;
            Ok(layer)
        };
        let layers = LayerRotation::new(self.is_cold, build_layer, Conv::packed_bytes)?;
        Ok(Box::new(SingleProcess {
            algorithm: layers.first().algorithm_in_layout(size, self.window.input.layout())?,
            algorithms: layers.first().algorithms(size)?,
            operands: Operands::new(self.clone(), parameters)?,
            layers,
            allocated: None,
        }))
    }
}

impl Problem for ConvCase {
    fn estimate_bytes(&self) -> f64 {
        let inputs = product(&self.input_shape());
        let outputs = self.output_channels as f64 * self.output_pixels;
        // Winograd-transformed weights are several times the size of the originals.
        4.0 * (2.0 * inputs + 3.0 * outputs + 10.0 * product(&self.weight_shape))
    }

    fn count_operations(&self) -> f64 {
        let [n, _, d, h, w] = self.input_shape();
        let is_transposed = self.settings.output_padding.is_some();
        let window_count = if is_transposed { product(&[n, d, h, w]) } else { self.output_pixels };
        2.0 * window_count * product(&self.weight_shape)
    }

    fn build(&self, isa: Isa) -> Result<Box<dyn Workload>> {
        match (self.rank, self.settings.output_padding) {
            _ if self.is_int8 => self.build_int8(isa),
            _ if let Some(chunk_len) = self.chunk_len => self.build_stream(isa, chunk_len.get()),
            (SpatialRank::One, None) => self.build_forward::<Dim1>(isa),
            (SpatialRank::Two, None) => self.build_forward::<Dim2>(isa),
            (SpatialRank::Three, _) => self.build_forward::<Dim3>(isa),
            (SpatialRank::One, Some([.., pad])) => self.build_transposed::<Dim1>(isa, pad),
            (SpatialRank::Two, Some([.., pad])) => self.build_transposed::<Dim2>(isa, pad),
        }
    }

    fn build_distributed<'w>(
        &self,
        isa: Isa,
        world: &'w World,
    ) -> Result<Box<dyn DistributedWorkload + 'w>> {
        let is_conv2d = self.rank == SpatialRank::Two && self.settings.output_padding.is_none();
        let is_supported = is_conv2d && self.epilogue.api == ForwardApi::Into && !self.is_cold;
        ensure!(
            is_supported && !self.is_int8,
            "--ranks takes conv cases without residual, api, cold or dtype"
        );
        let (parameters, size) = (self.generate_parameters(), self.input_size::<Dim2>());
        let builder = self.configure_builder(&parameters, isa).padding_mode(self.padding_mode);
        let layer = DistributedConv2d::build(world, builder)?;
        layer.local().prepare(size)?;
        let algorithm = layer.local().algorithm_in_layout(size, self.window.input.layout())?;
        let mut local_case = self.clone();
        let batch = &mut local_case.window.input.shape[0];
        *batch = super::count_local_samples(world, *batch, self.is_resident);
        Ok(Box::new(Distributed {
            operands: Operands::new(local_case, parameters)?,
            layer,
            algorithm,
        }))
    }
}

struct Parameters {
    weights: Vec<f32>,
    bias: Option<Vec<f32>>,
}

struct Operands {
    case: ConvCase,
    parameters: Parameters,
    /// `[n, k, d, h, w]`.
    output_shape: [usize; 5],
    x: Buffer,
    y: Buffer,
    /// Empty if the case has no residual.
    residual: Vec<f32>,
}

impl Operands {
    fn new(case: ConvCase, parameters: Parameters) -> Result<Self> {
        let output_shape = case.output_shape();
        let x = copy_aligned(random(case.input_shape().iter().product(), 1))?;
        let y = copy_aligned(create_nan_output(output_shape.iter().product()))?;
        let residual = case.epilogue.generate_residual(y.len());
        Ok(Self { case, parameters, output_shape, x, y, residual })
    }

    fn measure_accuracy(&self, output: &[f32]) -> Accuracy {
        let Self { case, parameters, .. } = self;
        Accuracy::from_samples(output, |index| {
            let (channel, sum) = case.compute_sum(&self.x, &parameters.weights, index);
            let bias = parameters.bias.as_ref().map(|bias| bias[channel]);
            case.epilogue.compute_reference(sum, bias, self.residual.get(index).copied())
        })
    }
}

struct SingleProcess<R: Rank, D: Direction> {
    operands: Operands,
    layers: LayerRotation<Conv<R, D>>,
    algorithm: Algorithm,
    algorithms: Vec<Algorithm>,
    /// The last result of `forward`.
    allocated: Option<ImagesBuf<f32, R::Shape>>,
}

impl<R: CaseRank, D: Direction> Workload for SingleProcess<R, D> {
    fn call(&mut self) -> Result<()> {
        let Operands { case, output_shape, x, y, residual, .. } = &mut self.operands;
        let (layer, layout) = (self.layers.advance(), case.window.input.layout());
        let x = Images::new(x, R::to_shape(case.input_shape()), layout)?;
        if let Some(make_residual) = case.epilogue.api.residual() {
            let residual = Images::new(residual, R::to_shape(*output_shape), layout)?;
            layer.forward_residual_into(x, make_residual(residual), &mut y[..])?;
        } else if case.epilogue.api == ForwardApi::Allocating {
            self.allocated = None; // frees the previous result first, as an application would
            self.allocated = Some(layer.forward(x)?);
        } else {
            layer.forward_into(x, &mut y[..])?;
        }
        Ok(())
    }

    fn algorithm(&self) -> String {
        self.algorithm.to_string()
    }

    fn pack_seconds(&self) -> f64 {
        self.layers.pack_seconds
    }

    fn measure_accuracy(&self) -> Option<Accuracy> {
        let output = self.allocated.as_ref().map_or(&self.operands.y[..], ImagesBuf::as_slice);
        Some(self.operands.measure_accuracy(output))
    }

    fn list_algorithms(&self) -> Vec<String> {
        self.algorithms.iter().map(Algorithm::to_string).collect()
    }
}

struct Distributed<'w> {
    operands: Operands,
    layer: DistributedConv2d<'w>,
    algorithm: Algorithm,
}

impl DistributedWorkload for Distributed<'_> {
    fn call(&mut self) -> Result<()> {
        let Operands { case, x, y, .. } = &mut self.operands;
        let (x, y) = (case.window.input.view(x)?, &mut y[..]);
        match case.is_resident {
            true => self.layer.forward_resident(x, y)?,
            false => self.layer.forward_into((!y.is_empty()).then_some(x), y)?,
        }
        Ok(())
    }

    fn algorithm(&self) -> String {
        self.algorithm.to_string()
    }

    fn measure_accuracy(&self) -> Option<Accuracy> {
        (!self.operands.y.is_empty()).then(|| self.operands.measure_accuracy(&self.operands.y))
    }
}
