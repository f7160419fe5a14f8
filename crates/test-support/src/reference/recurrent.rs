//! LSTM, GRU and Elman RNN layers, one sequence at a time.

/// The recurrence of a [`Recurrent`] layer. Gates are in PyTorch's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecurrentKind {
    /// The gates i, f, g and o.
    Lstm {
        /// Whether the forget gate is one minus the input gate.
        input_forget: bool,
    },
    /// The gates r, z and n.
    Gru {
        /// Whether r multiplies `R·h + bias_hh`, as in PyTorch, rather than h.
        linear_before_reset: bool,
    },
    /// One gate, whose activation is h.
    Rnn,
}

impl RecurrentKind {
    /// The number of rows of each weight matrix, per hidden unit.
    pub fn gate_count(self) -> usize {
        match self {
            Self::Lstm { .. } => 4,
            Self::Gru { .. } => 3,
            Self::Rnn => 1,
        }
    }

    /// ONNX's default `activations` for one direction.
    pub fn default_activations(self) -> &'static [OnnxActivation] {
        const SIGMOID: OnnxActivation = OnnxActivation { name: "Sigmoid", alpha: 0.0, beta: 0.0 };
        const TANH: OnnxActivation = OnnxActivation { name: "Tanh", ..SIGMOID };
        match self {
            Self::Lstm { .. } => &[SIGMOID, TANH, TANH],
            Self::Gru { .. } => &[SIGMOID, TANH],
            Self::Rnn => &[TANH],
        }
    }
}

/// The weights of one layer in one direction. Matrices are row-major.
#[derive(Clone, Debug, Default)]
pub struct RecurrentWeights {
    /// `[gates·hidden, input]`.
    pub input: Vec<f32>,
    /// `[gates·hidden, output]`.
    pub recurrent: Vec<f32>,
    /// `bias_ih`, `[gates·hidden]`.
    pub bias: Option<Vec<f32>>,
    /// `bias_hh`, `[gates·hidden]`.
    pub recurrent_bias: Option<Vec<f32>>,
    /// An LSTM's peephole weights for the gates i, f and o.
    pub peepholes: Option<[Vec<f32>; 3]>,
    /// An LSTM's `[output, hidden]` projection.
    pub projection: Option<Vec<f32>>,
}

/// The state of one layer and direction, for one sequence.
#[derive(Clone, Debug)]
pub struct RecurrentState {
    /// The hidden state.
    pub h: Vec<f64>,
    /// An LSTM's cell state. The other kinds ignore it.
    pub c: Vec<f64>,
}

/// An element of ONNX's `activations` attribute.
#[derive(Clone, Copy, Debug)]
pub struct OnnxActivation {
    /// The function's name in ONNX.
    pub name: &'static str,
    /// Its `activation_alpha`.
    pub alpha: f32,
    /// Its `activation_beta`.
    pub beta: f32,
}

impl OnnxActivation {
    fn evaluate(self, x: f64) -> f64 {
        let (alpha, beta) = (f64::from(self.alpha), f64::from(self.beta));
        let if_negative = |value: f64| if x < 0.0 { value } else { x };
        match self.name {
            "Sigmoid" => 1.0 / (1.0 + (-x).exp()),
            "Tanh" => x.tanh(),
            "Relu" => if_negative(0.0),
            "Affine" => alpha * x + beta,
            "LeakyRelu" => if_negative(alpha * x),
            "ThresholdedRelu" => x * f64::from(x > alpha),
            "ScaledTanh" => alpha * (beta * x).tanh(),
            "HardSigmoid" => (alpha * x + beta).clamp(0.0, 1.0),
            "Elu" => if_negative(alpha * (x.exp() - 1.0)),
            "Softsign" => x / (1.0 + x.abs()),
            "Softplus" => (1.0 + x.exp()).ln(),
            name => panic!("ONNX has no activation {name}"),
        }
    }
}

/// A stack of recurrent layers.
#[derive(Clone, Debug)]
pub struct Recurrent {
    /// The recurrence.
    pub kind: RecurrentKind,
    /// The weights of each layer and direction, in PyTorch's order.
    pub cells: Vec<RecurrentWeights>,
    /// For each direction, whether it starts at the last step.
    pub reversed: Vec<bool>,
    /// The largest magnitude of a gate's pre-activation.
    pub clip: Option<f32>,
    /// ONNX's `activations`: one set for all directions, or one set for each.
    pub activations: Vec<OnnxActivation>,
}

impl Recurrent {
    /// A stack with the default activations and no clipping.
    pub fn new(kind: RecurrentKind, cells: Vec<RecurrentWeights>, reversed: Vec<bool>) -> Self {
        Self { kind, cells, reversed, clip: None, activations: kind.default_activations().to_vec() }
    }

