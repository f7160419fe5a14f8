//! The file format: protobuf messages, and the tensors in them or beside them.

mod element_type;
mod external_data;
mod messages;
mod scan;
mod stream;
mod tensors;

pub(crate) use element_type::ElementType;
pub(crate) use external_data::{ExternalData, open_regular_file};
pub(crate) use messages::{
    AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto,
};
pub(crate) use scan::MessageKind;
pub(crate) use stream::{Source, decode_message};
pub(crate) use tensors::TensorReader;
