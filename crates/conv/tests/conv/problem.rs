//! A case with its data: building its layer, running it, and its f64 result.

use crate::case::Case;
use crate::layer::{AnyPadding, Layer, LayerSettings};
use conv::{Algorithm, BatchNorm, Isa, Layout, PaddingMode, Weights};
use test_support::epilogue::EpilogueReference;
use test_support::images::GuardedImages;
use test_support::reference::{Edge, Sum, Tensor, VolumeConvolution, indices};
use test_support::{Guarded, assert_close, random, random_in};

/// Winograd's error bound, as a fraction of a sample's largest sum.
pub const WINOGRAD_BOUND: f64 = 3e-5;
const EPSILON: f32 = 1e-3;

/// One way to run a layer.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub isa: Isa,
    /// The forced algorithm.
    pub algorithm: Option<Algorithm>,
}

impl Default for Variant {
    fn default() -> Self {
        Self { isa: Isa::best(), algorithm: None }
    }
}

/// Which of a layer's Winograd tiles to test.
#[derive(Clone, Copy, Debug)]
pub enum Tiles {
    All,
    /// The three with the most outputs.
    Largest,
    /// The one at this index, modulo their number.
    One(usize),
}

/// On each instruction set, the automatic choice and others of the algorithms that can be forced.
/// `list_algorithms` gives those, and the choice.
pub fn select_variants(
    tiles: Tiles,
    list_algorithms: impl Fn(Isa) -> (Vec<Algorithm>, Algorithm),
) -> Vec<Variant> {
    let variants = Isa::available().flat_map(|isa| {
        let (algorithms, chosen) = list_algorithms(isa);
        let (mut winograd, mut forced): (Vec<_>, Vec<_>) =
            algorithms.into_iter().partition(is_winograd);
        match tiles {
            Tiles::All if !test_support::is_reduced_effort() => forced.append(&mut winograd),
            Tiles::All => forced.extend(winograd.pop()),
            Tiles::Largest => {
                winograd.sort_by_key(|algorithm| match algorithm {
                    Algorithm::Winograd { tile: [rows, columns] } => rows * columns,
                    _ => 0,
                });
                forced.extend(winograd.into_iter().rev().take(3));
            }
            Tiles::One(index) => forced.extend(winograd.get(index % winograd.len().max(1))),
        }
        forced.retain(|&algorithm| algorithm != chosen);
        forced.into_iter().map(Some).chain([None]).map(move |algorithm| Variant { isa, algorithm })
    });
    variants.collect()
}

pub fn to_padding_mode(edge: Edge) -> PaddingMode {
    match edge {
        Edge::Zeros => PaddingMode::Zeros,
        Edge::Reflect => PaddingMode::Reflect,
        Edge::Replicate => PaddingMode::Replicate,
        Edge::Circular => PaddingMode::Circular,
    }
}

/// All tensors are in PyTorch's order.
pub struct Problem {
    pub case: Case,
    pub x: Vec<f32>,
    pub weights: Vec<f32>,
    pub residual: Vec<f32>,
    pub epilogue: EpilogueReference,
    /// The scale, bias, mean and variance.
    batch_norm: [Vec<f32>; 4],
    output_scale: Vec<f32>,
}

impl Problem {
    pub fn new(case: Case) -> Self {
        let generate = |shape: [usize; 5], seed| random(shape.iter().product(), seed);
        let [scale, bias, mean, output_scale] =
            [4, 5, 6, 8].map(|seed| random(case.output_channels, seed));
        Self {
            x: generate(case.input_shape, 1),
            weights: generate(case.weight_shape(), 2),
            residual: generate(case.output_shape(), 3),
            epilogue: case.epilogue.generate_reference(case.output_channels),
            batch_norm: [scale, bias, mean, random_in(0.2..2.0, case.output_channels, 7)],
            output_scale,
            case,
        }
    }

    /// On each instruction set, the automatic choice and each other algorithm that can be forced.
    pub fn list_variants(&self, tiles: Tiles) -> Vec<Variant> {
        select_variants(tiles, |isa| {
            let (layer, size) = (self.build(Variant { isa, algorithm: None }), self.case.size());
            (layer.algorithms(size).unwrap(), layer.algorithm(size, Layout::Nhwc).unwrap())
        })
    }

