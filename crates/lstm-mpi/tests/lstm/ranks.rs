//! The layers on several ranks. `cargo test` runs these on threads, `cargo xtask test-mpi` on MPI.

use cluster::World;
use cluster::endpoint::Traffic;
use lstm_mpi::{
    Direction, DistributedLstm, ElmanCell, GruCell, Isa, Lstm, LstmBuilder, LstmCell, OnnxWeights,
    Precision, RecurrentBuilder, Sequences, Split,
};
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use test_support::reference::RecurrentKind;
use test_support::{
    assert_bitwise_equal, assert_error_names_rank, create_config, random, set_allocation_limit,
};

use crate::batch::{Batch, BatchShape, any_batch};
use crate::model::Model;
use crate::spec::{GRU, LSTM, RNN, Spec, TWO_STAGE_GRU, TestCell, any_spec};

const LSTM_SPLITS: [Split; 3] = [Split::Units, Split::Batch, Split::Gates];

test_support::rank_tests! {
    every_split_is_bitwise_equal_to_one_process,
    resident_data_is_bitwise_equal_to_one_process,
    onnx_defaults_follow_the_weights_of_the_root,
    rank_holds_only_its_shard,
    default_split_depends_on_the_sizes,
    split_by_gates_is_only_for_an_lstm,
    mismatched_setting_names_its_rank,
    mismatched_recurrence_names_its_rank,
    invalid_call_names_its_rank,
    layers_with_equal_settings_are_distinguished,
    mismatched_call_is_named_as_the_user_wrote_it,
    message_count_is_independent_of_the_step_count,
    failed_buffer_allocation_reaches_every_rank,
}

/// Only the root has the weights.
fn create_builder<'a, C: TestCell>(world: &World, model: &'a Model) -> RecurrentBuilder<'a, C> {
    if world.is_root() { model.builder() } else { model.spec.builder() }
}

fn build_lstm<'w>(world: &'w World, model: &Model, split: Split) -> DistributedLstm<'w> {
    create_builder(world, model).build_on(world, split).unwrap()
}

fn list_splits(kind: RecurrentKind) -> &'static [Split] {
    if kind == LSTM { &LSTM_SPLITS } else { &[Split::Units, Split::Batch] }
}

/// The same cases on every rank: random ones, one with fewer units and samples than ranks, one
/// with several time blocks, and wide ones, with work for a rank's threads.
fn list_cases(kind: RecurrentKind) -> Vec<(Spec, BatchShape)> {
    let mut runner = TestRunner::new(create_config(16));
    let count = runner.config().cases;
    let generate_case = |_| (any_spec(kind), any_batch()).new_tree(&mut runner).unwrap().current();
    let mut cases: Vec<_> = (0..count).map(generate_case).collect();
    cases.extend([
        (Spec::new(kind, 3, 2).with_lstm_options(Some(1), false), BatchShape::new(3, 2)),
        (Spec::new(kind, 3, 9).stacked(2, Direction::Forward), BatchShape::new(12, 70)),
        (Spec::new(kind, 20, 300).with_lstm_options(None, true), BatchShape::new(3, 6)),
        (Spec::new(kind, 2, 135).stacked(1, Direction::Reverse), BatchShape::new(4, 1)),
    ]);
    cases
}

/// Compares calls from the root with the layer that the root's `builder` makes in one process.
fn assert_root_calls_match<C: TestCell>(
    world: &World,
    builder: RecurrentBuilder<'_, C>,
    split: Split,
    batch: &Batch,
) {
    let layer = builder.clone().build_on(world, split).unwrap();
    if !world.is_root() {
        layer.forward_with_state(None, None, &mut []).unwrap();
        return assert!(layer.clone().forward(None).unwrap().is_empty());
    }
    let (local, x) = (builder.build().unwrap(), batch.view(&batch.x, layer.input_size()));
    let actual =
        batch.run_with(layer.state(batch.size).unwrap(), layer.output_size(), |state, y| {
            layer.forward_with_state(x, state, y).unwrap();
        });
    actual.assert_bitwise_equal(&batch.run(&local), (&layer, &batch.shape));
    assert_bitwise_equal(&layer.forward(x).unwrap(), &local.forward(x).unwrap(), split);
}

