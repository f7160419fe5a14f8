//! Arbitrary arguments never cause a panic, and an error leaves the output unmodified.

use crate::layer::{AnyPadding, LayerSettings, TestRank, ncdhw_shape};
use conv::kind::{Avg, Dim2, Dim3, Max, PoolKind};
use conv::{
    Activation, Algorithm, BatchShape, GlobalPool, Isa, Layout, Padding, PaddingMode, Pool,
    PoolBuilder, Residual, Result, VolumeShape, Volumes, VolumesMut, WeightOrder, Weights,
};
use proptest::prelude::*;
use test_support::{Guard, Guarded, boundary_size, fuzz_arguments};

/// The limit on the length of each tensor.
const MAX_LEN: usize = 3000;

/// Arguments that need not be valid.
#[derive(Clone, Debug)]
struct FuzzArgs {
    rank: usize,
    /// `[n, c, d, h, w]`.
    input_shape: [usize; 5],
    layout: Layout,
    kernel: [usize; 3],
    stride: [usize; 3],
    dilation: [usize; 3],
    padding: AnyPadding,
}

/// Mostly `default`. Values just within the limits pass validation and stress the arithmetic.
fn any_setting(default: usize) -> impl Strategy<Value = usize> + Clone {
    prop_oneof![24 => Just(default), 6 => boundary_size(), 1 => Just(1 << 29), 1 => Just(1 << 30)]
}

fn any_len() -> impl Strategy<Value = usize> + Clone {
    prop_oneof![2 => 1..5usize, 1 => boundary_size()]
}

fn any_args(ranks: std::ops::RangeInclusive<usize>) -> impl Strategy<Value = FuzzArgs> {
    let named = prop::sample::select(&[Padding::Same, Padding::SameLower, Padding::Valid][..]);
    let padding = prop_oneof![
        named.prop_map(AnyPadding::Named),
        prop::array::uniform6(any_setting(1)).prop_map(AnyPadding::Explicit)
    ];
    let layout = prop::sample::select(&[Layout::Nhwc, Layout::Nchw][..]);
    let window = (
        prop::array::uniform3(any_setting(2)),
        prop::array::uniform2(prop::array::uniform3(any_setting(1))),
    );
    (ranks, prop::array::uniform5(any_len()), layout, window, padding).prop_map(
        |(rank, mut input_shape, layout, (kernel, [stride, dilation]), padding)| {
            input_shape[2..5 - rank].fill(1);
            FuzzArgs { rank, input_shape, layout, kernel, stride, dilation, padding }
        },
    )
}

/// A tensor of `shape`, truncated to [`MAX_LEN`].
fn create_tensor(shape: &[usize]) -> Guarded {
    let len = shape.iter().copied().fold(1, usize::wrapping_mul).min(MAX_LEN);
    Guarded::new(&vec![7.0; len], Guard::After)
}

impl FuzzArgs {
    /// Calls `forward` with an output of `output_shape` if that is valid and small, and otherwise with
    /// one of another shape. Returns whether it computed any output.
    fn call(
        &self,
        output_shape: Result<VolumeShape>,
        forward: impl Fn(Volumes<'_>, VolumesMut<'_>) -> Result<()>,
    ) -> bool {
        let x = create_tensor(&self.input_shape);
        let Ok(x) = Volumes::new(&x, ncdhw_shape(self.input_shape), self.layout) else {
            return false;
        };
        let shape =
            output_shape.ok().filter(|shape| shape.elements().is_ok_and(|len| len <= MAX_LEN));
        let shape = shape.unwrap_or(ncdhw_shape([1; 5]));
        let mut output = create_tensor(&[shape.elements().unwrap()]);
        let result = forward(x, VolumesMut::new(&mut output, shape, self.layout).unwrap());
        assert!(result.is_ok() || output.iter().all(|&y| y == 7.0));
        result.is_ok() && !output.is_empty()
    }

    fn create_pool_builder<R: TestRank, K: PoolKind>(&self, ceil_mode: bool) -> PoolBuilder<R, K> {
        Pool::<R, K>::builder(R::to_per_axis(self.kernel))
            .stride(R::to_per_axis(self.stride))
            .dilation(R::to_per_axis(self.dilation))
            .padding(self.padding.convert::<R>())
            .ceil_mode(ceil_mode)
    }

    fn call_with_indices<R: TestRank>(&self, ceil_mode: bool) -> bool {
        let Ok(pool) = self.create_pool_builder::<R, Max>(ceil_mode).build() else { return false };
        self.call(self.infer_pool_shape(&pool), |x, y| {
            let mut indices = vec![0; y.shape().elements()?];
            pool.forward_with_indices_into(R::to_view(x)?, R::to_view_mut(y)?, &mut indices)
        })
    }

