//! Quantised graphs stay in 8 bits, and give the results of their nodes as written.
//!
//! Scales are powers of two, so the real operators between the conversions make no rounding error.

use crate::harness::{Traced, TracedGraph, evaluate};
use tilework_graph::{
    Activation, Binary, Convolution, DataType, Interpolation, Op, Pooling, Resizing, Tensor,
    Transposition, Window,
};

const DEQUANTIZE: Op = Op::DequantizeLinear { axis: 0, block_size: 0 };

fn create_bytes(data_type: DataType, shape: &[usize], seed: u64) -> Tensor {
    let mut bytes = vec![0; shape.iter().product()];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    Tensor::from_le_bytes(data_type, bytes, shape).unwrap()
}

fn create_scales(len: usize, largest: f32) -> Tensor {
    Tensor::vector(Vec::from_iter((0..len).map(|index| largest / (1 << (index % 3)) as f32)))
}

impl TracedGraph {
    fn add_format(&mut self, scale: f32, zero_point: u8) -> [Traced; 2] {
        [Tensor::scalar(scale), Tensor::scalar(zero_point)].map(|tensor| self.add_constant(tensor))
    }

    /// Quantises `x` and dequantises it again.
    fn round_trip(&mut self, x: &Traced, scale: f32, zero_point: u8) -> Traced {
        let [scale, zero_point] = &self.add_format(scale, zero_point);
        let quantize = Op::QuantizeLinear { axis: 1, block_size: 0, data_type: DataType::U8 };
        let bytes = self.apply(quantize, &[x, scale, zero_point]);
        self.apply(DEQUANTIZE, &[&bytes, scale, zero_point])
    }

    fn add_quantized_input(&mut self, shape: &[usize]) -> Traced {
        let x = self.add_random_input(shape);
        self.round_trip(&x, 1.0 / 128.0, 120)
    }

    /// i8 weights with a scale for each index of `axis`.
    fn add_quantized_weights(&mut self, shape: &[usize], axis: usize) -> Traced {
        let values = self.add_constant(create_bytes(DataType::I8, shape, 1));
        let scales = self.add_constant(create_scales(shape[axis], 1.0 / 256.0));
        self.apply(Op::DequantizeLinear { axis: axis as i64, block_size: 0 }, &[&values, &scales])
    }

    fn add_integer_bias(&mut self, len: usize, largest_scale: f32) -> Traced {
        let values = self
            .add_constant(Tensor::vector(Vec::from_iter((0..len as i32).map(|i| 999 * i - 3000))));
        let scales = self.add_constant(create_scales(len, largest_scale));
        self.apply(DEQUANTIZE, &[&values, &scales])
    }
}

#[test]
fn a_residual_network_stays_in_eight_bits() {
    let mut graph = TracedGraph::default();
    let x = graph.add_quantized_input(&[2, 6, 9, 11]);
    let (weights, bias) =
        (graph.add_quantized_weights(&[6, 6, 3, 3], 0), graph.add_integer_bias(6, 1.0 / 32768.0));
    let y = graph.apply(Op::Conv(Convolution::new(1, 1)), &[&x, &weights, &bias]);
    let y = graph.activate(Activation::Relu, &y);
    let y = graph.round_trip(&y, 1.0 / 64.0, 3);
    let y = graph.apply_binary(Binary::Add, &y, &x);
    let y = graph.activate(Activation::Relu, &y);
    let skip = graph.round_trip(&y, 1.0 / 32.0, 9);
    let pooling = Pooling { kernel: vec![2], window: Window::new(1, 0), ceil_mode: false };
    let y = graph
        .apply(Op::MaxPool { pooling: pooling.clone(), column_major_indices: false }, &[&skip]);
    let y = graph.round_trip(&y, 1.0 / 32.0, 9);
    let y = graph.apply(Op::AveragePool { pooling, count_include_pad: true }, &[&y]);
    let y = graph.round_trip(&y, 1.0 / 64.0, 0);
    let (empty, sizes) = (graph.add_constant(Tensor::default()), graph.add_list(&[2, 6, 9, 11]));
    let y = graph
        .apply(Op::Resize(Resizing::new(Interpolation::Nearest)), &[&y, &empty, &empty, &sizes]);
    let y = graph.round_trip(&y, 1.0 / 64.0, 0);
    let y = graph.apply(Op::Concat { axis: 1 }, &[&y, &skip]);
    let y = graph.round_trip(&y, 1.0 / 64.0, 0);
    let weights = graph.add_quantized_weights(&[12, 5, 2, 2], 1);
    let y = graph.apply(
        Op::ConvTranspose(Convolution::new(2, 0), Transposition::default()),
        &[&y, &weights],
    );
    let y = graph.round_trip(&y, 1.0 / 16.0, 128);
    let y = graph.apply(Op::Flatten { axis: 1 }, &[&y]);
    let y = graph.round_trip(&y, 1.0 / 16.0, 128);
    let (weights, bias) =
        (graph.add_quantized_weights(&[7, y.shape()[1]], 0), graph.add_integer_bias(7, 0.25));
    let gemm = Op::Gemm { alpha: 1.0, beta: 1.0, transpose_a: false, transpose_b: true };
    let y = graph.apply(gemm, &[&y, &weights, &bias]);
    let expected = [
        "Quantize",
        "QuantizedConv",
        "QuantizedAdd",
        "MaxPool",
        "AveragePool",
        "Resize",
        "Requantize",
        "Copy",
        "QuantizedConvTranspose",
        "Transpose",
        "QuantizedLinear",
    ];
    let mut kernels = graph.check(&[&y]).list_kernels();
    // The residual's input is NCHW.
    kernels.remove(2);
    assert_eq!(kernels, expected);
}

