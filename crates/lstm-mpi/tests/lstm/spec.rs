//! A layer's settings as plain data.

use lstm_mpi::{
    CellKind, Direction, ElmanCell, GruCell, LstmCell, Nonlinearity, Recurrent, RecurrentBuilder,
};
use proptest::prelude::*;
use test_support::reference::{OnnxActivation, RecurrentKind};

pub const LSTM: RecurrentKind = RecurrentKind::Lstm { input_forget: false };
pub const GRU: RecurrentKind = RecurrentKind::Gru { linear_before_reset: true };
pub const TWO_STAGE_GRU: RecurrentKind = RecurrentKind::Gru { linear_before_reset: false };
pub const RNN: RecurrentKind = RecurrentKind::Rnn;

/// Makes one test per recurrence from each `fn test<C: TestCell>(kind: RecurrentKind)`.
macro_rules! test_each_kind {
    ($($test:ident,)*) => {
        test_each_kind!(lstm, LstmCell, LSTM: $($test)*);
        test_each_kind!(gru, GruCell, GRU: $($test)*);
        test_each_kind!(two_stage_gru, GruCell, TWO_STAGE_GRU: $($test)*);
        test_each_kind!(rnn, ElmanCell, RNN: $($test)*);
    };
    ($module:ident, $cell:ident, $kind:ident: $($test:ident)*) => {
        mod $module {
            $(#[test]
            fn $test() {
                super::$test::<lstm_mpi::$cell>(crate::spec::$kind);
            })*
        }
    };
}

pub trait TestCell: CellKind {
    /// Applies the options that only this recurrence has.
    fn configure<'a>(
        builder: RecurrentBuilder<'a, Self>,
        spec: &Spec,
    ) -> RecurrentBuilder<'a, Self>;
}

impl TestCell for LstmCell {
    fn configure<'a>(
        builder: RecurrentBuilder<'a, Self>,
        spec: &Spec,
    ) -> RecurrentBuilder<'a, Self> {
        let RecurrentKind::Lstm { input_forget } = spec.kind else { panic!("{spec:?}") };
        let builder = builder.input_forget(input_forget);
        spec.projection.into_iter().fold(builder, RecurrentBuilder::projection)
    }
}

impl TestCell for GruCell {
    fn configure<'a>(
        builder: RecurrentBuilder<'a, Self>,
        spec: &Spec,
    ) -> RecurrentBuilder<'a, Self> {
        let RecurrentKind::Gru { linear_before_reset } = spec.kind else { panic!("{spec:?}") };
        builder.linear_before_reset(linear_before_reset)
    }
}

impl TestCell for ElmanCell {
    fn configure<'a>(
        builder: RecurrentBuilder<'a, Self>,
        spec: &Spec,
    ) -> RecurrentBuilder<'a, Self> {
        assert_eq!(spec.kind, RNN);
        builder
    }
}

#[derive(Clone, Debug)]
pub struct Spec {
    pub kind: RecurrentKind,
    pub input_size: usize,
    pub hidden_size: usize,
    pub layer_count: usize,
    pub direction: Direction,
    pub projection: Option<usize>,
    pub has_bias: bool,
    pub has_peepholes: bool,
    pub clip: Option<f32>,
    /// Empty for the defaults.
    pub activations: Vec<OnnxActivation>,
}

impl Spec {
    /// One forward layer with biases and default options.
    pub fn new(kind: RecurrentKind, input_size: usize, hidden_size: usize) -> Self {
        Self {
            kind,
            input_size,
            hidden_size,
            layer_count: 1,
            direction: Direction::Forward,
            projection: None,
            has_bias: true,
            has_peepholes: false,
            clip: None,
            activations: Vec::new(),
        }
    }

    pub fn stacked(self, layer_count: usize, direction: Direction) -> Self {
        Self { layer_count, direction, ..self }
    }

    /// Sets the options that only an LSTM has. Other kinds are unchanged.
    pub fn with_lstm_options(self, projection: Option<usize>, has_peepholes: bool) -> Self {
        if self.is_lstm() { Self { projection, has_peepholes, ..self } } else { self }
    }