    /// Calls `build` with the layer's settings.
    pub fn with_settings<T>(
        &self,
        Variant { isa, algorithm }: Variant,
        build: impl FnOnce(&LayerSettings<'_>) -> T,
    ) -> T {
        let VolumeConvolution { stride, dilation, padding, edge, groups, output_padding } =
            self.case.settings;
        let (weights, weight_shape) = self.case.reorder_weights(&self.weights);
        let [scale, bias, mean, variance] = &self.batch_norm;
        build(&LayerSettings {
            weights: Weights::F32(&Guarded::new(&weights, self.case.storages[0].guard)),
            precision: None,
            weight_shape,
            order: self.case.order,
            stride,
            dilation,
            padding: AnyPadding::Explicit(padding),
            padding_mode: to_padding_mode(edge),
            output_padding,
            groups,
            bias: self.epilogue.bias.as_deref(),
            batch_norm: self.case.has_batch_norm.then_some(BatchNorm {
                scale,
                bias,
                mean,
                variance,
                epsilon: EPSILON,
            }),
            output_scale: self.case.has_output_scale.then_some(&self.output_scale),
            activation: self.epilogue.activation.clone(),
            isa,
            algorithm,
        })
    }

    pub fn build(&self, variant: Variant) -> Box<dyn Layer> {
        self.with_settings(variant, |settings| settings.build()).unwrap()
    }

    /// Passes the prepared call to `invoke`, and returns the output afterwards. The output starts as
    /// NaN, unless it is the residual.
    pub fn run_with(
        &self,
        layer: &dyn Layer,
        invoke: impl FnOnce(&mut (dyn FnMut() -> conv::Result<()> + Send)),
    ) -> Vec<f32> {
        let (Case { input_shape, storages, .. }, shape) = (&self.case, self.case.output_shape());
        let x = GuardedImages::stack_slices(&self.x, *input_shape, storages[0]);
        let initial_output = if self.epilogue.reads_output() { &self.residual[..] } else { &[] };
        let mut output = GuardedImages::stack_slices(initial_output, shape, storages[1]);
        let residual = self
            .case
            .epilogue
            .residual
            .map(|_| GuardedImages::stack_slices(&self.residual, shape, storages[2]));
        let residual =
            residual.as_ref().and_then(|tensor| self.epilogue.residual(tensor.volumes(shape[2])));
        invoke(&mut || {
            layer.forward_into(x.volumes(input_shape[2]), residual, output.volumes_mut(shape[2]))
        });
        output.into_values()
    }

    pub fn run(&self, layer: &dyn Layer) -> Vec<f32> {
        self.run_with(layer, |call| call().unwrap())
    }

    /// Each output's sum of products, before the bias.
    pub fn compute_sums(&self) -> Vec<Sum> {
        let weights = Tensor::ncdhw(&self.weights, self.case.weight_shape());
        self.case.settings.all(Tensor::ncdhw(&self.x, self.case.input_shape), weights)
    }

    /// Each output and its tolerance. `extra_errors` has, for each sample, the error that its sums may
    /// have beyond the dot-product bound.
    pub fn compute_expected(&self, sums: &[Sum], extra_errors: &[f64]) -> Vec<(f64, f64)> {
        let outputs = indices(self.case.output_shape()).zip(sums).zip(&self.residual);
        let expected = outputs.map(|(([sample, channel, ..], &sum), &residual)| {
            let (mut sum, mut extra_error) =
                (self.epilogue.add_bias(sum, channel), extra_errors[sample]);
            if self.case.has_batch_norm {
                let [scale, bias, mean, variance] =
                    self.batch_norm.each_ref().map(|values| f64::from(values[channel]));
                let factor = scale / (variance + f64::from(EPSILON)).sqrt();
                (sum, extra_error) =
                    (sum.plus(-mean).times(factor).plus(bias), extra_error * factor.abs());
            }
            if self.case.has_output_scale {
                let factor = f64::from(self.output_scale[channel]);
                (sum, extra_error) = (sum.times(factor), extra_error * factor.abs());
            }
            self.epilogue.compute_expected(sum, extra_error, channel, residual)
        });
        expected.collect()
    }

    /// Compares all variants with f64.
    pub fn check(&self, tiles: Tiles) {
        self.check_variants(&self.list_variants(tiles));
    }

    /// Compares `variants` with f64, and asserts that each forced algorithm is the one that runs.
    pub fn check_variants(&self, variants: &[Variant]) {
        let sums = self.compute_sums();
        let samples = sums.chunks(self.case.output_shape()[1..].iter().product());
        let winograd_errors: Vec<_> =
            samples.map(|sums| WINOGRAD_BOUND * compute_error_scale(sums)).collect();
        let direct_expected = self.compute_expected(&sums, &vec![0.0; winograd_errors.len()]);
        let winograd_expected = self.compute_expected(&sums, &winograd_errors);
        for &variant in variants {
            let layer = self.build(variant);
            let is_pointwise = variant.algorithm == Some(Algorithm::PointwiseNchw);
            let layout = if is_pointwise { self.case.storages[0].layout } else { Layout::Nhwc };
            let algorithm = layer.algorithm(self.case.size(), layout).unwrap();
            match (variant.algorithm.unwrap_or(algorithm), algorithm) {
                // A few random filters may be concentrated in one tap, which rules out the largest tiles.
                (Algorithm::Winograd { tile: forced }, Algorithm::Winograd { tile })
                    if self.case.input_shape[1] <= 4 * self.case.settings.groups =>
                {
                    assert!(tile[0] <= forced[0] && tile[1] <= forced[1], "{tile:?}, {forced:?}")
                }
                (forced, _) => assert_eq!(forced, algorithm),
            }
            let expected =
                if is_winograd(&algorithm) { &winograd_expected } else { &direct_expected };
            assert_close(
                &self.run(&*layer),
                expected.iter().copied(),
                (variant.isa, algorithm, &self.case),
            );
        }
    }
}

pub fn is_winograd(algorithm: &Algorithm) -> bool {
    matches!(algorithm, Algorithm::Winograd { .. })
}

/// The scale of Winograd's error: the largest sum, or the largest Σ|w||x| if there are so few sums
/// that all may have cancelled.
fn compute_error_scale(sums: &[Sum]) -> f64 {
    let has_few_sums = sums.iter().filter(|sum| sum.terms > 0).count() < 64;
    sums.iter()
        .map(|sum| if has_few_sums { sum.magnitude } else { sum.value.abs() })
        .fold(0.0, f64::max)
}