#[test]
fn element_wise_functions_of_one_tensor_become_one_table() {
    let mut graph = TracedGraph::default();
    let x = graph.add_quantized_input(&[3, 100]);
    let gate = graph.activate(Activation::HardSigmoid { alpha: 0.25, beta: 0.5 }, &x);
    let gate = graph.round_trip(&gate, 1.0 / 256.0, 0);
    let y = graph.apply_binary(Binary::Mul, &x, &gate);
    let y = graph.apply_scalar(Binary::Sub, &y, 0.25);
    let y = graph.round_trip(&y, 1.0 / 128.0, 100);
    let model = graph.check(&[&y]);
    assert_eq!(model.list_kernels(), ["Quantize", "Lookup", "Dequantize"]);
    assert!(model.has_independent_samples());
}

#[test]
fn nodes_without_integer_kernels_run_in_f32() {
    let mut graph = TracedGraph::default();
    let (x, gate) =
        (graph.add_quantized_input(&[1, 2, 3, 4, 5]), graph.add_quantized_input(&[1, 3, 1, 1, 1]));
    let weights = graph.add_quantized_weights(&[3, 2, 1, 1, 1], 0);
    let y = graph.apply(Op::Conv(Convolution::new(1, 0)), &[&x, &weights]);
    let y = graph.round_trip(&y, 1.0 / 64.0, 128);
    let y = graph.apply_binary(Binary::Add, &y, &gate);
    let y = graph.round_trip(&y, 1.0 / 64.0, 128);
    // These scales are along the reduction, so they cannot follow the sums.
    let weights = graph.add_quantized_weights(&[5, 5], 0);
    let y = graph.apply(Op::MatMul, &[&y, &weights]);
    let kernels = graph.check(&[&y]).list_kernels();
    assert!(
        ["Conv", "Add", "Linear"].iter().all(|name| kernels.iter().any(|kernel| kernel == name)),
        "{kernels:?}"
    );
}

#[test]
fn dynamically_quantized_layers_absorb_their_scales_and_epilogues() {
    let mut graph = TracedGraph::default();
    let (x, residual) = (graph.add_random_input(&[2, 5, 40]), graph.add_random_input(&[2, 5, 24]));
    let [bytes, scale, zero_point] =
        &graph.try_add_node(Op::DynamicQuantizeLinear, &[&x], 3).unwrap()[..]
    else {
        unreachable!("three outputs were requested")
    };
    let weights = graph.add_constant(create_bytes(DataType::U8, &[40, 24], 1));
    let zero_points = graph.add_constant(create_bytes(DataType::U8, &[24], 2));
    let sums = graph.apply(Op::MatMulInteger, &[bytes, &weights, zero_point, &zero_points]);
    let (y, scales) = (
        graph.apply(Op::Cast(DataType::F32), &[&sums]),
        graph.add_constant(create_scales(24, 0.01)),
    );
    let (factors, bias) =
        (graph.apply_binary(Binary::Mul, scale, &scales), graph.add_weights(&[24]));
    let y = graph.apply_binary(Binary::Mul, &y, &factors);
    let y = graph.apply_binary(Binary::Add, &bias, &y);
    let y = graph.apply_binary(Binary::Add, &y, &residual);
    let y = graph.activate(Activation::Gelu, &y);
    let model = graph.check(&[&y]);
    assert_eq!(model.list_kernels(), ["DynamicQuantize", "QuantizedLinear + Add + Gelu"]);
    // One range covers the whole batch.
    assert!(!model.has_independent_samples());
}

