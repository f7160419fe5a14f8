//! Pooling with PyTorch's options, on every instruction set, with each tensor next to a guard page.

use crate::layer::{TestRank, ncdhw_shape};
use conv::kind::{Avg, Dim2, Dim3, Max, PoolKind};
use conv::{
    AvgPool2d, BatchShape, GlobalAvgPool, GlobalMaxPool, Images, ImagesBuf, Isa, MaxPool2d, Pool,
    PoolBuilder, Volumes, VolumesMut,
};
use proptest::prelude::*;
use std::sync::Mutex;
use test_support::images::{GuardedImages, ImageStorage};
use test_support::reference::{Tensor, VolumePooling, indices};
use test_support::{
    assert_bitwise_equal, assert_close, count_allocations, create_config, is_reduced_effort,
    random, run_in_pool,
};
use tilework_core::CpuProfile;

#[derive(Clone, Debug)]
struct PoolCase {
    is_3d: bool,
    /// `[n, c, d, h, w]`.
    input_shape: [usize; 5],
    pooling: VolumePooling,
    /// Of the input and the output.
    storages: [ImageStorage; 2],
    /// Non-finite values to insert among the random ones.
    special_values: Vec<(prop::sample::Index, f32)>,
}

/// Cases on `[n, c, h, w]`, a quarter of which get a depth axis.
fn any_pool_case(
    shapes: impl Strategy<Value = [usize; 4]>,
    max_kernel: usize,
) -> impl Strategy<Value = PoolCase> {
    let triple = |max: usize| {
        prop_oneof![(1..=max).prop_map(|value| [value; 3]), prop::array::uniform3(1..=max)]
    };
    let window = (
        triple(max_kernel),
        triple(max_kernel - 1),
        prop_oneof![Just([1; 3]), triple(3)],
        prop::array::uniform6(0..4usize),
    );
    let options = (any::<[bool; 2]>(), prop::option::weighted(0.2, 1..9usize));
    let special =
        prop::sample::select(&[f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY][..]);
    let special_values = prop::collection::vec((any::<prop::sample::Index>(), special), 0..3);
    let shapes = (shapes, prop::option::weighted(0.25, 1..5usize));
    (shapes, window, options, [ImageStorage::any(), ImageStorage::any()], special_values).prop_map(
        |(
            ([n, c, h, w], depth),
            (mut kernel, stride, dilation, padding),
            options,
            storages,
            special_values,
        )| {
            let ([ceil_mode, count_include_pad], divisor_override) = options;
            kernel[0] = depth.map_or(1, |_| kernel[0].min(3));
            let padding = std::array::from_fn(|side| padding[side] % kernel[side % 3]);
            let mut input_shape = [n, c, depth.unwrap_or(1), h, w];
            for axis in 0..3 {
                let effective_kernel_size = (kernel[axis] - 1) * dilation[axis] + 1;
                let min_len =
                    effective_kernel_size.saturating_sub(padding[axis] + padding[3 + axis]);
                input_shape[2 + axis] = input_shape[2 + axis].max(min_len);
            }
            let pooling = VolumePooling {
                kernel,
                stride,
                dilation,
                padding,
                ceil_mode,
                count_include_pad,
                divisor_override,
            };
            PoolCase { is_3d: depth.is_some(), input_shape, pooling, storages, special_values }
        },
    )
}

type Forward<'a> = &'a (dyn Fn(Volumes<'_>, VolumesMut<'_>) -> conv::Result<()> + Sync);

/// The expected outputs of one window setting, and their tolerances.
struct Expected {
    shape: [usize; 5],
    maxima: Vec<(f64, f64)>,
    max_indices: Vec<i64>,
    means: Vec<(f64, f64)>,
}

impl Expected {
    fn new(pooling: VolumePooling, x: Tensor<'_, 5>) -> Self {
        let shape = pooling.output_shape(x.shape());
        let maxima: Vec<_> = indices(shape).map(|index| pooling.max_at(x, index)).collect();
        let means = indices(shape).map(|index| pooling.average_at(x, index));
        Self {
            shape,
            maxima: maxima
                .iter()
                .map(|max| (max.map_or(f64::NEG_INFINITY, |(_, value)| value.into()), 0.0))
                .collect(),
            max_indices: maxima
                .iter()
                .map(|max| max.map_or(-1, |(index, _)| index as i64))
                .collect(),
            means: means.map(|mean| (mean.value, mean.error_bound())).collect(),
        }
    }
}