    fn infer_pool_shape<R: TestRank, K: PoolKind>(&self, pool: &Pool<R, K>) -> Result<VolumeShape> {
        let shape =
            pool.output_shape(R::Shape::from_dims(ncdhw_shape(self.input_shape).to_dims()))?;
        Ok(VolumeShape::from_dims(shape.to_dims()))
    }

    fn call_pool<R: TestRank, K: PoolKind>(
        &self,
        ceil_mode: bool,
        configure: impl FnOnce(PoolBuilder<R, K>) -> PoolBuilder<R, K>,
    ) -> bool {
        let input_shape = ncdhw_shape(self.input_shape);
        let global = GlobalPool::<K>::new();
        self.call(global.output_shape(input_shape), |x, y| global.forward_into(x, y));

        let Ok(pool) = configure(self.create_pool_builder(ceil_mode)).build() else { return false };
        self.call(self.infer_pool_shape(&pool), |x, y| {
            pool.forward_into(R::to_view(x)?, R::to_view_mut(y)?)
        })
    }
}

#[test]
fn arbitrary_convolutions_never_panic() {
    use PaddingMode::{Circular, Reflect, Replicate, Zeros};
    use WeightOrder::{Hwcm, Hwio, Ihwo, Ohwi, Oihw};
    let algorithm = prop_oneof![
        prop::sample::select(
            &[
                Algorithm::Direct,
                Algorithm::Lanewise,
                Algorithm::Pixelwise,
                Algorithm::Subpixel,
                Algorithm::PointwiseNchw
            ][..]
        ),
        [any_setting(2), any_setting(2)].prop_map(|tile| Algorithm::Winograd { tile }),
    ];
    let arguments = (
        any_args(1..=3),
        ([any_len(), any_len()], any_setting(1)),
        prop::option::of(prop::array::uniform3(any_setting(0))),
        prop::option::weighted(0.1, prop::sample::select(&[Oihw, Hwio, Ohwi, Hwcm, Ihwo][..])),
        prop::sample::select(&[Zeros, Reflect, Replicate, Circular][..]),
        prop::option::weighted(0.3, algorithm),
    );
    fuzz_arguments(20_000, 0.1, arguments, |arguments| {
        let (mut args, ([grouped, other], groups), output_padding, order, padding_mode, algorithm) =
            arguments;
        if order.is_none() {
            args.input_shape[1] =
                if output_padding.is_some() { grouped } else { other.wrapping_mul(groups) };
        }
        let weight_shape = [&[grouped, other], &args.kernel[3 - args.rank..]].concat();
        let settings = LayerSettings {
            weights: Weights::F32(&create_tensor(&weight_shape)),
            precision: None,
            weight_shape,
            order: order.unwrap_or_default(),
            stride: args.stride,
            dilation: args.dilation,
            padding: args.padding,
            padding_mode,
            output_padding,
            groups,
            bias: None,
            batch_norm: None,
            output_scale: None,
            activation: Activation::Relu,
            isa: Isa::best(),
            algorithm,
        };
        let Ok(layer) = settings.build() else { return false };
        let shape = ncdhw_shape(args.input_shape);
        let is_size_valid = layer.algorithm(shape.size(), args.layout).is_ok();
        assert_eq!(
            [layer.algorithms(shape.size()).is_ok(), layer.prepare(shape.size()).is_ok()],
            [is_size_valid; 2]
        );
        let residual = (grouped == 2).then_some(Residual::OutputAfter);
        args.call(layer.output_shape(shape), |x, y| layer.forward_into(x, residual, y))
    });
}

#[test]
fn arbitrary_pooling_never_panics() {
    fn call_both<R: TestRank>(
        args: &FuzzArgs,
        [ceil_mode, count_include_pad]: [bool; 2],
        divisor: Option<usize>,
    ) -> bool {
        args.call_pool::<R, Max>(ceil_mode, |builder| builder)
            & args.call_with_indices::<R>(ceil_mode)
            & args.call_pool::<R, Avg>(ceil_mode, |builder| {
                divisor.into_iter().fold(
                    builder.count_include_pad(count_include_pad),
                    PoolBuilder::divisor_override,
                )
            })
    }
    let arguments = (any_args(2..=3), any::<[bool; 2]>(), prop::option::of(boundary_size()));
    fuzz_arguments(10_000, 0.1, arguments, |(args, flags, divisor)| match args.rank {
        2 => call_both::<Dim2>(&args, flags, divisor),
        _ => call_both::<Dim3>(&args, flags, divisor),
    });
}
