//! The binary dense layer.

use crate::bit_images::{BitDestination, BitImages, BitImagesBuf};
use crate::builder::BinaryBuilder;
use crate::driver::{BinaryLayer, LayerCall};
use crate::input::{RowData, Rows};
use crate::pixel_source::PixelSource;
use crate::weights::WeightSource;
use gemm_pack::MatRef;
use im2col::{Destination, Layout, Shape, WeightOrder};
use std::sync::Arc;
use tilework_core::memory::try_zeroed_vec;
use tilework_core::rows::check_row_len;
use tilework_core::{Error, Residual, Result};
use tilework_simd::Isa;

/// A fully connected layer with ±1 weights and ±1 inputs.
///
/// It has the three kinds of output of [`BinaryConv2d`](crate::BinaryConv2d). Each has one row for
/// each input row; as images, those are samples of one pixel. Clones share the packed weights.
#[derive(Clone, Debug)]
pub struct BinaryLinear(Arc<BinaryLayer>);

impl BinaryBuilder<'_, BinaryLinear> {
    /// Declares that f32 weights and their shape are `[in, out]`, as Keras and Larq store them.
    pub fn transposed(mut self) -> Self {
        if let WeightSource::Floats { values, shape, order: WeightOrder::Oihw } = self.weights {
            let shape = [1, 1, shape[0], shape[1]];
            self.weights = WeightSource::Floats { values, shape, order: WeightOrder::Hwio };
        }
        self
    }

    /// Validates the settings and packs the weights.
    pub fn build(self) -> Result<BinaryLinear> {
        self.build_layer().map(BinaryLinear)
    }
}

impl BinaryLinear {
    /// Starts a layer from f32 weights of shape `[out, in]`. Weights below zero become −1, and all
    /// others +1.
    pub fn builder(weights: &[f32], [outputs, inputs]: [usize; 2]) -> BinaryBuilder<'_, Self> {
        let shape = [outputs, inputs, 1, 1];
        BinaryBuilder::new(WeightSource::Floats {
            values: weights,
            shape,
            order: WeightOrder::Oihw,
        })
    }

    /// Starts a layer from packed weights: one image for each output, whose values are read in row,
    /// column, channel order.
    pub fn builder_from_bits<'a>(weights: impl Into<BitImages<'a>>) -> BinaryBuilder<'a, Self> {
        BinaryBuilder::new(WeightSource::FlattenedBits(weights.into()))
    }

    /// Computes the f32 output, and allocates it.
    pub fn forward<'x>(&self, input: impl Into<Rows<'x>>) -> Result<Vec<f32>> {
        let call = self.prepare_call(input.into())?;
        let mut output = try_zeroed_vec("output", call.output_shape.elements()?)?;
        call.write_floats(None, &mut output)?;
        Ok(output)
    }

    /// Computes the f32 output into `output`.
    pub fn forward_into<'x, 'y>(
        &self,
        input: impl Into<Rows<'x>>,
        output: impl Destination<'y>,
    ) -> Result<()> {
        self.prepare_call(input.into())?.write_floats(None, output)
    }

    /// As [`forward_into`](Self::forward_into), adding a residual before or after the activation.
    pub fn forward_residual_into<'x, 'y>(
        &self,
        input: impl Into<Rows<'x>>,
        residual: Residual<MatRef<'_>>,
        output: impl Destination<'y>,
    ) -> Result<()> {
        let call = self.prepare_call(input.into())?;
        let expected = [call.output_shape.batch, call.output_shape.channels];
        let actual = residual.tensor().map_or(expected, |tensor| tensor.shape());
        if actual != expected {
            return Err(Error::shape("residual", format!("{expected:?}"), format!("{actual:?}")));
        }
        call.write_floats(Some(residual.map(Into::into)), output)
    }

    /// Computes the dot products, without scale, bias or activation, and allocates them.
    pub fn dots<'x>(&self, input: impl Into<Rows<'x>>) -> Result<Vec<i32>> {
        let call = self.prepare_call(input.into())?;
        let mut output = try_zeroed_vec("output", call.output_shape.elements()?)?;
        call.write_dots(&mut output)?;
        Ok(output)
    }

    /// As [`dots`](Self::dots), into `output`.
    pub fn dots_into<'x, 'y>(
        &self,
        input: impl Into<Rows<'x>>,
        output: impl Destination<'y, i32>,
    ) -> Result<()> {
        self.prepare_call(input.into())?.write_dots(output)
    }

    /// Computes bits that are −1 exactly where [`forward`](Self::forward) is below zero, and
    /// allocates them.
    pub fn signs<'x>(&self, input: impl Into<Rows<'x>>) -> Result<BitImagesBuf> {
        self.prepare_call(input.into())?.allocate_signs()
    }

    /// As [`signs`](Self::signs), into `output`.
    pub fn signs_into<'x, 'y>(
        &self,
        input: impl Into<Rows<'x>>,
        output: impl BitDestination<'y>,
    ) -> Result<()> {
        self.prepare_call(input.into())?.write_signs(output)
    }

    /// The length of an input row.
    pub fn in_features(&self) -> usize {
        self.0.filters.groups.total_inputs()
    }

    /// The length of an output row.
    pub fn out_features(&self) -> usize {
        self.0.filters.groups.total_outputs()
    }

    /// Each output's scale, with α and the batch norm folded in.
    pub fn scale(&self) -> &[f32] {
        &self.0.output_parameters.by_channel.scale
    }

    /// The instruction set that the layer runs on. AVX-512 without VPOPCNTDQ runs as AVX2.
    pub fn isa(&self) -> Isa {
        self.0.backend().isa()
    }

    /// The size of the packed weights, in bytes.
    pub fn packed_bytes(&self) -> usize {
        self.0.filters.bytes()
    }

    /// Describes the rows as a 1×1 convolution of one sequence, which has a pixel for each row.
    fn prepare_call<'a>(&'a self, input: Rows<'a>) -> Result<LayerCall<'a>> {
        let in_features = self.in_features();
        let (source, row_count) = match input.data {
            RowData::Contiguous(rows) => {
                let row_count = rows.count_rows(in_features)?;
                let matrix = MatRef::row_major(rows.values, [row_count, in_features])?;
                (PixelSource::Floats(matrix.into()), row_count)
            }
            RowData::Matrix(matrix) => {
                let shape @ [row_count, row_len] = matrix.shape();
                check_row_len(in_features, row_len, format_args!("a matrix of shape {shape:?}"))?;
                (PixelSource::Floats(matrix.into()), row_count)
            }
            RowData::Bits(bits) => {
                let Shape { batch, height, width, channels } = bits.shape();
                let description =
                    format_args!("bit-packed {}", bits.shape().to_dimensions(Layout::Nhwc));
                check_row_len(in_features, height * width * channels, description)?;
                (PixelSource::FlattenedBits(bits), batch)
            }
        };
        Ok(LayerCall {
            layer: &self.0,
            source,
            beta: input.beta,
            geometry: self.0.window.over([1, row_count.max(1)])?,
            sample_count: row_count.min(1),
            output_shape: Shape {
                batch: row_count,
                height: 1,
                width: 1,
                channels: self.out_features(),
            },
            input_layout: Layout::Nhwc,
        })
    }
}
