//! Tensors whose element type is known only at run time.

use bytemuck::{CheckedBitPattern, NoUninit};
use std::fmt;
use tilework_core::memory::{try_reserve, try_zeroed_vec};
use tilework_core::{Error, Result};
use tilework_ops::TensorShape;

/// The type of a tensor's elements. It displays as NumPy's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "each variant is named after its Rust type")]
pub enum DataType {
    F32,
    I64,
    I32,
    I8,
    U8,
    Bool,
}

impl DataType {
    /// The size of one element, in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::I8 | Self::U8 | Self::Bool => 1,
        }
    }

    /// Whether it is a type of quantised tensors.
    pub(crate) fn is_quantized(self) -> bool {
        matches!(self, Self::I8 | Self::U8)
    }

    /// The size of a tensor of `shape`, in bytes.
    pub(crate) fn count_bytes(self, shape: &TensorShape) -> Result<usize> {
        let bytes = shape.element_count().checked_mul(self.size());
        bytes.ok_or_else(|| Error::overflow("shape", shape))
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "float32",
            Self::I64 => "int64",
            Self::I32 => "int32",
            Self::I8 => "int8",
            Self::U8 => "uint8",
            Self::Bool => "bool",
        })
    }
}

/// The Rust type of a [`DataType`]. This trait is sealed.
pub trait Element: NoUninit + CheckedBitPattern + sealed::Sealed {
    /// The matching data type.
    const DATA_TYPE: DataType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! impl_element {
    ($($type:ty => $variant:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DATA_TYPE: DataType = DataType::$variant;
        }
    )*};
}
impl_element!(f32 => F32, i64 => I64, i32 => I32, i8 => I8, u8 => U8, bool => Bool);

/// A borrowed, contiguous, row-major tensor of up to eight axes.
#[derive(Clone, Copy, PartialEq)]
pub struct TensorView<'a> {
    data_type: DataType,
    shape: TensorShape,
    /// Aligned for `data_type`, unless it is empty.
    bytes: &'a [u8],
}

impl<'a> TensorView<'a> {
    /// Views `data`, whose length must be the product of `shape`.
    pub fn new<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        let shape = check_len(shape, data.len())?;
        Ok(Self { data_type: T::DATA_TYPE, shape, bytes: bytemuck::cast_slice(data) })
    }

    /// `bytes` holds exactly such a tensor.
    pub(crate) fn from_aligned_bytes(
        data_type: DataType,
        shape: TensorShape,
        bytes: &'a [u8],
    ) -> Self {
        debug_assert_eq!(Ok(bytes.len()), data_type.count_bytes(&shape));
        Self { data_type, shape, bytes }
    }

    /// The type of the elements.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// The dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements, or an error if they are not of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        match (self.data_type == T::DATA_TYPE, self.bytes.is_empty()) {
            (false, _) => Err(Error::invalid("element type", self.data_type, T::DATA_TYPE)),
            (true, true) => Ok(&[]),
            (true, false) => Ok(bytemuck::checked::cast_slice(self.bytes)),
        }
    }

    /// The elements' bytes, in the machine's byte order.
    pub fn as_bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// A view of a range of axis 0.
    pub fn samples(&self, range: std::ops::Range<usize>) -> Result<Self> {
        let sample_count = self.shape.first().copied();
        let Some(count) = sample_count.filter(|&len| range.start <= range.end && range.end <= len)
        else {
            let expected = format_args!("a range of axis 0 of the shape {}", self.shape);
            return Err(Error::invalid("samples", expected, format_args!("{range:?}")));
        };
        let sample_bytes = self.bytes.len() / count.max(1);
        let bytes = &self.bytes[range.start * sample_bytes..range.end * sample_bytes];
        Ok(Self { shape: replace_batch(&self.shape, range.len())?, bytes, ..*self })
    }

    /// An owned copy.
    pub fn to_tensor(&self) -> Result<Tensor> {
        let mut tensor = Tensor::default();
        tensor.assign(*self).map(|()| tensor)
    }
}

/// An owned, contiguous, row-major tensor of up to eight axes. The default has the shape `[0]`.
pub struct Tensor {
    data_type: DataType,
    shape: TensorShape,
    byte_count: usize,
    /// At least `byte_count` bytes, aligned for `data_type`.
    storage: Storage,
}

/// A vector of any of the alignments that a caller can hand over without a copy.
enum Storage {
    Bytes(Vec<u8>),
    Words(Vec<u32>),
    DoubleWords(Vec<u64>),
}

impl Tensor {
    /// Takes `data`, whose length must be the product of `shape`.
    pub fn new<T: Element>(data: Vec<T>, shape: &[usize]) -> Result<Self> {
        let view = TensorView::new(&data, shape)?;
        let (shape, byte_count) = (view.shape, view.bytes.len());
        let storage = match T::DATA_TYPE.size() {
            1 => Storage::Bytes(bytemuck::cast_vec(data)),
            4 => Storage::Words(bytemuck::cast_vec(data)),
            _ => Storage::DoubleWords(bytemuck::cast_vec(data)),
        };
        Ok(Self { data_type: T::DATA_TYPE, shape, byte_count, storage })
    }

