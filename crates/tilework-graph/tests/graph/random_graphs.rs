//! Random graphs of the operators that layouts, fusions and views act on.

use crate::batching::NO_CACHE;
use crate::harness::{Traced, TracedGraph, create_reduce};
use fastrand::Rng;
use proptest::prelude::*;
use tilework_graph::{
    Activation, Binary, BlockOrder, DataType, Op, PaddingMode, Pooling, Reduction, Result, Window,
};

const MAX_ELEMENT_COUNT: usize = 4000;

struct Generator {
    graph: TracedGraph,
    values: Vec<Traced>,
    rng: Rng,
}

impl Generator {
    /// Mostly the latest value, so that chains form.
    fn pick_value(&mut self) -> Traced {
        let index = if self.rng.u8(..3) > 0 {
            self.values.len() - 1
        } else {
            self.rng.usize(..self.values.len())
        };
        self.values[index].clone()
    }

    /// Tries `op` on `x` and each other value in turn, so that it often finds matching shapes.
    fn combine(&mut self, op: Op, x: &Traced) -> Result<Vec<Traced>> {
        let mut candidates = self.values.clone();
        self.rng.shuffle(&mut candidates);
        let is_swapped = self.rng.bool();
        let mut results = candidates.iter().map(|y| {
            self.graph.try_add_node(op.clone(), &if is_swapped { [y, x] } else { [x, y] }, 1)
        });
        results.find(Result::is_ok).unwrap_or(Ok(Vec::new()))
    }

    /// Adds a random node, unless it is invalid for its inputs.
    fn add_node(&mut self) -> Result<Vec<Traced>> {
        let x = self.pick_value();
        let Self { graph, rng, .. } = self;
        let (shape, rank) = (x.shape(), x.shape().len());
        let axis = if rng.bool() { 1.min(rank - 1) } else { rng.usize(..rank) };
        let (len, signed_axis) = (shape[axis] as i64, axis as i64);
        let (op, lists) = match rng.u8(..22) {
            0..4 if (3..=5).contains(&rank) => {
                let channels = if rng.bool() { shape[1] } else { rng.usize(1..7) };
                return Ok(vec![graph.convolve(&x, channels, 1 + 2 * rng.usize(..2))]);
            }
            0..5 => {
                let weights = graph.add_weights(&[shape[rank - 1], rng.usize(2..5)]);
                return graph.try_add_node(Op::MatMul, &[&x, &weights], 1);
            }
            5..8 => {
                let op = Op::Binary(
                    [Binary::Add, Binary::Add, Binary::Sub, Binary::Max][rng.usize(..4)],
                );
                return self.combine(op, &x);
            }
            8..10 => return self.combine(Op::Concat { axis: signed_axis }, &x),
            10 => return self.combine(Op::MatMul, &x),
            11 => return graph.try_add_node(Op::Split { axis: signed_axis }, &[&x], 2),
            12 => {
                let constant =
                    graph.add_weights(&[&shape[axis..=axis], &vec![1; rank - axis - 1]].concat());
                return graph.try_add_node(
                    Op::Binary([Binary::Mul, Binary::Add, Binary::Prelu][rng.usize(..3)]),
                    &[&x, &constant],
                    1,
                );
            }
            13..15 => (
                Op::Activation(if rng.bool() { Activation::Relu } else { Activation::Tanh }),
                vec![],
            ),
            15 => {
                let mut permutation: Vec<_> = (0..rank).collect();
                rng.shuffle(&mut permutation);
                (Op::Transpose(permutation), vec![])
            }
            16 => {
                let mut lengths: Vec<_> = shape.iter().map(|&len| len as i64).collect();
                match rng.bool() {
                    true => lengths.splice(axis..=axis, vec![rng.i64(1..3), -1]),
                    false => lengths.splice(axis..(axis + 2).min(rank), vec![-1]),
                };
                (Op::Reshape { allow_zero: false }, vec![lengths])
            }
            17 => (
                Op::Slice,
                [
                    rng.i64(-len..len),
                    rng.i64(-len..=len),
                    signed_axis,
                    [1, 1, 2, -1][rng.usize(..4)],
                ]
                .map(|value| vec![value])
                .into(),
            ),
            18 => (
                create_reduce(if rng.bool() { Reduction::Mean } else { Reduction::Max }),
                vec![vec![signed_axis]],
            ),
            19 => (
                Op::Pad(PaddingMode::Replicate),
                vec![(0..2 * rank).map(|side| i64::from(side == axis)).collect()],
            ),
            20 => {
                // The shape of the indices depends on the elements, so reading it ends a segment.
                let mask = graph.try_add_node(Op::Cast(DataType::Bool), &[&x], 1)?;
                let indices = graph.try_add_node(Op::NonZero, &[&mask[0]], 1)?;
                let rank = graph.try_add_node(Op::Shape { start: 0, end: 1 }, &[&indices[0]], 1)?;
                let rank = graph.try_add_node(Op::Cast(DataType::F32), &[&rank[0]], 1)?;
                return graph.try_add_node(Op::Binary(Binary::Div), &[&x, &rank[0]], 1);
            }
            _ => {
                let pooling =
                    Pooling { kernel: vec![3], window: Window::new(1, 1), ceil_mode: false };
                let ops = [
                    Op::MaxPool { pooling, column_major_indices: false },
                    Op::DepthToSpace { block_size: 2, order: BlockOrder::Crd },
                    Op::Softmax { axis: signed_axis, log: false },
                    Op::RmsNormalization { epsilon: 0.1, axis: signed_axis },
                ];
                (ops[rng.usize(..4)].clone(), vec![])
            }
        };
        let lists: Vec<_> = lists.iter().map(|list: &Vec<i64>| graph.add_list(list)).collect();
        graph.try_add_node(op, &[&x].into_iter().chain(&lists).collect::<Vec<_>>(), 1)
    }
}

proptest! {
    #![proptest_config(test_support::create_config(400))]

    #[test]
    fn a_graph_equals_its_nodes_run_one_at_a_time(seed: u64, node_count in 1..24_usize, splits_batch: bool) {
        let (mut graph, mut rng) = (TracedGraph::default(), Rng::with_seed(seed));
        let shape: Vec<_> = (0..rng.usize(3..5)).map(|_| rng.usize(1..5)).collect();
        let values = vec![graph.add_random_input(&shape)];
        let mut generator = Generator { graph, values, rng };
        for _ in 0..node_count {
            let outputs = generator.add_node().unwrap_or_default();
            let is_usable = |output: &Traced| (1..MAX_ELEMENT_COUNT).contains(&output.shape().iter().product());
            generator.values.extend(outputs.into_iter().filter(is_usable));
        }
        let outputs = [generator.pick_value(), generator.pick_value()];
        let profile = if splits_batch { &NO_CACHE } else { tilework_core::CpuProfile::current() };
        profile.scope(|| generator.graph.check(&outputs.each_ref()));
    }
}
