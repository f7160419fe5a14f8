//! Cases from `tests/fixtures/generate.py`. They check the reference, and that weights and states
//! load as each framework stores them.

use lstm_mpi::{Direction, ElmanCell, Gru, GruCell, Isa, LstmCell, OnnxWeights, RecurrentBuilder};
use serde_json::Value;
use test_support::reference::{OnnxActivation, RecurrentKind, RecurrentWeights, indices};

use crate::batch::{Batch, BatchShape, Outputs};
use crate::model::Model;
use crate::spec::{ACTIVATION_NAMES, GRU, LSTM, RNN, Spec, TestCell};

const PYTORCH_FIXTURES: &str = include_str!("../fixtures/pytorch.jsonl");
const ONNX_FIXTURES: &str = include_str!("../fixtures/onnxruntime.jsonl");

struct Fixture {
    line_number: usize,
    json: Value,
}

fn parse_fixtures(lines: &str, operator: &str) -> Vec<Fixture> {
    let parse_line =
        |(line_number, line)| Fixture { line_number, json: serde_json::from_str(line).unwrap() };
    let fixtures = (1..).zip(lines.lines()).map(parse_line);
    let fixtures: Vec<_> =
        fixtures.filter(|fixture| fixture.json["operator"] == operator).collect();
    assert!(!fixtures.is_empty(), "no fixture for {operator}");
    fixtures
}

impl Fixture {
    fn get_size(&self, key: &str) -> Option<usize> {
        self.json[key].as_u64().map(|size| size as usize)
    }

    fn get_optional_tensor(&self, key: &str) -> Option<Vec<f32>> {
        serde_json::from_value(self.json[key].clone()).unwrap()
    }

    /// An absent tensor, such as a GRU's c, is empty.
    fn get_tensor(&self, key: &str) -> Vec<f32> {
        self.get_optional_tensor(key).unwrap_or_default()
    }

    fn read_default_spec(&self, kind: RecurrentKind) -> Spec {
        Spec::new(kind, self.get_size("input").unwrap(), self.get_size("hidden").unwrap())
    }

    fn read_batch(&self) -> Batch {
        let shape = BatchShape {
            step_count: self.get_size("steps").unwrap(),
            size: self.get_size("batch").unwrap(),
            batch_first: self.json["batch_first"] == true || self.json["layout"] == 1,
            lengths: serde_json::from_value(self.json["lengths"].clone()).unwrap(),
        };
        Batch { shape, x: self.get_tensor("x"), h: self.get_tensor("h"), c: self.get_tensor("c") }
    }

    fn read_outputs(&self) -> Outputs {
        let [y, h, c] = ["y", "final_h", "final_c"].map(|key| self.get_tensor(key));
        Outputs { y, h, c }
    }

    /// ONNX assigns its alphas and betas, in order, to the functions that take one.
    fn read_onnx_activations(&self) -> Vec<OnnxActivation> {
        let [mut alphas, mut betas] =
            ["activation_alpha", "activation_beta"].map(|key| self.get_tensor(key).into_iter());
        let parse_activation = |name: &Value| {
            let name = ACTIVATION_NAMES.into_iter().find(|known| name == known).unwrap();
            let has_beta = ["Affine", "ScaledTanh", "HardSigmoid"].contains(&name);
            let has_alpha = has_beta || ["LeakyRelu", "ThresholdedRelu", "Elu"].contains(&name);
            let alpha = if has_alpha { alphas.next().unwrap() } else { 0.0 };
            OnnxActivation { name, alpha, beta: if has_beta { betas.next().unwrap() } else { 0.0 } }
        };
        self.json["activations"].as_array().into_iter().flatten().map(parse_activation).collect()
    }