impl PoolCase {
    /// Checks a layer against `expected`. On large inputs, also checks that its result is independent
    /// of the thread count and the cache sizes, and that a warm call allocates nothing.
    fn check_layer(
        &self,
        x: Volumes<'_>,
        shape: [usize; 5],
        expected: &[(f64, f64)],
        forward: Forward<'_>,
    ) {
        let create_output = || GuardedImages::stack_slices(&[], shape, self.storages[1]);
        let mut output = create_output();
        forward(x, output.volumes_mut(shape[2])).unwrap();
        let actual = output.into_values();
        assert_close(&actual, expected.iter().copied(), self);
        if x.shape().elements().unwrap() <= 10_000 {
            return;
        }
        for (thread_count, profile) in
            [(1, &CpuProfile::SMALLEST_CACHES), (5, &CpuProfile::LARGEST_CACHES)]
        {
            let mut output = create_output();
            let mut call = || profile.scope(|| forward(x, output.volumes_mut(shape[2])).unwrap());
            let warm = run_in_pool(thread_count, || {
                call();
                count_allocations(call).1
            });
            assert!(thread_count > 1 || warm.count == 0, "{warm:?}");
            assert_bitwise_equal(&output.into_values(), &actual, thread_count);
        }
    }

    fn create_builder<R: TestRank, K: PoolKind>(&self, isa: Isa) -> PoolBuilder<R, K> {
        let VolumePooling { kernel, stride, dilation, padding, ceil_mode, .. } = self.pooling;
        let builder = Pool::<R, K>::builder(R::to_per_axis(kernel)).stride(R::to_per_axis(stride));
        builder
            .dilation(R::to_per_axis(dilation))
            .padding(R::to_padding(padding))
            .ceil_mode(ceil_mode)
            .isa(isa)
    }

    fn check_rank<R: TestRank>(&self) {
        let mut values = random(self.input_shape.iter().product(), 1);
        // Rounding some of them creates ties.
        values.iter_mut().step_by(2).for_each(|value| *value = value.round() + 0.0);
        self.special_values.iter().for_each(|(index, value)| *index.get_mut(&mut values) = *value);
        let (tensor, [_, _, size @ ..]) =
            (Tensor::ncdhw(&values, self.input_shape), self.input_shape);
        let [windowed, global] =
            [self.pooling, VolumePooling::new(size)].map(|pooling| Expected::new(pooling, tensor));
        let x = GuardedImages::stack_slices(&values, self.input_shape, self.storages[0]);
        let x = x.volumes(size[0]);
        let index_shape = R::Shape::from_dims(ncdhw_shape(windowed.shape).to_dims());
        let max_indices =
            Mutex::new(ImagesBuf::zeros(index_shape, self.storages[0].layout).unwrap());
        for isa in Isa::available() {
            let max = self.create_builder::<R, Max>(isa).build().unwrap();
            self.check_layer(x, windowed.shape, &windowed.maxima, &|x, y| {
                max.forward_into(R::to_view(x)?, R::to_view_mut(y)?)
            });
            self.check_layer(x, windowed.shape, &windowed.maxima, &|x, y| {
                let mut indices = max_indices.lock().unwrap();
                max.forward_with_indices_into(R::to_view(x)?, R::to_view_mut(y)?, &mut *indices)?;
                let view = indices.view().into_volumes();
                let actual = self::indices(windowed.shape)
                    .map(|[n, c, z, y, x]| view.get_voxel([n, z, y, x, c]).unwrap());
                assert!(actual.eq(&windowed.max_indices), "{self:?}");
                indices.as_mut_slice().fill(i64::MIN);
                Ok(())
            });
            let mean = self
                .create_builder::<R, Avg>(isa)
                .count_include_pad(self.pooling.count_include_pad);
            let mean = self
                .pooling
                .divisor_override
                .into_iter()
                .fold(mean, PoolBuilder::divisor_override)
                .build()
                .unwrap();
            self.check_layer(x, windowed.shape, &windowed.means, &|x, y| {
                mean.forward_into(R::to_view(x)?, R::to_view_mut(y)?)
            });

            let (max, mean) =
                (GlobalMaxPool::with_isa(isa).unwrap(), GlobalAvgPool::with_isa(isa).unwrap());
            assert_eq!([max.isa(), mean.isa()], [isa; 2]);
            self.check_layer(x, global.shape, &global.maxima, &|x, y| {
                max.forward_into(R::to_view(x)?, R::to_view_mut(y)?)
            });
            self.check_layer(x, global.shape, &global.means, &|x, y| {
                mean.forward_into(R::to_view(x)?, R::to_view_mut(y)?)
            });
        }
    }

