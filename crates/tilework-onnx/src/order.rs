//! Sorts a graph's nodes topologically, in linear time and without recursion.

use crate::file::{GraphProto, NodeProto};
use std::collections::{HashMap, HashSet};
use tilework_core::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
enum State {
    Unvisited,
    OnStack,
    Sorted,
}

/// Returns the indices of `nodes`, each after those of its producers. Sorted nodes keep their order.
pub(crate) fn sort_nodes(nodes: &[NodeProto]) -> Result<Vec<usize>> {
    let mut producers = HashMap::with_capacity(nodes.len());
    for (index, node) in nodes.iter().enumerate() {
        let names = node.output.iter().filter(|name| !name.is_empty());
        producers.extend(names.map(|name| (name.as_str(), index)));
    }
    let mut states = vec![State::Unvisited; nodes.len()];
    let (mut order, mut stack) = (Vec::with_capacity(nodes.len()), Vec::new());
    for root in 0..nodes.len() {
        let mut next = (states[root] == State::Unvisited).then_some(root);
        loop {
            if let Some(index) = next.take() {
                states[index] = State::OnStack;
                stack.push((index, list_dependencies(&nodes[index]).into_iter()));
            }
            let Some((index, dependencies)) = stack.last_mut() else { break };
            let Some(name) = dependencies.next() else {
                states[*index] = State::Sorted;
                order.push(*index);
                stack.pop();
                continue;
            };
            match producers.get(name).map(|&producer| (producer, states[producer])) {
                Some((producer, State::Unvisited)) => next = Some(producer),
                Some((_, State::OnStack)) => {
                    let actual = format_args!("one through `{name}`");
                    return Err(Error::invalid("graph", "no cycle", actual));
                }
                _ => {}
            }
        }
    }
    Ok(order)
}

/// The node's inputs, and the names that its subgraphs read from enclosing graphs.
fn list_dependencies(node: &NodeProto) -> Vec<&str> {
    let subgraphs = node.attribute.iter().filter_map(|attribute| attribute.graph.as_deref());
    node.input.iter().map(String::as_str).chain(subgraphs.flat_map(list_free_names)).collect()
}

fn list_free_names(graph: &GraphProto) -> Vec<&str> {
    let mut seen: HashSet<&str> = (graph.node.iter().flat_map(|node| &node.output))
        .chain(graph.initializer.iter().map(|tensor| &tensor.name))
        .chain(graph.input.iter().map(|input| &input.name))
        .map(String::as_str)
        .collect();
    let outputs = graph.output.iter().map(|output| output.name.as_str());
    let names = graph.node.iter().flat_map(list_dependencies).chain(outputs);
    names.filter(|name| seen.insert(name)).collect()
}
