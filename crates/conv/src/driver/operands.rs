//! The validated tensors of one call.

use super::quantized::QuantizedOperands;
use im2col::{BatchShape, Destination, Dims, Images, ImagesMut, Layout, RawImages};
use std::marker::PhantomData;
use tilework_core::{Activation, Error, Residual, ResolvedResidual, Result};

/// The input, output and residual of a call, borrowed for `'a`. The output is borrowed exclusively,
/// and the residual has the output's shape.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operands<'a> {
    input: RawImages,
    output: RawImages,
    residual: Option<ResolvedResidual<RawImages>>,
    /// If set, these are the tensors, and `input` and `output` only give the shapes of their words.
    quantized: Option<&'a QuantizedOperands<'a>>,
    marker: PhantomData<&'a mut [f32]>,
}

impl<'a> Operands<'a> {
    /// The operands of a call without a residual.
    #[inline]
    pub fn new<S: BatchShape>(input: Images<'a, f32, S>, output: ImagesMut<'a, f32, S>) -> Self {
        let (input, output) = (input.raw(), output.raw());
        Self { input, output, residual: None, quantized: None, marker: PhantomData }
    }

    /// The operands of a quantised call.
    #[inline]
    pub fn from_quantized(tensors: &'a QuantizedOperands<'a>) -> Self {
        let [input, output] = tensors
            .word_shapes()
            .map(|shape| RawImages::contiguous(std::ptr::null_mut(), shape, Layout::Nhwc));
        Self { input, output, residual: None, quantized: Some(tensors), marker: PhantomData }
    }

    #[inline]
    pub(super) fn quantized(&self) -> Option<&'a QuantizedOperands<'a>> {
        self.quantized
    }

    /// Checks `residual` and `output` against `output_shape`.
    #[inline(always)]
    pub fn validate<'y: 'a, S: BatchShape>(
        input: Images<'a, f32, S>,
        residual: Option<Residual<Images<'a, f32, S>>>,
        activation: &Activation,
        output: impl Destination<'y, f32, S>,
        output_shape: S,
    ) -> Result<Self> {
        check_residual_shape(residual, output_shape)?;
        let operands = Self::new(input, output.images(output_shape, input.layout())?);
        let residual = residual.map(|residual| {
            ResolvedResidual::new(residual.map(|tensor| tensor.raw()), activation, operands.output)
        });
        Ok(Self { residual, ..operands })
    }

    #[inline]
    pub fn input(&self) -> &RawImages {
        &self.input
    }

    #[inline]
    pub fn output(&self) -> &RawImages {
        &self.output
    }

    #[inline]
    pub fn residual(&self) -> Option<&ResolvedResidual<RawImages>> {
        self.residual.as_ref()
    }

    /// Whether all tensors are NCHW, and a kernel can write the output without losing the residual.
    #[inline]
    pub fn is_nchw(&self) -> bool {
        [self.input.layout, self.output.layout] == [Layout::Nchw; 2]
            && self.residual.is_none_or(|residual| {
                residual.tensor.layout == Layout::Nchw && !residual.is_overwritten()
            })
    }

    /// The same output and residual with another `input`.
    ///
    /// # Safety
    /// `input` is readable while the result is in use, and does not overlap the output.
    #[inline]
    pub unsafe fn with_input(self, input: RawImages) -> Self {
        Self { input, ..self }
    }

    /// The same operands, with the slices of each input volume stacked into one tall image.
    pub fn stack_input_slices(mut self) -> Self {
        let Dims { depth, height, .. } = self.input.shape;
        self.input.shape = Dims { depth: 1, height: depth * height, ..self.input.shape };
        self
    }

    /// The same operands, with each NCHW tensor relabelled as NHWC if the two layouts coincide.
    #[inline]
    pub(super) fn prefer_nhwc(self) -> Self {
        Self {
            input: relabel_as_nhwc(self.input),
            output: relabel_as_nhwc(self.output),
            residual: self.residual.map(|residual| residual.map(relabel_as_nhwc)),
            ..self
        }
    }
}

/// Checks that `residual` has `output_shape`.
#[inline]
pub(crate) fn check_residual_shape<T, S: BatchShape>(
    residual: Option<Residual<Images<'_, T, S>>>,
    output_shape: S,
) -> Result<()> {
    match residual.and_then(Residual::tensor).map(|tensor| tensor.shape()) {
        Some(actual) if actual != output_shape => {
            Err(Error::shape("residual", output_shape, actual))
        }
        _ => Ok(()),
    }
}

/// The layouts coincide if a sample has one pixel, or if it has one channel and no gaps.
#[inline]
fn relabel_as_nhwc(images: RawImages) -> RawImages {
    let pixel_stride = match (images.layout, images.shape.pixel_count()) {
        (Layout::Nchw, 1) => images.strides.batch,
        (Layout::Nchw, count) if images.shape.channels == 1 && images.strides.batch == count => 1,
        _ => return images,
    };
    let strides = Dims { channels: pixel_stride, ..images.shape }.contiguous_strides(Layout::Nhwc);
    RawImages { layout: Layout::Nhwc, strides, ..images }
}
