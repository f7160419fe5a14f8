//! One ONNX node, while it is translated.

use super::attributes::Attribute;
use super::emitter::Emitter;
use crate::file::{AttributeProto, ElementType};
use std::fmt::Display;
use tilework_graph::{DataType, Element, Error, Op, Tensor, Value};

/// No method returns an error: each reports it to the emitter, and returns a placeholder.
pub(crate) struct Node<'a> {
    pub emitter: &'a mut Emitter,
    pub name: &'a str,
    pub op_type: &'a str,
    /// The version of the default operator set.
    pub opset: i64,
    /// Whether one of PyTorch's exporters wrote the file.
    pub is_from_pytorch: bool,
    /// `None` is an omitted optional input.
    pub inputs: Vec<Option<Value>>,
    /// At least 1.
    pub output_count: usize,
    /// The attributes that have not been taken. Any that remain at the end are unsupported.
    pub attributes: Vec<AttributeProto>,
}

/// Errors.
impl Node<'_> {
    pub fn report_error(&mut self, error: Error) {
        let context = format_args!("{}: node `{}`", self.op_type, self.name);
        self.emitter.report_error(error.context(context));
    }

    /// Reports a `feature` of this operator, such as an attribute's value.
    pub fn report_unsupported(&mut self, feature: impl Display) {
        self.emitter.report_unsupported(format_args!("{} with {feature}", self.op_type));
    }
}

/// Attributes.
impl Node<'_> {
    pub fn take_optional<T: Attribute>(&mut self, name: &'static str) -> Option<T> {
        let index = self.attributes.iter().position(|attribute| attribute.name == name)?;
        let proto = self.attributes.swap_remove(index);
        let (has_type, int) = (proto.attribute_type == T::TYPE_CODE, proto.int);
        let value = has_type.then(|| T::convert(proto)).flatten();
        if value.is_none() {
            let actual = match (has_type, T::TYPE_CODE == i64::TYPE_CODE) {
                (false, _) => "an attribute of another type".into(),
                (true, true) => int.to_string(),
                (true, false) => "another value".into(),
            };
            self.report_error(Error::invalid(name, T::DESCRIPTION, actual));
        }
        value
    }

    pub fn take_or<T: Attribute>(&mut self, name: &'static str, default: T) -> T {
        self.take_optional(name).unwrap_or(default)
    }

    /// Takes an attribute whose default is 0, false or an empty list.
    pub fn take<T: Attribute + Default>(&mut self, name: &'static str) -> T {
        self.take_optional(name).unwrap_or_default()
    }

    pub fn take_required<T: Attribute + Default>(&mut self, name: &'static str) -> T {
        self.take_optional(name).unwrap_or_else(|| {
            self.report_error(Error::invalid(name, T::DESCRIPTION, "no such attribute"));
            T::default()
        })
    }

    /// Takes a string attribute that names one of `choices`. The first is the default.
    pub fn take_choice<T: Clone>(&mut self, name: &'static str, choices: &[(&str, T)]) -> T {
        let key = self.take_optional::<String>(name);
        let index = key.map_or(0, |key| {
            choices.iter().position(|choice| choice.0 == key).unwrap_or_else(|| {
                self.report_unsupported(format_args!("{name} = {key:?}"));
                0
            })
        });
        choices[index].1.clone()
    }

    /// Converts the type `code` that the attribute `name` holds.
    pub fn convert_type(&mut self, name: &'static str, code: i64) -> DataType {
        ElementType(code).to_data_type().unwrap_or_else(|| {
            match ElementType(code) {
                ElementType::UNDEFINED => self.report_error(Error::invalid(name, "a type", code)),
                other => self.report_unsupported(format_args!("{name} = {other}")),
            }
            DataType::F32
        })
    }

    /// Makes a list attribute input 1, if the opset is older than `input_opset`, which did the same.
    pub fn move_attribute_to_input(&mut self, name: &'static str, input_opset: i64) {
        if self.opset < input_opset
            && let Some(values) = self.take_optional::<Vec<i64>>(name)
        {
            let inputs = [self.get_inputs::<1>()[0], self.add_vector(values)];
            self.inputs = inputs.map(Some).into();
        }
    }
}

/// Inputs and new nodes.
impl Node<'_> {
    pub fn get_optional_input(&self, index: usize) -> Option<Value> {
        self.inputs.get(index).copied().flatten()
    }

    pub fn get_input(&mut self, index: usize) -> Value {
        self.get_optional_input(index).unwrap_or_else(|| {
            let expected = format_args!("a value for input {index}");
            self.report_error(Error::invalid("inputs", expected, "none"));
            self.emitter.placeholder()
        })
    }

    /// The inputs of an operator that has exactly `COUNT`.
    pub fn get_inputs<const COUNT: usize>(&mut self) -> [Value; COUNT] {
        if self.inputs.len() > COUNT {
            self.report_error(Error::invalid("inputs", COUNT, self.inputs.len()));
        }
        std::array::from_fn(|index| self.get_input(index))
    }

    /// The shape of input `index`, if it is a constant.
    pub fn get_constant_shape(&self, index: usize) -> Option<&[usize]> {
        self.emitter.constant_shape(self.get_optional_input(index)?)
    }

    pub fn add_scalar<T: Element>(&mut self, value: T) -> Value {
        self.emitter.add_constant(Tensor::scalar(value))
    }

    pub fn add_vector(&mut self, values: impl Into<Vec<i64>>) -> Value {
        self.emitter.add_constant(Tensor::vector(values))
    }

    /// Adds `op` with this node's inputs and outputs.
    pub fn emit(&mut self, op: Op) -> Vec<Value> {
        self.add_node(op, &self.inputs.clone(), self.output_count)
    }

    /// Adds one step of an expansion.
    pub fn apply(&mut self, op: Op, inputs: &[Value]) -> Value {
        let inputs: Vec<_> = inputs.iter().copied().map(Some).collect();
        self.add_node(op, &inputs, 1)[0]
    }

    /// Adds the shape of `x`.
    pub fn add_shape(&mut self, x: Value) -> Value {
        self.apply(Op::Shape { start: 0, end: i64::MAX }, &[x])
    }

    /// Adds `x` in the shape of `like`.
    pub fn reshape_like(&mut self, x: Value, like: Value) -> Value {
        let shape = self.add_shape(like);
        self.apply(Op::Reshape { allow_zero: true }, &[x, shape])
    }

    pub fn add_node(
        &mut self,
        op: Op,
        inputs: &[Option<Value>],
        output_count: usize,
    ) -> Vec<Value> {
        self.emitter.add_node(self.name, op, inputs, output_count).unwrap_or_else(|error| {
            self.emitter.report_error(error.context(self.op_type));
            vec![self.emitter.placeholder(); output_count]
        })
    }
}
