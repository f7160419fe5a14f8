//! Selects the lowering of each operator.

use super::emit::Lowering;
use super::normalization::Centering;
use super::pooling::Statistic;
use super::quantization::Granularity;
use super::resampling::BlockMove;
use super::view::{View, list_axes, resolve_axis};
use crate::graph::{Node, Op, Operation};
use crate::layers::{Layer, list_weight_inputs};
use gemm_pack::Isa;
use std::sync::Arc;
use tilework_core::Result;
use tilework_ops::{MAX_RANK, Reduction};

/// A node's inputs. The builder has checked that the required ones are present.
#[derive(Clone, Copy)]
struct Inputs<'a>(&'a [Option<View>]);

impl Inputs<'_> {
    fn get(self, index: usize) -> Option<View> {
        self.0.get(index).copied().flatten()
    }

    fn required(self, index: usize) -> View {
        self.get(index).expect("a required input is present")
    }

    /// The first `N` inputs.
    fn first<const N: usize>(self) -> [View; N] {
        std::array::from_fn(|index| self.required(index))
    }

    /// `N` inputs from `start` on.
    fn range<const N: usize>(self, start: usize) -> [Option<View>; N] {
        std::array::from_fn(|index| self.get(start + index))
    }
}

impl Lowering {
    /// Returns a view for each output of `node`, which is not an input or an [`Op::If`]. Each of its
    /// [parameters](crate::graph::is_parameter) is a constant.
    pub fn lower_node(&mut self, node: &Node, inputs: &[Option<View>]) -> Result<Vec<View>> {
        self.name = Arc::clone(&node.name);
        let inputs = Inputs(inputs);
        let outputs = match &node.operation {
            Operation::Constants(tensors) => {
                tensors.iter().map(|tensor| self.declare_constant(Arc::clone(tensor))).collect()
            }
            Operation::Op(op) => self.lower_op(node, op, inputs),
            Operation::Layer(layer) => self.lower_layer(node, layer.clone(), inputs),
            &Operation::Standardize { axis, epsilon } => {
                let x = inputs.required(0);
                let axis = resolve_axis(axis, x.rank());
                axis.and_then(|axis| {
                    self.normalize_axes(x, &[axis], [None; 2], Centering::Mean, epsilon)
                })
                .map(|y| vec![y])
            }
            &Operation::StandardizeGroups { groups, epsilon } => self
                .standardize_groups(inputs.required(0), inputs.get(1), groups, epsilon)
                .map(|y| vec![y]),
            &Operation::Attention { scale, axis } => {
                self.attend(inputs.first(), inputs.get(3), scale, axis).map(|y| vec![y])
            }
            Operation::QuantizedProduct(product) if product.op != Op::MatMul => self
                .pack_layer(node, inputs)
                .and_then(|layer| self.lower_layer(node, layer, inputs)),
            Operation::QuantizedProduct(_) => self
                .multiply_quantized_matrices(inputs.range(0), node.output_types[0])
                .map(|y| vec![y]),
            Operation::Requantized(settings) => self
                .lower_requantized(settings, inputs.0, |lowering, inputs| {
                    let inputs = Inputs(inputs);
                    lowering.lower_single_output_op(&settings.op, inputs.required(0), inputs)
                })
                .map(|y| vec![y]),
            Operation::Lookup(entries) => {
                self.look_up(inputs.required(0), **entries, node.output_types[0]).map(|y| vec![y])
            }
            Operation::Input(_) | Operation::Removed => unreachable!("the node computes nothing"),
        };
        let mut outputs = outputs.map_err(|error| node.describe_error(error))?;
        outputs.truncate(node.output_types.len());
        Ok(outputs)
    }

    fn lower_layer(&mut self, node: &Node, layer: Layer, inputs: Inputs<'_>) -> Result<Vec<View>> {
        let x = inputs.required(0);
        Ok(vec![match layer {
            Layer::Conv(layer) => self.convolve(x, layer)?,
            Layer::BinaryConv(layer) => self.convolve_signs(x, layer)?,
            Layer::Linear(weights) => self.apply_linear(x, weights)?,
            Layer::Quantized(layer) => {
                self.apply_quantized_layer(x, inputs.range(1), &layer, node.output_types[0])?
            }
            Layer::Recurrent(layer) => {
                return self.run_recurrent(x, inputs.range(4), layer, node.output_types.len());
            }
        }])
    }