    /// Returns the output of each step of `x`, and advances `states`, which has one entry per cell.
    pub fn forward(&self, mut x: Vec<Vec<f64>>, states: &mut [RecurrentState]) -> Vec<Vec<f64>> {
        let direction_count = self.reversed.len();
        let layers = self.cells.chunks(direction_count).zip(states.chunks_mut(direction_count));
        for (cells, states) in layers {
            let mut y = vec![Vec::new(); x.len()];
            let activation_sets = self.activations.chunks(self.kind.default_activations().len());
            let directions = self.reversed.iter().zip(activation_sets.cycle());
            for ((weights, state), (&reversed, activations)) in
                cells.iter().zip(states).zip(directions)
            {
                let limit = self.clip.map_or(f64::INFINITY, f64::from);
                for step in 0..x.len() {
                    let t = if reversed { x.len() - 1 - step } else { step };
                    Step { weights, activations, limit, x: &x[t] }.advance(self.kind, state);
                    y[t].extend(&state.h);
                }
            }
            x = y;
        }
        x
    }
}

/// One step of one cell.
struct Step<'a> {
    weights: &'a RecurrentWeights,
    activations: &'a [OnnxActivation],
    limit: f64,
    x: &'a [f64],
}

impl Step<'_> {
    fn advance(&self, kind: RecurrentKind, state: &mut RecurrentState) {
        let h = &state.h;
        state.h = match kind {
            RecurrentKind::Lstm { input_forget } => {
                self.compute_lstm(input_forget, h, &mut state.c)
            }
            RecurrentKind::Gru { linear_before_reset } => self.compute_gru(linear_before_reset, h),
            RecurrentKind::Rnn => {
                (0..h.len()).map(|unit| self.activate(0, self.sum_terms(unit, h))).collect()
            }
        };
    }

    fn compute_lstm(&self, input_forget: bool, h: &[f64], c: &mut [f64]) -> Vec<f64> {
        let hidden_size = c.len();
        let mut outputs = Vec::new();
        for (unit, c) in c.iter_mut().enumerate() {
            let sum_gate = |gate: usize| self.sum_terms(gate * hidden_size + unit, h);
            let peephole = |index: usize, c: f64| {
                self.weights.peepholes.as_ref().map_or(0.0, |p| f64::from(p[index][unit]) * c)
            };
            let i = self.activate(0, sum_gate(0) + peephole(0, *c));
            let f = if input_forget {
                1.0 - i
            } else {
                self.activate(0, sum_gate(1) + peephole(1, *c))
            };
            *c = f * *c + i * self.activate(1, sum_gate(2));
            let o = self.activate(0, sum_gate(3) + peephole(2, *c));
            outputs.push(o * self.activations[2].evaluate(*c));
        }
        match &self.weights.projection {
            Some(projection) => (0..h.len()).map(|row| dot(projection, row, &outputs)).collect(),
            None => outputs,
        }
    }

    fn compute_gru(&self, linear_before_reset: bool, h: &[f64]) -> Vec<f64> {
        let compute_gate =
            |gate: usize, unit: usize| self.activate(0, self.sum_terms(gate * h.len() + unit, h));
        let r: Vec<f64> = (0..h.len()).map(|unit| compute_gate(0, unit)).collect();
        let reset_h: Vec<f64> = r.iter().zip(h).map(|(r, h)| r * h).collect();
        let compute_unit = |unit: usize| {
            let row = 2 * h.len() + unit;
            let sum = if linear_before_reset {
                self.compute_input_term(row) + r[unit] * self.compute_recurrent_term(row, h)
            } else {
                self.sum_terms(row, &reset_h)
            };
            let z = compute_gate(1, unit);
            (1.0 - z) * self.activate(1, sum) + z * h[unit]
        };
        (0..h.len()).map(compute_unit).collect()
    }

    /// Clips `sum` and applies `activations[index]`.
    fn activate(&self, index: usize, sum: f64) -> f64 {
        self.activations[index].evaluate(sum.clamp(-self.limit, self.limit))
    }

    fn sum_terms(&self, row: usize, h: &[f64]) -> f64 {
        self.compute_input_term(row) + self.compute_recurrent_term(row, h)
    }

    fn compute_input_term(&self, row: usize) -> f64 {
        dot(&self.weights.input, row, self.x) + get_bias(self.weights.bias.as_deref(), row)
    }

    fn compute_recurrent_term(&self, row: usize, h: &[f64]) -> f64 {
        dot(&self.weights.recurrent, row, h) + get_bias(self.weights.recurrent_bias.as_deref(), row)
    }
}

fn get_bias(bias: Option<&[f32]>, row: usize) -> f64 {
    bias.map_or(0.0, |bias| bias[row].into())
}

fn dot(matrix: &[f32], row: usize, x: &[f64]) -> f64 {
    matrix[row * x.len()..].iter().zip(x).map(|(&w, x)| f64::from(w) * x).sum()
}
