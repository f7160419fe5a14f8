//! Pooling with a sliding window.

use super::operator;
use super::reduction::Reduction;
use crate::kind::{Avg, Dim2, Dim3, Max, PoolKind, Rank};
use crate::window::{SpatialWindow, infer_output_shape};
use im2col::{Axis, BatchShape, Destination, Images, ImagesBuf};
use std::marker::PhantomData;
use tilework_core::Result;
use tilework_simd::{Backend, Isa};

/// The maximum of each window, as PyTorch's `nn.MaxPool2d`. It propagates NaN.
pub type MaxPool2d = Pool<Dim2, Max>;
/// The mean of each window, as PyTorch's `nn.AvgPool2d`.
pub type AvgPool2d = Pool<Dim2, Avg>;
/// The maximum of each window of a volume, as PyTorch's `nn.MaxPool3d`. It propagates NaN.
pub type MaxPool3d = Pool<Dim3, Max>;
/// The mean of each window of a volume, as PyTorch's `nn.AvgPool3d`.
pub type AvgPool3d = Pool<Dim3, Avg>;

/// A pooling layer: [`MaxPool2d`], [`AvgPool2d`], [`MaxPool3d`] or [`AvgPool3d`].
#[derive(Clone, Copy, Debug)]
pub struct Pool<R: Rank, K: PoolKind> {
    pub(super) backend: Backend,
    pub(super) window: SpatialWindow,
    pub(super) reduction: Reduction,
    pub(super) marker: PhantomData<(R, K)>,
}

impl<R: Rank, K: PoolKind> Pool<R, K> {
    /// Runs a batch, and allocates its result in the input's layout.
    pub fn forward<'x>(
        &self,
        x: impl Into<Images<'x, f32, R::Shape>>,
    ) -> Result<ImagesBuf<f32, R::Shape>> {
        let x = x.into();
        let shape = self.output_shape(x.shape())?;
        // SAFETY: the driver writes every output through a raw pointer before it reads it.
        unsafe { ImagesBuf::written_by(shape, x.layout(), |output| self.forward_into(x, output)) }
    }

    /// Runs a batch into `out`, which must have the [output shape](Self::output_shape).
    pub fn forward_into<'x, 'y>(
        &self,
        x: impl Into<Images<'x, f32, R::Shape>>,
        out: impl Destination<'y, f32, R::Shape>,
    ) -> Result<()> {
        let x = x.into();
        let (axes, shape) = self.infer_geometry(x.shape())?;
        let output = out.images(shape, x.layout())?;
        // SAFETY: the axes and the output's shape were inferred from the input's shape.
        unsafe {
            operator::run(
                self.backend,
                self.reduction,
                axes,
                x.into_volumes(),
                output.into_volumes(),
            )
        }
    }

    /// The shape of the output for an `input` of this shape.
    pub fn output_shape(&self, input: R::Shape) -> Result<R::Shape> {
        Ok(self.infer_geometry(input)?.1)
    }

    /// The instruction set that the layer runs on.
    pub fn isa(&self) -> Isa {
        self.backend.isa()
    }

    /// The axes and the output shape for an `input` of this shape.
    pub(super) fn infer_geometry(&self, input: R::Shape) -> Result<([Axis; 3], R::Shape)> {
        let input = input.to_dims();
        let axes = self.window.over(input.spatial())?;
        Ok((axes, R::Shape::from_dims(infer_output_shape(&axes, input.batch, input.channels)?)))
    }
}
