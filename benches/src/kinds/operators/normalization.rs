//! `norm op= shape=`, with a scale and a bias, and `softmax_axis op= shape= axis=`.

use super::case::{Forward, Input, OperatorCase, Output, wrap_operator};
use crate::accuracy::{Accuracy, Reference};
use crate::data::random;
use crate::keys::Keys;
use crate::kinds::Problem;
use anyhow::{Result, ensure};
use std::collections::HashMap;
use tilework_ops::{GroupNorm, InstanceNorm, Isa, LayerNorm, RmsNorm, Softmax};

/// PyTorch's default.
const EPSILON: f32 = 1e-5;

#[derive(Clone, Copy, PartialEq)]
enum NormKind {
    Layer,
    Rms,
    Group,
    Instance,
}

#[derive(Clone)]
struct NormCase {
    kind: NormKind,
    shape: Vec<usize>,
    /// The axis of the scale and the bias: the last, or 1 for group and instance normalisation.
    channel_axis: usize,
    /// The groups of channels that have their own statistics.
    group_count: usize,
}

pub(in crate::kinds) fn parse_norm(keys: &mut Keys) -> Result<Box<dyn Problem>> {
    use NormKind::{Group, Instance, Layer, Rms};
    let kinds = [("layer", Layer), ("rms", Rms), ("group", Group), ("instance", Instance)];
    let (kind, shape) = (keys.parse_required_choice("op", &kinds)?, keys.parse_shape("shape")?);
    let is_per_channel = matches!(kind, Group | Instance);
    ensure!(!is_per_channel || shape.len() >= 3, "shape: expected at least 3 axes, got {shape:?}");
    let channel_axis = if is_per_channel { 1 } else { shape.len() - 1 };
    let channels = shape[channel_axis];
    let group_count = match kind {
        Layer | Rms => 1,
        Group => keys.parse_size("groups")?,
        Instance => channels,
    };
    ensure!(
        channels % group_count == 0,
        "groups={group_count} must divide the {channels} channels"
    );
    Ok(NormCase { kind, shape, channel_axis, group_count }.into_problem())
}

impl NormCase {
    /// Generates the scale and the bias. RMS normalisation has no bias.
    fn generate_parameters(&self) -> (Vec<f32>, Vec<f32>) {
        let channels = self.shape[self.channel_axis];
        let bias =
            if self.kind == NormKind::Rms { vec![0.0; channels] } else { random(channels, 3) };
        (random(channels, 2), bias)
    }
}

impl OperatorCase for NormCase {
    fn input_shapes(&self) -> Vec<Vec<usize>> {
        vec![self.shape.clone()]
    }

    fn build(&self, isa: Isa) -> Result<Forward> {
        let (channels, (scale, bias)) = (self.shape[self.channel_axis], self.generate_parameters());
        macro_rules! build {
            ($builder:expr) => {
                wrap_operator!($builder.scale(&scale).epsilon(EPSILON).isa(isa).build()?)
            };
        }
        Ok(match self.kind {
            NormKind::Layer => build!(LayerNorm::builder(&[channels]).bias(&bias)),
            NormKind::Rms => build!(RmsNorm::builder(&[channels])),
            NormKind::Group => build!(GroupNorm::builder(self.group_count, channels).bias(&bias)),
            NormKind::Instance => build!(InstanceNorm::builder(channels).bias(&bias)),
        })
    }

    fn measure_accuracy(&self, inputs: &[Input], output: &Output) -> Accuracy {
        let (x, (scale, bias)) = (&inputs[0].values, self.generate_parameters());
        let channel_stride: usize = self.shape[self.channel_axis + 1..].iter().product();
        let group_len = scale.len() / self.group_count * channel_stride;
        let compute_statistics = |group: usize| {
            let values = x[group * group_len..][..group_len].iter().map(|&x| f64::from(x));
            let is_centered = self.kind != NormKind::Rms;
            let mean =
                if is_centered { values.clone().sum::<f64>() / group_len as f64 } else { 0.0 };
            let variance = values.map(|x| (x - mean).powi(2)).sum::<f64>() / group_len as f64;
            (mean, (variance + f64::from(EPSILON)).sqrt())
        };
        let mut statistics = HashMap::new();
        Accuracy::from_samples(&output.values, |index| {
            let (group, channel) = (index / group_len, index / channel_stride % scale.len());
            let (mean, deviation) =
                *statistics.entry(group).or_insert_with(|| compute_statistics(group));
            let normalized = (f64::from(x[index]) - mean) / deviation;
            Reference::rounded(normalized)
                .map(|y| y * f64::from(scale[channel]) + f64::from(bias[channel]))
        })
    }
}

#[derive(Clone)]
struct SoftmaxCase {
    is_log: bool,
    shape: Vec<usize>,
    axis: usize,
}

pub(in crate::kinds) fn parse_softmax(keys: &mut Keys) -> Result<Box<dyn Problem>> {
    let is_log = keys.parse_required_choice("op", &[("softmax", false), ("log_softmax", true)])?;
    let (shape, axis) = (keys.parse_shape("shape")?, keys.parse_required("axis")?);
    ensure!(axis < shape.len(), "axis={axis} is out of range for shape {shape:?}");
    Ok(SoftmaxCase { is_log, shape, axis }.into_problem())
}

impl OperatorCase for SoftmaxCase {
    fn input_shapes(&self) -> Vec<Vec<usize>> {
        vec![self.shape.clone()]
    }

    fn build(&self, isa: Isa) -> Result<Forward> {
        Ok(wrap_operator!(
            Softmax::builder(self.axis.cast_signed()).log(self.is_log).isa(isa).build()?
        ))
    }

    fn measure_accuracy(&self, inputs: &[Input], output: &Output) -> Accuracy {
        let (x, len) = (&inputs[0].values, self.shape[self.axis]);
        let stride: usize = self.shape[self.axis + 1..].iter().product();
        let mut sums = HashMap::new();
        Accuracy::from_samples(&output.values, |index| {
            let start = index - index / stride % len * stride;
            // The inputs are too small for `exp` to overflow, so no maximum is subtracted.
            let powers = x[start..].iter().step_by(stride).take(len).map(|&x| f64::from(x).exp());
            let sum: f64 = *sums.entry(start).or_insert_with(|| powers.sum());
            let log_probability = f64::from(x[index]) - sum.ln();
            Reference::rounded(if self.is_log { log_probability } else { log_probability.exp() })
        })
    }
}
