//! Operators that change the size of an image: resizing, padding and block moves.

use super::emit::Lowering;
use super::quantization::{Formats, get_output_type, select_formats};
use super::view::{View, list_axes, replace_len, resolve_axes};
use crate::graph::{AspectRatio, Resizing};
use crate::program::Kernel;
use crate::tensor::{DataType, Tensor};
use tilework_core::memory::try_collect;
use tilework_core::{Error, Result};
use tilework_ops::{BlockOrder, DepthToSpace, Pad, PaddingMode, Resize, SpaceToDepth, Unary};

/// The direction of a block move.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BlockMove {
    DepthToSpace,
    SpaceToDepth,
}

impl Lowering {
    pub(super) fn resize(
        &mut self,
        x: View,
        [roi, scales, sizes]: [Option<View>; 3],
        settings: &Resizing,
        formats: Formats,
    ) -> Result<View> {
        let axes = resolve_listed_axes(&settings.axes, x.rank())?;
        let (scales, sizes) =
            (scales.filter(|scales| scales.len() > 0), sizes.filter(|sizes| sizes.len() > 0));
        let (mut all_scales, mut all_sizes) = (vec![1.0; x.rank()], x.shape.to_vec());
        let mut builder = Resize::builder(settings.interpolation)
            .nearest_rounding(settings.nearest_rounding)
            .cubic_coefficient(settings.cubic_coefficient)
            .antialias(settings.antialias)
            .exclude_outside(settings.exclude_outside)
            .extrapolation_value(settings.extrapolation_value);
        match (scales, sizes) {
            (Some(scales), None) => {
                check_len("scales", &scales, axes.len())?;
                for (&axis, scale) in axes.iter().zip(self.read::<f32>(scales)?) {
                    // ONNX Runtime rounds this product to f32, so 0.7 · 10 gives 7.
                    (all_scales[axis], all_sizes[axis]) =
                        (scale.into(), (x.shape[axis] as f32 * scale) as usize);
                }
            }
            (None, Some(sizes)) => {
                check_len("sizes", &sizes, axes.len())?;
                let sizes = self.read_lengths("sizes", sizes)?;
                let ratios = axes
                    .iter()
                    .zip(&sizes)
                    .map(|(&axis, &size)| size as f64 / x.shape[axis] as f64);
                let common_scale = match settings.aspect_ratio {
                    AspectRatio::Stretch => None,
                    AspectRatio::NotLarger => ratios.reduce(f64::min),
                    AspectRatio::NotSmaller => ratios.reduce(f64::max),
                };
                for (&axis, size) in axes.iter().zip(sizes) {
                    all_scales[axis] = common_scale.unwrap_or(1.0);
                    all_sizes[axis] = common_scale
                        .map_or(size, |scale| (scale * x.shape[axis] as f64).round() as usize);
                }
            }
            _ => {
                return Err(Error::conflict(
                    "sizes",
                    "exactly one of scales and sizes is required",
                ));
            }
        }
        let (memory_scales, memory_sizes) =
            (x.to_memory_order(&all_scales), x.to_memory_order(&all_sizes));
        builder = builder.sizes(&memory_sizes);
        if scales.is_some() || settings.aspect_ratio != AspectRatio::Stretch {
            builder = builder.scales(&memory_scales);
        }
        let crop;
        builder = match settings.coordinates {
            Some(coordinates) => builder.coordinates(coordinates),
            None => {
                let bounds =
                    self.read_axis_pairs::<f32>("roi", roi, &axes, x.rank(), [0.0, 1.0])?;
                crop = x
                    .to_memory_order(&bounds)
                    .into_iter()
                    .map(|pair| pair.map(f64::from))
                    .collect::<Vec<_>>();
                builder.crop(&crop)
            }
        };
        let (operator, shape) = (builder.build()?, x.memory_shape());
        if let formats @ Some([from, to]) = select_formats(&x, formats) {
            let kernel = Kernel::other("Resize", move |operands| {
                operator.forward_quantized_into(
                    operands.input_tensor(0, &shape)?,
                    from,
                    operands.output(0),
                    to,
                )
            });
            let output = self.declare_output(get_output_type(formats), &all_sizes, x.order())?;
            return self.emit(kernel, &[x], output);
        }
        let kernel = Kernel::other("Resize", move |operands| {
            operator.forward_into(operands.input_tensor(0, &shape)?, operands.output(0))
        });
        let (input, output) = (
            self.cast(x, DataType::F32)?,
            self.declare_output(DataType::F32, &all_sizes, x.order())?,
        );
        let y = self.emit(kernel, &[input], output)?;
        let y = if x.data_type == DataType::F32 { y } else { self.unary(Unary::Round, y)? };
        self.cast(y, x.data_type)
    }