    /// A tensor of rank 0.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::new(vec![value], &[]).expect("a scalar has one element")
    }

    /// A tensor of rank 1.
    pub fn vector<T: Element>(values: impl Into<Vec<T>>) -> Self {
        let values = values.into();
        let shape = [values.len()];
        Self::new(values, &shape).expect("the shape is the vector's length")
    }

    /// Takes the little-endian `bytes` of a tensor, without a copy if they are aligned. A boolean
    /// is true unless its byte is 0.
    pub fn from_le_bytes(data_type: DataType, mut bytes: Vec<u8>, shape: &[usize]) -> Result<Self> {
        let shape = TensorShape::new(shape)?;
        let byte_count = data_type.count_bytes(&shape)?;
        if bytes.len() != byte_count {
            let expected = format_args!("{byte_count} bytes for {data_type} of shape {shape}");
            return Err(Error::invalid("data", expected, bytes.len()));
        }
        if data_type == DataType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        } else if cfg!(target_endian = "big") {
            bytes.chunks_exact_mut(data_type.size()).for_each(<[u8]>::reverse);
        }
        if !bytes.as_ptr().addr().is_multiple_of(data_type.size()) {
            return Self::from_bytes(data_type, shape, &bytes);
        }
        Ok(Self { data_type, shape, byte_count, storage: Storage::Bytes(bytes) })
    }

    /// A borrowed view, which is what a model takes.
    pub fn view(&self) -> TensorView<'_> {
        TensorView { data_type: self.data_type, shape: self.shape, bytes: self.as_bytes() }
    }

    /// The type of the elements.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// The dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements, or an error if they are not of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.view().as_slice()
    }

    /// The elements' bytes, in the machine's byte order.
    pub fn as_bytes(&self) -> &[u8] {
        let bytes: &[u8] = match &self.storage {
            Storage::Bytes(bytes) => bytes,
            Storage::Words(words) => bytemuck::cast_slice(words),
            Storage::DoubleWords(words) => bytemuck::cast_slice(words),
        };
        &bytes[..self.byte_count]
    }

    /// The caller leaves each boolean at 0 or 1.
    pub(crate) fn as_bytes_mut(&mut self) -> &mut [u8] {
        let bytes: &mut [u8] = match &mut self.storage {
            Storage::Bytes(bytes) => bytes,
            Storage::Words(words) => bytemuck::cast_slice_mut(words),
            Storage::DoubleWords(words) => bytemuck::cast_slice_mut(words),
        };
        &mut bytes[..self.byte_count]
    }

    /// Makes room for `byte_count` bytes of any type, and keeps the contents.
    pub(crate) fn reserve(&mut self, byte_count: usize) -> Result<()> {
        let word_count = byte_count.max(self.byte_count).div_ceil(size_of::<u64>());
        match &mut self.storage {
            Storage::DoubleWords(words) if words.len() >= word_count => {}
            Storage::DoubleWords(words) if !words.is_empty() => {
                try_reserve("tensor", words, word_count - words.len())?;
                words.resize(word_count, 0);
            }
            _ => {
                let mut words = try_zeroed_vec::<u64>("tensor", word_count)?;
                bytemuck::cast_slice_mut(&mut words)[..self.byte_count]
                    .copy_from_slice(self.as_bytes());
                self.storage = Storage::DoubleWords(words);
            }
        }
        Ok(())
    }

    pub(crate) fn zeroed(data_type: DataType, shape: TensorShape) -> Result<Self> {
        let mut tensor = Self::default();
        tensor.resize(data_type, shape).map(|()| tensor)
    }

    /// A copy of `bytes`, which holds exactly such a tensor.
    pub(crate) fn from_bytes(
        data_type: DataType,
        shape: TensorShape,
        bytes: &[u8],
    ) -> Result<Self> {
        TensorView { data_type, shape, bytes }.to_tensor()
    }

    /// Becomes a copy of `source`, and reallocates only to grow.
    pub(crate) fn assign(&mut self, source: TensorView<'_>) -> Result<()> {
        self.resize(source.data_type, source.shape)?;
        self.as_bytes_mut().copy_from_slice(source.bytes);
        Ok(())
    }

    /// Changes the type and the shape, and reallocates only to grow. The caller overwrites the bytes.
    pub(crate) fn resize(&mut self, data_type: DataType, shape: TensorShape) -> Result<()> {
        let byte_count = data_type.count_bytes(&shape)?;
        self.reserve(byte_count)?;
        (self.data_type, self.shape, self.byte_count) = (data_type, shape, byte_count);
        Ok(())
    }
}

impl Default for Tensor {
    fn default() -> Self {
        Self::vector::<f32>([])
    }
}

impl Clone for Tensor {
    fn clone(&self) -> Self {
        let mut words = vec![0_u64; self.byte_count.div_ceil(size_of::<u64>())];
        bytemuck::cast_slice_mut(&mut words)[..self.byte_count].copy_from_slice(self.as_bytes());
        Self { storage: Storage::DoubleWords(words), ..*self }
    }
}

/// Tensors are equal if their types, shapes and bits are.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.view() == other.view()
    }
}

impl<'a> From<&'a Tensor> for TensorView<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl fmt::Debug for TensorView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.data_type, self.shape)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}

fn check_len(shape: &[usize], actual: usize) -> Result<TensorShape> {
    let shape = TensorShape::new(shape)?;
    match shape.element_count() {
        expected if expected == actual => Ok(shape),
        expected => Err(Error::Length { argument: "data", expected, actual }),
    }
}

/// `shape`, which has at least one axis, with `batch` as the length of axis 0.
pub(crate) fn replace_batch(shape: &[usize], batch: usize) -> Result<TensorShape> {
    let mut dimensions = [batch; tilework_ops::MAX_RANK];
    dimensions[1..shape.len()].copy_from_slice(&shape[1..]);
    TensorShape::new(&dimensions[..shape.len()])
}