    fn read_pytorch_model(&self, kind: RecurrentKind) -> Model {
        let (direction, suffixes) = match self.json["bidirectional"] == true {
            true => (Direction::Bidirectional, &["", "_reverse"][..]),
            false => (Direction::Forward, &[""][..]),
        };
        let layer_count = self.get_size("num_layers").unwrap_or(1);
        let mut spec = self.read_default_spec(kind).stacked(layer_count, direction);
        spec.projection = self.get_size("proj_size");
        if self.json["nonlinearity"] == "relu" {
            spec.activations = vec![OnnxActivation { name: "Relu", alpha: 0.0, beta: 0.0 }];
        }
        let read_cell = |[layer, direction]: [usize; 2]| {
            let get =
                |name| self.get_optional_tensor(&format!("{name}_l{layer}{}", suffixes[direction]));
            RecurrentWeights {
                input: get("weight_ih").unwrap(),
                recurrent: get("weight_hh").unwrap(),
                bias: get("bias_ih"),
                recurrent_bias: get("bias_hh"),
                peepholes: None,
                projection: get("weight_hr"),
            }
        };
        Model { spec, cells: indices([layer_count, suffixes.len()]).map(read_cell).collect() }
    }

    /// Converts the node's weights to PyTorch's gate order, for the reference.
    fn read_onnx_model(&self) -> Model {
        let (kind, gate_order) = match self.json["operator"].as_str().unwrap() {
            "LSTM" => {
                let input_forget = self.json["input_forget"] == 1;
                (RecurrentKind::Lstm { input_forget }, &[0, 2, 3, 1][..])
            }
            "GRU" => {
                let linear_before_reset = self.json["linear_before_reset"] == 1;
                (RecurrentKind::Gru { linear_before_reset }, &[1, 0, 2][..])
            }
            _ => (RNN, &[0][..]),
        };
        let spec = Spec {
            direction: match self.json["direction"].as_str() {
                Some("reverse") => Direction::Reverse,
                Some("bidirectional") => Direction::Bidirectional,
                _ => Direction::Forward,
            },
            clip: self.json["clip"].as_f64().map(|clip| clip as f32),
            activations: self.read_onnx_activations(),
            ..self.read_default_spec(kind)
        };
        let reorder_gates = |tensor: &[f32]| permute_chunks(tensor, gate_order).concat();
        let read_cell = |direction: usize| {
            let get = |key| {
                let tensor = self.get_optional_tensor(key)?;
                let mut chunks = tensor.chunks(tensor.len() / spec.direction_count());
                chunks.nth(direction).map(<[f32]>::to_vec)
            };
            let biases = permute_chunks(&get("b").unwrap(), &[0, 1]);
            RecurrentWeights {
                input: reorder_gates(&get("w").unwrap()),
                recurrent: reorder_gates(&get("r").unwrap()),
                bias: Some(reorder_gates(&biases[0])),
                recurrent_bias: Some(reorder_gates(&biases[1])),
                peepholes: get("p").map(|p| permute_chunks(&p, &[0, 2, 1]).try_into().unwrap()),
                projection: None,
            }
        };
        Model { cells: (0..spec.direction_count()).map(read_cell).collect(), spec }
    }

    #[track_caller]
    fn assert_layer_matches<C: TestCell>(
        &self,
        builder: RecurrentBuilder<'_, C>,
        batch: &Batch,
        expected: &Outputs,
    ) {
        for isa in Isa::available() {
            let layer = builder.clone().isa(isa).build().unwrap();
            batch.run(&layer).assert_close(expected, (isa, self.line_number));
        }
    }
}

/// Splits `values` into `order.len()` equal chunks, and returns them in that order.
fn permute_chunks(values: &[f32], order: &[usize]) -> Vec<Vec<f32>> {
    let chunk_len = values.len() / order.len();
    order.iter().map(|&index| values[index * chunk_len..][..chunk_len].to_vec()).collect()
}

/// Converts `[outer, first, second, …]` to `[outer, second, first, …]`.
fn swap_axes(values: &[f32], [outer, first, second]: [usize; 3]) -> Vec<f32> {
    let order = indices([outer, second, first]).map(|[o, s, f]| (o * first + f) * second + s);
    permute_chunks(values, &order.collect::<Vec<_>>()).concat()
}

