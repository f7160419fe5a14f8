//! What calls allocate, and calls from several threads.

use crate::harness::{TracedGraph, create_random, view_all};
use rayon::prelude::*;
use test_support::{count_allocations, run_in_pool};
use tilework_graph::{
    Activation, Cell, Convolution, DataType, Direction, GraphBuilder, Model, Op, Recurrence,
    Result, Tensor,
};

fn build_convolution() -> Result<Model> {
    let mut builder = GraphBuilder::new();
    let (x, weights) = (
        builder.add_input("x", DataType::F32, None),
        builder.add_constant(create_random(&[8, 4, 3], 1)),
    );
    let y = builder.apply("conv", Op::Conv(Convolution::new(1, 1)), &[x, weights])?;
    let y = builder.apply("softmax", Op::Softmax { axis: 2, log: false }, &[y])?;
    builder.add_output("y", y)?;
    builder.build()
}

#[test]
fn warm_calls_allocate_nothing() {
    let mut graph = TracedGraph::default();
    let x = graph.add_random_input(&[2, 4, 9]);
    let y = graph.convolve(&x, 6, 3);
    let y = graph.transpose(&y, &[2, 0, 1]);
    let (w, r) = (graph.add_weights(&[1, 8, 6]), graph.add_weights(&[1, 8, 2]));
    let (cell, direction) = (Cell::Lstm { input_forget: false }, Direction::Forward);
    let lstm =
        Recurrence { cell, direction, batch_first: false, clip: None, activations: Vec::new() };
    let y = graph.apply(Op::Recurrent(lstm), &[&y, &w, &r]);
    let y = graph.apply(Op::MatMul, &[&y, &y]);
    let y = graph.apply_with_lists(Op::TopK { axis: 0, largest: true }, &y, &[&[3]]);
    let y = graph.activate(Activation::Relu, &y);
    let indices = graph.apply(Op::NonZero, &[&y]);
    let checked = graph.check(&[&y, &indices]);
    run_in_pool(1, || {
        let (inputs, mut outputs) = (view_all(&checked.inputs), Vec::new());
        checked.model.forward_into(&inputs, &mut outputs).unwrap();
        let (result, allocations) =
            count_allocations(|| checked.model.forward_into(&inputs, &mut outputs));
        assert_eq!((result, allocations.count), (Ok(()), 0));
    });
}

#[test]
fn the_plan_cache_is_bounded() -> Result<()> {
    let model = build_convolution()?;
    let measure = |lengths: std::ops::Range<usize>| {
        let call = |len| drop(model.forward(&[create_random(&[1, 4, len], 2).view()]).unwrap());
        count_allocations(|| lengths.rev().for_each(call)).1.peak_bytes
    };
    let (filling_bytes, evicting_bytes) = run_in_pool(1, || (measure(600..728), measure(1..600)));
    assert!(evicting_bytes < filling_bytes / 2, "{evicting_bytes} after {filling_bytes}");
    Ok(())
}

#[test]
fn concurrent_calls_on_different_sizes_give_the_serial_bits() -> Result<()> {
    let inputs: Vec<_> =
        (0..64).map(|index| create_random(&[2, 4, 1 + index % 8 * 300], index as u64)).collect();
    let (model, other_model) = (build_convolution()?, build_convolution()?);
    let expected: Vec<Vec<Tensor>> = run_in_pool(1, || {
        inputs.iter().map(|x| model.forward(&[x.view()])).collect::<Result<_>>()
    })?;
    let actual: Vec<_> = run_in_pool(5, || {
        inputs.par_iter().map(|x| other_model.forward(&[x.view()])).collect::<Result<_>>()
    })?;
    assert_eq!(actual, expected);
    Ok(())
}

#[test]
fn a_chain_of_a_hundred_thousand_nodes_runs() -> Result<()> {
    let mut builder = GraphBuilder::new();
    let (mut x, one) = (
        builder.add_input("x", DataType::F32, None),
        builder.add_constant(Tensor::scalar(1.0_f32)),
    );
    for _ in 0..100_000 {
        x = builder.apply("increment", Op::Binary(tilework_graph::Binary::Add), &[x, one])?;
    }
    builder.add_output("y", x)?;
    assert_eq!(
        builder.build()?.forward(&[Tensor::vector([0.5_f32]).view()])?,
        [Tensor::vector([100_000.5_f32])]
    );
    Ok(())
}
