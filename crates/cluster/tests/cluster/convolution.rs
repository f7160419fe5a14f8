use cluster::{DistributedConv, DistributedConv2d, World};
use conv::kind::{Dim2, Direction, Rank};
use conv::{
    Activation, BatchNorm, Conv2d, Conv3d, ConvBuilder, ConvTranspose1d, Images, Isa, Layout,
    Shape, Volumes,
};
use test_support::{
    assert_bitwise_equal, assert_error_names_rank, random, random_in, set_allocation_limit,
};

use crate::{get_faulty_rank, is_faulty_rank};

test_support::rank_tests! {
    result_is_bitwise_equal_to_one_process,
    invalid_call_names_its_rank,
    layers_with_equal_settings_are_distinguished,
    mismatched_call_is_named_as_the_user_wrote_it,
    forward_is_validated_once_before_and_once_after,
    failed_buffer_allocation_reaches_every_rank,
}

const WEIGHT_SHAPE: [usize; 4] = [20, 16, 3, 3];

struct Tensors {
    weights: Vec<f32>,
    /// The bias, and each tensor of the batch norm.
    per_channel: Vec<f32>,
}

fn create_tensors(is_empty: bool) -> Tensors {
    let get_len = |len| if is_empty { 0 } else { len };
    Tensors {
        weights: random(get_len(WEIGHT_SHAPE.iter().product()), 1),
        per_channel: random_in(0.5..1.5, get_len(WEIGHT_SHAPE[0]), 2),
    }
}

fn create_builder(Tensors { weights, per_channel: values }: &Tensors) -> ConvBuilder<'_, Dim2> {
    let norm =
        BatchNorm { scale: values, bias: values, mean: values, variance: values, epsilon: 1e-5 };
    Conv2d::builder(weights, WEIGHT_SHAPE)
        .bias(values)
        .batch_norm(norm)
        .padding(1)
        .activation(Activation::Relu)
}

fn assert_matches_local<R: Rank, D: Direction>(
    world: &World,
    layer: &DistributedConv<R, D>,
    x: Images<'_, f32, R::Shape>,
) {
    let y = layer.forward(world.is_root().then_some(x)).unwrap();
    assert_eq!(y.is_some(), world.is_root());
    if let Some(y) = y {
        assert_bitwise_equal(y.as_slice(), layer.local().forward(x).unwrap().as_slice(), x.shape());
    }
}

fn result_is_bitwise_equal_to_one_process(world: &World) {
    let (local_tensors, tensors) = (create_tensors(!world.is_root()), create_tensors(false));
    let (distributed, single) = (
        DistributedConv2d::build(world, create_builder(&local_tensors)).unwrap(),
        create_builder(&tensors).build().unwrap(),
    );
    for (batch, layout) in
        [(0, Layout::Nhwc), (2, Layout::Nchw), (9, Layout::Nhwc), (5, Layout::Nchw)]
    {
        let shape = Shape { batch, height: 9 + batch, width: 12, channels: 19 };
        let data = random(shape.elements().unwrap(), 3);
        let dense_shape = Shape { channels: 16, ..shape };
        let dense =
            Images::new(&data[..dense_shape.elements().unwrap()], dense_shape, layout).unwrap();
        assert_matches_local(world, &distributed, dense);
        assert_matches_local(
            world,
            &distributed,
            Images::new(&data, shape, layout).unwrap().channels(2..18).unwrap(),
        );

        let local_images = dense.samples(world.partition(batch).range(world.rank())).unwrap();
        let expected = single.forward(local_images).unwrap().into_vec();
        let mut output = vec![f32::NAN; expected.len()];
        distributed.forward_resident(local_images, &mut output).unwrap();
        assert_bitwise_equal(&output, &expected, shape);
    }

    let transposed = ConvTranspose1d::builder(&local_tensors.weights, [20, 16, 9]).stride(2);
    let transposed = DistributedConv::build(world, transposed).unwrap();
    assert_matches_local(
        world,
        &transposed,
        Images::ncl(&random(6 * 20 * 7, 4), [6, 20, 7]).unwrap(),
    );

    let volumetric = Conv3d::builder(&local_tensors.weights, [20, 8, 2, 3, 3]).padding(1);
    let volumetric = DistributedConv::build(world, volumetric).unwrap();
    let data = random(5 * 8 * 3 * 4 * 6, 5);
    assert_matches_local(world, &volumetric, Volumes::ncdhw(&data, [5, 8, 3, 4, 6]).unwrap());
}

