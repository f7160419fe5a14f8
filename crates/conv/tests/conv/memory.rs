//! Memory use: bounded scratch, no allocation in warm calls, and allocation failures.

use crate::case::Case;
use crate::layer::ncdhw_shape;
use crate::problem::{Problem, Tiles, Variant, WINOGRAD_BOUND};
use crate::strategies::{any_case, large_sizes, small_sizes};
use conv::{
    Algorithm, AvgPool2d, Error, Images, ImagesMut, Isa, Layout, MaxPool2d, Volumes, VolumesMut,
};
use proptest::prelude::*;
use std::assert_matches;
use test_support::reference::{Edge, Tensor};
use test_support::{
    assert_bitwise_equal, assert_close, count_allocations, create_config, fail_each_allocation,
    is_reduced_effort, random, run_in_pool,
};

/// The driver's limit of 4 MiB on staged blocks, and the algorithms' own blocks.
const MAX_SCRATCH_BYTES: usize = 8 << 20;
const WINOGRAD: Option<Algorithm> = Some(Algorithm::Winograd { tile: [2, 4] });
const DIRECT: Option<Algorithm> = Some(Algorithm::Direct);

/// Runs a case without an epilogue on one thread, compares a sample of its outputs with f64, and
/// returns its peak scratch in bytes. The tensors are in the layout of `case.storages[0]`.
fn measure_scratch(case: Case, algorithm: Option<Algorithm>) -> usize {
    let (layout, input_shape, output_shape) =
        (case.storages[0].layout, case.input_shape, case.output_shape());
    let mut problem = Problem::new(Case {
        input_shape: [0, input_shape[1], input_shape[2], input_shape[3], input_shape[4]],
        ..case
    });
    problem.x = random(input_shape.iter().product(), 1);
    let (case, layer) = (&problem.case, problem.build(Variant { algorithm, ..Variant::default() }));
    layer.prepare(case.size()).unwrap();
    let mut output = vec![f32::NAN; output_shape.iter().product()];
    let x = Volumes::new(&problem.x, ncdhw_shape(input_shape), layout).unwrap();
    let y = VolumesMut::new(&mut output, ncdhw_shape(output_shape), layout).unwrap();
    let (result, allocations) =
        run_in_pool(1, || count_allocations(|| layer.forward_into(x, None, y)));
    result.unwrap();

    assert!(!output.iter().any(|y| y.is_nan()), "an output was not written: {case:?}");
    let [x, output] =
        [(&problem.x, input_shape), (&output, output_shape)].map(|(values, [n, c, d, h, w])| {
            match layout {
                Layout::Nchw => Tensor::ncdhw(values, [n, c, d, h, w]),
                Layout::Nhwc => Tensor::ndhwc(values, [n, d, h, w, c]),
            }
        });
    let diagonal = (0..=200).map(|step| output_shape.map(|len| (len - 1) * step / 200));
    let scattered = (0..300).map(|step| {
        [0, 1, 2, 3, 4].map(|axis| step * (7919 + 104_729 * axis) % output_shape[axis])
    });
    let indices: Vec<_> = diagonal.chain(scattered).collect();
    let weights = Tensor::ncdhw(&problem.weights, case.weight_shape());
    let sums: Vec<_> = indices.iter().map(|&index| case.settings.at(x, weights, index)).collect();
    let tolerance = WINOGRAD_BOUND * sums.iter().map(|sum| sum.magnitude).fold(0.0, f64::max);
    let actual: Vec<_> = indices.iter().map(|&index| output.at(index)).collect();
    assert_close(&actual, sums.iter().map(|sum| (sum.value, tolerance)), (case, algorithm));
    allocations.peak_bytes
}

#[test]
fn scratch_is_independent_of_the_input_size() {
    let size = if is_reduced_effort() { 8 } else { 300 };
    let shapes = [
        [1, 8, size, size],
        [1, 8, 1, size * size],
        [1, 8, size * size, 1],
        [size * size / 9, 8, 3, 3],
    ];
    let mut cases = Vec::from(shapes.map(|shape| Case::new_2d(shape, 8, [3, 3], 1)));
    cases.push(Case::new_3d([1, 8, size, size / 8, 8], 8, [3; 3], 1));
    // One of its phases has a single tap, and so runs as a direct convolution within Winograd's blocks.
    cases.push(
        cases[0].clone().with_settings(|s| (s.stride, s.output_padding) = ([2; 3], Some([0; 3]))),
    );
    for case in cases {
        for layout in [Layout::Nhwc, Layout::Nchw] {
            for algorithm in [DIRECT, WINOGRAD] {
                let bytes = measure_scratch(case.in_layout(layout), algorithm);
                assert!(bytes < 2 << 20, "{case:?} in {layout:?} by {algorithm:?}: {bytes} bytes");
            }
        }
    }
}

