//! NumPy's `.npy` files.

use anyhow::{Context, Result, bail, ensure};
use npyz::half::f16;
use npyz::{AutoSerialize, DType, NpyFile, Order, TypeChar, WriteOptions, WriterBuilder};
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use tilework_onnx::{DataType, Element, Tensor};

/// Reads a tensor in either byte order and axis order. It widens float16, and converts nothing else.
/// If there is an `expected_type`, any other is an error.
pub fn read_npy(path: &Path, expected_type: Option<DataType>) -> Result<Tensor> {
    let read = || decode_npy(&fs::read(path)?, expected_type);
    read().with_context(|| path.display().to_string())
}

/// Writes a tensor in row-major order.
pub fn write_npy(path: &Path, tensor: &Tensor) -> Result<()> {
    let write = match tensor.data_type() {
        DataType::F32 => write_elements::<f32>,
        DataType::I64 => write_elements::<i64>,
        DataType::I32 => write_elements::<i32>,
        DataType::I8 => write_elements::<i8>,
        DataType::U8 => write_elements::<u8>,
        DataType::Bool => write_elements::<bool>,
    };
    write(path, tensor).with_context(|| format!("cannot write {}", path.display()))
}

/// Reads `PREFIX.0.npy`, `PREFIX.1.npy` and so on, up to the first that does not exist.
pub fn read_numbered_files(prefix: &Path) -> Result<Vec<Tensor>> {
    let paths = (0..).map(|index| get_numbered_path(prefix, index));
    paths.take_while(|path| path.exists()).map(|path| read_npy(&path, None)).collect()
}

/// Writes `PREFIX.0.npy`, `PREFIX.1.npy` and so on.
pub fn write_numbered_files(prefix: &Path, tensors: &[Tensor]) -> Result<()> {
    let write = |(index, tensor)| write_npy(&get_numbered_path(prefix, index), tensor);
    tensors.iter().enumerate().try_for_each(write)
}

fn get_numbered_path(prefix: &Path, index: usize) -> PathBuf {
    prefix.with_added_extension(format!("{index}.npy"))
}

fn decode_npy(mut bytes: &[u8], expected_type: Option<DataType>) -> Result<Tensor> {
    let header = npyz::NpyHeader::from_reader(&mut bytes).context("expected a .npy file")?;
    let type_name = format_type(&header.dtype());
    if let Some(expected) = expected_type {
        let is_widened = expected == DataType::F32 && type_name == "float16";
        ensure!(
            is_widened || type_name == expected.to_string(),
            "type: expected {expected}, got {type_name}"
        );
    }
    let element_size = header.dtype().num_bytes().unwrap_or_default() as u64;
    let byte_count = header.shape().iter().fold(element_size, |n, &len| n.saturating_mul(len));
    ensure!(
        byte_count == bytes.len() as u64,
        "data: expected {byte_count} bytes for {type_name} of shape {:?}, got {}",
        header.shape(),
        bytes.len()
    );
    let file = NpyFile::with_header(header, bytes);
    match type_name.as_str() {
        "float32" => read_elements(file, |x: f32| x),
        "float16" => read_elements(file, f16::to_f32),
        "int64" => read_elements(file, |x: i64| x),
        "int32" => read_elements(file, |x: i32| x),
        "int8" => read_elements(file, |x: i8| x),
        "uint8" => read_elements(file, |x: u8| x),
        "bool" => read_elements(file, |x: bool| x),
        _ => bail!("type: {type_name} is unsupported"),
    }
}

/// NumPy's name of a numeric type, or else the file's description.
fn format_type(dtype: &DType) -> String {
    let DType::Plain(plain) = dtype else { return dtype.descr() };
    let bit_count = plain.size_field().saturating_mul(8);
    match plain.type_char() {
        TypeChar::Float => format!("float{bit_count}"),
        TypeChar::Int => format!("int{bit_count}"),
        TypeChar::Uint => format!("uint{bit_count}"),
        TypeChar::Bool => "bool".into(),
        _ => dtype.descr(),
    }
}

fn read_elements<S: npyz::Deserialize + Copy, T: Element>(
    file: NpyFile<&[u8]>,
    convert: fn(S) -> T,
) -> Result<Tensor> {
    let convert_all = |values: &[u64]| -> Result<Vec<usize>> {
        values.iter().map(|&value| Ok(value.try_into()?)).collect()
    };
    let (shape, strides) = (convert_all(file.shape())?, convert_all(file.strides())?);
    let is_row_major = file.order() == Order::C;
    let stored: Vec<S> = file.into_vec()?;
    let get_offset = |mut index: usize| {
        let mut offset = 0;
        for (len, stride) in shape.iter().zip(&strides).rev() {
            offset += index % len * stride;
            index /= len;
        }
        offset
    };
    let offsets = (0..stored.len()).map(|i| if is_row_major { i } else { get_offset(i) });
    Ok(Tensor::new(offsets.map(|offset| convert(stored[offset])).collect(), &shape)?)
}

fn write_elements<T: Element + AutoSerialize>(path: &Path, tensor: &Tensor) -> Result<()> {
    let shape: Vec<u64> = tensor.shape().iter().map(|&len| len as u64).collect();
    let mut file = BufWriter::new(File::create(path)?);
    let options = WriteOptions::<T>::new().default_dtype().shape(&shape);
    let mut writer = options.writer(&mut file).begin_nd()?;
    writer.extend(tensor.as_slice::<T>()?.iter().copied())?;
    writer.finish()?;
    Ok(file.flush()?)
}