#[test]
fn packed_and_computed_weights_give_the_same_integers() {
    let mut graph = TracedGraph::default();
    let x = graph.add_input(create_bytes(DataType::U8, &[3, 2, 700], 1));
    let ([scale, zero_point], [y_scale, y_zero_point]) =
        (graph.add_format(0.013, 77), graph.add_format(1.7, 130));
    let (scales, zero_points) = (
        graph.add_constant(create_scales(9, 0.11)),
        graph.add_constant(create_bytes(DataType::I8, &[9], 2)),
    );
    let weights = graph.add_constant(create_bytes(DataType::I8, &[700, 9], 3));
    let sums = graph.apply(Op::MatMulInteger, &[&x, &weights, &zero_point, &zero_points]);
    let y = graph.apply(
        Op::QLinearMatMul,
        &[&x, &scale, &zero_point, &weights, &scales, &zero_points, &y_scale, &y_zero_point],
    );
    assert_eq!(graph.check(&[&sums, &y]).list_kernels(), ["QuantizedLinear"; 2]);
}

#[test]
fn zero_points_may_be_per_row() {
    let (a, b) = (
        Tensor::new(vec![5u8, 6, 7, 8], &[2, 2]).unwrap(),
        Tensor::new(vec![1i8, 2, 3, 4], &[2, 2]).unwrap(),
    );
    let sums = evaluate(
        &Op::MatMulInteger,
        &[&a, &b, &Tensor::vector([5u8, 9]), &Tensor::vector([0i8, 1])],
        1,
    );
    assert_eq!(sums.unwrap()[0].as_slice::<i32>().unwrap(), [3, 3, -5, -5]);
}

#[test]
fn mismatched_parameters_are_errors() {
    let (x, scales) = (create_bytes(DataType::U8, &[2, 3], 1), create_scales(3, 1.0));
    let error = evaluate(&DEQUANTIZE, &[&x, &scales], 1).unwrap_err().to_string();
    assert!(
        error.ends_with("scale: expected [2], for axis 0 of the shape [2, 3], got [3]"),
        "{error}"
    );
    let error =
        evaluate(&DEQUANTIZE, &[&x, &scales, &Tensor::scalar(0i8)], 1).unwrap_err().to_string();
    assert!(error.contains("input 2: type: expected uint8"), "{error}");
}

#[test]
fn a_bias_near_the_limit_of_i32_is_added_as_a_real_value() {
    let mut builder = tilework_graph::GraphBuilder::new();
    let x = builder.add_input("x", DataType::U8, None);
    let mut inputs = vec![Some(x)];
    for tensor in [
        Tensor::scalar(1.0_f32),
        Tensor::scalar(0_u8),
        Tensor::new(vec![127_i8, 2], &[2, 1, 1]).unwrap(),
        Tensor::vector([2.0_f32.powi(-26), 0.25]),
        Tensor::vector([0_i8; 2]),
        Tensor::scalar(1.0_f32),
        Tensor::scalar(0_u8),
        Tensor::vector([i32::MAX, 8]),
    ] {
        inputs.push(Some(builder.add_constant(tensor)));
    }
    let y = builder.add_node("y", Op::QLinearConv(Convolution::new(1, 0)), &inputs, 1).unwrap();
    builder.add_output("y", y[0]).unwrap();
    let x = tilework_graph::TensorView::new(&[200_u8], &[1; 3]).unwrap();
    let outputs = builder.build().unwrap().forward(&[x]).unwrap();
    assert_eq!(outputs[0].as_slice::<u8>().unwrap(), [32, 102]);
}
