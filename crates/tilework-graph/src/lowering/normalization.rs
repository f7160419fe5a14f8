//! Normalization layers.

use super::emit::Lowering;
use super::pooling::Statistic;
use super::view::{View, resolve_axis};
use crate::graph::{Pooling, Window, WindowPadding};
use crate::program::Kernel;
use tilework_core::{Error, Result};
use tilework_ops::{Binary, GroupNorm, LayerNorm, MAX_RANK, RmsNorm, Unary};

/// Whether a normalization subtracts the mean.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Centering {
    Mean,
    None,
}

/// Builds a normalization of `tilework-ops` with optional parameters, as a kernel.
macro_rules! create_kernel {
    ($name:literal, $builder:expr, $epsilon:expr, $scale:expr, $bias:expr, $shape:expr) => {{
        let builder = $builder.epsilon($epsilon);
        let builder = if let Some(scale) = &$scale { builder.scale(scale) } else { builder };
        let builder = if let Some(bias) = &$bias { builder.bias(bias) } else { builder };
        let (layer, shape) = (builder.build()?, $shape);
        Kernel::other($name, move |operands| {
            layer.forward_into(operands.input_tensor(0, &shape)?, operands.output(0))
        })
    }};
}

impl Lowering {
    pub(super) fn normalize_batch(
        &mut self,
        x: View,
        mut parameters: [View; 4],
        epsilon: f32,
    ) -> Result<View> {
        x.check_rank("input", 2..=MAX_RANK)?;
        let mut shape = vec![1; x.rank() - 1];
        shape[0] = x.shape[1];
        for parameter in &mut parameters {
            *parameter = self.reshape(*parameter, &shape)?;
        }
        let [scale, bias, mean, variance] = parameters;
        let variance = self.binary_scalar(Binary::Add, variance, epsilon)?;
        let deviation = self.unary(Unary::Sqrt, variance)?;
        let scale = self.binary(Binary::Div, scale, deviation)?;
        let scaled_mean = self.binary(Binary::Mul, mean, scale)?;
        let shift = self.binary(Binary::Sub, bias, scaled_mean)?;
        self.scale_and_shift(x, Some(scale), Some(shift))
    }

    /// Normalizes over the axes from `axis` on.
    pub(super) fn normalize_last_axes(
        &mut self,
        x: View,
        axis: i64,
        affine: [Option<View>; 2],
        centering: Centering,
        epsilon: f32,
    ) -> Result<View> {
        let axes: Vec<_> = (resolve_axis(axis, x.rank())?..x.rank()).collect();
        self.normalize_axes(x, &axes, affine, centering, epsilon)
    }

    /// `axes` are consecutive. If there is a scale or a bias, they are the last ones.
    pub(super) fn normalize_axes(
        &mut self,
        x: View,
        axes: &[usize],
        [scale, bias]: [Option<View>; 2],
        centering: Centering,
        epsilon: f32,
    ) -> Result<View> {
        if x.len() == 0 {
            return Ok(x);
        }
        let x = self.move_inwards(x, axes)?;
        let line_shape = &x.shape[axes[0]..][..axes.len()];
        let is_fusable = |parameter: &View| {
            self.find_constant(parameter).is_some() && parameter.shape[..] == *line_shape
        };
        let are_fused = [scale, bias].iter().flatten().all(is_fusable);
        let mut read = |parameter: Option<View>| {
            parameter.filter(|_| are_fused).map(|view| self.read::<f32>(view)).transpose()
        };
        let (scales, biases) = (read(scale)?, read(bias)?);
        let kernel = match centering {
            Centering::Mean => create_kernel!(
                "LayerNorm",
                LayerNorm::builder(line_shape),
                epsilon,
                scales,
                biases,
                x.memory_shape()
            ),
            Centering::None => create_kernel!(
                "RmsNorm",
                RmsNorm::builder(line_shape),
                epsilon,
                scales,
                biases,
                x.memory_shape()
            ),
        };
        let y = self.emit_like(kernel, x)?;
        if are_fused { Ok(y) } else { self.scale_and_shift(y, scale, bias) }
    }

    /// Without `groups`, each channel is one.
    pub(super) fn normalize_groups(
        &mut self,
        x: View,
        affine: [Option<View>; 2],
        groups: Option<usize>,
        epsilon: f32,
    ) -> Result<View> {
        x.check_rank("input", 2..=MAX_RANK)?;
        if x.len() == 0 {
            return Ok(x);
        }
        let channels = x.shape[1];
        let (x, layout) = self.arrange_images(x)?;
        let [scales, biases] =
            affine.map(|parameter| parameter.map(|view| self.read::<f32>(view)).transpose());
        let (scales, biases) = (scales?, biases?);
        let builder = GroupNorm::builder(groups.unwrap_or(channels), channels).layout(layout);
        let kernel =
            create_kernel!("GroupNorm", builder, epsilon, scales, biases, x.memory_shape());
        self.emit_like(kernel, x)
    }

    pub(super) fn standardize_groups(
        &mut self,
        x: View,
        output_shape: Option<View>,
        groups: usize,
        epsilon: f32,
    ) -> Result<View> {
        x.check_rank("input", 1..=MAX_RANK)?;
        let images = match x.shape.get(1) {
            Some(channels) if channels.is_multiple_of(groups) => x,
            _ => self.reshape(x, &[x.shape[0], groups, x.len() / x.shape[0].max(1) / groups])?,
        };
        let y = self.normalize_groups(images, [None; 2], Some(groups), epsilon)?;
        match output_shape {
            Some(shape) => self.reshape_with_placeholders(y, shape, false),
            None => self.reshape(y, &x.shape),
        }
    }

    /// `x / (bias + alpha · mean(x²))^beta`, with the mean over `size` neighbouring channels.
    pub(super) fn normalize_local_response(
        &mut self,
        x: View,
        size: usize,
        [alpha, beta, bias]: [f32; 3],
    ) -> Result<View> {
        x.check_rank("input", 2..=MAX_RANK)?;
        let before =
            size.checked_sub(1).ok_or_else(|| Error::invalid("size", "at least 1", 0))? / 2;
        if x.len() == 0 {
            return Ok(x);
        }
        let x = self.move_inwards(x, &[1])?;
        let squares = self.binary(Binary::Mul, x, x)?;
        let lines =
            self.reshape(squares.transpose(x.order())?, &[x.len() / x.shape[1], 1, x.shape[1]])?;
        let window = Window {
            padding: WindowPadding::Explicit(vec![before, size - 1 - before]),
            ..Window::default()
        };
        let means = self.lower_pooling(
            lines,
            &Pooling { kernel: vec![size], window, ceil_mode: false },
            Statistic::Average { count_include_pad: true },
            None,
        )?;
        let means = x.with_tensor(means.tensor);
        let scaled = self.scale(means, alpha)?;
        let base = self.binary_scalar(Binary::Add, scaled, bias)?;
        let divisor = self.binary_scalar(Binary::Pow, base, beta)?;
        self.binary(Binary::Div, x, divisor)
    }
}
