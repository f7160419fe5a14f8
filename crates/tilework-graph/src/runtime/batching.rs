//! Proves that a graph treats the samples of a batch independently, so that it may be split.
//!
//! It compares the graph's lowerings for two batch sizes. That exposes every constant that was
//! computed from the batch size. Any operator that is not listed here counts as mixing the samples.

use super::planner::Planner;
use crate::graph::{Graph, Node, Op, Operation, Value};
use crate::layers::Layer;
use crate::lowering::{View, resolve_axis};
use std::collections::HashMap;

/// How a value differs between the two batch sizes.
#[derive(Clone, Copy, PartialEq)]
enum Variation {
    /// It is the same in both.
    None,
    /// Axis 0 has an equal part for each sample, which depends on no other sample.
    PerSample,
    /// It is a constant that depends on the batch size, and is harmless only as a shape.
    BatchSize,
}

/// `planners` have lowered the whole graph for batches of `batch_sizes`, which differ.
pub(super) fn are_samples_independent(
    graph: &Graph,
    planners: [&mut Planner<'_>; 2],
    batch_sizes: [usize; 2],
) -> bool {
    let mut comparison = Comparison { graph, planners, batch_sizes, variations: HashMap::new() };
    (0..graph.nodes.len()).all(|index| comparison.classify_node(index).is_some())
        && graph.output_values.iter().all(|value| {
            comparison.variations[value] == Variation::PerSample
                && comparison.planners[0].views[value].shape[0] == batch_sizes[0]
        })
}

struct Comparison<'a, 'b> {
    graph: &'a Graph,
    planners: [&'a mut Planner<'b>; 2],
    batch_sizes: [usize; 2],
    variations: HashMap<Value, Variation>,
}

impl Comparison<'_, '_> {
    /// Returns `None` if the node may mix samples.
    fn classify_node(&mut self, index: usize) -> Option<()> {
        let node = &self.graph.nodes[index];
        for value in (0..node.output_types.len()).map(|output| Value { node: index, output }) {
            let views =
                match self.planners.each_ref().map(|planner| planner.views.get(&value).copied()) {
                    [None, None] => continue,
                    [first, second] => [first?, second?],
                };
            let variation = match self.classify_constant(node, views) {
                Some(variation) => variation,
                None => self.classify_computed(node, views)?,
            };
            self.variations.insert(value, variation);
        }
        Some(())
    }

    fn has_sample_axis(&self, [first, second]: [View; 2]) -> bool {
        let [first_batch, second_batch] = self.batch_sizes;
        let (Some((first_len, first_rest)), Some((second_len, second_rest))) =
            (first.shape.split_first(), second.shape.split_first())
        else {
            return false;
        };
        first_rest == second_rest
            && first_len.is_multiple_of(first_batch)
            && first_len / first_batch * second_batch == *second_len
    }

    fn classify_constant(&mut self, node: &Node, views: [View; 2]) -> Option<Variation> {
        if let Operation::Constants(_) = node.operation {
            return Some(Variation::None);
        }
        let [first, second] = [0, 1].map(|side| {
            let lowering = &mut self.planners[side].lowering;
            lowering.find_constant(&views[side])?;
            lowering.read_tensor(views[side], views[side].data_type).ok()
        });
        let (first, second) = (first?, second?);
        if first == second {
            return Some(Variation::None);
        }
        let sample = &first.as_bytes()[..first.as_bytes().len() / self.batch_sizes[0]];
        let is_repeated = self.has_sample_axis(views)
            && [&first, &second].iter().all(|tensor| {
                tensor.as_bytes().chunks(sample.len().max(1)).all(|other| other == sample)
            });
        Some(if is_repeated { Variation::PerSample } else { Variation::BatchSize })
    }

    fn classify_computed(&mut self, node: &Node, views: [View; 2]) -> Option<Variation> {
        if let Operation::Input(_) = node.operation {
            return Some(Variation::PerSample);
        }
        let get_variation = |input: &Option<Value>| {
            input.and_then(|value| self.variations.get(&value).copied()).unwrap_or(Variation::None)
        };
        let variations: Vec<_> = node.inputs.iter().map(get_variation).collect();
        if variations.iter().all(|&variation| variation == Variation::None) {
            // Random values would differ from one sub-batch to the next.
            return (!matches!(node.op(), Some(Op::RandomNormalLike { .. })))
                .then_some(Variation::None);
        }
        let shape_index = match node.real_op() {
            Some(Op::Reshape { .. } | Op::Expand) => Some(1),
            Some(Op::Resize(_)) => Some(3),
            _ => None,
        };
        let mut batched_inputs = Vec::new();
        for (index, variation) in
            variations.into_iter().enumerate().filter(|&(index, _)| Some(index) != shape_index)
        {
            match variation {
                Variation::None => {}
                Variation::PerSample => {
                    batched_inputs.push((index, self.planners[0].views[&node.input(index)?]))
                }
                Variation::BatchSize => return None,
            }
        }
        (self.has_sample_axis(views) && self.keeps_axis_zero(node, &batched_inputs, &views[0])?)
            .then_some(Variation::PerSample)
    }

    /// Whether each part of the output's axis 0 depends only on that part of the `batched_inputs`.
    fn keeps_axis_zero(
        &mut self,
        node: &Node,
        batched_inputs: &[(usize, View)],
        output: &View,
    ) -> Option<bool> {
        let are_aligned = batched_inputs.iter().all(|(_, input)| input.rank() == output.rank());
        let only_input = |index: usize| matches!(batched_inputs, [(only, _)] if *only == index);
        let x = *self.planners[0].views.get(&node.input(0)?)?;
        let is_inner = |axis: &i64| resolve_axis(*axis, x.rank()).is_ok_and(|axis| axis > 0);
        let mut read_list = |index: usize| {
            let planner = &mut self.planners[0];
            node.input(index)
                .and_then(|value| planner.lowering.read::<i64>(planner.views[&value]).ok())
        };
        let op = match &node.operation {
            Operation::Op(op) => op,
            Operation::Requantized(settings) => &settings.op,
            Operation::Layer(Layer::Recurrent(_)) | Operation::QuantizedProduct(_) => return None,
            Operation::Standardize { axis, .. } => return Some(is_inner(axis)),
            Operation::Attention { axis, .. } => {
                return Some(are_aligned && output.rank() > 2 && is_inner(axis));
            }
            _ => return Some(x.rank() > 1),
        };
        Some(match op {
            Op::Unary(_)
            | Op::Activation(_)
            | Op::Binary(_)
            | Op::Clip
            | Op::Where
            | Op::Cast(_)
            | Op::Expand => are_aligned,
            Op::Reshape { .. } | Op::Flatten { .. } | Op::Squeeze | Op::Unsqueeze => only_input(0),
            Op::MatMul | Op::Attention { .. } => are_aligned && output.rank() > 2,
            Op::Concat { axis } => is_inner(axis),
            Op::Gather { axis } if only_input(1) => !is_inner(axis),
            _ if !only_input(0) => false,
            Op::MaxPool { .. } => node.output_types.len() == 1,
            Op::ConvTranspose(..)
            | Op::QuantizeLinear { .. }
            | Op::DequantizeLinear { .. }
            | Op::AveragePool { .. }
            | Op::GlobalAveragePool
            | Op::GlobalMaxPool
            | Op::BatchNormalization { .. }
            | Op::InstanceNormalization { .. }
            | Op::GroupNormalization { .. }
            | Op::Lrn { .. }
            | Op::DepthToSpace { .. }
            | Op::SpaceToDepth { .. } => true,
            Op::LayerNormalization { axis, .. }
            | Op::RmsNormalization { axis, .. }
            | Op::Softmax { axis, .. }
            | Op::ArgReduce { axis, .. }
            | Op::TopK { axis, .. }
            | Op::Split { axis }
            | Op::Gather { axis } => is_inner(axis),
            Op::Transpose(permutation) => permutation.first() == Some(&0),
            Op::Resize(settings) => {
                let keeps_scale = node
                    .input(2)
                    .is_none_or(|scales| self.has_unit_first_scale(scales, &settings.axes));
                keeps_scale
                    && settings.coordinates.is_some()
                    && settings.aspect_ratio == crate::AspectRatio::Stretch
                    && output.shape[0] == x.shape[0]
            }
            Op::Reduce { .. } | Op::CumSum { .. } => {
                read_list(1).is_some_and(|axes| !axes.is_empty() && axes.iter().all(is_inner))
            }
            Op::Slice => read_list(3)?.iter().all(is_inner),
            Op::Pad(_) => match read_list(3) {
                Some(axes) if !axes.is_empty() => axes.iter().all(is_inner),
                _ => read_list(1)?.iter().step_by(x.rank()).all(|&amount| amount == 0),
            },
            _ => false,
        })
    }

    /// Whether a resize does not scale axis 0.
    fn has_unit_first_scale(&mut self, scales: Value, axes: &[i64]) -> bool {
        let planner = &mut self.planners[0];
        let scales = planner.lowering.read::<f32>(planner.views[&scales]).unwrap_or_default();
        if axes.is_empty() {
            scales.first().is_none_or(|&scale| scale == 1.0)
        } else {
            axes.iter().all(|&axis| axis > 0)
        }
    }
}
