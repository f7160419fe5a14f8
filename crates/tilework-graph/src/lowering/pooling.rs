//! Pooling over windows.

use super::emit::Lowering;
use super::quantization::{Formats, get_output_type, select_formats};
use super::view::{View, list_channels_last_axes};
use crate::graph::Pooling;
use crate::layers::{ConvCall, SpatialRank, SpatialWindow, to_dims, to_shape};
use crate::program::Kernel;
use crate::tensor::DataType;
use conv::kind::{Avg, Dim2, Dim3, Max, PoolKind};
use conv::{Pool, PoolBuilder};
use im2col::{BatchShape, Dims, Layout};
use tilework_core::{Error, Result};

/// What a pooling computes over each window.
#[derive(Clone, Copy)]
pub(super) enum Statistic {
    Maximum,
    Average { count_include_pad: bool },
}

impl Lowering {
    /// `formats` are those of an 8-bit input and output.
    pub(super) fn lower_pooling(
        &mut self,
        x: View,
        settings: &Pooling,
        statistic: Statistic,
        formats: Formats,
    ) -> Result<View> {
        let formats = match statistic {
            Statistic::Maximum => check_max_pool_input(&x).map(|()| select_formats(&x, formats))?,
            Statistic::Average { .. } => x.check_rank("input", 3..=5).map(|()| formats)?,
        };
        let (x, layout) = self.arrange_images(x)?;
        let plan = if x.rank() == 5 { plan_pooling::<Dim3> } else { plan_pooling::<Dim2> };
        let call = plan(&x, layout, settings, statistic, formats)?;
        self.emit_window_step(call, x, layout, get_output_type(formats))
    }

    /// The indices count from the start of the whole input, with its spatial axes reversed if
    /// `is_column_major`.
    pub(super) fn pool_maximum_with_indices(
        &mut self,
        x: View,
        settings: &Pooling,
        is_column_major: bool,
    ) -> Result<Vec<View>> {
        check_max_pool_input(&x)?;
        let floats = self.cast(x, DataType::F32)?;
        let order = list_channels_last_axes(x.rank());
        let floats = self.reorder(floats, &order)?;
        let plan =
            if x.rank() == 5 { plan_indexed_call::<Dim3> } else { plan_indexed_call::<Dim2> };
        let call = plan(&floats, settings, is_column_major)?;
        let shape = to_shape(call.output, x.rank());
        let outputs =
            [self.declare_images(&shape)?, self.declare_output(DataType::I64, &shape, &order)?];
        self.emit_step(call.kernel, vec![floats.access()], &outputs, None)?;
        Ok(vec![self.cast(outputs[0], x.data_type)?, outputs[1]])
    }
}

fn check_max_pool_input(x: &View) -> Result<()> {
    match x.data_type {
        DataType::I64 | DataType::I32 => {
            Err(Error::invalid("type", "float32, int8 or uint8", x.data_type))
        }
        _ => x.check_rank("input", 3..=5),
    }
}

fn configure<R: SpatialRank, K: PoolKind>(
    x: &View,
    settings: &Pooling,
) -> Result<PoolBuilder<R, K>> {
    let window = SpatialWindow::new(&settings.window, x.rank() - 2)?;
    let kernel = SpatialWindow::expand_list("kernel_shape", &settings.kernel, x.rank() - 2, 1)?;
    Ok(Pool::builder(R::to_per_axis(kernel))
        .stride(R::to_per_axis(window.strides))
        .dilation(R::to_per_axis(window.dilations))
        .padding(window.to_padding::<R>())
        .ceil_mode(settings.ceil_mode && window.same_padding.is_none()))
}

fn plan_pooling<R: SpatialRank>(
    x: &View,
    layout: Layout,
    settings: &Pooling,
    statistic: Statistic,
    formats: Formats,
) -> Result<ConvCall> {
    match statistic {
        Statistic::Maximum => {
            plan_call(configure::<R, Max>(x, settings)?.build()?, "MaxPool", x, layout, formats)
        }
        Statistic::Average { count_include_pad } => {
            let builder = configure::<R, Avg>(x, settings)?.count_include_pad(count_include_pad);
            plan_call(builder.build()?, "AveragePool", x, layout, formats)
        }
    }
}

fn plan_call<R: SpatialRank, K: PoolKind>(
    layer: Pool<R, K>,
    name: &'static str,
    x: &View,
    layout: Layout,
    formats: Formats,
) -> Result<ConvCall> {
    let input = R::Shape::from_dims(to_dims(&x.shape));
    let output = layer.output_shape(input)?;
    let kernel = Kernel::other(name, move |operands| {
        let Some([from, to]) = formats else {
            return layer.forward_into(
                operands.input_images(0, input, layout),
                operands.output_images(output),
            );
        };
        let (x, y) = (operands.input_images(0, input, layout), operands.output_images(output));
        layer.forward_quantized_into(x, from, y, to)
    });
    Ok(ConvCall { kernel, output: output.to_dims() })
}

fn plan_indexed_call<R: SpatialRank>(
    x: &View,
    settings: &Pooling,
    is_column_major: bool,
) -> Result<ConvCall> {
    let (layer, dims) = (configure::<R, Max>(x, settings)?.build()?, to_dims(&x.shape));
    let input = R::Shape::from_dims(dims);
    let output = layer.output_shape(input)?.to_dims();
    let kernel = Kernel::other("MaxPool", move |operands| {
        let (images, indices) =
            (operands.input_images(0, input, Layout::Nhwc), operands.output::<i64>(1));
        layer.forward_with_indices_into(images, operands.output::<f32>(0), &mut *indices)?;
        let Dims { depth, height, width, channels, .. } = dims;
        for (position, index) in indices.iter_mut().enumerate().filter(|(_, index)| **index >= 0) {
            let plane =
                position / (output.pixel_count() * channels) * channels + position % channels;
            let pixel = *index as usize;
            let [slice, row, column] =
                [pixel / (height * width), pixel / width % height, pixel % width];
            let pixel =
                if is_column_major { (column * height + row) * depth + slice } else { pixel };
            *index = (plane * dims.pixel_count() + pixel) as i64;
        }
        Ok(())
    });
    Ok(ConvCall { kernel, output })
}
