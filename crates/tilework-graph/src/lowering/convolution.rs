//! Calls of packed convolutions.

use super::emit::Lowering;
use super::view::{View, list_channels_last_axes};
use crate::layers::{BinaryConvolution, ConvCall, ConvLayer, to_dims, to_shape};
use crate::program::Access;
use crate::tensor::DataType;
use std::sync::Arc;
use tilework_core::Result;
use tilework_ops::Layout;

impl Lowering {
    pub(super) fn convolve(&mut self, x: View, layer: Arc<dyn ConvLayer>) -> Result<View> {
        x.check_rank("input", layer.rank()..=layer.rank())?;
        let (x, layout) = self.arrange_images(x)?;
        let call = layer.plan_call(to_dims(&x.shape), layout)?;
        self.emit_window_step(call, x, layout, DataType::F32)
    }

    /// Adds a step that reads images in `layout` and writes NHWC. Either may be a range of channels.
    pub(super) fn emit_window_step(
        &mut self,
        call: ConvCall,
        x: View,
        layout: Layout,
        data_type: DataType,
    ) -> Result<View> {
        let (shape, order) = (to_shape(call.output, x.rank()), list_channels_last_axes(x.rank()));
        let output = self.declare_output(data_type, &shape, &order)?;
        let input =
            Access { tensor: x.tensor, row_len: (layout == Layout::Nhwc).then_some(x.shape[1]) };
        self.emit_step(call.kernel, vec![input], &[output], Some(call.output.channels))?;
        Ok(output)
    }

    pub(super) fn convolve_signs(
        &mut self,
        x: View,
        layer: Arc<BinaryConvolution>,
    ) -> Result<View> {
        x.check_rank("input", layer.rank..=layer.rank)?;
        let x = self.reorder(x, &list_channels_last_axes(x.rank()))?;
        let call = layer.plan_call(to_dims(&x.shape))?;
        let shape = to_shape(call.output, x.rank());
        let outputs = [
            self.declare_images(&shape)?,
            self.declare_images(&x.shape)?,
            self.declare_images(&shape)?,
        ];
        self.emit_step(call.kernel, vec![x.access()], &outputs, None)?;
        Ok(outputs[0])
    }

    /// An NHWC output.
    pub(super) fn declare_images(&mut self, shape: &[usize]) -> Result<View> {
        self.declare_output(DataType::F32, shape, &list_channels_last_axes(shape.len()))
    }
}