fn check_pytorch_fixtures<C: TestCell>(operator: &str, kind: RecurrentKind) {
    for fixture in parse_fixtures(PYTORCH_FIXTURES, operator) {
        let model = fixture.read_pytorch_model(kind);
        let (batch, expected) = (fixture.read_batch(), fixture.read_outputs());
        model.run_reference(&batch).assert_close(&expected, ("reference", fixture.line_number));
        fixture.assert_layer_matches(model.builder::<C>(), &batch, &expected);
    }
}

fn check_onnx_fixtures<C: TestCell>(operator: &str) {
    let fixtures = parse_fixtures(ONNX_FIXTURES, operator);
    assert!(fixtures.iter().any(|fixture| fixture.json["layout"] == 1));
    for fixture in fixtures {
        let model = fixture.read_onnx_model();
        let [w, r, b, p] = ["w", "r", "b", "p"].map(|key| fixture.get_tensor(key));
        let weights = OnnxWeights::new(&w, &r).bias(&b);
        let weights = if p.is_empty() { weights } else { weights.peepholes(&p) };
        let builder = model.spec.builder::<C>().onnx_weights(weights);

        let (mut batch, mut expected) = (fixture.read_batch(), fixture.read_outputs());
        let (batch_size, direction_count) = (batch.size, model.spec.direction_count());
        if batch.batch_first {
            // With layout = 1, every tensor is used as ONNX stores it.
            fixture.assert_layer_matches(builder.clone(), &batch, &expected);
            for state in [&mut batch.h, &mut batch.c, &mut expected.h, &mut expected.c] {
                *state = swap_axes(state, [1, batch_size, direction_count]);
            }
            fixture.assert_layer_matches(builder.onnx_state_layout(false), &batch, &expected);
        } else {
            expected.y = swap_axes(&expected.y, [batch.step_count, direction_count, batch_size]);
            fixture.assert_layer_matches(builder, &batch, &expected);
        }
        model.run_reference(&batch).assert_close(&expected, ("reference", fixture.line_number));
    }
}

#[test]
fn layers_match_pytorch() {
    check_pytorch_fixtures::<LstmCell>("LSTM", LSTM);
    check_pytorch_fixtures::<GruCell>("GRU", GRU);
    check_pytorch_fixtures::<ElmanCell>("RNN", RNN);
}

#[test]
fn layers_match_onnx() {
    check_onnx_fixtures::<LstmCell>("LSTM");
    check_onnx_fixtures::<GruCell>("GRU");
    check_onnx_fixtures::<ElmanCell>("RNN");
}

#[test]
fn linear_before_reset_defaults_to_the_convention_of_the_weights() {
    let fixture = &parse_fixtures(PYTORCH_FIXTURES, "GRU")[0];
    let [w, r, b_ih, b_hh] = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
        .map(|name| fixture.get_tensor(&format!("{name}_l0")));
    let weights = lstm_mpi::CellWeights::new(&w, &r).bias(&b_ih).recurrent_bias(&b_hh);
    let builder = Gru::builder(2, 3).weights(weights);
    fixture.assert_layer_matches(builder, &fixture.read_batch(), &fixture.read_outputs());

    let fixture = &parse_fixtures(ONNX_FIXTURES, "GRU")[0];
    let [w, r, b] = ["w", "r", "b"].map(|key| fixture.get_tensor(key));
    let builder = Gru::builder(2, 3).onnx_weights(OnnxWeights::new(&w, &r).bias(&b));
    fixture.assert_layer_matches(builder, &fixture.read_batch(), &fixture.read_outputs());
}

#[test]
fn stacked_onnx_states_are_concatenated_by_layer() {
    let spec = Spec::new(LSTM, 2, 3).stacked(2, Direction::Bidirectional);
    let model = Model::random(&spec);
    let mut batch =
        Batch::random(&spec, &BatchShape { batch_first: true, ..BatchShape::new(4, 5) });
    let mut expected = model.run_reference(&batch);
    for state in [&mut batch.h, &mut batch.c, &mut expected.h, &mut expected.c] {
        *state = swap_axes(state, [spec.layer_count, spec.direction_count(), 5]);
    }
    let layer = model.builder::<LstmCell>().onnx_state_layout(true).build().unwrap();
    batch.run(&layer).assert_close(&expected, "[layers, batch, directions, hidden]");
}
