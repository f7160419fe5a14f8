//! Matching conversions whose parameters are constants.

use crate::graph::{Op, Value};
use crate::layers::describe_format;
use crate::rewrites::matcher::Matcher;
use crate::tensor::DataType;
use tilework_core::quantized::ByteQuantization;
use tilework_core::{Activation, QuantizedFormat, check};

impl Matcher<'_> {
    /// The 8-bit input and its format, if `value` dequantises it with one scale.
    pub(super) fn match_dequantize(&self, value: Value) -> Option<(Value, ByteQuantization)> {
        let Op::DequantizeLinear { .. } = self.op(value)? else { return None };
        let x = self.node(value).input(0)?;
        Some((x, self.read_format(value, self.data_type(x))?))
    }

    /// The real input and the output's format, if `value` quantises it with one scale.
    pub(super) fn match_quantize(&self, value: Value) -> Option<(Value, ByteQuantization)> {
        let Op::QuantizeLinear { .. } = self.op(value)? else { return None };
        Some((self.node(value).input(0)?, self.read_format(value, self.data_type(value))?))
    }

    /// The input and the function, if `value` is a valid activation of an f32 that has no channels.
    pub(super) fn match_activation(&self, value: Value) -> Option<(Value, Activation)> {
        let node = self.node(value);
        let read_bound =
            |index, default| node.input(index).map_or(Some(default), |x| self.scalar(x));
        let activation = match node.op().filter(|_| self.data_type(value) == DataType::F32)? {
            Op::Activation(Activation::Prelu { .. }) => return None,
            Op::Activation(activation) => activation.clone(),
            Op::Clip => Activation::Clamp {
                min: read_bound(1, f32::NEG_INFINITY)?,
                max: read_bound(2, f32::INFINITY)?,
            },
            _ => return None,
        };
        check::activation(&activation, 0).ok()?;
        Some((node.input(0)?, activation))
    }

    /// As [`Self::match_activation`] if only one input reads `value`, and otherwise `value` itself.
    pub(super) fn skip_activation(&self, value: Value) -> (Value, Activation) {
        let matched = self.unshared(value).and_then(|value| self.match_activation(value));
        matched.unwrap_or((value, Activation::Identity))
    }

    fn read_format(&self, conversion: Value, data_type: DataType) -> Option<ByteQuantization> {
        let node = self.node(conversion);
        let zero_point = match node.input(2) {
            Some(value) => Some(<[u8; 1]>::try_from(self.constant(value)?.as_bytes()).ok()?[0]),
            None => None,
        };
        let format = describe_format(data_type, self.scalar(node.input(1)?)?, zero_point);
        format.describe_bytes("scale").ok().filter(|_| data_type.is_quantized())
    }
}
