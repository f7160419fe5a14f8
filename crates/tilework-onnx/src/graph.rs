//! Walks a model's graphs: their interfaces, their scopes of names, and `If`.

use crate::file::{ElementType, GraphProto, ModelProto, NodeProto, TensorReader, ValueInfoProto};
use crate::limits::{MAX_NODE_NAME_BYTES, MAX_OPSET};
use crate::operators::translate_operator;
use crate::order::sort_nodes;
use crate::translation::{Emitter, Node};
use std::collections::HashMap;
use std::mem;
use tilework_graph::{DataType, Dimension, Error, Model, Op, Result, Value};

pub(crate) fn translate_model(
    model: ModelProto,
    tensor_reader: TensorReader,
    memory_limit: usize,
) -> Result<Model> {
    let graph = model.graph.ok_or_else(|| Error::invalid("model", "a graph", "none"))?;
    // A file that is truncated after its graph has no operator sets.
    if model.opset_import.is_empty() {
        return Err(Error::invalid("opset_import", "at least one operator set", "none"));
    }
    let default_set = model.opset_import.iter().find(|set| is_default_domain(&set.domain));
    let opset = default_set.map_or(0, |set| set.version);
    let mut emitter = Emitter::new(tensor_reader, memory_limit);
    if opset > MAX_OPSET {
        emitter.report_unsupported(format_args!("opset {opset} (the newest is {MAX_OPSET})"));
    }
    let is_from_pytorch = model.producer_name == "pytorch";
    let mut translator = Translator { emitter, opset, is_from_pytorch, scopes: Vec::new() };
    match translator.translate_graph(graph) {
        Ok(outputs) => translator.declare_outputs(outputs),
        Err(error) => translator.emitter.report_error(error),
    }
    translator.emitter.build()
}