    pub fn is_lstm(&self) -> bool {
        matches!(self.kind, RecurrentKind::Lstm { .. })
    }

    pub fn list_reversed_flags(&self) -> Vec<bool> {
        match self.direction {
            Direction::Forward => vec![false],
            Direction::Reverse => vec![true],
            Direction::Bidirectional => vec![false, true],
        }
    }

    pub fn direction_count(&self) -> usize {
        self.list_reversed_flags().len()
    }

    pub fn cell_count(&self) -> usize {
        self.layer_count * self.direction_count()
    }

    pub fn h_size(&self) -> usize {
        self.projection.unwrap_or(self.hidden_size)
    }

    pub fn c_size(&self) -> usize {
        if self.is_lstm() { self.hidden_size } else { 0 }
    }

    pub fn output_size(&self) -> usize {
        self.direction_count() * self.h_size()
    }

    /// A builder with every setting, and no weights.
    pub fn builder<'a, C: TestCell>(&self) -> RecurrentBuilder<'a, C> {
        let builder = Recurrent::<C>::builder(self.input_size, self.hidden_size);
        let mut builder = builder.layers(self.layer_count).direction(self.direction);
        if let Some(limit) = self.clip {
            builder = builder.clip(limit);
        }
        if !self.activations.is_empty() {
            builder = builder.activations(self.activations.iter().map(to_nonlinearity));
        }
        C::configure(builder, self)
    }
}

/// The first five are bounded, and the first ten are continuous.
pub const ACTIVATION_NAMES: [&str; 11] = [
    "Sigmoid",
    "Tanh",
    "HardSigmoid",
    "Softsign",
    "ScaledTanh",
    "Relu",
    "Affine",
    "LeakyRelu",
    "Elu",
    "Softplus",
    "ThresholdedRelu",
];

fn to_nonlinearity(&OnnxActivation { name, alpha, beta }: &OnnxActivation) -> Nonlinearity {
    use Nonlinearity::*;
    let functions = [
        Sigmoid,
        Tanh,
        HardSigmoid { alpha, beta },
        Softsign,
        ScaledTanh { alpha, beta },
        Relu,
        Affine { alpha, beta },
        LeakyRelu { alpha },
        Elu { alpha },
        Softplus,
        ThresholdedRelu { alpha },
    ];
    functions[ACTIVATION_NAMES.iter().position(|&known| known == name).unwrap()]
}

pub fn any_spec(kind: RecurrentKind) -> impl Strategy<Value = Spec> {
    let any_size = || prop_oneof![3 => 1..20_usize, 1 => 20..75_usize];
    let directions = vec![Direction::Forward, Direction::Reverse, Direction::Bidirectional];
    let shape = (any_size(), any_size(), 1..4_usize, prop::sample::select(directions));
    // An unbounded gate function makes the state diverge, and a discontinuous function amplifies
    // rounding errors.
    let any_function = |count| {
        let names = prop::sample::select(&ACTIVATION_NAMES[..count]);
        names.prop_map(|name| OnnxActivation { name, alpha: 0.5, beta: 0.25 })
    };
    let function_count = kind.default_activations().len();
    let functions = [if kind == RNN { 10 } else { 5 }, 10, 10].map(any_function);
    let options = (
        prop::option::weighted(0.3, any_size()),
        [0.8, 0.3, 0.1].map(prop::bool::weighted),
        prop::option::weighted(0.3, 0.2..3.0_f32),
        prop::option::weighted(0.15, functions),
    );
    (shape, options).prop_map(
        move |((input_size, hidden_size, layer_count, direction), options)| {
            let (projection, [has_bias, has_peepholes, input_forget], clip, functions) = options;
            let kind = if kind == LSTM { RecurrentKind::Lstm { input_forget } } else { kind };
            let activations = functions.into_iter().flatten().take(function_count).collect();
            Spec { has_bias, clip, activations, ..Spec::new(kind, input_size, hidden_size) }
                .stacked(layer_count, direction)
                .with_lstm_options(projection, has_peepholes)
        },
    )
}