#[test]
fn scratch_is_bounded_for_any_dilation_stride_and_padding_mode() {
    // Each input is several times the limit, or a quarter of it with reduced effort.
    let scale = |len: usize| if is_reduced_effort() { len / 16 } else { len };
    let dilate = |shape, dilation: usize| {
        let case = Case::new_2d(shape, 2, [3, 3], dilation).in_layout(Layout::Nchw);
        case.with_settings(|settings| settings.dilation = [dilation; 3])
    };
    let sequence = Case { rank: 1, ..dilate([1, 64, 1, scale(100_000)], scale(30_001)) }
        .in_layout(Layout::Nhwc);
    let volume = Case::new_3d([1, scale(64), 40, 40, 64], 2, [3; 3], 13).in_layout(Layout::Nchw);
    let mut cases = vec![
        dilate([1, scale(512), 100, 130], 36),
        dilate([1, scale(16), 600, 700], 255),
        dilate([1, scale(32), 400, 500], 150)
            .with_settings(|s| (s.stride, s.output_padding) = ([2; 3], Some([1; 3]))),
        dilate([1, scale(32), 400, 500], 151)
            .with_settings(|s| (s.stride, s.output_padding) = ([2; 3], Some([1; 3]))),
        volume.with_settings(|settings| settings.dilation = [13; 3]),
    ];
    for edge in [Edge::Reflect, Edge::Replicate, Edge::Circular] {
        cases.push(sequence.clone().with_settings(|settings| settings.edge = edge));
    }
    for case in cases {
        let tile = [if case.rank == 1 { 1 } else { 2 }, 3];
        for algorithm in [DIRECT, Some(Algorithm::Winograd { tile })] {
            let bytes = measure_scratch(case.clone(), algorithm);
            assert!(bytes <= MAX_SCRATCH_BYTES, "{case:?} by {algorithm:?}: {bytes} bytes");
        }
    }
    let depthwise = Case { output_channels: 64, ..sequence }
        .with_settings(|s| (s.groups, s.edge) = (64, Edge::Reflect));
    let strided =
        dilate([1, scale(64), 300, 400], 1).with_settings(|settings| settings.stride = [90; 3]);
    for case in [depthwise, strided] {
        let bytes = measure_scratch(case.clone(), None);
        assert!(bytes <= MAX_SCRATCH_BYTES, "{case:?}: {bytes} bytes");
    }
}

type Forward<'a> = dyn Fn(Images<'_>) -> conv::Result<conv::ImagesBuf> + Sync + 'a;

