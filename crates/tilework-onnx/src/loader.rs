//! The public entry points.

use crate::file::{
    ExternalData, MessageKind, ModelProto, Source, TensorReader, decode_message, open_regular_file,
};
use crate::graph::translate_model;
use crate::limits::DEFAULT_MEMORY_LIMIT_BYTES;
use std::io::Cursor;
use std::path::{Path, PathBuf};
use tilework_graph::{Model, Result, Tensor};

/// Loads the model file at `path`, with the default [`Loader`].
pub fn load(path: impl AsRef<Path>) -> Result<Model> {
    Loader::new().load(path)
}

/// Loads a model from the `bytes` of its file, with the default [`Loader`].
pub fn load_bytes(bytes: &[u8]) -> Result<Model> {
    Loader::new().load_bytes(bytes)
}

/// Decodes a serialized `TensorProto`, such as the `input_0.pb` that accompanies a model.
pub fn decode_tensor(bytes: &[u8]) -> Result<Tensor> {
    let len = bytes.len() as u64;
    let mut reader = TensorReader::new(ExternalData::default(), Loader::new().memory_limit);
    reader.read_tensor(decode_message(&mut Cursor::new(bytes), len, MessageKind::Tensor)?)
}

/// The settings for loading a model.
#[derive(Clone, Debug)]
#[must_use]
pub struct Loader {
    memory_limit: usize,
    data_directory: Option<PathBuf>,
}

impl Default for Loader {
    fn default() -> Self {
        let memory_limit = usize::try_from(DEFAULT_MEMORY_LIMIT_BYTES).unwrap_or(usize::MAX);
        Self { memory_limit, data_directory: None }
    }
}

impl Loader {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the most bytes of all constants together, of all packed weights, of any computed
    /// tensor, and of a call's arena. The default is 8 GiB.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.memory_limit = bytes;
        self
    }

    /// Sets the directory that holds the model's external data. The default is the model file's
    /// directory. A model that is loaded from bytes has none, and so cannot read any file.
    pub fn data_directory(mut self, directory: impl Into<PathBuf>) -> Self {
        self.data_directory = Some(directory.into());
        self
    }

    /// Loads the model file at `path`.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Model> {
        let path = path.as_ref();
        let result = open_regular_file(path).and_then(|(mut file, len)| {
            self.load_source(&mut file, len, ExternalData::beside_file(path))
        });
        result.map_err(|error| error.context(path.display()))
    }

    /// Loads a model from the `bytes` of its file.
    pub fn load_bytes(&self, bytes: &[u8]) -> Result<Model> {
        let len = bytes.len() as u64;
        self.load_source(&mut Cursor::new(bytes), len, ExternalData::default())
    }

    fn load_source(
        &self,
        source: &mut dyn Source,
        len: u64,
        default_data: ExternalData,
    ) -> Result<Model> {
        let model: ModelProto = decode_message(source, len, MessageKind::Model)?;
        let data = self.data_directory.as_deref().map_or(default_data, ExternalData::in_directory);
        translate_model(model, TensorReader::new(data, self.memory_limit), self.memory_limit)
    }
}