    /// Packs a layer whose weights or padding were not known when the model was built.
    fn pack_layer(&mut self, node: &Node, inputs: Inputs<'_>) -> Result<Layer> {
        let mut parameters = vec![None; inputs.0.len()];
        for &index in list_weight_inputs(node) {
            if let Some(view) = inputs.get(index) {
                parameters[index] = Some(self.read_tensor(view, view.data_type)?);
            }
        }
        let layer = Layer::pack(node, &parameters, &inputs.required(0).shape, Isa::best())?;
        self.packed_bytes += layer.packed_bytes();
        Ok(layer)
    }

    fn lower_op(&mut self, node: &Node, op: &Op, inputs: Inputs<'_>) -> Result<Vec<View>> {
        let (x, output_count) = (inputs.required(0), node.output_types.len());
        match *op {
            Op::Conv(_) | Op::ConvTranspose(..) | Op::Recurrent(_) => {
                let layer = self.pack_layer(node, inputs)?;
                self.lower_layer(node, layer, inputs)
            }
            Op::MaxPool { ref pooling, column_major_indices } if output_count == 2 => {
                self.pool_maximum_with_indices(x, pooling, column_major_indices)
            }
            Op::DynamicQuantizeLinear => self.quantize_dynamic(x),
            Op::TopK { axis, largest } => self.select_top(x, inputs.required(1), axis, largest),
            Op::NonMaxSuppression { center_point_box } => {
                self.suppress_boxes(inputs.first(), inputs.range(2), center_point_box)
            }
            Op::Split { axis } => self.split(x, axis, inputs.get(1), output_count),
            _ => Ok(vec![self.lower_single_output_op(op, x, inputs)?]),
        }
    }

