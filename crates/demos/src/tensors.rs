//! Named tensors from a safetensors file.

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensors};
use std::fs;
use std::path::{Path, PathBuf};

/// A safetensors file, held in memory.
pub struct TensorFile {
    path: PathBuf,
    bytes: Vec<u8>,
    /// The offset of the tensor data in `bytes`.
    data_offset: usize,
    metadata: Metadata,
}

impl TensorFile {
    /// Reads the file and checks its header.
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let (header_len, metadata) = SafeTensors::read_metadata(&bytes)
            .with_context(|| format!("{} is not a complete safetensors file", path.display()))?;
        Ok(Self {
            path: path.to_owned(),
            bytes,
            data_offset: size_of::<u64>() + header_len,
            metadata,
        })
    }

    /// Reads the f32 tensor `name`, which must have `shape`.
    pub fn read_tensor(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let path = self.path.display();
        let Some(info) = self.metadata.info(name) else {
            bail!("{path} has no tensor {name}: is it another model's checkpoint?")
        };
        ensure!(
            info.shape == shape,
            "{name} in {path}: expected shape {shape:?}, got {:?}",
            info.shape
        );
        ensure!(info.dtype == Dtype::F32, "{name} in {path}: expected F32, got {}", info.dtype);
        let (begin, end) = info.data_offsets;
        let (words, _) = self.bytes[self.data_offset..][begin..end].as_chunks();
        Ok(words.iter().copied().map(f32::from_le_bytes).collect())
    }
}
