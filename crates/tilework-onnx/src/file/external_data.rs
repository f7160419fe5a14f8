//! Reads tensors from the files beside a model, and from no others.

use super::messages::StringStringEntryProto;
use super::stream::create_read_error;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{self, Component, Path, PathBuf};
use tilework_core::memory::try_zeroed_vec;
use tilework_core::{Error, Result};

/// Opens a file, and returns its length. Opening a FIFO or reading a device could block forever.
pub(crate) fn open_regular_file(path: &Path) -> Result<(File, u64)> {
    let metadata = fs::metadata(path).map_err(create_read_error)?;
    if !metadata.is_file() {
        let actual = if metadata.is_dir() { "a directory" } else { "a special file" };
        return Err(Error::invalid("path", "a regular file", actual));
    }
    Ok((File::open(path).map_err(create_read_error)?, metadata.len()))
}

/// Where a model's external data may be. The default is nowhere.
#[derive(Default)]
pub(crate) struct ExternalData {
    /// The directory that locations are relative to.
    directory: Option<PathBuf>,
    /// The canonical directories that a location may resolve into.
    allowed_directories: Vec<PathBuf>,
}

impl ExternalData {
    pub fn in_directory(directory: &Path) -> Self {
        let directory = Path::new(".").join(directory);
        let allowed_directories = directory.canonicalize().into_iter().collect();
        Self { directory: Some(directory), allowed_directories }
    }

    /// In Hugging Face's cache, the model and its data are symbolic links into one other directory.
    /// So the directory of the model's target is allowed too.
    pub fn beside_file(model_path: &Path) -> Self {
        let get_parent = |path: PathBuf| path.parent().map(Path::to_path_buf);
        let directory = path::absolute(model_path).ok().and_then(get_parent);
        let mut data = directory.as_deref().map(Self::in_directory).unwrap_or_default();
        data.allowed_directories.extend(model_path.canonicalize().ok().and_then(get_parent));
        data
    }

    /// Reads the `byte_count` bytes that a tensor's `entries` refer to.
    pub fn read_bytes(
        &self,
        entries: &[StringStringEntryProto],
        byte_count: usize,
    ) -> Result<Vec<u8>> {
        let find_value = |key| entries.iter().find(|entry| entry.key == key).map(|e| &*e.value);
        let parse_value = |key, default: u64| match find_value(key) {
            Some(text) => text.parse().map_err(|_| Error::invalid(key, "a byte count", text)),
            None => Ok(default),
        };
        let location = find_value("location").unwrap_or_default();
        let read = || {
            let offset = parse_value("offset", 0)?;
            let length = parse_value("length", byte_count as u64)?;
            if length != byte_count as u64 {
                return Err(Error::invalid("length", byte_count, length));
            }
            let (mut file, file_len) = open_regular_file(&self.resolve_location(location)?)?;
            if offset.checked_add(length).is_none_or(|end| end > file_len) {
                let expected = format_args!("{length} bytes from offset {offset}");
                return Err(Error::invalid("file", expected, format_args!("{file_len} in all")));
            }
            let mut bytes = try_zeroed_vec("tensor", byte_count)?;
            file.seek(SeekFrom::Start(offset)).map_err(create_read_error)?;
            file.read_exact(&mut bytes).map_err(create_read_error)?;
            Ok(bytes)
        };
        read().map_err(|error| error.context(format_args!("external data `{location}`")))
    }

    fn resolve_location(&self, location: &str) -> Result<PathBuf> {
        let create_error =
            |actual| Error::invalid("location", "a path inside the model's directory", actual);
        let is_inside = |component| matches!(component, Component::Normal(_) | Component::CurDir);
        if !Path::new(location).components().all(is_inside) {
            return Err(create_error("an absolute path or `..`"));
        }
        let Some(directory) = &self.directory else {
            let reason = "load the model from its path, or set `Loader::data_directory`";
            return Err(Error::unsupported("location", reason));
        };
        let path = directory.join(location).canonicalize().map_err(create_read_error)?;
        if !self.allowed_directories.iter().any(|directory| path.starts_with(directory)) {
            return Err(create_error("a symbolic link that leaves it"));
        }
        Ok(path)
    }
}
