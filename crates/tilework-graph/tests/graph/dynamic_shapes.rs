//! Shapes and branches that depend on the inputs' elements.

use tilework_graph::{Binary, DataType, GraphBuilder, Op, Result, Tensor, Unary};

#[test]
fn shapes_may_depend_on_elements_twice_in_a_row() -> Result<()> {
    let mut builder = GraphBuilder::new();
    let x = builder.add_input("x", DataType::F32, None);
    let negated = builder.apply("negate", Op::Unary(Unary::Neg), &[x])?;
    let mut selected = negated;
    for threshold in [0.0_f32, 2.5] {
        let threshold = builder.add_constant(Tensor::scalar(threshold));
        let mask = builder.apply("compare", Op::Binary(Binary::Greater), &[selected, threshold])?;
        let indices = builder.apply("indices", Op::NonZero, &[mask])?;
        let indices = builder.apply("transpose", Op::Transpose(Vec::new()), &[indices])?;
        selected = builder.apply("select", Op::GatherNd { batch_dims: 0 }, &[selected, indices])?;
    }
    let y = builder.apply("join", Op::Concat { axis: 0 }, &[selected, negated])?;
    builder.add_output("y", y)?;
    let model = builder.build()?;
    // The repeats find their plans in the cache, and the first two inputs share their counts.
    for x in
        [[-1.0_f32, 2.0, -3.0], [4.0, -5.0, -2.0], [1.0, 1.0, 1.0], [-7.0, -8.0, -9.0]].repeat(2)
    {
        let negated = x.map(|value| -value);
        let expected: Vec<_> =
            negated.into_iter().filter(|&value| value > 2.5).chain(negated).collect();
        assert_eq!(model.forward(&[Tensor::vector(x).view()])?, [Tensor::vector(expected)]);
    }
    Ok(())
}

#[test]
fn only_the_selected_branch_runs() -> Result<()> {
    let mut builder = GraphBuilder::new();
    let (x, condition) = (
        builder.add_input("x", DataType::I32, None),
        builder.add_input("condition", DataType::Bool, None),
    );
    let (doubled, shape) = (
        builder.apply("double", Op::Binary(Binary::Add), &[x, x])?,
        builder.add_constant(Tensor::vector([2_i64, 2])),
    );
    let square = builder.apply("square", Op::Reshape { allow_zero: false }, &[doubled, shape])?;
    let y = builder.apply("if", Op::If, &[condition, square, doubled])?;
    builder.add_output("y", y)?;
    let model = builder.build()?;
    let run = |x: &[i32], condition: bool| {
        model.forward(&[Tensor::vector(x).view(), Tensor::scalar(condition).view()])
    };
    assert_eq!(run(&[1, 2, 3, 4], true)?, [Tensor::new(vec![2, 4, 6, 8], &[2, 2])?]);
    assert_eq!(run(&[1, 2, 3], false)?, [Tensor::vector([2, 4, 6])]);
    assert!(run(&[1, 2, 3], true).unwrap_err().to_string().starts_with("node `square`: shape"));
    Ok(())
}

#[test]
fn weights_may_change_between_calls() -> Result<()> {
    let mut builder = GraphBuilder::new();
    let inputs = ["x", "weights"].map(|name| builder.add_input(name, DataType::F32, None));
    let y = builder.apply("conv", Op::Conv(tilework_graph::Convolution::new(1, 0)), &inputs)?;
    builder.add_output("y", y)?;
    let model = builder.build()?;
    let x = Tensor::new(vec![1.0_f32, 2.0, 3.0], &[1, 1, 3])?;
    for weight in [2.0_f32, 5.0, 2.0] {
        let outputs =
            model.forward(&[x.view(), Tensor::new(vec![weight, 1.0], &[1, 1, 2])?.view()])?;
        assert_eq!(outputs[0].as_slice::<f32>()?, [weight + 2.0, 2.0 * weight + 3.0]);
    }
    Ok(())
}
