"""ONNX Runtime. A layer's inputs and outputs are bound in advance."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

import onnx_int8
import onnx_models
from case import RECURRENT, Case
from timing import ModelCall, Timer, create_timer


def create_timers(case: Case, threads: int) -> Iterator[Timer]:
    yield from create_int8_timers(case, threads, is_exact=False)
    if onnx_models.supports_case(case):
        yield create_timer(
            bind_session(*onnx_models.build_model(case, channels_last=False), threads)
        )
    elif case.is_supported(RECURRENT, {"linear_before_reset", "stream"}):
        step, steps = (
            bind_session(*onnx_models.build_recurrent_step(case), threads),
            range(case["t"]),
        )

        def run_steps() -> None:
            for _ in steps:
                step()

        yield create_timer(step if len(steps) == 1 else run_steps)


def create_int8_timers(case: Case, threads: int, *, is_exact: bool) -> Iterator[Timer]:
    """Its int8 convolutions are channels-last, so transpositions to that layout cancel."""
    if onnx_int8.supports_case(case):
        channels_last = case.kind != "fc" and not case.is_nchw
        model, inputs = onnx_int8.build_model(case, channels_last=channels_last)
        yield create_timer(bind_session(model, inputs, threads, is_exact=is_exact))


def load_model(
    path: Path, inputs: list[np.ndarray], threads: int, *, is_exact: bool = False
) -> ModelCall:
    session = create_session(path, threads, is_exact=is_exact)
    feeds = {info.name: array for info, array in zip(session.get_inputs(), inputs, strict=True)}
    return partial(session.run, None, feeds)


def create_session(model: bytes | Path, threads: int, *, is_exact: bool) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(is_exact)))
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def bind_session(
    model: bytes, inputs: dict[str, np.ndarray], threads: int, *, is_exact: bool = False
) -> Callable[[], None]:
    session = create_session(model, threads, is_exact=is_exact)
    outputs = [ort.OrtValue.ortvalue_from_numpy(values) for values in session.run(None, inputs)]
    binding = session.io_binding()
    for name, values in inputs.items():
        binding.bind_cpu_input(name, values)
    for description, output in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(description.name, output)

    def call(_bound: object = (inputs, outputs)) -> None:  # the binding only borrows these
        session.run_with_iobinding(binding)

    return call
