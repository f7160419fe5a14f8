//! An invalid argument gives an error that names it, never a panic, and modifies nothing.

use lstm_mpi::{
    CellWeights, Direction, Error, Gru, Isa, LstmCell, Nonlinearity, OnnxWeights, Precision, Rnn,
    Sequences,
};
use proptest::prelude::*;
use test_support::reference::{RecurrentKind, RecurrentWeights};
use test_support::{boundary_size, fuzz_arguments};

use crate::model::Model;
use crate::spec::{LSTM, Spec, TestCell};

test_each_kind! {
    invalid_settings_are_named,
    invalid_weights_are_named_with_their_layer_and_direction,
    invalid_calls_modify_nothing,
    reverse_direction_cannot_stream,
    build_never_panics,
    calls_never_panic,
}

#[track_caller]
fn assert_error_contains<T>(result: Result<T, Error>, substrings: &[&str]) {
    let message = result.err().expect("the call should fail").to_string();
    assert!(substrings.iter().all(|substring| message.contains(substring)), "{message}");
}

fn invalid_settings_are_named<C: TestCell>(kind: RecurrentKind) {
    let model = Model::random(&Spec::new(kind, 2, 3));
    let builder = || model.builder::<C>();
    assert_error_contains(Spec::new(kind, 0, 3).builder::<C>().build(), &["input"]);
    assert_error_contains(Spec::new(kind, 2, 0).builder::<C>().build(), &["hidden"]);
    assert_error_contains(builder().layers(0).build(), &["layers"]);
    for count in [0, 2 * kind.default_activations().len(), usize::MAX] {
        let functions = std::iter::repeat_n(Nonlinearity::Relu, count);
        assert_error_contains(builder().activations(functions).build(), &["activations"]);
    }
    for clip in [0.0, -1.0, f32::NAN] {
        assert_error_contains(builder().clip(clip).build(), &["clip"]);
    }
    assert_error_contains(builder().layers(2).build(), &["weights", "2 cells"]);
    let bidirectional = builder().direction(Direction::Bidirectional);
    assert_error_contains(bidirectional.clone().build(), &["weights", "2 cells"]);
    let onnx_weights = OnnxWeights::new(&[0.0], &[0.0]);
    assert_error_contains(
        bidirectional.onnx_weights(onnx_weights).build(),
        &["onnx_weights", "layer 0", "reverse"],
    );
}

/// Builds two bidirectional layers, after `corrupt` has modified the weights of the last cell.
fn build_corrupted<C: TestCell>(
    kind: RecurrentKind,
    corrupt: fn(&mut RecurrentWeights),
) -> Result<(), Error> {
    let spec = Spec::new(kind, 2, 4).stacked(2, Direction::Bidirectional);
    let mut model = Model::random(&spec.with_lstm_options(Some(4), true));
    corrupt(&mut model.cells[3]);
    model.builder::<C>().round_to(Precision::F16).build().map(drop)
}

fn invalid_weights_are_named_with_their_layer_and_direction<C: TestCell>(kind: RecurrentKind) {
    let build = |corrupt| build_corrupted::<C>(kind, corrupt);
    let expected_len = (kind.gate_count() * 4 * 8).to_string();
    assert_error_contains(
        build(|cell| cell.input.truncate(5)),
        &["layer 1, reverse", "input", &expected_len, "5"],
    );
    assert_error_contains(build(|cell| cell.recurrent[7] = f32::NAN), &["recurrent", "7"]);
    assert_error_contains(build(|cell| cell.input[9] = 70_000.0), &["input", "9"]);
    assert_error_contains(
        build(|cell| cell.recurrent_bias.as_mut().unwrap()[3] = f32::INFINITY),
        &["recurrent_bias", "3"],
    );

    let gate_count = kind.gate_count();
    let (w, r) = (vec![0.0; gate_count * 6], vec![0.0; gate_count * 9]);
    let builder = || Spec::new(kind, 2, 3).builder::<C>();
    let weights = CellWeights::new(&w, &r).projection(&r);
    assert_error_contains(builder().weights(weights).build(), &["projection"]);
    let weights = OnnxWeights::new(&w, &r).bias(&w[..gate_count * 3]);
    assert_error_contains(builder().onnx_weights(weights).build(), &["B:", &w.len().to_string()]);
}

