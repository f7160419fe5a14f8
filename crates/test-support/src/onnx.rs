//! Writes ONNX files, valid or not, as trees of protobuf fields. The tags are those of `onnx.proto`.

/// `TensorProto.FLOAT`.
pub const FLOAT: i64 = 1;
/// `TensorProto.INT64`.
pub const INT64: i64 = 7;
/// `TensorProto.BOOL`.
pub const BOOL: i64 = 9;

/// A field's value.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the variants are protobuf's wire types")]
pub enum Field {
    Varint(i64),
    Float(f32),
    Bytes(Vec<u8>),
    Message(Message),
}

/// A protobuf message: its fields and their tags, in order.
#[derive(Clone, Debug, Default)]
pub struct Message(pub Vec<(u32, Field)>);

macro_rules! impl_from {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Field {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
impl_from!(i64 => Varint, f32 => Float, &str => Bytes, Vec<u8> => Bytes, Message => Message);

impl Message {
    /// Appends a field.
    pub fn with(self, tag: u32, value: impl Into<Field>) -> Self {
        self.with_all(tag, [value])
    }

    /// Appends a repeated field.
    pub fn with_all(mut self, tag: u32, values: impl IntoIterator<Item: Into<Field>>) -> Self {
        self.0.extend(values.into_iter().map(|value| (tag, value.into())));
        self
    }

    /// Appends an attribute to a node. A message is a tensor.
    pub fn with_attribute(self, name: &str, value: impl Into<Field>) -> Self {
        let value = value.into();
        let (tag, attribute_type) = match value {
            Field::Float(_) => (2, 1),
            Field::Varint(_) => (3, 2),
            Field::Bytes(_) => (4, 3),
            Field::Message(_) => (5, 4),
        };
        self.with(5, create_attribute(name, attribute_type).with(tag, value))
    }

    /// Appends a list attribute to a node. `values` must not be empty.
    pub fn with_list<T: Into<Field> + Copy>(self, name: &str, values: &[T]) -> Self {
        let (tag, attribute_type) = match values[0].into() {
            Field::Float(_) => (7, 6),
            Field::Varint(_) => (8, 7),
            Field::Bytes(_) | Field::Message(_) => (9, 8),
        };
        self.with(5, create_attribute(name, attribute_type).with_all(tag, values.iter().copied()))
    }

    /// Appends a graph attribute to a node.
    pub fn with_subgraph(self, name: &str, graph: Self) -> Self {
        self.with(5, create_attribute(name, 5).with(6, graph))
    }

    /// Appends an input to a graph. An axis of `shape` is a length or a name.
    pub fn with_input(self, name: &str, element_type: i64, shape: &str) -> Self {
        let create_dimension = |text: &str| match text.parse::<i64>() {
            Ok(len) => Self::default().with(1, len),
            Err(_) => Self::default().with(2, text),
        };
        let shape = Self::default().with_all(1, shape.split_whitespace().map(create_dimension));
        let tensor_type = Self::default().with(1, element_type).with(2, shape);
        let value_type = Self::default().with(1, tensor_type);
        self.with(11, Self::default().with(1, name).with(2, value_type))
    }

    /// Appends an initializer to a graph.
    pub fn with_initializer(self, name: &str, tensor: Self) -> Self {
        self.with(5, tensor.with(8, name))
    }

    /// Encodes a model that has this graph.
    pub fn encode_model(self, opset: i64) -> Vec<u8> {
        self.into_model(opset).encode()
    }

    /// A model that has this graph.
    pub fn into_model(self, opset: i64) -> Self {
        Self::default().with(1, 10).with(7, self).with(8, Self::default().with(2, opset))
    }

    /// The wire format.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (tag, field) in &self.0 {
            let prefix_len = |data: &[u8]| [&encode_varint(data.len() as i64), data].concat();
            let (wire_type, payload) = match field {
                Field::Varint(value) => (0, encode_varint(*value)),
                Field::Float(value) => (5, value.to_le_bytes().into()),
                Field::Bytes(data) => (2, prefix_len(data)),
                Field::Message(message) => (2, prefix_len(&message.encode())),
            };
            bytes.extend(encode_varint(i64::from(*tag) << 3 | wire_type));
            bytes.extend(payload);
        }
        bytes
    }
}

/// Seven bits to a byte, from the least significant.
pub fn encode_varint(value: i64) -> Vec<u8> {
    let (mut value, mut bytes) = (value.cast_unsigned(), Vec::new());
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn create_attribute(name: &str, attribute_type: i64) -> Message {
    Message::default().with(1, name).with(20, attribute_type)
}

/// Splits a list of names at its spaces. `_` is the empty name of an omitted value.
fn split_names(names: &str) -> impl Iterator<Item = &str> {
    names.split_whitespace().map(|name| if name == "_" { "" } else { name })
}

/// A node, with its input and output names separated by spaces.
pub fn create_node(op_type: &str, inputs: &str, outputs: &str) -> Message {
    let node = Message::default().with(4, op_type);
    node.with_all(1, split_names(inputs)).with_all(2, split_names(outputs))
}

/// A graph whose `outputs` have no declared type.
pub fn create_graph(nodes: impl IntoIterator<Item = Message>, outputs: &str) -> Message {
    let outputs = split_names(outputs).map(|name| Message::default().with(1, name));
    Message::default().with_all(1, nodes).with_all(12, outputs)
}

/// A tensor without data.
pub fn create_tensor(element_type: i64, shape: &[i64]) -> Message {
    Message::default().with_all(1, shape.iter().copied()).with(2, element_type)
}

/// A tensor of f32, in `raw_data`.
pub fn create_floats(values: &[f32], shape: &[i64]) -> Message {
    create_tensor(FLOAT, shape).with(9, Vec::from_iter(values.iter().flat_map(|x| x.to_le_bytes())))
}

/// A vector of i64, in `raw_data`.
pub fn create_ints(values: &[i64]) -> Message {
    let bytes = Vec::from_iter(values.iter().flat_map(|x| x.to_le_bytes()));
    create_tensor(INT64, &[values.len() as i64]).with(9, bytes)
}
