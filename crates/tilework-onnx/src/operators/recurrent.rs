//! `LSTM`, `GRU` and `RNN`.

use crate::translation::Node;
use tilework_graph::{Cell, Direction, Error, Nonlinearity, Op, Recurrence};

pub(super) fn map_recurrent(node: &mut Node<'_>, cell: Cell) -> Op {
    // The weights determine the hidden size, so the attribute is redundant.
    if let Some(declared) = node.take_optional::<usize>("hidden_size")
        && let Some(&[_, _, actual]) = node.get_constant_shape(2)
        && declared != actual
    {
        let expected = format_args!("{actual}, as the recurrent weights");
        node.report_error(Error::invalid("hidden_size", expected, declared));
    }
    let directions = [
        ("forward", Direction::Forward),
        ("reverse", Direction::Reverse),
        ("bidirectional", Direction::Bidirectional),
    ];
    let direction = node.take_choice("direction", &directions);
    let mut activations = take_activations(node);
    // The default in `RNN`'s schema has two functions, whatever the direction.
    if cell == Cell::Rnn && direction != Direction::Bidirectional && activations.len() == 2 {
        activations.pop();
    }
    let (batch_first, clip) = (node.take("layout"), node.take_optional("clip"));
    Op::Recurrent(Recurrence { cell, direction, batch_first, clip, activations })
}

/// Each function that has an alpha or a beta takes the next one from its list.
fn take_activations(node: &mut Node<'_>) -> Vec<Nonlinearity> {
    let mut alphas = node.take::<Vec<f32>>("activation_alpha").into_iter();
    let mut betas = node.take::<Vec<f32>>("activation_beta").into_iter();
    let mut take_alpha = |default| alphas.next().unwrap_or(default);
    let mut take_beta = |default| betas.next().unwrap_or(default);
    let names: Vec<String> = node.take("activations");
    let convert = |name: String| match name.to_ascii_lowercase().as_str() {
        "sigmoid" => Nonlinearity::Sigmoid,
        "tanh" => Nonlinearity::Tanh,
        "relu" => Nonlinearity::Relu,
        "affine" => Nonlinearity::Affine { alpha: take_alpha(1.0), beta: take_beta(0.0) },
        "leakyrelu" => Nonlinearity::LeakyRelu { alpha: take_alpha(0.01) },
        "thresholdedrelu" => Nonlinearity::ThresholdedRelu { alpha: take_alpha(1.0) },
        "scaledtanh" => Nonlinearity::ScaledTanh { alpha: take_alpha(1.0), beta: take_beta(1.0) },
        "hardsigmoid" => Nonlinearity::HardSigmoid { alpha: take_alpha(0.2), beta: take_beta(0.5) },
        "elu" => Nonlinearity::Elu { alpha: take_alpha(1.0) },
        "softsign" => Nonlinearity::Softsign,
        "softplus" => Nonlinearity::Softplus,
        _ => {
            node.report_unsupported(format_args!("the activation {name:?}"));
            Nonlinearity::Tanh
        }
    };
    names.into_iter().map(convert).collect()
}