    fn check(&self) {
        if self.is_3d { self.check_rank::<Dim3>() } else { self.check_rank::<Dim2>() }
    }
}

proptest! {
    #![proptest_config(create_config(400))]

    #[test]
    fn small_inputs_match_f64(case in any_pool_case([1..3usize, 1..80usize, 1..9usize, 1..12usize], 5)) {
        case.check();
    }

    #[test]
    fn long_rows_of_few_channels_match_f64(case in any_pool_case([1..3usize, 1..7usize, 1..7usize, 1..150usize], 5)) {
        case.check();
    }
}

proptest! {
    #![proptest_config(create_config(60))]

    #[test]
    fn windows_that_share_a_column_match_f64(
        mut case in any_pool_case([1..3usize, 1..50usize, 3..9usize, 3..20usize], 3),
    ) {
        let VolumePooling { kernel, stride, dilation, .. } = &mut case.pooling;
        for axis in 1..3 {
            (kernel[axis], stride[axis], dilation[axis]) = (3, 2, 1);
        }
        case.check();
    }


    #[test]
    fn large_windows_match_f64(case in any_pool_case([1..3usize, 1..20usize, 1..30usize, 1..30usize], 14)) {
        case.check();
    }
}

proptest! {
    #![proptest_config(create_config(10))]

    #[test]
    fn large_inputs_match_f64(
        case in any_pool_case(prop_oneof![
            [1..3usize, 60..140usize, 20..30usize, 20..30usize],
            [1..2usize, 1..5usize, 100..200usize, 100..300usize],
            [1..2usize, 10..40usize, 1..2usize, 2000..4000usize],
        ], 5),
    ) {
        case.check();
    }
}

#[test]
fn the_default_stride_is_the_kernel_size() -> conv::Result<()> {
    let x = Images::nchw(&[1.0, 2.0, 3.0, f32::NAN, 5.0, 6.0, 7.0, 8.0], [1, 1, 2, 4])?;
    let nan = (f64::NAN, 0.0);
    assert_close(MaxPool2d::builder(2).build()?.forward(x)?.as_slice(), [(6.0, 0.0), nan], "max");
    assert_close(AvgPool2d::builder(2).build()?.forward(x)?.as_slice(), [(3.5, 0.0), nan], "mean");
    Ok(())
}

#[test]
fn indices_are_those_of_pytorch() -> conv::Result<()> {
    let x = Images::nchw(&[1.0, 6.0, f32::NAN, 3.0, 6.0, 5.0, 7.0, f32::NAN], [1, 1, 2, 4])?;
    let (maxima, indices) = MaxPool2d::builder(2).build()?.forward_with_indices(x)?;
    assert_close(maxima.as_slice(), [(6.0, 0.0), (f64::NAN, 0.0)], "maxima");
    assert_eq!(indices.as_slice(), [1, 7]);
    Ok(())
}

#[test]
fn the_error_of_a_mean_is_independent_of_the_window_size() -> conv::Result<()> {
    let side = if is_reduced_effort() { 64 } else { 2000 };
    let values = vec![0.7; 2 * side * side];
    for [height, width] in [[1, side * side], [side * side, 1], [side; 2]] {
        let window = AvgPool2d::builder([height, width]).build()?;
        for x in [
            Images::nhwc(&values, [1, height, width, 2])?,
            Images::nchw(&values, [1, 2, height, width])?,
        ] {
            for output in [GlobalAvgPool::new().forward(x)?, window.forward(x)?] {
                assert_close(output.as_slice(), [(0.7, 1e-6); 2], (x.shape(), x.layout()));
            }
        }
    }
    Ok(())
}

#[test]
fn a_nan_beside_the_padding_has_the_same_bits_in_any_batch() -> conv::Result<()> {
    const SAMPLE_LEN: usize = 35 * 8 * 8;
    let mut values = vec![1.0; 8 * SAMPLE_LEN];
    values[(33 * 8 + 2) * 8 + 7] = f32::NAN;
    let pool = MaxPool2d::builder(5).stride(1).padding(2).build()?;
    let [alone, batched] = [1, 8].map(|batch| {
        let x = Images::nchw(&values[..batch * SAMPLE_LEN], [batch, 35, 8, 8]).unwrap();
        let y = run_in_pool(1, || pool.forward(x)).unwrap();
        Vec::from_iter(y.as_slice()[..SAMPLE_LEN].iter().map(|value| value.to_bits()))
    });
    assert_eq!(alone, batched);
    Ok(())
}
