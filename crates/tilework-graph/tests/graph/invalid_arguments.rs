//! Errors: what they name, and that no argument makes an operator panic.

use crate::harness::{create_random, create_reduce, evaluate};
use proptest::prelude::*;
use proptest::sample::select;
use tilework_graph::{
    Binary, BlockOrder, Convolution, DataType, Extremum, GraphBuilder, Interpolation, Op,
    PaddingMode, Pooling, Reduction, Resizing, Result, Tensor, TensorView, Transposition, Window,
};

#[test]
fn a_wrong_input_is_named_with_both_shapes_or_types() -> Result<()> {
    let mut builder = GraphBuilder::new();
    let x = builder.add_input("image", DataType::F32, Some(&["batch".into(), 3.into()]));
    builder.add_output("y", x)?;
    let model = builder.build()?;
    let describe = |inputs: &[TensorView<'_>]| model.forward(inputs).unwrap_err().to_string();
    assert_eq!(describe(&[]), "inputs: expected 1 (`image`), got 0");
    assert_eq!(
        describe(&[Tensor::vector([1_u8]).view()]),
        "input `image`: type: expected float32, got uint8"
    );
    assert_eq!(
        describe(&[create_random(&[2, 4], 1).view()]),
        "input `image`: shape: expected [batch, 3], got [2, 4]"
    );
    Ok(())
}

#[test]
fn a_failed_call_leaves_the_outputs_unmodified() -> Result<()> {
    let mut builder = GraphBuilder::new();
    let (table, indices) = (
        builder.add_constant(Tensor::vector([10, 20])),
        builder.add_input("i", DataType::I64, None),
    );
    let y = builder.apply("lookup", Op::Gather { axis: 0 }, &[table, indices])?;
    builder.add_output("y", y)?;
    let model = builder.build()?;
    let mut outputs = model.forward(&[Tensor::vector([1_i64, -2]).view()])?;
    let error = model.forward_into(&[Tensor::vector([0_i64, 2]).view()], &mut outputs).unwrap_err();
    assert_eq!(error.to_string(), "node `lookup`: indices: expected -2 to 1, got 2");
    assert_eq!(outputs, [Tensor::vector([20, 10])]);
    Ok(())
}

#[test]
fn a_constant_over_the_memory_limit_is_refused_at_build() -> Result<()> {
    let mut builder = GraphBuilder::new();
    let inputs = [Tensor::scalar(1.0_f32), Tensor::vector([1_i64 << 40])]
        .map(|tensor| builder.add_constant(tensor));
    let y = builder.apply("fill", Op::Expand, &inputs)?;
    builder.add_output("y", y)?;
    assert!(builder.build().unwrap_err().to_string().contains("over the memory limit"));
    Ok(())
}

/// An operator, and the types of its inputs.
fn generate_op() -> impl Strategy<Value = (Op, Vec<DataType>)> {
    use DataType::{F32, I64};
    (select(vec![F32, F32, I64, DataType::U8]), -3_i64..3, 0_usize..3).prop_flat_map(
        |(any, axis, size)| {
            let convolution = Convolution::new(size, axis.unsigned_abs() as usize);
            let pooling =
                Pooling { kernel: vec![size], window: Window::new(1, 0), ceil_mode: true };
            let transposition =
                Transposition { output_padding: Vec::new(), output_shape: vec![3; size] };
            select(vec![
                (Op::Conv(convolution.clone()), vec![F32; 2]),
                (Op::ConvTranspose(convolution, transposition), vec![F32; 2]),
                (Op::MaxPool { pooling, column_major_indices: false }, vec![any]),
                (Op::MatMul, vec![any; 2]),
                (Op::Attention { scale: 1.0 }, vec![F32; 4]),
                (Op::LayerNormalization { epsilon: 1e-5, axis }, vec![F32; 2]),
                (Op::Lrn { size, alpha: 1.0, beta: 1.0, bias: 1.0 }, vec![F32]),
                (Op::Resize(Resizing::new(Interpolation::Linear)), vec![any, F32, F32]),
                (Op::DepthToSpace { block_size: size, order: BlockOrder::Dcr }, vec![any]),
                (Op::Pad(PaddingMode::Reflect), vec![any, I64]),
                (Op::Binary(Binary::Remainder), vec![any; 2]),
                (Op::Binary(Binary::Pow), vec![any, I64]),
                (create_reduce(Reduction::L2), vec![any, I64]),
                (
                    Op::ArgReduce {
                        extremum: Extremum::Min,
                        axis,
                        keep_dims: false,
                        select_last_index: true,
                    },
                    vec![any],
                ),
                (Op::CumSum { exclusive: true, reverse: true }, vec![any, I64]),
                (Op::TopK { axis, largest: false }, vec![any, I64]),
                (Op::NonMaxSuppression { center_point_box: false }, vec![F32, F32, I64]),
                (Op::Reshape { allow_zero: false }, vec![any, I64]),
                (Op::Squeeze, vec![any, I64]),
                (Op::Unsqueeze, vec![any, I64]),
                (Op::Concat { axis }, vec![any; 2]),
                (Op::Slice, vec![any, I64, I64, I64, I64]),
                (Op::Gather { axis }, vec![any, I64]),
                (Op::GatherElements { axis }, vec![any, I64]),
                (Op::GatherNd { batch_dims: size }, vec![any, I64]),
                (Op::ScatterNd { reduction: Some(Binary::Mul) }, vec![any, I64, any]),
                (Op::Expand, vec![any, I64]),
                (Op::Tile, vec![any, I64]),
                (Op::Range, vec![any; 3]),
                (Op::NonZero, vec![any]),
                (Op::Trilu { upper: true }, vec![any, I64]),
            ])
        },
    )
}

fn generate_tensor(data_type: DataType) -> impl Strategy<Value = Tensor> + use<> {
    let shape =
        prop_oneof![Just(vec![1]), prop::collection::vec(select(vec![0, 1, 1, 2, 2, 2, 4]), 0..5)];
    let element = prop_oneof![9 => -2_i64..3, 1 => select(vec![i64::MIN, i64::MAX, 1 << 40])];
    (shape, prop::collection::vec(element, 1..8)).prop_map(move |(shape, values)| {
        let values = values.into_iter().cycle().take(shape.iter().product()).collect();
        evaluate(&Op::Cast(data_type), &[&Tensor::new(values, &shape).unwrap()], 1)
            .unwrap()
            .remove(0)
    })
}

#[test]
fn no_argument_makes_an_operator_panic() {
    let cases = generate_op().prop_flat_map(|(op, types)| {
        (Just(op), types.into_iter().map(generate_tensor).collect::<Vec<_>>())
    });
    test_support::fuzz_arguments(6000, 0.1, cases, |(op, inputs)| {
        evaluate(&op, &inputs.iter().collect::<Vec<_>>(), 1).is_ok()
    });
}
