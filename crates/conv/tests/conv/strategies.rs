//! Random cases, and strategies for the layers that have algorithms of their own.

use crate::case::Case;
use conv::{Activation, Layout, Residual, WeightOrder};
use proptest::prelude::*;
use test_support::epilogue::EpilogueCase;
use test_support::images::ImageStorage;
use test_support::reference::{Edge, VolumeConvolution};

/// A batch size, `[groups, inputs of a group, outputs of a group]`, and `[height, width]`.
type Sizes = (usize, [usize; 3], [usize; 2]);

/// Sizes around those of a vector and of a tile.
pub fn small_sizes() -> impl Strategy<Value = Sizes> {
    let channels = prop_oneof![
        3 => [1..2usize, 1..20usize, 1..40usize],
        1 => [1..2usize, 1..5usize, 30..90usize],
        1 => [1..2usize, 16..70usize, 1..5usize],
        1 => [2..4usize, 1..20usize, 1..20usize],
        2 => [1..40usize, 1..2usize, 1..2usize],
        1 => [1..20usize, 1..2usize, 2..5usize],
        1 => [2..12usize, 1..9usize, 1..9usize],
        1 => (2..12usize, 1..4u32).prop_map(|(groups, power)| [groups, 1 << power, 1 << power]),
    ];
    (prop_oneof![3 => Just(1), 1 => 2..4usize], channels, [1..12usize, 1..20usize])
}

/// Sizes that span several cache blocks and threads.
pub fn large_sizes() -> impl Strategy<Value = Sizes> {
    prop_oneof![
        (1..4usize, [1..2usize, 60..600usize, 1..100usize], [3..16usize, 3..16usize]),
        (1..3usize, [1..3usize, 20..90usize, 90..300usize], [3..20usize, 3..20usize]),
        (1..3usize, [1..2usize, 1..20usize, 1..40usize], [30..100usize, 30..200usize]),
        (1..3usize, [1..2usize, 4..40usize, 4..40usize], [1..5usize, 1000..4000usize]),
        (1..3usize, [30..300usize, 1..2usize, 1..3usize], [10..60usize, 10..60usize]),
        (1..3usize, [8..40usize, 2..10usize, 2..10usize], [10..40usize, 10..40usize]),
        (1..3usize, (8..11u32).prop_map(|power| [1 << power, 1, 1]), [3..16usize, 3..16usize]),
        (20..70usize, [1..2usize, 8..40usize, 8..70usize], [2..9usize, 2..9usize]),
    ]
}

/// A kernel size and its settings: half are the common square ones, and half are arbitrary.
fn any_window() -> impl Strategy<Value = ([usize; 3], VolumeConvolution)> {
    let size = prop::sample::select(&[1usize, 2, 3, 3, 3, 3, 4, 5, 5, 7][..]);
    let one_or_two = || prop_oneof![3 => Just(1), 1 => Just(2usize)];
    let square = (size, one_or_two(), one_or_two(), prop::bool::weighted(0.8)).prop_map(
        |(size, stride, dilation, is_padded)| {
            let kernel = [size.min(3), size, size];
            let padding = std::array::from_fn(|side| {
                (kernel[side % 3] - 1) * dilation / 2 * usize::from(is_padded)
            });
            (kernel, [stride; 3], [dilation; 3], padding)
        },
    );
    let step = || prop::array::uniform3(prop_oneof![1..2usize, 1..5usize]);
    let padding = [0..4usize, 0..7, 0..7, 0..4, 0..7, 0..7];
    let arbitrary = ([1..5usize, 1..6usize, 1..9usize], step(), step(), padding);
    let edges =
        &[Edge::Zeros, Edge::Zeros, Edge::Zeros, Edge::Reflect, Edge::Replicate, Edge::Circular];
    let output_padding = prop::option::weighted(0.25, prop::array::uniform3(0..4usize));
    (prop_oneof![square, arbitrary], prop::sample::select(&edges[..]), output_padding).prop_map(
        |((kernel, stride, dilation, padding), edge, output_padding)| {
            (
                kernel,
                VolumeConvolution { stride, dilation, padding, edge, groups: 1, output_padding },
            )
        },
    )
}

