"""OpenVINO, in f32 or int8 and tuned for latency."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # disables telemetry

import numpy as np
import openvino as ov
import openvino.opset13 as ops

import onnx_int8
import onnx_models
from case import WINDOWED, Case
from timing import ModelCall, Timer, create_timer

CORE = ov.Core()


def create_timers(case: Case, threads: int) -> Iterator[Timer]:
    if case.is_supported({"xnor"}, {"layout"}) and case["groups"] == 1:
        yield create_binary_timer(case, threads)
    elif onnx_int8.supports_case(case):
        channels_last = case.kind != "fc" and not case.is_nchw
        model, inputs = onnx_int8.build_model(case, channels_last=channels_last)
        yield create_profiled_timer(
            CORE.read_model(model),
            list(inputs.values()),
            threads,
            lambda kind: kind != "Reorder" or case.is_nchw,
        )
    elif onnx_models.supports_case(case) and case.options.get("pad_mode") != "circular":
        for channels_last in (
            (False, True) if case.kind in WINDOWED and not case.is_nchw else (False,)
        ):
            model, inputs = onnx_models.build_model(case, channels_last=channels_last)
            request = create_request(
                CORE.read_model(model), inputs.values(), threads, profile=False
            )
            yield create_timer(partial(request.infer, share_outputs=True))


def load_model(path: Path, inputs: list[np.ndarray], threads: int) -> ModelCall:
    """The model is specialized to the inputs' shapes."""
    model = CORE.read_model(path)
    model.reshape({index: list(array.shape) for index, array in enumerate(inputs)})
    request = create_request(model, inputs, threads, profile=False)
    return lambda: list(request.infer(share_outputs=True).values())


def create_request(
    model: ov.Model, inputs: Iterable[np.ndarray], threads: int, *, profile: bool
) -> ov.InferRequest:
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "PERF_COUNT": profile,
    }
    request = CORE.compile_model(model, "CPU", settings).create_infer_request()
    for index, values in enumerate(inputs):
        request.set_input_tensor(index, ov.Tensor(values))
    return request


def create_binary_timer(case: Case, threads: int) -> Timer:
    """The profiler's mean times for binarising and convolving, without the layout reorders."""
    x, signs = case.generate_images(), case.generate_filters() > 0
    source = ops.parameter(x.shape, np.float32)
    zero, one = (ops.constant(np.full((1, 1, 1, 1), value, "f4")) for value in (0, 1))
    packed = ov.Tensor(ov.Type.u1, ov.Shape(signs.shape))
    packed.data[:] = np.packbits(signs, bitorder="little")
    bits = ops.fake_quantize(source, zero, zero, zero, one, 2)
    window = case.strides, case.pads_before, case.pads_after, case.dilations
    y = ops.binary_convolution(bits, ov.op.Constant(packed), *window, "xnor-popcount", 0.0)
    kinds = {"FakeQuantize", "BinaryConvolution"}
    return create_profiled_timer(ov.Model([y], [source]), [x], threads, kinds.__contains__)


def create_profiled_timer(
    model: ov.Model, inputs: list[np.ndarray], threads: int, is_counted: Callable[[str], bool]
) -> Timer:
    """The sum of the profiler's mean times for the counted kinds of node, or the call's if less."""

    def measure_profiled(budget: float) -> float:
        # The profiler's mean covers a request's whole lifetime, so each round creates a new one.
        request = create_request(model, inputs, threads, profile=True)
        call_seconds = create_timer(partial(request.infer, share_outputs=True))(budget)
        nodes = [node for node in request.profiling_info if is_counted(node.node_type)]
        # The profiler truncates to microseconds, so a reading of zero counts as 0.5 µs.
        seconds = max(sum(node.real_time.total_seconds() for node in nodes), 5e-7)
        return float(min(seconds, call_seconds))

    return measure_profiled
