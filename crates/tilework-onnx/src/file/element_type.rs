//! ONNX's `TensorProto.DataType`.

use std::fmt;
use tilework_graph::DataType;

/// The code of an element type in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ElementType(pub i64);

/// The names, in the order of their codes.
const NAMES: &str = "undefined float32 uint8 int8 uint16 int16 int32 int64 string bool float16 \
    float64 uint32 uint64 complex64 complex128 bfloat16 float8e4m3fn float8e4m3fnuz float8e5m2 \
    float8e5m2fnuz uint4 int4 float4e2m1 float8e8m0 uint2 int2";

impl ElementType {
    pub const UNDEFINED: Self = Self(0);
    pub const F32: Self = Self(1);
    pub const U8: Self = Self(2);
    pub const I8: Self = Self(3);
    pub const I32: Self = Self(6);
    pub const I64: Self = Self(7);
    pub const BOOL: Self = Self(9);
    pub const F16: Self = Self(10);
    pub const F64: Self = Self(11);
    pub const BF16: Self = Self(16);

    /// The type that inputs and outputs of this type are computed in.
    pub fn to_data_type(self) -> Option<DataType> {
        match self {
            Self::F32 | Self::F16 | Self::BF16 => Some(DataType::F32),
            Self::U8 => Some(DataType::U8),
            Self::I8 => Some(DataType::I8),
            Self::I32 => Some(DataType::I32),
            Self::I64 => Some(DataType::I64),
            Self::BOOL => Some(DataType::Bool),
            _ => None,
        }
    }

    /// As [`to_data_type`](Self::to_data_type), for constants. Exporters store Python's floats as
    /// f64 and cast them to f32, so those are rounded.
    pub fn to_constant_type(self) -> Option<DataType> {
        if self == Self::F64 { Some(DataType::F32) } else { self.to_data_type() }
    }
}

impl From<i32> for ElementType {
    fn from(code: i32) -> Self {
        Self(code.into())
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match usize::try_from(self.0).ok().and_then(|index| NAMES.split(' ').nth(index)) {
            Some(name) => f.write_str(name),
            None => write!(f, "type {}", self.0),
        }
    }
}
