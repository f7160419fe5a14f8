//! Folds batch norms, biases and scales into the convolution or matrix product that precedes them.

use super::matcher::Matcher;
use super::packing::find_packable_weights;
use crate::graph::{Affine, Node, Op, QuantizedProduct, Value};
use tilework_ops::Binary;

/// What is known about a layer's output from its weights.
#[derive(Clone, Copy)]
struct ChannelAxis {
    len: usize,
    /// The number of axes that follow it.
    inner_rank: usize,
    /// The lowest rank that the output can have.
    min_rank: usize,
    is_axis_one: bool,
}

pub(super) fn absorb_affine(matcher: &Matcher<'_>, value: Value) -> Option<Node> {
    let node = matcher.node(value);
    (0..2).find_map(|layer_index| {
        let layer = matcher.node(matcher.unshared(node.input(layer_index)?)?);
        let axis = find_channel_axis(matcher, layer)?;
        let affine = read_affine(matcher, node, layer_index, axis)?;
        let affine =
            layer.affine.as_ref().map_or_else(|| affine.clone(), |earlier| earlier.then(&affine));
        // Any factor up to this keeps the weights of a trained layer finite.
        let is_moderate = affine.scale.iter().all(|factor| factor.abs() < 1e12)
            && affine.shift.iter().all(|shift| shift.is_finite());
        is_moderate.then(|| Node { affine: Some(Box::new(affine)), ..layer.clone() })
    })
}

fn find_channel_axis(matcher: &Matcher<'_>, layer: &Node) -> Option<ChannelAxis> {
    let parameters = find_packable_weights(matcher.graph, layer)?;
    let (op, weights) = match layer.quantized_product() {
        Some(product) => (&product.op, &parameters[QuantizedProduct::WEIGHTS]),
        None => (layer.op()?, &parameters[1]),
    };
    let shape = weights.as_deref().filter(|weights| !weights.as_bytes().is_empty())?.shape();
    let convolution = |len| {
        Some(ChannelAxis {
            len,
            inner_rank: shape.len() - 2,
            min_rank: shape.len(),
            is_axis_one: true,
        })
    };
    match op {
        Op::Conv(_) if shape.len() > 2 => convolution(shape[0]),
        Op::ConvTranspose(settings, _) if shape.len() > 2 && settings.groups <= shape[0] => {
            convolution(shape[1] * settings.groups)
        }
        Op::Gemm { .. } | Op::MatMul => {
            let is_gemm = matches!(op, Op::Gemm { .. });
            let len = shape[usize::from(!matches!(op, Op::Gemm { transpose_b: true, .. }))];
            Some(ChannelAxis {
                len,
                inner_rank: 0,
                min_rank: 1 + usize::from(is_gemm),
                is_axis_one: is_gemm,
            })
        }
        _ => None,
    }
}

/// What `node` does to its input `layer_index`, if that is affine and constant for each channel.
fn read_affine(
    matcher: &Matcher<'_>,
    node: &Node,
    layer_index: usize,
    axis: ChannelAxis,
) -> Option<Affine> {
    let identity = Affine::identity(axis.len);
    let read_operand = || read_per_channel(matcher, node.input(1 - layer_index)?, axis);
    Some(match (node.op()?, layer_index) {
        (Op::Binary(Binary::Add), _) => Affine { shift: read_operand()?, ..identity },
        (Op::Binary(Binary::Mul), _) => Affine { scale: read_operand()?, ..identity },
        (Op::Binary(Binary::Sub), 0) => {
            Affine { shift: read_operand()?.iter().map(|value| -value).collect(), ..identity }
        }
        (Op::Binary(Binary::Div), 0) => Affine {
            scale: read_operand()?.iter().map(|value| value.recip()).collect(),
            ..identity
        },
        (&Op::BatchNormalization { epsilon }, 0) if axis.is_axis_one => {
            let read = |index| {
                matcher
                    .constant(node.input(index)?)?
                    .as_slice::<f32>()
                    .ok()
                    .filter(|values| values.len() == axis.len)
            };
            let (scale, bias, mean, variance) = (read(1)?, read(2)?, read(3)?, read(4)?);
            let fold = |channel: usize| {
                let factor = f64::from(scale[channel])
                    / (f64::from(variance[channel]) + f64::from(epsilon)).sqrt();
                (
                    factor as f32,
                    (f64::from(bias[channel]) - f64::from(mean[channel]) * factor) as f32,
                )
            };
            let (scale, shift) = (0..axis.len).map(fold).unzip();
            Affine { scale, shift }
        }
        _ => return None,
    })
}

/// The value for each channel of a constant that varies along no other axis.
fn read_per_channel(matcher: &Matcher<'_>, value: Value, axis: ChannelAxis) -> Option<Vec<f32>> {
    let tensor = matcher.constant(value).filter(|tensor| tensor.shape().len() <= axis.min_rank)?;
    let channel_len = tensor.shape().iter().rev().nth(axis.inner_rank);
    match *tensor.as_slice().ok()? {
        [value] => Some(vec![value; axis.len]),
        ref values => {
            (values.len() == axis.len && channel_len == Some(&axis.len)).then(|| values.to_vec())
        }
    }
}