#[test]
fn invalid_lstm_options_are_named() {
    let model = Model::random(&Spec::new(LSTM, 2, 3));
    assert_error_contains(model.builder::<LstmCell>().projection(0).build(), &["projection"]);
    let build = |corrupt| build_corrupted::<LstmCell>(LSTM, corrupt);
    assert_error_contains(
        build(|cell| cell.peepholes.as_mut().unwrap()[1].push(0.0)),
        &["peepholes"],
    );
    assert_error_contains(build(|cell| cell.projection = None), &["projection(4)", "[4, 4]"]);
}

#[test]
fn only_an_lstm_accepts_peepholes() {
    let weights = CellWeights::new(&[0.0; 3], &[0.0; 3]).peepholes(&[0.0], &[0.0], &[0.0]);
    assert_error_contains(Gru::builder(1, 1).weights(weights).build(), &["peepholes", "Gru"]);
    let weights = OnnxWeights::new(&[0.0], &[0.0]).peepholes(&[0.0; 3]);
    assert_error_contains(Rnn::builder(1, 1).onnx_weights(weights).build(), &["peepholes", "Rnn"]);
}

#[test]
fn state_of_another_recurrence_is_rejected() {
    let lstm = Model::random(&Spec::new(LSTM, 1, 1)).build::<LstmCell>(Isa::best());
    let rnn = Rnn::builder(1, 1).weights(CellWeights::new(&[0.5], &[0.5])).build().unwrap();
    assert_error_contains(lstm.step(&[1.0], &mut rnn.state(1).unwrap(), &mut [0.0]), &["state"]);
    assert_error_contains(rnn.step(&[1.0], &mut lstm.state(1).unwrap(), &mut [0.0]), &["state"]);
}

fn invalid_calls_modify_nothing<C: TestCell>(kind: RecurrentKind) {
    let layer = Model::random(&Spec::new(kind, 2, 3)).build::<C>(Isa::best());
    let (x, mut y, mut state) = ([0.5; 8], [7.0; 12], layer.state(2).unwrap());
    let view = |shape| Sequences::time_major(&x, shape);
    let valid = view([2, 2, 2]).unwrap();
    assert_error_contains(view([3, 2, 2]), &["data", "12", "8"]);
    assert_error_contains(valid.lengths(&[1]), &["lengths"]);
    assert_error_contains(valid.lengths(&[1, 3]), &["lengths", "2", "3", "index 1"]);
    let result = layer.forward_into(view([2, 1, 4]).unwrap(), &mut y[..6]);
    assert_error_contains(result, &["features", "2", "4"]);
    let result = layer.forward_with_state(valid, &mut state, &mut y[..11]);
    assert_error_contains(result, &["output", "12", "11"]);
    let result = layer.stream(view([1, 4, 2]).unwrap(), &mut state, &mut y);
    assert_error_contains(result, &["state", "[1, 4, 3]", "[1, 2, 3]"]);
    assert_error_contains(layer.step(&x, &mut state, &mut y[..6]), &["input", "4", "8"]);
    assert_eq!(y, [7.0; 12]);
    assert!(state.h().iter().chain(state.c()).all(|&value| value == 0.0));
}

fn reverse_direction_cannot_stream<C: TestCell>(kind: RecurrentKind) {
    for direction in [Direction::Reverse, Direction::Bidirectional] {
        let layer =
            Model::random(&Spec::new(kind, 1, 1).stacked(1, direction)).build::<C>(Isa::best());
        let (mut state, mut y) = (layer.state(1).unwrap(), vec![0.0; layer.output_size()]);
        let x = Sequences::time_major(&[1.0], [1, 1, 1]).unwrap();
        assert_error_contains(layer.stream(x, &mut state, &mut y), &["direction"]);
        assert_error_contains(layer.step(&[1.0], &mut state, &mut y), &["direction"]);
    }
}

/// A tensor of `shape` if `is_exact` and the shape is small, and otherwise three elements.
fn create_tensor(shape: &[usize], is_exact: bool) -> Vec<f32> {
    let len = shape.iter().try_fold(1_usize, |len, &size| len.checked_mul(size));
    vec![0.25; len.filter(|&len| is_exact && len < 10_000).unwrap_or(3)]
}

/// Mostly `valid_size`, for an argument that has no other valid value.
fn boundary_size_or(valid_size: usize) -> impl Strategy<Value = usize> {
    prop_oneof![2 => Just(valid_size), 1 => boundary_size()]
}

