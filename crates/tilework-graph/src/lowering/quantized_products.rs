//! Convolutions and matrix products of 8-bit tensors.

use super::emit::Lowering;
use super::quantization::{Granularity, Parameters};
use super::view::{View, list_channels_last_axes, replace_len};
use crate::graph::QuantizedProduct;
use crate::layers::{QuantizedLayer, to_dims, to_shape};
use crate::program::Access;
use crate::tensor::DataType::{self, F32, I32};
use im2col::Dims;
use tilework_core::{Error, Result};
use tilework_ops::{Binary, Layout, MAX_RANK};

/// The most products of two 8-bit differences whose sum is exact in f32.
const MAX_EXACT_DEPTH: usize = 256;

impl Lowering {
    pub(super) fn apply_quantized_layer(
        &mut self,
        x: View,
        parameters: Parameters,
        layer: &QuantizedLayer,
        data_type: DataType,
    ) -> Result<View> {
        let (x, layout, input) = match layer.matrix_shape() {
            Some([channels, _]) => {
                let x = self.arrange_rows(x, channels)?;
                let width = x.shape[..x.rank() - 1].iter().product();
                (x, Layout::Nhwc, Dims { width, channels, ..Dims::splat(1) })
            }
            None => {
                x.check_rank("input", layer.rank..=layer.rank)?;
                let (x, layout) = self.arrange_images(x)?;
                (x, layout, to_dims(&x.shape))
            }
        };
        let call = layer.plan_call(input, layout, x.data_type)?;
        let (shape, order) = match layer.matrix_shape() {
            Some([_, len]) => (replace_len(&x.shape, x.rank() - 1, len), x.order().to_vec()),
            None => (to_shape(call.output, x.rank()), list_channels_last_axes(x.rank())),
        };
        let output = self.declare_output(data_type, &shape, &order)?;
        let x = Access {
            tensor: x.tensor,
            row_len: (layout == Layout::Nhwc).then_some(input.channels),
        };
        let [scale, zero_point] = self.declare_format_inputs(parameters)?;
        self.emit_step(
            call.kernel,
            vec![x, scale, zero_point],
            &[output],
            Some(call.output.channels),
        )?;
        Ok(output)
    }

    /// A [`QuantizedProduct`] of matrices that cannot be packed: `b` is computed or is a batch, or `a` has
    /// parameters for each row. It multiplies in f32, in parts whose sums are exact.
    pub(super) fn multiply_quantized_matrices(
        &mut self,
        inputs: [Option<View>; QuantizedProduct::INPUT_COUNT],
        data_type: DataType,
    ) -> Result<View> {
        let [a, a_scale, a_zero_point, b, b_scale, b_zero_point, y_scale, y_zero_point, _] = inputs;
        let [a, b] = [a, b].map(|matrix| matrix.expect("both matrices are required"));
        a.check_rank("a", 1..=MAX_RANK)?;
        b.check_rank("b", 1..=MAX_RANK)?;
        let (a_zero_point, b_zero_point) =
            (self.align_parameter(a_zero_point, true)?, self.align_parameter(b_zero_point, false)?);
        let (a, b) = (self.center(a, a_zero_point)?, self.center(b, b_zero_point)?);
        let (a_axis, b_axis) = (a.rank() - 1, b.rank().saturating_sub(2));
        let depth = a.shape[a_axis];
        if b.shape[b_axis] != depth {
            return Err(Error::shape(
                "b",
                format_args!("{depth} rows, for a of shape {}", a.shape),
                b.shape,
            ));
        }
        if depth > i32::MAX as usize / (255 * 255) {
            let reason =
                format_args!("a sum of {depth} products of computed matrices could overflow i32");
            return Err(Error::unsupported("a", reason));
        }
        let mut sums = None;
        for first in (0..depth.max(1)).step_by(MAX_EXACT_DEPTH) {
            let k = first..depth.min(first + MAX_EXACT_DEPTH);
            let (a, b) = (self.slice_axis(a, a_axis, k.clone())?, self.slice_axis(b, b_axis, k)?);
            let mut part = self.multiply_matrices(a, b)?;
            if let Some(sums) = sums {
                let terms = [self.cast(sums, I32)?, self.cast(part, I32)?];
                part = self.binary(Binary::Add, terms[0], terms[1])?;
            }
            sums = Some(part);
        }
        let sums = sums.expect("there is a first part");
        let scales = (self.align_parameter(a_scale, true)?, self.align_parameter(b_scale, false)?);
        let (Some(a_scale), Some(b_scale)) = scales else { return self.cast(sums, data_type) };
        let mut factor = self.binary(Binary::Mul, a_scale, b_scale)?;
        if let Some(y_scale) = self.align_parameter(y_scale, true)? {
            factor = self.binary(Binary::Div, factor, y_scale)?;
        }
        let sums = self.cast(sums, F32)?;
        let y = self.binary(Binary::Mul, sums, factor)?;
        self.quantize(y, [None, y_zero_point], Granularity { axis: -2, block_size: 0 }, data_type)
    }

    /// A scale or a zero point in f32. A vector has an element for each row, or else for each column.
    fn align_parameter(
        &mut self,
        parameter: Option<View>,
        is_per_row: bool,
    ) -> Result<Option<View>> {
        let Some(parameter) = parameter else { return Ok(None) };
        let parameter = match parameter.shape[..] {
            [] | [1] => self.reshape(parameter, &[])?,
            [len] if is_per_row => self.reshape(parameter, &[len, 1])?,
            _ => parameter,
        };
        self.cast(parameter, F32).map(Some)
    }

    fn center(&mut self, x: View, zero_point: Option<View>) -> Result<View> {
        let x = self.cast(x, F32)?;
        zero_point.map_or(Ok(x), |zero_point| self.binary(Binary::Sub, x, zero_point))
    }
}
