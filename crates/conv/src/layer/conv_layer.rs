//! The public convolution types.

use super::core::ConvCore;
use crate::algorithm::Algorithm;
use crate::algorithms::{ConvProblem, list_forcible};
use crate::driver::Operands;
use crate::kind::{Dim1, Dim2, Dim3, Direction, Forward, Rank, Transposed};
use im2col::{BatchShape, Destination, Images, ImagesBuf, Layout};
use std::marker::PhantomData;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
#[cfg(feature = "half")]
use tilework_core::Precision;
use tilework_core::{Activation, Residual, Result, check};
use tilework_simd::Isa;

/// A convolution over sequences, as PyTorch's `nn.Conv1d`.
pub type Conv1d = Conv<Dim1, Forward>;
/// A convolution over images, as PyTorch's `nn.Conv2d`.
pub type Conv2d = Conv<Dim2, Forward>;
/// A convolution over volumes, as PyTorch's `nn.Conv3d`.
pub type Conv3d = Conv<Dim3, Forward>;
/// A transposed convolution over sequences, as PyTorch's `nn.ConvTranspose1d`.
pub type ConvTranspose1d = Conv<Dim1, Transposed>;
/// A transposed convolution over images, as PyTorch's `nn.ConvTranspose2d`.
pub type ConvTranspose2d = Conv<Dim2, Transposed>;
/// A transposed convolution over volumes, as PyTorch's `nn.ConvTranspose3d`.
pub type ConvTranspose3d = Conv<Dim3, Transposed>;

/// A convolution layer, such as [`Conv2d`] or [`ConvTranspose1d`].
///
/// A layer is immutable, and any number of threads may call it at once. Its clones share its weights.
///
/// 1-D and 2-D layers take [`Images`], and 3-D layers take [`Volumes`](crate::Volumes). An input
/// *size* is `length`, `[height, width]` or `[depth, height, width]`.
#[derive(Clone, Debug)]
pub struct Conv<R: Rank, D: Direction = Forward> {
    pub(crate) core: Arc<ConvCore>,
    pub(crate) marker: PhantomData<(R, D)>,
}

// The only mutable state is caches, whose entries are published complete.
impl<R: Rank, D: Direction> UnwindSafe for Conv<R, D> {}
impl<R: Rank, D: Direction> RefUnwindSafe for Conv<R, D> {}

impl<R: Rank, D: Direction> Conv<R, D> {
    /// Runs a batch, and allocates its result in the input's layout.
    pub fn forward<'x>(
        &self,
        x: impl Into<Images<'x, f32, R::Shape>>,
    ) -> Result<ImagesBuf<f32, R::Shape>> {
        let x = x.into();
        let (_, shape) = self.core.infer_geometry(x.raw().shape, Some(x.layout()))?;
        // SAFETY: without a residual, every output is written through a raw pointer before it is read.
        unsafe {
            ImagesBuf::written_by(R::Shape::from_dims(shape), x.layout(), |output| {
                self.run(x, None, output)
            })
        }
    }

    /// Runs a batch into `out`, which must have the [output shape](Self::output_shape), or be
    /// [`buffer.resize_to_fit()`](ImagesBuf::resize_to_fit).
    pub fn forward_into<'x, 'y>(
        &self,
        x: impl Into<Images<'x, f32, R::Shape>>,
        out: impl Destination<'y, f32, R::Shape>,
    ) -> Result<()> {
        self.run(x.into(), None, out)
    }

    /// As [`forward_into`](Self::forward_into), and adds a residual before or after the activation.
    pub fn forward_residual_into<'x, 'y>(
        &self,
        x: impl Into<Images<'x, f32, R::Shape>>,
        residual: Residual<Images<'_, f32, R::Shape>>,
        out: impl Destination<'y, f32, R::Shape>,
    ) -> Result<()> {
        self.run(x.into(), Some(residual), out)
    }

    #[inline]
    fn run<'y>(
        &self,
        x: Images<'_, f32, R::Shape>,
        residual: Option<Residual<Images<'_, f32, R::Shape>>>,
        out: impl Destination<'y, f32, R::Shape>,
    ) -> Result<()> {
        let (axes, shape) = self.core.infer_geometry(x.raw().shape, Some(x.layout()))?;
        let activation = &self.core.descriptor.activation;
        let operands =
            Operands::validate(x, residual, activation, out, R::Shape::from_dims(shape))?;
        // SAFETY: the axes and the output shape were inferred by this layer from the input's shape.
        unsafe { self.core.run(axes, operands) }
    }

    /// The same layer with another activation. The two share their packed weights.
    pub fn with_activation(&self, activation: Activation) -> Result<Self> {
        check::activation(&activation, self.core.descriptor.output_channels())?;
        let mut core = ConvCore::clone(&self.core);
        core.descriptor.activation = activation;
        Ok(Self { core: Arc::new(core), marker: PhantomData })
    }

    /// The shape of the output for an `input` of this shape.
    pub fn output_shape(&self, input: R::Shape) -> Result<R::Shape> {
        Ok(R::Shape::from_dims(self.core.infer_geometry(input.to_dims(), None)?.1))
    }

    /// Packs now what the first call on inputs of this size would pack.
    pub fn prepare(&self, size: R::Size) -> Result<()> {
        self.core.algorithms.prepare(&self.describe_problem(size, Layout::Nhwc)?)
    }

    /// The algorithm that runs on NHWC inputs of this size.
    pub fn algorithm(&self, size: R::Size) -> Result<Algorithm> {
        self.algorithm_in_layout(size, Layout::Nhwc)
    }

    /// The algorithm that runs on inputs of this size, if the input, the output and any residual have
    /// this `layout`. Calls with mixed layouts, or with [`Residual::OutputAfter`], run as NHWC ones.
    pub fn algorithm_in_layout(&self, size: R::Size, layout: Layout) -> Result<Algorithm> {
        Ok(self.core.algorithms.select_algorithm(&self.describe_problem(size, layout)?))
    }

    /// The algorithms that a layer with these settings can be forced to run on NHWC inputs of this size.
    pub fn algorithms(&self, size: R::Size) -> Result<Vec<Algorithm>> {
        self.describe_problem(size, Layout::Nhwc).map(|problem| list_forcible(problem.descriptor))
    }

    /// The widest instruction set that the layer uses.
    pub fn isa(&self) -> Isa {
        self.core.descriptor.backend.isa()
    }

    /// The precision of the weights. Depthwise and dot-product filters, and layers that may use
    /// Winograd's algorithm, store their values in f32 regardless.
    #[cfg(feature = "half")]
    pub fn precision(&self) -> Precision {
        let mut half_precisions = [Precision::F16, Precision::Bf16].into_iter();
        let panel_format = self.core.descriptor.panel_format;
        half_precisions
            .find(|&precision| panel_format == precision.into())
            .unwrap_or(Precision::F32)
    }

    /// The current size of the packed weights, in bytes.
    pub fn packed_bytes(&self) -> usize {
        self.core.algorithms.packed_bytes()
    }

    fn describe_problem(&self, size: R::Size, layout: Layout) -> Result<ConvProblem<'_>> {
        let axes = self.core.descriptor.infer_axes(R::expand_size(size))?;
        Ok(self.core.describe_problem(axes, layout == Layout::Nchw))
    }
}
