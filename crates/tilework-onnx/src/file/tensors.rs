//! Converts a `TensorProto` to a tensor.

use super::element_type::ElementType;
use super::external_data::ExternalData;
use super::messages::TensorProto;
use half::{bf16, f16};
use prost::bytes::Bytes;
use prost::encoding::decode_varint;
use tilework_core::memory::{try_collect, try_zeroed_vec};
use tilework_core::{Error, Result};
use tilework_graph::Tensor;

/// Reads a model's tensors, until their total size reaches a limit.
pub(crate) struct TensorReader {
    external_data: ExternalData,
    memory_limit: usize,
    total_bytes: usize,
}

impl TensorReader {
    pub fn new(external_data: ExternalData, memory_limit: usize) -> Self {
        Self { external_data, memory_limit, total_bytes: 0 }
    }

    /// Moves the data out of `proto`. Sizes are checked before anything is allocated.
    pub fn read_tensor(&mut self, proto: TensorProto) -> Result<Tensor> {
        let element_type = ElementType::from(proto.data_type);
        let Some(data_type) = element_type.to_constant_type() else {
            return Err(Error::unsupported("type", format_args!("{element_type} is unsupported")));
        };
        let convert_dimension = |&len: &i64| {
            usize::try_from(len).map_err(|_| Error::invalid("dims", "lengths of 0 or more", len))
        };
        let shape = proto.dims.iter().map(convert_dimension).collect::<Result<Vec<_>>>()?;
        let element_count = shape.iter().fold(1_usize, |count, &len| count.saturating_mul(len));
        self.reserve_bytes(element_count.saturating_mul(data_type.size()))?;

        let element_size = match element_type {
            ElementType::F16 | ElementType::BF16 => 2,
            ElementType::F64 => 8,
            _ => data_type.size(),
        };
        let byte_count = element_count.saturating_mul(element_size);
        let take_vec = |bytes: Option<Bytes>| Vec::from(bytes.unwrap_or_default());
        let bytes = match element_type {
            _ if proto.is_external => {
                self.external_data.read_bytes(&proto.external_data, byte_count)?
            }
            _ if proto.raw_data.as_ref().is_some_and(|bytes| !bytes.is_empty()) => {
                take_vec(proto.raw_data)
            }
            ElementType::F32 => take_vec(proto.float_data),
            ElementType::F64 => take_vec(proto.double_data),
            ElementType::I64 => decode_varints(proto.int64_data, element_count, element_size)?,
            _ => decode_varints(proto.int32_data, element_count, element_size)?,
        };
        if bytes.len() != byte_count {
            let expected = format_args!("{byte_count} bytes for {element_type} of shape {shape:?}");
            return Err(Error::invalid("data", expected, bytes.len()));
        }
        match element_type {
            ElementType::F16 => convert_floats(&bytes, &shape, |x| f16::from_le_bytes(x).into()),
            ElementType::BF16 => convert_floats(&bytes, &shape, |x| bf16::from_le_bytes(x).into()),
            ElementType::F64 => convert_floats(&bytes, &shape, |x| f64::from_le_bytes(x) as f32),
            _ => Tensor::from_le_bytes(data_type, bytes, &shape),
        }
    }

    /// Many tensors may refer to the same external bytes, so the file sizes bound nothing.
    fn reserve_bytes(&mut self, byte_count: usize) -> Result<()> {
        self.total_bytes = self.total_bytes.saturating_add(byte_count);
        if self.total_bytes > self.memory_limit {
            let expected = format_args!("at most the memory limit of {} bytes", self.memory_limit);
            return Err(Error::invalid("size of all constants", expected, self.total_bytes));
        }
        Ok(())
    }
}

/// Returns the low `element_size` bytes of each of the `element_count` varints in `packed`.
fn decode_varints(
    packed: Option<Bytes>,
    element_count: usize,
    element_size: usize,
) -> Result<Vec<u8>> {
    let mut packed = packed.as_deref().unwrap_or_default();
    let actual = packed.iter().filter(|&&byte| byte < 0x80).count();
    if actual != element_count {
        return Err(Error::Length { argument: "data", expected: element_count, actual });
    }
    let mut bytes = try_zeroed_vec("tensor", element_count * element_size)?;
    for element in bytes.chunks_exact_mut(element_size) {
        let value = decode_varint(&mut packed)
            .map_err(|_| Error::invalid("data", "varints of at most 64 bits", "a longer one"))?;
        element.copy_from_slice(&value.to_le_bytes()[..element_size]);
    }
    Ok(bytes)
}

fn convert_floats<const SIZE: usize>(
    bytes: &[u8],
    shape: &[usize],
    convert: impl Fn([u8; SIZE]) -> f32,
) -> Result<Tensor> {
    Tensor::new(try_collect("tensor", bytes.as_chunks().0.iter().copied().map(convert))?, shape)
}
