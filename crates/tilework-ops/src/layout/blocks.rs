//! Moving channels into square blocks of pixels, and back. Both are transpositions of rank 6.

use super::transpose::permute_axes;
use crate::operator::{Operator, define_forward_methods, define_setters};
use crate::shape::TensorShape;
use crate::tensor::RawTensor;
use im2col::Layout;
use tilework_core::{Error, Result, check};
use tilework_simd::{Backend, Isa};

/// How the position in a block and the channel of the larger image make up a channel index of the
/// smaller one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BlockOrder {
    /// The channel varies slowest: PyTorch's `PixelShuffle`, and ONNX's `CRD`.
    #[default]
    Crd,
    /// The channel varies fastest: TensorFlow, ONNX's `DCR`, and ONNX's `SpaceToDepth`.
    Dcr,
}

/// The axes of both tensors, once the image and the channels are factored by the block size.
#[derive(Clone, Copy, PartialEq)]
enum FactoredAxis {
    Sample,
    Channel,
    Row,
    Column,
    RowInBlock,
    ColumnInBlock,
}

/// What both directions have in common.
#[derive(Clone, Copy, Debug)]
struct BlockMove {
    backend: Backend,
    block_size: usize,
    order: BlockOrder,
    layout: Layout,
    is_to_space: bool,
}

impl BlockMove {
    /// The indices of the channel and the row axis. The column axis follows the row axis.
    fn find_channel_and_row_axes(&self) -> (usize, usize) {
        if self.layout == Layout::Nchw { (1, 2) } else { (3, 1) }
    }

    fn infer_shape(&self, input: &TensorShape) -> Result<TensorShape> {
        input.check_input_rank(4)?;
        let (channel_axis, _) = self.find_channel_and_row_axes();
        TensorShape::from_fn(4, |axis| {
            let is_channel = axis == channel_axis;
            let factor = self.block_size.saturating_pow(if is_channel { 2 } else { 1 });
            match input[axis] {
                len if axis == 0 => Ok(len),
                len if is_channel != self.is_to_space => Ok(len.saturating_mul(factor)),
                len if len.is_multiple_of(factor) => Ok(len / factor),
                _ => {
                    let expected = format_args!("a multiple of {factor} on axis {axis}");
                    Err(Error::shape("input", expected, input))
                }
            }
        })
    }

    /// # Safety
    /// As for [`Operator::run`].
    unsafe fn run(&self, input: RawTensor<'_>, output: RawTensor<'_>) -> Result<()> {
        use FactoredAxis::{Channel, Column, ColumnInBlock, Row, RowInBlock, Sample};
        let space_axes = match self.layout {
            Layout::Nchw => [Sample, Channel, Row, RowInBlock, Column, ColumnInBlock],
            Layout::Nhwc => [Sample, Row, RowInBlock, Column, ColumnInBlock, Channel],
        };
        let [outer, middle, inner] = match self.order {
            BlockOrder::Crd => [Channel, RowInBlock, ColumnInBlock],
            BlockOrder::Dcr => [RowInBlock, ColumnInBlock, Channel],
        };
        let depth_axes = match self.layout {
            Layout::Nchw => [Sample, outer, middle, inner, Row, Column],
            Layout::Nhwc => [Sample, Row, Column, outer, middle, inner],
        };
        let (input_axes, output_axes, depth_shape, space_shape) = match self.is_to_space {
            true => (depth_axes, space_axes, input.shape, output.shape),
            false => (space_axes, depth_axes, output.shape, input.shape),
        };
        let (channel_axis, row_axis) = self.find_channel_and_row_axes();
        let shape = &TensorShape::new(&input_axes.map(|axis| match axis {
            Sample => depth_shape[0],
            Channel => space_shape[channel_axis],
            Row => depth_shape[row_axis],
            Column => depth_shape[row_axis + 1],
            RowInBlock | ColumnInBlock => self.block_size,
        }))?;
        let permutation =
            output_axes.map(|axis| input_axes.iter().take_while(|&&other| other != axis).count());
        // SAFETY: `shape` factors the input's, and both lists have each axis once.
        unsafe { permute_axes(self.backend, RawTensor { shape, ..input }, &permutation, output) };
        Ok(())
    }
}

macro_rules! define_block_moves {
    ($($(#[$doc:meta])* $operator:ident, $builder:ident, is_to_space: $is_to_space:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $operator(BlockMove);

        #[doc = concat!("The settings of a [`", stringify!($operator), "`].")]
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $builder {
            block_size: usize,
            order: BlockOrder,
            layout: Layout,
            isa: Isa,
        }

        impl $operator {
            /// Starts an operator for blocks of `block_size` × `block_size` pixels.
            pub fn builder(block_size: usize) -> $builder {
                let (order, layout) = (BlockOrder::default(), Layout::Nchw);
                $builder { block_size, order, layout, isa: Isa::best() }
            }
        }

        impl $builder {
            define_setters! {
                /// Sets the order of the channels. The default is PyTorch's.
                order: BlockOrder,
                /// Sets the layout of both tensors. The default is [`Layout::Nchw`].
                layout: Layout,
            }

            /// Validates the settings.
            pub fn build(self) -> Result<$operator> {
                let Self { block_size, order, layout, isa } = self;
                check::positive("block_size", block_size)?;
                let backend = Backend::new(isa)?;
                Ok($operator(BlockMove { backend, block_size, order, layout, is_to_space: $is_to_space }))
            }
        }

        impl Operator for $operator {
            type Element = f32;

            fn infer_shape(&self, input: &TensorShape) -> Result<TensorShape> {
                self.0.infer_shape(input)
            }

            unsafe fn run(&self, input: RawTensor<'_>, output: RawTensor<'_>) -> Result<()> {
                // SAFETY: the preconditions are the same.
                unsafe { self.0.run(input, output) }
            }
        }

        define_forward_methods!($operator => f32);
    )*};
}

define_block_moves! {
    /// Turns `[n, c · b², h, w]` into `[n, c, h · b, w · b]`, as PyTorch's `PixelShuffle` does.
    DepthToSpace, DepthToSpaceBuilder, is_to_space: true;
    /// The inverse of [`DepthToSpace`], which PyTorch calls `PixelUnshuffle`.
    SpaceToDepth, SpaceToDepthBuilder, is_to_space: false;
}
