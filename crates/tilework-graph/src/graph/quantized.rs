//! The operations that quantised operators and their patterns are rewritten to.

use super::nodes::{Node, Operation, Value};
use super::op::Op;
use tilework_core::Activation;
use tilework_core::quantized::ByteQuantization;

/// A convolution or a matrix product of 8-bit tensors.
///
/// Its inputs are `QLinearConv`'s, indexed by the constants below. Without scales its output is i32, and
/// without an output scale it is f32. The bias may be i32 or f32.
#[derive(Clone, Debug)]
pub(crate) struct QuantizedProduct {
    /// The `Conv`, `ConvTranspose`, `MatMul` or `Gemm` of the real values. A `Gemm` only transposes `b`.
    pub op: Op,
    /// It is the identity unless the output is 8-bit.
    pub activation: Activation,
}

impl QuantizedProduct {
    pub const INPUT_SCALE: usize = 1;
    pub const INPUT_ZERO_POINT: usize = 2;
    pub const WEIGHTS: usize = 3;
    pub const WEIGHT_SCALES: usize = 4;
    pub const WEIGHT_ZERO_POINTS: usize = 5;
    pub const OUTPUT_SCALE: usize = 6;
    pub const OUTPUT_ZERO_POINT: usize = 7;
    pub const BIAS: usize = 8;
    pub const INPUT_COUNT: usize = 9;

    /// The operation and the inputs for `op`, if it is one of ONNX's quantised products.
    pub fn from_op(op: &Op, inputs: &[Option<Value>]) -> Option<(Operation, Vec<Option<Value>>)> {
        let get = |index: usize| inputs.get(index).copied().flatten();
        let mut inputs = match op {
            Op::ConvInteger(_) | Op::MatMulInteger => {
                vec![get(0), None, get(2), get(1), None, get(3)]
            }
            _ => inputs.to_vec(),
        };
        let op = match op {
            Op::ConvInteger(settings) | Op::QLinearConv(settings) => Op::Conv(settings.clone()),
            Op::MatMulInteger | Op::QLinearMatMul => Op::MatMul,
            _ => return None,
        };
        inputs.resize(Self::INPUT_COUNT, None);
        Some((Self::create_operation(op), inputs))
    }

    pub fn create_operation(op: Op) -> Operation {
        Operation::QuantizedProduct(Box::new(Self { op, activation: Activation::Identity }))
    }

    pub fn is_convolution(&self) -> bool {
        matches!(self.op, Op::Conv(_) | Op::ConvTranspose(..))
    }
}

/// `quantize(clamp(op(dequantize(inputs))))`, without the real tensors where `op` has an 8-bit kernel.
#[derive(Clone, Debug)]
pub(crate) struct Requantized {
    pub op: Op,
    /// The formats of the first inputs. The others are `op`'s own.
    pub input_formats: Vec<ByteQuantization>,
    /// The identity, or after an addition also a ReLU or a clamp.
    pub activation: Activation,
    pub output_format: ByteQuantization,
}

impl Node {
    pub fn quantized_product(&self) -> Option<&QuantizedProduct> {
        match &self.operation {
            Operation::QuantizedProduct(product) => Some(product),
            _ => None,
        }
    }
}