fn every_split_is_bitwise_equal_to_one_process(world: &World) {
    fn check_kind<C: TestCell>(world: &World, kind: RecurrentKind) {
        let isas: Vec<_> = Isa::available().collect();
        for (index, (spec, shape)) in list_cases(kind).into_iter().enumerate() {
            let (model, batch) = (Model::random(&spec), Batch::random(&spec, &shape));
            let precision = [Precision::F32, Precision::F16, Precision::Bf16][index % 3];
            let builder = create_builder::<C>(world, &model).isa(isas[index % isas.len()]);
            for &split in list_splits(kind) {
                assert_root_calls_match(world, builder.clone().round_to(precision), split, &batch);
            }
        }
    }
    check_kind::<LstmCell>(world, LSTM);
    check_kind::<GruCell>(world, GRU);
    check_kind::<GruCell>(world, TWO_STAGE_GRU);
    check_kind::<ElmanCell>(world, RNN);
}

fn resident_data_is_bitwise_equal_to_one_process(world: &World) {
    fn check_kind<C: TestCell>(world: &World, kind: RecurrentKind) {
        let spec = Spec::new(kind, 4, 40).stacked(2, Direction::Bidirectional);
        let model = Model::random(&spec);
        for &split in list_splits(kind) {
            let batch_size = if split == Split::Batch { world.rank() % 3 } else { 3 };
            let batch = Batch::random(&spec, &BatchShape::new(4, batch_size));
            let layer = create_builder::<C>(world, &model).build_on(world, split).unwrap();
            let state = layer.state(batch_size).unwrap();
            let actual = batch.run_with(state, spec.output_size(), |state, y| {
                layer.forward_resident(batch.view(&batch.x, 4), state, y).unwrap();
            });
            actual.assert_bitwise_equal(&batch.run(&model.build::<C>(Isa::best())), (kind, split));
        }
    }
    check_kind::<LstmCell>(world, LSTM);
    check_kind::<GruCell>(world, GRU);
    check_kind::<GruCell>(world, TWO_STAGE_GRU);
    check_kind::<ElmanCell>(world, RNN);
}

/// The other ranks have no weights, yet need ONNX's state layout and `linear_before_reset`.
fn onnx_defaults_follow_the_weights_of_the_root(world: &World) {
    let spec = Spec::new(GRU, 2, 20).stacked(1, Direction::Bidirectional);
    let batch = Batch::random(&spec, &BatchShape { batch_first: true, ..BatchShape::new(3, 5) });
    let (w, r) = (random(2 * 60 * 2, 4), random(2 * 60 * 20, 5));
    let mut builder = lstm_mpi::Gru::builder(2, 20).direction(Direction::Bidirectional);
    if world.is_root() {
        builder = builder.onnx_weights(OnnxWeights::new(&w, &r));
    }
    for &split in list_splits(GRU) {
        assert_root_calls_match(world, builder.clone(), split, &batch);
    }
}

fn rank_holds_only_its_shard(world: &World) {
    let model = Model::random(&Spec::new(LSTM, 16, 420).with_lstm_options(Some(128), false));
    let total_bytes = model.build::<LstmCell>(Isa::best()).packed_bytes();
    let shard_bytes = build_lstm(world, &model, Split::Units).packed_bytes();
    assert!(
        shard_bytes < total_bytes / world.ranks() * 3 / 2,
        "{shard_bytes} of {total_bytes} bytes"
    );
}

fn default_split_depends_on_the_sizes(world: &World) {
    let resolve_split = |hidden_size, split| {
        let spec = Spec::new(LSTM, 1, hidden_size);
        let model =
            if world.is_root() { Model::random(&spec) } else { Model { spec, cells: vec![] } };
        build_lstm(world, &model, split).split()
    };
    assert_eq!(resolve_split(16, Split::default()), Split::Batch);
    if world.ranks() > 1 {
        assert_eq!(resolve_split(600, Split::default()), Split::Units);
        assert_eq!(resolve_split(600, Split::Auto { batch: 1000 }), Split::Batch);
    }
}