fn invalid_call_names_its_rank(world: &World) {
    let tensors = create_tensors(false);
    assert_error_names_rank(
        DistributedConv2d::build(world, create_builder(&tensors).stride(0)),
        0,
        "stride",
    );
    let distributed = DistributedConv2d::build(world, create_builder(&tensors)).unwrap();
    let (data, mut output) = (random(2 * 4 * 16, 3), [7.0; 2 * 4 * 20]);
    let images = |shape| Images::nhwc(&data, shape).unwrap();
    assert_error_names_rank(distributed.forward(None), 0, "x: expected");
    assert_error_names_rank(distributed.forward(images([2, 2, 4, 8])), 0, "channels");
    assert_error_names_rank(
        distributed.forward_into(images([2, 2, 2, 16]), &mut output[1..]),
        0,
        "output: expected",
    );

    if let rank @ 1.. = get_faulty_rank(world) {
        let is_faulty = is_faulty_rank(world);
        let build = |builder| DistributedConv2d::build(world, builder);
        assert_error_names_rank(
            build(create_builder(&tensors).stride(1 + usize::from(is_faulty))),
            rank,
            "`stride`",
        );
        if Isa::best() != Isa::Portable {
            let isa = if is_faulty { Isa::Portable } else { Isa::best() };
            assert_error_names_rank(build(create_builder(&tensors).isa(isa)), rank, "`isa`");
        }
        let weight_shape = if is_faulty { [16, 20, 3, 3] } else { WEIGHT_SHAPE };
        assert_error_names_rank(
            build(Conv2d::builder(&tensors.weights, weight_shape)),
            rank,
            "`shape`",
        );

        let x = images(if is_faulty { [2, 1, 4, 16] } else { [2, 2, 2, 16] });
        assert_error_names_rank(distributed.forward_into(x, &mut output), rank, "shape");
        assert_error_names_rank(distributed.forward_resident(x, &mut output), rank, "shape");
        let other = build(create_builder(&tensors).padding(2)).unwrap();
        assert_error_names_rank(
            if is_faulty { &other } else { &distributed }.forward(images([2, 2, 2, 16])),
            rank,
            "`layer`",
        );
    }
    assert!(output.iter().all(|&value| value == 7.0));
}

fn build_scaling_layer<'w>(world: &'w World, weight: f32) -> DistributedConv2d<'w> {
    DistributedConv2d::build(world, Conv2d::builder(&[weight], [1, 1, 1, 1])).unwrap()
}

fn layers_with_equal_settings_are_distinguished(world: &World) {
    let rank @ 1.. = get_faulty_rank(world) else { return };
    let layers = [1.0, 100.0].map(|weight| build_scaling_layer(world, weight));
    let layer = &layers[usize::from(is_faulty_rank(world))];
    let (x, mut output) = (Images::nhwc(&[1.0; 4], [4, 1, 1, 1]).unwrap(), [7.0; 4]);
    assert_error_names_rank(layer.forward(x), rank, "`layer`");
    assert_error_names_rank(layer.forward_into(x, &mut output), rank, "`layer`");
    assert_error_names_rank(layer.forward_resident(x, &mut output), rank, "`layer`");
    assert_eq!(output, [7.0; 4]);
}

fn mismatched_call_is_named_as_the_user_wrote_it(world: &World) {
    let rank @ 1.. = get_faulty_rank(world) else { return };
    let layer = build_scaling_layer(world, 1.0);
    let x = Images::nhwc(&[1.0; 4], [4, 1, 1, 1]).unwrap();
    let is_faulty = is_faulty_rank(world);
    let result = if is_faulty { world.barrier() } else { layer.forward(x).map(drop) };
    assert_error_names_rank(result, rank, "expected DistributedConv::forward, got barrier");
    let result = if is_faulty { layer.forward_into(None, &mut []) } else { world.barrier() };
    assert_error_names_rank(result, rank, "expected barrier, got DistributedConv::forward_into");
}

fn forward_is_validated_once_before_and_once_after(world: &World) {
    let layer = build_scaling_layer(world, 2.0);
    let count_rounds = |batch| {
        let x = Images::nhwc(&[1.0; 20][..batch], [batch, 1, 1, 1]).unwrap();
        world.endpoint().measure_traffic(|| assert_matches_local(world, &layer, x)).round_count
    };
    assert_eq!([9, 20, 20, 9].map(count_rounds), [2; 4]);
}

fn failed_buffer_allocation_reaches_every_rank(world: &World) {
    let rank @ 1.. = get_faulty_rank(world) else { return };
    let layer = build_scaling_layer(world, 2.0);
    // Each rank's sample is longer than the discard buffer of any transport.
    let shape = [world.ranks(), 1500, 1500, 1];
    let data = random(if world.is_root() { shape.iter().product() } else { 0 }, 1);
    let x = world.is_root().then(|| Images::nhwc(&data, shape).unwrap());
    let mut output = vec![0.0; data.len()];
    set_allocation_limit(if is_faulty_rank(world) { 1 << 19 } else { usize::MAX });
    let traffic = world.endpoint().measure_traffic(|| {
        assert_error_names_rank(layer.forward_into(x, &mut output), rank, "allocate");
    });
    set_allocation_limit(usize::MAX);
    assert_eq!(traffic.round_count, 2);
    layer.forward_into(x, &mut output).unwrap();
    assert!(output.iter().zip(&data).all(|(&y, &x)| y == 2.0 * x));
}
