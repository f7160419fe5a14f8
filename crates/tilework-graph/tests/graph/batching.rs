//! Splitting a batch: where it is proved correct, and that it then changes no bit.

use crate::harness::{Traced, TracedGraph, create_reduce, view_all};
use tilework_core::CpuProfile;
use tilework_graph::{Activation, Binary, DataType, Op, PaddingMode, Reduction};

/// A machine on which every batch is split into single samples.
pub static NO_CACHE: CpuProfile = CpuProfile { l3_bytes: 1, ..CpuProfile::ZEN3 };

fn has_independent_samples(build: impl FnOnce(&mut TracedGraph, &Traced) -> Traced) -> bool {
    let mut graph = TracedGraph::default();
    let x = graph.add_random_input(&[4, 4, 4]);
    let x = graph.activate(Activation::Tanh, &x);
    let y = build(&mut graph, &x);
    NO_CACHE.scope(|| graph.check(&[&y]).has_independent_samples())
}

#[test]
fn sub_batches_shrink_the_arena_and_change_no_bit() {
    static SMALL_CACHE: CpuProfile = CpuProfile { l3_bytes: 120 << 10, ..CpuProfile::ZEN3 };
    let run = || {
        let mut graph = TracedGraph::default();
        let x = graph.add_random_input(&[7, 3, 12, 12]);
        let y = graph.convolve(&x, 8, 3);
        let y = graph.convolve(&y, 8, 3);
        let y = graph.apply(Op::GlobalAveragePool, &[&y]);
        let (batch, rest) =
            (graph.apply(Op::Shape { start: 0, end: 1 }, &[&x]), graph.add_list(&[-1]));
        let shape = graph.apply(Op::Concat { axis: 0 }, &[&batch, &rest]);
        let y = graph.apply(Op::Reshape { allow_zero: false }, &[&y, &shape]);
        let checked = graph.check(&[&y]);
        let inputs = view_all(&checked.inputs);
        (checked.model.forward(&inputs).unwrap(), checked.model.profile(&inputs).unwrap())
    };
    let ((whole, whole_profile), (split, split_profile)) =
        (CpuProfile::ZEN3.scope(run), SMALL_CACHE.scope(run));
    assert_eq!(split, whole);
    assert_eq!(split_profile.arena_bytes * 7, whole_profile.arena_bytes * 3);
    assert_eq!(split_profile.steps[0].operations, whole_profile.steps[0].operations);
}

#[test]
fn operators_on_inner_axes_keep_samples_independent() {
    assert!(has_independent_samples(|graph, x| {
        let (token, shape) =
            (graph.add_weights(&[1, 1, 4]), graph.apply(Op::Shape { start: 0, end: 3 }, &[x]));
        let tokens = graph.apply(Op::Expand, &[&token, &shape]);
        let y = graph.apply(Op::Concat { axis: 1 }, &[&tokens, x]);
        let y = graph.apply(Op::MatMul, &[&y, x]);
        graph.apply_with_lists(Op::Slice, &y, &[&[1], &[3], &[2]])
    }));
}

#[test]
fn operators_on_axis_zero_mix_samples() {
    assert!(!has_independent_samples(
        |graph, x| graph.apply(Op::Softmax { axis: -3, log: false }, &[x])
    ));
    assert!(!has_independent_samples(|graph, x| graph.transpose(x, &[1, 0, 2])));
    assert!(!has_independent_samples(|graph, x| graph.apply_with_lists(
        Op::Slice,
        x,
        &[&[-1], &[i64::MIN], &[0], &[-1]]
    )));
    assert!(!has_independent_samples(|graph, x| graph.apply_with_lists(
        Op::Pad(PaddingMode::Zeros),
        x,
        &[&[1, 0, 0, -1, 0, 0]]
    )));
    assert!(!has_independent_samples(|graph, x| {
        let mean = graph.apply_with_lists(create_reduce(Reduction::Mean), x, &[&[0]]);
        graph.apply_binary(Binary::Sub, x, &mean)
    }));
}

#[test]
fn arithmetic_on_the_batch_size_mixes_samples() {
    assert!(!has_independent_samples(|graph, x| {
        let batch = graph.apply(Op::Shape { start: 0, end: 1 }, &[x]);
        let batch = graph.apply(Op::Cast(DataType::F32), &[&batch]);
        graph.apply_binary(Binary::Div, x, &batch)
    }));
}
