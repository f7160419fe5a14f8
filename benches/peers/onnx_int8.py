"""`dtype=int8` cases as ONNX models, with u8 input and output and per-channel i8 weights."""

import numpy as np
from onnx import TensorProto

from case import CONVOLUTIONS, Case
from onnx_graph import Graph
from onnx_models import get_window_attributes

INPUT_SCALE = np.float32(1 / 64)
WEIGHT_SCALE = np.float32(0.01)


def supports_case(case: Case) -> bool:
    options = {"dtype", "activation", "bias", "layout"}
    return case.is_int8 and case.is_supported({"fc"} | CONVOLUTIONS, options)


def build_model(case: Case, *, channels_last: bool) -> tuple[bytes, dict[str, np.ndarray]]:
    """The serialised QDQ model, and its inputs by name."""
    graph = Graph(channels_last=channels_last)
    graph.output_type = TensorProto.UINT8
    weights = case.generate_int8_weights()
    is_linear, axis = case.kind == "fc", int(case.kind == "deconv")
    shape = case.get_sizes("n", "in") if is_linear else case.generate_images().shape
    x = graph.add_input(np.random.default_rng(1).integers(0, 256, shape, np.uint8))

    def add_dequantize(values: str, scale: object, zero_point: object, axis: int = 0) -> str:
        parameters = map(graph.add_constant, (scale, zero_point))
        return graph.add_node("DequantizeLinear", values, *parameters, axis=axis)

    scales = np.full(weights.shape[axis], WEIGHT_SCALE)
    bias = np.arange(case["out" if is_linear else "k"], dtype=np.int32)
    bias_scales = np.full(bias.shape, WEIGHT_SCALE * INPUT_SCALE)
    operands = [
        add_dequantize(x, INPUT_SCALE, np.uint8(0)),
        add_dequantize(graph.add_constant(weights), scales, np.zeros_like(scales, np.int8), axis),
        add_dequantize(graph.add_constant(bias), bias_scales, np.zeros_like(bias)),
    ]
    if is_linear:
        y = graph.add_node("Gemm", *operands, transB=1)
    else:
        op = "ConvTranspose" if case.kind == "deconv" else "Conv"
        y = graph.add_node(op, *operands, **get_window_attributes(case))
    # A zero point of 0 is a ReLU.
    zero_point = np.uint8(0 if "activation" in case.options else 128)
    scale = np.float32(0.02 * np.sqrt(weights.size / bias.size))
    y = graph.add_node("QuantizeLinear", y, *map(graph.add_constant, (scale, zero_point)))
    return graph.finish(y), graph.inputs
