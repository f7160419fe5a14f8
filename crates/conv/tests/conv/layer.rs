//! The six convolution types behind one interface, with three spatial axes.

use conv::kind::{Dim1, Dim2, Dim3, Direction, Forward, Rank, Transposed};
use conv::{
    Activation, Algorithm, BatchNorm, BatchShape, Conv, ConvBuilder, Images, ImagesMut, Isa,
    Layout, Padding, PaddingMode, Precision, Residual, Result, VolumeShape, Volumes, VolumesBuf,
    VolumesMut, WeightOrder, Weights,
};
use std::fmt::Debug;

/// Converts three-axis arguments to those of a rank, by dropping the leading axes.
pub trait TestRank: Rank {
    fn to_size(values: [usize; 3]) -> Self::Size;
    fn to_per_axis(values: [usize; 3]) -> Self::PerAxis;
    fn to_padding(sides: [usize; 6]) -> Self::Padding;
    fn to_weight_shape(shape: &[usize]) -> Self::WeightShape;
    fn to_view(x: Volumes<'_>) -> Result<Images<'_, f32, Self::Shape>>;
    fn to_view_mut(y: VolumesMut<'_>) -> Result<ImagesMut<'_, f32, Self::Shape>>;
}

macro_rules! impl_test_rank {
    ($rank:ty, |$values:pat_param| $size:expr, |$sides:pat_param| $padding:expr, |$view:ident| $convert:expr) => {
        impl TestRank for $rank {
            fn to_size($values: [usize; 3]) -> Self::Size {
                $size
            }
            fn to_per_axis(values: [usize; 3]) -> Self::PerAxis {
                Self::to_size(values).into()
            }
            fn to_padding($sides: [usize; 6]) -> Self::Padding {
                $padding.into()
            }
            fn to_weight_shape(shape: &[usize]) -> Self::WeightShape {
                shape.try_into().unwrap()
            }
            fn to_view($view: Volumes<'_>) -> Result<Images<'_, f32, Self::Shape>> {
                $convert
            }
            fn to_view_mut($view: VolumesMut<'_>) -> Result<ImagesMut<'_, f32, Self::Shape>> {
                $convert
            }
        }
    };
}
impl_test_rank!(Dim1, |[_, _, w]| w, |[_, _, l, _, _, r]| [l, r], |view| view.into_images());
impl_test_rank!(Dim2, |[_, h, w]| [h, w], |[_, t, l, _, b, r]| [t, l, b, r], |view| view
    .into_images());
impl_test_rank!(Dim3, |size| size, |sides| sides, |view| Ok(view));

/// Converts `[n, c, d, h, w]` to a `VolumeShape`.
pub fn ncdhw_shape([batch, channels, depth, height, width]: [usize; 5]) -> VolumeShape {
    VolumeShape { batch, depth, height, width, channels }
}

/// An explicit padding, or a named one.
#[derive(Clone, Copy, Debug)]
pub enum AnyPadding {
    Explicit([usize; 6]),
    Named(Padding),
}

impl AnyPadding {
    pub fn convert<R: TestRank>(self) -> R::Padding {
        match self {
            Self::Explicit(sides) => R::to_padding(sides),
            Self::Named(padding) => padding.into(),
        }
    }
}

/// The arguments of a builder.
#[derive(Clone)]
pub struct LayerSettings<'a> {
    pub weights: Weights<'a>,
    /// The argument of `round_to`.
    pub precision: Option<Precision>,
    /// Its length determines the rank.
    pub weight_shape: Vec<usize>,
    pub order: WeightOrder,
    pub stride: [usize; 3],
    pub dilation: [usize; 3],
    pub padding: AnyPadding,
    pub padding_mode: PaddingMode,
    /// `Some` for a transposed layer.
    pub output_padding: Option<[usize; 3]>,
    pub groups: usize,
    pub bias: Option<&'a [f32]>,
    pub batch_norm: Option<BatchNorm<'a>>,
    pub output_scale: Option<&'a [f32]>,
    pub activation: Activation,
    pub isa: Isa,
    pub algorithm: Option<Algorithm>,
}

impl<'a> LayerSettings<'a> {
    pub fn build(&self) -> Result<Box<dyn Layer>> {
        match self.weight_shape.len() {
            3 => self.build_rank::<Dim1>(),
            4 => self.build_rank::<Dim2>(),
            _ => self.build_rank::<Dim3>(),
        }
    }

    fn build_rank<R: TestRank>(&self) -> Result<Box<dyn Layer>> {
        Ok(match self.output_padding {
            None => Box::new(self.build_forward::<R>()?),
            Some(_) => Box::new(self.build_transposed::<R>()?),
        })
    }

    pub fn build_forward<R: TestRank>(&self) -> Result<Conv<R, Forward>> {
        self.create_builder().padding_mode(self.padding_mode).build()
    }

    pub fn build_transposed<R: TestRank>(&self) -> Result<Conv<R, Transposed>> {
        self.create_builder().output_padding(R::to_per_axis(self.output_padding.unwrap())).build()
    }

    fn create_builder<R: TestRank, D: Direction>(&self) -> ConvBuilder<'a, R, D> {
        let builder =
            Conv::<R, D>::builder_from(self.weights, R::to_weight_shape(&self.weight_shape))
                .weight_order(self.order)
                .stride(R::to_per_axis(self.stride))
                .dilation(R::to_per_axis(self.dilation))
                .padding(self.padding.convert::<R>())
                .groups(self.groups)
                .activation(self.activation.clone())
                .isa(self.isa);
        let builder = self.precision.into_iter().fold(builder, ConvBuilder::round_to);
        let builder = self.bias.into_iter().fold(builder, ConvBuilder::bias);
        let builder = self.batch_norm.into_iter().fold(builder, ConvBuilder::batch_norm);
        let builder = self.output_scale.into_iter().fold(builder, ConvBuilder::output_scale);
        self.algorithm.into_iter().fold(builder, ConvBuilder::algorithm)
    }
}

/// The methods of [`Conv`], for any rank and direction.
pub trait Layer: Debug + Send + Sync {
    fn forward(&self, x: Volumes<'_>) -> Result<VolumesBuf>;
    fn forward_into(
        &self,
        x: Volumes<'_>,
        residual: Option<Residual<Volumes<'_>>>,
        output: VolumesMut<'_>,
    ) -> Result<()>;
    fn output_shape(&self, input: VolumeShape) -> Result<VolumeShape>;
    fn prepare(&self, size: [usize; 3]) -> Result<()>;
    fn algorithm(&self, size: [usize; 3], layout: Layout) -> Result<Algorithm>;
    fn algorithms(&self, size: [usize; 3]) -> Result<Vec<Algorithm>>;
    fn packed_bytes(&self) -> usize;
}

impl<R: TestRank, D: Direction> Layer for Conv<R, D> {
    fn forward(&self, x: Volumes<'_>) -> Result<VolumesBuf> {
        let output = self.forward(R::to_view(x)?)?;
        output.view().into_volumes().to_layout(output.layout())
    }

    fn forward_into(
        &self,
        x: Volumes<'_>,
        residual: Option<Residual<Volumes<'_>>>,
        output: VolumesMut<'_>,
    ) -> Result<()> {
        let (x, output) = (R::to_view(x)?, R::to_view_mut(output)?);
        match residual.map(|residual| residual.map(|tensor| R::to_view(tensor).unwrap())) {
            Some(residual) => self.forward_residual_into(x, residual, output),
            None => self.forward_into(x, output),
        }
    }

    fn output_shape(&self, input: VolumeShape) -> Result<VolumeShape> {
        let output = self.output_shape(R::Shape::from_dims(input.to_dims()))?;
        Ok(VolumeShape::from_dims(output.to_dims()))
    }

    fn prepare(&self, size: [usize; 3]) -> Result<()> {
        self.prepare(R::to_size(size))
    }

    fn algorithm(&self, size: [usize; 3], layout: Layout) -> Result<Algorithm> {
        self.algorithm_in_layout(R::to_size(size), layout)
    }

    fn algorithms(&self, size: [usize; 3]) -> Result<Vec<Algorithm>> {
        self.algorithms(R::to_size(size))
    }

    fn packed_bytes(&self) -> usize {
        self.packed_bytes()
    }
}
