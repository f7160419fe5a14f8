//! Bounds the decoder's memory and recursion, in a pass that allocates nothing.
//!
//! An empty message is 2 bytes in a file and hundreds in memory, so the file's size is no such bound.

use crate::limits::{MAX_STRUCTURE_BYTES, MAX_SUBGRAPH_DEPTH};
use prost::bytes::Buf;
use prost::encoding::{WireType, decode_key, decode_varint};
use tilework_core::{Error, Result};

/// An upper bound on the size of a decoded message, without its fields' heap memory.
const MESSAGE_BYTES: usize = 256;

/// The size of any other element of a repeated field, such as a `String`.
const FIELD_BYTES: usize = 32;

/// The kinds of message in `messages.rs`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MessageKind {
    Model,
    Graph,
    Node,
    Attribute,
    Tensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
    /// Any kind without messages or lists in it.
    Flat,
}

impl MessageKind {
    /// The kind of the field `tag`, if it is a message that is decoded.
    fn find_field_kind(self, tag: u32) -> Option<Self> {
        Some(match (self, tag) {
            (Self::Model, 7) | (Self::Attribute, 6) => Self::Graph,
            (Self::Graph, 1) => Self::Node,
            (Self::Node, 5) => Self::Attribute,
            (Self::Graph | Self::Attribute, 5) => Self::Tensor,
            (Self::Graph, 11 | 12) => Self::ValueInfo,
            (Self::ValueInfo, 2) => Self::Type,
            (Self::Type, 1) => Self::TensorType,
            (Self::TensorType, 2) => Self::Shape,
            (Self::Model, 8) | (Self::Tensor, 13) | (Self::Shape, 1) => Self::Flat,
            _ => return None,
        })
    }

    /// Whether the field `tag` is a list of i64, each of which may be packed into one byte.
    fn is_integer_list(self, tag: u32) -> bool {
        matches!((self, tag), (Self::Attribute, 8) | (Self::Tensor, 1))
    }
}

/// Checks the message that fills `buffer`.
pub(super) fn scan_message(buffer: &mut impl Buf, kind: MessageKind) -> Result<()> {
    Scanner { total_len: buffer.remaining(), buffer, structure_bytes: 0 }.scan_fields(kind, 0, 0)
}

struct Scanner<'a, B> {
    buffer: &'a mut B,
    total_len: usize,
    structure_bytes: usize,
}

impl<B: Buf> Scanner<'_, B> {
    /// Reads until `end` bytes remain. `graph_count` is the number of enclosing graphs.
    fn scan_fields(&mut self, kind: MessageKind, end: usize, graph_count: usize) -> Result<()> {
        if kind == MessageKind::Graph && graph_count > MAX_SUBGRAPH_DEPTH {
            let expected = format_args!("at most {MAX_SUBGRAPH_DEPTH} levels of subgraphs");
            return Err(Error::invalid("nesting", expected, "more"));
        }
        let graph_count = graph_count + usize::from(kind == MessageKind::Graph);
        while self.buffer.remaining() > end {
            let offset = self.total_len - self.buffer.remaining();
            let (tag, len) = self.read_header(end).ok_or_else(|| {
                let actual = format_args!("a truncated or invalid one at byte {offset}");
                Error::invalid("file", "an ONNX file", actual)
            })?;
            if let Some(field_kind) = kind.find_field_kind(tag) {
                self.add_bytes(MESSAGE_BYTES)?;
                self.scan_fields(field_kind, self.buffer.remaining() - len, graph_count)?;
            } else {
                let integer_count = if kind.is_integer_list(tag) { len } else { 0 };
                self.add_bytes(integer_count.saturating_mul(size_of::<i64>()).max(FIELD_BYTES))?;
                self.buffer.advance(len);
            }
        }
        Ok(())
    }

    /// Returns a field's tag, and the length of its unread part, which ends before `end`.
    fn read_header(&mut self, end: usize) -> Option<(u32, usize)> {
        let (tag, wire_type) = decode_key(self.buffer).ok()?;
        let len = match wire_type {
            WireType::Varint => decode_varint(self.buffer).map(|_| 0).ok()?,
            WireType::ThirtyTwoBit => 4,
            WireType::SixtyFourBit => 8,
            WireType::LengthDelimited => decode_varint(self.buffer).ok()?.try_into().ok()?,
            WireType::StartGroup | WireType::EndGroup => return None,
        };
        (len <= self.buffer.remaining().checked_sub(end)?).then_some((tag, len))
    }

    fn add_bytes(&mut self, byte_count: usize) -> Result<()> {
        self.structure_bytes = self.structure_bytes.saturating_add(byte_count);
        if self.structure_bytes > MAX_STRUCTURE_BYTES {
            let expected =
                format_args!("fields that decode to at most {MAX_STRUCTURE_BYTES} bytes");
            return Err(Error::invalid("file", expected, "more"));
        }
        Ok(())
    }
}