    pub(super) fn pad(
        &mut self,
        x: View,
        [pads, value, axes]: [Option<View>; 3],
        mode: PaddingMode,
    ) -> Result<View> {
        let axes = resolve_listed_axes(&self.read_optional(axes)?, x.rank())?;
        let amounts = self.read_axis_pairs::<i64>("pads", pads, &axes, x.rank(), [0; 2])?;
        let amounts: Vec<_> =
            amounts.iter().map(|pair| pair.map(|amount| amount as isize)).collect();
        if amounts.iter().all(|pair| *pair == [0; 2]) {
            return Ok(x);
        }
        let value = value.filter(|value| value.len() > 0 && mode == PaddingMode::Zeros);
        let mut builder = Pad::builder(&x.to_memory_order(&amounts)).mode(mode);
        if let Some(value) = value {
            builder = builder.value(self.read_scalar("constant_value", value)?);
        }
        let (operator, input_shape) = (builder.build()?, x.memory_shape());
        let memory_shape = operator.output_shape(&input_shape)?;
        let shape: Vec<_> = (0..x.rank()).map(|axis| memory_shape[x.position(axis)]).collect();
        let output = self.declare_output(x.data_type, &shape, x.order())?;
        if x.data_type != DataType::F32 {
            let value = value.map_or_else(|| self.declare_scalar(0_i64), Ok)?;
            let value = self.cast(value, x.data_type)?;
            let value = self.reshape(value, &[])?;
            let mut axes = amounts.into_iter().enumerate().filter(|&(_, pair)| pair != [0; 2]);
            return axes
                .try_fold(x, |x, (axis, pair)| self.pad_by_gathering(x, axis, pair, mode, value));
        }
        let kernel = Kernel::other("Pad", move |operands| {
            operator.forward_into(operands.input_tensor(0, &input_shape)?, operands.output(0))
        });
        self.emit(kernel, &[x], output)
    }

    /// Pads one axis of any type. The amounts are valid for it.
    fn pad_by_gathering(
        &mut self,
        x: View,
        axis: usize,
        [before, after]: [isize; 2],
        mode: PaddingMode,
        value: View,
    ) -> Result<View> {
        let x = self.slice_axis(
            x,
            axis,
            before.min(0).unsigned_abs()..x.shape[axis] - after.min(0).unsigned_abs(),
        )?;
        let [before, after] = [before, after].map(|amount| amount.max(0));
        let len = x.shape[axis] as isize;
        if mode == PaddingMode::Zeros || x.len() == 0 {
            let [before, after] = [before, after]
                .map(|amount| self.expand(value, &replace_len(&x.shape, axis, amount as usize)));
            return self.concatenate(&[before?, x, after?], axis);
        }
        let sources = (-before..len + after).map(|position| match mode {
            PaddingMode::Replicate => position.clamp(0, len - 1),
            PaddingMode::Circular => position.rem_euclid(len),
            _ => len - 1 - (position.rem_euclid((2 * len - 2).max(1)) - (len - 1)).abs(),
        });
        let sources = try_collect("pads", sources.map(|source| source as i64))?;
        let indices = self.declare_constant(Tensor::vector(sources))?;
        self.gather(x, indices, axis)
    }

    pub(super) fn move_blocks(
        &mut self,
        x: View,
        direction: BlockMove,
        block_size: usize,
        order: BlockOrder,
    ) -> Result<View> {
        x.check_rank("input", 4..=4)?;
        let (x, layout) = self.arrange_images(x)?;
        let shape = x.memory_shape();
        macro_rules! create_kernel {
            ($operator:ident) => {{
                let operator =
                    $operator::builder(block_size).order(order).layout(layout).build()?;
                let output_shape = operator.output_shape(&shape)?;
                let function: crate::program::Function = Box::new(move |operands| {
                    operator.forward_into(operands.input_tensor(0, &shape)?, operands.output(0))
                });
                (Kernel::Permutation(stringify!($operator), function), output_shape)
            }};
        }
        let (kernel, memory_shape) = match direction {
            BlockMove::DepthToSpace => create_kernel!(DepthToSpace),
            BlockMove::SpaceToDepth => create_kernel!(SpaceToDepth),
        };
        let output_shape: Vec<_> = (0..4).map(|axis| memory_shape[x.position(axis)]).collect();
        if x.data_type.size() == size_of::<f32>() {
            let output = self.declare_output(x.data_type, &output_shape, x.order())?;
            return self.emit(kernel, &[x], output);
        }
        // The operators move four-byte elements, so other types are gathered by their moved indices.
        let positions = self.generate_integers(0, 1, x.len())?;
        let positions = View {
            tensor: self.cast(positions, DataType::I32)?.tensor,
            data_type: DataType::I32,
            ..x
        };
        let output = self.declare_output(DataType::I32, &output_shape, x.order())?;
        let positions = self.emit(kernel, &[positions], output)?;
        let elements = self.reshape(x.transpose(x.order())?, &[x.len()])?;
        self.gather(elements, positions, 0)
    }

    /// Reads ONNX's list of the starts of `axes` followed by their ends, as a pair for every axis.
    fn read_axis_pairs<T: crate::tensor::Element>(
        &mut self,
        argument: &'static str,
        list: Option<View>,
        axes: &[usize],
        rank: usize,
        default: [T; 2],
    ) -> Result<Vec<[T; 2]>> {
        let values = self.read_optional::<T>(list)?;
        if values.len() != 2 * axes.len() {
            return Err(Error::Length { argument, expected: 2 * axes.len(), actual: values.len() });
        }
        let mut pairs = vec![default; rank];
        for (index, &axis) in axes.iter().enumerate() {
            pairs[axis] = [values[index], values[axes.len() + index]];
        }
        Ok(pairs)
    }
}

/// An empty list means all axes.
fn resolve_listed_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    if axes.is_empty() { Ok(list_axes(rank)) } else { resolve_axes(axes, rank) }
}

fn check_len(argument: &'static str, list: &View, expected: usize) -> Result<()> {
    let actual = list.len();
    if actual == expected { Ok(()) } else { Err(Error::Length { argument, expected, actual }) }
}