fn build_never_panics<C: TestCell>(kind: RecurrentKind) {
    let sizes = ([(); 3].map(|()| boundary_size()), boundary_size_or(1));
    let cases = (sizes, any::<[bool; 3]>(), [0.9; 3].map(prop::bool::weighted));
    fuzz_arguments(3000, 0.1, cases, |(sizes, flags, is_exact)| {
        let ([input_size, hidden_size, projection], layer_count) = sizes;
        let [is_onnx, has_projection, is_bidirectional] = flags;
        let direction =
            if is_bidirectional { Direction::Bidirectional } else { Direction::Reverse };
        let spec = Spec::new(kind, input_size, hidden_size)
            .stacked(layer_count, direction)
            .with_lstm_options(has_projection.then_some(projection), false);
        let outer_size = kind.gate_count() * if is_onnx { spec.direction_count() } else { 1 };
        let w = create_tensor(&[outer_size, hidden_size, input_size], is_exact[0]);
        let r = create_tensor(&[outer_size, hidden_size, spec.h_size()], is_exact[1]);
        let p = create_tensor(&[projection, hidden_size], is_exact[2]);
        let builder = spec.builder::<C>();
        let builder = match (is_onnx, spec.projection) {
            (true, _) => builder.onnx_weights(OnnxWeights::new(&w, &r)),
            (false, Some(_)) => builder.weights(CellWeights::new(&w, &r).projection(&p)),
            (false, None) => builder.weights(CellWeights::new(&w, &r)),
        };
        let Ok(layer) = builder.build() else { return false };
        assert_eq!((layer.input_size(), layer_count), (input_size, 1));
        let x = vec![0.5; input_size];
        let y = layer.forward(Sequences::time_major(&x, [1, 1, input_size]).unwrap()).unwrap();
        assert!(y.len() == spec.output_size() && y.iter().all(|&h| h > 0.0), "{y:?}");
        true
    });
}

fn calls_never_panic<C: TestCell>(kind: RecurrentKind) {
    let layers = [Direction::Forward, Direction::Bidirectional].map(|direction| {
        Model::random(&Spec::new(kind, 2, 1).stacked(2, direction)).build::<C>(Isa::best())
    });
    let sizes = ([(); 3].map(|()| boundary_size()), boundary_size_or(2));
    let cases = (sizes, any::<[bool; 3]>(), [0.9; 3].map(prop::bool::weighted));
    fuzz_arguments(3000, 0.15, cases, |(sizes, flags, is_exact)| {
        let ([step_count, batch_size, length], feature_count) = sizes;
        let [batch_first, has_lengths, is_bidirectional] = flags;
        let layer = &layers[usize::from(is_bidirectional)];
        let x = create_tensor(&[step_count, batch_size, feature_count], is_exact[0]);
        let mut y = create_tensor(&[step_count, batch_size, layer.output_size()], is_exact[1]);
        let lengths = vec![length; batch_size.min(9)];
        let view = match batch_first {
            true => Sequences::batch_first(&x, [batch_size, step_count, feature_count]),
            false => Sequences::time_major(&x, [step_count, batch_size, feature_count]),
        };
        let view =
            view.and_then(|view| if has_lengths { view.lengths(&lengths) } else { Ok(view) });
        let state = layer.state(if is_exact[2] { batch_size } else { 1 });
        let (Ok(view), Ok(mut state)) = (view, state) else { return false };

        let expected = layer.forward(view);
        assert_eq!(expected.is_ok(), feature_count == 2);
        let is_valid = state.batch() == batch_size
            && expected.as_ref().is_ok_and(|expected| expected.len() == y.len());
        let original = y.clone();
        assert_eq!(layer.forward_with_state(view, &mut state, &mut y).is_ok(), is_valid);
        assert_eq!(y, expected.ok().filter(|_| is_valid).unwrap_or(original));
        assert_eq!(layer.stream(view, &mut state, &mut y).is_ok(), is_valid && !is_bidirectional);
        let is_valid_step = x.len() == 2 * state.batch() && y.len() == state.batch();
        assert_eq!(layer.step(&x, &mut state, &mut y).is_ok(), is_valid_step && !is_bidirectional);
        is_valid && !y.is_empty()
    });
}
