//! Decodes a message while it is read, so that only the decoded tensors are ever in memory.

use super::scan::{MessageKind, scan_message};
use crate::limits::MAX_FILE_BYTES;
use prost::Message;
use prost::bytes::{Buf, Bytes};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek};
use tilework_core::memory::try_zeroed_vec;
use tilework_core::{Error, Result};

const BUFFER_BYTES: usize = 8 << 10;

/// What a failed stream yields. It is not a valid varint, so the decoder stops at its next key.
const INVALID_BYTES: [u8; 64] = [0xff; 64];

/// A file, or a cursor over its bytes.
pub(crate) trait Source: Read + Seek {}

impl<T: Read + Seek> Source for T {}

/// Decodes the `len` bytes of `source`, which are a message of this `kind`.
pub(crate) fn decode_message<M: Message + Default>(
    source: &mut dyn Source,
    len: u64,
    kind: MessageKind,
) -> Result<M> {
    if len > MAX_FILE_BYTES {
        return Err(Error::invalid("file", format_args!("at most {MAX_FILE_BYTES} bytes"), len));
    }
    read_stream(source, len as usize, |stream| scan_message(stream, kind))?;
    read_stream(source, len as usize, |stream| {
        M::decode(stream).map_err(|error| {
            Error::invalid("file", "an ONNX file", format_args!("an invalid one ({error})"))
        })
    })
}

/// Calls `read` at the start of `source`. An I/O error replaces its result.
fn read_stream<T>(
    source: &mut dyn Source,
    len: usize,
    read: impl FnOnce(&mut Stream<'_>) -> Result<T>,
) -> Result<T> {
    source.rewind().map_err(create_read_error)?;
    let reader = BufReader::with_capacity(BUFFER_BYTES, source);
    let mut stream = Stream { reader, remaining: len, error: None };
    stream.refill();
    let result = read(&mut stream);
    stream.error.map_or(result, Err)
}

/// A [`Buf`] over a reader. `Buf` cannot fail, so the first error is kept for the caller.
struct Stream<'a> {
    reader: BufReader<&'a mut dyn Source>,
    remaining: usize,
    error: Option<Error>,
}

impl Stream<'_> {
    /// Restores the invariant of `Buf` that the chunk is empty only at the end.
    fn refill(&mut self) {
        while self.reader.buffer().is_empty() && self.remaining > 0 && self.error.is_none() {
            self.error = match self.reader.fill_buf() {
                Ok([]) => Some(create_read_error(ErrorKind::UnexpectedEof.into())),
                Err(error) if error.kind() != ErrorKind::Interrupted => {
                    Some(create_read_error(error))
                }
                _ => None,
            };
        }
    }

    fn read_vec(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = try_zeroed_vec("tensor", len)?;
        self.reader.read_exact(&mut bytes).map_err(create_read_error)?;
        Ok(bytes)
    }
}

impl Buf for Stream<'_> {
    fn remaining(&self) -> usize {
        self.remaining
    }

    fn chunk(&self) -> &[u8] {
        let bytes = if self.error.is_some() { &INVALID_BYTES } else { self.reader.buffer() };
        &bytes[..bytes.len().min(self.remaining)]
    }

    fn advance(&mut self, count: usize) {
        self.remaining -= count;
        if self.error.is_none() {
            self.error = self.reader.seek_relative(count as i64).err().map(create_read_error);
            self.refill();
        }
    }

    /// Reads straight into the vector that the tensor will own.
    fn copy_to_bytes(&mut self, len: usize) -> Bytes {
        self.remaining -= len;
        if self.error.is_some() {
            return Bytes::new();
        }
        let bytes = self.read_vec(len).map_err(|error| self.error = Some(error));
        self.refill();
        bytes.unwrap_or_default().into()
    }
}

pub(super) fn create_read_error(error: io::Error) -> Error {
    Error::invalid("path", "a readable file", error)
}