/// A layer of any rank, with any options.
pub fn any_case(sizes: impl Strategy<Value = Sizes>) -> impl Strategy<Value = Case> {
    use WeightOrder::{Hwcm, Hwio, Ihwo, Ohwi, Oihw};
    let rank = prop_oneof![1 => Just(1), 6 => Just(2), 2 => Just(3usize)];
    let storages = prop_oneof![
        2 => Just([ImageStorage::dense(Layout::Nhwc); 3]),
        1 => Just([ImageStorage::dense(Layout::Nchw); 3]),
        3 => prop::array::uniform3(ImageStorage::any()),
    ];
    let options = (
        prop::sample::select(&[Oihw, Hwio, Ohwi, Hwcm, Ihwo][..]),
        prop::array::uniform2(prop::bool::weighted(0.2)),
        prop_oneof![1 => Just(EpilogueCase::NONE), 2 => EpilogueCase::any()],
        storages,
    );
    (sizes, (rank, 1..7usize), any_window(), options).prop_map(
        |(sizes, (rank, depth), (kernel, settings), options)| {
            let (batch, [groups, inputs, outputs], [height, width]) = sizes;
            let (order, [has_batch_norm, has_output_scale], epilogue, storages) = options;
            let case = Case {
                rank,
                input_shape: [batch, groups * inputs, depth, height, width],
                output_channels: groups * outputs,
                kernel,
                settings: VolumeConvolution { groups, ..settings },
                order,
                has_batch_norm,
                has_output_scale,
                epilogue,
                storages,
            };
            case.make_valid().limit_reference_cost()
        },
    )
}

/// Transposed layers with few outputs, whose kernel size is a multiple of their stride.
pub fn subpixel_case() -> impl Strategy<Value = Case> {
    let sizes = (1..3usize, [1..2usize, 1..70usize, 1..4usize], [1..60usize, 1..90usize]);
    let windows = (
        [1..3usize, 1..5usize, 2..9usize],
        [1..3usize, 1..4usize, 1..3usize],
        [0..2usize, 0..4usize, 0..8usize],
    );
    (any_case(sizes), windows).prop_map(|(mut case, (stride, taps, output_padding))| {
        case.kernel = [0, 1, 2].map(|axis| stride[axis] * taps[axis]);
        let output_padding = Some(output_padding);
        case.settings =
            VolumeConvolution { stride, dilation: [1; 3], output_padding, ..case.settings };
        case.make_valid().limit_reference_cost()
    })
}

/// Layers with few outputs in a group and no dilation, whose images span several chunks and blocks.
pub fn pixelwise_case() -> impl Strategy<Value = Case> {
    let channels = prop_oneof![
        3 => [1..2usize, 1..5usize, 1..17usize],
        1 => [1..2usize, 5..21usize, 1..5usize],
        1 => [2..8usize, 1..2usize, 1..3usize],
        1 => [2..8usize, 9..13usize, 1..13usize],
    ];
    let size = prop_oneof![[1..70usize, 1..130usize], [1..4usize, 500..9000usize]];
    any_case((1..3usize, channels, size)).prop_map(|case| {
        case.with_settings(|settings| settings.dilation = [1; 3]).limit_reference_cost()
    })
}

/// Forward layers with 1 to 4 inputs in a group, whose rows are long enough to run as lines.
pub fn shallow_case() -> impl Strategy<Value = Case> {
    let sizes = (1..3usize, [1..3usize, 1..5usize, 1..57usize], [1..6usize, 30..130usize]);
    let windows = prop::sample::select(&[(1usize, 1usize), (2, 2), (3, 1), (3, 2), (4, 4)][..]);
    (any_case(sizes), windows).prop_map(|(mut case, (kernel, stride))| {
        case.kernel = [kernel.min(2), kernel, kernel];
        case.settings = VolumeConvolution {
            stride: [stride; 3],
            dilation: [1; 3],
            output_padding: None,
            ..case.settings
        };
        case.make_valid().limit_reference_cost()
    })
}

/// 1 × 1 layers between NCHW tensors, to which `Algorithm::PointwiseNchw` applies.
pub fn pointwise_nchw_case() -> impl Strategy<Value = Case> {
    let channels = prop_oneof![
        4 => [1..4usize, 1..40usize, 1..40usize],
        1 => [1..2usize, 500..1700usize, 1..20usize],
        1 => [1..2usize, 1..20usize, 250..600usize],
    ];
    let cases = any_case((1..3usize, channels, [1..30usize, 16..40usize])).prop_map(|case| {
        let settings =
            VolumeConvolution { groups: case.settings.groups, ..VolumeConvolution::default() };
        let storages =
            case.storages.map(|storage| ImageStorage { layout: Layout::Nchw, ..storage });
        Case { kernel: [1; 3], settings, storages, ..case }.make_valid()
    });
    cases.prop_filter("the epilogue must index rows, and keep its residual", |case| {
        !matches!(case.epilogue.generate_reference(1).activation, Activation::Prelu { .. })
            && !matches!(case.epilogue.residual, Some(Residual::OutputAfter))
    })
}
