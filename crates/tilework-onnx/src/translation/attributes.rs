//! The Rust types that attributes convert to.

use crate::file::{AttributeProto, GraphProto, TensorProto};

/// A type of attribute value.
pub(crate) trait Attribute: Sized {
    /// The code in `AttributeProto.AttributeType`.
    const TYPE_CODE: i32;
    /// The accepted values, for errors.
    const DESCRIPTION: &str;

    /// Returns `None` if the value is missing or out of range.
    fn convert(proto: AttributeProto) -> Option<Self>;
}

macro_rules! impl_attribute {
    ($($type:ty, $code:literal, $description:literal, |$proto:ident| $value:expr;)*) => {$(
        impl Attribute for $type {
            const TYPE_CODE: i32 = $code;
            const DESCRIPTION: &str = $description;

            fn convert($proto: AttributeProto) -> Option<Self> {
                $value
            }
        }
    )*};
}

impl_attribute! {
    f32, 1, "a float", |proto| Some(proto.float);
    i64, 2, "an integer", |proto| Some(proto.int);
    usize, 2, "an integer of 0 or more", |proto| proto.int.try_into().ok();
    bool, 2, "0 or 1", |proto| matches!(proto.int, 0 | 1).then_some(proto.int == 1);
    String, 3, "a UTF-8 string", |proto| String::from_utf8(proto.string).ok();
    TensorProto, 4, "a tensor", |proto| proto.tensor.map(|tensor| *tensor);
    GraphProto, 5, "a graph", |proto| proto.graph.map(|graph| *graph);
    Vec<f32>, 6, "a list of floats", |proto| Some(proto.floats);
    Vec<i64>, 7, "a list of integers", |proto| Some(proto.ints);
    Vec<usize>, 7, "a list of integers of 0 or more",
        |proto| proto.ints.into_iter().map(|int| int.try_into().ok()).collect();
    Vec<String>, 8, "a list of UTF-8 strings",
        |proto| proto.strings.into_iter().map(|bytes| String::from_utf8(bytes).ok()).collect();
}