    fn lower_single_output_op(&mut self, op: &Op, x: View, inputs: Inputs<'_>) -> Result<View> {
        match *op {
            Op::MaxPool { ref pooling, .. } => {
                self.lower_pooling(x, pooling, Statistic::Maximum, None)
            }
            Op::AveragePool { ref pooling, count_include_pad } => {
                self.lower_pooling(x, pooling, Statistic::Average { count_include_pad }, None)
            }
            Op::GlobalAveragePool | Op::GlobalMaxPool => {
                x.check_rank("input", 2..=MAX_RANK)?;
                let reduction =
                    if *op == Op::GlobalMaxPool { Reduction::Max } else { Reduction::Mean };
                self.reduce(x, &list_axes(x.rank())[2..], reduction)
            }
            Op::Gemm { alpha, beta, transpose_a, transpose_b } => self.gemm(
                [(x, transpose_a), (inputs.required(1), transpose_b)],
                inputs.get(2),
                [alpha, beta],
            ),
            Op::MatMul => self.multiply_matrices(x, inputs.required(1)),
            Op::Attention { scale } => self.attend(inputs.first(), inputs.get(3), scale, -1),

            Op::QuantizeLinear { axis, block_size, data_type } => {
                self.quantize(x, inputs.range(1), Granularity { axis, block_size }, data_type)
            }
            Op::DequantizeLinear { axis, block_size } => {
                self.dequantize(x, inputs.range(1), Granularity { axis, block_size })
            }

            Op::BatchNormalization { epsilon } => {
                let [_, parameters @ ..] = inputs.first::<5>();
                self.normalize_batch(x, parameters, epsilon)
            }
            Op::InstanceNormalization { epsilon } => {
                self.normalize_groups(x, inputs.range(1), None, epsilon)
            }
            Op::GroupNormalization { epsilon, groups } => {
                self.normalize_groups(x, inputs.range(1), Some(groups), epsilon)
            }
            Op::LayerNormalization { epsilon, axis } => {
                self.normalize_last_axes(x, axis, inputs.range(1), Centering::Mean, epsilon)
            }
            Op::RmsNormalization { epsilon, axis } => {
                self.normalize_last_axes(x, axis, inputs.range(1), Centering::None, epsilon)
            }
            Op::Lrn { size, alpha, beta, bias } => {
                self.normalize_local_response(x, size, [alpha, beta, bias])
            }
            Op::Softmax { axis, log } => self.softmax(x, axis, log),
            Op::Resize(ref settings) => self.resize(x, inputs.range(1), settings, None),
            Op::DepthToSpace { block_size, order } => {
                self.move_blocks(x, BlockMove::DepthToSpace, block_size, order)
            }
            Op::SpaceToDepth { block_size, order } => {
                self.move_blocks(x, BlockMove::SpaceToDepth, block_size, order)
            }
            Op::Pad(mode) => self.pad(x, inputs.range(1), mode),

            Op::Unary(function) => self.unary(function, x),
            Op::Activation(ref activation) => self.activation(activation, x),
            Op::Binary(function) => self.binary(function, x, inputs.required(1)),
            Op::Clip => self.clip(x, inputs.get(1), inputs.get(2)),
            Op::Where => self.select(x, inputs.required(1), inputs.required(2)),
            Op::Cast(data_type) => self.cast(x, data_type),

            Op::Reduce { reduction, keep_dims, noop_with_empty_axes } => self.reduce_listed_axes(
                x,
                inputs.get(1),
                reduction,
                [keep_dims, noop_with_empty_axes],
            ),
            Op::ArgReduce { extremum, axis, keep_dims, select_last_index } => {
                let axis = resolve_axis(axis, x.rank())?;
                let indices = self.find_extremum(x, axis, extremum, select_last_index)?;
                if keep_dims { Ok(indices) } else { self.remove_axes(indices, &[axis]) }
            }
            Op::CumSum { exclusive, reverse } => {
                self.accumulate(x, inputs.required(1), [exclusive, reverse])
            }

            Op::Shape { start, end } => self.read_shape(x, start, end),
            Op::Size => self.declare_scalar(x.len() as i64),
            Op::Reshape { allow_zero } => {
                self.reshape_with_placeholders(x, inputs.required(1), allow_zero)
            }
            Op::Flatten { axis } => self.flatten(x, axis),
            Op::Squeeze => self.squeeze(x, inputs.get(1)),
            Op::Unsqueeze => self.unsqueeze(x, inputs.required(1)),
            Op::Transpose(ref permutation) if permutation.is_empty() => {
                x.transpose(&(0..x.rank()).rev().collect::<Vec<_>>())
            }
            Op::Transpose(ref permutation) => x.transpose(permutation),
            Op::Concat { axis } => {
                let parts: Vec<_> = inputs.0.iter().copied().flatten().collect();
                self.concatenate(&parts, resolve_axis(axis, x.rank())?)
            }
            Op::Slice => self.slice(x, inputs.range(1)),
            Op::Gather { axis } => {
                self.gather(x, inputs.required(1), resolve_axis(axis, x.rank())?)
            }
            Op::GatherElements { axis } => self.gather_elements(x, inputs.required(1), axis),
            Op::GatherNd { batch_dims } => self.gather_nd(x, inputs.required(1), batch_dims),
            Op::ScatterNd { reduction } => self.scatter_nd(inputs.first(), reduction),
            Op::Expand => {
                let shape = self.read_lengths("shape", inputs.required(1))?;
                self.expand(x, &shape)
            }
            Op::Tile => self.tile(x, inputs.required(1)),
            Op::Range => self.generate_range(inputs.first()),
            Op::NonZero => self.find_nonzero(x, inputs.required(1)),
            Op::Trilu { upper } => self.keep_triangle(x, inputs.get(1), upper),
            Op::RandomNormalLike { mean, scale, seed } => {
                self.generate_normal(&x.shape, mean, scale, seed)
            }

            Op::Conv(_)
            | Op::ConvTranspose(..)
            | Op::Recurrent(_)
            | Op::TopK { .. }
            | Op::NonMaxSuppression { .. }
            | Op::Split { .. }
            | Op::DynamicQuantizeLinear
            | Op::ConvInteger(_)
            | Op::MatMulInteger
            | Op::QLinearConv(_)
            | Op::QLinearMatMul
            | Op::If => unreachable!("the caller lowers {op:?}"),
        }
    }
}