fn is_default_domain(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

struct Translator {
    emitter: Emitter,
    opset: i64,
    is_from_pytorch: bool,
    /// The names of the main graph, and then of each enclosing subgraph.
    scopes: Vec<HashMap<String, Value>>,
}

impl Translator {
    /// Returns the graph's outputs, or an error if its structure is invalid.
    fn translate_graph(&mut self, mut graph: GraphProto) -> Result<Vec<(ValueInfoProto, Value)>> {
        if graph.sparse_initializer.is_some() {
            self.emitter.report_unsupported("sparse initializers");
        }
        self.scopes.push(HashMap::new());
        for mut proto in graph.initializer {
            let name = mem::take(&mut proto.name);
            let tensor = self.emitter.read_tensor(&name, proto);
            let value = self.emitter.add_constant(tensor);
            self.define_name(name, value)?;
        }
        // Older files also list their initializers as inputs.
        graph.input.retain(|input| !self.scopes[self.scopes.len() - 1].contains_key(&input.name));
        for input in graph.input {
            let value = self.declare_input(&input);
            self.define_name(input.name, value)?;
        }
        for index in sort_nodes(&graph.node)? {
            self.translate_node(mem::take(&mut graph.node[index]))?;
        }
        let find_output = |output: ValueInfoProto| {
            let value = self.find_value(&output.name).map_err(|error| error.context("outputs"))?;
            Ok((output, value))
        };
        let outputs = graph.output.into_iter().map(find_output).collect();
        self.scopes.pop();
        outputs
    }

    fn define_name(&mut self, name: String, value: Value) -> Result<()> {
        let scope = self.scopes.last_mut().expect("a graph is being translated");
        if scope.contains_key(&name) {
            return Err(Error::conflict("name", format_args!("`{name}` is defined twice")));
        }
        scope.insert(name, value);
        Ok(())
    }

    fn find_value(&self, name: &str) -> Result<Value> {
        self.scopes.iter().rev().find_map(|scope| scope.get(name).copied()).ok_or_else(|| {
            let expected = "that of an input, an initializer or a node's output";
            Error::invalid("name", expected, format_args!("`{name}`"))
        })
    }

    fn declare_input(&mut self, input: &ValueInfoProto) -> Value {
        if self.scopes.len() > 1 {
            let actual = format_args!("`{}`", input.name);
            self.emitter.report_error(Error::invalid("inputs of a branch", "none", actual));
            return self.emitter.placeholder();
        }
        let Some(data_type) = self.convert_declared_type("input", input) else {
            let error = Error::invalid("type", "a tensor type", "none");
            self.emitter.report_error(error.context(format_args!("input `{}`", input.name)));
            return self.emitter.placeholder();
        };
        let shape = input.value_type.as_ref().and_then(|t| t.tensor_type.as_ref()?.shape.as_ref());
        // Some converters write -1 for a dynamic axis.
        let shape: Option<Vec<_>> = shape.map(|shape| {
            (shape.dim.iter())
                .map(|dimension| match dimension.dim_value.map(usize::try_from) {
                    Some(Ok(len)) => Dimension::Fixed(len),
                    _ => Dimension::Dynamic(dimension.dim_param.clone()),
                })
                .collect()
        });
        self.emitter.add_input(&input.name, data_type, shape.as_deref())
    }

    fn declare_outputs(&mut self, outputs: Vec<(ValueInfoProto, Value)>) {
        if outputs.is_empty() {
            self.emitter.report_error(Error::invalid("outputs", "at least one", "none"));
        }
        for (output, value) in outputs {
            let actual = self.emitter.data_type(value);
            if let Some(expected) = self.convert_declared_type("output", &output)
                && expected != actual
            {
                let context = format_args!("output `{}`", output.name);
                self.emitter
                    .report_error(Error::invalid("type", expected, actual).context(context));
            }
            self.emitter.add_output(&output.name, value);
        }
    }

    /// Returns `None` if the type is undeclared, or has been reported as unsupported.
    fn convert_declared_type(&mut self, role: &str, info: &ValueInfoProto) -> Option<DataType> {
        let description = match &info.value_type.as_ref()?.tensor_type {
            Some(tensor_type) => match ElementType::from(tensor_type.elem_type) {
                ElementType::UNDEFINED => return None,
                element_type if element_type.to_data_type().is_none() => element_type.to_string(),
                element_type => return element_type.to_data_type(),
            },
            None => "a type other than a dense tensor".into(),
        };
        self.emitter.report_unsupported(format_args!("{role} `{}` of {description}", info.name));
        None
    }

    fn translate_node(&mut self, proto: NodeProto) -> Result<()> {
        let NodeProto { input, output: mut output_names, name, mut op_type, attribute, domain } =
            proto;
        let name = output_names.first().filter(|_| name.is_empty()).unwrap_or(&name);
        let name = name[..name.floor_char_boundary(MAX_NODE_NAME_BYTES)].to_owned();
        if !is_default_domain(&domain) {
            op_type = format!("{domain}.{op_type}");
        }
        let name_node = |error: Error| error.context(format_args!("{op_type}: node `{name}`"));

        let find_input = |name: &String| (!name.is_empty()).then(|| self.find_value(name));
        let inputs = input.iter().map(|name| find_input(name).transpose());
        let inputs = inputs.collect::<Result<Vec<_>>>().map_err(name_node)?;
        // A trailing empty name omits an output, except where the count is the number of parts.
        while op_type != "Split" && output_names.pop_if(|name| name.is_empty()).is_some() {}

        let output_count = output_names.len().max(1);
        let mut node = Node {
            emitter: &mut self.emitter,
            name: &name,
            op_type: &op_type,
            opset: self.opset,
            is_from_pytorch: self.is_from_pytorch,
            inputs,
            output_count,
            attributes: attribute,
        };
        let outputs = if op_type == "If" {
            let [condition] = node.get_inputs();
            let branches = ["then_branch", "else_branch"].map(|name| node.take_required(name));
            report_remaining_attributes(&mut node);
            self.translate_branches(&name, condition, branches).map_err(name_node)?
        } else if let Some(outputs) = translate_operator(&mut node) {
            report_remaining_attributes(&mut node);
            outputs
        } else {
            // The subgraphs of `Loop` or `Scan` may need further operators.
            for graph in node.attributes.into_iter().filter_map(|attribute| attribute.graph) {
                self.translate_graph(*graph).map_err(name_node)?;
            }
            Vec::new()
        };

        if outputs.len() < output_names.len() {
            let expected = format_args!("at most {}", outputs.len());
            self.emitter.report_error(name_node(Error::invalid("outputs", expected, output_count)));
        }
        for (index, name) in output_names.into_iter().enumerate() {
            if !name.is_empty() {
                let value = outputs.get(index).copied().unwrap_or(self.emitter.placeholder());
                self.define_name(name, value).map_err(name_node)?;
            }
        }
        Ok(())
    }

    /// Adds both branches to the graph, and selects between each pair of their outputs.
    fn translate_branches(
        &mut self,
        name: &str,
        condition: Value,
        [then_branch, else_branch]: [GraphProto; 2],
    ) -> Result<Vec<Value>> {
        let then_outputs = self.translate_graph(then_branch)?;
        let else_outputs = self.translate_graph(else_branch)?;
        if then_outputs.len() != else_outputs.len() {
            let expected = format_args!("{} outputs, as then_branch", then_outputs.len());
            return Err(Error::invalid("else_branch", expected, else_outputs.len()));
        }
        let mut outputs = Vec::new();
        for ((_, if_true), (_, if_false)) in then_outputs.into_iter().zip(else_outputs) {
            let inputs = [condition, if_true, if_false].map(Some);
            outputs.extend(self.emitter.add_node(name, Op::If, &inputs, 1)?);
        }
        Ok(outputs)
    }
}

fn report_remaining_attributes(node: &mut Node<'_>) {
    for attribute in mem::take(&mut node.attributes) {
        node.report_unsupported(format_args!("the attribute `{}`", attribute.name));
    }
}
