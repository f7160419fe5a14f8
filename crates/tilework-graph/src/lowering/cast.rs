//! Conversions between element types.

use super::emit::Lowering;
use super::view::View;
use crate::program::Kernel;
use crate::tensor::DataType;
use bytemuck::Pod;
use tilework_core::Result;

/// An element as it is stored. A boolean is a `u8`.
pub(super) trait Number: Pod + PartialOrd + Send + Sync {
    const IS_FLOAT: bool;

    fn to_i64(self) -> i64;
    fn to_f32(self) -> f32;
    /// Integers wrap.
    fn from_i64(value: i64) -> Self;
    fn from_f32(value: f32) -> Self;
}

macro_rules! impl_number {
    ($($type:ty: $is_float:literal),*) => {$(
        #[allow(clippy::unnecessary_cast, reason = "one conversion of each type is the identity")]
        impl Number for $type {
            const IS_FLOAT: bool = $is_float;

            fn to_i64(self) -> i64 { self as i64 }
            fn to_f32(self) -> f32 { self as f32 }
            fn from_i64(value: i64) -> Self { value as Self }
            fn from_f32(value: f32) -> Self { value as Self }
        }
    )*};
}
impl_number!(f32: true, i64: false, i32: false, i8: false, u8: false);

/// Evaluates `$body` with `$name` as the stored type of `$data_type`.
macro_rules! with_number_type {
    ($data_type:expr, $name:ident => $body:expr) => {
        match $data_type {
            DataType::F32 => {
                type $name = f32;
                $body
            }
            DataType::I64 => {
                type $name = i64;
                $body
            }
            DataType::I32 => {
                type $name = i32;
                $body
            }
            DataType::I8 => {
                type $name = i8;
                $body
            }
            DataType::U8 | DataType::Bool => {
                type $name = u8;
                $body
            }
        }
    };
}

impl Lowering {
    pub(super) fn cast(&mut self, x: View, data_type: DataType) -> Result<View> {
        if x.data_type == data_type {
            return Ok(x);
        }
        if let Some(&tensor) = self.casts.get(&(x.tensor, data_type)) {
            return Ok(View { tensor, data_type, ..x });
        }
        let kernel = with_number_type!(x.data_type, Source => match data_type {
            DataType::Bool => create_map(|value: Source| u8::from(value != Source::from_i64(0))),
            _ => with_number_type!(data_type, Target => create_map(convert::<Source, Target>)),
        });
        let output = self.declare_output(data_type, &x.shape, x.order())?;
        self.casts.insert((x.tensor, data_type), output.tensor);
        self.emit(kernel, &[x], output)
    }

    /// Converts values that are all 0 or 1 to booleans. Converting those back is then free, so
    /// comparisons join the chain of the operators that use them.
    pub(super) fn cast_truth_values(&mut self, x: View) -> Result<View> {
        let booleans = self.cast(x, DataType::Bool)?;
        self.casts.insert((booleans.tensor, x.data_type), x.tensor);
        Ok(booleans)
    }

    /// Converts an integer or a boolean to i64, in which all integer arithmetic is done.
    pub(super) fn widen(&mut self, x: View) -> Result<View> {
        if x.data_type == DataType::F32 { Ok(x) } else { self.cast(x, DataType::I64) }
    }
}

fn convert<Source: Number, Target: Number>(value: Source) -> Target {
    if Target::IS_FLOAT {
        Target::from_f32(value.to_f32())
    } else {
        Target::from_i64(value.to_i64())
    }
}

fn create_map<Source: Pod, Target: Pod>(
    map: impl Fn(Source) -> Target + Send + Sync + 'static,
) -> Kernel {
    Kernel::other("Cast", move |operands| {
        let pairs = operands.output(0).iter_mut().zip(operands.input(0));
        pairs.for_each(|(output, &input)| *output = map(input));
        Ok(())
    })
}