fn split_by_gates_is_only_for_an_lstm(world: &World) {
    let model = Model::random(&Spec::new(GRU, 2, 3));
    let result = create_builder::<GruCell>(world, &model).build_on(world, Split::Gates);
    assert_error_names_rank(result, 0, "split: Split::Gates");
}

fn mismatched_setting_names_its_rank(world: &World) {
    let mut model = Model::random(&Spec::new(LSTM, 2, 3));
    if let faulty_rank @ 1.. = world.ranks() - 1 {
        let assert_mismatch = |modify: fn(LstmBuilder) -> LstmBuilder, split, cause| {
            let result = match world.rank() == faulty_rank {
                true => modify(create_builder(world, &model)).build_on(world, split),
                false => create_builder(world, &model).build_on(world, Split::Units),
            };
            assert_error_names_rank(result, faulty_rank, cause);
        };
        assert_mismatch(|_| Lstm::builder(2, 4), Split::Units, "`hidden`");
        assert_mismatch(|builder| builder.clip(1.0), Split::Units, "`clip`");
        assert_mismatch(|builder| builder.input_forget(true), Split::Units, "`input_forget`");
        assert_mismatch(|builder| builder.layers(0), Split::Units, "layers:");
        assert_mismatch(|builder| builder, Split::Batch, "`split`");
        if Isa::best() != Isa::Portable {
            assert_mismatch(|builder| builder.isa(Isa::Portable), Split::Units, "`isa`");
        }
    }
    model.cells[0].input[5] = f32::NAN;
    let result = create_builder::<LstmCell>(world, &model).build_on(world, Split::Units);
    assert_error_names_rank(result, 0, "input");
}

fn mismatched_recurrence_names_its_rank(world: &World) {
    let faulty_rank @ 1.. = world.ranks() - 1 else { return };
    let model = Model::random(&Spec::new(GRU, 2, 3));
    let builder = create_builder::<GruCell>(world, &model);
    let result = match world.rank() == faulty_rank {
        true => Lstm::builder(2, 3).build_on(world, Split::Units).map(drop),
        false => builder.clone().build_on(world, Split::Units).map(drop),
    };
    assert_error_names_rank(result, faulty_rank, "GruBuilder::build_on, got LstmBuilder::build_on");
    let result =
        builder.linear_before_reset(world.rank() != faulty_rank).build_on(world, Split::Units);
    assert_error_names_rank(result, faulty_rank, "`linear_before_reset`");
}

fn invalid_call_names_its_rank(world: &World) {
    let model = Model::random(&Spec::new(LSTM, 2, 3));
    let view = |shape| Sequences::time_major(&[0.5; 8], shape).unwrap();
    let (valid, mut y) = (view([2, 2, 2]), [7.0; 12]);
    let layers = LSTM_SPLITS.map(|split| build_lstm(world, &model, split));
    for lstm in &layers {
        assert_error_names_rank(lstm.forward(None), 0, "input");
        let result = lstm.forward_into(world.is_root().then_some(valid), &mut y[..5]);
        assert_error_names_rank(result, 0, "output");

        let faulty_rank @ 1.. = world.ranks() - 1 else { continue };
        let is_faulty = world.rank() == faulty_rank;
        let x = if is_faulty { view([4, 1, 2]) } else { valid };
        assert_error_names_rank(lstm.forward_into(x, &mut y), faulty_rank, "shape");
        if lstm.split() != Split::Batch {
            assert_error_names_rank(lstm.forward_resident(x, None, &mut y), faulty_rank, "shape");
        }
        let other =
            if is_faulty { &layers[usize::from(lstm.split() == Split::Units)] } else { lstm };
        assert_error_names_rank(other.forward_into(valid, &mut y), faulty_rank, "`split`");
    }
    assert_eq!(y, [7.0; 12]);
}