#[test]
fn pooling_scratch_is_bounded_for_any_window() -> conv::Result<()> {
    let size = if is_reduced_effort() { 150 } else { 1100 };
    let values = random(6 * size * size, 1);
    let nchw = Images::nchw(&values, [1, 6, size, size])?;
    let nhwc = nchw.to_layout(Layout::Nhwc)?;
    let max = |kernel: usize, stride: usize, dilation: usize| {
        MaxPool2d::builder(kernel).stride(stride).dilation(dilation).build()
    };
    let (dilated, large, mean) = (
        max(3, 3, size / 3)?,
        max(size - 20, 10, 1)?,
        AvgPool2d::builder(size - 3).stride(3).build()?,
    );
    let layers: [&Forward<'_>; 3] =
        [&|x| dilated.forward(x), &|x| large.forward(x), &|x| mean.forward(x)];
    for (index, forward) in layers.into_iter().enumerate() {
        let outputs = [nchw, nhwc.view()].map(|x| {
            let (output, allocations) = run_in_pool(1, || count_allocations(|| forward(x)));
            assert!(allocations.peak_bytes <= MAX_SCRATCH_BYTES, "layer {index}: {allocations:?}");
            output.and_then(|output| output.to_layout(Layout::Nhwc)).unwrap()
        });
        assert_bitwise_equal(outputs[0].as_slice(), outputs[1].as_slice(), index);
    }
    Ok(())
}

proptest! {
    #![proptest_config(create_config(30))]

    #[test]
    fn a_warm_call_allocates_nothing(case in any_case(prop_oneof![large_sizes(), small_sizes()]), tile in 0..1000usize) {
        let problem = Problem::new(case);
        for variant in problem.list_variants(Tiles::One(tile)).into_iter().filter(|v| v.isa == Isa::best()) {
            let layer = problem.build(variant);
            layer.prepare(problem.case.size())?;
            let packed_bytes = layer.packed_bytes();
            problem.run_with(&*layer, |call| run_in_pool(1, || {
                let (result, cold) = count_allocations(&mut *call);
                assert!(result.is_ok() && cold.peak_bytes <= 16 << 20, "{variant:?}: {cold:?}");
                assert_eq!(count_allocations(call).1.count, 0, "{variant:?}");
            }));
            prop_assert_eq!(layer.packed_bytes(), packed_bytes);
        }
    }
}

#[test]
fn an_allocation_failure_leaves_the_output_unmodified() -> conv::Result<()> {
    let transpose =
        |case: Case| case.with_settings(|s| (s.stride, s.output_padding) = ([2; 3], Some([0; 3])));
    let cases = [
        Case::new_2d([2, 24, 40, 50], 20, [3; 2], 1),
        Case::new_2d([2, 24, 40, 50], 20, [1; 2], 0),
        Case::new_2d([1, 24, 40, 50], 24, [3; 2], 1).with_settings(|settings| settings.groups = 12),
        Case::new_3d([1, 16, 5, 20, 20], 16, [3; 3], 1),
        transpose(Case::new_2d([1, 16, 30, 30], 16, [3; 2], 1)),
        transpose(Case::new_2d([1, 16, 50, 50], 1, [4; 2], 1)),
    ];
    for problem in cases.map(Problem::new) {
        let x = Volumes::ncdhw(&problem.x, problem.case.input_shape)?;
        let mut output = vec![7.0; problem.residual.len()];
        for variant in problem.list_variants(Tiles::One(0)) {
            // Each attempt has a new layer, which has not yet packed Winograd's weights.
            let mut layers: Vec<_> = (0..12).map(|_| problem.build(variant)).collect();
            let attempts = fail_each_allocation(|| {
                output.fill(7.0);
                let y = VolumesMut::ncdhw(&mut output, problem.case.output_shape()).unwrap();
                let result = layers.pop().unwrap().forward_into(x, None, y);
                (result, output.iter().all(|&y| y == 7.0))
            });
            for attempt in attempts {
                assert_matches!(attempt, (Err(Error::OutOfMemory { .. }), true), "{variant:?}");
            }
        }
    }
    Ok(())
}

/// An infallible allocation would abort the test.
#[test]
fn building_returns_an_error_if_any_large_allocation_fails() {
    let long_kernel = Case { rank: 1, ..Case::new_2d([1, 1, 1, 1], 1, [1, 2048], 0) }.make_valid();
    let transpose = |case: &Case, stride| {
        case.clone().with_settings(|s| (s.stride, s.output_padding) = ([stride; 3], Some([0; 3])))
    };
    let many_channels = Case {
        has_batch_norm: true,
        has_output_scale: true,
        ..Case::new_2d([1; 4], 2048, [1; 2], 0)
    };
    let depthwise = Case::new_2d([1, 600, 3, 3], 600, [3; 2], 0)
        .with_settings(|settings| settings.groups = 600);
    let cases = [
        transpose(&long_kernel, 1),
        transpose(&long_kernel, 1024),
        transpose(&long_kernel, 1023),
        long_kernel,
        many_channels,
        depthwise,
        Case::new_3d([1, 1, 100, 1, 1], 1, [100, 1, 1], 0),
        Case::new_2d([1, 64, 24, 24], 64, [3; 2], 1),
    ];
    for case in cases {
        let (size, problem) = (case.size(), Problem::new(case));
        let results = problem.with_settings(Variant::default(), |settings| {
            fail_each_allocation(|| settings.build()?.prepare(size))
        });
        for result in results {
            assert_matches!(result, Err(Error::OutOfMemory { .. }), "{:?}", problem.case);
        }
    }
}

#[test]
#[ignore = "slow: its column matrix would take 16.6 GB"]
fn a_wide_kernel_needs_no_column_matrix() {
    for layout in [Layout::Nhwc, Layout::Nchw] {
        let case = Case::new_2d([16, 64, 224, 224], 3, [9; 2], 4).in_layout(layout);
        assert!(measure_scratch(case, None) < 64_000_000);
    }
}

#[test]
#[ignore = "slow: takes 11 GB of memory"]
fn a_tensor_may_have_more_than_two_billion_elements() -> conv::Result<()> {
    let shape @ [n, c, h, w] = [1, 32, 8200, 8200];
    for (layout, algorithm) in [(Layout::Nhwc, WINOGRAD), (Layout::Nchw, DIRECT)] {
        assert!(
            measure_scratch(Case::new_2d(shape, 1, [3; 2], 1).in_layout(layout), algorithm)
                < 64_000_000
        );
    }
    let (mut x, mut y) = (vec![0.0; n * c * h * w], vec![f32::NAN; 32 * 41 * 41]);
    x[n * c * h * w - 1] = 5.0;
    let output = ImagesMut::nhwc(&mut y, [1, 41, 41, 32])?;
    MaxPool2d::builder(200).build()?.forward_into(Images::nhwc(&x, [n, h, w, c])?, output)?;
    assert_eq!((y.pop(), y.iter().all(|&y| y == 0.0)), (Some(5.0), true));
    Ok(())
}