fn layers_with_equal_settings_are_distinguished(world: &World) {
    let faulty_rank @ 1.. = world.ranks() - 1 else { return };
    let model = Model::random(&Spec::new(LSTM, 2, 3));
    let (x, mut y) = (Sequences::time_major(&[0.5; 8], [2, 2, 2]).unwrap(), [7.0; 12]);
    for split in LSTM_SPLITS {
        let layers = [(); 2].map(|()| build_lstm(world, &model, split));
        let lstm = &layers[usize::from(world.rank() == faulty_rank)];
        assert_error_names_rank(lstm.forward_into(x, &mut y), faulty_rank, "`layer`");
        assert_error_names_rank(lstm.forward_resident(x, None, &mut y), faulty_rank, "`layer`");
    }
    assert_eq!(y, [7.0; 12]);
}

fn mismatched_call_is_named_as_the_user_wrote_it(world: &World) {
    let faulty_rank @ 1.. = world.ranks() - 1 else { return };
    let lstm = build_lstm(world, &Model::random(&Spec::new(LSTM, 2, 3)), Split::Units);
    let (x, mut y) = (Sequences::time_major(&[0.5; 8], [2, 2, 2]).unwrap(), [7.0; 12]);
    for name in ["forward", "forward_into", "forward_with_state", "forward_resident"] {
        let result = match name {
            _ if world.rank() == faulty_rank => world.barrier(),
            "forward" => lstm.forward(x).map(drop),
            "forward_into" => lstm.forward_into(x, &mut y),
            "forward_with_state" => lstm.forward_with_state(x, None, &mut y),
            _ => lstm.forward_resident(x, None, &mut y),
        };
        let cause = format!("expected DistributedLstm::{name}, got barrier");
        assert_error_names_rank(result, faulty_rank, &cause);
    }
}

fn message_count_is_independent_of_the_step_count(world: &World) {
    if world.ranks() == 1 {
        return;
    }
    let spec = Spec::new(LSTM, 2, 3).stacked(2, Direction::Forward);
    let lstm = build_lstm(world, &Model::random(&spec), Split::Batch);
    let measure_traffic = |step_count| {
        let batch =
            Batch::random(&spec, &BatchShape::new(step_count, 9).with_lengths(|_| step_count));
        world.endpoint().measure_traffic(|| {
            batch.run_with(lstm.state(9).unwrap(), spec.output_size(), |state, y| {
                lstm.forward_with_state(batch.view(&batch.x, 2), state, y).unwrap();
            });
        })
    };
    let expected = Traffic { round_count: 2, transfer_count: 2 };
    assert_eq!([7, 50, 50, 7].map(measure_traffic), [expected; 4]);
}

fn failed_buffer_allocation_reaches_every_rank(world: &World) {
    let faulty_rank @ 1.. = world.ranks() - 1 else { return };
    // Each rank's packet is longer than the discard buffer of thread ranks.
    let (step_count, batch_size, input_size) = (30, world.ranks(), 10_000);
    let model = Model::random(&Spec::new(LSTM, input_size, 1));
    let data = random(step_count * batch_size * input_size, 1);
    let x = Sequences::time_major(&data, [step_count, batch_size, input_size]).unwrap();
    let expected = model.builder::<LstmCell>().build().unwrap().forward(x).unwrap();
    for split in [Split::Batch, Split::Units] {
        let lstm = build_lstm(world, &model, split);
        let mut output = vec![7.0; expected.len()];
        set_allocation_limit(if world.rank() == faulty_rank { 1 << 19 } else { usize::MAX });
        let traffic = world.endpoint().measure_traffic(|| {
            assert_error_names_rank(lstm.forward_into(x, &mut output), faulty_rank, "allocate");
        });
        set_allocation_limit(usize::MAX);
        assert_eq!(traffic.round_count, 2);
        assert!(output.iter().all(|&value| value == 7.0));
        lstm.forward_into(x, &mut output).unwrap();
        if world.is_root() {
            assert_bitwise_equal(&output, &expected, split);
        }
    }
}
